"""The few cascades of a survey that deserve exact prices, for one budget.

The shortest path through the rough entries is checked against exact rings. Where a cascade turns
out larger, its entries are put right and the path is found again. Those on the last path are
listed, with those on paths that are nearly as short.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, lru_cache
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
_ROUGHNESS = 0.02
_NEVER = 1 << 60


class RoughPath(NamedTuple):
    stretches: tuple[Stretch, ...]  # without the stages that run whole
    cycles: float


class _Graph(NamedTuple):
    """Entries, grouped into edges from one cut to another."""

    entries: Entries
    bounds: Ints  # of each edge's entries
    edges: list[tuple[int, int]]


class Shortlists:
    def __init__(self, survey: Survey) -> None:
        self.survey, self._stages = survey, len(survey.problem.stages)
        self._graph = cache(self._graph_of)
        self._walk = lru_cache(maxsize=4)(self._walked)
        self.best_path, self.within = cache(self._best_path), cache(self._within)

    @cached_property
    def least(self) -> tuple[int, tuple[Stretch, ...]]:
        """The least SRAM of any schedule, and the striped cascades of one that takes no more."""
        ends: tuple[int, ...] = ()
        while True:
            size, path = _Walk(self.survey, self._graph(ends)).narrowest()
            # The lower the peak, the more stages are large enough to matter.
            more = self.survey.ends(size)
            if len(more) <= len(ends):
                return size, path
            ends = more

    def _best_path(self, budget_bytes: int, step_cycles: float) -> RoughPath | None:
        return self._walk(budget_bytes, step_cycles).path

    def _within(self, budget_bytes: int, step_cycles: float) -> tuple[Stretch, ...]:
        """Those of the best path, and then of paths that are nearly as short."""
        walk = self._walk(budget_bytes, step_cycles)
        return (*walk.path.stretches, *walk.runners_up()) if walk.path else ()

    def _walked(self, budget_bytes: int, step_cycles: float) -> "_Shortest":
        graph = self._graph(self.survey.ends(budget_bytes))
        return _Shortest(self.survey, graph, budget_bytes, step_cycles)

    def leaving_room(self, budget_bytes: int, step_cycles: float) -> list[tuple[Stretch, int]]:
        """The best path on which the next filter can load ahead. With each cascade's own budget."""
        graph = self._graph(self.survey.ends(budget_bytes))
        least = np.full(self._stages, _NEVER)
        np.minimum.at(least, graph.entries.last, graph.entries.sram_bytes)
        rooms = np.array(self.survey.next_load_bytes, np.int64)
        rooms *= least + rooms <= budget_bytes
        found = _Shortest(
            self.survey, graph, budget_bytes, step_cycles, rooms[graph.entries.last]
        ).also_buffered()
        return [(each, budget_bytes - int(rooms[each.last])) for each in found]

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


class _Shortest(_Walk):
    def __init__(
        self,
        survey: Survey,
        graph: _Graph,
        budget_bytes: int,
        step_cycles: float,
        margins: Ints | int = 0,
    ) -> None:
        super().__init__(survey, graph)
        self.sizes += margins
        self._budget_bytes = budget_bytes
        self._cycles = self.entries.cycles + step_cycles * self.entries.steps
        self._costs = np.minimum.reduceat(self._fitting(slice(None)), self.bounds[:-1]).tolist()
        self._on_path: list[int] = []
        self.path = self._corrected()

    def _fitting(self, own: slice) -> Floats:
        return np.where(self.sizes[own] <= self._budget_bytes, self._cycles[own], inf)

    def _corrected(self) -> RoughPath | None:
        costs, checked = self._costs, dict[int, int]()  # the best entry of an edge
        for _ in range(_ROUNDS):
            path = self._path(costs)
            before = [costs[edge] for edge in path]
            for edge in (each for each in path if each not in checked):
                checked[edge] = best = self._settled(edge, self._fitting)
                fits = self.sizes[best] <= self._budget_bytes
                costs[edge] = float(self._cycles[best]) if fits else inf
            if before == [costs[edge] for edge in path]:
                break
        else:
            path = self._path([cost if n in checked else inf for n, cost in enumerate(costs)])
        if self.stages and not path:
            return None
        self._on_path = path
        total = sum(costs[edge] for edge in path) + self.survey.fixed_cycles
        return RoughPath(self._stretches([checked[edge] for edge in path]), total)

    def also_buffered(self) -> list[Stretch]:
        """Those of the path, and for the same stages the best that have weights in SRAM."""

        def costs_of(own: slice) -> Floats:
            weights = self.entries.sram_bytes[own] > self.entries.map_bytes[own]
            return np.where(weights, self._fitting(own), inf)

        best = [self._settled(edge, costs_of) for edge in self._on_path]
        fitting = [each for each in best if self.sizes[each] <= self._budget_bytes]
        return [*(self.path.stretches if self.path else ()), *self._stretches(fitting)]

    def runners_up(self) -> Iterator[Stretch]:
        assert self.path is not None
        problem, seen = self.survey.problem, {*self.path.stretches}
        allowance = _STAGES_PER_EFFORT * problem.options.effort**2 * (1 + is_small(problem))
        for entry in self._by_regret().tolist():
            [stretch] = self._stretches([entry])
            if stretch not in seen:
                seen.add(stretch)
                if (self.survey.candidates.least_bytes(stretch) or inf) <= self._budget_bytes:
                    yield stretch
                if (allowance := allowance - len(range(stretch.first, stretch.last + 1))) <= 0:
                    return

    def _by_regret(self) -> Ints:
        """Striped entries, by how much longer the shortest path through each is."""
        entries, kinds = self.entries, self.kinds[self.entries.tiling]
        before, after = np.array(self._totals(self._costs)[0]), self._to_the_end(self._costs)
        through = (
            before[entries.first] + self._fitting(slice(None)) + np.take(after, entries.last + 1)
        )
        shares = (through - before[-1]) / (1 + np.abs(entries.cycles))
        is_striped = (kinds >= 0) | (entries.last > entries.first)
        near = np.flatnonzero((shares <= _MOST_REGRET) & is_striped)
        near = near[shares[near].argsort(kind="stable")]
        # The best of each kind for some stages is worth more than a second of the same kind.
        edges = entries.last[near] * self.stages + entries.first[near]
        _, leaders = np.unique(8 * edges + kinds[near], return_index=True)
        ranks = shares[near] * _SECOND_OF_A_KIND + _ROUGHNESS
        ranks[leaders] = shares[near[leaders]]
        ranked: Ints = near[ranks.argsort(kind="stable")]
        return ranked[: np.count_nonzero(ranks <= _MOST_REGRET)]
