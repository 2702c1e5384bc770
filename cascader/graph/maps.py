"""Tensors as feature maps: the rows, columns and channels in which every Part is striped."""

import math
from collections.abc import Sequence
from functools import lru_cache

from cascader.operators.geometry import Shape

Axes = tuple[int | None, ...]  # of a tensor, behind the height, width and depth of a map


@lru_cache(maxsize=4096)
def axes_of(shape: tuple[int, ...], box: Shape) -> Axes:
    """The tensor's axis behind the height, width and depth of `box`, where there is just one."""
    if tuple(shape[-3:]) == box:
        return tuple(range(len(shape) - 3, len(shape)))
    long = [axis for axis, extent in enumerate(shape) if extent > 1]
    if [shape[axis] for axis in long] != [extent for extent in box if extent > 1]:
        # Pixels may be packed into channels, which leaves the rows as they are.
        same_rows = long and shape[long[0]] == box.height and math.prod(shape) == box.elements
        return long[0] if same_rows else None, None, None
    return tuple(long.pop(0) if extent > 1 else None for extent in box)


def on_axes(axes: Axes, values: Sequence[int], others: Sequence[int]) -> tuple[int, ...]:
    """A value for each axis of a tensor: one of `values` for the three, else that of `others`."""
    given = dict(zip(axes, values, strict=True))
    return tuple(given.get(axis, other) for axis, other in enumerate(others))
