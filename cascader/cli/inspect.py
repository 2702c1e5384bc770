"""`cascader inspect`."""

from __future__ import annotations

from pathlib import Path

import click
import msgspec

from cascader.cli import flags, output
from cascader.files import check_reports
from cascader.judgement import judge
from cascader.limits import Limits
from cascader.options import ReadOptions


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
@flags.shared(flags.READING, "read", ReadOptions, only=["own_kernels"])
@click.option("--json", type=flags.FILE, metavar="FILE|-", help="Write every figure as JSON.")
@click.option("-v", "--verbose", is_flag=True, help="List every operation, in order.")
def command(
    compiled: str,
    setup: flags.Setup,
    limits: Limits,
    read: ReadOptions,
    json: str | None,
    verbose: bool,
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
    found = inspect_compiled(model, device, peak=True, own_kernels=read.own_kernels)
    judged = judge(found, limits)
    output.warn(judged.warnings)
    if json is not None and judged.fits:
        output.write(json, msgspec.json.encode(found) + b"\n")
    if json != "-":
        columns = output.console().width
        output.show(render_inspection(Path(compiled).name, found, columns, verbose=verbose))
    judged.enforce()
