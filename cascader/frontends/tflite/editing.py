"""A .tflite file as objects that can be changed and packed again.

Reading needs none of this. The generated schema is LiteRT's, which is slow to import.
"""

import struct
from collections.abc import Collection, Sequence
from copy import copy
from typing import Any

import flatbuffers
import numpy as np

from cascader.device.memory import ALIGNMENT
from cascader.errors import InputError
from cascader.frontends.tflite.schema import IDENTIFIER
from cascader.graph.layer import Network
from cascader.operators.layers import Pool2D

# Which input fixes the size of the result, and which of its axes that input lists.
_SIZE_INPUTS = {
    "reshape": (1, slice(None)),
    "resize_bilinear": (1, slice(1, 3)),
    "resize_nearest": (1, slice(1, 3)),
    "transpose_conv2d": (0, slice(None)),
}
_VALID = 1  # TFLite's code for no padding


class EditableModel:
    """Tensors of the first subgraph keep their indices, and new ones follow them."""

    def __init__(self, content: bytes, schema: Any, name: object = "the model") -> None:
        self.schema = schema
        try:
            self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        except (struct.error, ValueError, TypeError, LookupError):
            raise InputError(
                f"{name} is a truncated or corrupt .tflite file; copy or export it again."
            ) from None
        for buffer in self.model.buffers or ():
            if buffer.offset > 1:  # newer converters append the data to the flatbuffer
                buffer.data = np.frombuffer(content[buffer.offset :][: buffer.size], np.uint8)
                buffer.offset = buffer.size = 0
            if buffer.data is not None and not len(buffer.data):
                buffer.data = None  # LiteRT takes an empty one, as Vela 3.0 writes, for a constant
        self.graph = self.model.subgraphs[0]

    def within(self, graph: Any) -> "EditableModel":
        """The same model, to be edited in another of its subgraphs."""
        other = copy(self)
        other.graph = graph
        return other

    def is_operator(self, operator: Any, *names: str) -> bool:
        code = self.model.operatorCodes[operator.opcodeIndex]
        builtin = max(code.builtinCode, code.deprecatedBuiltinCode)
        return any(builtin == getattr(self.schema.BuiltinOperator, name) for name in names)

    def add_tensor(self, tensor: Any) -> int:
        self.graph.tensors.append(tensor)
        return len(self.graph.tensors) - 1

    def add_constant(self, values: Sequence[int], bits: int = 32) -> int:
        buffer, tensor = self.schema.BufferT(), self.schema.TensorT()
        buffer.data = np.asarray(values, f"<i{bits // 8}").view(np.uint8)
        tensor.shape, tensor.type = [len(values)], getattr(self.schema.TensorType, f"INT{bits}")
        tensor.buffer, tensor.name = len(self.model.buffers), "constant"
        self.model.buffers.append(buffer)
        return self.add_tensor(tensor)

    def new_operator(self, name: str, inputs: list[int], output: int) -> Any:
        """The caller gives it its place in the graph."""
        code, operator = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(self.schema.BuiltinOperator, name)
        operator.opcodeIndex = len(self.model.operatorCodes)
        operator.inputs, operator.outputs = inputs, [output]
        self.model.operatorCodes.append(code)
        return operator

    def cut_out(self, operators: Sequence[Any]) -> None:
        """Remove `operators`, and make inputs of their results."""
        graph = self.graph
        results = [index for operator in operators for index in operator.outputs]
        graph.operators = [each for each in graph.operators or () if each not in operators]
        graph.inputs = list(dict.fromkeys(map(int, (*graph.inputs, *results))))

    def keep_between(
        self, inputs: Sequence[int], outputs: Sequence[int], without: Collection[int]
    ) -> None:
        """Give it other ends, and remove the operators at the indices in `without`."""
        graph = self.graph
        graph.operators = [each for i, each in enumerate(graph.operators or ()) if i not in without]
        read = {int(index) for each in graph.operators for index in each.inputs}
        # An operator that takes a shape may still reach back to the model's own input.
        own = (int(index) for index in graph.inputs if index in read)
        graph.inputs, graph.outputs = list(dict.fromkeys([*inputs, *own])), list(outputs)
        self.model.signatureDefs = None

    def resize(self, network: Network) -> None:
        """Give it the shapes of `network`, which was read from it with other input shapes."""
        for layer in network.layers:
            assert layer.source is not None
            operator = self.graph.operators[layer.source]
            if isinstance(layer.operator, Pool2D):
                window, options = layer.operator.window, operator.builtinOptions
                options.filterHeight, options.filterWidth = window.height, window.width
                if not any(layer.operator.padding):
                    options.padding = _VALID
            elif layer.op in _SIZE_INPUTS:
                position, axes = _SIZE_INPUTS[layer.op]
                size, inputs = self.add_constant(layer.outputs[0].shape[axes]), operator.inputs
                operator.inputs = [*inputs[:position], size, *inputs[position + 1 :]]
        for index, shape in shapes_of(network).items():
            self.graph.tensors[index].shape = list(shape)
            self.graph.tensors[index].shapeSignature = None


def shapes_of(network: Network) -> dict[int, tuple[int, ...]]:
    """Of its inputs and its layers' results, by their indices in the file."""
    tensors = (*network.inputs, *(tensor for layer in network.layers for tensor in layer.outputs))
    return {t.source: t.shape for t in tensors if t.source is not None}


def pack(model: Any) -> bytes:
    builder = _AligningBuilder()
    builder.Finish(model.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


class _AligningBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """The driver needs commands and weights aligned, and Python's bindings ignore `force_align`."""

    def CreateNumpyVector(self, values: np.ndarray) -> Any:
        if values.dtype == np.uint8:
            self.Prep(ALIGNMENT, values.size)
        return super().CreateNumpyVector(values)
