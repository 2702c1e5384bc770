"""The stripes of one stage, when each runs, and which rows they leave alive."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cascader.integers import Ints, round_up
from cascader.schedule.problem import Access

_NEVER = 2**62
_PAST_THE_END = np.array([_NEVER])


class Ranges(NamedTuple):
    start: Ints
    stop: Ints


class Lane(NamedTuple):
    """The steps of one stage: each range of rows, in each band of columns."""

    rows: Ranges
    columns: Ranges
    time: Ints  # of each range of rows
    row_time: int  # how long one of its rows lasts in the steady state


class ReaderNeed(NamedTuple):
    """What one reader needs of a storage, in the storage's own rows and columns."""

    stage: int
    rows: Ranges
    columns: Ranges | None  # None unless there are several bands
    time: Ints
    row_time: int
    access: Access
    halo: int  # the rows that neighbouring stripes share


@lru_cache(maxsize=4096)
def stripes_of(extent: int, step: int, phase: int) -> Ranges:
    """Ranges of `step` positions that cover `extent`; the first has `phase` unless that is 0."""
    edges = np.array([0, *range(phase or step, extent, step), extent], dtype=np.int64)
    return Ranges(edges[:-1], edges[1:])


def covering(needs: list[Ranges], extent: int, quantum: int) -> Ranges:
    """Ranges that each hold those of all `needs`, and together leave no position out."""
    start = np.minimum.reduce([need.start for need in needs]) // quantum * quantum
    stop = np.minimum(round_up(np.maximum.reduce([need.stop for need in needs]), quantum), extent)
    start[0], stop[-1] = 0, extent
    start[1:] = np.minimum(start[1:], stop[:-1])
    return Ranges(start, stop)


def on_demand(starts: Ints, demands: list[ReaderNeed], row_time: int, step: int) -> Ints:
    """The time of each stripe: as late as its readers allow, and no faster than steady pace."""
    time = np.full(len(starts), _NEVER)
    for demand in demands:
        first_reader = demand.rows.stop.searchsorted(starts, "right")
        read = int(first_reader.searchsorted(len(demand.time)))
        np.minimum(time[:read], demand.time[first_reader[:read]], out=time[:read])
    pace = np.arange(len(starts)) * (step * row_time)
    time -= pace
    if time[-1] > _NEVER // 2:  # rows that nothing reads follow at the same pace
        unread = time > _NEVER // 2
        time[unread] = time[~unread][-1]
    return np.minimum.accumulate(time[::-1])[::-1] + pace


def oldest_row(demands: list[ReaderNeed], times: Ints, stages: Ints | int = 0) -> Ints:
    """At each of `times`, the lowest row that is yet to be read once it is the turn of `stages`."""
    oldest = None
    for demand in demands:
        next_reader = demand.time.searchsorted(times + (demand.stage < stages))
        row = np.concatenate((demand.rows.start, _PAST_THE_END))[next_reader]
        oldest = row if oldest is None else np.minimum(oldest, row)
    assert oldest is not None
    return oldest
