"""Operations on two operands that broadcast."""

import math

import numpy as np

from cascader.graph.tensor import Tensor
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    UNQUANTIZED,
    clamp_of,
    quantization_of,
    quantize_scale,
)
from cascader.legalize.building.strided import Strided
from cascader.operators.layers import Binary, BinaryFunction, Fused, Quantization
from cascader.operators.npu import (
    Activation,
    Kind,
    OperandScaling,
    Operation,
    Rounding,
    Scale,
)

Operand = Strided | int
Quantizations = tuple[Quantization, Quantization, Quantization]  # both operands, then the result

_SCALED = (Kind.ADD, Kind.SUB, Kind.MUL)
_KINDS = {
    BinaryFunction.ADD: Kind.ADD,
    BinaryFunction.SUB: Kind.SUB,
    BinaryFunction.MUL: Kind.MUL,
    BinaryFunction.MINIMUM: Kind.MIN,
    BinaryFunction.MAXIMUM: Kind.MAX,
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


def quantized(
    kind: Kind,
    dtypes: tuple[str, str],
    quantizations: Quantizations,
    clamp: tuple[int, int] | None = None,
) -> Operation:
    """TFLite's ADD, SUB or MUL from operands of `dtypes[0]` to a result of `dtypes[1]`."""
    first, second, result = quantizations
    operation = plain(kind, *dtypes).but(
        ifm_zero_point=first.zero_point,
        ifm2_zero_point=second.zero_point,
        ofm_zero_point=result.zero_point,
        clamp=clamp,
    )
    if kind is Kind.MUL:
        return operation.but(output_scale=quantize_scale(first.scale * second.scale / result.scale))
    return _with_common_scale(operation, first.scale, second.scale, result.scale)


def addition_gain(dtype: str) -> int:
    return 15 if dtype == "int16" else 20


def _with_common_scale(operation: Operation, a: float, b: float, result: float) -> Operation:
    """TFLite widens both operands by `gain` bits and brings them to twice the larger scale."""
    common = 2 * max(a, b)
    gain = addition_gain(operation.ifm_dtype)
    output_scale = quantize_scale(common / result / 2**gain)
    if a == b and (gain == 15 or output_scale.multiplier % (1 << 12) == 0):
        # The 16-bit multipliers hold less gain, which these multipliers cannot notice.
        gain = min(gain, 16)
        half = Scale(1 << (gain - 1), 0)
        output_scale = quantize_scale(common / result / 2**gain)
        return operation.but(scale_a=half, scale_b=half, output_scale=output_scale)
    return operation.but(
        operand_scaling=OperandScaling.B if b < a else OperandScaling.A,
        scale_a=quantize_scale(min(a, b) / common * 2**gain),
        output_scale=output_scale,
    )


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
    if not _covers(first, result) and _covers(second, result):
        first, second = second, first
        operation = operation.but(
            reversed_operands=True,
            ifm_zero_point=operation.ifm2_zero_point,
            ifm2_zero_point=operation.ifm_zero_point,
        )
    if not _covers(first, result):
        first = _spread(builder, first, result.shape)
    reads = [first, second]
    values = second.tensor.values
    if values is not None and values.size == 1 and (values.itemsize <= 2 or builder.has_u85):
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
    zeros = Strided.of(builder.constant("zeros", np.zeros(shape, operand.dtype), operand.dtype))
    return compute(builder, "spread", plain(Kind.ADD, operand.dtype), zeros, operand)


def operands(builder: Builder, second: Tensor | None = None) -> tuple[Strided, Strided, Strided]:
    """The layer's two inputs, which are of one type and broadcast to its output, and that."""
    a, b, result = map(Strided.of, (builder.input(0), second or builder.input(1), builder.output))
    require(a.dtype == b.dtype, f"operands are of one type, not {a.dtype} and {b.dtype}")
    rank = max(len(item.shape) for item in (a, b, result))
    extents = zip(*(item.ranked(rank).shape for item in (a, b, result)), strict=True)
    require(
        all(max(m, n) == whole and min(m, n) in (1, whole) for m, n, whole in extents),
        f"{list(a.shape)} and {list(b.shape)} do not broadcast to {list(result.shape)}",
    )
    return a, b, result


def quantizations_of(*items: Strided) -> Quantizations:
    a, b, result = (quantization_of(item.tensor) for item in items)
    return a, b, result


@legalizes("add", "subtract", "multiply", "minimum", "maximum", inputs=2)
def binary(builder: Builder) -> None:
    layer = builder.operator(Binary)
    require(layer.function in _KINDS, f"{builder.layer.op} does not compute {layer.function}")
    require(layer.fused is not Fused.TANH, "the NPU fuses no tanh into an elementwise operator")
    a, b, result = operands(builder)
    kind, clamp = _KINDS[layer.function], clamp_of(layer.fused, result.tensor)
    quantizations = quantizations_of(a, b, result)
    if a.dtype == "int32" and kind is Kind.MUL:
        require(len(set(quantizations)) == 1, "the NPU does not rescale a product of int32")
    # TFLite compares stored values, and computes in int32 as they are, whatever their scales.
    if kind not in _SCALED or a.dtype == "int32" or set(quantizations) == {UNQUANTIZED}:
        operation = plain(kind, a.dtype, result.dtype).but(clamp=clamp)
    else:
        require(result.dtype != "int32", f"the NPU does not rescale {a.dtype} to int32")
        operation = quantized(kind, (a.dtype, result.dtype), quantizations, clamp)
    apply(builder, operation, a, b, result)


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
        apply(builder, square, difference, difference, result)
        return
    squared = compute(builder, "squared", square, difference, difference)
    scale = quantize_scale(common * common / (1 << 2 * gain) / output.scale)
    scale_wide(builder, squared, scale, result, output.zero_point)
