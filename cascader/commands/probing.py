"""Probes of a model or of a board, and the files that they are written to."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cascader.board.examination import Examination, Syllabus, examination
from cascader.board.source import Probe, probe_sources
from cascader.board.walkthrough import model_probe
from cascader.checker.referee import Referee
from cascader.checker.scaling import Array
from cascader.commands.choosing import choose_within
from cascader.commands.compiling import compile_plan
from cascader.commands.opening import opened
from cascader.commands.planning import Planner
from cascader.commands.self_testing import make_self_test
from cascader.commands.stored_plans import made_safe
from cascader.containers.c.source import header_path
from cascader.containers.usual import usual_container
from cascader.device.description import Device, Runtime
from cascader.errors import InputError
from cascader.files import C_SUFFIXES, StrPath
from cascader.frontends.front_end import NoReference
from cascader.limits import Limits
from cascader.options import Goal, ReadOptions, SearchOptions
from cascader.program.nesting import has_constructs
from cascader.program.plan_file import Plan
from cascader.program.plan_io import encode_plan
from cascader.version import __version__


class ProbeFiles(NamedTuple):
    source: str
    header: str
    plan: str | None

    @property
    def paths(self) -> list[str]:
        return [path for path in self if path]

    @property
    def stem(self) -> str:
        return Path(self.source).stem


@dataclass(frozen=True)
class BuiltProbe:
    source: str
    header: str
    arena_bytes: int
    flash_bytes: int
    plan: Plan | None = None  # of a model's probe, which `profile` needs
    examination: Examination | None = None  # of a board's
    warnings: tuple[str, ...] = ()

    def files(self, to: ProbeFiles) -> dict[str, bytes | str]:
        plan = {to.plan: encode_plan(self.plan)} if to.plan and self.plan else {}
        return {to.source: self.source, to.header: self.header, **plan}


def probe_files(source: str, json: str | None, *, has_plan: bool) -> ProbeFiles:
    """Refuses a name that says that the file is something else."""
    if Path(source).suffix.lower() not in C_SUFFIXES or source == header_path(source):
        raise InputError(f"Will not write {source}: -o names a .c file.")
    if json not in (None, "-") and Path(str(json)).suffix.lower() != ".json":
        raise InputError(f"Will not write {json}: --json names a .json file.")
    plan = json or str(Path(source).with_suffix(".plan.json"))
    return ProbeFiles(source, header_path(source), plan if has_plan else None)


def check_no_model_options(
    limits: Limits, optimise: Goal, search: SearchOptions, read: ReadOptions, *others: object
) -> None:
    options = (replace(each, allow_unproven=False) for each in (search, read))
    given = replace(limits, sram_bytes=None, flash_bytes=None), optimise, *options
    if any(others) or given != (Limits(), "performance", SearchOptions(), ReadOptions()):
        raise InputError(
            "Without a model, a probe examines the board, and takes only the device, --sram,"
            " --max-flash, --allow-unproven and -o. Name a model, or leave the rest out."
        )


def probe_within(
    model: StrPath, planner: Planner, limits: Limits, optimise: Goal, stem: str, verify: bool
) -> BuiltProbe:
    plan = choose_within(planner, limits, optimise)
    return _probe_plan(model, plan, planner.container, limits, stem, verify)


def probe_stored(
    model: StrPath,
    stored: Plan,
    name: str,
    container: str | None,
    limits: Limits,
    stem: str,
    verify: bool,
    allow_unproven: bool,
) -> BuiltProbe:
    container = container or ("c" if stored.search.flags_for_c else usual_container(model))
    plan, notes = made_safe(model, stored, name, container, limits, is_allowed=allow_unproven)
    return _probe_plan(model, plan, container, limits, stem, verify, notes)


def _probe_plan(
    model: StrPath,
    plan: Plan,
    container: str,
    limits: Limits,
    stem: str,
    verify: bool,
    notes: tuple[str, ...] = (),
) -> BuiltProbe:
    """The plan is first compiled, so that it is refused and proved as `compile` would."""
    if has_constructs(plan.steps):
        raise InputError(
            "A probe follows a plan's steps once, and so no loop and no TFLite condition. Probe the"
            " rest with --inputs or --outputs, and prove the whole with `compile --self-test`."
        )
    if plan.search.separate_io_regions:
        is_forced = plan.device.runtime is Runtime.DIRECT_DRIVE
        remedy = "This board's Linux driver has them apart." if is_forced else "Leave it out."
        raise InputError(
            "A probe calls the core driver, with the inputs and outputs in the arena, so"
            f" --separate-io-regions cannot apply. {remedy}"
        )
    compiled = compile_plan(model, plan, container=container, verify=verify, limits=limits)
    plan, front_end = opened(model, compiled.plan)
    test = compiled.self_test or make_self_test(front_end, needs_answer=False)

    @cache
    def reference_values() -> Mapping[int, Array]:
        reference = front_end.reference()
        ports = zip(reference.inputs, test.stimuli, strict=True)
        with closing(Referee(reference)) as referee:
            referee.start({port.source: stimulus.values() for port, stimulus in ports})
            try:
                return referee.result()
            except NoReference as error:
                raise InputError(
                    f"A probe needs the CPU operators' results, but {error}."
                ) from None

    probe = model_probe(plan, front_end.graph, test, reference_values)
    sizes = probe.script.arena_bytes, probe.script.flash_bytes
    warnings = (*notes, *plan.device.notes, *plan.model.notes)
    return BuiltProbe(*probe_sources(probe, stem), *sizes, plan, warnings=warnings)


def probe_board(device: Device, limits: Limits, stem: str, *, unproven: bool) -> BuiltProbe:
    syllabus = Syllabus.of(device, limits.sram_bytes, limits.flash_bytes, unproven)
    made = examination(syllabus)
    about = {
        "kind": "examination",
        "version": __version__,
        **syllabus.about,
        **({"board": device.board} if device.board else {}),
        "system": device.system_config,
        "mode": device.memory_mode,
    }
    probe = Probe(made.script, made.fingerprint, about, syllabus.ports)
    sizes = made.script.arena_bytes, made.script.flash_bytes
    left_out = f"{len(made.untried)} combinations have no program, for want of SRAM or flash."
    remedy = " Examine the board without --allow-unproven too." * unproven
    warnings = (left_out + remedy,) if made.untried else ()
    return BuiltProbe(*probe_sources(probe, stem), *sizes, examination=made, warnings=warnings)
