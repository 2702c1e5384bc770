"""Maxima, sums and averages: over a sliding window, or over whole axes."""

import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import value_range
from cascader.matchers.epilogue import DIVISIONS, NARROW, Do, Peeled, Step, innermost
from cascader.matchers.evaluation import Array, assumed
from cascader.matchers.expressions import (
    Computation,
    Const,
    Expr,
    Fn,
    Fold,
    Var,
    loads,
    variables,
    varying,
)
from cascader.matchers.filters import with_rescale
from cascader.matchers.formula import Requantization, Round, formula_of
from cascader.matchers.indices import linear, plain_axes
from cascader.matchers.match import Match, viewed
from cascader.matchers.rescaling import Fitted, clamp_of, fit, saturates
from cascader.matchers.windows import MatchedWindow, PaddedInput, as_nhwc, feature_maps, sliding
from cascader.operators import layers
from cascader.operators.geometry import NO_PADDING, Window
from cascader.operators.layers import Pool2D, Reduction, Rescale

_ROUNDS_TO_NEAREST = "the NPU rounds a padded average to the nearest, so a result can differ by 1"


def match_pooling(stage: Computation) -> Match | None:
    fold, steps = innermost(stage)
    if not isinstance(fold, Fold) or fold.function is Fn.UNKNOWN:
        return None
    for source in feature_maps(fold.body):
        if source.load.stage.is_constant:
            return None
        find = _sum if fold.function is Fn.ADD else _extreme
        if match := find(stage, source, fold, steps):
            return match
    return None


def _extreme(
    stage: Computation, source: PaddedInput, fold: Fold, steps: Sequence[Step]
) -> Match | None:
    data = source.load.stage
    is_integer = "int" in data.dtype
    least = value_range(data.dtype)[0] if is_integer else np.finfo("float32").min
    if (
        data.dtype != stage.dtype
        or source.zero_point
        or (source.fill is not None and source.fill > least)
    ):
        return None
    clamp = None
    if steps:
        formula = formula_of(steps, value_range(data.dtype), None) if is_integer else None
        if formula is None or not formula.only_clamps:
            return None
        clamp = clamp_of(formula, data.dtype)
    if fold.function is Fn.MAX and (slides := _pool_window(source, stage.axes, fold.axes)):
        pool = Pool2D(Reduction.MAX, slides.window, slides.padding)
        operator = replace(pool, rescale=Rescale((), clamp=clamp))
        return _as_nhwc(Match("max_pool2d", operator, (data,)), stage)
    axes = None if clamp else _whole_axes(source, stage.axes, fold.axes)
    if axes is None:
        return None
    reduce = layers.Reduce(Reduction.MAX if fold.function is Fn.MAX else Reduction.MIN, axes)
    return Match(reduce.op_name, reduce, (data,))


def _sum(
    stage: Computation, source: PaddedInput, fold: Fold, steps: Sequence[Step]
) -> Match | None:
    data, axes = source.load.stage, _whole_axes(source, stage.axes, fold.axes)
    slides = _pool_window(source, stage.axes, fold.axes)
    divides = any(step.action in DIVISIONS for step in steps)
    if axes is not None and fold.dtype == data.dtype and not divides:
        return None  # a kernel
    if data.dtype not in NARROW or "int" not in stage.dtype:
        if not (slides and divides and "float" in data.dtype):
            return None
        return Match("avg_pool2d", Pool2D(Reduction.MEAN, slides.window, slides.padding), (data,))
    peeled = Peeled(fold, tuple(steps))
    if axes is not None and all(step.action is Do.CAST for step in steps) and not source.zero_point:
        formula = _formula(source, peeled)
        inexact = saturates(formula.wraps) if formula and formula.wraps else None
        return Match("backward_vadd", layers.Reduce(Reduction.SUM, axes), (data,), inexact)
    mean = _mean(stage, source, peeled, axes, "avg_pool2d" if slides else "mean") if axes else None
    if mean and (formula := _formula(source, peeled)) and formula.rounding is Round.TWICE:
        return mean  # as TFLite has it
    if slides:
        match = _window_sum(stage, source, peeled, slides, "avg_pool2d")
        return match and _as_nhwc(match, stage)
    return None if axes is None else _axis_sum(stage, source, peeled, axes) or mean


