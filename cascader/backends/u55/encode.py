"""The registers that a step sets on a U55 or U65.

Where the hardware offers a choice, the values are those that Vela's default core writes.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from cascader.backends import shared_commands as shared
from cascader.backends.backend import Settings, Start
from cascader.backends.regions import INTERNAL, Stretch
from cascader.backends.u55.commands import COMMANDS, FIRST_TABLE, FUNCTIONS
from cascader.backends.u55.datapath import partition
from cascader.device.blocks import demand_of
from cascader.device.description import Npu
from cascader.device.families import Family
from cascader.device.job import Dataflow
from cascader.device.memory import Layout
from cascader.device.timing import SharedBanks
from cascader.errors import InputError
from cascader.operators.npu import (
    BINARY,
    ELEMENTWISE,
    UNIT,
    WEIGHTED,
    Activation,
    Kind,
    OperandScaling,
    Operation,
    Scale,
    Traversal,
)
from cascader.program.steps import TABLE_BYTES, Indexing, NpuStep, Repeat

_TILES = "REGION BASE0 BASE1 BASE2 BASE3 HEIGHT0 HEIGHT1 WIDTH0"
_REST = "STRIDE_C STRIDE_Y STRIDE_X ZERO_POINT PRECISION"
ORDER = [
    prefix + name
    for prefix, names in (
        ("IFM_", f"{_TILES} DEPTH {_REST} UPSCALE"),
        ("OFM_", f"{_TILES} HEIGHT WIDTH DEPTH {_REST}"),
        ("", "IFM_PAD_TOP IFM_PAD_LEFT IFM_PAD_BOTTOM IFM_PAD_RIGHT"),
        ("KERNEL_", "HEIGHT WIDTH STRIDE"),
        ("IFM2_", f"{_TILES} {_REST} BROADCAST"),
        *((name, "_REGION _BASE _LENGTH 1_BASE 1_LENGTH") for name in ("WEIGHT", "SCALE")),
        ("OFM_BLK_", "HEIGHT WIDTH DEPTH"),
        ("", "IFM_IB_END AB_START IFM2_IB_START ACC_FORMAT IFM2_SCALAR OPA_SCALE OPB_SCALE"),
        ("", "OFM_SCALE ACTIVATION ACTIVATION_MIN ACTIVATION_MAX BLOCKDEP"),
        ("DMA0_", "SRC_REGION SRC DST_REGION DST LEN"),
        ("OP_", "KERNEL_WAIT DMA_WAIT CONV DEPTHWISE POOL ELEMENTWISE DMA_START"),
    )
    for name in names.split()
]
RESENT = frozenset[str]()

_VERSION = 0x10060000  # of the architecture: 1.0.6
_REVISION = 0x6001  # of the product, which every file of Vela's in COP2 states too
_CONFIGURATIONS = {
    Family.U55: {32: 0x1005, 64: 0x1006, 128: 0x1807, 256: 0x3008},
    Family.U65: {256: 0x10003008, 512: 0x10006009},
}
_SCALED_ELEMENTWISE = frozenset({Kind.ADD, Kind.SUB, Kind.MUL, Kind.LRELU, Kind.ABS})
_FUNCTION_CODES = {activation: code for code, activation in FUNCTIONS.items()}


def identity(npu: Npu, is_second_format: bool) -> tuple[int, int]:
    if npu.macs_per_cycle not in _CONFIGURATIONS[npu.family]:
        raise InputError(f"Arm's driver does not know {npu.name}")
    return _CONFIGURATIONS[npu.family][npu.macs_per_cycle], _VERSION | _REVISION * is_second_format


def opening(npu: Npu) -> bytes:
    cores = COMMANDS["CORES"]
    return cores.encode(cores.pack(npu.cores)) if npu.family is Family.U65 else b""


def transfer(
    npu: Npu, spans: Sequence[Stretch], repeats: tuple[Repeat, ...], indexing: Indexing | None
) -> Settings:
    if repeats or indexing:
        raise OverflowError("the NPU cannot take a strided or indexed transfer")
    source, destination = spans
    region, address, _ = destination
    if region == INTERNAL:
        assert isinstance(npu.storage, SharedBanks)
        address += npu.storage.banks * npu.storage.bank_bytes - TABLE_BYTES
    ends = dict(zip(("DMA0_SRC_REGION", "DMA0_SRC", "DMA0_LEN"), source, strict=True))
    return {**ends, "DMA0_DST_REGION": region, "DMA0_DST": address, "OP_DMA_START": 0}


def streams(npu: Npu, weights: list[Stretch], scales: list[Stretch]) -> Settings:
    settings: Settings = {}
    for name, (first, *others) in (("WEIGHT", weights), ("SCALE", scales)):
        region, base, length = first
        settings |= {f"{name}_REGION": region, f"{name}_BASE": base, f"{name}_LENGTH": length}
        if npu.cores > 1:
            _, base, length = others[0] if others else (region, base, 0)
            settings |= {f"{name}1_BASE": base, f"{name}1_LENGTH": length}
    return settings


def starts(step: NpuStep) -> tuple[Start]:
    ifm, ofm, ifm2 = step.ifm, step.ofm, step.ifm2
    layouts = ifm.layout, ofm.layout, ifm2.layout if ifm2 else Layout.NHWC
    shapes = ifm.shape, ifm2 and ifm2.shape, ofm.shape, step.block, step.padding
    return ((ifm, ifm2, ofm, (step.operation, step.traversal, step.table_slot, layouts, *shapes)),)


@lru_cache(maxsize=1 << 13)
def kernel_settings(npu: Npu, fields: tuple[Any, ...]) -> Settings:
    operation, traversal, table_slot, layouts, ifm, ifm2, ofm, block, padding = fields
    elementwise = operation.kind in ELEMENTWISE
    if elementwise and ifm != ofm:
        raise OverflowError("the NPU cannot take a first operand that is broadcast")
    axes = shared.broadcast_axes(ifm2, ofm)
    settings = _arithmetic(operation, any(padding), traversal, table_slot, layouts, axes)
    settings = settings | shared.sizes(ofm, block, None if elementwise else padding)
    demand = demand_of(npu, operation, ifm.depth, Dataflow(traversal))._replace(
        wide_accumulators=operation.accumulator_bits > 32,
        input_areas=2 if ifm2 else 1,
        uses_table=operation.activation is Activation.TABLE,
    )
    # A single row under a flat window leaves the micro-block's second row of accumulators unused.
    # Vela counts on that only where the block is no taller than the micro-block.
    flat = ofm.height == operation.window.height == 1
    one_row = flat and block.height == npu.micro_blocks[0].height == 2
    input_end, start, fits = partition(npu, demand, block.height, block.width, block.depth, one_row)
    if not fits:
        raise OverflowError("its block does not fit the NPU's banks")
    settings |= {"IFM_DEPTH": ifm.depth, "IFM_IB_END": start if elementwise else input_end}
    return settings | {"AB_START": start} | ({"IFM2_IB_START": input_end} if ifm2 else {})


@lru_cache(maxsize=1 << 11)
def _arithmetic(
    operation: Operation,
    is_padded: bool,
    traversal: Traversal,
    table_slot: int,
    layouts: tuple[Layout, Layout, Layout],
    broadcast_axes: int,
) -> Settings:
    _check(operation, is_padded)
    kind, scaling = operation.kind, operation.operand_scaling
    both = scaling is OperandScaling.BOTH
    ifm = {} if both else {"scaling": scaling, "rounding": operation.operand_rounding}
    is_global = kind in _SCALED_ELEMENTWISE if kind in ELEMENTWISE else kind not in WEIGHTED
    ofm = {"global_scale": is_global, "rounding": operation.rounding}
    activation, low, high = activation_fields(operation, table_slot)
    fields: dict[str, dict[str, Any]] = {
        "IFM_PRECISION": {**shared.element(operation.ifm_dtype), "layout": layouts[0], **ifm},
        "OFM_PRECISION": {**shared.element(operation.ofm_dtype), "layout": layouts[1], **ofm},
        "IFM_UPSCALE": {"value": operation.upscale},
        "ACC_FORMAT": {"value": operation.accumulator_bits},
        "ACTIVATION": activation,
    }
    plain = {"IFM_ZERO_POINT": operation.ifm_zero_point, "OFM_ZERO_POINT": operation.ofm_zero_point}
    plain |= {"ACTIVATION_MIN": low, "ACTIVATION_MAX": high, **shared.start_of(COMMANDS, kind)}
    if kind not in ELEMENTWISE:
        order = traversal if kind is Kind.CONV else Traversal.DEPTH_FIRST
        plain |= shared.window(operation.window, order)
    if kind in BINARY and operation.ifm2_dtype:
        fields["IFM2_PRECISION"] = {**shared.element(operation.ifm2_dtype), "layout": layouts[2]}
        flags = {"reversed": operation.reversed_operands, "scalar": operation.scalar is not None}
        fields["IFM2_BROADCAST"] = {"axes": broadcast_axes, **flags}
        plain["IFM2_ZERO_POINT"] = operation.ifm2_zero_point
    if operation.scalar is not None:
        plain["IFM2_SCALAR"] = operation.scalar
    if kind in (Kind.ADD, Kind.SUB):
        fields["OPA_SCALE"] = operation.scale_a._asdict()
        fields["OPB_SCALE"] = operation.scale_b._asdict() if both else {}
    if scale := output_scale(operation, is_padded):
        fields["OFM_SCALE"] = scale._asdict()
    return plain | {name: COMMANDS[name].pack(**each) for name, each in fields.items()}


def _check(operation: Operation, is_padded: bool) -> None:
    kind, scale = operation.kind, operation.output_scale
    both = operation.operand_scaling is OperandScaling.BOTH
    faults = {
        "one scale for all channels of a filter": kind in WEIGHTED and scale,
        "a scale on an average with padding": (
            kind is Kind.AVERAGE_POOL and is_padded and scale not in (None, UNIT)
        ),
        "two operand scales of more than 16 bits": both
        and any(s.shift or s.multiplier >> 16 for s in (operation.scale_a, operation.scale_b)),
        "40-bit accumulators for anything but a 16-bit sum": operation.accumulator_bits == 40
        and (operation.ifm_dtype != "int16" or kind in (Kind.MAX_POOL, Kind.AVERAGE_POOL)),
    }
    for fault, found in faults.items():
        if found:
            raise OverflowError(f"the NPU cannot take {fault}")


def output_scale(operation: Operation, is_padded: bool) -> Scale | None:
    """The OFM_SCALE register, which weighted kinds leave alone."""
    if operation.kind in WEIGHTED:
        return None
    # Only with padding does the NPU count an average's taps itself, and a stripe may have none.
    taps = operation.window.height * operation.window.width
    if operation.kind is not Kind.AVERAGE_POOL or is_padded or taps == 1:
        return operation.output_scale or UNIT
    # Slightly over 1 / taps, so that halves round away from zero as in TFLite.
    bits = (taps - 1).bit_length()
    return operation.output_scale or Scale((2**31 + 1 << bits) // taps, 31 + bits)


def activation_fields(operation: Operation, table_slot: int) -> tuple[dict[str, Any], int, int]:
    """Those of ACTIVATION, and its least and greatest value."""
    table = operation.activation is Activation.TABLE
    code = FIRST_TABLE + table_slot if table else _FUNCTION_CODES[operation.activation]
    dtype, clamped_as = operation.ofm_dtype, None
    if dtype == "int32":
        # The limits have 16 bits, and apply to such a result only if it is first narrowed.
        dtype = "int8" if table else "int16"
        clamped_as = dtype if table or operation.clamp else None
    limits = np.iinfo(dtype)
    low, high = operation.clamp or (limits.min, limits.max)
    return {"function": code, "clamped_as": clamped_as}, max(low, limits.min), min(high, limits.max)
