"""What limits a step, and what it reads of an operand."""

import math
from enum import StrEnum

from cascader.integers import ceil_div
from cascader.program.steps import FeatureMap, NpuStep


class Bound(StrEnum):
    """What limits a step's speed."""

    MACS = "MACs"
    DECODER = "weight decoding"
    OUTPUT = "output rate"
    SRAM = "SRAM"
    FLASH = "flash"
    DRAM = "DRAM"
    OVERHEAD = "step overhead"
    COMMANDS = "command fetch"
    DMA = "waiting for DMA"
    CPU = "CPU"


def operand_elements(step: NpuStep, operand: FeatureMap) -> int:
    """How many it reads of an elementwise operand. Each block reads anew what is broadcast."""
    axes = zip(operand.shape, step.computed, step.block, strict=True)
    return math.prod(own if own > 1 else ceil_div(full, block) for own, full, block in axes)
