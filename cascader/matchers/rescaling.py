"""Finds the NPU's bias, scale, rounding and clamp that give a formula's values.

The NPU computes clamp(round((x + bias) * multiplier / 2**shift) + zero point), and cannot round
down. But `(x + b) >> 7` is its rounding of halves up, with 64 taken off the bias.
"""

import math
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from cascader.integers import Ints
from cascader.legalize.building.fixed_point import value_range
from cascader.matchers.formula import Requantization, Round
from cascader.operators.layers import Rescale
from cascader.operators.npu import Rounding, Scale

_MULTIPLIER_BITS = 31
_MOST_SHIFT = 62
_MOST_BIAS = 1 << 39
ROUNDS_OTHERWISE = "the NPU rounds this rescale otherwise than TE, so a result can differ by 1"
IN_FLOAT = "the NPU rescales in fixed point and TE in float, so a result can differ by 1"


class Fitted(NamedTuple):
    rescale: Rescale
    bias: Ints  # one, or one per channel
    rounds_alike: bool
    inexact: str | None


def saturates(dtype: str) -> str:
    return f"TE wraps a result that {dtype} cannot hold, and the NPU saturates it"


def clamp_of(formula: Requantization, dtype: str) -> tuple[int, int] | None:
    least, most = value_range(dtype)
    low, high = (int(min(max(end, least), most)) for end in (formula.low, formula.high))
    return None if (low, high) == (least, most) else (low, high)


def fit(
    formula: Requantization, dtype: str, can_add: Callable[[int], bool] | None = None
) -> Fitted | None:
    """The closest rescale to `dtype`, or None if there is none.

    An operation without a bias passes `can_add`, which says what it can add in another way.
    """
    scales = _scales(formula)
    clamp = clamp_of(formula, dtype)
    if scales is None or (clamp and not (clamp[0] >= -(1 << 15) and clamp[1] < 1 << 15)):
        return None
    for rounding, zero_point, bias, is_exact in _choices(formula, dtype, can_add is not None):
        if all(abs(b) < _MOST_BIAS for b in bias) and (can_add is None or can_add(bias[0])):
            alike = is_exact and _scales_suffice(formula, scales)
            inexact = None if alike else ROUNDS_OTHERWISE
            inexact = IN_FLOAT if formula.in_float else inexact
            inexact = saturates(formula.wraps) if formula.wraps else inexact
            rescale = Rescale(scales, rounding, 0, zero_point, clamp)
            return Fitted(rescale, np.array(bias, np.int64), alike, inexact)
    return None


def _scales(formula: Requantization) -> tuple[Scale, ...] | None:
    if formula.shift is None:
        excess = Fraction(formula.rounding is Round.AWAY, 1 << 40)
        scales = [_scale(gain * (1 + excess)) for gain in formula.gain]
    else:
        pairs: Any = np.broadcast(formula.gain, formula.shift)
        scales = [Scale(int(gain * 2**bits), int(bits)) for gain, bits in pairs]
    fits = all(0 <= m < 1 << _MULTIPLIER_BITS and shift >= 0 for m, shift in scales)
    return tuple(scales) if fits else None


def _scale(gain: Fraction) -> Scale:
    """Exact if it can be, and else a shade too large, so that whole quotients stay whole."""
    shift = gain.denominator.bit_length() - 1
    if gain.denominator == 1 << shift <= 1 << _MOST_SHIFT and gain.numerator < 1 << 31:
        return Scale(gain.numerator, shift)
    shift = min(_MULTIPLIER_BITS - math.frexp(gain)[1], _MOST_SHIFT)
    multiplier = math.ceil(gain * Fraction(2) ** shift)
    carried = multiplier >> _MULTIPLIER_BITS == 1
    return Scale(multiplier >> carried, shift - carried)


def _scales_suffice(formula: Requantization, scales: tuple[Scale, ...]) -> bool:
    """Whether no scale's excess can carry a result over a step, within the range that is kept."""
    if formula.shift is not None:
        return True
    reach = max(map(abs, formula.bounds)) + abs(formula.zero_point) + 256
    return all(
        (Fraction(multiplier, 1 << shift) - gain) * reach * 2 * gain.denominator <= gain
        for (multiplier, shift), gain in zip(scales, formula.gain, strict=True)
    )


def _choices(
    formula: Requantization, dtype: str, moves_zero_point: bool
) -> Iterator[tuple[Rounding, int, list[int], bool]]:
    """Rounding, zero point, bias and whether they are exact; the closest first."""
    least, most = value_range(dtype) if dtype != "int32" else (0, 0)
    stated, own = formula.zero_point, _OWN_ROUNDING.get(formula.rounding)
    nearest = min(max(stated, least), most)
    channels: list[Any] = list(np.broadcast(formula.gain, formula.offset))

    def biases(addend: Fraction) -> list[int]:
        return [round((o + stated - nearest + addend) / g) if g else 0 for g, o in channels]

    if own is None:
        others = range(max(least, -256), min(most, 255) + 1) if moves_zero_point else ()
        for zero_point in [nearest, *sorted(others, key=lambda other: abs(other - stated))]:
            found = [_bias_for_floor(g, o + stated - zero_point) for g, o in channels]
            if None not in found:
                yield Rounding.NATURAL, zero_point, [bias or 0 for bias in found], True
    plain = biases(Fraction(0))
    is_whole = all(g * bias == o for bias, (g, o) in zip(plain, channels, strict=True))
    # Where negative values are clamped or never arise, rounding down is rounding to zero.
    if is_whole and stated == nearest and (own or formula.bounds[0] >= stated):
        yield own or Rounding.TRUNCATE, stated, plain, True
    if all(gain for gain, _ in channels):
        if formula.rounding is Round.DOWN:
            yield Rounding.NATURAL, nearest, biases(Fraction(-1, 2)), False
        yield own or Rounding.TRUNCATE, nearest, plain, False


_OWN_ROUNDING = {
    Round.TO_ZERO: Rounding.TRUNCATE,
    Round.TWICE: Rounding.DOUBLE,
    Round.AWAY: Rounding.NATURAL,  # whose halves a scale that is a shade too large sends outwards
}


def _bias_for_floor(gain: Fraction, offset: Fraction) -> int | None:
    """b such that floor(gain * (x + b) + 1/2) is floor(gain * x + offset) for every whole x."""
    p, q = gain.numerator, gain.denominator
    # An even q puts results on the edge, where a scale that is not exact tips the negative ones.
    if q % 2 == 0 and q & (q - 1):
        return None
    wanted = math.floor(offset * q) - q // 2
    if p == 0:
        return 0 if math.floor(offset) == 0 else None
    return wanted // p if wanted % p == 0 else None
