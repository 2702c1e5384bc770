"""Folds a function of one element into the NPU operation that produces its input.

Any such function of 8 bits is a table, and tables compose, so activations, changes of scale and
arithmetic with a scalar all fold, as do runs of them. The layer that is left only renames its
input, which is what a reshape does; it then becomes a view like any other.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.part import EthosuPart, NpuTask
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.fixed_point import rescaled, value_range
from cascader.legalize.building.moves import moves_of
from cascader.legalize.building.stating import addition_gain
from cascader.legalize.fusing.views import LegalLayer
from cascader.legalize.rules.tables import every_value
from cascader.operators.geometry import POINT
from cascader.operators.layers import Concatenate, Reshape, Structural
from cascader.operators.npu import (
    UNIT,
    Activation,
    Kind,
    OperandScaling,
    Operation,
    Rounding,
    Scale,
    Upscale,
)

_WITH_SCALAR = (Kind.ADD, Kind.SUB, Kind.MUL, Kind.MIN, Kind.MAX)


def fuse_activations(
    legal: Sequence[LegalLayer],
    boundary: Iterable[Tensor],
    admission: Admission,
    through_joins: bool,
) -> list[LegalLayer]:
    """The same layers, with those that were folded as reshapes. `boundary` keeps its values."""
    origins = _Origins({}, set(boundary), through_joins)
    result = []
    for item in legal:
        part = _lone_function(item)
        if part and _fold(part, origins.private_results(part.inputs[0]), admission):
            _make_copy(part)
            layer = replace(item.layer, operator=Reshape(), inputs=(part.inputs[0],))
            item = LegalLayer(layer, item.parts)
        origins.layers.update(dict.fromkeys(item.layer.outputs, item))
        result.append(item)
    return result


def _lone_function(item: LegalLayer) -> EthosuPart | None:
    """The layer's only Part, if that maps each element of one tensor to its place in another."""
    part = item.parts[0] if len(item.parts) == 1 else None
    if not isinstance(part, EthosuPart) or isinstance(item.layer.operator, Structural):
        return None
    task, operation = part.task, part.task.operation
    read, write = task.reads[0], task.write
    pools = operation.kind is Kind.AVERAGE_POOL and operation.window == POINT
    simple = (
        (pools or (operation.kind in _WITH_SCALAR and operation.scalar is not None))
        and operation.upscale is Upscale.NONE
        and operation.ifm_dtype == operation.ofm_dtype
        and (operation.rounding is Rounding.DOUBLE or operation.output_scale in (None, UNIT))
        and _table_is_simple(task)
    )
    aligned = replace(read, tensor=write.tensor) == write and read.tensor.size == write.tensor.size
    whole = write.shape.elements == math.prod(write.tensor.shape)
    return part if simple and aligned and whole and not part.inexact else None


def _table_is_simple(task: NpuTask) -> bool:
    """Whether the task has no activation but a table of one byte for each value."""
    if task.table:
        return task.table.size == 256 and task.table.values is not None
    return task.operation.activation is Activation.NONE and task.operation.ofm_dtype != "int32"


class _Origins(NamedTuple):
    layers: dict[Tensor, LegalLayer]  # that made each tensor so far
    pinned: Collection[Tensor]
    through_joins: bool

    def private_results(self, tensor: Tensor) -> dict[Tensor, bool]:
        """Back through layers that only move it, to results that nothing else reads.

        Each tensor on the way says whether an NPU layer computes it. Empty if one is not private.
        """
        found, waiting = {}, [tensor]
        while waiting:
            tensor = waiting.pop()
            is_private = tensor not in self.pinned and len(tensor.consumers) == 1
            if not is_private or tensor.is_variable or tensor not in self.layers:
                return {}
            layer, parts = self.layers[tensor]
            if not all(isinstance(part, EthosuPart) for part in parts):
                return {}
            found[tensor] = not isinstance(layer.operator, Structural)
            if isinstance(layer.operator, Reshape):
                waiting.append(parts[0].inputs[0])
            elif self.through_joins and _only_joins(layer):
                waiting += filter(None, layer.inputs)
            elif not found[tensor]:
                return {}
        return found


