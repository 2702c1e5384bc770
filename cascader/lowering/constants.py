"""The constants of a graph, numbered so that equal ones share a home in flash."""

from collections.abc import Hashable
from typing import NamedTuple

from cascader.device.description import Device
from cascader.device.job import Dataflow
from cascader.device.weights import Extent, slice_layout
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.task import NpuTask
from cascader.graph.tensor import Tensor


class Contents(NamedTuple):
    number: int
    tensor: int | None
    size: int


class WeightSlice(NamedTuple):
    channels: tuple[int, int]
    home: Contents
    weights_number: int  # equal for equal weights, whatever their order and their scales
    weights: tuple[Extent, ...]
    scales: tuple[Extent, ...]


class ConstantNumbers:
    def __init__(self, graph: CascaderGraph, device: Device) -> None:
        self._graph, self._device = graph, device
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Tensor, Contents] = {}

    def of(self, tensor: Tensor) -> Contents:
        if tensor not in self._known:
            key = tensor if tensor.values is None else (tensor.dtype, tensor.values.tobytes())
            own = self._number(key), self._graph.get_tensor_id(tensor), tensor.size
            self._known[tensor] = Contents(*own)
        return self._known[tensor]

    def slices(
        self, task: NpuTask, dataflow: Dataflow, block_depth: int, slice_depth: int
    ) -> list[WeightSlice]:
        """Their sizes are known only once they are encoded, which takes time."""
        filter, operation, channels = task.filter, task.operation, task.write.shape.depth
        assert filter is not None
        tensor = self._graph.get_tensor_id(task.weights) if task.weights else None
        order = block_depth, dataflow, operation.kind, operation.window
        types = operation.ifm_dtype, operation.accumulator_bits
        found = []
        for start in range(0, channels, slice_depth):
            stop = min(start + slice_depth, channels)
            cut = start, stop, block_depth, dataflow
            size, scales, streams = slice_layout(self._device, filter, operation, *cut)
            weights = self._number((filter.weights_key, start, stop))
            rescaling = (filter.bias, filter.multipliers, filter.shifts)
            key = weights, order, types, *(each[start:stop].tobytes() for each in rescaling)
            home = Contents(self._number(key), tensor, size)
            found.append(WeightSlice((start, stop), home, weights, streams, scales))
        return found

    def _number(self, key: Hashable) -> int:
        return self._numbers.setdefault(key, len(self._numbers))
