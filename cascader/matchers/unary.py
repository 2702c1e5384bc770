"""Functions of one tensor: casts, clamps, rescales, and on 8 bits anything at all, by table."""

import math

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import value_range
from cascader.matchers.epilogue import NARROW, Peeled, peelings
from cascader.matchers.evaluation import UnknownValueError, evaluate, placeholders
from cascader.matchers.expressions import (
    Call,
    Computation,
    Const,
    Element,
    Expr,
    Fn,
    Fold,
    Var,
    children,
    walk,
)
from cascader.matchers.filters import with_rescale
from cascader.matchers.formula import Requantization, formula_of
from cascader.matchers.indices import is_pointwise
from cascader.matchers.match import Interim, Match, viewed
from cascader.matchers.rescaling import clamp_of, fit, saturates
from cascader.matchers.windows import PaddedInput
from cascader.operators.geometry import POINT
from cascader.operators.layers import (
    AS_IS,
    Binary,
    BinaryFunction,
    DepthwiseConv2D,
    Rescale,
    Unary,
    UnaryFunction,
)
from cascader.operators.npu import Rounding, Scale

_BYTES = ("int8", "uint8")
_MOST_TABLE_STAGES = 32
_TABLE_NAMES = {"sigmoid": "logistic", **{n: n for n in ("tanh", "exp", "log", "sqrt", "rsqrt")}}


def match_unary(stage: Computation) -> Match | None:
    """An exact rescale if there is one, then a table, which is always exact, then the closest."""
    if stage.dtype not in (*NARROW, "int32"):
        return None
    rescale = _rescale(stage)
    if rescale and not rescale.inexact:
        return rescale
    return _table(stage) or rescale or _absolute(stage)


def _rescale(stage: Computation) -> Match | None:
    assert stage.body is not None
    for peeled in reversed(peelings(stage.body, stage.axes)):
        load, steps = peeled
        if not (steps and isinstance(load, Element) and is_pointwise(load, stage.axes)):
            continue
        if load.dtype in (*NARROW, "int32"):
            formula = formula_of(steps, value_range(load.dtype), (*stage.axes[-1:], None)[0])
            lower = _narrow if load.dtype in NARROW else _wide
            if formula and (match := lower(stage, peeled, formula)):
                return replace(match, op=_name(formula, load.dtype, stage.dtype))
    return None


def _name(formula: Requantization, source: str, result: str) -> str:
    if formula.only_clamps:
        clamp = clamp_of(formula, result)
        is_relu = clamp is not None and clamp[0] == 0 and clamp[1] >= value_range(source)[1]
        return "cast" if clamp is None else "relu" if is_relu else "clip"
    if formula.is_per_channel:
        return "add" if np.all(formula.gain == 1) else "multiply"
    if formula.gain[0] == 1:
        return "add_scalar"
    is_product = formula.gain[0].denominator == 1 and not formula.offset[0] + formula.zero_point
    return "multiply_scalar" if is_product else "quantize"


def _narrow(stage: Computation, peeled: Peeled, formula: Requantization) -> Match | None:
    load = peeled.core
    assert isinstance(load, Element)
    least, most = value_range(load.dtype)
    fitted = fit(formula, stage.dtype, lambda bias: least <= -bias <= most)
    if fitted and fitted.rounds_alike and not formula.is_per_channel:
        rescale = replace(fitted.rescale, input_zero_point=-int(fitted.bias[0]))
        operator = Unary(UnaryFunction.QUANTIZE, rescale=rescale)
        return Match("", operator, (load.stage,), fitted.inexact)
    if not stage.axes:
        return None
    # A depthwise convolution of one tap has a bias and a scale for each channel.
    *leading, width, depth = (1, 1, *stage.shape)
    shape = (1, math.prod(leading), width, depth)
    ones = _constant(f"{stage.name}/ones", np.ones((1, 1, 1, depth)), "int8")
    match = with_rescale(stage, DepthwiseConv2D(POINT), PaddedInput(load), ones, peeled)
    return match and viewed(match, shape, shape, stage)


