"""What a module of generated C holds: the constants, the sizes of its arena, and its models."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from cascader.backends.linking import link
from cascader.backends.payload import read_payload
from cascader.containers.c.routine import Routine, routine_of
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, CACHE_LINE_BYTES, Memory
from cascader.graph.cascader_graph import CascaderGraph
from cascader.integers import round_up
from cascader.program.kept import kept_buffers, kept_first
from cascader.program.steps import Program

# The code starts at the arena's first whole cache line, and uses no part of a line at its end. A
# line shared with the caller's variables could not be kept right while both are written.
SLACK_BYTES = CACHE_LINE_BYTES - ALIGNMENT

_TABLE_ROW_BYTES = 16
_PORT_BYTES = 24  # its offset, and its row in the self-test
# For a Cortex-M55 at -Os, the self-test included.
_MODULE_CODE_BYTES = 1024
_MODEL_CODE_BYTES = 384
_OPERAND_CODE_BYTES = 48  # of a function on the CPU
_CONVERSION_CODE_BYTES = 128


@dataclass(frozen=True)
class Firmware:
    constants: bytes
    arena_bytes: int  # ends with a stand-in for the fast memory, for a driver that has none
    kept_bytes: int
    fast_bytes: int
    fast_offset: int  # of the stand-in, and so the size of the NPU's region for the arena
    routines: tuple[Routine, ...]

    @property
    def npu(self) -> str:
        return read_payload(self.routines[0].commands).npu

    @property
    def has_resident_commands(self) -> bool:
        return self.routines[0].commands_offset is not None

    @property
    def verbs(self) -> frozenset[str]:
        """The names of those that it needs code for."""
        actions = (action for each in self.routines for action in each.at_init + each.at_run)
        return frozenset(action.verb.name for action in actions)

    @property
    def flash_bytes(self) -> int:
        """At most this, once it is built."""
        return len(self.constants) + _MODULE_CODE_BYTES + sum(map(_flash_bytes, self.routines))

    @property
    def crc32(self) -> int:
        return zlib.crc32(
            b"".join([self.constants, *(each.commands + each.data for each in self.routines)])
        )


def firmware_of(graph: CascaderGraph, program: Program, device: Device) -> Firmware:
    """Of one model. Every constant must have values."""
    program = kept_first(program, device.arena, graph.variable_ids)
    executable = link(graph, program, device)
    return module_of(
        [routine_of(executable)],
        executable.constants,
        extent_bytes=program.extent_bytes(device.arena),
        kept_bytes=_kept_extent(program, device, graph),
        fast_bytes=_fast_bytes(program, device),
    )


def module_of(
    routines: Sequence[Routine],
    constants: bytes,
    *,
    extent_bytes: int,
    kept_bytes: int,
    fast_bytes: int,
) -> Firmware:
    """Models in one arena, whose offsets reach `extent_bytes`, with `kept_bytes` at its start.

    No cache line may hold live bytes of two of them. The driver fetches all commands through one
    port, so they are resident for every model or for none.
    """
    assert len({each.commands_offset is None for each in routines}) == 1
    return Firmware(
        constants=constants.ljust(round_up(len(constants) or 1, ALIGNMENT), b"\0"),  # never empty
        arena_bytes=padded_arena_bytes(extent_bytes, fast_bytes),
        kept_bytes=padded_kept_bytes(kept_bytes),
        fast_bytes=fast_bytes,
        fast_offset=round_up(extent_bytes, CACHE_LINE_BYTES),
        routines=tuple(routines),
    )


def padded_arena_bytes(extent_bytes: int, fast_bytes: int = 0) -> int:
    """What the caller must give, at any multiple of 16, for offsets that reach `extent_bytes`."""
    return SLACK_BYTES + sum(round_up(n, CACHE_LINE_BYTES) for n in (extent_bytes, fast_bytes))


def padded_kept_bytes(extent_bytes: int) -> int:
    return SLACK_BYTES + round_up(extent_bytes, ALIGNMENT) if extent_bytes else 0


def arena_bytes_of(program: Program, device: Device) -> int:
    return padded_arena_bytes(program.extent_bytes(device.arena), _fast_bytes(program, device))


def kept_bytes_of(program: Program, device: Device, graph: CascaderGraph) -> int:
    return padded_kept_bytes(_kept_extent(program, device, graph))


def _kept_extent(program: Program, device: Device, graph: CascaderGraph) -> int:
    return sum(buffer.size for buffer in kept_buffers(program, device.arena, graph.variable_ids))


def _fast_bytes(program: Program, device: Device) -> int:
    return program.extent_bytes(Memory.SRAM) if device.dedicated_sram else 0


def _flash_bytes(routine: Routine) -> int:
    tables = _TABLE_ROW_BYTES * (len(routine.at_init) + len(routine.at_run))
    tables += _PORT_BYTES * (len(routine.inputs) + len(routine.outputs))
    operands = sum(len(each.reads) + len(each.writes) for each in routine.functions)
    code = _MODEL_CODE_BYTES + _OPERAND_CODE_BYTES * operands
    code += _CONVERSION_CODE_BYTES * (len(routine.functions) - len(routine.supplied))
    return len(routine.commands) + len(routine.data) + tables + code
