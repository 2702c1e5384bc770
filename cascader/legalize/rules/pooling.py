"""Pools, and reductions over whole axes."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building import stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    reciprocal,
    rescaling,
)
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules import dense, elementwise, filters, row_pools, windows
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.geometry import Window
from cascader.operators.layers import Reduce, Reduction, Rescale
from cascader.operators.npu import UNIT, Kind, Operation, Rounding, Scale

_MAX_PADDED_AVERAGE = 8  # taps along each axis for which the hardware has reciprocals
_MANY_ROWS = 16  # from which halving the channels finds their maximum faster than a pool


def pool(kind: Kind, dtype: str, scale: Scale | None = UNIT) -> Operation:
    require(dtype != "int32", "pools read 8 or 16 bits, not int32")
    return Operation(kind, dtype, dtype, output_scale=scale, rounding=Rounding.NATURAL)


@legalizes("max_pool2d", "avg_pool2d", inputs=1)
def pool2d(builder: Builder) -> None:
    layer = builder.state(stating.pool(builder))
    rescale = layer.rescale
    assert rescale
    source, result, window = builder.input(), builder.output, layer.window
    require(source.dtype == result.dtype, f"a pool keeps {source.dtype}; it gives {result.dtype}")
    require(source.shape[-1:] == result.shape[-1:], "a pool keeps the number of channels")
    require(window.dilation_y == window.dilation_x == 1, "a pool has no dilation")
    y, x = windows.axes_of(window, layer.padding)
    for read, write in windows.images(builder):
        if layer.reduction is Reduction.MAX:
            operation = pool(Kind.MAX_POOL, source.dtype)
        elif rescale.scales:
            require(not any(layer.padding), "the NPU divides a padded pool by its own count")
            operation = rescaling(pool(Kind.AVERAGE_POOL, source.dtype), rescale)
        elif _is_padded(read, write, y, x) and max(y.taps, x.taps) > _MAX_PADDED_AVERAGE:
            _average_by_edges(builder, rescale, read, write, (y, x))
            continue
        else:
            operation = average(read, write, y, x).but(
                ifm_zero_point=rescale.input_zero_point, ofm_zero_point=rescale.output_zero_point
            )
        row_pools.slide(builder, operation.but(clamp=rescale.clamp), read, write, y, x)


def average(source: Strided, result: Strided, y: WindowAxis, x: WindowAxis) -> Operation:
    scale = None if _is_padded(source, result, y, x) else reciprocal(y.taps * x.taps)
    return pool(Kind.AVERAGE_POOL, source.dtype, scale)


def _is_padded(source: Strided, result: Strided, y: WindowAxis, x: WindowAxis) -> bool:
    extents = zip((y, x), source.shape, result.shape, strict=False)
    return any(a.before > 0 or (n - 1) * a.stride + a.taps > m for a, m, n in extents)


def _average_by_edges(
    builder: Builder, rescale: Rescale, source: Strided, result: Strided, axes: Sequence[WindowAxis]
) -> None:
    """Each window that an edge cuts short is a smaller one without padding."""
    rows, columns = map(_runs_inside, axes, source.shape, result.shape)
    windows.require_few(len(rows) * len(columns))
    for (ys, y), (xs, x) in itertools.product(rows, columns):
        divided = replace(rescale, scales=(reciprocal(y.taps * x.taps),))
        operation = rescaling(pool(Kind.AVERAGE_POOL, source.dtype), divided)
        windows.slide(builder, operation, source, result[ys, xs], y, x)


def _runs_inside(axis: WindowAxis, inputs: int, outputs: int) -> list[tuple[slice, WindowAxis]]:
    """The outputs whose windows are whole, and each of the others alone."""
    runs: list[tuple[slice, WindowAxis]] = []
    for index in range(outputs):
        start = index * axis.stride - axis.before
        first, taps = max(start, 0), min(start + axis.taps, inputs) - max(start, 0)
        require(taps > 0, "a window lies wholly in the padding")
        if runs and runs[-1][1].taps == taps == axis.taps:
            runs[-1] = slice(runs[-1][0].start, index + 1), runs[-1][1]
        else:
            runs.append((slice(index, index + 1), WindowAxis(taps, axis.stride, 1, -first)))
    return runs


def arranged(
    builder: Builder, tensor: Tensor, axes: Sequence[int], output: Tensor
) -> tuple[Strided, Strided]:
    """A reduction's input and output as feature maps. The output has one element where reduced."""
    source = Strided.of(tensor)
    kept = [1 if axis in axes else extent for axis, extent in enumerate(source.shape)]
    count = math.prod(output.shape)
    require(count == math.prod(kept), f"reducing {list(source.shape)} gives no {count} results")
    result = Strided.of(output).viewed(kept)
    if math.prod(source.shape[:-3]) == 1:
        read, write = (item.viewed(item.ranked(3).shape[-3:]) for item in (source, result))
        reduced = [m > n for m, n in zip(read.shape, write.shape, strict=True)]
        if not (reduced[2] and any(reduced[:2])):
            return read, write
    wide = [axis for axis in axes if source.shape[axis] > 1] or [len(kept)]
    taps = math.prod(source.shape) // count
    if math.prod(kept[wide[0] : wide[-1]]) > 1:  # kept axes lie between the reduced ones
        order = sorted(range(len(kept)), key=lambda axis: axis not in axes)
        moved = source.permuted(order)
        source, outer = builder.temporary("gathered", moved.shape, source.dtype), 1
        builder.copy(moved, source)
    else:
        outer = math.prod(kept[: wide[0]])
    return source.viewed((outer, taps, -1)), result.viewed((outer, 1, -1))


