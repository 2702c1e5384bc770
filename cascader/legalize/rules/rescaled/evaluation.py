"""What the elementwise descriptions compute, for constants and for making tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.legalize.building.fixed_point import value_range
from cascader.operators.integer import Lookup
from cascader.operators.layers import Operator, Rescale
from cascader.operators.npu import Kind
from cascader.operators.rescaled import Interpolate, Requantize, RescaledArithmetic
from cascader.operators.rescaling import Scaler

Array = NDArray[Any]

FRACTION_BITS = 7  # of a place between two knots

_FUNCTIONS: dict[Kind, np.ufunc] = {
    Kind.ADD: np.add,
    Kind.SUB: np.subtract,
    Kind.MUL: np.multiply,
    Kind.MIN: np.minimum,
    Kind.MAX: np.maximum,
    Kind.ABS: np.abs,
    Kind.AND: np.bitwise_and,
    Kind.OR: np.bitwise_or,
    Kind.XOR: np.bitwise_xor,
}


def can_evaluate(operator: Operator) -> bool:
    if isinstance(operator, RescaledArithmetic):
        return operator.kind in _FUNCTIONS
    return isinstance(operator, Requantize | Lookup | Interpolate)


def evaluate(operator: Operator, inputs: Sequence[Array], dtype: str) -> Array:
    """Of an operator that `can_evaluate` accepts."""
    values = inputs[0].astype(np.int64)
    match operator:
        case Lookup(entries):
            return np.asarray(entries[values - value_range(inputs[0].dtype.name)[0]], dtype)
        case Interpolate(knots):
            index, fraction = np.divmod(values + (1 << 15), 1 << FRACTION_BITS)
            values = (knots[index] << FRACTION_BITS) + np.diff(knots)[index] * fraction
        case RescaledArithmetic(kind, operands):
            widened = map(rescale_values, inputs, operands)
            values = _FUNCTIONS[kind](*(each.astype(np.int64) for each in widened))
    assert isinstance(operator, Requantize | Interpolate | RescaledArithmetic)
    return rescale_values(values, operator.rescale, dtype)


def rescale_values(values: Array, rescale: Rescale, dtype: str = "int32") -> Array:
    multipliers, shifts = np.array(rescale.scales, np.int64).T
    centred = np.atleast_1d(values).astype(np.int64) - rescale.input_zero_point
    scaled = Scaler(multipliers, shifts, rescale.rounding)(centred, int(np.abs(centred).max()))
    clamped = (scaled + rescale.output_zero_point).clip(*(rescale.clamp or value_range(dtype)))
    return clamped.astype(dtype).reshape(np.shape(values))
