"""Evaluates the TFLite operators that converters leave behind to compute shapes and constants."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cascader.frontends.tflite.node import Node, axis_of, require
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import round_away
from cascader.legalize.rewrites.folding import MAX_FOLDED_ELEMENTS, Array
from cascader.operators.geometry import broadcast
from cascader.operators.layers import Fused, Quantization


def evaluate(node: Node, dtype: str, quantization: Quantization | None) -> Array | None:
    """The operator's one result, of the given type, if it is the same on every inference."""
    if node.code in _FROM_SHAPE:
        return np.asarray(_FROM_SHAPE[node.code](node.input(0).shape), dtype)
    if not node.inputs or any(t is None or t.values is None for t in node.inputs):
        return None
    with np.errstate(all="ignore"):
        if node.code == "QUANTIZE" and quantization and "float" in node.input(0).dtype:
            result = _quantize(_values(node, 0), dtype, quantization)
        elif node.code in _MOVING:
            result = _MOVING[node.code](node)
        elif node.code in _PLAIN and not quantization and node.fused is Fused.NONE:
            result = _arithmetic(node)
        else:
            return None
        return None if result is None else np.asarray(result).astype(dtype)


def _values(node: Node, index: int) -> Array:
    return np.asarray(node.input(index).values)


def _fits(shape: tuple[int, ...]) -> bool:
    require(min(shape, default=0) >= 0, f"its result would have shape {list(shape)}")
    return math.prod(max(extent, 1) for extent in shape) <= MAX_FOLDED_ELEMENTS


def _per_axis(figures: tuple[Any, ...], quantization: Quantization, values: Array) -> Array:
    shape = [-1 if axis == quantization.axis else 1 for axis in range(values.ndim)]
    return np.array(figures).reshape(shape)


def _quantize(reals: Array, dtype: str, quantization: Quantization) -> Array | None:
    if "int" not in dtype or len(quantization.scales) > 1:
        return None
    steps = np.clip(reals / np.float32(quantization.scale), -(2.0**40), 2.0**40)
    limits = np.iinfo(dtype)
    stored = round_away(steps) + float(quantization.zero_point)
    return np.asarray(np.clip(stored, limits.min, limits.max))


def _dequantize(node: Node) -> Array:
    tensor: Tensor = node.input(0)
    stored, quantization = _values(node, 0), tensor.quantization
    if quantization is None or "float" in tensor.dtype:
        return stored
    zero_points = _per_axis(quantization.zero_points, quantization, stored)
    return np.asarray((stored - zero_points) * _per_axis(quantization.scales, quantization, stored))


def _fill(node: Node) -> Array | None:
    shape, value = node.parameter(0, "shape"), _values(node, 1)
    require(value.size == 1 and len(shape) <= 8, "its shape or its value is unfit")
    return np.full(shape, value.item()) if _fits(shape) else None


def _broadcast_to(node: Node) -> Array | None:
    shape, values = node.parameter(1, "shape"), _values(node, 0)
    if not _fits(shape):
        return None
    require(broadcast(values.shape, shape) == shape, f"its input does not fill {list(shape)}")
    return np.broadcast_to(values, shape)


def _gather(node: Node) -> Array | None:
    values, indices = _values(node, 0), _values(node, 1)
    axis = axis_of(node.options["axis"], values.ndim)
    shape = (*values.shape[:axis], *indices.shape, *values.shape[axis + 1 :])
    if node.options["batch_dims"] or not _fits(shape):
        return None
    inside = all(0 <= index < values.shape[axis] for index in node.parameter(1, "index"))
    require(inside, "an index is out of range")
    return np.take(values, indices.astype(np.intp), axis)


def _range(node: Node) -> Array | None:
    if "int" not in node.input(0).dtype:
        return None
    start, limit, delta = (node.parameter(index, "bound", 1)[0] for index in range(3))
    require(delta, "its step is 0")
    return np.arange(start, limit, delta) if _fits((max((limit - start) // delta, 0),)) else None


def _product(node: Node) -> Array | None:
    values = _values(node, 0)
    axes = {axis_of(axis, values.ndim) for axis in node.parameter(1, "axis")}
    if node.input(0).quantization:
        return None
    return np.asarray(np.prod(values, tuple(axes), keepdims=node.options["keep_dims"]))


def _arithmetic(node: Node) -> Array | None:
    a, b = _values(node, 0), _values(node, 1)
    numeric = {a.dtype.kind, b.dtype.kind} <= {"i", "f"}
    if not (numeric and _fits(broadcast(a.shape, b.shape))):
        return None
    return np.asarray(_PLAIN[node.code](a, b))


_FROM_SHAPE: dict[str, Callable[[tuple[int, ...]], object]] = {"SHAPE": tuple, "RANK": len}
_MOVING: dict[str, Callable[[Node], Array | None]] = {
    "CAST": partial(_values, index=0),
    "DEQUANTIZE": _dequantize,
    "FILL": _fill,
    "BROADCAST_TO": _broadcast_to,
    "GATHER": _gather,
    "RANGE": _range,
    "REDUCE_PROD": _product,
}
_PLAIN = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MUL": np.multiply,
    "DIV": np.true_divide,  # the cast to an integer type then truncates, as TFLite does
    "FLOOR_DIV": np.floor_divide,
    "FLOOR_MOD": np.mod,
    "MINIMUM": np.minimum,
    "MAXIMUM": np.maximum,
}
