"""Adds to a program the block dependencies and waits that make it safe, and no more.

Kernels and DMA transfers run from two queues, each in order, with a few of either in flight.
Issuing one more than that waits for the oldest. For transfers we say so with a wait of its own, as
no stream of Vela's leans on the depth of their queue. Between neighbouring kernels the block
dependency protects reads after writes, and is never above Vela's. Wherever a transfer is involved,
any two accesses to a byte of which one writes need a wait.
"""

from typing import Any, NamedTuple

from msgspec.structs import replace

from cascader.backends.emission import WORD_BYTES, command_bytes
from cascader.backends.footprints import Interval
from cascader.backends.neighbours import AddressSpace
from cascader.device.description import Device, Npu
from cascader.device.timing import SharedBanks
from cascader.operators.npu import Activation
from cascader.program.steps import (
    TABLE_BYTES,
    TABLE_SLOT_BYTES,
    CpuStep,
    DmaStep,
    NpuStep,
    Program,
    Step,
)


class _Accesses(NamedTuple):
    reads: tuple[Interval, ...]
    writes: tuple[Interval, ...]


def synchronise(program: Program, device: Device) -> Program:
    """Fill in `block_dependency`, `dma_wait`, `kernel_wait` and `command_bytes`."""
    queues = _Queues(program, device)
    marks = [queues.issue(step) for step in program.steps]
    sizes = command_bytes(program, device, [mark[0] for mark in marks]).tolist()
    steps: list[Step] = []
    for step, (dependency, dma, kernel), size in zip(program.steps, marks, sizes, strict=True):
        size += WORD_BYTES * ((dma is not None) + (kernel is not None))
        if isinstance(step, NpuStep):
            step = replace(
                step,
                block_dependency=dependency,
                dma_wait=dma,
                kernel_wait=kernel,
                command_bytes=size,
            )
        elif isinstance(step, DmaStep):
            step = replace(step, dma_wait=dma, kernel_wait=kernel, command_bytes=size)
        steps.append(step)
    return with_explicit_waits(Program(program.buffers, tuple(steps)), device.npu)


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
    """Before a transfer that would find its queue full, wait for the oldest.

    The transfer would stall as long, so this costs only the command. No transfer then leaves the
    queue unawaited, and the program is as safe with a queue of any greater depth.
    """
    steps, most, pending = list(program.steps), npu.dmas_in_flight - 1, 0
    for position, step in enumerate(steps):
        if isinstance(step, CpuStep):
            pending = 0
            continue
        if step.dma_wait is not None:
            pending = min(pending, step.dma_wait)
        if isinstance(step, DmaStep):
            if pending > most:
                size = step.command_bytes + WORD_BYTES * (step.dma_wait is None)
                steps[position] = replace(step, dma_wait=most, command_bytes=size)
            pending = min(pending, most) + 1
    return program._replace(steps=tuple(steps))


def _overlap(first: tuple[Interval, ...], second: tuple[Interval, ...]) -> bool:
    for start, stop in first:
        for other_start, other_stop in second:
            if start < other_stop and other_start < stop:
                return True
    return False


def _conflict(a: _Accesses, b: _Accesses) -> bool:
    return _overlap(a.writes, b.reads + b.writes) or _overlap(a.reads, b.writes)


def _wait(queue: list[Any], conflicts: list[bool]) -> int | None:
    """How many of `queue` may stay in flight, if not all. The others leave it."""
    if not any(conflicts):
        return None
    newer = conflicts[::-1].index(True)
    del queue[: len(queue) - newer]
    return newer


class _Queues:
    """What may be in flight, oldest first."""

    def __init__(self, program: Program, device: Device) -> None:
        self.npu = device.npu
        storage = self.npu.storage
        self.table_is_shared = isinstance(storage, SharedBanks) and not storage.table_is_reserved
        self.space = AddressSpace(self.npu, program.buffers)
        self.dmas: list[_Accesses] = []
        self.kernels: list[NpuStep | _Accesses] = []  # their accesses, once those are needed
        self.before: NpuStep | None = None

    def issue(self, step: Step) -> tuple[int, int | None, int | None]:
        """The step's block dependency, and its waits for transfers and for kernels."""
        if isinstance(step, NpuStep):
            touched = self._accesses(step) if self.dmas else None
            dma_wait = self._wait_for_dmas(touched) if touched else None
            dependency = self._block_dependency(step)
            self.before = step
            self.kernels.append(touched or step)
            del self.kernels[: -self.npu.kernels_in_flight]
            return dependency, dma_wait, None
        if isinstance(step, CpuStep):
            self.dmas, self.kernels, self.before = [], [], None
            return 0, None, None
        interval = self.space.interval
        accesses = _Accesses(tuple(map(interval, step.reads)), (interval(step.destination),))
        kernels = [self._accesses(k) if isinstance(k, NpuStep) else k for k in self.kernels]
        conflicts = [_conflict(accesses, kernel) for kernel in kernels]
        self.kernels[:] = kernels
        waits = self._wait_for_dmas(accesses), _wait(self.kernels, conflicts)
        self.dmas.append(accesses)
        del self.dmas[: -self.npu.dmas_in_flight]
        return 0, *waits

    def _wait_for_dmas(self, accesses: _Accesses) -> int | None:
        return _wait(self.dmas, [_conflict(dma, accesses) for dma in self.dmas])

    def _accesses(self, step: NpuStep) -> _Accesses:
        reads = tuple(map(self.space.interval, step.weights + step.scales))
        for each in step.inputs:
            reads += self.space.place(each).tiles
        for operation, slot in step.operations:
            if size := operation.table_bytes:
                reads += ((slot * TABLE_SLOT_BYTES, slot * TABLE_SLOT_BYTES + size),)
        writes = self.space.place(step.ofm).tiles
        if self.table_is_shared:
            writes += ((0, TABLE_BYTES),)
        return _Accesses(reads, writes)

    def _block_dependency(self, step: NpuStep) -> int:
        if (before := self.before) is None:
            return 0
        if (
            self.table_is_shared
            and before.operation.activation is Activation.TABLE
            and step.operation.activation is not Activation.TABLE
        ):
            return 0  # this kernel's accumulators take the banks of that one's table
        safe, allowed, _ = self.space.pairing(before, step)
        most, wrong = min(safe, allowed), self.npu.wrong_combinations
        if wrong and self.space.combination(before, replace(step, block_dependency=most)) in wrong:
            return 0
        return most
