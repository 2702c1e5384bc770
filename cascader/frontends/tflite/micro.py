"""The reference where LiteRT gives none: TFLite Micro itself, from the `tflite-micro` wheel."""

import math
from typing import Any

import numpy as np

from cascader.frontends.front_end import NoReference, Tensors
from cascader.frontends.tflite.editing import EditableModel
from cascader.frontends.tflite.runtime import HostRuntime

_WIDEST_ELEMENT_BYTES = 8
_SCRATCH_BYTES = 128 << 20  # pages that are never touched cost nothing


class Micro(HostRuntime):
    name = "TFLite Micro"

    def _schema(self) -> Any:
        try:
            from tflite_micro.python.tflite_micro import runtime
        except ImportError:
            raise NoReference("TFLite Micro is not installed (pip install tflite-micro)") from None
        return runtime.schema_fb

    def _adapt(self, edited: EditableModel) -> None:
        """It is what a board runs, so it takes the model as it is."""

    def _invoke(self, given: Tensors) -> Tensors:
        from tflite_micro.python.tflite_micro.runtime import Interpreter, InterpreterConfig

        graph = self._edited.graph
        written = {int(index) for operator in graph.operators for index in operator.outputs}
        written |= {*map(int, graph.outputs)}  # which may be constants
        written |= {index for index, tensor in enumerate(graph.tensors) if tensor.isVariable}
        tensors = (t for each in self._edited.model.subgraphs for t in each.tensors or ())
        elements = sum(math.prod(map(int, t.shape)) for t in tensors if t.shape is not None)
        try:
            interpreter = Interpreter.from_bytes(
                self._packed,
                arena_size=elements * _WIDEST_ELEMENT_BYTES + _SCRATCH_BYTES,
                intrepreter_config=InterpreterConfig.kPreserveAllTensors,
            )
            for inputs in (*self._history, given):
                for position, index in enumerate(graph.inputs):
                    port = interpreter.get_input_details(position)
                    values = inputs.get(index, np.zeros(port["shape"], port["dtype"]))
                    interpreter.set_input(values.reshape(port["shape"]), position)
                interpreter.invoke()
        except RuntimeError:
            raise NoReference("TFLite Micro cannot run the model") from None
        handle = self._edited.schema.TensorType.RESOURCE
        return {
            index: np.zeros((), np.int32)
            if graph.tensors[index].type == handle
            else np.array(interpreter.GetTensor(index, 0)["tensor_data"])
            for index in written
        }
