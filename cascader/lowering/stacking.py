"""Addresses for many buffers that fill the memory at nearly all times, as loads that run ahead do.

Buffers are dropped into the memory one at a time, always one of those that would come to rest
lowest. Much depends on which, so many orders of preference are followed at once, as arrays, and
then more that are like the best so far. The chance in them is seeded.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cascader.integers import Ints
from cascader.lowering.claims import Claim, live_bytes

_Floats = NDArray[np.float64]
_ORDERS = 48
_GENERATIONS = 4
MOST_CLAIMS = 1024  # the work grows with their square
_WORK = 1 << 21  # pairs of buffers, in all the orders of a generation
_APART = -1e12
_MUTATED_SHARE = 0.15


def stacked(claims: Sequence[Claim], target_bytes: int) -> list[int]:
    """Offsets within `target_bytes`, or the lowest that were found."""
    pile, chance = _Pile(claims), np.random.default_rng(0)
    count = len(pile.sizes)
    orders = int(np.clip(_WORK // count**2, 4, _ORDERS))
    keys = _first_keys(pile, np.array(live_bytes(claims)), orders, chance)
    upward = chance.random((orders, pile.forks)) < 0.5
    least = np.inf
    for _ in range(_GENERATIONS):
        bases = pile.dropped(keys, upward)
        excess = np.maximum(bases + pile.sizes - target_bytes, 0)
        scores = excess.max(axis=1) + excess.mean(axis=1)
        if scores[winner := scores.argmin()] < least:
            least, best, over = scores[winner], bases[winner], excess[winner]
            key, directions = keys[winner], upward[winner]
        if not least:
            break
        # In each order, those that stick out now fall sooner. Half are variations of the best.
        sooner = chance.random(keys.shape) * chance.random((orders, 1))
        keys = keys - (excess > 0) * sooner * bases
        near = (pile.gaps[over > over.max() / 2] > _APART).any(axis=0)
        moved = near & (chance.random(keys.shape) < _MUTATED_SHARE)
        shifts = chance.normal(size=keys.shape) * 10 ** chance.uniform(-1.5, -0.3, (orders, 1))
        keys[::2] = (key + moved * shifts * target_bytes - (over > 0) * sooner * best)[::2]
        upward = directions ^ (chance.random(upward.shape) < _MUTATED_SHARE)
    return [int(best[body]) if body >= 0 else 0 for body in pile.body_of]


def _first_keys(pile: "_Pile", live: Ints, orders: int, chance: np.random.Generator) -> _Floats:
    """By how many bytes each body is held back. Those long alive at crowded times go first."""

    def per_order(low: float, high: float) -> _Floats:
        return chance.uniform(low, high, (orders, 1))

    crowding = np.cumsum([0, *(live / live.max()) ** 12])
    merit = np.log(crowding[pile.last + 1] - crowding[pile.first] + 1e-12)
    merit = merit + per_order(0, 1.5) * np.log(pile.sizes)
    merit += chance.normal(size=merit.shape) * per_order(0, 0.5)
    merit /= merit.std(axis=1, keepdims=True) + 1e-9
    merit += per_order(-3, 3) * (pile.first + pile.last) / len(live)
    lifetimes = np.stack([pile.first, pile.last + 1], axis=1).ravel()
    peaks = np.maximum.reduceat(np.append(live, 0), lifetimes)[::2]
    keys: _Floats = -merit * pile.usual_bytes * 10 ** per_order(-2, 0) - peaks * per_order(0, 0.3)
    return keys


class _Pile:
    """A body is a buffer, with those that are written in its place."""

    def __init__(self, claims: Sequence[Claim]) -> None:
        self.body_of = [-1] * len(claims)
        bodies: list[list[int]] = []
        tenants: dict[int, list[int]] = defaultdict(list)  # by the time of their birth
        for index in sorted(range(len(claims)), key=lambda i: claims[i][1:3]):
            size, first, last, sharing = claims[index]
            if sharing and sharing.in_place and self.body_of[sharing.source] >= 0:
                self.body_of[index] = self.body_of[sharing.source]
                bodies[self.body_of[index]][2] = last
            elif size:
                self.body_of[index] = len(bodies)
                bodies.append([size, first, last])
                tenants[first] += [index] * bool(sharing and not sharing.in_place)
        self.sizes, self.first, self.last = np.array(bodies).T
        self.usual_bytes = int(np.sort(self.sizes)[len(bodies) // 2])
        together = (self.first[:, None] <= self.last) & (self.last[:, None] >= self.first)
        # How far above the start of one body another must start, if it falls later.
        self.gaps = np.where(together, self.sizes[:, None], _APART)
        np.fill_diagonal(self.gaps, np.inf)
        self._waits = np.zeros(len(bodies))
        self._forks: list[list[tuple[int, int, int, int]]] = []
        for born in filter(None, tenants.values()):
            self._let_overlap([(self.body_of[index], claims[index]) for index in born])
        self.forks = len(self._forks)

    def _let_overlap(self, born: list[tuple[int, Claim]]) -> None:
        """A cascade runs one way, so the tenants that it creates must take the same side."""
        pairs = []
        for tenant, (size, _, _, sharing) in born:
            assert sharing is not None
            source = self.body_of[sharing.source]
            below, above = (size if n is None else min(n, size) for n in sharing[1:3])
            pairs.append((tenant, source, below, self.sizes[source] + above - size))
        may_run_up = all(
            claim.sharing and claim.sharing.above_bytes is not None for _, claim in born
        )
        if len(pairs) > 1 and may_run_up:
            self._forks.append(pairs)
            return
        for tenant, source, below, above in pairs:
            self.gaps[tenant, source] = below
            if may_run_up:
                self.gaps[source, tenant] = above
                if below >= self.sizes[tenant]:
                    self._waits[tenant] = max(above, 0) + self.usual_bytes
            else:
                self._waits[source] = max(below, 0) + self.usual_bytes

    def dropped(self, keys: _Floats, upward: NDArray[np.bool_]) -> _Floats:
        """Where each body comes to rest, for each row of preferences and of directions."""
        keys, rows = keys + self._waits, np.arange(len(keys))
        gaps, own = [self.gaps], np.tile(np.arange(len(self.sizes)), (len(keys), 1))
        turns: dict[int, list[tuple[int, bool, int, int]]] = defaultdict(list)
        for fork, pairs in enumerate(self._forks):
            for tenant, source, below, above in pairs:
                turns[tenant].append((fork, False, source, below))
                turns[source].append((fork, True, tenant, above))
                keys[:, source] += ~upward[:, fork] * (max(below, 0) + self.sizes[tenant] / 2)
                keys[:, tenant] += upward[:, fork] * (max(above, 0) + self.sizes[source] / 2)
        for body, changes in turns.items():  # which has other gaps in each order
            own[:, body] = rows + sum(map(len, gaps))
            gaps.append(np.tile(self.gaps[body], (len(keys), 1)))
            for fork, is_up, other, gap in changes:
                gaps[-1][upward[:, fork] == is_up, other] = gap
        return _rests(np.concatenate(gaps) if turns else self.gaps, own, keys)


def _rests(gaps: _Floats, own: Ints, keys: _Floats) -> _Floats:
    count = keys.shape[1]
    rests, bases = np.zeros(keys.shape), np.zeros(keys.size)
    corners, flat, own = np.arange(len(keys)) * count, rests.ravel(), own.ravel()
    for _ in range(count):
        chosen = (rests + keys).argmin(axis=1) + corners
        bases[chosen] = base = flat[chosen]
        np.maximum(rests, gaps.take(own[chosen], axis=0) + base[:, None], out=rests)
    return bases.reshape(keys.shape)
