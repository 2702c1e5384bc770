"""Roughly, the rings and the overlap of all cascades that end at one stage, in all tilings at once.

`schedule.interleaving` follows every stripe of one tiling. This follows one typical stripe and one
typical band of hundreds of tilings, as arrays, and so shows which few deserve the other. Where it
errs, it should err low: what seems to fit is checked, and what seems not to is never tried.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.device.memory import ALIGNMENT, Memory
from cascader.integers import Ints, ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.operators.reach import Reaches
from cascader.schedule.cascade import Tiling
from cascader.schedule.membership import Refill, admits, refill_of
from cascader.schedule.problem import Access, Problem, Stage, Storage
from cascader.schedule.rings import seam_of
from cascader.search.tilings import Tilings, may_turn

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
_LOPSIDED_ROWS = 2
# The stripes at which an output is furthest ahead of its input: the first two, and the last two.
_PROBES, _AT_END = np.array([[[0], [1], [-1], [0]], [[0], [0], [1], [1]]])


class Stripes(NamedTuple):
    """Of one stage. Arrays have an entry for each tiling."""

    top: Ints  # these four bound the typical step
    bottom: Ints
    left: Ints
    right: Ints
    number: Ints  # of stripes
    pitch: Ints  # from one to the next
    band_pitch: Ints
    refilled: Mask
    # When the last stage has made y rows, this one has made `scale * y + ahead`.
    scale: float
    ahead: float


class Sketch(NamedTuple):
    """The cascade that starts at stage `first`."""

    first: int
    stripes: Stripes  # of that stage
    possible: Mask
    sram_bytes: Ints | None  # only where it was asked for
    ring: Mask | None  # whether the tensor that this stage creates is one


class _Consumer(NamedTuple):
    """What a stage needs of a storage, in the storage's own rows and columns."""

    stage: int
    stripes: Stripes
    needs: Stripes
    behind: Floats  # the oldest row of its latest stripe, in the sense of `ahead`
    next_row: float  # likewise, of the stripe after that
    halo: int
    is_placed: bool


