"""How a layer's channels depend on one another. A tensor's channels are its last axis."""

import math
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.evaluation import Array
from cascader.legalize.building.fixed_point import quantization_of
from cascader.operators import layers as described

INTEGERS = ("int8", "uint8", "int16", "int32")


class Tie(NamedTuple):
    """Channel `results[i]` of an output is made from channel `operands[i]` of an input alone."""

    operand: Tensor
    operands: Ints
    result: Tensor
    results: Ints


class Sums(Struct, frozen=True, eq=False, dict=True):
    """The weights of a convolution or a dense layer."""

    weights: Array  # by output, tap and input, less their zero point
    bias: Ints
    is_depthwise: bool  # each output has its own input, and `weights` have one
    has_padding: bool  # so that a tap may find the input's zero point, whatever the channel holds

    @cached_property
    def by_input(self) -> tuple[Array, Array]:
        """The sum over taps, and that of their magnitudes. Doubles hold such sums exactly."""
        if self.weights.shape[1] == 1:
            signed = self.weights[:, 0].astype(np.float64)
            return signed, np.abs(signed)
        return self.weights.sum(1, np.float64), np.abs(self.weights).sum(1, np.float64)


class Coupling(NamedTuple):
    """Of a layer that can do without some channels. Other tensors than these must stay whole."""

    ties: tuple[Tie, ...] = ()
    sums: Sums | None = None
    mixed: Tensor | None = None  # an input of which each channel goes into every output


def depth_of(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.shape else 1


def coupling_of(layer: Layer) -> Coupling | None:
    """For a layer on the NPU. None if it needs every channel as it is."""
    tensors = [tensor for tensor in (*layer.inputs[:1], *layer.outputs) if tensor]
    is_plain = all(t.dtype in INTEGERS and t.shape and t.size for t in tensors)
    if layer.has_effects or layer.inexact or not is_plain:
        return None
    if isinstance(layer.operator, described.Convolution | described.Dense):
        return _weighted(layer)
    ties = _ties(layer)
    return Coupling(tuple(ties)) if ties else None


def _alike(operand: Tensor, result: Tensor) -> list[Tie]:
    if depth_of(operand) != depth_of(result):
        return []
    channels = np.arange(depth_of(result))
    return [Tie(operand, channels, result, channels)]


def _weighted(layer: Layer) -> Coupling | None:
    operator, result = layer.operator, layer.outputs[0]
    source, weights, bias, *_ = (*layer.inputs, None)
    assert isinstance(operator, described.Convolution | described.Dense)
    if not (source and weights and operator.rescale) or source.is_constant:
        return None
    if weights.values is None or (bias and bias.values is None) or len(weights.shape) < 2:
        return None
    values = weights.values.reshape(weights.shape).astype(np.int16)
    values -= quantization_of(weights).zero_point
    is_depthwise = isinstance(operator, described.DepthwiseConv2D)
    values = values.swapaxes(0, -1) if is_depthwise else values
    outputs, inputs = len(values), values.shape[-1]
    is_depthwise &= outputs == depth_of(source)
    if outputs != depth_of(result) or not (is_depthwise or inputs == depth_of(source)):
        return None  # it has groups, or reads its input in other rows
    offsets = np.zeros(1) if bias is None else np.ravel(np.asarray(bias.values))
    has_padding = isinstance(operator, described.Convolution) and (
        isinstance(operator, described.TransposeConv2D) or any(operator.padding)
    )
    by_tap = values.reshape(outputs, -1, inputs)
    sums = Sums(by_tap, np.resize(offsets, outputs).astype(np.int64), is_depthwise, has_padding)
    return (
        Coupling(tuple(_alike(source, result)), sums)
        if is_depthwise
        else Coupling((), sums, source)
    )


def _ties(layer: Layer) -> list[Tie]:
    source, result = layer.inputs[0], layer.outputs[0]
    assert source is not None
    last = len(source.shape) - 1
    match layer.operator:
        case described.Binary():
            return [tie for tensor in layer.inputs if tensor for tie in _alike(tensor, result)]
        case described.Unary() | described.Pool2D() | described.Resize():
            return _alike(source, result)
        case described.Reduce(axes=axes) if last not in axes:
            return _alike(source, result)
        case described.Pad(widths=widths) if not any(widths[-1]):
            return _alike(source, result)
        case described.Transpose(permutation=order, shape=None) if order[-1] == last:
            return _alike(source, result)
        case described.Reshape():
            return _reshaped(source, result)
        case described.Slice(begin=begin, size=size, step=step) if size[-1] == depth_of(result):
            return _taken(source, result, begin[-1]) if step[-1] == 1 else []
        case described.Split(axis=axis, sizes=sizes):
            starts = accumulate(sizes if axis == last else [0] * len(sizes), initial=0)
            pieces = list(zip(layer.outputs, starts, strict=False))
            if all(len(piece.shape) == len(source.shape) for piece, _ in pieces):
                return [tie for piece, start in pieces for tie in _taken(source, piece, start)]
        case described.Concatenate(axis=axis):
            return _joined([tensor for tensor in layer.inputs if tensor], result, axis)
    return []


def _taken(source: Tensor, piece: Tensor, start: int) -> list[Tie]:
    channels = np.arange(depth_of(piece))
    return [Tie(source, start + channels, piece, channels)]


def _joined(pieces: list[Tensor], result: Tensor, axis: int) -> list[Tie]:
    if any(len(piece.shape) != len(result.shape) for piece in pieces):
        return []
    is_deeper = axis % len(result.shape) == len(result.shape) - 1
    starts = accumulate((depth_of(piece) * is_deeper for piece in pieces), initial=0)
    return [
        Tie(piece, np.arange(depth_of(piece)), result, start + np.arange(depth_of(piece)))
        for piece, start in zip(pieces, starts, strict=False)
    ]


def _reshaped(source: Tensor, result: Tensor) -> list[Tie]:
    """The deeper of the two has the other's channels over and over, as a flattened map does."""
    first, second = depth_of(source), depth_of(result)
    if math.gcd(first, second) != min(first, second):
        return []
    places = np.arange(max(first, second))
    return [Tie(source, places % first, result, places % second)]
