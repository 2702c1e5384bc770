"""Which output blocks an NPU accepts.

The NPU computes an operation block by block. A block is legal when it is made of whole
micro-blocks, and two copies of its input and of its accumulators fit the NPU's inner memory, so
that one block can load while another computes.
"""

from functools import lru_cache

import numpy as np

from cascader.device.datapath import Demand, datapath_of
from cascader.device.description import Npu
from cascader.device.job import Dataflow
from cascader.device.memory import BRICK
from cascader.integers import Ints
from cascader.operators.geometry import Shape
from cascader.operators.npu import (
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    WEIGHTED,
    Activation,
    Kind,
    Operation,
    Traversal,
)


def choose_traversal(
    npu: Npu, operation: Operation, ifm_depth: int, sparse: bool = False
) -> Traversal:
    if operation.kind is not Kind.CONV:
        return Traversal.DEPTH_FIRST
    return datapath_of(npu).choose_traversal(npu, operation, ifm_depth, sparse)


def demand_of(
    npu: Npu,
    operation: Operation,
    ifm_depth: int,
    dataflow: Dataflow,
    broadcast: tuple[bool, bool, bool] = (False, False, False),
) -> Demand:
    kind, size = operation.kind, ELEMENT_BYTES[operation.ifm_dtype]
    sums = kind in WEIGHTED or kind is Kind.REDUCE_SUM
    slab = datapath_of(npu).input_slice(npu, size, dataflow)
    return Demand(
        kind,
        operation.window,
        operation.upscale,
        size,
        min(ifm_depth, slab) if kind in READS_ALL_CHANNELS else None,
        wide_accumulators=operation.accumulator_bits > 32 or (size == 2 and sums),
        input_areas=2 if kind in ELEMENTWISE and (operation.scalar is None or size == 4) else 1,
        uses_table=operation.activation is not Activation.NONE,
        slab_depth=slab,
        broadcast=broadcast,
        most_depth=_most_depth(npu, operation),
        resize_columns=operation.resampling and operation.resampling.columns,
    )


def _most_depth(npu: Npu, operation: Operation) -> int | None:
    if operation.reverse == 2 or operation.resampling:
        return BRICK
    stored_axis = operation.transpose.inverse[2]
    return None if stored_axis == 2 else npu.max_block[stored_axis]


def micro_blocks_for(npu: Npu, demand: Demand) -> tuple[Shape, ...]:
    return datapath_of(npu).micro_blocks(npu, demand)


def stated(npu: Npu, micro: Shape) -> Shape | None:
    """The micro-block as a step gives it: not at all, to an NPU that has no choice."""
    return micro if npu.traits.chooses_micro_block else None


@lru_cache(maxsize=1024)
def usual_dataflow(
    npu: Npu, operation: Operation, ifm_depth: int, sparse: bool = False
) -> Dataflow:
    """One that the operation can take, for estimates that come before its shape is known."""
    dataflow = Dataflow(choose_traversal(npu, operation, ifm_depth, sparse), sparse=sparse)
    usable = micro_blocks_for(npu, demand_of(npu, operation, ifm_depth, dataflow))
    return dataflow._replace(micro_block=stated(npu, usable[0]))


@lru_cache(maxsize=1024)
def widest_blocks(npu: Npu, demand: Demand, micro: Shape) -> Ints:
    """The greatest legal width, or 0, by height and depth in micro-blocks less one."""
    heights = np.arange(micro.height, npu.max_block.height + 1, micro.height)[:, None]
    depths = np.arange(micro.depth, npu.max_block.depth + 1, micro.depth)
    return datapath_of(npu).widest(npu, demand, micro, heights, depths)
