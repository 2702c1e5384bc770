"""What `plan`, `compile` and `verify` do with an application, for the command line and Python."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cascader.application.document import ApplicationPlan, read_application_plan
from cascader.application.file import Application, Settings
from cascader.checker.findings import Verification
from cascader.commands.applications.compiling import (
    CompiledApplication,
    compile_application,
)
from cascader.commands.applications.planning import ApplicationPlanner
from cascader.commands.applications.stored import assembly_of, brought_up_to_date, enforce_limits
from cascader.commands.applications.verifying import verify_module
from cascader.containers.c.reading import recognises
from cascader.device.description import Device
from cascader.errors import InputError, VerificationError
from cascader.files import StrPath, read_bytes
from cascader.options import Objective, ReadOptions, SearchOptions
from cascader.program.plan_io import MAX_FILE_BYTES


def plan_application(application: Application, device: Device) -> ApplicationPlan:
    return ApplicationPlanner(application, device).choose(application.limits, application.goal)


def check_settled(overrides: Settings) -> None:
    """Beside a stored plan, options that would have made another are an error, not ignored."""
    if any(overrides.get(kind) for kind in (Objective, ReadOptions, SearchOptions)):
        raise InputError("A plan has settled the search and how the models are read.")


def compile_with(
    application: Application,
    device: Device,
    plan: ApplicationPlan | StrPath | None,
    paths: list[str],
    *,
    verify: bool = True,
) -> CompiledApplication:
    """Without a `plan`, it makes one. `paths` are from `paths_of`."""
    plan = plan_application(application, device) if plan is None else _read(plan)
    assembly = assembly_of(application, plan, device)
    enforce_limits(application, assembly)
    plan = brought_up_to_date(plan, assembly)
    return compile_application(application, plan, assembly, paths, verify=verify)


def verify_application(
    application: Application, device: Device, result: ApplicationPlan | StrPath
) -> Verification:
    """`result` is its plan, or the path of that or of its generated C."""
    if not isinstance(result, ApplicationPlan):
        if Path(result).suffix.lower() == ".tflite":
            raise InputError(
                "Verify a .tflite against its own model, or give the application's plan."
            )
        if recognises(source := read_bytes(result, MAX_FILE_BYTES)):
            return verify_module(application, device, source)
    plan = _read(result)
    application = replace(application, format=plan.container)
    assembly = assembly_of(application, plan, plan.device)
    redone = brought_up_to_date(plan, assembly)
    paths = ["app.c", "app.h"] if assembly.is_c else [*plan.models]  # nothing is written
    found = compile_application(application, redone, assembly, paths)
    if claim := next(_false_claims(plan, redone), None):
        raise VerificationError(f"The plan's {claim} is not what its steps and addresses give.")
    assert found.verification is not None
    return found.verification


def _false_claims(stated: ApplicationPlan, true: ApplicationPlan) -> Iterator[str]:
    """Times count only while the rates are those that it was planned for."""
    pairs = [(name, own, true.models[name]) for name, own in stated.models.items()]
    is_timed = all(own.rate_hz == other.rate_hz for _, own, other in pairs)
    for key in ("sram_bytes", "arena_bytes", "flash_bytes", *["npu_load"] * is_timed):
        if getattr(stated.summary, key) < getattr(true.summary, key):
            yield f"summary.{key}"
    for name, own, other in pairs:
        if own.arena != other.arena:
            yield f"models.{name}.arena"
        if is_timed and own.worst_response_seconds < other.worst_response_seconds:
            yield f"models.{name}.worst_response_seconds"


def _read(plan: ApplicationPlan | StrPath) -> ApplicationPlan:
    return plan if isinstance(plan, ApplicationPlan) else read_application_plan(plan)
