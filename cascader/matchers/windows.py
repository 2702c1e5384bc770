"""The feature map under a reduction: its casts, zero point and padding, and how a window slides."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cascader.matchers.evaluation import equals
from cascader.matchers.expressions import Call, Computation, Const, Element, Expr, Fn, Var, inline
from cascader.matchers.indices import ZERO, Linear, inequalities, is_pointwise, linear
from cascader.operators.geometry import Padding, Window

_MOST_STAGES_OPENED = 16


class PaddedInput(NamedTuple):
    """The value `load - zero_point` where every guard is at least 0, and `fill` elsewhere."""

    load: Element
    zero_point: int | float = 0
    guards: tuple[Linear, ...] = ()
    fill: int | float | None = None


class MatchedWindow(NamedTuple):
    window: Window
    padding: Padding
    taps: tuple[Var, Var]  # the variables that run down and across the window


def feature_maps(expr: Expr) -> list[PaddedInput]:
    """The ways to read `expr` as a feature map, from the one that folds most to the least."""
    found: list[PaddedInput] = []
    current = unwrapped(expr)
    while current and len(found) < _MOST_STAGES_OPENED:
        found.append(current)
        stage = current.load.stage
        own = stage.body and unwrapped(stage.body)
        opened = inline(current.load, shared=True)
        if not own or opened is current.load or not pad_widths(own, stage.axes):
            break
        current = unwrapped(opened, current)
    return found[::-1]


def pad_widths(found: PaddedInput, axes: Sequence[Var]) -> tuple[tuple[int, int], ...] | None:
    """Per axis, the elements before and after, if `found` is all of its stage with margins."""
    shape = found.load.stage.shape
    if not found.guards:
        return ((0, 0),) * len(shape) if is_pointwise(found.load, axes) else None
    forms = index_forms(found)
    if forms is None or len(forms) != len(axes):
        return None
    widths = []
    for form, axis, extent in zip(forms, axes, shape, strict=True):
        widths.append((-form.offset, axis.extent + form.offset - extent))
        if form.factors != ({axis: 1} if axis.extent > 1 else {}) or min(widths[-1]) < 0:
            return None
    return tuple(widths)


def index_forms(found: PaddedInput, count: int | None = None) -> list[Linear] | None:
    """The first `count` indices, if they are linear and guarded exactly where they run outside."""
    forms = [linear(index) for index in found.load.indices[:count]]
    guards = [guard for guard in found.guards if guard.bounds[0] < 0]
    for form, extent in zip(forms, found.load.stage.shape, strict=False):
        if form is None:
            return None
        for edge in (form, Linear({}, extent - 1).plus(form, -1)):
            slacks = [g.offset - edge.offset for g in guards if g.factors == edge.factors]
            if (slacks or edge.bounds[0] < 0) and min(slacks, default=None) != 0:
                return None
            guards = [guard for guard in guards if guard.factors != edge.factors]
    return None if guards else [form or ZERO for form in forms]


def sliding(
    found: PaddedInput, axes: Sequence[Var], reduced: Sequence[Var]
) -> MatchedWindow | None:
    """How the window slides, if all but the last of 3 or 4 axes are read as NHWC has them."""
    shape = found.load.stage.shape
    forms = index_forms(found, -1) if len(shape) == len(axes) in (3, 4) else None
    if forms is None:
        return None
    if len(shape) == 4 and (forms[0] != linear(axes[0]) or shape[0] != axes[0].extent):
        return None
    y, x = (_along(forms[i], axes[i - 1], shape[i - 1], reduced) for i in (-2, -1))
    if y is None or x is None or y.tap is x.tap:
        return None
    window = Window(y.tap.extent, x.tap.extent, y.stride, x.stride, y.dilation, x.dilation)
    return MatchedWindow(window, Padding(y.before, x.before, y.after, x.after), (y.tap, x.tap))


def spread_out(stage: Computation, fill: float) -> tuple[Element, tuple[int, int]] | None:
    """The source and the strides, if the stage puts `fill` between the pixels of an image."""
    match inline(stage.element):
        case Call(Fn.SELECT, (test, Element(inner) as load, Const(value))) if value == fill:
            if not len(inner.shape) == len(stage.shape) == 4:
                return None
        case _:
            return None
    extents = zip(stage.shape, inner.shape, strict=True)
    strides = [max((wide - 1) // max(narrow - 1, 1), 1) for wide, narrow in extents]
    spread = [
        (extent - 1) * stride + 1 for extent, stride in zip(inner.shape, strides, strict=True)
    ]
    if spread != list(stage.shape) or strides[0] * strides[3] > 1:
        return None
    for index, axis, stride in zip(load.indices, stage.axes, strides, strict=True):
        if not equals(index, [axis], np.arange(axis.extent) // stride):
            return None
    rows, columns = (np.arange(stage.shape[axis]) % strides[axis] == 0 for axis in (1, 2))
    is_spread = equals(test, stage.axes[1:3], np.outer(rows, columns))
    return (load, (strides[1], strides[2])) if is_spread else None


def as_nhwc(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (4 - len(shape)) + shape


class _Along(NamedTuple):
    tap: Var
    stride: int
    dilation: int
    before: int
    after: int


def _along(form: Linear, axis: Var, extent: int, reduced: Sequence[Var]) -> _Along | None:
    factors = dict(form.factors)
    stride = factors.pop(axis, 1 if axis.extent == 1 else 0)
    tap, dilation = factors.popitem() if factors else (Var(1), 1)
    is_tap = tap.extent == 1 or tap in reduced
    if factors or not is_tap or stride < 1 or dilation < 1 or form.offset > 0:
        return None
    return _Along(tap, stride, dilation, -form.offset, max(form.bounds[1] + 1 - extent, 0))


def unwrapped(expr: Expr, outer: PaddedInput | None = None) -> PaddedInput | None:
    """`expr` in the place of `outer`'s load, if it is only casts, offsets and guards on a load."""
    zero_point, guards, fill = outer[1:] if outer else (0, (), None)
    while not isinstance(expr, Element):
        match expr:
            case Call(Fn.CAST, (inner,), dtype) if np.can_cast(inner.dtype, dtype):
                expr = inner
            case Call(Fn.SUB | Fn.ADD as function, (inner, Const(value))) if _has_room(inner):
                expr, zero_point = inner, zero_point + (value if function == Fn.SUB else -value)
            case Call(Fn.SELECT, (condition, a, b)):
                guarded = next(_guarded(condition, a, b), None)
                if guarded is None or fill not in (None, guarded[2] - zero_point):
                    return None
                expr, guards, fill = guarded[0], (*guards, *guarded[1]), guarded[2] - zero_point
            case _:
                return None
    return PaddedInput(expr, zero_point, guards, fill)


def _has_room(expr: Expr) -> bool:
    """Whether a zero point can come off without wrapping."""
    return expr.dtype in ("int16", "int32", "int64")


def _guarded(condition: Expr, a: Expr, b: Expr) -> Iterator[tuple[Expr, list[Linear], int | float]]:
    for value, other, holds in ((a, b, True), (b, a, False)):
        if isinstance(other, Const) and (guards := inequalities(condition, holds)) is not None:
            yield value, guards, other.value
