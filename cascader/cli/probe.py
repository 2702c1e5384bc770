"""`cascader probe`."""

from __future__ import annotations

import shlex
from pathlib import Path

import click

from cascader.cli import flags, output
from cascader.files import check_outputs
from cascader.limits import Limits
from cascader.option_forms import command_words
from cascader.options import FORMAT, Goal, ReadOptions, SearchOptions


@click.command(
    "probe",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader probe --board himax-we2 -o probe.c
  cascader probe model.tflite --board himax-we2 --sram 200KiB -o probe.c --json plan.json
  cascader probe model.tflite --plan plan.json -o probe.c
""",
)
@click.argument("model", type=flags.FILE, required=False)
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
    metavar="FILE.c",
    default="probe.c",
    help="The source, beside which its header is written. Default: probe.c.",
)
@click.option(
    "container",
    "--format",
    **flags.typed(FORMAT),
    help="Probe the plan that `compile` chooses for this format, under the same limits.",
)
@click.option(
    "plan_file",
    "--plan",
    type=flags.FILE,
    metavar="PLAN.json",
    help="Probe this plan, for its own device, instead of searching.",
)
@click.option(
    "--json",
    type=flags.FILE,
    metavar="FILE|-",
    help="The plan file, which `profile` needs. Default: beside the source, as probe.plan.json.",
)
@click.option(
    "--verify/--no-verify",
    default=True,
    help="Compile the plan and replay it against the model first (the default).",
)
def command(
    model: str | None,
    setup: flags.Setup,
    limits: Limits,
    optimise: Goal,
    search: SearchOptions,
    read: ReadOptions,
    destination: str,
    container: str | None,
    plan_file: str | None,
    json: str | None,
    verify: bool,
) -> None:
    """Write C that runs on your board and prints a log.

    With MODEL, it runs the plan that `compile` would, and checks and times each cascade: `profile`
    reads that log. Without, it examines the board itself, within --sram and --max-flash, and with
    --allow-unproven also tries what Arm's compilers never emit: `calibrate` reads that one.
    """
    from cascader.commands import probing
    from cascader.report.board import render_probe

    if model is None:
        probing.check_no_model_options(limits, optimise, search, read, container, plan_file, json)
    to = probing.probe_files(destination, json, has_plan=model is not None)
    check_outputs(to.paths, [model, plan_file, read.constants, *setup.files])
    if model is None:
        device = setup.device()
        with output.working("Writing the examination"):
            built = probing.probe_board(device, limits, to.stem, unproven=search.allow_unproven)
        then = ["calibrate", "serial.log", *command_words(setup), "-o", "my_board.toml"]
    else:
        from cascader.cli.compile import given_plan
        from cascader.commands.compilable import check_compilable
        from cascader.commands.planning import Planner
        from cascader.report.what_if import advising

        if plan_file is None:
            device = setup.device()
            check_compilable(read)
            with output.working(f"Planning {Path(model).name}"):
                planner = Planner(model, device, read, search, container=container)
            with output.working("Writing the probe"), advising(model, planner, limits):
                built = probing.probe_within(model, planner, limits, optimise, to.stem, verify)
        else:
            stored = given_plan(plan_file, setup, optimise, search, read)
            with output.working("Writing the probe"):
                choices = container, limits, to.stem, verify, search.allow_unproven
                built = probing.probe_stored(model, stored, plan_file, *choices)
        then = [
            "profile",
            "serial.log",
            "--plan",
            to.plan if to.plan and json != "-" else "plan.json",
        ]
    output.write_all(built.files(to))
    output.warn(built.warnings)
    output.show(render_probe(built, to, shlex.join(["cascader", *then])), stderr=json == "-")
