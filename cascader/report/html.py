"""One offline page with every plan of the frontier.

Python reduces each plan to its overview and a few tables of numbers, and `templates/page.js` draws
them. Every step is there to zoom in on, but stripes repeat, so compressed they take little room.
"""

import base64
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from markupsafe import Markup

from cascader.commands.choosing import nearest_plan, plan_at
from cascader.commands.planning import Planner
from cascader.containers.usual import usual_container
from cascader.judgement import judge, needed_sram_bytes
from cascader.names import printable, shorten
from cascader.program.plan_file import PartEntry, Plan, Point
from cascader.program.step_costs import Bound
from cascader.program.steps import COMMANDS_BUFFER, Buffer, DmaStep
from cascader.program.timeline import Timeline, time_program
from cascader.report.activity import Activity, cascade_activity, step_activity
from cascader.report.frontier_svg import render_frontier_svg
from cascader.report.occupancy import lifetimes
from cascader.report.overview import Overview, overview_of, tensor_names
from cascader.report.plan_tables import cpu_groups
from cascader.report.request import Request
from cascader.report.templating import fill
from cascader.report.verdict import latency_seconds, verdict_on
from cascader.report.what_if import search_for_advice
from cascader.report.wording import dims, duration, id_ranges, size, weights_place
from cascader.version import __version__

_NAME_WIDTH = 44
_FRONTIER_WIDTHS = {"narrow": 320, "medium": 460, "wide": 620}  # so that no label is shrunk
_BOUND_COLOURS = {
    Bound.MACS: "blue",
    Bound.OUTPUT: "sky",
    Bound.DECODER: "violet",
    Bound.SRAM: "teal",
    Bound.FLASH: "amber",
    Bound.DRAM: "amber",
    Bound.DMA: "orange",
    Bound.COMMANDS: "olive",
    Bound.OVERHEAD: "grey",
    Bound.CPU: "red",
}
_AS_IS = Request()
_Row = list[int]


class _Words(dict[str, int]):
    """Numbers each distinct text, so that the page holds it once however many plans use it."""

    def __missing__(self, text: str) -> int:
        self[text] = len(self)
        return self[text]

    def of(self, *texts: str | None) -> _Row:
        return [self[text or ""] for text in texts]


def render_html(planner: Planner, plan: Plan, request: Request = _AS_IS) -> str:
    """The page, which opens at `plan`, the answer to `request`."""
    usual = "c" if plan.search.flags_for_c else usual_container(request.model)
    request = request._replace(container=None if planner.container == usual else planner.container)
    others = (plan_at(planner, request.limits, point) for point in planner.paying_points)
    by_point = {each.point: (each, request.just_for(each)) for each in others}
    # It lies between the frontier's points, as a rule.
    fastest = nearest_plan(planner, request.limits, "performance")
    by_point[fastest.point] = fastest, request._replace(goal="performance")
    by_point[plan.point] = plan, request
    points = sorted(by_point, key=lambda point: (point.total_sram_bytes, -point.cycles))
    words, graphs, plans = _Words(), [], []
    for each, asked in map(by_point.__getitem__, points):
        # Advice is to be added to the plan's own command, but the verdict is on the user's limits.
        overview = overview_of(each, asked, search_for_advice(planner, each, request))
        overview = overview._replace(verdict=verdict_on(each, request.limits))
        tabulator = _Tabulator(each, overview, words)
        if (graph := tabulator.graph()) not in graphs:  # a smaller plan may have other Parts
            graphs.append(graph)
        command = words[asked.command(each)]
        plans.append({**tabulator.tables(), "graph": graphs.index(graph), "command": command})
    is_limited = fastest.point != points[-1] and judge(fastest, request.limits).fits
    data = {
        "plans": plans,
        "asked": points.index(plan.point),
        "fastest": points.index(fastest.point) if is_limited else None,
        "graphs": graphs,
        "words": list(map(printable, words)),
        "boundColours": _BOUND_COLOURS,
        "clockHz": plan.device.clock_hz,
    }
    budget = request.limits.sram_limit(plan.device)
    # Each at the least --sram that admits it, so that the budget's line parts those that miss.
    dots = [Point(needed_sram_bytes(request.limits, plan.device, p), p.cycles) for p in points]
    return fill(
        "page.html",
        model=printable(plan.model.name),
        device=printable(plan.device.board or plan.device.name),
        frontiers={  # their template escapes them
            name: Markup(render_frontier_svg(dots, plan.device, width=width, budget_bytes=budget))
            for name, width in _FRONTIER_WIDTHS.items()
        },
        version=__version__,
        data=data,
    )


def _packed(rows: Sequence[Sequence[int]]) -> str:
    """Column by column, as doubles, compressed."""
    columns = np.array(rows, "<f8").T.tobytes()
    return base64.b64encode(zlib.compress(columns, 9)).decode()


