"""The few cascades of a survey that deserve exact prices, for one budget.

The shortest path through the rough entries is checked against exact rings. Where a cascade turns
out larger, its entries are put right and the path is found again. Those on the last path are
listed, with those on paths that are nearly as short.
"""

from collections.abc import Callable, Sequence
from functools import cache, cached_property
from math import inf
from typing import NamedTuple

import numpy as np

from cascader.integers import Ints
from cascader.progress import counting
from cascader.search.candidates import Stretch
from cascader.search.sketches import Floats
from cascader.search.survey import Entries, Survey, joined
from cascader.search.tilings import is_small

_ROUNDS = 24  # of correcting a path
_MOST_REGRET = 0.6  # of its own cycles, that a cascade may seem to lose and yet be listed
_SECOND_OF_A_KIND = 4  # times its regret
_STAGES_PER_EFFORT = 32  # of the cascades that are listed beside the best path
_NEVER = 1 << 60


class Shortlist(NamedTuple):
    stretches: tuple[Stretch, ...]
    path: tuple[Stretch, ...]  # those of them that make the best rough schedule
    cycles: float  # of that


class _Graph(NamedTuple):
    """Entries, grouped into edges from one cut to another."""

    entries: Entries
    bounds: Ints  # of each edge's entries
    edges: list[tuple[int, int]]


class Shortlists:
    def __init__(self, survey: Survey) -> None:
        self.survey, self._stages = survey, len(survey.problem.stages)
        self._graph = cache(self._graph_of)
        self.within = cache(self._within)

    @cached_property
    def least(self) -> tuple[int, tuple[Stretch, ...]]:
        """The least SRAM of any schedule, and the striped cascades of one that takes no more."""
        ends: tuple[int, ...] = ()
        while True:
            size, path = _Walk(self.survey, self._graph(ends)).narrowest()
            # Halving, so that few stages are surveyed that the least size then shows to be small.
            more = self.survey.ends(size)
            if len(more) <= len(ends):
                return size, path
            ends = more

    def _within(self, budget_bytes: int, step_cycles: float) -> Shortlist | None:
        walk = _Walk(self.survey, self._graph(self.survey.ends(budget_bytes)))
        return walk.shortlist(budget_bytes, step_cycles)

    def _graph_of(self, ends: tuple[int, ...]) -> _Graph:
        survey = self.survey
        entries = joined([*survey.unstriped, *map(survey.striped, counting("Parts", ends))])
        keys = entries.last * self._stages + entries.first
        order = keys.argsort(kind="stable")
        entries = Entries._make(column[order] for column in entries)
        starts = np.flatnonzero(np.diff(keys[order], prepend=-1))
        edges = zip(
            entries.first[starts].tolist(), (entries.last[starts] + 1).tolist(), strict=True
        )
        return _Graph(entries, np.append(starts, len(keys)), list(edges))


