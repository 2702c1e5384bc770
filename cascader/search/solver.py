"""The schedule that promises most in one budget, for one arrangement of one graph."""

from collections.abc import Container, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from math import ceil, floor, inf, log2
from typing import NamedTuple

from cascader.device.memory import ALIGNMENT
from cascader.lowering.floorplan import Booking, Floorplan, lay_out
from cascader.schedule.cascade import Cascade
from cascader.schedule.problem import Problem
from cascader.search import cuts
from cascader.search.candidates import Candidates, Stretch
from cascader.search.cuts import Candidate, Proposal, Terms
from cascader.search.outcome import WORTHWHILE_GAIN
from cascader.search.refinement import Refinement
from cascader.search.shortlist import Shortlists
from cascader.search.survey import Survey

UNLIMITED = 2**40
_PLACEMENT_TRIES = 5  # for each level of effort
_SMALLER_BUDGETS = 5  # in the octave below, whose cascades leave room for loading ahead
_MIXED_CASCADES = 3  # for each level of effort
_SAMPLING_ERROR = 0.04  # of the size of encoded weights


class _Attempt(NamedTuple):
    proposal: Proposal
    budget_bytes: int
    margins: tuple[int, ...]  # the bytes that each stage must leave
    barred: frozenset[Cascade]


