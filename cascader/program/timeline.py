"""When each step of a program runs.

The command processor reads steps in order and hands each to the kernel pipeline or to the DMA
engine. It stops at a wait, and while the unit that it needs has no free slot. Kernels and DMAs
then run side by side. Where they need the same port each gets at least half of it, and no port
ever carries more than its memory delivers. A CPU step has everything to itself.
"""

from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from cascader.device.cycles import command_cost
from cascader.device.description import Device
from cascader.device.pace import Wake
from cascader.device.transfers import port_of
from cascader.integers import Ints
from cascader.program.step_costs import Bound, Counts, StepCost, cost_steps
from cascader.program.steps import COMMANDS_BUFFER, CpuStep, DmaStep, NpuStep, Program


@dataclass(frozen=True, eq=False)
class Timeline:
    """Arrays have one entry per step. The clock of `start` and `end` runs through CPU steps."""

    start: Ints
    end: Ints
    charged: Ints  # NPU cycles, stalls included; 0 for a CPU step and for a DMA that is waited for
    bound: tuple[Bound, ...]
    macs: Ints
    ifm_bytes: Ints  # with everything that a CPU step reads
    ifm2_bytes: Ints
    weight_bytes: Ints  # weights and scales, and what a DMA reads
    write_bytes: Ints
    command_bytes: Ints
    beats: Ints  # in all, by port (SRAM, external) and direction (read, write)
    cycles: int  # the sum of `charged`
    cpu_cycles: int

    @property
    def read_bytes(self) -> Ints:
        return self.ifm_bytes + self.ifm2_bytes + self.weight_bytes + self.command_bytes