def _pool_whole(builder: Builder, what: Operation, source: Strided, result: Strided) -> None:
    """Reduce the height, the width or both, as the shapes say."""
    height, width, depth = source.shape
    if (
        builder.admission.is_strict
        and height > windows.MAX_POOL_HEIGHT
        and result.shape[:2] == (1, 1)
    ):
        # The order of the taps is free, so a tall map is read as a wide one, with no transposing.
        source = source.reshaped((min(height, width), max(height, width), depth)) or source
    y, x = (WindowAxis(m // n) for m, n in zip(source.shape[:2], result.shape, strict=False))
    row_pools.slide(builder, what, source, result, y, x)


def maximum(builder: Builder, source: Strided, result: Strided) -> Strided:
    """The largest along the axes where `result`, a feature map, has one element."""
    height, width, depth = source.shape
    taps = math.prod(source.shape) // math.prod(result.shape)
    if source.dtype == "int32" or taps > windows.MAX_POOL_AREA:  # which no pool reads
        _halve(builder, Kind.MAX, source, result)
    elif result.shape[2] == depth:
        _pool_whole(builder, pool(Kind.MAX_POOL, source.dtype), source, result)
    elif height * width < _MANY_ROWS:
        _pool_whole(
            builder,
            pool(Kind.MAX_POOL, source.dtype),
            source.viewed((-1, depth, 1)),
            result.viewed((-1, 1, 1)),
        )
    else:
        _halve(builder, Kind.MAX, source, result)
    return result


def _halve(builder: Builder, kind: Kind, source: Strided, result: Strided) -> None:
    """Compare halves until one element is left. Across channels a pool uses one lane in eight."""
    operation = elementwise.plain(kind, source.dtype)
    axes = [axis for axis in range(3) if source.shape[axis] > result.shape[axis]]
    if not axes:
        builder.copy(source, result)
        return
    last = axes[-1]

    def halves(axis: int) -> tuple[Strided, Strided]:
        half = (source.shape[axis] + 1) // 2
        return source.narrowed(axis, 0, half), source.narrowed(
            axis, source.shape[axis] - half, half
        )

    for axis in axes:
        while source.shape[axis] > 1 + (axis == last):
            source = elementwise.compute(builder, "halved", operation, *halves(axis))
    elementwise.apply(builder, operation, *halves(last), result)


@legalizes("reduce_max", "reduce_min", inputs=1)
def extreme(builder: Builder) -> None:
    source, result = arranged(
        builder, builder.input(), builder.operator(Reduce).axes, builder.output
    )
    dtype = source.dtype
    require(dtype == result.dtype, f"it keeps {dtype}, but gives {result.dtype}")
    if builder.operator(Reduce).reduction is Reduction.MAX:
        maximum(builder, source, result)
    elif result.shape[2] < source.shape[2] or dtype == "int32":
        _halve(builder, Kind.MIN, source, result)
    else:  # inverting every bit reverses the order
        ones, invert = 255 if dtype == "uint8" else -1, elementwise.plain(Kind.SUB, dtype)
        inverted = elementwise.compute(builder, "inverted", invert, ones, source)
        largest = maximum(builder, inverted, builder.temporary("largest", result.shape, dtype))
        elementwise.apply(builder, invert, ones, largest, result)


@legalizes("mean", "sum", inputs=1)
def mean_or_sum(builder: Builder) -> None:
    layer = builder.state(stating.total(builder))
    assert layer.rescale
    total(builder, builder.input(), layer.axes, builder.output, layer.rescale)


def total(
    builder: Builder, tensor: Tensor, axes: Sequence[int], output: Tensor, rescale: Rescale
) -> None:
    """Sum over `axes`, then rescale and saturate once."""
    if tensor.dtype == "int32":
        source, result = _along_channels(builder, tensor, axes, output)
    else:
        source, result = arranged(builder, tensor, axes, output)
    rows, terms, depth = source.shape
    is_one_lane = depth == 1 and result.shape == (rows, 1, 1) and terms <= MAX_EXTENT
    if is_one_lane and source.dtype != result.dtype:  # as channels, the terms fill every lane
        source = source.reshaped((rows, 1, terms)) or source
    sum_map(builder, source, result, rescale)


def _along_channels(
    builder: Builder, tensor: Tensor, axes: Sequence[int], output: Tensor
) -> tuple[Strided, Strided]:
    """As `arranged`, for int32, which the NPU sums only over channels."""
    is_reduced = [axis in axes for axis, extent in enumerate(tensor.shape) if extent > 1]
    if is_reduced == sorted(is_reduced):  # so `arranged` copies nothing
        source, result = arranged(builder, tensor, axes, output)
        if result.shape[2] < source.shape[2]:
            return source, result
    moved = Strided.of(tensor).permuted(sorted(range(len(tensor.shape)), key=axes.__contains__))
    copy = builder.temporary("gathered", moved.shape, "int32")
    builder.copy(moved, copy)
    kept = math.prod(extent for axis, extent in enumerate(tensor.shape) if axis not in axes)
    count = math.prod(output.shape)
    require(count == kept, f"reducing {list(tensor.shape)} gives no {count} results")
    return copy.viewed((1, count, -1)), Strided.of(output).viewed((1, count, 1))


def sum_map(builder: Builder, source: Strided, result: Strided, rescale: Rescale) -> None:
    """Along the axes where `result`, a feature map, has one element."""
    taps = math.prod(source.shape) // math.prod(result.shape)
    limit = 1 << (31 - 8 * source.tensor.element_bytes) if source.dtype != "int32" else MAX_EXTENT
    require(taps <= 2 * limit, f"a sum has at most {2 * limit} terms of {source.dtype}, not {taps}")
    operation = rescaling(Operation(Kind.AVERAGE_POOL, source.dtype, result.dtype), rescale)
    is_lone = source.dtype == "int32" and source.shape[2] == taps == 1
    if result.shape[2] < source.shape[2] <= MAX_EXTENT or is_lone:
        sum_channels(builder, operation, source, result)
        return
    require(source.dtype != "int32", "the NPU sums int32 only along the last axis")
    if taps <= windows.MAX_POOL_AREA and source.dtype == result.dtype:
        _pool_whole(builder, operation, source, result)
    else:
        sums = _sum_in_pieces(builder, source, result.shape, rescale.input_zero_point)
        ending = rescale.output_zero_point, rescale.clamp, rescale.rounding
        elementwise.scale_wide(builder, sums, rescale.scales[0], result.viewed(sums.shape), *ending)


def sum_channels(builder: Builder, like: Operation, source: Strided, result: Strided) -> Strided:
    operation = like.but(
        kind=Kind.REDUCE_SUM, accumulator_bits=filters.accumulator_bits(source.dtype)
    )
    what: Operation | filters.Weighted = operation
    if source.tensor.element_bytes == 1 and not builder.admission.admits(operation):
        ones, conv = (
            np.ones((1, 1, 1, source.shape[2])),
            like.but(kind=Kind.CONV, output_scale=None),
        )
        what = filters.made_up(builder, conv, ones, scale=like.output_scale or UNIT)
    dense.across_channels(builder, what, source, result)
    return result


def _sum_in_pieces(
    builder: Builder, source: Strided, shape: tuple[int, ...], zero_point: int
) -> Strided:
    """Into int32, which a depthwise convolution can write but a pool cannot."""
    pairs = list(zip(source.shape, shape, strict=True))
    first = next((axis for axis, (m, n) in enumerate(pairs) if m > n), 0)
    taps = math.prod(source.shape) // math.prod(shape)
    source = source.viewed((math.prod(shape[:first]), taps, -1))
    rows, _, depth = source.shape
    operation = Operation(Kind.DEPTHWISE, source.dtype, "int32", ifm_zero_point=zero_point)
    add, sums = elementwise.plain(Kind.ADD, "int32"), None
    for start in range(0, taps, windows.MAX_FILTER_AREA):
        read = source[:, start : start + windows.MAX_FILTER_AREA]
        piece = builder.temporary("piece", (rows, 1, depth), "int32")
        ones = filters.made_up(builder, operation, np.ones((depth, 1, read.shape[1], 1)))
        windows.emit(builder, ones, read, piece, Window(1, read.shape[1]))
        sums = elementwise.compute(builder, "sums", add, sums, piece) if sums else piece
    assert sums
    return sums
