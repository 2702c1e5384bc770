"""Chains of layers that one layer can stand for, with the same result.

PAD, then a convolution or a max pool                 -> the same with more padding
SPACE_TO_BATCH_ND, a convolution, BATCH_TO_SPACE_ND   -> a dilated convolution
TRANSPOSE, then the right side of a matrix product     -> a product that reads it in that order
"""

from collections.abc import Mapping

import msgspec
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import quantization_of, value_range
from cascader.legalize.building.moves import fill_value
from cascader.operators import layers
from cascader.operators.geometry import NO_PADDING, Padding, Window

_Convolution = layers.Conv2D | layers.DepthwiseConv2D


def merge_transpose(layer: Layer, producers: Mapping[Tensor, Layer]) -> Layer | None:
    """Attention transposes its keys for a product that, on a U85, wants them as they were."""
    operator = layer.operator
    if not isinstance(operator, layers.BatchMatMul) or operator.permutation:
        return None
    if (right := layer.inputs[1]) is None or (before := producers.get(right)) is None:
        return None
    if not isinstance(before.operator, layers.Transpose) or not _keeps_values(before):
        return None
    keys = before.inputs[0]
    if not keys or keys.is_constant:  # a constant may become weights, which are read as stored
        return None
    if before.operator.shape or right.shape != before.operator.result_shape(keys.shape):
        return None
    permuted = replace(operator, permutation=before.operator.permutation)
    return replace(layer, operator=permuted, inputs=(layer.inputs[0], keys))


def merge_producers(layer: Layer, producers: Mapping[Tensor, Layer]) -> Layer | None:
    """One layer for `layer` and those before it, which stay only if something else reads them."""

    def before(reader: Layer | None) -> Layer | None:
        feature_map = reader.inputs[0] if reader and reader.inputs else None
        return producers.get(feature_map) if feature_map else None

    previous = before(layer)
    if previous is None:
        return None
    first = before(previous)
    return _with_pad(previous, layer) or (first and _dilated(first, previous, layer))


def _with_pad(pad: Layer, reader: Layer) -> Layer | None:
    operator = reader.operator
    if not isinstance(operator, _Convolution | layers.Pool2D):
        return None
    if not isinstance(pad.operator, layers.Pad) or pad.operator.mirror or not _keeps_values(pad):
        return None
    batch, (top, bottom), (left, right), depth = pad.operator.widths
    if any((*batch, *depth)) or fill_value(pad) != _neutral_value(operator, pad.outputs[0]):
        return None
    own = operator.padding
    total = Padding(own.top + top, own.left + left, own.bottom + bottom, own.right + right)
    if not _reaches_input(operator.window, total):
        return None
    inputs = (pad.inputs[0], *reader.inputs[1:])
    return replace(reader, operator=replace(operator, padding=total), inputs=inputs)


def _dilated(spread: Layer, middle: Layer, gather: Layer) -> Layer | None:
    match spread.operator, middle.operator, gather.operator:
        case layers.SpaceToBatch(block, padding), convolution, layers.BatchToSpace(again, crops):
            if not isinstance(convolution, _Convolution) or block != again:
                return None
        case _:
            return None
    plain = Window(convolution.window.height, convolution.window.width)
    if (convolution.window, convolution.padding) != (plain, NO_PADDING):
        return None
    window = msgspec.structs.replace(plain, dilation_y=block[0], dilation_x=block[1])
    total = Padding(*(added - cropped for added, cropped in zip(padding, crops, strict=True)))
    if min(total) < 0 or not (_keeps_values(spread) and _keeps_values(gather)):
        return None
    operator = replace(convolution, window=window, padding=total)
    inputs = (spread.inputs[0], *middle.inputs[1:])
    merged = replace(middle, operator=operator, inputs=inputs, outputs=gather.outputs)
    return replace(merged, name=gather.name) if _reaches_input(window, total) else None


def _keeps_values(layer: Layer) -> bool:
    """Whether the layer's result holds the integers of its input, with the same meaning."""
    source, result = layer.inputs[0], layer.outputs[0]
    if source is None or source.is_variable or "int" not in result.dtype:
        return False
    return (source.dtype, quantization_of(source)) == (result.dtype, quantization_of(result))


def _reaches_input(window: Window, padding: Padding) -> bool:
    """Whether no window lies wholly in the padding."""
    rows, columns = max(padding.top, padding.bottom), max(padding.left, padding.right)
    return rows < window.span_y and columns < window.span_x


def _neutral_value(operator: _Convolution | layers.Pool2D, feature_map: Tensor) -> int | None:
    """The stored value that has the same effect on the operator as its own padding."""
    if isinstance(operator, layers.Pool2D):
        # An average leaves padding out of its count, so no value stands for it.
        is_max = operator.reduction is layers.Reduction.MAX
        return value_range(feature_map.dtype)[0] if is_max else None
    rescale = operator.rescale
    return rescale.input_zero_point if rescale else quantization_of(feature_map).zero_point
