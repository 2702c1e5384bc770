"""The NPU's copies for layers that only move elements. `views` later removes those it can."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from cascader.device.families import Capability
from cascader.legalize.building.builder import Builder, Declined, require
from cascader.legalize.building.constraints import move_limits
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    clamp_of,
    quantization_of,
    round_away,
    value_range,
)
from cascader.legalize.building.moves import MAX_MOVES, Move, fill_value, moves_of, scatter_slots
from cascader.legalize.building.strided import Strided, aligned_maps
from cascader.legalize.rules import dense, filters, scattered, transposing
from cascader.operators import layers
from cascader.operators.npu import UNIT, Activation, Kind, Operation

_TOO_MANY = f"it would take more than {MAX_MOVES} NPU operations"
_FEW_CHANNELS = 4
_MOST_PICKED_FROM = 1024  # channels; the weights grow with their square
_FEW_REPEATS = 16
_MAX_FILL_ELEMENTS = 1 << 14


@legalizes("concatenate", constraint=move_limits)
@legalizes("reshape", "split", "transpose", inputs=1, constraint=move_limits)
def legalize_moves(builder: Builder) -> None:
    _copy_all(builder, moves_of(builder.layer))


@legalizes("gather", inputs=2, constraint=move_limits)
def legalize_gather(builder: Builder) -> None:
    """Scattered channels are picked by a 1x1 convolution, since a copy would use one lane."""
    layer, source, result = builder.operator(layers.Gather), builder.input(), builder.output
    depth, moves = source.shape[-1], moves_of(builder.layer)
    is_scattered = (
        moves is None or moves[_FEW_CHANNELS:] or not all(m.source.channels_adjacent for m in moves)
    )
    picks_channels = layer.axis == len(source.shape) - 1 and not layer.batch_axes
    fits = source.dtype == result.dtype and source.dtype in ("int8", "uint8", "int16")
    if not (is_scattered and picks_channels and fits and depth <= _MOST_PICKED_FROM):
        _gather_rows(builder, layer, moves)
        return
    picks = np.equal.outer(layer.indices, np.arange(depth))[:, None, None]
    write = Strided.of(result).viewed((*source.shape[:-1], -1))
    what = filters.selecting(builder, source.dtype, picks)
    dense.across_channels(builder, what, Strided.of(source), write)


def _gather_rows(builder: Builder, layer: layers.Gather, moves: list[Move] | None) -> None:
    if not scattered.are_many(moves):
        _copy_all(builder, moves)
        return
    if scattered.looked_up(builder):
        return
    steps = set(np.diff(layer.indices).tolist())
    if not layer.batch_axes and len(steps) == 1 and (step := steps.pop()) < 0:
        run = layer.indices[-1], len(layer.indices), -step
        source = Strided.of(builder.input()).narrowed(layer.axis, *run)
        moves = scattered.reversing(builder, source, [layer.axis], moves)
    _copy_all(builder, moves)
    scattered.offer_to_cpu(builder, moves or ())


@legalizes("slice", inputs=1, constraint=move_limits)
def legalize_slice(builder: Builder) -> None:
    """A U85 reverses one axis in each pass. The others copy rows, or groups of them."""
    layer, source = builder.operator(layers.Slice), Strided.of(builder.input())
    for axis, run in enumerate(zip(layer.begin, layer.size, layer.step, strict=True)):
        source = source.narrowed(axis, *run)
    backwards = [n for n, step in enumerate(layer.step) if step < 0 and layer.size[n] > 1]
    for axis in backwards:
        source = source.flipped(axis)
    is_dense = 1 in (step for n, step in zip(source.shape, source.strides, strict=True) if n > 1)
    if not (builder.can(Capability.REARRANGING) and backwards and is_dense):
        moves = moves_of(builder.layer)
        if backwards and scattered.are_many(moves):
            moves = scattered.reversing(builder, source, backwards, moves)
        _copy_all(builder, moves)
        return
    require(source.dtype == builder.output.dtype, f"it keeps its type, which is {source.dtype}")
    for axis in backwards:
        result = Strided.of(builder.output).viewed(source.shape)
        if axis != backwards[-1]:
            result = builder.temporary("reversed", source.shape, source.dtype)
        builder.copy(source, result.flipped(axis))
        source = result


@legalizes("tile", inputs=1, constraint=move_limits)
def legalize_tile(builder: Builder) -> None:
    """Without a stride of 0 each repeat is a copy, so many are made one axis at a time."""
    layer, source = builder.layer, builder.input(0)
    multiples = builder.operator(layers.Tile).multiples
    if not builder.admission.is_strict or math.prod(multiples) <= _FEW_REPEATS:
        legalize_moves(builder)
        return
    # Inner axes go first, while there is least to copy in their short runs.
    rounds = [(a, n) for a, count in reversed(list(enumerate(multiples))) for n in _factors(count)]
    for number, (axis, count) in enumerate(rounds, 1):
        along = tuple(count if i == axis else 1 for i in range(len(multiples)))
        shape = np.multiply(source.shape, along).tolist()
        is_last = number == len(rounds)
        result = (
            builder.output if is_last else builder.temporary("tiled", shape, source.dtype).tensor
        )
        once = replace(layer, operator=layers.Tile(along), inputs=(source,), outputs=(result,))
        _copy_all(builder, moves_of(once))
        source = result


def _factors(count: int) -> Iterator[int]:
    """Small ones where there are any. The largest is last, which keeps the temporaries small."""
    if count > 1:
        last = next((n for n in range(_FEW_REPEATS, 1, -1) if count % n == 0), count)
        yield from _factors(count // last)
        yield last


def _transposed(builder: Builder, move: Move) -> bool:
    source, destination, is_verbatim = move
    if not is_verbatim or source.dtype != destination.dtype:
        return False
    tiling = transposing.tiling_for(builder, source, destination)
    # The U85's own transposing output is faster, but a cascade cannot start there.
    starts_cascade = (
        builder.can(Capability.REARRANGING)
        and tiling
        and tiling.outer
        and source.tensor in builder.given
    )
    if not (starts_cascade and builder.is_lean()) and builder.rearrange(source, destination):
        return True
    if tiling:
        transposing.by_tiles(builder, tiling, source, destination)
    return tiling is not None


def _copy_all(builder: Builder, moves: list[Move] | None) -> None:
    if moves is None:
        raise Declined(_TOO_MANY)
    moves = [move for move in moves if not _transposed(builder, move)]
    pieces = [piece for move in moves for piece in _by_channel(move)]
    _require_few([(move.destination, move.source) for move in pieces])
    for source, destination, is_verbatim in pieces:
        if is_verbatim:
            require(
                source.dtype == destination.dtype,
                f"a move keeps its type; this takes {source.dtype} to {destination.dtype}",
            )
            builder.copy(source, destination)
        else:
            _join_rescaled(builder, source, destination)


@legalizes("pad", inputs=1, constraint=move_limits)
def legalize_pad(builder: Builder) -> None:
    operator = builder.operator(layers.Pad)
    if operator.mirror:
        _mirror(builder, operator)
        return
    legalize_moves(builder)
    margins = _margins(Strided.of(builder.output), operator.widths)
    _fill(builder, list(margins), fill_value(builder.layer))


def padded(
    builder: Builder, source: Strided, widths: tuple[tuple[int, int], ...], value: int
) -> Strided:
    """A temporary, for another rule."""
    shape = [extent + sum(pair) for extent, pair in zip(source.shape, widths, strict=True)]
    middle = result = builder.temporary("padded", shape, source.dtype)
    for axis, (before, _) in enumerate(widths):
        middle = middle.narrowed(axis, before, source.shape[axis])
    builder.copy(source, middle)
    _fill(builder, list(_margins(result, widths)), value)
    return result


@legalizes("scatter_nd", inputs=2, constraint=move_limits)
def legalize_scatter(builder: Builder) -> None:
    operator = builder.operator(layers.Scatter)
    legalize_moves(builder)
    slots = scatter_slots(operator, builder.output)
    edges = itertools.pairwise([-1, *sorted(operator.indices), slots.shape[0]])
    _fill(builder, [slots[before + 1 : after] for before, after in edges if after > before + 1], 0)


def _fill(builder: Builder, margins: list[Strided], value: float) -> None:
    _require_few([(margin,) for margin in margins])
    if builder.admission.is_strict:
        _fill_from_blocks(builder, margins, value)
        return
    for margin in margins:
        # Every pixel of the margin reads the same few bytes of flash.
        row = np.full(margin.shape[-1], value)
        constant = builder.constant("fill", row, margin.dtype)
        strides = (0,) * (len(margin.shape) - 1) + (1,)
        builder.copy(Strided(constant, margin.shape, 0, strides), margin)


def _fill_from_blocks(builder: Builder, margins: list[Strided], value: float) -> None:
    """Copy constants of the margins' own shapes, as Vela does. Large margins reuse a piece."""
    blocks: dict[tuple[int, ...], Strided] = {}
    for margin in margins:
        for (box,) in aligned_maps(margin):
            for piece in _in_small_pieces(box):
                if piece.shape not in blocks:
                    block = builder.constant("fill", np.full(piece.shape, value), margin.dtype)
                    blocks[piece.shape] = Strided.of(block)
                builder.copy(blocks[piece.shape], piece)


