"""From an application's plan to its files: one module of C, or a .tflite for each model."""

import math
from dataclasses import dataclass
from pathlib import Path

from cascader.application.document import ApplicationPlan
from cascader.application.file import Application, Format
from cascader.checker.findings import Verification
from cascader.commands.applications.assembly import JointProgram
from cascader.commands.applications.menus import naming
from cascader.commands.applications.verifying import check_deadlines, combined, verify_module
from cascader.commands.compilable import check_plan
from cascader.commands.compiling import compile_plan
from cascader.commands.opening import opened
from cascader.commands.self_testing import make_self_test
from cascader.containers.c.source import Section, header_path, module_sources
from cascader.errors import InputError
from cascader.files import C_SUFFIXES

_SUFFIXES = {"c": ".c", "tflite": ".tflite"}


@dataclass(frozen=True)
class CompiledApplication:
    plan: ApplicationPlan
    files: dict[str, bytes]  # by the path at which each belongs
    verification: Verification | None

    @property
    def arena_bytes(self) -> int:
        """For all its models together."""
        return self.plan.summary.arena_bytes


def format_named_by(output: str | None) -> Format | None:
    suffix = Path(output or "").suffix.lower()
    return "c" if suffix in C_SUFFIXES else "tflite" if suffix == ".tflite" else None


def paths_of(application: Application, output: str | None) -> list[str]:
    """The source and its header, or a file for each model, named after `output`."""
    suffix = _SUFFIXES[application.format]
    usual = Path(application.path).stem + suffix
    path = Path(output, usual) if output and Path(output).is_dir() else Path(output or usual)
    if format_named_by(str(path)) != application.format or path.suffix.lower().startswith(".h"):
        raise InputError(f"Will not write {path}: -o names a {suffix} file or a folder.")
    if application.format == "c":
        return [str(path), header_path(str(path))]
    return [str(path.with_stem(f"{path.stem}_{member.name}")) for member in application.members]


def compile_application(
    application: Application,
    plan: ApplicationPlan,
    assembly: JointProgram,
    paths: list[str],
    *,
    verify: bool = True,
) -> CompiledApplication:
    """`assembly` is `plan` as `stored.assembly_of` gives it, and `paths` are from `paths_of`."""
    if application.format == "c":
        contents = _module(application, assembly, Path(paths[0]).stem)
        found = verify_module(application, plan.device, contents[0], plan) if verify else None
    else:
        contents, found = _models(application, assembly, verify)
    return CompiledApplication(plan, dict(zip(paths, contents, strict=True)), found)


def _module(application: Application, assembly: JointProgram, stem: str) -> list[bytes]:
    sections = []
    for member, model, victims in zip(
        application.members, assembly.models, assembly.interrupts, strict=True
    ):
        with naming(application, member):
            _, front_end = opened(member.file, model.plan)
            check_plan(model.plan, model.graph, "c", has_cpu=front_end.has_cpu_kernels)
            test = make_self_test(front_end, needs_answer=False)
        times_us = math.ceil(1e6 / member.rate_hz), round(1e6 * member.deadline_seconds)
        sections.append(Section(member.identifier, model.plan, test, frozenset(victims), *times_us))
    return [text.encode() for text in module_sources(assembly.firmware, sections, stem)]


def _models(
    application: Application, assembly: JointProgram, verify: bool
) -> tuple[list[bytes], Verification | None]:
    contents = []
    found: dict[str, Verification] = {}
    for member, model in zip(application.members, assembly.models, strict=True):
        with naming(application, member):
            compiled = compile_plan(member.file, model.plan, verify=verify)
        contents.append(compiled.data)
        found |= {member.name: compiled.verification} if compiled.verification else {}
    if not found:
        return contents, None
    return contents, combined(
        found, check_deadlines(application, assembly.device, assembly.players)
    )
