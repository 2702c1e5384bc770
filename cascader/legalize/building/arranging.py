"""The U85 can store its output with the axes in any order, or with one of them backwards.

A rule only says where each result goes, by the strides of what it writes. The operation's
`transpose` and `reverse` follow from those, here, and follow again when a view changes them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from cascader.legalize.building.strided import MAX_EXTENT, Strided, cut_to_maps
from cascader.operators.npu import ELEMENTWISE, Kind, Operation, StoredOrder

_OF_ELEMENTWISE = (StoredOrder.HWC, StoredOrder.HCW, StoredOrder.CHW)


def arranged(operation: Operation, write: Strided) -> Operation | None:
    """`operation` as it stores `write`, a feature map, with plain strides. None if it cannot."""
    kind, strides = operation.kind, write.strides
    # A product takes a step for each row, so the stride between those is free.
    moving = [axis for axis in range(kind is Kind.MATMUL, 3) if write.shape[axis] > 1]
    backwards = [axis for axis in moving if strides[axis] < 0]
    if len(backwards) > 1 or (backwards and kind in ELEMENTWISE):
        return None
    reverse = backwards[0] if backwards else None
    orders = _OF_ELEMENTWISE if kind in ELEMENTWISE else tuple(StoredOrder)
    for order in orders[:1] if reverse is not None or kind is Kind.RESIZE else orders:
        y, x, c = order.axes
        is_adjacent = abs(strides[c]) == 1 if c in moving else c == 2
        descends = not {y, x} <= {*moving} or abs(strides[y]) > abs(strides[x])
        if is_adjacent and descends:
            return operation.but(transpose=order, reverse=reverse)
    return None


class _CopiedAxis(NamedTuple):
    extent: int
    read: int  # the strides of the source and of the destination
    write: int


def rearranging_maps(source: Strided, destination: Strided) -> list[tuple[Strided, ...]] | None:
    """Cover a copy by maps of the destination and the source, which read in the source's order.

    None if the destination has that order too, or if the U85 cannot arrange it.
    """
    axes = _merged(map(_CopiedAxis, source.shape, source.strides, destination.strides))
    writes = [axis.write for axis in axes]
    is_plain = writes == sorted(map(abs, writes), reverse=True)
    if is_plain or axes[-1].read != 1 or 1 not in map(abs, writes):
        return None

    def rank(axis: _CopiedAxis) -> tuple[bool, int]:
        return 1 in (axis.read, abs(axis.write)), axis.extent

    inner = sorted(axes, key=rank)[-3:]
    ordered = [*(axis for axis in axes if axis not in inner), *(a for a in axes if a in inner)]
    shape, reads, strides = zip(*ordered, strict=True)
    pair = replace(destination, strides=strides), replace(source, strides=reads)
    maps = list(cut_to_maps([replace(each, shape=shape).ranked(3) for each in pair]))
    copy = Operation(Kind.SUM_POOL, source.dtype, source.dtype)
    return maps if arranged(copy, maps[0][0]) else None


def _merged(axes: Iterator[_CopiedAxis]) -> list[_CopiedAxis]:
    """From the source's outermost axis in, with those that adjoin on both sides as one."""
    merged: list[_CopiedAxis] = []
    for axis in sorted((axis for axis in axes if axis.extent > 1), key=lambda axis: -axis.read):
        if merged and merged[-1][1:] == (axis.read * axis.extent, axis.write * axis.extent):
            extent = merged[-1].extent * axis.extent
            if extent <= MAX_EXTENT:
                merged[-1] = axis._replace(extent=extent)
                continue
        merged.append(axis)
    return merged
