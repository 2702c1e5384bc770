"""A schedule as real steps at real addresses, timed. Only these reach a user."""

from collections.abc import Iterable
from typing import NamedTuple

from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.lowering.floorplan import Floorplan
from cascader.lowering.lower import Lowered, lower
from cascader.program.timeline import Timeline, time_program
from cascader.schedule.problem import Problem

WORTHWHILE_GAIN = 0.001  # of the cycles; a plan that gains less is not worth its SRAM


class Outcome(NamedTuple):
    sram_bytes: int
    cycles: int  # of the NPU, and of the Parts off it whose time depends on their stripes
    lowered: Lowered
    timeline: Timeline

    @property
    def flash_bytes(self) -> int:
        return self.lowered.program.extent_bytes(Memory.FLASH) + int(
            self.timeline.command_bytes.sum()
        )


def timed(floorplan: Floorplan, budget_bytes: int) -> Outcome:
    return outcome_of(lower(floorplan, budget_bytes), floorplan.runs.problem.device)


def outcome_of(lowered: Lowered, device: Device) -> Outcome:
    problem, timeline = lowered.floorplan.runs.problem, time_program(lowered.program, device)
    cycles = timeline.cycles + timeline.cpu_cycles - _fixed_cpu_cycles(problem)
    return Outcome(lowered.program.extent_bytes(Memory.SRAM), cycles, lowered, timeline)


def pareto(outcomes: Iterable[Outcome]) -> list[Outcome]:
    points: list[Outcome] = []
    for outcome in sorted(outcomes, key=lambda each: (each.sram_bytes, each.cycles)):
        if not points or outcome.cycles < points[-1].cycles:
            points.append(outcome)
    return points


def _fixed_cpu_cycles(problem: Problem) -> int:
    return sum(s.cycles for s in problem.stages if s.part.target == "cpu" and not s.divisible)
