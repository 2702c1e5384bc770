"""`cascader convert`."""

from pathlib import Path

import click

from cascader.cli import flags, output
from cascader.errors import InputError
from cascader.files import check_outputs, write_together
from cascader.options import ReadOptions


@click.command(
    "convert",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader convert model.tflite -o model.te
  cascader plan model.te --device ethos-u55-256
""",
)
@click.argument("model", type=flags.FILE)
@click.option(
    "-o",
    "--output",
    "destination",
    type=flags.FILE,
    metavar="MODEL.te",
    required=True,
    help="The file to write. Its constants go to MODEL.npz.",
)
@flags.shared(flags.READING, "read", ReadOptions, only=["input_shapes", "inputs", "outputs"])
def command(model: str, destination: str, read: ReadOptions) -> None:
    """Write a .tflite MODEL as a .te file, so that you can change a layer and plan again."""
    from cascader.frontends.loader import format_of
    from cascader.report.wording import counted

    check_outputs([destination], [model])
    if (suffix := format_of(model)) != ".tflite":
        raise InputError(f"{model} is a {suffix} file; convert reads a .tflite file.")
    if Path(destination).suffix.lower() != ".te":
        raise InputError(f"Will not write {destination}: the name must end in .te.")
    constants = Path(destination).with_suffix(".npz")
    check_outputs([constants], [model])
    if constants.exists() and not Path(destination).exists():
        raise InputError(
            f"Will not write the constants over {constants}, which belongs to no {destination}."
            " Move it, or name another file."
        )

    from cascader.commands.converting import convert_model

    converted = convert_model(model, read)
    write_together([(constants, converted.npz), (destination, converted.text)])
    output.warn(converted.notes)
    layers = counted(converted.layers, "layer")
    output.show(f"Wrote {layers} to {destination}, and their constants to {constants}.")
