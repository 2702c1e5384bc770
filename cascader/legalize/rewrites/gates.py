"""A dense layer whose features are only read in pieces, as one dense layer for each piece.

    dense -> slice, slice, slice      becomes      dense, dense, dense

A recurrent cell computes all its gates at once, and holds them until the last is used. Apart, each
is made when it is needed, and may be overwritten in place.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import accumulate

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.operators.layers import Dense, Reshape, Slice, Split
from cascader.options import Leanness

_WORTHWHILE = 0.25  # of the largest feature map

_Readers = Mapping[Tensor | None, list[Layer]]


def split_gates(draft: Draft) -> None:
    readers: dict[Tensor | None, list[Layer]] = defaultdict(list)
    for layer in draft.layers:
        for tensor in layer.inputs:
            readers[tensor].append(layer)
    maps = (*draft.network.inputs, *(t for layer in draft.layers for t in layer.outputs))
    least_bytes = _WORTHWHILE * max((tensor.size for tensor in maps), default=0)
    instead: dict[Layer, list[Layer]] = {}
    for dense in (each for each in draft.layers if _can_split(each) and each not in draft.fixed):
        after = list(_users(dense.outputs[0], readers))
        cuts = {each: _slices(each) for each in after if not isinstance(each.operator, Reshape)}
        slices = [each for own in cuts.values() for each in own]
        passed_on = (each.outputs[0] for each in (dense, *after) if each not in cuts)
        if (
            len(slices) > 1
            and dense.outputs[0].size >= least_bytes
            and all(_takes_features(each, dense) for each in slices)
            and not any(tensor in draft.network.outputs for tensor in passed_on)
        ):
            instead |= {each: [] for each in (dense, *after)}
            for cut, own in cuts.items():
                instead[cut] = [layer for each in own for layer in _piece(dense, each)]
    if instead and draft.is_lean(Leanness.RESTRUCTURED):
        draft.revise([new for layer in draft.layers for new in instead.get(layer, [layer])])


def _can_split(layer: Layer) -> bool:
    if not (isinstance(layer.operator, Dense) and layer.operator.rescale) or layer.inexact:
        return False
    source, *constants = layer.inputs
    features = layer.outputs[0].shape[-1:]
    are_known = all(c.values is not None and c.shape[:1] == features for c in constants if c)
    return source is not None and not source.is_variable and are_known


def _users(tensor: Tensor, readers: _Readers) -> Iterator[Layer]:
    """Its readers, and those of its reshapes."""
    for layer in readers[tensor]:
        yield layer
        if isinstance(layer.operator, Reshape):
            yield from _users(layer.outputs[0], readers)


def _slices(layer: Layer) -> list[Layer]:
    """A split of the last axis as a slice for each result, and any other layer as it is."""
    split, source = layer.operator, layer.inputs[0]
    if not (isinstance(split, Split) and source and split.axis == len(source.shape) - 1):
        return [layer]
    rows, steps = tuple(source.shape[:-1]), (1,) * len(source.shape)
    runs = zip(layer.outputs, accumulate(split.sizes, initial=0), split.sizes, strict=False)
    return [
        replace(
            layer,
            operator=Slice((0,) * len(rows) + (start,), (*rows, size), steps),
            outputs=(result,),
        )
        for result, start, size in runs
    ]


def _takes_features(layer: Layer, dense: Layer) -> bool:
    """Whether it takes a run of the dense layer's features, in all of its rows."""
    cut, source = layer.operator, layer.inputs[0]
    if not isinstance(cut, Slice) or source is None or layer.outputs[0].is_variable:
        return False
    keeps_rows = cut.size[:-1] == tuple(source.shape[:-1]) and {*cut.step} == {1} and all(cut.size)
    return keeps_rows and source.shape[-1] == dense.outputs[0].shape[-1]


def _piece(dense: Layer, cut: Layer) -> Iterator[Layer]:
    operator, (source, *constants), (whole,) = dense.operator, dense.inputs, dense.outputs
    assert isinstance(operator, Dense) and operator.rescale and isinstance(cut.operator, Slice)
    own = slice(cut.operator.begin[-1], cut.operator.begin[-1] + cut.operator.size[-1])
    aside, scales = f" (features {own.start} to {own.stop - 1})", operator.rescale.scales
    rescale = replace(operator.rescale, scales=scales[own] if len(scales) > 1 else scales)
    shape = (math.prod(whole.shape[:-1]), own.stop - own.start)
    result = Tensor(shape, whole.dtype, name=whole.name + aside, quantization=whole.quantization)
    inputs = (source, *(each and _rows_of(each, own, aside) for each in constants))
    operator = replace(operator, rescale=rescale)
    yield replace(dense, operator=operator, inputs=inputs, outputs=(result,), aside=aside)
    yield replace(cut, operator=Reshape(), inputs=(result,))


def _rows_of(constant: Tensor, own: slice, aside: str) -> Tensor:
    assert constant.values is not None
    values = np.ascontiguousarray(constant.values[own])
    if (quantization := constant.quantization) and len(quantization.scales) > 1:
        zero_points = quantization.zero_points[own] or quantization.zero_points
        quantization = replace(
            quantization, scales=quantization.scales[own], zero_points=zero_points
        )
    name = constant.name + aside
    return Tensor(
        values.shape, constant.dtype, True, name=name, values=values, quantization=quantization
    )
