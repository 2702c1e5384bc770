"""The best way to cut the stages into cascades, and to load their weights, within one budget.

Memory is a maximum and cycles are a sum, so the best cuts are a shortest path over cut points,
using only the candidates that fit. It is found from the last stage backwards, because that is how
loads are planned: each as late as it can be.

A path from a cut to the end carries a *debt*: the cycles of loading that must be done before the
cut, if the path is never to wait. An earlier cascade pays it off with the cycles in which it leaves
the bus idle. But loads keep their order and take their whole size from their start, so it must have
room for all that is owed. What it has no room for starts after it, and is waited for.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import ceil, inf
from operator import itemgetter
from typing import NamedTuple

from cascader.lowering.floorplan import Booking
from cascader.schedule.cascade import Cascade, Schedule
from cascader.search.estimates import Copy

_NEGLIGIBLE_CYCLES = 0.5
_CYCLES_DEBT_AND_NEED = itemgetter(0, 1, 2)
_HEAVY_DRAG = 0.25  # from which it may be better that loads pass a cascade by


class Candidate(NamedTuple):
    cascade: Cascade
    sram_bytes: int  # with room for one of each of its loads
    cycles: float  # once the weights that it buffers are in SRAM
    idle_cycles: float = 0  # of loading that fit beside it; -1 if no load may pass it
    loads: tuple[Copy, ...] = ()  # in the order of their use; with slices, one stands for each
    slices: int = 1
    ahead_cycles: float = 0  # of loading that its first steps cannot hide
    drag: float = 0  # the cycles that it loses for each cycle of loading beside it
    restart_cycles: float = 0  # that a step loses if it must wait for a whole load
    steps: int = 1

    @property
    def load_cycles(self) -> float:
        return self.slices * sum(load.cycles for load in self.loads)

    @property
    def alone_cycles(self) -> int:
        """With nothing loaded ahead of it."""
        if self.cascade.copies == 1:
            return round(self.cycles + self.load_cycles)
        return round(max(self.cycles + self.ahead_cycles, self.load_cycles))


class Proposal(NamedTuple):
    """A schedule and its estimates."""

    candidates: tuple[Candidate, ...]
    cycles: float
    needs: tuple[int, ...]  # the SRAM of each cascade, with the loads that run ahead beside it
    bookings: tuple[Booking, ...] = ()

    @property
    def schedule(self) -> Schedule:
        return tuple(each.cascade for each in self.candidates)

    @property
    def booked_schedule(self) -> Schedule:
        """Bookings say which loads are to run beside a cascade that they slow, so no others may."""
        return tuple(c.cascade._replace(quiet=c.drag > _HEAVY_DRAG) for c in self.candidates)

    @property
    def sram_bytes(self) -> int:
        return max(self.needs, default=0)


class Terms(NamedTuple):
    far: bool = True  # if not, a load may run only beside the cascade just before it
    step_cycles: float = 0  # a fine on every step, for the flash that its commands take
    paths: int = 8  # that are kept to each cut
    striped: bool = True  # if not, every stage runs on its own and in one stripe
    is_tight: bool = False  # if so, loads give way where their true sizes exceed the samples'
    caution: float = 0  # the bytes that a cascade must leave, for each byte of its own weights


class _Path(NamedTuple):
    cycles: float
    debt: float
    sizes: list[int]  # running totals from 0 over the loads that are owed, the soonest first
    times: list[float]
    candidate: Candidate | None = None
    need: int = 0
    doubled: bool = False  # a slice loads while another is used
    rest: "_Path | None" = None


_Step = tuple[float, float, int, bool, Candidate, _Path]


def fastest(
    starting: Sequence[Iterable[Candidate]],
    budget_bytes: int,
    terms: Terms,
    margins: Sequence[int] = (),
) -> Proposal | None:
    """`starting` has the candidates by first stage. `margins` are bytes to leave, by stage."""
    paths: list[list[_Path]] = [[] for _ in starting]
    paths.append([_Path(0, 0, [0], [0])])
    for first in reversed(range(len(starting))):
        found: list[_Step] = []
        for candidate in starting[first]:
            stop = candidate.cascade.last + 1
            spare = budget_bytes - candidate.sram_bytes
            if margins:
                spare -= max(margins[first:stop])
            if spare >= 0:
                before = _before_slices if candidate.slices > 1 else _before
                owing = paths[stop]
                if candidate.drag > _HEAVY_DRAG and candidate.slices == 1:
                    quiet = _quiet(candidate)
                    found += [before(quiet, rest, spare, terms) for rest in owing]
                    owing = [rest for rest in owing if rest.debt]
                found += [before(candidate, rest, spare, terms) for rest in owing]
        paths[first] = [_extended(each) for each in _unbeaten(found, terms.paths)]
    best = min(paths[0], key=lambda path: path.cycles + path.debt, default=None)
    return best and _traced(best)


def paced(
    passes: Sequence[Candidate], budget_bytes: int, terms: Terms
) -> tuple[Proposal, list[int]]:
    """For passes that are settled, each of one slice: also the pass in which each load starts."""
    path, starts = _Path(0, 0, [0], [0]), list[int]()  # of the loads from the last backwards
    for number, each in reversed(list(enumerate(passes))):
        step = _before(each, path, budget_bytes - each.sram_bytes, terms)
        held = bisect_left(path.sizes, step[2] - each.sram_bytes)
        starts[len(starts) - held :] = [number] * held
        starts += [number] * len(each.loads)
        path = _extended(step)
    return _traced(path), starts[::-1]


@lru_cache(maxsize=4096)
def _quiet(candidate: Candidate) -> Candidate:
    """The same, with only its own loads beside it."""
    hidden = candidate.load_cycles - candidate.ahead_cycles
    return candidate._replace(
        cascade=candidate.cascade._replace(quiet=True),
        idle_cycles=min(candidate.idle_cycles, hidden),
    )


def _owed(rest: _Path, debt: float, spare: int) -> tuple[float, int]:
    """The part of a debt for whose loads there is room, and their bytes."""
    count = bisect_left(rest.times, debt)
    if rest.sizes[count] <= spare:
        return debt, rest.sizes[count]
    count = bisect_right(rest.sizes, spare) - 1
    return rest.times[count], rest.sizes[count]


def _before(candidate: Candidate, rest: _Path, spare: int, terms: Terms) -> _Step:
    _, size, cycles, idle, loads, _, ahead, drag, _, steps = candidate
    cycles += rest.cycles + terms.step_cycles * (steps + len(loads))
    debt, held = 0.0, 0
    if rest.debt:
        if idle >= 0:
            debt, held = _owed(rest, rest.debt if terms.far else min(rest.debt, idle), spare)
        if debt and drag > _HEAVY_DRAG:
            cycles, debt, held = _in_whole_loads(candidate, rest, cycles, debt)
        else:
            cycles += rest.debt - debt
        if not debt and rest.candidate:
            cycles += rest.candidate.restart_cycles
    for load in loads:
        debt += load.cycles
    left = max(debt - max(idle, 0), ahead)
    return cycles + (debt - left) * drag, left, size + held, False, candidate, rest


def _in_whole_loads(
    candidate: Candidate, rest: _Path, cycles: float, debt: float
) -> tuple[float, float, int]:
    """A load cannot pause, so beside a cascade that needs the bus it runs to its end or not at all.

    Returns the cycles, the debt and the bytes that are held.
    """
    count = bisect_left(rest.times, debt)
    less, more = rest.times[count - 1 : count + 1]
    if (more - debt) * candidate.drag > debt - less:
        return cycles + rest.debt - less, less, rest.sizes[count - 1]
    return cycles + rest.debt - debt, more, rest.sizes[count]


def _before_slices(candidate: Candidate, rest: _Path, spare: int, terms: Terms) -> _Step:
    _, size, cycles, idle, [(one_size, one)], count, _, drag, restart, steps = candidate
    cycles += rest.cycles + terms.step_cycles * (steps + count)
    if idle < 0:
        return cycles + rest.debt + (count - 1) * one, one, size, False, candidate, rest
    debt, held = _owed(rest, rest.debt if terms.far else min(rest.debt, idle / count), spare)
    cycles += rest.debt - debt
    if rest.debt and not debt and rest.candidate:
        cycles += rest.candidate.restart_cycles
    if spare < one_size:  # each slice is loaded only when the one before has been used
        paid = min(debt, idle / count)
        cycles += debt - paid + paid * drag + (count - 1) * (one + restart)
        return cycles, one, size + held, False, candidate, rest
    if (early := debt - idle / count) > 0:  # this must have room beside the last two slices
        late = early - _owed(rest, early, spare - one_size)[0]
        cycles, debt = cycles + late, debt - late
    # What is owed as the first slice ends, if there is room for it.
    due = max(debt + (count - 1) * (one - idle / count), one)
    own = min(ceil(due / one), count - 1, spare // one_size if terms.far else 1)
    owed, later = min(due, own * one), 0
    if own == count - 1 and due > owed:
        more, later = _owed(rest, min(due - owed, rest.debt), spare - own * one_size)
        owed += more
    left = max(owed - idle / count, 0)
    cycles += due - owed + (debt + (count - 1) * one - left - (due - owed)) * drag
    return cycles, left + one, size + max(held, own * one_size + later), True, candidate, rest


def _unbeaten(found: list[_Step], most: int) -> list[_Step]:
    """From the fastest if its debt costs nothing, to the fastest if all of it is waited for.

    Of too many, those go whose place a neighbour can take at the least loss.
    """
    kept: list[_Step] = []
    least = inf
    for each in sorted(found, key=_CYCLES_DEBT_AND_NEED):
        if (total := each[0] + each[1]) < least:
            kept.append(each)
            least = total - _NEGLIGIBLE_CYCLES
    while len(kept) > most:
        losses = [
            min(after[0] - own[0], before[0] + before[1] - own[0] - own[1])
            for before, own, after in zip(kept, kept[1:], kept[2:], strict=False)
        ]
        del kept[1 + losses.index(min(losses))]
    return kept


def _extended(step: _Step) -> _Path:
    cycles, debt, need, doubled, candidate, rest = step
    sizes, times = [0], [0.0]
    if debt:
        loads = candidate.loads * candidate.slices
        sizes = list(accumulate([load.size for load in loads], initial=0))
        times = list(accumulate([load.cycles for load in loads], initial=0.0))
        size, time = sizes[-1], times[-1]
        stop = bisect_left(rest.times, debt - time) + 1
        sizes += [size + each for each in rest.sizes[1:stop]]
        times += [time + each for each in rest.times[1:stop]]
    return _Path(cycles, min(debt, times[-1]), sizes, times, candidate, need, doubled, rest)


def _traced(first: _Path) -> Proposal:
    candidates, needs, path = [], [], first
    while path.candidate and path.rest:
        cascade = path.candidate.cascade._replace(copies=1 + path.doubled)
        candidates.append(path.candidate._replace(cascade=cascade))
        needs.append(path.need)
        path = path.rest
    return Proposal(tuple(candidates), first.cycles + first.debt, tuple(needs))
