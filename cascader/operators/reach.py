"""Which input positions a range of output positions reads, one axis at a time."""

from functools import partial
from typing import NamedTuple

import numpy as np

from cascader.integers import Ints, ceil_div
from cascader.operators.geometry import Padding, Shape
from cascader.operators.npu import (
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    Kind,
    Operation,
    Ratio,
    Sampling,
    Upscale,
)

_GREATEST_FACTOR = 32


class Reach(NamedTuple):
    """Output position p reads `span` positions of the upscaled input from `p * stride - padding`.

    A stride of 0 describes an axis that is broadcast or summed. Ranges are half-open.
    """

    extent: int  # of the input as stored
    stride: int = 1
    span: int = 1
    padding: int = 0
    upscale: int = 1

    def window(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """The positions under the windows of each range, padding and upscaling included."""
        _, stride, span, padding, _ = self
        return start * stride - padding, (stop - 1) * stride + span - padding

    def needed(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """The stored positions that each range reads."""
        low, high = self.window(start, stop)
        low, high = low // self.upscale, ceil_div(high, self.upscale)
        return np.maximum(low, 0), np.minimum(high, self.extent)

    def padded(self, start: Ints, stop: Ints) -> tuple[Ints, Ints]:
        """How far each range reaches before and after the input."""
        low, high = self.window(start, stop)
        return np.maximum(-low, 0), np.maximum(high - self.extent * self.upscale, 0)

    def size_for(self, outputs: int) -> int:
        """The stored positions under `outputs` neighbouring windows, away from the edges."""
        return ceil_div((outputs - 1) * self.stride + self.span, self.upscale)

    def following(self, output_axis: int) -> tuple[int, float, float, int]:
        """This reach as a row of a `Propagator`."""
        start, late = divmod(-self.padding, self.upscale)
        scale, spare = self.stride / self.upscale, (self.span - self.stride + late) / self.upscale
        return output_axis, scale, spare, start

    def mirrored(self, outputs: int) -> "Reach":
        """The same reach with both axes numbered from their far end."""
        last = (outputs - 1) * self.stride + self.span - self.padding
        return self._replace(padding=last - self.extent * self.upscale)


class Reaches(NamedTuple):
    """How an operation reads one of its inputs."""

    rows: Reach
    columns: Reach
    channels: Reach


def _resized(sampling: Sampling, ratio: Ratio, before: int, extent: int) -> Reach:
    """An enlargement by a whole factor has the same phase at each pixel. Any other runs whole."""
    factor, spare = divmod(ratio.outputs, ratio.inputs)
    first = -before + ratio.outputs // 2 * (sampling is Sampling.NEAREST)
    lead = factor * (first < 0)
    if spare or factor > _GREATEST_FACTOR or first >= ratio.inputs:
        return Reach(extent, 0, extent)
    return Reach(extent, 1, 1 + lead + factor * (sampling is Sampling.BILINEAR), lead, factor)


def reaches(
    operation: Operation, padding: Padding, read: Shape, written: Shape, operand: int = 0
) -> Reaches:
    rows, columns, channels = (Reach(extent, 0, extent) for extent in read)
    if operation.resampling:
        sampling, *ratios = operation.resampling
        rows, columns = map(partial(_resized, sampling), ratios, padding, read)
        return Reaches(rows, columns, Reach(read.depth))
    if operation.kind is Kind.MATMUL and operand:  # each row of the result has its own filters
        return Reaches(Reach(read.height) if read.height > 1 else rows, columns, channels)
    if operation.kind in ELEMENTWISE:
        pairs = zip(read, written, strict=True)
        return Reaches(*(Reach(have, stride=int(have >= need)) for have, need in pairs))
    window = operation.window
    upscale = 1 if operation.upscale is Upscale.NONE else 2
    summed = operation.kind in READS_ALL_CHANNELS
    return Reaches(
        Reach(read.height, window.stride_y, window.span_y, padding.top, upscale),
        Reach(read.width, window.stride_x, window.span_x, padding.left, upscale),
        channels if summed else Reach(read.depth),
    )
