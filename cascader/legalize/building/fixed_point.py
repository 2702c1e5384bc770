"""TFLite's fixed-point arithmetic, and its scales in the form that the NPU takes."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.operators.layers import Fused, Quantization, Rescale
from cascader.operators.npu import UNIT, Operation, Scale

Reals = NDArray[np.float64]

UNQUANTIZED = Quantization((1.0,), (0,))
MAX_SHIFT = 63

_BOUNDS = {
    Fused.RELU: (0.0, None),
    Fused.RELU6: (0.0, 6.0),
    Fused.RELU_N1_TO_1: (-1.0, 1.0),
    Fused.RELU_0_TO_1: (0.0, 1.0),
}


def quantization_of(tensor: Tensor) -> Quantization:
    """Plain integers have a scale of 1 and no zero point."""
    return tensor.quantization or UNQUANTIZED


def value_range(dtype: str) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def round_away(values: ArrayLike) -> Ints:
    """C's `round`: halves go away from zero."""
    real = np.asarray(values, np.float64)
    return np.asarray(np.trunc(real + np.copysign(0.5, real)), np.int64)


def quantize_scales(reals: ArrayLike) -> tuple[Ints, Ints]:
    """TFLite's 31-bit multipliers, with the whole right shift of each."""
    fractions, exponents = np.frexp(np.asarray(reals, np.float64))
    multipliers = round_away(fractions * 2.0**31)
    carried = multipliers == 1 << 31
    multipliers, shifts = multipliers >> carried, 31 - exponents.astype(np.int64) - carried
    vanishing = shifts >= MAX_SHIFT
    return np.where(vanishing, 0, multipliers), np.where(vanishing, 31, shifts)


def quantize_scale(real: float) -> Scale:
    """`quantize_scales` for one, without NumPy's overhead."""
    fraction, exponent = math.frexp(real)
    multiplier = math.trunc(fraction * 2.0**31 + math.copysign(0.5, real))
    carried = multiplier == 1 << 31
    shift = 31 - exponent - carried
    return Scale(multiplier >> carried, shift) if shift < MAX_SHIFT else Scale(0, 31)


def shortened(multipliers: Ints | int, shifts: Ints | int) -> tuple[Ints, Ints]:
    """In the 15 bits that TFLite keeps of a multiplier beside 64-bit sums and in 16-bit kernels."""
    return np.minimum(shift_right(np.asarray(multipliers), 16), 0x7FFF), np.subtract(shifts, 16)


def mean_scale(scale: Scale, count: int) -> Scale:
    """`scale` over `count`, as TFLite's MEAN forms it."""
    extra = min(count.bit_length() - 1, MAX_SHIFT - 1 - scale.shift)
    return Scale((scale.multiplier << extra) // count, scale.shift + extra)


def reciprocal(taps: int) -> Scale:
    """A shade over 1 / `taps`, so that halves round away from zero as in TFLite."""
    bits = (taps - 1).bit_length()
    return Scale((((1 << 31) + 1) << bits) // taps, 31 + bits) if taps > 1 else UNIT


def shift_right(values: Ints, shift: int | Ints) -> Ints:
    """Divide by a power of two, with halves away from zero."""
    return np.asarray(np.sign(values) * ((np.abs(values) + ((1 << shift) >> 1)) >> shift))


def high_product(a: Ints | int, b: Ints | int, bits: int = 31) -> Ints:
    """The product of two fractions of `bits` bits, with halves up."""
    return np.asarray((np.multiply(a, b, dtype=np.int64) + (1 << (bits - 1))) >> bits)


def rescaled(values: Ints, scale: Scale) -> Ints:
    """TFLite's `MultiplyByQuantizedMultiplier`, which rounds twice."""
    # A scale that needs a shift to the left saturates whatever is not zero, with it or without.
    multiplier, shift = scale.multiplier, max(scale.shift, 0)
    if shift <= 31:
        return (values * multiplier + ((1 << shift) >> 1)) >> shift
    return shift_right(high_product(values, multiplier), shift - 31)


def clamp_of(fused: Fused, tensor: Tensor) -> tuple[int, int] | None:
    """The stored values that an activation keeps, or None if it keeps all."""
    quantization = quantization_of(tensor)
    least, most = whole = value_range(tensor.dtype)

    def stored(real: float | None, default: int) -> int:
        if real is None:
            return default
        steps = float(np.float32(real) / np.float32(quantization.scale))
        rounded = math.trunc(steps + math.copysign(0.5, steps))
        return min(max(quantization.zero_point + rounded, least), most)

    low, high = _BOUNDS.get(fused, (None, None))
    clamp = stored(low, least), stored(high, most)
    return None if clamp == whole else clamp


def rescaling(operation: Operation, rescale: Rescale) -> Operation:
    """`operation` with the zero points, the one scale, the rounding and the clamp of `rescale`."""
    return operation.but(
        ifm_zero_point=rescale.input_zero_point,
        ofm_zero_point=rescale.output_zero_point,
        output_scale=rescale.scales[0],
        rounding=rescale.rounding,
        clamp=rescale.clamp,
    )
