"""Figures that no schedule of a graph's Parts can get below.

Both count only the rows and columns that some result depends on, since a cascade skips the rest.
"""

import math
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cascader.device.blocks import demand_of, micro_blocks_for, usual_dataflow
from cascader.device.compute import ChannelWork, work_of
from cascader.device.description import Device
from cascader.device.memory import Layout, Memory
from cascader.graph.task import NpuTask
from cascader.integers import Ints, ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.operators.npu import ELEMENTWISE
from cascader.operators.reach import Reach, Reaches
from cascader.program.plan_file import Point
from cascader.schedule.problem import Access, Problem, Stage, Storage


class _Pixels(NamedTuple):
    """Each of some rows in each of some columns, as a bit for each position."""

    rows: int
    columns: int

    @staticmethod
    def every(shape: Shape) -> "_Pixels":
        return _Pixels(_bits(0, shape.height), _bits(0, shape.width))

    @property
    def extents(self) -> tuple[int, int]:
        return self.rows.bit_count(), self.columns.bit_count()

    @property
    def total(self) -> int:
        return math.prod(self.extents)

    def tapped(self, reach: Reaches) -> "_Pixels":
        """The input's pixels under the windows of these."""
        return _Pixels(_under(reach.rows, self.rows)[0], _under(reach.columns, self.columns)[0])


def lower_bound(problems: Iterable[Problem]) -> Point:
    """For a model whose layers become the Parts of any of `problems`."""
    sizes, cycles = [], []
    for problem in problems:
        needed = _needed_pixels(problem)
        sizes.append(_least_sram_bytes(problem, needed))
        cycles.append(int(_least_kernel_cycles(problem.device, needed)))
    return Point(min(sizes), min(cycles))


def with_loading(bound: Point, device: Device, encoded_weight_bytes: int) -> Point:
    """Every weight leaves its home at least once."""
    loading = int(encoded_weight_bytes / device.constant_bus.bytes_per_cycle)
    return Point(bound.sram_bytes, max(bound.cycles, loading))


def _bits(start: int, stop: int) -> int:
    return (1 << stop - start) - 1 << start if stop > start else 0


def _positions(bits: int) -> Ints:
    data = np.frombuffer(bits.to_bytes(ceil_div(bits.bit_length(), 8), "little"), np.uint8)
    return np.flatnonzero(np.unpackbits(data, bitorder="little"))


@lru_cache(maxsize=1024)
def _under(reach: Reach, outputs: int) -> tuple[int, int]:
    """The positions under the windows of `outputs`, and how many are under the fullest."""
    positions = _positions(outputs)
    low, high = (np.clip(edge, 0, reach.extent) for edge in reach.needed(positions, positions + 1))
    opened, closed = (np.bincount(edge, minlength=reach.extent + 1) for edge in (low, high))
    covered = np.packbits(np.cumsum(opened - closed)[:-1] > 0, bitorder="little")
    return int.from_bytes(covered.tobytes(), "little"), int((high - low).max(initial=0))


def _needed_pixels(problem: Problem) -> dict[Stage, _Pixels]:
    """What each NPU operation must compute: at least what its most demanding reader needs."""
    wanted: dict[Storage, _Pixels] = {}
    needed = {}
    for stage in reversed(problem.stages):
        if stage.task is None:
            continue
        write = stage.writes[0]
        pixels = _Pixels.every(stage.shape)
        if write.storage.private and write.storage.stripable and write.origin:
            rows, columns = wanted.get(write.storage, _Pixels(0, 0))
            top, left, _ = write.origin
            columns = columns >> left if write.is_box else pixels.columns
            pixels = _Pixels(rows >> top & pixels.rows, columns & pixels.columns)
        needed[stage] = pixels
        for read, reach in zip(stage.reads, stage.windows, strict=True):
            if read.storage.private and read.storage.stripable and read.origin:
                own = _within_storage(read, read.origin, pixels.tapped(reach))
                known = wanted.get(read.storage, own)
                wanted[read.storage] = max(known, own, key=lambda each: each.total)
    return needed


def _within_storage(read: Access, origin: Shape, pixels: _Pixels) -> _Pixels:
    """A reader that sees the rows with another width takes them whole."""
    every, rows = _Pixels.every(read.storage.shape), pixels.rows
    if read.split > 1:  # each stored row is then the window of as many of the reader's
        rows, _ = _under(Reach(read.storage.shape.height, upscale=read.split), rows)
    columns = pixels.columns << origin.width if read.is_box else every.columns
    return _Pixels(rows << origin.height & every.rows, columns & every.columns)


