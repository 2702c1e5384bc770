"""What models in one arena may do to each other, found from their compiled programs alone."""

from collections.abc import Iterator, Mapping
from itertools import permutations

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.backends.footprints import whole
from cascader.containers.compiled import CompiledModel
from cascader.device.memory import CACHE_LINE_BYTES, Memory
from cascader.errors import VerificationError
from cascader.integers import ceil_div
from cascader.operators.rows import PAUSE
from cascader.program.steps import CpuStep, DmaStep, NpuStep, Span, Step

Lines = NDArray[np.bool_]  # one for each cache line of the arena


def written_lines(compiled: CompiledModel) -> Lines:
    """By a turn: by its steps, and by the application as it gives the inputs."""
    inputs = (compiled.tensors[index].span for index in compiled.inputs)
    return lines_of(
        compiled, [*inputs, *(s for step in compiled.program.steps for s in _writes(step))]
    )


def check_kept_apart(models: Mapping[str, CompiledModel]) -> None:
    kept = {name: _kept_lines(each) for name, each in models.items()}
    touched = {name: written_lines(each) | kept[name] for name, each in models.items()}
    for one, other in permutations(models, 2):
        if (shared := touched[one] & kept[other]).any():
            raise VerificationError(
                f"{one} writes at {int(shared.argmax()) * CACHE_LINE_BYTES:#x} in the arena, where "
                f"{other} keeps its state or its residents."
            )


def interrupted(compiled: CompiledModel, lost: Lines) -> CompiledModel:
    """To be replayed with those lines lost before its first call, after its last, and between."""
    # Below its own kept bytes lie the other models', and the replay holds it to leave those alone.
    lost = lost & (np.arange(len(lost)) >= _kept_lines(compiled).argmax())
    edges = np.flatnonzero(np.diff(lost, prepend=False, append=False)) * CACHE_LINE_BYTES
    arena = _arena(compiled)
    size = compiled.program.buffers[arena].size
    spans = (Span(arena, a, min(b, size) - a) for a, b in edges.reshape(-1, 2).tolist())
    pause, old = CpuStep(PAUSE, (), tuple(spans), 0), compiled.program.steps
    on_npu = [not isinstance(step, CpuStep) for step in old]
    last = max(position for position, is_npu in enumerate(on_npu) if is_npu)
    steps: list[Step] = [pause]
    moved = [0]  # where each old position has gone
    for position, step in enumerate(old):
        ends_call = position < last and on_npu[position] and not on_npu[position + 1]
        steps += [step, pause] if ends_call or position == len(old) - 1 else [step]
        moved.append(len(steps))
    operators = tuple(
        each._replace(steps=range(moved[each.steps.start], moved[each.steps.stop]))
        for each in compiled.operators
    )
    program = compiled.program._replace(steps=tuple(steps))
    return replace(compiled, program=program, operators=operators)


def lines_of(compiled: CompiledModel, spans: list[Span]) -> Lines:
    arena = _arena(compiled)
    lines = np.zeros(ceil_div(compiled.program.buffers[arena].size, CACHE_LINE_BYTES), np.bool_)
    for buffer, offset, length in spans:
        if buffer == arena and length:
            lines[offset // CACHE_LINE_BYTES : ceil_div(offset + length, CACHE_LINE_BYTES)] = True
    return lines


def lines_outside(compiled: CompiledModel, stretches: list[tuple[int, int]]) -> Lines:
    return ~lines_of(compiled, [Span(_arena(compiled), a, b - a) for a, b in stretches])


def _arena(compiled: CompiledModel) -> int:
    memory = Memory.DRAM if compiled.dedicated_sram else Memory.SRAM
    return next(buffer.id for buffer in compiled.program.buffers if buffer.memory is memory)


def _kept_lines(compiled: CompiledModel) -> Lines:
    kept = (t for n, t in enumerate(compiled.tensors) if t.is_variable or n in compiled.residents)
    return lines_of(compiled, [tensor.span for tensor in kept])


def _writes(step: Step) -> Iterator[Span]:
    """Each from its lowest byte to its highest."""
    if isinstance(step, CpuStep):
        yield from step.writes
    elif isinstance(step, DmaStep):
        reach = sum(max((n - 1) * stride, 0) for n, _, stride in step.repeats)
        run = step.destination.length // int(np.prod([each.times for each in step.repeats]))
        yield step.destination._replace(length=run + reach)
    elif isinstance(step, NpuStep) and step.stores:
        yield from (Span(step.ofm.buffer, low, high - low) for low, high, _ in whole(step.ofm))