def _mean(
    stage: Computation, source: PaddedInput, peeled: Peeled, axes: tuple[int, ...], op: str
) -> Match | None:
    data, formula = source.load.stage, _formula(source, peeled)
    taps = math.prod(data.shape[axis] for axis in axes)
    fitted = _without_bias(source, formula, taps) if formula and data.dtype == stage.dtype else None
    if fitted is None:
        return None
    return Match(op, layers.Reduce(Reduction.MEAN, axes, fitted.rescale), (data,), fitted.inexact)


def _axis_sum(
    stage: Computation, source: PaddedInput, peeled: Peeled, axes: tuple[int, ...]
) -> Match | None:
    """Adjacent axes as one window: the last ones as a dense layer, any others as a pool."""
    shape = source.load.stage.shape
    first, last = (axes[0], axes[-1] + 1) if axes else (0, 0)
    outer, inner = math.prod(shape[:first]), math.prod(shape[last:])
    count = math.prod(shape[axis] for axis in axes)
    if outer * count * inner != math.prod(shape) or not stage.axes:
        return None
    if inner == 1 and stage.shape[-1] == 1:
        ones = _ones(stage, (1, count))
        match = with_rescale(stage, layers.Dense(), source, ones, peeled)
        return match and replace(match, op="mean")
    window = Window(shape[first], count // shape[first]) if outer == 1 else Window(1, count)
    slides = MatchedWindow(window, NO_PADDING, (Var(1), Var(1)))
    match = _window_sum(stage, source, peeled, slides, "mean", inner)
    source_shape = (1, outer * window.height, window.width, inner)
    return match and viewed(match, source_shape, (1, outer, 1, inner), stage)


def _window_sum(
    stage: Computation,
    source: PaddedInput,
    peeled: Peeled,
    slides: MatchedWindow,
    op: str,
    depth: int = 0,
) -> Match | None:
    data, (window, padding, _) = source.load.stage, slides
    pool = Pool2D(Reduction.MEAN, window, padding)
    counted = _as_if_unpadded(stage, source, peeled, slides) if any(padding) else None
    formula = _formula(source, counted or peeled)
    is_pool = data.dtype == stage.dtype and window.dilation_y == window.dilation_x == 1
    if formula and is_pool and (counted or not any(padding)):
        clamp = clamp_of(formula, stage.dtype)
        is_mean = not source.zero_point and _is_mean(formula, window.height * window.width)
        if is_mean and (counted or formula.rounding is Round.AWAY):
            inexact = None if formula.rounding is Round.AWAY else _ROUNDS_TO_NEAREST
            operator = replace(pool, rescale=Rescale((), clamp=clamp))
            return Match(op, operator, (data,), inexact)
        if not counted and (fitted := _without_bias(source, formula, window.height * window.width)):
            return Match(op, replace(pool, rescale=fitted.rescale), (data,), fitted.inexact)
    if counted or (depth or stage.shape[-1]) != stage.shape[-1]:
        return None
    # What a pool cannot do exactly, a depthwise convolution can: it has a bias, and counts padding.
    ones = _ones(stage, (1, window.height, window.width, stage.shape[-1]))
    match = with_rescale(stage, layers.DepthwiseConv2D(window, padding), source, ones, peeled)
    return match and replace(match, op=op)


def _without_bias(source: PaddedInput, formula: Requantization, taps: int) -> Fitted | None:
    """A sum has no bias, but its input's zero point comes off every tap."""
    dtype = source.load.stage.dtype
    least, most = value_range(dtype)

    def can_add(bias: int) -> bool:
        return bias % taps == 0 and least <= source.zero_point - bias // taps <= most

    fitted = None if formula.is_per_channel else fit(formula, dtype, can_add)
    if fitted is None or not fitted.rounds_alike:
        return None
    zero_point = int(source.zero_point - fitted.bias[0] // taps)
    return fitted._replace(rescale=replace(fitted.rescale, input_zero_point=zero_point))


def _formula(source: PaddedInput, peeled: Peeled) -> Requantization | None:
    fold, steps = peeled
    assert isinstance(fold, Fold)
    taps = math.prod(axis.extent for axis in fold.axes)
    least, most = (taps * (end - source.zero_point) for end in value_range(source.load.dtype))
    return formula_of((Step(Do.CAST, (), fold.dtype), *steps), (least, most), None)


def _is_mean(formula: Requantization, taps: int) -> bool:
    is_plain = not formula.zero_point and np.all(formula.offset == 0) and not formula.wraps
    return bool(is_plain and np.all(formula.gain * taps == 1))


def _as_if_unpadded(
    stage: Computation, source: PaddedInput, peeled: Peeled, slides: MatchedWindow
) -> Peeled | None:
    """For an average of the taps inside the input, the steps that a full window takes."""
    (window, padding, _), axes = slides, stage.axes[-3:-1]
    height, width = source.load.stage.shape[-3:-1]
    counts = np.outer(
        _inside(axes[0].extent, window.stride_y, window.height, padding.top, height),
        _inside(axes[1].extent, window.stride_x, window.width, padding.left, width),
    )
    full = window.height * window.width
    known = [(counts, full), (counts // 2, full // 2), (-(counts // 2), -(full // 2))]

    def constant(expr: Expr) -> Expr:
        is_positional = {*variables(expr)} <= {*axes} and not loads(expr)
        values = assumed(expr, axes) if is_positional else None
        if values is None:
            return expr
        found = (value for wanted, value in known if np.array_equal(values, wanted))
        return next((Const(value, expr.dtype) for value in found), expr)

    steps = [step._replace(operands=tuple(map(constant, step.operands))) for step in peeled.steps]
    is_counted = any(
        new.action in DIVISIONS and new != old for new, old in zip(steps, peeled.steps, strict=True)
    )
    return Peeled(peeled.core, tuple(steps)) if is_counted and not source.fill else None


def _inside(count: int, stride: int, taps: int, before: int, extent: int) -> Array:
    starts = np.arange(count) * stride - before
    return np.asarray(np.minimum(starts + taps, extent) - np.maximum(starts, 0))


def _pool_window(
    source: PaddedInput, axes: Sequence[Var], reduced: Sequence[Var]
) -> MatchedWindow | None:
    slides, load = sliding(source, axes, reduced), source.load
    if slides is None or {*varying(reduced)} - {*slides.taps}:
        return None
    same_depth = load.stage.shape[-1] == axes[-1].extent
    return slides if same_depth and linear(load.indices[-1]) == linear(axes[-1]) else None


def _whole_axes(
    source: PaddedInput, axes: Sequence[Var], reduced: Sequence[Var]
) -> tuple[int, ...] | None:
    """The axes that are reduced, if each is so from end to end and the others keep their order."""
    found = None if source.guards else plain_axes(source.load)
    if found is None:
        return None
    gone = tuple(place for place, axis in enumerate(found) if axis in reduced)
    kept = [axis for axis in found if axis and axis not in reduced]
    is_once = len({found[place] for place in gone}) == len(gone) == len(varying(reduced))
    return gone if is_once and kept == varying(axes) else None


def _as_nhwc(match: Match, stage: Computation) -> Match:
    data = match.inputs[0]
    assert data is not None
    return viewed(match, as_nhwc(data.shape), as_nhwc(stage.shape), stage)


def _ones(stage: Computation, shape: tuple[int, ...]) -> Tensor:
    return Tensor(shape, "int8", True, name=f"{stage.name}/ones", values=np.ones(shape, np.int8))
