"""Operations on two operands that broadcast."""

import math

import numpy as np
from msgspec.structs import replace

from cascader.device.families import Capability
from cascader.graph.tensor import Tensor
from cascader.legalize.building.builder import Builder, Declined, require
from cascader.legalize.building.constraints import npu_dtype
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    quantization_of,
    quantize_scale,
    rescaling,
)
from cascader.legalize.building.stating import Quantizations, of_quantized
from cascader.legalize.building.strided import Strided
from cascader.operators.layers import Binary, BinaryFunction
from cascader.operators.npu import (
    Activation,
    Kind,
    Operation,
    Rounding,
    Scale,
)

Operand = Strided | int

_WRAPS = "TFLite wraps a square that int32 cannot hold, and the NPU saturates it"
_SCALED = (Kind.ADD, Kind.SUB, Kind.MUL)
KINDS = {
    BinaryFunction.ADD: Kind.ADD,
    BinaryFunction.SUB: Kind.SUB,
    BinaryFunction.MUL: Kind.MUL,
    BinaryFunction.MINIMUM: Kind.MIN,
    BinaryFunction.MAXIMUM: Kind.MAX,
    BinaryFunction.DIV: Kind.DIV,
    BinaryFunction.SHIFT_LEFT: Kind.SHL,
    BinaryFunction.SHIFT_RIGHT: Kind.SHR,
    BinaryFunction.BITWISE_AND: Kind.AND,
    BinaryFunction.BITWISE_OR: Kind.OR,
    BinaryFunction.BITWISE_XOR: Kind.XOR,
}


def plain(kind: Kind, dtype: str, result_dtype: str | None = None, shift: int = 0) -> Operation:
    """An operation on bare integers. Sums and products then lose `shift` bits."""
    return Operation(
        kind,
        dtype,
        result_dtype or dtype,
        ifm2_dtype=dtype,
        output_scale=Scale(1, shift) if kind in _SCALED else None,
        rounding=Rounding.NATURAL if kind is Kind.SHR else Rounding.DOUBLE,
    )


def product(dtype: str, quantizations: Quantizations) -> Operation:
    """TFLite's MUL."""
    layer = of_quantized(Binary(BinaryFunction.MUL), dtype, quantizations, None)
    return of_binary(layer, dtype, dtype)


def of_binary(layer: Binary, dtype: str, result_dtype: str) -> Operation:
    """With the layer's zero points and its last rescale, but without its operands' scales."""
    assert layer.rescale
    first, second = (operand.input_zero_point for operand in layer.operands)
    operation = rescaling(plain(KINDS[layer.function], dtype, result_dtype), layer.rescale)
    return operation.but(ifm_zero_point=first, ifm2_zero_point=second)


def apply(
    builder: Builder,
    operation: Operation,
    a: Operand,
    b: Operand,
    result: Strided,
    table: Tensor | None = None,
) -> Strided:
    """Compute `result` from `a` and `b`, for which the operation's two inputs stand in order.

    The hardware broadcasts only its second input, so this reverses the operands if need be.
    """
    first, second = (_operand(builder, item, operation.ifm_dtype) for item in (a, b))
    if table:
        operation = operation.but(activation=Activation.TABLE)
    if _covers(first, result):
        return _emit(builder, operation, first, second, result, table)
    if _covers(second, result):
        turned = operation.but(
            reversed_operands=True,
            ifm_zero_point=operation.ifm2_zero_point,
            ifm2_zero_point=operation.ifm_zero_point,
        )
        count = len(builder.parts)
        try:
            return _emit(builder, turned, second, first, result, table)
        except Declined:  # not every broadcast is proven with its operands reversed
            if len(builder.parts) > count:
                raise
    return _emit(builder, operation, _spread(builder, first, result.shape), second, result, table)


def _emit(
    builder: Builder,
    operation: Operation,
    first: Strided,
    second: Strided,
    result: Strided,
    table: Tensor | None,
) -> Strided:
    reads = [first, second]
    values = second.tensor.values
    if (
        values is not None
        and values.size == 1
        and (values.itemsize <= 2 or builder.can(Capability.WIDE_SCALARS))
    ):
        operation, reads = operation.but(scalar=int(values.item())), [first]
    write, *reads = builder.as_map(result, *reads)
    builder.pointwise(operation, reads, write, table=table)
    return result


