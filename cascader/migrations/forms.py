"""The weights that the rewrites of version 2 made, from a layer's plain weights.

An old plan shows which rewrite was taken by the shape of its filter. These are the arithmetic of
those rewrites without their reasons, so today's may decide otherwise, change, or go.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from cascader.integers import ceil_div
from cascader.operators.geometry import Padding, Window
from cascader.operators.npu import Filter

Weights = NDArray[np.int16]

RANK_SEGMENT = 128  # "ranked-arg-max" keeps a class in so many low values of its rank
_PACKED_PIXELS = (2, 3)
_LANES = 16  # no NPU had more, and weights that fill them were never stacked or packed


class MovingFilter(NamedTuple):
    """A filter, and how it moves across its input."""

    filter: Filter
    stride: int = 1
    before: int = 0  # columns of padding


def recast(filter: Filter, change: Callable[[Weights], Weights]) -> Filter:
    """Where that multiplies the channels, their biases and scales are repeated."""
    new = change(np.zeros(filter.shape, np.int16) if filter.weights is None else filter.weights)
    outputs, height, width, inputs = new.shape
    weights = None if filter.weights is None else np.ascontiguousarray(new, np.int16)
    columns = (np.resize(c, outputs) for c in (filter.bias, filter.multipliers, filter.shifts))
    bias, multipliers, shifts = columns
    shape = outputs, height, width, inputs
    return Filter(shape, weights, bias, multipliers, shifts, filter.assumed_ratio)


def rewritten(form: MovingFilter) -> Iterator[Filter]:
    """All that "folded-strides", "stacked-rows" and "packed-pixels" could make of it."""
    for folded in (form, _folded(form)) if form.stride > 1 else (form,):
        yield from packed(folded)
        if folded.filter.shape[3] < _LANES:
            yield from packed(folded._replace(filter=recast(folded.filter, _stacked)))


def packed(form: MovingFilter) -> Iterator[Filter]:
    """The form as it is, and then as "packed-pixels" would have it."""
    yield form.filter
    for count in _PACKED_PIXELS if form.filter.shape[0] < _LANES else ():
        yield _side_by_side(form, count)
    if form.stride > 1:
        yield _folded(form).filter


def _folded(form: MovingFilter) -> MovingFilter:
    """On pixels that are `stride` times as deep."""
    filter, stride, before = form
    lead, taps = -before % stride, filter.shape[2]
    widths = ((0, 0), (0, 0), (lead, -(lead + taps) % stride), (0, 0))
    shape = *filter.shape[:2], ceil_div(lead + taps, stride), -1
    return MovingFilter(recast(filter, lambda w: np.pad(w, widths).reshape(shape)))


def _stacked(weights: Weights) -> Weights:
    return weights.swapaxes(1, 2).reshape(len(weights), 1, weights.shape[2], -1)


def _side_by_side(form: MovingFilter, count: int) -> Filter:
    def shifted(weights: Weights) -> Weights:
        margins = ((n * form.stride, (count - 1 - n) * form.stride) for n in range(count))
        return np.concatenate([np.pad(weights, ((0, 0), (0, 0), m, (0, 0))) for m in margins])

    return recast(form.filter, shifted)


def subpixels(filter: Filter, window: Window, padding: Padding) -> Iterator[MovingFilter]:
    """Of a transposed convolution, one for each phase of rows."""
    across = [
        _phase(window.width, window.stride_x, padding.left, n) for n in range(window.stride_x)
    ]
    before = max(own for _, own in across)
    width = max(before - own + max(len(taps), 1) for taps, own in across)
    outputs, _, _, inputs = filter.shape
    for phase in range(window.stride_y):
        rows, _ = _phase(window.height, window.stride_y, padding.top, phase)

        def spread(weights: Weights, rows: list[int] = rows) -> Weights:
            phases = np.zeros((len(across), outputs, len(rows) or 1, width, inputs), np.int16)
            for own, (taps, lead) in zip(phases, across, strict=True):
                if rows and taps:
                    own[:, :, before - lead :][:, :, : len(taps)] = weights[:, rows][:, :, taps]
            return phases.reshape(-1, *phases.shape[2:])

        yield MovingFilter(recast(filter, spread), before=before)


def _phase(taps: int, stride: int, before: int, first: int) -> tuple[list[int], int]:
    """The taps that reach every `stride`th output from `first`, and the padding that they need."""
    skipped, tap = divmod(first + before, stride)
    used = list(range(tap, taps, stride))[::-1]
    return used, len(used) - 1 - skipped if used else 0


def band(dense: Filter, start: int, stop: int) -> Filter:
    """The unscaled sums over some of a dense layer's inputs. The first band has the bias."""
    part = recast(dense, lambda weights: weights[..., start:stop])
    ones = np.ones_like(dense.bias)
    return replace(part, bias=dense.bias * (start == 0), multipliers=ones, shifts=0 * ones)


def row_selector(taps: int, depth: int) -> Filter:
    """The first convolution of "stacked-rows"."""
    return _made_up(np.eye(taps * depth).reshape(-1, taps, 1, depth))


def tile_turner(across: int, down: int) -> Filter:
    """Of "tiled-transposes", for tiles of which the source has `across` elements adjacent."""
    order = np.arange(across * down).reshape(down, across).T.reshape(-1)
    return _made_up(np.eye(across * down)[order][:, None, None])


def ranker(classes: int) -> Filter:
    """The convolution of "ranked-arg-max", which has as many results as its pools divide."""
    pools = math.ceil(math.log(classes, 3) - 1e-9)
    results = min(r for n in range(pools + 1) if (r := 3**n << (pools - n)) >= classes)
    picked = np.arange(results).clip(max=classes - 1)
    return _made_up(np.eye(classes)[picked][:, None, None] * RANK_SEGMENT, classes - 1 - picked)


def _made_up(weights: ArrayLike, bias: ArrayLike = 0) -> Filter:
    values = np.ascontiguousarray(weights, np.int16)
    outputs, height, width, inputs = values.shape
    columns = (np.full(outputs, value, np.int64) for value in (bias, 1, 0))
    biases, multipliers, shifts = columns
    return Filter((outputs, height, width, inputs), values, biases, multipliers, shifts)
