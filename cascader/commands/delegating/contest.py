"""Chooses, for each delegate of a program, between our result and Vela's."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from cascader.commands.choosing import choose_within
from cascader.commands.compiling import compile_plan
from cascader.commands.delegating.settings import DelegateOptions, settings_of
from cascader.commands.inspecting import Inspection, inspect_compiled
from cascader.commands.planning import Planner
from cascader.commands.vela.running import VelaFailed, run_aside
from cascader.commands.verifying import verify_compiled
from cascader.containers.formats import parse_compiled
from cascader.containers.raw import npz
from cascader.errors import CascaderError, InputError, LimitError, VerificationError
from cascader.frontends.tosa.file import network_of
from cascader.frontends.tosa.model import read_tosa_model
from cascader.frontends.tosa.wrapping import WRAPPING_NOTE
from cascader.judgement import judge
from cascader.limits import Limits
from cascader.options import MOST_EFFORT
from cascader.program.paths import UNBOUNDED
from cascader.program.plan_file import Plan


class Entrant(NamedTuple):
    """One compiler's raw output. Both are measured alike, from their bytes."""

    data: bytes
    scratch_bytes: int
    stored_bytes: int  # constants and commands
    inspection: Inspection | None  # None if we cannot read its commands

    @property
    def cycles(self) -> int | None:
        return self.inspection.summary.cycles if self.inspection else None

    @property
    def loops(self) -> bool:
        """If so, its cycles are those of one round."""
        return bool(self.inspection and UNBOUNDED in self.inspection.summary.untimed_operators)


class Decision(NamedTuple):
    number: int  # of the delegate, from 1
    ours: Entrant | None
    velas: Entrant | None
    reason: str | None = None  # why Vela's stands, if it does
    warnings: tuple[str, ...] = ()

    @property
    def winner(self) -> Entrant:
        entrant = self.velas if self.reason else self.ours
        assert entrant is not None
        return entrant


class _Room(NamedTuple):
    """Bounds on a plan's own bytes, beside the limits on all that the firmware provides."""

    scratch_bytes: int | None
    sram_bytes: int | None  # the scratch again, or with dedicated SRAM the fast memory
    source: str

    def holds(self, scratch_bytes: int, sram_bytes: int) -> bool:
        pairs = (scratch_bytes, self.scratch_bytes), (sram_bytes, self.sram_bytes)
        return all(most is None or used <= most for used, most in pairs)


def _with_more_sram(refusal: str, more_bytes: int) -> str:
    """The limit that a refusal suggests is one on the whole program."""
    return re.sub(r"(?<=--sram )\d+", lambda least: str(int(least[0]) + more_bytes), refusal)


