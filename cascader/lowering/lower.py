"""Turns a floorplan into a program. `engine/src/lowering/` does the work."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from cascader.device.memory import Layout, Memory
from cascader.lowering.cpu_steps import stripe_step
from cascader.lowering.floorplan import Floorplan
from cascader.lowering.host import Host
from cascader.operators.geometry import Shape
from cascader.program.rows import StepRow
from cascader.program.steps import Buffer, Encoding, Holding, Program, Step


class _BufferRow(NamedTuple):
    tensor: int | None
    memory: Memory
    offset: int
    size: int
    mode: Holding
    layout: Layout
    shape: Shape | None
    encoding: tuple[int, tuple[int, int], int, int] | None  # Part, channels, block depth and mode


def lower(floorplan: Floorplan, budget_bytes: int, resident: Collection[int] = ()) -> Program:
    """SRAM up to `budget_bytes` that the floorplan leaves free is used to fetch weights ahead.

    Constants at the offsets in `resident` are read where they are, as `lowering.resident` needs.
    """
    return _program("lower", floorplan, budget_bytes, resident)


def outline(floorplan: Floorplan, budget_bytes: int) -> Program:
    """The same buffers, with only enough steps to tell which of them each call reads and writes."""
    return _program("outline", floorplan, budget_bytes)


def _program(function: str, floorplan: Floorplan, *arguments: object) -> Program:
    posed, result = floorplan.posed, tuple[list[_BufferRow], list[StepRow]]
    homes, rows = posed.call(function, result, floorplan.handle, *arguments)
    buffers = (_buffer(posed.host, *each) for each in enumerate(homes))
    return Program(tuple(buffers), tuple(_steps(posed.host, rows)))


def _buffer(host: Host, number: int, row: _BufferRow) -> Buffer:
    if row.encoding is None:
        return Buffer(number, *row[:-1])
    part, (start, stop), block_depth, mode = row.encoding
    encoding = Encoding(part, start, stop, block_depth, *host.workloads[part].dataflows[mode])
    return Buffer(number, *row[:-1], encoding)


def _steps(host: Host, rows: Iterable[StepRow]) -> Iterator[Step]:
    done: Counter[int] = Counter()  # the elements of each Part that runs on the CPU in stripes
    for row in rows:
        if row.unit == "kernel":
            yield host.kernel(row)
        elif row.unit == "dma":
            waits = {"dma_wait": row.dma_wait, "kernel_wait": row.kernel_wait}
            yield replace(host.transfer(row), **waits, command_bytes=row.command_bytes)
        elif row.ofm is None:
            yield host.whole_step(row.part)
        else:
            yield stripe_step(host.stages[row.part], host.whole_step(row.part), row, done[row.part])
            done[row.part] += row.ofm.shape.elements
