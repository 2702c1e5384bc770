"""`cascader plan`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cascader.cli import applications, flags, output
from cascader.cli import verify as replay
from cascader.device.catalogue import is_toml
from cascader.files import check_reports
from cascader.limits import Limits
from cascader.option_forms import PERCENT
from cascader.options import FORMAT, Goal, ReadOptions, SearchOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cascader.commands.planning import Planner
    from cascader.program.plan_file import Plan
    from cascader.report.request import Request


@click.command(
    "plan",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader plan model.tflite --device ethos-u55-256 --sram 256KiB
  cascader plan model.tflite --board himax-we2 --optimise size --html plan.html
  cascader plan model.te --explain 3
  cascader plan application.toml --html plan.html
  cascader plan model.tflite --max-latency 33ms --baseline old.json --json new.json
""",
)
@click.argument("model", type=flags.FILE)
@flags.device
@flags.limits
@flags.optimise
@flags.search
@flags.read
@click.option(
    "container",
    "--format",
    **flags.typed(FORMAT),
    help="What it will be compiled to, which decides the arena. Default: as for compile.",
)
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Write the plan file.")
@click.option("--html", type=flags.FILE, metavar="FILE", help="Write an interactive offline page.")
@click.option("--trace", type=flags.FILE, metavar="FILE", help="Write the timeline for Perfetto.")
@click.option("--explain", metavar="PART", help="Show the alternatives for a Part, by id or name.")
@click.option("--baseline", type=flags.FILE, metavar="OLD.json", help="Show what has changed.")
@click.option(
    "most_percent",
    "--max-regression",
    **flags.typed(PERCENT),
    help="Exit status 3 if SRAM, flash or cycles grew by more since --baseline.",
)
@click.option("--verify", is_flag=True, help="Replay the plan against the model.")
@click.option("-v", "--verbose", is_flag=True, help="List everything, and search for more advice.")
def command(
    model: str,
    setup: flags.Setup,
    limits: Limits,
    optimise: Goal,
    search: SearchOptions,
    read: ReadOptions,
    container: str | None,
    explain: str | None,
    baseline: str | None,
    most_percent: float | None,
    verify: bool,
    verbose: bool,
    **destinations: str | None,
) -> None:
    """Find the SRAM/cycles curve of MODEL (.tflite, .tosa or .te), and explain one plan on it.

    A .toml file is an application: several models in one SRAM, with rates and deadlines.
    """
    files = {form: path for form, path in destinations.items() if path is not None}
    _check_destinations(list(files.values()), [model, read.constants, *setup.files])
    if most_percent is not None and baseline is None:
        raise click.UsageError("--max-regression needs a --baseline to compare with.")
    if is_toml(model):
        applications.plan(model, container, files, baseline, most_percent, verify)
        return
    device = setup.device()

    from cascader.commands.choosing import choose_within
    from cascader.commands.planning import Planner
    from cascader.report.plan_files import rendered
    from cascader.report.request import Request
    from cascader.report.what_if import advising

    request = Request(model, setup, limits, optimise, thorough=verbose)
    old = _read_baseline(baseline) if baseline else None
    with output.working(f"Planning {Path(model).name}"):
        planner = Planner(model, device, read, search, container=container)
        with advising(model, planner, limits):
            plan = choose_within(planner, limits, optimise)

    to_stderr = "-" in files.values()  # standard output then holds that file alone
    columns = output.console(stderr=to_stderr).width
    sections: list[RenderableType] = []
    if explain is not None:
        from cascader.report import explanation

        part = explanation.find_part(plan, explain)
        sections.append(explanation.explain(planner, plan, part, verbose=verbose))
    if old:
        from cascader.commands.regressions import check_regressions
        from cascader.report.baseline import render_changes

        sections.append(render_changes(old, plan, columns, verbose=verbose))
        if most_percent is not None:
            check_regressions(old, plan, most_percent)
    verification = None
    if verify:
        verification = replay.run(model, plan)
        sections.append(replay.render(verification))
    # Files come first, so that a reader who closes the pipe early loses none of them.
    output.write_all({path: rendered(form, planner, plan, request) for form, path in files.items()})
    if to_stderr:
        output.warn(plan.warnings)
    else:
        is_brief = (explain is not None or old is not None) and not verbose
        output.warn(plan.warnings if is_brief else ())
        sections.insert(0, _report(planner, plan, request, columns, is_brief))
    output.show(*replay.headline(verification), *sections, stderr=to_stderr)


def _check_destinations(paths: list[str], inputs: list[str | None]) -> None:
    if paths.count("-") > 1:
        raise click.UsageError("Only one of --json, --html and --trace can be -.")
    check_reports(paths, inputs)


def _read_baseline(path: str) -> Plan:
    from cascader.program.plan_io import read_plan

    return read_plan(path)


def _report(
    planner: Planner, plan: Plan, request: Request, columns: int, is_brief: bool
) -> RenderableType:
    from cascader.report.terminal import render_report
    from cascader.report.verdict import verdict
    from cascader.report.what_if import search_for_advice

    if is_brief:
        return verdict(plan, request.limits)
    with output.working("Trying changes"):
        advice = search_for_advice(planner, plan, request)
    return render_report(plan, request, columns, advice)
