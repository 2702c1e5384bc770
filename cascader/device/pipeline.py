"""The cycles of one NPU step in a given block.

Blocks flow through three stages: *load* the input, *multiply* it by the weights, and *finish* by
rescaling and storing. The stages work on different blocks at once, so a step takes as long as its
busiest stage or port (the *body*), plus the time that the first block needs to reach that stage
(the *head*) and the last to leave it (the *tail*).

The formulas take numbers or arrays alike: one block for the timeline, many for the search.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from cascader.device.compute import BlockAxis, ChannelWork, array_cycles, work_of
from cascader.device.datapath import SUBKERNEL, Demand, datapath_of
from cascader.device.description import Device
from cascader.device.job import Dataflow, Job
from cascader.device.memory import BRICK, Layout
from cascader.device.pace import Pace
from cascader.device.transfers import (
    EXTERNAL_PORT,
    SRAM_PORT,
    Amount,
    BlockPass,
    Transfer,
    feature_map_transfer,
    linear_transfer,
    port_cycles,
)
from cascader.device.weights import SCALE_BYTES
from cascader.integers import ceil_div
from cascader.operators.geometry import NO_PADDING, Padding, Shape
from cascader.operators.npu import ELEMENT_BYTES, Kind, Sampling, Upscale


class Setting(NamedTuple):
    """All that is settled before a step's size and block."""

    device: Device
    job: Job
    demand: Demand
    dataflow: Dataflow
    micro: Shape
    padding: Padding = NO_PADDING


class Cost(NamedTuple):
    """The cycles of an NPU step, without its commands."""

    head: Amount
    body: Amount
    tail: Amount
    multiply: Amount  # for which that stage is taken
    finish: Amount
    last_finish: Amount  # the last block's share of that
    settle: float  # the end of the tail, when all stages are free and only writes are under way
    blocks: Amount
    mac: Amount
    array: Amount  # the same, with its waits for the weight decoder
    output: Amount
    ports: tuple[Amount, Amount]  # for which it keeps the SRAM port and the external port busy
    transfers: tuple[Transfer, ...]

    @property
    def cycles(self) -> Amount:
        return self.head + self.body + self.tail

    @property
    def pace(self) -> Pace:
        drain = self.last_finish + self.settle
        units = self.multiply + drain, drain, self.finish + self.settle, self.settle
        return Pace(self.head, self.body, self.tail, *self.ports, self.body / self.blocks, *units)


def step_cost(setting: Setting, shape: Amount, block: Amount) -> Cost:
    """`shape` and `block` each hold a height, a width and a depth."""
    timing = setting.device.npu.timing
    y, x, z = map(BlockAxis.cut, shape, block)
    planes = y.blocks * x.blocks
    blocks = planes * z.blocks
    last_share = y.last * x.last * z.last / (y.extent * x.extent * z.extent)

    work = _work(setting)
    channels = np.ceil(z.extent / work.channel_granule) * work.channel_granule
    mac, array = array_cycles(work, y, x, channels)
    output = y.extent * x.extent * channels * work.output_cycles
    reads, loads = _loads(setting, y, x, z)
    store = _store(setting, y, x, z)

    load = _longest(*(each.cycles for each in reads))
    multiply = array + blocks * timing.block_cycles
    finish = np.maximum(output, store.cycles)
    last_finish = finish * last_share
    # One half of the input buffer is refilled, a latency later, only once it has been used.
    refills = (load + multiply + (loads - 1) * reads[0].latency_cycles) / 2
    if setting.job.weight_memory is not None:
        weights, scales, late_scales = _constants(setting, planes, channels, z)
        reads += [weights, scales]
        multiply, finish = np.maximum(multiply, weights.cycles), np.maximum(finish, scales.cycles)
        last_finish = np.maximum(last_finish, late_scales)
    transfers = (*reads, store)
    ports = port_cycles(transfers, SRAM_PORT), port_cycles(transfers, EXTERNAL_PORT)

    body = _longest(load, multiply, finish, refills, *ports)
    first_load = load / loads
    whole = _longest(
        body,
        load + multiply / (blocks * _slices(setting)) + last_finish,
        first_load + multiply + last_finish,
        first_load + multiply / blocks + finish * (1 - last_share) + last_finish,
    )
    fill = np.minimum(first_load, whole - body)
    head = fill + (max(each.latency_cycles for each in reads) + timing.step_cycles / 2)
    settle = store.latency_cycles + timing.step_cycles / 2
    tail = whole - body - fill + settle
    stages = multiply, finish, last_finish, settle
    return Cost(head, body, tail, *stages, blocks, mac, array, output, ports, transfers)


def _longest(*cycles: Amount) -> Amount:
    return reduce(np.maximum, cycles)


def _constants(
    setting: Setting, planes: Amount, channels: Amount, z: BlockAxis
) -> tuple[Transfer, Transfer, Amount]:
    """Weights and scales, which each of the `planes` blocks of height and width reads anew.

    Also the cycles that the last block waits for scales, of which only a few can be read ahead.
    """
    device, job = setting.device, setting.job
    memory, ahead = job.weight_memory, device.npu.timing.read_ahead_bytes
    assert memory is not None
    weight_bytes = planes * z.extent * job.weight_bytes_per_channel
    scale_bytes = planes * channels * SCALE_BYTES
    scales = linear_transfer(device, memory, scale_bytes, ahead.scales)
    late_scales = scales.cycles * (z.last * SCALE_BYTES - ahead.scales) / scale_bytes
    return linear_transfer(device, memory, weight_bytes, ahead.weights), scales, late_scales


