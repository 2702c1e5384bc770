"""Rough cycles, by which a rewrite is made only where it pays.

They are not the cycle model's on purpose. A stored plan must find the same graph again, so these
formulas stay as they are when the cycle model improves.
"""

from cascader.device.description import Npu
from cascader.integers import round_up

BURST_CYCLES = 8  # for which one write takes the SRAM port, however short it is
OPERATION_CYCLES = 250  # to fetch, start and drain one more
_OUTPUT_MACS = 64  # the output unit finishes an element in the time of so many MACs
_DEPTH_FIRST_LANES = 32
_PIECE = 8  # taps along each axis that the hardware takes at once


def output_lanes(npu: Npu) -> int:
    """Channels that are finished together, however few there are."""
    return min(block.depth for block in npu.micro_blocks) * npu.cores


def pixel_cycles(npu: Npu, depth: int, macs: int = 0) -> float:
    """For one pixel of `depth` results, each of which takes the array for `macs`."""
    return round_up(depth, output_lanes(npu)) * max(macs, _OUTPUT_MACS) / npu.macs_per_cycle


def filter_cycles(npu: Npu, shape: tuple[int, int, int, int], element_bytes: int) -> float:
    """For one pixel of a convolution with OHWI weights of this shape."""
    outputs, height, width, inputs = shape
    rows, columns = ([min(_PIECE, n - at) for at in range(0, n, _PIECE)] for n in (height, width))
    taps = sum(round_up(m * n, npu.traits.taps_at_once) for m in rows for n in columns)
    macs = min(
        taps * round_up(inputs, npu.traits.input_lanes),
        height * width * round_up(inputs, _DEPTH_FIRST_LANES),
    )
    return pixel_cycles(npu, outputs, macs * element_bytes)
