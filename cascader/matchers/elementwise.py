"""Operators on one or two finished tensors that widen, compute, rescale and narrow again."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import value_range
from cascader.legalize.building.stating import addition_gain, of_quantized
from cascader.matchers.epilogue import NARROW, Do, Peeled, Step, is_widening, peelings
from cascader.matchers.expressions import (
    Call,
    Computation,
    Const,
    Element,
    Expr,
    Fn,
    Var,
    substitute,
)
from cascader.matchers.formula import Requantization, Round, formula_of
from cascader.matchers.indices import broadcasts
from cascader.matchers.match import Match
from cascader.matchers.rescaling import clamp_of, fit, saturates
from cascader.operators.layers import Binary, BinaryFunction, Quantization, Rescale
from cascader.operators.npu import Scale

_FUNCTIONS: dict[str, BinaryFunction] = {
    Fn.ADD: BinaryFunction.ADD,
    Fn.SUB: BinaryFunction.SUB,
    Fn.MUL: BinaryFunction.MUL,
    Fn.MIN: BinaryFunction.MINIMUM,
    Fn.MAX: BinaryFunction.MAXIMUM,
}
_MOST_FACTOR = (1 << 15) - 1


class _ScaledOperand(NamedTuple):
    """`formula` of a tensor's elements: (x - zero_point) * gain, perhaps rounded twice."""

    source: Computation | Tensor
    formula: Requantization
    zero_point: int

    @property
    def gain(self) -> Fraction:
        return Fraction(self.formula.gain[0])

    @property
    def ends(self) -> tuple[float, float]:
        return self.formula.bounds


def match_binary(stage: Computation) -> Match | None:
    """Add, subtract, multiply, minimum and maximum. The plainest adds and products are kernels."""
    assert stage.body is not None
    if "int" not in stage.dtype:
        return None
    for core, steps in reversed(peelings(stage.body, stage.axes)):
        if not (isinstance(core, Call) and core.function in _FUNCTIONS and "int" in core.dtype):
            continue
        a, b = _operands(core.args, stage.axes)
        if a is None or b is None or a.source.dtype != b.source.dtype:
            continue
        function, is_widened = _FUNCTIONS[core.function], a.source.dtype != core.dtype
        if not is_widened and (
            function in (BinaryFunction.ADD, BinaryFunction.MUL)
            or (steps and function is BinaryFunction.SUB)
        ):
            continue
        match = _binary(function, a, b, (Step(Do.CAST, (), core.dtype), *steps), stage.dtype)
        shapes = (a.source.shape, b.source.shape)
        if match and math.prod(np.broadcast_shapes(*shapes)) == math.prod(stage.shape):
            return match
    return None


def _operands(args: Sequence[Expr], axes: Sequence[Var]) -> list[_ScaledOperand | None]:
    """Both as narrow as they were made, or else both as they are, if that gives them one type."""
    found = [_operand(peelings(_unfolded(arg), axes)[-1], axes) for arg in args]
    dtypes = {each.source.dtype for each in found if each}
    if len(dtypes) > 1 and all(isinstance(arg, Element) for arg in args):
        return [_operand(Peeled(arg, ()), axes) for arg in args]
    first = args[0]
    # A number less a tensor. The other forms with a number are steps.
    if isinstance(first, Const) and found[1] and found[1].formula.only_clamps:
        dtype = found[1].source.dtype
        least, most = value_range(dtype)
        if least <= first.value <= most:
            scalar = Tensor((), dtype, True, name="scalar", values=np.array(first.value, dtype))
            found[0] = _ScaledOperand(scalar, replace(found[1].formula, span=(first.value,) * 2), 0)
    return found


def _unfolded(expr: Expr) -> Expr:
    """A widened constant as its formula. Elsewhere a constant counts only by its values."""
    if isinstance(expr, Element) and expr.stage.is_constant and is_widening(expr.stage):
        assert expr.stage.body is not None
        return substitute(expr.stage.body, dict(zip(expr.stage.axes, expr.indices, strict=True)))
    return expr


