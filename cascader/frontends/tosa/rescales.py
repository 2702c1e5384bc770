"""Folds the rescales around an operation into its layer.

TOSA widens each operand to int32, operates, and narrows the result, in operators of their own.
Every fold here is exact whatever the NPU: whether the layer then takes one operation or several
is for its rule to decide. A layer that nothing reads any more is left for the caller to drop.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.rules.rescaled.elementwise import is_unscaled
from cascader.operators.layers import Convolution, Dense, Rescale
from cascader.operators.rescaled import (
    AS_IS,
    Requantize,
    RescaledArithmetic,
    RescaledSum,
)

_WIDE = ("int32", "int64")


def fold_rescales(layers: Sequence[Layer], outputs: Collection[Tensor]) -> list[Layer]:
    readers = Counter([*outputs, *(tensor for layer in layers for tensor in layer.inputs)])
    producers: dict[Tensor | None, Layer] = {}
    folded = []
    for layer in layers:
        layer = _with_operands(layer, producers)
        before = producers.get(layer.inputs[0]) if layer.inputs else None
        if before and readers[layer.inputs[0]] == 1:
            layer = _joined(before, layer) or layer
        producers |= dict.fromkeys(layer.outputs, layer)
        folded.append(layer)
    return folded


def _widening(layer: Layer | None) -> Rescale | None:
    """The one scale by which a layer only brings its input to int32."""
    if layer and isinstance(layer.operator, Requantize) and layer.outputs[0].dtype == "int32":
        source, rescale = layer.inputs[0], layer.operator.rescale
        return rescale if source and source.dtype != "int64" and len(rescale.scales) == 1 else None
    return None


def _with_operands(layer: Layer, producers: dict[Tensor | None, Layer]) -> Layer:
    """Each reader widens for itself, so that the wide tensor need not wait in memory for it."""
    inputs, origins = list(layer.inputs), [producers.get(tensor) for tensor in layer.inputs]
    match operator := layer.operator:
        case RescaledArithmetic():
            operands = list(operator.operands)
            for index, origin in enumerate(origins):
                if origin and operands[index] == AS_IS and (rescale := _widening(origin)):
                    inputs[index], operands[index] = origin.inputs[0], rescale
            operator = replace(operator, operands=tuple(operands))
        case RescaledSum() if (rescale := _widening(origins[0])) and is_unscaled(rescale):
            assert origins[0]
            inputs[0] = origins[0].inputs[0]
            centred = replace(operator.rescale, input_zero_point=rescale.input_zero_point)
            operator = replace(operator, rescale=centred)
    return replace(layer, operator=operator, inputs=tuple(inputs))


def _joined(first: Layer, second: Layer) -> Layer | None:
    """One layer for `first` and for the only one that reads its result."""
    operator: Any = first.operator
    own: Rescale | None = getattr(operator, "rescale", None)
    if own is None:
        return None
    is_exact = first.outputs[0].dtype in _WIDE and is_unscaled(own)
    match second.operator:
        case RescaledSum(axes) if is_exact and isinstance(operator, RescaledSum):
            operator = replace(operator, axes=tuple(sorted({*operator.axes, *axes})))
            rescale = replace(second.operator.rescale, input_zero_point=own.input_zero_point)
        case Requantize(after) if is_exact:
            if len(after.scales) > 1 and not isinstance(operator, Convolution | Dense):
                return None
            rescale = replace(after, input_zero_point=own.input_zero_point)
        case Requantize(after) if after.clamp and after == Rescale(clamp=after.clamp):
            if first.outputs[0].dtype != second.outputs[0].dtype:
                return None
            low, high = after.clamp
            least, most = (min(max(end, low), high) for end in own.clamp or after.clamp)
            rescale = replace(own, clamp=(least, most))
        case _:
            return None
    return replace(first, operator=replace(operator, rescale=rescale), outputs=second.outputs)
