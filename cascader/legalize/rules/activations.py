"""Functions of one element: changes of scale, clamps, tables and the hardware's two curves."""

import math

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from cascader.backends.u85.operations import native
from cascader.device.families import Capability
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    quantization_of,
    quantize_scale,
    rescaled,
    rescaling,
    value_range,
)
from cascader.legalize.building.stating import of_rescaling
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import elementwise, tables
from cascader.legalize.rules.roots import reciprocal_root
from cascader.legalize.rules.tables import Curve, Singles, single
from cascader.operators.layers import Fused, Quantization, Unary, UnaryFunction
from cascader.operators.npu import UNIT, Activation, Kind, Operation, Rounding, Scale
from cascader.operators.rescaling import curve_table

CURVE_STEPS = 3 * 4096  # per unit, at the input of the hardware's tanh and sigmoid

_exp, _tanh = single(np.exp), single(np.tanh)
_erfc = single(np.vectorize(math.erfc))


def _gelu_tanh(x: Singles) -> Singles:
    inner = np.float32(math.sqrt(2 / math.pi)) * (x + np.float32(0.044715) * x * x * x)
    return x / 2 * (1 + _tanh(inner))


_CURVES: dict[UnaryFunction, Curve] = {
    UnaryFunction.LOGISTIC: lambda x: 1 / (1 + _exp(-x)),
    UnaryFunction.TANH: _tanh,
    UnaryFunction.EXP: _exp,
    UnaryFunction.LOG: single(lambda x: np.log(np.maximum(x, 0))),
    UnaryFunction.ELU: lambda x: np.where(x < 0, _exp(x) - 1, x),
    UnaryFunction.GELU: lambda x: x / 2 * _erfc(x * np.float32(-math.sqrt(0.5))),
    UnaryFunction.GELU_TANH: _gelu_tanh,
}
# Few C libraries round these two correctly, and 16 bits are enough to show it.
_LAST_BIT = {
    function: f"TFLite fills its 16-bit table with the C library's {name}, whose last bit varies"
    for function, name in ((UnaryFunction.GELU, "erfcf"), (UnaryFunction.GELU_TANH, "tanhf"))
}
_BUILT_IN = {UnaryFunction.LOGISTIC: Activation.SIGMOID, UnaryFunction.TANH: Activation.TANH}


def ends(builder: Builder) -> tuple[Strided, Strided]:
    source, result = Strided.of(builder.input()), Strided.of(builder.output)
    same_size = math.prod(source.shape) == math.prod(result.shape)
    require(same_size, f"it keeps the shape {list(source.shape)}, but gives {list(result.shape)}")
    return source.viewed(result.shape), result


def _map(
    builder: Builder,
    operation: Operation,
    source: Strided,
    result: Strided,
    table: Tensor | None = None,
    inexact: str | None = None,
) -> Strided:
    write, read = builder.as_map(result, source)
    builder.pointwise(operation, [read], write, table=table, inexact=inexact)
    return result


def look_up(
    builder: Builder,
    entries: ArrayLike,
    source: Strided,
    result: Strided,
    inexact: str | None = None,
) -> None:
    dtype = result.dtype
    table = builder.constant("table", np.clip(entries, *value_range(dtype)), dtype)
    offset = value_range(dtype)[0] - value_range(source.dtype)[0]  # the index has the result's type
    points = {"ifm_zero_point": max(-offset, 0), "ofm_zero_point": max(offset, 0)}
    operation = Operation(Kind.AVERAGE_POOL, source.dtype, dtype, output_scale=UNIT).but(**points)
    _map(builder, operation.but(activation=Activation.TABLE), source, result, table, inexact)


def curve(
    builder: Builder, activation: Activation, scale: Scale, source: Strided, result: Strided
) -> Strided:
    """The hardware's tanh or sigmoid of int16. `scale` brings the input to `CURVE_STEPS`."""
    operation = Operation(
        Kind.AVERAGE_POOL,
        "int16",
        "int16",
        output_scale=scale,
        rounding=Rounding.NATURAL,
        activation=activation,
    )
    if builder.can(Capability.CURVES_WITHOUT_TABLES):
        return _map(builder, operation, source, result)
    table = builder.constant("table", curve_table(activation), "int16")
    return _map(builder, native(operation), source, result, table)


def _rescale(
    builder: Builder, source: Strided, result: Strided, clamp: tuple[int, int] | None
) -> Strided:
    operation = Operation(Kind.AVERAGE_POOL, source.dtype, result.dtype)
    rescale = of_rescaling(source.tensor, result.tensor, clamp)
    return _map(builder, rescaling(operation, rescale), source, result)


