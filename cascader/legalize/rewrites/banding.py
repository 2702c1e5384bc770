"""A dense layer on a flattened feature map, a band of rows at a time.

    conv -> flatten -> dense      becomes, for each band:    slice -> conv -> dense -> add

A dense layer reads all of its input at once, so no cascade passes through it. But its sums can be
made in parts, in 32 bits, and be rescaled once at the end. Then only one band of the map exists.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np

from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.legalize.building.fixed_point import clamp_of, quantization_of, quantize_scale
from cascader.legalize.rules.elementwise import plain
from cascader.operators import layers as described
from cascader.operators.integer import Pointwise
from cascader.operators.npu import Kind
from cascader.operators.reach import Reach

_BANDS = 8
_WORTHWHILE = 1.5  # times the size of every other feature map

_Windowed = described.Conv2D | described.DepthwiseConv2D | described.Pool2D


def band_dense_layers(
    layers: Sequence[Layer], network: Network, on_cpu: Collection[Layer]
) -> list[Layer] | None:
    """`layers` without their largest feature map, if a dense layer is all that reads it."""
    makers = {tensor: layer for layer in layers for tensor in layer.outputs}
    readers = Counter([*(t for layer in layers for t in layer.inputs), *network.outputs])
    for dense in (layer for layer in layers if _can_band(layer)):
        chain = [dense]
        while (maker := makers.get(_source(chain[-1]))) and readers[_source(chain[-1])] == 1:
            chain.append(maker)
            if not isinstance(maker.operator, described.Reshape):
                break
        first = chain[-1]
        if not isinstance(first.operator, _Windowed) or any(each in on_cpu for each in chain):
            continue
        gone = {each.outputs[0] for each in chain[1:]}
        rest = max(t.size for t in (*makers, *network.inputs) if t not in gone)
        (batch, height, *_), size = first.outputs[0].shape, first.outputs[0].size
        if (
            batch == 1
            and height > 1
            and size >= _WORTHWHILE * rest
            and not _source(first).is_variable
        ):
            place = layers.index(dense)
            kept = [layer for layer in layers[:place] if layer not in chain]
            return [*kept, *_in_bands(first, dense), *layers[place + 1 :]]
    return None


def _source(layer: Layer) -> Tensor:
    assert layer.inputs[0] is not None
    return layer.inputs[0]


def _can_band(layer: Layer) -> bool:
    """One row of 8 bits, with one scale: the NPU applies no shift for each channel to int32."""
    if not isinstance(layer.operator, described.Dense) or layer.operator.rescale or layer.inexact:
        return False
    source, weights, *_ = layer.inputs
    if not (source and weights) or weights.values is None or source.element_bytes > 1:
        return False
    is_row = weights.shape[1:] == (math.prod(source.shape),)
    return is_row and len(quantization_of(weights).scales) == 1


def _in_bands(maker: Layer, dense: Layer) -> Iterator[Layer]:
    (source, weights, *bias), (image,), (result,) = dense.inputs, maker.outputs, dense.outputs
    assert source and weights and weights.values is not None
    assert isinstance(dense.operator, described.Dense)
    height, total = image.shape[1], None
    by_row = weights.values.reshape(len(weights.values), height, -1)
    unscaled = described.Dense(
        rescale=described.Rescale(input_zero_point=quantization_of(source).zero_point)
    )
    for start in range(0, height, step := ceil_div(height, _BANDS)):
        rows = range(start, min(start + step, height))
        aside = f" (rows {rows.start} to {rows[-1]})"
        *_, making = band = [replace(each, aside=aside) for each in _band_of(maker, rows, aside)]
        yield from band
        values = np.ascontiguousarray(by_row[:, rows]).reshape(len(by_row), -1)
        own = _like(weights, values.shape, aside)
        own.is_constant, own.values = True, values
        sums = Tensor(result.shape, "int32", name=f"{result.name}/sums{aside}")
        inputs = (*making.outputs, own, *(() if start else bias))
        yield replace(dense, operator=unscaled, inputs=inputs, outputs=(sums,), aside=aside)
        if total:
            operands, sums = (total, sums), _like(sums, sums.shape, " added")
            add = Pointwise(plain(Kind.ADD, "int32"))
            yield Layer(dense.name, "add", add, operands, (sums,), aside=f"{aside} added")
        total = sums
    scales = [quantization_of(tensor).scale for tensor in (source, weights, result)]
    multiplier, shift = quantize_scale(scales[0] * scales[1] / scales[2])
    factor = Tensor(
        (), "int32", True, name=f"{result.name}/factor", values=np.array(multiplier, "int32")
    )
    rescale = plain(Kind.MUL, "int32", result.dtype, shift).but(
        ofm_zero_point=quantization_of(result).zero_point,
        clamp=clamp_of(dense.operator.fused, result),
    )
    yield Layer(dense.name, "multiply", Pointwise(rescale), (total, factor), (result,))


def _band_of(maker: Layer, rows: range, aside: str) -> Iterator[Layer]:
    """The layers that compute just those rows of the maker's result."""
    operator, source, (image,) = maker.operator, _source(maker), maker.outputs
    assert isinstance(operator, _Windowed)
    reach = Reach(
        source.shape[1], operator.window.stride_y, operator.window.span_y, operator.padding.top
    )
    edges = np.array(rows.start), np.array(rows.stop)
    low, high, top, bottom = map(int, (*reach.needed(*edges), *reach.padded(*edges)))
    piece = _like(source, (1, high - low, *source.shape[2:]), aside)
    cut = described.Slice((0, low, 0, 0), piece.shape, (1, 1, 1, 1))
    yield Layer(maker.name, cut.op_name, cut, (source,), (piece,))
    operator = replace(operator, padding=operator.padding._replace(top=top, bottom=bottom))
    band = _like(image, (1, len(rows), *image.shape[2:]), aside)
    yield replace(maker, operator=operator, inputs=(piece, *maker.inputs[1:]), outputs=(band,))


def _like(tensor: Tensor, shape: Sequence[int], aside: str) -> Tensor:
    return Tensor(shape, tensor.dtype, name=tensor.name + aside, quantization=tensor.quantization)