def _wide(stage: Computation, peeled: Peeled, formula: Requantization) -> Match | None:
    """On int32 the hardware applies only a shift, so bias and multiplier are operands."""
    load = peeled.core
    assert isinstance(load, Element)
    fitted = fit(formula, stage.dtype)
    if fitted is None or np.abs(fitted.bias).max() >= 1 << 31:
        return None
    multipliers, shifts = np.array(fitted.rescale.scales).T
    if len(set(shifts)) > 1 or (len(shifts) > 1 and formula.shift is not None):
        return None
    rescale = replace(fitted.rescale, scales=(Scale(1, int(shifts[0])),))
    bias = _constant(f"{stage.name}/bias", fitted.bias, "int32")
    if formula.gain.size == 1 and multipliers[0] == 1:
        last = Binary(BinaryFunction.ADD, rescale=rescale)
        return Match("", last, (load.stage, bias), fitted.inexact)
    source: Computation | Interim = load.stage
    if formula.offset.size > 1 or fitted.bias[0]:
        biased = Match("add", Binary(BinaryFunction.ADD, rescale=AS_IS), (source, bias))
        source = Interim(biased, stage.shape, "int32")
    last = Binary(BinaryFunction.MUL, rescale=rescale)
    factor = _constant(f"{stage.name}/multiplier", multipliers, "int32")
    return Match("", last, (source, factor), fitted.inexact)


def _constant(name: str, values: np.ndarray, dtype: str) -> Tensor:
    return Tensor(values.shape, dtype, True, name=name, values=values.astype(dtype))


def _absolute(stage: Computation) -> Match | None:
    match stage.body:
        case Call(
            Fn.SELECT, (Call(Fn.GE, (Element() as x, Const(0))), same, Call(Fn.SUB, negated))
        ):
            if same == x and negated == (Const(0, x.dtype), x) and is_pointwise(x, stage.axes):
                operator = Unary(UnaryFunction.ABS, rescale=Rescale(rounding=Rounding.DOUBLE))
                return Match("abs", operator, (x.stage,), saturates(x.dtype))
    return None


def _table(stage: Computation) -> Match | None:
    """Run the stages from one 8-bit tensor to this one on each of its 256 values."""
    region = _region(stage) if stage.dtype in _BYTES else None
    if region is None:
        return None
    source, *stages = region
    least, most = value_range(source.dtype)
    given = {source: np.arange(least, most + 1).astype(source.dtype)}
    try:
        for inner in stages:
            assert inner.body is not None
            given[inner] = evaluate(inner.body, placeholders(inner.body), pointwise=given)
    except UnknownValueError:
        return None
    bodies = [inner.body for inner in stages if inner.body]
    called = (node.function for body in bodies for node in walk(body) if isinstance(node, Call))
    name = next((_TABLE_NAMES[f] for f in called if f in _TABLE_NAMES), "lookup")
    name = "abs" if np.array_equal(given[stage], np.abs(given[source])) else name
    table = tuple(np.broadcast_to(given[stage], 256).tolist())
    return Match(name, Unary(UnaryFunction.LOOKUP, table=table), (source,))


def _region(stage: Computation) -> list[Computation] | None:
    """The 8-bit source and then the stages up to `stage`, if they work element by element."""
    inside, sources, pending = {stage}, set(), [stage]
    while pending and len(inside) <= _MOST_TABLE_STAGES:
        current = pending.pop()
        if current.body is None or _uses_position(current.body, current.axes):
            return None
        for read in (read for read in current.reads if not read.is_constant):
            if read.dtype in _BYTES:
                sources.add(read)
            elif read not in inside:
                inside.add(read)
                pending.append(read)
    if pending or len(sources) != 1:
        return None
    return [*sources, *sorted(inside, key=lambda inner: inner.number)]


def _uses_position(expr: Expr, axes: tuple[Var, ...]) -> bool:
    if isinstance(expr, Element) and not expr.stage.is_constant:
        return not is_pointwise(expr, axes)
    if isinstance(expr, Var | Fold):
        return isinstance(expr, Fold) or expr.extent > 1
    return any(_uses_position(child, axes) for child in children(expr))
