"""Where a schedule's feature maps lie, and where each cascade has room kept for its weights.

Each cascade has a slot. Addresses are found in a finer time, that of *passes*: a cascade makes one
for each slice of channels. A large load that is to run ahead has its bytes booked from the pass in
which it starts, since it would seldom find a hole by luck.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from cascader.device.memory import Memory
from cascader.integers import ceil_div
from cascader.lowering.claims import Claim, Sharing, live_bytes
from cascader.lowering.placement import may_run_down, place
from cascader.lowering.runs import Directions, Runs, StageWork
from cascader.schedule.cascade import WHOLE, Cascade, Schedule
from cascader.schedule.interleaving import Interleaving
from cascader.schedule.overlap import overwritten
from cascader.schedule.problem import Problem, Storage
from cascader.schedule.rings import Ring


class Plot(NamedTuple):
    """The memory of one storage."""

    memory: Memory
    offset: int
    size: int
    first: int
    last: int
    ring: Ring | None = None


class Booking(NamedTuple):
    """SRAM for the weights that some stages use in one pass, and for their loads before it."""

    stages: tuple[int, ...]
    size: int
    first: int  # passes, counted through the whole schedule
    last: int


class Slot(NamedTuple):
    cascade: Cascade
    interleaving: Interleaving | None  # as the addresses call for; None for a whole CPU operator
    work: dict[int, StageWork]
    weights_offset: int  # of the room that is kept for buffered weights
    in_room: tuple[int, ...] = ()  # the buffered stages that have no booking


@dataclass(frozen=True, eq=False)
class Floorplan:
    runs: Runs
    plots: dict[Storage, Plot]  # of all but constants
    slots: list[Slot]
    sram_bytes: int
    crowded_slot: int | None  # where room ran out, if `sram_bytes` is above the budget
    bookings: dict[Booking, int]  # with their offsets

    @property
    def schedule(self) -> Schedule:
        return tuple(slot.cascade for slot in self.slots)


def lay_out(
    runs: Runs,
    schedule: Schedule,
    budget_bytes: int,
    bookings: Sequence[Booking] = (),
) -> Floorplan:
    """Places the schedule within the budget, or else as low as it can."""
    plots = _unplaced(runs, schedule)
    in_sram = [storage for storage, plot in plots.items() if plot.memory is Memory.SRAM]
    position = {storage: index for index, storage in enumerate(in_sram)}
    requests = [Claim(plots[s].size, plots[s].first, plots[s].last) for s in in_sram]
    booked = {index for booking in bookings for index in booking.stages}
    in_rooms = [tuple(i for i in cascade.buffered if i not in booked) for cascade in schedule]
    for slot, (cascade, in_room) in enumerate(zip(schedule, in_rooms, strict=True)):
        _add_requests(runs, cascade._replace(buffered=in_room), slot, position, requests)
    starts = [0, *accumulate(count_passes(runs.problem, each) for each in schedule), 1]
    requests = [Claim(n, starts[a], starts[b + 1] - 1, its) for n, a, b, its in requests]
    claims = [*requests, *(Claim(*booking[1:]) for booking in bookings)]
    if shift := any(storage.last < 0 for storage in in_sram):
        claims = _before_the_start(claims, in_sram)
    placement = place(claims, budget_bytes, quickly=bool(bookings))
    offsets = dict(zip(in_sram, placement.offsets, strict=False))
    for memory in (Memory.DRAM, Memory.IO, Memory.STREAM):
        if own := {storage: plot for storage, plot in plots.items() if plot.memory is memory}:
            sources = _in_place(runs.problem, schedule) if memory is Memory.DRAM else {}
            offsets |= _place_plainly(own, sources)
    plots = {storage: plot._replace(offset=offsets[storage]) for storage, plot in plots.items()}
    slots = []
    for slot, cascade in enumerate(schedule):
        rings, room = (placement.offsets[len(in_sram) + 2 * slot + n] for n in (0, 1))
        if directions := runs.directions(cascade):
            interleaving = _direction(directions, plots, rings)
            work = _work(runs, cascade, interleaving, False)
            slots.append(Slot(cascade, interleaving, work, room, in_rooms[slot]))
            plots |= _ring_plots(interleaving, slot, rings, directions.asked.block.size)
        else:
            slots.append(Slot(cascade, None, {}, room))
    crowded = placement.crowded_slot
    if crowded is not None:
        crowded = max(bisect_right(starts, crowded - shift, hi=len(schedule)) - 1, 0)
    addresses = dict(zip(bookings, placement.offsets[len(requests) :], strict=True))
    return Floorplan(runs, plots, slots, placement.height, crowded, addresses)


def _before_the_start(claims: list[Claim], storages: list[Storage]) -> list[Claim]:
    """An input that nothing reads must only lie apart from the others, in a pass of their own."""
    later = [each._replace(first=each.first + 1, last=each.last + 1) for each in claims]
    for index, storage in enumerate(storages):
        if storage.first < 0:
            later[index] = later[index]._replace(
                first=0, last=later[index].last * (storage.last >= 0)
            )
    return later


def count_passes(problem: Problem, cascade: Cascade) -> int:
    depth = cascade.tiling.depth
    return ceil_div(problem.stages[cascade.last].shape.depth, depth) if depth else 1


def room_bytes(cascade: Cascade, work: dict[int, StageWork]) -> int:
    return sum(work[index].buffer_bytes for index in cascade.buffered) * cascade.copies


def _unplaced(runs: Runs, schedule: Schedule) -> dict[Storage, Plot]:
    """Those of whole tensors."""
    slot_of = [slot for slot, cascade in enumerate(schedule) for _ in cascade.stages] or [0]
    all_directions = filter(None, map(runs.directions, schedule))
    rings = {storage for directions in all_directions for storage in directions.asked.rings}
    plots = {}
    for storage in runs.problem.storages.values():
        if storage not in rings and storage.memory is not Memory.FLASH:
            first, last = (max(min(s, len(slot_of) - 1), 0) for s in (storage.first, storage.last))
            plots[storage] = Plot(storage.memory, 0, storage.size, slot_of[first], slot_of[last])
    return plots


def _add_requests(
    runs: Runs, cascade: Cascade, slot: int, position: dict[Storage, int], requests: list[Claim]
) -> None:
    """One for the cascade's rings and one for its weights; and what may lie over its inputs."""
    directions = runs.directions(cascade)
    if directions is None:
        requests += [Claim(0, slot, slot)] * 2
        return
    both = filter(None, (directions.asked, directions.reverse))
    room = max(room_bytes(cascade, _work(runs, cascade, each, True)) for each in both)
    requests += [Claim(size, slot, slot) for size in (directions.asked.block.size, room)]
    for number, (source, tenant, *_) in enumerate(directions.overlaps):
        index = position[tenant] if tenant else len(requests) - 2
        requests[index] = requests[index]._replace(
            sharing=directions.sharing(number, position[source])
        )


