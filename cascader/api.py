"""The commands as functions, with their flags as keywords: `--max-flash` is `max_flash`.

Sizes and times may be numbers or text, as in `sram="64K"` and `max_latency="33ms"`. A device is an
NPU's name, with `board`, `config`, `system_config` and `memory_mode`, or an `EthosuDeviceConfig`.
All raise `InputError` for what cannot be used, and `LimitError` for a limit that is not met.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

import msgspec

from cascader.application.file import KINDS, Application, Delivery, is_application, read_application
from cascader.commands.choosing import choose_within
from cascader.commands.depfiles import depfile_of
from cascader.commands.keywords import Keywords
from cascader.commands.planning import Planner
from cascader.device.config import DeviceChoice, EthosuDeviceConfig
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.files import StrPath, check_outputs, write_together
from cascader.judgement import judge
from cascader.limits import Limits
from cascader.options import ENDS, FORMAT, Goal, ReadOptions, SearchOptions
from cascader.program.plan_file import Plan
from cascader.report.plan_files import FORMS, rendered
from cascader.report.request import Request
from cascader.report.what_if import advising

if TYPE_CHECKING:
    from cascader.application.document import ApplicationPlan
    from cascader.board.calibration import Calibration
    from cascader.board.diagnosis import Diagnosis
    from cascader.board.profiling import Profile
    from cascader.checker.findings import Verification
    from cascader.commands.applications.compiling import CompiledApplication
    from cascader.commands.comparing import Comparison
    from cascader.commands.compiling import Compiled
    from cascader.commands.inspecting import Inspection
    from cascader.commands.probing import BuiltProbe
    from cascader.containers.compiled import CompiledModel
    from cascader.frontends.te.graph import TEGraph
    from cascader.graph.cascader_graph import CascaderGraph

AnyDevice = StrPath | Device | EthosuDeviceConfig


def plan(
    model: StrPath | TEGraph | CascaderGraph, device: AnyDevice | None = None, **options: Any
) -> Plan | Any:
    """The fastest plan within the limits, or the smallest one, with the whole frontier.

    For an application's .toml file it is an `ApplicationPlan`.
    """
    keywords = Keywords(device=device, **options)
    if is_application(model):
        return _plan_application(os.fspath(model), keywords)
    choice, limits, goal = keywords.device(), keywords.limits(), keywords.goal()
    read, search = keywords.model_options()
    paths = {form: path for form in FORMS if (path := keywords.path(form))}
    verifies, container = keywords.flag("verify"), keywords.take("format", FORMAT.parse)
    keywords.finish()
    _check_outputs(paths.values(), choice, model, read.constants)
    planner = Planner(model, _settled(choice), read, search, container=container)
    with advising(model, planner, limits):
        chosen = choose_within(planner, limits, goal)
    _warn(chosen.warnings)
    if verifies and not (found := verify(model, chosen)).bit_exact:
        _warn([found.verdict])
    file = model if isinstance(model, str | PathLike) else None
    request = Request(file, choice if isinstance(choice, DeviceChoice) else None, limits, goal)
    write_together(
        [(path, rendered(form, planner, chosen, request)) for form, path in paths.items()]
    )
    return chosen


def compile(
    model: StrPath, device: AnyDevice | None = None, output: StrPath | None = None, **options: Any
) -> Compiled | Any:
    """The compiled file, as `data`, and its `plan`. It is written only if `output` is given.

    The keyword `plan` is a `Plan` or its file. What the command would warn of is a Python warning.
    For an application, `files` has each file's contents by its path.
    """
    from cascader.commands import compilable, compiling
    from cascader.commands.deliverables import destinations, files_of
    from cascader.commands.stored_plans import made_safe

    keywords = Keywords(device=device, output=output, **options)
    if is_application(model):
        return _compile_application(os.fspath(model), keywords)
    choice, limits, goal = keywords.device(), keywords.limits(), keywords.goal()
    read, search = keywords.model_options()
    given = keywords.take("plan", _as_plan)
    names = ("format", "output", "c_array", "self_test", "json")
    to = destinations(model, *map(keywords.path, names))
    choices = {**to.choices, "verify": keywords.flag("verify", default=True)}
    named = () if isinstance(choice, Device) else choice.files
    inputs = model, read.constants, options.get("plan"), *named
    rule = depfile_of(keywords.path("depfile"), to.paths, inputs)
    keywords.finish()
    unwanted = (to.model, to.header) if output is None else ()
    wanted = [path for path in to.paths if path not in unwanted]
    _check_outputs(wanted, choice, model, read.constants, options.get("plan"))
    if given is None:
        compilable.check_container(to.container, search)
        compilable.check_compilable(read)
        planner = Planner(model, _settled(choice), read, search, container=to.container)
        with advising(model, planner, limits):
            compiled = compiling.compile_within(model, planner, limits, goal, **choices)
    else:
        given, allowed = _stored(given, choice, goal, read, search), search.allow_unproven
        given, notes = made_safe(model, given, "The plan", to.container, limits, is_allowed=allowed)
        _warn(notes)
        compiled = compiling.compile_plan(model, given, limits=limits, **choices)
    files = files_of(compiled, model, to)
    write_together([*((path, files[path]) for path in wanted), *rule.items()])
    found = compiled.verification
    _warn([found.verdict] if found and not found.bit_exact else [])
    _warn(compiled.plan.warnings)
    return compiled


def verify(
    model: StrPath | CascaderGraph | TEGraph,
    result: Plan | ApplicationPlan | CompiledModel | StrPath,
    **options: Any,
) -> Verification:
    """Replay `result`, a plan or a compiled model or the path of either, against `model`.

    Returns what was and was not checked, or raises VerificationError at the first fault. The
    `options` are the command's flags, and `progress`, which is told the steps done and their total.
    """
    from cascader.application.document import ApplicationPlan
    from cascader.commands import verifying

    if is_application(model) and isinstance(result, ApplicationPlan | str | PathLike):
        from cascader.commands.applications.running import verify_application

        keywords = Keywords(**options)
        application, device = _application(os.fspath(model), keywords)
        keywords.finish()
        return verify_application(application, device, result)
    if is_application(model) or isinstance(result, ApplicationPlan):
        raise InputError("An application is verified against its own plan or its generated C.")
    return verifying.verify(model, result, **options)


def inspect(compiled: StrPath, device: AnyDevice | None = None, **options: Any) -> Inspection:
    """What a file that Vela or Cascader compiled takes. The file names its NPU."""
    from cascader.commands.inspecting import device_for, inspect_compiled
    from cascader.containers.formats import read_compiled

    keywords = Keywords(device=device, **options)
    choice, limits, json = keywords.device(), keywords.limits(), keywords.path("json")
    own_kernels = keywords.options(ReadOptions, "own_kernels").own_kernels
    keywords.finish()
    _check_outputs([json], choice, compiled)
    model = read_compiled(compiled)
    target = choice if isinstance(choice, Device) else device_for(model, choice)
    found = inspect_compiled(model, target, peak=True, own_kernels=own_kernels)
    _warn(found.warnings)
    judge(found, limits).enforce()
    _write_json(json, found)
    return found


def compare(model: StrPath, device: AnyDevice | None = None, **options: Any) -> Comparison:
    """Vela's results for Size and for Performance, beside our frontier."""
    from cascader.commands import comparing

    keywords = Keywords(device=device, **options)
    choice, json = keywords.device(), keywords.path("json")
    search, ends = keywords.options(SearchOptions), keywords.options(ReadOptions, *ENDS)
    run = comparing.VelaRun(
        sram_bytes=keywords.options(Limits, "sram_bytes").sram_bytes,
        executable=keywords.path("vela"),
        timeout_seconds=keywords.take("timeout", float) or comparing.TIMEOUT_SECONDS,
    )
    keywords.finish()
    _check_outputs([json], choice, model)
    found = comparing.compare(model, _settled(choice), search, run, ends=ends)
    _warn(dict.fromkeys([*found.device.notes, *found.notes]))
    _write_json(json, found)
    return found


