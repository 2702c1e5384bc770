"""An application's plan, taken up again. Only its choices are believed: every figure is redone."""

from msgspec.structs import replace

from cascader.application.document import ApplicationPlan
from cascader.application.file import Application
from cascader.application.layout import Lodging
from cascader.commands.applications.assembly import JointProgram
from cascader.commands.applications.menus import Planned, naming
from cascader.commands.compiling import on_device
from cascader.commands.opening import opened
from cascader.device.description import Device
from cascader.device.memory import CACHE_LINE_BYTES
from cascader.errors import InputError, LimitError
from cascader.judgement import judge

_MOST_ARENA_BYTES = 1 << 31


def assembly_of(application: Application, plan: ApplicationPlan, device: Device) -> JointProgram:
    """At the rates and deadlines that the application has now."""
    names = [member.name for member in application.members]
    if list(plan.models) != names or plan.container != application.format:
        raise InputError(
            f"The plan is for other models, another order of urgency or another format than"
            f" {application.path} has: {', '.join(plan.models)}, as {plan.container}. Plan again."
        )
    models, interrupts, lodgings = [], [], []
    for member, entry in zip(application.members, plan.models.values(), strict=True):
        with naming(application, member):
            own, front_end = opened(member.file, on_device(entry.plan, device, "The plan"))
            lodging = Lodging(entry.arena.kept[0], entry.arena.scratch[0])
            _check_entry(lodging, set(entry.interrupts) - set(names), plan.container == "c")
        models.append(Planned(own, front_end.graph, plan.container))
        interrupts.append({names.index(name) for name in entry.interrupts})
        lodgings.append(lodging)
    if len({model.plan.has_resident_commands for model in models}) > 1:
        raise InputError("The plan keeps only some models' commands resident. Plan again.")
    return JointProgram(application.members, models, interrupts, lodgings)


def _check_entry(lodging: Lodging, strangers: set[str], is_aligned: bool) -> None:
    if strangers:
        raise InputError(f"it interrupts {min(strangers)!r}, which is no model. Plan again.")
    for offset in lodging:
        if not 0 <= offset < _MOST_ARENA_BYTES or (is_aligned and offset % CACHE_LINE_BYTES):
            raise InputError(f"it cannot lie at {offset:,} in the arena. Plan again.")


def brought_up_to_date(plan: ApplicationPlan, assembly: JointProgram) -> ApplicationPlan:
    return replace(
        plan, summary=assembly.summary, notes=assembly.obstacles, models=assembly.entries
    )


def enforce_limits(application: Application, assembly: JointProgram) -> None:
    limits, device, misses = application.limits, assembly.device, []
    sram, flash = limits.sram_limit(device), limits.flash_limit(device)
    if (
        sram is not None
        and (taken := assembly.sram_bytes + limits.reserved_sram_bytes(device)) > sram
    ):
        misses.append(f"It takes {taken:,} bytes of SRAM, and the limit is {sram:,}.")
    if flash is not None and assembly.flash_bytes > flash:
        misses.append(
            f"It takes {assembly.flash_bytes:,} bytes of flash, and the limit is {flash:,}."
        )
    misses += (f"{name} may miss its deadline." for name in assembly.late)
    for member, model in zip(application.members, assembly.models, strict=True):
        plan = replace(model.plan, search=member.search)
        own = judge(plan, member.limits).misses
        misses += (f"{member.name}: {why}" for cause, why in own if cause not in ("sram", "flash"))
    if misses:
        raise LimitError("\n".join(["The plan does not meet the application's limits.", *misses]))
