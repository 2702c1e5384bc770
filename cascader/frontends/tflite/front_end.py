"""A .tflite file. Its reference is LiteRT, or failing that TFLite Micro."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path

from cascader.errors import InputError
from cascader.frontends.front_end import FrontEnd, Reference, Tensors
from cascader.frontends.tflite.file import read_resized, read_tflite
from cascader.frontends.tflite.model import Subgraph, read_model
from cascader.frontends.tflite.tensors import stored_constants
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Network
from cascader.legalize.passes import legalize


class TfliteFrontEnd(FrontEnd):
    has_cpu_kernels = True

    @cached_property
    def graph(self) -> CascaderGraph:
        return legalize(self.network(), self.device, self.options)

    @cached_property
    def constants(self) -> Tensors:
        return stored_constants(read_model(self.model).subgraphs[0])

    def network(self) -> Network:
        return read_tflite(self.model, self.options)

    def reference(self) -> Reference:
        from cascader.frontends.tflite.reference import reference_of

        if self.options.assume_int8:
            return self._no_reference("--assume-int8 invents the quantisation")
        model = read_model(self.model)
        if model.is_compiled:
            raise InputError(f"{self.model} is compiled already. Name the original model first.")
        graph, dropped = model.subgraphs[0], list[int]()
        if self.options.integer_io:
            graph, dropped = self._between_integer_ends(graph)
        content, resized = Path(self.model).read_bytes(), read_resized(self.model, self.options)
        return reference_of(content, graph, dropped, resized)

    def _between_integer_ends(self, graph: Subgraph) -> tuple[Subgraph, list[int]]:
        """`graph` with its inner tensors as its ends, and the operators that made its inputs."""
        network = read_tflite(self.model, self.options)
        inputs, outputs = (
            tuple(tensor.source for tensor in side if tensor.source is not None)
            for side in (network.inputs, network.outputs)
        )
        dropped = [i for i, op in enumerate(graph.operators) if {*op.outputs} & {*inputs}]
        operators = tuple(op for i, op in enumerate(graph.operators) if i not in dropped)
        return replace(graph, operators=operators, inputs=inputs, outputs=outputs), dropped
