"""Transposed convolutions.

The hardware can put zeros between the pixels of its input, but only for a stride of 2, and not in
stripes. Outputs that are a stride apart meet the same taps, so each such phase is also a plain
convolution, which multiplies no zeros.
"""

import itertools
from functools import partial

import numpy as np

from cascader.device.families import Capability
from cascader.device.memory import BRICK
from cascader.integers import ceil_div
from cascader.legalize.building import prices, stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import filters, windows
from cascader.legalize.rules.convolution import require_matching
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.geometry import Padding, Shape, Window
from cascader.operators.layers import TransposeConv2D
from cascader.operators.npu import Operation, Upscale


@legalizes(TransposeConv2D.op_name)
def transpose_conv2d(builder: Builder) -> None:
    conv = builder.operator(TransposeConv2D)
    window = conv.window
    what = filters.of_layer(builder, builder.state(stating.weighted(builder)).rescale)
    require(window.dilation_y == window.dilation_x == 1, "a transposed filter has no dilation")
    for source, result in windows.images(builder):
        require_matching(what, window, source, result)
        require(what.filter.shape[3] == source.shape[2], "a transposed filter has no groups")
        padding = _padding_over_zeros(conv, source, result)
        operation = what.operation.but(upscale=Upscale.ZEROS)
        padding = padding if padding and _is_admitted(builder, operation, window, padding) else None
        if _takes_subpixels(builder, what, conv, (source, result), padding is not None):
            _transpose_by_subpixels(builder, what, conv, source, result)
        elif padding is None:
            _transpose_by_phases(builder, what, conv, source, result)
        else:
            flipped = what.recast(lambda weights: weights[:, ::-1, ::-1])
            doubling = Weighted(operation, flipped.filter, what.constants)
            taps = Window(window.height, window.width)
            windows.emit(builder, doubling, source, result, taps, padding)


def _is_admitted(builder: Builder, operation: Operation, window: Window, padding: Padding) -> bool:
    """Arm's compilers start every window over zeros in the padding."""
    is_inside = (window.height > 1 and not padding.top) or (window.width > 1 and not padding.left)
    admission = builder.admission
    return admission.admits_upscale(operation) and not (is_inside and admission.is_strict)


def _padding_over_zeros(conv: TransposeConv2D, source: Strided, result: Strided) -> Padding | None:
    """The padding with which the hardware's doubling by zeros does the work, if it can."""
    window = conv.window
    top, left = window.height - 1 - conv.padding.top, window.width - 1 - conv.padding.left
    bottom = result.shape[0] + conv.padding.top - 2 * source.shape[0]
    right = result.shape[1] + conv.padding.left - 2 * source.shape[1]
    doubles = window.stride_y == window.stride_x == 2 and min(top, left) >= 0
    if not doubles or bottom >= window.height or right >= window.width:
        return None
    return Padding(top, left, max(bottom, 0), max(right, 0))


def _transpose_by_phases(
    builder: Builder, what: Weighted, conv: TransposeConv2D, source: Strided, result: Strided
) -> None:
    """Each phase writes straight to its places in the result."""
    y, x = windows.axes_of(conv.window, conv.padding)
    rows, columns = (range(min(a.stride, n)) for a, n in zip((y, x), result.shape, strict=False))
    for row, column in itertools.product(rows, columns):
        (taps_y, phase_y), (taps_x, phase_x) = _phase(y, row), _phase(x, column)
        part = what.recast(partial(_pick_taps, rows=taps_y, columns=taps_x))
        writes = result[row :: y.stride, column :: x.stride]
        if not builder.can(Capability.ZERO_INSERTION):  # then there is no other way
            part, phase_y = _reaching(part, 1, phase_y, writes.shape[0] - source.shape[0])
            part, phase_x = _reaching(part, 2, phase_x, writes.shape[1] - source.shape[1])
        windows.slide(builder, part, source, writes, phase_y, phase_x)


def _reaching(
    what: Weighted, along: int, axis: WindowAxis, excess: int
) -> tuple[Weighted, WindowAxis]:
    """With taps of zero where a window would lie wholly in the padding, and give just the bias."""
    widths = [(0, 0)] * 4
    lead, trail = widths[along] = max(excess - axis.before, 0), max(axis.before - axis.taps + 1, 0)
    wider = WindowAxis(lead + axis.taps + trail, before=axis.before + lead)
    return (what.recast(partial(np.pad, pad_width=widths)) if lead or trail else what), wider


