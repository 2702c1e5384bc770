"""Picks the plan that meets every limit, or says which limit no plan meets."""

from collections.abc import Iterator
from itertools import islice

from cascader.commands.planning import Planner, goal_named
from cascader.commands.refusals import explain_refusal, too_little_sram
from cascader.device.memory import ALIGNMENT
from cascader.errors import LimitError
from cascader.judgement import Footprint, judge, needed_sram_bytes
from cascader.limits import Limits
from cascader.options import Goal
from cascader.program.plan_file import FrontierPoint, Plan

_CLOSE_ENOUGH = 0.005  # of the SRAM, when looking for the smallest plan that meets the limits


def choose_within(planner: Planner, limits: Limits, optimise: Goal = "performance") -> Plan:
    """The plan for `optimise` among those that `judge` passes, or else a LimitError."""
    optimise = goal_named(optimise)
    chooser, limit = _Chooser(planner, limits), limits.sram_limit(planner.device)
    first = chooser.least() if optimise == "size" else chooser.in_sram(limit) or chooser.least()
    causes = judge(first, limits).causes
    if "runtime" in causes:  # which no other plan would change
        judge(first, limits).enforce()
    if "sram" in causes:
        raise LimitError(too_little_sram(first, limits))
    if optimise == "size" and not causes:
        return first
    fastest = chooser.fastest(limit)
    if fastest is None:
        raise LimitError(explain_refusal(planner, limits, chooser.refused))
    if optimise == "balanced":
        return next(filter(chooser.accepts, map(chooser.weighed, planner.nearly_as_good(fastest))))
    return chooser.smallest(fastest) if optimise == "size" else fastest


def nearest_plan(planner: Planner, limits: Limits, optimise: Goal) -> Plan:
    """If none meets the limits: the fastest within the SRAM, or else the smallest."""
    try:
        return choose_within(planner, limits, optimise)
    except LimitError:
        chooser = _Chooser(planner, limits)
        return chooser.in_sram(limits.sram_limit(planner.device)) or chooser.least()


def plan_at(planner: Planner, limits: Limits, point: FrontierPoint) -> Plan:
    """A plan of the frontier, ready to be judged."""
    return _Chooser(planner, limits).weighed(planner.plan_at(point))


class _Chooser:
    """A limit here is on all the SRAM. A budget is on the plan's own."""

    def __init__(self, planner: Planner, limits: Limits) -> None:
        self.planner, self.limits = planner, limits
        self.refused: list[Plan] = []

    def needed(self, taken: Footprint) -> int:
        return needed_sram_bytes(self.limits, self.planner.device, taken)

    def weighed(self, plan: Plan) -> Plan:
        return self.planner.for_flash_limit(plan, self.limits.flash_limit(plan.device))

    def accepts(self, plan: Plan) -> bool:
        fits = judge(plan, self.limits).fits
        self.refused += [plan] * (not fits)
        return fits

    def least(self) -> Plan:
        plan, point = self.planner.smallest(), min(self.planner.paying_points, key=self.needed)
        if self.needed(point) < self.needed(plan.summary):
            plan = self.planner.plan_at(point)
        # Where commands lie in SRAM too, the least in all may be between two points.
        while plan.device.constants_in_sram and (
            less := self.in_sram(self.needed(plan.summary) - 1)
        ):
            plan = less
        return self.weighed(plan)

    def in_sram(self, limit_bytes: int | None) -> Plan | None:
        """The fastest plan that leaves room for what lies beside it. Plans differ in that."""
        plan = self.planner.fastest_within(self.limits, limit_bytes)
        return self.weighed(plan) if plan else None

    def fastest(self, limit_bytes: int | None) -> Plan | None:
        plan = self.in_sram(limit_bytes)
        if plan is None or (self.accepts(plan) and plan.most_call_cycles is None):
            return plan
        accepted = filter(self.accepts, self._points_below(plan, largest_first=True))
        if plan.most_call_cycles is None:
            found = [*islice(accepted, 1)]
        else:  # cuts cost some plans more than others
            found = [*filter(self.accepts, [plan]), *accepted]
        if "flash" in judge(plan, self.limits).causes:
            beside_bytes = self.needed(plan.summary) - plan.summary.sram_bytes
            budget = None if limit_bytes is None else limit_bytes - beside_bytes
            plainer = map(self.weighed, self.planner.in_less_flash(budget))
            found += islice(filter(self.accepts, plainer), 1)
        return min(
            found, key=lambda each: each.summary.cycles + each.summary.cpu_cycles, default=None
        )

    def smallest(self, accepted: Plan) -> Plan:
        """Bisects the limit below a plan that meets the limits."""
        best = next(filter(self.accepts, self._points_below(accepted)), accepted)
        low, high = min(map(self.needed, self.planner.frontier)) - 1, self.needed(best.summary)
        while high - low > max(high * _CLOSE_ENOUGH, ALIGNMENT):
            middle = (low + high + 1) // 2
            plan = self.fastest(middle)
            if plan and self.needed(plan.summary) <= middle:
                best, high = plan, self.needed(plan.summary)
            else:
                low = middle
        return best

    def _points_below(self, plan: Plan, *, largest_first: bool = False) -> Iterator[Plan]:
        below = (p for p in self.planner.frontier if self.needed(p) < self.needed(plan.summary))
        for point in sorted(below, key=self.needed, reverse=largest_first):
            yield self.weighed(self.planner.plan_at(point))
