"""Replaces any function of one 8-bit tensor by its table, however many layers spell it out.

ExecuTorch writes a leaky ReLU as two clamps, a product and a sum, and the division of a mean as a
product with a scalar. Keras writes a swish as a logistic and a product. As a table, each can join
the operation that computes its input.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.legalize.building.evaluation import can_evaluate, evaluate
from cascader.legalize.rules.tables import every_value
from cascader.operators.layers import AS_IS, Unary, UnaryFunction

MAX_LAYERS = 32  # in one function


def tabulate(draft: Draft) -> None:
    steps = {
        layer.outputs[0]: (at, layer)
        for at, layer in enumerate(draft.layers)
        if layer not in draft.fixed and _is_step(layer)
    }
    # Alone, such a layer has nothing to gain: fusion takes it as it is.
    in_one = {builder.layer for builder in draft.builders if len(builder.parts) == 1}
    tables = {}
    for _, layer in steps.values():
        found = _function(layer, steps)
        if found and not (len(found[1]) == 1 and layer in in_one):
            source, function = found
            operator, is_assumed = _table(source, function), any(f.is_assumed for f in function)
            tables[layer] = replace(
                layer, operator=operator, inputs=(source,), is_assumed=is_assumed
            )
    draft.revise([tables.get(layer, layer) for layer in draft.layers])


def _is_step(layer: Layer) -> bool:
    """Whether the layer does the same to every element."""
    operator = layer.operator
    if (
        not can_evaluate(operator)
        or layer.outputs[0].is_constant
        or layer.inexact
        or layer.has_effects
    ):
        return False
    if isinstance(operator, Unary) and operator.rescale and len(operator.rescale.scales) > 1:
        return False
    return all(
        tensor.shape == layer.outputs[0].shape
        if tensor.values is None
        else tensor.values.min() == tensor.values.max()
        for tensor in filter(None, layer.inputs)
    )


def _function(
    last: Layer, steps: Mapping[Tensor, tuple[int, Layer]]
) -> tuple[Tensor, list[Layer]] | None:
    """From the nearest 8-bit tensor through which everything that varies has passed."""
    result, operator = last.outputs[0], last.operator
    is_rescale = isinstance(operator, Unary) and operator.function is UnaryFunction.QUANTIZE
    only_clamps = is_rescale and getattr(operator, "rescale", AS_IS).only_clamps
    if result.dtype != "int8" or only_clamps:
        return None
    function: list[Layer] = []
    sources = {result}
    while len(function) < MAX_LAYERS and (known := sources & steps.keys()):
        _, layer = max((steps[tensor] for tensor in known), key=lambda step: step[0])
        function.append(layer)
        sources -= {*layer.outputs}
        sources |= {tensor for tensor in layer.inputs if tensor and tensor.values is None}
        if len(sources) == 1 and (source := next(iter(sources))).dtype == "int8":
            return (source, function[::-1]) if source.shape == result.shape else None
    return None


def _table(source: Tensor, function: Sequence[Layer]) -> Unary:
    known = {source: every_value("int8").astype("int8")}
    for layer in function:
        inputs = [known[t] if t.values is None else t.values.flat[:1] for t in layer.inputs if t]
        known[layer.outputs[0]] = evaluate(layer.operator, inputs, layer.outputs[0].dtype)
    return Unary(UnaryFunction.LOOKUP, table=tuple(known[function[-1].outputs[0]].tolist()))
