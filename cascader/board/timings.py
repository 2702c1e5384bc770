"""Programs whose time tells a board's figures, and others to try the fitted figures on."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.board.exercises import Exercise, Workbench
from cascader.containers.c.self_test import Stimulus
from cascader.device.cycles import best_blocks
from cascader.device.description import Device
from cascader.device.job import Job, Operand
from cascader.device.memory import ALIGNMENT, BRICK, Layout, Memory
from cascader.operators.geometry import POINT, Padding, Shape, Window
from cascader.operators.npu import BINARY, WEIGHTED, Filter, Kind, Operation, Scale
from cascader.program.steps import TABLE_BUFFER, DmaStep, FeatureMap, NpuStep, Span, Step

LONG_BYTES = 16 << 10  # of a transfer whose latency hardly counts, unless SRAM is short
_SHORT_BYTES, _LONGER_BYTES = 64, 512
_TABLE_BYTES = 256
_IN_A_ROW = 24  # short transfers, against which the start and the stop hardly count
_STRIPES = 4
_THIN = 4  # channels of a pixel that takes a burst of its own

_Make = Callable[["_TimingPrograms", Memory, Memory], list[Step]]  # from a source to a destination


class Timed(NamedTuple):
    exercise: Exercise
    is_held_out: bool  # from the fit, so that it can tell the error


class _TimedLayer(NamedTuple):
    kind: Kind
    shape: Shape  # of its output
    ifm_depth: int
    taps: int = 1  # in height and in width
    stride: int = 1
    layout: Layout = Layout.NHCWB16


# As networks have them, but small. Every second one is held out.
_LAYERS = (
    _TimedLayer(Kind.CONV, Shape(12, 12, 16), 3, 3, 2, Layout.NHWC),
    _TimedLayer(Kind.CONV, Shape(16, 16, 8), 1, 3, 1, Layout.NHWC),
    _TimedLayer(Kind.DEPTHWISE, Shape(8, 8, 48), 48, 3),
    _TimedLayer(Kind.DEPTHWISE, Shape(6, 6, 24), 24, 3, 2, Layout.NHWC),
    _TimedLayer(Kind.CONV, Shape(8, 8, 48), 16),
    _TimedLayer(Kind.CONV, Shape(4, 4, 32), 64),
    _TimedLayer(Kind.CONV, Shape(8, 8, 16), 16, 3),
    _TimedLayer(Kind.CONV, Shape(2, 12, 24), 24, 1, 1, Layout.NHWC),
    _TimedLayer(Kind.MAX_POOL, Shape(8, 8, 16), 16, 2, 2),
    _TimedLayer(Kind.ADD, Shape(10, 10, 24), 24, layout=Layout.NHWC),
    _TimedLayer(Kind.DEPTHWISE, Shape(2, 2, 128), 128, 3),
    _TimedLayer(Kind.CONV, Shape(1, 1, 48), 64),
)


def timed_exercises(device: Device, most_bytes: int) -> Iterator[Timed]:
    """None needs more than `most_bytes` of a memory that the NPU writes, if that is 16 KiB."""
    size = min(LONG_BYTES, most_bytes // 4 // 1024 * 1024)
    writable = list(dict.fromkeys((Memory.SRAM, device.arena)))
    reading: list[_Make] = [_long_copy, _short_copies, _table_loads, _gather, _two_readers]
    writing: list[_Make] = [
        _scatter,
        _small_blocks,
        _tiny_steps,
        _longer_copies,
        _long_copy,
        _short_copies,
    ]
    for source in (Memory.FLASH, *writable):
        for make in reading:
            yield Timed(_TimingPrograms(device, size).made(make, source, Memory.SRAM), False)
    for memory in writable:
        for make in (each for each in writing if memory is not Memory.SRAM or each not in reading):
            yield Timed(_TimingPrograms(device, size).made(make, Memory.SRAM, memory), False)
    for index, layer in enumerate(_LAYERS):
        for memory in writable:
            for is_prefetched in (False, True)[: 1 + (layer.kind in WEIGHTED)]:
                timing = _TimingPrograms(device, size)
                steps = timing.layer(layer, memory, is_prefetched)
                how = ", with its weights in SRAM" if is_prefetched else ""
                name = f"{layer.kind} to {'x'.join(map(str, layer.shape))} in {memory}{how}"
                yield Timed(timing.bench.exercise(name, steps), bool(index % 2))


class _TimingPrograms:
    """No result is looked at, so inputs hold whatever they do."""

    def __init__(self, device: Device, size: int) -> None:
        self.device, self.size, self.bench = device, size, Workbench(device)

    def made(
        self,
        make: _Make,
        source: Memory,
        destination: Memory,
    ) -> Exercise:
        name = f"{make.__name__.strip('_').replace('_', ' ')} from {source} to {destination}"
        return self.bench.exercise(name, make(self, source, destination))

    def data(self, memory: Memory) -> Span:
        """In flash, the first of the probe's constants, whatever they are."""
        return self.bench.span(memory, self.size)

    def over(self, span: Span, shape: Shape, pixel_bytes: int) -> FeatureMap:
        """A map whose pixels lie so far apart in `span`."""
        dense = Workbench(self.device).feature_map(Memory.SRAM, shape, "int8", Layout.NHWC)
        strides = {"stride_x": pixel_bytes, "stride_y": pixel_bytes * shape.width}
        return replace(dense, buffer=span.buffer, **strides)

    def kernel(
        self, operation: Operation, ifm: FeatureMap, ofm: FeatureMap, ifm2: FeatureMap | None = None
    ) -> NpuStep:
        """In the block that a plan would give it."""
        maps = (Operand(Memory.SRAM, m.layout, m.stride_x) if m else None for m in (ifm, ofm, ifm2))
        weights = (Memory.SRAM, 16.0) if operation.kind in WEIGHTED else ()
        job = Job(operation, ifm.shape.depth, *maps, *weights)  # type: ignore[arg-type]
        [block] = best_blocks(self.device, job, [ofm.shape])
        traversal, micro = block.dataflow[:2]
        return NpuStep(
            operation, ifm, ofm, block.shape, ifm2, traversal=traversal, micro_block=micro
        )

    def layer(self, layer: _TimedLayer, memory: Memory, is_prefetched: bool) -> list[Step]:
        """Several times over, as its stripes would be."""
        kind, shape, depth, taps, stride, layout = layer
        window = Window(taps, taps, stride, stride)
        edge = (taps - 1) // 2
        rows, columns = ((extent - 1) * stride + taps - 2 * edge for extent in shape[:2])
        ifm, ofm = (
            self.bench.feature_map(memory, each, "int8", layout)
            for each in (Shape(rows, columns, depth), shape)
        )
        operation = Operation(kind, "int8", "int8", window)
        if kind in BINARY:
            operation = operation.but(ifm2_dtype="int8", output_scale=Scale(1 << 30, 31))
        ifm2 = self.bench.feature_map(memory, shape, "int8", layout) if kind in BINARY else None
        step = replace(self.kernel(operation, ifm, ofm, ifm2), padding=Padding(*[edge] * 4))
        if kind not in WEIGHTED:
            return [step] * _STRIPES
        step = self.bench.weighted(step, _filter(layer))
        if not is_prefetched:
            return [step] * _STRIPES
        copies = {s: self.bench.span(Memory.SRAM, s.length) for s in (*step.scales, *step.weights)}
        weights, scales = (tuple(copies[s] for s in each) for each in (step.weights, step.scales))
        step = replace(step, weights=weights, scales=scales)
        return [*(DmaStep(*ends) for ends in copies.items()), *[step] * _STRIPES]


