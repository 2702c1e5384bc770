"""The U85's commands, and what their fields mean. Both directions read this."""

from collections.abc import Iterator
from enum import Enum, auto

from cascader.backends import shared_commands as shared
from cascader.backends.command_set import Command, CommandSet, Field
from cascader.backends.shared_commands import ADDRESS, LAYOUT, REGION, flag
from cascader.operators.npu import (
    Activation,
    Kind,
    Rounding,
    Sampling,
    StoredOrder,
)
from cascader.program.steps import Accumulators


class Whereabouts(Enum):
    """Where an operand is."""

    TILES = auto()
    CHAINED = auto()  # its region register numbers the chaining buffer, from 0
    NONE = auto()  # a scalar, or an output that is not stored


SCALAR = 8  # as a broadcast; otherwise bits 0, 1 and 2 stand for height, width and depth
WEIGHT_STREAMS = ("WEIGHT", "WEIGHT1", "WEIGHT2", "WEIGHT3")

POOLS = (
    *(Kind.MAX_POOL, Kind.AVERAGE_POOL, Kind.REDUCE_SUM, Kind.SUM_POOL),
    *(Kind.RESCALE, Kind.MIN_POOL, Kind.ARGMAX_X, Kind.ARGMAX_Y),
)
ELEMENTWISES = {
    **dict(enumerate((*shared.ELEMENTWISES, Kind.LSR, Kind.DIV))),
    **dict(enumerate((Kind.EQ, Kind.NE, Kind.GE, Kind.GT), start=16)),
    **dict(enumerate((Kind.AND, Kind.OR, Kind.XOR, Kind.NOT), start=33)),
    42: Kind.AND_NOT,
}
# An activation, and for a plain table the types of its index and of its entries.
FUNCTIONS = {
    0: (Activation.NONE, None, None),
    1: (Activation.TABLE, "uint8", "uint8"),
    4: (Activation.TABLE, "int8", "int8"),
    5: (Activation.TABLE, "int8", "int16"),
    7: (Activation.TABLE, "int8", "int32"),
    8: (Activation.TABLE, "int16", "int16"),
    9: (Activation.TABLE, "int16", "int32"),
    10: (Activation.TANH, None, None),
    11: (Activation.SIGMOID, None, None),
}
_ROUNDINGS = (
    *(Rounding.DOUBLE, Rounding.NATURAL, Rounding.DOUBLE_UP),
    *(Rounding.SYMMETRIC, Rounding.TRUNCATE, Rounding.FLOOR),
)
_TRANSPOSES = {
    **dict(enumerate((StoredOrder.HWC, StoredOrder.WHC, StoredOrder.HCW, StoredOrder.WCH))),
    6: StoredOrder.CHW,
    7: StoredOrder.CWH,
}
_MICRO_BLOCKS = ((1, 1), (1, 2), (1, 4), (2, 2), (2, 4), (4, 4))  # height and width

_STRIDE = Field(0, 40, signed=True)
_STORAGE = Field(14, 2, {0: Whereabouts.TILES, 2: Whereabouts.CHAINED, 3: Whereabouts.NONE})


def _input(name: str, short: int, broadcast: int, scale: int) -> Iterator[Command]:
    yield Command(
        f"{name}_PRECISION",
        short + 5,
        signed=flag(0),
        bits=Field(2, 2, (8, 16, 32, 64)),
        layout=LAYOUT,
        storage=_STORAGE,
    )
    yield Command(f"{name}_BROADCAST", broadcast, Field(0, 4, range(SCALAR + 1)))
    yield _scale(f"{name}_SCALE", scale, Field(45, 1, _ROUNDINGS[:2]))


def _scale(name: str, code: int, rounding: Field) -> Command:
    fields = {"multiplier": Field(0, 31), "shift": Field(32, 6), "gain_bits": Field(38, 5)}
    return Command(name, code, **fields, rounding=rounding)


