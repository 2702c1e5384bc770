"""The pass: the same layers on fewer channels."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.draft import Draft
from cascader.legalize.rewrites.dead_channels.bounds import ChannelBounds
from cascader.legalize.rewrites.dead_channels.branches import arranged_channels
from cascader.legalize.rewrites.dead_channels.couplings import Coupling, Sums, coupling_of, depth_of
from cascader.legalize.rewrites.dead_channels.needs import Needs
from cascader.operators import layers as described
from cascader.operators.dropped import DroppedChannels, KeptPositions
from cascader.operators.layers import Operator, Quantization, Rescale


def drop_dead_channels(draft: Draft) -> None:
    """It proves nothing from values that were only assumed."""
    if draft.options.assume_int8 or any(layer.is_assumed for layer in draft.layers):
        return
    free = (layer for layer in draft.layers if layer not in draft.fixed)
    couplings = {layer: found for layer in free if (found := coupling_of(layer))}
    bounds = ChannelBounds(couplings)
    channels = arranged_channels(couplings, Needs(draft, couplings, bounds))
    if not channels.of:
        return
    narrower, before = _Narrower(channels.of, bounds), draft.layers
    after = [
        narrower.layer(each, couplings[each]) if each in couplings else each for each in before
    ]
    pairs = zip(before, after, strict=True)
    draft.revise(
        [
            each
            for old, new in pairs
            for each in (_on_a_slice(new) if old in channels.sliced else [new])
        ]
    )
    if draft.layers != before:
        draft.dropped = tuple(_losses(before, after))


def _on_a_slice(depthwise: Layer) -> list[Layer]:
    """The layer on the first channels of its input, as many as it has."""
    source, *constants = depthwise.inputs
    assert source is not None
    shape = (*source.shape[:-1], depth_of(depthwise.outputs[0]))
    name = f"{depthwise.name}/channels"
    first = Tensor(shape, source.dtype, name=name, quantization=source.quantization)
    cut = described.Slice((0,) * len(shape), shape, (1,) * len(shape))
    return [
        Layer(name, cut.op_name, cut, (source,), (first,)),
        replace(depthwise, inputs=(first, *constants)),
    ]


def _losses(before: Sequence[Layer], after: Sequence[Layer]) -> Iterator[DroppedChannels]:
    for old, new in zip(before, after, strict=True):
        if old is not new and isinstance(old.operator, described.Convolution | described.Dense):
            was, now = (
                math.prod(each.inputs[1].shape if each.inputs[1] else ()) for each in (old, new)
            )
            depth, left = (depth_of(each.outputs[0]) for each in (old, new))
            yield DroppedChannels(old.name, depth - left, depth, was - now, old.macs - new.macs)


class _Narrower:
    def __init__(self, kept: Mapping[Tensor, Ints], bounds: ChannelBounds) -> None:
        self._kept, self._bounds = kept, bounds
        self._tensors = {tensor: _cut(tensor, {-1: left}) for tensor, left in kept.items()}

    def _left(self, tensor: Tensor) -> Ints:
        return self._kept.get(tensor, np.arange(depth_of(tensor)))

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
        results, inputs = self._left(layer.outputs[0]), self._left(source)
        bias = sums.bias
        if not (sums.is_depthwise or sums.has_padding):
            held = self._bounds.under_taps(layer, sums)[0]
            held[inputs] = 0
            bias = bias + (sums.by_input[0] @ held).astype(np.int64)
        is_last = isinstance(layer.operator, described.DepthwiseConv2D)
        positions = {-1: results} if is_last else {0: results, -1: inputs}
        values = bias[results].astype(np.int64 if source.dtype == "int16" else np.int32)
        name = old_bias.name if old_bias else f"{layer.name}/bias"
        return _cut(weights, positions), Tensor(
            values.shape, values.dtype.name, True, name=name, values=values
        )

    def _operator(self, layer: Layer) -> Operator:
        operator, source, results = layer.operator, layer.inputs[0], self._left(layer.outputs[0])
        assert source is not None
        match operator:
            case described.Slice(begin=begin, size=size):
                start, count = int((self._left(source) < begin[-1]).sum()), len(results)
                return replace(operator, begin=(*begin[:-1], start), size=(*size[:-1], count))
            case described.Split(axis=axis) if axis == len(source.shape) - 1:
                return replace(operator, sizes=tuple(len(self._left(t)) for t in layer.outputs))
            case described.Unary() | described.Binary():
                operands = tuple(_with_channels(each, results) for each in operator.operands)
                rescale = operator.rescale and _with_channels(operator.rescale, results)
                return replace(operator, rescale=rescale, operands=operands)
            case described.Convolution() | described.Dense() | described.Reduce() if (
                operator.rescale
            ):
                return replace(operator, rescale=_with_channels(operator.rescale, results))
        return operator


def _with_channels(rescale: Rescale, channels: Ints) -> Rescale:
    if len(rescale.scales) < 2:
        return rescale
    return replace(rescale, scales=tuple(rescale.scales[index] for index in channels.tolist()))


def _cut(tensor: Tensor, positions: Mapping[int, Ints]) -> Tensor:
    """The part of a tensor at these positions, along the axes by which they are keyed."""
    kept = [np.arange(extent) for extent in tensor.shape]
    for axis, own in positions.items():
        kept[axis] = own
    quantization = tensor.quantization
    if quantization and len(quantization.scales) > 1:
        own, count = kept[quantization.axis], len(quantization.scales)
        scales, zero_points = (
            tuple(np.resize(column, count)[own].tolist())
            for column in (quantization.scales, quantization.zero_points)
        )
        quantization = Quantization(scales, zero_points, quantization.axis)
    part = Tensor(
        map(len, kept),
        tensor.dtype,
        tensor.is_constant,
        name=tensor.name,
        quantization=quantization,
        source=tensor.source,
    )
    part.kept = KeptPositions.of(tensor.shape, kept)
    if tensor.values is not None:
        part.values = np.ascontiguousarray(part.kept.taken(tensor.values))
    return part
