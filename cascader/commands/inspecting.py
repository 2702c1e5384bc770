"""What a model that is already compiled takes: SRAM, flash, cycles and traffic."""

from collections import Counter
from typing import Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cascader.checker.liveness import FullestMoment, fullest_moment
from cascader.commands.vela.arguments import request_of
from cascader.containers.compiled import CompiledModel
from cascader.containers.formats import CONTAINERS, container_of
from cascader.containers.tflite.needs import needs_of_file
from cascader.containers.usual import scratch_bytes
from cascader.device.config import DeviceChoice
from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.errors import InputError
from cascader.judgement import total_sram_bytes
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.operators.geometry import Shape, Window
from cascader.operators.npu import Kind
from cascader.operators.rows import PAUSE
from cascader.program.nesting import has_constructs
from cascader.program.paths import UNBOUNDED, has_loops, time_longest_path
from cascader.program.step_costs import Bound
from cascader.program.steps import CpuStep, NpuStep
from cascader.program.timeline import Timeline

_UNPLACED = (
    "The file's OfflineMemoryAllocation metadata is missing or stale, so TFLite Micro will refuse"
    " it. Remove that metadata from the original model, and compile it again."
)
_LOOPS = "The commands have a loop, and do not state its rounds. The cycles count one round."
_SUBGRAPHS = "The cycles count one round of each WHILE, and both arms of each IF."
_COMPILE_AGAIN = "The driver refuses commands for another NPU: compile the original model again."


class Totals(Struct, frozen=True):
    """The keys mean what they mean in a plan's summary."""

    sram_bytes: int
    flash_bytes: int
    cycles: int
    cpu_cycles: int  # always 0: a compiled model does not say enough to time the CPU
    macs: int
    read_bytes: int
    write_bytes: int
    dram_bytes: int
    io_bytes: int
    command_bytes: int
    untimed_operators: tuple[str, ...]
    arena_bytes: int = 0
    stored_bytes: int | None = None
    total_sram_bytes: int = 0

    @property
    def path_cycles(self) -> None:
        """A compiled model does not say how many rounds a loop has."""

    @property
    def latency_cycles(self) -> int:
        return self.cycles + self.cpu_cycles


class Beats(Struct, frozen=True):
    """What the NPU's performance counters would count on its two ports."""

    sram_read: int
    sram_write: int
    external_read: int
    external_write: int


class TimedOperation(Struct, frozen=True):
    step: int  # its place in the command stream, DMAs and CPU operators included
    kind: Kind
    window: Window
    ifm: Shape
    ofm: Shape
    block: Shape
    cycles: int  # with the stalls before it
    bound: Bound
    macs: int
    read_bytes: int
    write_bytes: int


class Inspection(Struct, frozen=True, kw_only=True):
    format: Literal["cascader-inspection"] = "cascader-inspection"
    version: int = 1
    compiler: str
    device: Device
    summary: Totals
    beats: Beats
    cycles_by_bound: dict[Bound, int]  # the largest first
    cpu_operators: tuple[str, ...]
    operations: tuple[TimedOperation, ...]
    peak: FullestMoment | None = None  # of the SRAM, if it was asked for
    obstacles: tuple[str, ...] = ()  # what keeps it from running
    warnings: tuple[str, ...] = ()


def device_for(model: CompiledModel, setup: DeviceChoice) -> Device:
    """The NPU and the place of the arena come from the file, and the rest from the flags."""
    setup = _as_stated(model, setup)
    try:
        device = setup.device(setup.name or model.npu)
        if device.dedicated_sram != model.dedicated_sram and not setup.memory_mode:
            mode = "Dedicated_Sram" if model.dedicated_sram else "Shared_Sram"
            device = setup._replace(memory_mode=mode).device(setup.name or model.npu)
    except InputError as error:
        advice = f" {_COMPILE_AGAIN}" if setup.board else ""
        raise InputError(
            f"{error} (The model is compiled for {_target(model)}.){advice}"
        ) from error
    if device.dedicated_sram != model.dedicated_sram:
        raise InputError(
            f"The model is compiled for {_target(model)}, which the memory mode"
            f" {device.memory_mode} contradicts. Give the mode that it was compiled for."
        )
    # A default memory mode's size of SRAM says nothing of the system that the file was made for.
    is_assumed = not (setup.memory_mode or setup.board or setup.config)
    return replace(device, sram_bytes=None) if is_assumed else device


