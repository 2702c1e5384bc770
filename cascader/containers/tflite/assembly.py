"""Assembles a compiled `.tflite` from tensors and operators, some of them an original's."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from cascader.containers.tflite.compiled_file import (
    ALLOCATION_METADATA,
    NPU_OPERATOR,
    SEAL_METADATA,
    UNPLACED,
)
from cascader.frontends.tflite.editing import EditableModel, pack

_SCHEMA_VERSION = 3
_SEAL_VERSION = b"1"
_ETHOS_U = 1  # the operator's one option: the kind of coprocessor


class Assembly:
    """New subgraphs in place of an original's, whose others, signatures and metadata carry over.

    The original's tensors and operators are numbered through all its subgraphs.
    """

    def __init__(self, original: EditableModel | None) -> None:
        self._original = original.model if original else None
        graphs = self._original.subgraphs if self._original else ()
        self._tensors = [each for graph in graphs for each in graph.tensors or ()]
        self._operators = [each for graph in graphs for each in graph.operators or ()]
        self._made: dict[int, Any] = {}
        self._offsets_in: dict[int, list[int]] = {}
        self._codes: list[Any] = []
        self._buffers = [schema.BufferT()]  # by convention the first is empty
        self._contents: dict[bytes, int] = {b"": 0}
        self._renumbered: dict[int, int] = {}

    @property
    def _source(self) -> Any:
        assert self._original is not None
        return self._original.subgraphs[0]

    def begin_subgraph(self, number: int, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        """Later calls add to it. The first comes first."""
        self._graph = self._made[number] = schema.SubGraphT()
        self._graph.name = self._original.subgraphs[number].name if self._original else b"main"
        self._graph.tensors, self._graph.operators = [], []
        self._graph.inputs, self._graph.outputs = list(inputs), list(outputs)
        self._offsets = self._offsets_in.setdefault(number, [])

    def stored(self, tensor: int) -> bytes:
        """What the original holds for one of its tensors."""
        return self._data(self._tensors[tensor].buffer)

    def add_tensor(
        self, name: str, shape: Sequence[int], dtype: str, data: bytes = b"", offset: int = UNPLACED
    ) -> int:
        tensor = schema.TensorT()
        tensor.name, tensor.shape = name, list(shape)
        tensor.type = getattr(schema.TensorType, dtype.upper())
        return self._append(tensor, data, offset)

    def add_variable(
        self, name: str, shape: Sequence[int], dtype: str, zero_point: int, offset: int
    ) -> int:
        """The runtime fills it with its zero point if it is of int8, and otherwise with zero."""
        index = self.add_tensor(name, shape, dtype, offset=offset)
        tensor = self._graph.tensors[index]
        tensor.isVariable = True
        tensor.quantization = schema.QuantizationParametersT(scale=[1.0], zeroPoint=[zero_point])
        return index

    def keep_tensor(
        self, index: int, shape: Sequence[int] | None, data: bytes = b"", offset: int = UNPLACED
    ) -> int:
        """A tensor of the original, with `shape` if that is given."""
        tensor = copy(self._tensors[index])
        if shape is not None and list(shape) != _integers(tensor.shape):
            tensor.shape, tensor.shapeSignature = list(shape), None
        number = self._append(tensor, data, offset)
        self._renumbered.setdefault(index, number)
        return number

    def add_twin(self, index: int) -> int:
        """Another name for a tensor of the new file, at the same address."""
        tensor = copy(self._graph.tensors[index])
        tensor.name = f"twin_{len(self._offsets)}"
        return self._append(tensor, b"", self._offsets[index])

    def keep_operator(
        self,
        index: int,
        inputs: Sequence[int],
        outputs: Sequence[int],
        intermediates: Sequence[int],
    ) -> None:
        """An operator of the original, with tensors of the new file."""
        operator = copy(self._operators[index])
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        operator.intermediates = list(intermediates) or None
        self._graph.operators.append(self._recoded(operator))

    def add_npu_operator(self, inputs: Sequence[int], outputs: Sequence[int]) -> None:
        code = schema.OperatorCodeT()
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.CUSTOM
        code.customCode = NPU_OPERATOR
        operator = schema.OperatorT()
        operator.opcodeIndex = self._code_index(code)
        operator.inputs, operator.outputs = list(inputs), list(outputs)
        operator.customOptions = np.frombuffer(flexbuffers.Dumps(_ETHOS_U), np.uint8)
        self._graph.operators.append(operator)

    def finish(self, description: str, *, is_sealed: bool) -> bytes:
        self._graph = self._made[0]
        model = schema.ModelT()
        model.version, model.description = _SCHEMA_VERSION, description.encode()
        model.subgraphs, model.metadata = [self._graph], []
        if self._original:
            self._carry_over(self._original, model)
        offsets = [
            offset
            for number, graph in enumerate(model.subgraphs)
            for offset in self._offsets_in.get(number, [UNPLACED] * len(graph.tensors or ()))
        ]
        counts = len(model.subgraphs), len(offsets)
        allocation = np.array([0, *counts, *offsets], "<i4")  # 0: the version
        model.metadata.append(self._metadata(ALLOCATION_METADATA, allocation.tobytes()))
        if is_sealed:
            model.metadata.append(self._metadata(SEAL_METADATA, _SEAL_VERSION))
        model.operatorCodes, model.buffers = self._codes, self._buffers
        return pack(model)

    def _carry_over(self, original: Any, model: Any) -> None:
        # Once the NPU has taken the variables over, nothing runs the subgraph that starts them.
        was_called, is_called = map(_initialisers, (self._source, self._graph))
        idle = was_called - is_called
        for number, graph in enumerate(original.subgraphs[1:], 1):
            if number not in idle:
                model.subgraphs.append(self._made.get(number) or self._kept(graph))
            elif number < len(original.subgraphs) - 1:  # later ones keep their numbers
                model.subgraphs.append(schema.SubGraphT([], [], [], []))
                self._offsets_in[number] = []
        model.metadata += [
            self._metadata(entry.name, self._data(entry.buffer))
            for entry in original.metadata or ()
            if entry.name != ALLOCATION_METADATA.encode()
        ]
        entries = {0, *(n for n in range(len(model.subgraphs)) if n not in {*self._made, *idle})}
        signatures = original.signatureDefs or ()
        model.signatureDefs = [s for s in signatures if s.subgraphIndex in entries] or None
        for side in ("inputs", "outputs"):  # an integer end takes the name of its float one
            ends = _integers(getattr(self._source, side)), getattr(self._graph, side)
            if len(ends[0]) == len(ends[1]):
                self._renumbered.update(zip(*ends, strict=True))
        for signature in original.signatureDefs or ():
            if signature.subgraphIndex == 0:
                signature.inputs = self._named(signature.inputs or [], self._graph.inputs)
                signature.outputs = self._named(signature.outputs or [], self._graph.outputs)

    def _kept(self, graph: Any) -> Any:
        for tensor in graph.tensors or ():
            tensor.buffer = self._buffer(self._data(tensor.buffer))
        graph.operators = [self._recoded(operator) for operator in graph.operators or ()]
        return graph

    def _named(self, entries: list[Any], ends: list[int]) -> list[Any]:
        """A signature's entries, renumbered to name `ends`.

        Tools that edit a model often leave its signature pointing at some other tensor. Such an
        entry takes the one end that has no name, or else is dropped.
        """
        for entry in entries:
            entry.tensorIndex = self._renumbered.get(entry.tensorIndex)
        stale = [entry for entry in entries if entry.tensorIndex not in ends]
        unnamed = set(ends) - {entry.tensorIndex for entry in entries}
        if len(stale) == len(unnamed) == 1:
            stale[0].tensorIndex = unnamed.pop()
        return [entry for entry in entries if entry.tensorIndex in ends]

    def _data(self, index: int) -> bytes:
        assert self._original is not None
        data = self._original.buffers[index].data
        return b"" if data is None else bytes(data)

    def _buffer(self, data: bytes) -> int:
        if data not in self._contents:
            self._contents[data] = len(self._buffers)
            self._buffers.append(schema.BufferT())
            self._buffers[-1].data = np.frombuffer(data, np.uint8)
        return self._contents[data]

    def _append(self, tensor: Any, data: bytes, offset: int) -> int:
        tensor.buffer = self._buffer(data)
        self._graph.tensors.append(tensor)
        self._offsets.append(offset)
        return len(self._offsets) - 1

    def _metadata(self, name: str | bytes, data: bytes) -> Any:
        entry = schema.MetadataT()
        entry.name, entry.buffer = name, self._buffer(data)
        return entry

    def _recoded(self, operator: Any) -> Any:
        assert self._original is not None
        operator.opcodeIndex = self._code_index(self._original.operatorCodes[operator.opcodeIndex])
        return operator

    def _code_index(self, code: Any) -> int:
        """Only codes in use are listed, since firmware links a kernel for each."""
        listed = [vars(other) for other in self._codes]
        if vars(code) in listed:
            return listed.index(vars(code))
        self._codes.append(code)
        return len(listed)


def _initialisers(graph: Any) -> set[int]:
    options = (operator.builtinOptions for operator in graph.operators or ())
    return {each.initSubgraphIndex for each in options if isinstance(each, schema.CallOnceOptionsT)}


def _integers(values: Any) -> list[int]:
    return [] if values is None else [int(value) for value in values]
