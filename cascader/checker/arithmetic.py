"""What one NPU operation computes, on plain HxWxC arrays.

The rules that are easy to miss:

- 32-bit inputs have no zero point, and with them elementwise operations apply only the shift of
  the output scale.
- MAX_POOL, MIN, MAX, SHL, SHR and CLZ ignore the output scale. SHL wraps; all else saturates.
- An average pool with any padding divides by the taps inside the input, whatever its scale.
- The clamp comes before a lookup table.

An operation in the U85's own form (`is_native`) differs: every scale that it has applies, but for
the multiplier of a 32-bit MUL, and a true comparison has every bit set.
"""

from collections.abc import Callable
from functools import lru_cache
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from cascader.checker.scaling import Array, finish, type_range
from cascader.checker.windows import axes_of
from cascader.integers import Ints
from cascader.operators.geometry import NO_PADDING, Padding, Shape, Window
from cascader.operators.npu import (
    COMPARISONS,
    ELEMENT_BYTES,
    ELEMENTWISE,
    UNARY,
    UNIT,
    WEIGHTED,
    Filter,
    Kind,
    OperandScaling,
    Operation,
    Rounding,
    Scale,
    Upscale,
)
from cascader.operators.rescaling import Scaler

_UNKNOWN_MAGNITUDE = 1 << 62
_RESIZE_FRACTION_BITS = 16
_EXTREMES: dict[Kind, np.ufunc] = {Kind.MAX_POOL: np.maximum, Kind.MIN_POOL: np.minimum}
_UNSCALED: dict[Kind, Callable[[Ints, Ints], Array]] = {
    Kind.MIN: np.minimum,
    Kind.MAX: np.maximum,
    Kind.EQ: np.equal,
    Kind.NE: np.not_equal,
    Kind.GT: np.greater,
    Kind.GE: np.greater_equal,
    Kind.AND: np.bitwise_and,
    Kind.OR: np.bitwise_or,
    Kind.XOR: np.bitwise_xor,
    Kind.AND_NOT: lambda a, b: a & ~b,
}


def compute(
    operation: Operation,
    ifm: Array,
    shape: Shape,
    *,
    padding: Padding = NO_PADDING,
    ifm2: Array | None = None,
    filter: Filter | None = None,
    table: NDArray[np.uint8] | None = None,
) -> Array:
    """The output of `shape`, not yet `arranged`. Input that no window reaches is ignored."""
    if operation.kind in ELEMENTWISE:
        return elementwise(operation, ifm, ifm2, shape, table)
    sums = accumulate(operation, ifm, shape, padding, ifm2, filter)
    return finish(operation, rescale(operation, sums, padding, filter), table)


def arranged(operation: Operation, computed: Array) -> Array:
    """As it is stored. Any axis after the third stays where it is."""
    if operation.reverse is not None:
        computed = np.flip(computed, operation.reverse)
    return computed.transpose(*operation.transpose.axes, *range(3, computed.ndim))


def accumulate(
    operation: Operation,
    ifm: Array,
    shape: Shape,
    padding: Padding,
    ifm2: Array | None,
    filter: Filter | None,
    initial: Ints | None = None,
) -> Ints:
    """What the accumulators hold after an operation that is not elementwise."""
    if operation.kind in WEIGHTED:
        assert filter is not None
        sums = _convolve(operation, ifm, shape, padding, filter)
    elif operation.kind is Kind.MATMUL:
        assert ifm2 is not None
        sums = _multiply(operation, ifm, ifm2)
    elif operation.kind is Kind.RESIZE:
        sums = _resize(operation, ifm, shape, padding)
    else:
        sums = _pool(operation, ifm, shape, padding)
    return sums if initial is None else _EXTREMES.get(operation.kind, np.add)(sums, initial)


def rescale(operation: Operation, sums: Ints, padding: Padding, filter: Filter | None) -> Ints:
    """Accumulators times the output scale, or with a filter's bias and scale for each channel."""
    if filter is not None:
        kernel = _kernel(filter, operation)
        # The U85 may have added to sums that were there already.
        magnitude = _UNKNOWN_MAGNITUDE if operation.is_native else kernel.magnitude
        return kernel.scale(sums + filter.bias, magnitude)
    is_unscaled = operation.kind is Kind.MAX_POOL or _divides(operation, padding)
    if is_unscaled and not operation.is_native:
        return sums
    return _scale_output(operation, sums)


