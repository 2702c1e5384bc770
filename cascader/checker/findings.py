"""What a verification found, and how it names things."""

from dataclasses import dataclass
from typing import NamedTuple

from cascader.errors import VerificationError

MOST_ROUNDS = 10_000  # of the loops that are replayed
STALLED = f"a loop had not ended after {MOST_ROUNDS:,} rounds on a random input"
HARDWARE_RULES = (
    "Hardware rules: blocks, banks, alignment, tiles, overlap, waits and block dependencies."
)
NOT_ON_A_BOARD = "This was replayed in software, not run on a board."

_LONGEST_NAME = 60


class Difference(NamedTuple):
    """A layer that the NPU is known to compute a little differently from the reference."""

    layer: str
    greatest: int  # in steps of the output's integers
    reason: str


@dataclass(frozen=True)
class Verification:
    """A replay that found no fault. Each entry of the two lists is a sentence for the user."""

    steps: int
    reference: str | None  # what the values were compared with, if anything
    checked: tuple[str, ...]
    not_checked: tuple[str, ...]
    differences: tuple[Difference, ...] = ()
    refusal: str | None = None  # why there is no reference
    warnings: tuple[str, ...] = ()  # what may yet go wrong on a board
    unproven: tuple[str, ...] = ()  # what its steps use that Arm's compilers never emit

    @property
    def bit_exact(self) -> bool:
        return self.reference is not None and not any(d.greatest for d in self.differences)

    @property
    def verdict(self) -> str:
        """Only an exact result is called verified."""
        doubt = (
            " But it is unproven on silicon, as Arm's compilers never emit some of its steps: plan"
            " and compile again, without --allow-unproven."
        )
        hazard = " Its runtime may yet make it go wrong: see the warnings."
        return self._about_values + doubt * bool(self.unproven) + hazard * bool(self.warnings)

    @property
    def _about_values(self) -> str:
        steps = f"{self.steps:,} step{'s' * (self.steps != 1)}"
        if self.reference is None:
            return f"Unchecked: the values were not compared, because {self.refusal}."
        if self.bit_exact:
            return f"Verified: {steps}, bit-exact against {self.reference}."
        greatest = max(difference.greatest for difference in self.differences)
        return f"Inexact: {steps}, with differences of up to {greatest} from {self.reference}."


NOT_REPLAYED = Verification(0, None, (), (), refusal="of --no-verify")


def quoted(name: str) -> str:
    """A user's name, safe to print. The end of a long one says the most."""
    return repr(name if len(name) <= _LONGEST_NAME else "..." + name[-_LONGEST_NAME:])


class Endless(VerificationError):
    """On noise the model's own loop may never end, so this is a fault only if that one did.

    The TOSA reference model cannot tell: it leaves a loop after as many rounds, and goes on.
    """

    def __init__(self, label: str) -> None:
        super().__init__(
            f"The loop at {label} has not ended after {MOST_ROUNDS:,} rounds, the most that are "
            "replayed. If the model's own takes that many, compile it with --no-verify."
        )
