"""What a cascade would take: its exact rings and overlap, and its estimated cycles and loads."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import NamedTuple

from cascader.device.cycles import (
    TYPICAL_COMMAND_BYTES,
    best_blocks,
    command_cost,
    crowding,
    dma_cycles,
    dma_pace,
)
from cascader.device.job import Job
from cascader.device.memory import ALIGNMENT, BRICK, Layout, Memory
from cascader.device.pace import bus_share
from cascader.device.timing import SharedBanks
from cascader.integers import ceil_div, round_up
from cascader.lowering.boxes import Steps, steps_in, steps_of
from cascader.lowering.floorplan import count_passes
from cascader.lowering.runs import Runs
from cascader.operators.geometry import Shape
from cascader.schedule import overlap
from cascader.schedule.cascade import WHOLE, Cascade, Tiling
from cascader.schedule.interleaving import Interleaving
from cascader.schedule.membership import admits
from cascader.schedule.problem import Problem, Stage, Storage
from cascader.search.cuts import Candidate
from cascader.search.estimates import (
    Copy,
    Effort,
    Producer,
    copy_of,
    effort_of,
    in_steps_of_one_row,
    slice_bytes,
)
from cascader.search.tilings import may_turn

# Every slicing that is lowered must be encoded, so a large filter has few.
_SMALL_FILTER_BYTES = 16 * 1024
_NEAR_BEST = 1.01
_OPENING_BYTES = 300  # the commands of a stream's first step, which sets every register


class Stretch(NamedTuple):
    """A cascade whose weights are yet to be decided."""

    first: int
    last: int
    tiling: Tiling


class _Work(NamedTuple):
    """One stage of a cascade. Pairs are for streamed weights, and then for buffered ones."""

    stage: int
    jobs: tuple[Job, ...]  # only one if it has nothing to buffer, and none off the NPU
    steps: Steps
    own_cycles: int = 0  # off the NPU


_Gains = list[tuple[float, int, int]]  # the cycles that buffering saves, its bytes, and the stage
# With loads hidden, and with loads in view: each by gain for the bytes, and by gain.
_Preferences = list[tuple[_Gains, _Gains]]


class _Priced(NamedTuple):
    sram_bytes: int
    efforts: dict[int, tuple[Effort, ...]]  # by stage: streamed, and perhaps buffered
    copies: dict[int, Copy]  # of one slice, for the stages that can buffer
    preferences: _Preferences


class Candidates:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.options, self.device = problem, problem.options, problem.device
        self.runs = Runs(problem)
        self.can_buffer = self.device.constant_bus != self.device.sram_bus
        load = dma_pace(self.device, Memory.FLASH, Memory.SRAM, ALIGNMENT)
        # While a load waits for its first bytes, the commands of a step can pass.
        fetch = command_cost(self.device, TYPICAL_COMMAND_BYTES // 2)[0]
        self._latency_cycles = min(load.head, fetch.bus_cycles)
        self._opening_cycles = command_cost(self.device, _OPENING_BYTES)[1]
        self._directions, self._map_bytes = cache(self._both_ways), cache(self._bytes_of)
        self._jobs: dict[tuple[Stage, tuple[Layout | None, ...]], tuple[Job, ...]] = {}
        self._priced: dict[Stretch, _Priced] = {}
        self._buffering = cache(self._candidate)

    @cached_property
    def whole(self) -> list[list[Candidate]]:
        """For each stage on its own and in one stripe, each way to get its weights."""
        return [list(self._unstriped(index)) for index in range(len(self.problem.stages))]

    def within(self, stretches: Sequence[Stretch], budget_bytes: int) -> Iterator[Candidate]:
        """Each with the weights that gain it most, with their loads hidden and in view."""
        both = (each for stretch in stretches for each in self._directions(stretch))
        stretches = [each for each in both if self._map_bytes(each) <= budget_bytes]
        self._prepare(stretches)
        for stretch in stretches:
            priced = self._priced[stretch]
            spare = budget_bytes - priced.sram_bytes
            for buffered in dict.fromkeys(_best_subset(each, spare) for each in priced.preferences):
                yield self._buffering(stretch, buffered)

    def price(self, cascade: Cascade) -> Candidate | None:
        """The estimates for one cascade, if its stages can run that way."""
        stretch = Stretch(*cascade[:3])
        if self.least_bytes(stretch) is None:
            return None
        self._prepare([stretch])
        candidate = self._buffering(stretch, tuple(sorted(cascade.buffered)))
        room = sum(load.size for load in candidate.loads) * (cascade.copies - 1)
        return candidate._replace(cascade=cascade, sram_bytes=candidate.sram_bytes + room)

    def passes(self, candidate: Candidate) -> list[Candidate]:
        """One for each slice, with the true sizes of its weights in place of those of samples."""
        cascade = candidate.cascade
        count = count_passes(self.problem, cascade)
        share = candidate._replace(
            cycles=candidate.cycles / count,
            idle_cycles=candidate.idle_cycles / count
            if candidate.idle_cycles > 0
            else candidate.idle_cycles,
            slices=1,
            steps=candidate.steps // count,
        )
        if not cascade.buffered:
            return [share] * count
        interleaving = self.runs.interleaving(*cascade[:3])
        works = [self.runs.work(interleaving, index, True) for index in cascade.buffered]
        sizes = [
            [s.layout.size for s in w.slices.values()] or [w.buffer_bytes] * count for w in works
        ]
        maps = candidate.sram_bytes - sum(load.size for load in candidate.loads)
        found = []
        for own in zip(*sizes, strict=True):
            loads = tuple(copy_of(self.device, size) for size in own)
            total = sum(load.cycles for load in loads)
            ahead = total * candidate.ahead_cycles * candidate.slices / candidate.load_cycles
            if count > 1:
                loads = (Copy(sum(own), total),)
            found.append(
                share._replace(sram_bytes=maps + sum(own), loads=loads, ahead_cycles=ahead)
            )
        return found

    def jobs(self, stage: Stage, in_sram: Mapping[Storage, Layout]) -> tuple[Job, ...]:
        """With streamed weights, and then with buffered ones if there is a difference."""
        key = stage, tuple([in_sram.get(each.storage) for each in (*stage.reads, *stage.writes)])
        if key not in self._jobs:
            has_weights = stage.constant or (stage.task and stage.task.filter is not None)
            ways = (False, True) if self.can_buffer and has_weights else (False,)
            self._jobs[key] = tuple(stage.job(self.device, in_sram, each) for each in ways)
        return self._jobs[key]

    def least_bytes(self, stretch: Stretch) -> int | None:
        """Of its feature maps, in the better direction, if its stages can run that way."""
        return min(map(self._map_bytes, self._directions(stretch)), default=None)

    def _both_ways(self, stretch: Stretch) -> list[Stretch]:
        """Downwards, and also upwards if that takes fewer bytes or fewer steps."""
        first, last, tiling = stretch
        if not (downward := self.runs.interleaving(*stretch)):
            return []
        if tiling.upward or not tiling.height or not may_turn(self.problem, first, last):
            return [stretch]
        turned = Stretch(first, last, tiling._replace(upward=True))
        upward = self.runs.interleaving(*turned)
        if upward and (
            upward.stripes < downward.stripes or self._map_bytes(turned) < self._map_bytes(stretch)
        ):
            return [stretch, turned]
        return [stretch]

    def _bytes_of(self, stretch: Stretch) -> int:
        interleaving = self.runs.interleaving(*stretch)
        assert interleaving is not None
        return overlap.least_bytes(interleaving)

    def _prepare(self, stretches: Iterable[Stretch]) -> None:
        """Many at once, since it costs little more to choose many blocks than one."""
        wanted: dict[Job, list[Shape]] = defaultdict(list)
        works = {}
        for stretch in (each for each in stretches if each not in self._priced):
            interleaving = self.runs.interleaving(*stretch)
            assert interleaving is not None
            works[stretch] = [self._work(interleaving, i) for i in sorted(interleaving.lanes)]
            for work in works[stretch]:
                for job in work.jobs:
                    wanted[job] += [shape for shape, _ in work.steps]
        for job, shapes in wanted.items():
            best_blocks(self.device, job, shapes)
        for stretch, its in works.items():
            self._priced[stretch] = self._price(stretch, its)

    def _work(self, interleaving: Interleaving, index: int) -> _Work:
        stage, steps = self.problem.stages[index], steps_of(interleaving, index)
        if stage.task is None:
            return _Work(index, (), steps, interleaving.own_cycles(index))
        return _Work(index, self.jobs(stage, interleaving.layouts), steps)

    def _price(self, stretch: Stretch, works: list[_Work]) -> _Priced:
        efforts, copies, depth = {}, {}, stretch.tiling.depth
        before = self._whole_work(stretch.first - 1) if stretch.first else None
        for work in works:
            stage = self.problem.stages[work.stage]
            efforts[work.stage] = tuple(
                self._with_table(
                    stage,
                    effort_of(
                        self.device,
                        job,
                        work.steps,
                        before and self._producer(before, work, way),
                        len(works) == 1,
                    ),
                    len(works) == 1,
                )
                for way, job in enumerate(work.jobs)
            ) or (Effort(work.own_cycles, steps=sum(count for _, count in work.steps)),)
            if len(work.jobs) > 1 and not (stage.constant and depth):
                size = slice_bytes(self.device, stage, depth)
                slices = ceil_div(stage.shape.depth, depth or 1 << 30)
                mean = slice_bytes(self.device, stage, 0) // slices
                copies[work.stage] = Copy(size, copy_of(self.device, mean).cycles)
            before = work
        return _Priced(self._map_bytes(stretch), efforts, copies, _preferences(efforts, copies))

    def _whole_work(self, index: int) -> _Work:
        stage = self.problem.stages[index]
        steps = in_steps_of_one_row(stage, ((stage.shape, 1),)) if stage.task else ()
        return _Work(index, self.jobs(stage, {}) if stage.task else (), steps[:1])

    def _producer(self, before: _Work, work: _Work, buffered: int) -> Producer | None:
        stages = self.problem.stages
        if not before.jobs:
            return None
        written = stages[before.stage].writes[0].storage
        if all(read.storage is not written for read in stages[work.stage].reads):
            return None
        shape, _ = before.steps[0]
        [block] = best_blocks(self.device, before.jobs[-1 if buffered else 0], [shape])
        return Producer(shape, block, sum(count for _, count in before.steps))

    def _with_table(self, stage: Stage, effort: Effort, is_alone: bool) -> Effort:
        """Where a table shares its banks with the accumulators, other steps drive it out."""
        if stage.task is None or stage.task.table is None:
            return effort
        load = dma_cycles(self.device, Memory.FLASH, None, stage.task.table.size)
        banks = self.device.npu.storage
        if not isinstance(banks, SharedBanks) or banks.table_is_reserved:
            return effort._replace(bus_cycles=effort.bus_cycles + load)
        loads = 1 if is_alone else effort.steps
        cycles = effort.cycles + loads * (load + effort.restart_cycles)
        return effort._replace(cycles=cycles, bus_cycles=effort.bus_cycles + loads * load)

    def _candidate(self, stretch: Stretch, buffered: tuple[int, ...]) -> Candidate:
        return self._assembled(stretch, self._priced[stretch], buffered)

    def _assembled(self, stretch: Stretch, priced: _Priced, buffered: tuple[int, ...]) -> Candidate:
        stages, loads = self.problem.stages, []
        cycles = bus = sram = share = ahead = owed = 0.0
        steps = 0
        for index, efforts in priced.efforts.items():
            effort = efforts[-1 if index in buffered else 0]
            if index in buffered:
                loads.append(priced.copies[index])
                owed += loads[-1].cycles
                ahead = max(ahead, owed)
            owed -= effort.first_cycles * max(1 - effort.bus_cycles / max(effort.cycles, 1), 0)
            cycles, bus = cycles + effort.cycles, bus + effort.bus_cycles
            share += bus_share(effort.cycles, effort.bus_cycles)
            sram, steps = sram + effort.sram_cycles, steps + effort.steps
        restart = priced.efforts[stretch.first][-(stretch.first in buffered)].restart_cycles
        if stages[stretch.first].task and not (stretch.first and stages[stretch.first - 1].task):
            cycles, bus = cycles + restart + self._opening_cycles, bus + self._opening_cycles / 2
        cycles, size, slices = max(cycles, bus), sum(load.size for load in loads), 1
        if stretch.tiling.depth and buffered:
            slices = ceil_div(stages[stretch.last].shape.depth, stretch.tiling.depth)
            ahead = sum(load.cycles for load in loads)
            loads = [Copy(size, ahead)]
        # A load takes more than the idle bus from a step that streams, and some of the SRAM's time.
        free = cycles - bus + slices * len(loads) * self._latency_cycles
        idle = (share + free - (cycles - bus)) / (1 - crowding(self.device, sram / max(cycles, 1)))
        drag = max(1 - free / max(idle, 1), 0)
        if any(stages[index].task is None for index in priced.efforts):
            idle, ahead = -1, sum(load.cycles for load in loads)
        cascade, sram_bytes = Cascade(*stretch, buffered), priced.sram_bytes + size
        return Candidate(
            cascade, sram_bytes, cycles, idle, (*loads,), slices, ahead, drag, restart, steps
        )

    def _unstriped(self, index: int) -> Iterator[Candidate]:
        stage = self.problem.stages[index]
        if stage.task is None:
            size, cycles = self.problem.whole_sram_bytes(index), stage.cycles * stage.divisible
            yield Candidate(Cascade(index, index), size, cycles, idle_cycles=-1)
            return
        jobs = self.jobs(stage, {})
        depths = self._slice_depths(index) if len(jobs) > 1 else []
        for depth in dict.fromkeys([0, *depths]):
            stretch = Stretch(index, index, Tiling(depth=depth))
            work = _Work(index, jobs if depth == 0 else jobs[-1:] * 2, _sliced(stage, depth))
            self._priced[stretch] = self._price(stretch, [work])
        yield self._buffering(Stretch(index, index, WHOLE), ())
        for depth in depths:
            yield self._buffering(Stretch(index, index, Tiling(depth=depth)), (index,))

    def _slice_depths(self, index: int) -> list[int]:
        """The thinnest, and the fewest channels that are about as fast as any other number."""
        stage = self.problem.stages[index]
        channels, size = stage.shape.depth, slice_bytes(self.device, stage, 0)
        may_slice = admits(self.problem, index, index, Tiling(depth=BRICK))
        if stage.constant or channels <= BRICK or not may_slice:
            return [0]
        counts = (1 << n for n in reversed(range(ceil_div(channels, BRICK).bit_length() + 1)))
        depths = list(dict.fromkeys(round_up(ceil_div(channels, n), BRICK) for n in counts))
        job, sliced = self.jobs(stage, {})[-1], [_sliced(stage, depth) for depth in depths]
        best_blocks(self.device, job, [shape for steps in sliced for shape, _ in steps])
        efforts = [effort_of(self.device, job, steps, None, True) for steps in sliced]
        cycles = [
            max(
                each.cycles,
                each.bus_cycles + each.steps * copy_of(self.device, size // each.steps).cycles,
            )
            for each in efforts
        ]
        best = next(d for d, c in zip(depths, cycles, strict=True) if c <= min(cycles) * _NEAR_BEST)
        chosen = [best, BRICK]
        if size <= _SMALL_FILTER_BYTES:
            chosen += [0, depths[len(depths) // 2]]
        elif best > 4 * BRICK:
            chosen.append(depths[depths.index(best) // 2])
        return list(dict.fromkeys(depth if depth < channels else 0 for depth in chosen))


def _sliced(stage: Stage, depth: int) -> Steps:
    height, width, channels = stage.shape
    return in_steps_of_one_row(stage, steps_in((height,), (width,), channels, depth))


def _preferences(efforts: dict[int, tuple[Effort, ...]], copies: dict[int, Copy]) -> _Preferences:
    hidden, shown = {}, {}
    for index, (size, load_cycles) in copies.items():
        streamed, buffered = efforts[index]
        gain = max(streamed.cycles, streamed.bus_cycles) - buffered.cycles
        # Even where it is no faster, it may leave more of the bus to other loads.
        freed = streamed.bus_cycles - buffered.bus_cycles - load_cycles
        hidden[index], shown[index] = (max(gain, freed / 2), size), (gain - load_cycles, size)
    paying = ([(*each, i) for i, each in gains.items() if each[0] > 0] for gains in (hidden, shown))
    return [
        (sorted(each, key=lambda item: -item[0] / item[1]), sorted(each, reverse=True))
        for each in paying
    ]


def _best_subset(orders: Iterable[_Gains], spare_bytes: int) -> tuple[int, ...]:
    """A knapsack, filled greedily in each order."""
    best, most = list[int](), 0.0
    for order in orders:
        chosen, room, total = [], spare_bytes, 0.0
        for gain, size, index in order:
            if size <= room:
                chosen.append(index)
                room, total = room - size, total + gain
        if total > most:
            best, most = chosen, total
        if len(chosen) == len(order):
            break
    return tuple(sorted(best))
