"""Small programs that are written step by step, with no model and no search behind them."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.emission import generate_payload
from cascader.backends.regions import region_of
from cascader.backends.synchronise import synchronise
from cascader.containers.c.self_test import Stimulus
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, BRICK, Layout, Memory
from cascader.device.weights import encode_slice, slice_layout
from cascader.integers import ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.operators.npu import ELEMENT_BYTES, Filter
from cascader.program.steps import (
    Buffer,
    CpuStep,
    FeatureMap,
    Holding,
    NpuStep,
    Program,
    Span,
    Step,
    Tiles,
)


class Exercise(NamedTuple):
    """One call of the driver. Its constants have no place in flash yet."""

    name: str
    program: Program
    constants: Mapping[int, bytes]  # by buffer
    inputs: Mapping[int, Stimulus]  # each fills its buffer

    def payload(self, device: Device, place: Callable[[bytes], int] | None = None) -> bytes:
        """`place` gives each constant its offset in flash, if they are not to lie in a row."""
        places = {}
        for buffer in self.program.buffers:
            region, data = region_of(device, buffer), self.constants.get(buffer.id)
            assert region is not None
            places[buffer.id] = region, place(data) if place and data else buffer.offset
        steps = [step for step in self.program.steps if not isinstance(step, CpuStep)]
        return generate_payload(steps, device.npu, places)


class Workbench:
    """Gives out buffers, one after another in each memory, and makes an exercise of steps."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: list[Buffer] = []
        self._constants: dict[int, bytes] = {}
        self._inputs: dict[int, Stimulus] = {}

    def span(self, memory: Memory, size: int) -> Span:
        number, offset = len(self._buffers), Program(tuple(self._buffers), ()).extent_bytes(memory)
        whole = round_up(size, ALIGNMENT)
        self._buffers.append(
            Buffer(number, None, memory, offset, whole, Holding.WHOLE, Layout.NHWC)
        )
        return Span(number, 0, size)

    def constant(self, data: bytes) -> Span:
        span = self.span(Memory.FLASH, len(data))
        self._constants[span.buffer] = data
        return span

    def feature_map(self, memory: Memory, shape: Shape, dtype: str, layout: Layout) -> FeatureMap:
        """In one tile, with no gaps."""
        (height, width, depth), size = shape, ELEMENT_BYTES[dtype]
        if layout is Layout.NHWC:
            strides = width * depth * size, depth * size, size
        else:
            brick = width * BRICK * size
            strides = brick * ceil_div(depth, BRICK), BRICK * size, brick
        buffer = self.span(memory, height * strides[0]).buffer
        return FeatureMap(buffer, shape, layout, Tiles(height, height, width, (0,) * 4), *strides)

    def fill(self, buffer: int, dtype: str, low: int, span: int) -> None:
        """Makes the buffer an input, of noise from `low` on. `span` is a power of two."""
        elements = self._buffers[buffer].size // ELEMENT_BYTES[dtype]
        self._inputs[buffer] = Stimulus((elements,), dtype, 0x1_0000 * buffer, low, span, 0)

    def weighted(self, step: NpuStep, filter: Filter) -> NpuStep:
        """Each stream is a constant of its own, so that equal ones share their flash."""
        channels, order = (0, filter.shape[0]), (step.block.depth, step.dataflow)
        arguments = self.device, filter, step.operation, *channels, *order
        data, layout = encode_slice(*arguments), slice_layout(*arguments)
        weights, scales = (
            tuple(self.constant(data[offset : offset + length]) for offset, length in extents)
            for extents in (layout.weights, layout.scales)
        )
        return replace(step, weights=weights, scales=scales)

    def exercise(self, name: str, steps: Iterable[Step]) -> Exercise:
        program = synchronise(Program(tuple(self._buffers), tuple(steps)), self.device)
        return Exercise(name, program, self._constants, self._inputs)
