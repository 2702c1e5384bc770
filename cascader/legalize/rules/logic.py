"""What the U85 adds: comparisons, logic, selection, casts and division."""

import math

import numpy as np

from cascader.backends.u85.operations import native
from cascader.device.description import Device
from cascader.device.families import Capability
from cascader.graph.layer import Layer
from cascader.graph.lookup import MOST_INDICES
from cascader.graph.tensor import Tensor
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.constraints import logic_limits, move_limits, npu_dtype
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import quantization_of, quantize_scale, value_range
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import exact, pooling
from cascader.legalize.rules.bits import keep_low_bits
from cascader.legalize.rules.elementwise import (
    Operand,
    apply,
    compute,
    operands,
    plain,
    quantizations_of,
)
from cascader.operators.layers import AS_IS, Binary, Logic, LogicFunction, Lookup
from cascader.operators.npu import COMPARISONS, UNIT, Kind, Operation, Scale

_COMPARISON_GAIN = 256  # by which TFLite widens quantised operands before it rescales them
_KINDS = {
    LogicFunction.EQUAL: Kind.EQ,
    LogicFunction.NOT_EQUAL: Kind.NE,
    LogicFunction.GREATER: Kind.GT,
    LogicFunction.GREATER_EQUAL: Kind.GE,
    LogicFunction.LESS: Kind.GT,
    LogicFunction.LESS_EQUAL: Kind.GE,
    LogicFunction.LOGICAL_AND: Kind.AND,
    LogicFunction.LOGICAL_OR: Kind.OR,
}
_SWAPPED = (LogicFunction.LESS, LogicFunction.LESS_EQUAL)


@legalizes(*_KINDS, inputs=2, constraint=logic_limits)
def comparison(builder: Builder) -> None:
    function, first, second = builder.operator(Logic).function, builder.input(0), builder.input(1)
    require(first.dtype == second.dtype, f"operands are {first.dtype} and {second.dtype}")
    require(builder.output.dtype == "bool", f"it gives bool, not {builder.output.dtype}")
    a, b, dtype = Strided.of(first), Strided.of(second), npu_dtype(first)
    quantization = quantization_of(first)
    keeps_order = quantization == quantization_of(second) and (
        quantization.scale * _COMPARISON_GAIN >= 1
    )
    # Of 16 bits, LiteRT rescales only for a test of equality.
    is_equality = function in (LogicFunction.EQUAL, LogicFunction.NOT_EQUAL)
    is_wide = first.dtype == "int16" and is_equality and first.quantization
    if (first.dtype in ("int8", "uint8") or is_wide) and not keeps_order:
        a, b, dtype = _as_compared(builder, first), _as_compared(builder, second), "int32"
    a, b = (b, a) if function in _SWAPPED else (a, b)
    _apply(builder, plain(_KINDS[function], dtype, "int8"), a, b, Strided.of(builder.output))


def _apply(builder: Builder, operation: Operation, a: Operand, b: Operand, result: Strided) -> None:
    """The NPU sets every bit of a true comparison, where a boolean has only the last."""
    if builder.can(Capability.LOGIC) and operation.kind in COMPARISONS:
        a, b = compute(builder, "mask", native(operation), a, b), 1
        operation = plain(Kind.AND, operation.ofm_dtype)
    apply(builder, operation, a, b, result)


def _as_compared(builder: Builder, tensor: Tensor) -> Strided:
    return _widened(builder, tensor, Scale(_COMPARISON_GAIN), quantization_of(tensor).scale)


def _widened(builder: Builder, tensor: Tensor, gain: Scale, scale: float) -> Strided:
    """The steps from the zero point, times `gain` and then `scale`, as int32."""
    widen = plain(Kind.ADD, tensor.dtype, "int32").but(
        ifm_zero_point=quantization_of(tensor).zero_point,
        scale_a=gain,
        output_scale=quantize_scale(scale),
    )
    return compute(builder, "widened", widen, Strided.of(tensor), 0)


@legalizes("logical_not", inputs=1, constraint=logic_limits)
def logical_not(builder: Builder) -> None:
    _negate(builder, builder.input(), builder.output)


