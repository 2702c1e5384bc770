"""Constants' values in a plan: a pointer into the model's file where one will do, else the bytes.

Pointers are found by comparing values, so a rule need not say where its constants came from. One
that is missed costs room in the file and nothing else.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import permutations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.errors import InputError
from cascader.operators.dropped import KeptPositions
from cascader.program.graph_record import ArrayRecord, FileArray, OwnArray

Array = NDArray[Any]
_Origin = tuple[int, KeptPositions | None]

_FEW_ELEMENTS = 16  # take less room than a pointer
_MOST_TURNED_AXES = 5
_GLANCE = 64  # elements that tell most wrong orders from the right one
_WINDOW_AXES = (1, 2)  # of OHWI weights, which a transposed convolution takes backwards


class ArrayWriter:
    """Gives each distinct array an index in `records`."""

    def __init__(self, constants: Mapping[int, Array]) -> None:
        self._constants = constants
        self._by_size: dict[int, dict[_Origin, Array]] = defaultdict(dict)
        for index, array in constants.items():
            self._by_size[array.size][index, None] = array
        self._marks: dict[_Origin, tuple[int, int] | None] = {}
        self._indices: dict[ArrayRecord, int] = {}

    @property
    def records(self) -> tuple[ArrayRecord, ...]:
        return tuple(self._indices)

    def offer(self, index: int, kept: KeptPositions) -> None:
        """Let later arrays point to this part of one of the model's."""
        if index in self._constants and self._constants[index].shape == kept.shape:
            part = kept.taken(self._constants[index])
            self._by_size[part.size][index, kept] = part

    def add(self, values: Array) -> int:
        flat = np.ravel(values)
        found = next(self._pointers(flat), None) if flat.size > _FEW_ELEMENTS else None
        return self._indices.setdefault(found or _own(flat), len(self._indices))

    def _pointers(self, flat: Array) -> Iterator[FileArray]:
        mark = _mark(flat)
        for origin, array in self._by_size[flat.size].items():
            if origin not in self._marks:
                self._marks[origin] = _mark(array)
            if self._marks[origin] != mark:
                continue
            minus = int(array.min()) - int(flat.min()) if mark else 0
            for axes, flipped in _orders(array.ndim):
                turned = _turned(array, axes, flipped)
                glance = _less(turned.flat[:_GLANCE], minus)
                if _same(glance, flat[:_GLANCE]) and _same(_less(turned, minus).ravel(), flat):
                    yield FileArray(origin[0], _crc32(flat), origin[1], axes, flipped, minus)


def _mark(array: Array) -> tuple[int, int] | None:
    """The same for whole numbers in any order, and about any zero point."""
    if array.dtype.kind not in "iu":
        return None
    least = int(array.min())
    return int(array.max()) - least, int(array.sum(dtype=np.int64)) - least * array.size


def _orders(rank: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    yield (), ()
    for flipped in [(), _WINDOW_AXES][: 1 + (rank > max(_WINDOW_AXES))]:
        for axes in permutations(range(rank)) if rank <= _MOST_TURNED_AXES else ():
            yield axes, flipped


def _turned(array: Array, axes: tuple[int, ...], flipped: tuple[int, ...]) -> Array:
    return np.flip(array.transpose(axes), flipped) if axes else array


def _less(array: Array, minus: int) -> Array:
    return array.astype(np.int64) - minus if minus else array


def _same(first: Array, second: Array) -> bool:
    if first.dtype.kind in "iu":
        return np.array_equal(first, second)
    return first.dtype == second.dtype and first.tobytes() == second.tobytes()


def _narrowest(flat: Array) -> Array:
    if flat.dtype.kind not in "iu" or not flat.size:
        return flat
    least, most = int(flat.min()), int(flat.max())
    fitting = (
        t
        for t in (np.int8, np.int16, np.int32)
        if np.iinfo(t).min <= least <= most <= np.iinfo(t).max
    )
    return flat.astype(next(fitting, flat.dtype), copy=False)


def _crc32(flat: Array) -> int:
    return zlib.crc32(_narrowest(flat).tobytes())


def _own(flat: Array) -> OwnArray:
    narrow = _narrowest(flat)
    return OwnArray(narrow.dtype.name, zlib.compress(narrow.tobytes()))


def values_of(record: ArrayRecord, constants: Mapping[int, Array], elements: int) -> Array:
    """Flat. Raises ValueError, IndexError or KeyError for a record that makes no sense."""
    if isinstance(record, OwnArray):
        dtype = np.dtype(record.dtype)
        data = zlib.decompressobj().decompress(record.data, elements * dtype.itemsize + 1)
        return np.frombuffer(data, dtype).reshape(elements)
    array = constants[record.index]
    array = record.kept.taken(array) if record.kept else array
    flat = _less(_turned(array, record.axes, record.flipped), record.minus).reshape(elements)
    if _crc32(flat) != record.crc32:
        raise InputError(
            f"Constant {record.index} of the model has other values than it was planned with. "
            "Plan it again."
        )
    return flat
