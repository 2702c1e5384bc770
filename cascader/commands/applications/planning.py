"""From an application to its plan."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from cascader.application.document import (
    FORMAT,
    VERSION,
    ApplicationPlan,
    LoadPoint,
    SimpleLayout,
)
from cascader.application.file import Application
from cascader.application.response import NEVER
from cascader.commands.applications.assembly import JointProgram, assembled
from cascader.commands.applications.menus import menus_of
from cascader.commands.applications.refusals import refusal
from cascader.commands.applications.settling import ArenaSharing, Wish, best_of, searches, settle
from cascader.commands.planning import BALANCED_MARGIN
from cascader.device.description import Device
from cascader.limits import Limits
from cascader.options import Goal

_POINTS = 6  # of the curve, that are lowered beside the smallest


class ApplicationPlanner:
    """Searches each model once, and then gives the application's plan for any limits."""

    def __init__(self, application: Application, device: Device) -> None:
        self.application, self.device = application, device
        self._menus = menus_of(application, device)
        self._curves: dict[int, list[JointProgram]] = {}  # by the limit on flash

    def choose(self, limits: Limits, goal: Goal, *, explains: bool = True) -> ApplicationPlan:
        """Unless it `explains`, a refusal does not look for the rate or NPU that would do."""
        sram, flash = limits.sram_limit(self.device), limits.flash_limit(self.device)
        budget = NEVER if sram is None else sram - limits.reserved_sram_bytes(self.device)
        wish = Wish(budget, NEVER if flash is None else flash)
        if wish.flash_bytes not in self._curves:
            self._curves[wish.flash_bytes] = _falling(self._curve(wish.flash_bytes))
        curve = self._curves[wish.flash_bytes]
        if not (curve and wish.admits(curve[0])):
            least = curve[0].sram_bytes if curve else None
            raise refusal(self.application, self._menus, limits, wish, least, explains)
        one, each = (
            self._simple(wish, s) for s in (ArenaSharing.ONE_ARENA, ArenaSharing.AN_ARENA_EACH)
        )
        chosen = curve[0]
        if goal != "size":
            chosen = self._least_busy(wish, [*curve, *filter(None, (one, each))])
        if goal == "balanced":
            most_load = chosen.load * (1 + BALANCED_MARGIN)
            near = [other for other in (*curve, chosen) if other.load <= most_load]
            chosen = (
                settle(self._menus, wish._replace(smallest=True, load=most_load), near) or chosen
            )
        return ApplicationPlan(
            format=FORMAT,
            version=VERSION,
            name=Path(self.application.path).name,
            container=self.application.format,
            summary=chosen.summary,
            frontier=tuple(LoadPoint(a.sram_bytes, a.load) for a in _falling([*curve, chosen])),
            one_arena=_described(one),
            an_arena_each=_described(each),
            notes=chosen.obstacles,
            models=chosen.entries,
        )

    def _curve(self, flash_bytes: int) -> Iterator[JointProgram]:
        """Points evenly spread along it. It does not depend on the limit on SRAM."""
        wish = Wish(flash_bytes=flash_bytes, smallest=True)
        both = searches(self._menus, wish)
        if not (smallest := best_of(both)):
            return
        yield smallest
        options = [(own, each) for own in both for each in own.front]
        if not options:
            return
        options.sort(key=lambda option: (option[1].sram_bytes, option[1].load))
        sizes, loads = np.array([(each.sram_bytes + 1, each.load) for _, each in options]).T
        rows = np.flatnonzero(np.diff(np.minimum.accumulate(loads), prepend=np.inf) < 0)
        progress = np.log(sizes[rows]) - np.log(loads[rows] + 1e-12)
        marks = np.linspace(progress[0], progress[-1], _POINTS + 1)[1:]
        for row in np.unique(rows[np.minimum(progress.searchsorted(marks), len(rows) - 1)]):
            search, selection = options[row]
            if (found := search.assemble(selection)) and wish.admits(found):
                yield found

    def _simple(self, wish: Wish, sharing: ArenaSharing) -> JointProgram | None:
        wish = wish._replace(sharing=sharing)
        if sharing is ArenaSharing.ONE_ARENA and wish.sram_bytes < NEVER:
            wish = wish._replace(scratch_sizes=(self._room_for_scratch(wish),))
        return settle(self._menus, wish) or settle(self._menus, wish._replace(deadlines=0))

    def _room_for_scratch(self, wish: Wish) -> int:
        """If nothing were resident."""
        samples = [menu.sample for menu in self._menus]
        bare = assembled(self.application.members, samples, [()] * len(samples))
        return wish.sram_bytes - (bare.sram_bytes - _most_scratch(bare))

    def _least_busy(self, wish: Wish, known: list[JointProgram]) -> JointProgram:
        if sum(each.plan.summary.flash_bytes for each in known[0].models) > wish.flash_bytes:
            # Only common constants make it fit, and the choice cannot foresee which those are.
            known = [*known, self._least_busy(wish._replace(flash_bytes=NEVER), known)]
        first = settle(self._menus, wish, known)
        assert first is not None
        # The models that need less scratch than the largest can have as much for nothing.
        return (
            settle(self._menus, wish._replace(scratch_sizes=(_most_scratch(first),)), [first])
            or first
        )


def _most_scratch(assembly: JointProgram) -> int:
    return max(model.in_sram.scratch_bytes for model in assembly.models)


def _falling(assemblies: Iterable[JointProgram]) -> list[JointProgram]:
    kept: list[JointProgram] = []
    for each in sorted(assemblies, key=lambda each: (each.sram_bytes, each.load)):
        if not kept or each.load < kept[-1].load:
            kept.append(each)
    return kept


def _described(layout: JointProgram | None) -> SimpleLayout | None:
    return SimpleLayout(layout.sram_bytes, layout.load, layout.late) if layout else None
