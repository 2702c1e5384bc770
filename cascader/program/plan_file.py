"""The plan, which is also the plan file, key for key."""

from typing import Final, Literal

from msgspec import Struct
from msgspec.structs import astuple

from cascader.device.description import Device
from cascader.operators.dropped import DroppedChannels
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.operators.geometry import Shape
from cascader.operators.rows import ROW_OPS
from cascader.options import ReadOptions, SearchOptions
from cascader.program.graph_record import GraphRecord
from cascader.program.steps import COMMANDS_BUFFER, Buffer, Holding, Program, Step

FORMAT: Final = "cascader-plan"
VERSION = 3


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """A part of the plan file whose every key is always written."""


class ModelEntry(Entry, frozen=True):
    name: str
    sha256: str | None  # None for a graph that was built in Python
    options: ReadOptions
    inputs: tuple[int, ...]  # tensor ids
    outputs: tuple[int, ...]
    notes: tuple[str, ...]
    constants_sha256: str | None = None
    dropped: tuple[DroppedChannels, ...] = ()  # by layer: what could not matter


class Summary(Entry, frozen=True):
    sram_bytes: int
    flash_bytes: int
    cycles: int
    cpu_cycles: int
    macs: int
    read_bytes: int
    write_bytes: int
    dram_bytes: int
    io_bytes: int
    command_bytes: int
    encoded_weight_bytes: int  # without scales and biases; shared weights count once
    # What the firmware must hand to TFLite Micro, with everything included. 0 in older plans.
    arena_bytes: int = 0
    kept_bytes: int = 0  # at the start of generated C's arena: state and resident weights
    driver_calls: int = 0  # in one inference, if the plan's options need generated C
    untimed_operators: tuple[str, ...] = ()  # such as WHILE, whose time `cpu_cycles` cannot tell
    stored_bytes: int | None = None  # of the compiled file; None if no verdict depended on it
    total_sram_bytes: int = 0  # all that the firmware must provide, which `--sram` limits
    longest_call_cycles: int = 0  # of the driver, with the device's `call_cycles`
    # The other cycles count each block of a loop or a condition once. These are the NPU's and the
    # CPU's together, with the longer arms and all the rounds that are known.
    path_cycles: int | None = None

    @property
    def latency_cycles(self) -> int:
        return self.cycles + self.cpu_cycles if self.path_cycles is None else self.path_cycles


class ArenaParts(Entry, frozen=True):
    """They add up to `Summary.arena_bytes`."""

    plan_bytes: int  # the summary's `sram_bytes`, or with dedicated SRAM its `dram_bytes`
    fast_memory_bytes: int  # the fast memory's tensor lies over the plan, and reaches this far past
    io_bytes: int  # inputs and outputs that are held apart from the plan
    cpu_bytes: int  # the scratch of CPU kernels, and the tensors of other subgraphs
    variable_bytes: int  # resource variables
    record_bytes: int  # the interpreter's own

    @property
    def total_bytes(self) -> int:
        return sum(astuple(self))


class RuntimeNeeds(Entry, frozen=True):
    """What TFLite Micro needs to run a plan. Operators have their names in TFLite."""

    arena: ArenaParts
    operators: tuple[str, ...]  # to register, from every subgraph
    resource_variables: int
    uncounted: tuple[str, ...]  # operators whose kernels may take more of the arena
    fixed_io: tuple[int, ...]  # tensors held apart that cannot have a region of their own
    warnings: tuple[str, ...]  # what may keep the compiled model from running
    obstacles: tuple[str, ...] = ()  # what does keep it from running, each with its remedy


class Point(Entry, frozen=True):
    sram_bytes: int
    cycles: int


class FrontierPoint(Point, frozen=True):
    flash_bytes: int | None = None  # None in a file of version 1
    cpu_cycles: int = 0  # which differ from plan to plan where a Part off the NPU is striped
    total_sram_bytes: int = 0  # as in the summary


class TensorEntry(Entry, frozen=True):
    id: int
    name: str
    shape: tuple[int, ...]
    dtype: str
    is_constant: bool
    compression_ratio: float
    view_of: int | None


class PartEntry(Entry, frozen=True):
    id: int
    name: str
    layer: str
    op: str
    target: Literal["npu", "cpu", "inline"]
    reason: str | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    cycles: int
    macs: int
    read_bytes: tuple[int, ...]  # per input
    write_bytes: int
    command_bytes: int  # read too, beside `read_bytes`
    stripe: Shape | None
    block: Shape | None
    mode: Holding | None  # of its output's buffer
    weights: Literal["streamed", "resident", "sliced", "kept"] | None
    bound: str | None  # what limits its speed


class CascadeEntry(Entry, frozen=True):
    """A run of Parts that execute interleaved. A Part on its own is a run of one."""

    parts: tuple[int, ...]
    sram_bytes: int  # in use while it runs, less weights fetched ahead for later cascades
    cycles: int
    mode: Holding
    buffers: tuple[int, ...]  # those behind `sram_bytes`
    overlap_bytes: int  # of output placed over input rows that are already dead
    ends_because: str
    rolling: Point | None  # the search's estimates for the same Parts and stripe in each mode
    recompute: Point | None


class Plan(Entry, frozen=True, kw_only=True):
    format: Literal["cascader-plan"]
    version: int
    model: ModelEntry
    device: Device
    search: SearchOptions
    summary: Summary
    lower_bound: Point  # no schedule of these Parts needs fewer bytes, and none fewer cycles
    frontier: tuple[FrontierPoint, ...]
    tensors: tuple[TensorEntry, ...]
    parts: tuple[PartEntry, ...]
    cascades: tuple[CascadeEntry, ...]
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]
    runtime: RuntimeNeeds | None = None  # None in older plans
    unproven: tuple[str, ...] = ()  # what --allow-unproven admitted
    graph: GraphRecord | None = None  # None until `migrations` has completed an older file

    @property
    def fallbacks(self) -> list[PartEntry]:
        """The model's own operators on the CPU."""
        ours = INNER_JUNCTION_OPS.union(ROW_OPS)
        return [part for part in self.parts if part.target == "cpu" and part.op not in ours]

    @property
    def is_streamed(self) -> bool:
        return any(part.op in ROW_OPS for part in self.parts)

    @property
    def most_call_cycles(self) -> int | None:
        seconds = self.search.max_call_seconds
        return None if seconds is None else self.device.cycles_in(seconds)

    @property
    def has_overlong_call(self) -> bool:
        most = self.most_call_cycles
        return most is not None and self.summary.longest_call_cycles > most

    @property
    def has_resident_commands(self) -> bool:
        return any(buffer.copy_of == COMMANDS_BUFFER for buffer in self.buffers)

    @property
    def point(self) -> FrontierPoint:
        own = self.summary
        return FrontierPoint(
            own.sram_bytes, own.cycles, own.flash_bytes, own.cpu_cycles, own.total_sram_bytes
        )

    @property
    def obstacles(self) -> tuple[str, ...]:
        return self.runtime.obstacles if self.runtime else ()

    @property
    def warnings(self) -> tuple[str, ...]:
        of_runtime = self.runtime.warnings if self.runtime else ()
        return (*self.device.notes, *self.model.notes, *of_runtime)

    @property
    def program(self) -> Program:
        return Program(self.buffers, self.steps)

    @property
    def must_be_proven(self) -> bool:
        """Whether it was made to keep within what Arm's compilers emit."""
        return not (self.model.options.allow_unproven or self.search.allow_unproven)
