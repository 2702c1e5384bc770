"""The insides of the U85: inputs and accumulators have a RAM each, and micro-blocks are chosen."""

import numpy as np

from cascader.backends.u55 import weights as u55_weights
from cascader.backends.u85 import weights
from cascader.backends.u85.sizes import size_of
from cascader.backends.u85.sparsity import is_sparse
from cascader.device.blocks import demand_of, usual_dataflow, widest_blocks
from cascader.device.datapath import ArrayUse, Demand, WeightOrder
from cascader.device.description import Npu
from cascader.device.job import Dataflow, WeightFormat
from cascader.device.memory import BRICK
from cascader.device.timing import SeparateRams
from cascader.integers import Ints, ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.operators.npu import (
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    Filter,
    Kind,
    Operation,
    Traversal,
)

DEPTH_GRANULE = BRICK
_TAPS = 5  # taken together, unless a convolution goes depth first; a last group costs at least two


def _rams(npu: Npu) -> SeparateRams:
    assert isinstance(npu.storage, SeparateRams)
    return npu.storage


def widest(npu: Npu, demand: Demand, micro: Shape, heights: Ints, depths: Ints) -> Ints:
    """Two copies of a block's input and of its accumulators must fit."""
    if demand.kind in ELEMENTWISE:
        return _widest_elementwise(npu, demand, micro, heights, depths)
    storage = _rams(npu)
    widths = np.arange(micro.width, npu.max_block.width + 1, micro.width)
    rows, columns = demand.input_block(heights, widths)
    # Here and below, adding `0 * array` spreads a figure over that array's axes.
    pixel_bytes = (demand.input_depth or depths) * demand.element_bytes + 0 * depths
    slab_bytes = ((demand.input_depth and demand.slab_depth) or depths) * demand.element_bytes
    unit = np.searchsorted([16, 32], slab_bytes + 0 * depths)
    unit_height, unit_width = np.array(storage.input_units)[unit].T
    column_bytes = round_up(rows, unit_height) * round_up(pixel_bytes, 16 << unit)
    room = storage.input_bytes // 2 // column_bytes // unit_width * unit_width
    column_bytes = heights * round_up(depths, BRICK) * (8 if demand.wide_accumulators else 4)
    most = storage.accumulator_bytes // 2 // column_bytes // micro.width
    fitting: Ints = np.minimum(np.searchsorted(columns, room, "right"), most)
    return fitting * micro.width


def _widest_elementwise(
    npu: Npu, demand: Demand, micro: Shape, heights: Ints, depths: Ints
) -> Ints:
    """It needs neither RAM. As in Vela, a row fits the output buffer, and what is broadcast a slot
    of the chaining buffer, or else the block is one micro-block.
    """
    size, (in_height, in_width, in_depth) = size_of(npu), demand.broadcast
    bricks = size.chaining_slot_bytes // (BRICK * demand.element_bytes)
    if in_depth:
        most = bricks // np.where(in_height or in_width, micro.height, heights) + 0 * depths
    elif in_height:
        most = bricks // (micro.height * ceil_div(depths, BRICK)) + 0 * heights
    else:
        most = size.output_buffer_bytes // (depths * demand.element_bytes) + 0 * heights
    is_least = (depths <= max(micro.depth, BRICK)) & (heights == micro.height)
    widths: Ints = np.clip(most // micro.width, is_least, npu.max_block.width // micro.width)
    return widths * micro.width


def choose_traversal(npu: Npu, operation: Operation, ifm_depth: int, sparse: bool) -> Traversal:
    deep = demand_of(npu, operation, ifm_depth, Dataflow(sparse=sparse))
    if not all(widest_blocks(npu, deep, each)[0, 1] for each in micro_blocks(npu, deep)):
        return Traversal.PART_KERNEL  # a large window over deep pixels does not fit
    taps, density = operation.window.height * operation.window.width, 1 + sparse
    groups, rest = divmod(taps, _TAPS * density)
    part_kernel = round_up(ifm_depth, BRICK) * (groups * _TAPS * density + max(rest, 2 * density))
    depth_first = round_up(ifm_depth, 64 * density) * taps
    return Traversal.PART_KERNEL if part_kernel <= depth_first else Traversal.DEPTH_FIRST


def input_slice(npu: Npu, element_bytes: int, dataflow: Dataflow) -> int:
    return weights.input_block_depth(npu, element_bytes, dataflow)


def micro_blocks(npu: Npu, demand: Demand) -> tuple[Shape, ...]:
    """Less those that were wrong on this board, if that leaves any."""
    usable = _suited(npu, demand)
    if not npu.wrong_combinations:
        return usable
    unit = "elementwise" if demand.kind in ELEMENTWISE else demand.kind
    work = f"{unit} of {8 * demand.element_bytes} bits in micro-blocks of"
    phrases = (f"{work} {'x'.join(map(str, each))} on {npu.macs_per_cycle} MACs" for each in usable)
    sound = (
        m for m, said in zip(usable, phrases, strict=True) if said not in npu.wrong_combinations
    )
    return tuple(sound) or usable


def _suited(npu: Npu, demand: Demand) -> tuple[Shape, ...]:
    if demand.kind in ELEMENTWISE:
        return npu.micro_blocks
    shallow = tuple(micro for micro in npu.micro_blocks if micro.depth < BRICK)
    one_brick = tuple(micro for micro in npu.micro_blocks if micro.depth == BRICK)
    if demand.kind is Kind.MATMUL and len(one_brick) < len(npu.micro_blocks):
        return tuple(micro for micro in npu.micro_blocks if micro not in one_brick)
    is_wide = demand.element_bytes > 1 and demand.kind is not Kind.RESCALE  # which loads no input
    if shallow and (demand.kind in READS_ALL_CHANNELS or is_wide):
        return shallow
    return npu.micro_blocks if demand.kind is Kind.CONV else one_brick


def kept_pixels(npu: Npu, demand: Demand, ifm_depth: int) -> int:
    return _rams(npu).input_bytes // round_up(ifm_depth * demand.element_bytes, BRICK)


def array_use(
    operation: Operation, pieces: list[int], depth: int, micro: Shape, sparse: bool
) -> ArrayUse:
    if operation.kind not in READS_ALL_CHANNELS:
        return ArrayUse(sum(pieces), micro.depth)
    group, least = _TAPS * (1 + sparse), 2 * (1 + sparse)
    filled = sum(taps + max(least - (taps % group or least), 0) for taps in pieces)
    return ArrayUse(filled * round_up(depth, BRICK), micro.depth)


def ordering(npu: Npu, operation: Operation, dataflow: Dataflow) -> WeightOrder:
    """A dataflow that states no micro-block has the U55's order, which no U85 can read."""
    if dataflow.micro_block is None:
        return u55_weights.ordering(npu, operation, dataflow)
    return weights.ordering(npu, operation, dataflow)


def other_formats(
    npu: Npu, filter: Filter, operation: Operation, standard: float
) -> tuple[WeightFormat, ...]:
    """Vela was never seen to use both at once, so neither do we."""
    assert filter.weights is not None
    if operation.kind is not Kind.CONV:
        return ()
    formats = [WeightFormat(standard, sparse=True)] if is_sparse(filter.weights) else []
    order = weights.ordering(npu, operation, usual_dataflow(npu, operation, filter.shape[3]))
    if size := order.fast_bytes(filter.weights):
        formats.append(WeightFormat(size / filter.shape[0], fast=True))
    wrong = {clause for each in npu.wrong_combinations for clause in each.split(", ")}
    return tuple(
        each for each in formats if ("fast weights" if each.fast else "sparse") not in wrong
    )
