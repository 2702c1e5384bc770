"""The arrays and tables of generated C as a program, which the checker can replay."""

from collections.abc import Iterable, Iterator

from cascader.backends.backend import backend_of
from cascader.backends.payload import read_payload
from cascader.containers.c.actions import Action, Verb
from cascader.containers.c.firmware import Firmware
from cascader.containers.c.terminals import Terminal
from cascader.containers.compiled import (
    DESCRIPTION,
    MEMORIES,
    PROVEN_DESCRIPTION,
    CompiledModel,
    CompiledOperator,
    PlacedTensor,
    locate_regions,
)
from cascader.device.memory import ALIGNMENT, Layout, Memory
from cascader.errors import InputError
from cascader.integers import round_up
from cascader.operators.rows import PAUSE
from cascader.program.steps import COMMANDS_BUFFER, Buffer, CpuStep, Holding, Program, Span, Step

_MEMORIES = (*MEMORIES, Memory.STREAM)
_FLASH, _SRAM, _DRAM, _STREAM = map(
    _MEMORIES.index, (Memory.FLASH, Memory.SRAM, Memory.DRAM, Memory.STREAM)
)
_MOST_KEPT_BYTES = 1 << 28


def compiled_model_of(firmware: Firmware, data: bytes, is_proven: bool) -> CompiledModel:
    """`firmware` has one routine, and `data` is the file that it was read from."""
    return _SourceReader(firmware).read(data, is_proven)