def _only_joins(layer: Layer) -> bool:
    if not isinstance(layer.operator, Concatenate) or len({*layer.inputs}) < len(layer.inputs):
        return False
    return all(move.is_verbatim for move in moves_of(layer) or ())


def _fold(part: EthosuPart, chain: dict[Tensor, bool], admission: Admission) -> bool:
    """Leave `part` nothing to do but copy, if its producers can take over or it does no more."""
    mapping = _mapping(part.task)
    values = every_value(part.task.operation.ofm_dtype)
    if np.array_equal(mapping, values):
        return True
    producers = [p for t in chain if chain[t] for p in t.producers if isinstance(p, EthosuPart)]
    if not producers or any(p.inexact or not _table_is_simple(p.task) for p in producers):
        return False
    if any(p.task.operation.ofm_dtype != part.task.operation.ifm_dtype for p in producers):
        return False  # they write its bytes as another type
    is_clamp = np.array_equal(mapping, values.clip(mapping[0], mapping[-1]))
    if len(values) > 256 and not is_clamp:
        return False
    with_tables = (p.task.operation.but(activation=Activation.TABLE) for p in producers)
    if not is_clamp and not all(map(admission.admits, with_tables)):
        return False
    for producer in producers:
        operation, table = producer.task.operation, producer.task.table
        results = mapping[_finished(producer.task, values) - values[0]]
        if is_clamp and not table:
            clamped = operation.but(clamp=(int(results[0]), int(results[-1])))
            producer.task = replace(producer.task, operation=clamped)
        else:
            dtype, name = operation.ofm_dtype, f"{part.layer}/table"
            table = Tensor(results.shape, dtype, True, name=name, values=results.astype(dtype))
            _set(producer, operation.but(activation=Activation.TABLE, clamp=None), table)
    for tensor in chain:  # which no longer hold what the model says they do
        tensor.source, tensor.quantization = None, part.output_tensors[0].quantization
    return True


def _make_copy(part: EthosuPart) -> None:
    dtype = part.task.operation.ofm_dtype
    _set(part, Operation(Kind.AVERAGE_POOL, dtype, dtype, output_scale=UNIT), None)


def _set(part: EthosuPart, operation: Operation, table: Tensor | None) -> None:
    inputs = [tensor for tensor in part.inputs if tensor is not part.task.table]
    part.task = replace(part.task, operation=operation, table=table)
    part.connect([*inputs, table] if table else inputs, part.output_tensors)


def _mapping(task: NpuTask) -> Ints:
    """The result of a lone function for every stored value, from the least."""
    operation = task.operation
    a = every_value(operation.ifm_dtype) - operation.ifm_zero_point
    b = np.full_like(a, (operation.scalar or 0) - operation.ifm2_zero_point)
    if operation.reversed_operands:
        a, b = b, a
    match operation.kind:
        case Kind.MIN | Kind.MAX:
            picked = np.minimum(a, b) if operation.kind is Kind.MIN else np.maximum(a, b)
            return _finished(task, picked + operation.ofm_zero_point)
        case Kind.MUL:
            a = a * b
        case Kind.ADD | Kind.SUB:
            a, b = _on_common_scale(operation, a, b)
            a = a + b if operation.kind is Kind.ADD else a - b
    return _finished(task, rescaled(a, operation.output_scale or UNIT) + operation.ofm_zero_point)


def _on_common_scale(operation: Operation, a: Ints, b: Ints) -> tuple[Ints, Ints]:
    if operation.operand_scaling is OperandScaling.BOTH:
        return a * operation.scale_a.multiplier, b * operation.scale_b.multiplier
    gain = addition_gain(operation.ifm_dtype)
    scale = Scale(operation.scale_a.multiplier, operation.scale_a.shift + gain)
    if operation.operand_scaling is OperandScaling.A:
        return rescaled(a << gain, scale), b << (gain - 1)
    return a << (gain - 1), rescaled(b << gain, scale)


def _finished(task: NpuTask, values: Ints) -> Ints:
    """After the task's clamp and table."""
    least, most = value_range(task.operation.ofm_dtype)
    clamped = values.clip(*(task.operation.clamp or (least, most)))
    if task.table is None or task.table.values is None:
        return clamped
    return np.asarray(task.table.values.reshape(-1)[clamped - least], np.int64)
