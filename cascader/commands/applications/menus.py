"""The ways to run one model of an application: estimated at first, and measured when chosen."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import combinations, compress
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.application.choice import Variant
from cascader.application.file import Application, Format, Member
from cascader.application.fronts import undominated
from cascader.application.layout import Lodger, lodger_of, movable
from cascader.application.response import NEVER
from cascader.application.turns import call_cycles, margin_of, with_margin
from cascader.commands.bounded_calls import with_bounded_calls
from cascader.commands.compilable import check_container
from cascader.commands.planning import Planner
from cascader.device.description import Device
from cascader.device.memory import CACHE_LINE_BYTES, Memory
from cascader.errors import CascaderError, InputError, LimitError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.integers import round_up
from cascader.program.plan_file import Plan
from cascader.program.steps import DmaStep, Program
from cascader.search.offers import Offer
from cascader.search.residency import COMMANDS, Gain, obstacle_to_residents

_SIZES_OF_RESIDENTS = 64  # that are tried with each schedule
_ATTEMPTS_TO_CUT = 3
_SPARE_CYCLES = 64
_SHORT_MENU = 300
_FEW_GAINS = 4
_LOAD_BYTES = 32  # about, of the commands for one transfer


@dataclass(frozen=True, eq=False)
class Planned:
    """One plan of a model."""

    plan: Plan
    graph: CascaderGraph
    container: Format

    @cached_property
    def program(self) -> Program:
        return movable(self.plan, self.graph) if self.container == "c" else self.plan.program

    @cached_property
    def lodger(self) -> Lodger:
        if self.container == "c":
            return lodger_of(self.plan, self.graph, self.program)
        # Interpreters that share an allocator share its planned end, and each keeps its records.
        assert self.plan.runtime is not None
        kept = self.plan.runtime.arena.record_bytes + self.plan.runtime.arena.variable_bytes
        return Lodger(kept, self.plan.summary.arena_bytes - kept, ())

    @property
    def in_sram(self) -> Lodger:
        is_dedicated = self.plan.device.dedicated_sram
        return Lodger(0, self.plan.summary.sram_bytes, ()) if is_dedicated else self.lodger

    @cached_property
    def calls(self) -> tuple[int, ...]:
        return call_cycles(self.program, self.plan.device)

    @property
    def turn_cycles(self) -> int:
        return sum(self.calls)


class MenuItem(NamedTuple):
    """A schedule with some of its constants resident."""

    variant: Variant
    offer: Offer
    residents: tuple[Gain, ...]


class Menu:
    """It searches once. What it answers never depends on what it was asked before."""

    def __init__(self, member: Member, device: Device, container: Format) -> None:
        self.member, self.device, self.container = member, device, container
        check_container(container, member.search)
        search = replace(member.search, max_call_seconds=None)
        if obstacle_to_residents(device):
            search = replace(search, resident_weights=False)
        self._planner = Planner(member.file, device, member.read, search, container=container)
        self.offers = self._planner.offers()
        self.sample = self._planned(self._planner.take(self.offers[0]))
        self.cut = cache(self._cut)
        self._made: dict[tuple[object, tuple[Gain, ...]], Planned] = {}
        self._listed: dict[tuple[object, bool], list[MenuItem]] = {}
        self._subsets = cache(_best_subsets)
        self.items = cache(self._items)
        plan = self.sample.plan
        if plan.summary.path_cycles is not None:
            raise InputError(
                "No deadline is proved for a loop that is not unrolled. Cut it off with `outputs`, "
                "or plan this model on its own."
            )
        if untimed := plan.summary.untimed_operators:
            raise InputError(
                f"No deadline can be proved, as the time of {', '.join(untimed)} on the CPU is not "
                "known. Cut it off with `outputs`, or plan this model on its own."
            )
        if plan.obstacles:
            raise LimitError("\n".join(plan.obstacles))

    @property
    def least_cycles(self) -> int:
        """An estimate, with all the SRAM that it can use."""
        return min(round(o.cycles - sum(max(g.cycles, 0) for g in o.gains)) for o in self.offers)

    def for_member(self, member: Member) -> "Menu":
        """For the same model at another rate or deadline."""
        other = copy(self)
        other.member = member
        return other

    def _items(
        self, with_commands: bool, is_bare: bool, scratch_sizes: tuple[int, ...]
    ) -> list[MenuItem]:
        """Those that none beats. For `scratch_sizes` it looks between the frontier's points.

        Bare items have no residents, and others have the commands resident or not, as asked.
        """
        state = self.sample.in_sram.kept_bytes * (self.container == "c")
        closer = (self._planner.offer_within(size + state) for size in scratch_sizes)
        offers = {each.outcome: each for each in [*filter(None, closer), *self.offers]}
        items = [item for each in offers.values() for item in self._of(each, with_commands)]
        items = [item for item in items if not (is_bare and item.residents)]
        items = [item for item in items if self.is_quick_enough(item.variant)]
        if len(items) > _SHORT_MENU:
            return _unbeaten(items)
        # An item that only an estimate beats may be the better. A short menu keeps them all, and
        # gives each the benefit of the doubt until it is measured.
        return [_flattered(item) if item.residents else item for item in items]

    def is_quick_enough(self, variant: Variant) -> bool:
        limit = self.member.limits.latency_seconds
        cycles = variant.turn_cycles / (1 + margin_of(self.device)) - self.device.call_cycles
        return limit is None or self.device.seconds(int(cycles)) <= limit

    def planned(self, item: MenuItem) -> Planned:
        key = item.offer.outcome, item.residents
        if key not in self._made:
            self._made[key] = self._planned(self._planner.take(item.offer, item.residents))
        return self._made[key]

    def measured(self, planned: Planned, estimate: Variant) -> Variant:
        summary, own = planned.plan.summary, planned.in_sram
        return estimate._replace(
            npu_cycles=summary.cycles,
            turn_cycles=planned.turn_cycles,
            scratch_bytes=own.scratch_bytes,
            kept_bytes=own.kept_bytes + summary.flash_bytes * self.device.constants_in_sram,
            flash_bytes=summary.flash_bytes,
        )

    def _cut(self, whole: Planned, most_cycles: int) -> Planned | None:
        """In calls within its own `max_call`, and that take no longer than this with the margin."""
        device, own = self.device, self.member.search.max_call_seconds
        if own is not None:
            most_cycles = min(most_cycles, with_margin(device, device.cycles_in(own)))
        if most_cycles == NEVER:
            return whole
        aim = most_cycles
        for _ in range(_ATTEMPTS_TO_CUT):  # a call may gain commands when its addresses move
            bare = int(aim / (1 + margin_of(device)))
            bare = bare if own is None else min(bare, device.cycles_in(own))
            search = replace(whole.plan.search, max_call_seconds=device.seconds(bare))
            try:
                plan = with_bounded_calls(replace(whole.plan, search=search), whole.graph, bare)
            except LimitError:
                return None
            if (excess := max((cut := self._planned(plan)).calls) - most_cycles) <= 0:
                return cut
            aim = max(cut.calls) - 2 * excess - _SPARE_CYCLES
        return None

    def _planned(self, plan: Plan) -> Planned:
        return Planned(plan, self._planner.graph_of(plan), self.container)

    def _of(self, offer: Offer, with_commands: bool) -> list[MenuItem]:
        key = offer.outcome, with_commands
        if key not in self._listed:
            self._listed[key] = self._list(offer, with_commands)
        return self._listed[key]

    def _list(self, offer: Offer, with_commands: bool) -> list[MenuItem]:
        given = tuple(gain for gain in offer.gains if gain.offset == COMMANDS and with_commands)
        if with_commands and not given:
            return []
        gains = tuple(gain for gain in offer.gains if gain.offset != COMMANDS)
        tops = _tops(offer.program)
        choices = (given + chosen for chosen in self._subsets(gains))
        return [
            MenuItem(self._estimate(offer, residents, tops), offer, residents)
            for residents in choices
        ]

    def _estimate(
        self, offer: Offer, residents: tuple[Gain, ...], tops: list[tuple[int, int | None]]
    ) -> Variant:
        """Bytes err on the low side, or what just fits would never be tried.

        What the container adds is taken to be as in the sample.
        """
        device, timeline = self.device, offer.outcome.timeline
        sample, own = self.sample.plan.summary, self.sample.in_sram
        cycles = offer.cycles - sum(gain.cycles for gain in residents)
        added = own.scratch_bytes - round_up(sample.sram_bytes, CACHE_LINE_BYTES)
        offsets = {gain.offset for gain in residents}
        top = next((top for top, loaded in tops if loaded not in offsets), 0)
        kept = sum(gain.size for gain in residents)
        if COMMANDS in offsets:  # which no longer load the residents
            kept -= min(_LOAD_BYTES * (len(residents) + 1), residents[0].size // 2)
        kept = own.kept_bytes + round_up(kept, CACHE_LINE_BYTES)
        return Variant(
            npu_cycles=round(cycles) - timeline.cpu_cycles,
            turn_cycles=with_margin(device, cycles + device.call_cycles),
            least_call_cycles=with_margin(device, device.call_cycles) + 1,
            scratch_bytes=round_up(top, CACHE_LINE_BYTES) + added,
            kept_bytes=kept + offer.flash_bytes * device.constants_in_sram,
            flash_bytes=offer.flash_bytes,
        )


def menus_of(application: Application, device: Device) -> list[Menu]:
    """A model that is listed twice is searched once."""
    searched: dict[object, Menu] = {}
    menus = []
    for member in application.members:
        key = os.path.realpath(member.file), member.read, member.search, member.limits
        with naming(application, member):
            searched[key] = searched.get(key) or Menu(member, device, application.format)
        menus.append(searched[key].for_member(member))
    return menus


@contextmanager
def naming(application: Application, member: Member) -> Iterator[None]:
    """Says which model an error is about."""
    try:
        yield
    except CascaderError as error:
        error.args = (f"{application.path}: models.{member.name}: {error}",)
        raise


def _flattered(item: MenuItem) -> MenuItem:
    """The loads that are left may move down, into the room that the residents' loads had."""
    tops, offsets = _tops(item.offer.program), {gain.offset for gain in item.residents}
    freed = sum(gain.size for gain in item.residents if any(gain.offset == at for _, at in tops))
    assumed = next((top for top, loaded in tops if loaded not in offsets), 0)
    least = next((top for top, loaded in tops if loaded is None), 0)
    gained = round_up(min(freed, assumed - least), CACHE_LINE_BYTES)
    variant = item.variant._replace(scratch_bytes=item.variant.scratch_bytes - gained)
    return item._replace(variant=variant)


