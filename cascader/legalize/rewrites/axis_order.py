"""Removes transposes by changing the order of the axes between them.

A model from PyTorch is NCHW, with a transpose on either side of each convolution:

    conv -> to NCHW -> add -> pad -> to NHWC -> conv          conv -> add -> pad -> conv

Elementwise layers, pads, slices, concatenations and reductions work in any order of axes. Each
connected zone of them is turned to the order that leaves the fewest bytes to transpose. Reshapes
and transposes are first dissolved into the order in which each tensor lists the elements of its
origin, and at the end only those are made again that a reader still needs.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.legalize.rewrites.element_order import (
    Order,
    by_axis,
    permuted,
    plain_order,
    rearrangement,
)
from cascader.operators import layers as described
from cascader.operators.layers import Dense, Reshape, Transpose

Turn = tuple[int | None, ...]  # the old axis at each new place, or None for a new one of 1


class _AxisList(NamedTuple):
    origin: Tensor  # a model input, or the result of a layer that stays
    order: Order


def cancel_transposes(draft: Draft) -> None:
    layers, network = draft.layers, draft.network
    if not (before := _transposed_bytes(layers)):
        return
    orders = _Orders(layers, network.outputs, draft.fixed)
    for zone in _zones(filter(orders.can_turn, orders.layers)):
        orders.turn_best(zone, network.inputs)
    turned = _Rebuilder(orders).build()
    # Beside a CPU a tie keeps the model's own tensors, through which a fault can be traced.
    if _transposed_bytes(turned) < before + (not network.has_cpu):
        draft.revise(turned)


def _transposed_bytes(layers: Iterable[Layer]) -> int:
    return sum(layer.outputs[0].size for layer in layers if isinstance(layer.operator, Transpose))


def _zones(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Those that share a tensor, in the order of each zone's first."""
    position = {layer: index for index, layer in enumerate(layers)}
    users: dict[Tensor, list[Layer]] = {}
    for layer in position:
        for tensor in _varying(*layer.inputs, *layer.outputs):
            users.setdefault(tensor, []).append(layer)
    zones, left = [], set(position)
    for first in position:
        zone = [first] if first in left else []
        left -= {first}
        for layer in zone:
            for tensor in _varying(*layer.inputs, *layer.outputs):
                found = [user for user in dict.fromkeys(users.pop(tensor, ())) if user in left]
                left.difference_update(found)
                zone += found
        zones += [sorted(zone, key=position.__getitem__)] if zone else []
    return zones


def _varying(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor and not tensor.is_constant]


def _turned(values: Sequence[Any], turn: Turn, default: Any) -> tuple[Any, ...]:
    """A value for each axis. Leading axes may be left out, as in broadcasting."""
    rank = sum(axis is not None for axis in turn)
    whole = (*[default] * (rank - len(values)), *values)
    return tuple(default if axis is None else whole[axis] for axis in turn)


def _turned_operator(operator: described.Operator, turn: Turn) -> described.Operator | None:
    match operator:
        case described.Unary(rescale=last) if any(
            r and r.scales[1:] for r in (last, *operator.operands)
        ):
            return None
        case described.Reduce(described.Reduction.ARG_MAX):
            return None
        case described.Reduce() | described.Logic():
            return replace(operator, axes=tuple(sorted(map(turn.index, operator.axes))))
        case described.Elementwise():
            return operator
        case described.Concatenate() | described.Split():
            return replace(operator, axis=turn.index(operator.axis))
        case described.Pad(widths):
            return replace(operator, widths=_turned(widths, turn, (0, 0)))
        case described.Tile(multiples):
            return described.Tile(_turned(multiples, turn, 1))
        case described.Slice(begin, size, step):
            turned = _turned(begin, turn, 0), _turned(size, turn, 1), _turned(step, turn, 1)
            return described.Slice(*turned)
    return None


