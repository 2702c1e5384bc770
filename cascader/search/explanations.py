"""Why a cascade ends where it does, and what else the search could have done with its Parts."""

from itertools import product
from typing import Literal, NamedTuple

from cascader.device.memory import BRICK
from cascader.lowering.floorplan import Floorplan, Posed, Stripes
from cascader.operators.geometry import Shape
from cascader.program.plan_file import Point
from cascader.program.steps import Holding
from cascader.schedule.cascade import Cascade, Tiling
from cascader.schedule.problem import Problem
from cascader.search.freedom import Means, forbidden_by

_SHOWN = (*((rows, 1) for rows in (1, 2, 4, 8, 16)), *product((1, 2), (2, 4)))  # rows and bands
WeightMode = Literal["streamed", "resident", "sliced"]


class Alternative(NamedTuple):
    """One way to run a Part's cascade. Bytes and cycles are estimates for the whole cascade."""

    stripe: Shape
    block: Shape
    mode: Holding
    weights: WeightMode | None
    sram_bytes: int
    cycles: int
    chosen: bool


class Estimate(NamedTuple):
    """Of a cascade with nothing loaded ahead of it."""

    sram_bytes: int
    means: int
    cycles: float
    stripes: list[Stripes]


def holding(cascade: Cascade, stripes: list[Stripes]) -> Holding:
    """How a cascade holds the tensors between its Parts."""
    if all(each.holding is Holding.WHOLE for each in stripes):
        return Holding.WHOLE
    return Holding.RECOMPUTE if cascade.tiling.recompute else Holding.ROLLING


def weight_mode(problem: Problem, cascade: Cascade, index: int) -> WeightMode | None:
    stage = problem.stages[index]
    if stage.constant:
        return "resident" if index in cascade.buffered else "streamed"
    if stage.task is None or stage.task.filter is None:
        return None
    if index not in cascade.buffered:
        return "streamed"
    return "sliced" if cascade.tiling.depth else "resident"


def ends_because(posed: Posed, cascade: Cascade) -> str:
    problem, following = posed.problem, cascade.last + 1
    if following == len(problem.stages):
        return "it is the end of the model"
    stage = problem.stages[following]
    if not problem.stages[cascade.last].reaches:
        return "it runs on the CPU"
    if not stage.reaches:
        return "the next Part runs on the CPU"
    if not problem.options.cascade:
        return "cascading is switched off"
    written = problem.stages[cascade.last].writes[0].storage
    if not written.stripable:
        return "its output is reshaped or rewritten, so it is needed whole"
    if stage.shape.height == 1 and any(read.storage is written for read in stage.reads):
        return "the next Part needs all of its output at once"
    longer = estimate(posed, Cascade(cascade.first, following, Tiling(1)))
    if longer is None or longer.means & forbidden_by(problem.options) & Means.FORKS:
        return "the next Part cannot be striped together with it"
    if problem.cut_bytes[following] < min(
        problem.cut_bytes[cascade.last], problem.cut_bytes[following + 1]
    ):
        return "few bytes are alive here"
    return "its output fits whole, and stripes would cost cycles"


def in_mode(posed: Posed, cascade: Cascade, recompute: bool) -> Point | None:
    """The estimate for the same cascade with rings, or with rows computed again."""
    if cascade.first == cascade.last or not cascade.tiling.height:
        return None
    found = estimate(posed, cascade._replace(tiling=cascade.tiling._replace(recompute=recompute)))
    return found and Point(found.sram_bytes, round(found.cycles))


def alternatives(floorplan: Floorplan, index: int) -> list[Alternative]:
    """The cascade of stage `index` under other tilings, with and without its weights in SRAM."""
    problem = floorplan.problem
    chosen = next(slot.cascade for slot in floorplan.slots if index in slot.cascade.stages)
    if problem.stages[index].task is None:
        return []
    tilings = [chosen.tiling, Tiling(), *_samples(problem, chosen.last)]
    if chosen.first < chosen.last:
        tilings += [t._replace(recompute=not t.recompute) for t in tilings if t.height]
    others = tuple(stage for stage in chosen.buffered if stage != index)
    bufferings = [chosen.buffered]
    if weight_mode(problem, chosen, index) and not problem.device.constants_in_sram:
        bufferings.append(others if index in chosen.buffered else (*others, index))
    cascades = dict.fromkeys(
        chosen._replace(
            tiling=tiling, buffered=buffered, copies=chosen.copies if tiling.depth else 1
        )
        for tiling in tilings
        for buffered in bufferings
    )
    found = (_alternative(floorplan.posed, each, index, each == chosen) for each in cascades)
    return sorted(filter(None, found), key=lambda each: (each.sram_bytes, each.cycles))


def _samples(problem: Problem, last: int) -> list[Tiling]:
    """Few enough of the search's tilings for a table."""
    (height, width, channels), forbidden = problem.stages[last].shape, forbidden_by(problem.options)
    most_bands = 1 if forbidden & (Means.TILES | Means.REFILLING) else width
    tilings = [
        Tiling(rows, bands, recompute=bool(forbidden & Means.ROLLING))
        for rows, bands in _SHOWN
        if bands <= most_bands and rows < height + (bands > 1)
    ]
    slices = [Tiling(depth=depth) for depth in (BRICK, 2 * BRICK) if depth < channels]
    return tilings + slices * (not forbidden & (Means.DEPTH_SLICES | Means.ROLLING))


def _alternative(posed: Posed, cascade: Cascade, index: int, chosen: bool) -> Alternative | None:
    if (found := estimate(posed, cascade)) is None:
        return None
    stripe, block, _ = found.stripes[index - cascade.first]
    assert block is not None
    modes = holding(cascade, found.stripes), weight_mode(posed.problem, cascade, index)
    return Alternative(stripe, block, *modes, found.sram_bytes, round(found.cycles), chosen)


def estimate(posed: Posed, cascade: Cascade) -> Estimate | None:
    """None if its stages cannot run that way."""
    forbidden = forbidden_by(posed.problem.options)
    return posed.call("price", Estimate | None, posed.handle, cascade, forbidden)
