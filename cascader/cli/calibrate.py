"""`cascader calibrate`."""

from __future__ import annotations

import click
import msgspec

from cascader.cli import flags, output
from cascader.files import check_outputs, check_reports


@click.command(
    "calibrate",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader calibrate serial.log --board himax-we2 -o my_board.toml
  cascader calibrate serial.log model.log --plan plan.json -o my_board.toml
  cascader plan model.tflite --board my_board.toml
""",
)
@click.argument("logs", type=flags.FILE, nargs=-1, required=True, metavar="LOG...")
@flags.device
@click.option(
    "destination",
    "-o",
    "--output",
    type=flags.FILE,
    metavar="FILE.toml|-",
    help="The board file, which --board takes. Without it, the figures are only shown.",
)
@click.option(
    "plan_files",
    "--plan",
    type=flags.FILE,
    multiple=True,
    metavar="PLAN.json",
    help="The plan of a model whose probe is among the logs. It may be repeated.",
)
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Write every figure as JSON.")
def command(
    logs: tuple[str, ...],
    setup: flags.Setup,
    destination: str | None,
    plan_files: tuple[str, ...],
    json: str | None,
) -> None:
    """Fit a board's bandwidths and latencies to the logs of its probes.

    Give the device flags that `probe` had: the fit starts from their figures, and leaves alone any
    that the logs do not determine. An examination of a standard board names those flags itself.
    """
    from cascader.commands.log_reading import calibrate_logs, check_board_path
    from cascader.program.plan_io import read_plan
    from cascader.report.board import render_calibration

    if destination == json == "-":
        raise click.UsageError("Only one of -o and --json can be -.")
    inputs = [*logs, *plan_files, *setup.files]
    check_reports([json], inputs)
    check_outputs([destination, json], inputs)
    check_board_path(destination)
    with output.working("Fitting"):
        calibration, text = calibrate_logs(logs, setup, [read_plan(each) for each in plan_files])
    files: dict[str, bytes | str] = {destination: text} if destination else {}
    files |= {json: msgspec.json.encode(calibration) + b"\n"} if json else {}
    output.write_all(files)
    output.warn(calibration.warnings)
    path = None if destination == "-" else destination
    output.show(render_calibration(calibration, path), stderr="-" in files)
