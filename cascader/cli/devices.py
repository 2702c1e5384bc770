"""`cascader devices`."""

import click

from cascader.cli import flags, output


@click.command(
    "devices",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader devices
  cascader devices --board himax-we2
  cascader devices --config vela.ini --system-config My_Sys_Cfg
""",
)
@flags.device
@click.option("-v", "--verbose", is_flag=True, help="Give the sources of the boards' figures.")
def command(setup: flags.Setup, verbose: bool) -> None:
    """List NPUs, system configs, memory modes and boards.

    With any device flag, show the figures that those flags come to instead.
    """
    from cascader.report.device_list import render_catalogue, render_device

    output.show(render_device(setup.device()) if any(setup) else render_catalogue(sources=verbose))
