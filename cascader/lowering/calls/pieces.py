"""Parts of a kernel's output, each as a step of its own.

A step never overwrites an input that another of its elements needs, so pieces may run in any order.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.proven import unproven_steps
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, BRICK, Layout, Memory
from cascader.device.weights import slice_layout
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import EthosuPart
from cascader.integers import ceil_div, round_up
from cascader.operators.geometry import Padding, Shape
from cascader.operators.npu import ELEMENTWISE, READS_ALL_CHANNELS, Kind, Upscale
from cascader.program.steps import Buffer, DmaStep, FeatureMap, NpuStep, Span, Step, Tiles

_ROWS, _COLUMNS, _CHANNELS = range(3)
_UNCUT = frozenset({Kind.MATMUL, Kind.RESIZE, Kind.ARGMAX_X, Kind.ARGMAX_Y})


class Cuboid(NamedTuple):
    """Of a step's output, half open."""

    start: Shape
    stop: Shape

    @classmethod
    def whole(cls, shape: Shape) -> "Cuboid":
        return cls(Shape(0, 0, 0), shape)

    @property
    def shape(self) -> Shape:
        return Shape(*(stop - start for start, stop in zip(*self, strict=True)))

    def along(self, axis: int, start: int, stop: int) -> "Cuboid":
        name = Shape._fields[axis]
        return Cuboid(self.start._replace(**{name: start}), self.stop._replace(**{name: stop}))


def joined(cuboids: Sequence[Cuboid]) -> list[Cuboid]:
    """With neighbours that make one cuboid made one."""
    result: list[Cuboid] = []
    for each in cuboids:
        while result and (both := _union(result[-1], each)):
            each, result = both, result[:-1]
        result.append(each)
    return result


def _union(first: Cuboid, second: Cuboid) -> Cuboid | None:
    for axis in (_ROWS, _COLUMNS, _CHANNELS):
        if second == first.along(axis, first.stop[axis], second.stop[axis]):
            return first.along(axis, first.start[axis], second.stop[axis])
    return None


class KernelCutter:
    """Appends to `buffers` a home for each slice of weights that it has to encode anew."""

    def __init__(self, graph: CascaderGraph, device: Device, buffers: list[Buffer]) -> None:
        self._graph, self._device, self._buffers = graph, device, buffers
        self._homes: dict[tuple[int, int, int], tuple[tuple[Span, ...], tuple[Span, ...]]] = {}

    def cuboids(self, step: NpuStep, wanted: float, needed: float, forced: float) -> list[Cuboid]:
        """The output in pieces of at most the share `wanted`, where cutting costs nothing.

        That is between blocks, each of which reads its own input and weights anyway. Only a piece
        above the share `needed` is cut by channels, which reads the input again. Only one above
        `forced` is cut inside a block, which reads the weights again.
        """
        pieces, elements = [Cuboid.whole(step.ofm.shape)], step.ofm.shape.elements
        if not _may_be_cut(step):
            return pieces
        pair = 1 if step.operation.upscale is Upscale.NONE else 2
        for axis, unit, share in (
            (_ROWS, step.block.height, wanted),
            (_COLUMNS, step.block.width, wanted),
            (_CHANNELS, round_up(step.block.depth, BRICK), needed),
            (_CHANNELS, BRICK, needed),
            (_CHANNELS, _least_channels(step), needed),
            (_ROWS, pair, forced),
            (_COLUMNS, pair, forced),
        ):
            finer = [p for each in pieces for p in _divided(each, axis, unit, share * elements)]
            if len(finer) > len(pieces) and self._admits(step, axis, finer):
                pieces = finer
        return pieces

    def _admits(self, step: NpuStep, axis: int, pieces: Sequence[Cuboid]) -> bool:
        if (
            axis == _CHANNELS
            and step.weights
            and not self._buffers[step.weights[0].buffer].encoding
        ):
            return False  # a copy in SRAM has no room to grow
        if not all(_starts_at_a_pixel(step, each) for each in pieces):
            return False
        steps = [_narrowed(step, each) for each in pieces]
        if any(min(each.ifm.shape) < 1 for each in steps):
            return False  # its windows fall on padding alone
        npu = self._device.npu
        return unproven_steps(npu, steps).keys() <= unproven_steps(npu, [step]).keys()

    def step_for(self, step: NpuStep, cuboid: Cuboid) -> NpuStep:
        if cuboid.shape == step.ofm.shape:
            return step
        piece = _narrowed(step, cuboid)
        if not step.weights or cuboid.shape.depth == step.ofm.shape.depth:
            return piece
        key = step.weights[0].buffer, cuboid.start.depth, cuboid.stop.depth
        if key not in self._homes:
            self._homes[key] = self._encoded(*key)
        weights, scales = self._homes[key]
        return replace(piece, weights=weights, scales=scales)

    def _encoded(
        self, buffer: int, start: int, stop: int
    ) -> tuple[tuple[Span, ...], tuple[Span, ...]]:
        home = self._buffers[buffer]
        assert home.encoding
        part, first = self._graph.part_order[home.encoding.part], home.encoding.channel_start
        assert isinstance(part, EthosuPart) and part.task.filter
        encoding = replace(home.encoding, channel_start=first + start, channel_stop=first + stop)
        cut = first + start, first + stop, encoding.block_depth, encoding.dataflow
        layout = slice_layout(self._device, part.task.filter, part.task.operation, *cut)
        number = len(self._buffers)
        end = max(b.offset + b.size for b in self._buffers if b.memory is Memory.FLASH)
        place = {"offset": round_up(end, ALIGNMENT), "size": layout.size}
        self._buffers.append(replace(home, id=number, encoding=encoding, **place))
        return (
            tuple(Span(number, *extent) for extent in layout.weights),
            tuple(Span(number, *extent) for extent in layout.scales),
        )


