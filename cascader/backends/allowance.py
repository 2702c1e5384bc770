"""The block dependency that Vela would give a pair of kernels.

`block_dependency` finds what is safe if the hardware works as we believe. Vela often allows less,
and nobody outside Arm knows which of its cautions silicon needs, so we go no further than it does.

| The kernel reads the result before it | Regor | The older core, which has no U85 |
|---|---|---|
| Broadcast, or after it was transposed or reversed | 0 | 0 |
| In another shape | 0 | By addresses |
| As both operands | As for one | 0 |
| At most | The blocks before, and its own jobs | The NPU's limit |
| A job's input starts | Where the last one's ended | At its block's first tap |
"""

import math
from collections.abc import Iterator
from itertools import islice, product

from cascader.backends.block_dependency import Box, block_count, blocks_of, clear_run
from cascader.backends.footprints import whole
from cascader.device.blocks import demand_of
from cascader.device.description import Npu
from cascader.device.memory import BRICK, Layout
from cascader.integers import round_up
from cascader.operators.geometry import POINT, Shape, Window
from cascader.operators.npu import ELEMENT_BYTES, ELEMENTWISE, Kind
from cascader.program.steps import FeatureMap, NpuStep

Distances = dict[int, int]  # by input: how far its buffer starts after the one that was written

_OLDER_SLAB_BYTES = 32


def allowance(npu: Npu, before: NpuStep, step: NpuStep, distances: Distances) -> int:
    """The most that either of Vela's cores allows. `distances` has the inputs that overlap."""
    if before.operation.rearranges or any(is_broadcast(step, operand) for operand in distances):
        return 0
    most = npu.max_block_dependency
    newer = min((_by_regor(npu, before, step, *each) for each in distances.items()), default=most)
    if newer == most or not npu.traits.has_older_compiler:
        return newer
    return max(newer, _by_older_core(npu, before, step, distances))


def is_broadcast(step: NpuStep, operand: int) -> bool:
    return _is_elementwise(step, operand) and step.inputs[operand].shape != step.computed


def is_reshaped(written: FeatureMap, read: FeatureMap) -> bool:
    """Whether they cannot both be parts of one map, counting those that skip rows or columns."""
    if (written.layout, _channel_pitch(written)) != (read.layout, _channel_pitch(read)):
        return True
    maps = written, read
    # A pitch is 0 if neither map moves along that axis.
    row_pitch = math.gcd(*(each.stride_y for each in maps if each.shape.height > 1))
    pixel_pitch = math.gcd(*(each.stride_x for each in maps if each.shape.width > 1))
    if read.layout is Layout.NHCWB16:
        pitches = {each.stride_c for each in maps if each.shape.depth > BRICK}
        if len(pitches) > 1 or any(n < _tile_width(m) * m.stride_x for n in pitches for m in maps):
            return True
    elif any(0 < pixel_pitch < each.shape.depth * each.stride_c for each in maps):
        return True
    return any(0 < row_pitch < _row_bytes(each) for each in maps)


def _channel_pitch(box: FeatureMap) -> int:
    return box.stride_x if box.layout is Layout.NHCWB16 else box.stride_c


def _tile_width(box: FeatureMap) -> int:
    """Vela repeats an edge by laying one tile over another."""
    left = min(box.tiles.width0, box.shape.width)
    return max(left, box.shape.width - left)


def _row_bytes(box: FeatureMap) -> int:
    width, depth = _tile_width(box), box.shape.depth
    if box.layout is Layout.NHCWB16:
        return (depth - 1) // BRICK * box.stride_c + width * box.stride_x
    return (width - 1) * box.stride_x + depth * box.stride_c


def _is_elementwise(step: NpuStep, operand: int) -> bool:
    """Whether an elementwise operation, perhaps in the step's chain, takes this input."""
    return step.operation.kind in ELEMENTWISE or operand > bool(step.ifm2)


def _by_regor(npu: Npu, before: NpuStep, step: NpuStep, operand: int, distance: int) -> int:
    read = step.inputs[operand]
    if is_reshaped(before.ofm, read):
        return 0
    window, depth = POINT, step.block.depth
    if not _is_elementwise(step, operand):
        demand = demand_of(npu, step.operation, step.ifm.shape.depth, step.dataflow)
        window, depth = step.operation.window, demand.slab_depth if demand.input_depth else depth
    size = _input_of(step.block, window, depth)
    rows, columns, channels = (
        [(start, min(start + each, extent)) for start in range(0, extent, each)]
        for extent, each in zip(read.shape, size, strict=True)
    )
    jobs = list(islice(product(rows, columns, channels), npu.max_block_dependency))
    return clear_run(before, read, jobs, distance, min(len(jobs), block_count(before)))


def _by_older_core(npu: Npu, before: NpuStep, step: NpuStep, distances: Distances) -> int:
    most = npu.max_block_dependency
    shared = [each for each in distances.items() if _share_a_range(before.ofm, step, *each)]
    if len(shared) != 1:
        return 0 if shared else most
    [(operand, distance)] = shared
    read = step.inputs[operand]
    jobs = islice(_older_jobs(npu, step, read.shape), most)
    return clear_run(before, read, jobs, distance, most)


def _share_a_range(written: FeatureMap, step: NpuStep, operand: int, distance: int) -> bool:
    return any(
        read.start + distance < tile.stop and tile.start < read.stop + distance
        for tile, read in product(whole(written), whole(step.inputs[operand]))
    )


def _older_jobs(npu: Npu, step: NpuStep, shape: Shape) -> Iterator[Box]:
    operation, micro = step.operation, npu.micro_blocks[0]
    window, slab = operation.window, shape.depth
    if operation.kind is Kind.CONV:
        slab = _OLDER_SLAB_BYTES // ELEMENT_BYTES[operation.ifm_dtype]
    height, width, _ = _input_of(step.block, window, slab)
    height -= max(window.span_y - npu.max_block.height, 0)
    width -= max(window.span_x - npu.max_block.width, 0)
    height, width = round_up(height, micro.height), round_up(width, micro.width)
    for (top, _), (left, _), _ in blocks_of(step):
        # It takes the right padding for the top one.
        y = max(top * window.stride_y - step.padding.right, 0)
        x = max(left * window.stride_x - step.padding.left, 0)
        rows, columns = (y, min(y + height, shape.height)), (x, min(x + width, shape.width))
        for first in range(0, shape.depth, slab):
            yield rows, columns, (first, min(first + slab, shape.depth))


def _input_of(block: Shape, window: Window, depth: int) -> Shape:
    return Shape(
        (block.height - 1) * window.stride_y + window.span_y,
        (block.width - 1) * window.stride_x + window.span_x,
        depth,
    )
