"""Whether a stored program may go to a board, and what can be mended without a new plan."""

from msgspec.structs import replace

from cascader.backends.neighbours import pairings
from cascader.backends.proven import unproven_steps
from cascader.backends.synchronise import with_command_bytes, with_explicit_waits
from cascader.device.description import Device, Npu
from cascader.program.steps import Program


def unsafe_steps(npu: Npu, program: Program) -> dict[str, list[int]]:
    """Each unproven combination that `mended` leaves, with the positions of the steps that use it.

    If there is any, only a new plan keeps the model to what Arm's compilers emit.
    """
    return unproven_steps(npu, program.steps)


def mended(program: Program, device: Device) -> Program:
    """The same steps at the same addresses, with all the waits that Vela would give them."""
    return with_command_bytes(with_safe_waits(program, device.npu), device)


def with_safe_waits(program: Program, npu: Npu) -> Program:
    """As `mended`, but for `command_bytes`."""
    steps = list(program.steps)
    for position, step, pairing in pairings(npu, program):
        if step.block_dependency > pairing.allowed:
            steps[position] = replace(step, block_dependency=pairing.allowed)
    return with_explicit_waits(program._replace(steps=tuple(steps)), npu)
