"""The steps after an accumulator, multiplied out into one exact formula."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import Enum, auto
from fractions import Fraction
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from cascader.legalize.building.fixed_point import value_range
from cascader.matchers.epilogue import Do, Step
from cascader.matchers.evaluation import Array, assumed
from cascader.matchers.expressions import Expr, Var, loads, variables

_fractions: Callable[[Any], Array] = np.frompyfunc(Fraction, 1, 1)
_HALF = Fraction(1, 2)
_MOST_SHIFT = 63


class Round(Enum):
    NOT_YET = auto()
    DOWN = auto()
    TO_ZERO = auto()
    AWAY = auto()  # to the nearest, halves away from zero: TFLite's average
    TWICE = auto()  # TFLite's two roundings


class Requantization(Struct, frozen=True, eq=False):
    """clamp(round(gain * x + offset) + zero_point), for x within `span`.

    Arrays hold fractions: one, or one per channel.
    """

    span: tuple[Any, Any]
    gain: Array
    offset: Array
    rounding: Round = Round.NOT_YET
    shift: Array | None = None  # of the second of two roundings, which depends on it
    zero_point: int = 0
    low: Any = -math.inf
    high: Any = math.inf
    nudges: tuple[Array, Array] | None = None  # waiting for the division that they round
    in_float: bool = False
    wraps: str | None = None  # a type that the value can overflow

    @property
    def is_clamped(self) -> bool:
        return bool(self.low > -math.inf or self.high < math.inf)

    @property
    def is_per_channel(self) -> bool:
        return bool(self.gain.size > 1 or self.offset.size > 1)

    @property
    def only_clamps(self) -> bool:
        return bool(np.all(self.gain == 1) and np.all(self.offset + self.zero_point == 0))

    def negated(self, signs: Array) -> Requantization:
        """The same values, of an x that has been multiplied by `signs`."""
        ends = [end * signs for end in self.span]
        return replace(self, gain=self.gain * signs, span=(np.minimum(*ends), np.maximum(*ends)))

    @property
    def bounds(self) -> tuple[float, float]:
        """The least and the greatest result, or a little beyond."""
        gain, offset = self.gain.astype(float), self.offset.astype(float)
        ends = [gain * end + offset + self.zero_point for end in self.span]
        round_top = np.floor if self.rounding is Round.DOWN else np.ceil
        least, most = np.floor(np.minimum(*ends).min()), round_top(np.maximum(*ends).max())
        return min(max(least, self.low), self.high), max(min(most, self.high), self.low)


def formula_of(
    steps: Sequence[Step], span: tuple[Any, Any], channel: Var | None
) -> Requantization | None:
    """None if the steps are not of that form, or vary along another axis than `channel`."""
    formula: Requantization | None = Requantization(span, _fractions([1]), _fractions([0]))
    for step in steps:
        operands = [_operand(expr, channel) for expr in step.operands]
        if formula is None or any(operand is None for operand in operands):
            return None
        formula = _then(formula, step, *operands)
        if formula and not _is_moderate(formula):
            return None
        if formula and "int" in step.dtype:
            formula = _held_in(formula, step)
    return formula if formula and formula.nudges is None else None


def _operand(expr: Expr, channel: Var | None) -> Array | None:
    axes = variables(expr)
    values = assumed(expr, axes)
    if values is None or not np.all(np.isfinite(values)):
        return None
    # What a tensor holds must not decide the form: its values may be supplied later.
    if not axes or (not loads(expr) and np.all(values == values.flat[0])):
        values = values.flat[:1]
    elif axes != [channel]:
        return None
    return np.asarray(_fractions(values.tolist()))


def _is_moderate(formula: Requantization) -> bool:
    return all(abs(value) < 1 << 128 for value in (*formula.gain, *formula.offset))


def _held_in(formula: Requantization, step: Step) -> Requantization:
    (least, most), (low, high) = value_range(step.dtype), formula.bounds
    if least <= low and high <= most:
        return formula
    if step.action is Do.CAST:
        formula = _clamped(formula, least, most)
    return replace(formula, wraps=formula.wraps or step.dtype)


def _then(
    formula: Requantization, step: Step, a: Any = None, b: Any = None
) -> Requantization | None:
    is_float = "float" in step.dtype
    if step.action in (Do.SHIFT, Do.SHIFT_LEFT):
        if not all(0 <= bits <= _MOST_SHIFT for bits in a):
            return None
        a, b = _fractions([1 << int(bits) for bits in a]), a
    if step.action in (Do.SHIFT, Do.FLOOR_DIVIDE, Do.DIVIDE) and not np.all(a > 0):
        return None
    if formula.nudges:
        return _rounded_by_nudges(formula, step.action, a, b)
    match step.action:
        case Do.ADD | Do.SUBTRACT:
            return _plus(formula, a if step.action is Do.ADD else -a)
        case Do.MULTIPLY | Do.SHIFT_LEFT:
            return _times(formula, a)
        case Do.DIVIDE if is_float:
            return _times(formula, 1 / a)
        case Do.DIVIDE:
            return _rounded(_times(formula, 1 / a), Round.TO_ZERO)
        case Do.SHIFT | Do.FLOOR_DIVIDE:
            return _rounded(_times(_unfloored(formula), 1 / a), Round.DOWN)
        case Do.ROUND:
            return _rounded(_plus(formula, _fractions([_HALF])), Round.DOWN)
        case Do.FLOOR:
            return _rounded(formula, Round.DOWN)
        case Do.NUDGE if formula.rounding is Round.NOT_YET and not formula.is_clamped:
            return replace(formula, nudges=(a, b))
        case Do.AT_LEAST if a.size == 1:
            return _clamped(formula, a[0], math.inf)
        case Do.AT_MOST if a.size == 1:
            return _clamped(formula, -math.inf, a[0])
        case Do.CAST if is_float:
            return replace(formula, in_float=True)
        case Do.CAST if "int" in step.dtype:
            is_fraction = formula.in_float and formula.rounding is Round.NOT_YET
            return _rounded(formula, Round.TO_ZERO) if is_fraction else formula
    return None


def _clamped(formula: Requantization, low: Any, high: Any) -> Requantization:
    new_low, new_high = (min(max(end, low), high) for end in (formula.low, formula.high))
    return replace(formula, low=new_low, high=new_high)


def _plus(formula: Requantization, addend: Array) -> Requantization | None:
    if addend.size > 1 and formula.is_clamped:
        return None
    moved = replace(formula, low=formula.low + addend[0], high=formula.high + addend[0])
    if formula.rounding is Round.NOT_YET:
        return replace(moved, offset=formula.offset + addend)
    if any(value.denominator > 1 for value in addend):
        return None
    if addend.size == 1:
        return replace(moved, zero_point=formula.zero_point + int(addend[0]))
    is_floor = formula.rounding is Round.DOWN
    return replace(moved, offset=formula.offset + addend) if is_floor else None


def _times(formula: Requantization, factor: Array) -> Requantization | None:
    if formula.rounding is not Round.NOT_YET:
        return None
    if formula.is_clamped:
        if factor.size > 1 or factor[0] <= 0:
            return None
        formula = replace(formula, low=formula.low * factor[0], high=formula.high * factor[0])
    return replace(formula, gain=formula.gain * factor, offset=formula.offset * factor)


def _unfloored(formula: Requantization) -> Requantization:
    """Of two floor divisions in a row, the first need not round."""
    if formula.rounding is not Round.DOWN:
        return formula
    offset = formula.offset + formula.zero_point
    return replace(formula, offset=offset, zero_point=0, rounding=Round.NOT_YET)


def _rounded(formula: Requantization | None, rounding: Round) -> Requantization | None:
    if formula is None or formula.rounding is not Round.NOT_YET:
        return None
    whole = math.floor if rounding is Round.DOWN else math.trunc
    low, high = (end if math.isinf(end) else whole(end) for end in (formula.low, formula.high))
    return replace(formula, rounding=rounding, low=low, high=high)


def _rounded_by_nudges(
    formula: Requantization, action: Do, divisor: Any, bits: Any
) -> Requantization | None:
    assert formula.nudges is not None
    (up, down), formula = formula.nudges, replace(formula, nudges=None)
    if action is Do.DIVIDE and np.all(up == divisor // 2) and np.all(down == -up):
        return _rounded(_times(formula, 1 / divisor), Round.AWAY)
    if action is Do.SHIFT:
        first = np.where(bits > 31, 1 << 30, 0)
        if np.all(up == divisor // 2 + first) and np.all(down == divisor // 2 - first):
            return _rounded(_times(replace(formula, shift=bits), 1 / divisor), Round.TWICE)
    return None
