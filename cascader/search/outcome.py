"""A schedule as real steps at real addresses, timed. Only these reach a user."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.lowering.floorplan import Figures, Floorplan
from cascader.lowering.lower import lower, outline
from cascader.program.steps import Program
from cascader.program.timeline import Timeline, time_program

WORTHWHILE_GAIN = 0.001  # of the cycles; a plan that gains less is not worth its SRAM


@dataclass(frozen=True, eq=False)
class Outcome:
    """The engine has timed its steps. Few outcomes are chosen, so Python gets them when it asks."""

    floorplan: Floorplan
    device: Device
    figures: Figures
    make_program: Callable[[], Program]
    make_outline: Callable[[], Program]  # which is quicker, and may lack most steps

    @property
    def sram_bytes(self) -> int:
        return self.figures.sram_bytes

    @property
    def flash_bytes(self) -> int:
        return self.figures.constant_bytes + self.figures.command_bytes

    @property
    def all_cycles(self) -> int:
        return self.figures.npu_cycles + self.figures.cpu_cycles

    @cached_property
    def cycles(self) -> int:
        """Of the NPU, and of the Parts off it whose time depends on their stripes."""
        return self.all_cycles - self.floorplan.problem.fixed_cpu_cycles

    @cached_property
    def program(self) -> Program:
        return self.make_program()

    @cached_property
    def timeline(self) -> Timeline:
        return time_program(self.program, self.device)


def timed(floorplan: Floorplan, budget_bytes: int) -> Outcome:
    figures, device = floorplan.figures(budget_bytes), floorplan.problem.device
    makers = (partial(each, floorplan, budget_bytes) for each in (lower, outline))
    return Outcome(floorplan, device, figures, *makers)


def with_program(outcome: Outcome, program: Program, device: Device) -> Outcome:
    """For another program of the same schedule."""
    timeline = time_program(program, device)
    figures = outcome.figures._replace(
        sram_bytes=program.extent_bytes(Memory.SRAM),
        constant_bytes=program.extent_bytes(Memory.FLASH),
        command_bytes=int(timeline.command_bytes.sum()),
        npu_cycles=timeline.cycles,
        cpu_cycles=timeline.cpu_cycles,
    )
    return Outcome(outcome.floorplan, device, figures, lambda: program, lambda: program)


def pareto(outcomes: Iterable[Outcome]) -> list[Outcome]:
    points: list[Outcome] = []
    for outcome in sorted(outcomes, key=lambda each: (each.sram_bytes, each.cycles)):
        if not points or outcome.cycles < points[-1].cycles:
            points.append(outcome)
    return points
