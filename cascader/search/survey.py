"""Rough bytes and cycles of every cascade that could be of use, in every tiling, as a table."""

from collections.abc import Iterator
from functools import cache, cached_property, lru_cache
from itertools import accumulate, product
from typing import NamedTuple

import numpy as np

from cascader.device.cycles import best_blocks, command_cost, typical_command_bytes
from cascader.device.description import Device
from cascader.device.job import Job
from cascader.device.memory import BRICK, Memory
from cascader.device.pace import Pace
from cascader.errors import InputError
from cascader.integers import Ints, ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.schedule.cascade import WHOLE, Tiling
from cascader.schedule.lanes import stripes_of
from cascader.schedule.membership import Refill, refill_of
from cascader.schedule.own_parts import striped_cycles
from cascader.schedule.problem import Problem, Stage, Storage
from cascader.search.candidates import Candidates, Stretch
from cascader.search.cuts import Candidate
from cascader.search.estimates import copy_of, slice_bytes
from cascader.search.sketches import Floats, Mask, Sketch, Sketcher, Stripes
from cascader.search.tilings import Tilings, tilings_of

_STAGES_PER_EFFORT = 48  # the longest cascade
_MOST_ROWS = 1_000_000  # of all stages; the thinnest stripes take a step for each
# A stage that takes less than this share of a budget ends no cascade: it can run whole after it.
_NEGLIGIBLE_SHARE = 0.25
_TRIFLING_SHARE = 0.02
_TOLERANCE = 0.08  # how much slower than a smaller one a rough entry may be, and still be kept
_SHOWN_SHARE = 0.5  # of a load's cycles; only the cuts can tell how much of it is hidden
_FIRST_STAGES = 2  # whose loads have next to nothing to hide behind
_FILTERS_IN_ANY_SUBSET = 3
_SUBSETS = 8  # of more filters
_SAMPLED_ROWS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)  # others are interpolated
_SAMPLED_COLUMNS = (1, 2, 4, 6, 8, 12, 16, 24, 32, 48, 64)
_TABULATED = 128  # rows or columns; the cycles of more are in proportion


class Entries(NamedTuple):
    """Ways to run stages, sorted by last and first stage. Each array has an item for each way."""

    first: Ints
    last: Ints
    tiling: Ints  # its number in `Survey.tilings`
    map_bytes: Ints
    sram_bytes: Ints  # with the weights that it buffers
    cycles: Floats
    steps: Floats


def joined(parts: list[Entries]) -> Entries:
    parts = parts or [Entries._make(np.zeros((len(Entries._fields), 0), np.int64))]
    return Entries._make(map(np.concatenate, zip(*parts, strict=True)))


