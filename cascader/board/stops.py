"""Where a model's probe stops. Writer and reader both work that out, from the plan alone."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import msgspec

from cascader.backends.pauses import with_pauses
from cascader.board.opening import OPENING_TRIALS
from cascader.board.script import fingerprint
from cascader.program.plan_file import Plan
from cascader.program.steps import TABLE_BUFFER, CpuStep, DmaStep, NpuStep, Program, Step


class StoppedRun(NamedTuple):
    """The plan's program, with a call of the driver ending after each cascade."""

    program: Program
    positions: tuple[range, ...]  # of each cascade's steps, with what it fetches for later ones

    def of_cascade(self, cascade: int) -> Program:
        own = self.positions[cascade]
        return self.program._replace(steps=self.program.steps[own.start : own.stop])


def trial_of(cascade: int) -> int:
    """The unbroken run comes after the last cascade, as if it were one more."""
    return OPENING_TRIALS + cascade


def stopped_run(plan: Plan) -> StoppedRun:
    cuts = {own.start for own in _positions(plan, plan.steps) if own}
    program = with_pauses(plan.program, plan.device, cuts)
    return StoppedRun(program, _positions(plan, program.steps))


def _positions(plan: Plan, steps: Sequence[Step]) -> tuple[range, ...]:
    cascade_of = {part: n for n, cascade in enumerate(plan.cascades) for part in cascade.parts}
    stops = [0] * len(plan.cascades)
    for position, step in enumerate(steps):
        if step.part is not None and not _fetches_constants(plan, step):
            stops[cascade_of[step.part]] = position + 1
    stops[-1] = len(steps)
    return tuple(range(*ends) for ends in pairwise(accumulate(stops, max, initial=0)))


def _fetches_constants(plan: Plan, step: Step) -> bool:
    if not isinstance(step, DmaStep):
        return False
    if step.destination.buffer == TABLE_BUFFER:
        return True
    tensor = plan.buffers[step.destination.buffer].tensor
    return tensor is None or plan.tensors[tensor].is_constant


def written_buffer(step: Step) -> int | None:
    """What the NPU writes in the step."""
    if isinstance(step, NpuStep):
        return step.ofm.buffer
    return step.destination.buffer if isinstance(step, DmaStep) else None


def results_of(plan: Plan, steps: Sequence[Step], positions: range) -> set[int]:
    """The feature maps that the NPU writes at these positions, and that outlive them."""
    own, later = steps[positions.start : positions.stop], steps[positions.stop :]
    written = (written_buffer(step) for step in own if not _fetches_constants(plan, step))
    needed = {buffer for step in later for buffer in _reads(step)}
    roots = {_root(plan, tensor) for tensor in plan.model.outputs}
    needed |= {buffer.id for buffer in plan.buffers if buffer.tensor in roots}
    return {buffer for buffer in written if buffer is not None and buffer in needed}


def _root(plan: Plan, tensor: int) -> int:
    viewed = plan.tensors[tensor].view_of
    return tensor if viewed is None else _root(plan, viewed)


def _reads(step: Step) -> list[int]:
    if isinstance(step, CpuStep):
        pieces = (piece.place.buffer for piece in step.read_pieces)
        return [*(span.buffer for span in step.reads), *pieces]
    return [each.buffer for each in (step.reads if isinstance(step, DmaStep) else step.inputs)]


def calls_in(program: Program) -> int:
    on_npu = [not isinstance(step, CpuStep) for step in program.steps]
    return sum(now and not before for before, now in pairwise([False, *on_npu]))


def plan_fingerprint(plan: Plan) -> str:
    """Of all that decides what its probe does, and of the memories that it was timed for."""
    model, device = plan.model, plan.device
    names = model.sha256, model.constants_sha256, device.name, device.system_config
    return fingerprint(map(msgspec.json.encode, (names, plan.buffers, plan.steps)))
