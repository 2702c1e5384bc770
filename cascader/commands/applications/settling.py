"""From estimates to an assembly that truly meets the limits.

The choice is made on estimates. What it chooses is lowered, cut, laid out and analysed, the
estimates are corrected by what that shows, and it chooses again until nothing better is promised.
"""

import math
from collections.abc import Iterable, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from cascader.application.choice import Rules, Selection, Variant, Workload, front
from cascader.application.response import NEVER
from cascader.application.turns import deadline_cycles, period_cycles, with_margin
from cascader.commands.applications.assembly import JointProgram, assembled
from cascader.commands.applications.menus import Menu, MenuItem, Planned
from cascader.containers.c.firmware import SLACK_BYTES
from cascader.judgement import judge

_PROHIBITIVE_BYTES = 1 << 50
_ROUNDS = 4  # once there is a result
_MOST_ROUNDS = 24
_COSTLY_STEPS = 400  # a round that lowers fewer counts as a part of one
_WORTH_A_ROUND = 0.002  # of the load


class ArenaSharing(Enum):
    JOINT = auto()
    ONE_ARENA = auto()  # by whole turns, with nothing resident
    AN_ARENA_EACH = auto()


class Wish(NamedTuple):
    sram_bytes: int = NEVER
    flash_bytes: int = NEVER
    load: float = math.inf
    smallest: bool = False  # or else the least busy
    sharing: ArenaSharing = ArenaSharing.JOINT
    deadlines: int = NEVER  # only so many, of the most urgent models, need be met
    scratch_sizes: tuple[int, ...] = ()  # to look for schedules at

    def rank(self, result: JointProgram) -> tuple[float, float]:
        pair = result.load, result.sram_bytes
        return pair[::-1] if self.smallest else pair

    def admits(self, result: JointProgram) -> bool:
        pairs = zip(result.responses[: self.deadlines], result.turns, strict=False)
        # Flash is known exactly only after linking, which a limit far away is not worth.
        is_ample = (
            2 * sum(m.plan.summary.flash_bytes + 4096 for m in result.models) < self.flash_bytes
        )
        return (
            result.sram_bytes <= self.sram_bytes
            and result.load <= self.load
            and all(response <= turn.deadline for response, turn in pairs)
            and (is_ample or result.flash_bytes <= self.flash_bytes)
        )


def settle(
    menus: Sequence[Menu], wish: Wish, known: Iterable[JointProgram] = ()
) -> JointProgram | None:
    """The best that it finds for `wish`, and no worse than any of `known` that the wish admits."""
    best = next(filter(wish.admits, sorted(known, key=wish.rank)), None)
    return best_of(searches(menus, wish), best)


def best_of(
    several: Iterable["JointSearch"], best: JointProgram | None = None
) -> JointProgram | None:
    for search in sorted(several, key=lambda each: each.promise):
        best = search.improve(best)
    return best


def searches(menus: Sequence[Menu], wish: Wish) -> list["JointSearch"]:
    """The driver fetches all commands through one port, so all are resident or none is."""
    ways = (False,) if wish.sharing is ArenaSharing.ONE_ARENA else (True, False)
    return [JointSearch(menus, wish, with_commands) for with_commands in ways]


