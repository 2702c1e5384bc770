"""How far a kernel may run into the one before it.

The NPU visits output blocks depth first, then across, then down. It loads each block's input in
one job, or when it sums over channels in one job per slab of them. A block dependency of n lets
job j start while the last n - j blocks of the kernel before are still unwritten:

    kernel before   ... 2 1 0 |            counted back from its last block
    this kernel               | 0 1 2 ...  job j may not read block b if j + b < n

Only reads after writes matter, since loads and stores each stay in order.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from cascader.backends.footprints import Interval, Patch, meet, patches
from cascader.device.blocks import demand_of
from cascader.device.description import Npu
from cascader.integers import ceil_div
from cascader.operators.npu import Kind, Operation
from cascader.operators.reach import Reach, reaches
from cascader.program.steps import FeatureMap, NpuStep

Box = tuple[Interval, Interval, Interval]  # rows, columns and channels

_ELEMENTWISE = Operation(Kind.ADD, "int8", "int8")


def block_dependency(npu: Npu, before: NpuStep, step: NpuStep, operand: int, distance: int) -> int:
    """The most that is safe for an input whose buffer is `distance` after the one written."""
    is_filter = step.operation.kind is Kind.MATMUL and operand == 1
    if before.operation.rearranges or step.operation.resampling or is_filter:
        return 0  # these do not write, or read, in the order of their blocks
    most = npu.max_block_dependency
    return clear_run(before, step.inputs[operand], _jobs(npu, step, operand), distance, most)


def clear_run(
    before: NpuStep, read: FeatureMap, jobs: Iterable[Box], distance: int, most: int
) -> int:
    """The largest dependency up to `most` with which none of `jobs` reads an unwritten block."""
    blocks: list[list[Patch]] = []
    count = block_count(before)
    for job, box in enumerate(jobs):
        loaded = patches(read, *box)
        for back in range(min(most - job, count)):
            if back == len(blocks):
                blocks.append(patches(before.ofm, *_block(before, count - 1 - back)))
            if meet(blocks[back], loaded, distance):
                most = job + back
                break
        if most <= job + 1:
            break
    return most


def block_count(step: NpuStep) -> int:
    (height, width, depth), block = step.computed, step.block
    rows, columns = ceil_div(height, block.height), ceil_div(width, block.width)
    return rows * columns * ceil_div(depth, block.depth)


def blocks_of(step: NpuStep) -> Iterator[Box]:
    return (_block(step, index) for index in range(block_count(step)))


def _block(step: NpuStep, index: int) -> Box:
    (height, width, depth), block = step.computed, step.block
    index, c = divmod(index, ceil_div(depth, block.depth))
    y, x = divmod(index, ceil_div(width, block.width))
    return (
        (y * block.height, min((y + 1) * block.height, height)),
        (x * block.width, min((x + 1) * block.width, width)),
        (c * block.depth, min((c + 1) * block.depth, depth)),
    )


def _jobs(npu: Npu, step: NpuStep, operand: int) -> Iterator[Box]:
    """What each reads of one input. Any but the first is read like an elementwise operand."""
    operation, shape, depth = step.operation, step.inputs[operand].shape, step.ifm.shape.depth
    reader = _ELEMENTWISE if operand else operation
    down, across, deep = reaches(reader, step.padding, shape, step.computed)
    slab = demand_of(npu, operation, depth, step.dataflow).input_depth
    if slab and not npu.traits.reloads_input:
        step = replace(step, block=step.block._replace(depth=step.computed.depth))
    for rows, columns, channels in blocks_of(step):
        window = _stored(down, *rows), _stored(across, *columns)
        for first in range(0, depth, slab or depth):
            yield (
                *window,
                (first, min(first + slab, depth))
                if slab and not operand
                else _stored(deep, *channels),
            )


def _stored(reach: Reach, start: Any, stop: Any) -> Interval:
    low, high = reach.needed(start, stop)
    return int(low), int(high)
