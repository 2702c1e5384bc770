"""Convolutions whose taps move into their channels, with the same result.

The MAC array takes eight or more input channels at once, so a thin input leaves it mostly idle, and
it has no stride above three.

    columns   [W, C], 1x5, stride 2  ->  [W/2, 2C], 1x3, stride 1: the same bytes, read otherwise
    rows      [H, W, C], 5x4         ->  a 5x1 convolution that only selects, into [H, W, 5C]; 1x4
"""

from typing import NamedTuple

import numpy as np

from cascader.device.description import Device
from cascader.integers import ceil_div
from cascader.legalize.building import prices
from cascader.legalize.building.builder import Builder
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules import filters, windows
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.geometry import Shape, Window
from cascader.operators.npu import Kind, Operation

_WORTHWHILE = 0.7  # of the cycles that there were


class SlidFilter(NamedTuple):
    """A convolution, the image that it reads, and how it moves across that."""

    what: Weighted
    source: Strided
    x: WindowAxis

    def cycles(self, device: Device, result: Shape, y: WindowAxis) -> float:
        return _cycles(device, self.what.operation, self.source.shape[2], result, (y, self.x))


def _cycles(
    device: Device, conv: Operation, depth: int, result: Shape, axes: tuple[WindowAxis, WindowAxis]
) -> float:
    """Strides and dilations beyond the NPU's cost about what its greatest do."""
    strides = (min(axis.stride, windows.MAX_STRIDE) for axis in axes)
    dilations = (min(axis.dilation, windows.MAX_DILATION) for axis in axes)
    window = Window(*(axis.taps for axis in axes), *strides, *dilations)
    return prices.conv_cycles(device, conv.but(window=window), depth, result)


def folded_columns(conv: SlidFilter) -> SlidFilter | None:
    """On pixels `stride` times as deep. Columns beyond the last whole pixel are left out."""
    what, source, x = conv
    height, width, depth = source.shape
    if what.operation.kind is not Kind.CONV or x.dilation > 1 or width < x.stride:
        return None
    count = width // x.stride
    deep = source[:, : count * x.stride].reshaped((height, count, depth * x.stride))
    if deep is None or deep.shape[2] > MAX_EXTENT or not deep.channels_adjacent:
        return None
    before = ceil_div(x.before, x.stride)
    lead = before * x.stride - x.before
    taps = ceil_div(lead + x.taps, x.stride)

    def fold(weights: Weights) -> Weights:
        widths = ((0, 0), (0, 0), (lead, taps * x.stride - lead - x.taps), (0, 0))
        return np.pad(weights, widths).reshape(*weights.shape[:2], taps, -1)

    return SlidFilter(what.recast(fold), deep, WindowAxis(taps, before=before))


def paired(conv: SlidFilter, device: Device, result: Shape, y: WindowAxis) -> SlidFilter:
    """`conv` with its columns folded, if it is thin and that is faster."""
    _, width, depth = conv.source.shape
    is_thin = 1 < conv.x.stride <= device.npu.traits.input_lanes // depth
    folded = folded_columns(conv) if is_thin and width % conv.x.stride == 0 else None
    return min(conv, folded, key=lambda each: each.cycles(device, result, y)) if folded else conv


def slide_wide_stride(builder: Builder, conv: SlidFilter, result: Strided, y: WindowAxis) -> bool:
    """Make a stride that the NPU lacks one of 1. Its own padding then serves, in whole pixels."""
    what, source, x = conv
    (height, width, depth), outputs = source.shape, result.shape[1]
    # Windows that neither overlap nor leave the image are pixels as they stand.
    is_plain = x.taps <= x.stride and not x.before and (outputs - 1) * x.stride + x.taps <= width
    if x.stride <= windows.MAX_STRIDE or outputs == 1 or x.before >= x.taps or is_plain:
        return False
    if (folded := folded_columns(conv)) is None:
        return False
    whole = folded.source.shape[1] * x.stride
    inside = outputs
    if whole < width:
        inside = min(max((whole + x.before - x.taps) // x.stride + 1, 0), outputs)
    if inside:
        windows.slide(builder, folded.what, folded.source, result[:, :inside], y, folded.x)
    if inside < outputs:  # the last few outputs read a copy, in which the last pixel is whole
        first = max(inside - folded.x.before, 0)
        rest = source[:, first * x.stride :]
        shape = (height, whole + (1 - first) * x.stride, depth)
        tail = builder.temporary("tail", shape, source.dtype)
        margin = tail[:, rest.shape[1] :]
        fill = np.full(margin.shape, what.operation.ifm_zero_point)
        builder.copy(rest, tail[:, : rest.shape[1]])
        builder.copy(Strided.of(builder.constant("fill", fill, source.dtype)), margin)
        axis = folded.x._replace(before=folded.x.before - inside + first)
        deep = tail.viewed((height, -1, depth * x.stride))
        windows.slide(builder, folded.what, deep, result[:, inside:], y, axis)
    return True


def slide_stacked_rows(builder: Builder, conv: SlidFilter, result: Strided, y: WindowAxis) -> bool:
    """First stack the rows under each window into channels, if the two steps are faster.

    The second step reads no row twice, so the stack can be a ring of one stripe.
    """
    npu, operation = builder.device.npu, conv.what.operation
    if operation.kind is not Kind.CONV or conv.source.shape[2] >= npu.traits.input_lanes:
        return False
    if y.taps == 1 or y.stride > windows.MAX_STRIDE or y.dilation > windows.MAX_DILATION:
        return False
    device, shape, rows = builder.device, Shape(*result.shape), result.shape[0]
    selecting = operation.but(ofm_dtype=operation.ifm_dtype)

    def cycles(each: SlidFilter) -> float:
        _, width, depth = each.source.shape
        stack = Shape(rows, width, y.taps * depth)
        first = _cycles(device, selecting, depth, stack, (y, WindowAxis()))
        return first + _cycles(device, operation, stack.depth, shape, (WindowAxis(), each.x))

    if y.span > windows.MAX_FILTER_HEIGHT:
        return False
    direct = paired(conv, device, shape, y)
    what, source, x = best = min(conv, direct, key=cycles)
    if cycles(best) > _WORTHWHILE * direct.cycles(device, shape, y):
        return False
    deep = y.taps * source.shape[2]
    stack = builder.temporary("stacked", (rows, source.shape[1], deep), source.dtype)
    picks = np.eye(deep).reshape(deep, y.taps, 1, -1)
    select = filters.selecting(builder, source.dtype, picks, operation.ifm_zero_point)
    windows.slide(builder, select, source, stack, y, WindowAxis())
    what = what.recast(lambda w: w.swapaxes(1, 2).reshape(len(w), 1, x.taps, deep))
    windows.slide(builder, what, stack, result, WindowAxis(), x)
    return True
