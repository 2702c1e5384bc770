"""`cascader verify`, and the replay that `plan --verify` and `compile` show."""

from typing import TYPE_CHECKING

import click

from cascader.cli import flags, output
from cascader.device.catalogue import is_toml
from cascader.options import ENDS, ReadOptions

if TYPE_CHECKING:
    from rich.console import RenderableType

    from cascader.checker.findings import Verification
    from cascader.containers.compiled import CompiledModel
    from cascader.program.plan_file import Plan

_AS_WRITTEN = ReadOptions()
_EXAMPLES = """\b
Examples:
  cascader verify model.tflite plan.json
  cascader verify model.tflite model_npu.tflite
  cascader verify model.tflite model_vela.tflite --tolerance 1
  cascader verify application.toml app.c
"""


@click.command("verify", cls=flags.SectionedCommand, epilog=_EXAMPLES)
@click.argument("model", type=flags.FILE)
@click.argument("result", type=flags.FILE, metavar="PLAN.json|COMPILED")
@click.option(
    "--constants",
    type=flags.FILE,
    metavar="FILE.npz",
    help="The constants of a .te model. Default: the file that the plan names.",
)
@click.option(
    "--tolerance",
    type=click.IntRange(min=0),
    default=0,
    metavar="N",
    help="Let a compiled model's results differ from the reference by up to N. Default: 0.",
)
@click.option(
    "--allow-unproven",
    is_flag=True,
    help="Name the steps that Arm's compilers never emit, and do not fail for them.",
)
@flags.ends
def command(
    model: str,
    result: str,
    constants: str | None,
    tolerance: int,
    allow_unproven: bool,
    ends: ReadOptions,
) -> None:
    """Replay a plan or a compiled model, byte by byte, and check it against MODEL."""
    if is_toml(model):
        from cascader.cli import applications

        output.show(render(applications.verify(model, result)))
        return
    found = run(
        model,
        result,
        constants=constants,
        tolerance=tolerance,
        ends=ends,
        allow_unproven=allow_unproven,
    )
    output.show(render(found))


def run(
    model: str,
    result: "Plan | CompiledModel | str",
    *,
    constants: str | None = None,
    tolerance: int = 0,
    ends: ReadOptions = _AS_WRITTEN,
    allow_unproven: bool = False,
) -> "Verification":
    """Verify, with a progress bar if standard error is a terminal."""
    from rich.progress import Progress

    from cascader.commands.verifying import verify

    errors = output.console(stderr=True)
    with Progress(console=errors, transient=True, disable=not errors.is_terminal) as bar:
        task = bar.add_task("Replaying", total=None)
        return verify(
            model,
            result,
            constants=constants,
            tolerance=tolerance,
            **{name: getattr(ends, name) for name in ENDS},
            allow_unproven=allow_unproven,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )


def headline(verification: "Verification | None") -> list["RenderableType"]:
    """What must come before all else: a verdict other than exact and proven."""
    from cascader.report.tables import prose

    if verification is None or (
        verification.bit_exact and not (verification.unproven or verification.warnings)
    ):
        return []
    return [prose(verification.verdict, "bold yellow")]


def render(verification: "Verification") -> "RenderableType":
    """The verdict, then what was and was not checked."""
    from rich.console import Group

    from cascader.checker.findings import quoted
    from cascader.report.tables import bullets, prose, section

    differences = [
        f"{quoted(difference.layer)} by up to {difference.greatest}: {difference.reason}."
        for difference in verification.differences
    ]
    lists = {
        "Warnings": verification.warnings,
        "Unproven": verification.unproven,
        "Checked": verification.checked,
        "Differs": differences,
        "Not checked": verification.not_checked,
    }
    style = "bold yellow" if headline(verification) else "bold green"
    sections = (section(title, bullets(lines)) for title, lines in lists.items() if lines)
    return Group("", prose(verification.verdict, style), *sections)
