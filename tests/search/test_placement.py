import random
from itertools import combinations, permutations
from typing import NamedTuple

import pytest

from cascader.engine.calling import call


class Sharing(NamedTuple):
    source: int
    below_bytes: int | None = None
    above_bytes: int | None = None
    in_place: bool = False


class Claim(NamedTuple):
    size: int
    first: int
    last: int
    sharing: Sharing | None = None


def place(claims, target_bytes, loads=0):
    return call("placement", tuple[list[int], int, int | None], claims, target_bytes, loads)


@pytest.mark.parametrize("seed", range(30))
def test_buffers_that_live_together_never_meet(seed):
    chance = random.Random(seed)
    births = [chance.randrange(12) for _ in range(20)]
    requests = [Claim(16 * chance.randint(1, 40), n, n + chance.randrange(4)) for n in births]
    live = [sum(r.size for r in requests if r.first <= slot <= r.last) for slot in range(15)]
    offsets, height, *_ = place(requests, max(live))
    assert height == max(o + r.size for o, r in zip(offsets, requests, strict=True)) >= max(live)
    assert all(offset >= 0 and offset % 16 == 0 for offset in offsets)
    for (a, at_a), (b, at_b) in combinations(zip(requests, offsets, strict=True), 2):
        if a.first <= b.last and b.first <= a.last:
            assert at_a + a.size <= at_b or at_b + b.size <= at_a


def chain_of_overlaps(**leads):
    later = [Claim(1024, n, n + 1, Sharing(n, **leads)) for n in range(6)]
    return place([Claim(1024, 0, 0), *later], 1024 + 64)


def test_a_chain_of_overlaps_alternates_instead_of_drifting():
    offsets, height, crowded_slot = chain_of_overlaps(below_bytes=64, above_bytes=64)
    assert (height, crowded_slot) == (1024 + 64, None)
    assert offsets in ([0, 64] * 3 + [0], [64, 0] * 3 + [64])


def test_one_that_can_only_go_down_says_that_room_ran_out():
    _, height, crowded_slot = chain_of_overlaps(below_bytes=64)
    assert height >= 1024 + 6 * 64
    assert crowded_slot is not None


@pytest.mark.parametrize("seed", range(10))
def test_stacked_buffers_meet_only_where_they_may(seed):
    """A chain of maps, each with rings that may lie over the one before, beside long loads."""
    chance, claims = random.Random(seed), [Claim(1024, 0, 0)]
    for n in range(6):
        source = max(2 * n - 1, 0)
        leads = [16 * chance.randint(1, 16) for _ in range(4)]
        claims.append(Claim(1024, n, n + 1, Sharing(source, *leads[:2])))
        claims.append(Claim(256, n, n, Sharing(source, *leads[2:])))
    claims += [Claim(16 * chance.randint(1, 9), n // 3, n // 2 + 1) for n in range(10)]
    (offsets, *_), sides = place(claims, 0, loads=10), {}
    for a, b in permutations(range(len(claims)), 2):
        (size, first, last, sharing), other = claims[a], claims[b]
        distance = offsets[a] - offsets[b]
        if first > other.last or other.first > last or not -size < distance < other.size:
            continue
        if not (other.sharing and other.sharing.source == a):
            assert sharing.source == b
            may_run = -distance >= sharing[1], distance + size - other.size >= sharing[2]
            sides.setdefault(first, []).append(may_run)
    assert sides
    assert all(any(map(all, zip(*born, strict=True))) for born in sides.values())
