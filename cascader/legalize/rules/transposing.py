"""Transposes on the MAC array.

The NPU moves adjacent channels together, so a copy that changes which elements are adjacent takes a
whole burst for each. A 1x1 convolution with one weight of 1 in each channel instead reorders all
the elements of a pixel at once. So the matrix is cut into tiles, and each becomes a pixel:

    gather      a copy for each row of the tiles       a b c | d e f   ->   [a b c d e f]
    reorder     one convolution                                        ->   [a d b e c f]
    scatter     a copy for each column of the tiles                    ->   a d | b e | c f

The copies are left out where a tile is already contiguous. From NCHW to NHWC, tiles span all the
planes and 16 columns, and each step keeps the image's rows, so that a cascade can start there.
"""

import math
from itertools import product
from typing import NamedTuple

import numpy as np

from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.legalize.building import prices
from cascader.legalize.building.builder import Builder
from cascader.legalize.building.strided import Strided, rows_as_map
from cascader.legalize.rules import dense, filters
from cascader.operators.geometry import Shape
from cascader.operators.npu import Kind, Operation

_SIDES = range(4, 17)  # of a tile, unless it spans a short axis
_SHORT_AXIS = 32
_WORTHWHILE = 0.6  # of the cycles of a plain copy
_FEW_ELEMENTS = 2048  # for fewer, the weights and commands of slow flash would cost more
_MOST_COPIES = 256
_SAMPLE = Shape(32, 64, 1)
_WEIGHT_CYCLES = 0.2  # to fetch one from flash, when nearly all are zero


class _MovedAxis(NamedTuple):
    extent: int
    read: int  # the strides of the source and of the destination
    write: int