def input_dtypes(operation: Operation) -> tuple[str, str]:
    return operation.ifm_dtype, operation.ifm2_dtype or operation.ifm_dtype


def slice_filter(filter: Filter, start: int, stop: int) -> Filter:
    """The constants of output channels `start` to `stop`."""
    weights = None if filter.weights is None else filter.weights[start:stop]
    per_channel = (v[start:stop] for v in (filter.bias, filter.multipliers, filter.shifts))
    bias, multipliers, shifts = per_channel
    return Filter((stop - start, *filter.shape[1:]), weights, bias, multipliers, shifts)


@lru_cache(maxsize=1024)
def _scaler(scale: Scale, rounding: Rounding, first_bit: int = 31) -> Scaler:
    return Scaler(scale.multiplier, scale.shift, rounding, first_bit)


def _centred(values: Array, dtype: str | None, zero_point: int, as_type: type) -> Array:
    centred: Array = values.astype(as_type)
    if zero_point and dtype != "int32":
        centred -= zero_point
    return centred


def _taps(
    values: Array, window: Window, upscale: Upscale, shape: Shape, padding: Padding, fill: int = 0
) -> Array:
    """A view indexed by output row and column, tap row and column, and channel."""
    if upscale is not Upscale.NONE:
        values = values.repeat(2, axis=0).repeat(2, axis=1)
    if upscale is Upscale.ZEROS:
        values[1::2] = values[:, 1::2] = 0
    height = (shape.height - 1) * window.stride_y + window.span_y
    width = (shape.width - 1) * window.stride_x + window.span_x
    top, left = padding.top, padding.left
    if top or left or values.shape[:2] != (height, width):
        inside = values[: max(height - top, 0), : max(width - left, 0)]
        values = np.full((height, width, values.shape[2]), fill, values.dtype)
        values[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    values = np.ascontiguousarray(values)
    row, column, channel = values.strides
    slides = (row * window.stride_y, column * window.stride_x)
    return np.ndarray(
        (shape.height, shape.width, window.height, window.width, values.shape[2]),
        values.dtype,
        values,
        strides=(*slides, row * window.dilation_y, column * window.dilation_x, channel),
    )


class _BlasFilter:
    """A filter laid out for BLAS, in the narrowest float that holds every sum exactly."""

    def __init__(self, filter: Filter, operation: Operation) -> None:
        assert filter.weights is not None
        flat = filter.weights.reshape(filter.shape[0], -1)
        largest_input = max(
            abs(end - operation.ifm_zero_point) for end in type_range(operation.ifm_dtype)
        )
        largest_sum = largest_input * int(np.abs(flat).sum(axis=1, dtype=np.int64).max())
        self.float = np.float32 if largest_sum < 1 << 24 else np.float64
        self.matrix: Array = np.ascontiguousarray(flat.T, self.float)
        self.may_wrap = largest_sum >= 1 << (operation.accumulator_bits - 1)
        self.magnitude = largest_sum + int(np.abs(filter.bias).max())
        scale = operation.output_scale or (filter.multipliers, filter.shifts)
        self.scale = Scaler(scale[0], scale[1], operation.rounding)


_KERNELS: WeakKeyDictionary[Filter, dict[Operation, _BlasFilter]] = WeakKeyDictionary()


def _kernel(filter: Filter, operation: Operation) -> _BlasFilter:
    kernels = _KERNELS.setdefault(filter, {})
    if operation not in kernels:
        kernels[operation] = _BlasFilter(filter, operation)
    return kernels[operation]


def _convolve(
    operation: Operation, ifm: Array, shape: Shape, padding: Padding, filter: Filter
) -> Ints:
    kernel, window = _kernel(filter, operation), operation.window
    values = _centred(ifm, operation.ifm_dtype, operation.ifm_zero_point, kernel.float)
    taps = _taps(values, window, operation.upscale, shape, padding)
    if operation.kind is Kind.CONV:
        total = taps.reshape(shape.height * shape.width, -1) @ kernel.matrix
    else:
        weights = kernel.matrix.reshape(window.height, window.width, -1)
        total = np.einsum("hwyxc,yxc->hwc", taps, weights)
    sums = total.astype(np.int64).reshape(shape)
    return _wrapped(sums, operation.accumulator_bits) if kernel.may_wrap else sums


def _wrapped(values: Ints, bits: int) -> Ints:
    return (values << 64 - bits) >> 64 - bits


def _multiply(operation: Operation, ifm: Array, ifm2: Array) -> Ints:
    """Doubles hold every sum of up to 65,536 products of 16 bits exactly."""
    left = _centred(ifm, operation.ifm_dtype, operation.ifm_zero_point, np.float64)
    right = _centred(ifm2, operation.ifm2_dtype, operation.ifm2_zero_point, np.float64)
    return _wrapped((left @ right.swapaxes(1, 2)).astype(np.int64), operation.accumulator_bits)


def _resize(operation: Operation, ifm: Array, shape: Shape, padding: Padding) -> Ints:
    values: Ints = _centred(ifm, operation.ifm_dtype, operation.ifm_zero_point, np.int64)
    for index, axis in enumerate(axes_of(operation, padding)):
        lower, share = np.divmod(np.arange(shape[index]) * axis.stride - axis.before, axis.factor)
        before, after = (values.take(at, index, mode="clip") for at in (lower, lower + 1))
        share = share.reshape(-1, *[1] * (2 - index))
        values = before * (axis.factor - share) + after * share if axis.taps == 2 else before
    return values << _RESIZE_FRACTION_BITS


def _divides(operation: Operation, padding: Padding) -> bool:
    """Whether the pool divides by the taps inside the input."""
    by_itself = operation.is_native or operation.output_scale is None or any(padding)
    return operation.kind is Kind.AVERAGE_POOL and by_itself


def _pool(operation: Operation, ifm: Array, shape: Shape, padding: Padding) -> Ints:
    values = _centred(ifm, operation.ifm_dtype, operation.ifm_zero_point, np.int64)
    kind, geometry = operation.kind, (operation.window, operation.upscale, shape, padding)
    if kind in (Kind.ARGMAX_X, Kind.ARGMAX_Y):
        taps = _taps(values, *geometry, fill=-(1 << 32))
        places: Ints = taps.max(axis=2 if kind is Kind.ARGMAX_X else 3).argmax(axis=2)
        return places << 16
    if kind in _EXTREMES:
        taps = _taps(values, *geometry, fill=-(1 << 32) if kind is Kind.MAX_POOL else 1 << 32)
        extremes: Ints = _EXTREMES[kind].reduce(taps, axis=(2, 3))
        return extremes
    sums: Array = _taps(values, *geometry).sum(axis=(2, 3))
    if kind is Kind.REDUCE_SUM:
        sums = sums.sum(axis=2, keepdims=True)
    elif _divides(operation, padding):
        upscale = Upscale.NONE if operation.upscale is Upscale.NONE else Upscale.NEAREST
        inside = _taps(np.ones_like(values[:, :, :1]), operation.window, upscale, shape, padding)
        return _divide(sums, np.maximum(inside.sum(axis=(2, 3)), 1), operation.rounding)
    return sums


def _divide(sums: Ints, counts: Ints, rounding: Rounding) -> Ints:
    """The hardware's reciprocals are a shade too large, which sends halves away from zero."""
    nudge = 0 if rounding is Rounding.TRUNCATE else counts // 2
    return np.asarray(np.sign(sums) * ((np.abs(sums) + nudge) // counts), np.int64)


def _scale_output(operation: Operation, values: Ints) -> Ints:
    scale = operation.output_scale or UNIT
    shifts_only = (Kind.MUL,) if operation.is_native else ELEMENTWISE
    if operation.ifm_dtype == "int32" and operation.kind in shifts_only:
        scale = Scale(1, scale.shift)
    if scale == UNIT:
        return values
    return _scaler(scale, operation.rounding)(values, _UNKNOWN_MAGNITUDE)


def elementwise(
    operation: Operation,
    ifm: Array,
    ifm2: Array | None,
    shape: Shape,
    table: NDArray[np.uint8] | None,
) -> Array:
    """The output as computed. Either input may be broadcast."""
    scalar = np.full((1, 1, 1), operation.scalar or 0)
    is_scalar = operation.kind in UNARY and operation.scalar is not None
    a = _centred(
        scalar if is_scalar else ifm, operation.ifm_dtype, operation.ifm_zero_point, np.int64
    )
    if operation.kind in UNARY:
        scaled = _unary(operation, a)
    else:
        _, dtype = input_dtypes(operation)
        b = _centred(scalar if ifm2 is None else ifm2, dtype, operation.ifm2_zero_point, np.int64)
        scaled = _binary(operation, *((b, a) if operation.reversed_operands else (a, b)))
    result = finish(operation, scaled, table)
    return result if result.shape == shape else np.broadcast_to(result, shape)


def _unary(operation: Operation, a: Ints) -> Ints:
    if operation.kind is Kind.LRELU and not operation.is_native:
        return np.where(a < 0, _scale_output(operation, a), a)
    scaled = _scale_operand(operation, operation.scale_a, a) if operation.is_native else a
    match operation.kind:
        case Kind.LRELU:
            scaled = np.where(a < 0, _scale_operand(operation, operation.scale_b, a), scaled)
        case Kind.ABS:
            scaled = np.abs(scaled)
        case Kind.NOT:
            scaled = ~scaled
        case _:
            return np.asarray(32 - np.frexp(a & 0xFFFF_FFFF)[1], np.int64)
    return _scale_output(operation, scaled)


def _binary(operation: Operation, a: Ints, b: Ints) -> Ints:
    kind = operation.kind
    match kind:
        case Kind.DIV:
            return np.asarray(np.sign(a * b) * (np.abs(a) // np.maximum(np.abs(b), 1)))
        case Kind.SHL:
            return _wrapped(a << (b & 31), 32)
        case Kind.LSR:
            bits = 8 * ELEMENT_BYTES[operation.ifm_dtype]
            return _wrapped((a & (1 << bits) - 1) >> (b & 31), bits)
        case Kind.SHR:
            return Scaler(1, b & 63, operation.rounding)(a + 0 * b, 1 << 32)
        case Kind.MUL:
            return _scale_output(operation, a * b)
    if kind in _UNSCALED and not operation.is_native:
        return np.asarray(_UNSCALED[kind](a, b), np.int64)
    a, b = _scale_operands(operation, a, b)
    if kind in COMPARISONS:
        return -np.asarray(_UNSCALED[kind](a, b), np.int64)
    combine = _UNSCALED.get(kind, np.add if kind is Kind.ADD else np.subtract)
    return _scale_output(operation, combine(a, b))


def _scale_operand(operation: Operation, scale: Scale, values: Ints) -> Ints:
    if scale == UNIT:
        return values
    first_bit = max(31 - operation.operand_gain_bits, 1)
    return _scaler(scale, operation.operand_rounding, first_bit)(values, 1 << 31)


def _scale_operands(operation: Operation, a: Ints, b: Ints) -> tuple[Ints, Ints]:
    if operation.is_native:
        return (
            _scale_operand(operation, operation.scale_a, a),
            _scale_operand(operation, operation.scale_b, b),
        )
    if operation.ifm_dtype == "int32":
        return a, b
    if operation.operand_scaling is OperandScaling.BOTH:
        return a * operation.scale_a.multiplier, b * operation.scale_b.multiplier
    # As in TFLite, both operands gain this many bits, and the one with the larger scale is halved.
    # `scale_a` has the gain folded into its shift, which moves the first of its two roundings.
    gain = 20 if operation.ifm_dtype in ("int8", "uint8") else 15
    scale = _scaler(operation.scale_a, operation.operand_rounding, 31 - gain)
    if operation.operand_scaling is OperandScaling.A:
        return scale(a, 1 << 17), b << (gain - 1)
    return a << (gain - 1), scale(b, 1 << 17)
