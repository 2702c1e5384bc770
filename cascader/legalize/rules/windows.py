"""Slides any window with the strides, dilations and padding that the NPU has.

Each axis is cut into runs of outputs that the hardware can compute in one operation. One run an
axis is the usual case, and the only one that a cascade can pass through.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.operators.geometry import NO_PADDING, POINT, Padding, Window
from cascader.operators.npu import Kind, Operation

MAX_STRIDE = 3
MAX_DILATION = 2
MAX_PADDING = 127  # before the input; after it, one more
MAX_FILTER_HEIGHT, MAX_POOL_HEIGHT = 64, 256
MAX_FILTER_AREA, MAX_POOL_AREA = 1 << 12, 1 << 16  # of a window, in elements
WINDOW_PIECE = 8  # taps along each axis that the hardware takes at once
MAX_OPERATIONS = 4096  # for one layer
_FEW_OPERATIONS = 64


class WindowAxis(NamedTuple):
    """Output `o` reads inputs `o * stride - before + tap * dilation`."""

    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # negative where the first inputs are skipped

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


class _TapRun(NamedTuple):
    reads: slice
    writes: slice
    axis: WindowAxis
    after: int


def axes_of(window: Window, padding: Padding) -> tuple[WindowAxis, WindowAxis]:
    return (
        WindowAxis(window.height, window.stride_y, window.dilation_y, padding.top),
        WindowAxis(window.width, window.stride_x, window.dilation_x, padding.left),
    )


def images(builder: Builder, output: Tensor | None = None) -> list[tuple[Strided, Strided]]:
    """The layer's input and output, an image of the batch at a time."""
    source, result = (Strided.of(t).ranked(4) for t in (builder.input(), output or builder.output))
    require(len(source.shape) == len(result.shape) == 4, "an image has at most 4 axes")
    batch = source.shape[0]
    require(batch == result.shape[0], f"a batch of {batch} gives {result.shape[0]} results")
    require_few(batch)
    return [(source[index], result[index]) for index in range(batch)]


def require_few(count: int) -> None:
    require(count <= MAX_OPERATIONS, f"it would take {count} operations; {MAX_OPERATIONS} at most")


def slide(
    builder: Builder,
    what: Operation | Weighted,
    source: Strided,
    result: Strided,
    y: WindowAxis,
    x: WindowAxis,
) -> None:
    """Compute a pool or a convolution of one HxWxC image."""
    if isinstance(what, Weighted):
        gaps = map(_may_miss, (y, x), source.shape, result.shape)
        what, y, x = _absorb_dilation(what, y, x, [*gaps])
    rows = _runs(y, source.shape[0], result.shape[0])
    columns = _runs(x, source.shape[1], result.shape[1])
    if x.stride > MAX_STRIDE and len(columns) > 1 and len(rows) * len(columns) > _FEW_OPERATIONS:
        _slide_wide_stride(builder, what, source, result, y, x)
        return
    require_few(len(rows) * len(columns))
    for row, column in itertools.product(rows, columns):
        (height, stride_y, dilation_y, top), (width, stride_x, dilation_x, left) = (
            row.axis,
            column.axis,
        )
        window = Window(height, width, stride_y, stride_x, dilation_y, dilation_x)
        padding = Padding(top, left, row.after, column.after)
        reads, writes = source[row.reads, column.reads], result[row.writes, column.writes]
        emit(builder, what, reads, writes, window, padding)


def emit(
    builder: Builder,
    what: Operation | Weighted,
    source: Strided,
    result: Strided,
    window: Window = POINT,
    padding: Padding = NO_PADDING,
) -> None:
    """One operation, whose strides and dilations the hardware has."""
    height_limit, area_limit = (
        (MAX_FILTER_HEIGHT, MAX_FILTER_AREA)
        if isinstance(what, Weighted)
        else (MAX_POOL_HEIGHT, MAX_POOL_AREA)
    )
    height, area = window.span_y, window.span_y * window.span_x
    require(area <= area_limit, f"a window covers at most {area_limit} elements, not {area}")
    fits = max(padding.top, padding.left, max(padding) - 1) <= MAX_PADDING
    require(fits, f"padding is at most {MAX_PADDING}, not {max(padding)}")
    if height > height_limit:  # then it is narrow, so exchange the axes
        w, p = window, padding
        window = Window(w.width, w.height, w.stride_x, w.stride_y, w.dilation_x, w.dilation_y)
        padding = Padding(p.left, p.top, p.right, p.bottom)
        source, result = source.permuted((1, 0, 2)), result.permuted((1, 0, 2))
        if isinstance(what, Weighted):
            what = what.recast(lambda weights: weights.swapaxes(1, 2))
    operation = (what if isinstance(what, Operation) else what.operation).but(window=window)
    # A window cannot be cut into lines, so strides that are not admitted are left to a copy.
    write = result
    if not builder.admission.admits_strides(operation, (result,)):
        write = builder.temporary("turned", result.shape, result.dtype)
    if not builder.admission.admits_strides(operation, (write, source)):
        source, awkward = builder.temporary("gathered", source.shape, source.dtype), source
        builder.copy(awkward, source)
    if isinstance(what, Operation):
        builder.npu(operation, [source], write, padding=padding)
    else:
        builder.npu(
            operation,
            [source],
            write,
            padding=padding,
            filter=what.filter,
            constants=what.constants,
            table=what.table,
        )
    if write is not result:
        builder.copy(write, result)


