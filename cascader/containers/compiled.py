"""A compiled model of any format, Vela's or ours, read as a program."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from cascader.backends.payload import Payload
from cascader.backends.regions import FIRST_TENSOR_REGION, Locate
from cascader.device.memory import ALIGNMENT, Memory
from cascader.errors import InputError
from cascader.integers import round_up
from cascader.program.steps import CpuStep, Program, Span

MEMORIES = (Memory.FLASH, Memory.SRAM, Memory.DRAM, Memory.IO)  # by buffer id
DESCRIPTION = "Compiled by Cascader"
PROVEN_DESCRIPTION = f"{DESCRIPTION}, within what Arm's compilers emit"  # `verify` holds it to that


class PlacedTensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    span: Span
    is_variable: bool
    resting: int | None = 0  # what the runtime first fills a variable with; None if not known
    source: int | None = None  # the original model's number for it, where the file says


class CompiledOperator(NamedTuple):
    """An operator of the file: a run of NPU steps, or one CPU step."""

    on_npu: bool
    inputs: tuple[int, ...]  # tensor indices, less commands, regions and omitted inputs
    outputs: tuple[int, ...]
    steps: range  # of a WHILE or an IF: its three junctions, and between those what it calls
    called: tuple["Callee", ...] = ()


class Callee(NamedTuple):
    """A subgraph of a WHILE or an IF. Its tensors are numbered on from those before it."""

    subgraph: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[CompiledOperator, ...]


def _callees(operators: Sequence[CompiledOperator]) -> Iterator[Callee]:
    for callee in (each for operator in operators for each in operator.called):
        yield from (callee, *_callees(callee.operators))


class CompiledModel(Struct, frozen=True):
    """`program` has one buffer for each of `MEMORIES`, some of them empty.

    Flash holds the NPU's constants and then the CPU's. Tensors that the file leaves the runtime to
    place lie side by side in `Memory.IO`. A CPU step's `source` is its index in `operators`, or
    within a callee its number through all subgraphs. It has no estimate of its cycles.
    """

    npu: str  # "ethos-u55-256"
    program: Program
    flash: bytes
    tensors: tuple[PlacedTensor, ...]
    operators: tuple[CompiledOperator, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    dedicated_sram: bool
    # False if the metadata that places tensors is absent or stale, and the file cannot run. Vela
    # writes such a file from a model that has that metadata already.
    is_placed: bool
    description: str  # names the compiler
    data: bytes  # the whole file
    kept: bytes = b""  # the start of the arena, if the model itself fills that before the first run
    residents: tuple[int, ...] = ()  # tensors that stand for the constants among those bytes
    is_sealed: bool | None = None  # whether a .tflite claims to keep the rules of its runtimes
    is_typed: bool = True  # if not, it gives only the size of an element, and pads every shape
    outside_operators: tuple[str, ...] = ()  # in the file, but neither placed nor replayed
    vela_flags: tuple[str, ...] = ()  # that it was compiled with, if the file states them
    calls_functions: bool = False  # its CPU operators are C, which no runtime here can run
    arena_bytes: int | None = None  # if the file states what its runtime must be given
    stored_bytes: int | None = None  # what it takes in a firmware, if that is not the bare arrays
    packed_operands: bool = False  # Linux runs it, and keeps nothing in the arena between calls

    @property
    def callees(self) -> list[Callee]:
        return list(_callees(self.operators))

    @property
    def all_operators(self) -> list[CompiledOperator]:
        return [*self.operators, *(each for callee in self.callees for each in callee.operators)]

    @property
    def command_bytes(self) -> int:
        return sum(s.command_bytes for s in self.program.steps if not isinstance(s, CpuStep))


def locate_regions(payload: Payload, inputs: Sequence[Span], outputs: Sequence[Span]) -> Locate:
    """Where the driver points each region, given the operands that follow the commands."""
    regions: list[Sequence[Span]] = [[span] for span in (*inputs, *outputs)]
    if payload.packed_operands:
        regions[FIRST_TENSOR_REGION:] = [inputs[FIRST_TENSOR_REGION:], outputs]
    starts = [
        np.cumsum([0, *(round_up(span.length, ALIGNMENT) for span in spans[:-1])]).tolist()
        for spans in regions
    ]

    def locate(region: int, address: int) -> tuple[int, int]:
        if region >= len(regions):
            raise InputError(f"region {region} is not an operand")
        index = bisect_right(starts[region], address) - 1
        span = regions[region][index]
        return span.buffer, span.offset - starts[region][index]

    return locate
