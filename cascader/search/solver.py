"""The schedule that promises most in one budget, for one arrangement of one graph.

`engine/src/search/` finds it. No answer depends on earlier questions.
"""

from collections.abc import Iterator
from functools import cache
from itertools import count
from typing import NamedTuple

from cascader.engine.calling import Handle
from cascader.lowering.floorplan import Floorplan, Posed
from cascader.lowering.host import Host
from cascader.schedule.problem import Problem
from cascader.search.freedom import Means
from cascader.search.outcome import Outcome, timed

UNLIMITED = 2**40


class Terms(NamedTuple):
    forbidden: int = 0  # `Means`
    step_cycles: float = 0  # a fine on every step, for the flash that its commands take
    paths: int = 8  # that are kept to each cut
    is_tight: bool = False  # if so, loads give way where their true sizes exceed the samples'
    caution: float = 0  # the bytes that a cascade must leave, for each byte of its own weights
    rank: int = 0  # so many best schedules are passed over


class Proposal(NamedTuple):
    """A schedule and its estimates, which take the sizes of weights from samples."""

    handle: Handle
    key: bytes  # equal for those that would give equal plans
    cycles: float
    sram_bytes: int
    means: int  # that it uses


class Placed(NamedTuple):
    floorplan: Floorplan
    budget_bytes: int  # that its loads may fill
    cycles: float  # as estimated


class Attempts:
    """A proposal with the true sizes of its weights, and ways to place it or others like it."""

    def __init__(self, solver: "Solver", proposal: Proposal, terms: Terms) -> None:
        self._solver, self._known = solver, list[Placed]()
        given = solver.handle, proposal.handle, terms
        found = solver.call("attempts", tuple[Handle, float, int], *given)
        self._handle, self.cycles, self.sram_bytes = found

    def __iter__(self) -> Iterator[Placed]:
        """Each is placed only when it is first asked for."""
        for number in count():
            if number == len(self._known):
                if (placed := self._solver.placed(self._handle)) is None:
                    return
                self._known.append(placed)
            yield self._known[number]


class Solver(Posed):
    def __init__(self, problem: Problem, host: Host, effort: int) -> None:
        super().__init__(problem, host, effort)
        self.least_bytes, self.propose = cache(self._least_bytes), cache(self._propose)
        self.timed = cache(timed)
        self._proposals: dict[bytes, Proposal] = {}
        self._floorplans: dict[int, Floorplan] = {}
        self.attempts = cache(lambda proposal, terms: Attempts(self, proposal, terms))

    def outcome(self, placed: Placed) -> Outcome:
        return self.timed(placed.floorplan, placed.budget_bytes)

    def placed(self, attempts: Handle) -> Placed | None:
        found = self.call("next_attempt", tuple[Handle, int, int, int, float] | None, attempts)
        if found is None:
            return None
        handle, number, size, budget, cycles = found
        floorplan = self._floorplans.setdefault(number, Floorplan(self, handle, size))
        return Placed(floorplan, budget, cycles)

    def _least_bytes(self, forbidden: int) -> int:
        """Before placement, which may need more."""
        return self.call("least_bytes", int, self.handle, forbidden)

    def _propose(self, budget_bytes: int, terms: Terms) -> Proposal | None:
        # What a free search finds without a technique is the best without it too.
        if terms.forbidden and not terms.forbidden & Means.STRIPES:
            free = self.propose(budget_bytes, terms._replace(forbidden=0))
            if free and not free.means & terms.forbidden:
                return free
        found = self.call("propose", Proposal | None, self.handle, budget_bytes, terms)
        return found and self._proposals.setdefault(found.key, found)
