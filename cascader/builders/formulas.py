"""Operators that are long to spell out. The matchers know them by building them again."""

from typing import Any

import numpy as np
from tvm import te, tirx

from cascader.builders.fixed_point import narrowed, rounded_shift, wide
from cascader.legalize.building.fixed_point import value_range

_SUM_BITS = 12
_ONE = 1 << 29  # in Q2.29
_NEWTON_ROUNDS = 3
_FRACTION_BITS = 10  # of a position in a bilinear resize


def softmax(x: Any, exponentials: Any, name: str = "softmax") -> Any:
    """Over the last axis of 8-bit `x`. The table holds e**d in Q0.31, d from -255 steps to 0."""
    *rows, classes = x.shape
    dtype = str(x.dtype)

    def per_row(label: str, formula: Any) -> Any:
        return te.compute(rows, lambda *i: formula(i), name=f"{name}.{label}")

    def exponential(row: tuple[Any, ...], column: Any) -> Any:
        below = x(*row, column).astype("int32") - largest(*row).astype("int32")
        return exponentials[below + 255]

    def improved(guess: Any) -> Any:
        def formula(i: tuple[Any, ...]) -> Any:
            error = _ONE - rounded_shift(guess(*i) * normal(*i), 31)
            return guess(*i) + 4 * rounded_shift(guess(*i) * error, 31)

        return per_row("inverse", formula)

    def share(*i: Any) -> Any:
        product = rounded_shift(wide(exponential(i[:-1], i[-1])) * inverse(*i[:-1]), 30)
        steps = rounded_shift(product, _SUM_BITS + 23 - zeros(*i[:-1]))
        return narrowed(steps + value_range(dtype)[0], value_range(dtype), dtype)

    j, k = te.reduce_axis((0, classes)), te.reduce_axis((0, classes))
    largest = per_row("largest", lambda i: te.max(x(*i, j), axis=j))
    total = per_row("total", lambda i: te.sum(rounded_shift(exponential(i, k), _SUM_BITS), axis=k))
    zeros = per_row("zeros", lambda i: wide(tirx.clz(total(*i).astype("int32"))))
    normal = per_row("normal", lambda i: total(*i) << (zeros(*i) - 1))
    # Newton's method for 1 / normal, from the best straight line.
    slope, offset = round(-32 / 17 * _ONE), round(48 / 17 * _ONE)
    inverse = per_row("guess", lambda i: rounded_shift(normal(*i) * slope, 31) + offset)
    for _ in range(_NEWTON_ROUNDS):
        inverse = improved(inverse)
    return te.compute(x.shape, share, name=name)


def resize(
    x: Any,
    size: tuple[int, int],
    bilinear: bool,
    align_corners: bool,
    half_pixel_centers: bool,
    name: str = "resize",
) -> Any:
    """TFLite's two resizes of an NHWC image."""
    batch, *extents, depth = map(int, x.shape)
    dtype = str(x.dtype)
    shrink = [int(align_corners and count > 1) for count in size]
    ratios = [(m - s, n - s) for m, n, s in zip(extents, size, shrink, strict=True)]

    def nearest(index: Any, axis: int) -> Any:
        step = np.float32(ratios[axis][0]) / np.float32(ratios[axis][1])
        at = (index.astype("float32") + half_pixel_centers / 2) * float(step)
        at = at.astype("float64") + te.const(align_corners / 2, "float64")
        return te.min(te.floor(at).astype("int32"), extents[axis] - 1)

    def taps(index: Any, axis: int) -> list[tuple[Any, Any]]:
        whole, last, (numerator, denominator) = 1 << _FRACTION_BITS, extents[axis] - 1, ratios[axis]
        step = (numerator * whole + denominator // 2) // denominator
        at = index * step + half_pixel_centers * (step // 2 - whole // 2)
        at = te.max(te.min(at, last * whole), 0)
        return [(at // whole, whole - at % whole), (te.min(at // whole + 1, last), at % whole)]

    def element(n: Any, y: Any, v: Any, c: Any) -> Any:
        if not bilinear:
            return x[n, nearest(y, 0), nearest(v, 1), c]
        total = sum(
            wide(x[n, row, column, c]) * wide(height * width)
            for row, height in taps(y, 0)
            for column, width in taps(v, 1)
        )
        whole = wide(1 << 2 * _FRACTION_BITS)
        return te.div(total + tirx.Select(total > 0, whole // 2, -whole // 2), whole).astype(dtype)

    return te.compute((batch, *size, depth), element, name=name)
