"""What one step costs and moves, from its own fields alone."""

import math
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cascader.device.cycles import cost_block, dma_pace, dma_transfers
from cascader.device.description import Device
from cascader.device.job import Chain, Dataflow, Job, Operand
from cascader.device.memory import Layout, Memory
from cascader.device.pace import Pace
from cascader.device.pipeline import Cost
from cascader.device.transfers import Transfer
from cascader.integers import ceil_div
from cascader.operators.geometry import Padding, Shape
from cascader.operators.npu import (
    ELEMENT_BYTES,
    READS_ALL_CHANNELS,
    WEIGHTED,
    Kind,
    Operation,
    Sampling,
)
from cascader.operators.reach import Reach, reaches
from cascader.program.steps import TABLE_BUFFER, CpuStep, DmaStep, FeatureMap, NpuStep, Program

_NOTICEABLE = 1.25  # the slowing of the MAC array from which the weight decoder gets the blame


class Bound(StrEnum):
    """What limits a step's speed."""

    MACS = "MACs"
    DECODER = "weight decoding"
    OUTPUT = "output rate"
    SRAM = "SRAM"
    FLASH = "flash"
    DRAM = "DRAM"
    OVERHEAD = "step overhead"
    COMMANDS = "command fetch"
    DMA = "waiting for DMA"
    CPU = "CPU"


class Counts(NamedTuple):
    """The work of one step. Bytes are those of elements; beats are what the ports really carry."""

    macs: int = 0
    ifm_bytes: int = 0
    ifm2_bytes: int = 0
    weight_bytes: int = 0
    write_bytes: int = 0
    sram_read_beats: int = 0
    sram_write_beats: int = 0
    external_read_beats: int = 0
    external_write_beats: int = 0


class StepCost(NamedTuple):
    pace: Pace
    bound: Bound
    counts: Counts


Placed = tuple[Memory, Layout, int, Shape]  # of a feature map, with its stride between pixels
Constants = tuple[Memory | None, int, int]  # where they lie; the bytes of weights, and of scales
Signature = tuple[
    Operation, Shape, Dataflow, Padding, Placed, Placed, Placed | None, Constants, Chain
]


def cost_steps(program: Program, device: Device) -> tuple[list[StepCost], list[int]]:
    """The distinct costs among a program's steps, and for each step the index of its own."""
    memories = [buffer.memory for buffer in program.buffers]
    known: dict[Signature, int] = {}
    costs: list[StepCost] = []
    rows: list[int] = []
    for step in program.steps:
        row = len(costs)
        if isinstance(step, NpuStep):
            key = signature(step, memories)
            row = known.setdefault(key, row)
            if row == len(costs):
                costs.append(kernel_cost(device, key))
        elif isinstance(step, DmaStep):
            source, target = step.source.buffer, step.destination.buffer
            destination = None if target == TABLE_BUFFER else memories[target]
            costs.append(_dma_cost(device, memories[source], destination, step.source.length))
        else:
            costs.append(_cpu_cost(step))
        rows.append(row)
    return costs, rows


def signature(step: NpuStep, memories: Sequence[Memory]) -> Signature:
    """Everything that a step's cost depends on. `memories` is indexed by buffer."""
    ifm, ofm, ifm2 = step.ifm, step.ofm, step.ifm2
    weight_memory, weight_bytes, scale_bytes = None, 0, 0
    for span in step.weights:
        weight_memory = memories[span.buffer]
        weight_bytes += span.length
    for span in step.scales:
        scale_bytes += span.length
    return (
        step.operation,
        step.block,
        step.dataflow,
        Padding(-step.phase[0], -step.phase[1]) if step.operation.resampling else step.padding,
        (memories[ifm.buffer], ifm.layout, ifm.stride_x, ifm.shape),
        (memories[ofm.buffer], ofm.layout, ofm.stride_x, step.computed),
        None if ifm2 is None else (memories[ifm2.buffer], ifm2.layout, ifm2.stride_x, ifm2.shape),
        (weight_memory, weight_bytes, scale_bytes),
        _chain(step, memories) if step.chain else (),
    )


def _chain(step: NpuStep, memories: Sequence[Memory]) -> Chain:
    def operand(each: FeatureMap) -> Operand:
        placed = (memories[each.buffer], each.layout, each.stride_x, each.shape)
        return _second_operand(placed, step.computed)

    return tuple(
        (link.operation, (operand(link.operand),) if link.operand else ()) for link in step.chain
    )


@lru_cache(maxsize=1 << 15)
def kernel_cost(device: Device, key: Signature) -> StepCost:
    operation, block, dataflow, padding, ifm, ofm, ifm2, constants, chain = key
    weight_memory, weight_bytes, _ = constants
    shape = ofm[3]
    job = Job(
        operation,
        ifm[3].depth,
        Operand(*ifm[:3]),
        Operand(*ofm[:3]),
        None if ifm2 is None else _second_operand(ifm2, shape),
        weight_memory,
        weight_bytes / shape.depth,
        chain=chain,
    )
    cost = cost_block(device, job, shape, block, dataflow, padding)
    counts = Counts(*_elements(key), *_beats(cost.transfers))
    return StepCost(Pace._make(map(float, cost.pace)), _bound(device, cost), counts)