class Sketcher:
    def __init__(self, problem: Problem, last: int, tilings: Tilings) -> None:
        self.problem, self.last, self.tilings = problem, last, tilings
        self._stripes: dict[int, Stripes] = {}
        self._readers: dict[Storage, list[_Consumer]] = defaultdict(list)
        self._has_windows = False
        self._born: Ints | int = 0
        self._outputs: list[Storage] = []
        self._kept: list[Ints] = []  # rings, with the rows that the last stage is at when born
        self._births: list[Floats] = []
        self._ring_bytes = self._pool_bytes = np.zeros(len(tilings.all), np.int64)
        self._pooled: list[tuple[Storage, Ints]] = []

    def sketches(self, firsts: set[int]) -> Iterator[Sketch]:
        """One for each stage from the last back to the least of `firsts`, while any is possible."""
        possible = np.ones(len(self.tilings.all), bool)
        for index in range(self.last, min(firsts) - 1, -1):
            for kind, members in self.tilings.kinds:
                if not admits(self.problem, index, self.last, kind):
                    possible = possible & ~members
            if not possible.any():
                return
            stage = self.problem.stages[index]
            self._stripes[index] = stripes = self._stripes_of(index, stage)
            storage = stage.writes[0].storage
            ring = self._create(storage, stripes) if index == storage.first else None
            for access, reach in zip(stage.reads, stage.reaches, strict=True):
                if access.storage.memory is not Memory.FLASH:
                    self._readers[access.storage].append(_reader(index, stripes, access, reach))
            size = self._sram_bytes(index) if index in firsts else None
            yield Sketch(index, stripes, possible & self._distinct(), size, ring)

    def _distinct(self) -> Mask | bool:
        """Until some window is more than a row, to compute rows again is the same as not to."""
        again = self.tilings.recompute | self.tilings.unpadded
        return self._has_windows or bool(again.all()) or ~again

    def _stripes_of(self, index: int, stage: Stage) -> Stripes:
        tilings, (height, width, _) = self.tilings, stage.shape
        rows = np.minimum(round_up(tilings.heights, stage.quantum), height)
        count = -(-height // rows)
        top = (count - 1) // 2 * rows
        readers = self._readers.get(stage.writes[0].storage)
        if not readers:
            columns = round_up(-(-width // tilings.bands), stage.quantum)
            left = np.minimum((tilings.bands - 1) // 2 * columns, width - 1)
            across = left, np.minimum(left + columns, width)
            scale = height / self.problem.stages[self.last].shape.height
            return Stripes(top, top + rows, *across, count, rows, columns, rows < 0, scale, 0)
        needs = readers[0].needs
        for other in (reader.needs for reader in readers[1:]):
            needs = needs._replace(
                top=np.minimum(needs.top, other.top),
                bottom=np.maximum(needs.bottom, other.bottom),
                left=np.minimum(needs.left, other.left),
                right=np.maximum(needs.right, other.right),
                scale=max(needs.scale, other.scale),
                ahead=max(needs.ahead, other.ahead),
            )
        refilled, left = self._refilled(index), np.minimum(needs.left, width - 1) * tilings.banded
        right = np.minimum(np.maximum(needs.right, left + 1), width)
        bottom = np.minimum(np.maximum(needs.bottom, needs.top + 1), needs.top + height)
        self._has_windows |= any(r.halo or r.needs.scale != r.stripes.scale for r in readers)
        return Stripes(
            np.where(refilled, needs.top, top),
            np.where(refilled, bottom, top + rows),
            left,
            np.where(tilings.banded, right, width),
            np.where(refilled, needs.number, count),
            np.where(refilled, needs.pitch, rows),
            needs.band_pitch,
            refilled,
            needs.scale,
            needs.ahead,
        )

    def _refilled(self, index: int) -> Mask:
        refill = refill_of(self.problem, index, self.last, Tiling(1))
        if refill is Refill.NEVER:
            return self.tilings.recompute
        return self.tilings.recompute | self.tilings.unpadded | (refill is Refill.ALWAYS)

    def _create(self, storage: Storage, stripes: Stripes) -> Mask | None:
        readers = self._readers.get(storage)
        if not (readers and storage.last <= self.last and storage.private and storage.stripable):
            self._born = self._born + storage.sram_bytes
            writers = (self.problem.stages[i] for i in storage.writers if i <= self.last)
            if storage.sram_bytes and all(stage.writes[0].origin for stage in writers):
                self._outputs.append(storage)
            return None
        refilled, seam = stripes.refilled, seam_of(self.problem, storage)
        rows = own_rows = stripes.bottom - stripes.top
        newest = max(reader.needs.ahead for reader in readers)
        for needs in (reader.needs for reader in readers):
            rows = np.maximum(rows, needs.bottom - needs.top + int(newest - needs.ahead))
        pixel = Shape(1, 1, storage.shape.depth)
        size = own_rows * storage.pitch_bytes(pixel, storage.layout)
        if seam:
            rolling = round_up(rows, seam.pitch) * storage.pitch_bytes(pixel, seam.layout)
            size = np.where(refilled, size, rolling)
        columns = np.where(self.tilings.banded, stripes.right - stripes.left, storage.shape.width)
        size = round_up(size * columns, ALIGNMENT)
        is_ring: Mask = (size < storage.size) & (refilled | (seam is not None))
        self._born = self._born + storage.sram_bytes * ~is_ring
        if storage.sram_bytes and not is_ring.any():
            self._outputs.append(storage)
        size *= is_ring
        has_halo = any(reader.halo for reader in readers)
        pooled = size * (refilled if has_halo else refilled | (rows == own_rows))
        self._add_ring(storage, stripes, size - pooled, pooled)
        return is_ring

    def _add_ring(self, storage: Storage, stripes: Stripes, kept: Ints, pooled: Ints) -> None:
        rivals = sum(size for other, size in self._pooled[-3:] if other.first <= storage.last)
        self._pooled.append((storage, pooled))
        self._pool_bytes = np.maximum(self._pool_bytes, pooled + rivals)
        self._ring_bytes = self._ring_bytes + kept
        self._kept.append(kept)
        first_rows = stripes.bottom - stripes.top
        born = (first_rows - stripes.ahead) / max(stripes.scale, 1e-3)
        self._births.append(np.minimum(born, self.tilings.heights))

    def _sram_bytes(self, first: int) -> Ints:
        rings = self._ring_bytes + self._pool_bytes
        apart: Ints = rings + (self.problem.cut_bytes[first] + self._born)
        sources = [
            storage
            for storage, readers in self._readers.items()
            if storage.last <= self.last
            and max(storage.writers, default=-1) < first
            and storage.memory is Memory.SRAM
            and all(reader.is_placed for reader in readers)
        ]
        if not sources or "overlap" in self.problem.options.without:
            return apart
        sources, outputs = (
            sorted(each, key=lambda s: -s.size) for each in (sources, self._outputs)
        )
        saved: Floats = np.zeros(len(rings))
        for source, output in zip(sources[1:], outputs[1:], strict=False):
            saved += np.clip(output.size - self._output_lead(source, output), 0, source.size)
        source, size = sources[0], outputs[0].size if outputs else 0
        together = np.maximum(source.size, rings + size)
        if outputs:
            lead = np.minimum(self._output_lead(source, outputs[0]), size)
            together = np.maximum(together, rings + source.size + lead)
        if self._kept:
            together = np.maximum(together, source.size + self._ring_lead(source))
        if may_turn(self.problem, first, self.last):
            # Running upwards may gain a little more.
            together = np.maximum(together - _LOPSIDED_ROWS * source.row_bytes, source.size)
            together = np.maximum(together, rings + size)
        saved += source.size + rings + size - together
        return apart - saved.astype(np.int64) * ~self.tilings.banded

    def _dead_bytes(self, source: Storage, progress: Floats | Ints, stage: int) -> Floats:
        """When the last stage is at these rows, and it is the turn of `stage`."""
        oldest: Floats | float = source.shape.height
        for reader in self._readers[source]:
            needs = reader.needs
            row = needs.scale * progress
            if reader.stage < stage:
                is_done = reader.stripes.scale * progress + reader.stripes.ahead
                height = self.problem.stages[reader.stage].shape.height
                row = np.where(is_done >= height, source.shape.height, row + reader.next_row)
            else:
                row += reader.behind
            oldest = np.minimum(oldest, row)
        return np.maximum(oldest, 0) * source.row_bytes

    def _output_lead(self, source: Storage, output: Storage) -> Floats:
        lead: Floats = np.full(len(self._ring_bytes), float(output.size - source.size))
        for index in output.writers:
            if stripes := self._stripes.get(index):
                height, scale = output.shape.height, max(stripes.scale, 1e-3)
                first = (scale * self.tilings.heights + stripes.ahead - 1) // 1 % stripes.pitch + 1
                final = np.maximum((height - 1 - first) // stripes.pitch + 1, 0)
                probes = np.minimum(final * _AT_END + _PROBES, final)
                stops = first + stripes.pitch * np.maximum(probes, 0)
                dead = self._dead_bytes(source, (stops - stripes.ahead) / scale, index)
                beyond = np.minimum(stops, height) * output.row_bytes - dead
                lead = np.maximum(lead, beyond.max(axis=0))
        return lead

    def _ring_lead(self, source: Storage) -> Floats:
        ends = np.cumsum(self._kept[::-1], axis=0) + self._pool_bytes
        ends[0] = np.maximum(self._kept[-1], self._pool_bytes * (self._pooled[-1][1] > 0))
        dead = self._dead_bytes(source, np.array(self._births[::-1]), self.last)
        dead[0] = 0
        lead: Floats = (ends - dead).max(axis=0)
        return lead


def _reader(index: int, stripes: Stripes, access: Access, reach: Reaches) -> _Consumer:
    rows, columns, _ = reach
    top, bottom = rows.needed(stripes.top, stripes.bottom)
    if access.split > 1:
        top, bottom = top // access.split, ceil_div(bottom, access.split)
    divisor = rows.upscale * access.split
    rate, origin = rows.stride / divisor, access.origin.height if access.origin else 0
    next_row = stripes.ahead * rate - rows.padding / divisor + origin
    needs = Stripes(
        top,
        bottom,
        *columns.needed(stripes.left, stripes.right),
        stripes.number,
        stripes.pitch if rate == 1 else np.maximum(stripes.pitch * rows.stride // divisor, 1),
        stripes.band_pitch * columns.stride // columns.upscale,
        stripes.refilled,
        stripes.scale * rate,
        next_row + (rows.span - rows.stride) / divisor,
    )
    behind = next_row - (stripes.bottom - stripes.top) * rate
    halo = max(rows.span - rows.stride, 0)
    return _Consumer(index, stripes, needs, behind, next_row, halo, access.origin is not None)
