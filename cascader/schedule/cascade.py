"""The decisions that make a schedule."""

from typing import NamedTuple


class Tiling(NamedTuple):
    """How the Parts of a cascade are cut into steps.

    The cascade runs once per band of columns or slice of channels, each time a stripe at a time.
    Neighbouring bands compute the columns that they share twice.
    """

    height: int = 0  # rows per stripe; 0 for all of them
    bands: int = 1
    depth: int = 0  # channels per slice; 0 for all of them
    recompute: bool = False  # rows that two stripes share are computed twice, not kept in a ring
    unpadded: bool = False  # the same, but only where a ring would have to be padded to bricks
    heights: tuple[int, ...] = ()  # of single stages, from the last backwards, in place of `height`
    upward: bool = False  # from the last row, unless the addresses call for the reverse
    rolls_only: bool = False  # a tensor that can be no ring is whole, and is not computed twice


class Cascade(NamedTuple):
    """Stages `first` to `last`, inclusive, run interleaved. A stage on its own is a run of one."""

    first: int
    last: int
    tiling: Tiling = Tiling()
    buffered: tuple[int, ...] = ()  # the stages whose weights or constant are copied to SRAM
    copies: int = 1  # of each stage's weight buffer; with 2, a slice loads while another is used
    quiet: bool = False  # it needs the bus itself, so no later cascade's load starts beside it

    @property
    def stages(self) -> range:
        return range(self.first, self.last + 1)


Schedule = tuple[Cascade, ...]
