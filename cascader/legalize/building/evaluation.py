"""What elementwise and dense layers compute, for constants and for making tables."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.legalize.building.fixed_point import value_range
from cascader.operators.layers import (
    Binary,
    BinaryFunction,
    Operator,
    Rescale,
    Unary,
    UnaryFunction,
)
from cascader.operators.rescaling import Scaler

Array = NDArray[Any]

FRACTION_BITS = 7  # of a place between two knots

_FUNCTIONS: dict[BinaryFunction | UnaryFunction, np.ufunc] = {
    BinaryFunction.ADD: np.add,
    BinaryFunction.SUB: np.subtract,
    BinaryFunction.MUL: np.multiply,
    BinaryFunction.MINIMUM: np.minimum,
    BinaryFunction.MAXIMUM: np.maximum,
    BinaryFunction.BITWISE_AND: np.bitwise_and,
    BinaryFunction.BITWISE_OR: np.bitwise_or,
    BinaryFunction.BITWISE_XOR: np.bitwise_xor,
    UnaryFunction.ABS: np.abs,
    UnaryFunction.QUANTIZE: np.positive,
}


def can_evaluate(operator: Operator) -> bool:
    """Whether it is one of those that this file knows, and states its arithmetic."""
    if not isinstance(operator, Unary | Binary):
        return False
    has_table = isinstance(operator, Unary) and operator.table
    return bool(has_table or (operator.rescale and operator.function in _FUNCTIONS))


def evaluate(operator: Operator, inputs: Sequence[Array], dtype: str) -> Array:
    """Of an operator that `can_evaluate` accepts."""
    assert isinstance(operator, Unary | Binary)
    if isinstance(operator, Unary) and operator.table:
        table, steps = np.array(operator.table), inputs[0].astype(np.int64)
        steps -= value_range(inputs[0].dtype.name)[0]
        if inputs[0].itemsize == 1:
            return np.asarray(table[steps], dtype)
        index, fraction = np.divmod(steps, 1 << FRACTION_BITS)
        values = (table[index] << FRACTION_BITS) + np.diff(table)[index] * fraction
    else:
        gain = operator.gain_bits if isinstance(operator, Binary) else 0
        pairs = zip(inputs, operator.operands, strict=False)
        values = _FUNCTIONS[operator.function](*(_operand(*pair, gain) for pair in pairs))
    assert operator.rescale
    return rescale_values(values, operator.rescale, dtype)


def evaluate_dense(
    rescale: Rescale, inputs: Sequence[Array], weight_zero_point: int, dtype: str
) -> Array:
    source, weights, *bias = (each.astype(np.int64) for each in inputs)
    depth = weights.shape[-1]
    rows = source.reshape(-1, depth) - rescale.input_zero_point
    sums = rows @ (weights.reshape(-1, depth) - weight_zero_point).T + sum(map(np.ravel, bias))
    return rescale_values(sums, replace(rescale, input_zero_point=0), dtype)


def _operand(values: Array, rescale: Rescale, gain_bits: int) -> Array:
    if rescale.only_clamps and not (gain_bits or rescale.clamp):  # which may be int48
        return values.astype(np.int64)
    gained = (values.astype(np.int64) - rescale.input_zero_point) << gain_bits
    return rescale_values(gained, replace(rescale, input_zero_point=0)).astype(np.int64)


def rescale_values(values: Array, rescale: Rescale, dtype: str = "int32") -> Array:
    multipliers, shifts = np.array(rescale.scales, np.int64).T
    centred = np.atleast_1d(values).astype(np.int64) - rescale.input_zero_point
    scaled = Scaler(multipliers, shifts, rescale.rounding)(centred, int(np.abs(centred).max()))
    clamped = (scaled + rescale.output_zero_point).clip(*(rescale.clamp or value_range(dtype)))
    return clamped.astype(dtype).reshape(np.shape(values))
