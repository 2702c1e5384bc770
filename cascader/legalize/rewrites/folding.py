"""Layers on constants alone, worked out before planning."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building import dispatch
from cascader.legalize.building.builder import Declined
from cascader.legalize.building.draft import Draft
from cascader.legalize.building.evaluation import can_evaluate, evaluate, evaluate_dense
from cascader.legalize.building.fixed_point import quantization_of
from cascader.legalize.building.moves import fill_value, moves_of
from cascader.legalize.building.strided import Strided
from cascader.operators.layers import Dense, Structural

Array = NDArray[Any]

MAX_FOLDED_ELEMENTS = 2**24  # of one result; a larger one would fill any flash
_MOST_EVALUATED = 4096  # a larger result would cost more in flash than it saves in time


def fold_constants(draft: Draft) -> None:
    """An output of the model must be written on every inference."""
    outputs = set(draft.network.outputs)
    kept = (layer for layer in draft.layers if outputs & {*layer.outputs} or not fold(layer))
    draft.network = replace(draft.network, layers=tuple(kept))


def evaluate_constants(draft: Draft) -> None:
    """Those that compute, such as the first step of an unrolled LSTM, whose state is constant."""
    outputs = set(draft.network.outputs)
    kept = [
        layer
        for layer in draft.layers
        if outputs & {*layer.outputs} or not (fold(layer) or _evaluated(draft, layer))
    ]
    draft.network = replace(draft.network, layers=tuple(kept))


def _evaluated(draft: Draft, layer: Layer) -> bool:
    operands = [tensor for tensor in layer.inputs if tensor]
    values = [t.values.reshape(t.shape) for t in operands if t.is_constant and t.values is not None]
    if len(values) < len(operands) or len(layer.outputs) != 1 or layer.inexact or layer.supplied:
        return False
    (result,) = layer.outputs
    if result.is_constant or result.is_variable or math.prod(result.shape) > _MOST_EVALUATED:
        return False
    try:
        operator = dispatch.on_npu(layer, draft.device, draft.options).layer.operator
    except Declined:
        return False
    if isinstance(operator, Dense) and operator.rescale:
        zero_point = quantization_of(operands[1]).zero_point
        found = evaluate_dense(operator.rescale, values, zero_point, result.dtype)
    elif can_evaluate(operator):
        found = evaluate(operator, values, result.dtype)
    else:
        return False
    make_constant(result, found.reshape(result.shape))
    return True


def fold(layer: Layer) -> bool:
    """Make the layer's outputs constants if they can be, and say whether they were."""
    operands = [tensor for tensor in layer.inputs if tensor]
    if not (isinstance(layer.operator, Structural) and all(t.is_constant for t in operands)):
        return False
    if any(t.is_variable or math.prod(t.shape) > MAX_FOLDED_ELEMENTS for t in layer.outputs):
        return False
    moves = moves_of(layer)
    if moves is None or not all(move.is_verbatim for move in moves):
        return False
    known = all(tensor.values is not None for tensor in operands)
    results = {t: np.full(t.shape, fill_value(layer), t.dtype) for t in layer.outputs if known}
    for source, destination, _ in moves if known else ():
        values = results.get(source.tensor, source.tensor.values)
        _select(results[destination.tensor], destination)[...] = _select(values, source)
    for tensor in layer.outputs:
        make_constant(tensor, results.get(tensor))
    return True


def make_constant(tensor: Tensor, values: Array | None) -> None:
    tensor.is_constant, tensor.values = True, values


def _select(values: Array | None, selection: Strided) -> Array:
    flat = np.ascontiguousarray(values).reshape(-1)
    strides: Sequence[int] = [stride * flat.itemsize for stride in selection.strides]
    return np.ndarray(selection.shape, flat.dtype, flat, selection.offset * flat.itemsize, strides)