class _Clock:
    """Runs steps one by one. Times are cycles since the inference began."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.starts: list[float] = []
        self.bounds: list[Bound] = []
        # The first entry stands for the steps before the program, which have long finished.
        self.ends = [0.0]
        self.kernels = [0] * device.npu.kernels_in_flight  # indices in `ends`, the latest last
        self.dmas = [0] * device.npu.dmas_in_flight
        self.drains: dict[int, float] = {}  # by the last step before the NPU falls idle
        self.issued = 0.0
        self.held_by = Bound.COMMANDS
        self.wake, self.tail = Wake(), 0.0  # of the latest kernel
        self.sram_free = self.external_free = 0.0  # when a port could finish all its work so far
        self.dma_shares = (0.0, 0.0)  # of each port's time, that the latest DMA would use
        self.fetches: dict[int, tuple[float, float, float]] = {}

    def _issue(self, step: NpuStep | DmaStep) -> tuple[float, float]:
        """Fetches a step's commands and obeys its waits. Returns the fetch's use of each port."""
        fetch = self.fetches.get(step.command_bytes)
        if fetch is None:
            transfer, cycles = command_cost(self.device, step.command_bytes)
            busy = float(transfer.bus_cycles)
            fetch = (cycles, 0.0, busy) if transfer.port else (cycles, busy, 0.0)
            self.fetches[step.command_bytes] = fetch
        cycles, sram, external = fetch
        if sram:
            self.sram_free = max(self.sram_free, self.issued) + sram
        else:
            self.external_free = max(self.external_free, self.issued) + external
        self.issued += cycles
        if step.kernel_wait is not None and step.kernel_wait < len(self.kernels):
            self.issued = max(self.issued, self.ends[self.kernels[-1 - step.kernel_wait]])
        if step.dma_wait is not None and step.dma_wait < len(self.dmas):
            self._await_dma(self.dmas[-1 - step.dma_wait])
        return sram, external

    def _await_dma(self, index: int) -> None:
        if self.ends[index] > self.issued:
            self.issued, self.held_by = self.ends[index], Bound.DMA

    def _share_ports(self, start: float, end: float, sram: float, external: float) -> float:
        """Books the ports from `start`, and returns `end`, later if they are crowded."""
        if sram:
            self.sram_free = free = max(self.sram_free, start) + sram
            if free > end:
                end = max(end, min(free, start + 2 * sram))
        if external:
            self.external_free = free = max(self.external_free, start) + external
            if free > end:
                end = max(end, min(free, start + 2 * external))
        return end

    def kernel(self, step: NpuStep, cost: StepCost) -> None:
        pace, bound, _ = cost
        head, body, tail, sram, external = pace[:5]
        fetch = self._issue(step)
        ends, kernels = self.ends, self.kernels
        previous_end = ends[kernels[-1]]
        self.issued = max(self.issued, ends[kernels.pop(0)])
        before = self.wake
        if before.end != previous_end:  # a DMA has held it up since
            before = before._replace(end=previous_end)
        start = max(self.issued, *pace.start_limits(before, step.block_dependency))
        body_end = self._share_ports(start, start + head + body, sram, external)
        if ends[self.dmas[-1]] > start:
            self._delay_dmas(start, body_end, (sram + fetch[0], external + fetch[1]))
        self.bounds.append(self.held_by if start - previous_end > body else bound)
        self.held_by = Bound.COMMANDS
        kernels.append(len(ends))
        self.starts.append(start)
        end = max(body_end + tail, previous_end)
        self.wake, self.tail = pace.wake(end, body_end), tail
        ends.append(end)

    def _delay_dmas(self, start: float, end: float, used: tuple[float, float]) -> None:
        """Slows the DMAs in flight while a kernel runs that uses so much of each port."""
        length, speed = end - start, 1.0
        for cycles, share in zip(used, self.dma_shares, strict=True):
            if cycles and share:
                speed = min(speed, max(0.5, 1 - cycles / length) / share)
        if speed < 1:
            for index in self.dmas:
                remaining = max(0.0, self.ends[index] - start)
                self.ends[index] += min(length, remaining / speed) * (1 - speed)
        # What a port has left to carry once the kernel is over belongs to the DMAs.
        backlog, latest = max(self.sram_free, self.external_free), self.dmas[-1]
        if backlog > end:
            self.ends[latest] = max(self.ends[latest], backlog)

    def dma(self, step: DmaStep, cost: StepCost) -> None:
        latency, moving, _, sram, external = cost.pace[:5]
        self._issue(step)
        ends, latest = self.ends, self.dmas[-1]
        self._await_dma(self.dmas.pop(0))
        start = self.issued
        first_byte = max(start + latency, ends[latest])
        end = self._share_ports(first_byte - latency, first_byte + moving, sram, external)
        # What a port has left to carry once this transfer is over belongs to the running kernel.
        backlog = max(self.sram_free, self.external_free)
        if backlog > end and backlog > self.wake.body_end > start:
            self.wake = self.wake._replace(body_end=backlog)
            ends[self.kernels[-1]] = max(ends[self.kernels[-1]], backlog + self.tail)
        self.dma_shares = (sram / moving, external / moving) if moving else (0.0, 0.0)
        self.bounds.append(cost.bound)
        self.dmas.append(len(ends))
        self.starts.append(start)
        ends.append(end)

    def drain(self) -> int:
        """Waits until the NPU is idle."""
        idle = round(max(self.issued, self.ends[self.kernels[-1]], self.ends[self.dmas[-1]]))
        if self.starts:
            self.drains[len(self.starts) - 1] = idle
        return idle

    def cpu(self, step: CpuStep) -> None:
        start = self.drain()
        self.issued = start + step.cycles
        self.bounds.append(Bound.CPU)
        self.starts.append(start)
        self.ends.append(self.issued)


def time_program(program: Program, device: Device) -> Timeline:
    """A cycle is charged to the first kernel that ends after it, or else to the last DMA."""
    costs, rows = cost_steps(program, device)
    if any(buffer.copy_of == COMMANDS_BUFFER for buffer in program.buffers):
        device = replace(device, constant_bus=device.sram_bus)  # only commands are left to cost
    clock = _Clock(device)
    for step, row in zip(program.steps, rows, strict=True):
        if isinstance(step, NpuStep):
            clock.kernel(step, costs[row])
        elif isinstance(step, DmaStep):
            clock.dma(step, costs[row])
        else:
            clock.cpu(step)
    clock.drain()

    start, end = (np.rint(times).astype(np.int64) for times in (clock.starts, clock.ends[1:]))
    alone = np.array([cost.bound for cost in costs], object)
    is_dma, is_cpu = (alone == Bound.DMA)[rows], (alone == Bound.CPU)[rows]
    accounted = np.where(is_dma, 0, end)
    accounted[list(clock.drains)] = list(clock.drains.values())
    charged = np.where(is_cpu, 0, np.diff(np.maximum.accumulate(accounted), prepend=0))

    counts = np.array([cost.counts for cost in costs], np.int64).reshape(-1, len(Counts._fields))
    macs, ifm, ifm2, weights, written, *port_beats = counts[rows].T
    commands = np.array([getattr(step, "command_bytes", 0) for step in program.steps], np.int64)
    beats = np.sum(port_beats, axis=1).reshape(2, 2)
    beats[port_of(device, device.constant_bus), 0] += commands.sum() // device.npu.port_bytes
    return Timeline(
        start=start,
        end=end,
        charged=charged,
        bound=tuple(clock.bounds),
        macs=macs,
        ifm_bytes=ifm,
        ifm2_bytes=ifm2,
        weight_bytes=weights,
        write_bytes=written,
        command_bytes=commands,
        beats=beats,
        cycles=int(charged.sum()),
        cpu_cycles=int((end - start)[is_cpu].sum()),
    )
