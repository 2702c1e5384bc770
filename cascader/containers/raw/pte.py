"""Reads the Ethos-U delegates out of an ExecuTorch program, without ExecuTorch."""

import re
import struct
from typing import NamedTuple

from msgspec.structs import replace

from cascader.containers.compiled import DESCRIPTION, CompiledModel
from cascader.containers.raw import delegate
from cascader.containers.raw.call import compiled_of
from cascader.device.memory import Memory
from cascader.errors import InputError
from cascader.frontends.tflite.flatbuffer import Flatbuffer, Table

BACKEND_ID = "EthosUBackend"
SPEC_KEY = "cascader"  # of the compile spec that marks a delegate as ours

_FLAGS_KEY = "compile_flags"
_EXTENDED_HEADER = struct.Struct("<8x4s12xQ")  # its mark, and where the segments begin
_KERNEL_CALL, _IN_SEGMENT = 1, 1


class TorchProgram(NamedTuple):
    """Over all of a file's methods."""

    delegates: list[bytes]  # those for an Ethos-U
    are_ours: bool
    other_operators: list[str]  # kernels on the CPU, and the delegates of other back ends
    planned_bytes: int  # the program's own tensors, in the method that needs most
    flags: tuple[str, ...]  # Vela's, from the first delegate's compile spec


def recognises(data: bytes) -> bool:
    return data.startswith(delegate.FIRST_BLOCK) or re.match(rb".{4}ET\d\d", data, re.S) is not None


def parse(data: bytes) -> CompiledModel:
    """`data` is a whole program, or one delegate."""
    if data.startswith(delegate.FIRST_BLOCK):
        model = compiled_of([delegate.unpack(data)], "An ExecuTorch delegate", data)
        return replace(model, stored_bytes=len(data))
    found = read_program(data)
    if not found.delegates:
        raise InputError(f"it has no delegate for {BACKEND_ID}, so nothing runs on an Ethos-U")
    calls = [*map(delegate.unpack, found.delegates)]
    model = compiled_of(calls, DESCRIPTION if found.are_ours else "Vela", data)
    buffers = tuple(
        replace(b, size=b.size + found.planned_bytes) if b.memory is Memory.IO else b
        for b in model.program.buffers
    )
    program = model.program._replace(buffers=buffers)
    others = tuple(found.other_operators)
    return replace(
        model,
        program=program,
        outside_operators=others,
        vela_flags=found.flags,
        stored_bytes=len(data),
    )


def read_program(data: bytes) -> TorchProgram:
    """The numbers are the slots of ExecuTorch's program.fbs."""
    root = Flatbuffer(data).root()
    methods = root.tables(1)
    entries = [entry for method in methods for entry in method.tables(7)]
    ours = [entry for entry in entries if entry.text(0) == BACKEND_ID]
    others = [entry.text(0) for entry in entries if entry not in ours]
    specs = {each.text(0): bytes(each.data(1)) for entry in ours[:1] for each in entry.tables(2)}
    return TorchProgram(
        [_contents(root, entry.table(1), data) for entry in ours],
        any(spec.text(0) == SPEC_KEY for entry in ours for spec in entry.tables(2)),
        [name for method in methods for name in _kernels(method)] + others,
        max((sum(max(n, 0) for n in method.numbers(8, "q")) for method in methods), default=0),
        tuple(specs.get(_FLAGS_KEY, b"").decode(errors="replace").split()),
    )


def _contents(root: Table, reference: Table | None, data: bytes) -> bytes:
    if reference is None:
        raise ValueError("a delegate has no data")
    index = reference.number(1, "I")
    if reference.number(0, "b") != _IN_SEGMENT:
        return bytes(root.tables(3)[index].data(0))
    mark, base = _EXTENDED_HEADER.unpack_from(data)
    if not mark.startswith(b"eh"):
        raise ValueError("it has segments, but no header for them")
    segment = root.tables(4)[index]
    start: int = base + segment.number(0, "Q")
    return data[start : start + segment.number(1, "Q")]


def _kernels(method: Table) -> list[str]:
    names = [operator.text(0) for operator in method.tables(6)]
    instructions = (each for chain in method.tables(5) for each in chain.tables(2))
    calls = (each.table(1) for each in instructions if each.number(0, "B") == _KERNEL_CALL)
    return [names[call.number(0, "i")] for call in calls if call]
