"""A dense layer on a flattened feature map, a band of rows at a time.

    conv -> flatten -> dense      becomes, for each band:    slice -> conv -> dense -> add

A dense layer reads all of its input at once, so no cascade passes through it. But its sums can be
made in parts, in 32 bits, and be rescaled once at the end. Then only one band of the map exists.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.legalize.building.draft import Draft
from cascader.operators import layers as described
from cascader.operators.layers import Binary, BinaryFunction, Rescale
from cascader.operators.npu import Rounding, Scale
from cascader.operators.reach import Reach
from cascader.options import Leanness

_BANDS = 8
_WORTHWHILE = 1.5  # times the size of every other feature map

_Windowed = described.Conv2D | described.DepthwiseConv2D | described.Pool2D


def band_dense_layers(draft: Draft) -> None:
    """Do without the largest feature map, if a dense layer is all that reads it."""
    layers, network, on_cpu = draft.layers, draft.network, draft.fixed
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
            if draft.is_lean(Leanness.RESTRUCTURED):
                place = layers.index(dense)
                kept = [layer for layer in layers[:place] if layer not in chain]
                draft.revise([*kept, *_in_bands(first, dense), *layers[place + 1 :]])
            return


def _source(layer: Layer) -> Tensor:
    assert layer.inputs[0] is not None
    return layer.inputs[0]


def _can_band(layer: Layer) -> bool:
    """One row of 8 bits, with one scale: the NPU applies no shift for each channel to int32."""
    operator = layer.operator
    if not (isinstance(operator, described.Dense) and operator.rescale) or layer.inexact:
        return False
    source, weights, *bias = layer.inputs
    if not (source and weights and weights.is_constant) or source.element_bytes > 1:
        return False
    is_row = weights.shape[-1] == math.prod(source.shape)
    fits = all(each.element_bytes <= 4 for each in bias if each)
    return is_row and fits and len(operator.rescale.scales) == 1


def _in_bands(maker: Layer, dense: Layer) -> Iterator[Layer]:
    (source, weights, *bias), (image,), (result,) = dense.inputs, maker.outputs, dense.outputs
    assert source and weights and isinstance(dense.operator, described.Dense)
    height, total, rescale = image.shape[1], None, dense.operator.rescale
    assert rescale
    unscaled = described.Dense(rescale=Rescale(input_zero_point=rescale.input_zero_point))
    for start in range(0, height, step := ceil_div(height, _BANDS)):
        rows = range(start, min(start + step, height))
        aside = f" (rows {rows.start} to {rows[-1]})"
        *_, making = band = [replace(each, aside=aside) for each in _band_of(maker, rows, aside)]
        yield from band
        own = _columns_for(weights, rows, height, aside)
        sums = Tensor(result.shape, "int32", name=f"{result.name}/sums{aside}")
        inputs = (*making.outputs, own, *(() if start else bias))
        yield replace(dense, operator=unscaled, inputs=inputs, outputs=(sums,), aside=aside)
        if total:
            operands, sums = (total, sums), _like(sums, sums.shape, " added")
            add = Binary(BinaryFunction.ADD, rescale=Rescale(rounding=Rounding.DOUBLE))
            yield Layer(dense.name, "add", add, operands, (sums,), aside=f"{aside} added")
        total = sums
    multiplier, shift = rescale.scales[0]
    factor = Tensor(
        (), "int32", True, name=f"{result.name}/factor", values=np.array(multiplier, "int32")
    )
    last = replace(rescale, scales=(Scale(1, shift),), input_zero_point=0)
    multiply = Binary(BinaryFunction.MUL, rescale=last)
    yield Layer(dense.name, "multiply", multiply, (total, factor), (result,))


def _columns_for(weights: Tensor, rows: range, height: int, aside: str) -> Tensor:
    """The weights of those rows of the flattened map."""
    features, width = math.prod(weights.shape[:-1]), weights.shape[-1] // height
    own = _like(weights, (features, len(rows) * width), aside)
    own.is_constant = True
    if weights.values is not None:
        matrix = weights.values.reshape(features, -1)
        own.values = np.ascontiguousarray(matrix[:, rows.start * width : rows.stop * width])
    return own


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
