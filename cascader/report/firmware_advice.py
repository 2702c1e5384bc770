"""What generated C could gain by streaming or by resident weights, from the plan alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cascader.device.memory import Memory
from cascader.lowering.resident import with_commands, with_copies
from cascader.program.plan_file import Plan
from cascader.program.timeline import time_program
from cascader.search.residency import COMMANDS, Gain, appraise, obstacle_to_residents

_HEAVY_SHARE = 0.4


class Residency(NamedTuple):
    kept_bytes: int
    saved_cycles: int


def could_be_c(plan: Plan) -> bool:
    return bool(plan.summary.cycles) and not (plan.fallbacks or plan.search.separate_io_regions)


def residencies(plan: Plan, spare_bytes: int | None) -> Iterator[Residency]:
    """The plan's own steps, timed with the residents that fit beside it, and then with them all."""
    if plan.search.resident_weights or obstacle_to_residents(plan.device) or not could_be_c(plan):
        return
    appraisal = appraise(plan.program, plan.device)
    if spare_bytes is not None and spare_bytes < appraisal.all_bytes:
        yield _timed(plan, appraisal.best_within(spare_bytes))
    yield _timed(plan, appraisal.gains)


def _timed(plan: Plan, gains: Sequence[Gain]) -> Residency:
    offsets = {gain.offset for gain in gains}
    program = with_copies(plan.program, offsets)
    program = with_commands(program, 0) if COMMANDS in offsets else program
    saved = plan.summary.cycles - time_program(program, plan.device).cycles
    return Residency(sum(gain.size for gain in gains), saved)


def heavy_ends(plan: Plan) -> dict[str, int]:
    """The sides, "input" or "output", with a map of rows that is much of the smallest plan.

    Each comes with the bytes of that map.
    """
    found = {}
    held = [buffer for buffer in plan.buffers if buffer.memory is Memory.SRAM]
    for side, ends in (("input", plan.model.inputs), ("output", plan.model.outputs)):
        maps = (b for b in held if b.tensor in ends and plan.tensors[b.tensor].shape[-3:-2] > (1,))
        size = max((buffer.size for buffer in maps), default=0)
        least = plan.frontier[0] if plan.frontier else plan.summary
        if could_be_c(plan) and size >= _HEAVY_SHARE * least.sram_bytes > 0:
            found[side] = size
    return found