def probe(
    model: StrPath | None = None,
    device: AnyDevice | None = None,
    output: StrPath | None = None,
    **options: Any,
) -> BuiltProbe:
    """A probe's `source` and `header`, and a model's `plan`. With no model, it is of the board.

    The files are written only if `output` is given.
    """
    from cascader.commands import compilable, probing

    keywords = Keywords(device=device, output=output, **options)
    choice, limits, goal = keywords.device(), keywords.limits(), keywords.goal()
    read, search = keywords.model_options()
    given, container = keywords.take("plan", _as_plan), keywords.take("format", FORMAT.parse)
    source, json = keywords.path("output"), keywords.path("json")
    verifies = keywords.flag("verify", default=True)
    keywords.finish()
    to = probing.probe_files(source or "probe.c", json, has_plan=model is not None)
    wanted = to.paths if source else [json] if json else []
    _check_outputs(wanted, choice, model, read.constants, options.get("plan"))
    if model is None:
        probing.check_no_model_options(limits, goal, search, read, container, given, json)
        unproven = search.allow_unproven
        built = probing.probe_board(_settled(choice), limits, to.stem, unproven=unproven)
    elif given is None:
        compilable.check_compilable(read)
        planner = Planner(model, _settled(choice), read, search, container=container)
        with advising(model, planner, limits):
            built = probing.probe_within(model, planner, limits, goal, to.stem, verifies)
    else:
        stored = _stored(given, choice, goal, read, search)
        choices = container, limits, to.stem, verifies, search.allow_unproven
        built = probing.probe_stored(model, stored, "The plan", *choices)
    write_together((path, data) for path, data in built.files(to).items() if path in wanted)
    _warn(built.warnings)
    return built


def profile(
    log: StrPath | Sequence[StrPath], plan: Plan | StrPath | None = None, **options: Any
) -> Profile | Diagnosis:
    """What a probe's log says. A fault on the board raises nothing: see `is_right`."""
    from cascader.board.profiling import Profile
    from cascader.commands.log_reading import profile_logs
    from cascader.report.profile_page import profile_page

    keywords, logs = Keywords(**options), _listed(log)
    json, html = keywords.path("json"), keywords.path("html")
    keywords.finish()
    if html and plan is None:
        raise InputError("The page shows a model's profile, and needs its plan.")
    _check_outputs([json, html], DeviceChoice(), *logs, plan)
    found = profile_logs(logs, None if plan is None else _as_plan(plan), "the plan")
    _write_json(json, found)
    write_together([(html, profile_page(found))] if html and isinstance(found, Profile) else [])
    return found