@legalizes(
    *("neg", "leaky_relu", "hard_swish", "logistic", "tanh", "elu", "gelu"),
    *("exp", "log", "sqrt", "rsqrt"),
    inputs=1,
)
def function(builder: Builder) -> None:
    layer = builder.operator(Unary)
    source, result = ends(builder)
    dtype = source.dtype
    require(dtype == result.dtype, f"it keeps {dtype}, but gives {result.dtype}")
    require(layer.fused is Fused.NONE, f"the NPU fuses no {layer.fused} into {layer.function}")
    before, after = quantization_of(source.tensor), quantization_of(result.tensor)
    if source.tensor.element_bytes == 1:
        entries = np.clip(entries_of(layer, dtype, before, after), *value_range(dtype))
        look_up(builder, entries, source, result)
        builder.state(replace(layer, table=tuple(entries.tolist())))
    elif dtype == "int16":
        _wide_function(builder, layer, source, result)
    else:
        require(layer.function is UnaryFunction.NEG, f"{layer.function} reads 8 or 16 bits")
        elementwise.apply(builder, elementwise.plain(Kind.SUB, dtype), 0, source, result)


def entries_of(layer: Unary, dtype: str, before: Quantization, after: Quantization) -> Ints:
    """The stored result for each value of an 8-bit type, not yet clamped."""
    steps = tables.every_value(dtype) - before.zero_point
    ratio = quantize_scale(before.scale / after.scale)
    match layer.function:
        case UnaryFunction.ABS:
            centred = rescaled(np.abs(steps), ratio)
        case UnaryFunction.NEG:
            centred = rescaled(-steps, ratio)
        case UnaryFunction.LEAKY_RELU:
            falling = quantize_scale(before.scale * layer.alpha / after.scale)
            centred = tables.two_slopes(steps, ratio, falling)
        case UnaryFunction.HARD_SWISH:
            centred = tables.hard_swish(steps, before.scale, after.scale)
        case UnaryFunction.SQRT:
            centred = tables.square_root(steps, before.scale, after.scale)
        case UnaryFunction.RSQRT:
            centred = tables.reciprocal_root(steps, before.scale, after.scale)
        case UnaryFunction.LOGISTIC if dtype == "int8" and _has_steps(after, 256, -128):
            centred = tables.logistic(steps, before.scale)
        case UnaryFunction.TANH if dtype == "int8" and _has_steps(after, 128, 0):
            centred = tables.tanh(steps, before.scale)
        case _:
            return tables.sampled(_CURVES[layer.function], dtype, before, after)
    return centred + after.zero_point


def _has_steps(after: Quantization, steps: int, zero_point: int) -> bool:
    """TFLite Micro's curves take this quantisation for granted."""
    return math.isclose(after.scale * steps, 1, rel_tol=1e-3) and after.zero_point == zero_point


def _wide_function(builder: Builder, layer: Unary, source: Strided, result: Strided) -> None:
    before, after = quantization_of(source.tensor), quantization_of(result.tensor)
    ratio = quantize_scale(before.scale / after.scale)
    points = {"ifm_zero_point": before.zero_point, "ofm_zero_point": after.zero_point}
    match layer.function:
        case UnaryFunction.ABS:
            operation = Operation(Kind.ABS, "int16", "int16", output_scale=ratio)
            _map(builder, operation.but(**points), source, result)
        case UnaryFunction.NEG:
            operation = elementwise.plain(Kind.MUL, "int16").but(output_scale=ratio, **points)
            elementwise.apply(builder, operation, source, -1, result)
        case UnaryFunction.LEAKY_RELU:
            falling = quantize_scale(before.scale * abs(layer.alpha) / after.scale)
            if before == after and layer.alpha > 0:
                operation = Operation(Kind.LRELU, "int16", "int16", output_scale=falling)
                _map(builder, operation.but(**points), source, result)
            else:
                sign = Strided.of(builder.scalar(-1 if layer.alpha < 0 else 1, "int16"))
                _two_slopes(builder, source, sign, result, falling)
        case UnaryFunction.LOGISTIC | UnaryFunction.TANH:
            q15 = math.isclose(after.scale, 2**-15, rel_tol=1e-3) and not any(points.values())
            require(q15, f"16-bit {layer.function} gives steps of 2**-15 from 0, not {after.scale}")
            scale = _curve_scale(before.scale, layer.function)
            curve(builder, _BUILT_IN[layer.function], scale, source, result)
        case UnaryFunction.RSQRT:
            require(not any(points.values()), "16-bit rsqrt has no zero points")
            reciprocal_root(builder, tables.root_scale(before.scale, after.scale), source, result)
        case _:
            require(layer.function in _CURVES, f"{layer.function} reads 8 bits, not int16")
            entries = tables.interpolated(_bounded(layer.function, after), before, after)
            look_up(builder, entries, source, result, _LAST_BIT.get(layer.function))