def without_unread_weights(buffers: Sequence[Buffer], steps: Sequence[Step]) -> list[Buffer]:
    """Homes whose channels are now all read from slices become empty, and the flash closes up."""
    read = {span.buffer for s in steps if isinstance(s, NpuStep) for span in s.weights}
    read |= {step.source.buffer for step in steps if isinstance(step, DmaStep)}
    read |= {buffer.copy_of for buffer in buffers if buffer.copy_of is not None}
    unread = [b for b in buffers if b.encoding and b.id not in read]

    def moved(buffer: Buffer) -> Buffer:
        if buffer.memory is not Memory.FLASH:
            return buffer
        if buffer in unread:
            return replace(buffer, offset=0, size=0, tensor=None, encoding=None)
        gaps = (round_up(b.size, ALIGNMENT) for b in unread if b.offset < buffer.offset)
        return replace(buffer, offset=buffer.offset - sum(gaps))

    return list(map(moved, buffers))


def _may_be_cut(step: NpuStep) -> bool:
    is_plain = not (step.operation.kind in _UNCUT or step.operation.rearranges)
    return is_plain and all(m.tiles.width0 >= m.shape.width for m in (*step.inputs, step.ofm))


def _least_channels(step: NpuStep) -> int:
    """Bricks cannot be shared. Otherwise it is a channel for each of two cores."""
    cut = [step.ofm, *step.inputs[step.operation.kind in READS_ALL_CHANNELS :]]
    return 2 if step.weights and all(each.layout is Layout.NHWC for each in cut) else BRICK


def _divided(cuboid: Cuboid, axis: int, unit: int, most_elements: float) -> Iterator[Cuboid]:
    shape, start, stop = cuboid.shape, cuboid.start[axis], cuboid.stop[axis]
    if shape.elements <= most_elements:
        yield cuboid
        return
    units = ceil_div(shape[axis], unit)
    fitting = max(int(most_elements * shape[axis] / shape.elements / unit), 1)
    length = unit * ceil_div(units, ceil_div(units, fitting))  # as even as they can be
    for edges in pairwise([*range(start, stop, length), stop]):
        yield cuboid.along(axis, *edges)


def _starts_at_a_pixel(step: NpuStep, cuboid: Cuboid) -> bool:
    """And not between the two that upscaling makes of one."""
    window, (top, left, _, _) = step.operation.window, step.padding
    starts = (
        cuboid.start.height * window.stride_y - top,
        cuboid.start.width * window.stride_x - left,
    )
    return step.operation.upscale is Upscale.NONE or all(n <= 0 or n % 2 == 0 for n in starts)


def _narrowed(step: NpuStep, cuboid: Cuboid) -> NpuStep:
    """With the weights of the whole step."""

    def operand(feature_map: FeatureMap) -> FeatureMap:
        own = cuboid
        for axis, extent in enumerate(feature_map.shape):
            own = own.along(axis, 0, 1) if extent == 1 else own  # it is broadcast
        return _cropped(feature_map, own)

    if step.operation.kind in ELEMENTWISE:
        ifm, padding = operand(step.ifm), step.padding
    else:
        ifm, padding = _windowed(step, cuboid)
    assert step.origin
    return replace(
        step,
        ifm=ifm,
        ifm2=step.ifm2 and operand(step.ifm2),
        ofm=_cropped(step.ofm, cuboid),
        padding=padding,
        origin=Shape(*map(sum, zip(step.origin, cuboid.start, strict=True))),
        chain=tuple(
            replace(link, operand=link.operand and operand(link.operand)) for link in step.chain
        ),
    )


def _windowed(step: NpuStep, cuboid: Cuboid) -> tuple[FeatureMap, Padding]:
    window, factor = step.operation.window, 1 if step.operation.upscale is Upscale.NONE else 2
    read, pads = cuboid, list(step.padding)
    axes = (window.stride_y, window.span_y), (window.stride_x, window.span_x)
    for axis, (stride, span) in enumerate(axes):
        extent = step.ifm.shape[axis]
        low = cuboid.start[axis] * stride - pads[axis]
        high = (cuboid.stop[axis] - 1) * stride + span - pads[axis]
        pads[axis], stop = max(-low, 0), extent
        if cuboid.stop[axis] < step.ofm.shape[axis]:
            pads[axis + 2] = max(high - extent * factor, 0)
            stop = min(ceil_div(high, factor), extent)
        read = read.along(axis, max(low, 0) // factor, stop)
    if step.operation.kind in READS_ALL_CHANNELS:
        read = read.along(_CHANNELS, 0, step.ifm.shape.depth)
    return _cropped(step.ifm, read), Padding(*pads)


def _cropped(feature_map: FeatureMap, cuboid: Cuboid) -> FeatureMap:
    (y, x, c), shape, tiles = cuboid.start, cuboid.shape, feature_map.tiles
    across = x * feature_map.stride_x
    across += (c // BRICK if feature_map.layout is Layout.NHCWB16 else c) * feature_map.stride_c
    if y < tiles.height0:
        corner, upper = tiles.offsets[0] + y * feature_map.stride_y, tiles.height0 - y
    else:
        corner, upper = tiles.offsets[2] + (y - tiles.height0) * feature_map.stride_y, shape.height
    upper = min(upper, shape.height)
    below = tiles.offsets[2] + across if upper < shape.height else 0
    return replace(
        feature_map,
        shape=shape,
        tiles=Tiles(upper, upper, shape.width, (corner + across, 0, below, 0)),
    )
