"""The regions of an old plan's Parts, from the boxes and addresses of their steps.

A step's address is that of an element in a buffer. In a whole buffer that names the element. In a
ring it names a slot, and the element is the one that a step wrote there last.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.device.memory import BRICK, Layout
from cascader.operators.geometry import Padding, Shape
from cascader.operators.npu import ELEMENT_BYTES, READS_ALL_CHANNELS, Kind, Upscale
from cascader.program.graph_record import RegionRecord
from cascader.program.plan_file import Plan
from cascader.program.steps import Buffer, CpuStep, FeatureMap, Holding, NpuStep, Step

_Triple = Sequence[int]  # for rows, columns and channels


class PartGeometry(NamedTuple):
    step: NpuStep  # the first, for what all of them share
    reads: tuple[RegionRecord, ...]
    write: RegionRecord
    padding: Padding


class _Sighting(NamedTuple):
    """One step's box in one operand of its Part."""

    start: _Triple  # within the region
    shape: _Triple
    corner: int  # the tensor's element at that start
    strides: _Triple  # of no meaning along an axis on which the box has one element


def counted_from_zero(steps: Sequence[Step]) -> tuple[Step, ...]:
    """With each Part's region starting at the first row and column that any step computes."""
    least: dict[int | None, tuple[int, int]] = {}
    for step in steps:
        if isinstance(step, NpuStep) and step.origin:
            row, column = least.get(step.part, step.origin[:2])
            least[step.part] = min(row, step.origin.height), min(column, step.origin.width)

    def moved(step: Step) -> Step:
        if not (isinstance(step, NpuStep) and step.origin and any(least[step.part])):
            return step
        (y, x, c), (row, column) = step.origin, least[step.part]
        return replace(step, origin=Shape(y - row, x - column, c))

    return tuple(map(moved, steps))


def geometry_of(plan: Plan) -> dict[int, PartGeometry]:
    """By Part id, for the steps that `counted_from_zero` gives."""
    boxes: dict[int, list[tuple[NpuStep, list[tuple[int, _Triple]]]]] = defaultdict(list)
    layouts = _Layouts(plan)
    for stored, step in zip(plan.steps, counted_from_zero(plan.steps), strict=True):
        if isinstance(step, NpuStep) and step.part is not None:
            reads = [layouts.locate(each, size) for each, size in _operands(step)]
            layouts.note(stored)
            boxes[step.part].append((step, [*reads, layouts.locate(*_result(step))]))
        else:
            layouts.note(stored)
    return {part: _geometry(plan.buffers, own) for part, own in boxes.items()}


def _operands(step: NpuStep) -> Iterator[tuple[FeatureMap, int]]:
    """Each with the size of its elements."""
    yield step.ifm, ELEMENT_BYTES[step.operation.ifm_dtype]
    seconds = [(step.ifm2, step.operation), *((k.operand, k.operation) for k in step.chain)]
    for operand, operation in seconds:
        if operand:
            yield operand, ELEMENT_BYTES[operation.ifm2_dtype or operation.ifm_dtype]


def _result(step: NpuStep) -> tuple[FeatureMap, int]:
    return step.ofm, ELEMENT_BYTES[step.ofm_dtype]


class _Write(NamedTuple):
    part: int | None
    box: FeatureMap
    element_bytes: int
    origin: Shape  # within the Part's result