class Solver:
    """Its answers never depend on earlier questions."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.candidates = problem, Candidates(problem)
        survey = Survey(self.candidates)
        self._shortlists, self._refinement = Shortlists(survey), Refinement(survey)
        self._best_path = cache(self._on_best_path)

    @property
    def least_bytes(self) -> int:
        return self._shortlists.least[0]

    def rough_cycles(self, budget_bytes: int, terms: Terms) -> float:
        """Enough to tell whether another arrangement is far better."""
        path = self._shortlists.best_path(budget_bytes, terms.step_cycles)
        return path.cycles if path else inf

    def propose(
        self,
        budget_bytes: int,
        terms: Terms,
        margins: Sequence[int] = (),
        barred: Container[Cascade] = (),
    ) -> Proposal | None:
        starting = [[*each] for each in self.candidates.whole]
        for each in dict.fromkeys(
            self._striped(budget_bytes, terms, bool(margins or terms.caution))
        ):
            starting[each.cascade.first].append(each)
        if terms.caution:
            starting = [[c for c in own if _has_room(c, budget_bytes, terms)] for own in starting]
        if barred:
            starting = [[each for each in own if each.cascade not in barred] for own in starting]
        return cuts.fastest(starting, budget_bytes, terms, margins)

    def encoded(self, proposal: Proposal, terms: Terms) -> Proposal:
        """The same cascades and nearly the same loads, with the true sizes of their weights."""
        passes = list(map(self.candidates.passes, proposal.candidates))
        budget = max(
            (
                max(each.sram_bytes for each in new)
                + ceil(ahead * (1 + _SAMPLING_ERROR))
                + 2 * ALIGNMENT * bool(ahead)
                for old, new, need in zip(proposal.candidates, passes, proposal.needs, strict=True)
                for ahead in [need - old.sram_bytes]
            ),
            default=0,
        )
        flat = list(chain.from_iterable(passes))
        exact, starts = cuts.paced(flat, budget, terms)
        promised = max([proposal.sram_bytes, *(each.sram_bytes for each in flat)])
        if exact.sram_bytes > promised:
            within, its_starts = cuts.paced(flat, promised, terms)
            if terms.is_tight or within.cycles <= exact.cycles * (1 + WORTHWHILE_GAIN):
                exact, starts = within, its_starts
        bookings, start = [], iter(starts)
        for last, each in enumerate(flat):
            buffered = each.cascade.buffered
            groups = [buffered] if len(each.loads) == 1 else [(index,) for index in buffered]
            bookings += [
                Booking(stages, load.size, next(start), last)
                for stages, load in zip(groups, each.loads, strict=True)
            ]
        needs = iter(exact.needs)
        return Proposal(
            proposal.candidates,
            exact.cycles,
            tuple(max(islice(needs, len(each))) for each in passes),
            tuple(bookings) if any(each.first < each.last for each in bookings) else (),
        )

    def placements(self, proposal: Proposal, terms: Terms) -> Iterator[tuple[Proposal, Floorplan]]:
        """The proposal at its addresses, and while that needs more than it should, others like it.

        Where placement needs more than the live bytes, the gap goes back to the cuts as a margin
        that the stages there must leave.
        """
        runs, budget = self.candidates.runs, proposal.sram_bytes
        attempt = _Attempt(proposal, budget, (0,) * len(self.problem.stages), frozenset())
        waiting, seen = list[_Attempt](), {proposal.schedule}
        for _ in range(1 + _PLACEMENT_TRIES * self.problem.options.effort):
            proposal, budget = attempt[:2]
            if proposal.bookings:
                floorplan = lay_out(runs, proposal.booked_schedule, budget, proposal.bookings)
                yield proposal, floorplan
                # If there are loads to give up, a smaller budget's proposal does that.
                own_bytes = max(each.sram_bytes for each in proposal.candidates)
                if floorplan.sram_bytes - budget <= max(budget - own_bytes, 0):
                    return
            floorplan = lay_out(runs, proposal.schedule, budget)
            yield proposal, floorplan
            if floorplan.crowded_slot is None or not proposal.candidates:
                return
            for group in _remedies(attempt, floorplan):
                others = [
                    each._replace(proposal=other)
                    for each in group
                    if (other := self.propose(each.budget_bytes, terms, *each[2:]))
                    and other.schedule not in seen
                ]
                seen.update(each.proposal.schedule for each in others)
                waiting += others
                if others:
                    break
            if not waiting:
                return
            waiting.sort(key=lambda each: (each.budget_bytes, each.proposal.cycles), reverse=True)
            attempt = waiting.pop()
            proposal = self.encoded(attempt.proposal, terms)
            budget = max(attempt.budget_bytes, proposal.sram_bytes)
            attempt = attempt._replace(proposal=proposal, budget_bytes=budget)

    def _striped(self, budget_bytes: int, terms: Terms, is_crowded: bool) -> Iterator[Candidate]:
        if not terms.striped:
            return
        shortlist = self._shortlists.within(budget_bytes, terms.step_cycles)
        if is_crowded or self.rough_cycles(budget_bytes, terms) == inf:
            least, narrowest = self._shortlists.least
            yield from self.candidates.within(narrowest, least)
            for each in (*narrowest, *shortlist):  # without any weights
                yield from self.candidates.within([each], self.candidates.least_bytes(each) or 0)
        if self.rough_cycles(budget_bytes, terms) == inf:
            return
        yield from self.candidates.within(shortlist, budget_bytes)
        yield from self._best_path(budget_bytes, terms.step_cycles)
        yield from self.candidates.within(self._mixes(shortlist, budget_bytes), budget_bytes)
        if budget_bytes >= UNLIMITED:
            return
        if self.candidates.can_buffer:
            for each, size in self._shortlists.leaving_room(budget_bytes, terms.step_cycles):
                yield from self.candidates.within([each], size)
        top = ceil(log2(max(budget_bytes, 1)) * _SMALLER_BUDGETS)
        for rung in range(top - _SMALLER_BUDGETS, top):
            yield from self._best_path(floor(2 ** (rung / _SMALLER_BUDGETS)), terms.step_cycles)

    def _mixes(self, shortlist: Sequence[Stretch], budget_bytes: int) -> list[Stretch]:
        """Of the first few cascades that roll."""
        rolling: dict[tuple[int, int, bool, bool], Stretch] = {}
        for each in shortlist:
            if each.first < each.last and each.tiling.height and not each.tiling.recompute:
                rolling.setdefault((*each[:2], each.tiling.bands > 1, each.tiling.unpadded), each)
        refinement, mixes = self._refinement, list[Stretch]()
        for each in islice(rolling.values(), _MIXED_CASCADES * self.problem.options.effort):
            mixes += refinement.all_near(each, budget_bytes)
        return mixes

    def _on_best_path(self, budget_bytes: int, step_cycles: float) -> list[Candidate]:
        path = self._shortlists.best_path(budget_bytes, step_cycles)
        found = list(self.candidates.within(path.stretches if path else (), budget_bytes))
        rooms = {
            (cascade, budget_bytes - size): None
            for each in found
            for cascade, size in (
                (each.cascade, sum(load.size for load in each.loads)),
                (each.cascade._replace(buffered=()), 0),
            )
        }
        mixed = (stretch for each in rooms for stretch in self._refinement.near(*each))
        return [*found, *self.candidates.within(list(dict.fromkeys(mixed)), budget_bytes)]


def _has_room(candidate: Candidate, budget_bytes: int, terms: Terms) -> bool:
    room = sum(load.size for load in candidate.loads)
    return candidate.sram_bytes + terms.caution * room <= budget_bytes


def _remedies(attempt: _Attempt, floorplan: Floorplan) -> Iterator[list[_Attempt]]:
    """What to ask the cuts for after a miss. Later groups serve if earlier ones are refused."""
    proposal, budget, margins, barred = attempt
    crowded, gap = floorplan.crowded_slot or 0, floorplan.sram_bytes - budget

    def with_less(slot: int, size: int) -> _Attempt:
        its = proposal.candidates[slot]
        margin, stages = budget - its.sram_bytes + size, its.cascade.stages
        wider = (margin if index in stages else old for index, old in enumerate(margins))
        return attempt._replace(margins=tuple(wider))

    slots = range(max(crowded - 1, 0), min(crowded + 2, len(proposal.candidates)))
    yield [with_less(slot, gap) for slot in slots]
    yield [with_less(slot, gap // 4) for slot in slots]
    cascade = proposal.schedule[crowded]._replace(copies=1, quiet=False)
    yield [attempt._replace(barred=barred | {cascade})]
    for share in (4, 2):
        yield [with_less(crowded, gap)._replace(budget_bytes=budget + gap // share)]
