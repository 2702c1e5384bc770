"""The bytes of a filter on the U55 and U65, and the filter in such bytes.

Arm's codec both orders and encodes the weights. Decoding states that order a second time.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np
from ethosu import mlw_codec
from numpy.typing import NDArray

from cascader.backends.weight_codec import expand
from cascader.device.datapath import DOT_PRODUCT, SUBKERNEL
from cascader.device.description import Npu
from cascader.device.job import Dataflow
from cascader.device.memory import ALIGNMENT, BRICK
from cascader.device.weights import SCALE_BYTES
from cascader.errors import VerificationError
from cascader.integers import ceil_div, round_up
from cascader.operators.npu import ELEMENT_BYTES, Filter, Kind, Operation, Traversal
from cascader.program.steps import NpuStep

_SCALE = np.dtype([("low", "<u4"), ("high", "i1"), ("multiplier", "<u4"), ("shift", "u1")])

_Dims = tuple[int, int, int, int]


class CoreOrder(NamedTuple):
    """A `WeightOrder`. Cores take output channels in turn, each with its own weights and scales."""

    cores: int
    micro_depth: int  # of the output
    depthwise: bool
    part_kernel: bool
    input_bits: int
    piece_height: int  # in taps
    piece_width: int

    @property
    def input_block_depth(self) -> int:
        return 16 if self.part_kernel or self.input_bits == 16 else 32

    def depth_key(self, shape: tuple[int, ...], channels: int, block_depth: int) -> int:
        _, height, width, inputs = shape
        # Output blocks matter only if each is visited more than once: per piece, or per input slab.
        slab = DOT_PRODUCT if self.part_kernel else self.input_block_depth
        one_pass = inputs <= slab and height <= self.piece_height and width <= self.piece_width
        whole_micro_blocks = block_depth % (self.micro_depth * self.cores) == 0
        if block_depth >= channels or (one_pass and whole_micro_blocks):
            return round_up(channels, BRICK)
        return block_depth

    def shares(self, channels: int) -> list[int]:
        return [len(range(core, channels, self.cores)) for core in range(min(self.cores, channels))]

    def encode(self, weights: NDArray[np.int16], block_depth: int) -> tuple[bytes, ...]:
        cores, micro_depth, *rest = self
        own = (weights[core::cores] for core in range(min(cores, len(weights))))
        encode, depth = mlw_codec.reorder_encode, block_depth // cores
        return tuple(bytes(encode(DOT_PRODUCT, micro_depth, each, depth, *rest)[0]) for each in own)

    def scale_lengths(self, channels: int) -> list[int]:
        return [round_up(count * SCALE_BYTES, ALIGNMENT) for count in self.shares(channels)]

    def encode_scales(self, filter: Filter, start: int, stop: int) -> list[bytes]:
        bias, multipliers, shifts = filter.bias, filter.multipliers, filter.shifts
        if ((bias + (1 << 39)) >> 40 | multipliers >> 32 | shifts >> 6).any():
            raise OverflowError("the NPU takes a bias of 40 bits and a multiplier of 32")
        records = np.rec.fromarrays([bias, bias >> 32, multipliers, shifts], dtype=_SCALE)
        return [
            records[start + core : stop : self.cores].tobytes().ljust(length, b"\0")
            for core, length in enumerate(self.scale_lengths(stop - start))
        ]

    def in_one_stream(self) -> "CoreOrder":
        return self._replace(cores=1)


@lru_cache(maxsize=1024)
def ordering(npu: Npu, operation: Operation, dataflow: Dataflow) -> CoreOrder:
    depthwise = operation.kind is Kind.DEPTHWISE
    return CoreOrder(
        npu.cores,
        micro_depth=min(npu.micro_blocks[0].depth, 8),
        depthwise=depthwise,
        part_kernel=dataflow.traversal is Traversal.PART_KERNEL and not depthwise,
        input_bits=8 * ELEMENT_BYTES[operation.ifm_dtype],
        piece_height=max(SUBKERNEL // operation.window.dilation_y, 1),
        piece_width=max(SUBKERNEL // operation.window.dilation_x, 1),
    )


def decode_filter(
    npu: Npu, step: NpuStep, weights: Sequence[bytes], scales: Sequence[bytes]
) -> Filter:
    """The filter for `step`'s output channels, given the contents of its spans, one per core."""
    order = ordering(npu, step.operation, step.dataflow)
    window, channels = step.operation.window, step.ofm.shape.depth
    shape = (channels, window.height, window.width, 1 if order.depthwise else step.ifm.shape.depth)
    cores = min(npu.cores, channels)
    if len(weights) < cores or len(scales) < cores:
        raise VerificationError("a core has output channels but no weights or scales")
    values, records = [], np.zeros(channels, _SCALE)
    for core, count in enumerate(order.shares(channels)):
        if len(scales[core]) < count * SCALE_BYTES:
            raise VerificationError(f"{len(scales[core])} bytes cannot hold {count} scales")
        records[core::cores] = np.frombuffer(scales[core], _SCALE, count)
        block_depth = ceil_div(step.block.depth, npu.cores)
        values.append(_decode(weights[core], order, (count, *shape[1:]), block_depth))
    turns = np.concatenate([np.arange(core, channels, cores) for core in range(cores)])
    return Filter(
        shape,
        np.concatenate(values)[np.argsort(turns)],
        bias=records["high"].astype(np.int64) << 32 | records["low"],
        multipliers=records["multiplier"].astype(np.int64),
        shifts=records["shift"].astype(np.int64) & 63,
    )


