"""`--inputs` and `--outputs`: a network between other ends, and the ends that avoid the CPU.

Only a cut and a refusal come here, so `networkx` is imported inside.
"""

import math
import shlex
from collections.abc import Collection, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Layer, Network
from cascader.graph.part import CpuPart, EthosuPart, Part
from cascader.graph.tensor import Tensor
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.options import ReadOptions
from cascader.spelling import did_you_mean

if TYPE_CHECKING:
    import networkx

_MOST_GIVEN_UP = 0.1  # of the NPU's work, by a suggested cut


def cut(network: Network, options: ReadOptions) -> Network:
    """The layers between the named tensors. A side without names keeps the model's own ends."""
    if not options.is_cut:
        return network
    import networkx

    named = [_find(network, name, "--inputs") for name in options.inputs]
    outputs = [_find(network, name, "--outputs") for name in options.outputs] or network.outputs
    whole = _flow(network.layers)
    whole.add_nodes_from((*network.inputs, *outputs))
    flow = networkx.restricted_view(whole, (), list(whole.in_edges(named)))
    behind = {*outputs}.union(*(networkx.ancestors(flow, tensor) for tensor in outputs))
    has_state = any(isinstance(node, Tensor) and node.is_variable for node in behind)
    # A layer without results starts the variables.
    layers = tuple(x for x in network.layers if x in behind or (has_state and not x.outputs))
    _check_inputs(named, outputs, layers, behind)
    kept = [tensor for tensor in network.inputs if tensor in behind and tensor not in named]
    before = set().union(*(networkx.ancestors(whole, tensor) for tensor in named))
    if before.intersection(kept):
        passing = (t for x in layers if x not in before for t in x.inputs if t in before)
        names = _names(t for t in passing if t and t not in named and not t.is_constant)
        raise InputError(
            f"--inputs does not cut the model in two: the rest also reads {names}, from before "
            "the cut. Name those too, or cut elsewhere."
        )
    inputs, ends = (tuple(dict.fromkeys(side)) for side in ((*named, *kept), outputs))
    note = f"The model is cut: it takes {_described(inputs)}, and gives {_described(ends)}."
    notes = (note, *network.notes)
    return replace(network, layers=layers, inputs=inputs, outputs=ends, notes=notes)


def _flow(layers: Iterable[Layer]) -> "networkx.DiGraph[Any]":
    """Layers and tensors as nodes. A variable closes a circle, through the layer that writes it."""
    import networkx

    flow: networkx.DiGraph[Any] = networkx.DiGraph()
    for layer in layers:
        flow.add_edges_from((tensor, layer) for tensor in layer.inputs if tensor)
        flow.add_edges_from((layer, tensor) for tensor in layer.outputs)
    return flow


def _check_inputs(
    named: Sequence[Tensor],
    outputs: Sequence[Tensor],
    layers: Sequence[Layer],
    used: Collection[Any],
) -> None:
    if idle := [tensor for tensor in named if tensor not in used]:
        raise InputError(f"--inputs: no output depends on {_names(idle)}. Leave it out.")
    if not any(tensor in outputs for layer in layers for tensor in layer.outputs):
        raise InputError(f"The cut leaves no layer before {_names(outputs)}. Name a later output.")
    if both := [tensor for tensor in named if tensor in outputs]:
        raise InputError(f"{_names(both)} would be an input and an output. Name it only once.")
    for layer in layers:
        if any(tensor in named for tensor in layer.outputs):
            raise InputError(
                f"--inputs: {_names(layer.outputs)} are results of one {layer.op}. Name all that "
                "are read, or none."
            )


def tensors_named(network: Network, name: str) -> list[Tensor]:
    """By a layer's name as reports give it, a tensor's own, or one that TensorFlow has joined."""
    if found := [x.outputs[0] for x in network.layers if x.name == name and x.outputs]:
        return found[:1]
    tensors = _tensors(network)
    found = [tensor for tensor in tensors if tensor.name == name]
    return found or [t for t in tensors if name in t.name.split(";") and not t.is_constant]


def _tensors(network: Network) -> list[Tensor]:
    used = (t for layer in network.layers for t in (*layer.outputs, *layer.inputs) if t)
    return list(dict.fromkeys([*network.inputs, *used]))


def _find(network: Network, name: str, flag: str) -> Tensor:
    found = tensors_named(network, name)
    if not found:
        hint = did_you_mean(name, [t.name for t in _tensors(network) if not t.is_constant])
        remedy = hint or " `cascader graph` lists the layers, each named after its result."
        raise InputError(f"{flag}: the model has no tensor {name!r}.{remedy}")
    if found[1:]:
        raise InputError(f"{flag}: {name!r} is in several names: {_names(found)}. Give one whole.")
    if found[0].is_constant or found[0].is_variable:
        kind = "a constant" if found[0].is_constant else "a variable"
        raise InputError(f"{flag}: {name!r} is {kind}. Name an input, or the result of a layer.")
    return found[0]


def _names(tensors: Iterable[Tensor]) -> str:
    names = [repr(tensor.name) for tensor in dict.fromkeys(tensors)]
    return ", ".join(names[:8]) + ", ..." * (len(names) > 8)


def _described(tensors: Iterable[Tensor]) -> str:
    def scaling(tensor: Tensor) -> str:
        found = tensor.quantization
        return f", scale {found.scale:.9g}, zero point {found.zero_point}" if found else ""

    return ", ".join(f"{t.name!r} ({t.dtype} {list(t.shape)}{scaling(t)})" for t in tensors)


def cut_to_suggest(graph: CascaderGraph, lead: str = " ") -> str:
    """A sentence with the flags that drop every CPU Part, if those lie at the model's ends."""
    if any(part.op in INNER_JUNCTION_OPS for part in graph.part_order):  # no cut goes through one
        return ""
    import networkx

    flow, parts = graph.to_networkx(), graph.part_order
    head: set[Part] = set()
    tail: set[Part] = set()
    for part in (part for part in parts if isinstance(part, CpuPart)):
        if part not in tail:
            before, after = networkx.ancestors(flow, part), networkx.descendants(flow, part)
            is_early = (_work(before), len(before)) < (_work(after), len(after))
            (head if is_early else tail).update([part], before if is_early else after)
    kept = [part for part in parts if part not in head and part not in tail]
    if not (head or tail) or _work(head | tail) >= _MOST_GIVEN_UP * _work(parts):
        return ""
    made = dict.fromkeys(tensor for part in kept for tensor in part.output_tensors)
    early = {tensor for part in head for tensor in part.output_tensors}
    late = {*graph.output_tensors, *(tensor for part in tail for tensor in part.inputs)}
    inputs = dict.fromkeys(tensor for part in kept for tensor in part.inputs if tensor in early)
    outputs = [t for t in made if t in late] if tail or early & late else []
    ends = [*inputs, *outputs]
    if not ends or any(t.source is None or t.is_variable or "," in t.name for t in ends):
        return ""
    flags = (
        f"{flag} {shlex.quote(','.join(tensor.name for tensor in side))}"
        for flag, side in (("--inputs", inputs), ("--outputs", outputs))
        if side
    )
    return f"{lead}To do that work in the application, cut it off with {' '.join(flags)}"


def _work(parts: Iterable[Part]) -> int:
    """Roughly the NPU's MACs."""
    tasks = (part.task for part in parts if isinstance(part, EthosuPart))
    return sum(
        t.write.shape.elements * math.prod(t.filter.shape[1:] if t.filter else ()) for t in tasks
    )
