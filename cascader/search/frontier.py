"""The way into the search: the fastest plan within a budget, and the SRAM/cycles frontier.

In `engine/src/search/`, `catalogue` prices every cascade that could be of use, and `cuts` strings
them into a schedule for one budget. Here, `ladder` chooses the budgets, and has their schedules
placed, lowered and timed. Nothing is done before it is asked for, and only timed programs are
answers, so no estimate reaches a user.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from math import log

from msgspec.structs import replace

from cascader.device.description import Device
from cascader.graph.cascader_graph import CascaderGraph
from cascader.lowering.host import Host
from cascader.options import SearchOptions
from cascader.progress import counting
from cascader.search.arrangements import Arrangements
from cascader.search.freedom import forbidden_by, with_narrower
from cascader.search.ladder import (
    FEW_STAGES,
    NOTHING,
    Beside,
    Best,
    Ladder,
    doubt_for,
    edge_above,
    edge_below,
    halfway,
)
from cascader.search.outcome import Outcome as Outcome
from cascader.search.outcome import pareto
from cascader.search.solver import UNLIMITED, Solver, Terms

_PATHS = 4  # of each grade to each cut, for each level of effort
_POINTS = {1: 9, 2: 20, 3: 24}  # of the frontier at most, by effort
_SRAM_WEIGHT = 0.3  # how much doubling the SRAM counts as progress, against halving the cycles
_WORTH_A_POINT = 0.01  # of the cycles; points that are closer have nothing of note between them
_WIDE_GAP = 1.5  # times the even distance
# An estimate errs by a few hundred cycles. In so few, that can hide the best plan.
_FEW_CYCLES, _RUNNERS_UP = 20_000, 2
_STEP_PRICES = (1e2, 4e2, 2e3, 1e4, 1e5, 1e8)  # in cycles; the last leaves only the fewest steps


class Frontier:
    def __init__(
        self,
        graph: CascaderGraph,
        device: Device,
        options: SearchOptions,
        leaner: Sequence[CascaderGraph] = (),
    ) -> None:
        """`leaner` are other graphs of the same model, which trade cycles for SRAM."""
        self.device, self.options = device, options
        self._arrangements = [Arrangements(each, device, options) for each in (graph, *leaner)]
        self.problems = [each.given for each in self._arrangements]  # one for each graph
        self._stages = len(self.problems[0].arrangement.order)
        hosts = {problem.graph: Host(problem) for problem in self.problems}
        self._solver = cache(lambda problem, effort: Solver(problem, hosts[problem.graph], effort))
        self._with_fewer_steps = cache(self._in_fewer_steps)

    @cached_property
    def _ladders(self) -> list[Ladder]:
        """Its own first, then those of less effort and fewer techniques."""
        efforts = (replace(self.options, effort=n) for n in range(1, self.options.effort + 1))
        searches = (self._search(each) for own in efforts for each in with_narrower(own))
        own, *others = (Ladder(*each) for each in dict.fromkeys(searches))
        ranks = range(1, 1 + _RUNNERS_UP * (own.unlimited.cycles < _FEW_CYCLES))
        return [own, *others, *(Ladder(own.solvers, own.terms._replace(rank=n)) for n in ranks)]

    def _search(self, options: SearchOptions) -> tuple[tuple[Solver, ...], Terms]:
        problems = (problem for each in self._arrangements for problem in each.of(options))
        solvers = tuple(self._solver(problem, options.effort) for problem in problems)
        return solvers, Terms(forbidden_by(options), paths=_PATHS * options.effort)

    def fitting(self, limit_bytes: int | None, beside: Beside = NOTHING) -> Outcome | None:
        """The fastest plan that fits, if any does."""
        limit = UNLIMITED if limit_bytes is None else limit_bytes
        best = Best(limit, beside, doubt_for(self._stages))
        own, *others = self._ladders
        own.improve(best)
        if own.has_enough(best.budget_bytes) and (fastest := own.within(UNLIMITED)):
            best.ample = max(own.top.sram_bytes, fastest.sram_bytes), fastest.cycles
        for ladder in others:
            ladder.improve(best)
        if not best.outcome and (least := self._least).sram_bytes + beside.of(least) <= limit:
            return least
        return best.outcome

    @cached_property
    def smallest(self) -> Outcome:
        return self.within(self._least.sram_bytes)

    @cached_property
    def _least(self) -> Outcome:
        least = self._ladders[0].smallest
        for ladder in self._ladders[1:]:
            if ladder.least_bytes < least.sram_bytes:
                least = min(least, ladder.smallest, key=lambda each: each.sram_bytes)
        return least

    @cached_property
    def points(self) -> list[Outcome]:
        """Bytes rising and cycles falling. A point's bytes give that point or a better one."""
        ladder = self._ladders[0]
        search: Callable[[int], Outcome | None]
        if self._stages <= FEW_STAGES or self.options.effort > 1:
            search, least = self._best_for_its_bytes, self.smallest
            fastest: Outcome | None = search(UNLIMITED)
        else:  # the last percent of every point would take too long
            search, least, fastest = self._glimpse, ladder.smallest, ladder.within(UNLIMITED)
        between = map(search, counting("plans", self._telling_budgets(least)))
        return pareto(filter(None, [least, *between, fastest]))

    def _glimpse(self, budget_bytes: int) -> Outcome | None:
        """A plan that a search for its own bytes would meet, and perhaps beat."""
        ladder = self._ladders[0]
        if budget_bytes == edge_above(budget_bytes) and (rung := ladder.rung(budget_bytes)):
            outcome = ladder.outcome(rung)
            if edge_below(budget_bytes) < outcome.sram_bytes and ladder.reaches(
                outcome.sram_bytes, rung
            ):
                return outcome
        return ladder.first_within(budget_bytes)

    def _best_for_its_bytes(self, budget_bytes: int) -> Outcome:
        found = self.within(budget_bytes)
        is_settled = self.fitting(found.sram_bytes) is found or found.sram_bytes == budget_bytes
        return found if is_settled else self._best_for_its_bytes(found.sram_bytes)

    def in_less_flash(self, budget_bytes: int | None) -> Iterator[Outcome]:
        """Ever slower outcomes within a budget, with ever fewer steps and so fewer commands."""
        budget = UNLIMITED if budget_bytes is None else budget_bytes
        return filter(None, (self._with_fewer_steps(budget, price) for price in _STEP_PRICES))

    def _in_fewer_steps(self, budget_bytes: int, step_price: float) -> Outcome | None:
        ladder = Ladder(
            self._ladders[0].solvers, self._ladders[0].terms._replace(step_cycles=step_price)
        )
        rung = ladder.rung(budget_bytes)
        outcome = rung and ladder.outcome(rung)
        if outcome and outcome.sram_bytes <= budget_bytes:
            return outcome
        return ladder.within(budget_bytes)

    def within(self, budget_bytes: int | None) -> Outcome:
        """The same as `fitting`, for a budget that the smallest plan fits."""
        found = self.fitting(budget_bytes)
        assert found is not None
        return found

    def _telling_budgets(self, smallest: Outcome) -> list[int]:
        """Those of rungs at even distances along the estimated curve, on logarithmic axes."""
        ladder, least = self._ladders[0], smallest.sram_bytes
        curve, budget = {least: float(smallest.cycles)}, least
        while (budget := edge_above(budget + 1)) < ladder.top.sram_bytes:
            if rung := ladder.rung(budget):
                curve[budget] = rung.cycles
        curve[max(ladder.top.sram_bytes, least)] = ladder.top.cycles

        def progress(budget: int) -> float:
            return _SRAM_WEIGHT * log(max(budget, 1)) - log(max(curve[budget], 1))

        most = _POINTS[self.options.effort]
        stride = max((progress(max(curve)) - progress(least)) / (most - 1), _WORTH_A_POINT)
        for _ in range(most):  # the curve is steepest at its start
            wide = [
                middle
                for low, high in pairwise(sorted(curve))
                if curve[high] < curve[low] * (1 - _WORTH_A_POINT)
                and progress(high) - progress(low) > stride * _WIDE_GAP
                and (middle := halfway(low, high)) > low
            ]
            if not wide or not (rung := ladder.rung(wide[0])):
                break
            curve[wide[0]] = rung.cycles
        chosen = [least]
        for budget in sorted(curve)[1:-1]:
            is_faster = curve[budget] < curve[chosen[-1]] * (1 - _WORTH_A_POINT)
            if is_faster and progress(budget) - progress(chosen[-1]) >= stride / _WIDE_GAP:
                chosen.append(budget)
        return chosen[1:]
