"""Gives a program the block dependencies and waits that make it safe, and no more.

The rules are in `engine/src/program/synchronise.hpp`.
"""

from msgspec.structs import replace

from cascader.backends.emission import WORD_BYTES, command_bytes
from cascader.backends.neighbours import wrong_starts
from cascader.device.description import Device, Npu
from cascader.device.workload import npu_facts
from cascader.engine.calling import call
from cascader.program.rows import rows_of
from cascader.program.steps import CpuStep, DmaStep, NpuStep, Program


def synchronise(program: Program, device: Device) -> Program:
    """Fill in `block_dependency`, `dma_wait`, `kernel_wait` and `command_bytes`."""
    npu, steps = device.npu, list(program.steps)
    given = npu_facts(npu), rows_of(program, npu), wrong_starts(npu)
    marks = call("waits", list[tuple[int, int | None, int | None]], *given)
    for position, (step, (dependency, dma, kernel)) in enumerate(zip(steps, marks, strict=True)):
        if isinstance(step, NpuStep):
            step = replace(step, block_dependency=dependency)
        if not isinstance(step, CpuStep):
            steps[position] = replace(step, dma_wait=dma, kernel_wait=kernel)
    return with_command_bytes(program._replace(steps=tuple(steps)), device)


def with_command_bytes(program: Program, device: Device) -> Program:
    """Count `command_bytes` again, for the waits and dependencies that the steps have."""
    dependencies = [s.block_dependency if isinstance(s, NpuStep) else 0 for s in program.steps]
    sizes = command_bytes(program, device, dependencies).tolist()
    steps = list(program.steps)
    for position, (step, size) in enumerate(zip(program.steps, sizes, strict=True)):
        if not isinstance(step, CpuStep):
            waits = (step.dma_wait is not None) + (step.kernel_wait is not None)
            steps[position] = replace(step, command_bytes=size + WORD_BYTES * waits)
    return program._replace(steps=tuple(steps))


def with_explicit_waits(program: Program, npu: Npu) -> Program:
    """Before a transfer that would find its queue full, wait for the oldest, as Vela does."""
    steps = list(program.steps)
    waits = call("explicit_waits", list[int | None], npu_facts(npu), rows_of(program, npu))
    for position, (step, wait) in enumerate(zip(steps, waits, strict=True)):
        if isinstance(step, DmaStep) and wait != step.dma_wait:
            size = step.command_bytes + WORD_BYTES * (step.dma_wait is None)
            steps[position] = replace(step, dma_wait=wait, command_bytes=size)
    return program._replace(steps=tuple(steps))