def _tops(program: Program) -> list[tuple[int, int | None]]:
    """The end of each buffer in SRAM, the highest first, and the constant loaded into it."""
    buffers = program.buffers
    loaded = {
        step.destination.buffer: buffers[step.source.buffer].offset
        for step in program.steps
        if isinstance(step, DmaStep) and buffers[step.source.buffer].memory is Memory.FLASH
    }
    tops = ((b.offset + b.size, loaded.get(b.id)) for b in buffers if b.memory is Memory.SRAM)
    return sorted(tops, key=lambda each: -each[0])


def _best_subsets(gains: tuple[Gain, ...]) -> list[tuple[Gain, ...]]:
    """A knapsack, for sizes that are evenly spread from nothing to all. Of a few, every subset."""
    if len(gains) <= _FEW_GAINS:
        return [each for count in range(len(gains) + 1) for each in combinations(gains, count)]
    step = sum(gain.size for gain in gains) // _SIZES_OF_RESIDENTS + 1
    sizes, saved, taken = np.zeros(1, np.int64), np.zeros(1), np.zeros((1, len(gains)), bool)
    for index, gain in enumerate(gains):
        sizes, saved = np.append(sizes, sizes + gain.size), np.append(saved, saved + gain.cycles)
        rows = undominated(-(-sizes // step), -saved)
        sizes, saved, count = sizes[rows], saved[rows], len(taken)
        taken = taken[rows % count]
        taken[:, index] = rows >= count
    return [tuple(compress(gains, row)) for row in taken.tolist()]


def _unbeaten(items: list[MenuItem]) -> list[MenuItem]:
    """In cycles and bytes. A schedule keeps its barest items if they take less flash."""
    table = np.array([item.variant for item in items]).reshape(-1, len(Variant._fields))
    cycles, _, _, scratch, kept, flash, _ = table.T
    is_kept = np.zeros(len(items), bool)
    for size in np.unique(scratch):
        rows = np.flatnonzero(scratch <= size)
        best = rows[undominated(kept[rows], cycles[rows])]
        is_kept[best[scratch[best] == size]] = True
    for row in (n for n, item in enumerate(items) if len(item.residents) <= 1):
        smaller = (scratch <= scratch[row]) & (kept <= kept[row]) & (flash <= flash[row])
        is_kept[row] |= not (smaller & (cycles < cycles[row])).any()
    return list(compress(items, is_kept))
