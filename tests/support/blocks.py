"""Looks one block up in the table from which the planner chooses."""

from cascader.device.blocks import micro_blocks_for, widest_blocks
from cascader.device.memory import BRICK


def is_legal(npu, demand, block, ofm_depth):
    if block.depth < ofm_depth and block.depth % BRICK:
        return False
    if not all(0 < size <= most for size, most in zip(block, npu.max_block, strict=True)):
        return False
    return any(
        block.width <= widest_blocks(npu, demand, micro)[row - 1, column - 1]
        for micro in micro_blocks_for(npu, demand)
        if not any(size % unit for size, unit in zip(block, micro, strict=True))
        for row, column in [(block.height // micro.height, block.depth // micro.depth)]
    )
