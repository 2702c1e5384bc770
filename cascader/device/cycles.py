"""The best block for a step, and the cycles of steps. The search and the timeline both ask here."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import repeat
from math import ceil
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.device.blocks import (
    candidate_blocks,
    choose_traversal,
    demand_of,
    least_wasteful,
    micro_blocks_for,
    stated,
)
from cascader.device.datapath import Demand
from cascader.device.description import Device
from cascader.device.job import Dataflow, Job, WeightFormat
from cascader.device.memory import Memory
from cascader.device.pace import Pace
from cascader.device.pipeline import Cost, Setting, step_cost
from cascader.device.transfers import (
    EXTERNAL_PORT,
    SRAM_PORT,
    Amount,
    Transfer,
    linear_transfer,
    port_cycles,
)
from cascader.device.weights import SCALE_BYTES
from cascader.errors import InputError
from cascader.integers import Ints
from cascader.operators.geometry import NO_PADDING, Padding, Shape
from cascader.operators.npu import Kind

TYPICAL_COMMAND_BYTES = 96  # assumed for a step until its commands are known
_CHAINED_COMMAND_BYTES = 160  # for each operation of a chain, whose inputs are all stated anew
_LONG_LOAD_BYTES = 1 << 14
_WORTH_A_FORMAT = 0.97  # of the cycles with standard weights, which mostly take less flash


class Block(NamedTuple):
    shape: Shape
    dataflow: Dataflow
    cycles: int  # of one step that waits for the one before
    pace: Pace


def best_blocks(device: Device, job: Job, shapes: Sequence[Shape]) -> list[Block]:
    """For each output box, the fastest legal block, and the cycles of a step that uses it.

    The step is taken to wait for the one before it, and its commands are fetched while that one
    runs. Asking for many boxes at once is cheaper.
    """
    if job.operation.kind is Kind.MATMUL and any(shape.height > 1 for shape in shapes):
        rows = best_blocks(device, job, [shape._replace(height=1) for shape in shapes])
        pairs = zip(rows, shapes, strict=True)  # each row is a step of its own
        return [block._replace(cycles=block.cycles * shape.height) for block, shape in pairs]
    known = _known_blocks(device, job)
    if missing := [shape for shape in dict.fromkeys(shapes) if shape not in known]:
        known.update(zip(missing, _choose(device, job, np.array(missing)), strict=True))
    return [known[shape] for shape in shapes]


@lru_cache(maxsize=1 << 14)
def block_beside(device: Device, job: Job, shape: Shape, main: Block) -> Block:
    """For a smaller step that reads the weights which were encoded for a step in `main`."""
    [own] = best_blocks(device, job, [shape])
    alike = (own.shape.depth, own.dataflow) == (main.shape.depth, main.dataflow)
    if alike or job.weight_memory is None:
        return own
    cost = cost_block(device, job, shape, main.shape, main.dataflow)
    return main._replace(cycles=ceil(cost.cycles), pace=Pace._make(map(float, cost.pace)))


@lru_cache(maxsize=8192)
def _known_blocks(device: Device, job: Job) -> dict[Shape, Block]:
    return {}


def _choose(device: Device, job: Job, shapes: Ints) -> list[Block]:
    standard = WeightFormat(job.weight_bytes_per_channel)
    best, waits_for_decoder = _choose_for(device, job, standard, shapes)
    if not job.other_formats:
        return best
    least = _WORTH_A_FORMAT * _with_loading(device, job, standard, shapes, best)
    for format in job.other_formats:
        # A format that only decodes faster, and is no smaller, helps only a step that waits for it.
        is_smaller = format.bytes_per_channel < standard.bytes_per_channel
        tried = np.flatnonzero(waits_for_decoder | format.sparse | is_smaller)
        if len(tried):
            found, _ = _choose_for(device, job, format, shapes[tried])
            cycles = _with_loading(device, job, format, shapes[tried], found)
            for position, block, own in zip(tried.tolist(), found, cycles.tolist(), strict=True):
                if own < least[position]:
                    best[position], least[position] = block, own
    return best


def _with_loading(
    device: Device, job: Job, format: WeightFormat, shapes: Ints, blocks: list[Block]
) -> Amount:
    """The steps' cycles, or those of their share in copying the weights to SRAM if that is more."""
    cycles = np.array([block.cycles for block in blocks])
    if job.weight_memory is Memory.FLASH or device.constant_bus == device.sram_bus:
        return cycles
    size = shapes.prod(axis=1) / job.pixels * (format.bytes_per_channel + SCALE_BYTES)
    copy = linear_transfer(device, Memory.FLASH, size, device.npu.timing.read_ahead_bytes.dma)
    return np.maximum(cycles, copy.cycles)


