"""Lookup tables that reproduce TFLite Micro's kernels, or where it has none LiteRT's."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.integers import Ints
from cascader.legalize.building.fixed_point import (
    high_product,
    quantize_scale,
    rescaled,
    round_away,
    shift_right,
    shortened,
    value_range,
)
from cascader.operators.layers import Quantization
from cascader.operators.npu import Scale

Singles = NDArray[np.floating[Any]]  # float32; NumPy's stubs widen arithmetic with a Python number
Curve = Callable[[Singles], Singles]

_SEGMENTS = 512  # of a 16-bit table
_ONE = (1 << 31) - 1  # as near as Q0.31 comes
NEWTON_ONE, NEWTON_ROUNDS = 1 << 29, 3  # of a reciprocal, which is in Q2.29
FIRST_SLOPE, FIRST_OFFSET = round(-32 / 17 * NEWTON_ONE), round(48 / 17 * NEWTON_ONE)
ROOT_ROUNDS = 5


def every_value(dtype: str) -> Ints:
    least, most = value_range(dtype)
    return np.arange(least, most + 1, dtype=np.int64)


def single(function: Callable[[Any], Any]) -> Curve:
    """`function` as C computes it on a float. NumPy's own single precision varies by machine."""
    return lambda x: np.asarray(function(x.astype(np.float64)), np.float32)


def _rounded(reals: Singles) -> Ints:
    return round_away(np.clip(np.nan_to_num(reals), -(2.0**31), 2.0**31))


def sampled(curve: Curve, dtype: str, before: Quantization, after: Quantization) -> Ints:
    """The stored result for each value of an 8-bit type, not yet clamped."""
    steps = (every_value(dtype) - before.zero_point).astype(np.float32)
    with np.errstate(all="ignore"):
        reals = curve(np.float32(before.scale) * steps) * (1 / np.float32(after.scale))
    return _rounded(reals) + after.zero_point


def interpolated(curve: Curve, before: Quantization, after: Quantization) -> Ints:
    """A base and a slope for each segment of int16, worked out in single precision.

    Each sample is moved by half the error that interpolation would make at the segment's middle.
    """
    real = np.float32
    ends = np.array(value_range("int16"), real)
    low, high = real(before.scale) * (ends - before.zero_point)
    gain = real(1 << 16) / np.diff(real(after.scale) * (ends - after.zero_point))
    step = (high - low) / _SEGMENTS
    knots = low + np.arange(_SEGMENTS + 1, dtype=real) * step
    with np.errstate(all="ignore"):
        exact = curve(knots) * gain
        samples = _rounded(exact[:-1])
        chords = _rounded((exact[1:] + samples.astype(real)) / 2)
        errors = chords - _rounded(curve(knots[:-1] + step / 2) * gain)
        last = _rounded(curve(np.array([high])) * gain)
    points = np.append(samples - round_away(errors / 2), last).clip(*value_range("int16"))
    return np.stack([points[:-1], np.diff(points).astype(np.int16)], axis=1)


def two_slopes(steps: Ints, rising: Scale, falling: Scale, alpha: int | Ints = 1) -> Ints:
    return np.where(steps >= 0, rescaled(steps, rising), rescaled(steps * alpha, falling))


def hard_swish(steps: Ints, before: float, after: float) -> Ints:
    """In TFLite's 16-bit fixed point, where the ramp from -3 to 3 spans the whole type."""

    def multiplier_and_gain(unit: float) -> tuple[int, int]:
        multiplier, shift = shortened(*quantize_scale(before / 128 / unit))
        return int(multiplier), 15 - int(shift)

    def saturated(values: Ints) -> Ints:
        return values.clip(*value_range("int16"))

    fine = steps << 7
    multiplier, gain = multiplier_and_gain(3 / 32768)
    ramp = high_product(saturated(fine << min(max(gain - 1, 0), 16)), multiplier, 15)
    ramp = saturated(ramp << 1) if gain > 0 else shift_right(ramp, -gain)
    multiplier, gain = multiplier_and_gain(after)
    product = ((ramp + (1 << 15)) >> 1) * high_product(fine, multiplier, 15)
    truncated = np.sign(product) * (np.abs(product) >> 15)
    return shift_right(truncated, -gain) if gain <= 0 else truncated << min(gain, 16)


def square_root(steps: Ints, before: float, after: float) -> Ints:
    """TFLite truncates this one function."""
    with np.errstate(over="ignore"):
        roots = np.sqrt(np.float32(before) * np.maximum(steps, 0).astype(np.float32))
        return _rounded(np.trunc(roots / np.float32(after)))


