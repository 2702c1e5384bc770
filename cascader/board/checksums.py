"""Which bytes some steps leave behind, and their checksum as a probe computes it.

Only bytes that a step defines are summed. The padding of a brick, for one, is the hardware's to
write or to leave.
"""

import zlib
from collections.abc import Container, Iterable
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.checker.arenas import Arenas
from cascader.device.memory import Memory
from cascader.operators.npu import ELEMENT_BYTES
from cascader.program.steps import DmaStep, NpuStep, Program

Mask = NDArray[np.bool_]

BLANK = 0x5A  # what memory holds before a program runs
_WRITABLE = (Memory.SRAM, Memory.DRAM)


class Comb(NamedTuple):
    """So many runs of bytes, `stride` apart, and all that again in `rows` rows, `pitch` apart."""

    offset: int
    length: int
    runs: int = 1
    stride: int = 0
    rows: int = 1
    pitch: int = 0

    @property
    def addresses(self) -> NDArray[np.int64]:
        starts = np.add.outer(np.arange(self.rows) * self.pitch, np.arange(self.runs) * self.stride)
        return self.offset + np.add.outer(starts, np.arange(self.length)).reshape(-1)


class Checksum(NamedTuple):
    combs: tuple[Comb, ...]
    crc32: int


def written_by(
    program: Program, steps: Iterable[NpuStep | DmaStep], buffers: Container[int]
) -> dict[Memory, Mask]:
    """For each memory, the bytes whose last writer among `steps` wrote one of `buffers`."""
    sizes = {memory: program.extent_bytes(memory) for memory in _WRITABLE}
    arenas = Arenas(program.buffers, sizes)
    mask = np.zeros(len(arenas.data), np.bool_)
    for step in steps:
        if isinstance(step, DmaStep):
            repeats = [(each.times, each.destination_stride) for each in step.repeats]
            mask[arenas.runs(step.destination, repeats).where] = step.destination.buffer in buffers
        elif step.stores:
            box = arenas.box(step.ofm, ELEMENT_BYTES[step.ofm_dtype])
            mask[box.where] = step.ofm.buffer in buffers
    return {memory: mask[arenas.bases[memory] :][:size] for memory, size in sizes.items()}


def checksum(data: NDArray[np.uint8], mask: Mask) -> Checksum:
    """Of the bytes under `mask`, in the order of their combs."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
    runs = [(start, stop - start) for start, stop in edges]
    combs = tuple(Comb(*fields) for fields in _folded(_folded(runs)))
    crc = 0
    for comb in combs:
        crc = zlib.crc32(data[comb.addresses].tobytes(), crc)
    return Checksum(combs, crc)


def _folded(items: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Each is an offset and a form. Evenly spaced ones of one form gain a count and a stride."""
    folded: list[tuple[int, ...]] = []
    for form, group in groupby(sorted(items, key=lambda i: (i[1:], i[0])), lambda i: i[1:]):
        series: list[list[int]] = []  # each a first offset, a count and a stride
        for offset, *_ in group:
            first, count, stride = series[-1] if series else (0, 0, 0)
            if count == 1 or (count and offset == first + count * stride):
                series[-1][1:] = count + 1, (offset - first) // count
            else:
                series.append([offset, 1, 0])
        folded += [(first, *form, count, stride) for first, count, stride in series]
    return folded
