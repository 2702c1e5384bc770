"""When each load of weights or of a table is issued, and where the weights go.

Loads are issued in the order of their use, each as soon as there is a hole in SRAM that stays free
until its last use, and the DMA engine would take it without holding up a kernel. Double buffering
and fetching many operators ahead are both just that rule, in little room and in much. A load that
finds no hole in time goes to the room that the floorplan kept for it. Only a booked load starts
beside a quiet cascade: another would take from that what it gained, and leave the bus idle later.

Positions count the program's kernels and CPU operators. A load at position p precedes step p.
"""

from bisect import insort
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cascader.program.steps import Span

# The step before may still be running, so memory is free without a stall only a step later.
_SETTLED = 2


class Tenant(NamedTuple):
    """SRAM that is in use from one position to another, inclusive."""

    start: int
    stop: int
    first: int
    last: int


@dataclass(eq=False)
class Load:
    source: Span
    part: int
    cycles: int
    earliest: int
    first_use: int
    last_use: int
    offset: int  # its home: in SRAM, or for a table in the table memory
    room: Tenant | None  # the SRAM kept for its cascade's weights; None for a table
    booked_from: int | None = None  # the position from which its home is kept for it
    issued_at: int = 0


def schedule_loads(
    loads: Sequence[Load],
    shares: Sequence[float],
    quiet: Collection[int],
    feature_maps: Sequence[Tenant],
    budget_bytes: int,
) -> None:
    """Settles the `issued_at` and `offset` of each load. They come in order of first use.

    `shares` are the cycles of loading that fit beside each step.
    """
    holes, final = _Holes(feature_maps, loads, budget_bytes), {load.room: load for load in loads}
    awaited: dict[int, float] = {}  # by position, all the loading that must be done by then
    issued = done = 0.0
    position = 0
    for load in loads:
        # Later loads of the same cascade rely on their homes, so this one keeps out of them.
        alone = final[load.room] is load
        holes.admit(load)
        while True:
            due, running = position == load.first_use, position - 1
            reached = done + (shares[running] if position else 0)
            is_own = load.room is not None and running >= load.room.first
            is_booked = load.booked_from is not None and running >= load.booked_from
            is_welcome = is_own or is_booked or running not in quiet
            may_start = position >= load.earliest and is_welcome
            ready = due or (may_start and issued <= reached)
            if ready and (load.room is None or holes.take(load, position, alone, due)):
                break
            done = max(min(reached, issued), awaited.get(position, 0))
            position += 1
        load.issued_at = position
        awaited[load.first_use] = issued = issued + load.cycles


class _Holes:
    def __init__(
        self, feature_maps: Sequence[Tenant], loads: Sequence[Load], budget_bytes: int
    ) -> None:
        self._booked = {
            load: Tenant(load.offset, load.offset + load.source.length, first, load.last_use)
            for load in loads
            if (first := load.booked_from) is not None
        }
        self._unborn = sorted([*feature_maps, *self._booked.values()], key=lambda each: -each.first)
        self._tenants: list[Tenant] = []  # by address
        self._budget_bytes = budget_bytes
        self._no_change_until = 0

    def admit(self, load: Load) -> None:
        """Takes account of the feature maps that appear before `load` is done with."""
        while self._unborn and self._unborn[-1].first <= load.last_use:
            insort(self._tenants, self._unborn.pop())
        if load in self._booked:
            self._tenants.remove(self._booked[load])
        self._no_change_until = 0

    def take(self, load: Load, position: int, alone: bool, due: bool) -> bool:
        offset = self._find(load, position, alone) if position >= self._no_change_until else None
        if offset is None and not due:
            return False
        load.offset = load.offset if offset is None else offset
        insort(
            self._tenants, Tenant(load.offset, load.offset + load.source.length, 0, load.last_use)
        )
        return True

    def _find(self, load: Load, position: int, alone: bool) -> int | None:
        assert load.room is not None
        self._tenants = tenants = [t for t in self._tenants if t.last + _SETTLED > position]
        size, home = load.source.length, load.offset
        if all(tenant.stop <= home or tenant.start >= home + size for tenant in tenants):
            return home
        offset = 0
        for start, stop, _, _ in tenants if alone else sorted([*tenants, load.room]):
            if offset + size <= start:
                break
            offset = max(offset, stop)
        if offset + size <= self._budget_bytes:
            return offset
        self._no_change_until = min(tenant.last for tenant in tenants) + _SETTLED
        return None
