"""Cutting a program into more calls of the driver.

A pause is a CPU step that does nothing. The NPU finishes all that it has started before one, and
has lost its registers and lookup tables after it. Memory is left as it was.
"""

from collections.abc import Container, Iterator, Sequence
from itertools import groupby

from cascader.backends.synchronise import synchronise
from cascader.device.description import Device
from cascader.operators.rows import PAUSE
from cascader.program.steps import (
    TABLE_BUFFER,
    TABLE_SLOT_BYTES,
    CpuStep,
    DmaStep,
    NpuStep,
    Program,
    Step,
)
from cascader.program.timeline import Timeline


def with_pauses(program: Program, device: Device, before: Container[int]) -> Program:
    """The program with a new call starting at each of these positions, unless one already does."""
    pause = CpuStep(PAUSE, (), (), device.call_cycles)
    steps: list[Step] = []
    for starts_call, step in _with_tables_reloaded(program.steps, before):
        if starts_call and steps and CpuStep not in (type(steps[-1]), type(step)):
            steps.append(pause)
        steps.append(step)
    return synchronise(program._replace(steps=tuple(steps)), device)


def call_lengths(steps: Sequence[Step], timeline: Timeline, device: Device) -> list[int]:
    """The cycles of each call of the driver, with what the call itself takes."""
    both = zip(steps, timeline.charged.tolist(), strict=True)
    runs = groupby(both, lambda each: isinstance(each[0], CpuStep))
    return [device.call_cycles + sum(n for _, n in run) for on_cpu, run in runs if not on_cpu]


def _table_loads(steps: Sequence[Step]) -> dict[int, list[int]]:
    """For each kernel that looks values up, the positions of the transfers that load its tables."""
    latest: dict[int, int] = {}  # by offset in the table memory
    loads: dict[int, list[int]] = {}
    for position, step in enumerate(steps):
        if loads_a_table(step):
            assert isinstance(step, DmaStep)
            latest[step.destination.offset] = position
        elif isinstance(step, NpuStep):
            slots = [slot for operation, slot in step.operations if operation.table_bytes]
            if slots:
                loads[position] = [latest[slot * TABLE_SLOT_BYTES] for slot in slots]
    return loads


def loads_a_table(step: Step) -> bool:
    return isinstance(step, DmaStep) and step.destination.buffer == TABLE_BUFFER


def _with_tables_reloaded(
    steps: Sequence[Step], before: Container[int]
) -> Iterator[tuple[bool, Step]]:
    """Each step, and whether a call starts with it. No table is loaded for a later call."""
    loads = _table_loads(steps)
    calls, call = [], 0
    for position in range(len(steps)):
        call += position in before
        calls.append(call)
    useful = {load for user, own in loads.items() for load in own if calls[load] == calls[user]}
    loaded_in: dict[int, int] = {}  # the latest call to have made each transfer
    call = 0
    for position, step in enumerate(steps):
        if loads_a_table(step):
            wanted = [position] if position in useful else []
        else:
            own = dict.fromkeys(loads.get(position, ()))
            wanted = [*(load for load in own if loaded_in.get(load) != calls[position]), position]
        for each in wanted:
            yield calls[position] != call, steps[each]
            call = loaded_in[each] = calls[position]
