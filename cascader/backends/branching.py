"""Has the NPU branch past the work whose result it will not choose.

A condition is planned as both of its arms, each writing one row of a table, and a lookup of the row
that the condition names. That is right as it stands, and is what a plan is verified and timed as.
Here the steps between the index and the lookup become two paths, each without what only the other
row needs:

    index, a1, b1, a2, x, b2, lookup    becomes    index, flag, {a1, a2, x | b1, x, b2}, lookup

Each path is the plan with some steps left out, so every address stays right. The form is Vela's:
a kernel writes the condition, everything in flight is awaited, and each path ends in a jump.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import starmap

from msgspec.structs import replace

from cascader.backends.footprints import Interval, whole
from cascader.backends.synchronise import synchronise
from cascader.device.blocks import usual_dataflow
from cascader.device.description import Device
from cascader.device.memory import BRICK, Layout
from cascader.operators.geometry import Shape
from cascader.operators.npu import UNIT, Kind, Operation
from cascader.program.paths import time_longest_path
from cascader.program.steps import (
    COMMANDS_BUFFER,
    TABLE_BUFFER,
    TABLE_SLOT_BYTES,
    CpuStep,
    DmaStep,
    FeatureMap,
    Indexing,
    Jump,
    NpuStep,
    Program,
    Span,
    Step,
    Tiles,
)

_Steps = list[NpuStep | DmaStep]
_ALL = 1 << 40  # bytes, for the whole of any buffer
_COPY = Operation(Kind.AVERAGE_POOL, "int8", "int8", output_scale=UNIT)


def with_branches(
    steps: Sequence[NpuStep | DmaStep], program: Program, device: Device, kept: Collection[int]
) -> _Steps:
    """`steps` are a stretch of `program`, and get its waits. The CPU reads the buffers `kept`.

    A branch is made only if its longer path is faster than the plan, whose time thus still holds.
    """
    # Resident commands have only the room that the plan gave them.
    if any(buffer.copy_of == COMMANDS_BUFFER for buffer in program.buffers):
        return _Brancher(program, device).synchronised(list(steps))
    own, later = set(map(id, steps)), [Span(buffer, 0, _ALL) for buffer in kept]
    for step in (each for each in program.steps if id(each) not in own):
        if isinstance(step, CpuStep):
            later += (*step.reads, *(_hull(piece.place) for piece in step.read_pieces))
        else:
            later += _all_reads([step])
    return _Brancher(program, device).branched(list(steps), later)


def has_choices(steps: Iterable[Step]) -> bool:
    return any(map(_choice_of, steps))


def flag_step(truth: Span, device: Device) -> NpuStep:
    """Copies its low byte onto itself, since a branch goes by the last kernel's result."""
    tiles = Tiles(1, 1, 1, (truth.offset, 0, 0, 0))
    byte = FeatureMap(truth.buffer, Shape(1, 1, 1), Layout.NHWC, tiles, 1, 1, 1)
    micro = usual_dataflow(device.npu, _COPY, 1).micro_block
    assert micro
    block = micro._replace(depth=max(micro.depth, BRICK))
    return NpuStep(_COPY, byte, byte, block, micro_block=micro)


def _choice_of(step: Step) -> Indexing | None:
    """Of a transfer that takes one of two rows."""
    indexing = step.indexing if isinstance(step, DmaStep) and not step.repeats else None
    return indexing if indexing and indexing.rows == 2 else None