def _filter(layer: _TimedLayer) -> Filter:
    depth = layer.ifm_depth if layer.kind is Kind.CONV else 1
    shape = layer.shape.depth, layer.taps, layer.taps, depth
    every = np.ones(shape[0], np.int64)
    weights = Stimulus(shape, "int16", 4, -4, 8, 0).values()
    return Filter(shape, weights, every, every << 30, every * 38)


_COPY = Operation(Kind.AVERAGE_POOL, "int8", "int8", POINT)


def _long_copy(timing: _TimingPrograms, source: Memory, destination: Memory) -> list[Step]:
    """Bandwidth, as far as one reader can use it."""
    return [DmaStep(timing.data(source), timing.data(destination))] * _STRIPES


def _in_a_row(timing: _TimingPrograms, source: Memory, target: Span) -> list[Step]:
    """Copies from places in flash that lie apart, so that a cache cannot hide its latency. In other
    memories they are all one, since new addresses would take more commands."""
    buffer, size = timing.data(source).buffer, target.length
    apart = (timing.size - size) // _IN_A_ROW // ALIGNMENT * ALIGNMENT * (source is Memory.FLASH)
    return [DmaStep(Span(buffer, n * apart, size), target) for n in range(_IN_A_ROW)]


def _short_copies(timing: _TimingPrograms, source: Memory, destination: Memory) -> list[Step]:
    """The latencies of a read and a write. Each copy waits for the last, which it replaces."""
    return _in_a_row(timing, source, timing.bench.span(destination, _SHORT_BYTES))


