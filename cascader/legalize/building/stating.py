"""TFLite's arithmetic as data on a layer, from the scales of its tensors and its activation.

Each function leaves a layer alone that states its own. So rules and rewrites meet one form,
whichever file a layer came from.
"""

import math

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.fixed_point import (
    UNQUANTIZED,
    clamp_of,
    mean_scale,
    quantization_of,
    quantize_scale,
    quantize_scales,
    shortened,
)
from cascader.operators.layers import (
    BatchMatMul,
    Binary,
    BinaryFunction,
    Convolution,
    Dense,
    Fused,
    Pool2D,
    Quantization,
    Reduce,
    Reduction,
    Rescale,
    Unary,
)
from cascader.operators.npu import Rounding, Scale

Quantizations = tuple[Quantization, Quantization, Quantization]  # both operands, then the result
Clamp = tuple[int, int] | None

_SCALED = (BinaryFunction.ADD, BinaryFunction.SUB, BinaryFunction.MUL)


def weighted(builder: Builder) -> Convolution | Dense:
    layer = builder.layer.operator
    layer = layer if isinstance(layer, Dense) else builder.operator(Convolution)
    if layer.rescale:
        return layer
    clamp = _clamp(builder, layer.fused, "a convolution or a product")
    tensors = builder.input(0), builder.input(1), builder.optional_input(2), builder.output
    return replace(layer, rescale=of_products(*tensors, clamp))


def matrix_product(builder: Builder) -> BatchMatMul:
    layer, b = builder.operator(BatchMatMul), builder.input(1)
    if layer.rescale:
        return layer
    rescale = of_products(builder.input(0), b, None, builder.output)
    return replace(layer, rescale=rescale, second_zero_point=quantization_of(b).zero_point)


def of_products(
    source: Tensor, weights: Tensor, bias: Tensor | None, result: Tensor, clamp: Clamp = None
) -> Rescale:
    """Beside 64-bit sums TFLite keeps 15 bits of a multiplier, and rounds once."""
    before, after = quantization_of(source), quantization_of(result)
    product = before.scale * np.array(quantization_of(weights).scales)
    require(np.all(np.isfinite(product) & (product >= 0)), f"{weights.name!r} has a bad scale")
    (multipliers, shifts), rounding = quantize_scales(product / after.scale), Rounding.DOUBLE
    if source.dtype == "int16" and (bias is None or bias.dtype == "int64"):
        (multipliers, shifts), rounding = shortened(multipliers, shifts), Rounding.NATURAL
    scales = tuple(map(Scale, multipliers.tolist(), shifts.tolist()))
    return Rescale(scales, rounding, before.zero_point, after.zero_point, clamp)


def pool(builder: Builder) -> Pool2D:
    layer = builder.operator(Pool2D)
    if layer.rescale:
        return layer
    return replace(layer, rescale=Rescale((), clamp=_clamp(builder, layer.fused, "a pool")))


def total(builder: Builder) -> Reduce:
    layer, source, result = builder.operator(Reduce), builder.input(), builder.output
    if layer.rescale:
        return layer
    rescale = of_rescaling(source, result)
    if layer.reduction is Reduction.MEAN:
        require(source.dtype != "int32", "a mean reads 8 or 16 bits, not int32")
        taps = max(math.prod(source.shape) // math.prod(result.shape), 1)
        rescale = replace(rescale, scales=(mean_scale(rescale.scales[0], taps),))
    return replace(layer, rescale=rescale)


def quantize(builder: Builder) -> Unary:
    layer = builder.operator(Unary)
    if layer.rescale:
        return layer
    clamp = _clamp(builder, layer.fused, "a change of scale")
    return replace(layer, rescale=of_rescaling(builder.input(), builder.output, clamp))


def of_rescaling(source: Tensor, result: Tensor, clamp: Clamp = None) -> Rescale:
    before, after = quantization_of(source), quantization_of(result)
    scale = quantize_scale(before.scale / after.scale)
    return Rescale((scale,), Rounding.DOUBLE, before.zero_point, after.zero_point, clamp)


def binary(builder: Builder) -> Binary:
    layer, a, b, result = builder.operator(Binary), *map(builder.input, (0, 1)), builder.output
    if layer.rescale:
        return layer
    require(a.dtype == b.dtype, f"operands are of one type, not {a.dtype} and {b.dtype}")
    clamp = _clamp(builder, layer.fused, "an elementwise operator")
    quantizations = quantization_of(a), quantization_of(b), quantization_of(result)
    if a.dtype == "int32":  # whose activation counts in whole numbers, whatever the scale
        clamp = clamp_of(layer.fused, Tensor((), result.dtype))
        is_product = layer.function is BinaryFunction.MUL
        is_scaled = is_product and len({*quantizations}) > 1
        require(not is_scaled, "the NPU does not rescale a product of int32")
    # TFLite compares stored values, and computes in int32 as they are, whatever their scales.
    if layer.function not in _SCALED or a.dtype == "int32" or {*quantizations} == {UNQUANTIZED}:
        return replace(layer, rescale=Rescale(rounding=Rounding.DOUBLE, clamp=clamp))
    require(result.dtype != "int32", f"the NPU does not rescale {a.dtype} to int32")
    return of_quantized(layer, a.dtype, quantizations, clamp)


def of_quantized(layer: Binary, dtype: str, quantizations: Quantizations, clamp: Clamp) -> Binary:
    """For a sum TFLite widens both operands, and brings them to twice the larger of the scales."""
    *inputs, result = quantizations

    def twice(real: float) -> Rescale:
        return Rescale((quantize_scale(real),), Rounding.DOUBLE)

    if layer.function is BinaryFunction.MUL:
        gain, unit = 0, inputs[0].scale * inputs[1].scale
        operands = [Rescale(), Rescale()]
    else:
        gain, unit = addition_gain(dtype), 2 * max(each.scale for each in inputs)
        operands = [twice(each.scale / unit) for each in inputs]
    centred = (
        replace(operand, input_zero_point=each.zero_point)
        for operand, each in zip(operands, inputs, strict=True)
    )
    last = twice(unit / result.scale / 2**gain)
    last = replace(last, output_zero_point=result.zero_point, clamp=clamp)
    return replace(layer, rescale=last, operands=tuple(centred), gain_bits=gain)


def addition_gain(dtype: str) -> int:
    return 15 if dtype == "int16" else 20


def _clamp(builder: Builder, fused: Fused, what: str) -> Clamp:
    require(fused is not Fused.TANH, f"the NPU fuses no tanh into {what}")
    return clamp_of(fused, builder.output)
