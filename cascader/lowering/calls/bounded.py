"""A program whose calls of the driver are no longer than a limit.

The timeline is cut at moments when no piece of a kernel is running. All that has ended by then
belongs to the call before, with the part of each transfer that has arrived. So every step still
follows what it depends on, and transfers keep their places beside the kernels.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.backends.pauses import call_lengths, loads_a_table, with_pauses
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT
from cascader.graph.cascader_graph import CascaderGraph
from cascader.integers import round_up
from cascader.lowering.calls.moments import Floats, cheapest_ends
from cascader.lowering.calls.pieces import Cuboid, KernelCutter, joined, without_unread_weights
from cascader.lowering.calls.spills import (
    Calls,
    spill_cycles,
    with_spills,
    without_long_fetches,
)
from cascader.lowering.resident import with_room_for_commands
from cascader.program.steps import CpuStep, DmaStep, NpuStep, Program, Span, Step
from cascader.program.timeline import Timeline, time_program

_PIECES_PER_CALL = 8  # so that a call is seldom less than 7/8 full
_TICKS_PER_PIECE = 4  # transfers can be cut anywhere, for nothing
_CHANNELS_CUT_ABOVE, _BLOCK_CUT_ABOVE = 0.6, 0.85  # of a call; those cuts cost cycles
_LONGEST_FETCH = 0.25  # of a call, into dedicated SRAM
_MOST_CALLS = 1024
_LEAST_ROOM_CYCLES = 1000  # about what starting and finishing the smallest kernel takes
_SUREST_SHARE = 0.9  # of the time that a piece seems to take, which no cut would save
_ROUNDS = 16
_CAUTION = 0.01  # of a call, added to the estimate of one that has run over


class Bounded(NamedTuple):
    program: Program
    timeline: Timeline
    longest_call_cycles: int


class TooShort(NamedTuple):
    needed_cycles: int  # no shorter limit is worth trying


def bounded(
    program: Program, graph: CascaderGraph, device: Device, most_cycles: int
) -> Bounded | TooShort:
    timeline = time_program(program, device)
    whole = max(call_lengths(program.steps, timeline, device), default=0)
    least = max(timeline.cycles // _MOST_CALLS, _LEAST_ROOM_CYCLES) + device.call_cycles
    if whole <= most_cycles:
        return Bounded(program, timeline, whole)
    if most_cycles < least:
        return TooShort(min(least, whole))
    found = _TimeSlicer(program, timeline, graph, device, most_cycles).result()
    return found if isinstance(found, Bounded) else TooShort(min(found.needed_cycles, whole))


class _TimeSlicer:
    def __init__(
        self, program: Program, timeline: Timeline, graph: CascaderGraph, device: Device, limit: int
    ) -> None:
        self._room = limit - device.call_cycles
        self._grain = max(self._room / _PIECES_PER_CALL, _LEAST_ROOM_CYCLES / 2)
        if device.dedicated_sram:
            program = without_long_fetches(program, device, self._room * _LONGEST_FETCH)
            timeline = time_program(program, device)
        self._program, self._graph, self._device = program, graph, device
        self._spans = list(_busy_spans(program.steps, timeline))
        self._pieces = dict(self._kernel_pieces())
        self._moments = self._possible_moments()
        self._tolls = (
            spill_cycles(program, self._spans, self._moments, device)
            if device.dedicated_sram
            else np.zeros(len(self._moments))
        )
        # The stretches between CPU steps, as the indices of their first and last moments.
        both = zip(program.steps, self._spans, strict=True)
        runs = (
            [span for _, span in run]
            for on_cpu, run in groupby(both, lambda each: isinstance(each[0], CpuStep))
            if not on_cpu
        )
        self._runs = [np.searchsorted(self._moments, [np.min(run), np.max(run)]) for run in runs]

    def result(self) -> Bounded | TooShort:
        """Estimates miss what a cut itself costs, so each round learns from the real timeline."""
        gaps, overhead = np.diff(self._moments), self._device.call_cycles
        longest_piece = (
            max(
                np.diff(ends, prepend=self._spans[n][0]).max()
                for n, (_, ends) in self._pieces.items()
            )
            if self._pieces
            else 0
        )
        if longest_piece > self._room / _SUREST_SHARE:
            return TooShort(round(longest_piece * _SUREST_SHARE) + overhead)
        for _ in range(_ROUNDS):
            clock = np.concatenate([[0], np.cumsum(gaps)])
            calls = [call for run in self._runs for call in self._calls_of(clock, *run)]
            program, numbers = self._cut_at(self._moments[[end for _, end in calls]])
            timeline = time_program(program, self._device)
            lengths = call_lengths(program.steps, timeline, self._device)
            if max(lengths) - overhead <= self._room:
                return Bounded(program, timeline, max(lengths))
            timed = [
                (*calls[n], length - overhead) for n, length in zip(numbers, lengths, strict=True)
            ]
            uncut = max((real for start, end, real in timed if end - start == 1), default=0)
            if uncut > self._room:
                return TooShort(uncut + overhead)
            for start, end, real in timed:
                own = clock[end] - clock[start]
                missed = max(real - own - self._tolls[start] - self._tolls[end], 0)
                missed += _CAUTION * self._room * (real > self._room)
                gaps[start:end] *= 1 + missed / max(own, 1)
        return TooShort(self._room + overhead + 1)

    def _calls_of(self, clock: Floats, first: int, last: int) -> Iterator[tuple[int, int]]:
        own = slice(first, last + 1)
        ends = cheapest_ends(clock[own], self._tolls[own], self._room, self._device.call_cycles)
        return pairwise([first, *(first + end for end in ends), last])

    def _kernel_pieces(self) -> Iterator[tuple[int, tuple[list[Cuboid], Floats]]]:
        """For each kernel, its pieces and the times at which they end."""
        cutter = KernelCutter(self._graph, self._device, list(self._program.buffers))
        for position, (step, (start, end)) in enumerate(
            zip(self._program.steps, self._spans, strict=True)
        ):
            if isinstance(step, NpuStep):
                share = self._room / max(end - start, 1)
                pieces = cutter.cuboids(
                    step,
                    share * self._grain / self._room,
                    share * _CHANNELS_CUT_ABOVE,
                    share * _BLOCK_CUT_ABOVE,
                )
                done = np.cumsum([piece.shape.elements for piece in pieces])
                yield position, (pieces, end - (end - start) * (1 - done / done[-1]))

    def _possible_moments(self) -> Floats:
        """Where a piece ends, and at short intervals while only transfers run."""
        moments = [np.zeros(1), *(ends for _, ends in self._pieces.values())]
        idle_from = 0.0
        for step, (start, end) in zip(self._program.steps, self._spans, strict=True):
            if not isinstance(step, DmaStep):
                moments.append(self._ticks(idle_from, start))
                idle_from = end
            if isinstance(step, CpuStep):
                moments.append(np.array([start, end]))
        moments.append(self._ticks(idle_from, float(np.max(self._spans))))
        return np.unique(np.concatenate(moments))

    def _ticks(self, start: float, end: float) -> Floats:
        count = int(max(end - start, 0) * _TICKS_PER_PIECE / self._grain)
        return np.linspace(start, end, count + 2)

    def _cut_at(self, ends: Floats) -> tuple[Program, list[int]]:
        """With calls that end at these times, and which of them are not empty."""
        buffers = list(self._program.buffers)
        cutter = KernelCutter(self._graph, self._device, buffers)
        calls: Calls = [[] for _ in ends]
        between: Calls = [[] for _ in range(len(ends) + 1)]  # the CPU's steps before each call
        latest = -1
        for position, (step, (start, end)) in enumerate(
            zip(self._program.steps, self._spans, strict=True)
        ):
            shares: Sequence[tuple[int, Step]] = ()
            if isinstance(step, CpuStep):
                between[latest + 1].append(step)
            elif isinstance(step, DmaStep):
                shares = list(_transfer_shares(step, start, end, ends))
            else:
                pieces, times = self._pieces[position]
                numbered = zip(np.searchsorted(ends, times).tolist(), pieces, strict=True)
                shares = [
                    (number, cutter.step_for(step, cuboid))
                    for number, own in groupby(numbered, lambda each: each[0])
                    for cuboid in joined([piece for _, piece in own])
                ]
            for number, share in shares:
                calls[number].append(share)
                latest = max(latest, number)
        if self._device.dedicated_sram:
            calls = with_spills(calls, self._program, buffers)
        ordered = [[*cpu, *call] for cpu, call in zip(between, [*calls, []], strict=True)]
        steps = tuple(step for call in ordered for step in call)
        program = Program(tuple(without_unread_weights(buffers, steps)), steps)
        program = with_pauses(program, self._device, set(accumulate(map(len, ordered))))
        program = with_room_for_commands(program, self._device)
        return program, [n for n, call in enumerate(calls) if not all(map(loads_a_table, call))]


def _busy_spans(steps: Sequence[Step], timeline: Timeline) -> Iterator[tuple[float, float]]:
    """When each step has its unit to itself."""
    free = {NpuStep: 0, DmaStep: 0, CpuStep: 0}
    for step, start, end in zip(steps, timeline.start.tolist(), timeline.end.tolist(), strict=True):
        start = max(start, free[type(step)])
        free[type(step)] = max(end, start)
        yield start, free[type(step)]


def _transfer_shares(
    step: DmaStep, start: float, end: float, ends: Floats
) -> Iterator[tuple[int, DmaStep]]:
    """What arrives during each call. One that cannot be cut goes to the call in which it ends."""
    last, size, done = int(np.searchsorted(ends, end)), step.source.length, 0
    is_whole = step.repeats or step.indexing or loads_a_table(step)
    first = last if is_whole else int(np.searchsorted(ends, start))
    for number in range(first, last + 1):
        arrived = size if number == last else int(size * (ends[number] - start) / (end - start))
        arrived = min(round_up(arrived, ALIGNMENT), size)
        if arrived > done:
            source, destination = (
                Span(span.buffer, span.offset + done, arrived - done)
                for span in (step.source, step.destination)
            )
            yield number, replace(step, source=source, destination=destination)
        done = arrived
