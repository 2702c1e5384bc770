"""The order in which a U85 consumes a filter, and the bytes of its weights and scales.

`DecoderOrder.arranged` is the one description of that order. Given weights it yields what is
encoded; given their indices it says where each decoded weight belongs. Outermost first:

    blocks of output channels
    blocks of input channels, upwards for one output block and downwards for the next
    pieces of the kernel, by column and then by row
    slabs of input channels
    micro-blocks of output channels
    taps, by phase of the stride, row by row, every second row backwards
    runs across the slab
    the stream's channels: the streams take four each in turn
    the inputs of a run
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from ethosu import mlw_codec
from numpy.typing import NDArray

from cascader.backends.u85 import fast_codec
from cascader.backends.u85.sizes import size_of
from cascader.backends.u85.sparsity import is_sparse
from cascader.backends.weight_codec import expand
from cascader.device.datapath import DOT_PRODUCT, SUBKERNEL
from cascader.device.description import Npu
from cascader.device.job import Dataflow
from cascader.device.memory import BRICK
from cascader.device.weights import SCALE_BYTES
from cascader.errors import VerificationError
from cascader.integers import ceil_div, round_up
from cascader.operators.geometry import Window
from cascader.operators.npu import ELEMENT_BYTES, WEIGHTED, Filter, Kind, Operation, Traversal
from cascader.program.steps import NpuStep

_INTERLEAVE = 4  # neighbouring output channels that go to one stream
_SCALE = np.dtype([("word", "<i8"), ("shift", "<u2")])


class DecoderOrder(NamedTuple):
    """A `WeightOrder`. Each weight decoder has a stream, and all share one of scales."""

    streams: int
    micro_depth: int
    input_block_depth: int
    slab_depth: int
    run_depth: int
    group_taps: int  # zeros fill up the last group of each piece
    spare_taps: int  # zeros after every group
    window: Window  # with a stride only where the taps go by its phases
    scale_bits: tuple[int, int]  # of the bias and then the multiplier, which share a word
    sparse: bool
    fast: bool

    def arranged(self, filter: NDArray[Any], block_depth: int) -> NDArray[Any]:
        """An OHWI array as one row for each stream, with zeros wherever the NPU takes padding."""
        outputs, height, width, inputs = filter.shape
        micro, slab, run = self.micro_depth, self.slab_depth, self.run_depth
        padded = np.zeros(
            (round_up(outputs, micro), height * width + 1, round_up(inputs, slab)), filter.dtype
        )
        padded[:outputs, :-1, :inputs] = filter.reshape(outputs, -1, inputs)
        channels = (len(padded) // micro, -1, self.streams, _INTERLEAVE)
        depths = (padded.shape[2] // slab, slab // run, run)
        # By stream, slab, micro-block, tap and run, and then the channels and inputs of that run.
        pieces = [
            padded[:, taps].reshape(*channels, len(taps), *depths).transpose(2, 5, 0, 4, 6, 1, 3, 7)
            for taps in self._taps()
        ]
        slabs, micro_blocks = self.input_block_depth // slab, ceil_div(block_depth, micro)
        first_slabs = range(0, depths[0], slabs)
        rows = np.concatenate(
            [
                piece[:, s : s + slabs, m : m + micro_blocks].reshape(self.streams, -1)
                for turn, m in enumerate(range(0, channels[0], micro_blocks))
                for s in first_slabs[:: -1 if turn % 2 else 1]
                for piece in pieces
            ],
            axis=1,
        )
        if not self.fast:
            return rows
        group = self.group_taps * slab * micro // self.streams
        return rows.reshape(self.streams, -1, group).swapaxes(0, 1).reshape(1, -1)

    def _taps(self) -> Iterator[list[int]]:
        """For each piece of the kernel, the indices of its taps; -1 is a tap of zeros."""
        window, group, filled = self.window, self.group_taps, self.group_taps + self.spare_taps
        rows, columns = SUBKERNEL // window.dilation_y, SUBKERNEL // window.dilation_x
        for left, top in product(range(0, window.width, columns), range(0, window.height, rows)):
            ys, xs = range(window.height)[top:][:rows], range(window.width)[left:][:columns]
            taps = [
                y * window.width + x
                for phase_y, phase_x in product(range(window.stride_y), range(window.stride_x))
                for turn, y in enumerate(ys[phase_y :: window.stride_y])
                for x in xs[phase_x :: window.stride_x][:: -1 if turn % 2 else 1]
            ]
            groups = [taps[first : first + group] for first in range(0, len(taps), group)]
            yield [tap for each in groups for tap in each + [-1] * (filled - len(each))]

    def depth_key(self, shape: tuple[int, ...], channels: int, block_depth: int) -> int:
        # Output blocks matter only if each is visited more than once: per piece, or per slab.
        window = self.window
        one_pass = shape[3] <= self.slab_depth and max(window.span_y, window.span_x) <= SUBKERNEL
        whole = round_up(channels, max(BRICK, self.micro_depth))
        return whole if one_pass or block_depth >= channels else block_depth

    def shares(self, channels: int) -> list[int]:
        streams = 1 if self.fast else self.streams
        owners = np.arange(channels) // _INTERLEAVE % streams
        return list(map(int, np.bincount(owners, minlength=streams)))

    def encode(self, weights: NDArray[np.int16], block_depth: int) -> tuple[bytes, ...]:
        if self.sparse and not is_sparse(weights):
            raise OverflowError("its weights are marked as sparse, and are not")
        rows = self.arranged(weights, block_depth)
        if self.fast:
            return (fast_codec.pack(rows[0], palette=not self.sparse),)
        return tuple(bytes(mlw_codec.encode(row.tolist())) for row in rows)

    def fast_bytes(self, weights: NDArray[np.int16]) -> int | None:
        """The size that they would have in the fast format, if they can take it."""
        bits = fast_codec.bits_per_weight(
            fast_codec.distinct(weights, with_zero=True), palette=True
        )
        outputs, *_, inputs = weights.shape
        plane = round_up(outputs, self.micro_depth) * round_up(inputs, self.slab_depth)
        return bits and fast_codec.HEADER_BYTES + plane * sum(map(len, self._taps())) * bits // 8

    def scale_lengths(self, channels: int) -> list[int]:
        return [round_up(channels, max(BRICK, self.micro_depth)) * SCALE_BYTES]

    def encode_scales(self, filter: Filter, start: int, stop: int) -> list[bytes]:
        bias_bits, multiplier_bits = self.scale_bits
        bias, multipliers, shifts = (
            column[start:stop] for column in (filter.bias, filter.multipliers, filter.shifts)
        )
        if ((bias + (1 << bias_bits - 1)) >> bias_bits | multipliers >> multiplier_bits).any():
            raise OverflowError(
                f"a scale holds {bias_bits} bits of bias and {multiplier_bits} of multiplier"
            )
        records = np.zeros(self.scale_lengths(stop - start)[0] // SCALE_BYTES, _SCALE)
        records["word"][: len(bias)] = bias % (1 << bias_bits) | multipliers << bias_bits
        records["shift"][: len(bias)] = shifts
        return [records.tobytes()]

    def in_one_stream(self) -> "DecoderOrder":
        return self._replace(streams=1)


@lru_cache(maxsize=1024)
def ordering(npu: Npu, operation: Operation, dataflow: Dataflow) -> DecoderOrder:
    traversal, micro, sparse, fast = dataflow
    assert micro is not None
    size, window = size_of(npu), operation.window
    narrow = ELEMENT_BYTES[operation.ifm_dtype] == 1
    run = DOT_PRODUCT * (1 + sparse)
    if operation.kind is Kind.DEPTHWISE:
        nesting = 1, 1, 1, 10, size.depthwise_spare_taps[not narrow]
    elif traversal is Traversal.PART_KERNEL:
        nesting = 16, 16 if narrow or sparse else 8, run, 5 if narrow and not sparse else 10, 0
    else:
        depth = input_block_depth(npu, 2 - narrow, dataflow)
        nesting = depth, depth, run, 1, 0
        window = Window(window.height, window.width, 1, 1, window.dilation_y, window.dilation_x)
    bits = npu.traits.scale_bits[operation.accumulator_bits > 32]
    return DecoderOrder(size.weight_streams, micro.depth, *nesting, window, bits, sparse, fast)


def input_block_depth(npu: Npu, element_bytes: int, dataflow: Dataflow) -> int:
    """The most channels that a sum over channels loads at a time."""
    if dataflow.traversal is Traversal.PART_KERNEL:
        return 16
    if dataflow.sparse:
        return 128 // element_bytes
    is_deep = dataflow.micro_block and dataflow.micro_block.depth == BRICK
    return 32 if element_bytes == 4 or (is_deep and npu.macs_per_cycle <= 256) else 64


def decode_filter(
    npu: Npu, step: NpuStep, weights: Sequence[bytes], scales: Sequence[bytes]
) -> Filter:
    """The filter for `step`'s output channels, given the contents of its spans."""
    order, window = ordering(npu, step.operation, step.dataflow), step.operation.window
    depthwise, channels = step.operation.kind is Kind.DEPTHWISE, step.computed.depth
    if step.operation.kind not in WEIGHTED:  # a pool may have a scale for each channel
        ones = np.ones((channels, 1, 1, 1), np.int16)
        return Filter((channels, 1, 1, 1), ones, *_decode_scales(order, scales, channels))
    if depthwise and (step.sparse or step.fast_weights):
        raise VerificationError("a depthwise convolution has fast or sparse weights")
    shape = (channels, window.height, window.width, 1 if depthwise else step.ifm.shape.depth)
    values = _decode_weights(order, weights, shape, step.block.depth)
    if step.sparse and not is_sparse(values):
        raise VerificationError("the weights are marked as sparse, and are not")
    return Filter(shape, values, *_decode_scales(order, scales, channels))


