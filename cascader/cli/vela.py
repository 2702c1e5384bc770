"""`cascader vela`, and the script `cascader-vela`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from cascader import cli
from cascader.cli import flags, output
from cascader.errors import CascaderError
from cascader.names import printable

if TYPE_CHECKING:
    from cascader.commands.vela.arguments import VelaRequest
    from cascader.commands.vela.matching import Replacement
    from cascader.commands.vela.running import VelaFolder

_EXAMPLES = """\b
Examples:
  cascader vela model.tflite --accelerator-config ethos-u55-128 --output-dir build
  cascader-vela model.tflite --optimise Size --verbose-performance
"""
_RULE = "*" * 79


@click.command(
    "vela",
    cls=flags.SectionedCommand,
    epilog=_EXAMPLES,
    context_settings={"ignore_unknown_options": True},
)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="NETWORK [VELA'S OPTIONS]")
def command(arguments: tuple[str, ...]) -> None:
    """Take the installed Vela's command line, and write its files under its names.

    Vela runs first. Our result takes the place of its own only if it is verified, needs no more
    arena and no other CPU kernel, and for Performance is no slower. `vela -h` lists the options.
    """
    from cascader.commands.vela.arguments import request_of
    from cascader.commands.vela.matching import replace_vela
    from cascader.commands.vela.running import VelaFailed, hand_over, run_aside

    if (request := request_of(arguments)) is None:
        sys.exit(hand_over(arguments))
    try:
        with output.working("Running Vela"):
            folder = run_aside(arguments, request.flags.output_dir)
    except VelaFailed as failure:
        click.echo(failure.output, nl=False, err=True)
        sys.exit(failure.status)
    try:
        with output.working("Planning, compiling and replaying"):
            result = replace_vela(request, folder)
    except CascaderError as error:
        _keep_velas(request, folder, " ".join(str(error).split()).rstrip("."))
    else:
        _write_ours(request, folder, result)


def _keep_velas(request: VelaRequest, folder: VelaFolder, reason: str) -> None:
    _write(request, dict(folder.files))
    click.echo(folder.output.rstrip())
    _warn_of_overflow(folder.summary["sram_memory_used"], folder.summary["arena_cache_size"])
    click.echo(printable(f"Cascader wrote Vela's own result, because: {reason}."))


def _write_ours(request: VelaRequest, folder: VelaFolder, result: Replacement) -> None:
    from cascader.report.vela_files import VelaTables, gain

    tables, plan = VelaTables(result, folder.summary), result.plan
    files: dict[str, bytes | str] = {
        folder.model_name: result.ours.compiled.data,
        folder.summary_name: tables.summary_csv(),
    }
    files |= {name: tables.layers_csv() for name in folder.files if name.endswith("_per-layer.csv")}
    _write(request, files)
    output.warn([*plan.device.notes, *plan.model.notes, *result.verification.warnings])
    lines = list(tables.lines())
    if request.flags.show_cpu_operations:
        lines += [f"   CPU: {p.op} = {p.name}: {p.reason}" for p in plan.parts if p.target == "cpu"]
    click.echo("\n".join(map(printable, [*lines, result.verification.verdict])))
    _warn_of_overflow(tables.summary["sram_memory_used"], tables.summary["arena_cache_size"])
    if result.velas_fault and (needs := plan.runtime):
        warning = (
            f"WARNING: Vela's own file fails verification. {result.velas_fault}",
            f"Ours is written, but may need more: an arena of {plan.summary.arena_bytes:,} bytes,"
            f" and the kernels {', '.join(needs.operators)}.",
        )
        click.echo("\n".join([_RULE, *map(printable, warning), _RULE]), err=True)
    click.echo(gain(result))


def _write(request: VelaRequest, files: dict[str, bytes | str]) -> None:
    from cascader.report.vela_files import without_formulas

    files |= {name: without_formulas(data) for name, data in files.items() if name.endswith(".csv")}
    folder = Path(request.flags.output_dir)
    folder.mkdir(parents=True, exist_ok=True)
    output.write_all({str(folder / name): data for name, data in files.items()})


def _warn_of_overflow(used_kib: str | float, allowed_kib: str | float) -> None:
    """Builds expect Vela's status 0 here."""
    used, allowed = (round(float(kib) * 1024) for kib in (used_kib, allowed_kib))
    if used > allowed:
        click.echo(
            f"{_RULE}\nWARNING: --arena-cache-size is NOT met. The result takes {used:,} bytes of"
            f" SRAM,\nand the limit is {allowed:,}. `cascader plan --sram {allowed}` shows what"
            f" would fit.\n{_RULE}",
            err=True,
        )


def main() -> None:
    cli.main(["vela", *sys.argv[1:]], prog_name="cascader")
