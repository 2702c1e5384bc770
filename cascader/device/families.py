"""The NPU families: the folder of each one's back end, and what it can do."""

from enum import Flag, StrEnum, auto
from typing import NamedTuple

from cascader.device.timing import SeparateRams, SharedBanks


class Family(StrEnum):
    U55 = auto()
    U65 = auto()
    U85 = auto()


class Capability(Flag):
    """What some families can do and others cannot. Code asks for one of these, not for a family."""

    LOGIC = auto()  # comparisons, operations on bits and booleans, division: the `U85_ONLY` kinds
    MATRIX_PRODUCTS = auto()  # of two feature maps
    RESIZING = auto()  # at any ratio, in one operation
    REARRANGING = auto()  # it transposes or reverses a result as it stores it
    INDEXED_TRANSFERS = auto()  # and strided ones
    BRANCHES = auto()  # in its commands
    OPERAND_SCALES = auto()  # a full scale for each operand of an elementwise operation
    WIDE_SCALARS = auto()  # of 32 bits
    ROW_MICRO_BLOCKS = auto()  # a row fills them, and a column does not
    WEIGHT_FORMATS = auto()  # fast and sparse
    KEPT_SUMS = auto()  # accumulators that last from one step to the next
    ZERO_INSERTION = auto()  # into an input as it is read, for a transposed convolution
    STRIDED_SUMS = auto()  # a pool that leaves its division to the scale may have a stride
    LONG_MULTIPLIERS = auto()  # beside wide accumulators too
    CURVES_WITHOUT_TABLES = auto()  # its 16-bit tanh and sigmoid need none loaded


class Traits(NamedTuple):
    folder: str  # in backends/
    storage: type[SharedBanks | SeparateRams]
    wide_accumulator_bits: int
    capabilities: Capability
    aligns_every_dma: bool = False  # otherwise only those into the NPU's own memory
    chooses_micro_block: bool = False  # each step states its own
    overlaps_transfers: bool = False  # so that one needs a wait for another
    reloads_input: bool = True  # for each block of channels, as far as block dependencies count
    has_older_compiler: bool = True  # Vela's first core, whose streams count as proof too
    most_links: int = 0  # elementwise operations that can follow another in a chain
    # The bits of a channel's bias and multiplier, with 32-bit accumulators and with wide ones.
    scale_bits: tuple[tuple[int, int], tuple[int, int]] = ((40, 32), (40, 32))
    input_lanes: int = 8  # channels that the MAC array takes at once, however few there are


# The U85 has none of these, and all the others.
_OF_THE_U55 = (
    Capability.ZERO_INSERTION
    | Capability.STRIDED_SUMS
    | Capability.LONG_MULTIPLIERS
    | Capability.CURVES_WITHOUT_TABLES
)
FAMILIES = {
    Family.U55: Traits("u55", SharedBanks, 40, _OF_THE_U55, aligns_every_dma=True),
    Family.U65: Traits("u55", SharedBanks, 40, _OF_THE_U55),
    Family.U85: Traits(
        "u85",
        SeparateRams,
        48,
        ~_OF_THE_U55,
        chooses_micro_block=True,
        overlaps_transfers=True,
        reloads_input=False,
        has_older_compiler=False,
        most_links=3,
        scale_bits=((32, 31), (48, 15)),
        input_lanes=16,
    ),
}
