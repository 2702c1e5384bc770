"""Convolutions whose weights or bias are computed, on a U85.

Weights must be encoded ahead of time, so these are a matrix product with every window laid out as a
row, or if depthwise a product and a sum for each tap. The bias and the rescale then follow.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.fixed_point import quantization_of
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import exact, structural, u85, windows
from cascader.legalize.rules.elementwise import Operand, apply, compute, plain
from cascader.operators.layers import Convolution, DepthwiseConv2D, Rescale
from cascader.operators.npu import Kind, Rounding

_MOST_WIDE_TAPS = 256  # whose products of 16 and 9 bits add up within int32
_HALF_BITS, _HALF_MASK = 16, 0xFFFF

# It fills a tensor from constant weights and no bias, given the rescale.
Slide = Callable[[Rescale, Tensor], None]


def convolve(builder: Builder, conv: Convolution, by_constants: Slide) -> None:
    source, weights, bias = builder.input(0), builder.input(1), builder.optional_input(2)
    rescale, is_wide = conv.rescale, source.dtype == "int16"
    assert rescale
    require(source.dtype != "int32", "a convolution reads 8 or 16 bits, not int32")
    require(len(source.shape) == len(weights.shape) == 4, "an image and a filter have 4 axes")
    dtype, bare = (
        "int64" if is_wide else "int32",
        Rescale(input_zero_point=rescale.input_zero_point),
    )
    require(bias is None or bias.dtype == dtype, f"computed sums of {source.dtype} take {dtype}")
    shape = tuple(builder.output.shape)
    if isinstance(conv, DepthwiseConv2D) and not weights.is_constant:
        sums = _tap_by_tap(builder, conv)
    else:
        sums = builder.temporary("sums", shape, dtype)
        if weights.is_constant:
            by_constants(bare, sums.tensor)
        else:
            _by_patches(builder, conv, bare, sums)
    result, ending = Strided.of(builder.output), replace(rescale, input_zero_point=0)
    if bias:
        is_last = ending == Rescale() and result.dtype == dtype
        biased = result if is_last else builder.temporary("biased", shape, dtype)
        offsets = Strided.of(bias).viewed((-1,))
        require(offsets.shape[0] in (1, shape[3]), f"{offsets.shape[0]} biases for {shape[3]}")
        if is_wide:
            _add_in_halves(builder, sums, offsets, biased)
        else:
            apply(builder, plain(Kind.ADD, dtype), sums, offsets, biased)
        if is_last:
            return
        sums = biased
    exact.rescale_map(builder, sums, ending, result)


def _taps(builder: Builder, conv: Convolution) -> Iterator[Strided]:
    """For each tap of the window, the pixel that every output reads there."""
    assert conv.rescale
    source, axes = Strided.of(builder.input()), windows.axes_of(conv.window, conv.padding)
    outputs = builder.output.shape[1:3]
    windows.require_few(axes[0].taps * axes[1].taps)
    margins = [
        (axis.before, max((count - 1) * axis.stride + axis.span - axis.before - extent, 0))
        for axis, count, extent in zip(axes, outputs, source.shape[1:3], strict=True)
    ]
    if any(map(any, margins)):
        widths = ((0, 0), *margins, (0, 0))
        source = structural.padded(builder, source, widths, conv.rescale.input_zero_point)
    for place in np.ndindex(axes[0].taps, axes[1].taps):
        taken = source
        for number, (axis, tap, count) in enumerate(zip(axes, place, outputs, strict=True), 1):
            taken = taken.narrowed(number, tap * axis.dilation, count, axis.stride)
        yield taken


def _weights(builder: Builder, conv: Convolution) -> tuple[Strided, int]:
    """In the type of the input, with their zero point."""
    weights, dtype = Strided.of(builder.input(1)), builder.input().dtype
    zero_point = conv.weight_zero_point or quantization_of(weights.tensor).zero_point
    require(weights.tensor.element_bytes == 1, f"weights have 8 bits, not {weights.dtype}")
    if dtype != "int16":
        require(weights.dtype == dtype, f"weights for {dtype} are {dtype}, not {weights.dtype}")
        return weights, zero_point
    wide = builder.temporary("weights", weights.shape, dtype)
    return exact.rescale_map(builder, weights, Rescale(input_zero_point=zero_point), wide), 0


def _by_patches(builder: Builder, conv: Convolution, bare: Rescale, sums: Strided) -> None:
    (weights, zero_point), depth = _weights(builder, conv), builder.input().shape[3]
    features, *_, inputs = weights.shape
    require(inputs == depth, "a grouped convolution needs constant weights")
    require(features == sums.shape[3], f"{features} filters do not give {sums.shape[3]} channels")
    taps, rows = [*_taps(builder, conv)], weights.viewed((features, -1))
    patches = taps[0]
    if taps[1:]:
        patches = builder.temporary("patches", (*sums.shape[:3], rows.shape[1]), patches.dtype)
        for number, tap in enumerate(taps):
            builder.copy(tap, patches.narrowed(3, number * depth, depth))
    u85.multiply(builder, patches, rows, sums, bare, zero_point)


def _tap_by_tap(builder: Builder, conv: Convolution) -> Strided:
    assert conv.rescale
    (weights, zero_point), shape = _weights(builder, conv), tuple(builder.output.shape)
    count, depth = conv.window.height * conv.window.width, builder.input().shape[3]
    fits = math.prod(weights.shape) == count * shape[3] and shape[3] % depth == 0
    require(fits, f"weights {list(weights.shape)} do not take {depth} channels to {shape[3]}")
    require(
        weights.dtype != "int16" or count <= _MOST_WIDE_TAPS,
        f"a computed depthwise filter of 16 bits has at most {_MOST_WIDE_TAPS} taps, not {count}",
    )
    points = {"ifm_zero_point": conv.rescale.input_zero_point, "ifm2_zero_point": zero_point}
    product, rows = (
        plain(Kind.MUL, weights.dtype, "int32").but(**points),
        weights.viewed((count, -1)),
    )
    sums: Strided | None = None
    for number, tap in enumerate(_taps(builder, conv)):
        terms = compute(builder, "terms", product, _repeated(builder, tap, shape), rows[number])
        sums = compute(builder, "sums", plain(Kind.ADD, "int32"), sums, terms) if sums else terms
    assert sums
    return sums


def _repeated(builder: Builder, tap: Strided, shape: tuple[int, ...]) -> Strided:
    """With each channel as many times over as the depth multiplier says."""
    depth, multiplier = tap.shape[3], shape[3] // tap.shape[3]
    if multiplier == 1:
        return tap
    repeated = builder.temporary("repeated", shape, tap.dtype)
    for phase in range(multiplier):
        builder.copy(tap, repeated.narrowed(3, phase, depth, multiplier))
    return repeated


def _add_in_halves(builder: Builder, sums: Strided, bias: Strided, result: Strided) -> None:
    """No operation adds int64, and one of int32 saturates, so low words add 16 bits at a time."""

    def of(kind: Kind, a: Operand, b: Operand, into: Strided | None = None) -> Strided:
        operation = plain(kind, "int32")
        operation = operation.but(rounding=Rounding.FLOOR) if kind is Kind.SHR else operation
        into = into or builder.temporary(kind, _shape_of(a, b), "int32")
        return apply(builder, operation, a, b, into)

    def pieces(numbers: Strided) -> tuple[Strided, Strided, Strided]:
        """The two halves of the low word, and the high word."""
        if (values := numbers.tensor.values) is not None:
            known = values & _HALF_MASK, values >> _HALF_BITS & _HALF_MASK, values >> 32
            a, b, c = (builder.constant("bias", each.reshape(-1, 1), "int32") for each in known)
            return Strided.of(a), Strided.of(b), Strided.of(c)
        if numbers.dtype == "int32":
            low = numbers.viewed((-1, numbers.shape[-1], 1))
            high = of(Kind.SHR, low, 31)
        else:
            words = numbers.viewed((-1, numbers.shape[-1])).words()
            low, high = words[:, :, :1], words[:, :, 1:]
        return of(Kind.AND, low, _HALF_MASK), of(Kind.LSR, low, _HALF_BITS), high

    first, second, high = map(of, [Kind.ADD] * 3, pieces(sums), pieces(bias))
    second = of(Kind.ADD, second, of(Kind.LSR, first, _HALF_BITS))
    words = result.viewed((-1, result.shape[-1])).words()
    of(Kind.OR, of(Kind.SHL, second, _HALF_BITS), of(Kind.AND, first, _HALF_MASK), words[:, :, :1])
    of(Kind.ADD, high, of(Kind.LSR, second, _HALF_BITS), words[:, :, 1:])


def _shape_of(*operands: Operand) -> tuple[int, ...]:
    return np.broadcast_shapes(*(each.shape for each in operands if isinstance(each, Strided)))
