"""The NPU families: the folder of each one's back end, and what it can do."""

from enum import StrEnum, auto
from typing import NamedTuple

from cascader.device.timing import SeparateRams, SharedBanks


class Family(StrEnum):
    U55 = auto()
    U65 = auto()
    U85 = auto()


class Traits(NamedTuple):
    folder: str  # in backends/
    storage: type[SharedBanks | SeparateRams]
    wide_accumulator_bits: int
    aligns_every_dma: bool = False  # otherwise only those into the NPU's own memory
    chooses_micro_block: bool = False  # each step states its own
    has_extended_operators: bool = False  # on booleans, indices and variables; `U85_ONLY` kinds
    overlaps_transfers: bool = False  # so that one needs a wait for another
    reloads_input: bool = True  # for each block of channels, as far as block dependencies count
    has_older_compiler: bool = True  # Vela's first core, whose streams count as proof too
    most_links: int = 0  # elementwise operations that can follow another in a chain
    # The bits of a channel's bias and multiplier, with 32-bit accumulators and with wide ones.
    scale_bits: tuple[tuple[int, int], tuple[int, int]] = ((40, 32), (40, 32))
    input_lanes: int = 8  # channels that the MAC array takes at once, however few there are
    taps_at_once: int = 4


FAMILIES = {
    Family.U55: Traits("u55", SharedBanks, 40, aligns_every_dma=True),
    Family.U65: Traits("u55", SharedBanks, 40),
    Family.U85: Traits(
        "u85",
        SeparateRams,
        48,
        chooses_micro_block=True,
        has_extended_operators=True,
        overlaps_transfers=True,
        reloads_input=False,
        has_older_compiler=False,
        most_links=3,
        scale_bits=((32, 31), (48, 15)),
        input_lanes=16,
        taps_at_once=1,
    ),
}
