"""Computes the CPU's operators in loops and conditions, one by one as the replay meets them."""

from collections.abc import Callable
from copy import copy
from functools import cache

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from cascader.containers.compiled import CompiledModel
from cascader.frontends.front_end import Tensors
from cascader.frontends.tflite.editing import EditableModel, pack
from cascader.frontends.tflite.model import decode_model
from cascader.frontends.tflite.runtime import HostRuntime


class InnerOperators:
    """Operators and tensors are numbered through all subgraphs. None of them has any state."""

    def __init__(self, compiled: CompiledModel, runtime: type[HostRuntime]) -> None:
        self._model, self._runtime = decode_model(compiled.data), runtime
        self._file = EditableModel(compiled.data, schema).model
        # A runtime would look for a kernel for their `ethos-u` operators.
        self._graphs = list(self._file.subgraphs)
        for callee in compiled.callees:
            self._graphs[callee.subgraph] = schema.SubGraphT([], [], [], [])
        self._alone = cache(self._prepared)

    def first_subgraph(self) -> bytes:
        """The file, without the subgraphs that the replay enters itself."""
        return self._packed(self._graphs[0])

    def run(self, number: int, given: Tensors) -> Tensors:
        return self._alone(number)(given)

    def _prepared(self, number: int) -> Callable[[Tensors], Tensors]:
        model = self._model
        subgraph = next(n for n in range(len(self._graphs)) if number in model.operator_numbers(n))
        graph, start = copy(self._file.subgraphs[subgraph]), model.first_tensor(subgraph)
        operator = graph.operators[model.operator_numbers(subgraph).index(number)]
        record = model.whole.operators[number]
        taken = [i for i in record.inputs if i >= 0 and not model.whole.tensors[i].data.size]
        graph.operators, graph.outputs = [operator], operator.outputs
        graph.inputs = [index - start for index in dict.fromkeys(taken)]
        runtime = self._runtime(self._packed(graph))

        def run(given: Tensors) -> Tensors:
            values = runtime.run({index - start: given[index] for index in taken})
            return {index: np.asarray(values[index - start]) for index in record.outputs}

        return run

    def _packed(self, first: schema.SubGraphT) -> bytes:
        model = copy(self._file)
        model.subgraphs, model.metadata = [first, *self._graphs[1:]], None
        return pack(model)