class Survey:
    """Cycles are as if every tensor that the search may move were in SRAM, less what rings save.

    That keeps the cycles of a stage independent of where its cascade starts.
    """

    def __init__(self, candidates: Candidates) -> None:
        self.candidates, self.problem = candidates, candidates.problem
        problem = self.problem
        self.tilings: dict[Tiling, int] = {WHOLE: 0}
        storages = problem.storages.values()
        self._movable = {s: s.layout for s in storages if s.movable and s.memory is Memory.DRAM}
        # A ring saves a spilled tensor's traffic as it saves another's SRAM, so both count here.
        held = [s for s in storages if s.memory is Memory.SRAM or s.movable]
        self._cuts = problem.bytes_across(held)
        born = [0] * (len(problem.stages) + 1)
        for storage in held:
            born[storage.first] += storage.size
        self._whole_bytes = [cut + new for cut, new in zip(self._cuts[:-1], born, strict=False)]
        self.striped = cache(self._striped)

    def ends(self, budget_bytes: int) -> tuple[int, ...]:
        """The stages at which a striped cascade may end, and be of use in this budget."""
        # Beside dedicated SRAM, stripes save traffic in any budget.
        least = 0 if self.problem.device.dedicated_sram else budget_bytes * _NEGLIGIBLE_SHARE
        return tuple(last for last in self._ends if self._with_weights[last] > least)

    def in_stripes(self, stage: Stage, rows: int, bands: int, buffered: bool) -> float:
        """The cycles of one band of a stage, in stripes of so many rows."""
        table = _table(self.problem.device, self.candidates.jobs(stage, self._movable), stage.shape)
        rows, columns = min(rows, stage.shape.height), ceil_div(stage.shape.width, bands)
        one = table.item(int(buffered), min(rows, _TABULATED), min(columns, _TABULATED))
        return one * stage.shape.height / min(rows, _TABULATED) * max(columns / _TABULATED, 1)

    @cached_property
    def unstriped(self) -> list[Entries]:
        return [
            self._entries_of(candidates, self._spill_cycles.by_stage[index])
            for index, candidates in enumerate(self.candidates.whole)
        ]

    @cached_property
    def next_load_bytes(self) -> list[int]:
        """After each stage, the size of the next filter that is not a trifle beside its maps."""
        sizes, device = [0], self.problem.device
        for index, stage in list(enumerate(self.problem.stages))[:0:-1]:
            size = slice_bytes(device, stage, 0) * self.candidates.can_buffer
            sizes.append(size if size > self._whole_bytes[index] * _TRIFLING_SHARE else sizes[-1])
        return sizes[::-1][: len(self.problem.stages)]

    @cached_property
    def fixed_cycles(self) -> float:
        return sum(self._spill_cycles.by_stage)

    @cached_property
    def _with_weights(self) -> list[int]:
        """A stage's maps, and at least a slice of the largest filter that could load beside it."""
        device, stages = self.problem.device, self.problem.stages
        sizes = [slice_bytes(device, stage, 0) * self.candidates.can_buffer for stage in stages]
        pairs = zip(self._whole_bytes, sizes, strict=True)
        return [maps + min(size, maps) for maps, size in pairs]

    @cached_property
    def _ends(self) -> list[int]:
        if not self.problem.options.cascade:
            return []
        _refuse_too_many_rows(self.problem)
        return [i for i, stage in enumerate(self.problem.stages) if stage.task or stage.divisible]

    @cached_property
    def _spill_cycles(self) -> "_Spills":
        """What each tensor that the search left in DRAM costs, compared with SRAM."""
        spills = _Spills([0.0] * len(self.problem.stages), {})
        for index, stage in enumerate(self.problem.stages):
            used = {a.storage: a.storage.layout for a in (*stage.reads, *stage.writes)}
            spilled = {s: layout for s, layout in used.items() if s in self._movable}
            if not (stage.task and spilled):
                continue
            homes = [
                {},
                spilled,
                *({s: spilled[s] for s in spilled if s is not x} for x in spilled),
            ]
            jobs = (self.candidates.jobs(stage, each)[-1] for each in homes)
            device = self.problem.device
            slow, fast, *each = (best_blocks(device, j, [stage.shape])[0].cycles for j in jobs)
            spills.by_stage[index] = total = max(slow - fast, 0)
            shares = [max(cycles - fast, 1) for cycles in each]
            for storage, share in zip(spilled, shares, strict=True):
                before = spills.by_storage.get(storage, 0)
                spills.by_storage[storage] = before + total * share / sum(shares)
        return spills

    def _entries_of(self, candidates: list[Candidate], less_cycles: float = 0) -> Entries:
        rows = [
            (
                *each.cascade[:2],
                self.tilings.setdefault(each.cascade.tiling, len(self.tilings)),
                each.sram_bytes - sum(load.size for load in each.loads),
                each.sram_bytes,
            )
            for each in candidates
        ]
        cycles = [_with_loads(each) - less_cycles for each in candidates]
        steps = [each.steps + each.slices * len(each.loads) for each in candidates]
        first, last, tiling, maps, sizes = np.array(rows, np.int64).reshape(-1, 5).T
        return Entries(first, last, tiling, maps, sizes, np.array(cycles), np.array(steps, float))

    def _striped(self, last: int) -> Entries:
        parts = [self._entries_of([]), *self._in_slices(last)]
        if starts := self._starts(last):
            may_pad = any(
                refill_of(self.problem, index, last, Tiling(1)) is Refill.IF_UNPADDED
                for index in range(min(starts), last)
                if self.problem.stages[index].task
            )
            tilings = tilings_of(self.problem, last, may_pad)
            if sketches := list(Sketcher(self.problem, last, tilings).sketches({*starts})):
                parts += self._tabulated(last, tilings, sketches, starts)
        return joined(parts)

    def _in_slices(self, last: int) -> Iterator[Entries]:
        """Few runs of stages can pass slices of channels on, so these are priced exactly."""
        options, candidates = self.problem.options, self.candidates
        if "depth-slices" in options.without or options.buffer_mode == "recompute":
            return
        channels = self.problem.stages[last].shape.depth
        for depth in (each for each in (BRICK, 2 * BRICK, 3 * BRICK, 4 * BRICK) if each < channels):
            for first in reversed(range(max(last - _STAGES_PER_EFFORT, 0), last)):
                stretch = Stretch(first, last, Tiling(depth=depth))
                if (size := candidates.least_bytes(stretch)) is None:
                    break
                if size < max(self._whole_bytes[first : last + 1]):
                    ways = (
                        *candidates.within([stretch], size),
                        *candidates.within([stretch], 1 << 40),
                    )
                    spilled = sum(self._spill_cycles.by_stage[first : last + 1])
                    yield self._entries_of([*dict.fromkeys(ways)], spilled)

    def _starts(self, last: int) -> dict[int, int]:
        """Where a useful cascade may start, and the SRAM that its stages would take unstriped."""
        earliest = max(last + 1 - _STAGES_PER_EFFORT * self.problem.options.effort, 0)
        firsts = range(last, earliest - 1, -1)
        unstriped = accumulate((self._whole_bytes[first] for first in firsts), max)
        after, starts, narrowest = self._cuts[last + 1], {}, float("inf")
        for first, whole_bytes in zip(firsts, unstriped, strict=True):
            before = self._cuts[first]
            # If some cut inside holds less than both ends, the two halves would each be smaller.
            if narrowest > min(before, after):
                starts[first] = whole_bytes
            narrowest = min(narrowest, before)
        return starts

    def _tabulated(
        self, last: int, tilings: Tilings, sketches: list[Sketch], starts: dict[int, int]
    ) -> Iterator[Entries]:
        """The sketches that take less than whole stages do, with each choice of weights."""
        sizes = np.full((len(sketches), len(tilings.all)), -1)
        for row, (first, _, possible, size, _) in zip(sizes, sketches, strict=True):
            if size is not None:
                row[:] = np.where(possible & (size < starts[first]), size, -1)
        useful, chosen = np.flatnonzero(sizes.max(axis=1) >= 0), sizes.max(axis=0) >= 0
        if not len(useful):
            return
        sketches, sizes = sketches[: useful[-1] + 1], sizes[: useful[-1] + 1, chosen]
        costs = np.array([self._cycles(last, each, tilings, chosen) for each in sketches])
        streamed, buffered, unwaited, steps = costs.transpose(1, 0, 2)
        stages = [self.problem.stages[each.first] for each in sketches]
        device = self.problem.device
        filters = np.array([slice_bytes(device, s, 0) * self.candidates.can_buffer for s in stages])
        loads = np.array([copy_of(device, n).cycles if n else 0 for n in filters.tolist()])
        shown = 1 if last < _FIRST_STAGES else _SHOWN_SHARE
        gains = streamed - buffered - shown * loads[:, None]
        slow = streamed.cumsum(axis=0) - unwaited
        fast = slow - np.maximum(gains, 0).cumsum(axis=0)

        row, column = np.nonzero(sizes >= 0)
        # A sketch may be too hopeful, so it drives out only those that would err as it does.
        kinds = tilings.banded + 2 * tilings.recompute + 4 * np.minimum(tilings.heights - 1, 2)
        groups, maps = 12 * row + kinds[chosen][column], sizes[row, column]
        near = [_near_front(groups, maps, each[row, column]) for each in (slow, fast)]
        kept = np.union1d(*near)
        row, column, groups, maps = row[kept], column[kept], groups[kept], maps[kept]
        subsets = _subsets(filters, gains.mean(axis=1))
        saved = (subsets[:, :, None] * gains).cumsum(axis=1)[:, row, column]
        totals = (maps + (subsets * filters).cumsum(axis=1)[:, row]).ravel()
        cycles = (slow[row, column] - saved).ravel()
        # Buffered weights free the bus, which is worth something that these cycles do not show.
        is_buffered = totals > np.tile(maps, len(subsets))
        kept = _near_front(2 * np.tile(groups, len(subsets)) + is_buffered, totals, cycles)
        own = kept % len(row)
        numbers = np.array([self.tilings.setdefault(t, len(self.tilings)) for t in tilings.all])
        yield Entries(
            last - row[own],
            np.full(len(kept), last),
            numbers[chosen][column[own]],
            maps[own],
            totals[kept],
            cycles[kept],
            steps.cumsum(axis=0)[row[own], column[own]],
        )

    def _cycles(self, last: int, sketch: Sketch, tilings: Tilings, chosen: Mask) -> Floats:
        """Of the sketch's first stage, as in `_table`, and then its steps."""
        stage = self.problem.stages[sketch.first]
        rows, stripes = _rows(stage, sketch.stripes, tilings.heights)
        rows, stripes = rows[:, chosen], stripes[:, chosen]
        bands, pitch = tilings.bands[chosen], sketch.stripes.band_pitch[chosen]
        width = (sketch.stripes.right - sketch.stripes.left)[chosen]
        rest = np.minimum(np.maximum(stage.shape.width - (bands - 1) * pitch, 1), width)
        counts = stripes[:, None] * np.array([bands - 1, bands * 0 + 1])
        costs = np.zeros((4, len(bands)))
        costs[3] = counts.sum(axis=(0, 1))
        if stage.task is None:
            heights, which = np.unique(rows[1], return_inverse=True)
            costs[:2] = np.array([_own_cycles(stage, h) for h in heights.tolist()])[which]
            costs[:2] *= (rows * stripes).sum(axis=0) * width * bands / stage.shape.height
            costs[:2] /= stage.shape.width
            return costs
        columns, rows = np.array([width, rest]), rows[:, None]
        if max(stage.shape[:2]) > _TABULATED:
            counts = counts * np.maximum(rows / _TABULATED, 1) * np.maximum(columns / _TABULATED, 1)
            rows, columns = np.minimum(rows, _TABULATED), np.minimum(columns, _TABULATED)
        jobs = self.candidates.jobs(stage, self._movable)
        table = _table(self.problem.device, jobs, stage.shape)
        costs[:3] = (table[:, rows, columns] * counts).sum(axis=(1, 2))
        if sketch.ring is not None and self._movable:
            saved = self._spill_cycles.by_storage.get(stage.writes[0].storage, 0)
            costs[:2] -= saved * sketch.ring[chosen]
        return costs


