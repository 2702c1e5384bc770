"""Why a cascade ends where it does, and what else the search could have done with its Parts."""

from typing import Literal, NamedTuple

from cascader.device.cycles import best_blocks
from cascader.device.memory import BRICK
from cascader.lowering.boxes import largest_step
from cascader.lowering.floorplan import Floorplan
from cascader.lowering.lower import holding
from cascader.operators.geometry import Shape
from cascader.program.plan_file import Point
from cascader.program.steps import Holding
from cascader.schedule.cascade import Cascade, Tiling
from cascader.schedule.interleaving import Interleaving
from cascader.schedule.problem import Problem
from cascader.search.candidates import Candidates
from cascader.search.cuts import Candidate
from cascader.search.tilings import tilings_of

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


def weight_mode(problem: Problem, cascade: Cascade, index: int) -> WeightMode | None:
    stage = problem.stages[index]
    if stage.constant:
        return "resident" if index in cascade.buffered else "streamed"
    if stage.task is None or stage.task.filter is None:
        return None
    if index not in cascade.buffered:
        return "streamed"
    return "sliced" if cascade.tiling.depth else "resident"


def ends_because(problem: Problem, cascade: Cascade) -> str:
    following = cascade.last + 1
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
    if Interleaving.of(problem, Cascade(cascade.first, following, Tiling(1))) is None:
        return "the next Part cannot be striped together with it"
    if problem.cut_bytes[following] < min(
        problem.cut_bytes[cascade.last], problem.cut_bytes[following + 1]
    ):
        return "few bytes are alive here"
    return "its output fits whole, and stripes would cost cycles"


def in_mode(candidates: Candidates, cascade: Cascade, recompute: bool) -> Point | None:
    """The estimate for the same cascade with rings, or with rows computed again."""
    if cascade.first == cascade.last or not cascade.tiling.height:
        return None
    candidate = candidates.price(
        cascade._replace(tiling=cascade.tiling._replace(recompute=recompute))
    )
    return candidate and Point(candidate.sram_bytes, candidate.alone_cycles)


def alternatives(candidates: Candidates, floorplan: Floorplan, index: int) -> list[Alternative]:
    """The cascade of stage `index` under other tilings, with and without its weights in SRAM."""
    problem = candidates.problem
    chosen = next(slot.cascade for slot in floorplan.slots if index in slot.cascade.stages)
    if problem.stages[index].task is None:
        return []
    tilings = [chosen.tiling, Tiling(), *_samples(problem, chosen.last)]
    if chosen.first < chosen.last:
        tilings += [t._replace(recompute=not t.recompute) for t in tilings if t.height]
    others = tuple(stage for stage in chosen.buffered if stage != index)
    bufferings = [chosen.buffered]
    if weight_mode(problem, chosen, index) and candidates.can_buffer:
        bufferings.append(others if index in chosen.buffered else (*others, index))
    cascades = dict.fromkeys(
        chosen._replace(
            tiling=tiling, buffered=buffered, copies=chosen.copies if tiling.depth else 1
        )
        for tiling in tilings
        for buffered in bufferings
    )
    priced = filter(None, map(candidates.price, cascades))
    found = [
        _alternative(candidates, candidate, index, candidate.cascade == chosen)
        for candidate in priced
    ]
    return sorted(found, key=lambda each: (each.sram_bytes, each.cycles))


def _samples(problem: Problem, last: int) -> list[Tiling]:
    """Few enough of the search's tilings for a table."""
    shown = {(rows, 1) for rows in (1, 2, 4, 8, 16)} | {(r, b) for r in (1, 2) for b in (2, 4)}
    height, _, channels = problem.stages[last].shape
    tilings = [
        each
        for each in tilings_of(problem, last, may_pad=False).all
        if each[:2] in shown and (each.height < height or each.bands > 1)
    ]
    options = problem.options
    may_slice = "depth-slices" not in options.without and options.buffer_mode != "recompute"
    slices = [Tiling(depth=depth) for depth in (BRICK, 2 * BRICK) if depth < channels]
    return [each for each in tilings if each.recompute == tilings[0].recompute] + slices * may_slice


def _alternative(
    candidates: Candidates, candidate: Candidate, index: int, chosen: bool
) -> Alternative:
    problem, cascade = candidates.problem, candidate.cascade
    interleaving = Interleaving.of(problem, cascade)
    assert interleaving is not None
    stripe = largest_step(interleaving, index)
    job = problem.stages[index].job(problem.device, interleaving.layouts, index in cascade.buffered)
    [block] = best_blocks(problem.device, job, [stripe])
    weights = weight_mode(problem, cascade, index)
    return Alternative(
        stripe,
        block.shape,
        holding(interleaving),
        weights,
        candidate.sram_bytes,
        candidate.alone_cycles,
        chosen,
    )