def _as_stated(model: CompiledModel, setup: DeviceChoice) -> DeviceChoice:
    """A .pte names its system and its memory mode, which hold where the flags name none."""
    request = request_of([*model.vela_flags, "model.tosa"])
    if not (model.vela_flags and request) or (setup.system_config and setup.memory_mode):
        return setup
    stated = request.flags
    setup = setup._replace(memory_mode=setup.memory_mode or stated.memory_mode)
    if setup.board:
        return setup
    system_config = setup.system_config or stated.system_config
    setup = setup._replace(system_config=system_config, config=setup.config or (*stated.config,))
    try:
        setup.device(model.npu)
    except InputError as error:
        raise InputError(
            f"The file's own settings cannot be followed: {error} Give --config or --board, or both"
            " --system-config and --memory-mode."
        ) from None
    return setup


def _target(model: CompiledModel) -> str:
    return f"{model.npu} with {'dedicated' if model.dedicated_sram else 'shared'} SRAM"


def inspect_compiled(
    model: CompiledModel, device: Device, *, peak: bool = False, own_kernels: tuple[str, ...] = ()
) -> Inspection:
    """`device` must have the NPU that the model was compiled for."""
    if model.npu != f"ethos-{device.npu.family}-{device.npu.macs_per_cycle}":
        raise InputError(
            f"The model is compiled for {model.npu}, not for {device.name}. {_COMPILE_AGAIN}"
        )
    program = model.program
    timeline = time_longest_path(program, device)
    by_bound: Counter[Bound] = Counter()
    for bound, cycles in zip(timeline.bound, timeline.charged.tolist(), strict=True):
        by_bound[bound] += cycles
    ops = [step.op for step in program.steps if isinstance(step, CpuStep) and step.op != PAUSE]
    on_cpu = (*(op for op in ops if op not in INNER_JUNCTION_OPS), *model.outside_operators)
    flow = [_LOOPS] * has_loops(program) + [_SUBGRAPHS] * has_constructs(program.steps)
    sram_bytes = program.extent_bytes(Memory.SRAM)
    flash_bytes = program.extent_bytes(Memory.FLASH) + model.command_bytes
    needs = _needs(model, device, own_kernels)
    stored_bytes = needs.stored_bytes or flash_bytes
    return Inspection(
        compiler=model.description,
        device=device,
        summary=Totals(
            sram_bytes=sram_bytes,
            flash_bytes=flash_bytes,
            cycles=timeline.cycles,
            cpu_cycles=timeline.cpu_cycles,
            macs=int(timeline.macs.sum()),
            read_bytes=int(timeline.read_bytes.sum()),
            write_bytes=int(timeline.write_bytes.sum()),
            dram_bytes=program.extent_bytes(Memory.DRAM),
            io_bytes=program.extent_bytes(Memory.IO),
            command_bytes=model.command_bytes,
            untimed_operators=(*dict.fromkeys(on_cpu), *[UNBOUNDED] * has_loops(program)),
            arena_bytes=needs.arena_bytes,
            stored_bytes=needs.stored_bytes,
            total_sram_bytes=total_sram_bytes(device, sram_bytes, needs.arena_bytes, stored_bytes),
        ),
        beats=Beats(*timeline.beats.ravel().tolist()),
        cycles_by_bound=dict((+by_bound).most_common()),
        cpu_operators=on_cpu,
        operations=_operations(model, timeline),
        peak=fullest_moment(model) if peak else None,
        obstacles=needs.obstacles,
        warnings=(*device.notes, *needs.warnings, *flow),
    )


class _FileNeeds(NamedTuple):
    arena_bytes: int
    stored_bytes: int | None  # if the firmware stores the file as it is
    obstacles: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


def _needs(model: CompiledModel, device: Device, own_kernels: tuple[str, ...]) -> _FileNeeds:
    arena_bytes = model.arena_bytes or scratch_bytes(model.program, device)
    if container_of(model.data) is CONTAINERS["tflite"]:
        if not model.is_placed:
            return _FileNeeds(arena_bytes, len(model.data), (_UNPLACED,))
        found = needs_of_file(model.data, device, own_kernels)
        return _FileNeeds(found.arena.total_bytes, len(model.data), found.obstacles, found.warnings)
    return _FileNeeds(arena_bytes, model.stored_bytes)


def _operations(model: CompiledModel, timeline: Timeline) -> tuple[TimedOperation, ...]:
    read_bytes = timeline.read_bytes
    return tuple(
        TimedOperation(
            index,
            step.operation.kind,
            step.operation.window,
            step.ifm.shape,
            step.ofm.shape,
            step.block,
            int(timeline.charged[index]),
            timeline.bound[index],
            int(timeline.macs[index]),
            int(read_bytes[index]),
            int(timeline.write_bytes[index]),
        )
        for index, step in enumerate(model.program.steps)
        if isinstance(step, NpuStep)
    )