class JointSearch:
    """One search, with what it has learnt about the items."""

    def __init__(self, menus: Sequence[Menu], wish: Wish, with_commands: bool) -> None:
        self.menus, self.wish, self.device = menus, wish, menus[0].device
        bare = wish.sharing is ArenaSharing.ONE_ARENA
        self.items = [menu.items(with_commands, bare, wish.scratch_sizes)[:] for menu in menus]
        self._is_c = menus[0].container == "c"
        # What the latest assembly took beyond the sum of its parts. Less, if they fitted together.
        self._added_sram = SLACK_BYTES * (self._is_c and not self.device.dedicated_sram)
        self._added_flash = 0

    @cached_property
    def front(self) -> list[Selection]:
        """By what it knows now."""
        return self._front(limited=True)

    @property
    def promise(self) -> float:
        if not self.front:
            return math.inf
        return self.front[0].sram_bytes if self.wish.smallest else self.front[-1].load

    def _front(self, limited: bool) -> list[Selection]:
        wish, demands = self.wish, []
        for index, (menu, items) in enumerate(zip(self.menus, self.items, strict=True)):
            member = menu.member
            deadline = deadline_cycles(member, self.device) if index < wish.deadlines else NEVER
            variants = [self._as_shared(item.variant) for item in items]
            demands.append(Workload(period_cycles(member, self.device), deadline, variants))
        sram_bytes = wish.sram_bytes - self._added_sram if limited else NEVER
        rules = Rules(
            call_cycles=with_margin(self.device, self.device.call_cycles),
            sram_bytes=min(sram_bytes, _PROHIBITIVE_BYTES - 1),
            flash_bytes=wish.flash_bytes - self._added_flash if limited else NEVER,
            stacks=not self.device.dedicated_sram,
            may_interrupt=self._is_c and wish.sharing is not ArenaSharing.ONE_ARENA,
        )
        return [each for each in front(demands, rules) if each.load <= wish.load]

    def improve(self, best: JointProgram | None) -> JointProgram | None:
        rounds = 0.0
        # The parts may fit together better than their sum, which assembling any of them will show.
        for seed in [] if self.front else self._front(limited=False)[:1]:
            if (result := self.assemble(seed)) and self.wish.admits(result):
                best = min(best or result, result, key=self.wish.rank)
        for _ in range(_MOST_ROUNDS):
            found = self.front
            if not found:
                break
            chosen = found[0 if self.wish.smallest else -1]
            if best and not self._promises_more(chosen, best):
                break
            before = self._knowledge(chosen)
            result = self.assemble(chosen)
            if result and self.wish.admits(result):
                best = min(best or result, result, key=self.wish.rank)
            if self._knowledge(chosen) == before:
                if result and self.wish.admits(result):
                    break
                self._discard(chosen)
            if best:
                steps = sum(len(model.plan.steps) for model in best.models)
                rounds += min(steps / _COSTLY_STEPS, 1)
            if rounds >= _ROUNDS:
                break
        return best

    def assemble(self, chosen: Selection) -> JointProgram | None:
        """None if a model cannot be cut as finely as was thought."""
        vars(self).pop("front", None)
        chosen_models = [self._realise(chosen, index) for index in range(len(self.menus))]
        models = [model for model in chosen_models if model]
        if len(models) < len(chosen_models):
            return None
        interrupts = [
            {other for other, count in enumerate(chosen.interrupters) if index < count}
            for index in range(len(models))
        ]
        members = [menu.member for menu in self.menus]
        result = assembled(
            members, models, interrupts, self.wish.sharing is ArenaSharing.AN_ARENA_EACH
        )
        variants = [self._as_shared(item.variant) for item in self._items_of(chosen)]
        beside = [0] * len(models) if self.device.dedicated_sram else chosen.interrupters
        self._added_sram = result.sram_bytes - _stacked_bytes(variants, beside)
        if 2 * (summed := sum(each.flash_bytes for each in variants)) > self.wish.flash_bytes:
            self._added_flash = result.flash_bytes - summed
        return result

    def _realise(self, chosen: Selection, index: int) -> Planned | None:
        menu, items, number = self.menus[index], self.items[index], chosen.variants[index]
        item, most_cycles = items[number], chosen.longest_calls[index]
        whole = menu.cut(menu.planned(item), NEVER)
        if whole is None or "latency" in judge(whole.plan, menu.member.limits).causes:
            items[number] = _struck_off(item)
            return None
        variant, cut = menu.measured(whole, item.variant), menu.cut(menu.planned(item), most_cycles)
        if cut is None:  # and no slower plan of this model is taken to have shorter steps
            items[:] = (_in_calls_above(most_cycles, each, item) for each in items)
            return None
        if most_cycles < NEVER:
            calls = chosen.turn_cycles[index] - item.variant.turn_cycles - variant.cutting_cycles
            # Finer cuts cost more, so the most that was ever found stands.
            added = max(cut.turn_cycles - whole.turn_cycles - calls, variant.cutting_cycles)
            sizes = menu.measured(cut, variant)
            variant = variant._replace(
                npu_cycles=sizes.npu_cycles,
                cutting_cycles=added,
                kept_bytes=sizes.kept_bytes,
                flash_bytes=sizes.flash_bytes,
            )
        items[number] = item._replace(variant=variant)
        return None if "latency" in judge(cut.plan, menu.member.limits).causes else cut

    def _discard(self, chosen: Selection) -> None:
        """It was measured and still promises too much, so the least urgent item must go."""
        items, number = self.items[-1], chosen.variants[-1]
        items[number] = _struck_off(items[number])

    def _items_of(self, chosen: Selection) -> list[MenuItem]:
        return [own[number] for own, number in zip(self.items, chosen.variants, strict=True)]

    def _knowledge(self, chosen: Selection) -> object:
        variants = [item.variant for item in self._items_of(chosen)]
        return variants, self._added_sram, self._added_flash

    def _promises_more(self, chosen: Selection, best: JointProgram) -> bool:
        if self.wish.smallest:
            return chosen.sram_bytes + self._added_sram < best.sram_bytes
        return chosen.load < best.load * (1 - _WORTH_A_ROUND)

    def _as_shared(self, variant: Variant) -> Variant:
        if self.wish.sharing is not ArenaSharing.AN_ARENA_EACH or self.device.dedicated_sram:
            return variant
        own_bytes = variant.kept_bytes + variant.scratch_bytes
        return variant._replace(scratch_bytes=0, kept_bytes=own_bytes)


def _stacked_bytes(variants: Sequence[Variant], interrupters: Sequence[int]) -> int:
    """With each model's scratch wholly beside that of all its interrupters."""
    heights: list[int] = []
    for variant, count in zip(variants, interrupters, strict=True):
        heights.append(variant.scratch_bytes + max(heights[:count], default=0))
    return max(heights) + sum(variant.kept_bytes for variant in variants)


def _in_calls_above(cycles: int, item: MenuItem, failed: MenuItem) -> MenuItem:
    if item.variant.turn_cycles < failed.variant.turn_cycles:
        return item
    least = max(item.variant.least_call_cycles, cycles + 1)
    return item._replace(variant=item.variant._replace(least_call_cycles=least))


def _struck_off(item: MenuItem) -> MenuItem:
    return item._replace(variant=item.variant._replace(kept_bytes=_PROHIBITIVE_BYTES))