def _runs(axis: WindowAxis, inputs: int, outputs: int) -> list[_TapRun]:
    taps, stride, dilation, before = axis
    if taps == 1:
        dilation = 1
    if outputs == 1:
        stride = 1
    # Reading every `gap`th input divides the dilation, and the stride of every `period`th output.
    gap = 1 if dilation <= MAX_DILATION else dilation // math.gcd(dilation, MAX_DILATION)
    if taps == 1 and stride > MAX_STRIDE:
        gap = stride
    period = gap // math.gcd(gap, stride)
    if stride * period // gap > MAX_STRIDE:
        period = outputs
    length = max((MAX_EXTENT - axis.span) // MAX_STRIDE, 1) if inputs > MAX_EXTENT else MAX_EXTENT
    runs = []
    for phase in range(min(period, outputs)):
        for start in range(phase, outputs, period * length):
            writes = range(start, outputs, period)[:length]
            step = stride * period // gap if len(writes) > 1 else 1
            slim = WindowAxis(taps, step, dilation // gap or 1)
            runs.append(_run(slim, range(start * stride - before, inputs, gap), writes))
    return runs


def _run(axis: WindowAxis, positions: range, writes: range) -> _TapRun:
    """`positions` are those of the first tap and after, up to the end of the input."""
    last_start = (len(writes) - 1) * axis.stride
    reach = last_start + axis.span
    before = max(ceil_div(-positions.start, positions.step), 0)
    reads = positions[before:reach]
    after = reach - before - len(reads)
    require(reads and max(before, after) < axis.span, "a window lies wholly in the padding")
    # Spare input stays in the run, which then covers whole rows and columns of its tensor.
    stop = positions.stop if len(positions) < reach + axis.stride else reads.stop
    return _TapRun(
        slice(reads.start, stop, reads.step),
        slice(writes.start, writes.stop, writes.step),
        axis._replace(before=before),
        after,
    )


def _may_miss(axis: WindowAxis, inputs: int, outputs: int) -> bool:
    """Whether some output's taps may all fall in the padding, on either side of the input."""
    if axis.dilation <= max(inputs, MAX_DILATION):
        return False
    starts = (output * axis.stride - axis.before for output in range(outputs))
    return any(start % axis.dilation >= inputs for start in starts)


def _absorb_dilation(
    what: Weighted, y: WindowAxis, x: WindowAxis, may_miss: list[bool]
) -> tuple[Weighted, WindowAxis, WindowAxis]:
    """Put zeros between the taps of a window that stays small, or that would read nothing."""
    axes = [y, x]
    for index, axis in enumerate(axes):
        spacing = axis.dilation // math.gcd(axis.dilation, MAX_DILATION)
        taps = (axis.taps - 1) * spacing + 1
        if axis.taps < taps <= (MAX_FILTER_AREA if may_miss[index] else WINDOW_PIECE):
            axes[index] = axis._replace(taps=taps, dilation=axis.dilation // spacing)

    def spread(weights: Weights) -> Weights:
        spaced = np.zeros((len(weights), axes[0].taps, axes[1].taps, weights.shape[3]), np.int16)
        spaced[:, :: y.dilation // axes[0].dilation, :: x.dilation // axes[1].dilation] = weights
        return spaced

    return (what if axes == [y, x] else what.recast(spread)), axes[0], axes[1]


def _slide_wide_stride(
    builder: Builder,
    what: Operation | Weighted,
    source: Strided,
    result: Strided,
    y: WindowAxis,
    x: WindowAxis,
) -> None:
    """A stride in width that the NPU lacks, without an operation for every column."""
    height, width, depth = result.shape
    inside = x.before <= 0 and (width - 1) * x.stride + x.span - x.before <= source.shape[1]
    packed = source.strides[1] == source.shape[2] and x.dilation == 1
    if isinstance(what, Weighted) and what.operation.kind is Kind.CONV and inside and packed:
        # The taps of a row of the window are adjacent in memory, so they are one deep pixel.
        shape = (source.shape[0], width, x.taps * source.shape[2])
        strides = (source.strides[0], x.stride * source.strides[1], 1)
        patches = Strided(source.tensor, shape, source[:, -x.before :].offset, strides)
        what = what.recast(lambda weights: weights.reshape(depth, y.taps, 1, -1))
        slide(builder, what, patches, result, y, WindowAxis())
        return
    stride = max(s for s in range(1, MAX_STRIDE + 1) if x.stride % s == 0)
    every = x.stride // stride
    dense = builder.temporary("dense", (height, (width - 1) * every + 1, depth), result.dtype)
    slide(builder, what, source, dense, y, x._replace(stride=stride))
    builder.copy(dense[:, ::every], result)
