"""Steps as the engine takes and gives them. `engine/src/program/steps.hpp` mirrors these."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from cascader.device.description import Npu
from cascader.device.job import Dataflow
from cascader.device.workload import Links, Work, workload_of
from cascader.engine.calling import Handle
from cascader.operators.geometry import NO_PADDING, Padding, Shape
from cascader.operators.npu import Operation
from cascader.program.steps import (
    TABLE_SLOT_BYTES,
    DmaStep,
    FeatureMap,
    NpuStep,
    Program,
    Span,
    Step,
)

_NOWHERE = Shape(0, 0, 0)
_LEAST_WASTEFUL = -1


class StepRow(NamedTuple):
    unit: Literal["kernel", "dma", "cpu", "own"]
    part: int = 0
    workload: Any = None  # a handle on the way in
    mode: int = _LEAST_WASTEFUL
    inputs: Sequence[FeatureMap] = ()
    ofm: FeatureMap | None = None
    block: Shape = _NOWHERE
    origin: Shape = _NOWHERE
    padding: Padding = NO_PADDING  # of a resize: its phase, negated
    weights: tuple[Span, ...] = ()  # of a transfer: its source, its destination, and all it reads
    scales: tuple[Span, ...] = ()
    tables: Sequence[tuple[int, int]] = ()  # the table memory that it reads
    block_dependency: int = 0
    dma_wait: int | None = None
    kernel_wait: int | None = None
    command_bytes: int = 0
    cycles: int = 0


def rows_of(program: Program, npu: Npu) -> tuple[object, list[StepRow]]:
    addresses = [(buffer.memory, buffer.offset) for buffer in program.buffers]
    return addresses, [row_of(step, npu) for step in program.steps]


def row_of(step: Step, npu: Npu) -> StepRow:
    if isinstance(step, NpuStep):
        return _kernel_row(step, npu)
    if isinstance(step, DmaStep):
        return StepRow(
            "dma",
            step.part or 0,
            weights=(step.source, step.destination, *step.reads),
            dma_wait=step.dma_wait,
            kernel_wait=step.kernel_wait,
            command_bytes=step.command_bytes,
        )
    return StepRow("own" if step.on_npu else "cpu", cycles=step.cycles)


def _kernel_row(step: NpuStep, npu: Npu) -> StepRow:
    operation, (y, x) = step.operation, step.phase
    links = tuple((link.operation, link.operand is not None) for link in step.chain)
    form = operation, step.ifm.shape.depth, step.ifm2 is not None, links, step.dataflow
    tables = [
        (slot * TABLE_SLOT_BYTES, slot * TABLE_SLOT_BYTES + size)
        for each, slot in step.operations
        if (size := each.table_bytes)
    ]
    return StepRow(
        "kernel",
        workload=_workload(npu, *form),
        inputs=step.inputs,
        ofm=step.ofm,
        block=step.block,
        padding=Padding(-y, -x) if operation.resampling else step.padding,
        weights=step.weights,
        scales=step.scales,
        tables=tables,
        block_dependency=step.block_dependency,
        dma_wait=step.dma_wait,
        kernel_wait=step.kernel_wait,
        command_bytes=step.command_bytes,
    )


@lru_cache(maxsize=4096)
def _workload(
    npu: Npu, operation: Operation, ifm_depth: int, has_ifm2: bool, links: Links, dataflow: Dataflow
) -> Handle:
    return workload_of(npu, Work(operation, ifm_depth, has_ifm2, links, ((dataflow, 0),))).handle
