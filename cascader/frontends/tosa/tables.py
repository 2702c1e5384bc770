"""Replaces any function of one 8-bit tensor by its table, however many layers spell it out.

ExecuTorch writes a leaky ReLU as two clamps, a product and a sum, and the division of a mean as a
product with a scalar. As a table, each can join the operation that computes its input.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.rules.rescaled.evaluation import can_evaluate, evaluate
from cascader.legalize.rules.tables import every_value
from cascader.operators.integer import Lookup
from cascader.operators.layers import Rescale
from cascader.operators.rescaled import Requantize

MAX_LAYERS = 32  # in one function


def tabulate(layers: Sequence[Layer]) -> list[Layer]:
    steps = {layer.outputs[0]: (at, layer) for at, layer in enumerate(layers) if _is_step(layer)}
    return [(_is_step(layer) and _as_table(layer, steps)) or layer for layer in layers]


def _is_step(layer: Layer) -> bool:
    """Whether the layer does the same to every element."""
    operator = layer.operator
    if not can_evaluate(operator) or layer.outputs[0].is_constant:
        return False
    if isinstance(operator, Requantize) and len(operator.rescale.scales) > 1:
        return False
    return all(
        tensor.shape == layer.outputs[0].shape
        if tensor.values is None
        else tensor.values.min() == tensor.values.max()
        for tensor in filter(None, layer.inputs)
    )


def _as_table(last: Layer, steps: Mapping[Tensor, tuple[int, Layer]]) -> Layer | None:
    """From the nearest 8-bit tensor through which everything that varies has passed."""
    result, operator = last.outputs[0], last.operator
    only_clamps = isinstance(operator, Requantize) and operator.rescale == Rescale(
        clamp=operator.rescale.clamp
    )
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
            return replace(last, operator=_table(source, function[::-1]), inputs=(source,))
    return None


def _table(source: Tensor, function: Sequence[Layer]) -> Lookup:
    known = {source: every_value("int8").astype("int8")}
    for layer in function:
        inputs = [known[t] if t.values is None else t.values.flat[:1] for t in layer.inputs if t]
        known[layer.outputs[0]] = evaluate(layer.operator, inputs, layer.outputs[0].dtype)
    return Lookup(known[function[-1].outputs[0]])
