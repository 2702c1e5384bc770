"""An application's plan as one page, which needs no script and no network."""

import math
from typing import NamedTuple

from cascader.application.document import (
    ApplicationPlan,
    LoadPoint,
    SimpleLayout,
    encode_application,
)
from cascader.limits import Limits
from cascader.report.applications import facts
from cascader.report.templating import fill
from cascader.report.wording import duration, size


class Ruler(NamedTuple):
    """Turns values into percentages of a chart's side."""

    low: float
    high: float
    unit: float = 1  # of its labels

    def __call__(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low or 1), 3)

    def span(self, start: float, stop: float) -> float:
        return round(self(stop) - self(start), 3)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        low, high = self.low / self.unit, self.high / self.unit
        rough = (high - low or 1) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * n for n in (1, 2, 5, 10) if power * n >= rough)
        values = (n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1))
        return [(self(value * self.unit), f"{value:,.6g}") for value in values]


def rendered(form: str, plan: ApplicationPlan, limits: Limits) -> bytes | str:
    return encode_application(plan) if form == "json" else page(plan, limits)


def page(plan: ApplicationPlan, limits: Limits) -> str:
    simple = {title: each for title, each in facts.simple_layouts(plan).items() if each}
    points: list[LoadPoint | SimpleLayout] = [*plan.frontier, *simple.values()]
    limit, most_sram = limits.sram_limit(plan.device), max(each.sram_bytes for each in points)
    cases = [facts.worst_case(plan, name) for name in plan.models]
    return fill(
        "application.html",
        plan=plan,
        facts=facts,
        size=size,
        duration=duration,
        verdict=facts.verdict(plan, limits),
        simple=simple,
        limit=limit if limit is not None and limit <= most_sram else None,
        sram=Ruler(0, 1.04 * most_sram, 1024),
        busy=Ruler(0, 1.1 * max(each.npu_load for each in points), 0.01),
        arena=Ruler(0, max(each.arena.scratch[1] for each in plan.models.values()), 1024),
        cases=[(case, Ruler(case.start, 1.04 * _shown_seconds(case), 1e-3)) for case in cases],
    )


def _shown_seconds(case: facts.WorstCase) -> float:
    """A deadline that is far away is left off."""
    return case.deadline if case.deadline < 2 * case.response else case.response
