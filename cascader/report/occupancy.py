"""Which of a plan's buffers are in use at each step."""

from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cascader.device.memory import Memory
from cascader.integers import Ints
from cascader.program.plan_file import Plan
from cascader.program.steps import Buffer, DmaStep, NpuStep, Step


class Lifetime(NamedTuple):
    buffer: Buffer
    first_step: int
    last_step: int  # inclusive


class Peak(NamedTuple):
    """The moment when most of a memory is in use."""

    step: int
    buffers: tuple[Buffer, ...]  # largest first
    live_bytes: int  # an address that two buffers share counts once


def lifetimes(plan: Plan, memory: Memory = Memory.SRAM) -> list[Lifetime]:
    """From first use to last. Inputs are there from the start, outputs stay to the end, and a
    variable (which is read before it is written) does both."""
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    read_first = set()
    for index, step in enumerate(plan.steps):
        for buffer_id, is_read in _accesses(step):
            if buffer_id not in first:
                first[buffer_id] = index
                if is_read:
                    read_first.add(buffer_id)
            last[buffer_id] = index

    inputs, outputs = _roots(plan, plan.model.inputs), _roots(plan, plan.model.outputs)
    end = max(0, len(plan.steps) - 1)

    def lifetime(buffer: Buffer) -> Lifetime:
        is_input = buffer.tensor in inputs
        persists = (buffer.id in read_first and not is_input) or buffer.copy_of is not None
        stays = persists or buffer.tensor in outputs or (is_input and plan.search.keep_inputs)
        start = 0 if is_input or persists else first.get(buffer.id, 0)
        return Lifetime(buffer, start, end if stays else last.get(buffer.id, start))

    return [lifetime(buffer) for buffer in plan.buffers if buffer.memory is memory]


def live_bytes(lives: list[Lifetime], steps: int) -> Ints:
    """For each step, the number of addresses that belong to a buffer in use."""
    starting: dict[int, list[Lifetime]] = {life.last_step + 1: [] for life in lives}
    for life in lives:
        starting.setdefault(life.first_step, []).append(life)
    result = np.zeros(max(1, steps), np.int64)
    alive: list[Lifetime] = []
    for start, stop in pairwise(sorted(starting)):
        alive = [life for life in alive if life.last_step >= start] + starting[start]
        result[start:stop] = covered_bytes(life.buffer for life in alive)
    return result


def find_peak(plan: Plan) -> Peak:
    lives = lifetimes(plan)
    used = live_bytes(lives, len(plan.steps))
    # A DMA may be loading for a much later Part, so it does not say where the peak is.
    fullest = np.flatnonzero(used == used.max()).tolist() if plan.steps else []
    step = min(fullest, key=lambda index: isinstance(plan.steps[index], DmaStep), default=0)
    buffers = [life.buffer for life in lives if life.first_step <= step <= life.last_step]
    return Peak(step, tuple(sorted(buffers, key=lambda buffer: -buffer.size)), int(used[step]))


def covered_bytes(buffers: Iterable[Buffer]) -> int:
    covered = reached = 0
    for start, stop in sorted((buffer.offset, buffer.offset + buffer.size) for buffer in buffers):
        covered += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return covered


def _roots(plan: Plan, tensor_ids: Iterable[int]) -> set[int]:
    tensors = (plan.tensors[tensor_id] for tensor_id in tensor_ids)
    return {tensor.id if tensor.view_of is None else tensor.view_of for tensor in tensors}


def _accesses(step: Step) -> Iterator[tuple[int, bool]]:
    """Buffer ids and whether each is read, reads first."""
    if isinstance(step, NpuStep):
        yield from ((each.buffer, True) for each in step.inputs)
        if step.weights:
            yield step.weights[0].buffer, True
        yield step.ofm.buffer, False
    elif isinstance(step, DmaStep):
        yield from ((span.buffer, True) for span in step.reads)
        yield step.destination.buffer, False
    else:
        yield from ((span.buffer, True) for span in step.reads)
        yield from ((span.buffer, False) for span in step.writes)
        yield from ((each.place.buffer, each is not step.written_piece) for each in step.pieces)
