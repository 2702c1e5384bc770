"""`cascader sweep`: many models on many devices and budgets."""

import re
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click
from msgspec.structs import replace

from cascader import option_forms as forms
from cascader.cli import flags, output
from cascader.device import catalogue
from cascader.errors import InputError
from cascader.files import check_reports
from cascader.limits import Limits
from cascader.options import Goal, ReadOptions, SearchOptions

if TYPE_CHECKING:
    from concurrent.futures import Executor


def _budgets(values: tuple[str, ...]) -> list[int]:
    """A comma separates budgets, unless it separates the thousands of a bare number."""
    words = (word for value in values for word in re.split(r",(?!\d{3}(?:,|$))", value))
    return list(dict.fromkeys(map(forms.SIZE.parse, words)))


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
    **flags.typed(forms.words("NAME")._replace(suggestions=catalogue.npu_names)),
    help="NPUs, or all. Default: the board's, or the four U55s.",
)
@click.option(
    "budgets",
    "--sram",
    **flags.typed(forms.Form("SIZE,...", _budgets, repeats=True)),
    help="Budgets, such as 128KiB,256KiB.",
)
@click.option(
    "boards",
    "--board",
    **flags.typed(forms.PATHS._replace(metavar="NAME", suggestions=catalogue.board_names)),
    help="A board, or a TOML file. Repeat it for several.",
)
@click.option(
    "-j", "--jobs", type=click.IntRange(1), default=1, metavar="N", help="Processes. Default: 1."
)
@click.option("csv_path", "--csv", type=flags.FILE, metavar="FILE|-", help="Write the rows as CSV.")
@click.option("json_path", "--json", type=flags.FILE, metavar="FILE|-", help="Or as JSON.")
@flags.shared("Device", "setup", flags.Setup, less=["name", "board"])
@flags.shared("Limits", "limits", Limits, less=["sram_bytes"])
@flags.read
@flags.optimise
@flags.search
def command(
    models: tuple[str, ...],
    names: tuple[str, ...] | None,
    budgets: list[int] | None,
    boards: tuple[str, ...] | None,
    limits: Limits,
    jobs: int,
    csv_path: str | None,
    json_path: str | None,
    setup: flags.Setup,
    read: ReadOptions,
    optimise: Goal,
    search: SearchOptions,
) -> None:
    """Plan every combination of MODELS, devices and SRAM budgets.

    A missed limit is a result, not a failure. The exit status is 1 if a model could not be planned.
    """
    from cascader.commands.sweeping import Status, SweepRequest, sweep_rows
    from cascader.report.sweep_table import sweep_csv, sweep_json, sweep_tables

    if csv_path == json_path == "-":
        raise click.UsageError("Only one of --csv and --json can go to standard output.")
    setups = [each for board in boards or [None] for each in _setups(setup, board, names)]
    named = [name for each in setups for name in each.files]
    check_reports([csv_path, json_path], [*models, read.constants, *named])
    devices = list(dict.fromkeys(each.device() for each in setups))
    within = [replace(limits, sram_bytes=size) for size in budgets or ()] or [limits]
    request = SweepRequest(within, optimise, read, search, flags.given(), bool(names or boards))
    tasks = len(models) * len(devices)
    with _processes(min(jobs, tasks)) as executor, _progress_bar(tasks) as progress:
        rows = sweep_rows(models, devices, request, executor, progress)
    files = ((csv_path, sweep_csv), (json_path, sweep_json))
    output.write_all({path: render(rows) for path, render in files if path})
    if "-" not in (csv_path, json_path):
        output.show(sweep_tables(rows))
    if failed := dict.fromkeys(row.model for row in rows if row.status is Status.ERROR):
        raise InputError(f"Could not plan {', '.join(failed)}. The results give the cause.")


def _setups(
    setup: flags.Setup, board: str | None, names: tuple[str, ...] | None
) -> list[flags.Setup]:
    every = catalogue.npu_names()
    if board and not names:
        return [setup._replace(board=board)]
    names = names or tuple(name for name in every if "u55" in name)
    npus = (npu for name in names for npu in (every if name == "all" else [name]))
    return [setup._replace(board=board, name=npu) for npu in npus]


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
        yield lambda done, total: bar.update(task, completed=done, total=total)
