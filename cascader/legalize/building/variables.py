"""Resource variables as plain variable tensors, which are read and written by copying."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from cascader.graph.layer import Layer
from cascader.operators.layers import Reshape

_ACCESSES = ("read_variable", "assign_variable")


def take_over_variables(
    layers: Sequence[Layer], runs_on_npu: Callable[[Layer], bool], *, has_interpreter: bool
) -> list[Layer]:
    """`layers` with every read and write of a resource variable as a copy, or with none.

    An interpreter keeps its own memory for a resource variable, so one access left to it would see
    other contents than the NPU's. It also starts each variable tensor at rest. Generated C can give
    a variable any first value, and copy what the NPU cannot. Either way the initialiser has nothing
    left to do.
    """
    copies = {}
    for layer in filter(_is_access, layers):
        copy = replace(layer, operator=Reshape(), inputs=layer.inputs[-1:])
        [variable] = copy.inputs if layer.op == "read_variable" else copy.outputs or [None]
        if not (variable and variable.is_variable and variable.values is not None):
            return list(layers)
        on_npu = runs_on_npu(copy)
        if has_interpreter and not (on_npu and variable.starts_at_rest):
            return list(layers)
        copies[layer] = copy if on_npu else replace(copy, op="reshape")
    is_needed = not copies or any(layer.op.startswith("hashtable") for layer in layers)
    return [copies.get(each, each) for each in layers if each.op != "call_once" or is_needed]


def _is_access(layer: Layer) -> bool:
    return layer.op in _ACCESSES and not isinstance(layer.operator, Reshape)
