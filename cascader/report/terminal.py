"""The report of `cascader plan`: the verdict, what to change, and then the evidence."""

from collections.abc import Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from cascader.names import shorten
from cascader.program.plan_file import FrontierPoint, Plan
from cascader.program.timeline import time_program
from cascader.report import charts, plan_tables
from cascader.report.advice import Advice
from cascader.report.occupancy import lifetimes, live_bytes
from cascader.report.overview import overview_of
from cascader.report.request import Request
from cascader.report.tables import INDENT, bullets, section, table
from cascader.report.verdict import in_all, render_verdict

_CHART_ROWS = 7
_LEAST_CHART_COLUMNS, _MOST_CHART_COLUMNS = 50, 120
_MOST_CASCADES, _MOST_PARTS, _MOST_CPU_ROWS = 4, 8, 3
_FEW_PARTS = 14  # a model of no more has them all listed


def render_report(
    plan: Plan, request: Request, columns: int, searched: Sequence[Advice] = ()
) -> Group:
    """About two screens for any model, unless the request is thorough."""
    verbose, overview = request.thorough, overview_of(plan, request, searched)

    def most(rows: int) -> int | None:
        return None if verbose else rows

    parts = _FEW_PARTS if len(plan.parts) <= _FEW_PARTS else _MOST_PARTS
    chart_columns = max(_LEAST_CHART_COLUMNS, min(columns, _MOST_CHART_COLUMNS)) - INDENT
    return Group(
        render_verdict(overview.verdict),
        *([section("What would help", bullets(overview.advice))] if overview.advice else []),
        _frontier(plan, chart_columns, verbose),
        _memory_over_time(plan, chart_columns),
        *([plan_tables.peak_table(plan, overview, columns)] if overview.shares else []),
        plan_tables.cascade_table(plan, columns, most(_MOST_CASCADES)),
        plan_tables.part_table(plan, columns, most(parts)),
        plan_tables.cpu_table(plan, columns, most(_MOST_CPU_ROWS)),
        *([_dropped(plan, columns)] if verbose and plan.model.dropped else []),
        section("Assumptions", bullets(overview.assumptions)),
    )


def _dropped(plan: Plan, columns: int) -> Group:
    names = shorten((each.layer for each in plan.model.dropped), columns // 2)
    rows = [
        (names[each.layer], *(f"{n:,}" for n in (each.channels, each.of, each.weights, each.macs)))
        for each in plan.model.dropped
    ]
    headings = ("Layer", ">Channels", ">Of", ">Weights", ">MACs")
    return section("Dropped", table(headings, rows), aside="constant, or read by nothing")


def _frontier(plan: Plan, columns: int, verbose: bool) -> Group:
    chosen = in_all(plan.point)
    points = sorted(
        {point.sram_bytes: point for point in (*map(in_all, plan.frontier), chosen)}.values(),
        key=lambda point: point.sram_bytes,
    )
    if len(points) == 1:
        return section("Frontier", aside="one point: the smallest plan is also the fastest")
    listed = points if verbose else _spread(points, chosen)
    rows = [
        (
            Text(charts.CHOSEN if point == chosen else "", "bold green"),
            f"{point.sram_bytes:,}",
            f"{point.cycles:,}",
            f"{point.flash_bytes or 0:,}",
        )
        for point in listed
    ]
    list_columns = 10 + sum(max(6, *(len(row[n]) for row in rows)) for n in (1, 2, 3))
    height = max(_CHART_ROWS, len(listed))
    side_by_side = Table.grid(padding=(0, 2))
    side_by_side.add_row(
        charts.frontier_chart(points, chosen, plan.device, columns - list_columns, height),
        table(("", ">Bytes", ">Cycles", ">Flash"), rows),
    )
    aside = f"NPU time against SRAM (log scales); {len(points)} plans, {charts.CHOSEN} is this one"
    return section("Frontier", side_by_side, aside=aside)


def _spread(points: Sequence[FrontierPoint], chosen: FrontierPoint) -> list[FrontierPoint]:
    """As many as the chart is high, with both ends and the chosen point among them."""
    last = len(points) - 1
    picked = {round(row * last / (_CHART_ROWS - 1)) for row in range(_CHART_ROWS)}
    if (own := points.index(chosen)) not in picked:
        picked.remove(min(picked - {0, last}, key=lambda index: abs(index - own)))
    return [points[index] for index in sorted({*picked, own})]


def _memory_over_time(plan: Plan, columns: int) -> Group:
    if not plan.steps or not plan.summary.sram_bytes:
        return Group()
    used = live_bytes(lifetimes(plan), len(plan.steps))
    ends = time_program(plan.program, plan.device).end
    return section("SRAM over time", charts.memory_chart(used, ends, plan.device, columns, 4))
