"""Folds a gather of channels by constant indices, such as a channel shuffle, into weights.

conv -> gather      becomes     conv, with its filters in that order
gather -> conv      becomes     conv, with each filter's channels in the input's order
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.operators.layers import Conv2D, Dense, Gather, TransposeConv2D

_Mixing = Conv2D | TransposeConv2D | Dense


def fold_gathers(draft: Draft) -> None:
    while changed := next(filter(None, _folds(draft)), None):
        before = draft.layers
        draft.revise([changed.get(layer, layer) for layer in before])
        if draft.layers == before:
            return


def _folds(draft: Draft) -> Iterator[dict[Layer, Layer] | None]:
    """For each gather, the layers that take the places of others. It is then read no more."""
    gathers = [layer for layer in draft.layers if _picks(layer) and layer not in draft.fixed]
    makers = {tensor: layer for layer in draft.layers for tensor in layer.outputs}
    readers: dict[Tensor | None, list[Layer | None]] = defaultdict(list)
    for layer in draft.layers if gathers else ():
        for tensor in layer.inputs:
            readers[tensor].append(layer)
    for tensor in draft.network.outputs:
        readers[tensor].append(None)
    for gather in gathers:
        source, picks = gather.inputs[0], _picks(gather)
        assert source
        maker, later = makers.get(source), readers[gather.outputs[0]]
        if maker and _mixes(maker, draft) and len(readers[source]) == 1:
            yield {gather: _with_results(maker, picks, gather.outputs[0])}
        elif sorted(picks) == list(range(source.shape[-1])):
            mixing = [each for each in later if each and _mixes(each, draft)]
            is_all = len(mixing) == len(later)
            yield {each: _reading(each, source, picks) for each in mixing} if is_all else None


def _picks(layer: Layer) -> Sequence[int]:
    """The channels that a gather takes, if that is all that it does."""
    operator = layer.operator
    if not isinstance(operator, Gather) or operator.batch_axes or layer.has_effects:
        return ()
    source, result = layer.inputs[0], layer.outputs[0]
    fits = source and (*source.shape[:-1], len(operator.indices)) == result.shape
    return operator.indices if fits and operator.axis == len(result.shape) - 1 else ()


def _mixes(layer: Layer, draft: Draft) -> bool:
    """Whether each result is a sum over all of the input's channels, by known weights."""
    if not isinstance(layer.operator, _Mixing) or not layer.operator.rescale or layer.inexact:
        return False
    source, weights, *bias = layer.inputs
    if not (source and weights) or layer in draft.fixed or layer.has_effects:
        return False
    is_known = all(
        each.is_constant and each.values is not None for each in (weights, *bias) if each
    )
    ends = layer.outputs[0].shape[-1], source.shape[-1]
    return is_known and (weights.shape[0], weights.shape[-1]) == ends


def _with_results(layer: Layer, picks: Sequence[int], result: Tensor) -> Layer:
    (source, *constants), operator = layer.inputs, layer.operator
    assert isinstance(operator, _Mixing) and operator.rescale
    scales = operator.rescale.scales
    rescale = replace(operator.rescale, scales=tuple(scales[n % len(scales)] for n in picks))
    picked = (each and _taken(each, picks, 0) for each in constants)
    operator = replace(operator, rescale=rescale)
    return replace(layer, operator=operator, inputs=(source, *picked), outputs=(result,))


def _reading(layer: Layer, source: Tensor, picks: Sequence[int]) -> Layer:
    _, weights, *bias = layer.inputs
    assert weights
    return replace(layer, inputs=(source, _taken(weights, np.argsort(picks).tolist(), -1), *bias))


def _taken(constant: Tensor, picks: Sequence[int], axis: int) -> Tensor:
    """It keeps its quantisation for the zero point. The layer has stated the scales."""
    values = np.reshape(np.asarray(constant.values), constant.shape or 1).take(
        picks, axis, mode="wrap"
    )
    name, quantization = constant.name, constant.quantization
    return Tensor(
        values.shape, constant.dtype, True, name=name, values=values, quantization=quantization
    )
