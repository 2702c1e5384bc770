"""The reference for .tflite models: LiteRT's reference kernels, with no delegate.

Where LiteRT differs from TFLite Micro and the NPU, the reference follows those: see
`micro_filters`, `micro_lstm` and `micro_operators`.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.frontends.front_end import NoReference, Tensors
from cascader.frontends.tflite.editing import EditableModel
from cascader.frontends.tflite.micro_filters import FilterRewriter
from cascader.frontends.tflite.micro_lstm import MicroLstm, is_plain_lstm
from cascader.frontends.tflite.micro_operators import tabulate_curves, wide_kernel
from cascader.frontends.tflite.runtime import HostRuntime


class LiteRt(HostRuntime):
    name = "LiteRT's reference kernels"

    def _schema(self) -> Any:
        try:
            from ai_edge_litert import schema_py_generated
        except ImportError:
            raise NoReference("LiteRT is not installed (pip install ai-edge-litert)") from None
        return schema_py_generated

    def _adapt(self, edited: EditableModel) -> None:
        _refuse_narrow_svdf(edited)
        model = edited.model
        kernels: dict[Any, Callable[[Tensors, Tensors], Tensors]] = {}
        for operator in edited.graph.operators:
            if is_plain_lstm(model, operator, edited.schema):
                kernels[operator] = MicroLstm(model, operator).run
            elif kernel := wide_kernel(edited, operator):
                kernels[operator] = kernel
        self._kernels = list(kernels.values())
        edited.cut_out(list(kernels))
        # LiteRT does not write a result of these that nothing reads.
        callers = (op for op in edited.graph.operators if edited.is_operator(op, "WHILE", "IF"))
        ends = [*map(int, edited.graph.outputs)]
        edited.graph.outputs = ends + [
            int(i) for op in callers for i in op.outputs if i not in ends
        ]
        for graph in model.subgraphs:
            each = edited.within(graph)
            graph.tensors, graph.operators = graph.tensors or [], graph.operators or []
            if any(wide_kernel(each, operator) for operator in graph.operators):
                raise NoReference("LiteRT differs from TFLite Micro on 16 bits, inside a subgraph")
            if graph is not edited.graph:
                _copy_moved_inputs(each)
            tabulate_curves(each)
            _repair_quantized_axes(graph)
            FilterRewriter(each).rewrite()

    def _completed(self, given: Tensors) -> Tensors:
        state = self._history[-1] if self._has_state and self._history else {}
        for kernel in self._kernels:
            given = {**given, **kernel({**self._invoke(given), **given}, state)}
        return given

    def _invoke(self, given: Tensors) -> Tensors:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        try:
            interpreter = Interpreter(
                model_content=self._packed,
                experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
                experimental_preserve_all_tensors=True,
            )
            ports = interpreter.get_input_details()
            zeros = {port["index"]: np.zeros(port["shape"], port["dtype"]) for port in ports}
            for index, values in zeros.items():
                interpreter.resize_tensor_input(index, given.get(index, values).shape)
            interpreter.allocate_tensors()
            for inputs in (*self._history, given):
                for index, values in zeros.items():
                    interpreter.set_tensor(index, inputs.get(index, values))
                interpreter.invoke()
            return dict(_tensors(interpreter))
        except (RuntimeError, ValueError) as error:
            reason = str(error).strip().partition("\n")[0][:200].rstrip(".")
            raise NoReference(f"LiteRT rejects the model ({reason})") from None


def _tensors(interpreter: Any) -> Iterator[tuple[int, NDArray[Any]]]:
    for details in interpreter.get_tensor_details():
        index = details["index"]
        # LiteRT would read the handle of a resource variable as strings, and may crash. Any number
        # will do for it.
        if details["dtype"] is np.object_:
            yield index, np.zeros((), np.int32)
            continue
        with suppress(ValueError):  # never allocated, as are the intermediates of an LSTM
            yield index, np.asarray(interpreter.get_tensor(index))


def _refuse_narrow_svdf(edited: EditableModel) -> None:
    """LiteRT would take the state for 16 bits, and write past its end."""
    tensors = edited.graph.tensors
    states = (op.inputs[-1] for op in edited.graph.operators if edited.is_operator(op, "SVDF"))
    if any(tensors[state].type == edited.schema.TensorType.INT8 for state in states):
        raise NoReference("LiteRT has no SVDF with 8 bits of state")


def _copy_moved_inputs(edited: EditableModel) -> None:
    """LiteRT's WHILE overwrites an input that its body gives back in another place."""
    graph = edited.graph
    inputs, outputs = ([] if side is None else [*side] for side in (graph.inputs, graph.outputs))
    for position, index in enumerate(outputs):
        if index in inputs and inputs.index(index) != position:
            tensor = graph.tensors[index]
            shape = edited.add_constant([] if tensor.shape is None else tensor.shape)
            outputs[position] = edited.add_tensor(copy(tensor))
            graph.operators.append(
                edited.new_operator("RESHAPE", [index, shape], outputs[position])
            )
    graph.outputs = outputs


def _repair_quantized_axes(graph: Any) -> None:
    """Old converters gave a bias its filter's axis. TFLite Micro ignores it; LiteRT refuses."""
    for tensor in graph.tensors:
        if tensor.quantization and tensor.shape is not None and len(tensor.shape) == 1:
            tensor.quantization.quantizedDimension = 0