def _work(
    runs: Runs, cascade: Cascade, interleaving: Interleaving, only_buffered: bool
) -> dict[int, StageWork]:
    stages = cascade.buffered if only_buffered else cascade.stages
    return {index: runs.work(interleaving, index, index in cascade.buffered) for index in stages}


def _in_place(problem: Problem, schedule: Schedule) -> dict[Storage, Storage]:
    """The results that may lie exactly on an operand, each with that operand."""
    whole = (each.last for each in schedule if each.tiling == WHOLE and each.first == each.last)
    return {problem.stages[i].writes[0].storage: s for i in whole if (s := overwritten(problem, i))}


def _place_plainly(
    plots: dict[Storage, Plot], sources: dict[Storage, Storage]
) -> dict[Storage, int]:
    position = {storage: index for index, storage in enumerate(plots)}
    sharings = {s: Sharing(position[sources[s]], in_place=True) for s in plots if s in sources}
    requests = [Claim(p.size, p.first, p.last, sharings.get(s)) for s, p in plots.items()]
    if any(plot.memory is Memory.IO for plot in plots.values()):  # the caller owns each for good
        requests = [Claim(request.size, 0, 0) for request in requests]
    return dict(zip(plots, place(requests, max(live_bytes(requests))).offsets, strict=True))


def _direction(directions: Directions, plots: dict[Storage, Plot], rings: int) -> Interleaving:
    for source, tenant, size, lead_bytes, _ in directions.overlaps:
        distance = (plots[tenant].offset if tenant else rings) - plots[source].offset
        if directions.asked.upward:
            distance = source.size - size - distance
        if not may_run_down(distance, size, source.size, lead_bytes):
            assert directions.reverse is not None
            return directions.reverse
    return directions.asked


def _ring_plots(
    interleaving: Interleaving, slot: int, start: int, size: int
) -> dict[Storage, Plot]:
    """Running upwards, the first ring to be written lies at the end of their block."""
    plots = {}
    for storage, extent in interleaving.block.extents().items():
        offset = start + (size - extent.stop if interleaving.upward else extent.start)
        ring = interleaving.rings[storage]
        plots[storage] = Plot(Memory.SRAM, offset, ring.size, slot, slot, ring)
    return plots
