"""The plans of an application's models, put together: addresses, response times and sizes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

from cascader.application.document import ApplicationSummary, ArenaShare, ScheduledModel
from cascader.application.file import Member
from cascader.application.layout import Lodging, extent_bytes, lodge, lodged
from cascader.application.response import Turn, worst_responses
from cascader.application.simulation import Player
from cascader.application.turns import margin_of, players_of, turns_of
from cascader.backends.linking import link
from cascader.commands.applications.menus import Planned
from cascader.commands.compilable import check_plan
from cascader.commands.compiling import compile_plan
from cascader.containers.c.actions import Action, Verb
from cascader.containers.c.firmware import Firmware, module_of, padded_arena_bytes
from cascader.containers.c.routine import Routine, routine_of
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.frontends.loader import format_of
from cascader.program.plan_file import Plan


@dataclass(frozen=True, eq=False)
class JointProgram:
    """Sequences have an entry for each model, the most urgent first."""

    members: Sequence[Member]
    models: Sequence[Planned]
    interrupts: Sequence[Collection[int]]
    lodgings: Sequence[Lodging]

    @property
    def device(self) -> Device:
        return self.models[0].plan.device

    @property
    def is_c(self) -> bool:
        return self.models[0].container == "c"

    @property
    def _extent_bytes(self) -> int:
        return extent_bytes([model.lodger for model in self.models], self.lodgings)

    @cached_property
    def players(self) -> list[Player]:
        calls = [model.calls for model in self.models]
        return players_of(self.members, self.device, calls, self.interrupts)

    @cached_property
    def turns(self) -> list[Turn]:
        return turns_of(self.members, self.device, self.players)

    @cached_property
    def responses(self) -> list[int]:
        return worst_responses(self.turns)

    @property
    def late(self) -> tuple[str, ...]:
        triples = zip(self.members, self.turns, self.responses, strict=True)
        return tuple(member.name for member, turn, took in triples if took > turn.deadline)

    @property
    def load(self) -> float:
        return sum(map(_load, self.members, self.models))

    @property
    def fast_bytes(self) -> int:
        return max(each.in_sram.scratch_bytes for each in self.models) * self.device.dedicated_sram

    @property
    def arena_bytes(self) -> int:
        extent = self._extent_bytes
        return padded_arena_bytes(extent, self.fast_bytes) if self.is_c else extent

    @property
    def sram_bytes(self) -> int:
        """All that the firmware provides."""
        if self.device.dedicated_sram:
            return self.fast_bytes
        return self.arena_bytes + (self.flash_bytes if self.device.constants_in_sram else 0)

    @cached_property
    def flash_bytes(self) -> int:
        """Of what is compiled, or of the plans where a model can only be planned."""
        if self.obstacles:
            return sum(model.plan.summary.flash_bytes for model in self.models)
        if self.is_c:
            return self.firmware.flash_bytes
        return sum(map(_file_bytes, self.members, self.models))

    @cached_property
    def obstacles(self) -> tuple[str, ...]:
        found = []
        for member, model in zip(self.members, self.models, strict=True):
            has_cpu = format_of(member.file) == ".tflite"
            try:
                check_plan(model.plan, model.graph, model.container, has_cpu=has_cpu)
            except InputError as error:
                found.append(f"{member.name} can be planned, but not compiled. {error}")
        return tuple(found)

    @cached_property
    def firmware(self) -> Firmware:
        routines, constants = [], b""
        for model, lodging in zip(self.models, self.lodgings, strict=True):
            program = lodged(model.program, model.graph, self.device.arena, lodging)
            executable = link(model.graph, program, self.device, constants)
            routines.append(routine_of(executable))
            constants = executable.constants
        return module_of(
            [self._lending(n, each) for n, each in enumerate(routines)],
            constants,
            extent_bytes=self._extent_bytes,
            kept_bytes=max(self._whereabouts(n).kept[1] for n in range(len(self.models))),
            fast_bytes=self.fast_bytes,
        )

    def _lending(self, index: int, routine: Routine) -> Routine:
        """An interrupter may leave dirty lines in the free scratch, as by working on its outputs.

        They would be evicted over what the NPU writes there next, so each step cleans them first.
        """
        if not any(index in victims for victims in self.interrupts):
            return routine
        own = self._whereabouts(index)
        edges = [own.scratch[0], *chain.from_iterable(own.live), own.scratch[1]]
        free = zip(edges[::2], edges[1::2], strict=True)
        cleans = [
            Action(Verb.CLEAN, start, 0, stop - start) for start, stop in free if start < stop
        ]
        at_run, last_call = [], routine.last_call
        for position, action in enumerate(routine.at_run):
            at_run += [action, *cleans * (action.verb is Verb.INVOKE and position < last_call)]
        return replace(routine, at_run=tuple(at_run))

    @property
    def summary(self) -> ApplicationSummary:
        sizes = self.sram_bytes, self.flash_bytes, self.load, self.arena_bytes, self.fast_bytes
        return ApplicationSummary(*sizes, margin_of(self.device))

    @property
    def entries(self) -> dict[str, ScheduledModel[Plan]]:
        device, names = self.device, [member.name for member in self.members]
        return {
            names[n]: ScheduledModel(
                rate_hz=member.rate_hz,
                deadline_seconds=member.deadline_seconds,
                worst_response_seconds=device.seconds(self.responses[n]),
                interrupts=tuple(names[other] for other in sorted(self.interrupts[n])),
                npu_load=_load(member, model),
                call_cycles=tuple(self.players[n].calls),
                arena=self._whereabouts(n),
                plan=model.plan,
            )
            for n, (member, model) in enumerate(zip(self.members, self.models, strict=True))
        }

    def _whereabouts(self, index: int) -> ArenaShare:
        own, (kept, scratch) = self.models[index].lodger, self.lodgings[index]
        return ArenaShare(
            (kept, kept + own.kept_bytes),
            (scratch, scratch + own.scratch_bytes),
            tuple((scratch + start, scratch + stop) for start, stop in own.live),
        )


def assembled(
    members: Sequence[Member],
    models: Sequence[Planned],
    interrupts: Sequence[Collection[int]],
    is_apart: bool = False,
) -> JointProgram:
    """Laid out in one arena, or if `is_apart` as though each model had its own."""
    lodgers = [
        own._replace(live=((0, own.scratch_bytes),), interrupts=range(n + 1, len(models)))
        if is_apart
        else own._replace(interrupts=interrupts[n])
        for n, own in enumerate(model.lodger for model in models)
    ]
    return JointProgram(members, models, interrupts, lodge(lodgers))


def _load(member: Member, model: Planned) -> float:
    return member.rate_hz * model.plan.device.seconds(model.plan.summary.cycles)


def _file_bytes(member: Member, model: Planned) -> int:
    return len(compile_plan(member.file, model.plan, verify=False).data)
