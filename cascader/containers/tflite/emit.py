"""An executable to the bytes of a compiled `.tflite`.

Each call of the driver becomes one `ethos-u` operator, and each CPU step the operator that it came
from. The only tensors in the file are those that the runtime or the application touches: the
rest are addresses in the `scratch` tensor, which spans the whole arena.
"""

from functools import cache, partial

from ai_edge_litert import schema_py_generated as schema

from cascader.backends.linking import DriverCall, constant_bytes, empty_payload, link
from cascader.containers.compiled import DESCRIPTION, PROVEN_DESCRIPTION
from cascader.containers.tflite.assembly import Assembly
from cascader.containers.tflite.listing import Listed, ListedSubgraph, Listing, RegionTensor
from cascader.containers.tflite.outline import FileOperator, Twin, everywhere
from cascader.files import StrPath, read_bytes
from cascader.frontends.tflite.editing import EditableModel, pack
from cascader.frontends.tflite.file import folded_constants, read_resized
from cascader.frontends.tflite.model import MAX_FILE_BYTES, decode_model
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.tensor import Tensor
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep


def emit(graph: CascaderGraph, plan: Plan, model: StrPath) -> bytes:
    """Unless the file `model` is a .tflite, no Part may be on the CPU."""
    description = PROVEN_DESCRIPTION if plan.must_be_proven else DESCRIPTION
    return _FileWriter(graph, plan, model).emit(description)


class _FileWriter:
    def __init__(self, graph: CascaderGraph, plan: Plan, model: StrPath) -> None:
        data, options = read_bytes(model, MAX_FILE_BYTES), plan.model.options
        self.has_original = data[4:8] == b"TFL3"
        original = EditableModel(data, schema, model) if self.has_original else None
        if original and (resized := read_resized(model, options)):
            original.resize(resized)  # the CPU's operators must take the new sizes too
            data = pack(original.model)
        if original and options.is_cut:
            original.model.signatureDefs = None  # whose names are those of other ends
        self.assembly = Assembly(original)
        self.folded_constants = cache(partial(folded_constants, model, options))  # seldom needed
        self.listing = Listing(graph, plan, decode_model(data) if original else None)
        program = self.listing.outline.program
        executable = link(graph, program, plan.device, options=plan.search)
        self.constants = executable.constants
        payloads = (call.payload for call in executable.calls if isinstance(call, DriverCall))
        self.payloads = {
            operator: next(payloads)
            if operator.run.steps
            else empty_payload(program, plan.device, plan.search)
            for operator in everywhere(self.listing.outline.operators)
            if not isinstance(operator.run, CpuStep)
        }

    def emit(self, description: str) -> bytes:
        for number, subgraph in sorted(self.listing.subgraphs.items()):
            self.assembly.begin_subgraph(number, subgraph.inputs, subgraph.outputs)
            self._add_subgraph(subgraph)
        return self.assembly.finish(description, is_sealed=self.listing.outline.is_ordered)

    def _add_subgraph(self, subgraph: ListedSubgraph) -> None:
        for listed, offset in zip(subgraph.tensors, subgraph.offsets, strict=True):
            if isinstance(listed, Twin):
                self.assembly.add_twin(subgraph.tensors[listed.of])
            else:
                self._add(listed, offset)
        for operator, inputs, outputs, intermediates in subgraph.operators:
            if isinstance(step := operator.run, CpuStep):
                assert step.source is not None
                self.assembly.keep_operator(step.source, inputs, outputs, intermediates)
            else:
                self.assembly.add_npu_operator(inputs, outputs)

    def _add(self, listed: Listed, offset: int) -> None:
        assembly = self.assembly
        match listed:
            case Tensor():
                self._add_tensor(listed, offset)
            case FileOperator():
                payload = self.payloads[listed]
                assembly.add_tensor("ethos_u_command_stream", [len(payload)], "uint8", payload)
            case RegionTensor.CONSTANTS:
                assembly.add_tensor(listed.value, [len(self.constants)], "uint8", self.constants)
            case RegionTensor():
                size = self.listing.region_bytes[listed]
                assembly.add_tensor(listed.value, [size], "uint8", offset=offset)
            case int():
                shape, data = None, assembly.stored(listed)
                if not data and (values := self.folded_constants().get(listed)) is not None:
                    shape, data = values.shape, values.tobytes()
                assembly.keep_tensor(listed, shape, data)

    def _add_tensor(self, tensor: Tensor, offset: int) -> None:
        if self.has_original and tensor.source is not None:
            data = b""
            if tensor.is_constant:
                data = self.assembly.stored(tensor.source)
                data = data or (constant_bytes(tensor) if tensor.size else b"")
            self.assembly.keep_tensor(tensor.source, tensor.shape, data, offset)
        elif tensor.is_variable:
            zero_point = tensor.quantization.zero_point if tensor.quantization else 0
            self.assembly.add_variable(tensor.name, tensor.shape, tensor.dtype, zero_point, offset)
        else:
            data = constant_bytes(tensor) if tensor.is_constant else b""
            self.assembly.add_tensor(tensor.name, tensor.shape, tensor.dtype, data, offset)
