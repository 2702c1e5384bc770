"""The memories around an NPU and what each holds, before an NPU is chosen.

The terms are Vela's: a *system config* puts a memory on each of two AXI ports, and a *memory mode*
says which port serves the constants, the arena and the NPU's cache.
"""

from enum import StrEnum
from typing import Annotated

from msgspec import Meta, field

from cascader.device.description import (
    ASSUMED_CALL_CYCLES,
    Bus,
    Capacity,
    Count,
    CountOrZero,
    Description,
    Hertz,
    Margin,
    Npu,
    Port,
    Runtime,
)


class MemoryKind(StrEnum):
    SRAM = "Sram"
    DRAM = "Dram"
    ON_CHIP_FLASH = "OnChipFlash"
    OFF_CHIP_FLASH = "OffChipFlash"


# Reads and writes outstanding, as in Arm's reference systems. Few vendors' files state them.
_USUAL_OUTSTANDING = {
    MemoryKind.SRAM: (8, 8),
    MemoryKind.DRAM: (24, 12),
    MemoryKind.ON_CHIP_FLASH: (8, 0),
    MemoryKind.OFF_CHIP_FLASH: (2, 0),
}


class PortMemory(Description, frozen=True, kw_only=True):
    """The memory on one AXI port. Defaults are those of Vela's compiler core."""

    kind: MemoryKind
    clock_scale: Annotated[float, Meta(ge=1e-4, le=16)] = 1.0  # of the port's full bandwidth
    ports: Annotated[int, Meta(ge=1, le=16)] = 1
    burst_bytes: Count = 64
    read_latency_cycles: CountOrZero = 1
    write_latency_cycles: CountOrZero = 1
    max_reads: Count | None = None  # outstanding, on each port
    max_writes: CountOrZero | None = None
    size_bytes: Capacity | None = None  # of the largest piece that is contiguous

    def seen_from(self, npu: Npu) -> Bus:
        usual_reads, usual_writes = _USUAL_OUTSTANDING[self.kind]
        return Bus(
            name=self.kind.value,
            bytes_per_cycle=npu.port_bytes * self.ports * self.clock_scale,
            burst_bytes=self.burst_bytes,
            read_latency_cycles=self.read_latency_cycles,
            write_latency_cycles=self.write_latency_cycles,
            max_reads=self.ports * (self.max_reads or usual_reads),
            max_writes=self.ports * (self.max_writes or usual_writes),
        )


class SystemConfig(Description, frozen=True, kw_only=True):
    clock_hz: Hertz
    axi0: PortMemory
    axi1: PortMemory
    call_cycles: CountOrZero = ASSUMED_CALL_CYCLES  # that one call of the driver adds

    def on(self, port: Port) -> PortMemory:
        return self.axi0 if port == "axi0" else self.axi1


class MemoryMode(Description, frozen=True, kw_only=True):
    constants: Port
    arena: Port
    cache: Port
    sram_bytes: Capacity | None = None


class Systems(Description, frozen=True, kw_only=True):
    """What a configuration file offers."""

    system_configs: dict[str, SystemConfig] = field(default_factory=dict)
    memory_modes: dict[str, MemoryMode] = field(default_factory=dict)


class Fitting(Description, frozen=True, kw_only=True):
    """How a board runs one NPU unless it is told otherwise."""

    system_config: str
    memory_mode: str
    margin: Margin | None = None  # as measured in that system config and memory mode
    wrong_combinations: tuple[str, ...] = ()


class Board(Systems, frozen=True, kw_only=True):
    """A chip or a platform: its NPUs and the systems that it can be set up as."""

    name: str
    title: str = ""
    sources: tuple[str, ...] = ()
    npus: Annotated[dict[str, Fitting], Meta(min_length=1)]  # the first is the default
    sram_bytes: Capacity | None = None  # what the application leaves for the model
    runtime: Runtime = Runtime.TFLITE_MICRO
