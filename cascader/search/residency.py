"""The frontier when spare SRAM may hold weights, and commands, from one inference to the next.

A budget is split between an arena and the residents. Schedules for the arena come from two
searches: the plain one, which hides slow reads behind tall stripes and prefetching, and one that
takes every constant to be in SRAM already. Timing a schedule with and without residents says what
each constant would gain it. For each budget, the splits that promise most are lowered and timed.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.backends.calls import npu_reads
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Memory
from cascader.integers import round_up
from cascader.lowering.resident import (
    Residents,
    lower_with,
    payload_bytes,
    with_commands,
    with_copies,
)
from cascader.program.steps import Program
from cascader.program.timeline import time_program
from cascader.search.frontier import Frontier
from cascader.search.ladder import NOTHING, Beside
from cascader.search.outcome import Outcome, pareto, with_program

_POINTS = 10  # budgets that are tried for the frontier
_SPLITS = 3  # that are lowered for each budget
_WORTH_A_SEARCH = 0.004  # of the cycles; plans that are closer have nothing of note between them
COMMANDS = -1  # in place of a constant's offset
_COMMAND_SLACK = 64  # commands grow a little when their addresses change


def obstacle_to_residents(device: Device) -> str | None:
    if device.dedicated_sram:
        return "all models share the dedicated SRAM, so nothing stays there between inferences"
    return "the constants are in SRAM already" if device.constant_bus == device.sram_bus else None


class Gain(NamedTuple):
    """What one constant, or the commands, would save as a resident."""

    offset: int
    size: int
    cycles: float


class Appraisal(NamedTuple):
    """A program's cycles as it is, and what residents would save, best value first."""

    cycles: int
    gains: list[Gain]

    @property
    def all_bytes(self) -> int:
        return sum(gain.size for gain in self.gains)

    def best_within(self, room_bytes: int) -> list[Gain]:
        chosen = []
        for gain in self.gains:
            if gain.size <= room_bytes:
                chosen.append(gain)
                room_bytes -= gain.size
        return chosen


def appraise(program: Program, device: Device) -> Appraisal:
    """The cycles that a Part would save are shared among its constants by their size."""
    sizes: dict[int, int] = {}
    read_by: dict[int | None, set[int]] = defaultdict(set)
    for step in program.steps:
        for home in map(program.buffers.__getitem__, npu_reads(step)):
            if home.memory is Memory.FLASH and home.size:
                sizes[home.offset] = round_up(home.size, ALIGNMENT)
                read_by[step.part].add(home.offset)
    copied = with_copies(program, sizes)
    slow, fast, fastest = (
        time_program(each, device) for each in (program, copied, with_commands(copied, 0))
    )
    saved_by: Counter[int | None] = Counter()
    for step, cycles in zip(program.steps, (slow.charged - fast.charged).tolist(), strict=True):
        saved_by[step.part] += cycles
    saved = dict.fromkeys(sizes, 0.0)
    for part, offsets in read_by.items():
        per_byte = max(saved_by[part], 0) / sum(sizes[offset] for offset in offsets)
        for offset in offsets:
            saved[offset] += per_byte * sizes[offset]
    # A Part without constants of its own gains too, when its commands no longer wait for the bus.
    scale = (slow.cycles - fast.cycles) / max(sum(saved.values()), 1)
    gains = [Gain(offset, size, saved[offset] * scale) for offset, size in sizes.items()]
    commands = payload_bytes(program) + _COMMAND_SLACK
    gains.append(Gain(COMMANDS, commands, fast.cycles - fastest.cycles))
    return Appraisal(
        slow.cycles + slow.cpu_cycles, sorted(gains, key=lambda gain: -gain.cycles / gain.size)
    )


class _Division(NamedTuple):
    promised_cycles: float
    outcome: Outcome
    gains: list[Gain]
    arena_bytes: int


