"""The shortest path against every cover, each timed forwards, one cycle after another."""

import random
from itertools import combinations, pairwise, product
from typing import NamedTuple

import pytest

from cascader.engine.calling import call
from cascader.schedule.cascade import Cascade
from cascader.search.freedom import Means
from cascader.search.solver import Terms

STAGES = 5
EVERY_PATH = Terms(paths=1000)


class Price(NamedTuple):
    sram_bytes: int
    apart_bytes: int
    cycles: float
    idle_cycles: float
    load_cycles: float
    ahead_cycles: float
    drag: float
    restart_cycles: float
    load_bytes: int
    slices: int
    steps: int
    techniques: int = 0


class Candidate(NamedTuple):
    price: Price
    cascade: Cascade
    loads: tuple[tuple[int, float], ...]


class Proposal(NamedTuple):
    candidates: tuple[Candidate, ...]
    cycles: float
    needs: tuple[int, ...]


def fastest(starting, budget, terms):
    return call("shortest_path", Proposal | None, starting, budget, terms)


def paced(passes, budget, terms):
    return call("paced", tuple[Proposal, list[int]], passes, budget, terms)


def loading(first, last, maps, cycles, size, idle=None, slices=1, steps=1):
    """One that buffers `size` bytes, which load at a byte a cycle."""
    times = cycles, cycles if idle is None else idle, size * slices, size
    price = Price(maps + size, maps + size, *times, 0, 0, size, slices, steps)
    return Candidate(price, Cascade(first, last), ((size, size),) * bool(size))


def simulated(cover, budget):
    """Each load runs as soon as all up to its use have room for it, in the cycles left idle."""
    cover = [each.price for each in cover]
    sizes = [each.load_bytes for each in cover]
    left, cycles = [*sizes], 0
    for now, each in enumerate(cover):
        cycles += left[now] + each.cycles
        left[now] = 0
        for _ in range(int(each.idle_cycles)):
            due = next((n for n, rest in enumerate(left) if rest), now)
            spans = range(now, due)
            if spans and all(
                cover[n].sram_bytes + sum(sizes[n + 1 : due + 1]) <= budget for n in spans
            ):
                left[due] -= 1
    return cycles


def random_runs(seed, most_load):
    chance = random.Random(seed)

    def candidate(first, stop):
        cycles, size = chance.randint(1, 30), chance.randint(0, most_load)
        return loading(
            first, stop - 1, chance.randint(1, 30), cycles, size, chance.randint(0, cycles)
        )

    return {
        run: [candidate(*run) for _ in range(chance.randint(run[1] == run[0] + 1, 2))]
        for run in combinations(range(STAGES + 1), 2)
    }


def covers_of(runs):
    all_cuts = (cuts for count in range(STAGES) for cuts in combinations(range(1, STAGES), count))
    return [c for cuts in all_cuts for c in product(*map(runs.get, pairwise((0, *cuts, STAGES))))]


def by_first_stage(runs):
    return [[c for run in runs for c in runs[run] if run[0] == first] for first in range(STAGES)]


@pytest.mark.parametrize("seed", range(10))
def test_without_loads_the_shortest_path_is_the_best_of_all_covers(seed):
    runs = random_runs(seed, 0)
    covers = [
        (max(c.price.sram_bytes for c in x), sum(c.price.cycles for c in x))
        for x in covers_of(runs)
    ]
    assert fastest(by_first_stage(runs), min(covers)[0] - 1, Terms()) is None
    for budget in range(min(covers)[0], 31):
        found = fastest(by_first_stage(runs), budget, Terms())
        assert found.cycles == min(cycles for size, cycles in covers if size <= budget)
        assert max(found.needs) == max(each.price.sram_bytes for each in found.candidates) <= budget
        assert [stage for each in found.candidates for stage in each.cascade.stages] == [
            *range(STAGES)
        ]


@pytest.mark.parametrize("seed", range(10))
def test_loads_that_start_late_take_the_time_of_loads_that_start_early(seed):
    runs = random_runs(seed, 20)
    for budget in (35, 50, 70, 200):
        covers = [
            each for each in covers_of(runs) if max(c.price.sram_bytes for c in each) <= budget
        ]
        times = [simulated(cover, budget) for cover in covers]
        assert [paced(cover, budget, Terms())[0].cycles for cover in covers] == times
        if covers:
            found = fastest(by_first_stage(runs), budget, EVERY_PATH)
            assert found.cycles == simulated(found.candidates, max(found.needs))
            assert max(found.needs) <= budget
            assert found.cycles <= min(times) * 1.02


def test_a_load_starts_in_the_last_pass_that_hides_it():
    passes = [loading(n, n, 10, 20, size) for n, size in enumerate((0, 0, 0, 30))]
    proposal, starts = paced(passes, 100, Terms())
    assert (proposal.cycles, proposal.needs, starts) == (80, (10, 40, 40, 40), [1])
    assert paced(passes, 100, Terms(Means.PREFETCH))[0].cycles == 80 + 10


@pytest.mark.parametrize(("size", "budget"), [*product((4, 15), (25, 30, 45, 60, 200))])
def test_slices_take_the_time_of_as_many_passes(size, budget):
    first, last = loading(0, 0, 10, 50, 0), loading(2, 2, 5, 10, 20)
    found = fastest([[first], [loading(1, 1, 10, 40, size, slices=4)], [last]], budget, Terms())
    assert found.cycles == simulated([first, *[loading(1, 1, 10, 10, size)] * 4, last], budget)


def test_a_fine_on_steps_changes_the_choice():
    fast, small = loading(0, 0, 20, 10, 0, steps=3), loading(0, 0, 15, 19, 0)
    assert fastest([[fast, small]], 20, Terms(step_cycles=4)).candidates == (fast,)
    assert fastest([[fast, small]], 20, Terms(step_cycles=5)).candidates == (small,)
