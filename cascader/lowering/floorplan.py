"""A schedule at its addresses, which the engine keeps, and what it can be asked of one."""

from dataclasses import dataclass
from functools import cached_property
from threading import RLock
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from cascader.engine.calling import Handle, call
from cascader.lowering.host import Host
from cascader.operators.geometry import Shape
from cascader.program.steps import Holding
from cascader.schedule.cascade import Cascade, Schedule
from cascader.schedule.problem import Problem

if TYPE_CHECKING:
    from typing_extensions import TypeForm

_Result = TypeVar("_Result")


class Stripes(NamedTuple):
    """How one stage runs in its cascade."""

    shape: Shape  # that each of its steps fits in
    block: Shape | None  # None off the NPU
    holding: Holding  # of the tensor that it writes


class Slot(NamedTuple):
    cascade: Cascade
    stripes: list[Stripes]  # by stage; none for an operator that runs whole on the CPU
    maps: list[int]  # the buffers in SRAM that are alive during it


class Figures(NamedTuple):
    """What tells one program from another."""

    sram_bytes: int
    constant_bytes: int
    command_bytes: int
    encoded_weight_bytes: int  # without scales, and counting weights that Parts share once
    npu_cycles: int
    cpu_cycles: int


class Posed:
    """A problem that the engine holds. It remembers the cascades that it has worked out."""

    def __init__(self, problem: Problem, host: Host, effort: int = 1) -> None:
        self.problem, self.host, self._effort = problem, host, effort
        # While the host answers a question, another thread could find a search half done.
        self._lock = RLock()

    @cached_property
    def handle(self) -> Handle:
        return self.host.solver_for(self.problem, self._effort)

    def call(self, function: str, result: "TypeForm[_Result]", *arguments: object) -> _Result:
        with self._lock:
            return call(function, result, *arguments, host=self.host)

    def lay_out(self, schedule: Schedule, budget_bytes: int, forbidden: int = 0) -> "Floorplan":
        """Places the schedule within the budget, or else as low as it can."""
        given = self.handle, schedule, budget_bytes, forbidden
        return Floorplan(self, *self.call("lay_out", tuple[Handle, int], *given))


@dataclass(frozen=True, eq=False)
class Floorplan:
    posed: Posed
    handle: Handle
    sram_bytes: int

    @property
    def problem(self) -> Problem:
        return self.posed.problem

    @cached_property
    def slots(self) -> list[Slot]:
        return self.posed.call("slots", list[Slot], self.handle)

    def figures(self, budget_bytes: int) -> Figures:
        """Of the program that `lower` gives, without making its steps."""
        return self.posed.call("figures", Figures, self.handle, budget_bytes)
