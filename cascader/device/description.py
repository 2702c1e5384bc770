"""An NPU and the memories around it, as plain values. A plan file carries one whole."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from cascader.device.families import FAMILIES, Capability, Family, Traits
from cascader.device.memory import Memory
from cascader.device.timing import SeparateRams, SharedBanks, Timing
from cascader.operators.geometry import Shape

# The upper bounds are far above any real system, and keep 64-bit arithmetic on them exact.
Count = Annotated[int, Meta(ge=1, le=1 << 16)]
CountOrZero = Annotated[int, Meta(ge=0, le=1 << 20)]
Hertz = Annotated[float, Meta(ge=1e3, le=1e11)]
Capacity = Annotated[int, Meta(ge=0, le=1 << 40)]
RelativeError = Annotated[float, Meta(ge=0, le=1000)]
_MOST_BLOCK_EXTENT = 1024  # the legal blocks are kept in a table, by height and depth

# At the NPU's clock, until a board is measured: the driver resets the NPU, sets its registers and
# takes an interrupt.
ASSUMED_CALL_CYCLES = 2000


Port = Literal["axi0", "axi1"]


class Description(Struct, frozen=True, forbid_unknown_fields=True, kw_only=True, cache_hash=True):
    """An immutable part of a device description."""


class Runtime(StrEnum):
    """What runs a compiled .tflite on a board."""

    TFLITE_MICRO = "tflite-micro"
    NXP_DELEGATE = "nxp-delegate"  # LiteRT under Linux, with NXP's Ethos-U delegate
    DIRECT_DRIVE = "direct-drive"  # Linux drives the NPU itself, and takes only packed operands


class Npu(Description, frozen=True, kw_only=True):
    name: str
    family: Family
    macs_per_cycle: Count  # of all cores together
    cores: Annotated[int, Meta(ge=1, le=2)]
    port_bytes: Count  # the width of one AXI port
    default_system_config: str
    default_memory_mode: str
    micro_blocks: Annotated[tuple[Shape, ...], Meta(min_length=1)]  # of the output
    max_block: Shape
    dmas_in_flight: Count
    kernels_in_flight: Count
    max_block_dependency: CountOrZero
    storage: SharedBanks | SeparateRams
    timing: Timing
    wrong_combinations: tuple[str, ...] = ()  # they failed on this board, and are never used

    def __post_init__(self) -> None:
        if max(self.max_block) > _MOST_BLOCK_EXTENT:
            raise ValueError(f"`max_block` exceeds {_MOST_BLOCK_EXTENT} along an axis")
        for block in self.micro_blocks:
            if not all(0 < own <= most for own, most in zip(block, self.max_block, strict=True)):
                raise ValueError(f"micro-block {list(block)} is empty or exceeds `max_block`")
            if self.traits.chooses_micro_block and block.depth % 8:  # its weights come in eights
                raise ValueError(f"the depth of micro-block {list(block)} is no multiple of 8")
        if not isinstance(self.storage, self.traits.storage):
            raise ValueError(f"`storage` is not of the kind that a {self.family} has")

    @property
    def traits(self) -> Traits:
        return FAMILIES[self.family]

    def can(self, capability: Capability) -> bool:
        return capability in self.traits.capabilities


class Bus(Description, frozen=True, kw_only=True):
    """A physical memory as the NPU sees it. Cycles are the NPU's."""

    name: str
    bytes_per_cycle: Annotated[float, Meta(ge=1e-4)]
    burst_bytes: Count
    read_latency_cycles: CountOrZero
    write_latency_cycles: CountOrZero
    max_reads: Count  # outstanding transfers, over all its ports
    max_writes: CountOrZero  # 0 on a read-only memory


class Margin(Description, frozen=True, kw_only=True):
    """How far a calibrated board's estimates were from measurements that it was not fitted to."""

    mean_error: RelativeError
    worst_error: RelativeError
    measurements: Count


class Ports(Description, frozen=True, kw_only=True):
    """Which of the NPU's two ports reaches each memory."""

    constants: Port
    arena: Port
    cache: Port


class Device(Description, frozen=True, kw_only=True):
    npu: Npu
    clock_hz: Hertz
    system_config: str
    memory_mode: str
    sram_bus: Bus
    constant_bus: Bus  # equal to `sram_bus` when there is only SRAM
    arena_bus: Bus  # equal to `sram_bus` unless SRAM is dedicated
    board: str | None = None
    sram_bytes: Capacity | None = None  # the budget that applies when the user gives none
    notes: tuple[str, ...] = ()  # warnings that the report must state
    runtime: Runtime = Runtime.TFLITE_MICRO
    # The memories' whole sizes, where they are known. They are limits unless the user gives others.
    sram_size_bytes: Capacity | None = None
    flash_size_bytes: Capacity | None = None  # None too if the constants are in SRAM
    call_cycles: CountOrZero = ASSUMED_CALL_CYCLES  # that one call of the driver adds
    margin: Margin | None = None  # only a calibrated board has one
    ports: Ports | None = None  # None: the SRAM is on AXI0, and any other memory on AXI1

    @property
    def name(self) -> str:
        return self.npu.name

    @property
    def dedicated_sram(self) -> bool:
        return self.arena_bus != self.sram_bus

    @property
    def constants_in_sram(self) -> bool:
        return self.constant_bus == self.sram_bus

    @property
    def arena(self) -> Memory:
        """Where the runtime keeps the model's inputs and outputs and the CPU's tensors."""
        return Memory.DRAM if self.dedicated_sram else Memory.SRAM

    def seconds(self, cycles: int) -> float:
        return cycles / self.clock_hz

    def cycles_in(self, seconds: float) -> int:
        """Whole ones, whatever the last bits of the product."""
        return int(round(seconds * self.clock_hz, 6))

    def bus(self, memory: Memory) -> Bus:
        if memory is Memory.SRAM:
            return self.sram_bus
        return self.constant_bus if memory is Memory.FLASH else self.arena_bus
