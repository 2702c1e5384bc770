"""What `plan`, `compile` and `verify` do when their model is an application's TOML file."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from cascader.cli import flags, output
from cascader.cli import verify as replay
from cascader.files import check_outputs, check_reports

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cascader.application.file import Application, Settings
    from cascader.checker.findings import Verification
    from cascader.device.description import Device


def _opened(path: str, container: str | None, *refused: str) -> tuple[Application, Device]:
    """`refused` are the command's parameters that only a single model can use."""
    from cascader.application.file import Delivery, read_application

    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in refused and context.params[parameter.name]:
            raise click.UsageError(f"{parameter.opts[-1]} is for a single model.")
    if container == "raw":
        raise click.UsageError("An application's --format is c or tflite.")
    delivery: Settings = {Delivery: {"format": container}} if container else {}
    application = read_application(path, {**flags.given(), **delivery})
    device = application.settled_device()
    output.warn(device.notes)
    return application, device


def plan(
    path: str,
    container: str | None,
    files: dict[str, str],
    baseline: str | None,
    most_percent: float | None,
    verify: bool,
) -> None:
    from cascader.application.document import read_application_plan
    from cascader.commands.applications.running import plan_application, verify_application
    from cascader.commands.regressions import check_regressions
    from cascader.report.applications import page, terminal

    application, device = _opened(path, container, "explain", "trace")
    check_reports(files.values(), application.files)
    old = read_application_plan(baseline) if baseline else None
    with output.working(f"Planning {Path(path).name}"):
        chosen = plan_application(application, device)
    to_stderr = "-" in files.values()  # standard output then holds that file alone
    columns = output.console(stderr=to_stderr).width
    sections: list[RenderableType] = [terminal.changes(old, chosen)] if old else []
    if old and most_percent is not None:
        check_regressions(old, chosen, most_percent)
    found = None
    if verify:
        with output.working("Compiling and replaying"):
            found = verify_application(application, device, chosen)
        sections.append(replay.render(found))
    limits = application.limits
    output.write_all({to: page.rendered(form, chosen, limits) for form, to in files.items()})
    output.warn(chosen.warnings)
    if not to_stderr:
        sections.insert(0, (terminal.headline if old else terminal.report)(chosen, limits, columns))
    output.show(*replay.headline(found), *sections, stderr=to_stderr)


def compile(
    path: str,
    container: str | None,
    destination: str | None,
    plan_file: str | None,
    json: str | None,
    depfile: str | None,
    verify: bool,
) -> None:
    from cascader.application.document import encode_application
    from cascader.checker.findings import NOT_REPLAYED
    from cascader.commands.applications.compiling import format_named_by, paths_of
    from cascader.commands.applications.running import check_settled, compile_with
    from cascader.commands.depfiles import depfile_of
    from cascader.report.applications import terminal

    container = container or format_named_by(destination)
    application, device = _opened(path, container, "c_array", "self_test")
    paths, inputs = paths_of(application, destination), [*application.files, plan_file]
    check_reports([json], [*inputs, *paths])
    check_outputs(paths, inputs)
    files = depfile_of(depfile, paths, inputs)
    if plan_file:
        check_settled(flags.given())
    with output.working(f"Compiling {Path(path).name}"):
        compiled = compile_with(application, device, plan_file, paths, verify=verify)
    output.write_all(
        compiled.files | files | ({json: encode_application(compiled.plan)} if json else {})
    )
    output.warn(compiled.plan.warnings)
    columns = output.console(stderr=json == "-").width
    shown: list[RenderableType] = [
        *replay.headline(compiled.verification or NOT_REPLAYED),
        terminal.headline(compiled.plan, application.limits, columns),
        terminal.deployment(compiled),
    ]
    output.show(*shown, stderr=json == "-")


def verify(path: str, result: str) -> Verification:
    from cascader.commands.applications.running import verify_application

    application, device = _opened(path, None, "constants", "tolerance", "allow_unproven")
    with output.working("Replaying"):
        return verify_application(application, device, result)
