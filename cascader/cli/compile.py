"""`cascader compile`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cascader.cli import applications, flags, output
from cascader.cli.verify import headline
from cascader.device.catalogue import is_toml
from cascader.files import check_outputs
from cascader.limits import Limits
from cascader.options import FORMAT, Goal, ReadOptions, SearchOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cascader.commands.compiling import Compiled
    from cascader.commands.deliverables import Destinations
    from cascader.program.plan_file import Plan


@click.command(
    "compile",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader compile model.tflite --board himax-we2 --sram 200KiB -o model_npu.tflite
  cascader compile model.tflite --optimise size -o model_npu.tflite --c-array model.cc
  cascader compile model.tflite --board himax-we2 -o net.c
  cascader compile application.toml -o app.c
  cascader compile model.tosa --device ethos-u55-128 -o model.npz
  cascader compile model.tflite --plan plan.json -o model_npu.tflite
""",
)
@click.argument("model", type=flags.FILE)
@flags.device
@flags.limits
@flags.optimise
@flags.search
@flags.read
@click.option(
    "destination",
    "-o",
    "--output",
    type=flags.FILE,
    metavar="FILE|-",
    help="The compiled model. Default: MODEL_npu.tflite, or the format's suffix, in this folder.",
)
@click.option(
    "container",
    "--format",
    **flags.typed(FORMAT),
    help="raw is an .npz as Vela writes it; c is a source and a header that need no interpreter."
    " Default: by the suffix of -o, else raw for a .tosa model and tflite for the rest.",
)
@click.option(
    "plan_file",
    "--plan",
    type=flags.FILE,
    metavar="PLAN.json",
    help="Compile this plan, for its own device, instead of searching.",
)
@click.option("--c-array", type=flags.FILE, metavar="FILE.c", help="Also write it as C source.")
@click.option(
    "--self-test",
    type=flags.FILE,
    metavar="FILE.c",
    help="Also write two functions that prove the result on a board, in any runtime.",
)
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Also write the plan file.")
@click.option(
    "--depfile", type=flags.FILE, metavar="FILE.d", help="Also list the files read, for a build."
)
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Decode the result and replay it against the model before writing it (the default).",
)
def command(
    model: str,
    setup: flags.Setup,
    limits: Limits,
    optimise: Goal,
    search: SearchOptions,
    read: ReadOptions,
    destination: str | None,
    container: str | None,
    plan_file: str | None,
    c_array: str | None,
    self_test: str | None,
    json: str | None,
    depfile: str | None,
    verify: bool,
) -> None:
    """Compile MODEL (.tflite, .tosa, .te, or an application's .toml) for an Ethos-U.

    A .tflite goes where Vela's output would, and operators that the NPU cannot compute exactly are
    left to the CPU. Generated C calls the driver directly.
    """
    if is_toml(model):
        applications.compile(model, container, destination, plan_file, json, depfile, verify)
        return
    from cascader.checker.findings import NOT_REPLAYED
    from cascader.commands.compilable import check_compilable, check_container
    from cascader.commands.compiling import compile_plan, compile_within
    from cascader.commands.deliverables import destinations, files_of
    from cascader.commands.depfiles import depfile_of
    from cascader.commands.planning import Planner
    from cascader.report.overview import overview_of
    from cascader.report.request import Request
    from cascader.report.tables import bullets, section
    from cascader.report.verdict import verdict
    from cascader.report.what_if import advising, search_for_advice

    to = destinations(model, container, destination, c_array, self_test, json)
    inputs = [model, plan_file, read.constants, *setup.files]
    check_outputs(to.paths, inputs)
    rule = depfile_of(depfile, to.paths, inputs)
    check_container(to.container, search)
    task = "Compiling and replaying" if verify else "Compiling"
    choices = {**to.choices, "verify": verify}
    if plan_file is None:
        device = setup.device()
        check_compilable(read)
        with output.working(f"Planning {Path(model).name}"):
            # With a budget, only its plan is searched for, unless the plan's file is wanted.
            curve = bool(json) or optimise != "performance" or limits.sram_limit(device) is None
            planner = Planner(model, device, read, search, container=to.container, curve=curve)
        with output.working(task), advising(model, planner, limits):
            compiled = compile_within(model, planner, limits, optimise, **choices)
    else:
        from cascader.commands.stored_plans import made_safe

        given = given_plan(plan_file, setup, optimise, search, read)
        with output.working(f"Opening {Path(plan_file).name}"):
            given, notes = made_safe(
                model, given, plan_file, to.container, limits, is_allowed=search.allow_unproven
            )
        output.warn(notes)
        with output.working(task):
            compiled = compile_plan(model, given, limits=limits, **choices)

    plan = compiled.plan
    files = files_of(compiled, model, to)
    output.write_all({**files, **rule})
    output.show(*headline(compiled.verification or NOT_REPLAYED), stderr="-" in files)
    output.warn(plan.warnings)
    head: list[RenderableType] = [verdict(plan, limits)]
    request = Request(model, setup, limits, optimise)
    with output.working("Trying changes"):
        searched = search_for_advice(planner, plan, request) if plan_file is None else []
    if advice := overview_of(plan, request, searched).advice:
        head.append(section("What would help", bullets(advice)))
    output.show(*head, *_sections(plan, compiled, to), stderr="-" in files)


def given_plan(
    path: str,
    setup: flags.Setup,
    optimise: Goal,
    search: SearchOptions,
    read: ReadOptions,
) -> Plan:
    from cascader.commands.compiling import adopted
    from cascader.program.plan_io import read_plan

    device = None if setup == flags.Setup() else setup.device()
    return adopted(read_plan(path), path, device, optimise, read, search)


def _sections(plan: Plan, compiled: Compiled, to: Destinations) -> list[RenderableType]:
    from cascader.checker.findings import NOT_ON_A_BOARD
    from cascader.report.firmware import (
        c_checklist,
        micro_checklist,
        proof_on_a_board,
        raw_checklist,
    )
    from cascader.report.tables import bullets, prose, section
    from cascader.report.wording import counted

    names = ", ".join("standard output" if path == "-" else path for path in to.paths)
    source = to.model if to.container == "c" else None
    checklist = raw_checklist if to.container == "raw" else micro_checklist
    facts = c_checklist(plan, compiled, source) if source else checklist(compiled)
    proof = proof_on_a_board(compiled, source, to.self_test)
    reasons: dict[str, list[str]] = {}
    for part in plan.fallbacks:
        reasons.setdefault(part.op, []).append(part.reason or "")
    on_cpu = [f"{op}, {counted(len(why), 'operator')}: {why[0]}" for op, why in reasons.items()]
    verified = [compiled.verification.verdict] if compiled.verification else []
    gaps = compiled.verification.not_checked if compiled.verification else ()
    verified += [gap for gap in gaps if gap != NOT_ON_A_BOARD]
    return [
        *([section("Left to the CPU", bullets(on_cpu))] if on_cpu else []),
        section("To deploy", bullets([f"Wrote {names}.", *facts])),
        section(
            "Checked", *map(prose, verified), prose(compiled.caveat, "bold"), *map(prose, proof)
        ),
    ]
