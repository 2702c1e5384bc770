"""The insides of the U55 and U65: blocks share an array of banks, and taps go in fours."""

import sys
from typing import Any, NamedTuple

import numpy as np

from cascader.backends.u55.weights import ordering as ordering
from cascader.device.datapath import DOT_PRODUCT, ArrayUse, Demand
from cascader.device.description import Npu
from cascader.device.job import Dataflow, WeightFormat
from cascader.device.timing import SharedBanks
from cascader.integers import Ints, ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.operators.npu import (
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    Filter,
    Kind,
    Operation,
    Traversal,
)

DEPTH_GRANULE = 1
_TAPS = 4  # taken together, unless a convolution goes depth first
_DEPTHWISE_CHANNELS = 4  # a depthwise skips the empty half of a micro-block


class Partition(NamedTuple):
    """The banks at which the areas of one operation's blocks meet."""

    input_end: Any  # of the first input
    accumulator_start: Any
    fits: Any


def partition(
    npu: Npu, demand: Demand, height: Any, width: Any, depth: Any, one_row: bool = False
) -> Partition:
    """For one block or for arrays of them. Each area holds two, so that one can load ahead.

    With `one_row`, only the block's first row has accumulators.
    """
    storage, micro = npu.storage, npu.micro_blocks[0]
    assert isinstance(storage, SharedBanks)

    def banks(size_bytes: Any, granule: int) -> Any:
        return round_up(2 * ceil_div(size_bytes, storage.bank_bytes), granule)

    size, wide = demand.element_bytes, demand.wide_accumulators
    rows, columns = demand.input_block(height, width)
    channels = demand.input_depth or depth
    if demand.input_depth and size == 4:
        channels = round_up(channels, DOT_PRODUCT)
    pixels = round_up(rows, micro.height) * round_up(columns, micro.width)
    inputs = banks(pixels * round_up(channels * size, 8), storage.input_granule_banks[size == 4])
    start = storage.banks - storage.table_banks * (storage.table_is_reserved or demand.uses_table)
    if demand.kind not in ELEMENTWISE:
        sums = (1 if one_row else height) * width * (round_up(depth, 8) * (5 if wide else 4))
        start -= banks(sums, storage.accumulator_granule_banks[wide])
    first = storage.output_banks
    return Partition(first + inputs, start, first + inputs * demand.input_areas <= start)


def widest(npu: Npu, demand: Demand, micro: Shape, heights: Ints, depths: Ints) -> Ints:
    widths = np.arange(micro.width, npu.max_block.width + 1, micro.width)[:, None, None]
    fitting: Ints = partition(npu, demand, heights, widths, depths).fits.sum(axis=0)
    return fitting * micro.width


def choose_traversal(npu: Npu, operation: Operation, ifm_depth: int, sparse: bool) -> Traversal:
    size, window = ELEMENT_BYTES[operation.ifm_dtype], operation.window
    taps = window.height * window.width
    part_kernel = round_up(ifm_depth, DOT_PRODUCT) * round_up(taps, _TAPS // size)
    depth_first = round_up(ifm_depth, 32 // size) * taps
    return Traversal.PART_KERNEL if part_kernel <= depth_first else Traversal.DEPTH_FIRST


def input_slice(npu: Npu, element_bytes: int, dataflow: Dataflow) -> int:
    return 16 if dataflow.traversal is Traversal.PART_KERNEL or element_bytes == 2 else 32


def micro_blocks(npu: Npu, demand: Demand) -> tuple[Shape, ...]:
    return npu.micro_blocks


def kept_pixels(npu: Npu, demand: Demand, ifm_depth: int) -> int:
    """Any block's, if its channels fit the halves of the double buffer."""
    return sys.maxsize if ifm_depth <= 2 * (demand.input_depth or ifm_depth) else 0


def array_use(
    operation: Operation, pieces: list[int], depth: int, micro: Shape, sparse: bool
) -> ArrayUse:
    if operation.kind is Kind.DEPTHWISE:
        slots = sum(round_up(taps, _TAPS) for taps in pieces)
        return ArrayUse(slots, min(micro.depth, _DEPTHWISE_CHANNELS))
    if operation.kind not in READS_ALL_CHANNELS:
        return ArrayUse(sum(max(taps, _TAPS) for taps in pieces), micro.depth)
    group = _TAPS // ELEMENT_BYTES[operation.ifm_dtype]
    slots = sum(round_up(taps, group) for taps in pieces) * round_up(depth, DOT_PRODUCT)
    flat = micro.height == 2 and operation.kind is Kind.CONV and operation.window.height == 1
    return ArrayUse(slots, micro.depth, flat)


def other_formats(
    npu: Npu, filter: Filter, operation: Operation, standard: float
) -> tuple[WeightFormat, ...]:
    return ()