def _negate(builder: Builder, source: Tensor, result: Tensor) -> None:
    if builder.can(Capability.LOGIC):
        apply(builder, plain(Kind.SUB, "int8"), 1, Strided.of(source), Strided.of(result))
    else:
        _against_zero(builder, Kind.EQ, source, result)


def _affirm(builder: Builder, source: Tensor, result: Tensor) -> None:
    _against_zero(builder, Kind.ADD if builder.can(Capability.LOGIC) else Kind.NE, source, result)


def _against_zero(builder: Builder, kind: Kind, source: Tensor, result: Tensor) -> None:
    operation = plain(kind, npu_dtype(source), npu_dtype(result))
    _apply(builder, operation, Strided.of(source), 0, Strided.of(result))


@legalizes("reduce_all", "reduce_any", inputs=1, constraint=logic_limits)
def all_or_any(builder: Builder) -> None:
    """All are true if none is false."""
    logic, source, result = builder.operator(Logic), builder.input(), builder.output
    mark = _negate if logic.function is LogicFunction.REDUCE_ALL else _affirm
    marks = builder.temporary("marks", source.shape, "int8").tensor
    found = builder.temporary("found", result.shape, "int8").tensor
    mark(builder, source, marks)
    pooling.maximum(builder, *pooling.arranged(builder, marks, logic.axes, found))
    mark(builder, found, result)


@legalizes("select", "select_v2", inputs=3, constraint=logic_limits)
def select(builder: Builder) -> None:
    """b ^ ((a ^ b) & mask), where the mask has every bit set under a true condition."""
    condition, a, b = (Strided.of(builder.input(index)) for index in range(3))
    result = Strided.of(builder.output)
    require(a.dtype == b.dtype == result.dtype, f"it takes {a.dtype} and {b.dtype} unchanged")
    dtype = f"int{8 * a.tensor.element_bytes}"
    mask = compute(builder, "mask", plain(Kind.SUB, "int8", dtype), 0, condition)
    differences = compute(builder, "differences", plain(Kind.XOR, dtype), a, b)
    chosen = compute(builder, "chosen", plain(Kind.AND, dtype), differences, mask)
    apply(builder, plain(Kind.XOR, dtype), chosen, b, result)


@legalizes("cast", inputs=1, constraint=move_limits)
def cast(builder: Builder) -> None:
    source, result = builder.input(), builder.output
    if source.dtype == result.dtype:
        builder.copy(Strided.of(source), Strided.of(result))
    elif source.dtype == "int64":
        _from_words(builder, Strided.of(source).viewed((-1,)).words(), result)
    elif result.dtype == "int64":
        _to_words(builder, source, Strided.of(result).viewed((-1,)).words())
    elif builder.device.npu.can(Capability.INDEXED_TRANSFERS):
        _cast(builder, source, result)
    elif np.can_cast(source.dtype, result.dtype):
        exact.rescale_map(builder, Strided.of(source), AS_IS, Strided.of(result))
    else:
        keep_low_bits(builder, Strided.of(source), Strided.of(result))


def _from_words(builder: Builder, words: Strided, result: Tensor) -> None:
    is_last = result.dtype == "int32"
    low = Strided.of(result) if is_last else builder.temporary("low", result.shape, "int32")
    if result.dtype == "bool":
        apply(builder, plain(Kind.OR, "int32"), words[:, :1], words[:, 1:], low.viewed((-1, 1)))
    else:
        builder.copy(words[:, :1], low.viewed((-1, 1)))
    if not is_last:
        _cast(builder, low.tensor, result)


def _to_words(builder: Builder, source: Tensor, words: Strided) -> None:
    if source.dtype != "int32":
        narrow, source = source, builder.temporary("low", source.shape, "int32").tensor
        _cast(builder, narrow, source)
    low = Strided.of(source).viewed((-1, 1))
    builder.copy(low, words[:, :1])
    negative = compute(builder, "negative", plain(Kind.MIN, "int32"), low, 0)
    apply(builder, plain(Kind.MAX, "int32"), negative, -1, words[:, 1:])


