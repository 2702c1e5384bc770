"""Turns a model's layers into the Parts that a device runs.

Constants are folded, each layer that matters is legalized by the rules in the registry or left to
the CPU with a reason, and then the copies that views can replace are removed.
"""

from collections.abc import Iterable
from contextlib import suppress

from cascader.device.description import Device
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Layer, Network
from cascader.graph.part import CpuPart, Part
from cascader.graph.tensor import Tensor
from cascader.legalize import rules  # noqa: F401  (registers them)
from cascader.legalize.building import dispatch
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.builder import Builder, Declined
from cascader.legalize.fusing.attention import join_products
from cascader.legalize.fusing.chains import form_chains
from cascader.legalize.fusing.fusion import fuse_activations
from cascader.legalize.fusing.packing import pack_pixels
from cascader.legalize.fusing.views import LegalLayer, share_memory
from cascader.legalize.rewrites.floats import assume_int8, float_notes
from cascader.legalize.rewrites.folding import fold
from cascader.legalize.rewrites.merging import merge_producers, merge_transpose
from cascader.legalize.rewrites.restructuring import (
    faster_layers,
    leaner_layers,
    on_cpu,
    skips_to_copy,
)
from cascader.legalize.rewrites.variables import take_over_variables
from cascader.operators.layers import Reshape
from cascader.operators.tflite_names import OPERATORS, op_of
from cascader.options import Leanness, ReadOptions
from cascader.registry import list_op_names
from cascader.spelling import did_you_mean

MAX_PARTS = 100_000
_LISTED_FAULTS = 5


def legalize(network: Network, device: Device, options: ReadOptions) -> CascaderGraph:
    """The graph of `network`, whose tensors it takes over.

    The model's inputs and outputs, its variables and the tensors of CPU Parts are never views.
    """
    if options.assume_int8:
        network = assume_int8(network)
    outputs = set(network.outputs)
    layers = [layer for layer in network.layers if outputs & {*layer.outputs} or not fold(layer)]
    builders = _Legalizer(layers, network.inputs, device, options).legalize_needed(network)

    def rebuilt(layers: list[Layer]) -> list[Builder]:
        """Those of `layers`, unless that would leave a new layer to the CPU."""
        legalizer = _Legalizer(layers, network.inputs, device, options)
        others = legalizer.legalize_needed(network)
        return others if on_cpu(others) <= on_cpu(builders) else builders

    if faster := faster_layers(builders, network, options):
        builders = rebuilt(faster)
    restructured = leaner_layers(builders, network, options)
    if restructured and options.leanness >= Leanness.RESTRUCTURED:
        builders = rebuilt(restructured)
    early = skips_to_copy(builders, network, options)
    legal = [LegalLayer(builder.layer, builder.commit()) for builder in builders]
    boundary = (*network.inputs, *network.outputs)
    admission = Admission.of(device.npu, options)
    fused = fuse_activations(legal, boundary, admission, "fusion-through-joins" in options.rewrites)
    parts = share_memory(fused, boundary, admission, early if options.leanness else ())
    parts = join_products(parts)
    if device.npu.traits.most_links and "u85" in options.rewrites:
        parts = form_chains(parts, boundary, device, admission)
    has_lean_form = any(builder.has_lean_form for builder in builders)
    if "packed-pixels" in options.rewrites:
        is_lean = options.leanness >= Leanness.LEAN_FORMS
        has_lean_form |= pack_pixels(parts, boundary, admission, is_lean)
    offered = {
        Leanness.SKIPS_COPIED: early,
        Leanness.LEAN_FORMS: has_lean_form,
        Leanness.RESTRUCTURED: restructured,
    }
    leaner = next((int(n) for n in offered if offered[n] and n > options.leanness), None)
    if options.strict:
        refuse_cpu_parts(parts, "--strict allows no CPU operator, but found:")
    notes = (*float_notes(layers), *network.notes)
    return CascaderGraph(network.inputs, network.outputs, parts=parts, notes=notes, leaner=leaner)


class _Legalizer:
    def __init__(
        self, layers: list[Layer], inputs: Iterable[Tensor], device: Device, options: ReadOptions
    ) -> None:
        self._device = device
        self._options = options
        self._ignored = _ignored_ops(options.ignore_ops, layers)
        # As Vela does. It leaves them to the runtime on the earlier families.
        if device.npu.traits.has_extended_operators:
            layers = take_over_variables(
                layers, self._runs_on_npu, drops_initialiser="u85" in options.rewrites
            )
        self._layers = layers
        mergeable = [layer for layer in layers if layer.op not in self._ignored]
        self._producers = {tensor: layer for layer in mergeable for tensor in layer.outputs}
        self._given = set(inputs)
        for layer in layers:
            if isinstance(layer.operator, Reshape) and layer.inputs[0] in self._given:
                self._given.update(layer.outputs)

    def legalize_needed(self, network: Network) -> list[Builder]:
        """Legalize from the outputs back, so that dead layers and merged ones are never reached."""
        needed = set(network.outputs)
        builders: list[Builder] = []
        count = 0
        for layer in reversed(self._layers):
            if needed.isdisjoint(layer.outputs) and not _has_effects(layer):
                continue
            builders.append(self._legalize(layer))
            needed.update(filter(None, builders[-1].layer.inputs))
            count += len(builders[-1].parts)
            if count > MAX_PARTS:
                raise InputError(f"The model is too large: it takes over {MAX_PARTS:,} operations.")
        return builders[::-1]

    def _runs_on_npu(self, layer: Layer) -> bool:
        try:
            dispatch.on_npu(layer, self._device, self._options)
        except Declined:
            return False
        return layer.op not in self._ignored

    def _legalize(self, layer: Layer) -> Builder:
        if layer.op in self._ignored:
            return dispatch.on_cpu(layer, "--ignore-ops names it", self._device, self._options)
        merged = merge_producers(layer, self._producers)
        if Admission.of(self._device.npu, self._options).arranges:
            merged = merged or merge_transpose(layer, self._producers)
        if merged:
            with suppress(Declined):
                return dispatch.on_npu(merged, self._device, self._options, self._given)
        try:
            return dispatch.on_npu(layer, self._device, self._options, self._given)
        except Declined as reason:
            return dispatch.on_cpu(layer, str(reason), self._device, self._options)


def _has_effects(layer: Layer) -> bool:
    tensors = filter(None, (*layer.inputs, *layer.outputs))
    return not layer.outputs or any(tensor.is_variable for tensor in tensors)


def _ignored_ops(names: Iterable[str], layers: list[Layer]) -> set[str]:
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


def refuse_cpu_parts(parts: list[Part], heading: str) -> None:
    faults = [f"{p.layer} ({p.op}): {p.reason}" for p in parts if isinstance(p, CpuPart)]
    if faults:
        more = len(faults) - _LISTED_FAULTS
        listed = faults[:_LISTED_FAULTS] + ([f"and {more} more"] if more > 0 else [])
        raise InputError("\n  ".join([heading, *listed]))
