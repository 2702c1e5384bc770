"""Structural layers as strided moves of elements.

One description serves three purposes: the moves are copied by the NPU, folded when their sources
are constant, and undone where a view can stand in for them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import clamp_of, quantization_of
from cascader.legalize.building.strided import Strided, row_major
from cascader.operators import layers

MAX_MOVES = 4096  # of one layer; beyond that its commands outweigh what the NPU saves


class Move(NamedTuple):
    """Two selections of one shape. Each counts the row-major elements of its own tensor."""

    source: Strided
    destination: Strided
    is_verbatim: bool = True  # False where the stored values change on the way


class _Run(NamedTuple):
    """Along one axis, `size` elements `step` apart from `start`, which land together at `to`."""

    start: int
    size: int
    step: int
    to: int


def moves_of(layer: Layer) -> list[Move] | None:
    """Everything but a constant fill; None if it takes more than `MAX_MOVES`."""
    moves = list(itertools.islice(_moves(layer), MAX_MOVES + 1))
    return None if len(moves) > MAX_MOVES else [m for m in moves if all(m.source.shape)]


def fill_value(layer: Layer) -> int | float:
    """The stored value of the result's elements that no move writes."""
    if not isinstance(layer.operator, layers.Pad):
        return 0
    value = layer.operator.value
    return quantization_of(layer.outputs[0]).zero_point if value is None else value


def scatter_slots(operator: layers.Scatter, result: Tensor) -> Strided:
    """The result, with the axes that an index counts as one."""
    return _shaped(
        result, (math.prod(result.shape[: operator.axes]), *result.shape[operator.axes :])
    )


def _moves(layer: Layer) -> Iterator[Move]:
    inputs = [tensor for tensor in layer.inputs if tensor]
    source, result = _whole(inputs[0]), layer.outputs[0]
    match layer.operator:
        case layers.Reshape():
            yield Move(source, _shaped(result, source.shape))
        case layers.Transpose(permutation=permutation, shape=shape):
            moved = _shaped(inputs[0], shape or source.shape).permuted(permutation)
            yield Move(moved, _shaped(result, moved.shape))
        case layers.Slice(begin=begin, size=size, step=step):
            runs = list(map(_runs, begin, size, step))
            yield from _boxes(source, _shaped(result, size), runs)
        case layers.Split(axis=axis, sizes=sizes):
            starts = itertools.accumulate(sizes, initial=0)
            for output, start, extent in zip(layer.outputs, starts, sizes, strict=False):
                piece = source.narrowed(axis, start, extent)
                yield Move(piece, _shaped(output, piece.shape))
        case layers.Concatenate() as operator:
            yield from _joins(operator, inputs, result)
        case layers.Pad(widths=widths, mirror=mirror):
            runs = [_padded(n, *pair, mirror) for n, pair in zip(source.shape, widths, strict=True)]
            yield from _boxes(source, _whole(result), runs)
        case layers.Tile(multiples=multiples):
            yield _tiling(source, result, multiples)
        case layers.Gather() as operator:
            yield from _gathering(operator, source, result)
        case layers.Scatter(indices=indices) as operator:
            slots = scatter_slots(operator, result)
            updates = _shaped(inputs[0], (len(indices), *slots.shape[1:]))
            for run in _runs_through(indices):
                place = slots.narrowed(0, run.start, run.size, run.step)
                yield Move(updates.narrowed(0, run.to, run.size), place)


def _whole(tensor: Tensor) -> Strided:
    return _shaped(tensor, tensor.shape)


def _shaped(tensor: Tensor, shape: Sequence[int]) -> Strided:
    return Strided(tensor, tuple(shape), 0, row_major(shape))


def _runs(start: int, size: int, step: int, to: int = 0) -> list[_Run]:
    """The NPU cannot step backwards, so a reversed axis goes one element at a time."""
    if step > 0:
        return [_Run(start, size, step, to)] if size else []
    return [_Run(start + i * step, 1, 1, to + i) for i in range(min(size, MAX_MOVES + 1))]


def _runs_through(indices: Sequence[int]) -> Iterator[_Run]:
    """The indices in order, with those that rise evenly as one run."""
    first = 0
    while first < len(indices):
        end = first + 1
        step = max(indices[end] - indices[first], 1) if end < len(indices) else 1
        while end < len(indices) and indices[end] - indices[end - 1] == step:
            end += 1
        yield _Run(indices[first], end - first, step, first)
        first = end


def _gathering(operator: layers.Gather, source: Strided, result: Tensor) -> Iterator[Move]:
    if not operator.indices:
        return
    axis, batches = operator.axis, source.shape[: operator.batch_axes]
    count = len(operator.indices) // math.prod(batches)
    picked = _shaped(result, (*source.shape[:axis], count, *source.shape[axis + 1 :]))
    for number, batch in enumerate(itertools.product(*map(range, batches))):
        runs = [_runs(position, 1, 1, position) for position in batch]
        runs += [_runs(0, extent, 1) for extent in source.shape[len(batch) : axis]]
        own = _runs_through(operator.indices[number * count : (number + 1) * count])
        yield from _boxes(source, picked, [*runs, list(itertools.islice(own, MAX_MOVES + 1))])


def _padded(extent: int, before: int, after: int, mirror: str | None) -> list[_Run]:
    middle = _runs(0, extent, 1, before)
    if mirror is None:
        return middle
    skip = int(mirror == "reflect")  # which does not repeat the edge
    leading = _runs(before - 1 + skip, before, -1)
    return middle + leading + _runs(extent - 1 - skip, after, -1, before + extent)


def _boxes(source: Strided, result: Strided, runs: list[list[_Run]]) -> Iterator[Move]:
    for box in itertools.product(*runs):
        piece, place = source, result
        for axis, run in enumerate(box):
            piece = piece.narrowed(axis, run.start, run.size, run.step)
            place = place.narrowed(axis, run.to, run.size)
        yield Move(piece, place)


def _joins(operator: layers.Concatenate, pieces: list[Tensor], result: Tensor) -> Iterator[Move]:
    axis, start = operator.axis, 0
    integer = "int" in result.dtype
    clamped = operator.fused is not layers.Fused.NONE and (
        not integer or clamp_of(operator.fused, result) is not None
    )
    for piece in pieces:
        extent = piece.shape[axis] if len(piece.shape) == len(result.shape) else 1
        place = _whole(result).narrowed(axis, start, extent)
        alike = piece.dtype == result.dtype and (
            piece.quantization == result.quantization
            or piece.dtype == "int16"  # which the runtimes copy, whatever its scale
            or None in (piece.quantization, result.quantization)
        )
        yield Move(_shaped(piece, place.shape), place, alike and not clamped)
        start += extent


def _tiling(source: Strided, result: Tensor, multiples: Sequence[int]) -> Move:
    """Each axis is preceded by one that counts its repeats, along which the source stands still."""
    shape = tuple(n for pair in zip(multiples, source.shape, strict=True) for n in pair)
    strides = tuple(stride for step in source.strides for stride in (0, step))
    assert math.prod(shape) == math.prod(result.shape)
    return Move(Strided(source.tensor, shape, 0, strides), _shaped(result, shape))
