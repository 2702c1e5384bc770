"""One call of the driver with all that it needs, which is what a raw container holds."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cascader.backends.backend import backend_of, regions_used
from cascader.backends.footprints import whole
from cascader.backends.linking import DriverCall, link
from cascader.backends.payload import read_payload
from cascader.backends.regions import (
    ARENA_REGION,
    CONSTANT_REGION,
    FAST_REGION,
    FIRST_TENSOR_REGION,
    REGIONS,
)
from cascader.containers.compiled import MEMORIES, CompiledModel, CompiledOperator, PlacedTensor
from cascader.containers.usual import scratch_bytes
from cascader.device.memory import ALIGNMENT, Layout, Memory
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.operators.layers import Quantization
from cascader.program.plan_file import Plan
from cascader.program.steps import Buffer, DmaStep, Holding, NpuStep, Program, Span, Step

RANK = 6  # of every shape, with leading ones

_FLASH, _SRAM, _DRAM, _IO = map(MEMORIES.index, (Memory.FLASH, Memory.SRAM, Memory.DRAM, Memory.IO))


class RawTensor(NamedTuple):
    shape: tuple[int, ...]
    element_bytes: int
    offset: int
    region: int
    quantization: Quantization | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.element_bytes


class RawCall(NamedTuple):
    payload: bytes
    constants: bytes
    arena_bytes: int
    fast_bytes: int | None  # None where the container does not say
    inputs: Sequence[RawTensor]
    outputs: Sequence[RawTensor]
    variables: Sequence[RawTensor] = ()

    @property
    def stored_bytes(self) -> int:
        return len(self.payload) + len(self.constants)


def call_of(graph: CascaderGraph, plan: Plan) -> RawCall:
    """No operator may be on the CPU, and every constant must have values."""
    program, device = plan.program, plan.device
    executable = link(graph, program, device, options=plan.search)
    [call] = executable.calls
    assert isinstance(call, DriverCall)

    def placed(tensor: Tensor) -> RawTensor:
        home = executable.homes.get(tensor)
        if home is None or (home.memory is Memory.IO and tensor not in call.places):
            raise InputError(
                f"The NPU never touches tensor {tensor.name!r}, so raw output has no place for it. "
                "Remove it from the model's inputs and outputs."
            )
        region, offset = call.places.get(tensor, (ARENA_REGION, home.offset))
        leading, rest = tensor.shape[: 1 - RANK], tensor.shape[1 - RANK :]
        shape = (math.prod(leading), *(1,) * (RANK - 1 - len(rest)), *rest)
        return RawTensor(shape, tensor.element_bytes, offset, region, tensor.quantization)

    variables = [tensor for tensor in executable.homes if tensor.is_variable]
    return RawCall(
        call.payload,
        executable.constants,
        scratch_bytes(program, device),
        program.extent_bytes(Memory.SRAM) if device.dedicated_sram else 0,
        *([*map(placed, side)] for side in (graph.input_tensors, graph.output_tensors, variables)),
    )


def compiled_of(calls: Sequence[RawCall], description: str, data: bytes) -> CompiledModel:
    """Calls run one after another, each with a new arena. The ends are the first and the last's."""
    reader = _CallReader(any(map(_uses_fast_memory, calls)))
    operators = tuple(map(reader.read, calls))
    names = sorted({read_payload(call.payload).npu for call in calls})
    if len(names) > 1:
        raise InputError(f"it mixes commands for {' and '.join(names)}")
    buffers = tuple(
        Buffer(index, None, memory, 0, reader.sizes[index], Holding.WHOLE, Layout.NHWC)
        for index, memory in enumerate(MEMORIES)
    )
    return CompiledModel(
        npu=names[0],
        program=Program(buffers, tuple(reader.steps)),
        flash=bytes(reader.flash),
        tensors=tuple(reader.tensors),
        operators=operators,
        inputs=operators[0].inputs,
        outputs=operators[-1].outputs,
        dedicated_sram=reader.arena == _DRAM,
        is_placed=True,
        description=description,
        data=data,
        is_typed=False,
        stored_bytes=sum(call.stored_bytes for call in calls),
        packed_operands=read_payload(calls[0].payload).packed_operands,
    )


