"""A depthwise layer that needs far fewer channels than the other readers of its input.

The heads of a detector are such. The order of a map's channels is free, if only weights make and
read it. So those that the branch needs go first, and it reads a slice, which costs nothing.

    conv -+- ...                       conv, rows reordered -+- ..., columns reordered
          +- depthwise - conv    ->                          +- slice - depthwise - conv
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from cascader.device.memory import BRICK
from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.integers import Ints, round_up
from cascader.legalize.rewrites.dead_channels.couplings import Coupling, depth_of
from cascader.legalize.rewrites.dead_channels.needs import Needs
from cascader.operators import layers as described

_WORTHWHILE = 0.005  # of the MACs, since a slice also narrows the search's choice of cascades
_BY_POSITION = (described.Slice, described.Split, described.Concatenate, described.Reshape)


class Channels(NamedTuple):
    of: dict[Tensor, Ints]  # those that stay, in their new order, for each tensor that changes
    sliced: set[Layer]  # that read only the first channels of their input


def arranged_channels(couplings: Mapping[Layer, Coupling], needs: Needs) -> Channels:
    changed = {t: np.flatnonzero(mask) for t, mask in needs.kept.items() if not mask.all()}
    channels, ties = Channels(changed, set()), _Ties(couplings)
    taken: set[Tensor] = set()
    all_macs = max(sum(layer.macs for layer in couplings), 1)
    for layer, coupling in couplings.items():
        if not (coupling.sums and coupling.sums.is_depthwise):
            continue
        (source, _, result, _), kept = coupling.ties[0], needs.kept[layer.outputs[0]]
        branch = ties.reached_from(result, but=layer)
        if source in branch or not branch.isdisjoint(ties.fixed):
            continue
        wanted = np.zeros(depth_of(result), bool)
        readers = [each for tensor in branch for each in ties.mixers[tensor]]
        for reader in readers:
            wanted |= needs.summed(reader, couplings[reader])
        count = round_up(max(int(wanted.sum()), 1), BRICK)
        saved_macs = sum(each.macs for each in (layer, *readers)) * (kept.sum() - count) / len(kept)
        if saved_macs < _WORTHWHILE * all_macs:
            continue
        trunk = ties.reached_from(source, but=layer)
        if any(not (trunk | branch).isdisjoint(each) for each in (needs.whole, ties.fixed, taken)):
            continue
        order = np.concatenate([np.flatnonzero(wanted), np.flatnonzero(kept & ~wanted)])
        channels.of.update(dict.fromkeys(trunk, order) | dict.fromkeys(branch, order[:count]))
        channels.sliced.add(layer)
        taken |= trunk | branch
    return channels


class _Ties:
    def __init__(self, couplings: Mapping[Layer, Coupling]) -> None:
        self._neighbours: dict[Tensor, list[tuple[Layer, Tensor]]] = defaultdict(list)
        self.mixers: dict[Tensor | None, list[Layer]] = defaultdict(list)
        self.fixed: set[Tensor] = set()  # whose order some layer relies on
        for layer, coupling in couplings.items():
            self.mixers[coupling.mixed].append(layer)
            for operand, _, result, _ in coupling.ties:
                self._neighbours[operand].append((layer, result))
                self._neighbours[result].append((layer, operand))
                if isinstance(layer.operator, _BY_POSITION):
                    self.fixed |= {operand, result}

    def reached_from(self, start: Tensor, *, but: Layer) -> set[Tensor]:
        found, pending = {start}, [start]
        while pending:
            others = {t for layer, t in self._neighbours[pending.pop()] if layer is not but} - found
            found |= others
            pending += others
        return found