class _Brancher:
    def __init__(self, program: Program, device: Device) -> None:
        self._program, self._device = program, device

    def branched(self, steps: _Steps, later: list[Span]) -> _Steps:
        """`later` is what will be read after them. An outer condition's lookup comes last."""
        indices = [choice.indices for step in steps if (choice := _choice_of(step))]
        plain = self.synchronised(steps)
        for index in dict.fromkeys(reversed(indices)):
            if (pieces := self._split(steps, later, index)) is None:
                continue
            unnested = _joined(*(self.synchronised(piece) for piece, _ in pieces))
            if self._cycles(unnested) < self._cycles(plain):
                return _joined(*starmap(self.branched, pieces))
        return plain

    def _split(
        self, steps: _Steps, later: list[Span], index: Span
    ) -> list[tuple[_Steps, list[Span]]] | None:
        """The steps up to the flag, both paths, and the rest, each with what is read after it."""
        writers = [at for at, step in enumerate(steps) if _written(step).buffer == index.buffer]
        uses = [at for at, s in enumerate(steps) if (c := _choice_of(s)) and c.indices == index]
        if not writers:
            return None
        window = range(writers[-1] + 1, uses[-1])  # in which the index is sure to be intact
        idle = [_idle(steps, later, index, row, window) for row in (0, 1)]
        if not (either := idle[0] | idle[1]):
            return None
        start, stop = min(either), max(either) + 1
        head = (
            [*steps[:start], flag_step(index, self._device)],
            [*later, *_all_reads(steps[start:])],
        )
        paths = (
            (
                [steps[at] for at in range(start, stop) if at not in idle[row]],
                [*later, *_all_reads(steps[stop:], index, row)],
            )
            for row in (1, 0)
        )
        return [head, *paths, (steps[stop:], later)]

    def synchronised(self, steps: _Steps) -> _Steps:
        """Nothing is in flight after a jump, so each stretch between two is on its own."""
        found = synchronise(self._program._replace(steps=tuple(steps)), self._device).steps
        return [step for step in found if isinstance(step, NpuStep | DmaStep)]

    def _cycles(self, steps: _Steps) -> int:
        return time_longest_path(self._program._replace(steps=tuple(steps)), self._device).cycles


def _joined(head: _Steps, if_true: _Steps, if_false: _Steps, rest: _Steps) -> _Steps:
    ahead = len(if_true) + len(if_false) + 1
    flag = replace(head[-1], jump=Jump(1 if if_true else ahead, len(if_true) + 1))
    return [*head[:-1], flag, *_leaving(if_true, len(if_false)), *_leaving(if_false, 0), *rest]


def _leaving(path: _Steps, skipped: int) -> Iterator[NpuStep | DmaStep]:
    """Whatever would run off the path's end goes `skipped` steps further."""
    for left, step in zip(range(len(path), 0, -1), path, strict=True):
        jump = step.jump or (Jump(1, 1) if left == 1 else None)
        yield replace(step, jump=jump and Jump(*(n + skipped * (n == left) for n in jump)))


def _idle(steps: _Steps, later: list[Span], index: Span, row: int, window: range) -> set[int]:
    """The steps of `window` whose results nothing reads, if the index names `row`."""
    needed: dict[int, set[Interval]] = defaultdict(set)
    for span in (*later, *_all_reads(steps[window.stop :], index, row)):
        needed[span.buffer].add((span.offset, span.offset + span.length))
    idle = set()
    for position in reversed(window):
        buffer, start, length = _written(step := steps[position])
        met = {each for each in needed[buffer] if each[0] < start + length and start < each[1]}
        if not met and (isinstance(step, DmaStep) or step.stores):
            idle.add(position)
            continue
        if buffer == TABLE_BUFFER:  # its slots are used again, where other buffers hold one thing
            needed[buffer] -= {each for each in met if start <= each[0] < each[1] <= start + length}
        for span in _all_reads([step], index, row):
            needed[span.buffer].add((span.offset, span.offset + span.length))
    return idle


def _all_reads(
    steps: Iterable[NpuStep | DmaStep], index: Span | None = None, row: int = 0
) -> Iterator[Span]:
    """Of what was there before the steps, at least. A lookup by `index` reads only its `row`."""
    loaded: set[Span] = set()
    for step in steps:
        if (choice := _choice_of(step)) and choice.indices == index:
            offset = choice.table.offset + row * choice.row_bytes
            yield from (choice.indices, Span(choice.table.buffer, offset, choice.row_bytes))
        elif isinstance(step, DmaStep):
            loaded.add(step.destination)
            yield from step.reads if not step.repeats else map(_all_of, step.reads)
        else:
            yield from (*map(_hull, step.inputs), *step.weights, *step.scales)
            tables = (
                Span(TABLE_BUFFER, slot * TABLE_SLOT_BYTES, operation.table_bytes)
                for operation, slot in step.operations
            )
            yield from (table for table in tables if table.length and table not in loaded)


def _written(step: NpuStep | DmaStep) -> Span:
    if isinstance(step, NpuStep):
        return _hull(step.ofm)
    return _all_of(step.destination) if step.repeats else step.destination


def _all_of(span: Span) -> Span:
    """For a strided transfer, whose span gives only the sum of its runs."""
    return Span(span.buffer, 0, _ALL)


def _hull(feature_map: FeatureMap) -> Span:
    patches = whole(feature_map)
    start = min(patch.start for patch in patches)
    return Span(feature_map.buffer, start, max(patch.stop for patch in patches) - start)
