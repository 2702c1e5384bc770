"""The memories of a program, laid end to end in one array of bytes.

Beside each byte is a tag that says what it holds, so an overwrite shows even where the values
happen to agree. An address here is an index into both arrays.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cascader.device.memory import BRICK, Layout, Memory
from cascader.errors import InputError
from cascader.integers import Ints
from cascader.operators.geometry import Shape
from cascader.program.steps import TABLE_BUFFER, TABLE_BYTES, Buffer, FeatureMap, Span

POISON = 0  # the tag of a byte that holds nothing
POISON_BYTE = 0xA5
MAX_MEMORY_BYTES = 1 << 28
MAX_MAP_ELEMENTS, MAX_MAP_PIXELS = 1 << 25, 1 << 23  # a map at these takes about 2 GB to replay
_CACHED_BOX_BYTES = 1 << 15


class Fault(Exception):
    """A step breaks a rule. The message is a predicate: the machine supplies the subject."""


class Extent(NamedTuple):
    """Bytes between `start` and `stop`: all of them, or for a box those at `addresses`."""

    start: int
    stop: int
    addresses: Ints | None = None  # by row, column and byte of the pixel

    @property
    def where(self) -> Ints | slice:
        return slice(self.start, self.stop) if self.addresses is None else self.addresses

    def address(self, position: int) -> int:
        """Of the byte at this position in row-major order."""
        return self.start + position if self.addresses is None else self.addresses.item(position)


def grid(height: int, width: int, pixel_bytes: int, *strides: int) -> Ints:
    """Offsets by row, column and byte. Further strides are a brick's length and its distance."""
    small = height * width * pixel_bytes <= _CACHED_BOX_BYTES
    return (_cached_grid if small else _grid)(height, width, pixel_bytes, *strides)


def _grid(height: int, width: int, pixel_bytes: int, y: int, x: int, *bricks: int) -> Ints:
    inner = np.arange(pixel_bytes)
    if bricks:
        inner = inner // bricks[0] * bricks[1] + inner % bricks[0]
    return (np.arange(height)[:, None] * y + np.arange(width) * x)[:, :, None] + inner


_cached_grid = lru_cache(maxsize=512)(_grid)


def tiles_of(fm: FeatureMap) -> Iterator[tuple[int, int, int, int, int]]:
    """The top, bottom, left, right and offset of each tile that holds a part of the box."""
    (height, width, _), tiles = fm.shape, fm.tiles
    columns = ((0, min(tiles.width0, width), tiles.height0), (tiles.width0, width, tiles.height1))
    for index, (left, right, split) in enumerate(columns):
        if left < right:
            if split > 0:
                yield 0, min(split, height), left, right, tiles.offsets[index]
            if split < height:
                yield max(split, 0), height, left, right, tiles.offsets[index + 2]


def check_replayable(shapes: Iterable[Sequence[int]]) -> None:
    """Refuse at once what would run out of memory later."""
    for shape in shapes:
        if math.prod(shape) > MAX_MAP_ELEMENTS or math.prod(shape[:-1]) > MAX_MAP_PIXELS:
            raise InputError(
                f"A tensor of {'x'.join(map(str, shape))} is too large to verify: the limit is "
                f"{MAX_MAP_ELEMENTS:,} elements, in at most {MAX_MAP_PIXELS:,} pixels. Verify the "
                "model on a smaller input, and compile this one with --no-verify."
            )


