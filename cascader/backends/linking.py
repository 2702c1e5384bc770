"""From a planned program to what the driver is given: payloads, constants and addresses.

Each run of NPU steps between two CPU steps becomes one call of the driver. No file format is known
here: a container packs the result.
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.branching import has_choices, with_branches
from cascader.backends.calls import (
    NpuRun,
    npu_reads,
    packed_offsets,
    packed_runs,
    shared_homes,
    split_runs,
)
from cascader.backends.emission import UnencodableError, generate_payload
from cascader.backends.looping import with_loops
from cascader.backends.payload import SecondFormat
from cascader.backends.regions import (
    FIRST_TENSOR_REGION,
    INPUT_REGION,
    OUTPUT_REGION,
    REGIONS,
    region_of,
)
from cascader.backends.safety import with_safe_waits
from cascader.backends.shared_weights import with_shared_weights
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Memory
from cascader.device.weights import encode_slice
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import EthosuPart
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.options import SearchOptions
from cascader.program.steps import Buffer, CpuStep, Program

_USUAL = SearchOptions()


class DriverCall(NamedTuple):
    """The base addresses are the constants, the arena, the fast memory, the inputs, the outputs.

    The commands reach an input or output through its own address only if its home is `Memory.IO`.
    If operands are packed, the inputs share one address, and the outputs another.
    """

    payload: bytes
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    places: Mapping[Tensor, tuple[int, int]]  # the region and address of each operand held apart


class Executable(NamedTuple):
    graph: CascaderGraph
    program: Program
    device: Device
    constants: bytes  # what the NPU reads of flash
    calls: tuple[DriverCall | CpuStep, ...]  # in the order in which they run
    homes: Mapping[Tensor, Buffer]  # of inputs, outputs, state and the CPU operators' operands


def link(
    graph: CascaderGraph,
    program: Program,
    device: Device,
    earlier: bytes = b"",
    options: SearchOptions = _USUAL,
) -> Executable:
    """Every constant must have values. `options` are the plan's, for the format of its payloads.

    The constants begin with `earlier`, which are other models', and repeat none of those.
    """
    program = with_safe_waits(program, device.npu)  # which a stored plan may lack
    program, constants = _gather_constants(graph, program, device, earlier)
    homes = shared_homes(graph, program)
    second = _second_format(program, device, options)
    is_packed = options.packs_operands
    calls = tuple(
        run if isinstance(run, CpuStep) else _call(graph, program, device, homes, run, second)
        for run in (packed_runs(graph, program, homes) if is_packed else split_runs(program, homes))
    )
    return Executable(graph, program, device, constants, calls, homes)


def empty_payload(program: Program, device: Device, options: SearchOptions) -> bytes:
    """Commands that only stop."""
    return generate_payload((), device.npu, {}, _second_format(program, device, options))


def _second_format(program: Program, device: Device, options: SearchOptions) -> SecondFormat | None:
    if options.cop_format == "COP1":
        return None
    return SecondFormat(options.packs_operands, program.extent_bytes(Memory.SRAM))


def constant_bytes(tensor: Tensor) -> bytes:
    assert tensor.values is not None
    return tensor.values.astype(tensor.dtype).tobytes()


def _gather_constants(
    graph: CascaderGraph, program: Program, device: Device, earlier: bytes
) -> tuple[Program, bytes]:
    """The constants that the NPU reads, and the program with no gaps left for the CPU's."""
    program, scales = with_shared_weights(program, partial(_contents, graph, device=device))
    read = {buffer for step in program.steps for buffer in npu_reads(step)}
    read |= {buffer.copy_of for buffer in program.buffers if buffer.copy_of is not None}
    homes = [b for b in program.buffers if b.memory is Memory.FLASH and b.id in read]
    buffers, image = list(program.buffers), bytearray(earlier)
    offsets: dict[tuple[int, int], int] = {}  # equal constants share a place
    for home in sorted(homes, key=lambda home: home.offset):
        if (place := (home.offset, home.size)) not in offsets:
            data = scales.get(home.id) or _contents(graph, home, device)
            if len(data) > home.size:
                raise InputError(f"Buffer {home.id} of the plan is too small for its constant.")
            data = data.ljust(home.size, b"\0")
            offsets[place] = earlier.find(data)
            if offsets[place] % ALIGNMENT:  # as -1 is too
                offsets[place] = round_up(len(image), ALIGNMENT)
                image += bytes(offsets[place] - len(image)) + data
        buffers[home.id] = replace(home, offset=offsets[place])
    return program._replace(buffers=tuple(buffers)), bytes(image)


def _contents(graph: CascaderGraph, home: Buffer, device: Device) -> bytes:
    if encoding := home.encoding:
        part = graph.part_order[encoding.part]
        assert isinstance(part, EthosuPart) and part.task.filter
        channels = encoding.channel_start, encoding.channel_stop
        order = encoding.block_depth, encoding.dataflow
        try:
            return encode_slice(device, part.task.filter, part.task.operation, *channels, *order)
        except OverflowError as error:
            raise InputError(f"Part {part.name} cannot be compiled: {error}.") from None
    assert home.tensor is not None
    return constant_bytes(graph.tensor_order[home.tensor])


def _call(
    graph: CascaderGraph,
    program: Program,
    device: Device,
    homes: Mapping[Tensor, Buffer],
    run: NpuRun,
    second: SecondFormat | None,
) -> DriverCall:
    operands = _operand_places(run, is_packed=bool(second and second.packed_operands))
    apart = {t: place for t, place in operands.items() if homes[t].memory is Memory.IO}
    places = {homes[tensor].id: place for tensor, place in apart.items()}
    for buffer in run.buffers:
        home = program.buffers[buffer]
        if (region := region_of(device, home)) is not None:
            places[buffer] = region, home.offset
    if any(region >= REGIONS for region, _ in places.values()):
        raise InputError(
            "With --separate-io-regions each input and output takes one of the NPU's "
            f"{REGIONS - FIRST_TENSOR_REGION} spare regions, and this model needs more. "
            "Compile without that flag."
        )
    steps = [step for step in run.steps if not isinstance(step, CpuStep)]
    if len(steps) < len(run.steps) or has_choices(steps):
        kept = {home.id for home in homes.values()}
        finish = partial(with_branches, program=program, device=device, kept=kept)
        steps = with_loops(run.steps, device, finish)
    try:
        payload = generate_payload(steps, device.npu, places, second)
    except UnencodableError as error:
        part = error.step.part
        name = "A transfer" if part is None else f"Part {graph.part_order[part].name}"
        raise InputError(f"{name} cannot be compiled: {error}.") from None
    return DriverCall(payload, run.inputs, run.outputs, apart)


def _operand_places(run: NpuRun, is_packed: bool) -> dict[Tensor, tuple[int, int]]:
    if not is_packed:
        return {t: (n, 0) for n, t in enumerate((*run.inputs, *run.outputs), FIRST_TENSOR_REGION)}
    sides = (INPUT_REGION, run.inputs), (OUTPUT_REGION, run.outputs)
    return {t: (region, at) for region, side in sides for t, at in packed_offsets(side).items()}
