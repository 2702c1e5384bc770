"""Response-time analysis: the longest that a model can wait for its outputs.

Models have fixed priorities and come in that order, the most urgent first. A turn starts only when
no more urgent model is waiting. Once started, it gives way between two calls of the driver to the
first few models, its interrupters, and to no others. These are the preemption thresholds of Wang
and Saksena (1999), with Regehr's correction (2002), and with a call that cannot be interrupted.

Times are cycles. Each function judges many applications at once, one in each row.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from cascader.integers import Ints

NEVER = 1 << 60  # in place of a time that is not bounded
_MOST_TURNS = 200  # of one model, without the NPU falling idle; a longer backlog is not followed
_TOLERANCE_BITS = 12


class Turn(NamedTuple):
    """What one model asks of the NPU."""

    period: int  # the least time between two requests
    deadline: int
    cycles: int  # of a whole turn, at most
    longest_call: int
    interrupters: int  # this many of the most urgent models may interrupt it


def worst_responses(turns: Sequence[Turn]) -> list[int]:
    costs = np.array([[turn.cycles for turn in turns]])
    periods = np.array([turn.period for turn in turns])
    found = []
    for index, turn in enumerate(turns):
        waits = np.array([blocking(turns, index)[0]])
        shares = costs[:, : index + 1], periods[: index + 1], np.array([turn.interrupters])
        found.append(int(responses(*shares, waits)[0]))
    return found


def blocking(turns: Sequence[Turn], index: int) -> tuple[int, int | None]:
    """The longest that a less urgent model keeps this one from starting, and which model does."""
    waits = (
        (turn.longest_call if index < turn.interrupters else turn.cycles, other)
        for other, turn in enumerate(turns)
        if other > index
    )
    return max(waits, default=(0, None))


def responses(
    costs: Ints, periods: Ints, interrupters: Ints, blocked: Ints, limit: int = NEVER
) -> Ints:
    """Of the model in the last column of `costs`, or NEVER. Above `limit` it need not be exact."""
    worst = np.full(len(costs), NEVER)
    rows = np.flatnonzero((costs / periods).sum(axis=1) < 1)
    horizon = min(_MOST_TURNS * int(periods[-1]), NEVER // 4)
    busy = _settle(blocked[rows], costs[rows], lambda t: -(-t // periods), horizon)
    rows, busy = rows[busy <= horizon], busy[busy <= horizon]
    worst[rows] = 0
    # A turn that is not interrupted pushes urgent work onto the next, which may so be the worst.
    for earlier in range(_MOST_TURNS):
        requested = earlier * int(periods[-1])
        pending = (busy > requested) & (worst[rows] <= limit)
        rows, busy = rows[pending], busy[pending]
        if not len(rows):
            break
        ahead = blocked[rows] + earlier * costs[rows, -1]
        end = _end_of_turn(costs[rows], periods[:-1], interrupters[rows], ahead, horizon)
        worst[rows] = np.maximum(worst[rows], end - requested)
    return worst


def tolerances(costs: Ints, periods: Ints, interrupters: Ints, deadline: int) -> Ints:
    """The longest blocking with which the last model meets its deadline; -1 if there is none."""

    def response(rows: Ints, blocked: Ints) -> Ints:
        return responses(costs[rows], periods, interrupters[rows], blocked, deadline)

    # Blocking delays the response by at least its own length, so the slack bounds it.
    high = np.maximum(deadline - response(np.arange(len(costs)), np.zeros(len(costs), int)), -1)
    low, trial = np.minimum(high, 0), high.copy()
    for _ in range(_TOLERANCE_BITS):
        rows = np.flatnonzero(low < high)
        meets = response(rows, trial[rows]) <= deadline
        low[rows[meets]], high[rows[~meets]] = trial[rows[meets]], trial[rows[~meets]] - 1
        trial = (low + high + 1) // 2
    return low


def _end_of_turn(costs: Ints, periods: Ints, interrupters: Ints, ahead: Ints, most: int) -> Ints:
    own, urgent = costs[:, -1], costs[:, :-1]
    start = _settle(ahead, urgent, lambda t: t // periods + 1, most)
    breaking_in = urgent * (np.arange(len(periods)) < interrupters[:, None])
    served = (breaking_in * (start[:, None] // periods + 1)).sum(axis=1)
    return _settle(start + own - served, breaking_in, lambda t: -(-t // periods), most, start + own)


def _settle(
    fixed: Ints, costs: Ints, requests: Callable[[Ints], Ints], most: int, first: Ints | None = None
) -> Ints:
    """The least time from `first` on that holds `fixed` and all requests until then."""
    time = fixed + costs.sum(axis=1) if first is None else first.copy()
    rows = np.arange(len(time))
    while len(rows):
        later = fixed[rows] + (costs[rows] * requests(time[rows, None])).sum(axis=1)
        moving = (later > time[rows]) & (later <= most)
        time[rows] = np.maximum(later, time[rows])
        rows = rows[moving]
    return time
