"""The order in which a tensor lists the elements of another, after reshapes and transposes.

An order is a list of digits, the slowest first. A digit counts along one axis of the original: the
whole axis, or a part of it once a reshape has split it. For an original of shape [2, 6]:

    as it is                             (axis 0 by 2), (axis 1 by 6)
    as [2, 2, 3], with the last swapped  (axis 0 by 2), (axis 1 by 3), (axis 1 by 2, in steps of 3)

Axes of one element have no digit, so two tensors with equal orders differ only by a reshape.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple


class Digit(NamedTuple):
    axis: int
    extent: int
    step: int = 1


Order = tuple[Digit, ...]


def plain_order(shape: Sequence[int]) -> Order:
    return tuple(Digit(axis, extent) for axis, extent in enumerate(shape) if extent > 1)


def by_axis(order: Order, shape: Sequence[int]) -> list[Order] | None:
    """The digits within each axis of `shape`, if its axes begin where digits can."""
    rest, axes = list(order), []
    for extent in reversed(shape):
        digits: Order = ()
        while extent > 1:
            last = rest.pop()
            if last.extent > extent and last.extent % extent == 0:
                rest.append(Digit(last.axis, last.extent // extent, last.step * extent))
                last = last._replace(extent=extent)
            if extent % last.extent:
                return None
            digits, extent = (last, *digits), extent // last.extent
        axes.append(digits)
    return axes[::-1]


def permuted(order: Order, shape: Sequence[int], axes: Iterable[int | None]) -> Order:
    """Of a tensor of `shape`, whose axes begin where digits can. None is a new axis."""
    digits = by_axis(order, shape)
    assert digits is not None
    merged: list[Digit] = []
    for digit in chain.from_iterable(digits[axis] for axis in axes if axis is not None):
        if merged and (merged[-1].axis, merged[-1].step) == (digit.axis, digit.step * digit.extent):
            digit = digit._replace(extent=digit.extent * merged.pop().extent)
        merged.append(digit)
    return tuple(merged)


def rearrangement(stored: Order, wanted: Order) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shape and the permutation of the transpose from `stored`, which splits no axis."""
    places = {digit.axis: place for place, digit in enumerate(stored)}
    pieces = sorted(wanted, key=lambda digit: (places[digit.axis], -digit.step))
    return tuple(digit.extent for digit in pieces), tuple(map(pieces.index, wanted))
