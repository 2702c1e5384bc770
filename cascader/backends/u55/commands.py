"""The commands of the U55 and U65, and what their fields mean. Both directions read this."""

from cascader.backends import shared_commands as shared
from cascader.backends.command_set import Command, CommandSet, Field
from cascader.backends.shared_commands import ELEMENT, LAYOUT, REGION, flag
from cascader.operators.npu import Activation, Kind, OperandScaling, Rounding

POOLS = (Kind.MAX_POOL, Kind.AVERAGE_POOL, Kind.REDUCE_SUM)
FIRST_TABLE = 16  # as a `function`, which counts on by slot
FUNCTIONS = {0: Activation.NONE, 3: Activation.TANH, 4: Activation.SIGMOID}

_ROUNDING = Field(14, 2, (Rounding.DOUBLE, Rounding.TRUNCATE, Rounding.NATURAL))
_BITS, _BANK = (8, 16, 32), Field(0, 6)
_STRIDE = Field(0, 48, signed=True)  # the NPU reads only as many bits as its addresses have
_INPUT = {"signed": flag(0), "bits": Field(2, 2, _BITS), "layout": LAYOUT}
_SCALE = {"multiplier": Field(0, 32, signed=True), "shift": Field(32, 6)}
_DMA_END = {"region": REGION, "internal": flag(8), "repeats": Field(9, 2)}

COMMANDS = CommandSet(
    *shared.COMMANDS,
    *shared.feature_maps(_STRIDE),
    Command("OP_CONV", 0x0002, kind=Field(0, 0, (Kind.CONV,))),
    Command("OP_POOL", 0x0005, kind=Field(0, 3, POOLS)),
    Command("OP_ELEMENTWISE", 0x0006, kind=Field(0, 6, shared.ELEMENTWISES)),
    Command("OP_KERNEL_WAIT", 0x0012, Field(0, 2)),  # Vela 3.8 still counts to 2
    Command("CORES", 0x0123, Field(0, 1, least=1)),
    Command(
        "IFM_PRECISION",
        0x0105,
        **_INPUT,
        scaling=Field(8, 2, (OperandScaling.BOTH, OperandScaling.A, OperandScaling.B)),
        rounding=_ROUNDING,
    ),
    Command("IFM2_PRECISION", 0x0185, **_INPUT),
    Command("IFM2_BROADCAST", 0x0180, axes=Field(0, 3), reversed=flag(6), scalar=flag(7)),
    Command("IFM2_SCALAR", 0x0181, ELEMENT),
    Command(
        "OFM_PRECISION",
        0x0114,
        signed=flag(0),
        bits=Field(1, 2, _BITS),
        layout=LAYOUT,
        global_scale=flag(8),
        rounding=_ROUNDING,
    ),
    Command("OFM_SCALE", 0x4024, **_SCALE),
    Command("OPA_SCALE", 0x4025, **_SCALE),
    Command("OPB_SCALE", 0x4026, **_SCALE),
    Command("ACC_FORMAT", 0x0124, Field(0, 2, (32, 40, 16))),
    Command(
        "ACTIVATION",
        0x0125,
        function=Field(0, 5),
        clamped_as=Field(12, 3, {0: None, 2: "uint8", 3: "int8", 5: "int16"}),  # None: the output
    ),
    Command("IFM_IB_END", 0x010D, _BANK),
    Command("IFM2_IB_START", 0x018D, _BANK),
    Command("AB_START", 0x012D, _BANK),
    *shared.stream("SCALE1", 0x4092),
    Command("DMA0_SRC_REGION", 0x0130, **_DMA_END),
    Command("DMA0_DST_REGION", 0x0131, **_DMA_END),
    Command("DMA0_SKIP0", 0x4033, _STRIDE),
    Command("DMA0_SKIP1", 0x4034, _STRIDE),
)
