"""A graph of TE tensors, as users give it, and the graph of Parts that it becomes."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace
from tvm import te

from cascader.device.config import EthosuDeviceConfig, as_device
from cascader.device.description import Device
from cascader.device.weights import estimate_bytes_per_channel
from cascader.errors import InputError
from cascader.frontends.te.constants import Constants, Inputs
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.ends import cut, tensors_named
from cascader.graph.layer import Network
from cascader.graph.part import EthosuPart, Part
from cascader.legalize.passes import legalize
from cascader.matchers.network import match_network
from cascader.options import ReadOptions


@dataclass(frozen=True, eq=False)
class TEGraph:
    """The tensors between `inputs` and `outputs`. A computed tensor among the inputs cuts there."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # By index in `inputs` or by name: an array, or None for values that are not known yet.
    constants: Mapping[Any, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the report must state
    written: Sequence[Any] = ()  # its tensors in the order that they were made, if that is known


def create_cascader_graph(
    te_graph: Any,
    const_dict: Mapping[Any, Any] | None,
    device_config: str | Device | EthosuDeviceConfig,
    options: ReadOptions | None = None,
) -> CascaderGraph:
    """`te_graph` is a `TESubgraph`, or anything with `inputs` and `outputs`.

    `const_dict` says which inputs are constants, as `TEGraph.constants` does.
    """
    options, device = options or ReadOptions(), as_device(device_config)
    graph = legalize(network_of(te_graph, const_dict, device_config, options), device, options)
    _set_compression(graph.part_order, device)
    graph.notes += tuple(_inexact_notes(graph.part_order))
    return graph


def network_of(
    te_graph: Any,
    const_dict: Mapping[Any, Any] | None,
    device: str | Device | EthosuDeviceConfig,
    options: ReadOptions,
) -> Network:
    constants, written = constants_of(te_graph, const_dict), getattr(te_graph, "written", ())
    config = _as_config(device, as_device(device))
    match = partial(match_network, *ends_of(te_graph), constants, config, written)
    network = match()
    if inner := [n for n in (*options.inputs, *options.outputs) if not tensors_named(network, n)]:
        network = match(inner)
    return cut(replace(network, notes=(*getattr(te_graph, "notes", ()), *network.notes)), options)


def _inexact_notes(parts: Iterable[Part]) -> Iterator[str]:
    """A sentence for each way in which the NPU's arithmetic differs from the model's."""
    layers: dict[str, dict[str, None]] = {}
    for part in parts:
        if isinstance(part, EthosuPart) and part.inexact:
            layers.setdefault(part.inexact, {})[part.layer] = None
    for reason, (first, *others) in layers.items():
        yield f"In {first!r}{f' and {len(others)} more' if others else ''}, {reason}."


def _as_config(given: object, device: Device) -> EthosuDeviceConfig:
    """Matchers always get an `EthosuDeviceConfig`, as they did from TVM."""
    if isinstance(given, EthosuDeviceConfig):
        return given
    config = EthosuDeviceConfig()
    config.device = device
    return config


def tensor_list(tensors: Any, what: str) -> list[Any]:
    """One tensor or several, as a list."""
    is_several = isinstance(tensors, Iterable) and not isinstance(tensors, te.Tensor | str | dict)
    listed = list(tensors) if is_several else [tensors]
    for item in listed:
        if not isinstance(item, te.Tensor):
            raise InputError(f"`{what}` holds TE tensors, not {type(item).__name__}")
    return listed


def ends_of(te_graph: Any) -> tuple[list[Any], list[Any]]:
    for names in (("inputs", "outputs"), ("input_tensors", "output_tensor")):
        if all(hasattr(te_graph, name) for name in names):
            inputs, outputs = (tensor_list(getattr(te_graph, name), name) for name in names)
            if not outputs:
                raise InputError("`outputs` is empty; a graph needs a result")
            return inputs, outputs
    raise InputError(f"A TE graph has `inputs` and `outputs`; {type(te_graph).__name__} has not.")


def constants_of(te_graph: Any, const_dict: Mapping[Any, Any] | None) -> Constants:
    inputs = Inputs(ends_of(te_graph)[0])
    own = te_graph.constants if isinstance(te_graph, TEGraph) else {}
    return inputs.constants(own) | inputs.constants(const_dict or {})


def _set_compression(parts: Iterable[Part], device: Device) -> None:
    encoded: dict[Any, float] = {}
    for part in parts:
        if isinstance(part, EthosuPart) and part.task.filter and part.task.weights:
            task, filter = part.task, part.task.filter
            per_channel = estimate_bytes_per_channel(device, filter, task.operation)
            encoded.setdefault(task.weights, per_channel / math.prod(filter.shape[1:]))
    for weights, ratio in encoded.items():
        weights.compression_ratio = ratio / weights.element_bytes
