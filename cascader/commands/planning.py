"""From a model and a device to a plan."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast, get_args

from msgspec.structs import replace

from cascader.backends.proven import objection_to, unproven_steps
from cascader.commands.firmware_plans import for_generated_c
from cascader.containers.tflite.pitfalls import check_runtime
from cascader.containers.usual import with_usual_needs
from cascader.device.config import EthosuDeviceConfig, as_device
from cascader.device.description import Device
from cascader.errors import InputError, LimitError
from cascader.files import StrPath
from cascader.frontends.loader import load_graph
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.rows import with_streams
from cascader.names import shorten
from cascader.options import MOST_EFFORT, ReadOptions, SearchOptions
from cascader.options import Goal as Goal
from cascader.program.plan_file import FORMAT, VERSION, FrontierPoint, ModelEntry, Plan, Point
from cascader.search import bounds, explanations
from cascader.search.describe import Describer, summary_of, tensor_entries
from cascader.search.explanations import Alternative
from cascader.search.frontier import Frontier, Outcome
from cascader.search.offers import Offer, offer_within, offers_of, taken
from cascader.search.residency import Gain, ResidentFrontier, obstacle_to_residents
from cascader.spelling import look_up

if TYPE_CHECKING:
    from cascader.frontends.te.graph import TEGraph

_DEFAULT_READ, _DEFAULT_SEARCH = ReadOptions(), SearchOptions()
BALANCED_MARGIN = 0.05
_NAMED_AT_PEAK, _NAME_COLUMNS = 6, 70


def goal_named(name: str) -> Goal:
    """In any case, since Vela's are "Performance" and "Size"."""
    return cast(Goal, look_up("goal", name, get_args(Goal)))


class Planner:
    """Searches once, and then gives the plan for any budget."""

    def __init__(
        self,
        model: "StrPath | TEGraph | CascaderGraph",
        device: StrPath | Device | EthosuDeviceConfig,
        read: ReadOptions = _DEFAULT_READ,
        search: SearchOptions = _DEFAULT_SEARCH,
        *,
        smallest_only: bool = False,
    ) -> None:
        """With `smallest_only` it is quicker, and the frontier has just its first point."""
        if not 1 <= search.effort <= MOST_EFFORT:
            raise InputError(f"The effort is from 1 to {MOST_EFFORT}, not {search.effort}.")
        if read.allow_unproven or search.allow_unproven:  # either stands for both
            read, search = replace(read, allow_unproven=True), replace(search, allow_unproven=True)
        self.device, self.search = as_device(device), search
        check_runtime(self.device, search)
        self._path = model if isinstance(model, str | os.PathLike) else None
        self._models = dict(_graphs_of(model, self.device, read, search))
        self.graph, *leaner = self._models  # the fastest; a small plan may have another
        self._frontier = Frontier(self.graph, self.device, search, leaner, smallest_only)
        if search.resident_weights and not smallest_only and not obstacle_to_residents(self.device):
            self._frontier = ResidentFrontier(self._frontier)
        self.frontier = tuple(map(_point_of, self._frontier.points))
        self._plans: dict[FrontierPoint, tuple[Plan, Outcome]] = {}

    def choose(self, sram_bytes: int | None = None, optimise: Goal = "performance") -> Plan:
        """Without `sram_bytes`, the budget is the device's own, if it has one."""
        optimise = goal_named(optimise)
        budget = self.device.sram_bytes if sram_bytes is None else sram_bytes
        smallest, fastest = self._frontier.points[0], self._frontier.points[-1]
        if budget is not None and budget < smallest.sram_bytes:
            raise LimitError(_does_not_fit(self._plan(smallest), budget))
        if optimise == "size":
            return self._plan(smallest)
        plan = self._plan(fastest if budget is None else self._frontier.within(budget))
        return next(self.nearly_as_good(plan)) if optimise == "balanced" else plan

    def nearly_as_good(self, plan: Plan) -> Iterator[Plan]:
        """The smaller plans of the frontier within 5% of its time and flash, and last itself."""
        own = plan.summary
        for outcome in self._frontier.points:
            cycles = outcome.timeline.cycles + outcome.timeline.cpu_cycles
            as_fast = cycles <= (own.cycles + own.cpu_cycles) * (1 + BALANCED_MARGIN)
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
            for graph, entry in self._models.items()
            if entry.options.leanness == plan.model.options.leanness
        )

    def alternatives(self, plan: Plan, part_id: int) -> list[Alternative]:
        """Other ways to run the cascade that a Part has in `plan`, which `choose` gave."""
        _, outcome = self._plans[plan.point]
        floorplan = outcome.lowered.floorplan
        problem = floorplan.runs.problem
        part = problem.graph.part_order[part_id]
        if part.in_line:
            return []
        index = problem.arrangement.order.index(part)
        return explanations.alternatives(self._frontier.candidates[problem], floorplan, index)

    def _plan(self, outcome: Outcome) -> Plan:
        point = _point_of(outcome)
        if point not in self._plans:
            graph = outcome.lowered.floorplan.runs.problem.graph
            plan = self._describe(outcome)
            if self.search.flags_for_c:
                plan = for_generated_c(plan, graph)
            else:
                plan = with_usual_needs(plan, graph, self._path)
            self._plans[point] = plan, outcome
        return self._plans[point][0]

    @cached_property
    def _lower_bound(self) -> Point:
        lowered = [point.lowered for point in self._frontier.points]
        problems = (each.floorplan.runs.problem for each in lowered)
        if isinstance(self._frontier, ResidentFrontier):  # no weight need be loaded at all
            return bounds.lower_bound(problems, 0)
        return bounds.lower_bound(problems, min(each.encoded_weight_bytes for each in lowered))

    def _describe(self, outcome: Outcome) -> Plan:
        problem = outcome.lowered.floorplan.runs.problem
        describer = Describer(outcome, self._frontier.candidates[problem])
        plan = Plan(
            format=FORMAT,
            version=VERSION,
            model=self._models[problem.graph],
            device=self.device,
            search=self.search,
            summary=summary_of(outcome),
            lower_bound=self._lower_bound,
            frontier=self.frontier,
            tensors=tensor_entries(problem.graph),
            parts=describer.parts(),
            cascades=describer.cascades(),
            buffers=outcome.lowered.program.buffers,
            steps=outcome.lowered.program.steps,
        )
        return _with_unproven_named(plan)


