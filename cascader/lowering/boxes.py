"""The boxes that a cascade's steps read and write, in the order in which they run."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from cascader.device.memory import BRICK, Layout
from cascader.integers import Ints
from cascader.operators.geometry import NO_PADDING, Padding, Shape
from cascader.operators.npu import ELEMENT_BYTES, Kind, Operation
from cascader.operators.reach import Reach
from cascader.program.steps import FeatureMap, Tiles
from cascader.schedule.interleaving import Interleaving
from cascader.schedule.lanes import Ranges
from cascader.schedule.problem import OUTPUT, Access, Storage
from cascader.schedule.rings import Ring, may_wrap

Steps = tuple[tuple[Shape, int], ...]  # how many there are of each shape, the largest first


class Box(NamedTuple):
    """The geometry of one step."""

    stage: int
    origin: Shape
    padding: Padding
    ofm: FeatureMap
    inputs: tuple[FeatureMap, ...]


class _PaddedRange(NamedTuple):
    """A range along one axis, and the padding that windows reach beyond it."""

    start: int
    stop: int
    before: int = 0
    after: int = 0


def channel_slices(channels: int, depth: int) -> list[tuple[int, int]]:
    depth = depth or channels
    return [(start, min(start + depth, channels)) for start in range(0, channels, depth)]


def boxes_of(interleaving: Interleaving, buffer_ids: Mapping[Storage, int]) -> list[Box]:
    stages = interleaving.problem.stages
    indices = sorted(interleaving.lanes)
    pieces = {index: _pieces(interleaving, index) for index in indices}
    times = np.concatenate(
        [interleaving.lanes[index].time[pieces[index].stripe] for index in indices]
    )
    order = times.argsort(kind="stable").tolist()  # at equal times, producers come first
    boxes: list[Box] = []
    for band in range(len(interleaving.lanes[interleaving.last].columns.start)):
        for channels in channel_slices(
            stages[interleaving.last].shape.depth, interleaving.tiling.depth
        ):
            sliced = _PaddedRange(*channels) if interleaving.tiling.depth else None
            one_pass = _Pass(interleaving, buffer_ids, band, sliced)
            unordered = [box for i in indices for box in one_pass.boxes(i, pieces[i])]
            boxes += [unordered[position] for position in order]
    return boxes


class _Pieces(NamedTuple):
    """The rows of a stage's steps in one pass, numbered from the top, and the stripe of each."""

    rows: Ranges
    stripe: Ints


def steps_of(interleaving: Interleaving, index: int) -> Steps:
    rows, columns = _pieces(interleaving, index).rows, interleaving.lanes[index].columns
    channels = interleaving.problem.stages[index].shape.depth
    return steps_in(
        tuple((rows.stop - rows.start).tolist()),
        tuple((columns.stop - columns.start).tolist()),
        channels,
        interleaving.tiling.depth,
    )


@lru_cache(maxsize=8192)
def steps_in(rows: tuple[int, ...], columns: tuple[int, ...], channels: int, depth: int) -> Steps:
    depths = [stop - start for start, stop in channel_slices(channels, depth)]
    down, across, deep = (sorted(Counter(n).items())[::-1] for n in (rows, columns, depths))
    return tuple((Shape(h, w, d), i * j * k) for h, i in down for w, j in across for d, k in deep)


def _stripes(interleaving: Interleaving, index: int) -> Ranges:
    rows, height = interleaving.lanes[index].rows, interleaving.problem.stages[index].shape.height
    return Ranges(height - rows.stop, height - rows.start) if interleaving.upward else rows


