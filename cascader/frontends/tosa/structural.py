"""Readers of the TOSA operators that only move elements."""

import math

from cascader.frontends.tflite.node import OpaqueError, require
from cascader.frontends.tosa.composites import ReplaceRows
from cascader.frontends.tosa.node import Meaning, TosaNode, TosaReader
from cascader.graph.tensor import Tensor
from cascader.operators import layers
from cascader.operators.geometry import Extents

_MOST_SCATTERED = 1 << 20


def _moved(operator: layers.Operator, source: Tensor, shape: Extents | None = None) -> Meaning:
    result = operator.result_shape(source.shape) if shape is None else shape
    return Meaning(operator, (source,), result, source.dtype)


def _identity(node: TosaNode) -> Meaning:
    return _moved(layers.Reshape(), node.input(0), node.input(0).shape)


def _reshape(node: TosaNode) -> Meaning:
    source, shape = node.input(0), node.numbers(1, "shape", len(node.output.shape), "int64")
    fits = math.prod(shape) == math.prod(source.shape)
    require(fits, f"{list(source.shape)} cannot become {list(shape)}")
    return _moved(layers.Reshape(), source, shape)


def _transpose(node: TosaNode) -> Meaning:
    source = node.input(0)
    order = node.listed("perms", len(source.shape))
    require(sorted(order) == list(range(len(order))), f"{list(order)} is not a permutation")
    return _moved(layers.Transpose(order), source)


def _slice(node: TosaNode) -> Meaning:
    source = node.input(0)
    rank = len(source.shape)
    start, size = node.numbers(1, "start", rank, "int64"), node.numbers(2, "size", rank, "int64")
    inside = all(0 <= at <= m - n for at, n, m in zip(start, size, source.shape, strict=True))
    require(inside, f"{list(size)} from {list(start)} is not inside {list(source.shape)}")
    return _moved(layers.Slice(start, size, (1,) * rank), source, size)


def _reverse(node: TosaNode) -> Meaning:
    source = node.input(0)
    steps = tuple(-1 if axis == node.axis(source) else 1 for axis in range(len(source.shape)))
    begin = tuple((n - 1) * (step < 0) for n, step in zip(source.shape, steps, strict=True))
    return _moved(layers.Slice(begin, tuple(source.shape), steps), source, source.shape)


def _pad(node: TosaNode) -> Meaning:
    source = node.input(0)
    flat = node.numbers(1, "padding", 2 * len(source.shape), "int64")
    require(min(flat, default=0) >= 0, f"its padding is {list(flat)}")
    (value,) = node.numbers(2, "fill value", 1, source.dtype)
    return _moved(layers.Pad(tuple(zip(flat[::2], flat[1::2], strict=True)), value), source)


def _tile(node: TosaNode) -> Meaning:
    source = node.input(0)
    return _moved(layers.Tile(node.numbers(1, "multiples", len(source.shape), "int64")), source)


def _concat(node: TosaNode) -> Meaning:
    first = node.input(0)
    axis = node.axis(first)
    forms = {(t.dtype, len(t.shape), t.shape[:axis], t.shape[axis + 1 :]) for t in node.inputs}
    require(len(forms) == 1, f"its inputs differ in more than axis {axis}")
    extent = sum(tensor.shape[axis] for tensor in node.inputs)
    shape = (*first.shape[:axis], extent, *first.shape[axis + 1 :])
    return Meaning(layers.Concatenate(axis), node.inputs, shape, first.dtype)


def _gather(node: TosaNode) -> Meaning:
    source, indices = node.input(0, rank=3), node.input(1, "int32", rank=2)
    batch, rows, depth = source.shape
    if indices.values is None:
        require(indices.shape[0] == batch, "its indices have another batch")
        shape = (*indices.shape, depth)
        return Meaning(layers.Lookup(batch), (source, indices), shape, source.dtype)
    inside = indices.values.min() >= 0 and indices.values.max() < rows
    require(inside and indices.shape[0] == batch, "an index is out of range")
    operator = layers.Gather(1, tuple(map(int, indices.values.flat)), batch_axes=1)
    return Meaning(operator, (source, indices), (*indices.shape, depth), source.dtype)


def _scatter(node: TosaNode) -> Meaning:
    old, indices = node.input(0, rank=3), node.input(1, "int32", rank=2)
    new, (batch, rows, depth) = node.input(2, old.dtype), old.shape
    fits = indices.shape[0] == batch and new.shape == (*indices.shape, depth)
    require(fits, f"{list(indices.shape)} indices do not take {list(new.shape)} into its input")
    if indices.values is not None:
        inside = indices.values.min() >= 0 and indices.values.max() < rows
        require(inside, "an index is out of range")
    if rows * batch * (1 if indices.is_constant else indices.shape[1]) > _MOST_SCATTERED:
        raise OpaqueError(f"its rows times its indices are at most {_MOST_SCATTERED:,}")
    return Meaning(ReplaceRows(), (old, indices, new), old.shape, old.dtype)


READERS: dict[str, TosaReader] = {
    "IDENTITY": _identity,
    "RESHAPE": _reshape,
    "TRANSPOSE": _transpose,
    "SLICE": _slice,
    "REVERSE": _reverse,
    "PAD": _pad,
    "TILE": _tile,
    "CONCAT": _concat,
    "GATHER": _gather,
    "SCATTER": _scatter,
}
