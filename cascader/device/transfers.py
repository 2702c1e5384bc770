"""What moving bytes costs on the NPU's two ports: the SRAM port and the external one.

Three things bound a transfer. A memory delivers so many bytes a cycle. It takes only so many
bursts at once, each for a whole latency, so short bursts waste it. And a reader can order only as
much as it has room for.
"""

from typing import Any, NamedTuple

import numpy as np

from cascader.device.description import Bus, Device
from cascader.device.job import Operand
from cascader.device.memory import BRICK, Layout, Memory

Amount = Any  # a number, or an array with one for each candidate
SRAM_PORT, EXTERNAL_PORT = 0, 1


class Transfer(NamedTuple):
    port: int
    is_write: bool
    latency_cycles: int
    beats: Amount
    bus_cycles: Amount  # for which it occupies the memory
    queue_cycles: Amount  # for which it fills the port's outstanding transfers
    cycles: Amount  # that it takes when alone, without the first latency


def port_of(device: Device, bus: Bus) -> int:
    return SRAM_PORT if bus == device.sram_bus else EXTERNAL_PORT


def burst_bytes(device: Device, bus: Bus) -> int:
    return max(device.npu.timing.burst_bytes, bus.burst_bytes)


def transfer(
    device: Device, bus: Bus, beats: Amount, bursts: Amount, ahead: int | None
) -> Transfer:
    """A read by a unit with room for `ahead` bytes, or with None a write."""
    word = device.npu.port_bytes
    bus_cycles = beats * (word / bus.bytes_per_cycle)
    if ahead is None:
        latency, outstanding = bus.write_latency_cycles, bus.max_writes
    else:
        latency, outstanding = bus.read_latency_cycles, bus.max_reads
    queue_cycles = bursts * (latency / max(outstanding, 1))
    per_byte = max(1 / bus.bytes_per_cycle, 0 if ahead is None else latency / ahead)
    cycles = np.maximum(beats * (word * per_byte), queue_cycles)
    return Transfer(
        port_of(device, bus), ahead is None, latency, beats, bus_cycles, queue_cycles, cycles
    )


def linear_transfer(device: Device, memory: Memory, size: Amount, ahead: int | None) -> Transfer:
    bus = device.bus(memory)
    beats = size / device.npu.port_bytes
    return transfer(device, bus, beats, size / burst_bytes(device, bus), ahead)


class BlockPass(NamedTuple):
    """How the blocks of one step pass over a feature map, counting what they read twice."""

    rows: Amount
    columns: Amount
    column_pieces: Amount  # a burst ends at the edge of a block
    depth: Amount
    depth_pieces: Amount
    passes: Amount = 1


def feature_map_transfer(
    device: Device, operand: Operand, element_bytes: int, walk: BlockPass, ahead: int | None
) -> Transfer:
    """Splits the walk into contiguous runs, and those into bursts."""
    bus, word = device.bus(operand.memory), device.npu.port_bytes
    rows = walk.rows * walk.passes
    if operand.layout is Layout.NHCWB16:
        runs = rows * walk.column_pieces * np.ceil(walk.depth / BRICK)
        run_bytes = walk.columns / walk.column_pieces * (BRICK * element_bytes)
        run_beats = run_bytes / word
    else:
        piece_bytes = walk.depth / walk.depth_pieces * element_bytes
        pixels = np.where(
            piece_bytes == operand.stride_x_bytes, walk.columns / walk.column_pieces, 1.0
        )
        runs = rows * walk.columns * walk.depth_pieces / pixels
        run_bytes = piece_bytes * pixels
        # Runs start at every multiple of this within a word, equally often.
        alignment = np.gcd(operand.stride_x_bytes, word)
        run_beats = (np.ceil(run_bytes / alignment) * alignment + (word - alignment)) / word
    bursts = runs * np.ceil(run_bytes / burst_bytes(device, bus))
    return transfer(device, bus, runs * run_beats, bursts, ahead)


def port_cycles(transfers: tuple[Transfer, ...], port: int) -> Amount:
    """The least time in which one port can carry its share of `transfers`."""
    here = [each for each in transfers if each.port == port]
    if not here:
        return 0.0
    reads = sum(each.queue_cycles for each in here if not each.is_write)
    writes = sum(each.queue_cycles for each in here if each.is_write)
    return np.maximum(sum(each.bus_cycles for each in here), np.maximum(reads, writes))
