"""Nearest and bilinear resizing.

The hardware can double an input as it reads it, which serves powers of two and can be cascaded.
Any other ratio repeats after a few outputs, and each phase of it is a copy or a 2x2 filter.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cascader.device.families import Capability
from cascader.integers import Ints, ceil_div
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.fixed_point import reciprocal, round_away
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import filters, interpolation, pooling, u85, windows
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.geometry import POINT, Padding, Window
from cascader.operators.layers import Resize, SampleGrid
from cascader.operators.npu import Kind, Operation, Rounding, Sampling, Scale, Upscale

MAX_PHASES = 512
_WHOLE = 1 << 10  # TFLite places a bilinear sample to this fraction of a pixel


class Samples(NamedTuple):
    """For each output along an axis, the input at or before it and the next one's share."""

    lower: Ints
    shares: Ints
    whole: int = _WHOLE  # the share that is all of a pixel


class ResizePhase(NamedTuple):
    writes: slice
    axis: WindowAxis
    weights: tuple[int, ...]


def as_tflite(builder: Builder, layer: Resize) -> None:
    """TFLite rounds where each sample lies, so its samples need not be on any grid."""
    for source, result in windows.images(builder):
        require(source.dtype == result.dtype, f"it keeps {source.dtype}, but gives {result.dtype}")
        require(source.shape[2] == result.shape[2], "it keeps the number of channels")
        sizes = list(zip(source.shape[:2], result.shape[:2], strict=True))
        y, x = (samples_of(layer, *size, source.dtype) for size in sizes)
        if y.shares.any() or x.shares.any():  # then even an axis of one pixel may tip a half
            for size in sizes:
                _require_exact(layer, *size, source.dtype)
        if source.shape == result.shape:
            builder.copy(source, result)
        elif _takes_midpoints(builder, layer, source, result):
            interpolation.by_midpoints(builder, layer, source, result)
        else:
            periods = [_period(layer, *size) for size in sizes]
            rows, columns = (_grid(layer, *size) for size in sizes)
            sample(builder, source, result, (y, x), periods, (rows, columns))


def _takes_midpoints(builder: Builder, layer: Resize, source: Strided, result: Strided) -> bool:
    count = interpolation.doublings(layer, source, result)
    if not (count and builder.rewrites("midpoint-resizes")) or builder.can(Capability.RESIZING):
        return False
    if count <= 2 and not layer.half_pixel_centers:  # one average over the repeats is as fast
        return False
    # Up to eight times, phases are faster, but a cascade cannot pass through them.
    return count > 3 or not layer.half_pixel_centers or builder.is_lean()


def sample(
    builder: Builder,
    source: Strided,
    result: Strided,
    samples: tuple[Samples, Samples],
    periods: Sequence[int],
    grids: tuple[SampleGrid, SampleGrid],
) -> None:
    """Along each axis, the shares repeat after a period of so many outputs.

    `grids` are where the samples are meant to lie, which rounding may have changed.
    """
    if _by_doubling(builder, source, result, samples):
        return
    sampling = Sampling.BILINEAR if any(s.shares.any() for s in samples) else Sampling.NEAREST
    axes = zip(samples, grids, source.shape, strict=False)
    is_linear = builder.can(Capability.RESIZING) and all(_lie_on(*axis, sampling) for axis in axes)
    if not (is_linear and u85.resize(builder, source, result, sampling, grids)):
        by_phases(builder, source, result, *map(phases_of, samples, periods))


def _lie_on(samples: Samples, grid: SampleGrid, inputs: int, sampling: Sampling) -> bool:
    parts, step, first = grid
    places = (first + step * np.arange(len(samples.lower))).clip(0, (inputs - 1) * parts)
    if sampling is Sampling.NEAREST:
        places = (2 * places + parts) // (2 * parts) * parts
    wanted = samples.lower * samples.whole + samples.shares
    return np.array_equal(places * samples.whole, wanted * parts)