class _Tabulator:
    """The columns of each kind of row are named in `page.js`. A text is its number in `words`."""

    def __init__(self, plan: Plan, overview: Overview, words: _Words) -> None:
        self._plan, self._overview, self._words = plan, overview, words
        self._timeline: Timeline = time_program(plan.program, plan.device)
        self._tensor_names = tensor_names(plan)
        held = (t.id for t in plan.tensors if not t.is_constant and t.view_of is None)
        names = [*(part.name for part in plan.parts), *map(self._tensor_names.__getitem__, held)]
        self._short = shorten(names, _NAME_WIDTH)
        # Buffers come and go between kernels, so the page always shows the plan's own live set.
        is_dma = np.array([isinstance(step, DmaStep) for step in plan.steps], np.bool_)
        ends = np.maximum.accumulate(np.where(is_dma, 0, self._timeline.end))
        self._edges: list[int] = [0, *ends.tolist()]

    def graph(self) -> dict[int, dict[str, Any]]:
        """What is the same for a Part in every plan that has it."""
        plan = self._plan
        producers: dict[int, list[int]] = {}
        for part in plan.parts:
            for tensor in part.outputs:
                producers.setdefault(tensor, []).append(part.id)

        def describe(part: PartEntry) -> dict[str, Any]:
            outputs = [plan.tensors[tensor] for tensor in part.outputs]
            return {
                "name": self._short[part.name],
                "fullName": printable(part.name[:500]),
                "op": printable(part.op),
                "target": part.target,
                "reason": printable(part.reason or ""),
                "output": ", ".join(f"{dims(tensor.shape)} {tensor.dtype}" for tensor in outputs),
                "after": sorted({p for tensor in part.inputs for p in producers.get(tensor, ())}),
            }

        return {part.id: describe(part) for part in plan.parts}

    def tables(self) -> dict[str, Any]:
        plan, overview, of = self._plan, self._overview, self._words.of
        summary, verdict = plan.summary, overview.verdict
        lanes = step_activity(plan, self._timeline)
        return {
            "label": f"{size(summary.total_sram_bytes)} · {duration(latency_seconds(plan))}",
            "sramBytes": summary.sram_bytes,
            "cycles": max(1, int(self._timeline.end.max(initial=0))),
            "tone": verdict.tone,
            "headline": self._words[verdict.headline],
            "warnings": of(*verdict.warnings),
            "figures": [of(*row) for row in verdict.figures],
            "faults": of(*verdict.faults),
            "remarks": of(*verdict.remarks),
            "advice": of(*overview.advice),
            "assumptions": of(*overview.assumptions),
            "peakPlace": self._words[overview.peak_place],
            "peakTime": self._peak_time(),
            "shares": [
                [share.size_bytes, *of(share.holds, self._short.get(share.name))]
                for share in overview.shares
            ],
            "parts": list(map(self._part, plan.parts)),
            "onCpu": [
                [group.parts[0], group.cycles, *of(id_ranges(group.parts), group.op, group.reason)]
                for group in cpu_groups(plan)
            ],
            "cascades": list(self._cascades()),
            "buffers": _packed(self._buffers()),
            "lanes": {lane: _packed(self._steps(steps)) for lane, steps in lanes.items() if steps},
        }

    def _peak_time(self) -> float:
        """The middle of the peak's step, or for a transfer that of the kernel after it."""
        start = self._edges[self._overview.peak.step]
        return (start + next((edge for edge in self._edges if edge > start), start)) / 2

    def _part(self, part: PartEntry) -> _Row:
        weights = weights_place(part.weights)
        texts = (dims(part.stripe), dims(part.block), part.mode, weights, part.bound)
        figures = [part.id, part.cycles, part.macs, sum(part.read_bytes), part.write_bytes]
        return figures + self._words.of(*texts)

    def _cascades(self) -> Iterator[_Row]:
        places = {part.id: place for place, part in enumerate(self._plan.parts)}
        for number, start, end in cascade_activity(self._plan, self._timeline):
            cascade = self._plan.cascades[number]
            if len(cascade.parts) > 1:
                own = [places[part] for part in cascade.parts]
                texts = self._words.of(id_ranges(cascade.parts), cascade.mode, cascade.ends_because)
                yield [min(own), max(own), start, end, cascade.sram_bytes, cascade.cycles, *texts]

    def _buffers(self) -> list[_Row]:
        """Each with its row in the table of the peak, if it has one."""
        plan, shares = self._plan, self._overview.shares
        in_peak = {buffer: row for row, share in enumerate(shares) for buffer in share.buffers}
        owners = {tensor: part for part in reversed(plan.parts) for tensor in part.inputs}
        owners |= {tensor: part for part in plan.parts for tensor in part.outputs}
        rows = []
        for buffer, first, last in lifetimes(plan) if plan.steps else ():
            owner = None if buffer.tensor is None else owners.get(buffer.tensor)
            texts = self._words.of(
                self._name(buffer, owner), self._kind(buffer), dims(buffer.shape)
            )
            place = [self._edges[first], self._edges[last + 1], buffer.offset, buffer.size]
            rows.append([*place, owner.id if owner else -1, in_peak.get(buffer.id, -1), *texts])
        return rows

    def _name(self, buffer: Buffer, owner: PartEntry | None) -> str:
        """Weights go by the name of the Part that reads them."""
        if buffer.tensor is not None and not self._plan.tensors[buffer.tensor].is_constant:
            return self._short[self._tensor_names[buffer.tensor]]
        if buffer.copy_of == COMMANDS_BUFFER:
            return "commands"
        return self._short[owner.name] if owner else "weights"

    def _kind(self, buffer: Buffer) -> str:
        model = self._plan.model
        if buffer.copy_of is not None:
            return "resident"
        if buffer.tensor is None or self._plan.tensors[buffer.tensor].is_constant:
            return "weights"
        return (
            "input or output" if buffer.tensor in (*model.inputs, *model.outputs) else buffer.mode
        )

    def _steps(self, steps: Sequence[Activity]) -> list[_Row]:
        """Times count from the end of the step before, so that equal stripes give equal rows."""
        rows, free = [], 0
        for number, start, end in steps:
            part, bound = self._plan.steps[number].part, self._words[self._timeline.bound[number]]
            rows.append([start - free, end - start, -1 if part is None else part, bound])
            free = end
        return rows
