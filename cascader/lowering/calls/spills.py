"""Dedicated SRAM is lent to whichever model runs, so nothing in it survives a pause.

Feature maps that are still needed go to the arena and come back. Weights are fetched again.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.backends.footprints import whole
from cascader.backends.synchronise import synchronise
from cascader.device.cycles import dma_cycles
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Layout, Memory
from cascader.integers import round_up
from cascader.lowering.calls.moments import Floats
from cascader.program.steps import Buffer, DmaStep, Holding, NpuStep, Program, Span, Step

Calls = list[list[Step]]
Hulls = dict[int, tuple[int, int]]  # by buffer, the first byte touched and the one after the last


def _fast_accesses(step: Step, buffers: Sequence[Buffer]) -> tuple[list[Span], list[Span]]:
    """What a step reads in the fast memory, and what it writes there."""
    if isinstance(step, DmaStep):
        sides = [*step.reads], [step.destination]
    elif isinstance(step, NpuStep):
        reads, writes = (
            [Span(m.buffer, start, stop - start) for m in maps for start, stop, _ in whole(m)]
            for maps in (step.inputs, [step.ofm])
        )
        sides = [*reads, *step.weights, *step.scales], writes
    else:
        sides = [], []
    reads, writes = (
        [span for span in side if span.buffer >= 0 and buffers[span.buffer].memory is Memory.SRAM]
        for side in sides
    )
    return reads, writes


def _fetches(steps: Sequence[Step], buffers: Sequence[Buffer]) -> dict[int, DmaStep]:
    """The transfer that fills each copy of a constant in the fast memory."""
    transfers = (step for step in steps if isinstance(step, DmaStep) and not step.indexing)
    from_flash = (step for step in transfers if buffers[step.source.buffer].memory is Memory.FLASH)
    return {
        step.destination.buffer: step for step in from_flash if _fast_accesses(step, buffers)[1]
    }


def without_long_fetches(program: Program, device: Device, most_cycles: float) -> Program:
    """Weights that would take much of a call to fetch again are read where they lie instead."""
    weights = {span.buffer for s in program.steps if isinstance(s, NpuStep) for span in s.weights}
    homes = {
        copy: load.source.buffer
        for copy, load in _fetches(program.steps, program.buffers).items()
        if copy in weights
        and dma_cycles(device, Memory.FLASH, Memory.SRAM, load.source.length) > most_cycles
    }

    def at_home(spans: tuple[Span, ...]) -> tuple[Span, ...]:
        return tuple(span._replace(buffer=homes.get(span.buffer, span.buffer)) for span in spans)

    steps = tuple(
        replace(step, weights=at_home(step.weights), scales=at_home(step.scales))
        if isinstance(step, NpuStep)
        else step
        for step in program.steps
        if not (isinstance(step, DmaStep) and step.destination.buffer in homes)
    )
    return synchronise(program._replace(steps=steps), device)


def spill_cycles(
    program: Program, spans: Sequence[tuple[float, float]], moments: Floats, device: Device
) -> Floats:
    """About what it takes to save the fast memory at each moment, and again to restore it.

    `spans` are the steps' times. A whole map fills as it is written, and empties as its last
    reader works down it.
    """
    uses: defaultdict[int, tuple[list[_FastUse], list[_FastUse]]] = defaultdict(lambda: ([], []))
    for step, (start, end) in zip(program.steps, spans, strict=True):
        for side, touched in enumerate(_fast_accesses(step, program.buffers)):
            for number, offset, length in touched:
                uses[number][side].append(_FastUse(start, end, offset, offset + length))
    loads, tolls = _fetches(program.steps, program.buffers), np.zeros(len(moments))
    for number, (reads, writes) in uses.items():
        if not (reads and writes):
            continue
        buffer = program.buffers[number]
        live = ((writes[0].start < moments) & (moments < reads[-1].end)).astype(np.float64)
        if number in loads:
            live /= 2  # weights are not saved, so each side bears half of fetching them again
        elif buffer.mode is Holding.WHOLE:
            held = _reach(writes, moments) - _first_needed(reads, moments)
            live *= np.maximum(held, 0) / buffer.size
        tolls += live * dma_cycles(device, Memory.DRAM, Memory.SRAM, buffer.size)
    return tolls


class _FastUse(NamedTuple):
    start: float
    end: float
    low: int  # bytes
    high: int


def _reach(writes: Sequence[_FastUse], moments: Floats) -> Floats:
    """The end of what has been written by each moment."""
    times, places = np.reshape(writes, (-1, 2, 2)).transpose(1, 0, 2).reshape(2, -1)
    return np.asarray(
        np.interp(moments, np.maximum.accumulate(times), np.maximum.accumulate(places))
    )


def _first_needed(reads: Sequence[_FastUse], moments: Floats) -> Floats:
    """The start of what is still to be read at each moment."""
    backwards = [_FastUse(-end, -start, -high, -low) for start, end, low, high in reversed(reads)]
    return -_reach(backwards, -moments)


def with_spills(calls: Calls, original: Program, buffers: list[Buffer]) -> Calls:
    """Appends to `buffers` the place in the arena where feature maps wait."""
    loads = _fetches(original.steps, buffers)
    calls = [list(_fetching_its_own(call, loads, buffers)) for call in calls]
    accesses = [[_fast_accesses(step, buffers) for step in call] for call in calls]
    reads, writes = (
        [
            [span for step in call for span in step[side] if span.buffer not in loads]
            for call in accesses
        ]
        for side in (0, 1)
    )
    written = list(accumulate(writes, _widened, initial=Hulls()))[1:]
    needed = list(accumulate(reversed(reads), _widened, initial=Hulls()))[-2::-1]
    home, most = len(buffers), 0
    for number, call in enumerate(calls[:-1]):
        live = list(_common(written[number], needed[number], buffers))
        offsets = list(accumulate((round_up(s.length, ALIGNMENT) for s in live), initial=0))
        pairs = [
            (span, Span(home, at, span.length)) for span, at in zip(live, offsets, strict=False)
        ]
        part = next((step.part for step in reversed(call) if step.part is not None), None)
        call += [DmaStep(fast, slow, part) for fast, slow in pairs]
        calls[number + 1][:0] = [DmaStep(slow, fast, part) for fast, slow in pairs]
        most = max(most, offsets[-1])
    if most:
        top = round_up(original.extent_bytes(Memory.DRAM), ALIGNMENT)
        buffers.append(Buffer(home, None, Memory.DRAM, top, most, Holding.WHOLE, Layout.NHWC))
    return calls


def _fetching_its_own(
    call: Sequence[Step], loads: dict[int, DmaStep], buffers: Sequence[Buffer]
) -> Iterator[Step]:
    """The call with the whole of each fetch that it needs, and with no other."""
    used = [{s.buffer for s in _fast_accesses(step, buffers)[0]} & loads.keys() for step in call]
    wanted = set().union(*used)
    for position, step in enumerate(call):
        is_fetch = isinstance(step, DmaStep) and step.destination.buffer in loads
        due = (
            {step.destination.buffer} if isinstance(step, DmaStep) and is_fetch else used[position]
        )
        yield from (loads[buffer] for buffer in sorted(due & wanted))
        wanted -= due
        if not is_fetch:
            yield step


def _widened(hulls: Hulls, spans: Sequence[Span]) -> Hulls:
    result = dict(hulls)
    for buffer, start, length in spans:
        low, high = result.get(buffer, (start, start))
        result[buffer] = min(low, start), max(high, start + length)
    return result


def _common(written: Hulls, needed: Hulls, buffers: Sequence[Buffer]) -> Iterator[Span]:
    for buffer in sorted(written.keys() & needed.keys()):
        start = max(written[buffer][0], needed[buffer][0]) // ALIGNMENT * ALIGNMENT
        stop = round_up(min(written[buffer][1], needed[buffer][1]), ALIGNMENT)
        if start < (stop := min(stop, buffers[buffer].size)):
            yield Span(buffer, start, stop - start)
