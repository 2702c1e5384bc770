"""Resizing on any grid, with the exact sums of a bilinear one rescaled once."""

import itertools
import math

import numpy as np
from msgspec.structs import replace

from cascader.device.families import Capability
from cascader.integers import Ints
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.constraints import sum_limits
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import rescaling
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import filters, resize, u85, windows
from cascader.legalize.rules.exact import rescale_map
from cascader.legalize.rules.resize import ResizePhase, Samples
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.layers import AS_IS, Rescale, Resize, SampleGrid
from cascader.operators.npu import Kind, Operation, Rounding, Sampling, Scale

_FEW_PHASES = 64
_UNCHANGED = [ResizePhase(slice(None), WindowAxis(), (1,))]


@legalizes("resize_nearest", "resize_bilinear", inputs=1, constraint=sum_limits)
def resample(builder: Builder) -> None:
    layer = builder.operator(Resize)
    if (grids := layer.grids) is None:
        resize.as_tflite(builder, layer)
        return
    periods = [grid.parts // math.gcd(grid.parts, grid.step) for grid in grids]
    for source, result in windows.images(builder):
        y, x = (
            _samples(grid, inputs, outputs, layer.rescale is not None)
            for grid, inputs, outputs in zip(grids, source.shape, result.shape, strict=False)
        )
        if (
            layer.rescale is None
            and math.prod(periods) > _FEW_PHASES
            and not builder.can(Capability.RESIZING)
        ):
            _nearest_by_axis(builder, source, result, (y, x), periods)
        elif layer.rescale is None:
            resize.sample(builder, source, result, (y, x), periods, grids)
        elif not (
            builder.can(Capability.RESIZING)
            and _natively(builder, source, result, grids, layer.rescale)
        ):
            rows, columns = map(_phases, (y, x), periods)
            _bilinear(builder, source, result, rows, columns, layer.rescale)


def _nearest_by_axis(
    builder: Builder,
    source: Strided,
    result: Strided,
    samples: tuple[Samples, Samples],
    periods: list[int],
) -> None:
    """Rows and then columns take the sum of their phases, not the product."""
    tall = builder.temporary("tall", (result.shape[0], *source.shape[1:]), source.dtype)
    rows, columns = map(resize.phases_of, samples, periods)
    resize.by_phases(builder, source, tall, rows, _UNCHANGED)
    resize.by_phases(builder, tall, result, _UNCHANGED, columns)


def _natively(
    builder: Builder,
    source: Strided,
    result: Strided,
    grids: tuple[SampleGrid, SampleGrid],
    rescale: Rescale,
) -> bool:
    """The U85's own resize only shifts its sums. A multiplier takes a second operation."""
    scale, bilinear = rescale.lowest_terms, Sampling.BILINEAR
    if scale.multiplier == 1:
        shifting = replace(rescale, scales=(scale,))
        return u85.resample(builder, source, result, bilinear, grids, shifting)
    sums = builder.temporary("sums", result.shape, "int32")
    fits_int32 = grids[0].parts * grids[1].parts <= 1 << (32 - 8 * source.tensor.element_bytes)
    if fits_int32 and u85.resample(builder, source, sums, bilinear, grids, AS_IS):
        rescale_map(builder, sums, rescale, result)
        return True
    return False


def _samples(grid: SampleGrid, inputs: int, outputs: int, bilinear: bool) -> Samples:
    places = grid.first + grid.step * np.arange(outputs, dtype=np.int64)
    lower, shares = np.divmod(places.clip(0, (inputs - 1) * grid.parts), grid.parts)
    if bilinear:
        return Samples(lower, shares, grid.parts)
    return Samples(lower + (2 * shares >= grid.parts), np.zeros_like(shares))


def _phases(samples: Samples, period: int) -> list[ResizePhase]:
    """With weights that add up to a whole pixel, not in their lowest terms."""
    return [
        phase._replace(
            weights=tuple(w * samples.whole // sum(phase.weights) for w in phase.weights)
        )
        for phase in resize.phases_of(samples, period)
    ]


def _bilinear(
    builder: Builder,
    source: Strided,
    result: Strided,
    rows: list[ResizePhase],
    columns: list[ResizePhase],
    rescale: Rescale,
) -> None:
    """The rows of int8 can go first, into int16, for fewer operations and smaller weights."""
    largest = max(
        _in_lowest_terms(np.outer(row.weights, column.weights), rescale)[0].max()
        for row, column in itertools.product(rows[:_FEW_PHASES], columns[:_FEW_PHASES])
    )
    is_simple = len(rows) * len(columns) <= _FEW_PHASES and largest <= filters.MAX_WEIGHT
    if is_simple or source.dtype != "int8" or sum(rows[0].weights) > filters.MAX_WEIGHT:
        _blend(builder, source, result, rows, columns, rescale)
        return
    tall = builder.temporary("tall", (result.shape[0], *source.shape[1:]), "int16")
    _blend(builder, source, tall, rows, _UNCHANGED, AS_IS)
    # Beside wide accumulators the U85 has only 15 bits for a multiplier.
    exact = builder.temporary("exact", result.shape, "int32")
    _blend(builder, tall, exact, _UNCHANGED, columns, AS_IS)
    rescale_map(builder, exact, rescale, result)


def _in_lowest_terms(weights: Ints, rescale: Rescale) -> tuple[Ints, Scale]:
    """A power of two can pass from the weights to the shift, if that rounds once."""
    multiplier, shift = rescale.scales[0]
    common = math.gcd(1 << shift, *weights.flat) if rescale.rounding is Rounding.NATURAL else 1
    return weights // common, Scale(multiplier, shift + 1 - common.bit_length())


def _blend(
    builder: Builder,
    source: Strided,
    result: Strided,
    rows: list[ResizePhase],
    columns: list[ResizePhase],
    rescale: Rescale,
) -> None:
    count, limit = len(rows) * len(columns), resize.MAX_PHASES
    require(count <= limit, f"its ratio takes {count} phases; {limit} at most")
    operation = rescaling(Operation(Kind.DEPTHWISE, source.dtype, result.dtype), rescale)
    for row, column in itertools.product(rows, columns):
        weights, scale = _in_lowest_terms(np.outer(row.weights, column.weights), rescale)
        largest, limit = weights.max(), filters.MAX_WEIGHT
        require(largest <= limit, f"its ratio needs a weight of {largest}; {limit} at most")
        taps = np.broadcast_to(weights[..., None], (source.shape[2], *weights.shape, 1))
        what = filters.made_up(builder, operation.but(output_scale=None), taps, scale=scale)
        windows.slide(
            builder, what, source, result[row.writes, column.writes], row.axis, column.axis
        )
