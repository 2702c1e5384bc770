"""`cascader compare`."""

from pathlib import Path

import click
import msgspec

from cascader.cli import flags, output
from cascader.files import check_reports
from cascader.option_forms import SIZE
from cascader.options import ReadOptions, SearchOptions


@click.command(
    "compare",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader compare model.tflite --device ethos-u55-256
  cascader compare model.tflite --board himax-we2 --sram 256KiB --json -
""",
)
@click.argument("model", type=flags.FILE)
@flags.device
@flags.search
@flags.ends
@click.option(
    "sram_bytes",
    "--sram",
    "--arena-cache-size",
    **flags.typed(SIZE),
    help="Vela's budget for Performance. Default: the device's, or none.",
)
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Write every figure as JSON.")
@click.option(
    "--vela", type=flags.FILE, metavar="PROGRAM", help="Run another installation of Vela."
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 86_400),
    default=300,
    metavar="SECONDS",
    show_default=True,
    help="Stop a run of Vela that takes longer.",
)
def command(
    model: str,
    setup: flags.Setup,
    search: SearchOptions,
    ends: ReadOptions,
    sram_bytes: int | None,
    json: str | None,
    vela: str | None,
    timeout: int,
) -> None:
    """Run Vela on MODEL (.tflite or .tosa) for Size and Performance, beside our frontier.

    Vela's programs are timed with our cycle model, so that the cycles can be compared.
    """
    from cascader.commands.comparing import VelaRun, compare
    from cascader.report.comparison import render_comparison

    check_reports([json], [model, *setup.files])
    device = setup.device()
    run = VelaRun(sram_bytes=sram_bytes, executable=vela, timeout_seconds=timeout)
    with output.working(f"Planning {Path(model).name} and running Vela"):
        comparison = compare(model, device, search, run, ends=ends)
    if json is not None:
        output.write(json, msgspec.json.encode(comparison) + b"\n")
    if json == "-":
        output.warn(comparison.notes)
    else:
        output.show(render_comparison(comparison))