def _grid(layer: Resize, inputs: int, outputs: int) -> SampleGrid:
    numerator, denominator = _ratio(layer, inputs, outputs)
    if inputs == 1:
        return SampleGrid(1 << outputs.bit_length(), 1, 0)
    if layer.bilinear:
        step = (numerator * _WHOLE + denominator // 2) // denominator
        return SampleGrid(_WHOLE, step, layer.half_pixel_centers * (step // 2 - _WHOLE // 2))
    first = layer.half_pixel_centers * numerator - (not layer.align_corners) * denominator
    return SampleGrid(2 * denominator, 2 * numerator, first)


def _ratio(layer: Resize, inputs: int, outputs: int) -> tuple[int, int]:
    aligned = layer.align_corners and outputs > 1
    return inputs - aligned, outputs - aligned


def _period(layer: Resize, inputs: int, outputs: int) -> int:
    numerator, denominator = _ratio(layer, inputs, outputs)
    return denominator // math.gcd(numerator, denominator) if numerator else outputs


def samples_of(layer: Resize, inputs: int, outputs: int, dtype: str) -> Samples:
    numerator, denominator = _ratio(layer, inputs, outputs)
    index = np.arange(outputs, dtype=np.int64)
    if not layer.bilinear or inputs == 1:
        centres = index.astype(np.float32) + np.float32(layer.half_pixel_centers / 2)
        at = centres * (np.float32(numerator) / np.float32(denominator))
        nearest = round_away(at) if layer.align_corners else at.astype(np.int64)
        return Samples(np.minimum(nearest, inputs - 1), np.zeros_like(index))
    _require_exact(layer, inputs, outputs, dtype)
    _, step, first = _grid(layer, inputs, outputs)
    lower, shares = np.divmod((first + index * step).clip(0, (inputs - 1) * _WHOLE), _WHOLE)
    return Samples(lower, shares)


def _require_exact(layer: Resize, inputs: int, outputs: int, dtype: str) -> None:
    """TFLite resizes uint8 in floating point, which fixed point follows if neither rounds."""
    numerator, denominator = _ratio(layer, inputs, outputs)
    exact = dtype != "uint8" or numerator * _WHOLE % (2 * denominator) == 0
    require(exact, f"uint8 is enlarged by powers of two, not from {inputs} to {outputs}")


def _by_doubling(
    builder: Builder, source: Strided, result: Strided, samples: tuple[Samples, Samples]
) -> bool:
    """Repeat each pixel `factor` times. To interpolate, then average over as many."""
    growth = max(ceil_div(n, m) for m, n in zip(source.shape, result.shape, strict=True))
    factor = 1 << (growth - 1).bit_length()
    y, x = (WindowAxis(factor if axis.shares.any() else 1) for axis in samples)
    fits = (
        _repeats(s, factor, a.taps, m)
        for s, a, m in zip(samples, (y, x), source.shape, strict=False)
    )
    repeat = pooling.pool(Kind.AVERAGE_POOL, source.dtype).but(upscale=Upscale.NEAREST)
    if not builder.admission.admits_upscale(repeat):
        return False
    if factor == 1 or max(y.taps, x.taps) > windows.WINDOW_PIECE or not all(fits):
        return False
    # The extent of the repeated input, as far as the windows reach it.
    extents = zip(source.shape, result.shape, (y, x), strict=False)
    reach = [min(m * factor, n + axis.taps - 1) for m, n, axis in extents]
    while (factor := factor // 2) > 1:
        shape = (*(ceil_div(extent, factor) for extent in reach), source.shape[2])
        doubled = builder.temporary("doubled", shape, source.dtype)
        windows.emit(builder, repeat, source, doubled, POINT)
        source = doubled
    bottom, right = (
        n + a.taps - 1 - m for m, n, a in zip(reach, result.shape, (y, x), strict=False)
    )
    scale = None if bottom or right else reciprocal(y.taps * x.taps)
    window, padding = Window(y.taps, x.taps), Padding(0, 0, bottom, right)
    windows.emit(builder, repeat.but(output_scale=scale), source, result, window, padding)
    return True


def _repeats(samples: Samples, factor: int, taps: int, inputs: int) -> bool:
    lower, offsets = np.divmod(np.arange(len(samples.lower)), factor)
    shares = offsets * _WHOLE // factor * (lower < inputs - 1) * (taps > 1)
    return np.array_equal(samples.lower, lower) and np.array_equal(samples.shares, shares)


def phases_of(samples: Samples, period: int) -> list[ResizePhase]:
    """Runs of outputs, `period` apart, that take equal shares of evenly spaced inputs."""
    lower, shares, whole = samples.lower.tolist(), samples.shares.tolist(), samples.whole
    phases = []
    for phase in range(period):
        rest = range(phase, len(lower), period)
        while rest:
            first, count = rest[0], 1
            stride = max(lower[rest[1]] - lower[first], 1) if len(rest) > 1 else 1
            for output in rest[1:]:
                if (lower[output], shares[output]) != (
                    lower[first] + count * stride,
                    shares[first],
                ):
                    break
                count += 1
            unit = math.gcd(shares[first], whole)
            weights = tuple(w // unit for w in (whole - shares[first], shares[first]) if w)
            axis = WindowAxis(len(weights), stride, before=-lower[first])
            phases.append(ResizePhase(slice(first, rest[count - 1] + 1, period), axis, weights))
            rest = rest[count:]
    return phases


def by_phases(
    builder: Builder,
    source: Strided,
    result: Strided,
    rows: list[ResizePhase],
    columns: list[ResizePhase],
) -> None:
    dtype, count = source.dtype, len(rows) * len(columns)
    change = f"from {source.shape[0]}x{source.shape[1]} to {result.shape[0]}x{result.shape[1]}"
    require(count <= MAX_PHASES, f"resizing {change} takes {count} phases; {MAX_PHASES} at most")
    for row, column in itertools.product(rows, columns):
        weights = np.outer(row.weights, column.weights)
        largest = int(weights.max())
        require(
            largest <= filters.MAX_WEIGHT,
            f"resizing {change} needs a weight of {largest}; {filters.MAX_WEIGHT} at most",
        )
        what: Operation | filters.Weighted = pooling.pool(Kind.AVERAGE_POOL, dtype)
        if weights.size > 1:
            # A shade over the true factor sends halves away from zero.
            scale = Scale((1 << 30) + 1, 29 + int(weights.sum()).bit_length())
            operation = Operation(Kind.DEPTHWISE, dtype, dtype, rounding=Rounding.NATURAL)
            taps = np.broadcast_to(weights[..., None], (source.shape[2], *weights.shape, 1))
            what = filters.made_up(builder, operation, taps, scale=scale)
        writes = result[row.writes, column.writes]
        windows.slide(builder, what, source, writes, row.axis, column.axis)