def calibrate(
    log: StrPath | Sequence[StrPath],
    device: StrPath | None = None,
    output: StrPath | None = None,
    *,
    plan: Plan | StrPath | Sequence[Plan | StrPath] = (),
    **options: Any,
) -> Calibration:
    """The fitted figures, their error, and as `device` the board that they make."""
    from cascader.commands.log_reading import calibrate_logs, check_board_path

    keywords, logs, plans = (
        Keywords(device=device, output=output, **options),
        _listed(log),
        _listed(plan),
    )
    choice, path, json = (
        keywords.options(DeviceChoice),
        keywords.path("output"),
        keywords.path("json"),
    )
    keywords.finish()
    _check_outputs([path, json], choice, *logs, *plans)
    check_board_path(path)
    found, text = calibrate_logs(logs, choice, [*map(_as_plan, plans)])
    write_together([(path, text)] if path else [])
    _write_json(json, found)
    _warn([*found.warnings, *(p.message for each in found.examinations for p in each.problems)])
    return found


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | PathLike | Plan) else list(given)


def _as_plan(given: Plan | StrPath) -> Plan:
    from cascader.program.plan_io import read_plan

    return given if isinstance(given, Plan) else read_plan(given)


def _stored(
    given: Plan, choice: Device | DeviceChoice, goal: Goal, read: ReadOptions, search: SearchOptions
) -> Plan:
    from cascader.commands.compiling import adopted

    device = None if choice == DeviceChoice() else _settled(choice)
    return adopted(given, "The plan", device, goal, read, search)


def _application(
    path: str, keywords: Keywords, usual: str | None = None
) -> tuple[Application, Device]:
    """`usual` is the format, unless a keyword says otherwise."""
    whole = keywords.device()
    overrides: dict[type, dict[str, Any]] = {kind: keywords.given(kind) for kind in KINDS}
    overrides[Delivery] = overrides[Delivery] or ({"format": usual} if usual else {})
    application = read_application(path, overrides)
    return application, whole if isinstance(whole, Device) else application.settled_device()


def _plan_application(path: str, keywords: Keywords) -> ApplicationPlan:
    from cascader.commands.applications.running import plan_application, verify_application
    from cascader.report.applications import page

    application, device = _application(path, keywords)
    paths = {form: to for form in ("json", "html") if (to := keywords.path(form))}
    verifies = keywords.flag("verify")
    keywords.finish()
    _check_outputs(paths.values(), device, *application.files)
    chosen = plan_application(application, device)
    found = verify_application(application, device, chosen) if verifies else None
    write_together(
        [(to, page.rendered(form, chosen, application.limits)) for form, to in paths.items()]
    )
    _warn([*chosen.warnings, *([found.verdict] if found and not found.bit_exact else [])])
    return chosen


def _compile_application(path: str, keywords: Keywords) -> CompiledApplication:
    from cascader.application.document import encode_application
    from cascader.commands.applications.compiling import format_named_by, paths_of
    from cascader.commands.applications.running import check_settled, compile_with

    output, json, depfile = map(keywords.path, ("output", "json", "depfile"))
    application, device = _application(path, keywords, format_named_by(output))
    given, verifies = (
        keywords.take("plan", lambda plan: plan),
        keywords.flag("verify", default=True),
    )
    keywords.finish()
    if given is not None:
        check_settled({kind: keywords.given(kind) for kind in KINDS})
    paths = paths_of(application, output)
    wanted = paths if output else []
    _check_outputs([*wanted, json], device, *application.files, given)
    rule = depfile_of(depfile, paths, [*application.files, given])
    compiled = compile_with(application, device, given, paths, verify=verifies)
    files = [*((to, compiled.files[to]) for to in wanted), *rule.items()]
    write_together(files + ([(json, encode_application(compiled.plan))] if json else []))
    found = compiled.verification
    _warn([*compiled.plan.warnings, *([found.verdict] if found and not found.bit_exact else [])])
    return compiled


def _settled(choice: Device | DeviceChoice) -> Device:
    return choice if isinstance(choice, Device) else choice.device()


def _check_outputs(
    outputs: Iterable[str | None], choice: Device | DeviceChoice, *inputs: object
) -> None:
    if "-" in (outputs := list(outputs)):
        raise InputError("Only the command line takes - for standard output. Name a file.")
    paths = [path for path in inputs if isinstance(path, str | os.PathLike)]
    check_outputs(outputs, [*paths, *(() if isinstance(choice, Device) else choice.files)])


def _write_json(path: str | None, value: object) -> None:
    write_together([(path, msgspec.json.encode(value) + b"\n")] if path else [])


def _warn(notes: Iterable[str]) -> None:
    for note in notes:
        warnings.warn(note, stacklevel=3)