class _SourceReader:
    """A streamed tensor lies whole in `Memory.STREAM`, and a callback copies from or to there."""

    def __init__(self, firmware: Firmware) -> None:
        self.firmware, [self.routine] = firmware, firmware.routines
        self.arena = _DRAM if firmware.fast_bytes else _SRAM
        self.sizes = dict.fromkeys(range(len(_MEMORIES)), 0)
        self.sizes |= {_FLASH: len(firmware.constants), _SRAM: firmware.fast_bytes}
        self.sizes[self.arena] = (
            firmware.fast_offset if firmware.fast_bytes else firmware.arena_bytes
        )
        self.tensors: list[PlacedTensor] = []
        self.inputs = [*map(self._place, self.routine.inputs)]
        self.outputs = [*map(self._place, self.routine.outputs)]

    def read(self, data: bytes, is_proven: bool) -> CompiledModel:
        firmware = self.firmware
        inputs, outputs = self._add(self.inputs), self._add(self.outputs)
        self._add(
            PlacedTensor(f"state at {at}", (size,), "uint8", Span(self.arena, at, size), True)
            for verb, at, _, size in self.routine.at_init
            if verb in (Verb.FILL, Verb.RESTORE)
        )
        residents = self._add(
            PlacedTensor(name, (size,), "uint8", Span(self.arena, at, size), False)
            for name, at, size in self._resident_runs()
        )
        steps, operators = self._run(inputs, outputs)
        buffers = tuple(
            Buffer(index, None, memory, 0, self.sizes[index], Holding.WHOLE, Layout.NHWC)
            for index, memory in enumerate(_MEMORIES)
        )
        if self.routine.commands_offset is not None:
            buffers += (self._resident_commands(self.routine.commands_offset),)
        return CompiledModel(
            npu=firmware.npu,
            program=Program(buffers, steps),
            flash=firmware.constants,
            tensors=tuple(self.tensors),
            operators=operators,
            inputs=inputs,
            outputs=outputs,
            dedicated_sram=bool(firmware.fast_bytes),
            is_placed=True,
            description=PROVEN_DESCRIPTION if is_proven else DESCRIPTION,
            data=data,
            kept=self._kept(),
            residents=residents,
            calls_functions=True,
            arena_bytes=firmware.arena_bytes,
            stored_bytes=firmware.flash_bytes,
        )

    def _place(self, terminal: Terminal) -> PlacedTensor:
        if terminal.offset is None:
            span = Span(_STREAM, self.sizes[_STREAM], terminal.size)
            self.sizes[_STREAM] += round_up(terminal.size, ALIGNMENT)
        else:
            span = Span(self.arena, terminal.offset, terminal.size)
        return PlacedTensor(
            terminal.name, terminal.shape, terminal.dtype, span, False, source=terminal.source
        )

    def _resident_runs(self) -> Iterator[tuple[str, int, int]]:
        """The loads lie side by side, so they are shown as one."""
        if loads := [action for action in self.routine.at_init if action.verb is Verb.LOAD]:
            start, stop = loads[0].offset, loads[-1].offset + loads[-1].length
            yield "resident weights", start, stop - start
        if self.routine.commands_offset is not None:
            yield "resident commands", self.routine.commands_offset, len(self.routine.commands)

    def _resident_commands(self, offset: int) -> Buffer:
        place = len(_MEMORIES), None, Memory.SRAM, offset, len(self.routine.commands)
        return Buffer(*place, Holding.WHOLE, Layout.NHWC, copy_of=COMMANDS_BUFFER)

    def _kept_extent(self) -> int:
        routine = self.routine
        stops = [action.offset + action.length for action in routine.at_init]
        if routine.commands_offset is not None:
            stops.append(routine.commands_offset + len(routine.commands))
        return max(stops, default=0)

    def _kept(self) -> bytes:
        """The kept bytes as `init` leaves them."""
        firmware = self.firmware
        if firmware.kept_bytes > min(firmware.arena_bytes, _MOST_KEPT_BYTES):
            raise InputError("it keeps more bytes than its arena can hold")
        size = min(firmware.kept_bytes, self._kept_extent())
        kept = memoryview(bytearray(size))  # which refuses to change its size
        for verb, offset, source, length in self.routine.at_init:
            place = kept[offset : offset + length]
            if verb is Verb.LOAD:
                place[:] = firmware.constants[source : source + length]
            elif verb is Verb.RESTORE:
                place[:] = self.routine.data[source : source + length]
            else:
                place[:] = bytes([source]) * len(place)
        if (start := self.routine.commands_offset) is not None:
            kept[start : start + len(self.routine.commands)] = self.routine.commands
        return bytes(kept)

    def _add(self, tensors: Iterable[PlacedTensor]) -> tuple[int, ...]:
        first = len(self.tensors)
        self.tensors += tensors
        return tuple(range(first, len(self.tensors)))

    def _run(
        self, inputs: tuple[int, ...], outputs: tuple[int, ...]
    ) -> tuple[tuple[Step, ...], tuple[CompiledOperator, ...]]:
        """All between two functions is one operator, which gives the second its inputs."""
        functions = {function.number: function for function in self.routine.functions}
        ends = {(self.tensors[n].source, self.tensors[n].span): n for n in outputs}
        steps: list[Step] = []
        operators: list[CompiledOperator] = []
        start, before = 0, None
        for action in self.routine.at_run:
            if action.verb is Verb.CALL:
                function = functions[action.source]
                sides = [[*map(self._place, side)] for side in (function.reads, function.writes)]
                reads = self._add(sides[0])
                writes = tuple(ends.get((t.source, t.span)) or self._add([t])[0] for t in sides[1])
                operators.append(CompiledOperator(True, inputs, reads, range(start, len(steps))))
                read_spans, write_spans = (tuple(each.span for each in side) for side in sides)
                name = function.op.upper()
                steps.append(CpuStep(name, read_spans, write_spans, 0, source=len(operators)))
                start, inputs = len(steps), ()
                operators.append(CompiledOperator(False, reads, writes, range(start - 1, start)))
            elif action.verb not in (Verb.CLEAN, Verb.INVALIDATE):
                steps += [CpuStep(PAUSE, (), (), 0)] * (action.verb is before is Verb.INVOKE)
                steps += self._steps(action)
            before = before if action.verb is Verb.CLEAN else action.verb
        operators.append(CompiledOperator(True, inputs, outputs, range(start, len(steps))))
        return tuple(steps), tuple(operators)

    def _steps(self, action: Action) -> list[Step]:
        firmware, (verb, offset, source, length) = self.firmware, action
        if verb is Verb.INVOKE:
            payload = read_payload(self.routine.commands[source : source + length])
            regions = [Span(each, 0, self.sizes[each]) for each in (_FLASH, self.arena, _SRAM)]
            locate = locate_regions(payload, regions[: 3 if firmware.fast_bytes else 2], [])
            return [*backend_of(payload.family).decode_steps(payload, locate)]
        if verb is Verb.SLIDE:
            ends = [Span(self.arena, source, length), Span(self.arena, offset, length)]
        else:
            reads = verb is Verb.READ
            stream = self.routine.source if reads else self.routine.sink
            if stream is None:
                raise InputError("it has a callback for a side that is not streamed")
            whole = (self.inputs if reads else self.outputs)[stream.terminal].span
            size = length * stream.row_bytes
            rows = Span(_STREAM, whole.offset + source * stream.row_bytes, size)
            ends = [rows, Span(self.arena, offset, size)][:: 1 if reads else -1]
        return [CpuStep(f"row {verb.name.lower()}", (ends[0],), (ends[1],), cycles=0)]