class ResidentFrontier(Frontier):
    """It builds on a finished search, and is never slower than that one in any budget."""

    def __init__(self, plain: Frontier) -> None:
        self.device, self.options, self.plain = plain.device, plain.options, plain
        graph, *leaner = (problem.graph for problem in plain.problems)
        all_sram = replace(self.device, constant_bus=self.device.sram_bus)
        self.fast = Frontier(graph, all_sram, plain.options, leaner)
        self.problems = plain.problems
        self.appraisal = cache(lambda outcome: appraise(outcome.program, self.device))
        self.smallest = plain.smallest
        self._best = cache(self._best_at)
        self.points = pareto([*plain.points, *filter(None, map(self._best, self._budgets()))])

    def fitting(self, limit_bytes: int | None, beside: Beside = NOTHING) -> Outcome | None:
        if limit_bytes is None:
            return self.points[-1]
        found = [self.plain.fitting(limit_bytes, beside)]
        budget = limit_bytes - beside.least_bytes
        while (outcome := self._bisected(budget)) is not None:
            if (excess := outcome.sram_bytes + beside.of(outcome) - limit_bytes) <= 0:
                break
            budget = outcome.sram_bytes - excess
        found += [outcome, *(p for p in self.points if p.sram_bytes + beside.of(p) <= limit_bytes)]
        return min(filter(None, found), key=lambda each: each.cycles, default=None)

    def _bisected(self, budget_bytes: int) -> Outcome | None:
        """Closes in on a budget from the points on either side.

        It halves the same way for every budget, and keeps an outcome only if it lies between its
        neighbours. So a larger budget is never slower.
        """
        index = bisect_right(self.points, budget_bytes, key=lambda point: point.sram_bytes)
        if index in (0, len(self.points)):
            return self.points[-1] if index else None
        best, limit = self.points[index - 1], self.points[index]
        low, high = best.sram_bytes, limit.sram_bytes
        while budget_bytes > low and limit.cycles < best.cycles * (1 - _WORTH_A_SEARCH):
            if (middle := round_up((low + high) // 2, ALIGNMENT)) >= high:
                break
            outcome = self._best(middle)
            is_between = outcome and limit.cycles <= outcome.cycles < best.cycles
            if outcome and is_between:
                middle = max(outcome.sram_bytes, low + ALIGNMENT)
                best, limit = (best, outcome) if budget_bytes < middle else (outcome, limit)
            low, high = (low, middle) if budget_bytes < middle else (middle, high)
        return best

    def in_less_flash(self, budget_bytes: int | None) -> Iterator[Outcome]:
        return self.plain.in_less_flash(budget_bytes)

    def _budgets(self) -> list[int]:
        """Evenly spread on a logarithmic axis, and those at which everything just fits."""
        ends = self.fast.points[0], self.fast.points[-1]
        full = [end.sram_bytes + self.appraisal(end).all_bytes for end in ends]
        least = max(self.plain.points[0].sram_bytes, ALIGNMENT)
        spread = np.geomspace(least, max(*full, least), _POINTS)[1:-1].astype(int).tolist()
        return sorted({*full, *spread, min(self.device.sram_bytes or full[1], full[1])})

    def _best_at(self, budget_bytes: int) -> Outcome | None:
        splits = sorted(self._splits(budget_bytes), key=lambda split: split.promised_cycles)
        outcomes = (self.keeping(*split[1:]) for split in splits[:_SPLITS])
        fitting = (outcome for outcome in outcomes if outcome.sram_bytes <= budget_bytes)
        return min(fitting, key=lambda each: (each.cycles, each.sram_bytes), default=None)

    def _splits(self, budget_bytes: int) -> Iterator[_Division]:
        for outcome in (*self.fast.points, *self.plain.points):
            if outcome.sram_bytes >= budget_bytes:
                continue
            appraisal = self.appraisal(outcome)
            if chosen := appraisal.best_within(budget_bytes - outcome.sram_bytes):
                yield _Division(
                    appraisal.cycles - sum(gain.cycles for gain in chosen),
                    outcome,
                    chosen,
                    budget_bytes - sum(gain.size for gain in chosen),
                )

    def keeping(self, outcome: Outcome, gains: Collection[Gain], arena_bytes: int) -> Outcome:
        """The schedule of `outcome` with these residents, and `arena_bytes` for all else."""
        offsets = frozenset(gain.offset for gain in gains)
        residents = Residents(offsets - {COMMANDS}, COMMANDS in offsets)
        program = lower_with(residents, outcome.floorplan, arena_bytes, self.device)
        return with_program(outcome, program, self.device)
