"""One model in generated C: its commands, its ends, and what init and each run do.

The NPU does not see the CPU's data cache, so a run keeps two rules. No line of its memory is dirty
while the NPU works: it cleans them all first, and then each that the CPU writes. And the CPU drops
its copy of a line before it reads it or writes part of it, as the NPU may have changed it since.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cascader.backends.linking import DriverCall, Executable, constant_bytes
from cascader.containers.c.actions import Action, Verb
from cascader.containers.c.functions import CpuFunction, appended, function_of, is_copy
from cascader.containers.c.rows import RowExchange
from cascader.containers.c.terminals import Terminal
from cascader.device.memory import ALIGNMENT, CACHE_LINE_BYTES, Memory
from cascader.errors import InputError
from cascader.graph.part import CpuPart
from cascader.graph.rows import RowCopy
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.program.kept import kept_buffers
from cascader.program.steps import COMMANDS_BUFFER, Buffer


class RowStream(NamedTuple):
    """How an input or output passes through its callback."""

    terminal: int  # its index
    rows: int
    row_bytes: int
    most_rows: int  # in one call


@dataclass(frozen=True)
class Routine:
    commands: bytes  # a payload for each call of the driver
    commands_offset: int | None  # of their copy in the arena, if they are resident
    inputs: tuple[Terminal, ...]
    outputs: tuple[Terminal, ...]
    at_init: tuple[Action, ...]
    at_run: tuple[Action, ...]
    functions: tuple[CpuFunction, ...] = ()
    data: bytes = b""  # for the CPU alone: its functions' constants, and variables' first values

    @property
    def supplied(self) -> list[CpuFunction]:
        """Those that the application must define."""
        return [function for function in self.functions if not function.is_generated]

    @property
    def driver_calls(self) -> int:
        return sum(action.verb is Verb.INVOKE for action in self.at_run)

    @property
    def last_call(self) -> int:
        """Its position in `at_run`."""
        return max(n for n, action in enumerate(self.at_run) if action.verb is Verb.INVOKE)

    @property
    def source(self) -> RowStream | None:
        return self._stream(Verb.READ, self.inputs)

    @property
    def sink(self) -> RowStream | None:
        return self._stream(Verb.WRITE, self.outputs)

    @property
    def is_streamed(self) -> bool:
        return any(terminal.offset is None for terminal in self.inputs + self.outputs)

    def _stream(self, verb: Verb, terminals: Sequence[Terminal]) -> RowStream | None:
        counts = [action.length for action in self.at_run if action.verb is verb]
        for index, terminal in enumerate(terminals):
            if terminal.offset is None:
                return RowStream(index, sum(counts), terminal.size // sum(counts), max(counts))
        return None


def routine_of(executable: Executable) -> Routine:
    """The program's offsets are final. Bytes between its buffers may be another model's."""
    graph, program, arena = executable.graph, executable.program, executable.device.arena
    kept = kept_buffers(program, arena, graph.variable_ids)
    data = bytearray()
    commands, work, functions = _work(executable, data)
    at_init = _joined(_init(executable, kept, data))
    copy = next((buffer for buffer in kept if buffer.copy_of == COMMANDS_BUFFER), None)
    if copy and copy.size < len(commands):
        raise InputError(f"Buffer {copy.id} of the plan is too small for the commands. Plan again.")
    inputs = tuple(_terminal(executable, tensor) for tensor in graph.input_tensors)
    outputs = tuple(_terminal(executable, tensor) for tensor in graph.output_tensors)
    # Residents are left out: init has cleaned them, and nothing writes them after that.
    changing = [(b.offset, b.size) for b in program.buffers if b.memory is arena and _changes(b)]
    # State is the CPU's to read too: it shares a line with whatever is written beside it.
    results = [(buffer.offset, buffer.size) for buffer in kept if _changes(buffer)]
    results += _stretches(outputs)
    return Routine(
        commands=commands,
        commands_offset=copy.offset if copy else None,
        inputs=inputs,
        outputs=outputs,
        at_init=tuple(at_init),
        at_run=(*_on_lines(Verb.CLEAN, changing), *work, *_on_lines(Verb.INVALIDATE, results)),
        functions=tuple(functions),
        data=bytes(data),
    )


def _changes(buffer: Buffer) -> bool:
    return buffer.copy_of is None


def _on_lines(verb: Verb, stretches: Iterable[tuple[int, int]]) -> list[Action]:
    """The fewest actions that reach just the cache lines of these offsets and sizes."""
    runs: list[tuple[int, int]] = []
    for offset, size in sorted(each for each in stretches if each[1]):
        start, stop = offset - offset % CACHE_LINE_BYTES, round_up(offset + size, CACHE_LINE_BYTES)
        if runs and start <= runs[-1][1]:
            runs[-1] = runs[-1][0], max(stop, runs[-1][1])
        else:
            runs.append((start, stop))
    return [Action(verb, start, 0, stop - start) for start, stop in runs]


def _terminal(executable: Executable, tensor: Tensor) -> Terminal:
    home = executable.homes.get(tensor)
    if home is None:
        raise InputError(
            f"Tensor {tensor.name!r} is a constant, and generated C finds every input and output "
            "in the arena. Remove it from the model's outputs."
        )
    offset = None if home.memory is Memory.STREAM else home.offset
    shape = tuple(tensor.shape)
    return Terminal(tensor.name, shape, tensor.dtype, offset, tensor.quantization, tensor.source)


def _init(executable: Executable, kept: Sequence[Buffer], data: bytearray) -> Iterator[Action]:
    for buffer in kept:
        if buffer.copy_of is None:
            assert buffer.tensor is not None
            variable = executable.graph.tensor_order[buffer.tensor]
            if variable.starts_at_rest:
                yield Action(Verb.FILL, buffer.offset, variable.resting_value & 0xFF, buffer.size)
            else:
                start = appended(data, constant_bytes(variable).ljust(buffer.size, b"\0"))
                yield Action(Verb.RESTORE, buffer.offset, start, buffer.size)
        elif buffer.copy_of != COMMANDS_BUFFER:
            home = executable.program.buffers[buffer.copy_of]
            yield Action(Verb.LOAD, buffer.offset, home.offset, round_up(home.size, ALIGNMENT))


def _joined(actions: Iterator[Action]) -> list[Action]:
    """With each load that continues the one before it made part of that."""
    joined: list[Action] = []
    for action in actions:
        verb, offset, source, length = joined[-1] if joined else action
        if verb is Verb.LOAD and joined and action[:3] == (verb, offset + length, source + length):
            joined[-1] = Action(verb, offset, source, length + action.length)
        else:
            joined.append(action)
    return joined


def _work(executable: Executable, data: bytearray) -> tuple[bytes, list[Action], list[CpuFunction]]:
    commands, actions, functions = bytearray(), [], []
    parts, buffers = executable.graph.part_order, executable.program.buffers
    exchanges = {
        part.op: RowExchange(part.inputs[0], buffers) for part in parts if isinstance(part, RowCopy)
    }
    for call in executable.calls:
        if isinstance(call, DriverCall):
            start = appended(commands, call.payload)
            actions.append(Action(Verb.INVOKE, 0, start, len(call.payload)))
        elif call.op in exchanges:
            actions += exchanges[call.op].actions(call)
        elif call.part is not None:  # which a pause has not
            part = parts[call.part]
            assert isinstance(part, CpuPart)
            if is_copy(part):
                source, offset = (buffers[s.buffer].offset for s in call.reads + call.writes)
                actions.append(Action(Verb.SLIDE, offset, source, call.writes[0].length))
            else:
                functions.append(function_of(part, call, buffers, data))
                actions += _calling(functions[-1])
    return bytes(commands), actions, functions


def _calling(function: CpuFunction) -> Iterator[Action]:
    yield from _on_lines(Verb.INVALIDATE, _stretches(function.plain_reads + function.changes))
    yield Action(Verb.CALL, 0, function.number, 0)
    yield from _on_lines(Verb.CLEAN, _stretches(function.changes))


def _stretches(terminals: Iterable[Terminal]) -> list[tuple[int, int]]:
    return [(each.offset, each.size) for each in terminals if each.offset is not None]
