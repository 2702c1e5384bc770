"""The analysis of response times, against hand calculation and against the simulation."""

import random

import numpy as np

from cascader.application.response import NEVER, Turn, tolerances, worst_responses
from cascader.application.simulation import Player, response_of, worst_found


def test_whole_turns_make_a_later_request_the_worst():
    """Davis and others (2007): the first turn of the last model takes 300, and its second 350."""
    turns = [Turn(period, period, 100, 100, 0) for period in (250, 350, 350)]
    assert worst_responses(turns) == [200, 300, 350]


def test_an_interrupter_waits_for_one_call_and_delays_the_whole_turn():
    turns = [Turn(20, 5, 2, 2, 0), Turn(100, 100, 30, 3, 1)]
    assert worst_responses(turns) == [3 + 2, 30 + 2 * 2]


def test_more_work_than_time_has_no_bound():
    assert worst_responses([Turn(10, 10, 6, 6, 0), Turn(10, 10, 5, 5, 0)]) == [11, NEVER]


def test_the_tolerance_is_the_longest_blocking_that_meets_the_deadline():
    # Blocked for 8, it starts at 8 + 4 + 4 and ends at 21. Blocked for 12, it meets a third.
    costs, periods = np.array([[4, 5], [4, 30]]), np.array([10, 100])
    assert tolerances(costs, periods, np.zeros(2, int), 26).tolist() == [11, -1]


def random_schedule(generator):
    turns, calls = [], []
    for index in range(generator.randint(2, 5)):
        calls.append([generator.randint(100, 900) for _ in range(generator.randint(1, 4))])
        period = generator.randint(2, 8) * sum(calls[-1]) + generator.randrange(999)
        turns.append(Turn(period, 0, sum(calls[-1]), max(calls[-1]), generator.randint(0, index)))
    players = [
        Player(
            turn.period, calls[i], {j for j, other in enumerate(turns) if i < other.interrupters}
        )
        for i, turn in enumerate(turns)
    ]
    return turns, players


def test_no_simulated_turn_is_later_than_the_bound_and_the_bound_is_close():
    generator, ratios = random.Random(0), []
    for _ in range(80):
        turns, players = random_schedule(generator)
        for model, bound in enumerate(worst_responses(turns)):
            if bound < NEVER:
                ratios.append(response_of(worst_found(players, model, seeds=8)) / bound)
    assert len(ratios) > 150 and max(ratios) <= 1
    assert np.median(ratios) > 0.99
