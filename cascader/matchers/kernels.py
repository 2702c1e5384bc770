"""The elementwise and backward kernels, from the library or spelled out by hand.

    kernel = value | old + value
    value  = term | sum(term)
    term   = a + b | a * b | a + 3 | a * 3 | a * pi / 180 | a / pi * 180 | a

Everything has the result's dtype, except that a sum may run in a wider one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.matchers.expressions import (
    Call,
    Computation,
    Const,
    Element,
    Expr,
    Fn,
    Fold,
    Var,
    either_way,
    inline,
    varying,
)
from cascader.matchers.indices import broadcasts, is_pointwise, plain_axes
from cascader.matchers.match import Match
from cascader.operators.kernel import Formula, Kernel
from cascader.operators.layers import Reshape

SATURATES = "the NPU saturates where TE would wrap, so no result is assumed to overflow"
_BINARY = {Fn.ADD: Formula.ADD, Fn.MUL: Formula.MULTIPLY}


class _Found(NamedTuple):
    kernel: Kernel
    loads: tuple[Element, ...]


def match_kernel(stage: Computation) -> Match | None:
    if stage.body is None or stage.dtype == "bool":
        return None
    found = _accumulating(stage.body, stage.axes) or _value(stage.body, stage.axes)
    if found is None or any(load.dtype != stage.dtype for load in found.loads):
        return None
    kernel, inputs = found.kernel, tuple(load.stage for load in found.loads)
    if kernel == Kernel(Formula.COPY):
        return Match(kernel.name, Reshape(), inputs) if inputs[0].shape == stage.shape else None
    return Match(kernel.name, kernel, inputs, SATURATES if "int" in stage.dtype else None)


def _accumulating(body: Expr, axes: tuple[Var, ...]) -> _Found | None:
    for old, new in either_way(body, Fn.ADD):
        if isinstance(old, Element) and is_pointwise(old, axes):
            found = _value(_unfolded(new, axes), axes)
            if found and found.kernel != Kernel(Formula.COPY):  # that would be a plain add
                return _Found(replace(found.kernel, accumulates=True), (*found.loads, old))
    return None


def _value(expr: Expr, axes: tuple[Var, ...]) -> _Found | None:
    match _unfolded(_uncast(expr), axes):
        case Fold(Fn.ADD, body, taps, accumulator) if _holds(accumulator, expr.dtype):
            return _sum(_uncast(body), taps, axes, expr.dtype)
    found = _term(expr, axes)
    return found if found and _covers(found.loads, axes) else None


def _sum(body: Expr, taps: tuple[Var, ...], axes: tuple[Var, ...], dtype: str) -> _Found | None:
    """A sum of a gradient, or of its product with a factor, that keeps the axes' order."""
    product = inline(body) if isinstance(body, Element) and plain_axes(body) else body
    readings: Sequence[tuple[Expr, ...]] = [*either_way(product, Fn.MUL), (body,)]
    for grad, *factors in readings:
        found = plain_axes(grad) if isinstance(grad, Element) and body.dtype == dtype else None
        if found is None:
            continue
        whole = [axis or Var(1) for axis in found]
        summed = tuple(place for place, axis in enumerate(whole) if axis in taps)
        kept = [axis for axis in whole if axis not in taps]
        loads = tuple(load for load in (grad, *factors) if isinstance(load, Element))
        if (
            varying(kept) == varying(axes)
            and [whole.count(tap) for tap in varying(taps)] == [1] * len(summed)
            and len(loads) == 1 + len(factors)
            and all(broadcasts(load, whole) for load in loads)
        ):
            formula = Formula.MULTIPLY if factors else Formula.COPY
            return _Found(Kernel(formula, summed=summed), loads)
    return None


def _term(expr: Expr, axes: tuple[Var, ...]) -> _Found | None:
    if isinstance(expr, Element):
        return _Found(Kernel(Formula.COPY), (expr,))
    if angles := _angles(expr, axes):
        return angles
    for function, formula in _BINARY.items():
        for operands in either_way(expr, function):
            match operands:
                case (Element() as a, Element() as b):
                    return _Found(Kernel(formula), (a, b))
                case (Element() as a, Const(scalar)):
                    return _Found(Kernel(formula, scalar), (a,))
    return None


def _angles(expr: Expr, axes: tuple[Var, ...]) -> _Found | None:
    match expr:
        case Call(Fn.DIV, (product, Const(180))):
            for angle, pi in either_way(_unfolded(product, axes), Fn.MUL):
                if isinstance(angle, Element) and _is_pi(pi):
                    return _Found(Kernel(Formula.DEG2RAD), (angle,))
    for quotient, degrees in either_way(expr, Fn.MUL):
        match _unfolded(quotient, axes), degrees:
            case Call(Fn.DIV, (Element() as angle, pi)), Const(180) if _is_pi(pi):
                return _Found(Kernel(Formula.RAD2DEG), (angle,))
    return None


def _is_pi(expr: Expr) -> bool:
    return isinstance(expr, Const) and math.isclose(expr.value, math.pi, rel_tol=1e-7)


def _unfolded(expr: Expr, axes: tuple[Var, ...]) -> Expr:
    """The formula behind a load, where that repeats no work and nothing else needs the stage."""
    return inline(expr) if isinstance(expr, Element) and is_pointwise(expr, axes) else expr


def _uncast(expr: Expr) -> Expr:
    return expr.args[0] if isinstance(expr, Call) and expr.function == Fn.CAST else expr


def _holds(accumulator: str, dtype: str) -> bool:
    return ("int" in accumulator) == ("int" in dtype) and np.can_cast(dtype, accumulator)


def _covers(loads: tuple[Element, ...], axes: tuple[Var, ...]) -> bool:
    """Whether the result has exactly the shape to which the operands broadcast."""
    read = {axis for load in loads for axis in plain_axes(load) or ()}
    return all(broadcasts(load, axes) for load in loads) and read >= set(varying(axes))
