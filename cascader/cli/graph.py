"""`cascader graph`."""

import click

from cascader.cli import flags, output
from cascader.options import ReadOptions


@click.command(
    "graph",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader graph model.tflite
  cascader graph model.te --dot | dot -Tsvg > model.svg
""",
)
@click.argument("model", type=flags.FILE)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "dot"], case_sensitive=False),
    default="table",
    help="A table (the default), or DOT for Graphviz.",
)
@click.option("--dot", is_flag=True, help="Short for --format dot.")
@flags.device
@flags.read
def command(model: str, form: str, dot: bool, setup: flags.Setup, read: ReadOptions) -> None:
    """Show the Parts that MODEL becomes, and which of them the NPU runs."""
    from cascader.commands.planning import as_compiled
    from cascader.frontends.loader import load_graph
    from cascader.report.graph_views import render_dot, render_table

    device = setup.device()
    graph = load_graph(model, device, as_compiled(model, read))
    if dot or form == "dot":
        output.warn(graph.notes)
        output.write("-", render_dot(graph))
    else:
        output.show(render_table(graph, output.console().width))
