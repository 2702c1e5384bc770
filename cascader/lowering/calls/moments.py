"""When each call ends: a shortest path through the moments at which one could."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_OVERRUN_WEIGHT = 1e4


def cheapest_ends(clock: Floats, tolls: Floats, room_cycles: float, call_cycles: int) -> list[int]:
    """Indices of the moments at which to cut, between the first and the last.

    `clock` is the time of each moment. A cut at one adds its toll to the call on either side. No
    call is longer than `room_cycles`, if that can be helped.
    """
    costs, previous = np.zeros(len(clock)), np.zeros(len(clock), np.int64)
    earliest = np.searchsorted(clock, clock - room_cycles)
    for end in range(1, len(clock)):
        starts = slice(min(earliest[end], end - 1), end)
        lengths = clock[end] - clock[starts] + tolls[starts] + tolls[end]
        # To run over is far worse than any number of calls, and worse the further it goes.
        totals = costs[starts] + _OVERRUN_WEIGHT * np.maximum(lengths - room_cycles, 0) ** 2
        best = int(totals.argmin())
        costs[end], previous[end] = (
            totals[best] + call_cycles + 2 * tolls[end] + 1,
            starts.start + best,
        )
    ends, at = [], int(previous[-1])
    while at:
        ends.append(at)
        at = int(previous[at])
    return ends[::-1]
