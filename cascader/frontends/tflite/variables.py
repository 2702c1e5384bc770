"""Resource variables. The file names one only by a handle; here its memory gets a tensor."""

import math
from collections.abc import Iterator

import numpy as np

from cascader.frontends.tflite.model import OperatorRecord, Subgraph, TensorRecord, TfliteModel
from cascader.frontends.tflite.node import Node, require
from cascader.graph.tensor import Tensor

_Key = tuple[str, str]  # container and name
_Operands = tuple[Tensor | None, ...]


class ResourceVariables:
    def __init__(self, model: TfliteModel) -> None:
        self._initial = _initial_values(model)
        self._is_alone = len(model.subgraphs) == 1  # so nothing else gives a variable its values
        self._keys: dict[Tensor | None, _Key] = {}
        self._tensors: dict[_Key, Tensor] = {}

    @property
    def has_plain_initialiser(self) -> bool:
        """Whether just one other subgraph has variables, and only to give them first values."""
        return bool(self._initial)

    def attach(
        self, node: Node, inputs: _Operands, outputs: tuple[Tensor, ...]
    ) -> tuple[_Operands, tuple[Tensor, ...]]:
        """An operator's tensors, with a variable as a read's last input or a write's output."""
        if node.code == "VAR_HANDLE" and outputs:
            self._keys[outputs[0]] = (node.options["container"], node.options["shared_name"])
        key = self._keys.get(node.optional(0))
        if key is None or node.code not in ("READ_VARIABLE", "ASSIGN_VARIABLE"):
            return inputs, outputs
        reads = node.code == "READ_VARIABLE"
        require(len(outputs) == reads, "it has the wrong number of outputs")
        variable = self._variable(key, outputs[0] if reads else node.input(1))
        return ((*inputs, variable), outputs) if reads else (inputs, (variable,))

    def _variable(self, key: _Key, value: Tensor) -> Tensor:
        if key not in self._tensors:
            variable = self._tensors[key] = Tensor(
                value.shape,
                value.dtype,
                name=key[1] or "variable",
                quantization=value.quantization,
                is_variable=True,
            )
            initial = self._initial.get(key)
            if initial and (initial.type, initial.data.size) == (value.dtype, value.size):
                variable.values = np.frombuffer(initial.data, value.dtype).reshape(value.shape)
            elif self._is_alone:  # as TFLite Micro starts it
                variable.values = np.full(value.shape, variable.resting_value, value.dtype)
        variable = self._tensors[key]
        fits = math.prod(variable.shape) == math.prod(value.shape)
        require(fits, f"variable {variable.name!r} changes its size")
        return variable


def _initial_values(model: TfliteModel) -> dict[_Key, TensorRecord]:
    """What the initialiser assigns; nothing if any other subgraph could touch a variable too."""
    starts = (op for op in model.whole.operators if op.code == "CALL_ONCE")
    called = [op.options["init_subgraph_index"] for op in starts]
    graphs = enumerate(model.subgraphs)
    users = [n for n, graph in graphs if n and any(t.type == "resource" for t in graph.tensors)]
    return (
        dict(_assignments(model.subgraphs[users[0]]))
        if users and called == users[:1] == users
        else {}
    )


def _assignments(subgraph: Subgraph) -> Iterator[tuple[_Key, TensorRecord]]:
    handles: dict[tuple[int, ...], OperatorRecord] = {}
    for operator in subgraph.operators:
        if operator.code == "VAR_HANDLE":
            handles[operator.outputs] = operator
        elif operator.code == "ASSIGN_VARIABLE" and (handle := handles.get(operator.inputs[:-1])):
            key = handle.options["container"], handle.options["shared_name"]
            yield key, subgraph.tensors[operator.inputs[-1]]
