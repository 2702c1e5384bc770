"""Convolution, depthwise and transposed convolution, and dense: sums of data times weights.

The layout of the weights does not matter, nor what is done to them first: the factor is computed
at every output channel, tap and input channel.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cascader.legalize.rules.filters import MAX_WEIGHT
from cascader.matchers.epilogue import NARROW, Peeled, innermost
from cascader.matchers.evaluation import equals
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
    is_constant,
    loads,
    variables,
    varying,
)
from cascader.matchers.filters import weights_of, with_rescale
from cascader.matchers.indices import in_order
from cascader.matchers.match import Match, viewed
from cascader.matchers.windows import PaddedInput, as_nhwc, feature_maps, sliding, spread_out
from cascader.operators import layers
from cascader.operators.geometry import Padding, Window

_OTHER_LAYOUT = (
    "the NPU takes a sum of products as a convolution over NHWC or as a dense layer; "
    "this one indexes its tensors in another way"
)


class _Geometry(NamedTuple):
    operator: Any
    source: PaddedInput
    weight_axes: tuple[Var, ...]  # in the order that the operator lays its weights out


def match_weighted(stage: Computation) -> Match | None:
    fold, steps = peeled = innermost(stage)
    if not (isinstance(fold, Fold) and fold.function is Fn.ADD and stage.axes):
        return None
    pairs = [(a, b) for a, b in either_way(_product(fold.body), Fn.MUL) if loads(a) and loads(b)]
    for data, weights in (pair for pair in pairs if not is_constant(pair[0])):
        for source in feature_maps(data):
            geometry = _geometry(source, stage.axes, varying(fold.axes))
            if geometry and {*variables(weights)} <= {*geometry.weight_axes}:
                return _layer(stage, peeled, geometry, weights)
    if not pairs or any({*variables(a)} >= {*variables(b)} and not steps for a, b in pairs):
        return None  # perhaps the gradient of a product, which is a kernel
    return _on_cpu(stage, "sum_of_products", peeled, pairs[0], _OTHER_LAYOUT)


def _product(body: Expr) -> Expr:
    """The summand, with a guard around the whole product moved to the data."""
    match body:
        case Call(Fn.SELECT, (test, Call(Fn.MUL, factors), Const(0) as zero), dtype):
            data, weights = sorted(factors, key=is_constant)
            return Call(Fn.MUL, (Call(Fn.SELECT, (test, data, zero), dtype), weights), dtype)
        case Element() if either_way(opened := inline(body), Fn.MUL):
            return opened
    return body


def _geometry(source: PaddedInput, axes: Sequence[Var], reduced: list[Var]) -> _Geometry | None:
    candidates = (_convolution, _dense) if len(axes) == 4 else (_dense, _convolution)
    return next(filter(None, (found(source, axes, reduced) for found in candidates)), None)


def _dense(source: PaddedInput, axes: Sequence[Var], reduced: list[Var]) -> _Geometry | None:
    inner = [axis for axis in variables(source.load) if axis in reduced]
    if source.guards or len(inner) < len(reduced):
        return None
    is_dense = in_order(source.load, [*axes[:-1], *inner])
    return _Geometry(layers.Dense(), source, (axes[-1], *inner)) if is_dense else None


def _convolution(source: PaddedInput, axes: Sequence[Var], reduced: list[Var]) -> _Geometry | None:
    slides = sliding(source, axes, reduced)
    if slides is None:
        return None
    window, padding, taps = slides
    channel, depth, index = axes[-1], source.load.stage.shape[-1], source.load.indices[-1]
    inner, *others = [axis for axis in reduced if axis not in taps] or [Var(1)]
    groups = depth // inner.extent
    if others or depth % inner.extent or channel.extent % groups:
        return None
    first = np.arange(channel.extent) // (channel.extent // groups) * inner.extent
    if not equals(index, (channel, inner), first[:, None] + np.arange(inner.extent)):
        return None
    # With one input channel it is either. The index tells which the author meant.
    if inner.extent == 1 and (depth > 1 or index is channel or channel in variables(index)):
        return _Geometry(layers.DepthwiseConv2D(window, padding), source, (inner, *taps, channel))
    transposed = _transposed(source, window, padding) if groups == 1 else None
    operator, source = transposed or (layers.Conv2D(window, padding), source)
    return _Geometry(operator, source, (channel, *taps, inner))


def _transposed(
    source: PaddedInput, window: Window, padding: Padding
) -> tuple[layers.TransposeConv2D, PaddedInput] | None:
    """A convolution over a feature map with zeros put between its pixels."""
    spread = spread_out(source.load.stage, source.zero_point)
    spans = (window.height, window.width) * 2
    crop = Padding(*(span - 1 - side for span, side in zip(spans, padding, strict=True)))
    if spread is None or source.fill or window != Window(*spans[:2]) or min(crop[:2]) < 0:
        return None
    load, strides = spread
    operator = layers.TransposeConv2D(Window(*spans[:2], *strides), crop)
    return operator, PaddedInput(load, source.zero_point)


def _layer(stage: Computation, peeled: Peeled, geometry: _Geometry, weights: Expr) -> Match | None:
    operator, source, weight_axes = geometry
    data, accumulator = source.load.stage, peeled.core.dtype
    if data.dtype not in NARROW or "int" not in accumulator:
        found = accumulator if data.dtype in NARROW else data.dtype
        reason = f"the NPU multiplies {', '.join(NARROW)}; this layer works in {found}"
    elif not is_constant(weights):
        reason = "the NPU takes constant weights; these are not among the `constants`"
    elif (tensor := weights_of(operator, weights, weight_axes)) is None:
        reason = f"the NPU takes weights from -{MAX_WEIGHT} to {MAX_WEIGHT}; these can go beyond"
    else:
        match = with_rescale(stage, operator, source, tensor, peeled)
        if match is None or isinstance(operator, layers.Dense):
            return match
        return viewed(match, as_nhwc(data.shape), as_nhwc(stage.shape), stage)
    return _on_cpu(stage, operator.op_name, peeled, (source.load, weights), reason)


def _on_cpu(
    stage: Computation, op: str, peeled: Peeled, factors: Sequence[Expr], reason: str
) -> Match:
    fold, steps = peeled
    assert isinstance(fold, Fold)
    operands = [expr for step in steps for expr in step.operands]
    unpadded = [next((found.load for found in feature_maps(f)), f) for f in factors]
    read = dict.fromkeys(load.stage for expr in (*unpadded, *operands) for load in loads(expr))
    macs = math.prod(stage.shape) * math.prod(axis.extent for axis in fold.axes)
    return Match(op, layers.Opaque(reason, macs), tuple(read))
