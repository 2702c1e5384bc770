"""From a model and a device to a plan."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from msgspec.structs import replace

from cascader.backends.proven import objection_to, unproven_steps
from cascader.commands.provisions import Provisioner
from cascader.containers.tflite.pitfalls import as_runtime_needs, check_runtime
from cascader.containers.usual import usual_container
from cascader.device.config import EthosuDeviceConfig, as_device
from cascader.device.description import Device
from cascader.errors import InputError, LimitError
from cascader.files import StrPath
from cascader.frontends.front_end import FrontEnd
from cascader.frontends.loader import format_of, front_end_of
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import CpuPart
from cascader.graph.rows import with_streams
from cascader.judgement import needed_sram_bytes
from cascader.limits import Limits
from cascader.options import MOST_EFFORT, Goal, ReadOptions, SearchOptions
from cascader.program.graph_record import GraphRecord
from cascader.program.plan_file import (
    FORMAT,
    VERSION,
    FrontierPoint,
    ModelEntry,
    Plan,
    Point,
    Summary,
)
from cascader.program.steps import Program
from cascader.records.writing import record_of
from cascader.search import bounds, explanations
from cascader.search.describe import Describer, rough_summary, summary_of, tensor_entries
from cascader.search.explanations import Alternative
from cascader.search.frontier import Frontier, Outcome
from cascader.search.ladder import Beside
from cascader.search.offers import Offer, offer_within, offers_of, taken
from cascader.search.residency import Gain, ResidentFrontier, obstacle_to_residents
from cascader.spelling import look_up

if TYPE_CHECKING:
    from cascader.frontends.te.graph import TEGraph

_DEFAULT_READ, _DEFAULT_SEARCH = ReadOptions(), SearchOptions()
BALANCED_MARGIN = 0.05


def goal_named(name: str) -> Goal:
    """In any case, since Vela's are "Performance" and "Size"."""
    return cast(Goal, look_up("goal", name, get_args(Goal)))