class Arenas:
    def __init__(self, buffers: tuple[Buffer, ...], sizes: Mapping[Memory, int]) -> None:
        self.buffers = buffers
        self.bases: dict[Memory, int] = {}
        size = TABLE_BYTES  # the lookup tables come first
        for memory in Memory:
            self.bases[memory] = size
            size += sizes.get(memory, 0)
        if size > MAX_MEMORY_BYTES:
            raise InputError(
                f"The program takes {size:,} bytes of memory; at most {MAX_MEMORY_BYTES:,} can be "
                "replayed."
            )
        self.data = np.full(size, POISON_BYTE, np.uint8)
        self.tags = np.zeros(size, np.int64)
        self._marks = np.zeros(size, np.bool_)
        self._cached_box = lru_cache(maxsize=512)(self._box)

    def memory_of(self, buffer: int) -> Memory | None:
        """None for the lookup tables."""
        return None if buffer == TABLE_BUFFER else self.buffers[buffer].memory

    def place(self, address: int) -> str:
        """An address as the user knows it."""
        for memory, base in reversed(self.bases.items()):
            if address >= base:
                return f"{memory} {address - base:#x}"
        return f"table memory {address:#x}"

    def span(self, span: Span) -> Extent:
        start = self._base(span.buffer, span.offset, span.offset + span.length) + span.offset
        return Extent(start, start + span.length)

    def runs(self, span: Span, repeats: Sequence[tuple[int, int]]) -> Extent:
        """`span` cut into runs, given the count and the stride of each repeat, innermost first."""
        if not repeats:
            return self.span(span)
        if span.length > len(self.data):
            raise Fault(f"moves {span.length:,} bytes, which its memories cannot hold")
        offsets = span.offset + np.arange(span.length // math.prod(times for times, _ in repeats))
        for times, stride in repeats:
            offsets = (np.arange(times)[:, None] * stride + offsets).reshape(-1)
        start, stop = int(offsets.min()), int(offsets.max()) + 1
        base = self._base(span.buffer, start, stop)
        return Extent(base + start, base + stop, base + offsets)

    def box(self, fm: FeatureMap, element_bytes: int) -> Extent:
        small = fm.shape.elements * element_bytes <= _CACHED_BOX_BYTES
        return (self._cached_box if small else self._box)(fm, element_bytes)

    def poison(self, access: Extent) -> None:
        self.data[access.where], self.tags[access.where] = POISON_BYTE, POISON

    def shared_address(self, first: Extent, second: Extent) -> int | None:
        """A byte that both touch, if there is one."""
        if first.start >= second.stop or second.start >= first.stop:
            return None
        if first.addresses is None and second.addresses is None:
            return max(first.start, second.start)
        self._marks[first.where] = True
        shared = self._marks[second.where]
        address = second.address(int(shared.argmax())) if shared.any() else None
        self._marks[first.where] = False
        return address

    def _base(self, index: int, start: int, stop: int) -> int:
        """The address of a buffer, which must hold the offsets from `start` to `stop`."""
        buffer = None if index == TABLE_BUFFER else self.buffers[index]
        size = buffer.size if buffer else TABLE_BYTES
        if start < 0 or stop > size:
            name = f"buffer {index} in {buffer.memory}" if buffer else "the table memory"
            raise Fault(f"reaches bytes {start:,} to {stop:,} of {name}, which has {size:,}")
        return self.bases[buffer.memory] + buffer.offset if buffer else 0

    def _box(self, fm: FeatureMap, element_bytes: int) -> Extent:
        shape = Shape(fm.shape.height, fm.shape.width, fm.shape.depth * element_bytes)
        if not 0 < shape.elements <= len(self.data):
            raise Fault(f"has a box of {shape.elements:,} bytes, which its memories cannot hold")
        strides = [fm.stride_y, fm.stride_x]
        if fm.layout is Layout.NHCWB16:
            strides += [BRICK * element_bytes, fm.stride_c]
        addresses = np.empty(shape, np.int64)
        for top, bottom, left, right, offset in tiles_of(fm):
            offsets = grid(bottom - top, right - left, shape.depth, *strides)
            np.add(offsets, offset, out=addresses[top:bottom, left:right])
        start, stop = int(addresses.min()), int(addresses.max()) + 1
        base = self._base(fm.buffer, start, stop)
        addresses += base
        return Extent(base + start, base + stop, addresses)