def _operand(peeled: Peeled, axes: Sequence[Var]) -> _ScaledOperand | None:
    load, steps = peeled
    if not (isinstance(load, Element) and load.dtype in (*NARROW, "int32")):
        return None
    least, most = value_range(load.dtype)
    formula = formula_of(steps, (least, most), None) if broadcasts(load, axes) else None
    if formula is None or formula.is_clamped or formula.in_float or formula.gain[0] <= 0:
        return None
    zero_point = -formula.offset[0] / formula.gain[0]
    is_centred = zero_point.denominator == 1 and least <= zero_point <= most
    if not is_centred or formula.zero_point or (load.dtype == "int32" and steps):
        return None
    is_known = formula.rounding in (Round.NOT_YET, Round.TWICE)
    return _ScaledOperand(load.stage, formula, int(zero_point)) if is_known else None


def _binary(
    function: BinaryFunction,
    a: _ScaledOperand,
    b: _ScaledOperand,
    steps: Sequence[Step],
    dtype: str,
) -> Match | None:
    formula = formula_of(steps, _span(function, a, b), None)
    if formula is None:
        return None
    if Round.TWICE in (a.formula.rounding, b.formula.rounding):
        found = _as_tflite(function, a, b, formula, dtype)
    elif function in (BinaryFunction.MINIMUM, BinaryFunction.MAXIMUM):
        is_plain = all(f.only_clamps for f in (a.formula, b.formula, formula))
        operator = Binary(function, rescale=Rescale(clamp=clamp_of(formula, dtype)))
        found = (operator, None) if is_plain and dtype == a.source.dtype else None
    else:
        found = _rescaled(function, a, b, formula, dtype)
    if found is None:
        return None
    return Match(found[0].op_name, found[0], (a.source, b.source), found[1])


def _span(function: BinaryFunction, a: _ScaledOperand, b: _ScaledOperand) -> tuple[float, float]:
    combine = {
        BinaryFunction.ADD: np.add,
        BinaryFunction.SUB: np.subtract,
        BinaryFunction.MUL: np.multiply,
    }.get(function, np.maximum)
    corners = combine.outer(a.ends, b.ends)
    return corners.min(), corners.max()


_Found = tuple[Binary, str | None] | None


def _as_tflite(
    function: BinaryFunction,
    a: _ScaledOperand,
    b: _ScaledOperand,
    formula: Requantization,
    dtype: str,
) -> _Found:
    """TFLite's add, whose operands are each rescaled to twice the larger of their scales."""
    unit = 1 << addition_gain(a.source.dtype)
    roundings = {f.rounding for f in (a.formula, b.formula, formula)}
    if (
        function not in (BinaryFunction.ADD, BinaryFunction.SUB)
        or roundings != {Round.TWICE}
        or dtype not in NARROW
    ):
        return None
    least, most = value_range(dtype)
    if max(a.gain, b.gain) * 2 != unit or formula.offset[0] or formula.gain[0] <= 0:
        return None
    if not least <= formula.zero_point <= most:
        return None
    first, second = (Quantization((float(x.gain),), (x.zero_point,)) for x in (a, b))
    result = Quantization((float(1 / formula.gain[0]),), (formula.zero_point,))
    clamp = clamp_of(formula, dtype)
    operator = of_quantized(Binary(function), a.source.dtype, (first, second, result), clamp)
    return operator, saturates(formula.wraps) if formula.wraps else None


def _rescaled(
    function: BinaryFunction,
    a: _ScaledOperand,
    b: _ScaledOperand,
    formula: Requantization,
    dtype: str,
) -> _Found:
    """There is no bias, but a sum can take one out of its operands' zero points."""
    factors, (least, most) = (int(a.gain), int(b.gain)), value_range(a.source.dtype)
    if max(factors) > (1 if function is BinaryFunction.MUL else _MOST_FACTOR):
        return None
    signs = (factors[0], -factors[1] if function is BinaryFunction.SUB else factors[1])

    def zero_points(bias: int) -> tuple[int, int] | None:
        if function is BinaryFunction.MUL or a.source.dtype == "int32":
            return None if bias else (a.zero_point, b.zero_point)
        first = min(max(a.zero_point - bias // signs[0], least), most)
        moved, left = divmod(bias - (a.zero_point - first) * signs[0], signs[1])
        second = b.zero_point - moved
        return (first, second) if not left and least <= second <= most else None

    fitted = fit(formula, dtype, lambda bias: zero_points(bias) is not None)
    points = fitted and zero_points(int(fitted.bias[0]))
    if not (fitted and points):
        return None
    operands = tuple(
        Rescale((Scale(factor),), input_zero_point=point)
        for factor, point in zip(factors, points, strict=True)
    )
    return Binary(function, rescale=fitted.rescale, operands=operands), fitted.inexact
