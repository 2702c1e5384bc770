"""Resource variables as plain variable tensors, which are read and written by copying."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.operators.layers import AS_IS, Binary, BinaryFunction, Reshape

_ACCESSES = ("read_variable", "assign_variable")


def take_over_variables(
    layers: Sequence[Layer], runs_on_npu: Callable[[Layer], bool], *, has_interpreter: bool
) -> list[Layer]:
    """`layers` with every read and write of a resource variable as a copy, or with none.

    An interpreter keeps its own memory for a resource variable, so one access left to it would see
    other contents than the NPU's. It also starts each variable tensor at rest, so one with other
    first values is held in disguise. Generated C can give a variable any first value, and copy what
    the NPU cannot. Either way the initialiser has nothing left to do.
    """
    copies, disguises = {}, dict[Tensor, _Disguise]()
    for layer in filter(_is_access, layers):
        copy = replace(layer, operator=Reshape(), inputs=layer.inputs[-1:])
        [variable] = copy.inputs if layer.op == "read_variable" else copy.outputs or [None]
        if not (variable and variable.is_variable and variable.values is not None):
            return list(layers)
        if has_interpreter and not variable.starts_at_rest and "float" not in variable.dtype:
            disguises[variable] = disguises.get(variable) or _disguise(variable)
            copy = _through(copy, disguises[variable])
        on_npu = runs_on_npu(copy)
        if has_interpreter and not (on_npu and (variable.starts_at_rest or variable in disguises)):
            return list(layers)
        copies[layer] = copy if on_npu else replace(copy, op="reshape")
    is_needed = not copies or any(layer.op.startswith("hashtable") for layer in layers)
    return [copies.get(each, each) for each in layers if each.op != "call_once" or is_needed]


def _is_access(layer: Layer) -> bool:
    return layer.op in _ACCESSES and not isinstance(layer.operator, Reshape | Binary)


class _Disguise(NamedTuple):
    """The held bits differ from the variable's in those of `mask`. At rest they are its first."""

    held: Tensor
    mask: np.ndarray


def _disguise(variable: Tensor) -> _Disguise:
    held = Tensor(
        variable.shape,
        variable.dtype,
        name=variable.name,
        quantization=variable.quantization,
        is_variable=True,
    )
    held.values = np.full(held.shape, held.resting_value, held.dtype)
    return _Disguise(held, held.values ^ np.asarray(variable.values))


def _through(copy: Layer, disguise: _Disguise) -> Layer:
    """An exclusive or takes the copy's place."""
    reads = copy.op == "read_variable"
    source, result = (disguise.held, copy.outputs[0]) if reads else (copy.inputs[0], disguise.held)
    values = disguise.mask
    mask = Tensor(
        values.shape, result.dtype, True, name=f"{disguise.held.name}/mask", values=values
    )
    operator = Binary(BinaryFunction.BITWISE_XOR, rescale=AS_IS)
    return replace(copy, operator=operator, inputs=(source, mask), outputs=(result,))