def _takes_subpixels(
    builder: Builder,
    what: Weighted,
    conv: TransposeConv2D,
    maps: tuple[Strided, Strided],
    can_insert_zeros: bool,
) -> bool:
    (source, result), (y, x) = maps, windows.axes_of(conv.window, conv.padding)
    extents = zip((y, x), source.shape, result.shape, strict=False)
    is_even = all(a.before >= 0 and n == m * a.stride and a.before < a.taps for a, m, n in extents)
    if not (is_even and builder.rewrites("subpixel-convolutions")) or y.stride * x.stride == 1:
        return False
    if not can_insert_zeros:
        return True
    device, shape, (height, width, depth) = builder.device, Shape(*result.shape), source.shape
    zeros = what.operation.but(upscale=Upscale.ZEROS, window=Window(y.taps, x.taps))

    def phase_cycles(pixels: int) -> float:
        taps = ceil_div(y.taps, y.stride), _across(x)[1].taps + pixels - 1
        phase = what.operation.but(window=Window(*taps, stride_x=pixels))
        woven = Shape(height, width // pixels, shape.depth * x.stride * pixels)
        return prices.conv_cycles(device, phase, depth, woven, in_nhwc=True)

    # Thin results will have their pixels packed, in the convolutions and in the copy.
    is_thin = shape.depth * x.stride < prices.output_lanes(device.npu)
    counts = [n for n in range(1, 1 + windows.MAX_STRIDE**is_thin) if width % n == 0]
    copied = max(shape.depth, BRICK)
    rows = Shape(shape.height, ceil_div(shape.width * shape.depth, copied), copied)
    cycles = y.stride * min(map(phase_cycles, counts))
    cycles += prices.copy_cycles(device, result.dtype, rows, (copied, copied))
    return cycles <= prices.conv_cycles(device, zeros, depth, shape) or builder.is_lean()


def _transpose_by_subpixels(
    builder: Builder, what: Weighted, conv: TransposeConv2D, source: Strided, result: Strided
) -> None:
    """The phases across a row are the channels of one convolution, and each phase down has its own.

    Together they fill a group of rows at a time, in NHWC. A copy takes those to the result, which
    is then free to be in bricks, or a part of a concatenation. A cascade can pass through it all.
    """
    y, x = windows.axes_of(conv.window, conv.padding)
    places, across = _across(x)

    def side_by_side(weights: Weights, rows: list[int]) -> Weights:
        spread = np.zeros((x.stride, len(weights), len(rows) or 1, across.taps, weights.shape[3]))
        for column, (first, columns) in enumerate(places):
            spread[column, :, :, first : first + (len(columns) or 1)] = _pick_taps(
                weights, rows, columns
            )
        return spread.reshape(-1, *spread.shape[2:]).astype(np.int16)

    woven = builder.temporary("woven", result.shape, result.dtype)
    for row in range(y.stride):
        taps, down = _phase(y, row)
        part = what.recast(partial(side_by_side, rows=taps)).repeated(x.stride)
        writes = woven[row :: y.stride].viewed((*source.shape[:2], -1))
        windows.slide(builder, part, source, writes, down, across)
    builder.copy(woven, result)


def _across(x: WindowAxis) -> tuple[list[tuple[int, list[int]]], WindowAxis]:
    """One window for all the phases, with where each starts in it and which taps it has."""
    phases = [_phase(x, column) for column in range(x.stride)]
    before = max(axis.before for _, axis in phases)
    width = max(before - axis.before + axis.taps for _, axis in phases)
    return [(before - axis.before, taps) for taps, axis in phases], WindowAxis(width, before=before)


def _phase(axis: WindowAxis, first: int) -> tuple[list[int], WindowAxis]:
    skipped, tap = divmod(first + axis.before, axis.stride)
    taps = list(range(tap, axis.taps, axis.stride))[::-1]
    return taps, WindowAxis(len(taps), before=len(taps) - 1 - skipped) if taps else WindowAxis()


def _pick_taps(weights: Weights, rows: list[int], columns: list[int]) -> Weights:
    """An output that no tap reaches is the bias alone."""
    picked = weights[:, rows or [0]][:, :, columns or [0]]
    return picked if rows and columns else np.zeros_like(picked)