def _uses_fast_memory(call: RawCall) -> bool:
    """Without dedicated SRAM, Vela still gives that region a size."""
    return FAST_REGION in regions_used(read_payload(call.payload))


class _CallReader:
    def __init__(self, has_fast_memory: bool) -> None:
        self.arena = _DRAM if has_fast_memory else _SRAM
        self.sizes = [0] * len(MEMORIES)
        self.flash = bytearray()
        self.tensors: list[PlacedTensor] = []
        self.steps: list[Step] = []

    def read(self, call: RawCall) -> CompiledOperator:
        bases = self._bases(call)

        def locate(region: int, _address: int) -> tuple[int, int]:
            if region not in bases:
                raise InputError(f"its commands use region {region}, which holds nothing")
            return bases[region]

        payload = read_payload(call.payload)
        steps = backend_of(payload.family).decode_steps(payload, locate)
        self.steps += steps
        if self.arena == _DRAM:
            fast = _extent_bytes(steps, _SRAM) if call.fast_bytes is None else call.fast_bytes
            self.sizes[_SRAM] = max(self.sizes[_SRAM], fast)
        inputs, outputs = (
            tuple(self._place(role, side, bases))
            for role, side in (("input", call.inputs), ("output", call.outputs))
        )
        list(self._place("variable", call.variables, bases))
        return CompiledOperator(True, inputs, outputs, range(len(self.steps))[-len(steps) :])

    def _bases(self, call: RawCall) -> dict[int, tuple[int, int]]:
        """The buffer and the offset of each region. Those of tensors alone lie side by side."""
        self.flash += bytes(-len(self.flash) % ALIGNMENT)
        bases = {CONSTANT_REGION: (_FLASH, len(self.flash)), ARENA_REGION: (self.arena, 0)}
        bases[FAST_REGION] = _SRAM, 0
        self.flash += call.constants
        self.sizes[_FLASH] = len(self.flash)
        self.sizes[self.arena] = max(self.sizes[self.arena], call.arena_bytes)
        tensors = (*call.inputs, *call.outputs, *call.variables)
        for region in range(FIRST_TENSOR_REGION, REGIONS):
            if ends := [each.offset + each.size for each in tensors if each.region == region]:
                bases[region] = _IO, self.sizes[_IO]
                self.sizes[_IO] += round_up(max(ends), ALIGNMENT)
        return bases

    def _place(
        self, role: str, tensors: Sequence[RawTensor], bases: dict[int, tuple[int, int]]
    ) -> Iterator[int]:
        for number, (shape, element_bytes, offset, region, quantization) in enumerate(tensors):
            buffer, base = bases[region]
            span = Span(buffer, base + offset, tensors[number].size)
            is_inside = offset >= 0 and span.offset + span.length <= self.sizes[buffer]
            if not is_inside or min(shape, default=1) < 1 or element_bytes not in (1, 2, 4, 8):
                raise InputError(f"its {role} {number} is no tensor within region {region}")
            name, dtype = f"{role} {number}", f"int{8 * element_bytes}"
            zero_point = quantization.zero_point if quantization else None
            resting = zero_point if dtype == "int8" else 0
            self.tensors.append(PlacedTensor(name, shape, dtype, span, role == "variable", resting))
            yield len(self.tensors) - 1


def _extent_bytes(steps: Sequence[NpuStep | DmaStep], buffer: int) -> int:
    """The end of the last byte that the steps write in a buffer."""
    ends = [0]
    for step in steps:
        if isinstance(step, NpuStep) and step.ofm.buffer == buffer:
            ends += (patch.stop for patch in whole(step.ofm))
        elif isinstance(step, DmaStep) and step.destination.buffer == buffer:
            run = step.destination.length // math.prod(each.times for each in step.repeats)
            reach = sum((each.times - 1) * max(each.destination_stride, 0) for each in step.repeats)
            ends.append(step.destination.offset + reach + run)
    return round_up(max(ends), ALIGNMENT)
