"""What `plan` and `compile` say of an application."""

import math
from collections.abc import Iterable, Mapping
from pathlib import PurePath

from rich.console import Group, RenderableType
from rich.table import Table

from cascader.application.document import ApplicationPlan
from cascader.checker.findings import NOT_REPLAYED
from cascader.commands.applications.compiling import CompiledApplication
from cascader.commands.regressions import gated_figures
from cascader.containers.c_array import c_identifier
from cascader.limits import Limits
from cascader.report.applications import facts
from cascader.report.baseline import change
from cascader.report.tables import WIDE_COLUMNS, bullets, prose, section, table
from cascader.report.wording import duration, size

_MOST_BAR_COLUMNS = 64
_ONLY_IF_WIDE = (">Turn", ">Kept", ">Scratch")


def headline(plan: ApplicationPlan, limits: Limits, columns: int) -> RenderableType:
    shown = [
        n
        for n, header in enumerate(facts.MODEL_HEADERS)
        if columns >= WIDE_COLUMNS or header not in _ONLY_IF_WIDE
    ]
    rows = ([row[n] for n in shown] for row in facts.model_rows(plan))
    models = table([facts.MODEL_HEADERS[n] for n in shown], rows)
    verdict = prose(facts.verdict(plan, limits), "bold green")
    return Group(verdict, section("Models", models, aside="the most urgent first"))


def report(plan: ApplicationPlan, limits: Limits, columns: int) -> RenderableType:
    width = max(min(columns - max(map(len, plan.models)) - 6, _MOST_BAR_COLUMNS), 8)
    case = facts.worst_case(plan, facts.tightest(plan))
    return Group(
        headline(plan, limits, columns),
        section("Beside the simple layouts", table(facts.LAYOUT_HEADERS, facts.layout_rows(plan))),
        section("NPU load against SRAM", _curve(plan, min(width, 40))),
        section(
            "Memory map",
            _memory_map(plan, width),
            aside=f"{size(plan.summary.arena_bytes)}: █ kept, ▄ scratch, ▁ free between calls",
        ),
        section(
            f"Worst case of {case.name}",
            _timeline(plan, case, width),
            aside=f"simulated: {duration(case.response)} of {duration(case.deadline)}",
        ),
        "",
        *(prose(sentence, "dim") for sentence in facts.premises(plan)),
    )


def changes(old: ApplicationPlan, new: ApplicationPlan) -> RenderableType:
    def figures(plan: ApplicationPlan) -> dict[str, int]:
        own = {f"Cycles of {name}": each.plan.summary.cycles for name, each in plan.models.items()}
        return {**gated_figures(plan), **own}

    before, after = figures(old), figures(new)
    rows = [(name, before.get(name, 0), after.get(name, 0)) for name in after | before]
    cells = ((name, f"{a:,}", f"{b:,}", change(a, b)) for name, a, b in rows)
    grid = table(("", ">Baseline", ">Now", "Change"), cells)
    return section("Against the baseline", grid, aside="no change" * (before == after))


def deployment(compiled: CompiledApplication) -> RenderableType:
    prefix, found = c_identifier(PurePath(next(iter(compiled.files))).stem), compiled.verification
    steps = [f"Wrote {', '.join(compiled.files)}.", *facts.checklist(compiled.plan, prefix)]
    checked = [found.verdict, *found.not_checked] if found else [NOT_REPLAYED.verdict]
    if compiled.plan.container == "c":
        checked.append(
            f"To prove it on your board, call {prefix}_self_test(), which must return 0."
        )
    return Group(section("To deploy", bullets(steps)), section("Checked", *map(prose, checked)))


def _curve(plan: ApplicationPlan, width: int) -> Table:
    most = max(point.npu_load for point in plan.frontier) or 1
    rows = (
        [
            size(point.sram_bytes),
            facts.load(point.npu_load),
            "▄" * math.ceil(point.npu_load / most * (width - 12))
            + " ● this plan" * (point.sram_bytes == plan.summary.sram_bytes),
        ]
        for point in plan.frontier
    )
    return table((">SRAM", ">Load", ""), rows)


def _memory_map(plan: ApplicationPlan, width: int) -> Table:
    top = max(each.arena.scratch[1] for each in plan.models.values())
    rows = []
    for name, each in plan.models.items():
        live = each.arena.live if plan.container == "c" else [each.arena.scratch]
        layers = {"▁": [each.arena.scratch], "▄": live, "█": [each.arena.kept]}
        rows.append([name, _bar(layers, 0, top, width)])
    return table(("", ""), rows)


def _timeline(plan: ApplicationPlan, case: facts.WorstCase, width: int) -> Table:
    scale = case.start, case.response, width
    rows = [
        [name, _bar({"▄": [call[1:] for call in case.calls if call[0] == name]}, *scale)]
        for name in plan.models
    ]
    end = duration(case.response)
    return table(("", ""), [*rows, ["", f" {'request':<{width - len(end)}}{end}"]])


def _bar(
    layers: Mapping[str, Iterable[tuple[float, float]]], low: float, high: float, width: int
) -> str:
    """Later layers cover earlier ones, and nothing is too small to show."""
    cells, scale = [" "] * width, width / (high - low or 1)
    for mark, stretches in layers.items():
        for start, stop in (each for each in stretches if each[0] < each[1]):
            first = min(round((start - low) * scale), width - 1)
            for cell in range(first, min(max(round((stop - low) * scale), first + 1), width)):
                cells[cell] = mark
    return f"│{''.join(cells)}│"
