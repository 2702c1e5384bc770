"""A frontier in two dimensions, for an application, whose models share scratch but no residents."""

from collections.abc import Collection
from typing import NamedTuple

from cascader.program.steps import Program
from cascader.search.frontier import Frontier, Outcome
from cascader.search.residency import Gain, ResidentFrontier


class Offer(NamedTuple):
    """A schedule that keeps no constant in SRAM, and what keeping each would gain it."""

    outcome: Outcome  # whose figures hold only if `is_timed`
    cycles: int  # with those of the CPU
    gains: tuple[Gain, ...]  # the best value for its size first
    is_timed: bool  # on this device; if not, it was made for one whose constants are all in SRAM

    @property
    def sram_bytes(self) -> int:
        return self.outcome.sram_bytes

    @property
    def flash_bytes(self) -> int:
        return self.outcome.flash_bytes

    @property
    def program(self) -> Program:
        return self.outcome.program


def offers_of(frontier: Frontier) -> list[Offer]:
    if not isinstance(frontier, ResidentFrontier):
        return [_offer(frontier, outcome) for outcome in frontier.points]
    return [
        *(_offer(frontier, outcome) for outcome in frontier.plain.points),
        *(_offer(frontier, outcome, is_timed=False) for outcome in frontier.fast.points),
    ]


def offer_within(frontier: Frontier, sram_bytes: int) -> Offer | None:
    """The fastest schedule for just these bytes, which takes a search of its own."""
    plain = frontier.plain if isinstance(frontier, ResidentFrontier) else frontier
    outcome = plain.fitting(sram_bytes)
    return _offer(frontier, outcome) if outcome else None


def taken(frontier: Frontier, offer: Offer, gains: Collection[Gain]) -> Outcome:
    """With those constants resident, which then lie below the offer's own bytes."""
    if offer.is_timed and not gains:
        return offer.outcome
    assert isinstance(frontier, ResidentFrontier)
    return frontier.keeping(offer.outcome, gains, offer.sram_bytes)


def _offer(frontier: Frontier, outcome: Outcome, is_timed: bool = True) -> Offer:
    if not isinstance(frontier, ResidentFrontier):
        return Offer(outcome, outcome.all_cycles, (), True)
    cycles, gains = frontier.appraisal(outcome)
    return Offer(outcome, cycles, tuple(gains), is_timed)
