"""The registers that a step sets on a U85: those that Vela would, and in its order.

Operand A is always in the IFM's registers, so reversed operands change places.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from cascader.backends import shared_commands as shared
from cascader.backends.backend import Port, Settings, Start
from cascader.backends.regions import Stretch
from cascader.backends.u85.commands import COMMANDS, SCALAR, WEIGHT_STREAMS, Whereabouts
from cascader.backends.u85.operations import function_of, native
from cascader.backends.u85.sizes import SIZES, size_of
from cascader.device.description import Npu
from cascader.device.memory import Layout
from cascader.errors import InputError
from cascader.operators.geometry import NO_PADDING, Shape
from cascader.operators.npu import (
    BINARY,
    ELEMENTWISE,
    UNIT,
    WEIGHTED,
    Kind,
    Operation,
    Resampling,
    Traversal,
)
from cascader.program.steps import TABLE_SLOT_BYTES, Accumulators, Indexing, NpuStep, Repeat

_TILES = "PRECISION REGION BASE0 BASE1 BASE2 BASE3 HEIGHT0 HEIGHT1 WIDTH0"
_REST = "STRIDE_Y STRIDE_X STRIDE_C ZERO_POINT"
ORDER = [
    prefix + name
    for prefix, names in (
        ("", "BLOCKDEP IFM_SCALE IFM2_SCALE OFM_SCALE"),
        ("IFM_", f"{_TILES} DEPTH {_REST} UPSCALE PAD_TOP PAD_LEFT PAD_BOTTOM PAD_RIGHT"),
        ("OFM_", f"{_TILES} HEIGHT WIDTH DEPTH {_REST}"),
        ("", "KERNEL_HEIGHT KERNEL_WIDTH KERNEL_STRIDE WEIGHT_FORMAT WEIGHT_REGION"),
        *((name, "_BASE _LENGTH") for name in WEIGHT_STREAMS),
        ("", "SCALE_REGION SCALE_BASE SCALE_LENGTH ACTIVATION ACTIVATION_MIN ACTIVATION_MAX"),
        ("IFM2_", f"{_TILES} {_REST}"),
        ("", "SCALAR IFM_BROADCAST IFM2_BROADCAST"),
        ("RESIZE_", "X_OUTPUTS Y_OUTPUTS X_STEP Y_STEP X_PHASE Y_PHASE"),
        ("", "OFM_BLK_HEIGHT OFM_BLK_WIDTH OFM_BLK_DEPTH ACC_FORMAT"),
        ("DMA0_", "SRC_REGION SRC DST_REGION DST LEN"),
        ("DMA0_", "SIZE0 SRC_STRIDE0 DST_STRIDE0 SIZE1 SRC_STRIDE1 DST_STRIDE1"),
        ("DMA0_", "IDX_REGION IDX_MAX IDX IDX_SKIP1"),
        ("OP_", "DMA_WAIT KERNEL_WAIT CONV DEPTHWISE POOL ELEMENTWISE RESIZE DMA_START"),
    )
    for name in names.split()
]
RESENT = frozenset(
    ["OFM_PRECISION"]
    + [f"{port}_{name}" for port in ("IFM", "IFM2") for name in f"{_TILES} {_REST}".split()]
)
_VERSION = 0x20007000  # of the architecture


def identity(npu: Npu, is_second_format: bool) -> tuple[int, int]:
    if npu.macs_per_cycle not in SIZES:
        raise InputError(f"Arm's driver does not know {npu.name}")
    return SIZES[npu.macs_per_cycle].configuration, _VERSION


def opening(npu: Npu) -> bytes:
    return b""


def transfer(
    npu: Npu, spans: Sequence[Stretch], repeats: tuple[Repeat, ...], indexing: Indexing | None
) -> Settings:
    (region, address, length), (target, target_address, _) = spans[:2]
    settings = {"DMA0_SRC_REGION": region | COMMANDS["DMA0_SRC_REGION"].pack(repeats=len(repeats))}
    settings |= {"DMA0_SRC": address, "DMA0_DST_REGION": target, "DMA0_DST": target_address}
    settings["DMA0_SIZE0"] = 1
    for axis, repeat in enumerate(repeats):
        names = (f"DMA0_{name}{axis}" for name in ("SIZE", "SRC_STRIDE", "DST_STRIDE"))
        settings |= zip(names, repeat, strict=True)
        length //= repeat.times
    settings |= {"DMA0_LEN": length, "OP_DMA_START": 0}
    return _gathering(settings, spans[2], indexing) if indexing else settings


def _gathering(settings: Settings, indices: Stretch, indexing: Indexing) -> Settings:
    mode = settings["DMA0_SRC_REGION"] | COMMANDS["DMA0_SRC_REGION"].pack(indexed=True)
    own = {"SRC_REGION": mode, "SRC_STRIDE0": indexing.row_bytes}
    own |= {"IDX_REGION": indices[0], "IDX_MAX": indexing.rows - 1, "IDX": indices[1]}
    own |= {"IDX_SKIP1": indexing.skip_bytes} if "DMA0_SIZE1" in settings else {}
    return settings | {f"DMA0_{name}": value for name, value in own.items()}


def streams(npu: Npu, weights: list[Stretch], scales: list[Stretch]) -> Settings:
    settings = dict(zip(("SCALE_REGION", "SCALE_BASE", "SCALE_LENGTH"), scales[0], strict=True))
    if weights:
        names = WEIGHT_STREAMS[: size_of(npu).weight_streams]
        settings |= {"WEIGHT_REGION": weights[0][0], **{f"{name}_LENGTH": 0 for name in names}}
        for name, (_, base, length) in zip(names, weights, strict=False):
            settings |= {f"{name}_BASE": base, f"{name}_LENGTH": length}
    return settings


# An operand is its layout and shape if it is in memory, and otherwise where it is.
_Form = tuple[Layout, Shape] | Whereabouts


class _Mode(NamedTuple):
    """What all the operations of a step share, but their sizes."""

    micro_block: Shape | None
    traversal: Traversal
    sparse: bool
    fast_weights: bool
    accumulators: Accumulators
    stores: bool
    accumulator_bits: int


def starts(step: NpuStep) -> list[Start]:
    mode = step.micro_block, step.traversal, step.sparse, step.fast_weights, step.accumulators
    bits = native(step.operation).accumulator_bits  # a chain's links find them as they are
    common = (*mode, step.stores, bits), step.computed, step.block, step.phase
    first: Port = step.ifm
    links = [(link.operation, link.operand, link.table_slot, NO_PADDING) for link in step.chain]
    found: list[Start] = []
    for index, (operation, other, slot, padding) in enumerate(
        [(step.operation, step.ifm2, step.table_slot, step.padding), *links]
    ):
        a, b = _ports(operation, first, other)
        result = step.ofm if index == len(links) else index
        forms = _form(a), _form(b), _form(result)
        found.append((a, b, result, (operation, slot, padding, forms, *common)))
        first = index
    return found


def _ports(operation: Operation, first: Port, other: Port) -> tuple[Port, Port]:
    """What goes in the registers of the IFM and of IFM2."""
    kind = operation.kind
    if kind in BINARY:
        second = first if other is None and operation.scalar is None else other
        return (second, first) if operation.reversed_operands else (first, second)
    return first, first if native(operation).kind is Kind.RESCALE else other


def _form(port: Port) -> _Form:
    if port is None:
        return Whereabouts.NONE
    return Whereabouts.CHAINED if isinstance(port, int) else (port.layout, port.shape)


@lru_cache(maxsize=1 << 13)
def kernel_settings(npu: Npu, fields: tuple[Any, ...]) -> Settings:
    operation, slot, padding, forms, mode, computed, block, phase = fields
    operation = native(operation, any(padding))
    a, b, _ = forms
    places = tuple(each if isinstance(each, Whereabouts) else each[0] for each in forms)
    elementwise = operation.kind in ELEMENTWISE
    settings = _arithmetic(operation, slot, places, _Mode(*mode))
    settings = settings | shared.sizes(computed, block, None if elementwise else padding)
    if not isinstance(a, Whereabouts) and b is not Whereabouts.CHAINED:
        settings["IFM_DEPTH"] = a[1].depth
    if elementwise:
        settings["IFM_BROADCAST"] = _broadcast(a, computed)
        settings["IFM2_BROADCAST"] = _broadcast(b, computed) if operation.kind in BINARY else 0
    if operation.resampling:
        settings |= _resize(operation.resampling, a[1], block, phase)
    return settings


def _broadcast(form: _Form, computed: Shape) -> int:
    if isinstance(form, Whereabouts):
        return SCALAR if form is Whereabouts.NONE else 0
    return shared.broadcast_axes(form[1], computed)


def _resize(resampling: Resampling, read: Shape, block: Shape, phase: tuple[int, int]) -> Settings:
    settings = {"KERNEL_HEIGHT": read.height, "KERNEL_WIDTH": read.width, "IFM2_ZERO_POINT": 0}
    for axis, (outputs, inputs), size, first in zip(
        "YX", resampling[1:], block, phase, strict=False
    ):
        steps = *divmod(inputs, outputs), *divmod((size - 1) * inputs, outputs)
        settings[f"RESIZE_{axis}_STEP"] = COMMANDS[f"RESIZE_{axis}_STEP"].pack(*steps)
        settings |= {f"RESIZE_{axis}_OUTPUTS": outputs, f"RESIZE_{axis}_PHASE": first}
    return settings | {"OP_RESIZE": COMMANDS["OP_RESIZE"].pack(resampling.sampling)}


@lru_cache(maxsize=1 << 11)
def _arithmetic(
    operation: Operation, slot: int, places: tuple[Layout | Whereabouts, ...], mode: _Mode
) -> Settings:
    if mode.micro_block is None:
        raise OverflowError("it states no micro-block")
    kind, loads_sums = operation.kind, operation.kind is Kind.RESCALE
    fields = _inputs(operation, *places[:2]) | _output(operation, slot, places[2], mode.stores)
    fields["IFM_UPSCALE"] = {"value": operation.upscale}
    fields["ACC_FORMAT"] = {
        "bits": mode.accumulator_bits,
        "start": Accumulators.IFM2 if loads_sums else mode.accumulators,
        "stores": mode.stores,
        "micro_block": mode.micro_block[:2],
    }
    if kind in WEIGHTED or kind is Kind.MATMUL:
        fields["WEIGHT_FORMAT"] = {"fast": mode.fast_weights, "sparse": mode.sparse}
    settings = {
        name: each if isinstance(each, int) else COMMANDS[name].pack(**each)
        for name, each in fields.items()
    }
    if kind is Kind.RESIZE:
        return settings
    if kind not in ELEMENTWISE:
        order = mode.traversal if kind is Kind.CONV else Traversal.DEPTH_FIRST
        settings |= shared.window(operation.window, order)
    return settings | shared.start_of(COMMANDS, kind)


def _precision(dtype: str, place: Layout | Whereabouts) -> dict[str, Any]:
    if isinstance(place, Layout):
        return shared.element(dtype) | {"layout": place}
    layout = Layout.NHCWB16 if place is Whereabouts.CHAINED else Layout.NHWC
    return shared.element(dtype) | {"layout": layout, "storage": place}


def _inputs(
    operation: Operation, a: Layout | Whereabouts, b: Layout | Whereabouts
) -> dict[str, Any]:
    kind = operation.kind
    operands = [(operation.ifm_dtype, operation.ifm_zero_point)]
    if kind is Kind.RESCALE:
        operands.insert(0, ("int8", operation.ifm_zero_point))  # only IFM2 is read
    elif kind in BINARY or b is not Whereabouts.NONE:
        second = operation.ifm2_dtype or operation.ifm_dtype, operation.ifm2_zero_point
        operands.insert(0 if operation.reversed_operands else 1, second)
    fields: dict[str, Any] = {} if operation.scalar is None else {"SCALAR": operation.scalar}
    for name, (dtype, zero_point), place in zip(("IFM", "IFM2"), operands, (a, b), strict=False):
        fields |= {f"{name}_PRECISION": _precision(dtype, place), f"{name}_ZERO_POINT": zero_point}
    if kind in ELEMENTWISE:
        rounding = {
            "gain_bits": operation.operand_gain_bits,
            "rounding": operation.operand_rounding,
        }
        fields["IFM_SCALE"] = operation.scale_a._asdict() | rounding
        if kind in BINARY or kind is Kind.LRELU:
            fields["IFM2_SCALE"] = operation.scale_b._asdict() | rounding
    return fields


def _output(
    operation: Operation, slot: int, place: Layout | Whereabouts, stores: bool
) -> dict[str, Any]:
    precision = _precision(operation.ofm_dtype, place) | {
        "global_scale": operation.output_scale is not None,
        "reverse": operation.reverse,
        "transpose": operation.transpose,
    }
    limits = np.iinfo(operation.clamped_dtype)
    low, high = operation.clamp or (limits.min, limits.max)
    return {
        "OFM_PRECISION": precision if stores else precision | {"storage": Whereabouts.NONE},
        "OFM_ZERO_POINT": operation.ofm_zero_point,
        "OFM_SCALE": (operation.output_scale or UNIT)._asdict() | {"rounding": operation.rounding},
        "ACTIVATION": {
            "function": function_of(operation),
            "table": slot * TABLE_SLOT_BYTES // (operation.table_bytes or TABLE_SLOT_BYTES),
            "clamps": limits.bits <= 16 or operation.clamp is not None,
        },
        # The limits have 16 bits.
        "ACTIVATION_MIN": max(low, limits.min, -(1 << 15)),
        "ACTIVATION_MAX": min(high, limits.max, (1 << 16) - 1),
    }