def _cast(builder: Builder, source: Tensor, result: Tensor) -> None:
    """Narrowing keeps the low bits, as in C."""
    bits = 8 * result.element_bytes
    if result.dtype == "bool":
        _against_zero(builder, Kind.NE, source, result)
    elif builder.can(Capability.LOGIC) and result.element_bytes > source.element_bytes:
        widen = Operation(Kind.AVERAGE_POOL, npu_dtype(source), result.dtype, output_scale=UNIT)
        write, read = builder.as_map(Strided.of(result), Strided.of(source))
        builder.pointwise(widen, [read], write)
    elif builder.can(Capability.LOGIC) and result.element_bytes < source.element_bytes:
        # The NPU saturates as it narrows, so the low bits are first made a signed number.
        sign, dtype = 1 << bits - 1, source.dtype
        low = compute(builder, "low", plain(Kind.AND, dtype), Strided.of(source), 2 * sign - 1)
        flipped = compute(builder, "flipped", plain(Kind.XOR, dtype), low, sign)
        apply(builder, plain(Kind.SUB, dtype, f"int{bits}"), flipped, sign, Strided.of(result))
    elif result.element_bytes > source.element_bytes:
        _against_zero(builder, Kind.ADD, source, result)
    elif result.element_bytes == source.element_bytes:
        apply(builder, plain(Kind.OR, f"int{bits}"), Strided.of(source), 0, Strided.of(result))
    else:
        low_bits = plain(Kind.AND, source.dtype, f"uint{bits}")
        apply(builder, low_bits, Strided.of(source), (1 << bits) - 1, Strided.of(result))


@legalizes("div", inputs=2, constraint=logic_limits)
def divide(builder: Builder) -> None:
    if builder.operator(Binary).rescale:
        exact.binary(builder)
        return
    a, b, result = operands(builder)
    require(a.dtype == result.dtype, f"it keeps its type; this takes {a.dtype} to {result.dtype}")
    if a.dtype == "int32":
        exact.binary(builder)
        return
    require(a.tensor.quantization, f"it divides int32 or quantised tensors, not bare {a.dtype}")
    above, below, after = quantizations_of(a, b, result)
    gain = above.scale / below.scale / after.scale
    # The dividend is scaled as far up as int32 allows, and the spare bits round the quotient.
    largest = gain * max(abs(end - above.zero_point) for end in value_range(a.dtype))
    spare_bits = min(31 - math.frexp(largest)[1], 31)
    require(spare_bits >= 0, f"its dividend fits int32 once rescaled; this reaches {largest:.3g}")
    dividend = _widened(builder, a.tensor, UNIT, math.ldexp(gain, spare_bits))
    divisor = _widened(builder, b.tensor, UNIT, 1)
    quotient = compute(builder, "quotient", plain(Kind.DIV, "int32"), dividend, divisor)
    narrow = plain(Kind.SHR, "int32", result.dtype).but(ofm_zero_point=after.zero_point)
    apply(builder, narrow, quotient, spare_bits, result)


def _lookup_limits(layer: Layer, device: Device) -> str | None:
    if not device.npu.can(Capability.INDEXED_TRANSFERS):
        what = "its condition is" if layer.op == "cond_if" else "its indices are"
        return f"{what} computed at run time, which only the U85 takes; this is {device.name}"
    return None


@legalizes(Lookup.op_name, inputs=2, constraint=_lookup_limits)
def look_up_rows(builder: Builder) -> None:
    table, indices, result = builder.input(0), builder.input(1), builder.output
    batches = builder.operator(Lookup).batches
    require("int" in table.dtype or table.dtype == "bool", f"it reads {table.dtype}")
    require(table.dtype == result.dtype, f"it keeps {table.dtype}, but gives {result.dtype}")
    require(table.size and result.size, "it has an empty tensor")
    if indices.dtype == "int16":
        indices = exact.widened(builder, Strided.of(indices), AS_IS).tensor
    is_narrow = indices.dtype == "int32"
    require(
        is_narrow or (indices.dtype, batches) == ("int64", 1), f"its indices are {indices.dtype}"
    )
    count = max(math.prod(indices.shape) // batches, batches)
    require(count <= MOST_INDICES, f"it takes at most {MOST_INDICES:,} indices, not {count:,}")
    builder.look_up(batches, table, indices)
