"""The fastest plan within a budget, found near that budget.

Some budgets are *rungs*, and each rung has a proposal. Which they are depends on the model alone:
three in each octave, and between two of them as many halfway points as it takes for neighbours to
promise nearly the same cycles. The answer to a budget is the fastest of all the rungs' plans that
fit it. A larger budget chooses among more of the same plans.

Few rungs are ever looked at. The walk starts at the budget and goes down, and ends where the
estimates show that no lower rung can beat a plan that is already timed. So a larger budget is never
slower, unless a plan beats its estimate by more than `doubt_for` allows.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from math import ceil, log2
from typing import NamedTuple

from cascader.device.memory import ALIGNMENT
from cascader.search.outcome import WORTHWHILE_GAIN, Outcome
from cascader.search.solver import UNLIMITED, Attempts, Proposal, Solver, Terms

_RUNGS_PER_OCTAVE = 3
_CLOSE = 0.01  # of the cycles; no rung lies between two that promise so nearly the same
FEW_STAGES = 16  # whose plans cost little to time
# How much faster than its estimate a plan may turn out. Among many stages, errors cancel.
_DOUBT, _DOUBT_OF_FEW = 0.02, 0.04
_WORTH_MORE_SRAM = 0.004  # of the cycles
_CAUTIONS = (0, 0.1, 0.5, 2, 100)
_SHARED = 0.75  # of the SRAM beside one plan, that is taken to lie beside every other
_OVERSIZE = 0.01  # of a proposal's bytes, that its plan may turn out not to need


class Rung(NamedTuple):
    solver: Solver
    proposal: Proposal
    terms: Terms

    @property
    def cycles(self) -> float:
        return self.proposal.cycles

    @property
    def sram_bytes(self) -> int:
        return self.proposal.sram_bytes

    @property
    def attempts(self) -> Attempts:
        return self.solver.attempts(self.proposal, self.terms)


class Beside(NamedTuple):
    """The SRAM that a limit counts beside a plan's own."""

    of: Callable[[Outcome], int] = lambda _: 0
    least_bytes: int = 0  # of any plan, as far as is known


NOTHING = Beside()


class Best:
    """The fastest outcome so far within a limit."""

    def __init__(self, limit_bytes: int, beside: Beside = NOTHING, doubt: float = 0) -> None:
        self._limit_bytes, self._beside, self._doubt = limit_bytes, beside, doubt
        self._hope = 1 - doubt  # the share of its estimate that a plan may turn out to take
        self.budget_bytes = limit_bytes - beside.least_bytes
        self.outcome: Outcome | None = None
        # A plan in more than these bytes must be well below these cycles to be worth them.
        self.ample = UNLIMITED, 0

    @property
    def reach_bytes(self) -> int:
        return int(self.budget_bytes * (1 + _OVERSIZE)) + 2 * ALIGNMENT

    def may_lose_to(self, estimated_cycles: float) -> bool:
        return not self.outcome or estimated_cycles * self._hope < self.outcome.cycles

    def offer(self, outcome: Outcome, estimated_cycles: float) -> None:
        # Most of what makes one estimate too high is in the others too.
        self._hope = min(self._hope, outcome.cycles / max(estimated_cycles, 1) - self._doubt / 2)
        best = self.outcome
        if best and (best.cycles, best.sram_bytes) <= (outcome.cycles, outcome.sram_bytes):
            return
        size, cycles = self.ample
        if outcome.sram_bytes > size and outcome.cycles > cycles * (1 - _WORTH_MORE_SRAM):
            return
        beside_bytes = self._beside.of(outcome)
        if outcome.sram_bytes + beside_bytes <= self._limit_bytes:
            self.outcome = outcome
        else:  # other plans have other commands, but much the same otherwise
            shared = (beside_bytes - outcome.figures.command_bytes) * _SHARED
            self.budget_bytes = min(self.budget_bytes, self._limit_bytes - int(shared))


def doubt_for(stages: int) -> float:
    return _DOUBT_OF_FEW if stages <= FEW_STAGES else _DOUBT