def _work(setting: Setting) -> ChannelWork:
    npu, job, dataflow = setting.device.npu, setting.job, setting.dataflow
    work = work_of(npu, job.operation, job.ifm_depth, dataflow, setting.micro)
    if dataflow.fast_weights:  # this format spells out its padding, and all of it is decoded
        whole = job.weight_bytes_per_channel / npu.timing.fast_weights_per_cycle
        work = work._replace(decode_cycles=max(work.decode_cycles, whole))
    for link, _ in job.chain:
        more = work_of(npu, link, 1, dataflow, setting.micro).output_cycles
        work = work._replace(output_cycles=work.output_cycles + more)
    return work


def _slices(setting: Setting) -> int:
    """The pieces in which a block loads its input channels, multiplying one as the next loads."""
    depth = setting.demand.input_depth
    return 1 if depth is None else ceil_div(setting.job.ifm_depth, depth)


def _loads(
    setting: Setting, y: BlockAxis, x: BlockAxis, z: BlockAxis
) -> tuple[list[Transfer], Amount]:
    """The transfer of each input, and how often the input buffer is filled."""
    device, job, demand, padding = setting.device, setting.job, setting.demand, setting.padding
    operation, window = job.operation, job.operation.window
    ahead = device.npu.timing.read_ahead_bytes.feature_map
    rows = _spanned(y, window.stride_y, window.span_y, padding.top + padding.bottom)
    columns = _spanned(x, window.stride_x, window.span_x, padding.left + padding.right)
    if operation.upscale is not Upscale.NONE:
        rows, columns = (rows + y.blocks) / 2, (columns + x.blocks) / 2
    if operation.resampling:
        sampling, _, (outputs, inputs) = operation.resampling
        taps = 1 + (sampling is Sampling.BILINEAR)
        rows, columns = taps * y.extent, x.extent * inputs / outputs + taps * x.blocks
    pieces = x.blocks * ceil_div(window.span_x, SUBKERNEL)
    if demand.input_depth is None:
        walk = BlockPass(rows, columns, pieces, z.extent, z.blocks)
    else:
        npu, one_piece = device.npu, max(window.span_y, window.span_x) <= SUBKERNEL
        kept = one_piece and datapath_of(npu).keeps_input(
            npu, demand, job.ifm_depth, y.first, x.first
        )
        passes = z.blocks - (z.blocks - 1) * kept
        walk = BlockPass(rows, columns, pieces, job.ifm_depth, _slices(setting), passes)
    fills = y.blocks * x.blocks * walk.depth_pieces * walk.passes
    loads = [feature_map_transfer(device, job.ifm, demand.element_bytes, walk, ahead)]

    others = [(link, each) for link, operands in job.chain for each in operands]
    for reader, operand in others if job.ifm2 is None else [(operation, job.ifm2), *others]:
        one_row, one_column, one_channel = operand.broadcast
        walk = BlockPass(
            y.blocks if one_row else y.extent,
            x.blocks if one_column else x.extent,
            x.blocks,
            z.blocks if one_channel else z.extent,
            z.blocks,
        )
        if reader.kind is Kind.MATMUL:  # a pixel for each channel, anew for each block of pixels
            planes = y.blocks * x.blocks
            walk = BlockPass(1, z.extent, z.blocks, job.ifm_depth, _slices(setting), planes)
        size = ELEMENT_BYTES[reader.ifm2_dtype or reader.ifm_dtype]
        loads.append(feature_map_transfer(device, operand, size, walk, ahead))
    return loads, fills


def _spanned(axis: BlockAxis, stride: int, span: int, padding: int) -> Amount:
    """Input rows or columns that the blocks along an axis load, each subkernel for itself."""
    if span == stride == 1:
        return axis.extent
    step = stride * ceil_div(span, SUBKERNEL)
    spanned = axis.extent * step + axis.blocks * (span - step)
    return np.maximum(spanned - padding, 1) if padding else spanned


def _store(setting: Setting, y: BlockAxis, x: BlockAxis, z: BlockAxis) -> Transfer:
    device, job, chain = setting.device, setting.job, setting.job.chain
    y, x, z = ((y, x, z)[axis] for axis in job.operation.transpose.axes)
    # Results leave each core a brick of channels at a time, which in NHWC cuts bursts short.
    is_nhwc = job.ofm.layout is Layout.NHWC
    pieces = np.maximum(np.ceil(z.extent / (BRICK * device.npu.cores)) * is_nhwc, z.blocks)
    walk = BlockPass(y.extent, x.extent, x.blocks, z.extent, pieces)
    size = ELEMENT_BYTES[(chain[-1][0] if chain else job.operation).ofm_dtype]
    return feature_map_transfer(device, job.ofm, size, walk, None)
