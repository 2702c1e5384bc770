"""One operator of a .tflite file while it is being read, and what reading it gives."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct

from cascader.graph.tensor import Tensor
from cascader.operators.geometry import Extents, InconsistentError
from cascader.operators.layers import Fused, Operator, Quantization

_ACTIVATIONS = (Fused.NONE, Fused.RELU, Fused.RELU_N1_TO_1, Fused.RELU6, Fused.TANH)


class OpaqueError(Exception):
    """The operator is valid, but no description fits it. The message is the reason."""


class Reading(NamedTuple):
    operator: Operator
    operands: tuple[Tensor | None, ...]  # the inputs that are data rather than parameters
    shapes: tuple[Extents, ...]  # of the outputs
    adapted: bool = False  # a size in the file was changed to suit a new input shape
    inexact: str | None = None  # how the NPU's result can differ from LiteRT's
    note: str | None = None  # for the report

    @staticmethod
    def of(operator: Operator, *operands: Tensor | None) -> "Reading":
        """With the one result that the operator's own rule gives."""
        shapes = (tensor.shape if tensor else () for tensor in operands)
        return Reading(operator, operands, (operator.result_shape(*shapes),))


class Node(Struct, frozen=True):
    code: str
    options: Mapping[str, Any]
    inputs: tuple[Tensor | None, ...]
    stated_inputs: tuple[Extents, ...]  # shapes as the file gives them
    stated_outputs: tuple[Extents, ...]
    intermediates: tuple[Quantization | None, ...]
    resized: bool  # the user gave the model another input shape, and it reaches this operator

    def optional(self, index: int) -> Tensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def input(self, index: int, rank: int | None = None) -> Tensor:
        tensor = self.optional(index)
        if tensor is None:
            raise InconsistentError(f"input {index} is missing")
        require(
            rank in (None, len(tensor.shape)),
            f"input {index} has shape {list(tensor.shape)}, but needs {rank} axes",
        )
        return tensor

    def parameter(self, index: int, what: str, count: int | None = None) -> Extents:
        """The whole numbers in a constant input."""
        tensor = self.input(index)
        if tensor.values is None:
            raise OpaqueError(f"its {what} is computed at run time; the NPU needs a constant")
        require(np.issubdtype(tensor.dtype, np.integer), f"its {what} is {tensor.dtype}")
        found = math.prod(tensor.shape)
        require(count in (None, found), f"its {what} has {found} entries, not {count}")
        return tuple(tensor.values.ravel().tolist())

    @property
    def fused(self) -> Fused:
        code = self.options.get("fused_activation_function", 0)
        if not 0 <= code < len(_ACTIVATIONS):
            raise OpaqueError(f"the NPU has no fused activation with code {code}")
        return _ACTIVATIONS[code]


def require(condition: object, fault: str) -> None:
    if not condition:
        raise InconsistentError(fault)


def axis_of(axis: int, rank: int) -> int:
    """An axis counted from the front, whichever end the file counts it from."""
    require(-rank <= axis < rank, f"axis {axis} does not exist among {rank}")
    return axis % rank
