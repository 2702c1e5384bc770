"""`cascader sweep`: many models on many devices and budgets."""

import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
from msgspec.structs import asdict

from cascader.cli import flags, output
from cascader.cli.values import DURATION, SIZE
from cascader.commands.quantities import comma_separated
from cascader.device import catalogue
from cascader.errors import InputError
from cascader.files import check_reports
from cascader.options import ReadOptions, SearchOptions

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from cascader.commands.planning import Goal


def _budgets(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[int]:
    """A comma separates budgets, unless it separates the thousands of a bare number."""
    words = (word for value in values for word in re.split(r",(?!\d{3}(?:,|$))", value))
    return list(dict.fromkeys(SIZE.convert(word, param, ctx) for word in words))


@click.command(
    "sweep",
    cls=flags.SectionedCommand,
    epilog="""\b
Examples:
  cascader sweep model.tflite --sram 128KiB,256KiB --max-latency 33ms
  cascader sweep models/*.tflite -d ethos-u55-128,ethos-u65-256 --jobs 4 --csv results.csv
""",
)
@click.argument("models", nargs=-1, required=True, type=flags.FILE)
@click.option(
    "names",
    "-d",
    "--device",
    multiple=True,
    metavar="NAME,...",
    shell_complete=flags.complete_device,
    help="NPUs, or all. Default: the board's, or the four U55s.",
)
@click.option(
    "budgets",
    "--sram",
    multiple=True,
    metavar="SIZE,...",
    callback=_budgets,
    help="Budgets, such as 128KiB,256KiB.",
)
@click.option("--max-latency", type=DURATION, help="Mark the smallest device that meets this.")
@click.option("--max-flash", type=SIZE, help="For constants and commands.")
@click.option("--reserve", type=SIZE, default=0, help="Of the arena, for the runtime itself.")
@click.option(
    "-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Processes. Default: 1."
)
@click.option("csv_path", "--csv", type=flags.FILE, metavar="FILE|-", help="Write the rows as CSV.")
@click.option("json_path", "--json", type=flags.FILE, metavar="FILE|-", help="Or as JSON.")
@flags.system
@flags.read
@flags.optimise
@flags.search
def command(
    models: tuple[str, ...],
    names: tuple[str, ...],
    budgets: list[int],
    max_latency: float | None,
    max_flash: int | None,
    reserve: int,
    jobs: int,
    csv_path: str | None,
    json_path: str | None,
    setup: flags.Setup,
    read: ReadOptions,
    optimise: "Goal",
    search: SearchOptions,
) -> None:
    """Plan every combination of MODELS, devices and SRAM budgets.

    A missed limit is a result, not a failure. The exit status is 1 if a model could not be planned.
    """
    from cascader.commands.sweeping import Status, sweep
    from cascader.report.sweep_table import sweep_csv, sweep_json, sweep_tables

    if csv_path == json_path == "-":
        raise click.UsageError("Only one of --csv and --json can go to standard output.")
    npus = _npu_names(names, setup)
    check_reports([csv_path, json_path], [*models, read.constants, *setup.files, *npus])
    devices = list(dict.fromkeys(map(setup.device, npus)))
    tasks = len(models) * len(devices)
    with _processes(min(jobs, tasks)) as executor, _progress_bar(tasks) as progress:
        rows = sweep(
            models,
            devices,
            budgets,
            max_latency_seconds=max_latency,
            max_flash_bytes=max_flash,
            reserve_bytes=reserve,
            optimise=optimise,
            executor=executor,
            progress=progress,
            **(asdict(read) | asdict(search)),
        )
    forms = ((csv_path, sweep_csv), (json_path, sweep_json))
    output.write_all({path: render(rows) for path, render in forms if path})
    if "-" not in (csv_path, json_path):
        output.show(sweep_tables(rows))
    if failed := dict.fromkeys(row.model for row in rows if row.status is Status.ERROR):
        raise InputError(f"Could not plan {', '.join(failed)}. The results give the cause.")


def _npu_names(values: tuple[str, ...], setup: flags.Setup) -> list[str | None]:
    """None stands for the board's NPU."""
    if names := comma_separated(values):
        return [
            npu for name in names for npu in (catalogue.npu_names() if name == "all" else [name])
        ]
    return [None] if setup.board else [name for name in catalogue.npu_names() if "u55" in name]


@contextmanager
def _processes(count: int) -> Iterator["Executor | None"]:
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    if count == 1:
        yield None
        return
    # Forking would copy the progress bar's thread half way, and on Ctrl-C a worker should just end.
    quietly = (signal.SIGINT, signal.SIG_DFL)
    with ProcessPoolExecutor(count, get_context("spawn"), signal.signal, quietly) as pool:
        yield pool


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int, int], None]]:
    from rich.progress import Progress

    console = output.console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Planning", total=total)
        yield lambda done, _: bar.update(task, completed=done)
