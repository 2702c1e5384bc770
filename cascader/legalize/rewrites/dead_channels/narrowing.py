"""The pass: the same layers on fewer channels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.legalize.rewrites.dead_channels.bounds import ChannelBounds
from cascader.legalize.rewrites.dead_channels.couplings import Coupling, Sums, coupling_of, depth_of
from cascader.legalize.rewrites.dead_channels.needs import Mask, channels_to_keep
from cascader.operators import layers as described
from cascader.operators.dropped import DroppedChannels, Selection
from cascader.operators.layers import Operator, Quantization, Rescale


def drop_dead_channels(draft: Draft) -> None:
    """It proves nothing from values that were only assumed."""
    if draft.options.assume_int8 or any(layer.is_assumed for layer in draft.layers):
        return
    free = (layer for layer in draft.layers if layer not in draft.fixed)
    couplings = {layer: found for layer in free if (found := coupling_of(layer))}
    bounds = ChannelBounds(couplings)
    if not (kept := channels_to_keep(draft, couplings, bounds)):
        return
    narrower, before = _Narrower(kept, bounds), draft.layers
    after = [
        narrower.layer(each, couplings[each]) if each in couplings else each for each in before
    ]
    draft.revise(after)
    if draft.layers != before:
        draft.dropped = tuple(_losses(before, after))


def _losses(before: Sequence[Layer], after: Sequence[Layer]) -> Iterator[DroppedChannels]:
    for old, new in zip(before, after, strict=True):
        if old is not new and isinstance(old.operator, described.Convolution | described.Dense):
            was, now = (
                math.prod(each.inputs[1].shape if each.inputs[1] else ()) for each in (old, new)
            )
            depth, left = (depth_of(each.outputs[0]) for each in (old, new))
            yield DroppedChannels(old.name, depth - left, depth, was - now, old.macs - new.macs)


class _Narrower:
    def __init__(self, kept: Mapping[Tensor, Mask], bounds: ChannelBounds) -> None:
        self._kept, self._bounds = kept, bounds
        self._tensors = {tensor: _cut(tensor, {-1: mask}) for tensor, mask in kept.items()}

    def _mask(self, tensor: Tensor) -> Mask:
        return self._kept.get(tensor, np.ones(depth_of(tensor), bool))

    def layer(self, layer: Layer, coupling: Coupling) -> Layer:
        operands = [coupling.mixed, *(tie.operand for tie in coupling.ties)]
        if self._kept.keys().isdisjoint((*operands, *layer.outputs)):
            return layer
        inputs = tuple(self._tensors.get(t, t) if t and t in operands else t for t in layer.inputs)
        if coupling.sums:
            inputs = inputs[0], *self._constants(layer, coupling.sums)
        outputs = tuple(self._tensors.get(tensor, tensor) for tensor in layer.outputs)
        return replace(layer, operator=self._operator(layer), inputs=inputs, outputs=outputs)

    def _constants(self, layer: Layer, sums: Sums) -> tuple[Tensor, Tensor]:
        """The weights, and the bias with each input that goes held at one of its values.

        That is exact for a constant. Any other such input only reaches results that are constant,
        whatever it holds. Padding counts as zero, so where there is any, that is the value.
        """
        source, weights, old_bias, *_ = (*layer.inputs, None)
        assert source and weights
        results, inputs = self._mask(layer.outputs[0]), self._mask(source)
        bias = sums.bias
        if not (sums.is_depthwise or sums.has_padding):
            held = self._bounds.under_taps(layer, sums)[0] * ~inputs
            bias = bias + (sums.by_input[0] @ held).astype(np.int64)
        is_last = isinstance(layer.operator, described.DepthwiseConv2D)
        masks = {-1: results} if is_last else {0: results, -1: inputs}
        values = bias[results].astype(np.int64 if source.dtype == "int16" else np.int32)
        name = old_bias.name if old_bias else f"{layer.name}/bias"
        return _cut(weights, masks), Tensor(
            values.shape, values.dtype.name, True, name=name, values=values
        )

    def _operator(self, layer: Layer) -> Operator:
        operator, source, results = layer.operator, layer.inputs[0], self._mask(layer.outputs[0])
        assert source is not None
        match operator:
            case described.Slice(begin=begin, size=size):
                start, count = int(self._mask(source)[: begin[-1]].sum()), int(results.sum())
                return replace(operator, begin=(*begin[:-1], start), size=(*size[:-1], count))
            case described.Split(axis=axis) if axis == len(source.shape) - 1:
                return replace(
                    operator, sizes=tuple(int(self._mask(t).sum()) for t in layer.outputs)
                )
            case described.Unary() | described.Binary():
                operands = tuple(_with_channels(each, results) for each in operator.operands)
                rescale = operator.rescale and _with_channels(operator.rescale, results)
                return replace(operator, rescale=rescale, operands=operands)
            case described.Convolution() | described.Dense() | described.Reduce() if (
                operator.rescale
            ):
                return replace(operator, rescale=_with_channels(operator.rescale, results))
        return operator


def _with_channels(rescale: Rescale, mask: Mask) -> Rescale:
    if len(rescale.scales) < 2:
        return rescale
    return replace(rescale, scales=tuple(compress(rescale.scales, mask)))


def _cut(tensor: Tensor, masks: Mapping[int, Mask]) -> Tensor:
    """The part of a tensor that the masks leave, along the axes by which they are keyed."""
    kept = [np.ones(extent, bool) for extent in tensor.shape]
    for axis, mask in masks.items():
        kept[axis] = mask
    quantization = tensor.quantization
    if quantization and len(quantization.scales) > 1:
        own = kept[quantization.axis]
        zero_points = tuple(np.resize(quantization.zero_points, len(own))[own].tolist())
        scales = tuple(compress(quantization.scales, own))
        quantization = Quantization(scales, zero_points, quantization.axis)
    part = Tensor(
        map(np.count_nonzero, kept),
        tensor.dtype,
        tensor.is_constant,
        name=tensor.name,
        quantization=quantization,
        source=tensor.source,
    )
    part.kept = Selection.of(kept)
    if tensor.values is not None:
        part.values = np.ascontiguousarray(part.kept.taken(tensor.values))
    return part
