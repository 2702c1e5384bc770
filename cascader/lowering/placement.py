"""Addresses for buffers with known lifetimes, some of which may overlap.

Largest first at the lowest address usually reaches the live-bytes bound. It fails where outputs
lie over their inputs, since each such pair must shift one way or the other. Then a backtracking
search takes the buffers in order of birth and tries each at the ends of the gaps open to it.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cascader.device.memory import ALIGNMENT
from cascader.integers import round_up
from cascader.lowering.claims import Claim, Sharing, live_bytes
from cascader.lowering.stacking import MOST_CLAIMS, stacked

_TRIES_PER_REQUEST = 12
_BISECTIONS = 5


class Placement(NamedTuple):
    offsets: list[int]
    height: int
    crowded_slot: int | None  # if `height` is above the target, where room ran out


def place(requests: Sequence[Claim], target_bytes: int, *, quickly: bool = False) -> Placement:
    """Offsets that stay within `target_bytes` if that can be found, and else as low as can be."""
    placer = _Placer(requests)
    live = live_bytes(requests)
    bound = max(live)
    crowded = live.index(bound)
    may_stack = 0 < len(placer.by_birth) <= MOST_CLAIMS
    offsets = placer.largest_first()
    if quickly and may_stack and placer.height(offsets) > target_bytes:
        offsets = min(offsets, stacked(requests, target_bytes), key=placer.height)
    height = placer.height(offsets)
    low = goal = max(bound, target_bytes) // ALIGNMENT * ALIGNMENT
    for attempt in range(0 if quickly else _BISECTIONS + 1):
        if height <= low:
            break
        found, stuck = placer.within(goal)
        if found is not None:
            offsets, height = found, placer.height(found)
        else:
            low = goal + ALIGNMENT
            crowded = stuck if attempt == 0 and bound <= target_bytes else crowded
            if attempt == 0 and may_stack:
                offsets = min(offsets, stacked(requests, goal), key=placer.height)
                height = placer.height(offsets)
        # A miss is usually a near one, so look close to the bound first.
        goal = low + round_up((height - low) // 8, ALIGNMENT)
    return Placement(offsets, height, crowded if height > target_bytes else None)


class _Placer:
    def __init__(self, requests: Sequence[Claim]) -> None:
        self.requests = requests
        self.sources = {request.sharing.source for request in requests if request.sharing}
        self.by_birth = sorted(
            (index for index, request in enumerate(requests) if request.size),
            key=self._turn,
        )
        self.elders: list[list[int]] = [[] for _ in requests]  # alive when each is born
        self.neighbours: list[list[int]] = [[] for _ in requests]
        self.sharers: dict[int, list[int]] = defaultdict(list)  # by their first slot
        alive: list[int] = []
        for index in self.by_birth:
            alive = [other for other in alive if requests[other].last >= requests[index].first]
            if requests[index].sharing:
                self.sharers[requests[index].first].append(index)
            self.elders[index] = alive
            self.neighbours[index] += alive
            for other in alive:
                self.neighbours[other].append(index)
            alive = [*alive, index]

    def height(self, offsets: list[int]) -> int:
        return max((o + r.size for o, r in zip(offsets, self.requests, strict=True)), default=0)

    def largest_first(self) -> list[int]:
        requests = self.requests
        offsets = [-1 if request.size else 0 for request in requests]
        ceiling = 2 * sum(request.size for request in requests)
        for index in sorted(self.by_birth, key=lambda i: -requests[i].size):
            placed = [other for other in self.neighbours[index] if offsets[other] >= 0]
            offsets[index] = next(self._gaps(index, placed, offsets, ceiling))[0]
        return offsets

    def within(self, height: int) -> tuple[list[int] | None, int]:
        """Offsets within `height`, or None and the furthest slot that the search reached."""
        order, offsets = self.by_birth, [0] * len(self.requests)
        dead_ends: set[tuple[int, ...]] = set()
        stack: list[list[int]] = []
        furthest = 0
        for _ in range(_TRIES_PER_REQUEST * len(order) + 1):
            if len(stack) == len(order):
                return offsets, 0
            index = order[len(stack)]
            furthest = max(furthest, self.requests[index].first)
            # What lies ahead depends only on where the living buffers are.
            state = (index, *(offsets[elder] for elder in self.elders[index]))
            stack.append([] if state in dead_ends else self._choices(index, offsets, height))
            dead_ends.add(state)
            while stack and not stack[-1]:
                stack.pop()
            if not stack:
                break
            offsets[order[len(stack) - 1]] = stack[-1].pop()
        return None, furthest

    def _turn(self, index: int) -> tuple[int, bool, bool, int]:
        """By birth. A model's input is born in the first slot, but before what lies over it."""
        request = self.requests[index]
        over_an_input = request.sharing is not None and request.first == 0
        return request.first, self._is_local(index), over_an_input, -request.size

    def _is_local(self, index: int) -> bool:
        request = self.requests[index]
        return request.first == request.last and not request.sharing and index not in self.sources

    def _choices(self, index: int, offsets: list[int], height: int) -> list[int]:
        """The offsets worth trying, best last."""
        gaps = list(self._gaps(index, self.elders[index], offsets, height))
        if self._is_local(index):  # it leaves no trace in later slots, so the best fit will do
            return [min(gaps, key=lambda gap: gap[1] - gap[0])[0]] if gaps else []
        top = height - self.requests[index].size
        ends = dict.fromkeys(end for gap in gaps for end in gap)
        if leads := self._room_for_tenant(index):
            shifted = (
                (low, high, end) for low, high in gaps for end in (low + leads[0], high - leads[1])
            )
            ends |= dict.fromkeys(end for low, high, end in shifted if low <= end <= high)
        return sorted(ends, key=lambda end: (min(end, top - end), end), reverse=True)

    def _room_for_tenant(self, index: int) -> tuple[int, int] | None:
        """Below and above a source. Of several that die together, each needs its own."""
        born = self.sharers.get(self.requests[index].last, ())
        sharings = {each.source: each for n in born if (each := self.requests[n].sharing)}
        if len(sharings) < 2 or index not in sharings:
            return None
        return sharings[index].below_bytes or 0, sharings[index].above_bytes or 0

    def _gaps(
        self, index: int, others: list[int], offsets: list[int], height: int
    ) -> Iterator[tuple[int, int]]:
        """The lowest and highest offset of each run of offsets that a buffer may take."""
        barred: list[tuple[int, int]] = []
        size = self.requests[index].size
        for other in others:
            at, theirs = offsets[other], self.requests[other]
            if theirs.sharing or other in self.sources:
                apart = self._barred(index, other, others, offsets)
                barred += [(at + low, at + high) for low, high in apart]
            else:
                barred.append((at - size, at + theirs.size))
        start, top = 0, height - size
        for low, high in sorted(barred):
            if start <= low and start <= top:
                yield start, min(low, top)
            if high > start:
                start = high
        if start <= top:
            yield start, top

    def _barred(
        self, index: int, other: int, placed: list[int], offsets: list[int]
    ) -> list[tuple[int, int]]:
        """Open intervals of distances from `other`'s offset at which `index` may not start."""
        ours, theirs = self.requests[index], self.requests[other]
        if theirs.sharing and theirs.sharing.source == index:
            sharing = self._narrowed(other, index, placed, offsets)
            return [(-high, -low) for low, high in _over(theirs.size, ours.size, sharing)]
        if ours.sharing and ours.sharing.source == other:
            return _over(ours.size, theirs.size, self._narrowed(index, index, placed, offsets))
        return [(-ours.size, theirs.size)]

    def _narrowed(self, tenant: int, moving: int, placed: list[int], offsets: list[int]) -> Sharing:
        """The tenant's sharing, less any side that those born with it have ruled out."""
        sharing = self.requests[tenant].sharing
        assert sharing is not None
        for sibling in self.sharers[self.requests[tenant].first]:
            size, _, _, its = self.requests[sibling]
            if sibling == tenant or its is None or sibling not in placed:
                continue
            if its.source == moving:  # two would take sides at once
                sharing = sharing._replace(above_bytes=None)
            elif its.source in placed:
                distance, source_size = (
                    offsets[sibling] - offsets[its.source],
                    self.requests[its.source].size,
                )
                if not may_run_down(distance, size, source_size, its.below_bytes):
                    sharing = sharing._replace(below_bytes=None)
                if not may_run_down(
                    source_size - size - distance, size, source_size, its.above_bytes
                ):
                    sharing = sharing._replace(above_bytes=None)
        return sharing


def may_run_down(distance: int, size: int, source_size: int, lead_bytes: int | None) -> bool:
    """With a tenant that starts `distance` after its source. Mirrored, the same holds for up."""
    apart = distance <= -size or distance >= source_size
    return apart or (lead_bytes is not None and distance <= -lead_bytes)


def _over(size: int, source_size: int, sharing: Sharing) -> list[tuple[int, int]]:
    if sharing.in_place:
        return [(-size, 0), (0, source_size)]
    below = size if sharing.below_bytes is None else min(sharing.below_bytes, size)
    above = size if sharing.above_bytes is None else min(sharing.above_bytes, size)
    low, high = -below, source_size + above - size
    return [(low, high)] if low < high else []
