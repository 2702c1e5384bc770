"""Plans every combination of some models, devices and SRAM budgets."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from enum import StrEnum
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from cascader.application.file import Settings, is_application, read_application
from cascader.commands.choosing import nearest_plan
from cascader.commands.keywords import Keywords
from cascader.commands.planning import Planner, unproven_note
from cascader.device.config import DEFAULT_NPU, as_device
from cascader.device.description import Device
from cascader.errors import CascaderError, InputError
from cascader.judgement import Cause, judge
from cascader.limits import Limits
from cascader.options import Goal, Objective, ReadOptions, SearchOptions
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
    """One combination. An error has no figures, and nor has an application that misses a limit."""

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
    npu_load: float | None = None  # of an application, which has no cycles or latency of its own


def sweep(
    models: Any,
    devices: Any = None,
    sram_bytes: int | str | Iterable[int | str | None] | None = None,
    *,
    executor: Executor | None = None,
    progress: Callable[[int, int], None] | None = None,
    **options: Any,
) -> list[Row]:
    """A row for each model, device and budget, in that order. A model that fails has its error.

    Models are as `plan` takes them, and so are the `options` of limits, reading and searching. A
    model is searched once for each device, as one task of `executor`. `progress` is told the tasks
    done and their total. An application has its own device and budget, unless others are given.
    """
    keywords = Keywords(**options)
    limits, goal, (read, search) = keywords.limits(), keywords.goal(), keywords.model_options()
    kinds = Limits, Objective, ReadOptions, SearchOptions
    given: Settings = {kind: keywords.given(kind) for kind in kinds}
    keywords.finish()
    if limits.sram_bytes is not None and sram_bytes is not None:
        raise InputError("The budgets are given twice. Give them as the third argument.")
    sizes = [Keywords(sram=size).limits().sram_bytes for size in _listed(sram_bytes)]
    budgets = [limits if size is None else replace(limits, sram_bytes=size) for size in sizes]
    targets = [as_device(DEFAULT_NPU if device is None else device) for device in _listed(devices)]
    request = SweepRequest(budgets or [limits], goal, read, search, given, devices is not None)
    rows = sweep_rows(_listed(models), targets, request, executor, progress)
    for note in dict.fromkeys(row.warnings for row in rows if row.warnings):
        warnings.warn(note, stacklevel=2)
    return rows


class SweepRequest(NamedTuple):
    budgets: Sequence[Limits]  # which differ in SRAM alone
    goal: Goal
    read: ReadOptions
    search: SearchOptions
    given: Settings  # the options that override an application's file
    names_devices: bool  # if not, an application is planned for its own


def sweep_rows(
    models: Sequence[Any],
    targets: Sequence[Device],
    request: SweepRequest,
    executor: Executor | None,
    progress: Callable[[int, int], None] | None,
) -> list[Row]:
    sources = [(_name(model, number), model) for number, model in enumerate(models)]
    devices = [_devices_of(model, targets, request) for model in models]
    tasks = [(*source, each) for source, own in zip(sources, devices, strict=True) for each in own]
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
    for model, own, stop in zip(models, devices, accumulate(map(len, devices)), strict=True):
        if (
            len(own) > 1
            if is_application(model)
            else own and budgets[0].latency_seconds is not None
        ):
            _mark_smallest(results[stop - len(own) : stop], own)
    return [row for rows in results for row in rows]


def _devices_of(model: Any, targets: Sequence[Device], request: SweepRequest) -> Sequence[Device]:
    if request.names_devices or not is_application(model):
        return targets
    try:
        return [read_application(model, request.given).settled_device()]
    except InputError:  # which its task will meet again, and report
        return targets[:1]


def _listed(values: Any) -> list[Any]:
    return (
        list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    )


def _name(model: object, number: int) -> str:
    return str(os.fspath(model)) if isinstance(model, str | os.PathLike) else f"graph {number}"


def _plan_rows(request: SweepRequest, name: str, model: Any, device: Device) -> list[Row]:
    if is_application(model):
        return list(_application_rows(request, name, device))
    planner = Planner(model, device, request.read, request.search)
    return [_row(name, nearest_plan(planner, each, request.goal), each) for each in request.budgets]


def _application_rows(request: SweepRequest, path: str, device: Device) -> Iterator[Row]:
    from cascader.commands.applications.planning import ApplicationPlanner
    from cascader.commands.applications.refusals import ApplicationMiss

    application = read_application(path, request.given)
    planner = ApplicationPlanner(
        application, device if request.names_devices else application.settled_device()
    )
    for budget in request.budgets:
        limits = application.limits
        if budget.sram_bytes is not None:
            limits = replace(limits, sram_bytes=budget.sram_bytes)
        row = Row(path, device.name, limits.sram_limit(device), Status.OK, board=device.board)
        try:
            plan = planner.choose(limits, application.goal, explains=False)
        except ApplicationMiss as refusal:
            yield replace(
                row, status=_STATUSES[refusal.cause], message=" ".join(str(refusal).split())
            )
        else:
            own = plan.summary
            sizes = {
                "sram_bytes": own.sram_bytes,
                "total_sram_bytes": own.sram_bytes,
                "flash_bytes": own.flash_bytes,
            }
            yield replace(row, **sizes, npu_load=own.npu_load, warnings=" ".join(plan.warnings))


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
        device.seconds(summary.latency_cycles),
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