def _bounded(function: UnaryFunction, after: Quantization) -> Curve:
    """Outside its domain, TFLite takes a logarithm to be the least of the output's range."""
    least = np.float32(after.scale) * (value_range("int16")[0] - after.zero_point)
    exact = _CURVES[function]
    return (lambda x: np.where(x > 0, exact(x), least)) if function is UnaryFunction.LOG else exact


def _curve_scale(scale: float, function: UnaryFunction) -> Scale:
    """TFLite keeps 15 bits of the factor, unless the input is in Q3.12 (or Q4.11 for tanh)."""
    for gain in (0, 1) if function is UnaryFunction.TANH else (0,):
        if abs(math.log2(scale) + 12 - gain) < 1e-3:
            return Scale(3 << gain, 0)
    factor, shift = scale * CURVE_STEPS, 0
    require(factor < 1 << 15, f"the input scale of {function} is under 8/3, not {scale}")
    while factor <= 32767 / 2 and shift <= 30:
        factor, shift = factor * 2, shift + 1
    return Scale(int(factor), shift)


@legalizes("prelu", inputs=2)
def prelu(builder: Builder) -> None:
    source, alpha, result = elementwise.operands(builder, _slopes(builder))
    require(source.dtype == result.dtype != "int32", f"it keeps 8 or 16 bits, not {result.dtype}")
    same_size = math.prod(source.shape) == math.prod(result.shape)
    require(same_size, f"it keeps the shape {list(source.shape)}, but gives {list(result.shape)}")
    before, slope, after = elementwise.quantizations_of(source, alpha, result)
    falling = quantize_scale(before.scale * slope.scale / after.scale)
    slopes = _known_slopes(alpha.tensor)
    if slopes is not None and len(slopes) == 1 and source.dtype != "int16":
        steps = tables.every_value(source.dtype) - before.zero_point
        rising = quantize_scale(before.scale / after.scale)
        entries = tables.two_slopes(steps, rising, falling, slopes) + after.zero_point
        look_up(builder, entries, source, result)
    else:
        _two_slopes(builder, source, alpha, result, falling)


def _slopes(builder: Builder) -> Tensor:
    """In the type of the input. A 16x8 model keeps them in int8, like weights."""
    alpha = builder.input(1)
    if (builder.input().dtype, alpha.dtype) != ("int16", "int8"):
        return alpha
    if alpha.values is not None:
        return builder.constant("slopes", alpha.values, "int16", alpha.quantization)
    wide = builder.temporary("slopes", alpha.shape, "int16", alpha.quantization)
    builder.requantize(Strided.of(alpha), wide)
    return wide.tensor


def _known_slopes(alpha: Tensor) -> Ints | None:
    if alpha.values is None:
        return None
    return np.unique(alpha.values).astype(np.int64) - quantization_of(alpha).zero_point


def _two_slopes(
    builder: Builder, source: Strided, alpha: Strided, result: Strided, falling: Scale
) -> None:
    """Scale what is above zero, and multiply the rest by `alpha` and `falling`."""
    dtype = source.dtype
    before, slope, after = elementwise.quantizations_of(source, alpha, result)
    rising, zero = quantize_scale(before.scale / after.scale), after.zero_point
    multiply = elementwise.product(dtype, (before, slope, after))
    multiply = multiply.but(output_scale=falling)
    upper = builder.temporary("upper", source.shape, dtype, after)
    if _larger_is_right(
        alpha.tensor, tables.every_value(dtype) - before.zero_point, rising, falling
    ):
        lower = elementwise.compute(builder, "lower", multiply, source, alpha)
        upper = source if before == after else _rescale(builder, source, upper, None)
        elementwise.apply(builder, elementwise.plain(Kind.MAX, dtype), upper, lower, result)
        return
    minimum = elementwise.plain(Kind.MIN, dtype)
    negative = elementwise.compute(builder, "negative", minimum, source, before.zero_point)
    lower = elementwise.compute(builder, "lower", multiply, negative, alpha)
    _rescale(builder, source, upper, (zero, value_range(dtype)[1]))
    add = elementwise.plain(Kind.ADD, dtype).but(ifm_zero_point=zero)
    elementwise.apply(builder, add, upper, lower, result)


def _larger_is_right(alpha: Tensor, steps: Ints, rising: Scale, falling: Scale) -> bool:
    """Whether the larger of the two lines is the answer for every input, rounding included."""
    slopes = _known_slopes(alpha)
    if slopes is None:
        return False
    steepest = rescaled(steps * slopes.max(), falling)
    return bool(np.all(np.sign(steps) * (rescaled(steps, rising) - steepest) >= 0))
