"""Describes a step by the combinations of settings that it asks of the hardware.

Settings that meet in one unit of the NPU are named together, since each may work alone and still
fail with another: tiles work, and so does NHWC, but not the two at once. Settings of different
units are named apart. So a step is a handful of phrases:

    conv from int8 to int8, with a table
    conv of 8 bits
    results with double rounding
    conv window, strided, padded
    conv ifm of 8 bits in NHCWB16, tiled in height, padded
    conv ofm of 8 bits in NHWC

Sizes, addresses and the values of scales are in none of them.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Literal

from cascader.device.datapath import SUBKERNEL
from cascader.device.memory import BRICK, Layout
from cascader.integers import ceil_div
from cascader.operators.geometry import Padding, Shape
from cascader.operators.npu import (
    BINARY,
    ELEMENT_BYTES,
    ELEMENTWISE,
    UNIT,
    Activation,
    Kind,
    OperandScaling,
    Operation,
    StoredOrder,
    Upscale,
)
from cascader.program.steps import FeatureMap, NpuStep

Role = Literal["ifm", "ifm2", "ofm"]

TILED_IN_HEIGHT = "tiled in height"
TILED_CHAIN = "chain with a map in tiles"
_UPSCALES = {Upscale.NONE: "", Upscale.NEAREST: "upscaled", Upscale.ZEROS: "upscaled with zeros"}


def _shape_of(operand: FeatureMap | None) -> Shape | None:
    return operand.shape if operand else None


def combinations_of(step: NpuStep) -> Iterator[str]:
    operation, padded = step.operation, any(step.padding)
    yield from of_arithmetic(operation)
    if operation.kind not in ELEMENTWISE:
        yield of_window(operation, step.padding)
    if operation.kind in BINARY:
        yield of_second_operand(operation, _shape_of(step.ifm2), step.computed)
    for link in step.chain:
        yield from of_link(link.operation, _shape_of(link.operand), step.computed)
    if step.chain and any(any(_tiles(box)) for box in (*step.inputs, step.ofm)):
        yield TILED_CHAIN
    if step.short_accumulators:
        yield "accumulator banks sized for one row under a taller block"
    maps: list[tuple[Operation, Role, FeatureMap | None]] = [
        (operation, "ifm", step.ifm),
        (operation, "ifm2", step.ifm2),
        *((link.operation, "ifm2", link.operand) for link in step.chain),
        ((step.chain[-1] if step.chain else step).operation, "ofm", step.ofm),
    ]
    for user, role, box in maps:
        if box:
            traits = (*_tiles(box), *_strides(box, element_bytes(user, role)))
            yield of_operand(user, role, box.layout, padded, traits)


def of_chain(operations: Sequence[Operation], inputs: int) -> Iterator[str]:
    tables = sum(each.activation is not Activation.NONE for each in operations)
    yield f"chain after {unit_of(operations[0])}"
    yield f"chain of {len(operations)} operations"
    yield f"chain with {inputs} of its inputs in memory"
    yield f"chain with {min(tables, 2)} of its operations looked up"


def of_link(operation: Operation, operand: Shape | None, result: Shape) -> Iterator[str]:
    """Of an operation in a U85's chain. `operand` is what it reads from memory, if anything."""
    yield from of_arithmetic(operation)
    if operation.kind in BINARY and (operand or operation.scalar is not None):
        yield of_second_operand(operation, operand, result)
    elif operation.kind in BINARY:
        yield "chain that takes one result for both operands"


@lru_cache(maxsize=4096)
def of_arithmetic(operation: Operation) -> tuple[str, ...]:
    """The path from the operands' types to the result's, and how values are scaled on it."""
    kind, activation = operation.kind, operation.activation
    sources = dict.fromkeys(filter(None, (operation.ifm_dtype, operation.ifm2_dtype)))
    function = "a table" if activation is Activation.TABLE else activation
    one_scaled = operation.operand_scaling in (OperandScaling.A, OperandScaling.B)
    return (
        phrase(
            f"{kind} from {' and '.join(sources)} to {operation.ofm_dtype}",
            activation is not Activation.NONE and f"with {function}",
            bool(operation.index_dtype) and f"indexed by {operation.index_dtype}",
        ),
        phrase(
            f"{kind} of {8 * element_bytes(operation, 'ifm')} bits",
            kind not in ELEMENTWISE and operation.accumulator_bits > 32 and "wide accumulators",
            # Vela subtracts it afterwards or uses a convolution, for this kind alone.
            kind is Kind.REDUCE_SUM and operation.ifm_zero_point != 0 and "an input zero point",
            one_scaled and f"one operand scaled with {operation.operand_rounding} rounding",
        ),
        f"results with {operation.rounding} rounding",  # one unit finishes every kind
        *(_of_scales(operation) if operation.is_native else ()),
    )