class Planner:
    """Gives the plan for any budget, and keeps what it has found for the next."""

    def __init__(
        self,
        model: "StrPath | TEGraph | CascaderGraph",
        device: StrPath | Device | EthosuDeviceConfig,
        read: ReadOptions = _DEFAULT_READ,
        search: SearchOptions = _DEFAULT_SEARCH,
        *,
        container: str | None = None,
        curve: bool = True,
    ) -> None:
        """Plans state what `container` needs; by default, that which the model usually goes into.

        Without `curve`, plans are the same but come sooner, and list no frontier.
        """
        if not 1 <= search.effort <= MOST_EFFORT:
            raise InputError(f"The effort is from 1 to {MOST_EFFORT}, not {search.effort}.")
        if read.allow_unproven or search.allow_unproven:  # either stands for both
            read, search = replace(read, allow_unproven=True), replace(search, allow_unproven=True)
        if "dead-channels" in search.without:  # the one technique that is a rewrite
            read = read.without_rewrite("dead-channels")
        self.device = as_device(device)
        self.search = search = as_runtime_needs(self.device, search)
        check_runtime(self.device, search)
        self._path = model if isinstance(model, str | os.PathLike) else None
        self.container = container or ("c" if search.flags_for_c else usual_container(self._path))
        read = replace(as_compiled(self._path, read), for_generated_c=self.container == "c")
        self._provisioner = Provisioner(self._path, self.device, read, self.container)
        self._models = dict(_graphs_of(model, self.device, read, search))
        self.graph, *leaner = self._models  # the fastest; a small plan may have another
        if self.container == "raw" and any(isinstance(p, CpuPart) for p in self.graph.part_order):
            self._provisioner.check(self.graph)  # nothing would run that Part, so no plan fits
        self._frontier = Frontier(self.graph, self.device, search, leaner)
        if search.resident_weights and not obstacle_to_residents(self.device):
            self._frontier = ResidentFrontier(self._frontier)
        self._curve = curve
        self._point, self._sketch = cache(self._point_of_outcome), cache(self._sketch_of)
        self._plans: dict[FrontierPoint, tuple[Plan, Outcome]] = {}

    @cached_property
    def frontier(self) -> tuple[FrontierPoint, ...]:
        return tuple(map(self._point, self._frontier.points))

    @cached_property
    def paying_points(self) -> tuple[FrontierPoint, ...]:
        """Less those that spend more SRAM beside the plan, as on commands, than they save in it."""
        totals = [point.total_sram_bytes for point in self.frontier]
        return tuple(
            point
            for index, point in enumerate(self.frontier)
            if all(point.total_sram_bytes < total for total in totals[index + 1 :])
        )

    def plan_at(self, point: FrontierPoint) -> Plan:
        if known := self._plans.get(_point_of(point)):
            return known[0]
        return self._plan(self._frontier.points[self.frontier.index(point)])

    def choose(self, sram_bytes: int | None = None, optimise: Goal = "performance") -> Plan:
        """The budget is for the plan's own `sram_bytes`; `choose_within` counts all the rest.

        Without `sram_bytes`, it is the device's own, if it has one.
        """
        optimise = goal_named(optimise)
        budget = self.device.sram_bytes if sram_bytes is None else sram_bytes
        if optimise == "size":
            fits = budget is None or self._frontier.smallest.sram_bytes <= budget
            outcome = self._frontier.smallest if fits else None
        else:
            outcome = self._frontier.fitting(budget)
        if outcome is None:
            least = self._frontier.smallest.sram_bytes
            raise LimitError(f"No plan fits in {budget:,} bytes of SRAM. The least is {least:,}.")
        plan = self._plan(outcome)
        return next(self.nearly_as_good(plan)) if optimise == "balanced" else plan

    def fits(self, sram_bytes: int) -> bool:
        return self._frontier.fitting(sram_bytes) is not None

    def smallest(self) -> Plan:
        """In its own `sram_bytes`, whatever the device's budget."""
        return self._plan(self._frontier.smallest)

    def fastest_within(self, limits: Limits, limit_bytes: int | None) -> Plan | None:
        """The fastest plan for which `limit_bytes` is enough, with all that lies beside it."""

        def beside_bytes(outcome: Outcome) -> int:
            return needed_sram_bytes(limits, self.device, self._point(outcome)) - outcome.sram_bytes

        beside = Beside(beside_bytes, limits.reserved_sram_bytes(self.device))
        outcome = self._frontier.fitting(limit_bytes, beside)
        return self._plan(outcome) if outcome else None

    def for_flash_limit(self, plan: Plan, limit_bytes: int | None) -> Plan:
        """With the size of its file, if the limit is near enough for that to matter."""
        _, outcome = self._plans[_point_of(plan.summary)]
        plan = self._provisioner.for_flash_limit(plan, _graph_of_outcome(outcome), limit_bytes)
        self._plans[_point_of(plan.summary)] = plan, outcome
        return plan

    def nearly_as_good(self, plan: Plan) -> Iterator[Plan]:
        """The smaller plans of the frontier within 5% of its time and flash, and last itself."""
        own = plan.summary
        for outcome in self._frontier.points:
            as_fast = outcome.all_cycles <= (own.cycles + own.cpu_cycles) * (1 + BALANCED_MARGIN)
            as_compact = outcome.flash_bytes <= own.flash_bytes * (1 + BALANCED_MARGIN)
            if outcome.sram_bytes < own.sram_bytes and as_fast and as_compact:
                yield self._plan(outcome)
        yield plan

    def in_less_flash(self, sram_bytes: int | None) -> Iterator[Plan]:
        """Ever slower plans within a budget, with ever fewer commands."""
        return map(self._plan, self._frontier.in_less_flash(sram_bytes))

    def offers(self) -> list[Offer]:
        """Every schedule of the frontier, with what each constant would gain it as a resident."""
        return offers_of(self._frontier)

    def offer_within(self, sram_bytes: int) -> Offer | None:
        return offer_within(self._frontier, sram_bytes)

    def take(self, offer: Offer, residents: Collection[Gain] = ()) -> Plan:
        return self._plan(taken(self._frontier, offer, residents))

    def graph_of(self, plan: Plan) -> CascaderGraph:
        """The graph of one of its plans."""
        return next(
            graph
            for graph, reading in self._models.items()
            if reading.entry.options.leanness == plan.model.options.leanness
        )

    def alternatives(self, plan: Plan, part_id: int) -> list[Alternative]:
        """Other ways to run the cascade that a Part has in `plan`, which `choose` gave."""
        _, outcome = self._plans[_point_of(plan.summary)]
        problem = outcome.floorplan.problem
        part = problem.graph.part_order[part_id]
        if part.in_line:
            return []
        index = problem.arrangement.order.index(part)
        return explanations.alternatives(outcome.floorplan, index)

    def _plan(self, outcome: Outcome) -> Plan:
        sketch = self._sketch(outcome)
        if (key := _point_of(sketch.summary)) not in self._plans:
            self._plans[key] = self._described(sketch, outcome), outcome
        return self._plans[key][0]

    def _point_of_outcome(self, outcome: Outcome) -> FrontierPoint:
        if self._provisioner.needs_every_step or self.search.max_call_seconds is not None:
            return self._sketch(outcome).point
        program = outcome.make_outline()
        return self._provided(outcome, rough_summary(outcome, program), program).point

    def _sketch_of(self, outcome: Outcome) -> Plan:
        """A plan's steps and totals, without the lists that explain them."""
        return self._provided(outcome, summary_of(outcome), outcome.program)

    def _provided(self, outcome: Outcome, summary: Summary, program: Program) -> Plan:
        graph = _graph_of_outcome(outcome)
        plan = Plan(
            format=FORMAT,
            version=VERSION,
            model=self._models[graph].entry,
            device=self.device,
            search=self.search,
            summary=summary,
            lower_bound=Point(0, 0),
            frontier=(),
            tensors=(),
            parts=(),
            cascades=(),
            buffers=program.buffers,
            steps=program.steps,
        )
        if plan.most_call_cycles is not None:
            from cascader.commands.bounded_calls import in_shorter_calls

            plan = in_shorter_calls(plan, graph, plan.most_call_cycles) or plan
        return self._provisioner.with_needs(plan, graph)

    def _frontier_with(self, own: FrontierPoint) -> tuple[FrontierPoint, ...]:
        """A plan that was asked for has had a longer search, and so may lie beyond an end."""
        first, *_, last = self.paying_points * 2
        is_smaller = (own.total_sram_bytes, own.cycles) < (first.total_sram_bytes, first.cycles)
        if not (is_smaller or own.cycles + own.cpu_cycles < last.cycles + last.cpu_cycles):
            return self.paying_points
        others = (
            point
            for point in self.paying_points
            if point.total_sram_bytes < own.total_sram_bytes
            or point.cycles + point.cpu_cycles < own.cycles + own.cpu_cycles
        )
        return tuple(sorted([*others, own], key=lambda point: point.total_sram_bytes))

    def _lower_bound(self, outcome: Outcome) -> Point:
        outcomes = [outcome, *(self._frontier.points if self._curve else ())]
        weight_bytes = min(each.figures.encoded_weight_bytes for each in outcomes)
        is_resident = isinstance(self._frontier, ResidentFrontier)  # no weight need be loaded
        return bounds.with_loading(self._bound, self.device, 0 if is_resident else weight_bytes)

    @cached_property
    def _bound(self) -> Point:
        return bounds.lower_bound(self._frontier.problems)

    def _described(self, sketch: Plan, outcome: Outcome) -> Plan:
        problem = outcome.floorplan.problem
        describer = Describer(outcome)
        plan = replace(
            sketch,
            lower_bound=self._lower_bound(outcome),
            frontier=self._frontier_with(sketch.point) if self._curve else (),
            tensors=tensor_entries(problem.graph),
            parts=describer.parts(),
            cascades=describer.cascades(),
            graph=self._models[problem.graph].record,
        )
        if plan.steps is not outcome.program.steps:  # it has been cut into shorter calls
            from cascader.commands.bounded_calls import with_parts_retimed

            plan = with_parts_retimed(plan)
        return _with_unproven_named(plan)


