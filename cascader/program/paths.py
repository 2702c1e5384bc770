"""The time of a program that branches, which is that of its longest path."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from cascader.device.description import Device
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.operators.tflite_names import CONTROL_FLOW_OPS
from cascader.program.nesting import Construct, constructs, has_constructs, is_junction, nested
from cascader.program.plan_file import Summary
from cascader.program.step_costs import Bound
from cascader.program.steps import CpuStep, Jump, Program, Step
from cascader.program.timeline import Timeline, time_program

UNBOUNDED = "a loop"  # among the operators whose time is not known


def with_path(summary: Summary, program: Program, device: Device) -> Summary:
    """With the time of the longest way through a plan's loops and conditions, if it has any."""
    ops = {step.op for step in program.steps if isinstance(step, CpuStep)}
    if ops.isdisjoint(CONTROL_FLOW_OPS | INNER_JUNCTION_OPS):
        return summary
    items = nested(program.steps)
    blocks = (items, *(block for each in constructs(items) for block in (each.first, each.second)))
    whole = (step.op for block in blocks for step in block if isinstance(step, CpuStep))
    untimed = [*summary.untimed_operators, *(op.upper() for op in whole if op in CONTROL_FLOW_OPS)]
    untimed += (UNBOUNDED for c in constructs(items) if c.is_loop and c.end.most_rounds is None)
    summary = replace(summary, untimed_operators=(*dict.fromkeys(untimed),))
    if not has_constructs(program.steps):
        return summary
    charged = time_program(program, device).charged.tolist()
    cycles = (
        step.cycles if isinstance(step, CpuStep) else own
        for step, own in zip(program.steps, charged, strict=True)
    )
    path = _spent(items, cycles)
    if any(map(is_junction, program.steps)):  # which do not end a call of the driver
        summary = replace(summary, longest_call_cycles=path + device.call_cycles)
    return replace(summary, path_cycles=path)


def _spent(items: Sequence[object], cycles: Iterator[int]) -> int:
    total = 0
    for item in items:
        total += next(cycles)
        if isinstance(item, Construct):
            first, second = (_spent(b, cycles) + next(cycles) for b in (item.first, item.second))
            rounds = 1 if item.end.most_rounds is None else item.end.most_rounds
            total += first + rounds * (first + second) if item.is_loop else max(first, second)
    return total


def jumps_of(program: Program) -> dict[int, Jump]:
    steps = enumerate(program.steps)
    return {at: step.jump for at, step in steps if not isinstance(step, CpuStep) and step.jump}


def has_loops(program: Program) -> bool:
    return any(min(jump) <= 0 for jump in jumps_of(program).values())


def time_longest_path(program: Program, device: Device) -> Timeline:
    """Steps off that path take nothing, and a loop's body runs once."""
    if not jumps_of(program):
        return time_program(program, device)
    everything = range(len(program.steps))
    path = list(_longest(program, _timed(program, everything, device).charged.tolist()))
    timeline = _timed(program, path, device)
    spread = {}
    for field in dataclasses.fields(Timeline):
        values = getattr(timeline, field.name)
        if isinstance(values, np.ndarray) and values.ndim == 1:
            spread[field.name] = np.zeros(len(everything), values.dtype)
            spread[field.name][path] = values
    bounds = dict(zip(path, timeline.bound, strict=True))
    bound = tuple(bounds.get(position, Bound.COMMANDS) for position in everything)
    return dataclasses.replace(timeline, bound=bound, **spread)  # type: ignore[arg-type]


def _longest(program: Program, cycles: list[int]) -> Iterator[int]:
    jumps, count = jumps_of(program), len(program.steps)
    remaining, following = [0] * (count + 1), [0] * count
    for position in reversed(range(count)):
        # What follows the jump back to a loop's start is where the loop ends.
        choices = [position + max(ahead, 1) for ahead in jumps.get(position, (1,))]
        following[position] = max(choices, key=remaining.__getitem__)
        remaining[position] = cycles[position] + remaining[following[position]]
    position = 0
    while position < count:
        yield position
        position = following[position]


def _timed(program: Program, path: list[int] | range, device: Device) -> Timeline:
    steps: list[Step] = []
    has_jumped = False
    for step in map(program.steps.__getitem__, path):
        if has_jumped and not isinstance(step, CpuStep):
            step = replace(step, dma_wait=0, kernel_wait=0)
        steps.append(step)
        has_jumped = not isinstance(step, CpuStep) and step.jump is not None
    return time_program(program._replace(steps=tuple(steps)), device)