def reciprocal_root(steps: Ints, before: float, after: float) -> Ints:
    """By five rounds of Newton's method in Q3.28. Zero gives more than any type holds."""
    values = np.maximum(steps, 1)
    pairs = (31 - np.frexp(values)[1].astype(np.int64)) // 2 - 1
    half = shift_right((values << 2 * pairs) >> 1, 1)
    x = np.full_like(values, 1 << 28)
    for _ in range(ROOT_ROUNDS):
        cube = np.minimum(high_product(high_product(x, x), x) << 6, (1 << 31) - 1)
        x = (high_product(3 << 27, x) - high_product(half, cube)) << 3
    root = high_product(x, round(2**30.5)) << np.maximum(pairs - 11, 0)
    roots = np.where(values == 1, 1 << 20, high_product(1 << (9 + np.minimum(pairs, 11)), root))
    return np.where(steps > 0, rescaled(roots, root_scale(before, after)), 1 << 16)


def root_scale(before: float, after: float) -> Scale:
    """From the reciprocal root of a stored value, with 20 bits of fraction, to the result."""
    multiplier, shift = quantize_scale(1 / (math.sqrt(before) * after))
    return Scale(multiplier, shift + 20)


def exponentials(scale: float) -> Ints:
    """The softmax's e**(difference * scale) in Q0.31, for differences from -255 to 0."""
    multiplier, shift = quantize_scale(min(scale * 2**26, 2**31 - 1))
    differences = np.arange(-255, 1, dtype=np.int64)
    in_range = differences >= -((31 << 26 << shift) >> 31)
    powers = rescaled(differences * in_range, Scale(multiplier, shift))
    return np.asarray(_exponential(powers, 26) * in_range)


def logistic(steps: Ints, before: float) -> Ints:
    """In 256ths. TFLite Micro's fixed point rounds a few inputs otherwise than a float would."""
    inputs, is_beyond = _curve_inputs(steps, before)
    upper = np.minimum(2 * _half_reciprocal(_exponential(-np.abs(inputs), 27)), _ONE)
    shares = np.where(inputs == 0, 1 << 30, np.where(inputs > 0, upper, _ONE - upper))
    return np.where(is_beyond, 256 * (steps > 0), shift_right(shares, 23))


def tanh(steps: Ints, before: float) -> Ints:
    """In 128ths, likewise."""
    inputs, is_beyond = _curve_inputs(steps, before)
    upper = np.minimum(4 * _half_reciprocal(_exponential(-np.abs(inputs), 26)) - (1 << 31), _ONE)
    return np.where(
        is_beyond, np.where(steps > 0, 128, -128), shift_right(np.sign(inputs) * upper, 24)
    )


def _curve_inputs(steps: Ints, scale: float) -> tuple[Ints, NDArray[np.bool_]]:
    """In Q4.27, and which of them the kernel takes to be infinite."""
    factor = quantize_scale(scale * 2**27)
    is_beyond = np.abs(steps) >= math.floor(15 * 2.0 ** (27 - math.frexp(scale * 2**27)[1]))
    return rescaled(steps * ~is_beyond, factor), is_beyond


def _half_reciprocal(fractions: Ints) -> Ints:
    """1 / (1 + x) in Q1.30, for x from 0 to 1 in Q0.31."""
    return newton_reciprocal((fractions + _ONE + 1) >> 1)


def newton_reciprocal(normal: Ints) -> Ints:
    """In Q2.29, for `normal` from 1/2 to 1 in Q0.31."""
    x = high_product(normal, FIRST_SLOPE) + FIRST_OFFSET
    for _ in range(NEWTON_ROUNDS):
        x = x + 4 * high_product(x, NEWTON_ONE - high_product(x, normal))
    return x


def _exponential(powers: Ints, fraction_bits: int) -> Ints:
    """In Q0.31, of powers that are not positive."""
    # A polynomial around -1/8 covers the last quarter, and each higher bit is one more factor.
    quarter = 1 << (fraction_bits - 2)
    rest = (powers & (quarter - 1)) - quarter
    x = (rest << (31 - fraction_bits)) + (1 << 28)
    square = high_product(x, x)
    tail = shift_right(high_product(square, square), 2) + high_product(square, x)
    series = x + shift_right(high_product(tail, _q31(1 / 3)) + square, 1)
    result = _q31(math.exp(-1 / 8)) + high_product(_q31(math.exp(-1 / 8)), series)
    for bit in range(33 - fraction_bits):
        factor = _q31(math.exp(-(2.0 ** (bit - 2))))
        result = np.where((rest - powers) & (quarter << bit), high_product(result, factor), result)
    return np.where(powers == 0, _ONE, result)


def _q31(real: float) -> int:
    return round(real * 2**31)


def softmax_curves() -> tuple[Ints, Ints]:
    """The 16-bit softmax's tables: e**x from -10 to 0, and 1 / (1 + x) from 0 to 1."""

    def spanning(width: int, zero_point: int) -> Quantization:
        return Quantization((float(np.float32(width) / np.float32(65535)),), (zero_point,))

    return (
        interpolated(single(np.exp), spanning(10, 32767), spanning(2, 0)),
        interpolated(lambda x: 1 / (1 + x), spanning(1, -32768), spanning(2, 0)),
    )