def _point_of(outcome: Outcome) -> FrontierPoint:
    timeline = outcome.timeline
    return FrontierPoint(
        outcome.sram_bytes, timeline.cycles, outcome.flash_bytes, timeline.cpu_cycles
    )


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


def _graphs_of(
    model: "StrPath | TEGraph | CascaderGraph",
    device: Device,
    read: ReadOptions,
    search: SearchOptions,
) -> Iterator[tuple[CascaderGraph, ModelEntry]]:
    """The fastest graph, and then those that trade cycles for SRAM."""
    leanness: int | None = 0
    while leanness is not None:
        read = replace(read, leanness=leanness)
        graph = _graph_of(model, device, read)
        planned = with_streams(graph, search, device)
        yield planned, _model_entry(model, planned, read)
        leanness = None if graph is model else graph.leaner


def _graph_of(
    model: "StrPath | TEGraph | CascaderGraph", device: Device, read: ReadOptions
) -> CascaderGraph:
    if isinstance(model, CascaderGraph):
        return model
    if isinstance(model, str | os.PathLike):
        return load_graph(model, device, read)
    from cascader.frontends.te.graph import create_cascader_graph

    return create_cascader_graph(model, {}, device, read)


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


def _does_not_fit(smallest: Plan, budget_bytes: int) -> str:
    peak = max(smallest.cascades, key=lambda cascade: cascade.sram_bytes, default=None)
    buffers = [smallest.buffers[number] for number in peak.buffers] if peak else []
    buffers.sort(key=lambda buffer: -buffer.size)
    named = [
        (buffer, smallest.tensors[buffer.tensor].name)
        for buffer in buffers[:_NAMED_AT_PEAK]
        if buffer.tensor is not None
    ]
    short = shorten((name for _, name in named), _NAME_COLUMNS)
    lines = [f"  {each.size:>11,} bytes  '{short[name]}' ({each.mode})" for each, name in named]
    if rest := buffers[_NAMED_AT_PEAK:]:
        lines.append(f"  {sum(buffer.size for buffer in rest):>11,} bytes  in {len(rest)} more")
    if peak and peak.overlap_bytes:
        lines.append(f"  {-peak.overlap_bytes:>11,} bytes  written over dead rows")
    least = smallest.summary.sram_bytes
    return "\n".join(
        [
            f"No plan fits in {budget_bytes:,} bytes of SRAM. The least that works is {least:,}"
            f" bytes (--sram {least}). At its peak it holds:",
            *lines,
        ]
    )
