"""A network on its way through the passes, and where each of its layers runs."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from cascader.device.description import Device, Runtime
from cascader.device.families import Capability
from cascader.errors import InputError
from cascader.graph.layer import Layer, Network, needed_layers
from cascader.graph.part import CpuPart
from cascader.graph.tensor import Tensor
from cascader.legalize.building import dispatch
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.builder import Builder, Declined
from cascader.legalize.building.merging import merge_producers, merge_transpose
from cascader.legalize.building.variables import take_over_variables
from cascader.operators.dropped import DroppedChannels
from cascader.operators.layers import Reshape
from cascader.operators.tflite_names import OPERATORS, op_of
from cascader.options import Leanness, ReadOptions
from cascader.registry import list_op_names
from cascader.spelling import did_you_mean

MAX_PARTS = 100_000


class Draft:
    """A rewrite reads `layers`, leaves those in `fixed` alone, and hands its result to `revise`."""

    def __init__(self, network: Network, device: Device, options: ReadOptions) -> None:
        self.network, self.device, self.options = network, device, options
        self.admission = Admission.of(device.npu, options)
        self.builders: list[Builder] = []  # one for each layer, once they are placed
        # An operator on the CPU runs as the file has it, so it keeps its very tensors.
        self.fixed: set[Layer] = set()
        self._ignored = _ignored_ops(options.ignore_ops, network.layers)
        self.offered: set[Leanness] = set()  # each gives the model another graph
        self.dropped: tuple[DroppedChannels, ...] = ()  # for the report
        self._built: dict[tuple[Layer, bool], Builder] = {}

    @property
    def layers(self) -> tuple[Layer, ...]:
        return self.network.layers

    @property
    def leaner(self) -> int | None:
        """The next `ReadOptions.leanness` that gives the model another graph."""
        return min((int(n) for n in self.offered if n > self.options.leanness), default=None)

    def is_lean(self, leanness: Leanness) -> bool:
        """Whether to take a form that trades cycles for SRAM. Ask only where there is one."""
        self.offered.add(leanness)
        return self.options.leanness >= leanness

    def place(self) -> None:
        """Find out which layers the NPU runs. Those then state their arithmetic."""
        if not self.builders:
            self._take(self._legalized(self.layers))

    def revise(self, layers: Sequence[Layer]) -> None:
        """Go on with these, unless that would leave a new layer to the CPU."""
        if not self.builders:
            needed = needed_layers(layers, self.network.outputs)
            self.network = replace(self.network, layers=tuple(needed))
        elif (
            tuple(layers) != self.layers and _fixed(found := self._legalized(layers)) <= self.fixed
        ):
            self._take(found)

    def _take(self, builders: list[Builder]) -> None:
        self.builders, self.fixed = builders, _fixed(builders)
        self.network = replace(self.network, layers=tuple(each.layer for each in builders))

    def with_own_variables(self, layers: Sequence[Layer]) -> Sequence[Layer]:
        interpreted = not self.options.for_generated_c
        # NXP's delegate forgets the state that the NPU holds.
        is_forgotten = interpreted and self.device.runtime is Runtime.NXP_DELEGATE
        if "own-variables" in self.options.rewrites and not is_forgotten:
            return take_over_variables(layers, self._runs_on_npu, has_interpreter=interpreted)
        return layers

    def _legalized(self, layers: Sequence[Layer]) -> list[Builder]:
        """From the outputs back, so that dead layers and merged ones are never reached."""
        layers = self.with_own_variables(layers)
        producers = {t: each for each in layers if self._may_merge(each) for t in each.outputs}
        given = _in_any_shape(self.network.inputs, layers)
        needed, count = set(self.network.outputs), 0
        builders: list[Builder] = []
        for layer in reversed(layers):
            if needed.isdisjoint(layer.outputs) and not layer.has_effects:
                continue
            builders.append(self._builder(layer, producers, given))
            needed.update(filter(None, builders[-1].layer.inputs))
            count += len(builders[-1].parts)
            if count > MAX_PARTS:
                raise InputError(f"The model is too large: it takes over {MAX_PARTS:,} operations.")
        return builders[::-1]

    def _may_merge(self, layer: Layer) -> bool:
        return layer.op not in self._ignored and not layer.supplied

    def _runs_on_npu(self, layer: Layer) -> bool:
        try:
            dispatch.on_npu(layer, self.device, self.options)
        except Declined:
            return False
        return layer.op not in self._ignored

    def _builder(self, layer: Layer, producers: dict[Tensor, Layer], given: set[Tensor]) -> Builder:
        if layer.op in self._ignored:
            return dispatch.on_cpu(layer, "--ignore-ops names it", self.device, self.options)
        merged = merge_producers(layer, producers)
        if self.admission.can(Capability.REARRANGING):
            merged = merged or merge_transpose(layer, producers)
        if merged:
            with suppress(Declined):
                return self._on_npu(merged, given)
        try:
            builder = self._on_npu(layer, given)
        except Declined as reason:
            return dispatch.on_cpu(layer, str(reason), self.device, self.options)
        is_free = self.network.has_cpu and not (self.options.strict or self.options.for_generated_c)
        if builder.cpu_advantage and is_free and layer.source is not None:
            return dispatch.on_cpu(layer, builder.cpu_advantage, self.device, self.options)
        return builder

    def _on_npu(self, layer: Layer, given: set[Tensor]) -> Builder:
        """A layer that a rewrite has left alone keeps its builder."""
        reads_given = not given.isdisjoint(layer.inputs)
        builder = self._built.get((layer, reads_given))
        builder = builder or dispatch.on_npu(layer, self.device, self.options, given)
        self._built[builder.layer, reads_given] = builder
        return builder


def _fixed(builders: Iterable[Builder]) -> set[Layer]:
    return {
        each.layer
        for each in builders
        if each.layer.supplied or any(isinstance(part, CpuPart) for part in each.parts)
    }


def _in_any_shape(inputs: Iterable[Tensor], layers: Iterable[Layer]) -> set[Tensor]:
    given = set(inputs)
    for layer in layers:
        if isinstance(layer.operator, Reshape) and layer.inputs[0] in given:
            given.update(layer.outputs)
    return given


def _ignored_ops(names: Iterable[str], layers: Iterable[Layer]) -> set[str]:
    """The `Layer.op` of each name, which may be TFLite's or ours, in any case."""
    ours = [*list_op_names(), *map(op_of, OPERATORS), *(layer.op for layer in layers)]
    known = {op.upper(): op for op in ours} | {name: op_of(name) for name in OPERATORS}
    ignored = set()
    for name in filter(None, (name.strip().upper() for name in names)):
        if name not in known:
            hint = did_you_mean(name, known)
            raise InputError(f"--ignore-ops: there is no operator {name!r}.{hint}")
        ignored.add(known[name])
    return ignored
