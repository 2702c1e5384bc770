"""Folds the rescales around an operation into its layer.

TOSA widens each operand to int32, operates, and narrows the result, in operators of their own.
Every fold here is exact whatever the NPU: whether the layer then takes one operation or several
is for its rule to decide.
"""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.operators.layers import (
    AS_IS,
    Binary,
    BinaryFunction,
    Convolution,
    Dense,
    Reduce,
    Rescale,
    Unary,
    UnaryFunction,
)

_WIDE = ("int32", "int64")


def fold_rescales(draft: Draft) -> None:
    draft.revise(folded(draft.layers, draft.network.outputs, draft.fixed))


def folded(
    layers: Sequence[Layer], outputs: Collection[Tensor], fixed: Collection[Layer] = ()
) -> list[Layer]:
    """A layer that nothing reads any more is left for the caller to drop."""
    readers = Counter([*outputs, *(tensor for layer in layers for tensor in layer.inputs)])
    producers: dict[Tensor | None, Layer] = {}
    result = []
    for layer in layers:
        if _rescale_of(layer) and not (layer in fixed or layer.inexact or layer.has_effects):
            layer = _with_operands(layer, producers)
            before = producers.get(layer.inputs[0])
            if before and readers[layer.inputs[0]] == 1:
                layer = _joined(before, layer) or layer
            producers |= dict.fromkeys(layer.outputs, layer)
        result.append(layer)
    return result


def _rescale_of(layer: Layer) -> Rescale | None:
    return getattr(layer.operator, "rescale", None)


def _lone_rescale(layer: Layer | None) -> Rescale | None:
    """That of a layer that does nothing else."""
    if not (layer and isinstance(layer.operator, Unary) and (source := layer.inputs[0])):
        return None
    is_lone = layer.operator.function is UnaryFunction.QUANTIZE
    return layer.operator.rescale if is_lone and source.shape == layer.outputs[0].shape else None


def _widening(layer: Layer | None) -> Rescale | None:
    """The one scale by which a layer only brings its input to int32."""
    if layer and (rescale := _lone_rescale(layer)) and layer.outputs[0].dtype == "int32":
        is_plain = len(rescale.scales) == 1 and not (rescale.clamp or layer.is_assumed)
        source = layer.inputs[0]
        return rescale if is_plain and source and source.dtype != "int64" else None
    return None


def _with_operands(layer: Layer, producers: Mapping[Tensor | None, Layer]) -> Layer:
    """Each reader widens for itself, so that the wide tensor need not wait in memory for it."""
    inputs, origins = list(layer.inputs), [producers.get(tensor) for tensor in layer.inputs]
    match operator := layer.operator:
        case Binary(BinaryFunction.SHIFT_LEFT | BinaryFunction.SHIFT_ZEROS_IN):
            pass  # they depend on the width of their input
        case Binary() | Unary(UnaryFunction.ABS | UnaryFunction.CLZ):
            operands = list(operator.operands)
            for index, origin in enumerate(origins):
                if origin and operands[index] == AS_IS and (rescale := _widening(origin)):
                    inputs[index], operands[index] = origin.inputs[0], rescale
            operator = replace(operator, operands=tuple(operands))
        case Reduce(rescale=Rescale() as own) if (
            rescale := _widening(origins[0])
        ) and rescale.is_unscaled:
            assert origins[0]
            inputs[0] = origins[0].inputs[0]
            centred = replace(own, input_zero_point=rescale.input_zero_point)
            operator = replace(operator, rescale=centred)
    is_same = tuple(inputs) == layer.inputs
    return layer if is_same else replace(layer, operator=operator, inputs=tuple(inputs))


def _joined(first: Layer, second: Layer) -> Layer | None:
    """One layer for `first` and for the only one that reads its result."""
    operator: Any = first.operator
    own, after, source = _rescale_of(first), _rescale_of(second), first.inputs[0]
    assert own and after and source
    between, result = first.outputs[0], second.outputs[0]
    is_exact = between.dtype in _WIDE and own.is_unscaled and not own.clamp
    rescale = replace(after, input_zero_point=own.input_zero_point)
    if isinstance(second.operator, Reduce) and isinstance(operator, Reduce):
        if not is_exact or len(source.shape) != len(between.shape):
            return None
        operator = replace(operator, axes=tuple(sorted({*operator.axes, *second.operator.axes})))
    elif not _lone_rescale(second):
        return None
    elif is_exact:
        if len(after.scales) > 1 and not isinstance(operator, Convolution | Dense):
            return None
    elif after.clamp and after == Rescale(clamp=after.clamp) and between.dtype == result.dtype:
        low, high = after.clamp
        least, most = (min(max(end, low), high) for end in own.clamp or after.clamp)
        rescale = replace(own, clamp=(least, most))
    else:
        return None
    operator, is_assumed = replace(operator, rescale=rescale), first.is_assumed or second.is_assumed
    return replace(first, operator=operator, outputs=second.outputs, is_assumed=is_assumed)
