"""What is known of a cascade before any address is: its stripes, blocks and slices of weights."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

from cascader.device.cycles import (
    TYPICAL_COMMAND_BYTES,
    Block,
    best_blocks,
    block_beside,
    command_cost,
    crowding,
)
from cascader.device.job import Dataflow
from cascader.device.pace import Pace, bus_share, head_start
from cascader.device.weights import SliceLayout, slice_layout
from cascader.lowering.boxes import boxes_of, channel_slices, largest_step, steps_of
from cascader.lowering.claims import Sharing
from cascader.operators.geometry import Shape
from cascader.program.steps import Encoding
from cascader.schedule.cascade import Cascade, Tiling
from cascader.schedule.interleaving import Interleaving
from cascader.schedule.overlap import Overlap, overlaps_of
from cascader.schedule.problem import Problem


class WeightSlice(NamedTuple):
    encoding: Encoding
    layout: SliceLayout


class StageWork(NamedTuple):
    """How one stage runs in its cascade."""

    stripe: Shape
    block: Block  # of a stage without a task, all its stripes together
    slices: dict[int, WeightSlice]  # of its weights, by first channel
    buffer_bytes: int  # for the largest of those, or for its constant operand
    load_cycles: float = 0  # of loading that fit beside one step
    smaller: Mapping[Shape, Block] = {}  # for the steps at the edges


class Directions(NamedTuple):
    """A cascade's interleaving, and the reverse one if that can also overlap in no larger rings."""

    asked: Interleaving
    overlaps: list[Overlap]
    reverse: Interleaving | None = None
    reverse_leads: tuple[int, ...] = ()

    def sharing(self, overlap: int, source: int) -> Sharing:
        if self.overlaps[overlap].in_place:
            return Sharing(source, in_place=True)
        own = self.overlaps[overlap].lead_bytes
        other = self.reverse_leads[overlap] if self.reverse else None
        return Sharing(source, other, own) if self.asked.upward else Sharing(source, own, other)


class Runs:
    """The schedules of one frontier have most cascades in common, so each is worked out once."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.buffer_ids = {storage: n for n, storage in enumerate(problem.storages.values())}
        self.boxes = cache(lambda interleaving: boxes_of(interleaving, self.buffer_ids))
        self.work = cache(self._work)
        self.interleaving = cache(self._grown)
        self._directions = cache(self._both_ways)

    def directions(self, cascade: Cascade) -> Directions | None:
        """None for a stage on the CPU."""
        return self._directions(cascade.first, cascade.last, cascade.tiling)

    def _grown(self, first: int, last: int, tiling: Tiling) -> Interleaving | None:
        """If the stages can run that way."""
        if first == last:
            return Interleaving(self.problem, last, tiling).extended()
        shorter = self.interleaving(first + 1, last, tiling)
        return shorter and shorter.extended()

    def _both_ways(self, first: int, last: int, tiling: Tiling) -> Directions | None:
        asked = self.interleaving(first, last, tiling)
        if asked is None:
            return None
        overlaps = overlaps_of(asked)
        if overlaps and not overlaps[0].in_place:
            reverse = self.interleaving(first, last, tiling._replace(upward=not tiling.upward))
            # Upwards is asked for only where it gains, which turning back must not undo.
            undoes = tiling.upward and reverse and reverse.stripes > asked.stripes
            if reverse and not undoes and _rings_fit(reverse, asked):
                leads = {each[:2]: each.lead_bytes for each in overlaps_of(reverse)}
                its = tuple(leads.get(each[:2], each.size) for each in overlaps)
                return Directions(asked, overlaps, reverse, its)
        return Directions(asked, overlaps)

    def _work(self, interleaving: Interleaving, index: int, buffered: bool) -> StageWork:
        device, stage = self.problem.device, self.problem.stages[index]
        stripe = largest_step(interleaving, index)
        if stage.task is None:
            cycles = interleaving.own_cycles(index)
            return StageWork(stripe, Block(stripe, Dataflow(), cycles, Pace(0, cycles)), {}, 0)
        job = stage.job(device, interleaving.layouts, buffered)
        shapes = [shape for shape, _ in steps_of(interleaving, index)]
        block, *_ = best_blocks(device, job, [stripe, *shapes])
        smaller = {
            each: block_beside(device, job, each, block) for each in shapes if each != stripe
        }
        slices = {}
        if stage.task.filter is not None:
            part = self.problem.graph.get_part_id(stage.part)
            for start, stop in channel_slices(stage.shape.depth, interleaving.tiling.depth):
                cut = (start, stop, block.shape.depth)
                traversal, micro_block, sparse, fast = block.dataflow
                layout = slice_layout(
                    device, stage.task.filter, stage.task.operation, *cut, block.dataflow
                )
                slices[start] = WeightSlice(
                    Encoding(part, *cut, traversal, micro_block, sparse, fast), layout
                )
        sizes = (
            [stage.constant.size] if stage.constant else [s.layout.size for s in slices.values()]
        )
        busy = (
            block.pace.external_cycles + command_cost(device, TYPICAL_COMMAND_BYTES)[0].bus_cycles
        )
        paced = block.cycles - head_start(block.pace, block.pace, 1)
        share = bus_share(paced, busy) / (1 - crowding(device, block.pace.sram_cycles / paced))
        return StageWork(stripe, block, slices, max(sizes, default=0), share, smaller)


def _rings_fit(inner: Interleaving, outer: Interleaving) -> bool:
    return inner.rings.keys() == outer.rings.keys() and inner.block.size <= outer.block.size
