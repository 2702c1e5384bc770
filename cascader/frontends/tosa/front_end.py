"""A .tosa file. Its reference is the TOSA reference model."""

from functools import cached_property, partial

from msgspec.structs import replace

from cascader.device.families import Capability
from cascader.errors import InputError
from cascader.frontends.front_end import FrontEnd, Port, Reference, Tensors
from cascader.frontends.tosa import reference
from cascader.frontends.tosa.domains import input_bounds
from cascader.frontends.tosa.editing import cut_model
from cascader.frontends.tosa.file import network_of
from cascader.frontends.tosa.model import TosaModel, read_tosa_model
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Network, needed_layers
from cascader.legalize.passes import legalize
from cascader.legalize.rewrites.rescales import folded


class TosaFrontEnd(FrontEnd):
    @cached_property
    def graph(self) -> CascaderGraph:
        return legalize(self.network(), self.device, self.options)

    @cached_property
    def constants(self) -> Tensors:
        model = self._records
        indices = (each.outputs[0] for each in model.operators if each.code == "CONST")
        return {index: model.tensors[index].values() for index in indices}

    def network(self) -> Network:
        model = self._records
        if any(each.loop for each in model.operators):
            from cascader.frontends.tosa import loops

            branches = self.device.npu.can(Capability.BRANCHES)
            most = loops.MOST_UNROLLED_IF_IT_BRANCHES if branches else loops.MOST_UNROLLED
            model = loops.unrolled(model, most)
        return replace(network_of(model, str(self.model)), notes=self._read[1])

    def cut_file(self) -> bytes:
        return self._records.data

    def reference(self) -> Reference:
        network = self.network()
        bounds = input_bounds(network)
        inputs, outputs = (
            [
                Port(t.source, t.dtype, t.name, t.shape, bounds.get(t))
                for t in side
                if t.source is not None
            ]
            for side in (network.inputs, network.outputs)
        )
        # No plan holds the wide sums that a rescale ends at once.
        layers = needed_layers(folded(network.layers, network.outputs), network.outputs)
        written = (tensor.source for layer in layers for tensor in layer.outputs)
        shown = self._records.main_tensors  # the reference keeps those of an arm to itself
        wanted = sorted({source for source in written if source is not None and source < shown})
        run = partial(reference.run_reference, self._records, wanted)
        return Reference(reference.NAME, inputs, outputs, run)

    @property
    def _records(self) -> TosaModel:
        return self._read[0]

    @cached_property
    def _read(self) -> tuple[TosaModel, tuple[str, ...]]:
        model = read_tosa_model(self.model)
        if self.options.constants:
            raise InputError(f"--constants is for .te files; {self.model} holds its own constants.")
        if self.options.input_shapes:
            raise InputError(
                f"{self.model} cannot take another input shape: TOSA fixes the size of every "
                "tensor. Export the model at that shape."
            )
        return cut_model(model, self.options)