class _Spills(NamedTuple):
    by_stage: list[float]
    by_storage: dict[Storage, float]


def _with_loads(candidate: Candidate) -> float:
    shown = candidate.load_cycles
    if candidate.slices > 1:
        shown = max(shown - candidate.idle_cycles, candidate.ahead_cycles)
    return candidate.cycles + shown * (
        1 if candidate.cascade.last < _FIRST_STAGES else _SHOWN_SHARE
    )


def _rows(stage: Stage, stripes: Stripes, heights: Ints) -> tuple[Ints, Ints]:
    """The rows of a stage's first stripe, its typical one and its last, and how many are so."""
    height, rows = stage.shape.height, stripes.bottom - stripes.top
    pitch, rolls = np.maximum(stripes.pitch, 1), ~stripes.refilled & (rows < height)
    first = (stripes.scale * heights + stripes.ahead).astype(np.int64) % pitch * rolls
    typical = np.where(rolls, (height - first - 1) // pitch, stripes.number - 1)
    last = np.minimum(np.maximum(height - first - typical * pitch, 1), rows)
    return np.array([first, rows, last]), np.array([first > 0, typical, last > 0])


def _own_cycles(stage: Stage, rows: int) -> int:
    height, width, depth = stage.shape
    ranges = stripes_of(height, rows, 0), stripes_of(width, width, 0), stripes_of(depth, depth, 0)
    return striped_cycles(stage.part, ranges)


@lru_cache(maxsize=1024)
def _table(device: Device, jobs: tuple[Job, ...], shape: Shape) -> Floats:
    """The cycles of one step among others, by rows and by columns.

    They are streamed, then buffered, then what a step saves if it waits for no other.
    """
    micro = device.npu.micro_blocks[0]
    heights, down = _sampled(min(shape.height, _TABULATED), _SAMPLED_ROWS, micro.height)
    widths, across = _sampled(min(shape.width, _TABULATED), _SAMPLED_COLUMNS, micro.width)
    shapes = [Shape(height, width, shape.depth) for height, width in product(heights, widths)]
    tables = []
    for job in jobs:
        blocks = best_blocks(device, job, shapes)
        pace = Pace._make(np.array([block.pace for block in blocks]).T)
        # The next stage can start on a step's first blocks while its last is under way.
        dependency = np.where(pace.block_cycles < pace.body, 1, 0.1)
        start, *_ = pace.start_limits(wake := pace.wake(0, -pace.tail), dependency)
        free = np.max(pace.start_limits(wake, device.npu.max_block_dependency), axis=0)
        start = np.maximum(start, free)
        fetch, issue_cycles = command_cost(device, typical_command_bytes(job))
        cycles = np.array([block.cycles for block in blocks]) + start
        cycles = np.maximum(
            np.maximum(cycles, pace.external_cycles + fetch.bus_cycles), issue_cycles
        )
        tables.append(down @ cycles.reshape(len(heights), -1) @ across.T)
    unwaited = cycles - np.maximum(cycles - start + free, issue_cycles)
    return np.array([tables[0], tables[-1], down @ unwaited.reshape(len(heights), -1) @ across.T])


@lru_cache(maxsize=256)
def _sampled(extent: int, usual: tuple[int, ...], granule: int) -> tuple[list[int], Floats]:
    """Some sizes up to `extent`, and the weights that interpolate all others from them."""
    samples = [*(size for size in usual if size < extent), extent]
    sizes = np.arange(extent + 1)
    # A row that only half fills a micro-block takes as long as two.
    sizes = np.where(np.isin(sizes, samples), sizes, np.minimum(round_up(sizes, granule), extent))
    return samples, np.array([np.interp(sizes, samples, unit) for unit in np.eye(len(samples))]).T


def _near_front(groups: Ints, sizes: Ints, cycles: Floats) -> Ints:
    """The indices of those that nothing smaller in their group beats by much, by group."""
    order = np.lexsort((cycles, sizes, groups))
    groups, sizes, cycles = groups[order], sizes[order], cycles[order]
    offsets = groups * (2 * np.abs(cycles).max() + 1)
    best = np.minimum.accumulate(cycles - offsets) + offsets
    kept = cycles <= best + _TOLERANCE * np.abs(best) + 1
    kept[1:] &= (sizes[1:] != sizes[:-1]) | (cycles[1:] != cycles[:-1]) | (np.diff(groups) != 0)
    found: Ints = order[kept]
    return found


def _subsets(filters: Ints, gains: Floats) -> Ints:
    """Which stages buffer their weights: any of a few, or else ever more, best value first."""
    weighted = np.flatnonzero(filters)
    subsets = np.zeros((2 ** min(len(weighted), _FILTERS_IN_ANY_SUBSET), len(filters)), np.int64)
    near = weighted[:_FILTERS_IN_ANY_SUBSET]
    subsets[:, near] = np.arange(len(subsets))[:, None] >> np.arange(len(near)) & 1
    if len(weighted) <= _FILTERS_IN_ANY_SUBSET:
        return subsets
    ranks = np.full(len(filters), len(filters))
    ranks[weighted[np.argsort(-gains[weighted] / filters[weighted])]] = np.arange(len(weighted))
    counts = np.arange(len(weighted), 0, -ceil_div(len(weighted), _SUBSETS))
    return np.concatenate([subsets, ranks < counts[:, None]])


def _refuse_too_many_rows(problem: Problem) -> None:
    rows = sum(stage.shape.height for stage in problem.stages if stage.reaches)
    if rows > _MOST_ROWS:
        raise InputError(
            f"The model is too large to cascade: its operations write {rows:,} rows, and the limit"
            f" is {_MOST_ROWS:,}. Use a smaller batch or input, or --no-cascade."
        )