class Delegator:
    """The delegates of one program run in turn, so they share their SRAM and add up in flash."""

    def __init__(self, flags: Sequence[str], options: DelegateOptions) -> None:
        self._options, self._settings = options, settings_of(flags, options)
        self._winners: list[Entrant] = []
        self._envelope_bytes = 0
        self.has_begun = False

    def set_aside(self, envelope_bytes: int) -> None:
        """For what the program's file holds beside the delegates' constants and commands."""
        self._envelope_bytes += envelope_bytes

    def compile(self, tosa: bytes) -> Decision:
        self.has_begun = True
        with tempfile.TemporaryDirectory() as folder:
            (model := Path(folder, "delegate.tosa")).write_bytes(tosa)
            decision = self._decide(model, self._by_vela(model))
        self._winners.append(decision.winner)
        return decision

    def _decide(self, model: Path, velas: Entrant | None) -> Decision:
        number, room = len(self._winners) + 1, self._room(velas)
        rival = velas if velas and self._admits(velas, room) else None
        try:
            for effort in (1, MOST_EFFORT):
                plan = self._plan(model, room, effort)
                ours = self._measured(compile_plan(model, plan, container="raw", verify=False).data)
                if not (is_slower := rival and self._is_slower(ours, rival)):
                    break
            if is_slower and rival and not self._faults(model, rival):
                return Decision(number, ours, velas, "it is faster")
            return Decision(number, ours, velas, None, self._checked(model, plan, ours))
        except CascaderError as error:
            if not rival:
                raise self._in_context(error, velas) from None
            faults = self._faults(model, rival)
            if faults and isinstance(error, LimitError):  # there is a right result, in more room
                remedy = "Give sram_bytes for ours, or verify=False for Vela's."
                raise LimitError("\n".join([str(error), *faults, remedy])) from None
            return Decision(number, None, velas, str(error), faults)

    def _faults(self, model: Path, velas: Entrant) -> tuple[str, ...]:
        """Nothing, unless its results are known to differ from the reference's."""
        if not self._options.verify:
            return ()
        try:
            # The replay's inputs are too small to show this one.
            if WRAPPING_NOTE in network_of(read_tosa_model(model), "The delegate").notes:
                return ("Vela's result saturates an int32 product that may overflow. TOSA wraps.",)
            verify_compiled(model, parse_compiled(velas.data, "Vela's result"))
        except VerificationError as fault:
            return (f"Vela's result for this delegate fails verification: {fault}",)
        except InputError:  # we cannot read it, or the model
            pass
        return ()

    def _by_vela(self, model: Path) -> Entrant | None:
        try:
            folder = run_aside([*self._settings.flags, "--output-format=raw", str(model)], "")
        except VelaFailed:
            return None
        return self._measured(folder.files[folder.model_name]) if folder.has_one_model else None

    def _measured(self, data: bytes) -> Entrant:
        call, inspection = npz.unpack(data)[0], None
        with suppress(InputError):
            inspection = inspect_compiled(parse_compiled(data, "It"), self._settings.device)
        return Entrant(data, call.arena_bytes, call.stored_bytes, inspection)

    @property
    def _spent_bytes(self) -> int:
        return self._envelope_bytes + sum(each.stored_bytes for each in self._winners)

    @property
    def _limits(self) -> Limits:
        """What the rest of the file and the earlier delegates leave."""
        limits, device, spent = self._settings.limits, self._settings.device, self._spent_bytes
        sram, flash = limits.sram_limit(device), limits.flash_limit(device)
        if device.constants_in_sram and sram is not None:
            if self._winners:
                beside_scratch = sram - max(each.scratch_bytes for each in self._winners)
                flash = beside_scratch if flash is None else min(flash, beside_scratch)
            limits = replace(limits, sram_bytes=max(sram - spent, 0))
        return limits if flash is None else replace(limits, flash_bytes=max(flash - spent, 0))

    def _room(self, velas: Entrant | None) -> _Room:
        """Given no budget, the firmware is taken to be built for Vela's result."""
        scratch, cache = (
            self._options.max_scratch_size,
            self._settings.request.flags.arena_cache_size,
        )
        if velas and not (scratch or cache or self._options.sram_bytes):
            sram = velas.inspection.summary.sram_bytes if velas.inspection else None
            return _Room(velas.scratch_bytes, sram, "Vela's scratch")
        stated = {"max_scratch_size": scratch, "arena cache size": cache}
        source = " and ".join(f"the spec's {name} of {n:,}" for name, n in stated.items() if n)
        return _Room(scratch, cache, source)

    def _admits(self, velas: Entrant, room: _Room) -> bool:
        if not (found := velas.inspection):
            is_unlimited = self._settings.limits == Limits()
            return is_unlimited and room.holds(velas.scratch_bytes, 0)
        fits = judge(found, self._limits).fits
        return fits and room.holds(velas.scratch_bytes, found.summary.sram_bytes)

    def _is_slower(self, ours: Entrant, velas: Entrant) -> bool:
        is_timed = self._settings.goal == "performance" and velas.cycles is not None
        # One round of Vela's loop says nothing of all the rounds of one that we have unrolled.
        return is_timed and ours.loops == velas.loops and (ours.cycles or 0) > (velas.cycles or 0)

    def _plan(self, model: Path, room: _Room, effort: int) -> Plan:
        device, request = self._settings.device, self._settings.request
        if reason := next(request.beyond_us(), None):
            raise InputError(f"{reason}.")
        search = replace(request.search, effort=effort)
        planner = Planner(model, device, request.read, search, container="raw", curve=False)
        for plan in self._candidates(planner, room):
            if room.holds(plan.summary.arena_bytes, plan.summary.sram_bytes):
                return plan
        least = planner.choose(optimise="size").summary
        raise LimitError(
            f"No plan within the limits keeps to {room.source}. The smallest takes "
            f"{least.arena_bytes:,} bytes of scratch"
            + f" and {least.sram_bytes:,} of fast memory" * device.dedicated_sram
            + "."
        )

    def _candidates(self, planner: Planner, room: _Room) -> Iterator[Plan]:
        """Those within the limits, the best first. The first is enough unless the room is less."""
        limits, goal, device = self._limits, self._settings.goal, planner.device
        yield (best := choose_within(planner, limits, goal))
        bounds = room.sram_bytes, None if device.dedicated_sram else room.scratch_bytes
        budget = min((n for n in bounds if n is not None), default=best.summary.sram_bytes)
        if goal != "size":
            with suppress(LimitError):
                if judge(nearest := planner.choose(budget, goal), limits).fits:
                    yield nearest
        points = [point for point in reversed(planner.frontier) if point.sram_bytes <= budget]
        if goal == "size":
            points.sort(key=lambda point: point.total_sram_bytes)
        yield from (plan for plan in map(planner.plan_at, points) if judge(plan, limits).fits)

    def _checked(self, model: Path, plan: Plan, ours: Entrant) -> tuple[str, ...]:
        """What to warn of."""
        compiled = parse_compiled(ours.data, "The delegate")
        if flag := next(self._settings.request.broken_by(compiled), None):
            raise InputError(f"Our plan does not honour {flag}.")
        if not self._options.verify:
            return plan.warnings
        found = verify_compiled(model, compiled, options=plan.model.options)
        return plan.warnings if found.bit_exact else (*plan.warnings, found.verdict)

    def _in_context(self, error: CascaderError, velas: Entrant | None) -> CascaderError:
        lines = [str(error)]
        if isinstance(error, LimitError) and self._limits != self._settings.limits:
            if self._settings.device.constants_in_sram:
                lines = [_with_more_sram(str(error), self._spent_bytes)]
            earlier = " and its earlier delegates" * bool(self._winners)
            lines.append(
                f"Of each limit on the file, {self._spent_bytes:,} bytes are set aside for the rest"
                f" of the .pte{earlier}."
            )
        lines.append("Vela's result misses a limit too." if velas else "Vela cannot compile it.")
        return type(error)("\n".join(lines))
