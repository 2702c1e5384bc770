"""Why no plan of an application meets its limits, and what would do. Each remedy has been tried."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from cascader.application.file import Application, Member
from cascader.application.response import NEVER
from cascader.commands.applications.assembly import JointProgram
from cascader.commands.applications.menus import Menu, menus_of
from cascader.commands.applications.settling import Wish, searches, settle
from cascader.commands.bounded_calls import least_call_seconds
from cascader.device import catalogue
from cascader.errors import LimitError
from cascader.judgement import Cause
from cascader.limits import Limits

_MOST_EASING = 2.0**20
_CLOSE_ENOUGH = 1.08

_Easing = Callable[[Member, float], Member]


class ApplicationMiss(LimitError):
    def __init__(self, message: str, cause: Cause = "latency") -> None:
        super().__init__(message)
        self.cause = cause


def refusal(
    application: Application,
    menus: Sequence[Menu],
    limits: Limits,
    wish: Wish,
    least_bytes: int | None,
    with_remedies: bool,
) -> ApplicationMiss:
    """`least_bytes` of SRAM would meet all else, if any would."""
    reserved = limits.reserved_sram_bytes(menus[0].device)
    remedies = [] if least_bytes is None else [f"--sram {least_bytes + reserved} would do."]
    if found := _too_slow(menus) or _too_large(menus, wish, reserved):
        return ApplicationMiss("\n".join([str(found), *remedies]), found.cause)
    fault, late = _too_late(menus, wish)
    if least_bytes is None:
        remedies.append("No amount of SRAM would do.")
    if with_remedies:
        remedies += _easier_demands(menus, wish, late)
        remedies += _larger_npu(application, menus, wish) if least_bytes is None else ()
    return ApplicationMiss("\n".join([fault, *remedies]))


def _too_slow(menus: Sequence[Menu]) -> ApplicationMiss | None:
    for menu in menus:
        if not any(menu.items(with_commands, False, ()) for with_commands in (True, False)):
            return ApplicationMiss(
                f"The max_latency of {menu.member.name} is missed in any amount of SRAM: it takes"
                f" {_time(menu.device.seconds(menu.least_cycles))} at best."
            )
    return None


def _too_large(menus: Sequence[Menu], wish: Wish, reserved_bytes: int) -> ApplicationMiss | None:
    untimed = wish._replace(deadlines=0, smallest=True)
    if settle(menus, untimed):
        return None
    smallest = settle(menus, untimed._replace(sram_bytes=NEVER, flash_bytes=NEVER))
    if smallest is None:
        return ApplicationMiss("No plan meets every model's max_latency and max_call.")
    if smallest.sram_bytes <= wish.sram_bytes:
        least = _least_flash_bytes(menus, untimed, smallest)
        return ApplicationMiss(
            f"The flash is too small: the models take {least:,} bytes, and the limit is"
            f" {wish.flash_bytes:,}. If yours has more, give --max-flash.",
            "flash",
        )
    sizes = (f"{name} {each.plan.summary.sram_bytes:,}" for name, each in smallest.entries.items())
    return ApplicationMiss(
        f"No plan fits in {wish.sram_bytes + reserved_bytes:,} bytes of SRAM. Whatever the"
        f" deadlines, the models need {smallest.sram_bytes + reserved_bytes:,} bytes together"
        f" ({', '.join(sizes)}).",
        "sram",
    )


def _least_flash_bytes(menus: Sequence[Menu], wish: Wish, known: JointProgram) -> int:
    low, high = wish.flash_bytes, known.flash_bytes
    while high - low > high // 50 + 1:
        found = settle(menus, wish._replace(flash_bytes=(middle := (low + high) // 2)))
        low, high = (low, found.flash_bytes) if found else (middle, high)
    return high


def _too_late(menus: Sequence[Menu], wish: Wish) -> tuple[str, Member]:
    """The first deadline, in order of urgency, that cannot be met with those before it."""
    count = next(
        (
            n
            for n in range(1, len(menus))
            if not settle(menus, wish._replace(deadlines=n, smallest=True))
        ),
        len(menus),
    )
    late, device = menus[count - 1].member, menus[0].device
    room = f" in {wish.sram_bytes:,} bytes of SRAM" * (wish.sram_bytes < NEVER)
    fault = f"The deadline of {late.name}, {_time(late.deadline_seconds)}, cannot be met{room}."
    if fastest := settle(menus, wish._replace(deadlines=0)):
        turn = device.seconds(fastest.turns[count - 1].cycles)
        fault += (
            f" In the least busy plan its own turn takes {_time(turn)} with the margin, and the NPU"
            f" is busy {fastest.load:.1%} of the time."
        )
        fault += "".join(_obstructions(fastest, count - 1))
    return fault, late


def _obstructions(fastest: JointProgram, late: int) -> Iterator[str]:
    """The less urgent models that keep it waiting too long, whatever is done."""
    device, turn = fastest.device, fastest.turns[late]
    spare = device.seconds(turn.deadline - turn.cycles)
    for other in range(late + 1, len(fastest.models)) if spare > 0 else ():
        name, model = fastest.members[other].name, fastest.models[other]
        if (whole := device.seconds(fastest.turns[other].cycles)) <= spare:
            continue
        if not fastest.is_c:
            yield f" It may wait {_time(whole)} for {name}, as only generated C can be interrupted."
        elif (least := least_call_seconds(model.plan, model.graph)) > spare:
            yield f" It may wait {_time(least)} for {name}, which cannot be cut into shorter steps."


def _easier_demands(menus: Sequence[Menu], wish: Wish, late: Member) -> Iterator[str]:
    def later(member: Member, factor: float) -> Member:
        return replace(
            member, deadline_seconds=_rounded(member.deadline_seconds * factor, math.ceil)
        )

    def slower(member: Member, factor: float) -> Member:
        rate_hz = _rounded(member.rate_hz / factor, math.floor)
        is_period = member.deadline_seconds == 1 / member.rate_hz
        deadline = 1 / rate_hz if is_period else member.deadline_seconds
        return replace(member, rate_hz=rate_hz, deadline_seconds=deadline)

    def only(member: Member, ease: _Easing) -> _Easing:
        return lambda other, factor: ease(other, factor) if other is member else other

    remedies = []
    if late.deadline_seconds != 1 / late.rate_hz and (
        eased := _ease(menus, wish, only(late, later))
    ):
        remedies.append(eased)
    busiest = max(menus, key=lambda menu: menu.least_cycles * menu.member.rate_hz).member
    for member in dict.fromkeys((late, busiest)):
        remedies += filter(None, [_ease(menus, wish, only(member, slower))])
    if not remedies:
        everything = _ease(
            menus,
            wish,
            lambda member, by: replace(
                slower(member, by), deadline_seconds=later(member, by).deadline_seconds
            ),
        )
        remedies += filter(None, [everything])
    return (f"{' and '.join(changes)} would do." for changes in remedies)


def _ease(menus: Sequence[Menu], wish: Wish, ease: _Easing) -> list[str] | None:
    """The keys to change, for nearly the least factor with which there is a plan."""

    def eased(factor: float) -> list[Menu]:
        own = (menu.for_member(ease(menu.member, factor)) for menu in menus)
        return sorted(own, key=lambda menu: menu.member.urgency)

    def is_promising(factor: float) -> bool:
        return any(search.front for search in searches(eased(factor), wish))

    if not is_promising(_MOST_EASING):
        return None
    # Estimates are quick, and may promise too much. From there it takes ever longer strides.
    low = high = _least_factor(is_promising, 1, _MOST_EASING)
    stride = _CLOSE_ENOUGH
    while not _has_plan(eased(high), wish):
        low, high, stride = high, high * stride, stride**2
        if high > _MOST_EASING:
            return None
    factor = _least_factor(lambda each: _has_plan(eased(each), wish), low, high)
    return [key for menu in menus for key in _changes(menu.member, ease(menu.member, factor))]


def _least_factor(does: Callable[[float], bool], low: float, high: float) -> float:
    while high > low * _CLOSE_ENOUGH * 1.01:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if does(middle) else (middle, high)
    return high


def _has_plan(menus: Sequence[Menu], wish: Wish) -> bool:
    """Just as the planner finds out."""
    smallest = settle(menus, Wish(flash_bytes=wish.flash_bytes, smallest=True))
    return smallest is not None and wish.admits(smallest)


def _changes(old: Member, new: Member) -> Iterator[str]:
    if new.rate_hz != old.rate_hz:
        yield f"models.{new.name}.rate_hz = {new.rate_hz:g}"
    was_period = old.deadline_seconds == 1 / old.rate_hz
    if new.deadline_seconds != (1 / new.rate_hz if was_period else old.deadline_seconds):
        yield f'models.{new.name}.deadline = "{_time(new.deadline_seconds).replace(" ", "")}"'


def _larger_npu(application: Application, menus: Sequence[Menu], wish: Wish) -> Iterator[str]:
    device = menus[0].device
    npus = sorted(map(catalogue.load_npu, catalogue.npu_names()), key=lambda n: n.macs_per_cycle)
    for npu in npus:
        if npu.family != device.npu.family or npu.macs_per_cycle <= device.npu.macs_per_cycle:
            continue
        if _has_plan(menus_of(application, structs.replace(device, npu=npu)), wish):
            yield f"An {npu.name} with the same clock and memories would do."
            return


def _rounded(value: float, direction: Callable[[float], int]) -> float:
    """To two digits."""
    exponent = math.floor(math.log10(value)) - 1
    return float(f"{direction(value / 10**exponent)}e{exponent}")


def _time(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):.10g} ms"