def _choose_for(
    device: Device, job: Job, format: WeightFormat, shapes: Ints
) -> tuple[list[Block], NDArray[np.bool_]]:
    """The best blocks, and for each whether it waits for the decoder more than for flash."""
    npu, (size, sparse, fast) = device.npu, format
    job = replace(job, weight_bytes_per_channel=size)
    traversal = choose_traversal(npu, job.operation, job.ifm_depth, sparse)
    demand = _demand(device, job, Dataflow(traversal, sparse=sparse))
    chosen: dict[int, Block] = {}
    waits = np.zeros(len(shapes), bool)
    for micro, members in _by_micro_block(device, demand, shapes):
        group, dataflow = shapes[members], Dataflow(traversal, stated(npu, micro), sparse, fast)
        index, candidates = candidate_blocks(device.npu, demand, micro, group)
        firsts = np.flatnonzero(np.diff(index, prepend=-1))
        if len(firsts) < len(group):
            raise _no_block(device, job)
        boxes, sizes = (each.T.astype(float, order="C") for each in (group[index], candidates))
        cost = step_cost(Setting(device, job, demand, dataflow, micro), boxes, sizes)
        totals = _with_commands(device, job, cost)
        # Of equally fast blocks, the one that reads least is the least likely to delay a DMA.
        best = np.lexsort((totals + 1e-3 * (cost.ports[0] + cost.ports[1]), index))[firsts]
        if job.other_formats:
            waits[members] = ((cost.array > cost.mac) & (cost.array > cost.ports[EXTERNAL_PORT]))[
                best
            ]
        paces = np.empty((len(Pace._fields), len(index)))
        for row, values in zip(paces, cost.pace, strict=True):
            row[:] = values
        chosen.update(
            zip(
                members,
                map(
                    Block,
                    map(Shape._make, candidates[best].tolist()),
                    repeat(dataflow),
                    np.ceil(totals[best]).astype(np.int64).tolist(),
                    map(Pace._make, paces.T[best].tolist()),
                ),
                strict=True,
            )
        )
    return [chosen[member] for member in range(len(shapes))], waits


def _demand(device: Device, job: Job, dataflow: Dataflow) -> Demand:
    broadcast = (job.ifm2 or job.ifm).broadcast
    return demand_of(device.npu, job.operation, job.ifm_depth, dataflow, broadcast)


def _no_block(device: Device, job: Job) -> InputError:
    window = job.operation.window
    return InputError(
        f"No block of a {window.height}x{window.width} {job.operation.kind} fits inside"
        f" {device.name}. Check the `storage` table of its description."
    )


def _by_micro_block(device: Device, demand: Demand, shapes: Ints) -> list[tuple[Shape, list[int]]]:
    usable = micro_blocks_for(device.npu, demand)
    if len(usable) == 1:
        return [(usable[0], list(range(len(shapes))))]
    groups: dict[Shape, list[int]] = {}
    for position, shape in enumerate(shapes.tolist()):
        groups.setdefault(least_wasteful(usable, shape), []).append(position)
    return list(groups.items())


def typical_command_bytes(job: Job) -> int:
    return _CHAINED_COMMAND_BYTES * (1 + len(job.chain)) if job.chain else TYPICAL_COMMAND_BYTES


def _with_commands(device: Device, job: Job, cost: Cost) -> Amount:
    fetch, issue_cycles = command_cost(device, typical_command_bytes(job))
    port = cost.ports[fetch.port] + fetch.bus_cycles
    return np.maximum(np.maximum(cost.cycles, port), issue_cycles)


@lru_cache(maxsize=1024)
def command_cost(device: Device, size: int) -> tuple[Transfer, float]:
    """The fetch of `size` bytes of commands, and the cycles that fetching and parsing take."""
    timing = device.npu.timing
    fetch = linear_transfer(device, Memory.FLASH, size, timing.read_ahead_bytes.commands)
    return fetch, max(float(fetch.cycles), size / 4 * timing.command_cycles_per_word)


def cost_block(
    device: Device,
    job: Job,
    shape: Shape,
    block: Shape,
    dataflow: Dataflow,
    padding: Padding = NO_PADDING,
) -> Cost:
    """The cost of a step that computes `shape` in the given block, legal or not."""
    demand = _demand(device, job, dataflow)
    micro = dataflow.micro_block or least_wasteful(micro_blocks_for(device.npu, demand), shape)
    return step_cost(Setting(device, job, demand, dataflow, micro, padding), shape, block)


def dma_transfers(
    device: Device, source: Memory, destination: Memory | None, length_bytes: int
) -> tuple[Transfer, ...]:
    """The read and the write of a DMA. A destination of None is the NPU's table memory."""
    read = linear_transfer(device, source, length_bytes, device.npu.timing.read_ahead_bytes.dma)
    if destination is None:
        return (read,)
    return read, linear_transfer(device, destination, length_bytes, None)


@lru_cache(maxsize=8192)
def dma_pace(device: Device, source: Memory, destination: Memory | None, length_bytes: int) -> Pace:
    """Of a DMA that has the buses to itself."""
    transfers = dma_transfers(device, source, destination, length_bytes)
    ports = SRAM_PORT, EXTERNAL_PORT
    moving = max(*(port_cycles(transfers, p) for p in ports), *(each.cycles for each in transfers))
    busy = (float(sum(each.bus_cycles for each in transfers if each.port == p)) for p in ports)
    return Pace(sum(each.latency_cycles for each in transfers), ceil(float(moving)), 0, *busy)


def crowding(device: Device, sram_share: float) -> float:
    """The share of its time that a kernel loses beside a load, if it uses so much of the SRAM."""
    load = dma_pace(device, Memory.FLASH, Memory.SRAM, _LONG_LOAD_BYTES)
    return min(max(float(load.sram_cycles / load.body) + sram_share - 1, 0), 0.5)


def dma_cycles(
    device: Device, source: Memory, destination: Memory | None, length_bytes: int
) -> int:
    """Latencies included."""
    pace = dma_pace(device, source, destination, length_bytes)
    return int(pace.head + pace.body)
