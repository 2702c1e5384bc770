"""Stages that only move elements: reshape, slice, transpose, tile, resize, pad and concatenate."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from cascader.legalize.rules.resize import samples_of as samples
from cascader.matchers.evaluation import Array, assumed
from cascader.matchers.expressions import (
    Call,
    Computation,
    Const,
    Element,
    Expr,
    Fn,
    Var,
    loads,
    variables,
    varying,
)
from cascader.matchers.indices import Linear, evidently_linear, in_order, linear, plain_axes
from cascader.matchers.match import Match, reshaped
from cascader.matchers.windows import pad_widths, unwrapped
from cascader.operators import layers

# Each with the elements at the edge that it does not repeat.
_MIRRORS: tuple[tuple[Literal["reflect", "symmetric"], int], ...] = (
    ("reflect", 1),
    ("symmetric", 0),
)


def match_movement(stage: Computation) -> Match | None:
    assert stage.body is not None
    body = _without_round_trip(stage.body)
    if not isinstance(body, Element):
        return _pad(stage) or _concatenate(stage)
    if any(loads(index) for index in body.indices):
        return None
    if match := _broadcast(body, stage):
        return match
    finders = (_reshape, _slice, _transpose, _axis_by_axis)
    operator = next(filter(None, (find(body, stage.axes) for find in finders)), None)
    return Match(operator.op_name, operator, (body.stage,)) if operator else None


def _without_round_trip(expr: Expr) -> Expr:
    """TOPI's resize casts to float and back."""
    match expr:
        case Call(Fn.CAST, (Call(Fn.CAST, (Element() as load,), via),), dtype):
            return load if dtype == load.dtype and np.can_cast(dtype, via) else expr
    return expr


def _reshape(load: Element, axes: Sequence[Var]) -> layers.Operator | None:
    return layers.Reshape() if in_order(load, axes) else None


def _slice(load: Element, axes: Sequence[Var]) -> layers.Operator | None:
    forms = [form for form in map(linear, load.indices) if form and len(form.factors) <= 1]
    if len(forms) < len(load.indices) or [v for f in forms for v in f.factors] != varying(axes):
        return None
    runs = [next(iter(form.factors.items()), (Var(1), 1)) for form in forms]
    begin = tuple(form.offset for form in forms)
    return layers.Slice(begin, tuple(v.extent for v, _ in runs), tuple(step for _, step in runs))


def _transpose(load: Element, axes: Sequence[Var]) -> layers.Operator | None:
    found = plain_axes(load)
    if found is None or sorted(filter(None, found), key=axes.index) != varying(axes):
        return None
    units = (place for place, axis in enumerate(found) if axis is None)
    order = [found.index(axis) if axis in found else next(units, None) for axis in axes]
    return layers.Transpose((*(place for place in order if place is not None), *units))


def _broadcast(load: Element, stage: Computation) -> Match | None:
    found = plain_axes(load)
    kept = [axis for axis in stage.axes if axis in (found or ())]
    if found is None or kept != list(filter(None, found)) or kept == varying(stage.axes):
        return None
    shape = tuple(axis.extent if axis in kept else 1 for axis in stage.axes)
    multiples = tuple(1 if axis in kept else axis.extent for axis in stage.axes)
    return Match("tile", layers.Tile(multiples), (reshaped(load.stage, shape),))


def _axis_by_axis(load: Element, axes: Sequence[Var]) -> layers.Operator | None:
    """Operators in which each index is a function of its own axis alone."""
    extents = load.stage.shape
    if len(extents) != len(axes):
        return None
    maps = []
    for index, axis in zip(load.indices, axes, strict=True):
        found = assumed(index, [axis]) if {*variables(index)} <= {axis} else None
        if found is None:
            return None
        maps.append(found)
    for operator, wanted in _candidates(extents, maps):
        if all(map(np.array_equal, maps, wanted)):
            return operator
    return None


def _candidates(
    extents: Sequence[int], maps: Sequence[Array]
) -> Iterator[tuple[layers.Operator, list[Array]]]:
    """Each operator that the shapes allow, with the index that it reads along each axis."""
    pairs = [(np.arange(m), len(found)) for m, found in zip(extents, maps, strict=True)]
    if len(pairs) == 4 and all(len(pairs[axis][0]) == pairs[axis][1] for axis in (0, 3)):
        for corners, centres in ((False, False), (False, True), (True, False)):
            resize = layers.Resize(False, corners, centres)
            yield resize, [samples(resize, len(own), count, "")[0] for own, count in pairs]
    multiples = tuple(count // len(own) for own, count in pairs)
    yield layers.Tile(multiples), [np.tile(own, count // len(own)) for own, count in pairs]
    for mirror, skip in _MIRRORS:
        befores = [
            int(found[0]) + 1 - skip if len(found) > m else 0
            for m, found in zip(extents, maps, strict=True)
        ]
        widths = tuple((b, n - len(own) - b) for b, (own, n) in zip(befores, pairs, strict=True))
        if all(
            0 <= side <= m - skip for m, pair in zip(extents, widths, strict=True) for side in pair
        ):
            padded = [
                np.pad(own, pair, mirror) for (own, _), pair in zip(pairs, widths, strict=True)
            ]
            yield layers.Pad(widths, mirror=mirror), padded


def _pad(stage: Computation) -> Match | None:
    assert stage.body is not None
    found = unwrapped(stage.body)
    if not (found and found.guards) or found.zero_point or found.load.dtype != stage.dtype:
        return None
    widths = pad_widths(found, stage.axes)
    return Match("pad", layers.Pad(widths, found.fill), (found.load.stage,)) if widths else None


def _concatenate(stage: Computation) -> Match | None:
    assert stage.body is not None
    pieces: list[Element] = []
    chooser = _chooser(stage.body, pieces)
    if chooser is None or len(along := variables(chooser)) != 1:
        return None
    chosen = assumed(chooser, along)
    place, inputs, start = stage.axes.index(along[0]), [], 0
    for number, run in itertools.groupby(() if chosen is None else chosen.tolist()):
        piece, count = pieces[number], len(list(run))
        shape = list(stage.shape)
        wanted = [evidently_linear(axis) for axis in stage.axes]
        shape[place], wanted[place] = count, Linear({along[0]: 1}, -start)
        forms = [linear(index) for index in piece.indices]
        if count == 1 and len(forms) < len(wanted):  # stacked
            del shape[place], wanted[place]
        elif count == 1 and len(forms) == len(wanted):
            forms[place] = wanted[place]
        if forms != wanted or list(piece.stage.shape) != shape:
            return None
        inputs.append(piece.stage)
        start += count
    return Match("concatenate", layers.Concatenate(place), tuple(inputs)) if inputs else None


def _chooser(expr: Expr, pieces: list[Element]) -> Expr | None:
    """A tree of selections with each load, which goes into `pieces`, replaced by its number."""
    match expr:
        case Element():
            pieces.append(expr)
            return Const(len(pieces) - 1, "int32")
        case Call(Fn.SELECT, (test, a, b)) if not loads(test):
            first, second = _chooser(a, pieces), _chooser(b, pieces)
            return first and second and Call(Fn.SELECT, (test, first, second), "int32")
    return None
