"""Plans to test with: a whole frontier, one cascade made to order, and edited copies."""

from msgspec.structs import replace

from cascader.commands.planning import Planner
from cascader.commands.verifying import verify
from cascader.lowering.floorplan import Posed
from cascader.lowering.host import Host
from cascader.options import REWRITES, ReadOptions, SearchOptions
from cascader.program.steps import NpuStep
from cascader.schedule.cascade import Cascade, Tiling
from cascader.search.freedom import forbidden_by
from cascader.search.outcome import timed

DEVICE = "ethos-u55-256"


def rewrites_but(*names):
    return tuple(name for name in REWRITES if name not in names)


def verified(path, plan):
    assert verify(path, plan).reference
    return plan


def verified_frontier(path, device=DEVICE, rewrites=REWRITES, **search):
    """Every plan of the frontier, smallest first."""
    planner = Planner(path, device, ReadOptions(rewrites=rewrites), SearchOptions(**search))
    return [verified(path, planner.choose(point.sram_bytes)) for point in planner.frontier]


def one_cascade(
    path, rows, *, without=("overlap", "in-place"), buffered=(), bricks=False, **tiling
):
    """The whole model as one cascade in stripes of `rows`, whether or not the search would pick it.

    No tensor overlaps another, and no weights are in SRAM but those of the stages in `buffered`.
    With `bricks`, every tensor that may be is in NHCWB16, and keeps its own shape.
    """
    read = ReadOptions(rewrites=rewrites_but("packed-pixels") if bricks else REWRITES)
    planner = Planner(path, DEVICE, read, SearchOptions(without=without))
    problem, *_ = planner._frontier.problems
    if bricks:
        problem = problem.but(padded_bricks=frozenset(problem.storages))
    cascade = Cascade(0, len(problem.stages) - 1, Tiling(rows, **tiling), buffered)
    floorplan = Posed(problem, Host(problem)).lay_out((cascade,), 0, forbidden_by(planner.search))
    return planner._plan(timed(floorplan, floorplan.sram_bytes))


def steps_of(plan, op, nth=0):
    """The NPU steps of the nth Part that is an `op`, from its first row to its last."""
    part = [part for part in plan.parts if part.op == op][nth]
    steps = [s for s in plan.steps if isinstance(s, NpuStep) and s.part == part.id]
    return sorted(steps, key=lambda step: step.origin)


def with_step(plan, step, **fields):
    changed = replace(step, **fields)
    return replace(plan, steps=tuple(changed if other is step else other for other in plan.steps))


def with_buffer(plan, index, **fields):
    buffers = list(plan.buffers)
    buffers[index] = replace(buffers[index], **fields)
    return replace(plan, buffers=tuple(buffers))


def with_summary(plan, **fields):
    return replace(plan, summary=replace(plan.summary, **fields))
