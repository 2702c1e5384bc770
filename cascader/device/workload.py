"""Devices and operations in the form that the engine takes. `engine/src/device/` mirrors them."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict

from cascader.device.blocks import demand_of, micro_blocks_for, stated, widest_blocks
from cascader.device.compute import ChannelWork, work_of
from cascader.device.datapath import Demand, datapath_of
from cascader.device.description import Device, Npu
from cascader.device.job import Dataflow
from cascader.device.memory import BRICK
from cascader.device.timing import SharedBanks
from cascader.engine.calling import Handle, holding
from cascader.operators.geometry import Shape
from cascader.operators.npu import (
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    Activation,
    Kind,
    Operation,
)

Links = tuple[tuple[Operation, bool], ...]  # of a chain, and whether each reads a map of its own
Formats = tuple[tuple[Dataflow, float], ...]  # of weights, with their bytes for each channel


class Work(NamedTuple):
    """An operation, with all that its cost depends on but its sizes and its operands' homes."""

    operation: Operation
    ifm_depth: int
    has_ifm2: bool
    links: Links
    formats: Formats  # the standard one first. One that states a micro-block keeps to it.
    broadcast: tuple[bool, bool, bool] | None = None  # of its second input; None if it has a block
    pixels: int = 0


class Workload(NamedTuple):
    handle: Handle
    dataflows: tuple[Dataflow, ...]  # by the engine's number for each mode


class _Mode(NamedTuple):
    format: int
    sparse: bool
    fast_weights: bool
    weight_bytes_per_channel: float
    work: ChannelWork
    input_depth: int
    slab_depth: int
    kept_pixels: int
    depth_granule: int
    most_depth: int
    resize_width: int
    widest: bytes


@lru_cache(maxsize=256)
def npu_facts(npu: Npu) -> dict[str, Any]:
    is_shared = isinstance(npu.storage, SharedBanks) and not npu.storage.table_is_reserved
    traits = {name: getattr(npu.traits, name) for name in ("reloads_input", "has_older_compiler")}
    return asdict(npu) | traits | {"table_is_shared": is_shared}


@lru_cache(maxsize=256)
def device_handle(device: Device) -> Handle:
    buses = device.sram_bus, device.constant_bus, device.arena_bus
    facts = (asdict(bus) | {"is_external": bus != device.sram_bus} for bus in buses)
    return holding("device", (npu_facts(device.npu), *facts))


@lru_cache(maxsize=4096)
def workload_of(npu: Npu, work: Work) -> Workload:
    operation, depth, has_ifm2, links, formats, broadcast, pixels = work
    modes, dataflows = [], []
    for number, (dataflow, _) in enumerate(formats):
        demand = demand_of(npu, operation, depth, dataflow, broadcast or (False, False, False))
        given = dataflow.micro_block
        for micro in [given] if given else micro_blocks_for(npu, demand):
            modes.append(_mode(npu, work, number, demand, micro))
            dataflows.append(dataflow._replace(micro_block=stated(npu, micro)))
    others = [operation] * has_ifm2 + [link for link, has_operand in links if has_operand]
    dtypes = operation.ifm_dtype, *(each.ifm2_dtype or each.ifm_dtype for each in others)
    window = operation.window
    described = (
        *(f"{window.height}x{window.width} {operation.kind}", _unit_of(operation.kind), window),
        *(operation.upscale, operation.resampling, operation.transpose.axes, operation.reverse),
        *(depth, tuple(ELEMENT_BYTES[each] for each in dtypes)),
        ELEMENT_BYTES[(links[-1][0] if links else operation).ofm_dtype],
        *(has_ifm2, operation.activation is Activation.TABLE, len(links), pixels, tuple(modes)),
    )
    return Workload(_shared(described), tuple(dataflows))


@lru_cache(maxsize=4096)
def _shared(described: tuple[object, ...]) -> Handle:
    """Layers that differ only in their scales then share all that is known of their blocks."""
    return holding("workload", described)


def _unit_of(kind: Kind) -> str:
    if kind in READS_ALL_CHANNELS or kind is Kind.DEPTHWISE:
        return kind
    return "elementwise" if kind in ELEMENTWISE else "pool"


def _mode(npu: Npu, work: Work, number: int, demand: Demand, micro: Shape) -> _Mode:
    (dataflow, size), datapath = work.formats[number], datapath_of(npu)
    own = work_of(npu, work.operation, work.ifm_depth, dataflow, micro)
    for link, _ in work.links:
        more = work_of(npu, link, 1, dataflow, micro).output_cycles
        own = own._replace(output_cycles=own.output_cycles + more)
    return _Mode(
        *(number, dataflow.sparse, dataflow.fast_weights, size, own),
        input_depth=demand.input_depth or 0,
        slab_depth=demand.slab_depth,
        kept_pixels=datapath.kept_pixels(npu, demand, work.ifm_depth),
        depth_granule=max(micro.depth, datapath.DEPTH_GRANULE),
        most_depth=demand.most_depth or npu.max_block.depth,
        resize_width=_resize_width(npu, demand),
        widest=_widest(npu, demand, micro) if work.broadcast else b"",
    )


def _resize_width(npu: Npu, demand: Demand) -> int:
    """Of one row of one brick, whose input fits a buffer that has a byte for each MAC."""
    if not demand.resize_columns:
        return 0
    outputs, inputs = demand.resize_columns
    pixels = npu.macs_per_cycle // (BRICK * demand.element_bytes)
    return min((pixels - 2) * outputs // inputs + 1, npu.max_block.width)


@lru_cache(maxsize=1024)
def _widest(npu: Npu, demand: Demand, micro: Shape) -> bytes:
    return widest_blocks(npu, demand, micro).astype(np.int32).tobytes()