class _Orders:
    """The order in which each origin is stored, and those in which it is read."""

    def __init__(
        self,
        layers: Sequence[Layer],
        outputs: Sequence[Tensor],
        fixed: Collection[Layer],
    ) -> None:
        self.outputs = outputs
        self.fixed = {layer for layer in layers if layer in fixed or _has_state(layer)}
        self.dissolved: dict[Tensor, Layer] = {}  # by its result
        self.turns: dict[Layer | Tensor, Turn | None] = {}  # of layers, and of their results
        self._listings: dict[Tensor, _AxisList] = {}
        self.layers = [layer for layer in layers if not self._dissolve(layer)]
        # By origin: how many read it in each order, and a shape in which one of them does.
        self._demands: dict[Tensor, Counter[Order]] = {}
        self._shapes: dict[_AxisList, tuple[int, ...]] = {}
        read = [t for layer in self.layers if not self.reorders(layer) for t in layer.inputs]
        for tensor in _varying(*read, *outputs):
            origin, order = listing = self.listing(tensor)
            self._demands.setdefault(origin, Counter())[order] += 1
            self._shapes.setdefault(listing, tensor.shape)

    def listing(self, tensor: Tensor, turn: Turn | None = None) -> _AxisList:
        origin, order = self._listings.get(tensor) or (tensor, plain_order(tensor.shape))
        return _AxisList(origin, permuted(order, tensor.shape, turn) if turn else order)

    def stored(self, origin: Tensor) -> Order:
        return self.listing(origin, self.turns.get(origin)).order

    def stored_shape(self, origin: Tensor) -> tuple[int, ...]:
        turn = self.turns.get(origin)
        return _turned(origin.shape, turn, 1) if turn else origin.shape

    def _dissolve(self, layer: Layer) -> bool:
        operator = layer.operator
        if layer in self.fixed or not isinstance(operator, Reshape | Transpose):
            return False
        source, result = layer.inputs[0], layer.outputs[0]
        if not source or source.is_constant or 0 in source.shape:
            return False
        origin, order = self.listing(source)
        if isinstance(operator, Transpose):
            shape = operator.shape or source.shape
            if by_axis(order, shape) is None:
                return False
            order = permuted(order, shape, operator.permutation)
        is_alike = (source.dtype, source.quantization) == (result.dtype, result.quantization)
        if not is_alike or by_axis(order, result.shape) is None:
            return False
        self._listings[result], self.dissolved[result] = _AxisList(origin, order), layer
        return True

    def reorders(self, layer: Layer) -> bool:
        """Whether the layer reads one row with constant weights, which can follow any order."""
        if layer in self.fixed or not isinstance(layer.operator, Dense):
            return False
        source, weights, *others = layer.inputs
        if not (source and weights) or _varying(weights, *others):
            return False
        return not source.is_constant and weights.shape[-1] == math.prod(source.shape)

    def can_turn(self, layer: Layer) -> bool:
        tensors = [tensor for tensor in (*layer.inputs, *layer.outputs) if tensor]
        rank = max((len(tensor.shape) for tensor in tensors), default=0)
        # A slice that drops one axis and adds another keeps its rank, but shifts those between.
        operator = layer.operator
        if isinstance(operator, described.Slice) and operator.size != layer.outputs[0].shape:
            return False
        return (
            layer not in self.fixed
            and all(len(tensor.shape) == rank for tensor in _varying(*tensors))
            and all(not t.quantization or len(t.quantization.scales) == 1 for t in tensors)
            and _turned_operator(operator, tuple(range(rank))) is not None
        )

    def turn_best(self, zone: list[Layer], inputs: Sequence[Tensor]) -> None:
        reads = [tensor for layer in zone for tensor in _varying(*layer.inputs)]
        results = [tensor for layer in zone for tensor in layer.outputs]
        members: list[Layer | Tensor] = [*zone, *results]
        origins = dict.fromkeys([*(self.listing(tensor).origin for tensor in reads), *results])

        def apply(turn: Turn | None, sign: int) -> None:
            for tensor in reads:
                origin, order = self.listing(tensor, turn)
                self._demands[origin][order] += sign
            self.turns |= dict.fromkeys(members, turn)

        def cost(turn: Turn | None) -> int:
            apply(turn, 1)
            total = sum(o.size * len(self._transposed(o)) for o in origins)
            apply(turn, -1)
            return total

        # Of equal costs the first wins. To follow a computed tensor puts its transpose off, which
        # lets an activation join its producer. A model's input is best transposed at once.
        followed = [t for t in reads if self.listing(t).origin not in results]
        early = [self._following(t) for t in followed if self.listing(t).origin not in inputs]
        late = [*map(self._following, followed), *self._leading(results)]
        turns = dict.fromkeys([*early, None, *late])
        apply(None, -1)
        apply(min(turns, key=cost), 1)

    def _transposed(self, origin: Tensor) -> set[Order]:
        return {*+self._demands.get(origin, Counter())} - {self.stored(origin)}

    def _following(self, tensor: Tensor) -> Turn | None:
        """The turn that comes nearest to reading `tensor` as its origin is stored."""
        origin, order = self.listing(tensor)
        places = {digit.axis: place for place, digit in enumerate(self.stored(origin))}
        axes = enumerate(by_axis(order, tensor.shape) or ())
        keys = {axis: (places[digits[0].axis], -digits[0].step) for axis, digits in axes if digits}
        return _turn_to(sorted(keys, key=keys.__getitem__), tensor.shape, self.stored_shape(origin))

    def _leading(self, results: Iterable[Tensor]) -> Iterator[Turn | None]:
        """The turns that come nearest to storing a result as it is read."""
        for result in results:
            for order in self._transposed(result):
                axes = list(dict.fromkeys(digit.axis for digit in order))
                yield _turn_to(axes, result.shape, self._shapes.get(_AxisList(result, order), ()))