class _Walk:
    """One question. What it puts right is its own, so no answer depends on earlier questions."""

    def __init__(self, survey: Survey, graph: _Graph) -> None:
        self.survey, (self.entries, self.bounds, self.edges) = survey, graph
        self.stages, self.tilings = len(survey.problem.stages), list(survey.tilings)
        self.sizes = self.entries.sram_bytes.copy()
        self.kinds = np.array(
            [(t.bands > 1) + 2 * t.recompute if t.height else -1 for t in self.tilings]
        )
        self.exact = self.kinds[self.entries.tiling] < 0

    def narrowest(self) -> tuple[int, tuple[Stretch, ...]]:
        sizes = np.minimum.reduceat(self.sizes, self.bounds[:-1]).tolist()
        checked: dict[int, int] = {}  # the smallest entry of an edge
        while True:
            least = self._totals(sizes, max)[0][-1]
            unchecked = [
                inf if size > least else (edge not in checked) * (stop - first)
                for edge, (size, (first, stop)) in enumerate(zip(sizes, self.edges, strict=True))
            ]
            path = self._path(unchecked)
            for edge in (each for each in path if each not in checked):
                checked[edge] = self._settled(edge, lambda own: self.sizes[own])
                sizes[edge] = int(self.sizes[checked[edge]])
            if all(sizes[edge] <= least for edge in path):
                path_bytes = max((sizes[edge] for edge in path), default=0)
                return path_bytes, self._stretches([checked[edge] for edge in path])

    def shortlist(self, budget_bytes: int, step_cycles: float) -> Shortlist | None:
        cycles = self.entries.cycles + step_cycles * self.entries.steps

        def fitting(own: slice) -> Floats:
            return np.where(self.sizes[own] <= budget_bytes, cycles[own], inf)

        costs = np.minimum.reduceat(fitting(slice(None)), self.bounds[:-1]).tolist()
        checked: dict[int, int] = {}
        for _ in range(_ROUNDS):
            if not (path := self._path(costs)):
                return None
            before = [costs[edge] for edge in path]
            for edge in (each for each in path if each not in checked):
                checked[edge] = best = self._settled(edge, fitting)
                costs[edge] = float(cycles[best]) if self.sizes[best] <= budget_bytes else inf
            if before == [costs[edge] for edge in path]:
                break
        path = self._path([costs[edge] if edge in checked else inf for edge in range(len(costs))])
        if not path:
            return None
        best_path = self._stretches([checked[edge] for edge in path])
        others = self._runners_up(costs, fitting(slice(None)), budget_bytes, best_path)
        total = sum(costs[edge] for edge in path) + self.survey.fixed_cycles
        return Shortlist((*best_path, *others), best_path, total)

    def _runners_up(
        self, costs: list[float], cycles: Floats, budget_bytes: int, best: tuple[Stretch, ...]
    ) -> list[Stretch]:
        entries, candidates = self.entries, self.survey.candidates
        before, after = np.array(self._totals(costs)[0]), np.array(self._to_the_end(costs))
        regrets = before[entries.first] + cycles + after[entries.last + 1] - before[-1]
        shares = regrets / (1 + np.abs(entries.cycles))
        near = np.flatnonzero(
            (shares <= _MOST_REGRET)
            & ((self.kinds[entries.tiling] >= 0) | (entries.last > entries.first))
        )
        near = near[shares[near].argsort(kind="stable")]
        # The best of each kind for some stages is worth more than a second of the same kind.
        edges = entries.last[near] * self.stages + entries.first[near]
        _, leaders = np.unique(8 * edges + self.kinds[entries.tiling[near]], return_index=True)
        ranks = shares[near] * _SECOND_OF_A_KIND + 0.02
        ranks[leaders] = shares[near[leaders]]
        near = near[ranks.argsort(kind="stable")][: np.count_nonzero(ranks <= _MOST_REGRET)]
        problem = self.survey.problem
        allowance = _STAGES_PER_EFFORT * problem.options.effort**2 * (1 + is_small(problem))
        others, seen = [], {*best}
        for entry in near.tolist():
            if allowance <= 0:
                break
            for stretch in {*self._stretches([entry])} - seen:
                seen.add(stretch)
                allowance -= stretch.last + 1 - stretch.first
                if (size := candidates.least_bytes(stretch)) is not None and size <= budget_bytes:
                    others.append(stretch)
        return others

    def _settled(self, edge: int, costs_of: Callable[[slice], Floats | Ints]) -> int:
        """The edge's best entry, once that has its exact bytes."""
        entries, own = self.entries, slice(*self.bounds[edge : edge + 2])
        while True:
            costs = costs_of(own)
            best = int(own.start + costs.argmin())
            if self.exact[best] or costs[best - own.start] >= _NEVER:
                return best
            [stretch] = self._stretches([best])
            size = self.survey.candidates.least_bytes(stretch)
            same = entries.tiling[own] == entries.tiling[best]
            self.sizes[own][same] += _NEVER if size is None else size - entries.map_bytes[best]
            self.exact[own] |= same

    def _stretches(self, chosen: Sequence[int]) -> tuple[Stretch, ...]:
        """Without the stages that run whole, which are always candidates."""
        first, last, tiling = self.entries[:3]
        found = (Stretch(int(first[n]), int(last[n]), self.tilings[tiling[n]]) for n in chosen)
        return tuple(each for each in found if each.tiling.height or each.first < each.last)

    def _totals(
        self, costs: Sequence[float], combine: Callable[[float, float], float] = float.__add__
    ) -> tuple[list[float], list[int]]:
        """The least from the start to each cut, and the edge that leads there."""
        totals, through = [0.0, *[inf] * self.stages], [-1] * (self.stages + 1)
        for edge, cost in enumerate(costs):
            if cost < inf:
                first, stop = self.edges[edge]
                if (total := combine(totals[first], cost)) < totals[stop]:
                    totals[stop], through[stop] = total, edge
        return totals, through

    def _to_the_end(self, costs: list[float]) -> list[float]:
        totals = [*[inf] * self.stages, 0.0]
        for (first, stop), cost in zip(reversed(self.edges), reversed(costs), strict=True):
            if cost + totals[stop] < totals[first]:
                totals[first] = cost + totals[stop]
        return totals

    def _path(self, costs: Sequence[float]) -> list[int]:
        """The edges of the shortest path, or none."""
        (_, through), path, cut = self._totals(costs), [], self.stages
        while through[cut] >= 0:
            path.append(through[cut])
            cut = self.edges[path[-1]][0]
        return path[::-1]
