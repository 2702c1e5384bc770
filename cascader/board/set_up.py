"""Trials of a board's set-up, and the cause that each pattern of failures points to.

Each is a copy by the NPU. A copy from the constants needs the NPU to read them and the CPU to see
the result. A copy within the arena needs the NPU to see what the CPU wrote. Which of them fail,
and whether the result is then what was there before, tells the causes apart.
"""

import zlib
from collections.abc import Iterator

from cascader.board.checksums import BLANK
from cascader.board.exercises import Workbench
from cascader.board.log import Evidence
from cascader.board.opening import OPENING_TRIALS, SetupFault, Trouble
from cascader.board.script import ProbeOp, ProbeScript
from cascader.containers.c.self_test import Stimulus
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Memory
from cascader.device.ports import PortSettings
from cascader.program.steps import DmaStep, Span

SET_UP_TRIALS = range(OPENING_TRIALS, OPENING_TRIALS + 5)
_CLEARING, _IN_ARENA, _FROM_CONSTANTS, _FROM_FAST_MEMORY, _MANY_COMMANDS = SET_UP_TRIALS
_COPY_BYTES = 2048
_PIECES = 64
_STILL_BLANK = 2  # the bit of a copy's second check


def add_set_up(script: ProbeScript) -> None:
    assert script.trials == OPENING_TRIALS
    device = script.device
    script.start()  # memory with error correction may not be read before it is written
    script.add(ProbeOp.FILL, 0, script.fast_offset, BLANK)
    script.add(ProbeOp.FILL, script.fast_offset, script.fast_bytes, BLANK)
    script.add(ProbeOp.DONE)
    for source in (device.arena, Memory.FLASH, Memory.SRAM):
        _add_copy(script, source, 1)
    _add_copy(script, device.arena, _PIECES)


def _add_copy(script: ProbeScript, memory: Memory, pieces: int) -> None:
    """Its source is new each time, so that nothing left from before can pass for it."""
    device, size = script.device, _COPY_BYTES if pieces == 1 else pieces * ALIGNMENT
    noise, bench = Stimulus((size,), "uint8", script.trials << 16, 0, 256, 0), Workbench(device)
    data = noise.values().tobytes()
    target = bench.span(device.arena, size)
    source = bench.constant(data) if memory is Memory.FLASH else bench.span(memory, size)
    steps = (
        DmaStep(Span(source.buffer, at, size // pieces), Span(target.buffer, at, size // pieces))
        for at in range(0, size, size // pieces)
    )
    exercise = bench.exercise("copy", steps)
    script.start()
    script.add(ProbeOp.FILL, 0, size, BLANK)
    if memory is not Memory.FLASH:
        script.make(script.offset(memory, exercise.program.buffers[source.buffer].offset), noise)
    script.call(exercise.payload(device, script.constants.place))
    for op, held in ((ProbeOp.EXPECT, data), (ProbeOp.REJECT, bytes([BLANK]) * size)):
        script.add(ProbeOp.SUM, 0, size)
        script.add(op, zlib.crc32(held))
    script.add(ProbeOp.DONE)


def set_up_problems(
    evidence: Evidence, device: Device, ports: PortSettings
) -> Iterator[SetupFault]:
    if problem := _reach(evidence, device, ports):
        yield problem
    yield from _ports(evidence, device, ports)


def _reach(evidence: Evidence, device: Device, ports: PortSettings) -> SetupFault | None:
    def is_stopped(trial: int) -> bool:
        return evidence.hung(trial) or any(each.refused for each in evidence.readings(trial))

    def is_unchanged(trial: int) -> bool:
        return any(each.wrong & _STILL_BLANK for each in evidence.readings(trial))

    if evidence.hung(_CLEARING):
        return SetupFault(
            Trouble.FAST_MEMORY if device.dedicated_sram else Trouble.ARENA,
            "The CPU stopped as it cleared the arena and any fast memory. Check that the arena"
            " has PROBE_ARENA_BYTES, and the address that ethosu_init() is given.",
        )
    if is_stopped(_IN_ARENA):
        return SetupFault(
            Trouble.ARENA,
            "The NPU cannot reach the arena: a copy within it failed. Put the arena in a memory"
            " that the NPU may write, which a core's own TCM often is not, and compile the driver"
            f" with NPU_REGIONCFG_1={ports.arena}.",
        )
    in_arena, from_constants = evidence.failed(_IN_ARENA), evidence.failed(_FROM_CONSTANTS)
    if is_stopped(_FROM_CONSTANTS) or (from_constants and not in_arena):
        return SetupFault(
            Trouble.CONSTANTS,
            "The NPU cannot read where the constants lie: it does not see there what the CPU"
            " sees. Move them with PROBE_CONSTANTS_ATTRIBUTE, and your models' likewise, or let"
            " the NPU read that memory, at the address that ethosu_address_remap() gives.",
        )
    if is_unchanged(_IN_ARENA) and is_unchanged(_FROM_CONSTANTS):
        return SetupFault(
            Trouble.CACHE,
            "The data cache is not invalidated: the CPU does not see what the NPU wrote. Define"
            " PROBE_CACHE_CLEAN and PROBE_CACHE_INVALIDATE for your core, and your models'"
            " likewise. With no cache, ethosu_address_remap() is wrong for the arena.",
        )
    if in_arena:
        return SetupFault(
            Trouble.CACHE,
            "The data cache is not cleaned: the NPU does not see what the CPU wrote. Define"
            " PROBE_CACHE_CLEAN and PROBE_CACHE_INVALIDATE for your core, and your models'"
            " likewise, or put the arena in memory that is not cached.",
        )
    if device.dedicated_sram and evidence.failed(_FROM_FAST_MEMORY):
        return SetupFault(
            Trouble.FAST_MEMORY,
            "The NPU and the CPU do not see the same bytes in the fast memory. Check the address"
            " that ethosu_init() is given, and that both may use that memory.",
        )
    return None


def _ports(evidence: Evidence, device: Device, ports: PortSettings) -> Iterator[SetupFault]:
    def port_of(trial: int, arena_port: int | None = None) -> int | None:
        """That with most reads, less a copy's own through `arena_port`. None if none counted."""
        for reading in reversed(evidence.readings(trial)):
            beats = [reading.axi0_read_beats, reading.axi1_read_beats]
            if any(beats):
                if arena_port is not None:
                    beats[arena_port] -= _PIECES * ALIGNMENT // device.npu.port_bytes
                return int(beats[1] > beats[0])
        return None

    arena, readings = port_of(_IN_ARENA), evidence.readings(_FROM_FAST_MEMORY)
    found = {
        "commands": None if arena is None else port_of(_MANY_COMMANDS, arena),
        "constants": port_of(_FROM_CONSTANTS),
        "arena": arena,
        "fast memory": port_of(_FROM_FAST_MEMORY)
        if all(r.has_fast_memory for r in readings)
        else None,
    }
    settings = ports.macros.items()
    for (what, port), (macro, value) in zip(found.items(), settings, strict=False):
        if port is not None and port != value // 2:
            yield SetupFault(
                Trouble.PORTS,
                f"The NPU reaches the {what} through the port AXI{port}, and plans for this board"
                f" count on AXI{value // 2}. Compile the driver with {macro}={value}, or choose"
                " the --memory-mode that your firmware has.",
            )


def has_counted_beats(evidence: Evidence) -> bool:
    return any(
        each.axi0_read_beats or each.axi1_read_beats for each in evidence.readings(_IN_ARENA)
    )
