"""The schedule, played out call by call. It shares no arithmetic with the analysis."""

import random
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

_MOST_CALLS = 5_000  # in one run


class Player(NamedTuple):
    """A model. Earlier ones are more urgent, and times are cycles."""

    period: int
    calls: Sequence[int]
    interrupts: Collection[int]


class TimeSlice(NamedTuple):
    """One call of the driver."""

    model: int
    start: int
    end: int
    requested: int  # when its turn was asked for
    is_last: bool


def play(
    players: Sequence[Player], first_requests: Sequence[int], until: int
) -> Iterator[TimeSlice]:
    """Each model asks for a turn once a period, and the most urgent that may run has the NPU."""
    requests, done = list(first_requests), [0] * len(players)
    now = 0
    for _ in range(_MOST_CALLS):
        now = max(now, min(requests))
        if now >= until:
            return
        begun = [model for model, calls in enumerate(done) if calls]
        model = next(
            model
            for model, player in enumerate(players)
            if model in begun
            or (requests[model] <= now and all(other in player.interrupts for other in begun))
        )
        calls = players[model].calls
        end, done[model] = now + calls[done[model]], (done[model] + 1) % len(calls)
        yield TimeSlice(model, now, end, requests[model], not done[model])
        requests[model] += 0 if done[model] else players[model].period
        now = end


def worst_found(players: Sequence[Player], model: int, seeds: int = 0) -> list[TimeSlice]:
    """The calls up to the end of the slowest turn of `model` that any trial shows.

    The trials have everything ask at once: on an idle NPU, and just after each less urgent model
    has begun its turn or its longest call. `seeds` more have random phases.
    """
    runs = (_until_slowest(players, model, each) for each in _trials(players, model, seeds))
    return max(runs, key=response_of)


def response_of(run: Sequence[TimeSlice]) -> int:
    return run[-1].end - run[-1].requested if run else 0


def _trials(players: Sequence[Player], model: int, seeds: int) -> Iterator[list[int]]:
    yield [0] * len(players)
    for blocker in range(model + 1, len(players)):
        calls = list(players[blocker].calls)
        for begun in {0, sum(calls[: calls.index(max(calls))])}:
            yield [0 if other == blocker else begun + 1 for other in range(len(players))]
    for seed in range(seeds):
        generator = random.Random(seed)
        longest = max(sum(player.calls) for player in players)
        yield [generator.randrange(min(player.period, 2 * longest)) for player in players]


def _until_slowest(players: Sequence[Player], model: int, first: Sequence[int]) -> list[TimeSlice]:
    run = list(play(players, first, max(first) + 3 * max(player.period for player in players)))
    ends = (index for index, each in enumerate(run) if each.model == model and each.is_last)
    slowest = max(ends, key=lambda index: run[index].end - run[index].requested, default=-1)
    return run[: slowest + 1]