class _Layouts:
    """Which element each address holds, as the steps run."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._rows: dict[tuple[int, int], int] = {}  # in each slot of each ring
        self._bases: dict[int, tuple[int, int]] = {}  # a ring's first column and channel
        self._leaders: dict[int, int | None] = {}  # a ring's first writer, which sets those
        # Of each ring's tensor. A ring in bands or slices is narrower or shallower.
        self._extents: dict[int, tuple[int, int]] = {}
        for step in plan.steps:
            if write := self._note(step):
                held, (_, x, c) = self._held(write.box), self._place(write.box, write.element_bytes)
                width, depth = self._extents.get(write.box.buffer, held[1:])
                column, channel = self._bases[write.box.buffer]
                width = max(width, x + write.box.shape.width) if column else width
                depth = max(depth, c + write.box.shape.depth) if channel else depth
                self._extents[write.box.buffer] = width, depth

    def note(self, step: Step) -> None:
        self._note(step)

    def locate(self, box: FeatureMap, size: int) -> tuple[int, _Triple]:
        """The box's first element, and its strides, in the tensor's row-major elements."""
        buffer = self._plan.buffers[box.buffer]
        strides = box.stride_y // size, box.stride_x // size, box.stride_c // size
        if buffer.mode is Holding.WHOLE and box.layout is Layout.NHWC:
            return box.tiles.offsets[0] // size, strides
        held, (y, x, c) = self._held(box), self._place(box, size)
        width, depth = self._extents.get(buffer.id, held[1:])
        if box.layout is not Layout.NHWC or (width, depth) != held[1:]:
            strides = width * depth, depth, 1
        return (y * width + x) * depth + c, strides

    def _note(self, step: Step) -> _Write | None:
        """Enter what the step writes to a ring, if it does."""
        write = self._write_of(step)
        if write is None or self._plan.buffers[write.box.buffer].mode is Holding.WHOLE:
            return None
        ring, height = write.box.buffer, self._held(write.box).height
        slot, _, _ = self._slot(write.box, write.element_bytes)
        for row in range(write.box.shape.height):
            self._rows[ring, (slot + row) % height] = write.origin.height + row
        if self._leaders.setdefault(ring, write.part) == write.part:
            self._bases[ring] = write.origin[1:]
        return write

    def _write_of(self, step: Step) -> _Write | None:
        if isinstance(step, NpuStep) and step.origin:
            return _Write(step.part, *_result(step), step.origin)
        if not (isinstance(step, CpuStep) and (piece := step.written_piece)):
            return None
        tensor = self._plan.tensors[self._plan.buffers[piece.place.buffer].tensor or 0]
        _, width, depth = _as_map(tensor.shape, self._held(piece.place))
        row, rest = divmod(int(np.ravel_multi_index(piece.start, tensor.shape)), width * depth)
        return _Write(step.part, piece.place, piece.element_bytes, Shape(row, *divmod(rest, depth)))

    def _held(self, box: FeatureMap) -> Shape:
        shape = self._plan.buffers[box.buffer].shape
        assert shape is not None
        return shape

    def _slot(self, box: FeatureMap, size: int) -> tuple[int, int, int]:
        """Where the box starts within what its buffer holds."""
        (_, width, depth), first = self._held(box), box.tiles.offsets[0] // size
        if box.layout is Layout.NHWC:
            row, rest = divmod(first, width * depth)
            return row, *divmod(rest, depth)
        row, rest = divmod(first // BRICK, width * math.ceil(depth / BRICK))
        return row, rest % width, rest // width * BRICK

    def _place(self, box: FeatureMap, size: int) -> tuple[int, int, int]:
        """Where it starts within its tensor."""
        row, x, c = self._slot(box, size)
        if box.buffer not in self._bases:
            return row, x, c
        column, channel = self._bases[box.buffer]
        return self._rows[box.buffer, row], x + column, c + channel


def _as_map(shape: tuple[int, ...], held: Shape) -> Shape:
    """The rows, columns and channels in which a Part off the NPU was striped."""
    *leading, width, depth = 1, 1, *shape
    long = [extent for extent in shape if extent > 1]
    is_column = held.width == 1 < width and len(long) <= 2
    return Shape(width, 1, depth) if is_column else Shape(math.prod(leading), width, depth)


def _geometry(
    buffers: Sequence[Buffer], boxes: list[tuple[NpuStep, list[tuple[int, _Triple]]]]
) -> PartGeometry:
    steps = [step for step, _ in boxes]
    first = next(step for step in steps if step.origin == (0, 0, 0))
    if first.operation.resampling:
        padding = Padding(-first.phase[0], -first.phase[1])
    else:
        padding = Padding(*map(max, zip(*(step.padding for step in steps), strict=True)))
    regions = []
    for operand, box in enumerate((*first.inputs, first.ofm)):
        places = [(step, *located[operand]) for step, located in boxes]
        if operand == len(first.inputs):
            sightings = [_written(*place) for place in places]
        elif operand == 0:
            sightings = [
                _Sighting(_window_start(step, padding), step.ifm.shape, corner, strides)
                for step, corner, strides in places
            ]
        else:
            sightings = _second_operand(operand, places)
        regions.append(_region(buffers[box.buffer].tensor or 0, sightings))
    return PartGeometry(first, tuple(regions[:-1]), regions[-1], padding)


def _window_start(step: NpuStep, padding: Padding) -> _Triple:
    assert step.origin
    operation, window = step.operation, step.operation.window
    if operation.resampling:
        _, *ratios = operation.resampling
        axes = zip(step.origin, ratios, padding, step.phase, strict=False)
        y, x = ((at * r.inputs - before - phase) // r.outputs for at, r, before, phase in axes)
    else:
        factor = 1 if operation.upscale is Upscale.NONE else 2
        strides = window.stride_y, window.stride_x
        edges = zip(step.origin, strides, padding, step.padding, strict=False)
        y, x = ((at * stride - before + own) // factor for at, stride, before, own in edges)
    return y, x, 0 if operation.kind in READS_ALL_CHANNELS else step.origin.depth


def _written(step: NpuStep, corner: int, strides: _Triple) -> _Sighting:
    """In the order of computing, which a U85 may transpose or reverse as it stores."""
    assert step.origin
    operation = step.operation
    computed = [strides[axis] for axis in operation.transpose.inverse]
    if (axis := operation.reverse) is not None:
        corner += (step.computed[axis] - 1) * computed[axis]
        computed[axis] *= -1
    return _Sighting(step.origin, step.computed, corner, computed)


def _second_operand(operand: int, places: list[tuple[NpuStep, int, _Triple]]) -> list[_Sighting]:
    """It is broadcast along each axis on which its boxes stay where they are."""
    sightings = []
    for step, corner, strides in places:
        assert step.origin
        y, x, c = step.origin
        is_filter = step.operation.kind is Kind.MATMUL and operand == 1
        start = (y, c, 0) if is_filter else (y, x, c)
        sightings.append(_Sighting(start, step.inputs[operand].shape, corner, strides))
    moves = [_stride_between(sightings, axis) != 0 for axis in range(3)]
    return [each._replace(start=np.multiply(each.start, moves).tolist()) for each in sightings]


def _stride_between(sightings: list[_Sighting], axis: int) -> int | None:
    """From two boxes that lie side by side along the axis, if there are any."""
    lines: dict[tuple[int, ...], _Sighting] = {}
    for each in sightings:
        other = lines.setdefault((*each.start[:axis], *each.start[axis + 1 :]), each)
        if apart := each.start[axis] - other.start[axis]:
            return (each.corner - other.corner) // apart
    return None


def _region(tensor: int, sightings: list[_Sighting]) -> RegionRecord:
    first, shape, strides = sightings[0], [], []
    for axis in range(3):
        shape.append(max(each.start[axis] + each.shape[axis] for each in sightings))
        stated = next((each.strides[axis] for each in sightings if each.shape[axis] > 1), None)
        between = _stride_between(sightings, axis) if stated is None else stated
        strides.append(first.strides[axis] if between is None else between)
    offset = first.corner - int(np.dot(first.start, strides))
    return RegionRecord(tensor, Shape(*shape), offset, *strides)
