"""Plans every combination of some models, devices and SRAM budgets."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cascader.commands.choosing import nearest_plan
from cascader.commands.keywords import Keywords
from cascader.commands.planning import Planner, unproven_note
from cascader.device.config import as_device
from cascader.device.description import Device
from cascader.errors import CascaderError, InputError
from cascader.judgement import Cause, judge
from cascader.limits import Limits
from cascader.options import Goal, ReadOptions, SearchOptions
from cascader.program.plan_file import Plan


class Status(StrEnum):
    OK = "ok"
    OVER_SRAM = "over SRAM"  # the figures are those of the smallest plan
    OVER_FLASH = "over flash"  # for this and the next, those of the fastest within the budget
    TOO_SLOW = "too slow"
    WILL_NOT_RUN = "will not run"  # in its runtime, whatever the limits
    ERROR = "error"


_STATUSES: dict[Cause, Status] = {
    "runtime": Status.WILL_NOT_RUN,
    "sram": Status.OVER_SRAM,
    "flash": Status.OVER_FLASH,
    "latency": Status.TOO_SLOW,
}


class Row(Struct, frozen=True):
    """One combination. Only an error has no figures."""

    model: str
    device: str
    sram_limit_bytes: int | None
    status: Status
    sram_bytes: int | None = None
    flash_bytes: int | None = None
    cycles: int | None = None
    cpu_cycles: int | None = None
    latency_seconds: float | None = None  # CPU time included
    smallest: bool = False  # the smallest device that meets the limits, for this model and budget
    message: str = ""  # the limits missed, what is unproven, or the error
    board: str | None = None
    total_sram_bytes: int | None = None
    warnings: str = ""


def sweep(
    models: Any,
    devices: Any,
    sram_bytes: int | str | Iterable[int | str | None] | None = None,
    *,
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[Row]:
    """A row for each model, device and budget, in that order. A model that fails has its error.

    Models are as `plan` takes them, and so are the `options` of limits, reading and searching. A
    model is searched once for each device, as one task of `executor`. `progress` is told the tasks
    done and their total.
    """
    keywords = Keywords(**options)
    limits, goal, (read, search) = keywords.limits(), keywords.goal(), keywords.model_options()
    keywords.finish()
    if limits.sram_bytes is not None and sram_bytes is not None:
        raise InputError("The budgets are given twice. Give them as the third argument.")
    sizes = [Keywords(sram=size).limits().sram_bytes for size in _listed(sram_bytes)]
    budgets = [limits if size is None else replace(limits, sram_bytes=size) for size in sizes]
    targets = [as_device(device) for device in _listed(devices)]
    request = SweepRequest(budgets or [limits], goal, read, search)
    rows = sweep_rows(_listed(models), targets, request, executor, progress)
    for note in dict.fromkeys(row.warnings for row in rows if row.warnings):
        warnings.warn(note, stacklevel=2)
    return rows


class SweepRequest(NamedTuple):
    budgets: Sequence[Limits]  # which differ in SRAM alone
    goal: Goal
    read: ReadOptions
    search: SearchOptions


def sweep_rows(
    models: Sequence[Any],
    targets: Sequence[Device],
    request: SweepRequest,
    executor: Executor | None,
    progress: Callable[[int, int], None] | None,
) -> list[Row]:
    sources = [(_name(model, number), model) for number, model in enumerate(models)]
    tasks = [(name, model, device) for name, model in sources for device in targets]
    budgets, work = request.budgets, partial(_plan_rows, request)
    futures = [executor.submit(work, *task) for task in tasks] if executor else []
    results: list[list[Row]] = []
    try:
        for number, (name, model, device) in enumerate(tasks):
            try:
                results.append(futures[number].result() if futures else work(name, model, device))
            except Exception as error:  # whatever one model causes, the others are still wanted
                results.append([_failed(name, device, each, error) for each in budgets])
            if progress:
                progress(number + 1, len(tasks))
    finally:
        for future in futures[len(results) :]:
            future.cancel()
    if budgets[0].latency_seconds is not None and targets:
        for first in range(0, len(results), len(targets)):
            _mark_smallest(results[first : first + len(targets)], targets)
    return [row for rows in results for row in rows]


def _listed(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _name(model: object, number: int) -> str:
    return str(os.fspath(model)) if isinstance(model, str | os.PathLike) else f"graph {number}"


def _plan_rows(request: SweepRequest, name: str, model: Any, device: Device) -> list[Row]:
    planner = Planner(model, device, request.read, request.search)
    return [_row(name, nearest_plan(planner, each, request.goal), each) for each in request.budgets]


def _row(name: str, plan: Plan, limits: Limits) -> Row:
    device, summary = plan.device, plan.summary
    found = judge(plan, limits)
    status = Status.OK if found.fits else _STATUSES[found.causes[0]]
    return Row(
        name,
        device.name,
        limits.sram_limit(device),
        status,
        summary.sram_bytes,
        summary.flash_bytes,
        summary.cycles,
        summary.cpu_cycles,
        device.seconds(summary.cycles + summary.cpu_cycles),
        message=" ".join([*found.sentences, *[unproven_note(plan.unproven)] * bool(plan.unproven)]),
        board=device.board,
        total_sram_bytes=summary.total_sram_bytes,
        warnings=" ".join(found.warnings),
    )


def _failed(name: str, device: Device, limits: Limits, error: Exception) -> Row:
    message = str(error) if isinstance(error, CascaderError) else repr(error)
    return Row(
        name,
        device.name,
        limits.sram_limit(device),
        Status.ERROR,
        message=message,
        board=device.board,
    )


def _mark_smallest(by_device: list[list[Row]], devices: Sequence[Device]) -> None:
    """For each budget, the device with the fewest MACs; among equals, of the oldest family."""
    sizes = [(device.npu.macs_per_cycle, device.npu.family) for device in devices]
    ascending = [by_device[index] for index in sorted(range(len(sizes)), key=sizes.__getitem__)]
    for budget in range(len(by_device[0])):
        if rows := next((rows for rows in ascending if rows[budget].status is Status.OK), None):
            rows[budget] = replace(rows[budget], smallest=True)