class MatrixTiles(NamedTuple):
    """Tiles of `across` elements that the source has adjacent by `down` that the result has."""

    outer: tuple[_MovedAxis, ...]
    row: _MovedAxis
    column: _MovedAxis
    across: int
    down: int

    @property
    def grid(self) -> list[_MovedAxis]:
        """The axes that count whole tiles, in the order of the source."""
        sides = ((self.row, self.across), (self.column, self.down))
        counted = [_MovedAxis(a.extent // n, a.read * n, a.write * n) for a, n in sides]
        return sorted((a for a in (*self.outer, *counted) if a.extent > 1), key=lambda a: -a.read)

    @property
    def gathers(self) -> bool:
        return self.column.read != self.across

    @property
    def scatters(self) -> bool:
        strides = [axis.write for axis in self.grid]
        return self.row.write != self.down or strides != sorted(strides, reverse=True)

    def cycles(self, device: Device, elements: int, dtype: str) -> float:
        grid = [_MovedAxis(1, 0, 0), _MovedAxis(1, 0, 0), *self.grid]
        longest = sorted(sorted(range(len(grid)), key=lambda n: grid[n].extent)[-2:])
        rows, columns = (grid[n] for n in longest)  # of each step; the other axes repeat it
        height, width, area = rows.extent, columns.extent, self.across * self.down
        repeats = math.prod(axis.extent for axis in grid) // (height * width)
        # Tiles are ours, and pass through SRAM. What is transposed may lie in a slower arena.
        gather = self.down, self.across, (columns.read or area, area), (device.arena, Memory.SRAM)
        scatter = self.across, self.down, (area, columns.write or area), (Memory.SRAM, device.arena)
        lines = [gather] * self.gathers + [scatter] * self.scatters
        if repeats * (1 + sum(line[0] for line in lines)) > _MOST_COPIES:
            return math.inf
        reorder, tiles = Operation(Kind.CONV, dtype, dtype), Shape(height, width, area)
        read, written = (
            Memory.SRAM if own else device.arena for own in (self.gathers, self.scatters)
        )
        cycles = prices.conv_cycles(
            device, reorder, area, tiles, in_nhwc=True, memories=(read, written)
        )
        for count, run, pitches, memories in lines:
            line = Shape(height, width, run)
            cycles += count * prices.copy_cycles(device, dtype, line, pitches, memories)
        left_over = elements - repeats * tiles.elements
        strips = left_over * _element_cycles(device, dtype)
        return repeats * cycles + area * area * _WEIGHT_CYCLES + strips


def _element_cycles(device: Device, dtype: str) -> float:
    """For each element of a plain copy, which takes them one at a time."""
    memories = device.arena, device.arena
    return prices.copy_cycles(device, dtype, _SAMPLE, (1, _SHORT_AXIS), memories) / _SAMPLE.elements


def tiling_for(builder: Builder, source: Strided, destination: Strided) -> MatrixTiles | None:
    """For a copy between selections of one shape, if it transposes and tiles are the faster way."""
    elements, dtype = math.prod(source.shape), source.dtype
    fits = elements >= _FEW_ELEMENTS and source.dtype in ("int8", "uint8", "int16")
    if not (fits and builder.rewrites("tiled-transposes")):
        return None
    device = builder.device
    priced = {each: each.cycles(device, elements, dtype) for each in _tilings(source, destination)}
    best = min(priced, key=priced.__getitem__, default=None)
    limit = _WORTHWHILE * elements * _element_cycles(device, dtype)
    return best if best and priced[best] <= limit else None


def by_tiles(builder: Builder, tiling: MatrixTiles, source: Strided, destination: Strided) -> None:
    """The strips that whole tiles leave over are plain copies."""
    _transpose_tiles(builder, tiling, source, destination)
    axes = (*tiling.outer, tiling.column, tiling.row)
    read, write = _selections(axes, source, destination)
    sides = ((tiling.column, tiling.down), (tiling.row, tiling.across))
    down, across = (a.extent - a.extent % n for a, n in sides)
    whole = (slice(None),) * len(tiling.outer)
    for rest in ((slice(down, None), slice(None)), (slice(down), slice(across, None))):
        if all(read[*whole, *rest].shape):
            builder.copy(read[*whole, *rest], write[*whole, *rest])


def _tilings(source: Strided, destination: Strided) -> list[MatrixTiles]:
    axes = [
        a
        for a in map(_MovedAxis, source.shape, source.strides, destination.strides)
        if a.extent > 1
    ]
    for position in reversed(range(1, len(axes))):
        outer, inner = axes[position - 1 : position + 1]
        adjoin = (outer.read, outer.write) == (
            inner.read * inner.extent,
            inner.write * inner.extent,
        )
        # An image keeps its rows, unless they are too ragged for tiles.
        keeps_rows = 1 in (inner.read, inner.write) and inner.extent % 8 == 0 and position <= 2
        if adjoin and not keeps_rows:
            axes[position - 1 : position + 1] = [inner._replace(extent=outer.extent * inner.extent)]
    row = next((axis for axis in axes if axis.read == 1), None)
    column = next((axis for axis in axes if axis.write == 1), None)
    if row is None or column is None or row is column or any(axis.read < 1 for axis in axes):
        return []
    others = tuple(axis for axis in axes if axis is not row and axis is not column)
    return [
        MatrixTiles(others, row, column, *sides) for sides in product(_sides(row), _sides(column))
    ]


def _sides(axis: _MovedAxis) -> list[int]:
    return [n for n in _SIDES if n < axis.extent] + [axis.extent] * (axis.extent <= _SHORT_AXIS)


def _selections(
    axes: tuple[_MovedAxis, ...], source: Strided, destination: Strided
) -> tuple[Strided, Strided]:
    shape, reads, writes = zip(*axes, strict=True)
    return (
        Strided(source.tensor, shape, source.offset, reads),
        Strided(destination.tensor, shape, destination.offset, writes),
    )


def _transpose_tiles(
    builder: Builder, tiling: MatrixTiles, source: Strided, destination: Strided
) -> None:
    across, down, area = tiling.across, tiling.down, tiling.across * tiling.down
    grid = tiling.grid or [_MovedAxis(1, 0, 0)]
    column, row = tiling.column._replace(extent=down), tiling.row._replace(extent=across)
    read, _ = _selections((*grid, column, row), source, destination)
    _, write = _selections((*grid, row, column), source, destination)
    lead, whole = read.shape[:-2], (slice(None),) * len(grid)

    def copy_lines(origin: Strided, target: Strided) -> None:
        for line in range(target.shape[-2]):
            written, taken = rows_as_map(target[*whole, line], origin[*whole, line])
            builder.copy(taken, written)

    tiles, turned = read, write
    if tiling.gathers:
        tiles = builder.temporary("tiles", (*lead, area), source.dtype).viewed(read.shape)
        copy_lines(read, tiles)
    if tiling.scatters:
        turned = builder.temporary("turned", (*lead, area), source.dtype).viewed(write.shape)
    order = np.arange(area).reshape(down, across).T.reshape(-1)
    picks = np.eye(area, dtype=np.int16)[order].reshape(area, 1, 1, area)
    reorder = filters.selecting(builder, source.dtype, picks)
    dense.across_channels(
        builder, reorder, tiles.viewed((*lead, area)), turned.viewed((*lead, area))
    )
    if tiling.scatters:
        copy_lines(turned, write)
