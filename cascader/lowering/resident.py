"""Constants and commands that stay in SRAM from one inference to the next.

A constant is named here by its offset in flash, which is the same each time a floorplan is lowered.
"""

from collections.abc import Collection
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.synchronise import synchronise
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Layout, Memory
from cascader.integers import round_up
from cascader.lowering.floorplan import Floorplan
from cascader.lowering.lower import lower
from cascader.program.kept import kept_first
from cascader.program.nesting import is_junction
from cascader.program.steps import COMMANDS_BUFFER, Buffer, CpuStep, Holding, Program

_PAYLOAD_HEADER_BYTES = 32  # what the driver reads before the commands of each call
# At most what `backends.looping` adds: a kernel, waits and branches, and a copy for each tensor.
_JUNCTION_BYTES, _TRANSFER_BYTES = 512, 64


class Residents(NamedTuple):
    constants: frozenset[int] = frozenset()
    commands: bool = False


def lower_with(
    residents: Residents, floorplan: Floorplan, budget_bytes: int, device: Device
) -> Program:
    """`budget_bytes` is for all but the residents, which lie below the rest with the state."""
    program = with_copies(lower(floorplan, budget_bytes, residents.constants), residents.constants)
    variables = floorplan.problem.graph.variable_ids
    program = with_commands(program, payload_bytes(program)) if residents.commands else program
    program = synchronise(kept_first(program, Memory.SRAM, variables), device)
    return with_room_for_commands(program, device)


def with_room_for_commands(program: Program, device: Device) -> Program:
    """With all that lies above resident commands moved up, if they have outgrown their room.

    Addresses decide which registers are written again, so one move may call for another.
    """
    while True:
        room = next((b for b in program.buffers if b.copy_of == COMMANDS_BUFFER), None)
        if room is None or (lacking := payload_bytes(program) - room.size) <= 0:
            return program
        buffers = [
            replace(b, offset=b.offset + lacking)
            if b.memory is room.memory and b.offset > room.offset
            else b
            for b in program.buffers
        ]
        buffers[room.id] = replace(room, size=room.size + lacking)
        program = synchronise(program._replace(buffers=tuple(buffers)), device)


def with_copies(program: Program, offsets: Collection[int]) -> Program:
    """Each of these constants' buffers becomes a copy above the rest of SRAM, with a new home.

    The steps name the same buffers as before, and so read the copies.
    """
    buffers, top = list(program.buffers), program.extent_bytes(Memory.SRAM)
    places: dict[int, int] = {}
    for home in program.buffers:
        if home.memory is not Memory.FLASH or home.offset not in offsets or not home.size:
            continue
        size = round_up(home.size, ALIGNMENT)
        if home.offset not in places:  # equal operands share a home, and so a copy
            places[home.offset], top = top, top + size
        copy = replace(home, memory=Memory.SRAM, offset=places[home.offset], size=size)
        buffers[home.id] = replace(copy, encoding=None, copy_of=len(buffers))
        buffers.append(replace(home, id=len(buffers)))
    return Program(tuple(buffers), program.steps)


def with_commands(program: Program, size: int) -> Program:
    place = len(program.buffers), None, Memory.SRAM, program.extent_bytes(Memory.SRAM), size
    room = Buffer(*place, Holding.WHOLE, Layout.NHWC, copy_of=COMMANDS_BUFFER)
    return Program((*program.buffers, room), program.steps)


def payload_bytes(program: Program) -> int:
    """Of all calls of the driver, each aligned."""
    sizes = [0]
    for step in program.steps:
        if not isinstance(step, CpuStep):
            sizes[-1] += step.command_bytes
        elif is_junction(step):
            sizes[-1] += _JUNCTION_BYTES + _TRANSFER_BYTES * len(step.reads)
        else:
            sizes.append(0)
    return sum(round_up(_PAYLOAD_HEADER_BYTES + size, ALIGNMENT) for size in sizes if size)
