"""When each step of a program runs. The rules are in `engine/src/program/timeline.hpp`."""

from dataclasses import dataclass

import numpy as np

from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.device.workload import device_handle
from cascader.engine.calling import call
from cascader.integers import Ints
from cascader.program.rows import rows_of
from cascader.program.step_costs import Bound
from cascader.program.steps import COMMANDS_BUFFER, CpuStep, Program

_COLUMNS = 15  # of the engine's `Moment`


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
    port_cycles: Ints  # for which each step occupies the SRAM port, and the external one
    beats: Ints  # in all, by port (SRAM, external) and direction (read, write)
    cycles: int  # the sum of `charged`
    cpu_cycles: int

    @property
    def read_bytes(self) -> Ints:
        return self.ifm_bytes + self.ifm2_bytes + self.weight_bytes + self.command_bytes


def time_program(program: Program, device: Device) -> Timeline:
    """A cycle is charged to the first kernel that ends after it, or else to the last DMA."""
    is_resident = any(buffer.copy_of == COMMANDS_BUFFER for buffer in program.buffers)
    home = Memory.SRAM if is_resident else Memory.FLASH
    table = call("timeline", bytes, device_handle(device), rows_of(program, device.npu), home)
    columns = np.frombuffer(table, np.int64).reshape(-1, _COLUMNS).T.copy()
    start, end, charged, bounds, sram, external, macs, ifm, ifm2, weights, written = columns[:-4]
    commands, cpu_cycles = np.zeros(len(start), np.int64), 0
    for position, step in enumerate(program.steps):
        if isinstance(step, CpuStep):
            read, written[position] = step.bytes_moved
            macs[position], ifm[position] = step.macs, sum(read)
            cpu_cycles += 0 if step.on_npu else step.cycles
        else:
            commands[position] = step.command_bytes
    beats = columns[-4:].sum(axis=1).reshape(2, 2)
    beats[int(device.bus(home) != device.sram_bus), 0] += commands.sum() // device.npu.port_bytes
    unlike = Bound.FLASH if device.constant_bus.name == "Dram" else Bound.DRAM
    named = [bound for bound in Bound if bound is not unlike]
    return Timeline(
        start=start,
        end=end,
        charged=charged,
        bound=tuple(map(named.__getitem__, bounds.tolist())),
        macs=macs,
        ifm_bytes=ifm,
        ifm2_bytes=ifm2,
        weight_bytes=weights,
        write_bytes=written,
        command_bytes=commands,
        port_cycles=np.stack([sram, external], axis=1),
        beats=beats,
        cycles=int(charged.sum()),
        cpu_cycles=cpu_cycles,
    )