def _longer_copies(timing: _TimingPrograms, source: Memory, destination: Memory) -> list[Step]:
    """The same, for a flash so slow that short ones would only wait for their commands."""
    return _in_a_row(timing, source, timing.bench.span(destination, _LONGER_BYTES))


def _table_loads(timing: _TimingPrograms, source: Memory, _: Memory) -> list[Step]:
    """The latency of a read alone."""
    return _in_a_row(timing, source, Span(TABLE_BUFFER, 0, _TABLE_BYTES))


def _tiny_steps(timing: _TimingPrograms, _: Memory, memory: Memory) -> list[Step]:
    """Both latencies, with fewest commands: each step takes the last one's result, in place."""
    pixel = timing.over(timing.bench.span(memory, BRICK), Shape(1, 1, BRICK), BRICK)
    return [timing.kernel(_COPY, pixel, pixel)] * (2 * _IN_A_ROW)


def _thin(timing: _TimingPrograms, memory: Memory) -> FeatureMap:
    return timing.over(timing.data(memory), Shape(timing.size // 512, 32, _THIN), BRICK)


def _gather(timing: _TimingPrograms, source: Memory, destination: Memory) -> list[Step]:
    """How many reads may be outstanding: each pixel is one."""
    ifm = _thin(timing, source)
    return [
        timing.kernel(_COPY, ifm, timing.over(timing.data(destination), ifm.shape, _THIN))
    ] * _STRIPES


def _scatter(timing: _TimingPrograms, source: Memory, destination: Memory) -> list[Step]:
    """Likewise for writes."""
    ofm = _thin(timing, destination)
    return [
        timing.kernel(_COPY, timing.over(timing.data(source), ofm.shape, _THIN), ofm)
    ] * _STRIPES


def _two_readers(timing: _TimingPrograms, source: Memory, destination: Memory) -> list[Step]:
    """Bandwidth, where one reader is too slow to use it all."""
    data, shape = timing.data(source), Shape(timing.size // 1024, 16, 64)
    maps = (timing.over(span, shape, shape.depth) for span in (data, timing.data(destination)))
    kernel = timing.kernel(_COPY.but(kind=Kind.MAX_POOL), *maps)
    return [DmaStep(data, timing.data(destination)), kernel]


def _small_blocks(timing: _TimingPrograms, _: Memory, memory: Memory) -> list[Step]:
    """Latency again, which each block of a step waits for if it has little else to do."""
    shape = Shape(timing.size // 1024, 16, BRICK)
    maps = (timing.over(timing.data(memory), shape, BRICK) for _ in range(2))
    step = timing.kernel(_COPY.but(kind=Kind.MAX_POOL), *maps)
    micro = step.micro_block or timing.device.npu.micro_blocks[0]
    return [replace(step, block=micro._replace(depth=BRICK))]
