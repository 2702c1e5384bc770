"""The joint choice, against an enumeration of every variant and every way to interrupt."""

import itertools
import random

import pytest

from cascader.application.choice import Rules, Variant, Workload, front
from cascader.application.response import NEVER, Turn, worst_responses

CALL = 10


def random_demands(generator, models, variants):
    demands = []
    for _ in range(models):
        period = int(10 ** generator.uniform(4, 5.3))
        fastest, size = period * generator.uniform(0.02, 0.12), generator.randint(200, 3000)
        own = []
        for _ in range(variants):
            scratch, kept = generator.random(), generator.random()
            cycles = int(fastest * (1 + 1.5 * (1 - scratch) ** 2) * (3 - 2 * kept))
            sizes = int(size * (0.4 + scratch)), int(size * kept), generator.randint(900, 1100)
            own.append(Variant(cycles, cycles + CALL, int(cycles * scratch / 6) + CALL + 1, *sizes))
        demands.append(Workload(period, int(period * generator.uniform(0.3, 1)), own))
    return sorted(demands, key=lambda each: each.deadline)


def enumerated(demands):
    """SRAM, flash and load of all that meet the deadlines. Cuts are free, and as fine as can be."""
    for chosen in itertools.product(*(each.variants for each in demands)):
        for interrupters in itertools.product(*(range(n + 1) for n in range(len(demands)))):
            turns = [
                Turn(demand.period, demand.deadline, own.turn_cycles, own.least_call_cycles, count)
                for demand, own, count in zip(demands, chosen, interrupters, strict=True)
            ]
            if all(r <= t.deadline for r, t in zip(worst_responses(turns), turns, strict=True)):
                stack = []
                for own, count in zip(chosen, interrupters, strict=True):
                    stack.append(own.scratch_bytes + max(stack[:count], default=0))
                yield (
                    max(stack) + sum(own.kept_bytes for own in chosen),
                    sum(own.flash_bytes for own in chosen),
                    sum(own.npu_cycles / d.period for own, d in zip(chosen, demands, strict=True)),
                )


@pytest.mark.parametrize("seed", range(4))
def test_it_finds_what_an_enumeration_finds(seed):
    demands = random_demands(random.Random(seed), 3, 4)
    flash = 3000 if seed % 2 else NEVER
    every = [each for each in enumerated(demands) if each[1] <= flash]
    found = front(demands, Rules(0, flash_bytes=flash))
    assert every and found[0].sram_bytes == min(every)[0]
    for budget, _, _ in every:
        best = min(load for sram, _, load in every if sram <= budget)
        assert min(s.load for s in found if s.sram_bytes <= budget) == pytest.approx(best)


def test_thinning_stays_within_two_percent_of_the_exhaustive_search():
    generator, compared = random.Random(1), 0
    for _ in range(4):
        demands = random_demands(generator, 4, 16)
        exact = front(demands, Rules(CALL, most_pairs=10**8))
        for best in exact[:: max(len(exact) // 3, 1)]:
            found = front(demands, Rules(CALL, sram_bytes=best.sram_bytes, most_pairs=40_000))
            assert best.load <= found[-1].load <= 1.02 * best.load
            compared += 1
    assert compared > 8


def test_only_a_deadline_makes_one_model_interrupt_another():
    long = Workload(10_000, 10_000, [Variant(900, 910, 50, 1000, 0, 0)])

    def beside(deadline, **rules):
        short = Workload(2000, deadline, [Variant(90, 100, 100, 64, 8, 0)])
        return front([short, long], Rules(CALL, **rules))

    [relaxed], [urgent] = beside(1010), beside(420)
    assert (relaxed.interrupters, relaxed.sram_bytes) == ((0, 0), 1008)
    assert (urgent.interrupters, urgent.sram_bytes) == ((0, 1), 1072)
    assert urgent.longest_calls[1] == 320 and urgent.turn_cycles[1] == 900 + 3 * CALL
    assert beside(149) == beside(420, may_interrupt=False) == beside(420, sram_bytes=1071) == []