def _in_small_pieces(box: Strided) -> Iterator[Strided]:
    """Cut into bands of columns, since a cascade needs writers that fill whole columns."""
    height, width, depth = box.shape
    columns = max(_MAX_FILL_ELEMENTS // (height * depth), 1)
    return (box[:, start : start + columns] for start in range(0, width, columns))


def _mirror(builder: Builder, operator: layers.Pad) -> None:
    """A corner takes a copy for each element, so wide margins are made one axis at a time."""
    layer, source = builder.layer, builder.input(0)
    if (moves := moves_of(layer)) is not None:
        _copy_all(builder, moves)
        return
    padded = [axis for axis, pair in enumerate(operator.widths) if any(pair)]
    for axis in padded:
        widths = tuple(pair if i == axis else (0, 0) for i, pair in enumerate(operator.widths))
        shape = tuple(n + sum(pair) for n, pair in zip(source.shape, widths, strict=True))
        is_last = axis == padded[-1]
        result = (
            builder.output if is_last else builder.temporary("half", shape, source.dtype).tensor
        )
        along = replace(operator, widths=widths)
        _copy_all(
            builder, moves_of(replace(layer, operator=along, inputs=(source,), outputs=(result,)))
        )
        source = result


def _require_few(selections: list[tuple[Strided, ...]]) -> None:
    maps = itertools.chain.from_iterable(itertools.starmap(aligned_maps, selections))
    require(next(itertools.islice(maps, MAX_MOVES, None), None) is None, _TOO_MANY)


def _by_channel(move: Move) -> Iterator[Move]:
    """Planes that become the few channels of an image, as from NCHW, go one channel at a time.

    Each then writes a box of the image's own height and width, so a cascade can start there.
    """
    source, destination, _ = move
    if source.channels_adjacent or destination.shape[-1] > _FEW_CHANNELS:
        yield move
        return
    for channel in range(destination.shape[-1]):
        yield Move(source.narrowed(-1, channel, 1), destination.narrowed(-1, channel, 1))


def _margins(result: Strided, widths: tuple[tuple[int, int], ...]) -> Iterator[Strided]:
    """Boxes that cover the padding once: those of each axis leave out earlier axes' padding."""
    for axis, (before, after) in enumerate(widths):
        extent = result.shape[axis]
        for start, size in ((0, before), (extent - after, after)):
            if size:
                yield result.narrowed(axis, start, size)
        result = result.narrowed(axis, before, extent - before - after)


def _join_rescaled(builder: Builder, source: Strided, destination: Strided) -> None:
    fused = builder.operator(layers.Concatenate).fused
    require(fused is not layers.Fused.TANH, "the NPU does not fuse TANH into a concatenation")
    clamp = clamp_of(fused, destination.tensor)
    before, after = quantization_of(source.tensor), quantization_of(destination.tensor)
    if not (source.dtype == destination.dtype == "uint8" and before != after):
        builder.requantize(source, destination, clamp)
        return
    # TFLite rescales these in float32, which a multiplier and a shift cannot always match.
    factor = np.float32(before.scale) * (np.float32(1) / np.float32(after.scale))
    reals = np.arange(256, dtype=np.float32) * factor + np.float32(-before.zero_point) * factor
    entries = np.clip(round_away(reals) + after.zero_point, *(clamp or value_range("uint8")))
    operation = Operation(
        Kind.AVERAGE_POOL, "uint8", "uint8", output_scale=UNIT, activation=Activation.TABLE
    )
    table = builder.constant("table", entries, "uint8")
    builder.pointwise(operation, [source], destination, table=table)
