"""The cycles of a stage's steps before they have addresses. Users never see these.

A step costs what it will in the timeline, and follows the one before it by the timeline's own rule
(`device.pace`). What that rule needs and only addresses decide is foreseen here: the block
dependency, and the bytes of commands.
"""

from functools import lru_cache
from typing import NamedTuple

from cascader.device.blocks import demand_of
from cascader.device.cycles import (
    Block,
    best_blocks,
    block_beside,
    command_cost,
    dma_pace,
    typical_command_bytes,
)
from cascader.device.description import Device
from cascader.device.job import Job
from cascader.device.memory import ALIGNMENT, Memory
from cascader.device.pace import head_start
from cascader.device.weights import SCALE_BYTES, estimate_bytes_per_channel
from cascader.integers import ceil_div, round_up
from cascader.lowering.boxes import Steps
from cascader.operators.geometry import Shape
from cascader.operators.npu import Kind
from cascader.schedule.problem import Stage

_REPEAT_SHARE = 0.5  # of a step's commands, where the step before it was of the same stage


class Effort(NamedTuple):
    """What a stage's steps take together."""

    cycles: float
    bus_cycles: float = 0  # of those, for which they keep the constants' memory busy
    sram_cycles: float = 0
    first_cycles: float = 0  # of one step
    restart_cycles: float = 0  # that a step loses when it cannot run into the one before
    steps: int = 1


class Producer(NamedTuple):
    """The stage whose result a step reads at once."""

    shape: Shape
    block: Block
    steps: int  # that are followed so


@lru_cache(maxsize=1 << 15)
def effort_of(
    device: Device, job: Job, steps: Steps, producer: Producer | None, is_alone: bool
) -> Effort:
    """`is_alone` says that no other stage's steps come between these."""
    main, *_ = best_blocks(device, job, [shape for shape, _ in steps])
    blocks = [main, *(block_beside(device, job, shape, main) for shape, _ in steps[1:])]
    count = sum(n for _, n in steps)
    cycles = bus = sram = restart = 0.0
    waiting = min(producer.steps / count, 1) if producer else 0
    share = (1 + (count - 1) * _REPEAT_SHARE) / count if is_alone else 1
    fetch, issue_cycles = command_cost(device, int(typical_command_bytes(job) * share))
    for (shape, n), block in zip(steps, blocks, strict=True):
        pace = block.pace
        gain = head_start(pace, pace, device.npu.max_block_dependency) * (1 - waiting)
        if producer:
            dependency = _dependency(device, job, producer, shape, block)
            gain += head_start(producer.block.pace, pace, dependency) * waiting
        # The commands of later steps are fetched beside this one, at least in part.
        streaming = pace.external_cycles + fetch.bus_cycles * fetch.port / 2
        cycles += n * max(pace.head + pace.body + pace.tail - gain, issue_cycles, streaming)
        bus += n * ((pace.external_cycles if fetch.port else pace.sram_cycles) + fetch.bus_cycles)
        sram += n * pace.sram_cycles
        restart += n * gain
    return Effort(cycles, bus, sram, cycles / count, restart / count, count)


def _dependency(device: Device, job: Job, producer: Producer, shape: Shape, block: Block) -> int:
    """As `backends.block_dependency` will find it, judged by the first two loads of a step."""
    operation, npu = job.operation, device.npu
    if operation.resampling:
        return 0
    window, made = operation.window, producer.block.shape
    down, across, deep = map(ceil_div, producer.shape, made)
    slab = demand_of(npu, operation, job.ifm_depth, block.dataflow).input_depth
    rows = block.shape.height * window.stride_y + (window.span_y - window.stride_y) // 2
    step, margin = block.shape.width * window.stride_x, (window.span_x - window.stride_x) // 2
    channels = slab or block.shape.depth

    def unread(rows: int, columns: int, channels: int) -> int:
        """The producer's blocks after the last that holds any of these."""
        y, x = min(ceil_div(rows, made.height), down), min(ceil_div(columns, made.width), across)
        return ((down - y) * across + across - x) * deep + max(deep + -channels // made.depth, 0)

    first = unread(rows, step + margin, channels)
    if channels < producer.shape.depth:
        second = unread(rows, step + margin, 2 * channels)
    elif slab and block.shape.depth < shape.depth and npu.traits.reloads_input:
        second = first
    else:
        second = unread(
            rows * (1 + (block.shape.width >= shape.width)), 2 * step + margin, channels
        )
    return min(first, second + 1, npu.max_block_dependency)


def in_steps_of_one_row(stage: Stage, steps: Steps) -> Steps:
    """A product of two maps takes one row at a time."""
    if stage.task is None or stage.task.operation.kind is not Kind.MATMUL:
        return steps
    return tuple((shape._replace(height=1), count * shape.height) for shape, count in steps)


class Copy(NamedTuple):
    """One transfer of weights to SRAM."""

    size: int
    cycles: float


def copy_of(device: Device, size: int) -> Copy:
    pace = dma_pace(device, Memory.FLASH, Memory.SRAM, size)
    return Copy(size, pace.head + pace.body)


def slice_bytes(device: Device, stage: Stage, depth: int) -> int:
    """Of a stage's constant, or of `depth` channels of its weights, judged from a sample."""
    if stage.constant:
        return stage.constant.size
    if stage.task is None or stage.task.filter is None:
        return 0
    cores = device.npu.cores
    channels = ceil_div(min(depth or stage.shape.depth, stage.shape.depth), cores)
    per_channel = estimate_bytes_per_channel(device, stage.task.filter, stage.task.operation)
    return cores * sum(round_up(round(channels * n), ALIGNMENT) for n in (per_channel, SCALE_BYTES))
