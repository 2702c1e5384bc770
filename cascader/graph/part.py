"""Parts: the units that the planner stripes, cascades and costs."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import lru_cache, partial
from itertools import product
from typing import Any, Self

import numpy as np

from cascader.device.cycles import Block, best_blocks, cost_block
from cascader.device.description import Device
from cascader.device.job import Job
from cascader.device.memory import Layout, Memory
from cascader.device.weights import slice_layout
from cascader.errors import InputError
from cascader.graph.maps import Axes, axes_of, on_axes
from cascader.graph.performance import BlockConfig, BufferMode, PerformanceInfo
from cascader.graph.stripes import AxisMap, Propagator, StripeConfig, whole_axis
from cascader.graph.task import NpuTask as NpuTask
from cascader.graph.tensor import Dims, Tensor
from cascader.operators.geometry import Shape
from cascader.operators.npu import Kind
from cascader.operators.reach import Reach


class Target(StrEnum):
    NPU = auto()
    CPU = auto()
    INLINE = auto()


@dataclass(frozen=True, eq=False)
class TESubgraph:
    """The TE tensors that a Part was matched from."""

    input_tensors: Sequence[Any]
    output_tensor: Any


class Part:
    """One NPU operation, one CPU operator, or a view that costs nothing.

    A subclass is planned as it describes itself: it is striped as far as its `propagators` allow,
    and takes the cycles that its `get_performance_info` gives for those stripes.
    """

    target = Target.CPU
    reason = "it is a Part of your own"  # why it is no NPU operation
    runs_whole = False  # whatever its propagators allow
    in_order = False  # its stripes must be whole rows, from the top
    macs = 0
    source: int | None = None
    most_rounds: int | None = None  # of the loop that it ends

    def __init__(
        self,
        subgraph: TESubgraph | None = None,
        propagators: Sequence[Propagator] | None = None,
        *,
        name: str = "",
        layer: str = "",
        op: str = "",
    ) -> None:
        self.subgraph = subgraph
        self.name = name
        self.layer = layer or name
        self.op = op
        self.input_tensors: list[Tensor | None] = [None] * len(propagators or ())
        self.output_tensors: list[Tensor] = []
        self._propagators = propagators

    @property
    def inputs(self) -> list[Tensor]:
        """The input tensors that have been set."""
        return [tensor for tensor in self.input_tensors if tensor is not None]

    @property
    def output_tensor(self) -> Tensor | None:
        return self.output_tensors[0] if self.output_tensors else None

    @property
    def in_line(self) -> bool:
        return self.target == Target.INLINE

    def set_input(self, index: int, tensor: Tensor) -> None:
        self.input_tensors.extend([None] * (index + 1 - len(self.input_tensors)))
        self.input_tensors[index] = tensor

    def set_output(self, tensor: Tensor) -> None:
        self.output_tensors[:1] = [tensor]

    def connect(self, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """Set every input and output, and enter this Part as their consumer and producer."""
        self.input_tensors, self.output_tensors = list(inputs), list(outputs)
        for tensor in inputs:
            tensor.add_consumer(self)
        for tensor in outputs:
            tensor.add_producer(self)

    @property
    def propagators(self) -> list[Propagator]:
        """One per input. Unless a Part knows better, every stripe needs all of every input."""
        if self._propagators is not None:
            return list(self._propagators)
        return [self._propagator(index, tensor) for index, tensor in enumerate(self.inputs)]

    @propagators.setter
    def propagators(self, propagators: Sequence[Propagator]) -> None:
        self._propagators = propagators

    @property
    def may_be_striped(self) -> bool:
        given = self._propagators is not None or type(self).propagators is not Part.propagators
        return given and not self.runs_whole

    def calculate_input_stripe_configs(self, stripe_config: StripeConfig) -> list[StripeConfig]:
        return [propagator.propagate(stripe_config) for propagator in self.propagators]

    def get_stripe_align_hint(self) -> list[int]:
        """Per axis of the output, the multiple in which stripes waste nothing."""
        return [1] * len(self._output.shape)

    def get_performance_info(
        self, stripe_config: StripeConfig, buffer_mode: BufferMode
    ) -> PerformanceInfo:
        """The cost of computing all the stripes. A view has none."""
        return PerformanceInfo(0, Dims([0] * len(self.input_tensors)), 0, None)

    def cycles_of(self, configs: Sequence[StripeConfig], buffer_mode: BufferMode) -> list[int]:
        """`compute_cycles` under several tilings. A Part may gain by seeing them all at once."""
        return [self.get_performance_info(each, buffer_mode).compute_cycles for each in configs]

    @property
    def _output(self) -> Tensor:
        if self.output_tensor is None:
            raise InputError(f"{self!r} has no output yet: call set_output first.")
        return self.output_tensor

    def _propagator(self, index: int, tensor: Tensor) -> Propagator:
        return Propagator.by_axis(len(self._output.shape), [whole_axis(n) for n in tensor.shape])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"


class EthosuPart(Part):
    """One NPU operation."""

    target = Target.NPU

    def __init__(
        self,
        task: NpuTask,
        *,
        device: Device | None = None,
        inexact: str | None = None,
        **names: Any,
    ) -> None:
        super().__init__(**names)
        self.task = task
        self.device = device  # that it was made for
        self.inexact = inexact  # how the NPU's arithmetic differs from the model's, if it does

    def on_maps(self, device: Device) -> Self:
        """The same Part with its feature maps for tensors, whatever those are views of."""
        part = copy(self)
        *inputs, output = (
            Tensor(region.shape, region.tensor.dtype)
            for region in (*self.task.reads, self.task.write)
        )
        part.input_tensors, part.output_tensors = [*inputs], [output]
        part.device, part._propagators = device, None
        return part

    def blocks(self, shapes: Sequence[Shape]) -> list[Block]:
        """The best block for steps of each shape."""
        return best_blocks(self._device, self._job_in_sram(), shapes)

    def get_stripe_align_hint(self) -> list[int]:
        quantum = self.task.reaches[0].rows.upscale
        height, width, depth = self._device.npu.micro_blocks[0]
        return list(self._on_output_axes(Shape(max(height, quantum), max(width, quantum), depth)))

    def cycles_of(self, configs: Sequence[StripeConfig], buffer_mode: BufferMode) -> list[int]:
        self.blocks([shape for each in configs for shape in self._steps(each, buffer_mode)])
        return super().cycles_of(configs, buffer_mode)

    def get_performance_info(
        self, stripe_config: StripeConfig, buffer_mode: BufferMode
    ) -> PerformanceInfo:
        steps = self._steps(stripe_config, buffer_mode)
        blocks = dict(zip(steps, self.blocks(list(steps)), strict=True))
        cycles = sum(blocks[shape].cycles * count for shape, count in steps.items())
        block, task = blocks[max(steps)], self.task
        one = cost_block(self._device, self._job_in_sram(), block.shape, *block[:2])
        shapes = Shape(*map(Reach.size_for, task.reaches[0], block.shape)), block.shape
        read, written = map(self._on_output_axes, shapes)
        ranges = _ranges(stripe_config, buffer_mode, self._output_axes, task.write.shape)
        return PerformanceInfo(
            cycles,
            Dims(self._read_bytes(ranges, block)),
            task.element_bytes[-1] * sum(shape.elements * n for shape, n in steps.items()),
            BlockConfig(read, written, math.ceil(one.array), math.ceil(one.output)),
        )

    def _steps(self, config: StripeConfig, buffer_mode: BufferMode) -> dict[Shape, int]:
        return _steps(config, buffer_mode, self._output_axes, self.task.write.shape)

    def _read_bytes(self, ranges: list[list[range]], block: Block) -> Iterator[int]:
        """Each block reads its own window, and each block of pixels all the weights."""
        task, edges = self.task, []
        for stripes, size in zip(ranges, block.shape, strict=True):
            pieces = [(n, min(n + size, each.stop)) for each in stripes for n in each[::size]]
            edges.append(np.transpose(pieces))
        for reaches, size in zip(task.reaches, task.element_bytes, strict=False):
            needs = (reach.needed(*each) for reach, each in zip(reaches, edges, strict=True))
            yield size * math.prod(int((high - low).sum()) for low, high in needs)
        for tensor in self.inputs[len(task.reads) :]:
            if tensor is task.weights and task.filter:
                encoded = partial(slice_layout, self._device, task.filter, task.operation)
                slices = (encoded(c.start, c.stop, block.shape.depth, block[1]) for c in ranges[2])
                yield sum(each.size for each in slices) * len(edges[0][0]) * len(edges[1][0])
            else:
                yield tensor.size * (tensor is task.table)

    def _job_in_sram(self) -> Job:
        homes = [(Memory.SRAM, Layout.NHWC)] * len(self.task.element_bytes)
        return self.task.job(self._device, homes, Memory.SRAM)

    @property
    def _device(self) -> Device:
        if self.device is None:
            raise InputError(f"{self!r} was made without a device, so it has no costs.")
        return self.device

    @property
    def _output_axes(self) -> Axes:
        return axes_of(self._output.shape, self.task.write.shape)

    def _on_output_axes(self, shape: Shape) -> Dims:
        return Dims(on_axes(self._output_axes, shape, [1] * len(self._output.shape)))

    def _propagator(self, index: int, tensor: Tensor) -> Propagator:
        task, written = self.task, self._output_axes
        axes = [whole_axis(extent) for extent in tensor.shape]
        if index < len(task.reads):
            read = axes_of(tensor.shape, task.reads[index].shape)
            for own, followed, reach in zip(read, written, task.reaches[index], strict=True):
                if own is not None and followed is not None and reach.stride:
                    axes[own] = reach.following(followed)
        elif tensor is not task.table and tensor.shape and written[2] is not None:
            depthwise = task.operation.kind is Kind.DEPTHWISE
            channel = -1 if depthwise else 0  # of weights as TFLite stores them, or of a bias
            if tensor.shape[channel] == task.write.shape.depth:
                axes[channel] = _same(written[2])
        return Propagator.by_axis(len(self._output.shape), axes)


class CpuPart(Part):
    """An operator left to the CPU. Without propagators it runs whole."""

    def __init__(
        self,
        reason: str,
        *,
        cycles: int = 0,
        macs: int = 0,
        source: int | None = None,
        **names: Any,
    ) -> None:
        super().__init__(**names)
        self.reason = reason
        self.cycles = cycles
        self.macs = macs
        self.source = source  # the front end's number for the operator

    def get_performance_info(
        self, stripe_config: StripeConfig, buffer_mode: BufferMode
    ) -> PerformanceInfo:
        output, only_new = self._output, buffer_mode == BufferMode.ROLLING
        elements = stripe_config.elements(output.shape, only_new)
        configs = self.calculate_input_stripe_configs(stripe_config)
        read_bytes = (
            config.elements(tensor.shape, only_new)
            * tensor.element_bytes
            * (math.prod(stripe_config.stripes) // math.prod(config.stripes))
            for config, tensor in zip(configs, self.inputs, strict=True)
        )
        cycles = self.cycles * elements // max(math.prod(output.shape), 1)
        return PerformanceInfo(cycles, Dims(read_bytes), elements * output.element_bytes, None)


class InlinePart(Part):
    """A reshape, slice or concatenation whose tensors are views of one another."""

    target = Target.INLINE


def is_resource(tensor: Tensor) -> bool:
    """A variable that the runtime keeps in memory of its own, and that only its kernels reach."""
    parts = (*tensor.producers, *tensor.consumers)
    is_accessed = any(
        isinstance(p, CpuPart) and p.op in ("read_variable", "assign_variable") for p in parts
    )
    return tensor.is_variable and tensor.source is None and is_accessed


def _same(axis: int) -> AxisMap:
    return axis, 1, 0, 0


def _ranges(config: StripeConfig, mode: BufferMode, axes: Axes, box: Shape) -> list[list[range]]:
    return [
        [range(extent)] if axis is None else config.ranges(axis, extent, mode == BufferMode.ROLLING)
        for axis, extent in zip(axes, box, strict=True)
    ]


@lru_cache(maxsize=8192)
def _steps(config: StripeConfig, mode: BufferMode, axes: Axes, box: Shape) -> dict[Shape, int]:
    """How many stripes there are of each shape."""
    sizes = [Counter(map(len, each)).items() for each in _ranges(config, mode, axes, box)]
    return {Shape(h, w, d): i * j * k for (h, i), (w, j), (d, k) in product(*sizes)}
