"""Convolutions: plain, grouped and depthwise."""

import itertools
import math
from functools import partial

import numpy as np

from cascader.device.families import Capability
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.legalize.building import stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.constraints import sum_limits
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import computed, filters, folds, windows
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.geometry import Window
from cascader.operators.layers import Conv2D, Convolution, DepthwiseConv2D, Rescale
from cascader.operators.npu import Kind

_LANES = 8  # input channels that the MAC array takes at once, however few there are
_TAPS_AT_ONCE = 4


@legalizes(Conv2D.op_name, DepthwiseConv2D.op_name, constraint=sum_limits)
def convolve(builder: Builder) -> None:
    builder.state(stating.weighted(builder))
    conv, bias = builder.operator(Convolution), builder.optional_input(2)
    is_constant = builder.input(1).is_constant and (bias is None or bias.is_constant)
    if not is_constant and builder.can(Capability.MATRIX_PRODUCTS):
        computed.convolve(builder, conv, partial(_by_constants, builder, conv, None))
    else:
        assert conv.rescale
        _by_constants(builder, conv, bias, conv.rescale, builder.output)


def _by_constants(
    builder: Builder, conv: Convolution, bias: Tensor | None, rescale: Rescale, output: Tensor
) -> None:
    axis = -1 if isinstance(conv, DepthwiseConv2D) else 0  # of the weights' output channels
    operands = filters.Operands(builder.input(0), builder.input(1), bias, output)
    what = filters.of(builder, operands, rescale, lambda w: w.swapaxes(0, axis))
    images = windows.images(builder, output)
    require_matching(what, conv.window, *images[0])
    y, x = windows.axes_of(conv.window, conv.padding)
    if len(images) > 1 and y == WindowAxis() and images[0][0].shape[0] == images[0][1].shape[0]:
        images = [(_stacked(builder.input()), _stacked(output))]  # rows are independent
    groups = _groups(what, images[0][0].shape[2], isinstance(conv, DepthwiseConv2D))
    windows.require_few(len(images) * len(groups))
    for (source, result), (group, reads, writes) in itertools.product(images, groups):
        _slide(builder, folds.SlidFilter(group, source[:, :, reads], x), result[:, :, writes], y)


def _slide(builder: Builder, conv: folds.SlidFilter, result: Strided, y: WindowAxis) -> None:
    if builder.rewrites("folded-strides") and folds.slide_wide_stride(builder, conv, result, y):
        return
    if builder.rewrites("stacked-rows") and folds.slide_stacked_rows(builder, conv, result, y):
        return
    what, source, x = _paired(conv) if conv.source.tensor in builder.given else conv
    windows.slide(builder, what, source, result, y, x)


def _stacked(images: Tensor) -> Strided:
    return Strided.of(images).viewed((-1, *images.shape[2:]))


def require_matching(what: Weighted, window: Window, source: Strided, result: Strided) -> None:
    outputs, height, width, inputs = what.filter.shape
    groups, spare = divmod(source.shape[2], inputs)
    fits = (outputs, height, width) == (result.shape[2], window.height, window.width)
    require(
        fits and groups and not spare and outputs % groups == 0,
        f"OHWI weights {list(what.filter.shape)} do not take {source.shape[2]} channels "
        f"to {result.shape[2]} through a {window.height}x{window.width} window",
    )


def _groups(what: Weighted, depth: int, depthwise: bool) -> list[tuple[Weighted, slice, slice]]:
    """The operations of a grouped convolution, each with the channels that it reads and writes.

    A depth multiplier makes groups of one input channel. Narrow groups are taken together, with
    zeros between them, since the MAC array would idle otherwise.
    """
    outputs, _, _, inputs = what.filter.shape
    count = depth // inputs
    if count == outputs and inputs == 1 and (depthwise or count > 1):
        return [(what.recast(np.asarray, Kind.DEPTHWISE), slice(None), slice(None))]
    if count == 1:
        return [(what, slice(None), slice(None))]
    each, together = outputs // count, max(_LANES // inputs, 1)
    groups = []
    for first in range(0, count, together):
        last = min(first + together, count)
        group = what.channels(first * each, last * each)
        group = group.recast(partial(_block_diagonal, groups=last - first))
        groups.append(
            (group, slice(first * inputs, last * inputs), slice(first * each, last * each))
        )
    return groups


def _block_diagonal(weights: Weights, groups: int) -> Weights:
    outputs, height, width, _ = weights.shape
    member = np.repeat(np.eye(groups, dtype=np.int16), outputs // groups, axis=0)
    spread = member[:, None, None, :, None] * weights[:, :, :, None, :]
    return spread.reshape(outputs, height, width, -1)


def _paired(conv: folds.SlidFilter) -> folds.SlidFilter:
    """Read a thin model input as pixels `stride` times as deep, where that takes fewer passes."""
    (_, width, depth), x, rows = conv.source.shape, conv.x, conv.what.filter.shape[1]
    is_thin = depth * x.stride <= _LANES and width % x.stride == 0
    folded = folds.folded_columns(conv) if is_thin else None
    return folded if folded and _passes(rows, folded.x.taps) < _passes(rows, x.taps) else conv


def _passes(height: int, width: int) -> int:
    piece = windows.WINDOW_PIECE
    sizes = [[min(piece, taps - at) for at in range(0, taps, piece)] for taps in (height, width)]
    return sum(round_up(math.prod(size), _TAPS_AT_ONCE) for size in itertools.product(*sizes))
