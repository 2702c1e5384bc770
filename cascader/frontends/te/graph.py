"""From a graph of TE tensors to a graph of Parts.

Users' matchers go first and fix where their Parts begin and end. The built-in matchers then work
back from the outputs, each taking a stage with whatever folds into it. That gives the same layers
as a .tflite file does, and `cascader.legalize` takes them.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tvm import te

from cascader.device.config import EthosuDeviceConfig, as_device
from cascader.device.description import Device
from cascader.device.weights import estimate_bytes_per_channel
from cascader.errors import InputError
from cascader.frontends.te.constants import Constants, Inputs
from cascader.frontends.te.layers import Layers
from cascader.frontends.te.user_parts import claim_stages
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import EthosuPart, Part
from cascader.legalize.passes import legalize
from cascader.matchers.built_in import match_built_in, unmatched
from cascader.matchers.expressions import Computation
from cascader.matchers.match import Match
from cascader.matchers.stages import Key, key_of, read_stages
from cascader.options import ReadOptions


@dataclass(frozen=True, eq=False)
class TEGraph:
    """The tensors between `inputs` and `outputs`. A computed tensor among the inputs cuts there."""

    inputs: Sequence[Any]
    outputs: Sequence[Any]
    # By index in `inputs` or by name: an array, or None for values that are not known yet.
    constants: Mapping[Any, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the report must state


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
    layers = layers_of(te_graph, const_dict, _as_config(device_config, device))
    graph = legalize(layers.network(getattr(te_graph, "notes", ())), device, options)
    parts = layers.finished(graph.part_order)
    _set_compression(parts, device)
    notes = (*graph.notes, *_inexact_notes(parts))
    ends = graph.input_tensors, graph.output_tensors
    return CascaderGraph(*ends, parts=parts, notes=notes, leaner=graph.leaner)


def layers_of(
    te_graph: Any, const_dict: Mapping[Any, Any] | None, device: Device | EthosuDeviceConfig
) -> Layers:
    inputs, outputs = ends_of(te_graph)
    stages = read_stages(inputs, outputs)
    _mark_constants(stages, inputs, constants_of(te_graph, const_dict))
    results = [stages[key_of(tensor)] for tensor in outputs]
    claimed = claim_stages(stages, results, _as_config(device, as_device(device)))
    given = [stages[key_of(tensor)] for tensor in inputs]
    return Layers(_match_all(stages.values(), results, claimed), given, results)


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


def _mark_constants(
    stages: dict[Key, Computation], inputs: Sequence[Any], constants: Constants
) -> None:
    for index, values in constants.items():
        stage = stages[key_of(inputs[index])]
        stage.is_constant, stage.values = True, values
    for stage in stages.values():
        if stage.body is not None:  # an output must be written, even if it never changes
            stage.is_constant = not stage.is_kept and all(read.is_constant for read in stage.reads)


def _match_all(
    stages: Iterable[Computation],
    results: Sequence[Computation],
    claimed: Mapping[Computation, Match],
) -> dict[Computation, Match]:
    """The match of every stage that must exist in memory, producers first."""
    find, needed, matches = cache(match_built_in), set(results), {}
    for stage in reversed(list(stages)):
        if stage in needed and stage.body is not None and not stage.is_constant:
            matches[stage] = claimed.get(stage) or find(stage) or unmatched(stage, find)
            needed.update(matches[stage].stages)
    return dict(reversed(matches.items()))


def _set_compression(parts: Iterable[Part], device: Device) -> None:
    encoded: dict[Any, float] = {}
    for part in parts:
        if isinstance(part, EthosuPart) and part.task.filter and part.task.weights:
            task, filter = part.task, part.task.filter
            per_channel = estimate_bytes_per_channel(device, filter, task.operation)
            encoded.setdefault(task.weights, per_channel / math.prod(filter.shape[1:]))
    for weights, ratio in encoded.items():
        weights.compression_ratio = ratio / weights.element_bytes
