"""Makes a stored plan fit for a board: as it is, mended, or planned again in the same SRAM."""

from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.pauses import call_lengths
from cascader.backends.safety import mended, unsafe_steps
from cascader.commands.bounded_calls import with_parts_retimed
from cascader.commands.choosing import choose_within
from cascader.commands.opening import opened
from cascader.commands.planning import Planner, unproven_note
from cascader.commands.provisions import Provisioner
from cascader.device.memory import Memory
from cascader.errors import LimitError
from cascader.files import StrPath
from cascader.judgement import judge, needed_sram_bytes
from cascader.limits import Limits
from cascader.migrations.plans import Obsolete, check_runnable
from cascader.options import REWRITES
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep, Program
from cascader.program.timeline import time_program

_NAMED_CONSTRUCTS = 2


class SafePlan(NamedTuple):
    plan: Plan
    notes: tuple[str, ...] = ()  # what was done to it, which the user must be told


def made_safe(
    model: StrPath, stored: Plan, name: str, container: str, limits: Limits, *, is_allowed: bool
) -> SafePlan:
    """With `is_allowed`, the user admits unproven steps. Raises LimitError if nothing safe fits."""
    try:
        plan, subject = opened(model, stored)
        check_runnable(stored, subject.graph)
    except Obsolete as error:
        return _planned_again(model, stored, f"{name} {error.cause}", container, limits)
    read = plan.model.options
    provisioner = Provisioner(model, plan.device, read, container)
    if read.ignore_ops and provisioner.with_needs(plan, subject.graph).obstacles:
        cause = f"{name} leaves {', '.join(read.ignore_ops)} to the CPU, where it may not run"
        freed = replace(plan, model=replace(plan.model, options=replace(read, ignore_ops=())))
        return _planned_again(model, freed, cause, container, limits)
    unsafe = unsafe_steps(plan.device.npu, plan.program)
    is_allowed |= not plan.must_be_proven
    refused = [
        each for each in unsafe if not is_allowed or each in plan.device.npu.wrong_combinations
    ]
    if refused:
        cause = f"{name} has steps that may fail on a board ({_listed(refused)})"
        return _planned_again(model, plan, cause, container, limits)
    notes = (unproven_note(unsafe),) if unsafe and plan.must_be_proven else ()
    if notes:
        plan = replace(plan, search=replace(plan.search, allow_unproven=True), unproven=(*unsafe,))
    program = mended(plan.program, plan.device)
    if not (changed := _count_other_waits(plan.program, program)):
        return SafePlan(plan, notes)
    cause = f"{name} lets {changed:,} of its steps start sooner than Arm's compilers would"
    safer = _timed_again(plan, program)
    if plan.has_resident_commands and safer.summary.command_bytes > plan.summary.command_bytes:
        return _planned_again(model, plan, cause, container, limits)
    return SafePlan(safer, (f"{cause}. They now wait; every address is as stored.", *notes))


def _listed(constructs: list[str]) -> str:
    more = len(constructs) - _NAMED_CONSTRUCTS
    return "; ".join([*constructs[:_NAMED_CONSTRUCTS], *[f"and {more} more"] * (more > 0)])


def _count_other_waits(first: Program, second: Program) -> int:
    pairs = zip(first.steps, second.steps, strict=True)
    return sum(
        not isinstance(a, CpuStep) and replace(a, command_bytes=0) != replace(b, command_bytes=0)
        for a, b in pairs
    )


def _timed_again(plan: Plan, program: Program) -> Plan:
    """With other waits, which change only cycles and commands."""
    timeline = time_program(program, plan.device)
    command_bytes = int(timeline.command_bytes.sum())
    summary = replace(
        plan.summary,
        cycles=timeline.cycles,
        command_bytes=command_bytes,
        flash_bytes=program.extent_bytes(Memory.FLASH) + command_bytes,
        read_bytes=int(timeline.read_bytes.sum()),
        longest_call_cycles=max(call_lengths(program.steps, timeline, plan.device), default=0),
    )
    return with_parts_retimed(replace(plan, summary=summary, steps=program.steps))


def _planned_again(
    model: StrPath, old: Plan, cause: str, container: str, limits: Limits
) -> SafePlan:
    """In the SRAM for which the firmware was built, or failing that in a limit that is stated."""
    read = replace(old.model.options, rewrites=REWRITES, leanness=0)
    planner = Planner(model, old.device, read, old.search, container=container)
    own_bytes, least = old.summary.sram_bytes, planner.frontier[0]
    plan = planner.choose(own_bytes) if least.sram_bytes <= own_bytes else None
    if plan is None and limits.sram_limit(old.device) is None:
        raise LimitError(
            f"{cause}, and no safe plan fits in its {own_bytes:,} bytes of SRAM. The least takes"
            f" {least.sram_bytes:,}: give --sram {needed_sram_bytes(limits, old.device, least)}"
            " to admit it."
        )
    if plan is None or not judge(plan, limits).fits:
        try:
            plan = choose_within(planner, limits)
        except LimitError as error:
            raise LimitError(f"{cause}, so it was planned again.\n{error}") from None
    new = plan.summary
    note = (
        f"{cause}, so it was planned again: {new.sram_bytes:,} bytes of SRAM for {own_bytes:,}, and"
        f" {new.cycles:,} cycles for {old.summary.cycles:,}. --json stores the new plan."
    )
    return SafePlan(plan, (note,))
