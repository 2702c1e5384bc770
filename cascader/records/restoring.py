"""Builds a plan's graph again from its record and the arrays of the model's file."""

import math
import zlib
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np

from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.junction import NpuJunction
from cascader.graph.lookup import LookupPart
from cascader.graph.part import CpuPart, EthosuPart, InlinePart, Part, Target
from cascader.graph.rows import RowCopy
from cascader.graph.stripes import Propagator
from cascader.graph.task import ChainedOperation, NpuTask
from cascader.graph.tensor import Region, Tensor, View
from cascader.operators.flow import JUNCTION_OPS
from cascader.operators.layers import Quantization
from cascader.operators.npu import Filter
from cascader.operators.rows import ROW_OPS
from cascader.program.graph_record import FilterRecord, PartRecipe, TaskRecord, TensorRecipe
from cascader.program.plan_file import PartEntry, Plan, TensorEntry
from cascader.records.arrays import Array, values_of

_DAMAGED = "The plan's graph is damaged: {}. Write it again with `cascader plan MODEL --json FILE`."


def restored(plan: Plan, constants: Mapping[int, Array]) -> tuple[CascaderGraph, CascaderGraph]:
    """The graph as it was planned, and the same with seeded values where that had none.

    `plan` must be well formed, and have a record.
    """
    assert plan.graph is not None
    graph = _Restorer(plan, constants, takes_seeded=False).graph()
    is_assumed = any(each.is_assumed for each in plan.graph.tensors) or any(
        each.assumed_ratio is not None for each in plan.graph.filters
    )
    return graph, _Restorer(plan, constants, takes_seeded=True).graph() if is_assumed else graph


class _Restorer:
    def __init__(self, plan: Plan, constants: Mapping[int, Array], *, takes_seeded: bool) -> None:
        assert plan.graph is not None
        self._plan, self._record = plan, plan.graph
        self._constants, self._takes_seeded = constants, takes_seeded
        self._flat = cache(self._read_flat)
        self._tensors = list(map(self._tensor, plan.tensors, self._record.tensors))
        self._filters = list(map(self._filter, self._record.filters))

    def graph(self) -> CascaderGraph:
        plan, tensors = self._plan, self._tensors
        for tensor, entry, recipe in zip(tensors, plan.tensors, self._record.tensors, strict=True):
            if entry.view_of is not None:
                strides = (0,) * len(entry.shape) if recipe.strides is None else recipe.strides
                tensor.view = View(tensors[entry.view_of], recipe.offset, strides)
        entries = sorted(plan.parts, key=lambda entry: entry.id)
        graph = CascaderGraph(
            self._named(plan.model.inputs),
            self._named(plan.model.outputs),
            parts=list(map(self._part, entries, self._record.parts)),
            notes=plan.model.notes,
        )
        if graph.tensor_order != tensors:
            raise InputError(_DAMAGED.format("its tensors are not those that its Parts use"))
        return graph

    def _named(self, ids: Sequence[int]) -> list[Tensor]:
        return [self._tensors[number] for number in ids]

    def _read_flat(self, index: int, elements: int) -> Array:
        try:
            return values_of(self._record.arrays[index], self._constants, elements)
        except (ValueError, TypeError, LookupError, OverflowError, zlib.error):
            raise InputError(
                _DAMAGED.format(f"array {index} has not {elements:,} values")
            ) from None

    def _array(self, index: int, shape: Sequence[int], dtype: str) -> Array:
        return self._flat(index, math.prod(shape)).astype(dtype, copy=False).reshape(shape)

    def _tensor(self, entry: TensorEntry, recipe: TensorRecipe) -> Tensor:
        tensor = Tensor(
            entry.shape,
            entry.dtype,
            entry.is_constant,
            entry.compression_ratio,
            name=entry.name,
            is_variable=recipe.is_variable,
            source=recipe.source,
        )
        tensor.is_streamed, tensor.kept = recipe.is_streamed, recipe.kept
        if recipe.values is not None and (self._takes_seeded or not recipe.is_assumed):
            tensor.values = self._array(recipe.values, entry.shape, entry.dtype)
        if stored := recipe.quantization:
            scales = tuple(math.nan if scale is None else scale for scale in stored.scales)
            tensor.quantization = Quantization(scales, stored.zero_points, stored.axis)
        return tensor

    def _filter(self, record: FilterRecord) -> Filter:
        weights = None
        if record.weights is not None and (self._takes_seeded or record.assumed_ratio is None):
            weights = np.ascontiguousarray(self._array(record.weights, record.shape, "int16"))
        bias, multipliers, shifts = (
            self._array(index, record.shape[:1], "int64")
            for index in (record.bias, record.multipliers, record.shifts)
        )
        return Filter(record.shape, weights, bias, multipliers, shifts, record.assumed_ratio or 1.0)

    def _part(self, entry: PartEntry, recipe: PartRecipe) -> Part:
        inputs, outputs = self._named(entry.inputs), self._named(entry.outputs)
        if entry.op in ROW_OPS:
            return RowCopy(entry.op, inputs[0], outputs[0], self._plan.device.call_cycles)
        part: Part
        if recipe.task:
            task = self._task(recipe.task)
            part = EthosuPart(task, device=self._plan.device, inexact=recipe.inexact)
        elif recipe.lookup_batches:
            part = LookupPart(recipe.lookup_batches, self._plan.device)
        elif entry.op in JUNCTION_OPS and entry.target == "npu":
            part = NpuJunction(entry.cycles, recipe.source)
        elif entry.target == "inline":
            part = InlinePart()
        else:
            part = CpuPart(
                entry.reason or Part.reason,
                cycles=entry.cycles,
                macs=recipe.macs,
                source=recipe.source,
            )
            part.target = Target(entry.target)  # a user's Part may say that it is the NPU's
            if recipe.propagators is not None:
                part.propagators = [Propagator(*each) for each in recipe.propagators]
        part.name, part.layer, part.op = entry.name, entry.layer, entry.op
        part.connect(inputs, outputs)
        return part

    def _task(self, record: TaskRecord) -> NpuTask:
        *reads, write = (
            Region(self._tensors[r.tensor], *r[1:]) for r in (*record.reads, record.write)
        )
        return NpuTask(
            record.operation,
            tuple(reads),
            write,
            record.padding,
            None if record.filter is None else self._filters[record.filter],
            None if record.weights is None else self._tensors[record.weights],
            None if record.table is None else self._tensors[record.table],
            tuple(ChainedOperation(*link) for link in record.chain),
        )
