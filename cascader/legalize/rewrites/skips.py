"""Long skip connections: which there are, and computing them again instead of holding them.

A cascade makes each row as late as it can. A tensor with two readers must still be held for as
long as the second trails the first: by a few rows round a residual block, but by most of the image
across an encoder and its decoder, and by all of it across a global pool. Copies of the layers that
made it, placed just before the late reader, need only their own inputs held. That pays where those
are smaller, or are held anyway.

Lags are counted in images: a window of 3 rows over 30 lags by 2/30, and a global pool by 1.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from msgspec.structs import replace

from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.operators import layers as described
from cascader.options import Leanness

_AGAIN = " (again)"
_FAR = 0.2  # of the image; readers that are closer share one copy
_DEEPEST = 8  # layers that are copied for one reader
_ROUNDS = 8
_TRIED_AT_PEAK = 3  # tensors
_MOST_WORK = 2.0  # times that of the model as it is
_WORTHWHILE = 0.8  # of the bytes that were held
_ANOTHER_COPY = 0.97  # the same, for each further copy
_ELEMENT_MACS = 64  # what any result takes, in the time of MACs

_ROW_BY_ROW = (described.Elementwise, described.Concatenate, described.Pad, described.Softmax)


class _Held(NamedTuple):
    """`share` of a tensor is held from layer `first` up to layer `last`."""

    tensor: Tensor
    first: int
    last: int
    share: float


class _Facts(NamedTuple):
    maps: list[Tensor]  # that a layer reads
    lag: float
    work: int  # in the time of MACs
    on_cpu: bool
    can_copy: bool


class _Order:
    """Some layers, and how much is held while each runs."""

    def __init__(self, layers: list[Layer], facts: Callable[[Layer], _Facts]) -> None:
        self.layers, self._facts = layers, facts
        self.makers = {t: index for index, layer in enumerate(layers) for t in layer.outputs}
        self.needs: dict[Tensor, dict[int, float]] = defaultdict(dict)  # when each reader starts
        self._kept: dict[int, float] = {}  # the least that a branch holds if it runs at once
        for index, layer in reversed(list(enumerate(layers))):
            if len(facts(layer).maps) == len(layer.outputs) == 1 and not layer.aside:
                after = [
                    self._kept.get(reader, math.inf) for reader in self.needs[layer.outputs[0]]
                ]
                self._kept[index] = min(layer.outputs[0].size, sum(after) if after else math.inf)
            times = (time for tensor in layer.outputs for time in self.needs[tensor].values())
            start = min(times, default=0.0) - facts(layer).lag
            for tensor in facts(layer).maps:
                self.needs[tensor][index] = start
        self.holdings = [each for tensor in self.needs for each in self._holdings(tensor)]
        changes = [0.0] * (len(layers) + 1)
        for tensor, first, last, share in self.holdings:
            changes[first] += tensor.size * share
            changes[last] -= tensor.size * share
        self.held = list(accumulate(changes))
        self.peak = max(self.held)
        own = (size for size, layer in zip(self.held, layers, strict=False) if not layer.aside)
        self.pressure = sum(round(size) ** 4 for size in own)  # the crowded moments count most
        self.work = sum(facts(layer).work for layer in layers)

    def _holdings(self, tensor: Tensor) -> Iterator[_Held]:
        needs, first = self.needs[tensor], self.makers.get(tensor, 0)
        earliest = min(needs.values(), default=0.0)
        readers = sorted(needs)
        # The search may run a branch early, as it does a detector's heads, and hold its result.
        shares = [
            min(needs[each] - earliest, 1, self._kept.get(each, math.inf) / max(tensor.size, 1))
            if tensor in self.makers
            else 1
            for each in reversed(readers)
        ]
        for reader, share in zip(readers, reversed(list(accumulate(shares, max))), strict=True):
            yield _Held(tensor, first, reader, share)
            first = reader

    def alternatives(self) -> Iterator["_Order"]:
        """Each with one of the tensors at the peak computed again, from ever further back."""
        peak = self.held.index(self.peak)
        crowding = [h for h in self.holdings if h.first <= peak < h.last and h.share >= _FAR]
        crowding.sort(key=lambda each: -each.tensor.size * each.share)
        for tensor, *_ in crowding[:_TRIED_AT_PEAK]:
            groups = self._late_readers(tensor)
            for copied in self._recipes(tensor) if groups else ():
                layers = _recomputed(self.layers, tensor, sorted(copied), groups)
                yield _Order(layers, self._facts)

    def _late_readers(self, tensor: Tensor) -> list[list[int]]:
        """All but the first readers, in groups that run at about the same time."""
        needs = self.needs[tensor]
        groups: list[list[int]] = []
        for reader in sorted(needs):
            if not groups or needs[reader] - needs[groups[-1][0]] >= _FAR:
                groups.append([])
            groups[-1].append(reader)
        late = (self.layers[reader] for group in groups[1:] for reader in group)
        return [] if any(self._facts(layer).on_cpu for layer in late) else groups[1:]

    def _recipes(self, tensor: Tensor) -> Iterator[set[int]]:
        """Ever more of the layers behind `tensor`, each time that of the largest one needed."""
        copied: set[int] = set()
        needed = [tensor]
        while len(copied) < _DEEPEST:
            makers = [self.makers[t] for t in needed if t in self.makers]
            open_ = [i for i in makers if i not in copied and self._facts(self.layers[i]).can_copy]
            if not open_:
                return
            index = max(open_, key=lambda each: self.layers[each].outputs[0].size)
            copied.add(index)
            needed += self._facts(self.layers[index]).maps
            yield copied


def recompute_skips(draft: Draft) -> None:
    """Put copies among the layers, if that lowers the peak by much.

    A graph that is not so lean only asks whether there is a way, and the first that pays will do.
    """
    layers, network, on_cpu = draft.layers, draft.network, draft.fixed
    is_final = draft.options.leanness >= Leanness.RESTRUCTURED
    best = order = first = _order_of(layers, network, on_cpu)
    floor = _floor(network)
    for _ in range(_ROUNDS if floor < _WORTHWHILE * first.peak else 0):
        affordable = (each for each in order.alternatives() if each.work <= _MOST_WORK * first.work)
        found = min(
            affordable, key=lambda each: (each.peak, each.pressure, each.work), default=order
        )
        if (found.peak, found.pressure) >= (order.peak, order.pressure):
            break
        order = found
        best = order if order.peak < _ANOTHER_COPY * best.peak else best
        if not is_final and best.peak < _WORTHWHILE * first.peak:
            break
    if max(best.peak, floor) < _WORTHWHILE * first.peak and draft.is_lean(Leanness.RESTRUCTURED):
        draft.revise(best.layers)


def skips_to_copy(draft: Draft) -> set[Tensor]:
    """Those that a lean graph keeps out of their concatenations until the rest is made."""
    early = _early_pieces(draft.layers, draft.network, draft.fixed)
    return early if early and draft.is_lean(Leanness.SKIPS_COPIED) else set()


def _early_pieces(
    layers: Sequence[Layer], network: Network, on_cpu: Collection[Layer]
) -> set[Tensor]:
    """Pieces of concatenations that are made long before the rest.

    To write one straight into its place is to hold the room for the rest all that time.
    """
    joins = [
        i for i, layer in enumerate(layers) if isinstance(layer.operator, described.Concatenate)
    ]
    if not joins:
        return set()
    order, floor = _order_of(layers, network, on_cpu), _floor(network)
    return {
        piece
        for piece, _, reader, share in order.holdings
        if reader in joins and piece in order.makers and share >= _FAR
        if share * (layers[reader].outputs[0].size - piece.size) > max(floor, order.peak / 4) / 2
    }


def _floor(network: Network) -> int:
    """What any plan holds at its start or at its end."""
    return max(sum(tensor.size for tensor in side) for side in (network.inputs, network.outputs))


def _order_of(layers: Sequence[Layer], network: Network, on_cpu: Collection[Layer]) -> _Order:
    @cache
    def facts(layer: Layer) -> _Facts:
        maps = [tensor for tensor in layer.inputs if tensor and not tensor.is_constant]
        lag = 1.0 if layer in on_cpu else _lag(layer, maps)
        work = max(layer.macs, _ELEMENT_MACS * sum(math.prod(t.shape) for t in layer.outputs))
        keeps_state = any(tensor.is_variable for tensor in (*maps, *layer.outputs))
        is_inner = len(layer.outputs) == 1 and layer.outputs[0] not in network.outputs
        return _Facts(maps, lag, work, layer in on_cpu, is_inner and not keeps_state and lag < 1)

    return _Order(list(layers), facts)


def _lag(layer: Layer, maps: list[Tensor]) -> float:
    """How much of its input the layer needs beyond the rows that it is working on."""
    operator = layer.operator
    if not maps or len(maps[0].shape) != 4 or any(len(t.shape) != 4 for t in layer.outputs):
        return 0.0 if isinstance(operator, _ROW_BY_ROW) else 1.0
    height = maps[0].shape[1]
    match operator:
        case described.Convolution(window=window) | described.Pool2D(window=window):
            return 1.0 if window.span_y >= height > 1 else (window.span_y - 1) / height
        case described.Resize():
            return 1 / height
        case described.Slice() | described.Split():
            return 0.0
    return 0.0 if isinstance(operator, _ROW_BY_ROW) else 1.0


def _recomputed(
    layers: list[Layer], tensor: Tensor, copied: list[int], groups: list[list[int]]
) -> list[Layer]:
    """Each group of readers gets `tensor` from its own copies of the layers at `copied`."""
    result = [[layer] for layer in layers]
    for group in groups:
        twins: dict[Tensor | None, Tensor] = {}
        copies = []
        for layer in (layers[index] for index in copied):
            (made,) = layer.outputs
            name, quantization = made.name + _AGAIN, made.quantization
            twins[made] = Tensor(made.shape, made.dtype, name=name, quantization=quantization)
            inputs = tuple(twins.get(each, each) for each in layer.inputs)
            copies.append(replace(layer, inputs=inputs, outputs=(twins[made],), aside=_AGAIN))
        for reader in group:
            inputs = tuple(twins[tensor] if t is tensor else t for t in layers[reader].inputs)
            result[reader][-1] = replace(layers[reader], inputs=inputs)
        result[group[0]][:0] = copies
    return [layer for each in result for layer in each]
