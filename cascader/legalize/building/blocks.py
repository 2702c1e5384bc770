"""A network with loops and conditions, as the straight blocks between their junctions.

Each block goes through the passes as a network of its own, so no pass can move work into a loop or
out of one.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from msgspec.structs import replace

from cascader.device.cycles import dma_cycles
from cascader.device.description import Device, Runtime
from cascader.device.families import Capability
from cascader.graph.junction import NpuJunction
from cascader.graph.layer import Layer, Network, needed_layers
from cascader.graph.part import CpuPart, Part
from cascader.graph.tensor import Tensor
from cascader.legalize.building import cpu_cost
from cascader.operators.junction import Junction
from cascader.options import ReadOptions

_BRANCH_CYCLES = 300  # assumed: the NPU drains, tests one byte, and writes every register anew


def blocks_of(network: Network, device: Device, options: ReadOptions) -> list[Network | Layer]:
    """Blocks and junctions, in the order in which they are laid out."""
    layers = list(_unfolded(network.layers, device, options))
    if not any(map(_is_junction, layers)):
        return [network]
    pieces: list[Network | Layer] = []
    wanted = set(network.outputs)
    layers = _holding_outer_tensors(needed_layers(layers, wanted))
    for is_junction, group in groupby(layers[::-1], _is_junction):
        own = tuple(group)[::-1]
        read = dict.fromkeys(t for layer in own for t in layer.inputs if t and _is_passed(t))
        written = dict.fromkeys(t for layer in own for t in layer.outputs if _is_passed(t))
        inputs = tuple(tensor for tensor in read if tensor not in written)
        outputs = tuple(tensor for tensor in written if tensor in wanted)
        pieces[:0] = own if is_junction else [Network(own, inputs, outputs, (), network.has_cpu)]
        wanted.update(read)
    return pieces


def junction_part(layer: Layer, device: Device, *, has_cpu: bool) -> Part:
    junction = layer.operator
    assert isinstance(junction, Junction)
    names: dict[str, Any] = {"name": layer.name, "op": layer.op}
    part: Part
    if has_cpu or (layer.op == "while_loop" and not device.npu.can(Capability.BRANCHES)):
        cycles = cpu_cost.CALL_CYCLES + round(junction.moved_bytes * cpu_cost.MOVE_CYCLES_PER_BYTE)
        part = CpuPart(junction.reason, cycles=cycles, source=layer.source, **names)
    else:
        copying = dma_cycles(device, device.arena, device.arena, junction.moved_bytes)
        part = NpuJunction(_BRANCH_CYCLES + copying, layer.source, **names)
    part.most_rounds = junction.most_rounds
    part.connect([tensor for tensor in layer.inputs if tensor], layer.outputs)
    return part


def _unfolded(layers: Iterable[Layer], device: Device, options: ReadOptions) -> Iterator[Layer]:
    ignored = {name.strip().lower() for name in options.ignore_ops}
    # Generated C has no interpreter to call a subgraph, and NXP's delegate places only the first.
    has_caller = not options.for_generated_c and device.runtime is not Runtime.NXP_DELEGATE
    may_unfold = "subgraphs" in options.rewrites and has_caller and not options.assume_int8
    for layer in layers:
        if layer.unfolded and may_unfold and layer.op not in ignored:
            yield from _unfolded(layer.unfolded, device, options)
        else:
            yield layer


def _holding_outer_tensors(layers: list[Layer]) -> list[Layer]:
    """Each round reads again what a TOSA loop takes from outside, so both its ends list that."""
    starts: list[int] = []
    for position, layer in enumerate(layers):
        if layer.op == "while_loop":
            starts.append(position)
        elif starts and layer.op == "while_end":
            inside = layers[(start := starts.pop()) : position + 1]
            made = {tensor for each in inside for tensor in each.outputs}
            read = (t for each in inside[1:] for t in each.inputs if t and _is_passed(t))
            outer = [tensor for tensor in dict.fromkeys(read) if tensor not in made]
            for end in (start, position):
                layers[end] = replace(layers[end], inputs=(*layers[end].inputs, *outer))
    return layers


def _is_junction(layer: Layer) -> bool:
    return isinstance(layer.operator, Junction)


def _is_passed(tensor: Tensor) -> bool:
    return not (tensor.is_constant or tensor.is_variable)
