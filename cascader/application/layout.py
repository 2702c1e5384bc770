"""Where each model lies in the one arena.

The kept bytes of all models come first, side by side. Scratch follows: each model takes the lowest
place that is clear of what the models that it interrupts need again after a call of the driver.
A dedicated SRAM needs no layout, as nothing stays there from one call to the next.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.calls import npu_reads
from cascader.backends.synchronise import with_command_bytes
from cascader.device.memory import CACHE_LINE_BYTES, Memory
from cascader.graph.cascader_graph import CascaderGraph
from cascader.integers import round_up
from cascader.lowering.resident import payload_bytes
from cascader.program.kept import kept_buffers, kept_first
from cascader.program.plan_file import Plan
from cascader.program.steps import COMMANDS_BUFFER, Buffer, CpuStep, DmaStep, Program, Step

Stretch = tuple[int, int]  # a start and a stop
_FAR_BYTES = 1 << 30


class Lodger(NamedTuple):
    """What a model needs of the arena. All is in whole cache lines."""

    kept_bytes: int
    scratch_bytes: int
    live: tuple[Stretch, ...]  # of its scratch, at any time in its turn between two calls
    interrupts: Collection[int] = ()  # which are later in the list


class Lodging(NamedTuple):
    kept_offset: int
    scratch_offset: int


def lodge(lodgers: Sequence[Lodger]) -> list[Lodging]:
    floor = sum(each.kept_bytes for each in lodgers)
    offsets: dict[int, int] = {}
    for index, lodger in reversed(list(enumerate(lodgers))):
        taken = (
            (offsets[other] + start, offsets[other] + stop)
            for other in lodger.interrupts
            for start, stop in lodgers[other].live
        )
        offsets[index] = floor
        for start, stop in sorted(taken):
            if offsets[index] + lodger.scratch_bytes > start:
                offsets[index] = max(offsets[index], stop)
    return [
        Lodging(sum(each.kept_bytes for each in lodgers[:index]), offsets[index])
        for index in range(len(lodgers))
    ]


def extent_bytes(lodgers: Sequence[Lodger], lodgings: Sequence[Lodging]) -> int:
    pairs = zip(lodgers, lodgings, strict=True)
    return max(lodging.scratch_offset + lodger.scratch_bytes for lodger, lodging in pairs)


def movable(plan: Plan, graph: CascaderGraph) -> Program:
    """The plan's program, kept bytes first, with commands that no move can make longer.

    A register is not written again with the value that it has, so addresses that happen to be equal
    in two memories, or to be 0, save commands. These are counted as though none were.
    """
    device = plan.device
    program = kept_first(plan.program, device.arena, graph.variable_ids)
    shifts = {device.arena: CACHE_LINE_BYTES, Memory.FLASH: _FAR_BYTES}
    apart = tuple(replace(b, offset=b.offset + shifts.get(b.memory, 0)) for b in program.buffers)
    steps = with_command_bytes(Program(apart, program.steps), device).steps
    room = next((b for b in program.buffers if b.copy_of == COMMANDS_BUFFER), None)
    more = max(payload_bytes(Program(apart, steps)) - room.size, 0) if room else 0

    def widened(buffer: Buffer) -> Buffer:
        if buffer is room:
            return replace(buffer, size=buffer.size + more)
        is_above = room and buffer.memory is device.arena and buffer.offset > room.offset
        return replace(buffer, offset=buffer.offset + more) if is_above else buffer

    return Program(tuple(map(widened, program.buffers)), steps)


def lodger_of(plan: Plan, graph: CascaderGraph, program: Program) -> Lodger:
    """`program` is as `movable` gives it."""
    arena = plan.device.arena
    kept = sum(each.size for each in kept_buffers(program, arena, graph.variable_ids))
    live = (b for b in _live_between_calls(plan, program) if b.memory is arena and b.offset >= kept)
    return Lodger(
        round_up(kept, CACHE_LINE_BYTES),
        round_up(program.extent_bytes(arena) - kept, CACHE_LINE_BYTES),
        _in_lines((each.offset - kept, each.offset + each.size - kept) for each in live),
    )


def lodged(program: Program, graph: CascaderGraph, arena: Memory, lodging: Lodging) -> Program:
    """A movable program at its addresses in the application's arena."""
    kept = sum(each.size for each in kept_buffers(program, arena, graph.variable_ids))

    def moved(buffer: Buffer) -> Buffer:
        if buffer.memory is not arena:
            return buffer
        shift = lodging.kept_offset if buffer.offset < kept else lodging.scratch_offset - kept
        return replace(buffer, offset=buffer.offset + shift)

    return Program(tuple(map(moved, program.buffers)), program.steps)


def _live_between_calls(plan: Plan, program: Program) -> Iterator[Buffer]:
    """Those in use on both sides of a gap between calls. The turn's two ends are such gaps."""
    steps = program.steps
    gaps = [n for n, step in enumerate(steps) if isinstance(step, CpuStep)]
    first: dict[int, int] = {}
    last: dict[int, int] = {}
    for position, step in enumerate(steps):
        for number in _buffers_of(step):
            first.setdefault(number, position)
            last[number] = position
    ends = {*plan.model.inputs, *plan.model.outputs}
    ends |= {root for n in ends if (root := plan.tensors[n].view_of) is not None}
    for buffer in program.buffers:
        span = first.get(buffer.id, 0), last.get(buffer.id, -1)
        if buffer.tensor in ends or any(span[0] <= gap <= span[1] for gap in gaps):
            yield buffer


def _buffers_of(step: Step) -> Iterator[int]:
    if isinstance(step, CpuStep):
        yield from (span.buffer for span in step.reads + step.writes)
        yield from (piece.place.buffer for piece in step.pieces)
    else:
        yield from npu_reads(step)
        yield (step.destination if isinstance(step, DmaStep) else step.ofm).buffer


def _in_lines(stretches: Iterable[Stretch]) -> tuple[Stretch, ...]:
    joined: list[Stretch] = []
    for start, stop in sorted(each for each in stretches if each[0] < each[1]):
        start, stop = start - start % CACHE_LINE_BYTES, round_up(stop, CACHE_LINE_BYTES)
        if joined and start <= joined[-1][1]:
            start, stop = joined[-1][0], max(stop, joined.pop()[1])
        joined.append((start, stop))
    return tuple(joined)
