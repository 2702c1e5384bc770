"""The branches of a command stream, whose targets are bytes, as the `jump`s of its steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.command_set import CommandSet
from cascader.errors import InputError
from cascader.program.steps import DmaStep, Jump, NpuStep


class Branch(NamedTuple):
    target: int
    conditional: bool
    end: int  # of its command, and so where a condition that fails goes on


def jump_bytes(commands: CommandSet, jump: Jump) -> int:
    return len(encode_jump(commands, jump, 0, 0))


def encode_jump(commands: CommandSet, jump: Jump, if_true: int, otherwise: int) -> bytes:
    """As Vela does, it awaits all that is in flight, and never falls through."""
    branch = commands["OP_BRANCH"]
    waits = commands["OP_KERNEL_WAIT"].encode(0) + commands["OP_DMA_WAIT"].encode(0)
    first = branch.encode(branch.pack(if_true, True)) if jump.is_conditional else b""
    return waits + first + branch.encode(branch.pack(otherwise, False))


def with_jumps(
    steps: Sequence[NpuStep | DmaStep], starts: Sequence[int], branches: Mapping[int, Branch]
) -> list[NpuStep | DmaStep]:
    """`starts` are those of each step's commands, and last of the stop.

    `branches` are by where their commands start, waits included.
    """
    positions = {start: position for position, start in enumerate(starts)}

    def follow(offset: int, is_true: bool) -> int:
        for _ in range(len(branches) + 1):
            if offset in positions:
                return positions[offset]
            if offset not in branches:
                raise InputError(f"a branch leads to byte {offset}, where no operation starts")
            target, conditional, end = branches[offset]
            offset = target if is_true or not conditional else end
        raise InputError("its branches lead round in a circle")

    if 0 in branches:
        raise InputError("its command stream branches before it has a condition")
    found = list(steps)
    for position, step in enumerate(steps):
        if (end := starts[position] + step.command_bytes) in branches:
            jump = Jump(*(follow(end, is_true) - position for is_true in (True, False)))
            size = starts[position + 1] - starts[position]
            found[position] = replace(step, jump=jump, command_bytes=size)
    return found
