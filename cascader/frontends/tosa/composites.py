"""TOSA operators that are no layer, but several: a convolution over three axes, and a scatter."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.operators import layers as described
from cascader.operators.geometry import Extents, broadcast
from cascader.operators.layers import (
    AS_IS,
    Binary,
    BinaryFunction,
    Operator,
    Reshape,
    Unary,
    UnaryFunction,
)


class Conv3D(Operator, frozen=True):
    """Inputs: an NDHWC volume, OHWI weights with each tap in depth as further channels, a bias."""

    planar: described.Conv2D
    taps: int
    stride: int
    dilation: int
    padding: tuple[int, int]


class ReplaceRows(Operator, frozen=True):
    """Inputs: a batch of rows, for each of the batch some indices that differ, and their rows."""


def expanded(layers: Sequence[Layer], outputs: Sequence[Tensor]) -> list[Layer]:
    readers = Counter([*outputs, *(tensor for layer in layers for tensor in layer.inputs)])
    planes: dict[Tensor | None, Tensor] = {}  # sums of a volume that only a rescale may read
    result: list[Layer] = []
    for layer in layers:
        steps = _Composer(layer)
        if isinstance(layer.operator, Conv3D):
            sums = _by_planes(steps, layer.operator)
            steps.finish(Reshape(), sums)
            planes |= {layer.outputs[0]: sums} if readers[layer.outputs[0]] == 1 else {}
        elif isinstance(layer.operator, ReplaceRows):
            _by_gathering(steps)
        elif isinstance(layer.operator, Unary) and (found := planes.get(layer.inputs[0])):
            # Next to the convolution, a rescale can be folded into it.
            dtype = layer.outputs[0].dtype
            steps.finish(Reshape(), steps.add(layer.operator, found.shape, found, dtype=dtype))
        result += steps.layers or [layer]
    return result


class _Composer:
    """Collects the layers that stand for one."""

    def __init__(self, whole: Layer) -> None:
        self.whole, self.inputs = whole, [tensor for tensor in whole.inputs if tensor]
        self.layers: list[Layer] = []

    def add(self, operator: Operator, shape: Extents, *inputs: Tensor, dtype: str = "") -> Tensor:
        name = f"{self.whole.name}/{operator.op_name}{len(self.layers)}"
        result = Tensor(shape, dtype or inputs[0].dtype, name=name)
        self.layers.append(Layer(name, operator.op_name, operator, inputs, (result,)))
        return result

    def finish(self, operator: Operator, *inputs: Tensor) -> None:
        op = operator.op_name
        self.layers.append(replace(self.whole, op=op, operator=operator, inputs=inputs))

    def number(self, values: ArrayLike) -> Tensor:
        array, name = np.array(values, np.int32, ndmin=3), f"{self.whole.name}/numbers"
        return Tensor(array.shape, "int32", True, name=name, values=array)

    def binary(self, function: BinaryFunction, a: Tensor, b: Tensor) -> Tensor:
        return self.add(Binary(function, rescale=AS_IS), broadcast(a.shape, b.shape), a, b)


def _by_planes(steps: _Composer, conv: Conv3D) -> Tensor:
    """Each plane of the result is an image, with the channels of the planes that it reads."""
    (source, weights, bias), (result,) = steps.inputs, steps.whole.outputs
    assert conv.planar.rescale
    if any(conv.padding):
        widths = ((0, 0), conv.padding, *((0, 0),) * 3)
        pad = described.Pad(widths, conv.planar.rescale.input_zero_point)
        source = steps.add(pad, pad.result_shape(source.shape), source)
    size = (*result.shape[:2], *source.shape[2:])
    cuts = (
        described.Slice((0, tap * conv.dilation, 0, 0, 0), size, (1, conv.stride, 1, 1, 1))
        for tap in range(conv.taps)
    )
    deep, *others = pieces = [steps.add(cut, size, source) for cut in cuts]
    if others:
        deep = steps.add(described.Concatenate(4), (*size[:4], weights.shape[3]), *pieces)
    count = size[0] * size[1]
    images = steps.add(Reshape(), (count, *deep.shape[2:]), deep)
    shape = (count, *result.shape[2:])
    return steps.add(conv.planar, shape, images, weights, bias, dtype=result.dtype)


def _by_gathering(steps: _Composer) -> None:
    """Each row of the result is one of the old rows, or one of the new that follow those."""
    old, indices, new = steps.inputs
    (batch, rows, depth), count = old.shape, new.shape[1]
    both = steps.add(described.Concatenate(1), (batch, rows + count, depth), old, new)
    if indices.values is None:
        steps.finish(described.Lookup(batch), both, _origins(steps, indices, rows))
        return
    origins = np.tile(np.arange(rows), (batch, 1))
    np.put_along_axis(origins, indices.values, rows + np.arange(count), 1)
    if origins.min() >= rows:  # no old row is left, so none is to be copied
        both, origins = new, origins - rows
    gather = described.Gather(1, tuple(origins.reshape(-1).tolist()), batch_axes=1)
    steps.finish(gather, both, steps.number(origins))


def _origins(steps: _Composer, indices: Tensor, rows: int) -> Tensor:
    """Each index bids its place among both kinds of row, and bids nothing for any other row."""
    batch, count = indices.shape
    function = BinaryFunction
    places, across = np.arange(rows)[:, None], steps.add(Reshape(), (batch, 1, count), indices)
    apart = steps.binary(function.SUB, steps.number(np.tile(places, (batch, 1, count))), across)
    apart = steps.add(Unary(UnaryFunction.ABS, rescale=AS_IS), apart.shape, apart)
    misses = steps.binary(function.MINIMUM, apart, steps.number(1))
    hits = steps.binary(function.SUB, steps.number(1), misses)
    bids = steps.binary(function.MUL, hits, steps.number(rows + np.arange(count)))
    best = steps.add(described.Reduce(described.Reduction.MAX, (2,)), (batch, rows, 1), bids)
    origins = steps.binary(function.MAXIMUM, best, steps.number(places))
    return steps.add(Reshape(), (batch, rows), origins)
