"""`cascader inspect`."""

from __future__ import annotations

from pathlib import Path

import click
import msgspec

from cascader.cli import flags, output
from cascader.files import check_reports
from cascader.limits import Limits

_UNPLACED = (
    "The file's OfflineMemoryAllocation metadata is missing or stale, so TFLite Micro will refuse"
    " it. Remove that metadata from the original model, and compile it again."
)


@click.command(
    "inspect",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader inspect model_vela.tflite
  cascader inspect model.pte
  cascader inspect model_vela.tflite --board himax-we2 --sram 1MiB --max-latency 33ms
  cascader inspect model_vela.tflite --config vela.ini --json -
""",
)
@click.argument("compiled", type=flags.FILE, metavar="COMPILED")
@flags.device
@flags.limits
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Write every figure as JSON.")
@click.option("-v", "--verbose", is_flag=True, help="List every operation, in order.")
def command(
    compiled: str, setup: flags.Setup, limits: Limits, json: str | None, verbose: bool
) -> None:
    """Report the SRAM, cycles and traffic of a model compiled by Vela or by Cascader.

    COMPILED is a .tflite, a raw .npz, an ExecuTorch .pte or generated C. It names its NPU but not
    the memories' speeds: give those as you did when compiling.
    """
    from cascader.commands.inspecting import device_for, inspect_compiled
    from cascader.containers.formats import read_compiled
    from cascader.report.inspection import render_inspection

    check_reports([json], [compiled, *setup.files])
    model = read_compiled(compiled)
    device = device_for(model, setup)
    found = inspect_compiled(model, device, peak=True)
    if not model.is_placed:
        output.warn([_UNPLACED])
    if json is not None and not limits.missed(device, found.summary):
        output.write(json, msgspec.json.encode(found) + b"\n")
    if json != "-":
        columns = output.console().width
        output.show(render_inspection(Path(compiled).name, found, columns, verbose=verbose))
    limits.check(device, found.summary)