@lru_cache(maxsize=1 << 13)
def _dma_cost(device: Device, source: Memory, destination: Memory | None, length: int) -> StepCost:
    transfers = dma_transfers(device, source, destination, length)
    counts = Counts(0, 0, 0, length, length, *_beats(transfers))
    return StepCost(dma_pace(device, source, destination, length), Bound.DMA, counts)


def _cpu_cost(step: CpuStep) -> StepCost:
    read, written = step.bytes_moved
    counts = Counts(step.macs, ifm_bytes=sum(read), write_bytes=written)
    return StepCost(Pace(0, step.cycles), Bound.MACS if step.on_npu else Bound.CPU, counts)


def _second_operand(placed: Placed, result: Shape) -> Operand:
    memory, layout, stride_x, shape = placed
    height, width, depth = (own == 1 < full for own, full in zip(shape, result, strict=True))
    return Operand(memory, layout, stride_x, (height, width, depth))


def _bound(device: Device, cost: Cost) -> Bound:
    if cost.head + cost.tail > cost.body:
        return Bound.OVERHEAD
    external = Bound.DRAM if device.constant_bus.name == "Dram" else Bound.FLASH
    by_port = (Bound.SRAM, external)
    limits = [
        (cost.array, Bound.DECODER if cost.array > _NOTICEABLE * cost.mac else Bound.MACS),
        (cost.output, Bound.OUTPUT),
        *zip(cost.ports, by_port, strict=True),
        *((each.cycles, by_port[each.port]) for each in cost.transfers),
    ]
    return max(limits, key=lambda limit: limit[0])[1]


def _beats(transfers: Sequence[Transfer]) -> tuple[int, int, int, int]:
    beats = [0.0] * 4
    for each in transfers:
        beats[2 * each.port + each.is_write] += each.beats
    return round(beats[0]), round(beats[1]), round(beats[2]), round(beats[3])


def operand_elements(step: NpuStep, operand: FeatureMap) -> int:
    """How many it reads of an elementwise operand. Each block reads anew what is broadcast."""
    axes = zip(operand.shape, step.computed, step.block, strict=True)
    return math.prod(own if own > 1 else ceil_div(full, block) for own, full, block in axes)


def _elements(key: Signature) -> tuple[int, int, int, int, int]:
    """MACs, and the bytes of ifm, other inputs, weights with scales, and ofm."""
    operation, block, _, padding, ifm, ofm, ifm2, (_, weight_bytes, scale_bytes), chain = key
    source, shape, window, kind = ifm[3], ofm[3], operation.window, operation.kind
    down, across, deep = counts = tuple(map(ceil_div, shape, block))
    along = _reaches(operation, padding, source, shape)
    rows, columns = map(_lines_read, along, shape, block)
    channels = source.depth * deep if kind in READS_ALL_CHANNELS else source.depth
    others = [(link, each) for link, operands in chain for each in operands]
    if ifm2 is not None and kind is not Kind.MATMUL:
        others.append((operation, _second_operand(ifm2, shape)))
    other_bytes = sum(
        ELEMENT_BYTES[reader.ifm2_dtype or reader.ifm_dtype]
        * math.prod(
            n if is_one else m for is_one, n, m in zip(each.broadcast, counts, shape, strict=True)
        )
        for reader, each in others
    )
    size = ELEMENT_BYTES[operation.ifm_dtype]
    if kind is Kind.MATMUL:
        other_bytes += shape.depth * source.depth * size * down * across
    taps = window.height * window.width * (source.depth if kind in READS_ALL_CHANNELS else 1)
    last = chain[-1][0] if chain else operation
    return (
        shape.elements * taps if kind in WEIGHTED or kind is Kind.MATMUL else 0,
        rows * columns * channels * size,
        other_bytes,
        (weight_bytes + scale_bytes) * down * across,
        shape.elements * ELEMENT_BYTES[last.ofm_dtype],
    )


def _reaches(operation: Operation, padding: Padding, read: Shape, written: Shape) -> list[Reach]:
    """Of a block's rows and columns. One of a resize reads little, even if no stripe could."""
    if operation.resampling is None:
        return [*reaches(operation, padding, read, written)[:2]]
    sampling, *ratios = operation.resampling
    bilinear, nearest = sampling is Sampling.BILINEAR, sampling is Sampling.NEAREST
    return [
        Reach(extent, inputs, 1 + outputs * bilinear, before - outputs // 2 * nearest, outputs)
        for extent, (outputs, inputs), before in zip(read, ratios, padding, strict=False)
    ]


@lru_cache(maxsize=4096)
def _lines_read(reach: Reach, extent: int, block: int) -> int:
    """Stored rows (or columns) under each block's windows, summed over the blocks of one axis."""
    starts = np.arange(0, extent, block)
    low, high = reach.needed(starts, np.minimum(starts + block, extent))
    return int(np.maximum(high - low, 0).sum())
