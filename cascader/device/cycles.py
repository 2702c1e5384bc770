"""The best block for a step, and the cycles of steps, as the engine's cycle model gives them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from cascader.device.blocks import choose_traversal
from cascader.device.description import Device, Npu
from cascader.device.job import Dataflow, Job, WeightFormat
from cascader.device.memory import Memory
from cascader.device.workload import Formats, Work, Workload, device_handle, workload_of
from cascader.engine.calling import call
from cascader.operators.geometry import NO_PADDING, Padding, Shape


class Block(NamedTuple):
    shape: Shape
    dataflow: Dataflow
    cycles: int  # of one step that waits for the one before
    head: float  # before its busiest unit is at work
    body: float  # for which that unit is


class Cost(NamedTuple):
    """The cycles of an NPU step, without its commands."""

    head: float
    body: float
    tail: float
    mac: float
    array: float  # the same, with its waits for the weight decoder
    output: float
    store: float
    ports: tuple[float, float]  # for which it keeps the SRAM port and the external port busy

    @property
    def cycles(self) -> float:
        return self.head + self.body + self.tail


def workload_for(npu: Npu, job: Job, formats: Formats = ()) -> Workload:
    """With every way to do the job, unless `formats` has fewer."""
    operation, depth = job.operation, job.ifm_depth
    formats = formats or tuple(
        (Dataflow(choose_traversal(npu, operation, depth, sparse), None, sparse, fast), size)
        for size, sparse, fast in (WeightFormat(job.weight_bytes_per_channel), *job.other_formats)
    )
    links = tuple((link, bool(operands)) for link, operands in job.chain)
    broadcast = (job.ifm2 or job.ifm).broadcast
    work = Work(operation, depth, job.ifm2 is not None, links, formats, broadcast, job.pixels)
    return workload_of(npu, work)


def best_blocks(device: Device, job: Job, shapes: Sequence[Shape]) -> list[Block]:
    """For each output box, the fastest legal block, and the cycles of a step that uses it.

    The step is taken to wait for the one before it, and its commands are fetched while that one
    runs.
    """
    workload = workload_for(device.npu, job)
    given = device_handle(device), _placed(workload, job), shapes
    found = call("best_blocks", list[tuple[Shape, int, int, float, float]], *given)
    return [Block(each[0], workload.dataflows[each[1]], *each[2:]) for each in found]


def cost_block(
    device: Device,
    job: Job,
    shape: Shape,
    block: Shape,
    dataflow: Dataflow,
    padding: Padding = NO_PADDING,
) -> Cost:
    """The cost of a step that computes `shape` in the given block, legal or not."""
    workload = workload_for(device.npu, job, ((dataflow, job.weight_bytes_per_channel),))
    given = device_handle(device), _placed(workload, job), shape, block, padding
    return call("cost_block", Cost, *given)


@lru_cache(maxsize=8192)
def dma_cycles(
    device: Device, source: Memory, destination: Memory | None, length_bytes: int
) -> int:
    """Latencies included. A destination of None is the NPU's table memory."""
    return call("dma_cycles", int, device_handle(device), source, destination, length_bytes)


def _placed(workload: Workload, job: Job) -> tuple[object, ...]:
    chained = (operand for _, operands in job.chain for operand in operands)
    inputs = [job.ifm, *filter(None, [job.ifm2]), *chained]
    return workload.handle, inputs, job.ofm, job.weight_memory
