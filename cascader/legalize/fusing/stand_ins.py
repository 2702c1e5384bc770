"""Removes what only stood in: layers for users' own Parts, and ones for constants without values.

Until now views, fusion and `--strict` could treat both like any other.
"""

import itertools
from collections.abc import Sequence

from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.part import CpuPart, EthosuPart, Part
from cascader.graph.tensor import Region, Tensor, View
from cascader.legalize.building.strided import row_major


def replace_stand_ins(parts: Sequence[Part], layers: Sequence[Layer]) -> list[Part]:
    supplied = {layer.name: layer.supplied for layer in layers if layer.supplied}
    assumed = {layer.name for layer in layers if layer.is_assumed}
    result: list[Part] = []
    for name, group in itertools.groupby(parts, lambda part: part.layer):
        own = list(group)
        if name in assumed:
            _forget_values(own)
        result += _install(supplied.pop(name), own, parts) if name in supplied else own
    return result


def _forget_values(parts: Sequence[Part]) -> None:
    """Ones stood in for the missing values, so what was made of them must never be deployed."""
    constants = [tensor for part in parts for tensor in part.inputs if tensor.is_constant]
    if constants and all(tensor.values is not None for tensor in constants):
        made = [tensor for tensor in constants if tensor.source is None]
        for tensor in made[-1:]:
            tensor.values = None


def _install(part: Part, stand_ins: list[Part], everything: Sequence[Part]) -> list[Part]:
    """What takes the place of one layer's Parts, now that the user's `part` is among them."""
    first = stand_ins[0]
    if len(stand_ins) > 1:
        return stand_ins
    if isinstance(part, EthosuPart):
        if not isinstance(first, EthosuPart):
            return stand_ins
        part.task, part.device = first.task, first.device
    elif isinstance(part, CpuPart) and isinstance(first, CpuPart):
        part.cycles = part.cycles or first.cycles
    elif isinstance(first, EthosuPart):
        source, result = first.inputs[0], first.output_tensors[0]
        if source.size != result.size or source.view or result.view:
            return stand_ins
        _overlay(result, source, everything)
    for tensor in first.inputs:
        tensor.consumers = [part if p is first else p for p in tensor.consumers]
    for tensor in first.output_tensors:
        tensor.producers = [part if p is first else p for p in tensor.producers]
    part.name, part.layer, part.op = first.name, first.layer, first.op
    part.connect(first.inputs, first.output_tensors)
    return [part]


def _overlay(result: Tensor, source: Tensor, parts: Sequence[Part]) -> None:
    """The user wants no copy, even between two tensors that the runtime addresses."""

    def moved(region: Region) -> Region:
        return replace(region, tensor=source) if region.tensor is result else region

    for part in parts:
        for tensor in (*part.inputs, *part.output_tensors):
            if tensor.view and tensor.view.base is result:
                tensor.view = replace(tensor.view, base=source)
        if isinstance(part, EthosuPart):
            part.task = replace(part.task, reads=tuple(map(moved, part.task.reads)))
    result.view = View(source, 0, row_major(result.shape))
