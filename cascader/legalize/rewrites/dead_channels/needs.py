"""Which channels stay: those that the outputs depend on, and those that fill their bricks."""

import math
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from cascader.backends.u85.sparsity import is_sparse
from cascader.device.families import Capability
from cascader.device.memory import BRICK
from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.draft import Draft
from cascader.legalize.rewrites.dead_channels.bounds import ChannelBounds
from cascader.legalize.rewrites.dead_channels.couplings import Coupling, depth_of

Mask = NDArray[np.bool_]


class Needs:
    """Channels are only ever added, so this ends, and each that stays has all that it needs."""

    def __init__(
        self, draft: Draft, couplings: Mapping[Layer, Coupling], bounds: ChannelBounds
    ) -> None:
        self._couplings, self._bounds = couplings, bounds
        self.kept: dict[Tensor, Mask] = {}
        whole = [*draft.network.inputs, *draft.network.outputs]
        for layer in draft.layers:
            coupling = couplings.get(layer)
            whole += (
                _unaffected(layer, coupling)
                if coupling
                else filter(None, (*layer.inputs, *layer.outputs))
            )
            if coupling and coupling.mixed and _stays_dense(draft, layer, coupling, bounds):
                whole.append(coupling.mixed)
        for tensor in whole:
            self._mask(tensor)[:] = True
        self.whole = set(whole)  # which keep every channel, in its place
        self._settle(fills_bricks=False)
        self._settle(fills_bricks=True)

    def _mask(self, tensor: Tensor) -> Mask:
        if tensor not in self.kept:
            self.kept[tensor] = np.zeros(depth_of(tensor), bool)
        return self.kept[tensor]

    def _settle(self, *, fills_bricks: bool) -> None:
        before = -1
        while before != (before := sum(map(np.count_nonzero, self.kept.values()))):
            for layer, coupling in reversed(list(self._couplings.items())):
                constants = (tie.operand for tie in coupling.ties if tie.operand.is_constant)
                for tensor in (*layer.outputs, *constants) if fills_bricks else ():
                    self._fill_bricks(tensor)
                for operand, operands, result, results in coupling.ties:
                    self._mask(operand)[operands[self._mask(result)[results]]] = True
                    self._mask(result)[results[self._mask(operand)[operands]]] = True
                if coupling.mixed and not self._mask(coupling.mixed).all():
                    self._mask(coupling.mixed)[self.summed(layer, coupling)] = True

    def summed(self, layer: Layer, coupling: Coupling) -> Mask:
        """The inputs that vary under a tap, and have a weight for a varying result that stays."""
        assert coupling.sums is not None
        result = layer.outputs[0]
        wanted = self._mask(result) & ~self._bounds.is_constant(result)
        low, high = self._bounds.under_taps(layer, coupling.sums)
        return np.asarray((wanted @ coupling.sums.by_input[1] > 0) & (low != high))

    def _fill_bricks(self, tensor: Tensor) -> None:
        """A ragged depth would save the MAC array nothing, and cost its tensor whole bricks.

        Constants come back first, since they bring no inputs with them.
        """
        mask, unit = self._mask(tensor), math.gcd(depth_of(tensor), BRICK)
        if missing := -np.count_nonzero(mask) % unit if mask.any() else unit:
            dropped = np.flatnonzero(~mask)
            order = np.argsort(~self._bounds.is_constant(tensor)[dropped], kind="stable")
            mask[dropped[order[:missing]]] = True


def _unaffected(layer: Layer, coupling: Coupling) -> list[Tensor]:
    """The feature maps that the layer reads whole, such as one that it broadcasts."""
    narrowed = {coupling.mixed, *(tie.operand for tie in coupling.ties)}
    return [t for t in layer.inputs if t and t not in narrowed and not t.is_constant]


def _stays_dense(draft: Draft, layer: Layer, coupling: Coupling, bounds: ChannelBounds) -> bool:
    """Whether it must keep every input: its sums may wrap, or its zeros lie in a U85's pattern."""
    assert coupling.sums is not None
    skips_zeros = draft.device.npu.can(Capability.WEIGHT_FORMATS)
    return layer in bounds.may_overflow or (
        skips_zeros and is_sparse(coupling.sums.weights[:, None])
    )