class Ladder:
    def __init__(self, solvers: Sequence[Solver], terms: Terms) -> None:
        self.solvers, self.terms = solvers, terms
        self._doubt = doubt_for(len(solvers[0].problem.arrangement.order))
        self.rung = cache(self._rung)

    def within(self, limit_bytes: int) -> Outcome | None:
        best = Best(limit_bytes, doubt=self._doubt)
        self.improve(best)
        return best.outcome

    def improve(self, best: Best) -> None:
        if best.outcome and not self._may_beat(best):
            return
        for rung in self._descent(best):
            for outcome in self._outcomes(rung, best):
                best.offer(outcome, rung.cycles)

    def first_within(self, budget_bytes: int) -> Outcome | None:
        """Quicker, and perhaps slower: the first plan that the walk from its own bytes meets."""
        best = Best(budget_bytes)
        outcomes = (each for rung in self._descent(best) for each in self._outcomes(rung, best))
        found = next((each for each in outcomes if each.sram_bytes <= budget_bytes), None)
        if found and found.sram_bytes < budget_bytes:
            return self.first_within(found.sram_bytes)
        return found

    def reaches(self, budget_bytes: int, rung: Rung) -> bool:
        """Whether a walk from this budget tries the rung, if it meets it."""
        needs = max(rung.sram_bytes, rung.attempts.sram_bytes)
        return needs <= Best(budget_bytes).reach_bytes

    def outcome(self, rung: Rung) -> Outcome:
        """The plan of one rung, which others near it may beat."""
        return rung.solver.outcome(next(iter(rung.attempts)))

    @cached_property
    def least_bytes(self) -> int:
        """Before placement, which may need more."""
        return min(solver.least_bytes(self.terms.forbidden) for solver in self.solvers)

    @cached_property
    def smallest(self) -> Outcome:
        found = self.within(min(_least_placed_bytes(rung) for rung in self._lowest))
        assert found is not None
        while found.sram_bytes > self.least_bytes and (less := self.within(found.sram_bytes - 1)):
            found = less
        return found

    @cached_property
    def top(self) -> Rung:
        """The highest rung. More SRAM would gain too little to be worth having."""
        top = self.unlimited
        while top.sram_bytes and (lower := self.rung(edge_below(top.sram_bytes))):
            if not self._is_as_fast_as_any(lower):
                break
            top = lower
        return top

    @cached_property
    def unlimited(self) -> Rung:
        rung = self.rung(UNLIMITED)
        assert rung is not None
        return rung

    def has_enough(self, budget_bytes: int) -> bool:
        """Whether the budget reaches the highest rung."""
        high = edge_above(budget_bytes)
        upper = self.rung(high) if high < self.unlimited.sram_bytes else self.unlimited
        return bool(upper and self._is_as_fast_as_any(upper) and self.top.sram_bytes <= high)

    def _is_as_fast_as_any(self, rung: Rung) -> bool:
        return rung.cycles <= self.unlimited.cycles * (1 + WORTHWHILE_GAIN)

    @cached_property
    def _lowest(self) -> list[Rung]:
        """Those for the least bytes, each leaving more room around its weights, until one fits."""
        rungs = []
        least, forbidden = self.least_bytes, self.terms.forbidden
        solvers = [each for each in self.solvers if each.least_bytes(forbidden) == least]
        for caution, solver in product(_CAUTIONS, solvers):
            terms = self.terms._replace(is_tight=True, caution=caution)
            if proposal := solver.propose(least, terms):
                rungs.append(Rung(solver, proposal, terms))
            if solver is solvers[-1] and any(_least_placed_bytes(each) <= least for each in rungs):
                break
        return sorted(rungs, key=lambda each: each.cycles)

    def _rung(self, budget_bytes: int) -> Rung | None:
        found: list[Rung] = []
        for solver in self.solvers:
            # One that is too slow even with any SRAM need not price its cascades.
            ceiling = solver.propose(UNLIMITED, self.terms) if found else None
            if ceiling and ceiling.cycles > min(each.cycles for each in found):
                continue
            if proposal := solver.propose(budget_bytes, self.terms):
                found.append(Rung(solver, proposal, self.terms))
        return min(found, key=lambda each: (each.cycles, each.sram_bytes), default=None)

    def _may_beat(self, best: Best) -> bool:
        """No rung that fits promises much more than the budget does, or an edge beside it."""
        if not best.may_lose_to(self.unlimited.cycles):
            return False
        reach = min(best.reach_bytes, UNLIMITED)
        rungs = (self.rung(reach), self.rung(edge_below(reach)) or self.rung(edge_above(reach)))
        return any(rung and best.may_lose_to(rung.cycles) for rung in rungs)

    def _descent(self, best: Best) -> Iterator[Rung]:
        """The rungs from the budget down, while they could still beat the best."""
        if best.budget_bytes < 0:
            return
        high = edge_above(best.budget_bytes)
        is_ample = self.has_enough(best.budget_bytes)
        high, upper = (self.top.sram_bytes, self.top) if is_ample else (high, self.rung(high))
        if not upper:  # a plan can take less than its estimate
            yield from self._lowest
            return
        while True:  # the rung above the budget may lack cascades that only tight budgets price
            yield upper
            if not high:
                return
            low = edge_below(high)
            if not (lower := self.rung(low)):
                lowest = self._lowest
                yield from self._between(self.least_bytes, lowest[0], high, upper, best)
                yield from lowest
                return
            yield from self._between(low, lower, high, upper, best)
            if not best.may_lose_to(lower.cycles):
                return
            high, upper = low, lower

    def _between(self, low: int, lower: Rung, high: int, upper: Rung, best: Best) -> Iterator[Rung]:
        """The rungs strictly between two others, from the top."""
        middle = halfway(low, high)
        if middle <= low or upper.sram_bytes <= low + ALIGNMENT or low >= best.reach_bytes:
            return
        if lower.cycles <= upper.cycles * (1 + _CLOSE) or not best.may_lose_to(upper.cycles):
            return
        # Often the gap is one jump, at the very bytes that the upper rung needs.
        below = self.rung(upper.sram_bytes - ALIGNMENT)
        if not below or lower.cycles <= below.cycles * (1 + _CLOSE):
            return
        if not best.may_lose_to(below.cycles):
            return
        known = (each for each in (upper, below) if each.sram_bytes <= middle)
        rung = next(known, None) or self.rung(middle) or lower
        yield from self._between(middle, rung, high, upper, best)
        yield rung
        yield from self._between(low, lower, middle, rung, best)

    def _outcomes(self, rung: Rung, best: Best) -> Iterator[Outcome]:
        if rung.sram_bytes > best.reach_bytes or not best.may_lose_to(rung.cycles):
            return
        attempts = rung.attempts
        if attempts.sram_bytes > best.reach_bytes or not best.may_lose_to(attempts.cycles):
            return
        for placed in attempts:
            if not best.may_lose_to(placed.cycles):
                return
            if placed.floorplan.sram_bytes <= best.budget_bytes:
                yield rung.solver.outcome(placed)


def _least_placed_bytes(rung: Rung) -> int:
    return min(max(each.floorplan.sram_bytes, each.budget_bytes) for each in rung.attempts)


def halfway(low: int, high: int) -> int:
    return (low + high) // (2 * ALIGNMENT) * ALIGNMENT


def edge_above(size: int) -> int:
    """The least of the fixed rungs that is no smaller."""
    step = ceil(log2(max(size, 1)) * _RUNGS_PER_OCTAVE)
    return next(edge for edge in map(_edge, range(step, step + 16)) if edge >= size)


def edge_below(size: int) -> int:
    """The greatest of the fixed rungs that is smaller."""
    step = ceil(log2(max(size, 1)) * _RUNGS_PER_OCTAVE) + 1
    return next((edge for edge in map(_edge, range(step, 0, -1)) if edge < size), 0)


def _edge(step: int) -> int:
    return int(2 ** (step / _RUNGS_PER_OCTAVE)) // ALIGNMENT * ALIGNMENT
