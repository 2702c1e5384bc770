"""Legal blocks, against Vela's own check on the U55 and U65 and a plain count on the U85."""

import itertools
from math import ceil

import pytest
from ethosu.vela import architecture_allocator
from ethosu.vela.architecture_features import Accelerator, Block, create_default_arch
from ethosu.vela.ethos_u55_regs.ethos_u55_regs import resampling_mode
from ethosu.vela.operation import Kernel, NpuBlockType
from hypothesis import given, settings
from hypothesis import strategies as st

from cascader.device.blocks import choose_traversal, demand_of, micro_blocks_for
from cascader.device.catalogue import load_npu, npu_names
from cascader.device.config import as_device
from cascader.device.cycles import best_blocks
from cascader.device.job import Dataflow
from cascader.operators.geometry import Shape, Window
from cascader.operators.npu import (
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    Activation,
    Kind,
    Operation,
    Traversal,
    Upscale,
)
from tests.support.blocks import is_legal
from tests.support.timing import job_for, operations, shapes

BANKED = [name for name in npu_names() if "u85" not in name]
U85 = [name for name in npu_names() if "u85" in name]
ARCHITECTURES = {name: create_default_arch(Accelerator(name)) for name in BANKED}
BLOCK_TYPES = {
    Kind.CONV: NpuBlockType.ConvolutionMxN,
    Kind.DEPTHWISE: NpuBlockType.ConvolutionDepthWise,
    Kind.MAX_POOL: NpuBlockType.Pooling,
    Kind.AVERAGE_POOL: NpuBlockType.Pooling,
    Kind.REDUCE_SUM: NpuBlockType.ReduceSum,
}
RESAMPLING = {
    Upscale.NONE: resampling_mode.NONE,
    Upscale.NEAREST: resampling_mode.NEAREST,
    Upscale.ZEROS: resampling_mode.TRANSPOSE,
}


def vela_accepts(name, operation, ifm_depth, traversal, block, shape):
    w = operation.window
    return (
        architecture_allocator.try_block_config(
            Block(block.width, block.height, block.depth),
            ARCHITECTURES[name],
            BLOCK_TYPES.get(operation.kind, NpuBlockType.ElementWise),
            Block(shape.width, shape.height, shape.depth),
            Block(shape.width, shape.height, ifm_depth),
            None,
            operation.scalar is not None,
            8 * ELEMENT_BYTES[operation.ifm_dtype],
            traversal is Traversal.PART_KERNEL,
            Kernel(w.width, w.height, w.stride_x, w.stride_y, w.dilation_x, w.dilation_y),
            2 if operation.activation is Activation.TABLE else 0,
            True,
            RESAMPLING[operation.upscale],
        )
        is not None
    )


def fits_u85(npu, operation, ifm_depth, traversal, block):
    size, w = ELEMENT_BYTES[operation.ifm_dtype], operation.window
    accumulators = block.height * block.width * ceil(block.depth / 16) * 16
    wide = size == 2 and operation.kind in (Kind.CONV, Kind.DEPTHWISE)
    if accumulators * (8 if wide else 4) * 2 > npu.storage.accumulator_bytes:
        return False
    depth = block.depth
    if operation.kind in READS_ALL_CHANNELS:
        most = 16 if traversal is Traversal.PART_KERNEL else 32 if size == 4 else 64
        depth = min(ifm_depth, most)
    scale = 1 if operation.upscale is Upscale.NONE else 2
    rows = ceil(((block.height - 1) * w.stride_y + min(w.span_y, 8)) / scale)
    columns = ceil(((block.width - 1) * w.stride_x + min(w.span_x, 8)) / scale)
    return rows * columns * ceil(depth * size / 16) * 16 * 2 <= npu.storage.input_bytes


@settings(max_examples=15)
@given(st.sampled_from(BANKED), operations(), st.integers(1, 70), st.sampled_from(Traversal))
def test_legality_is_exactly_velas(name, operation, ifm_depth, traversal):
    npu = load_npu(name)
    demand = demand_of(npu, operation, ifm_depth, Dataflow(traversal))
    for size in itertools.product((1, 2, 4, 10, 32, 34), range(1, 67), (4, 8, 16, 40, 128)):
        block = Shape(*size)
        # More than one row, since a single row lets Vela use blocks that no other shape could.
        accepted = vela_accepts(name, operation, ifm_depth, traversal, block, Shape(9, 9, 4))
        assert is_legal(npu, demand, block, ofm_depth=4) == accepted, block


def test_split_depth_goes_in_bricks():
    npu = load_npu("ethos-u55-256")
    demand = demand_of(npu, Operation(Kind.CONV, "int8", "int8"), 16, Dataflow())
    assert is_legal(npu, demand, Shape(2, 2, 24), ofm_depth=24)
    assert not is_legal(npu, demand, Shape(2, 2, 24), ofm_depth=48)


@settings(max_examples=300)
@given(
    st.sampled_from(npu_names()),
    operations(),
    st.integers(1, 300),
    st.lists(shapes, min_size=1, max_size=4),
)
def test_chosen_blocks_are_legal(name, operation, ifm_depth, boxes):
    device = as_device(name)
    npu = device.npu
    chosen = best_blocks(device, job_for(operation, ifm_depth), boxes)
    for shape, (block, dataflow, *_) in zip(boxes, chosen, strict=True):
        demand, traversal = demand_of(npu, operation, ifm_depth, dataflow), dataflow.traversal
        assert is_legal(npu, demand, block, shape.depth)
        if name in BANKED:
            assert vela_accepts(name, operation, ifm_depth, traversal, block, shape)
        elif operation.kind not in ELEMENTWISE:
            assert fits_u85(npu, operation, ifm_depth, traversal, block)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("ethos-u85-128", Kind.CONV, {(1, 2, 8)}),
        ("ethos-u85-128", Kind.DEPTHWISE, {(1, 1, 16)}),
        ("ethos-u85-256", Kind.CONV, {(1, 4, 8), (2, 2, 8)}),
        ("ethos-u85-512", Kind.MAX_POOL, {(1, 4, 16), (2, 2, 16)}),
        ("ethos-u85-2048", Kind.DEPTHWISE, {(4, 4, 16)}),
    ],
)
def test_u85_micro_blocks_depend_on_the_work(name, kind, expected):
    npu = load_npu(name)
    demand = demand_of(npu, Operation(kind, "int8", "int8"), 64, Dataflow())
    assert set(micro_blocks_for(npu, demand)) == expected


@pytest.mark.parametrize(
    ("window", "ifm_depth", "expected"),
    [
        (Window(3, 3), 3, Traversal.PART_KERNEL),  # 8 x 12 slots against 32 x 9
        (Window(3, 3), 32, Traversal.DEPTH_FIRST),  # 32 x 12 against 32 x 9
        (Window(1, 1), 16, Traversal.DEPTH_FIRST),  # 16 x 4 against 32 x 1
    ],
)
def test_traversal_wastes_fewest_slots(window, ifm_depth, expected):
    operation = Operation(Kind.CONV, "int8", "int8", window)
    assert choose_traversal(load_npu("ethos-u55-128"), operation, ifm_depth) is expected
