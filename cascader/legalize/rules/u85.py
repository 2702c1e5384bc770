"""The U85's own matrix product and resize."""

import itertools
import math

import numpy as np
from msgspec.structs import replace

from cascader.backends.u85.operations import native
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.fixed_point import rescaling
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules import exact, filters
from cascader.operators.geometry import Padding
from cascader.operators.layers import Rescale, SampleGrid
from cascader.operators.npu import (
    Kind,
    Operation,
    Ratio,
    Resampling,
    Rounding,
    Sampling,
    Scale,
)

_WIDE_MULTIPLIER_BITS = 15  # all that a scale has beside 48-bit accumulators
_RESIZE_FRACTION_BITS = 16
_MOST_OUTPUTS = 2048  # for each pixel of the input
_MOST_INPUTS = 15  # for each of the output


def multiply(
    builder: Builder, a: Strided, b: Strided, result: Strided, rescale: Rescale, b_zero_point: int
) -> None:
    """`result[..., i, j]` from row i of `a` and row j of `b`, whose leading axes broadcast.

    A matrix is one row of a feature map, so a batch is one operation, and bands of columns cut it
    into stripes of tokens.
    """
    if (a.dtype, b.dtype, result.dtype) == ("uint8", "uint8", "int32"):  # which Vela never emits
        a, b, b_zero_point = builder.as_signed(a), builder.as_signed(b), b_zero_point - 128
        rescale = replace(rescale, input_zero_point=rescale.input_zero_point - 128)
    if (a.dtype, b.dtype) == ("int16", "int8"):  # as the weights of a 16x8 model are
        wide = builder.temporary("wide", b.shape, a.dtype)
        b, b_zero_point = (
            exact.rescale_map(builder, b, Rescale(input_zero_point=b_zero_point), wide),
            0,
        )
    dtype, (features, depth) = a.dtype, b.shape[-2:]
    require(dtype == b.dtype != "int32", f"two feature maps multiply as 8 or 16 bits, not {dtype}")
    longest = max(features, depth)
    require(longest <= MAX_EXTENT, f"a row has at most {MAX_EXTENT} elements, not {longest}")
    bits = filters.accumulator_bits(dtype)
    operation = Operation(
        Kind.MATMUL, dtype, result.dtype, ifm2_dtype=dtype, ifm2_zero_point=b_zero_point
    )
    operation = native(rescaling(operation.but(accumulator_bits=bits), rescale))
    multiplier = rescale.scales[0].multiplier
    require(
        bits == 32 or multiplier < 1 << _WIDE_MULTIPLIER_BITS,
        f"a product of 16 bits has {_WIDE_MULTIPLIER_BITS} bits of multiplier, not {multiplier}",
    )
    for left, right, write in _batches(a, b, result):
        if write.shape[0] == 1:
            write, left = builder.as_map(write, left)
        for start in range(0, write.shape[1], MAX_EXTENT):
            tokens = np.s_[:, start : start + MAX_EXTENT]
            builder.npu(operation, [left[tokens], right], write[tokens])


def _batches(a: Strided, b: Strided, result: Strided) -> list[tuple[Strided, ...]]:
    """As few of rank 3 as strides allow. Only `b` may have one matrix for a whole batch."""
    items = [item.ranked(max(len(result.shape), 3)) for item in (a, b, result)]
    lead = items[2].shape[:-2]
    for split in range(len(lead) + 1):
        counts = [math.prod(item.shape[split:-2]) for item in items]
        stacks = [
            item.reshaped((*item.shape[:split], count, *item.shape[-2:]))
            for item, count in zip(items, counts, strict=True)
        ]
        if all(stacks) and counts[0] == counts[2] <= MAX_EXTENT and counts[1] in (1, counts[2]):
            break
    return [
        tuple(each[tuple(map(int.__mod__, index, each.shape))] for each in filter(None, stacks))
        for index in itertools.product(*map(range, lead[:split]))
    ]


def _reduced(grid: SampleGrid) -> SampleGrid:
    common = math.gcd(*grid)
    return SampleGrid(*(number // common for number in grid))


def _fits(grid: SampleGrid) -> bool:
    parts, step, first = grid
    return -parts <= first < parts <= _MOST_OUTPUTS and 0 < step <= _MOST_INPUTS * parts


def resize(
    builder: Builder,
    source: Strided,
    result: Strided,
    sampling: Sampling,
    grids: tuple[SampleGrid, SampleGrid],
) -> bool:
    """One operation, if the registers can hold the grids. Halves round away from zero."""
    rows, columns = map(_reduced, grids)
    gain = rows.parts * columns.parts if sampling is Sampling.BILINEAR else 1
    rescale = Rescale((Scale(1, gain.bit_length() - 1),), Rounding.SYMMETRIC)
    is_shift = gain.bit_count() == 1
    return is_shift and resample(builder, source, result, sampling, (rows, columns), rescale)


def resample(
    builder: Builder,
    source: Strided,
    result: Strided,
    sampling: Sampling,
    grids: tuple[SampleGrid, SampleGrid],
    rescale: Rescale,
) -> bool:
    """Like `resize`, but the sums on these very grids end in `rescale`, which only shifts."""
    rows, columns = grids
    if not (_fits(rows) and _fits(columns)) or source.dtype == "int32":
        return False
    if max(*source.shape, *result.shape) > MAX_EXTENT:
        return False
    operation = Operation(
        Kind.RESIZE,
        source.dtype,
        result.dtype,
        ofm_zero_point=rescale.output_zero_point,
        output_scale=Scale(1, _RESIZE_FRACTION_BITS + rescale.scales[0].shift),
        rounding=rescale.rounding,
        clamp=rescale.clamp,
        accumulator_bits=filters.accumulator_bits(source.dtype),
        resampling=Resampling(sampling, *(Ratio(n, step) for n, step, _ in (rows, columns))),
    )
    if not builder.admission.admits(operation):
        return False
    width = (columns.first + (result.shape[1] - 1) * columns.step) // columns.parts + 2
    padding = Padding(-rows.first, -columns.first)
    builder.npu(native(operation), [source[:, :width]], result, padding=padding)
    return True
