"""The constants of a weighted layer, in the layout and the terms of its description."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import value_range
from cascader.legalize.rules.filters import MAX_WEIGHT
from cascader.matchers.epilogue import NARROW, Do, Peeled, Step
from cascader.matchers.evaluation import Array, assumed, constant_inputs
from cascader.matchers.expressions import Computation, Expr, Var, loads
from cascader.matchers.formula import formula_of
from cascader.matchers.match import Match
from cascader.matchers.rescaling import fit
from cascader.matchers.windows import PaddedInput
from cascader.operators import layers


def weights_of(operator: layers.Operator, factor: Expr, axes: Sequence[Var]) -> Tensor | None:
    """`factor` at every point of `axes`, or None if the NPU cannot hold it."""
    shape = [axis.extent for axis in axes]
    if isinstance(operator, layers.Dense):
        shape = [shape[0], math.prod(shape[1:])]
    origins = [origin for load in loads(factor) for origin in constant_inputs(load.stage)]
    largest = max(origins or [loads(factor)[0].stage], key=lambda s: math.prod(s.shape))
    if any(origin.values is None for origin in origins):
        is_narrow = largest.dtype in NARROW
        return Tensor(shape, "int8", True, name=largest.name) if is_narrow else None
    values = assumed(factor, axes)
    if values is None or max(-int(values.min()), int(values.max())) > MAX_WEIGHT:
        return None
    if isinstance(operator, layers.TransposeConv2D):  # which scatters, where TE gathers
        values = values[:, ::-1, ::-1]
    return _tensor(largest.name, values.reshape(shape))


def with_rescale(
    stage: Computation, operator: Any, source: PaddedInput, weights: Tensor, peeled: Peeled
) -> Match | None:
    """The layer of `operator`, with the steps after its sum as a bias and a `Rescale`."""
    data, channel, fill = source.load.stage, stage.axes[-1], int(source.fill or 0)
    least, most = value_range(data.dtype)
    # The NPU pads with its zero point. What TE's padding adds beyond that goes into the bias.
    zero_point = int(source.zero_point) + fill
    span = _span(_rows(operator, weights), least - source.zero_point, most - source.zero_point)
    formula = formula_of((Step(Do.CAST, (), peeled.core.dtype), *peeled.steps), span, channel)
    if formula is None or "int" not in stage.dtype or not least <= zero_point <= most:
        return None
    signs = np.where(formula.gain < 0, -1, 1)  # a multiplier has no sign, so the weights take it
    fitted = fit(formula.negated(signs), stage.dtype)
    if fitted is None:
        return None
    if weights.values is not None and np.any(signs < 0):
        is_last = isinstance(operator, layers.DepthwiseConv2D)
        signs = signs if is_last else signs.reshape(-1, *[1] * (len(weights.shape) - 1))
        weights = _tensor(weights.name, weights.values * signs)
    values = fitted.bias + fill * _rows(operator, weights).sum(1, dtype=np.int64)
    dtype = "int32" if np.all(values.astype(np.int32) == values) else "int64"
    name = _bias_name(peeled) or f"{weights.name}/bias"
    bias = Tensor(values.shape, dtype, True, name=name, values=values.astype(dtype))
    operator = replace(operator, rescale=replace(fitted.rescale, input_zero_point=zero_point))
    return Match(operator.op_name, operator, (data, weights, bias), fitted.inexact)


def _tensor(name: str, values: Array) -> Tensor:
    dtype = "int8" if values.min() >= -128 and values.max() <= 127 else "int16"
    return Tensor(values.shape, dtype, True, name=name, values=np.ascontiguousarray(values, dtype))


def _rows(operator: layers.Operator, weights: Tensor) -> Array:
    """A row of weights for each output channel. Unknown ones are as large as can be."""
    values = weights.values
    if values is None:
        values = np.full(weights.shape, -128, np.int8)
    if isinstance(operator, layers.DepthwiseConv2D):
        values = np.moveaxis(values, -1, 0)
    return values.reshape(len(values), -1)


def _span(rows: Array, least: float, most: float) -> tuple[Array, Array]:
    """Per channel, the least and the greatest sum."""
    reach = np.abs(rows, dtype=np.int16).sum(1, dtype=float) * max(-least, most)
    return -reach, reach


def _bias_name(peeled: Peeled) -> str | None:
    added = (step.operands[0] for step in peeled.steps if step.action in (Do.ADD, Do.SUBTRACT))
    origins = (s for expr in added for load in loads(expr) for s in constant_inputs(load.stage))
    return next((origin.name for origin in origins), None)