def as_compiled(model: StrPath | None, read: ReadOptions) -> ReadOptions:
    """What the NPU would only approximate is left to the CPU, where the model's runtime has one."""
    has_cpu = model is not None and format_of(model) == ".tflite"
    return replace(read, exact_only=True) if has_cpu else read


def _graph_of_outcome(outcome: Outcome) -> CascaderGraph:
    return outcome.floorplan.problem.graph


def _point_of(own: Summary | FrontierPoint) -> FrontierPoint:
    """What tells one plan of a search from another."""
    return FrontierPoint(own.sram_bytes, own.cycles, own.flash_bytes, own.cpu_cycles)


def unproven_note(combinations: Iterable[str]) -> str:
    return (
        "--allow-unproven admitted what Arm's compilers never emit, which may fail on a board: "
        f"{'; '.join(combinations)}."
    )


def _with_unproven_named(plan: Plan) -> Plan:
    """The rules and the search keep inside the set, but a graph made by hand need not."""
    found = unproven_steps(plan.device.npu, plan.steps)
    for combination, (position, *_) in found.items():
        if plan.must_be_proven or combination in plan.device.npu.wrong_combinations:
            part = next(each for each in plan.parts if each.id == plan.steps[position].part)
            reason = objection_to(plan.device.npu, combination)
            raise InputError(f"Part {part.name} ({part.op}) cannot run: {reason}.")
    if not (found and plan.search.allow_unproven):
        return plan
    model = replace(plan.model, notes=(unproven_note(found), *plan.model.notes))
    return replace(plan, model=model, unproven=tuple(found))


