"""The least and the greatest stored value of each channel, whatever the model's input.

Every step is the layer's own integer arithmetic on the ends of a range, so a bound may be too wide
and is never too narrow. A channel whose two bounds meet is constant.
"""

import math
from collections.abc import Mapping
from itertools import product

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.evaluation import Array, can_evaluate, evaluate, rescale_values
from cascader.legalize.building.fixed_point import value_range
from cascader.legalize.building.moves import fill_value, moves_of
from cascader.legalize.rewrites.dead_channels.couplings import INTEGERS, Coupling, Sums, depth_of
from cascader.operators import layers as described
from cascader.operators.layers import BinaryFunction, Reduction, Rescale, UnaryFunction

# The least and the greatest result come from the least or the greatest of each operand.
_EXTREME_AT_CORNERS = (
    BinaryFunction.ADD,
    BinaryFunction.SUB,
    BinaryFunction.MUL,
    BinaryFunction.MINIMUM,
    BinaryFunction.MAXIMUM,
    UnaryFunction.QUANTIZE,
)


class ChannelBounds:
    """Indexing by a tensor gives two rows: the least of each channel, and the greatest."""

    def __init__(self, couplings: Mapping[Layer, Coupling]) -> None:
        """`couplings` are in the order of the layers."""
        self._known: dict[Tensor, Ints] = {}
        self.may_overflow: set[Layer] = set()
        for layer, coupling in couplings.items():
            if isinstance(layer.operator, described.Structural):
                self._move(layer, coupling)
            elif (found := self._compute(layer, coupling)) is not None:
                shape = 2, depth_of(layer.outputs[0])
                self._known[layer.outputs[0]] = np.broadcast_to(found, shape).astype(np.int64)

    def __getitem__(self, tensor: Tensor) -> Ints:
        if tensor.is_constant and tensor.values is not None:
            return _extremes(tensor.values.reshape(-1, depth_of(tensor)))
        whole = np.array(value_range(tensor.dtype), np.int64)[:, None]
        return self._known.get(tensor, whole.repeat(depth_of(tensor), axis=1))

    def is_constant(self, tensor: Tensor) -> Array:
        least, greatest = self[tensor]
        return np.asarray(least == greatest)

    def under_taps(self, layer: Layer, sums: Sums) -> Ints:
        """What a tap may find in each channel of the layer's input, less the zero point."""
        source, rescale = layer.inputs[0], getattr(layer.operator, "rescale", None)
        assert source and rescale
        found = self[source] - rescale.input_zero_point
        return _extremes(np.concatenate([found, 0 * found])) if sums.has_padding else found

    def _move(self, layer: Layer, coupling: Coupling) -> None:
        moves = moves_of(layer)
        if moves is None or not all(move.is_verbatim for move in moves):
            return
        for result in layer.outputs:
            least, greatest = self[result][::-1].copy()
            for tie in (each for each in coupling.ties if each.result is result):
                low, high = self[tie.operand][:, tie.operands]
                np.minimum.at(least, tie.results, low)
                np.maximum.at(greatest, tie.results, high)
            if isinstance(layer.operator, described.Pad):
                fill = int(fill_value(layer))
                least, greatest = np.minimum(least, fill), np.maximum(greatest, fill)
            self._known[result] = np.stack([least, greatest])

    def _compute(self, layer: Layer, coupling: Coupling) -> Array | None:
        operator, source, result = layer.operator, layer.inputs[0], layer.outputs[0]
        assert source is not None
        rescale: Rescale | None = getattr(operator, "rescale", None)
        if coupling.sums and rescale:
            return self._weigh(layer, coupling.sums, rescale)
        match operator:
            case described.Unary() | described.Binary() if can_evaluate(operator):
                return self._elementwise(layer, operator)
            case described.Resize(rescale=None):  # each result lies between its inputs
                return self[source] if source.quantization == result.quantization else None
            case described.Pool2D(reduction=reduction, window=window) if rescale:
                taps = window.height * window.width if reduction is Reduction.MEAN else 1
                if not rescale.scales:
                    is_plain = not (rescale.input_zero_point or rescale.output_zero_point)
                    ends = rescale.clamp or value_range(result.dtype)
                    return self[source].clip(*ends) if is_plain else None
                return None if any(operator.padding) else self._total(layer, taps, rescale)
            case described.Reduce(reduction=Reduction.MEAN | Reduction.SUM) if rescale:
                return self._total(
                    layer, math.prod(source.shape) // math.prod(result.shape), rescale
                )
        return None

    def _total(self, layer: Layer, taps: int, rescale: Rescale) -> Array | None:
        assert layer.inputs[0] is not None
        sums = (self[layer.inputs[0]] - rescale.input_zero_point) * taps
        return _finished(sums, rescale, layer.outputs[0]) if np.abs(sums).max() < 1 << 31 else None

    def _weigh(self, layer: Layer, sums: Sums, rescale: Rescale) -> Array | None:
        assert layer.inputs[0] is not None
        low, high = self.under_taps(layer, sums).astype(np.float64)

        def dot(matrix: Array, vector: Array) -> Ints:
            return np.asarray(
                matrix[:, 0] * vector if sums.is_depthwise else matrix @ vector, np.int64
            )

        signed, magnitudes = sums.by_input
        largest = dot(magnitudes, np.maximum(-low, high)) + np.abs(sums.bias)
        if largest.max() >= 1 << (39 if layer.inputs[0].dtype == "int16" else 31):
            self.may_overflow.add(layer)
            return None
        middle, reach = dot(signed, low + high), dot(magnitudes, high - low)  # both doubled
        ends = np.stack([middle - reach, middle + reach]) // 2 + sums.bias
        return _finished(ends, rescale, layer.outputs[0])

    def _elementwise(
        self, layer: Layer, operator: described.Unary | described.Binary
    ) -> Array | None:
        operands, dtype = [tensor for tensor in layer.inputs if tensor], layer.outputs[0].dtype
        if any(tensor.dtype not in INTEGERS for tensor in operands):
            return None
        ranges = [self[tensor].astype(tensor.dtype) for tensor in operands]
        if isinstance(operator, described.Unary) and operands[0].element_bytes == 1:
            least, greatest = value_range(operands[0].dtype)
            every = np.arange(least, greatest + 1, dtype=operands[0].dtype)[:, None]
            return _extremes(evaluate(operator, [every.clip(*ranges[0])], dtype))
        is_wide = any(tensor.dtype == "int32" for tensor in operands)  # whose sums may wrap
        if (
            operator.function not in _EXTREME_AT_CORNERS
            or is_wide
            or (isinstance(operator, described.Unary) and operator.table)
        ):
            return None
        corners = np.array(list(product((0, 1), repeat=len(ranges)))).T
        taken = np.broadcast_arrays(
            *(each[ends] for each, ends in zip(ranges, corners, strict=True))
        )
        return _extremes(evaluate(operator, taken, dtype))


def _extremes(rows: Array) -> Ints:
    return np.stack([rows.min(axis=0), rows.max(axis=0)]).astype(np.int64)


def _finished(sums: Ints, rescale: Rescale, result: Tensor) -> Ints:
    """A rescale never turns back, so the ends of the sums give the ends of the results."""
    return _extremes(rescale_values(sums, replace(rescale, input_zero_point=0), result.dtype))
