"""A lookup takes whole tensors in any shape, so a reshape beside it need not become a copy."""

from collections import Counter

from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.operators.layers import Lookup, Reshape


def absorb_reshapes(draft: Draft) -> None:
    free = [layer for layer in draft.layers if layer not in draft.fixed]
    lookups = [layer for layer in free if isinstance(layer.operator, Lookup)]
    if not lookups:
        return
    reshapes = [
        each for each in free if isinstance(each.operator, Reshape) and not each.has_effects
    ]
    before: dict[Tensor | None, Layer] = {each.outputs[0]: each for each in reshapes}
    readers = Counter([*(t for each in draft.layers for t in each.inputs), *draft.network.outputs])
    after = {each.inputs[0]: each for each in reshapes if readers[each.inputs[0]] == 1}
    changed: dict[Layer, Layer | None] = {}

    def source_of(tensor: Tensor | None) -> Tensor | None:
        is_reshaped = tensor in before and before[tensor] not in changed
        return source_of(before[tensor].inputs[0]) if is_reshaped else tensor

    for lookup in lookups:
        inputs, outputs = tuple(map(source_of, lookup.inputs)), lookup.outputs
        while reshape := after.get(outputs[0]):
            changed[reshape], outputs = None, reshape.outputs
        changed[lookup] = replace(lookup, inputs=inputs, outputs=outputs)
    draft.revise([new for layer in draft.layers if (new := changed.get(layer, layer))])
