"""`cascader profile`."""

from __future__ import annotations

import click
import msgspec

from cascader.cli import flags, output
from cascader.files import check_reports


@click.command(
    "profile",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader profile serial.log --plan plan.json
  cascader profile serial.log --plan plan.json --html profile.html --json profile.json
  cascader profile examination.log
""",
)
@click.argument("logs", type=flags.FILE, nargs=-1, required=True, metavar="LOG...")
@click.option(
    "plan_file",
    "--plan",
    type=flags.FILE,
    metavar="PLAN.json",
    help="The plan that `probe` wrote. An examination's log needs none.",
)
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Write every figure as JSON.")
@click.option(
    "--html", type=flags.FILE, metavar="FILE|-", help="Write a model's profile as a page."
)
@click.option("-v", "--verbose", is_flag=True, help="List every cascade.")
def command(
    logs: tuple[str, ...], plan_file: str | None, json: str | None, html: str | None, verbose: bool
) -> None:
    """Read a probe's log: name the first cascade that is wrong, and time each one.

    The log is read as it was captured, with whatever else the board printed. The exit status is 1
    if anything was wrong, in the results, the board's set-up or the log itself.
    """
    from cascader.board.profiling import Profile
    from cascader.commands.log_reading import profile_logs
    from cascader.program.plan_io import read_plan
    from cascader.report.board import render_diagnosis, render_profile
    from cascader.report.profile_page import profile_page

    if json == html == "-":
        raise click.UsageError("Only one of --json and --html can be -.")
    if html and not plan_file:
        raise click.UsageError("--html shows a model's profile, and needs --plan.")
    check_reports([json, html], [*logs, plan_file])
    with output.working("Reading the log"):
        found = profile_logs(logs, read_plan(plan_file) if plan_file else None, str(plan_file))
    files: dict[str, bytes | str] = {json: msgspec.json.encode(found) + b"\n"} if json else {}
    if isinstance(found, Profile):
        files |= {html: profile_page(found)} if html else {}
        report = render_profile(found, output.console().width, verbose=verbose)
    else:
        report = render_diagnosis(found)
    output.write_all(files)
    output.show(report, stderr="-" in files)
    if not found.is_right:
        raise SystemExit(1)
