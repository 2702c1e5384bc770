"""Writes a graph down for a plan file."""

import math
from collections.abc import Mapping

from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.lookup import LookupPart
from cascader.graph.part import EthosuPart, Part
from cascader.graph.rows import RowCopy
from cascader.graph.task import NpuTask
from cascader.graph.tensor import Region, Tensor
from cascader.operators.npu import Filter
from cascader.program.graph_record import (
    FilterRecord,
    GraphRecord,
    PartRecipe,
    PropagatorRecord,
    QuantizationRecord,
    RegionRecord,
    TaskRecord,
    TensorRecipe,
)
from cascader.records.arrays import Array, ArrayWriter


def record_of(
    graph: CascaderGraph, valued: CascaderGraph, constants: Mapping[int, Array]
) -> GraphRecord:
    """`valued` is the same graph with seeded values where `graph` has none.

    `constants` are the arrays of the model's file, which the record points into.
    """
    if _outline(valued) != _outline(graph):  # a rule judged by the values: the checker seeds them
        valued = graph
    writer = _GraphWriter(graph, ArrayWriter(constants))
    tensors = tuple(map(writer.tensor, graph.tensor_order, valued.tensor_order))
    parts = tuple(map(writer.part, graph.part_order, valued.part_order))
    return GraphRecord(tensors, parts, tuple(writer.filters), writer.arrays.records)


def _outline(graph: CascaderGraph) -> object:
    return [t.shape for t in graph.tensor_order], [part.op for part in graph.part_order]


class _GraphWriter:
    def __init__(self, graph: CascaderGraph, arrays: ArrayWriter) -> None:
        self.arrays = arrays
        self.filters: list[FilterRecord] = []
        self._id = graph.get_tensor_id
        self._filter_indices: dict[Filter, int] = {}

    def tensor(self, tensor: Tensor, valued: Tensor) -> TensorRecipe:
        view = tensor.view
        if valued.is_constant and valued.kept and valued.source is not None:
            self.arrays.offer(valued.source, valued.kept)
        return TensorRecipe(
            source=tensor.source,
            kept=tensor.kept,
            values=None if valued.values is None else self.arrays.add(valued.values),
            is_assumed=tensor.values is None and valued.values is not None,
            quantization=_quantization(tensor),
            is_variable=tensor.is_variable,
            is_streamed=tensor.is_streamed,
            offset=view.offset if view else 0,
            strides=tuple(map(int, view.strides)) if view else None,
        )

    def part(self, part: Part, valued: Part) -> PartRecipe:
        if isinstance(part, EthosuPart) and isinstance(valued, EthosuPart):
            return PartRecipe(self._task(part.task, valued.task), part.inexact)
        if isinstance(part, LookupPart):
            return PartRecipe(lookup_batches=part.batches)
        propagators = None
        if part.may_be_striped and not (part.in_line or isinstance(part, RowCopy)):
            propagators = tuple(
                PropagatorRecord(tuple(map(tuple, each.transform)), tuple(map(int, each.offset)))
                for each in part.propagators
            )
        return PartRecipe(source=part.source, macs=int(part.macs), propagators=propagators)

    def _task(self, task: NpuTask, valued: NpuTask) -> TaskRecord:
        return TaskRecord(
            task.operation,
            tuple(map(self._region, task.reads)),
            self._region(task.write),
            task.padding,
            self._filter(task.filter, valued.filter or task.filter) if task.filter else None,
            self._id(task.weights) if task.weights else None,
            self._id(task.table) if task.table else None,
            tuple((operation, read) for operation, read in task.chain),
        )

    def _region(self, region: Region) -> RegionRecord:
        place = map(int, (region.offset, *region.strides))
        return RegionRecord(self._id(region.tensor), region.shape, *place)

    def _filter(self, filter: Filter, valued: Filter) -> int:
        if filter not in self._filter_indices:
            self._filter_indices[filter] = len(self.filters)
            add = self.arrays.add
            self.filters.append(
                FilterRecord(
                    filter.shape,
                    None if valued.weights is None else add(valued.weights),
                    add(valued.bias),
                    add(valued.multipliers),
                    add(valued.shifts),
                    filter.assumed_ratio if filter.weights is None else None,
                )
            )
        return self._filter_indices[filter]


def _quantization(tensor: Tensor) -> QuantizationRecord | None:
    """That of the NPU's weights is in their filter already, and has a scale for each channel."""
    is_absorbed = tensor.is_constant and all(isinstance(p, EthosuPart) for p in tensor.consumers)
    if (own := tensor.quantization) is None or (is_absorbed and len(own.scales) > 1):
        return None
    scales = tuple(float(scale) if math.isfinite(scale) else None for scale in own.scales)
    return QuantizationRecord(scales, tuple(map(int, own.zero_points)), own.axis)