def _least_sram_bytes(problem: Problem, needed: dict[Stage, _Pixels]) -> int:
    """The most that must be in SRAM at one moment, in any order and however the rest is tiled.

    All inputs exist before the first step, all outputs after the last, and all tensors of a CPU
    operator while it runs. Variables exist throughout. So does an NPU step's window, if only for
    that step.
    """
    end = len(problem.stages)
    pinned = [s for s in problem.storages.values() if s.memory is Memory.SRAM and not s.private]
    throughout = {storage for storage in pinned if storage.first < 0 and storage.last == end}
    moments = [
        {storage for storage in pinned if storage.first < 0},
        {storage for storage in pinned if storage.last == end},
        *(
            {a.storage for a in (*stage.reads, *stage.writes) if a.storage.memory is Memory.SRAM}
            for stage in problem.stages
            if stage.task is None and not stage.divisible
        ),
    ]
    most = max(sum(storage.tensor.size for storage in each - throughout) for each in moments)
    if not problem.device.dedicated_sram:
        most = max([most, *_windows_held(needed, apart=throughout)])
    return most + sum(storage.tensor.size for storage in throughout)


def _windows_held(needed: dict[Stage, _Pixels], apart: set[Storage]) -> Iterator[int]:
    """For each read, the bytes that the fullest window needs at once, beside those `apart`.

    A window over a whole map, as of a global pool, may take it a few channels at a time. Until the
    first are pooled, every pixel must yet be held somewhere: in that map, or in an earlier one back
    to the input of the last convolution. That assumes the input is not recomputed for each slice.
    """
    held: dict[Storage, int] = {}  # the least that can stand for all of a map

    def counted(read: Access, elements: int) -> int:
        storage = read.storage
        is_counted = storage.memory is Memory.SRAM and storage not in apart
        return min(elements * read.element_bytes, storage.tensor.size) * is_counted

    def at_once(read: Access, reach: Reaches, pixels: int) -> int:
        if not reach.channels.stride:
            return counted(read, pixels * reach.channels.span)
        shape = read.storage.shape
        is_whole = read.region.shape == shape and pixels == shape.height * shape.width
        return held.get(read.storage, 0) if is_whole and read.is_box else counted(read, pixels)

    for stage, pixels in reversed(needed.items()):
        assert stage.task is not None
        window, sources = stage.task.operation.window, [0]
        if window.dilation_y > 1 or window.dilation_x > 1 or not pixels.total:
            continue  # what lies between the taps need not exist
        for read, reach in zip(stage.reads, stage.windows, strict=True):
            fullest = _under(reach.rows, pixels.rows)[1] * _under(reach.columns, pixels.columns)[1]
            yield at_once(read, reach, fullest)
            sources.append(at_once(read, reach, pixels.tapped(reach).total))
        write = stage.writes[0]
        if write.region.shape == write.storage.shape and len(write.storage.writers) == 1:
            held[write.storage] = min(counted(write, stage.shape.elements), max(sources))


def _least_kernel_cycles(device: Device, needed: dict[Stage, _Pixels]) -> float:
    """Each operation takes its turn for as long as its slower unit, in the best of blocks.

    Where an elementwise operation can be chained to its producer, it only adds to the output unit.
    """
    turns = outputs = 0.0
    chains = device.npu.traits.most_links > 0
    for stage, pixels in needed.items():
        assert stage.task is not None
        height, width = pixels.extents
        shape = Shape(height, width, stage.shape.depth)
        costs = [_unit_cycles(work, shape) for work in _ways_to_work(device, stage.task)]
        outputs += min(output for _, output in costs)
        if not (chains and stage.task.operation.kind in ELEMENTWISE):
            turns += min(map(max, costs))
    return max(turns, outputs)


def _ways_to_work(device: Device, task: NpuTask) -> Iterator[ChannelWork]:
    npu, operation, depth = device.npu, task.operation, task.reads[0].shape.depth
    job = task.job(device, [(Memory.SRAM, Layout.NHWC)] * (len(task.reads) + 1), Memory.SRAM)
    for sparse, fast in {(False, False), *((each.sparse, each.fast) for each in job.other_formats)}:
        dataflow = usual_dataflow(npu, operation, depth, sparse)._replace(fast_weights=fast)
        for micro in micro_blocks_for(npu, demand_of(npu, operation, depth, dataflow)):
            yield work_of(npu, operation, depth, dataflow, micro)


def _unit_cycles(work: ChannelWork, shape: Shape) -> tuple[float, float]:
    """Of the MAC array, which is no faster than its weights are decoded, and of the output unit."""
    height, width, depth = shape
    if not shape.elements:
        return 0, 0
    micro_blocks = ceil_div(height, work.micro.height) * ceil_div(width, work.micro.width)
    if work.lays_rows_flat:
        micro_blocks = ceil_div(height * width, work.micro.height * work.micro.width)
    channels = round_up(depth, work.channel_granule)
    array = max(micro_blocks * work.mac_cycles, work.decode_cycles)
    return array * channels, height * width * channels * work.output_cycles