def _pieces(interleaving: Interleaving, index: int) -> _Pieces:
    """The stage's stripes, split at each seam that its steps may not span."""
    rows = _stripes(interleaving, index)
    splits = sorted({row for seam in _seam_rows(interleaving, index) for row in seam.tolist()})
    stage = interleaving.problem.stages[index]
    if stage.task and stage.task.operation.kind is Kind.MATMUL:  # which takes one row at a time
        splits = list(range(1, stage.shape.height))
    if not splits:
        return _Pieces(rows, np.arange(len(rows.start)))
    pieces = []
    for stripe, (start, stop) in enumerate(np.transpose(rows).tolist()):
        edges = [start, *splits[bisect_right(splits, start) : bisect_left(splits, stop)], stop]
        pieces += [(*piece, stripe) for piece in pairwise(edges)]
    starts, stops, stripes = np.array(pieces).T
    return _Pieces(Ranges(starts, stops), stripes)


def _seam_rows(interleaving: Interleaving, index: int) -> Iterator[Ints]:
    """For each such ring, the rows of the stage's output that are the first beyond a seam."""
    stage = interleaving.problem.stages[index]
    operands = [*enumerate(stage.reads), (OUTPUT, stage.writes[0])]
    for operand, access in operands:
        ring = interleaving.rings.get(access.storage)
        if not ring or ring.refilled or may_wrap(interleaving.problem, stage, operand, ring.layout):
            continue
        assert access.origin is not None
        rows = np.arange(stage.shape.height)
        first = rows if operand == OUTPUT else stage.reaches[operand].rows.needed(rows, rows + 1)[0]
        lap = (access.origin.height + first // access.split - ring.phase) // ring.shape.height
        yield np.flatnonzero(np.diff(lap)) + 1


class _Pass:
    """One run down a cascade's rows, in one band of columns and one slice of channels."""

    def __init__(
        self,
        interleaving: Interleaving,
        buffer_ids: Mapping[Storage, int],
        band: int,
        channels: _PaddedRange | None,
    ) -> None:
        self.interleaving, self.buffer_ids, self.band, self.channels = (
            interleaving,
            buffer_ids,
            band,
            channels,
        )

    def boxes(self, index: int, pieces: _Pieces) -> Iterator[Box]:
        stage, lane = self.interleaving.problem.stages[index], self.interleaving.lanes[index]
        rows, stripes = pieces
        columns = Ranges(*(edge[self.band : self.band + 1] for edge in lane.columns))
        channels = self.channels or _PaddedRange(0, stage.shape.depth)
        across = _PaddedRange(int(columns.start[0]), int(columns.stop[0]))
        written = list(map(_PaddedRange, rows.start.tolist(), rows.stop.tolist()))
        maps = [self._feature_maps(stage.writes[0], rows, stripes, across, channels)]
        paddings: list[Padding] = []
        for access, reach in zip(stage.reads, stage.windows, strict=True):
            read_rows, [read_columns] = (
                Ranges(*reach.rows.needed(*rows)),
                _read(reach.columns, columns),
            )
            read_channels = (
                channels if reach.channels.stride else _PaddedRange(0, reach.channels.span)
            )
            maps.append(self._feature_maps(access, read_rows, stripes, read_columns, read_channels))
            paddings = paddings or [
                Padding(before, read_columns.before, after, read_columns.after)
                for before, after in np.transpose(reach.rows.padded(*rows)).tolist()
            ]
        paddings = paddings or [NO_PADDING] * len(written)
        for extent, padding, ofm, *inputs in zip(written, paddings, *maps, strict=True):
            origin = Shape(extent.start, across.start, channels.start)
            yield Box(index, origin, padding, ofm, tuple(inputs))

    def _feature_maps(
        self,
        access: Access,
        rows: Ranges,
        stripes: Ints,
        columns: _PaddedRange,
        channels: _PaddedRange,
    ) -> list[FeatureMap]:
        storage = access.storage
        corner, stride_y, stride_x, stride_c = self._addressing(access, columns, channels)
        width, depth = columns.stop - columns.start, channels.stop - channels.start
        ring = self.interleaving.rings.get(storage)
        first = rows.start + (
            access.origin.height if access.origin and _in_rows(access, ring) else 0
        )
        if ring and ring.refilled:
            first -= _stripes(self.interleaving, storage.first).start[stripes] * access.split
        elif ring:
            first = (first - ring.phase * access.split) % (ring.shape.height * access.split)
        buffer, layout = self.buffer_ids[storage], (ring or storage).layout
        boxes = list(zip(first.tolist(), (rows.stop - rows.start).tolist(), strict=True))
        known: dict[tuple[int, int], FeatureMap] = {}  # a ring has few distinct boxes
        for row, height in set(boxes):
            upper = min(height, ring.shape.height * access.split - row) if ring else height
            offsets = (corner + row * stride_y, 0, corner if upper < height else 0, 0)
            tiles, shape = Tiles(upper, upper, width, offsets), Shape(height, width, depth)
            known[row, height] = FeatureMap(
                buffer, shape, layout, tiles, stride_y, stride_x, stride_c
            )
        return [known[box] for box in boxes]

    def _addressing(
        self, access: Access, columns: _PaddedRange, channels: _PaddedRange
    ) -> tuple[int, int, int, int]:
        """The offset of the box's first column and channel in row 0, and the three strides."""
        storage, region = access.storage, access.region
        size = access.element_bytes
        ring = self.interleaving.rings.get(storage)
        if not (access.is_box and _in_rows(access, ring)):
            start = region.offset * size % storage.row_bytes if ring else region.offset * size
            y, x, c = (stride * size for stride in region.strides)
            return start + columns.start * x + channels.start * c, y, x, c
        assert access.origin is not None
        held, layout = (ring or storage).shape, (ring or storage).layout
        x, c = access.origin.width + columns.start, access.origin.depth + channels.start
        if ring and self.interleaving.tiling.bands > 1:
            x -= int(self.interleaving.lanes[storage.first].columns.start[self.band])
        if ring and self.channels:
            c -= self.channels.start
        stride_y = storage.pitch_bytes(held, layout)
        if layout is Layout.NHWC:
            return (x * held.depth + c) * size, stride_y, held.depth * size, size
        brick = BRICK * size
        return (c // BRICK * held.width + x) * brick, stride_y, brick, held.width * brick


def as_stored(ofm: FeatureMap, operation: Operation) -> FeatureMap:
    """An output that is transposed or reversed, from its strides in the order of computing."""
    corner, strides = ofm.tiles.offsets[0], [ofm.stride_y, ofm.stride_x, ofm.stride_c]
    if (axis := operation.reverse) is not None:
        corner += (ofm.shape[axis] - 1) * strides[axis]
    height, width, depth = shape = operation.transpose.stored(ofm.shape)
    y, x, _ = (abs(strides[axis]) for axis in operation.transpose.axes)
    size = ELEMENT_BYTES[operation.ofm_dtype]
    x = x if width > 1 else depth * size
    y = y if height > 1 else width * x
    tiles = Tiles(height, height, width, (corner, 0, 0, 0))
    return FeatureMap(ofm.buffer, shape, ofm.layout, tiles, y, x, size)


def _in_rows(access: Access, ring: Ring | None) -> bool:
    """Whether the storage is laid out by its shape, and not as the tensor's plain elements."""
    return ring is not None or access.storage.layout is Layout.NHCWB16


def _read(reach: Reach, written: Ranges) -> list[_PaddedRange]:
    edges = (*reach.needed(*written), *reach.padded(*written))
    return list(map(_PaddedRange, *(edge.tolist() for edge in edges)))


def largest_step(interleaving: Interleaving, index: int) -> Shape:
    """A box that each of the stage's steps fits in."""
    rows, columns, _, _ = interleaving.lanes[index]
    stage = interleaving.problem.stages[index]
    depth = min(interleaving.tiling.depth or stage.shape.depth, stage.shape.depth)
    return Shape(
        int((rows.stop - rows.start).max()), int((columns.stop - columns.start).max()), depth
    )
