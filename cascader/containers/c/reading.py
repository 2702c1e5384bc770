"""Generated C, read back as a program, so that it is verified and inspected as it was written.

The arrays and tables are read. The few functions that follow them are taken as generated.
"""

import re
from collections.abc import Iterator

from cascader.backends.backend import backend_of
from cascader.backends.payload import read_payload
from cascader.containers.c.actions import Action, Verb
from cascader.containers.c.firmware import Firmware, Terminal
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
from cascader.integers import round_up
from cascader.program.steps import COMMANDS_BUFFER, Buffer, CpuStep, Holding, Program, Span, Step

_MEMORIES = (*MEMORIES, Memory.STREAM)
_FLASH, _SRAM, _DRAM, _STREAM = map(
    _MEMORIES.index, (Memory.FLASH, Memory.SRAM, Memory.DRAM, Memory.STREAM)
)
_MOST_KEPT_BYTES = 1 << 28


def recognises(data: bytes) -> bool:
    return data.removeprefix(b"\xef\xbb\xbf").startswith(BANNER.encode())


def parse(data: bytes) -> CompiledModel:
    return _SourceReader(_firmware(data.decode())).read(data)


def _firmware(text: str) -> Firmware:
    def body(name: str) -> str:
        [start] = (m.end() for m in re.finditer(rf"_{name}\[\d*\][ \w]* = \{{", text))
        return text[start : text.index("};", start)]

    def array(name: str) -> bytes:
        return bytes.fromhex(body(name).replace("0x", "").replace(",", ""))

    def terminals(name: str) -> tuple[Terminal, ...]:
        rows = re.findall(r"(\w+), /\* (\w+) \[([\d ]*)\]", body(name))
        return tuple(
            Terminal(
                f"{name[:-1]} {index}",
                tuple(map(int, shape.split())),
                dtype,
                int(offset) if offset.isdigit() else None,
            )
            for index, (offset, dtype, shape) in enumerate(rows)
        )

    def actions(name: str) -> tuple[Action, ...]:
        *rows, _done = re.findall(r"_([A-Z]+), (\d+), (\d+), (\d+) \}", body(name))
        return tuple(Action(Verb[verb], *map(int, numbers)) for verb, *numbers in rows)

    arena, kept, fast = map(int, re.findall(r"_BYTES != (\d+)", text))
    resident = re.search(r"_COMMANDS_OFFSET (\d+)", text)
    return Firmware(
        *(array("constants"), array("commands"), arena, kept, fast),
        int(resident[1]) if resident else None,
        *(terminals("inputs"), terminals("outputs"), actions("at_init"), actions("at_run")),
    )


class _SourceReader:
    """A streamed tensor lies whole in `Memory.STREAM`, and a callback copies from or to there."""

    def __init__(self, firmware: Firmware) -> None:
        self.firmware = firmware
        self.arena = _DRAM if firmware.fast_bytes else _SRAM
        self.sizes = dict.fromkeys(range(len(_MEMORIES)), 0)
        self.sizes |= {_FLASH: len(firmware.constants), _SRAM: firmware.fast_bytes}
        self.sizes[self.arena] = firmware.arena_bytes - firmware.fast_bytes
        self.inputs = [*map(self._place, firmware.inputs)]
        self.outputs = [*map(self._place, firmware.outputs)]

    def read(self, data: bytes) -> CompiledModel:
        firmware = self.firmware
        state = [
            PlacedTensor(f"state at {at}", (size,), "uint8", Span(self.arena, at, size), True)
            for verb, at, _, size in firmware.at_init
            if verb is Verb.FILL
        ]
        residents = [
            PlacedTensor(name, (size,), "uint8", Span(self.arena, at, size), False)
            for name, at, size in self._resident_runs()
        ]
        tensors = (*self.inputs, *self.outputs, *state, *residents)
        steps = tuple(step for action in firmware.at_run for step in self._steps(action))
        buffers = tuple(
            Buffer(index, None, memory, 0, self.sizes[index], Holding.WHOLE, Layout.NHWC)
            for index, memory in enumerate(_MEMORIES)
        )
        if firmware.commands_offset is not None:
            buffers += (self._resident_commands(firmware.commands_offset),)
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
            description=PROVEN_DESCRIPTION if PROVEN_DESCRIPTION.encode() in data else DESCRIPTION,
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
        firmware = self.firmware
        if loads := [action for action in firmware.at_init if action.verb is Verb.LOAD]:
            start, stop = loads[0].offset, loads[-1].offset + loads[-1].length
            yield "resident weights", start, stop - start
        if firmware.commands_offset is not None:
            yield "resident commands", firmware.commands_offset, len(firmware.commands)

    def _resident_commands(self, offset: int) -> Buffer:
        place = len(_MEMORIES), None, Memory.SRAM, offset, len(self.firmware.commands)
        return Buffer(*place, Holding.WHOLE, Layout.NHWC, copy_of=COMMANDS_BUFFER)

    def _kept(self) -> bytes:
        """The kept bytes as `init` leaves them."""
        firmware = self.firmware
        if firmware.kept_bytes > min(self.sizes[self.arena], _MOST_KEPT_BYTES):
            raise InputError("it keeps more bytes than its arena can hold")
        kept = memoryview(bytearray(firmware.kept_bytes))  # which refuses to change its size
        for verb, offset, source, length in firmware.at_init:
            place = kept[offset : offset + length]
            if verb is Verb.LOAD:
                place[:] = firmware.constants[source : source + length]
            else:
                place[:] = bytes([source]) * len(place)
        if (start := firmware.commands_offset) is not None:
            kept[start : start + len(firmware.commands)] = firmware.commands
        return bytes(kept)

    def _steps(self, action: Action) -> list[Step]:
        firmware, (verb, offset, source, length) = self.firmware, action
        if verb is Verb.INVOKE:
            payload = read_payload(firmware.commands[source : source + length])
            regions = [Span(each, 0, self.sizes[each]) for each in (_FLASH, self.arena, _SRAM)]
            locate = locate_regions(payload, regions[: 3 if firmware.fast_bytes else 2], [])
            return [*backend_of(payload.family).decode_steps(payload, locate)]
        if verb is Verb.SLIDE:
            ends = [Span(self.arena, source, length), Span(self.arena, offset, length)]
        else:
            reads = verb is Verb.READ
            stream = firmware.source if reads else firmware.sink
            if stream is None:
                raise InputError("it has a callback for a side that is not streamed")
            whole = (self.inputs if reads else self.outputs)[stream.terminal].span
            size = length * stream.row_bytes
            rows = Span(_STREAM, whole.offset + source * stream.row_bytes, size)
            ends = [rows, Span(self.arena, offset, size)][:: 1 if reads else -1]
        return [CpuStep(f"row {verb.name.lower()}", (ends[0],), (ends[1],), cycles=0)]