class _PlannedGraph:
    """One graph of the model, and what its plans say of it."""

    def __init__(self, front_end: FrontEnd, asked: ReadOptions, search: SearchOptions) -> None:
        self._front_end, self._search = front_end, search
        self.graph = with_streams(front_end.graph, search, front_end.device)
        entry = _model_entry(front_end.model, self.graph, asked)
        self.entry = replace(entry, dropped=front_end.graph.dropped)

    @cached_property
    def record(self) -> GraphRecord:
        own = self._front_end
        valued = with_streams(own.valued, self._search, own.device)
        return record_of(self.graph, valued, own.constants)


def _graphs_of(
    model: "StrPath | TEGraph | CascaderGraph",
    device: Device,
    read: ReadOptions,
    search: SearchOptions,
) -> Iterator[tuple[CascaderGraph, _PlannedGraph]]:
    """The fastest graph, and then those that trade cycles for SRAM."""
    leanness: int | None = 0
    needed = read
    while leanness is not None:
        front_end = front_end_of(model, device, replace(needed, leanness=leanness))
        source = _PlannedGraph(front_end, replace(read, leanness=leanness), search)
        yield source.graph, source
        if not front_end.graph.dropped:  # nor would a leaner graph, and the proof takes time
            needed = read.without_rewrite("dead-channels")
        leanness = None if front_end.graph is model else front_end.graph.leaner


def _model_entry(model: object, graph: CascaderGraph, read: ReadOptions) -> ModelEntry:
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    return ModelEntry(
        name=path.name if path else "graph",
        sha256=_sha256(path) if path else None,
        options=read,
        inputs=tuple(map(graph.get_tensor_id, graph.input_tensors)),
        outputs=tuple(map(graph.get_tensor_id, graph.output_tensors)),
        notes=graph.notes,
        constants_sha256=_sha256(Path(read.constants)) if read.constants else None,
    )


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
