"""Strided selections of a tensor's elements, and how they become the NPU's three axes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from cascader.graph.tensor import Region, Tensor
from cascader.integers import round_up
from cascader.operators.geometry import Shape

MAX_EXTENT = 1 << 16  # of one axis of one NPU operation
_WIDEST_FOLD = 16


def row_major(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Strided(Struct, frozen=True):
    """Some of the elements of `tensor`, as a NumPy view would hold them.

    `offset` and `strides` count elements of `tensor.root`. The NPU takes one of rank 3 whose last
    stride is 1.
    """

    tensor: Tensor
    shape: tuple[int, ...]
    offset: int
    strides: tuple[int, ...]
    taken_as: str | None = None  # another type of the same size

    @staticmethod
    def of(tensor: Tensor) -> Strided:
        shape = tuple(tensor.shape)
        if tensor.view:
            return Strided(tensor, shape, tensor.view.offset, tuple(tensor.view.strides))
        return Strided(tensor, shape, 0, row_major(shape))

    @property
    def dtype(self) -> str:
        return self.taken_as or self.tensor.dtype

    @property
    def channels_adjacent(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1

    def narrowed(self, axis: int, start: int, size: int, step: int = 1) -> Strided:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis] = size
        strides[axis] *= step
        return Strided(self.tensor, tuple(shape), offset, tuple(strides), self.taken_as)

    def words(self) -> Strided:
        """Of int64: along a further axis, the low word of each element and then the high."""
        strides = (*(2 * stride for stride in self.strides), 1)
        return Strided(self.tensor, (*self.shape, 2), 2 * self.offset, strides, "int32")

    def flipped(self, axis: int) -> Strided:
        return self.narrowed(axis, self.shape[axis] - 1, self.shape[axis], -1)

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Strided:
        """Index as NumPy does, with steps that are positive."""
        result = self
        items = index if isinstance(index, tuple) else (index,)
        for axis, item in reversed(list(enumerate(items))):
            picked = range(self.shape[axis])[item]
            if isinstance(picked, range):
                result = result.narrowed(axis, picked.start, len(picked), picked.step)
            else:
                others = [a for a in range(len(result.shape)) if a != axis]
                result = result.narrowed(axis, picked, 1).permuted(others)
        return result

    def permuted(self, axes: Sequence[int]) -> Strided:
        """The axes in a new order. Those left out stay at index 0."""
        shape, strides = (tuple(values[a] for a in axes) for values in (self.shape, self.strides))
        return replace(self, shape=shape, strides=strides)

    def reshaped(self, shape: Sequence[int]) -> Strided | None:
        """The same elements in the same order, or None if no strides can describe that."""
        runs = [(e, s) for e, s in zip(self.shape, self.strides, strict=True) if e > 1]
        strides: list[int] = []
        left, stride = 1, 1  # what remains of the run that is being shared out
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, stride = runs.pop()
            while left % extent:
                outer_extent, outer_stride = runs.pop()
                if outer_stride != left * stride:
                    return None
                left *= outer_extent
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return replace(self, shape=tuple(shape), strides=tuple(reversed(strides)))

    def viewed(self, shape: Sequence[int]) -> Strided:
        """`reshaped`, where it cannot fail. One extent may be -1, as in NumPy."""
        rest = math.prod(self.shape) // abs(math.prod(shape))
        view = self.reshaped([rest if extent == -1 else extent for extent in shape])
        assert view, (self, shape)
        return view

    def ranked(self, rank: int) -> Strided:
        """With leading axes of one element, up to `rank`."""
        extra = rank - len(self.shape)
        return replace(self, shape=(1,) * extra + self.shape, strides=(0,) * extra + self.strides)

    @property
    def region(self) -> Region:
        height, width, depth = self.shape
        stride_y, stride_x, stride_c = self.strides
        root = self.tensor.root
        if not self.channels_adjacent:
            return Region(root, Shape(*self.shape), self.offset, stride_y, stride_x, stride_c)
        # The stride of an axis of one element is free. The root's own keeps a sub-box recognisable.
        *_, root_width, root_depth = (1, 1, *root.shape)
        if width == 1:
            fits = depth <= root_depth and (height == 1 or stride_y > root_depth)
            stride_x = root_depth if fits else depth
        if height == 1:
            fits = stride_x == root_depth and width <= root_width
            stride_y = root_width * root_depth if fits else width * stride_x
        return Region(root, Shape(height, width, depth), self.offset, stride_y, stride_x)


def rows_as_map(result: Strided, *operands: Strided) -> tuple[Strided, ...]:
    """Give a plain list of rows a height and a width, for the NPU works on squares of pixels."""
    lead = result.shape[:-1]
    rows = math.prod(lead)
    if rows == 1 or len(lead) > 2 or rows != lead[-1]:
        return result, *operands
    widths = [width for width in range(1, _WIDEST_FOLD + 1) if rows % width == 0]
    width = min(widths, key=lambda w: (round_up(rows // w, 2) * round_up(w, 2), abs(w - 8)))
    items = [item.ranked(1) for item in (result, *operands)]
    return tuple(
        item.viewed((-1, width, item.shape[-1])) if math.prod(item.shape[:-1]) > 1 else item
        for item in items
    )


def aligned_maps(
    result: Strided, *operands: Strided, keep_depth: bool = False
) -> Iterator[tuple[Strided, ...]]:
    """Cover an elementwise computation with as few feature maps as strides allow.

    Each tuple holds a piece of `result` and the matching pieces of `operands`, all of rank 3.
    Operands broadcast as in NumPy, and keep an extent of 1 where they do. With `keep_depth` the
    last axis of each stays as it is, for operations that read across it.
    """
    items = (result, *operands)
    rank = max(3, *(len(item.shape) for item in items))
    return cut_to_maps(_three_axes_last([item.ranked(rank) for item in items], keep_depth))


def cut_to_maps(maps: Sequence[Strided]) -> Iterator[tuple[Strided, ...]]:
    """The last three axes of each, for every index of the others, in pieces that the NPU takes."""
    *outer, height, width, depth = maps[0].shape
    cuts = [range(0, extent, MAX_EXTENT) for extent in (height, width, depth)]
    for index in itertools.product(*map(range, outer)):
        for corner in itertools.product(*cuts):
            yield tuple(_piece(item, index, corner) for item in maps)


def _piece(item: Strided, index: Sequence[int], corner: Sequence[int]) -> Strided:
    for position in index:
        item = item[position if item.shape[0] > 1 else 0]
    for axis, start in enumerate(corner):
        if item.shape[axis] > MAX_EXTENT:
            item = item.narrowed(axis, start, min(MAX_EXTENT, item.shape[axis] - start))
    return item


def _three_axes_last(maps: list[Strided], keep_depth: bool) -> list[Strided]:
    """Merge and reorder axes so that the last three cover as much as they can."""
    if not all(item.channels_adjacent for item in maps):
        maps = [replace(m, shape=(*m.shape, 1), strides=(*m.strides, 1)) for m in maps]
    while math.prod(maps[0].shape[:-3]) > 1:
        pairs = (_merged(maps, axis) for axis in range(len(maps[0].shape) - 1 - keep_depth))
        merged = next(filter(None, pairs), None)
        if merged is None:
            *others, last = range(len(maps[0].shape))
            others.sort(key=lambda axis: maps[0].shape[axis])
            order = [*sorted(others[:-2]), *sorted(others[-2:]), last]
            return [item.permuted(order) for item in maps]
        maps = merged
    return maps


def _merged(maps: list[Strided], axis: int) -> list[Strided] | None:
    """`maps` with `axis` and the next as one, if all of them allow it."""
    merged = []
    for item in maps:
        pair = item.shape[axis : axis + 2]
        result = item.reshaped((*item.shape[:axis], math.prod(pair), *item.shape[axis + 2 :]))
        half_broadcast = pair not in (maps[0].shape[axis : axis + 2], (1, 1))
        if result is None or half_broadcast or not result.channels_adjacent:
            return None
        merged.append(result)
    return merged