def compute(
    builder: Builder,
    name: str,
    operation: Operation,
    a: Operand,
    b: Operand,
    table: Tensor | None = None,
) -> Strided:
    """Like `apply`, into a new temporary."""
    shape = np.broadcast_shapes(*(item.shape for item in (a, b) if isinstance(item, Strided)))
    result = builder.temporary(name, shape, operation.ofm_dtype)
    return apply(builder, operation, a, b, result, table)


def scale_wide(
    builder: Builder,
    source: Strided,
    scale: Scale,
    result: Strided,
    zero_point: int = 0,
    clamp: tuple[int, int] | None = None,
    rounding: Rounding = Rounding.DOUBLE,
) -> Strided:
    """Rescale int32. The hardware applies only the shift to it, so the multiplier is an operand."""
    operation = plain(Kind.MUL, "int32", result.dtype, scale.shift)
    operation = operation.but(ofm_zero_point=zero_point, clamp=clamp, rounding=rounding)
    return apply(builder, operation, source, scale.multiplier, result)


def _operand(builder: Builder, operand: Operand, dtype: str) -> Strided:
    return operand if isinstance(operand, Strided) else Strided.of(builder.scalar(operand, dtype))


def _covers(operand: Strided, result: Strided) -> bool:
    return math.prod(operand.shape) == math.prod(result.shape)


def _spread(builder: Builder, operand: Strided, shape: tuple[int, ...]) -> Strided:
    dtype = npu_dtype(operand.tensor)
    zeros = Strided.of(builder.constant("zeros", np.zeros(shape, dtype), dtype))
    return compute(builder, "spread", plain(Kind.ADD, dtype), zeros, operand)


def operands(builder: Builder, second: Tensor | None = None) -> tuple[Strided, Strided, Strided]:
    """The layer's two inputs, which are of one type and broadcast to its output, and that."""
    a, b, result = map(Strided.of, (builder.input(0), second or builder.input(1), builder.output))
    require(a.dtype == b.dtype, f"operands are of one type, not {a.dtype} and {b.dtype}")
    require_broadcast(a, b, result)
    return a, b, result


def require_broadcast(a: Strided, b: Strided, result: Strided) -> None:
    rank = max(len(item.shape) for item in (a, b, result))
    extents = zip(*(item.ranked(rank).shape for item in (a, b, result)), strict=True)
    require(
        all(max(m, n) == whole and min(m, n) in (1, whole) for m, n, whole in extents),
        f"{list(a.shape)} and {list(b.shape)} do not broadcast to {list(result.shape)}",
    )


def quantizations_of(*items: Strided) -> Quantizations:
    a, b, result = (quantization_of(item.tensor) for item in items)
    return a, b, result


@legalizes("squared_difference", inputs=2)
def squared_difference(builder: Builder) -> None:
    a, b, result = operands(builder)
    *inputs, output = quantizations_of(a, b, result)
    common = 2 * max(quantization.scale for quantization in inputs)
    gain = 7 if a.tensor.element_bytes == 1 else 0
    widened = []
    for operand, quantization in zip((a, b), inputs, strict=True):
        if a.dtype != "int32":
            widen = plain(Kind.MUL, a.dtype, "int32").but(ifm_zero_point=quantization.zero_point)
            factor = 1 << gain
            widen = widen.but(ifm2_zero_point=-1 if a.dtype == "int8" else 0)
            operand = compute(builder, "wide", widen, operand, factor + widen.ifm2_zero_point)
            scaled = builder.temporary("scaled", operand.shape, "int32")
            scale = quantize_scale(quantization.scale / common)
            operand = scale_wide(builder, operand, scale, scaled)
        widened.append(operand)
    difference = compute(builder, "difference", plain(Kind.SUB, "int32"), widened[0], widened[1])
    square = plain(Kind.MUL, "int32")
    if a.dtype == "int32":
        builder.layer = replace(builder.layer, inexact=_WRAPS)
        apply(builder, square, difference, difference, result)
        return
    squared = compute(builder, "squared", square, difference, difference)
    scale = quantize_scale(common * common / (1 << 2 * gain) / output.scale)
    scale_wide(builder, squared, scale, result, output.zero_point)
