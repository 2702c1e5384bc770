"""Bilinear enlargement of 8 bits by a power of two, in steps that a cascade can pass through.

The hardware's doubling and a 2x2 average put a sample midway between each two. In 16 bits that
rounds nothing, so it can be repeated, and only the last step rounds, as TFLite does. An average
leaves its padding out, which is the same as repeating the edge.
"""

from typing import NamedTuple

from cascader.legalize.building.builder import Builder
from cascader.legalize.building.fixed_point import reciprocal
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules import pooling, windows
from cascader.operators.geometry import NO_PADDING, POINT, Padding, Window
from cascader.operators.layers import Resize
from cascader.operators.npu import Kind, Scale, Upscale

_SPARE_BITS = 8
_SQUARE = Window(2, 2)


class _Average(NamedTuple):
    upscale: Upscale = Upscale.NEAREST
    window: Window = _SQUARE
    padding: Padding = NO_PADDING

    def extent(self, inputs: int) -> int:
        doubled = inputs * (1 if self.upscale is Upscale.NONE else 2)
        return doubled + self.padding.top + self.padding.bottom - self.window.height + 1


def doublings(layer: Resize, source: Strided, result: Strided) -> int:
    """How often `by_midpoints` would double the image, or 0 if it cannot do this resize."""
    sizes = list(zip(source.shape[:2], result.shape[:2], strict=True))
    ends = int(layer.align_corners)
    if not layer.bilinear or source.tensor.element_bytes > 1 or max(result.shape) >= MAX_EXTENT:
        return 0
    if min(source.shape[:2]) < 2 or (layer.align_corners and layer.half_pixel_centers):
        return 0
    # Each doubling takes two bits. With aligned corners, those of the last stay in the accumulator.
    counts = range(1, _SPARE_BITS // 2 + ends + 1)
    return next((c for c in counts if all(n - ends == (m - ends) << c for m, n in sizes)), 0)


def by_midpoints(builder: Builder, layer: Resize, source: Strided, result: Strided) -> None:
    *averages, last = _averages(layer, doublings(layer, source, result))
    centre = 128 if source.dtype == "uint8" else 0
    widen = pooling.pool(Kind.AVERAGE_POOL, source.dtype, Scale(1 << _SPARE_BITS))
    operation = widen.but(ofm_dtype="int16", ifm_zero_point=centre)
    for average in averages:
        if source.dtype == "int16":
            quarter = None if any(average.padding) else Scale(1, 2)
            operation = pooling.pool(Kind.AVERAGE_POOL, "int16", quarter)
        shape = (*map(average.extent, source.shape[:2]), source.shape[2])
        finer = builder.temporary("midpoints", shape, "int16")
        windows.emit(builder, operation.but(upscale=average.upscale), source, finer, *average[1:])
        source = finer
    divisor = last.window.height * last.window.width << _SPARE_BITS
    # Halves go away from zero, which for uint8 is up.
    scale = Scale(1, divisor.bit_length() - 1) if centre else reciprocal(divisor)
    narrow = pooling.pool(Kind.AVERAGE_POOL, "int16", scale).but(
        ofm_dtype=result.dtype, ofm_zero_point=centre, upscale=last.upscale
    )
    windows.emit(builder, narrow, source, result, last.window)


def _averages(layer: Resize, count: int) -> list[_Average]:
    """The first widens and the last narrows. One with padding can do neither."""
    copy = _Average(Upscale.NONE, POINT)
    if layer.align_corners:
        return [copy, *[_Average()] * count]
    if not layer.half_pixel_centers:
        return [copy, *[_Average(padding=Padding(0, 0, 1, 1))] * count, copy]
    # Samples are made at the corners of the result's pixels, whose centres lie midway between.
    corners = [_Average(window=POINT), _Average(Upscale.NONE, padding=Padding(1, 1, 1, 1))]
    return [*corners, *[_Average()] * (count - 1), _Average(Upscale.NONE)]
