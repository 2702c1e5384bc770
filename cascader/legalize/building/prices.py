"""What the cycle model says of a form, so that a rewrite is made only where it pays.

Each is one step on whole maps, as a rule in SRAM. Weights count a byte each whatever their values,
so that a model has one graph with its values and without.
"""

import math

from msgspec.structs import replace

from cascader.device.cycles import best_blocks
from cascader.device.description import Device, Npu
from cascader.device.job import Job, Operand
from cascader.device.memory import BRICK, Layout, Memory
from cascader.errors import InputError
from cascader.graph.task import NpuTask
from cascader.operators.geometry import Shape
from cascader.operators.npu import ELEMENT_BYTES, UNIT, Kind, Operation

Memories = tuple[Memory, Memory]  # of the input and of the result
_IN_SRAM = Memory.SRAM, Memory.SRAM


def output_lanes(npu: Npu) -> int:
    """Channels that are finished together, however few there are."""
    return min(block.depth for block in npu.micro_blocks) * npu.cores


def task_cycles(device: Device, task: NpuTask) -> float:
    """With every map in NHWC."""
    if task.filter:
        task = replace(task, filter=replace(task.filter, weights=None, assumed_ratio=1.0))
    homes = [(Memory.SRAM, Layout.NHWC)] * len(task.element_bytes)
    return _cycles(device, task.job(device, homes, Memory.SRAM), task.write.shape)


def conv_cycles(
    device: Device,
    operation: Operation,
    depth: int,
    result: Shape,
    *,
    in_nhwc: bool = False,
    memories: Memories = _IN_SRAM,
) -> float:
    """Of `operation`, window and all, over `depth` channels. Deep maps are taken to be bricks."""

    def operand(channels: int, dtype: str, memory: Memory) -> Operand:
        if in_nhwc or channels < BRICK:
            return Operand(memory, Layout.NHWC, channels * ELEMENT_BYTES[dtype])
        return Operand(memory, Layout.NHCWB16, BRICK * ELEMENT_BYTES[dtype])

    maps = (
        operand(depth, operation.ifm_dtype, memories[0]),
        operand(result.depth, operation.ofm_dtype, memories[1]),
    )
    taps = operation.window.height * operation.window.width
    return _cycles(device, Job(operation, depth, *maps, None, Memory.SRAM, taps * depth), result)


def copy_cycles(
    device: Device,
    dtype: str,
    shape: Shape,
    pitches: tuple[int, int],
    memories: Memories = _IN_SRAM,
) -> float:
    """`pitches` are the elements from one pixel to the next, as read and as written.

    Such copies come in runs in which none waits for another, so each starts as the last one ends.
    """
    sides = zip(memories, pitches, strict=True)
    read, written = (Operand(m, Layout.NHWC, pitch * ELEMENT_BYTES[dtype]) for m, pitch in sides)
    copy = Operation(Kind.AVERAGE_POOL, dtype, dtype, output_scale=UNIT)
    return _cycles(device, Job(copy, shape.depth, read, written), shape, waits=False)


def _cycles(device: Device, job: Job, shape: Shape, *, waits: bool = True) -> float:
    try:
        (block,) = best_blocks(device, job, [shape])
    except InputError:  # no block fits, so the form is no choice
        return math.inf
    return block.cycles if waits else max(block.head, block.body)
