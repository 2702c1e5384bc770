"""Proves an application: each model while the others spoil what they may, and every deadline."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from cascader.application.document import ApplicationPlan
from cascader.application.file import Application
from cascader.application.response import worst_responses
from cascader.application.simulation import Player, response_of, worst_found
from cascader.application.turns import call_cycles, margin_of, players_of, turns_of
from cascader.checker import neighbours
from cascader.checker.compiled_proof import verify_compiled
from cascader.checker.findings import Verification
from cascader.commands.applications.menus import naming
from cascader.containers.c.reading import interruptions, parse
from cascader.containers.compiled import CompiledModel
from cascader.device.description import Device
from cascader.errors import InputError, VerificationError
from cascader.program.steps import CpuStep, Program

_RANDOM_PHASES = 8


def verify_module(
    application: Application, device: Device, source: bytes, plan: ApplicationPlan | None = None
) -> Verification:
    """`source` is generated C. Its `plan` says how the models were read, and what is free."""
    members, declared = application.members, interruptions(source)
    if list(declared) != [member.identifier.upper() for member in members]:
        raise InputError(
            f"The C is not for {application.path}: by urgency, its models are"
            f" {', '.join(declared).lower() or 'just one'}. Compile again."
        )
    models = {member.name: parse(source, member.identifier) for member in members}
    interrupts = list(declared.values())
    neighbours.check_kept_apart(models)
    written, found = [*map(neighbours.written_lines, models.values())], {}
    for index, (member, compiled) in enumerate(zip(members, models.values(), strict=True)):
        entry = plan.models[member.name] if plan else None
        lost = neighbours.lines_of(compiled, [])
        if entry:
            lost |= neighbours.lines_outside(compiled, [entry.arena.kept, *entry.arena.live])
        for other, victims in enumerate(interrupts):
            lost |= written[other] & (index in victims)
        options = entry.plan.model.options if entry else member.read
        with naming(application, member):
            spoilt = neighbours.interrupted(compiled, lost)
            found[member.name] = verify_compiled(member.file, spoilt, options=options)
    if plan:
        calls = [entry.call_cycles for entry in plan.models.values()]
    else:
        calls = [call_cycles(_timed(each, device), device) for each in models.values()]
    kept_apart = (
        "Each model, with every byte that an interrupting model writes spoilt between its calls. No"
        " model writes another's state or residents."
    )
    on_time = check_deadlines(application, device, players_of(members, device, calls, interrupts))
    whole = combined(found, kept_apart, on_time)
    if plan or all(each.on_npu for model in models.values() for each in model.operators):
        return whole
    gap = "The time of operators on the CPU, which the C does not state. Verify the plan for that."
    return replace(whole, not_checked=(*whole.not_checked, gap))


def _timed(compiled: CompiledModel, device: Device) -> Program:
    """With the driver's time at each gap between calls."""
    if compiled.npu != device.name:
        raise InputError(f"The C is for an {compiled.npu}, and the device is an {device.name}.")
    steps = list(compiled.program.steps)
    for position, step in enumerate(steps[1:], 1):
        if isinstance(step, CpuStep) and not isinstance(steps[position - 1], CpuStep):
            steps[position] = structs.replace(step, cycles=step.cycles + device.call_cycles)
    return compiled.program._replace(steps=tuple(steps))


def check_deadlines(application: Application, device: Device, players: Sequence[Player]) -> str:
    """By the analysis, and then by playing the schedule out."""
    members = application.members
    turns = turns_of(members, device, players)
    for index, player in enumerate(players):
        allowed = {other for other, turn in enumerate(turns) if index < turn.interrupters}
        if set(player.interrupts) != allowed or any(other <= index for other in allowed):
            raise VerificationError(
                f"{members[index].name} interrupts a more urgent model, or one that a more urgent"
                " model does not."
            )
    for index, (member, bound) in enumerate(zip(members, worst_responses(turns), strict=True)):
        played = response_of(worst_found(players, index, _RANDOM_PHASES))
        if max(played, bound) > turns[index].deadline:
            raise VerificationError(
                f"{member.name} may miss its deadline of {member.deadline_seconds * 1e3:g} ms. In a"
                f" simulation it takes {device.seconds(played) * 1e3:.4g} ms."
            )
        if played > bound:
            raise VerificationError(f"A simulation of {member.name} exceeds the analysis's bound.")
    return (
        "Every deadline, by response-time analysis and in a simulation of the schedule, with"
        f" {margin_of(device):.0%} added to all times."
    )


def combined(found: Mapping[str, Verification], *checked: str) -> Verification:
    """What holds for all models is said once, and the rest with the model's name."""

    def gathered(field: str) -> tuple[str, ...]:
        lists = {name: getattr(each, field) for name, each in found.items()}
        lines = (
            line if all(line in other for other in lists.values()) else f"{name}: {line}"
            for name, own in lists.items()
            for line in own
        )
        return tuple(dict.fromkeys(lines))

    references = dict.fromkeys(each.reference for each in found.values())
    return replace(
        next(iter(found.values())),
        steps=sum(each.steps for each in found.values()),
        reference=None if None in references else " and ".join(filter(None, references)),
        checked=(*checked, *gathered("checked")),
        not_checked=(
            *gathered("not_checked"),
            "The application's own time in a turn, such as to write the inputs, is not counted.",
        ),
        differences=tuple(
            difference._replace(layer=f"{name}: {difference.layer}")
            for name, each in found.items()
            for difference in each.differences
        ),
        refusal=next(
            (f"for {n}, {each.refusal}" for n, each in found.items() if each.refusal), None
        ),
        warnings=gathered("warnings"),
        unproven=gathered("unproven"),
    )