def _has_state(layer: Layer) -> bool:
    return any(tensor and tensor.is_variable for tensor in (*layer.inputs, *layer.outputs))


def _turn_to(long_axes: list[int], shape: Sequence[int], model: Sequence[int]) -> Turn | None:
    """Puts the long axes of `shape` in that order, and axes of 1 where `model` has them."""
    if long_axes == sorted(long_axes):
        return None
    short = [axis for axis in range(len(shape)) if axis not in long_axes]
    if [shape[axis] for axis in long_axes] != [extent for extent in model if extent > 1]:
        return (*short, *long_axes)
    spare = max(len(shape) - len(model), 0)
    longs, shorts = iter(long_axes), iter(short)
    return tuple(next(longs if extent > 1 else shorts, None) for extent in (*[1] * spare, *model))


class _Rebuilder:
    def __init__(self, orders: _Orders) -> None:
        self._orders = orders
        self._layers: list[Layer] = []
        self._made: dict[_AxisList, list[Tensor]] = {}  # the first was computed or transposed

    def build(self) -> list[Layer]:
        for layer in self._orders.layers:
            if turn := self._orders.turns.get(layer):
                layer = self._turn(layer, turn)
            elif self._orders.reorders(layer):
                layer = self._reorder(layer)
            elif layer in self._orders.fixed:
                for tensor in _varying(*layer.inputs):
                    self._make(tensor)
            else:
                layer = replace(layer, inputs=tuple(t and self._like(t) for t in layer.inputs))
            self._layers.append(layer)
        for tensor in _varying(*self._orders.outputs):
            self._make(tensor)
        return self._layers

    def _turn(self, layer: Layer, turn: Turn) -> Layer:
        operator = _turned_operator(layer.operator, turn)
        assert operator
        inputs = tuple(tensor and self._like(tensor, turn) for tensor in layer.inputs)
        outputs = tuple(_reshaped(t, _turned(t.shape, turn, 1)) for t in layer.outputs)
        for old, new in zip(layer.outputs, outputs, strict=True):
            self._made[self._orders.listing(old, turn)] = [new]
        return replace(layer, operator=operator, inputs=inputs, outputs=outputs)

    def _reorder(self, layer: Layer) -> Layer:
        source, weights, *others = layer.inputs
        assert source and weights
        origin, order = self._orders.listing(source)
        stored = self._orders.stored(origin)
        if order == stored:
            return replace(layer, inputs=(self._like(source), weights, *others))
        shape, permutation = rearrangement(stored, order)
        places = np.arange(math.prod(shape)).reshape(shape).transpose(permutation).reshape(-1)
        moved = _reshaped(weights, weights.shape)
        if weights.values is not None:
            moved.values = weights.values[..., places.argsort()]
        row = self._make(_reshaped(source, source.shape), _AxisList(origin, stored))
        return replace(layer, inputs=(row, moved, *others))

    def _like(self, tensor: Tensor, turn: Turn | None = None) -> Tensor:
        """Any tensor with the elements and the shape of `tensor`, after the turn."""
        shape = _turned(tensor.shape, turn, 1) if turn else tensor.shape
        if tensor.is_constant:
            return _turned_constant(tensor, turn) if turn else tensor
        listing = self._orders.listing(tensor, turn)
        found = next((each for each in self._holding(listing) if each.shape == shape), None)
        return found or self._make(_reshaped(tensor, shape) if turn else tensor, listing, tensor)

    def _holding(self, listing: _AxisList) -> list[Tensor]:
        origin = listing.origin
        is_given = not self._orders.turns.get(origin) and listing.order == plain_order(origin.shape)
        return self._made.setdefault(listing, [origin] if is_given else [])

    def _make(
        self, tensor: Tensor, listing: _AxisList | None = None, old: Tensor | None = None
    ) -> Tensor:
        """Add the layer that gives `tensor`, unless there is one. It stands for `old`."""
        listing = listing or self._orders.listing(tensor)
        holding, stored = self._holding(listing), self._orders.stored(listing.origin)
        if tensor in holding:
            return tensor
        source = (holding or self._holding(_AxisList(listing.origin, stored)))[0]
        operator = Reshape() if holding else _transpose(source, stored, tensor, listing.order)
        before = self._orders.dissolved.get(old or tensor)
        if before and (before.operator, before.inputs[0]) == (operator, source):
            self._layers.append(replace(before, outputs=(tensor,)))
        else:
            is_alike = before and type(before.operator) is type(operator)
            name = before.name if before and is_alike else f"{tensor.name}/{operator.op_name}"
            self._layers.append(Layer(name, operator.op_name, operator, (source,), (tensor,)))
        holding.append(tensor)
        return tensor


def _transpose(source: Tensor, stored: Order, result: Tensor, wanted: Order) -> Transpose:
    """Of the tensors' own axes where that can be, which is the form that other rewrites know."""
    shape, permutation = rearrangement(stored, wanted)
    long_axes = [axis for axis, extent in enumerate(source.shape) if extent > 1]
    if len(shape) == len(long_axes):
        turn = _turn_to([long_axes[place] for place in permutation], source.shape, result.shape)
        return Transpose(tuple(axis for axis in turn or () if axis is not None))
    return Transpose(permutation, shape)


def _reshaped(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """The model knows no such tensor, so it has no source."""
    name, quantization = tensor.name, tensor.quantization
    return Tensor(shape, tensor.dtype, tensor.is_constant, name=name, quantization=quantization)


def _turned_constant(tensor: Tensor, turn: Turn) -> Tensor:
    result = _reshaped(tensor, _turned(tensor.shape, turn, 1))
    if tensor.values is not None:
        axes = [axis for axis in turn if axis is not None]
        values = np.array(tensor.values.reshape(tensor.shape), ndmin=len(axes)).transpose(axes)
        result.values = np.ascontiguousarray(values).reshape(result.shape)
    return result
