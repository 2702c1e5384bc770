"""What buffers ask of a memory."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from cascader.schedule.overlap import saved_bytes


class Sharing(NamedTuple):
    """How a buffer may lie over an older one, `source`, which dies as this one is filled.

    A cascade runs one way, so all buffers that are born together must take the same side.
    """

    source: int
    below_bytes: int | None = None  # if it starts at least this far below the source's start
    above_bytes: int | None = None  # if it ends at least this far above the source's end
    in_place: bool = False  # if it starts exactly where the source does


class Claim(NamedTuple):
    size: int
    first: int  # slots of time, inclusive
    last: int
    sharing: Sharing | None = None


def live_bytes(requests: Sequence[Claim]) -> list[int]:
    """The least memory that each slot needs, with every permitted overlap used in full."""
    changes = [0] * (max((request.last for request in requests), default=0) + 2)
    tenants: dict[tuple[int, int], list[tuple[int, int]]] = defaultdict(list)
    for request in sorted(requests, key=lambda each: each.last):
        changes[request.first] += request.size
        changes[request.last + 1] -= request.size
        if sharing := request.sharing:
            leads = [0] if sharing.in_place else [sharing.below_bytes, sharing.above_bytes]
            lead = min(each for each in leads if each is not None)
            tenants[request.first, sharing.source].append((request.size, lead))
    for (slot, source), sizes_and_leads in tenants.items():
        saved = saved_bytes(requests[source].size, sizes_and_leads)
        changes[slot] -= saved
        changes[slot + 1] += saved
    return list(accumulate(changes))[:-1]
