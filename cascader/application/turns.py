"""From programs to the times that the analysis and the simulation take."""

import math
from collections.abc import Collection, Sequence
from itertools import pairwise

from cascader.application.file import Member
from cascader.application.response import Turn
from cascader.application.simulation import Player
from cascader.device.description import Device
from cascader.program.steps import CpuStep, Program
from cascader.program.timeline import time_program


def margin_of(device: Device) -> float:
    """The worst error that the cycle model is known to make."""
    return (device.margin or device.npu.timing).worst_error


def with_margin(device: Device, cycles: float) -> int:
    return math.ceil(cycles * (1 + margin_of(device)))


def period_cycles(member: Member, device: Device) -> int:
    return max(int(device.clock_hz / member.rate_hz), 1)


def deadline_cycles(member: Member, device: Device) -> int:
    return int(device.clock_hz * member.deadline_seconds)


def call_cycles(program: Program, device: Device) -> tuple[int, ...]:
    """Of each step of generated C: a call of the driver, and what the CPU does before it.

    The last also has what the CPU does after it. A timeline counts the driver's time in the CPU
    steps between calls, and so leaves out that of the first.
    """
    timeline = time_program(program, device)
    on_cpu = [isinstance(step, CpuStep) for step in program.steps]
    last = max((n for n, is_cpu in enumerate(on_cpu) if not is_cpu), default=0)
    gaps = [int(timeline.start[n]) for n in range(1, last) if on_cpu[n] and not on_cpu[n - 1]]
    marks = [-device.call_cycles, *gaps, timeline.cycles + timeline.cpu_cycles]
    return tuple(with_margin(device, b - a) for a, b in pairwise(marks))


def players_of(
    members: Sequence[Member],
    device: Device,
    calls: Sequence[Sequence[int]],
    interrupts: Sequence[Collection[int]],
) -> list[Player]:
    periods = (period_cycles(member, device) for member in members)
    return [Player(*each) for each in zip(periods, calls, interrupts, strict=True)]


def turns_of(members: Sequence[Member], device: Device, players: Sequence[Player]) -> list[Turn]:
    """Whoever is more urgent than an interrupter must be one too."""
    return [
        Turn(
            player.period,
            deadline_cycles(member, device),
            sum(player.calls),
            max(player.calls),
            sum(index in other.interrupts for other in players),
        )
        for index, (member, player) in enumerate(zip(members, players, strict=True))
    ]
