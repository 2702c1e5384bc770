"""Generated C, read back as a program, so that it is verified and inspected as it was written.

The arrays and tables are read, however they have been formatted since. The functions are taken as
generated.
"""

import re
from collections.abc import Iterator

from cascader.backends.backend import backend_of
from cascader.backends.payload import read_payload
from cascader.containers.c.actions import Action, Verb
from cascader.containers.c.firmware import Firmware
from cascader.containers.c.routine import Routine, Terminal
from cascader.containers.c.source import BANNER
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
from cascader.files import generated_mark
from cascader.integers import round_up
from cascader.operators.rows import PAUSE
from cascader.program.steps import COMMANDS_BUFFER, Buffer, CpuStep, Holding, Program, Span, Step

_MEMORIES = (*MEMORIES, Memory.STREAM)
_FLASH, _SRAM, _DRAM, _STREAM = map(
    _MEMORIES.index, (Memory.FLASH, Memory.SRAM, Memory.DRAM, Memory.STREAM)
)
_MOST_KEPT_BYTES = 1 << 28


def recognises(data: bytes) -> bool:
    start = generated_mark(data)
    return start is not None and _words(data[start : start + 2 * len(BANNER)]).startswith(
        _words(BANNER.encode())
    )


def parse(data: bytes, name: str = "") -> CompiledModel:
    """Of a module with several models, the one called `name`."""
    text = _words(data[generated_mark(data) :])
    is_proven = _words(PROVEN_DESCRIPTION.encode()) in text
    return _SourceReader(_firmware(text, name)).read(data, is_proven)


def interruptions(data: bytes) -> dict[str, set[int]]:
    """An application's models by urgency, named in capitals, and which ones each may interrupt."""
    text = _words(data[generated_mark(data) :])
    module = re.search(r"#if(\w+)_ARENA_BYTES!=", text)
    guard = rf"#if{module[1] if module else ''}_(\w+)_PRIORITY!=\d+\|\|\w+_INTERRUPTS!=(\d{{1,9}})"
    masks = {name: int(mask) for name, mask in re.findall(guard, text)}
    return {name: {n for n in range(len(masks)) if mask >> n & 1} for name, mask in masks.items()}


def _words(data: bytes) -> str:
    """With no spaces, and none of what a formatter adds when it breaks a line.

    A shape in a comment would run together, so a space between two digits becomes a comma.
    """
    joined = re.sub(rb"\\\r?\n|\n\s*\*(?!/)", b" ", data)
    return b"".join(re.sub(rb"(?<=\d)\s+(?=\d)", b",", joined).split()).decode("latin-1")


def _firmware(text: str, model: str) -> Firmware:
    """With the one routine."""
    [(module, *sizes)] = re.findall(r"#if(\w+)_ARENA_BYTES!=(\d+)\W+\w+!=(\d+)\W+\w+!=(\d+)", text)
    arena, kept, fast = map(int, sizes)
    prefixes = re.findall(rf"(?i)_action({module}\w*)_at_run\[", text)
    prefix = prefixes[0][: len(module)] + (f"_{model}" if model else "")
    if prefix not in prefixes:
        raise InputError("it holds the models of an application: give its .toml file as the model")

    def body(name: str) -> str:
        [start] = (m.end() for m in re.finditer(rf"(?:_t|_action){name}\[\d*\]\w*=\{{", text))
        return text[start : text.index("};", start)]

    def array(name: str) -> bytes:
        return bytes.fromhex(body(name).replace("0x", "").replace(",", ""))

    def terminals(side: str) -> tuple[Terminal, ...]:
        rows = re.findall(r"(\w+),?/\*(\w+)\[([\d,]*)\]", body(f"{prefix}_{side}s"))
        return tuple(
            Terminal(
                f"{side} {index}",
                tuple(map(int, re.findall(r"\d+", shape))),
                dtype,
                int(offset) if offset.isdigit() else None,
            )
            for index, (offset, dtype, shape) in enumerate(rows)
        )

    def actions(name: str) -> tuple[Action, ...]:
        *rows, _done = re.findall(r"_([A-Z]+),(\d+),(\d+),(\d+)\}", body(f"{prefix}_{name}"))
        return tuple(Action(Verb[verb], *map(int, numbers)) for verb, *numbers in rows)

    def number(name: str) -> int | None:
        found = re.search(rf"#define{name.upper()}(\d+)", text)
        return int(found[1]) if found else None

    routine = Routine(
        array(f"{prefix}_commands"),
        number(f"{prefix}_commands_offset"),
        *(terminals("input"), terminals("output"), actions("at_init"), actions("at_run")),
    )
    fast_offset = number(f"{module}_fast_offset") or arena - fast
    constants = array(f"{prefix[: len(module)]}_constants")
    return Firmware(constants, arena, kept, fast, fast_offset, (routine,))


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
        self.inputs = [*map(self._place, self.routine.inputs)]
        self.outputs = [*map(self._place, self.routine.outputs)]

    def read(self, data: bytes, is_proven: bool) -> CompiledModel:
        firmware = self.firmware
        state = [
            PlacedTensor(f"state at {at}", (size,), "uint8", Span(self.arena, at, size), True)
            for verb, at, _, size in self.routine.at_init
            if verb is Verb.FILL
        ]
        residents = [
            PlacedTensor(name, (size,), "uint8", Span(self.arena, at, size), False)
            for name, at, size in self._resident_runs()
        ]
        tensors = (*self.inputs, *self.outputs, *state, *residents)
        steps = tuple(self._run())
        buffers = tuple(
            Buffer(index, None, memory, 0, self.sizes[index], Holding.WHOLE, Layout.NHWC)
            for index, memory in enumerate(_MEMORIES)
        )
        if self.routine.commands_offset is not None:
            buffers += (self._resident_commands(self.routine.commands_offset),)
        inputs = tuple(range(len(self.inputs)))
        outputs = tuple(range(len(inputs), len(inputs) + len(self.outputs)))
        return CompiledModel(
            npu=firmware.npu,
            program=Program(buffers, steps),
            flash=firmware.constants,
            tensors=tensors,
            operators=(CompiledOperator(True, inputs, outputs, range(len(steps))),),
            inputs=inputs,
            outputs=outputs,
            dedicated_sram=bool(firmware.fast_bytes),
            is_placed=True,
            description=PROVEN_DESCRIPTION if is_proven else DESCRIPTION,
            data=data,
            kept=self._kept(),
            residents=tuple(range(len(tensors) - len(residents), len(tensors))),
        )

    def _place(self, terminal: Terminal) -> PlacedTensor:
        if terminal.offset is None:
            span = Span(_STREAM, self.sizes[_STREAM], terminal.size)
            self.sizes[_STREAM] += round_up(terminal.size, ALIGNMENT)
        else:
            span = Span(self.arena, terminal.offset, terminal.size)
        return PlacedTensor(terminal.name, terminal.shape, terminal.dtype, span, False)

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
            else:
                place[:] = bytes([source]) * len(place)
        if (start := self.routine.commands_offset) is not None:
            kept[start : start + len(self.routine.commands)] = self.routine.commands
        return bytes(kept)

    def _run(self) -> Iterator[Step]:
        before = None
        for action in self.routine.at_run:
            if action.verb is before is Verb.INVOKE:
                yield CpuStep(PAUSE, (), (), cycles=0)
            yield from self._steps(action)
            before = action.verb

    def _steps(self, action: Action) -> list[Step]:
        firmware, (verb, offset, source, length) = self.firmware, action
        if verb in (Verb.CLEAN, Verb.INVALIDATE):
            return []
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
