"""Rings, and where their seams may lie.

A ring's last row is followed by its first. The NPU reads or writes across that seam by taking its
box in two tiles, which Arm's compilers ask of it only in bricks, and only for some operands. Every
other step keeps to one side: the ring's height and phase put the seam between two windows, and a
stripe that still spans it is split there.

Windows that overlap leave no such place. Their ring is then padded to bricks, or it is *refilled*:
each stripe of its writer starts at the top again, and computes the shared rows a second time.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from cascader.backends import proven
from cascader.device.memory import Layout
from cascader.operators.geometry import Shape
from cascader.schedule.problem import OUTPUT, Problem, Stage, Storage, role_of


class Ring(NamedTuple):
    """The part of a tensor that exists at one time."""

    shape: Shape
    layout: Layout
    size: int
    phase: int = 0  # a row of the tensor that lies at the top
    refilled: bool = False
    transient: bool = False  # each stripe is read before any stage goes on to its next one


class RingBlock:
    """The rings of a cascade in one piece of memory, the first to be written at its start.

    Transient rings share a pool, in which those of stages that are apart lie over each other.
    Rings are added from the last stage backwards.
    """

    def __init__(self) -> None:
        self.size = self._pool_bytes = 0
        self._pooled: dict[Storage, range] = {}
        self._kept: list[tuple[Storage, int]] = []

    def copy(self) -> "RingBlock":
        block = RingBlock()
        block.size, block._pool_bytes = self.size, self._pool_bytes
        block._pooled, block._kept = {**self._pooled}, [*self._kept]
        return block

    def add(self, storage: Storage, ring: Ring) -> None:
        if not ring.transient:
            self._kept.append((storage, ring.size))
            self.size += ring.size
            return
        offset = 0
        rivals = (held for other, held in self._pooled.items() if other.first <= storage.last)
        for held in sorted(rivals, key=lambda each: each.start):
            if offset + ring.size > held.start:
                offset = max(offset, held.stop)
        self._pooled[storage] = range(offset, offset + ring.size)
        growth = max(offset + ring.size - self._pool_bytes, 0)
        self._pool_bytes += growth
        self.size += growth

    def extents(self) -> dict[Storage, range]:
        """The bytes of each ring, from the start of the block."""
        pool = min(self._pooled, key=lambda each: each.first, default=None)
        entries = [*self._kept, *([(pool, self._pool_bytes)] if pool else [])]
        extents: dict[Storage, range] = {}
        start = 0
        for storage, size in sorted(entries, key=lambda entry: entry[0].first):
            members = self._pooled if storage is pool else {storage: range(size)}
            extents |= {s: range(start + r.start, start + r.stop) for s, r in members.items()}
            start += size
        return extents


class Seam(NamedTuple):
    """In this layout, a seam may lie before row `origin` and every `pitch` rows from there."""

    layout: Layout
    pitch: int = 1
    origin: int = 0


def may_wrap(problem: Problem, stage: Stage, operand: int, layout: Layout) -> bool:
    """Whether one step may take this operand from both sides of a seam."""
    if stage.task is None or problem.options.allow_unproven:
        return True
    npu = problem.device.npu
    if stage.task.chain and not proven.admits_tiled_chains(npu):
        return False
    return proven.admits(npu, stage.task.operation_on(operand), role_of(operand), layout, True)


@lru_cache(maxsize=1024)
def seam_of(problem: Problem, storage: Storage) -> Seam | None:
    """The seams of a ring that keeps the rows which stripes share, if it can have any."""
    for layout in dict.fromkeys((storage.layout, *[Layout.NHCWB16] * storage.brickable)):
        grids = set(_grids(problem, storage, layout))
        if not grids:
            return Seam(layout)
        if len(grids) == 1 and (grid := grids.pop()):
            return Seam(layout, *grid)
    return None


def _grids(problem: Problem, storage: Storage, layout: Layout) -> Iterator[tuple[int, int] | None]:
    """The pitch and origin that each access demands of the seam, or None if no seam suits it."""
    for stage in (problem.stages[index] for index in storage.writers):
        if stage.quantum > 1 and not may_wrap(problem, stage, OUTPUT, layout):
            yield stage.quantum, 0
    for stage in (problem.stages[index] for index in storage.readers):
        for operand, (read, reach) in enumerate(zip(stage.reads, stage.windows, strict=False)):
            _, stride, span, padding, upscale = reach.rows
            if (
                read.storage is not storage
                or span == 1
                or may_wrap(problem, stage, operand, layout)
            ):
                continue
            top = read.origin.height if read.origin else 0
            apart = span <= stride and upscale == 1
            yield (stride, (top - padding) % stride) if apart else None