def _decode_weights(
    order: DecoderOrder, streams: Sequence[bytes], shape: tuple[int, ...], block_depth: int
) -> NDArray[np.int16]:
    count, size = math.prod(shape), sum(map(len, streams))
    # No weight costs less than a bit in 64, which bounds the work on a corrupt shape.
    if count > 64 * 8 * size:
        raise VerificationError(f"{size} bytes cannot hold {count} weights")
    places = order.arranged(np.arange(1, count + 1, dtype=np.int32).reshape(shape), block_depth)
    if len(streams) != len(places):
        raise VerificationError(f"there are {len(streams)} weight streams, not {len(places)}")
    weights = np.zeros(count + 1, np.int16)
    for stream, place in zip(streams, places, strict=True):
        flat = (fast_codec.unpack if order.fast else expand)(stream, len(place))
        if len(flat) != len(place):
            raise VerificationError(f"the stream holds {len(flat)} weights, and needs {len(place)}")
        if flat[place == 0].any():
            raise VerificationError("the encoded weights are corrupt: their padding is not zero")
        weights[place] = flat
    return weights[1:].reshape(shape)


def _decode_scales(
    order: DecoderOrder, streams: Sequence[bytes], channels: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """The biases, multipliers and shifts."""
    if len(streams) != 1 or len(streams[0]) < order.scale_lengths(channels)[0]:
        raise VerificationError(f"{sum(map(len, streams))} bytes cannot hold {channels} scales")
    bias_bits, multiplier_bits = order.scale_bits
    records = np.frombuffer(streams[0], _SCALE, channels)
    words, shifts = records["word"], records["shift"].astype(np.int64)
    multipliers, spare_bits = words >> bias_bits, 64 - bias_bits
    if (multipliers >> multiplier_bits).any() or (shifts >> 6).any():
        raise VerificationError("the scales are corrupt: their spare bits are not zero")
    return words << spare_bits >> spare_bits, multipliers, shifts
