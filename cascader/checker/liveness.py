"""What fills the SRAM of a compiled model, worked out from its steps' addresses alone.

A byte is live from the step that writes it to the last that reads it. A compiled file names no
inner tensor, so live bytes are told apart by what wrote them.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cascader.checker.arenas import Arenas, Extent, Fault
from cascader.checker.scaling import Array
from cascader.checker.windows import other_inputs
from cascader.containers.compiled import CompiledModel
from cascader.device.memory import Memory
from cascader.operators.geometry import POINT
from cascader.operators.npu import ELEMENT_BYTES
from cascader.program.steps import CpuStep, DmaStep, Step


class Occupant(Struct, frozen=True):
    live_bytes: int
    offset: int  # of its lowest live byte
    holds: str
    first_step: int | None  # that wrote one of those bytes; None for an input or a variable


class FullestMoment(Struct, frozen=True):
    step: int
    live_bytes: int
    occupants: tuple[Occupant, ...]  # the largest first


class _Event(NamedTuple):
    """A step, or the runtime's own access to a tensor."""

    step: int
    subject: Step | int  # or the index of that tensor
    gives: bool = False  # the runtime writes it


def fullest_moment(model: CompiledModel) -> FullestMoment | None:
    """None if no step uses SRAM, or one reaches outside its memory, which `verify` reports."""
    sizes = {memory: model.program.extent_bytes(memory) for memory in Memory}
    arenas, events = Arenas(model.program.buffers, sizes), list(_events(model))
    sram = slice(arenas.bases[Memory.SRAM], arenas.bases[Memory.SRAM] + sizes[Memory.SRAM])
    live = np.zeros(len(arenas.data), np.bool_)
    most, last, fullest = 0, 0, live[sram]
    try:
        for position, event in reversed([*enumerate(events)]):
            reads, writes = _accesses(model, arenas, event)
            for access in (*reads, *writes):
                live[access.where] = True
            is_step = not isinstance(event.subject, int)
            if is_step and (count := np.count_nonzero(live[sram])) >= max(most, 1):
                most, last, fullest = int(count), position, live[sram].copy()
            for accesses, is_needed in ((writes, False), (reads, True)):
                for access in accesses:
                    live[access.where] = is_needed
    except Fault:
        return None
    writers = np.full(len(arenas.data), -1, np.int32)
    for position, event in enumerate(events[: last + 1]):
        for access in _accesses(model, arenas, event)[1]:
            writers[access.where] = position
    occupants = _occupants(model, events, np.where(fullest, writers[sram], -1))
    total = sum(each.live_bytes for each in occupants)
    return FullestMoment(events[last].step, total, occupants) if occupants else None


def _events(model: CompiledModel) -> Iterator[_Event]:
    """A runtime that does not know types copies the operands of each call in and out."""
    variables = [index for index, tensor in enumerate(model.tensors) if tensor.is_variable]
    variables += model.residents  # which last as long
    yield from (_Event(0, index, True) for index in (*variables, *model.inputs))
    for operator in model.operators:
        inputs, outputs = ((), ()) if model.is_typed else (operator.inputs, operator.outputs)
        yield from (_Event(operator.steps.start, index, True) for index in inputs)
        yield from (_Event(at, model.program.steps[at]) for at in operator.steps)
        yield from (_Event(operator.steps.stop, index) for index in outputs)
    yield from (_Event(len(model.program.steps), index) for index in (*variables, *model.outputs))


def _accesses(
    model: CompiledModel, arenas: Arenas, event: _Event
) -> tuple[list[Extent], list[Extent]]:
    """What it reads, and what it writes."""
    match step := event.subject:
        case int():
            home = [arenas.span(model.tensors[step].span)]
            return ([], home) if event.gives else (home, [])
        case CpuStep():
            return [*map(arenas.span, step.reads)], [*map(arenas.span, step.writes)]
        case DmaStep():
            strides = [(r.times, r.source_stride) for r in step.repeats if not step.indexing]
            reads = [arenas.runs(span, strides) for span in step.reads]
            repeats = [(r.times, r.destination_stride) for r in step.repeats]
            return reads, [arenas.runs(step.destination, repeats)]
    maps = [(step.ifm, step.operation.ifm_dtype), *other_inputs(step).values()]
    reads = [arenas.box(box, ELEMENT_BYTES[dtype]) for box, dtype in maps]
    writes = [arenas.box(step.ofm, ELEMENT_BYTES[step.ofm_dtype])] if step.stores else []
    return [*reads, *map(arenas.span, (*step.weights, *step.scales))], writes


def _occupants(model: CompiledModel, events: list[_Event], writers: Array) -> tuple[Occupant, ...]:
    found: dict[Hashable, Occupant] = {}
    columns = np.unique(writers, return_index=True, return_counts=True)
    for position, offset, count in np.transpose(columns).tolist():
        if position < 0:
            continue
        event = events[position]
        key, holds = _identity(model, event)
        first = found.get(key) or Occupant(0, offset, holds, None if event.gives else event.step)
        total, lowest = first.live_bytes + count, min(first.offset, offset)
        found[key] = Occupant(total, lowest, holds, first.first_step)
    return tuple(sorted(found.values(), key=lambda each: (-each.live_bytes, each.offset)))


def _identity(model: CompiledModel, event: _Event) -> tuple[Hashable, str]:
    """The stripes of one operation have the same arithmetic and the same strides."""
    match step := event.subject:
        case int():
            return step, model.tensors[step].name
        case CpuStep():
            return step, f"result of {step.op}"
        case DmaStep():
            is_constant = model.program.buffers[step.source.buffer].memory is Memory.FLASH
            holds = "weights, fetched ahead" if is_constant else "a copy by DMA"
            holds = "result of gather" if step.indexing else holds
            return holds, holds
    window = step.operation.window
    name = step.operation.kind + f" {window.height}x{window.width}" * (window != POINT)
    return (step.operation, step.ifm.stride_y, step.ofm.stride_y), f"result of {name}"
