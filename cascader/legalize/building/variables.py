"""Resource variables as plain variable tensors, which the NPU reads and writes by copying."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.operators.layers import Reshape


def take_over_variables(
    layers: Sequence[Layer], runs_on_npu: Callable[[Layer], bool]
) -> list[Layer]:
    """`layers` with every read and write of a resource variable as a copy, or with none.

    The runtime keeps its own memory for a resource variable, so one access left to it would see
    other contents than the NPU's. Variables start at rest, so once they are taken over their
    initialiser has nothing left to do.
    """
    accesses = [layer for layer in layers if layer.op in ("read_variable", "assign_variable")]
    copies = {
        layer: replace(layer, operator=Reshape(), inputs=layer.inputs[-1:]) for layer in accesses
    }
    for layer, copy in copies.items():
        tensors = copy.inputs if layer.op == "read_variable" else copy.outputs
        if not (tensors and tensors[0] and _starts_at_rest(tensors[0]) and runs_on_npu(copy)):
            return list(layers)
    taken = [copies.get(layer, layer) for layer in layers]
    if copies and not any(layer.op.startswith("hashtable") for layer in taken):
        return [layer for layer in taken if layer.op != "call_once"]
    return taken


def _starts_at_rest(variable: Tensor) -> bool:
    """Whether its initial value is what TFLite Micro resets a variable tensor to."""
    known = variable.is_variable and variable.values is not None
    return known and bool(np.all(variable.values == variable.resting_value))
