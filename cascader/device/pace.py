"""How closely one kernel follows another. The timeline and the search's estimates both ask here.

The formulas take numbers or arrays alike.
"""

from typing import NamedTuple

from cascader.device.transfers import Amount


class Wake(NamedTuple):
    """When a kernel has done with each thing that the next one needs."""

    end: Amount = 0.0
    body_end: Amount = 0.0
    array_free: Amount = 0.0
    output_free: Amount = 0.0
    block_cycles: Amount = 0.0


class Pace(NamedTuple):
    """The cycles of a step. Those of a DMA are its latency, as the head, and its body."""

    head: Amount
    body: Amount
    tail: Amount = 0
    sram_cycles: Amount = 0  # for which it occupies that port
    external_cycles: Amount = 0
    block_cycles: Amount = 0
    # How long before its end a kernel must have each unit, and how long before it frees it.
    takes_array: Amount = 0
    frees_array: Amount = 0
    takes_output: Amount = 0
    frees_output: Amount = 0

    def start_limits(self, before: Wake, block_dependency: Amount) -> tuple[Amount, ...]:
        """A kernel starts no sooner than any of these."""
        head, body, tail, _, _, _, takes_array, _, takes_output, _ = self
        end, body_end, array_free, output_free, block_cycles = before
        return (
            # A block dependency of n lets a kernel load while n blocks before it are unwritten.
            end - block_dependency * block_cycles,
            body_end - head,
            # The MAC array and the output unit each serve one kernel at a time.
            array_free + takes_array - head - body - tail,
            output_free + takes_output - head - body - tail,
        )

    def wake(self, end: Amount, body_end: Amount) -> Wake:
        return Wake(
            end, body_end, end - self.frees_array, end - self.frees_output, self.block_cycles
        )


def head_start(before: Pace, pace: Pace, block_dependency: int) -> float:
    """How long before the end of one kernel the next may start."""
    return -float(max(pace.start_limits(before.wake(0, -before.tail), block_dependency)))


def bus_share(cycles: float, busy_cycles: float) -> float:
    """What a DMA gets of a port beside a kernel: all that is left, but no less than the kernel."""
    return max(cycles - busy_cycles, busy_cycles)