def _resize_axis(axis: str, index: int) -> Iterator[Command]:
    """A step is that from one output to the next, or from a block's first to its last."""
    yield Command(f"RESIZE_{axis}_OUTPUTS", 0x012A + index, Field(0, 11, least=1))
    yield Command(f"RESIZE_{axis}_PHASE", 0x012C + index, Field(0, 12, signed=True))
    yield Command(
        f"RESIZE_{axis}_STEP",
        0x4096 + index,
        whole=Field(32, 4),
        remainder=Field(0, 11),
        block_whole=Field(36, 11),
        block_remainder=Field(16, 11),
    )


COMMANDS = CommandSet(
    *shared.COMMANDS,
    *shared.feature_maps(_STRIDE),
    Command("OP_CONV", 0x0002, kind=Field(0, 1, (Kind.CONV, Kind.MATMUL))),
    Command("OP_POOL", 0x0005, kind=Field(0, 3, POOLS)),
    Command("OP_ELEMENTWISE", 0x0006, kind=Field(0, 6, ELEMENTWISES)),
    Command(
        "OP_RESIZE",
        0x0007,
        sampling=Field(0, 2, (Sampling.BILINEAR, Sampling.REPLICATE, Sampling.NEAREST)),
    ),
    Command("OP_KERNEL_WAIT", 0x0012, Field(0, 1)),
    Command("OP_BRANCH", 0x4100, target=Field(0, 32), conditional=flag(32)),
    *_input("IFM", 0x0100, broadcast=0x0108, scale=0x4025),
    *_input("IFM2", 0x0180, broadcast=0x0180, scale=0x4026),
    Command("SCALAR", 0x4027, Field(0, 32, signed=True)),
    Command(
        "OFM_PRECISION",
        0x0114,
        signed=flag(0),
        bits=Field(1, 2, (8, 16, 32, 64)),
        layout=LAYOUT,
        storage=_STORAGE,
        global_scale=flag(8),
        reverse=Field(9, 2, (None, 0, 1, 2)),
        transpose=Field(11, 3, _TRANSPOSES),
    ),
    _scale("OFM_SCALE", 0x4024, Field(45, 3, _ROUNDINGS)),
    Command(
        "ACC_FORMAT",
        0x0124,
        bits=Field(0, 2, (32, 48)),
        start=Field(4, 2, (Accumulators.ZERO, Accumulators.KEPT, Accumulators.IFM2)),
        stores=Field(6, 1, (True, False)),
        micro_block=Field(8, 3, _MICRO_BLOCKS),
    ),
    Command(
        "ACTIVATION",
        0x0125,
        function=Field(0, 5, FUNCTIONS),
        table=Field(5, 3),  # in units of the table's size
        clamps=Field(12, 1, (True, False)),
    ),
    Command("WEIGHT_FORMAT", 0x012E, fast=flag(0), sparse=flag(4)),
    *shared.stream("WEIGHT2", 0x4092),
    *shared.stream("WEIGHT3", 0x4094),
    *_resize_axis("X", 0),
    *_resize_axis("Y", 1),
    Command(
        "DMA0_SRC_REGION",
        0x0130,
        region=REGION,
        internal=flag(8),
        repeats=Field(9, 2, range(3)),
        indexed=flag(11),
    ),
    Command("DMA0_DST_REGION", 0x0131, region=REGION, internal=flag(8), indexed=flag(11)),
    Command("DMA0_IDX_REGION", 0x0134, REGION),
    Command("DMA0_SRC_STRIDE0", 0x4033, _STRIDE),
    Command("DMA0_SRC_STRIDE1", 0x4034, _STRIDE),
    Command("DMA0_DST_STRIDE0", 0x4035, _STRIDE),
    Command("DMA0_DST_STRIDE1", 0x4036, _STRIDE),
    Command("DMA0_IDX", 0x4037, ADDRESS),
    Command("DMA0_IDX_MAX", 0x4038, Field(0, 31)),
    Command("DMA0_IDX_SKIP1", 0x4039, ADDRESS),
)