def _of_scales(operation: Operation) -> Iterator[str]:
    """A U85 has a scale on each operand and on the result, which not every kind is seen to use."""
    kind, bits = operation.kind, 8 * element_bytes(operation, "ifm")
    multiplier, shift = operation.output_scale or UNIT
    if any(each.multiplier != 1 << each.shift for each in (operation.scale_a, operation.scale_b)):
        yield f"{kind} of {bits} bits with scaled operands"
    if multiplier != 1 << shift:
        yield f"{kind} of {bits} bits with an output scale"
    if bits == 16 and (operation.ifm_zero_point or operation.ifm2_zero_point):
        yield f"an input of {operation.ifm_dtype} with a zero point"
    if not -128 <= operation.ofm_zero_point <= (255 if "uint" in operation.ofm_dtype else 127):
        yield f"a result of {operation.ofm_dtype} with a zero point beyond 8 bits"


@lru_cache(maxsize=4096)
def of_window(operation: Operation, padding: Padding) -> str:
    window = operation.window
    if operation.resampling:
        sampling, *ratios = operation.resampling
        return phrase(f"resize, {sampling}", any(n < d for n, d in ratios) and "shrinking")
    # A whole transposed convolution starts in its padding. One stripe of it need not.
    starts_inside = operation.upscale is Upscale.ZEROS and (
        (window.height > 1 and not padding.top) or (window.width > 1 and not padding.left)
    )
    return phrase(
        f"{operation.kind} window",
        max(window.span_y, window.span_x) > SUBKERNEL and "in pieces",
        max(window.stride_y, window.stride_x) > 1 and "strided",
        max(window.dilation_y, window.dilation_x) > 1 and "dilated",
        _UPSCALES[operation.upscale],
        starts_inside and "starting inside the map",
        any(padding) and "padded",
    )


def of_second_operand(operation: Operation, shape: Shape | None, result: Shape) -> str:
    """`shape` is None for a scalar."""
    axes = zip(Shape._fields, shape or result, result, strict=True)
    broadcast = [name for name, have, need in axes if have < need]
    return phrase(
        "elementwise with a scalar" if shape is None else "elementwise with a second map",
        bool(broadcast) and f"broadcast in {' and '.join(broadcast)}",
        operation.reversed_operands and "reversed",
    )


def of_operand(
    operation: Operation, role: Role, layout: Layout, padded: bool, traits: tuple[str, ...] = ()
) -> str:
    """How one feature map is addressed. `traits` are its tiles and its unusual strides."""
    bits = 8 * element_bytes(operation, role)
    is_turned = role == "ofm" and operation.transpose is not StoredOrder.HWC
    reverse = operation.reverse if role == "ofm" else None
    return phrase(
        f"{unit_of(operation)} {role} of {bits} bits in {layout.name}",
        *traits,
        role == "ifm" and _UPSCALES[operation.upscale],
        role == "ifm" and padded and "padded",
        is_turned and f"transposed to {operation.transpose.name}",
        reverse is not None and f"reversed in {Shape._fields[reverse]}",
    )


def unit_of(operation: Operation) -> str:
    """One command runs every elementwise function, and they all fetch and store alike."""
    return "elementwise" if operation.kind in ELEMENTWISE else operation.kind


def element_bytes(operation: Operation, role: Role) -> int:
    dtype = operation.ofm_dtype if role == "ofm" else operation.ifm_dtype
    return ELEMENT_BYTES[(role == "ifm2" and operation.ifm2_dtype) or dtype]


def stride_kinds(*axes: tuple[int, int]) -> tuple[str, ...]:
    """What is unusual about some extents and their strides, given from the outermost axis in.

    Nothing is if each axis steps over all that lies within it, whatever gap it leaves.
    """
    moving = [(extent, stride) for extent, stride in axes if extent > 1]
    kinds = {
        "a stride of 0": any(stride == 0 for _, stride in moving),
        "a negative stride": any(stride < 0 for _, stride in moving),
    }
    sizes = [(abs(stride), extent) for extent, stride in moving if stride]
    kinds["transposed strides"] = sizes != sorted(sizes, reverse=True)
    span = 0
    for stride, extent in sorted(sizes):
        kinds["overlapping strides"] = kinds.get("overlapping strides", False) or stride <= span
        span += stride * (extent - 1)
    return tuple(kind for kind, found in kinds.items() if found)


def _strides(box: FeatureMap, size: int) -> tuple[str, ...]:
    height, width, depth = box.shape
    rows, columns = (height, box.stride_y), (width, box.stride_x)
    if box.layout is Layout.NHWC:
        return stride_kinds(rows, columns, (depth, size))
    return stride_kinds(rows, (ceil_div(depth, BRICK), box.stride_c), columns)


def _tiles(box: FeatureMap) -> Iterator[str]:
    tiles, (height, width, _) = box.tiles, box.shape
    wide = width > tiles.width0
    if height > tiles.height0 or (wide and height > tiles.height1):
        yield TILED_IN_HEIGHT
    if wide:
        yield "tiled in width"


def phrase(*parts: str | bool) -> str:
    return ", ".join(part for part in parts if isinstance(part, str) and part)
