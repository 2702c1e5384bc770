"""The address spaces and layouts of a program."""

from enum import StrEnum, auto

BRICK = 16  # channels in one brick of NHCWB16
ALIGNMENT = 16  # bytes; of bricks, weights and DMA transfers
CACHE_LINE_BYTES = 32  # of the data cache of every Cortex-M that has one


class Memory(StrEnum):
    """An address space, named by its role. The device says which physical memory backs it."""

    SRAM = auto()  # the arena, or with dedicated SRAM the NPU's own store
    FLASH = auto()  # the read-only home of constants and commands
    DRAM = auto()  # the arena when SRAM is dedicated
    IO = auto()  # the model's inputs and outputs, when they are held apart
    STREAM = auto()  # the far side of a callback for rows, which takes no memory


class Layout(StrEnum):
    NHWC = "NHWC"
    NHCWB16 = "NHCWB16"