class _AdjacentWeights(NamedTuple):
    """Weights that are adjacent in the stream: one output block, input block and kernel piece."""

    box: tuple[slice, slice, slice, slice]  # in the OHWI filter
    nesting: tuple[int, ...]  # the padded extents in the stream, outermost first
    axes: tuple[int, ...]  # reorders those as: outputs, taps, inputs


def _pieces(order: CoreOrder, shape: _Dims, block_depth: int) -> Iterator[_AdjacentWeights]:
    outputs, height, width, inputs = shape
    micro, slab = order.micro_depth, order.input_block_depth
    steps = (block_depth, slab, order.piece_height, order.piece_width)
    extents = (outputs, inputs, height, width)
    for corner in product(*map(range, (0,) * 4, extents, steps)):
        o, i, y, x = (
            slice(start, min(start + step, extent))
            for start, step, extent in zip(corner, steps, extents, strict=True)
        )
        groups, taps = ceil_div(o.stop - o.start, micro), (y.stop - y.start) * (x.stop - x.start)
        box = (o, y, x, i)
        if order.depthwise:
            yield _AdjacentWeights(box, (groups, round_up(taps, 4), micro, 1, 1), (0, 2, 1, 3, 4))
        elif order.part_kernel:
            taps = round_up(taps, 32 // order.input_bits)
            slabs = ceil_div(i.stop - i.start, DOT_PRODUCT)
            yield _AdjacentWeights(box, (slabs, groups, taps, micro, DOT_PRODUCT), (1, 3, 2, 0, 4))
        else:
            slabs = slab // DOT_PRODUCT
            yield _AdjacentWeights(box, (groups, taps, slabs, micro, DOT_PRODUCT), (0, 3, 1, 2, 4))


def _decode(stream: bytes, order: CoreOrder, shape: _Dims, block_depth: int) -> NDArray[np.int16]:
    # No weight costs less than a bit in 64, which bounds the work on a corrupt shape.
    if math.prod(shape) > 64 * 8 * len(stream):
        raise VerificationError(f"{len(stream)} bytes cannot hold {math.prod(shape)} weights")
    pieces = list(_pieces(order, shape, block_depth))
    ends = np.cumsum([math.prod(piece.nesting) for piece in pieces])
    flat = expand(stream, most=int(ends[-1]))
    if len(flat) != ends[-1]:
        raise VerificationError(f"the stream holds {len(flat)} weights, and needs {ends[-1]}")
    weights = np.zeros(shape, np.int16)
    for piece, values in zip(pieces, np.split(flat, ends[:-1]), strict=True):
        nested = values.reshape(piece.nesting).transpose(piece.axes)
        padded = nested.reshape(nested.shape[0] * nested.shape[1], nested.shape[2], -1)
        outputs, height, width, inputs = weights[piece.box].shape
        used = padded[:outputs, : height * width, :inputs]
        weights[piece.box] = used.reshape(outputs, height, width, inputs)
    if np.count_nonzero(weights) != np.count_nonzero(flat):
        raise VerificationError("the encoded weights are corrupt: their padding is not zero")
    return weights
