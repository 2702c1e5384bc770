"""A .tflite file. Its reference is LiteRT, or failing that TFLite Micro."""

from functools import cached_property
from pathlib import Path

from msgspec.structs import replace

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
        return stored_constants(read_model(self.model).whole)

    def network(self) -> Network:
        return read_tflite(self.model, self.options)

    def reference(self) -> Reference:
        from cascader.frontends.tflite.reference import reference_of

        if self.options.assume_int8:
            return self._no_reference("--assume-int8 invents the quantisation")
        model = read_model(self.model)
        if model.is_compiled:
            raise InputError(f"{self.model} is compiled already. Name the original model first.")
        graph, content = model.subgraphs[0], Path(self.model).read_bytes()
        dropped: list[int] = []
        if self.options.integer_io or self.options.is_cut:
            graph, dropped = _between(graph, self.network())
        reference = reference_of(content, graph, dropped, read_resized(self.model, self.options))
        return reference._replace(whole=model.whole) if model.subgraphs[1:] else reference

    def cut_file(self) -> bytes:
        from ai_edge_litert import schema_py_generated as schema

        from cascader.frontends.tflite.editing import EditableModel, pack

        network = read_tflite(self.model, replace(self.options, integer_io=False))
        graph, dropped = _between(read_model(self.model).subgraphs[0], network)
        edited = EditableModel(Path(self.model).read_bytes(), schema, self.model)
        edited.keep_between(graph.inputs, graph.outputs, dropped)
        return pack(edited.model)


def _between(graph: Subgraph, network: Network) -> tuple[Subgraph, list[int]]:
    """`graph` with the network's ends, and the indices of the operators outside those."""
    inputs, outputs = (
        tuple(tensor.source for tensor in side if tensor.source is not None)
        for side in (network.inputs, network.outputs)
    )
    inner, wanted = {layer.source for layer in network.layers}, set(outputs)
    dropped: list[int] = []
    for index, operator in reversed(list(enumerate(graph.operators))):
        # An operator on constants has no layer, and nor has one that takes a shape.
        if index in inner or wanted.intersection(operator.outputs).difference(inputs):
            wanted.update(operator.inputs)
        else:
            dropped.insert(0, index)
    operators = tuple(each for i, each in enumerate(graph.operators) if i not in dropped)
    return replace(graph, operators=operators, inputs=inputs, outputs=outputs), dropped
