"""Curves and 16-bit operators as TFLite Micro computes them, where LiteRT differs or has none.

The tables are those that the NPU is given. The tests hold them to TFLite Micro itself.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cascader.frontends.front_end import Tensors
from cascader.frontends.tflite.editing import EditableModel
from cascader.integers import Ints
from cascader.legalize.building.fixed_point import quantize_scale, rescaled, shift_right
from cascader.legalize.rules import tables
from cascader.legalize.rules.activations import entries_of
from cascader.operators.layers import Quantization, Unary, UnaryFunction

_CURVES = {"INT8": ("LOGISTIC", "TANH", "ELU", "RSQRT"), "INT16": ("RSQRT",)}


def tabulate_curves(edited: EditableModel) -> None:
    """Turn each into a GATHER from a table of every value."""
    operators = []
    for operator in edited.graph.operators:
        curves = ((kind, name) for kind, names in _CURVES.items() for name in names)
        found = next((each for each in curves if _is(edited, operator, *each)), None)
        operators += _as_gather(edited, operator, *found) if found else [operator]
    edited.graph.operators = operators


def wide_kernel(
    edited: EditableModel, operator: Any
) -> Callable[[Tensors, Tensors], Tensors] | None:
    """From the tensors known so far, and the state, to the operator's result."""
    if _is(edited, operator, "INT16", "SOFTMAX") and operator.builtinOptions:
        scale = _quantization(edited, operator.inputs[0]).scale * operator.builtinOptions.beta
        kernel: Callable[..., Ints] = partial(_softmax, scale)
    elif _is(edited, operator, "INT16", "SQUARED_DIFFERENCE"):
        ends = (*operator.inputs, *operator.outputs)
        kernel = partial(_squared_difference, [_quantization(edited, i).scale for i in ends])
    else:
        return None

    def run(values: Tensors, _state: Tensors) -> Tensors:
        result = kernel(*(values[int(index)].astype(np.int64) for index in operator.inputs))
        return {int(operator.outputs[0]): _saturated(result).astype(np.int16)}

    return run


def _is(edited: EditableModel, operator: Any, kind: str, name: str) -> bool:
    if not edited.is_operator(operator, name):
        return False
    ends = [edited.graph.tensors[index] for index in (*operator.inputs, *operator.outputs)]
    return all(
        end.type == getattr(edited.schema.TensorType, kind)
        and end.quantization
        and np.size(end.quantization.scale) == np.size(end.quantization.zeroPoint) == 1
        and end.quantization.scale is not None
        for end in ends
    )


def _quantization(edited: EditableModel, index: int) -> Quantization:
    stated = edited.graph.tensors[index].quantization
    return Quantization((float(stated.scale[0]),), (int(stated.zeroPoint[0]),))


def _as_gather(edited: EditableModel, operator: Any, kind: str, name: str) -> list[Any]:
    (source,), (result,), dtype = operator.inputs, operator.outputs, kind.lower()
    before, after = _quantization(edited, source), _quantization(edited, result)
    limits = np.iinfo(dtype)
    entries = entries_of(Unary(UnaryFunction[name]), dtype, before, after)
    table = edited.add_constant(entries.clip(limits.min, limits.max).tolist(), limits.bits)
    schema, tensors = edited.schema, edited.graph.tensors
    tensors[table].quantization = tensors[result].quantization
    wide, indices = (
        edited.add_tensor(schema.TensorT(tensors[source].shape, schema.TensorType.INT32))
        for _ in range(2)
    )
    least = edited.add_constant([limits.min])
    tensors[least].shape = []
    return [
        edited.new_operator("CAST", [source], wide),
        edited.new_operator("SUB", [wide, least], indices),
        edited.new_operator("GATHER", [table, indices], result),
    ]


def _saturated(values: Ints) -> Ints:
    return values.clip(-32768, 32767)


def _softmax(scale: float, scores: Ints) -> Ints:
    def looked_up(table: Ints, values: Ints) -> Ints:
        values = _saturated(values)
        base, slope = np.moveaxis(table[256 + (values >> 7)], -1, 0)
        return np.asarray(base + ((slope * (values & 127) + 64) >> 7))

    exponential, reciprocal = tables.softmax_curves()
    below = scores - scores.max(-1, keepdims=True)
    powers = rescaled(below, quantize_scale(scale / (10 / 65535)))
    exponentials = looked_up(exponential, powers + 32767)
    sums = exponentials.sum(-1, keepdims=True)
    bits = np.frexp(sums)[1].astype(np.int64)
    inverse = looked_up(reciprocal, shift_right(sums << (31 - bits), 14) - (3 << 15))
    return shift_right(exponentials * inverse, bits - 1)


def _squared_difference(scales: list[float], a: Ints, b: Ints) -> Ints:
    common = 2 * max(scales[:2])
    first, second = (
        rescaled(x, quantize_scale(s / common)) for x, s in ((a, scales[0]), (b, scales[1]))
    )
    return rescaled((first - second) ** 2, quantize_scale(common * common / scales[2]))
