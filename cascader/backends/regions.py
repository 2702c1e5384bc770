"""Where the NPU's addresses point. A region is one of the base addresses that the driver sets."""

from collections.abc import Callable

from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.program.steps import Buffer, FeatureMap

CONSTANT_REGION = 0
ARENA_REGION = 1
FAST_REGION = 2  # the driver points it at dedicated SRAM
FIRST_TENSOR_REGION = 3
INPUT_REGION, OUTPUT_REGION = 3, 4  # where a call's operands are packed
REGIONS = 8
INTERNAL = 1 << 8 | 3  # in a DMA's region register: the NPU's own memory

# Given a region and an address in it: the buffer there, and what to add to reach its offsets.
Locate = Callable[[int, int], tuple[int, int]]
Stretch = tuple[int, int, int]  # a region, an address and a length


def region_of(device: Device, buffer: Buffer) -> int | None:
    """None for a tensor held apart from the arena: it is a region of its own."""
    if buffer.memory is Memory.IO:
        return None
    if buffer.memory is Memory.FLASH:
        return CONSTANT_REGION
    return ARENA_REGION if buffer.memory is device.arena else FAST_REGION


def tile_registers(feature_map: FeatureMap, base: int) -> tuple[int, ...]:
    """Two heights, a width and four addresses. Those of unused tiles stay 0, and cost nothing."""
    height0, height1, width0, offsets = feature_map.tiles
    height, width, _ = feature_map.shape
    below = base + offsets[2] if height > height0 else 0
    if width <= width0:
        return height0, height0, width0, base + offsets[0], 0, below, 0
    corner = base + offsets[3] if height > height1 else 0
    return height0, height1, width0, base + offsets[0], base + offsets[1], below, corner
