"""What the two interpreters that can serve as a .tflite model's reference have in common."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from functools import cached_property
from typing import Any, ClassVar

from cascader.frontends.front_end import Tensors
from cascader.frontends.tflite.editing import EditableModel, pack
from cascader.frontends.tflite.model import Subgraph
from cascader.graph.layer import Network


class HostRuntime(ABC):
    """One model, less the operators at the indices in `without`, whose results become inputs.

    An interpreter cannot stop between operators. So an inference is run again whenever another of
    those results is known, after the earlier inferences have restored the variables. `resized` is
    the model as read with other input shapes. With `ends` it takes and gives that graph's
    tensors instead. Nothing is loaded before the first run.
    """

    name: ClassVar[str]

    def __init__(
        self,
        content: bytes,
        without: Collection[int] = (),
        resized: Network | None = None,
        ends: Subgraph | None = None,
    ) -> None:
        self._ends = ends
        self._content, self._without, self._resized = content, without, resized
        self._history: list[Tensors] = []

    def run(self, given: Tensors, keep: bool = True) -> Tensors:
        """Every tensor of the main subgraph that is an output or no constant.

        Inputs not given are zeros.
        Without `keep`, variables are afterwards as if it had never happened.
        """
        given = self._completed(given)
        values = {**self._invoke(given), **given}
        if keep and self._has_state:
            self._history.append(given)
        tensors, buffers = self._edited.graph.tensors, self._edited.model.buffers
        ends = {*given, *map(int, self._edited.graph.outputs)}
        return {
            index: array
            for index, array in values.items()
            if index in ends or (index < self._own and _is_computed(tensors[index], buffers))
        }

    @cached_property
    def _edited(self) -> EditableModel:
        edited = EditableModel(self._content, self._schema())
        self._own = len(edited.graph.tensors)
        if self._resized:
            edited.resize(self._resized)
        operators = list(edited.graph.operators or ())
        if self._ends:
            edited.keep_between(self._ends.inputs, self._ends.outputs, self._without)
        else:
            edited.cut_out([operators[index] for index in self._without])
        # An offline plan would make tensors share their bytes.
        edited.model.metadata = edited.model.signatureDefs = None
        self._adapt(edited)
        return edited

    @cached_property
    def _packed(self) -> bytes:
        return pack(self._edited.model)

    @cached_property
    def _has_state(self) -> bool:
        handle = self._edited.schema.TensorType.RESOURCE
        tensors = (t for graph in self._edited.model.subgraphs for t in graph.tensors or ())
        return any(tensor.isVariable or tensor.type == handle for tensor in tensors)

    @abstractmethod
    def _schema(self) -> Any:
        """The generated schema. Raises NoReference if the interpreter is not installed."""

    @abstractmethod
    def _adapt(self, edited: EditableModel) -> None: ...

    def _completed(self, given: Tensors) -> Tensors:
        """With the results of whatever `_adapt` cut out."""
        return given

    @abstractmethod
    def _invoke(self, given: Tensors) -> Tensors:
        """A fresh interpreter's tensors after `_history` and then `given`."""


def _is_computed(tensor: Any, buffers: list[Any]) -> bool:
    data = buffers[tensor.buffer].data if buffers else None
    return bool(tensor.isVariable or data is None or not len(data))
