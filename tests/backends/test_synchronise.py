"""Block dependencies and waits, by hand and against sets of addresses."""

from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cascader.backends.neighbours import pairings
from cascader.backends.synchronise import synchronise
from cascader.device.config import as_device
from cascader.device.memory import Layout, Memory
from cascader.operators.geometry import Padding, Shape, Window
from cascader.operators.npu import Activation, Kind, Operation, Traversal, Upscale
from cascader.program.steps import (
    TABLE_BUFFER,
    Buffer,
    CpuStep,
    DmaStep,
    FeatureMap,
    Holding,
    NpuStep,
    Program,
    Span,
    Tiles,
)

FLASH, SRAM, SHIFTED = range(3)
BUFFERS = tuple(
    Buffer(index, None, memory, offset, 1 << 20, Holding.WHOLE, Layout.NHWC)
    for index, (memory, offset) in enumerate(
        [(Memory.FLASH, 0), (Memory.SRAM, 0), (Memory.SRAM, 32)]
    )
)
COPY = Operation(Kind.AVERAGE_POOL, "int8", "int8")
LOOK_UP = Operation(Kind.AVERAGE_POOL, "int8", "int8", activation=Activation.TABLE)


def synchronised(steps, npu="ethos-u55-256"):
    return synchronise(Program(BUFFERS, tuple(steps)), as_device(npu)).steps


def rows(first, count, depth=16):
    """Rows of a map in SRAM that is 8 wide."""
    tiles = Tiles(count, count, 8, (first * 8 * depth, 0, 0, 0))
    return FeatureMap(SRAM, Shape(count, 8, depth), Layout.NHWC, tiles, 8 * depth, depth, 1)


def copy(source, destination, operation=COPY, **fields):
    return NpuStep(operation, source, destination, Shape(2, 8, 16), **fields)


def fetch(offset, buffer=SRAM, length=256):
    return DmaStep(Span(FLASH, 0, length), Span(buffer, offset, length))


def waits(steps, npu="ethos-u55-256"):
    return [(step.dma_wait, step.kernel_wait) for step in synchronised(steps, npu)]


@pytest.mark.parametrize(
    ("written", "read", "expected"),
    [
        (rows(0, 2), rows(0, 2), 0),
        (rows(0, 4), rows(0, 4), 1),
        (rows(0, 6), rows(0, 6), 2),
        (rows(0, 20), rows(0, 20), 3),
        (rows(0, 2), rows(2, 2), 3),
        (rows(4, 2), rows(0, 6), 2),  # top-down: the new rows are read last
        (rows(0, 2), rows(0, 6), 0),  # bottom-up: they are read first
    ],
)
def test_dependencies_worked_by_hand(written, read, expected):
    steps = [copy(rows(50, written.shape.height), written), copy(read, rows(90, read.shape.height))]
    assert [step.block_dependency for step in synchronised(steps)] == [0, expected]


def test_writing_over_the_last_input_needs_nothing():
    steps = [copy(rows(0, 2), rows(2, 2)), copy(rows(4, 2), rows(0, 2))]
    assert synchronised(steps)[1].block_dependency == 3


def test_a_kernel_waits_only_for_the_transfer_that_it_needs():
    first, second = copy(rows(0, 2), rows(20, 2)), copy(rows(2, 2), rows(22, 2))
    steps = [fetch(0), fetch(256), first, second, second]
    none = (None, None)
    assert waits(steps, "ethos-u65-256") == [none, none, (1, None), (0, None), none]
    # The U55 has one transfer in flight, and the second says that it waits for the first.
    assert waits(steps) == [none, (0, None), none, (0, None), none]


def test_no_transfer_leaves_the_queue_without_a_wait():
    steps = [fetch(0), fetch(256), fetch(512), copy(rows(0, 2), rows(20, 2))]
    assert [wait for wait, _ in waits(steps, "ethos-u65-256")] == [None, None, 1, None]


def test_a_kernel_waits_before_writing_what_a_transfer_reads_or_writes():
    spill = DmaStep(Span(SRAM, 0, 256), Span(SRAM, 9984, 256))
    for transfer in (spill, fetch(0)):
        assert waits([transfer, copy(rows(20, 2), rows(0, 2))])[1] == (0, None)


@pytest.mark.parametrize(
    ("row", "expected"), [(0, None), (2, None), (4, 1), (6, 1), (8, 0), (10, 0), (12, None)]
)
def test_a_transfer_waits_for_the_kernels_in_flight_that_it_disturbs(row, expected):
    kernels = [copy(rows(first, 2), rows(first + 2, 2)) for first in (0, 4, 8)]
    assert waits([*kernels, fetch(row * 128)])[3] == (None, expected)


def test_a_transfer_waits_for_the_one_that_it_copies_from():
    onward = DmaStep(Span(SHIFTED, 0, 16), Span(SRAM, 4096, 16))
    assert waits([fetch(0), onward], "ethos-u65-256")[1] == (0, None)


def test_table_slots_are_kept_apart():
    lookup = copy(rows(0, 2), rows(2, 2), LOOK_UP, table_slot=1)
    steps = [fetch(256, TABLE_BUFFER), lookup, fetch(0, TABLE_BUFFER), fetch(256, TABLE_BUFFER)]
    assert waits(steps) == [(None, None), (0, None), (None, None), (0, 0)]


def test_a_small_npu_shares_the_banks_of_its_tables():
    plain, lookup = copy(rows(4, 2), rows(6, 2)), copy(rows(0, 2), rows(2, 2), LOOK_UP)
    steps = [plain, fetch(0, TABLE_BUFFER), lookup, plain]
    for npu, expected in (("ethos-u55-64", (0, 0)), ("ethos-u55-128", (None, 3))):
        _, load, _, last = synchronised(steps, npu)
        assert (load.kernel_wait, last.block_dependency) == expected


def test_nothing_is_in_flight_after_a_cpu_operator():
    kernel = copy(rows(0, 2), rows(2, 2))
    steps = synchronised([kernel, fetch(0), CpuStep("op", (), (), 0), kernel])
    assert (steps[3].dma_wait, steps[3].block_dependency) == (None, 0)
    assert steps[3].command_bytes == steps[0].command_bytes + 4  # it also bears the stop


def test_a_repeated_step_writes_no_register():
    kernel = copy(rows(0, 2), rows(2, 2))
    sizes = [
        step.command_bytes for step in synchronised([kernel] * 3 + [copy(rows(4, 2), rows(2, 2))])
    ]
    # Its block dependency and the start; the start; one address, the start and the stop.
    assert sizes[1:] == [8, 4, 16]


@st.composite
def feature_maps(draw, shape):
    """In either layout, within a deeper map, wrapped either way, and near address 0."""
    height, width, depth = shape
    height0, height1 = draw(st.integers(1, height)), draw(st.integers(1, height))
    width0 = draw(st.sampled_from([width, max(width - 2, 1)]))
    corners = st.integers(0, 12).map(lambda n: 48 * n)
    tiles = Tiles(height0, height1, width0, tuple(draw(corners) for _ in range(4)))
    buffer, stored = draw(st.sampled_from([SRAM, SHIFTED])), depth + draw(st.sampled_from([0, 16]))
    if draw(st.booleans()):
        return FeatureMap(buffer, shape, Layout.NHCWB16, tiles, stored * width, 16, 16 * width)
    return FeatureMap(buffer, shape, Layout.NHWC, tiles, stored * width, stored, 1)


@st.composite
def kernels(draw):
    kind = draw(st.sampled_from([Kind.CONV, Kind.DEPTHWISE, Kind.ADD]))
    extent, depths = st.integers(1, 7), st.sampled_from([16, 48])
    output = Shape(draw(extent), draw(extent), draw(depths))
    block = Shape(draw(st.sampled_from([1, 2, 4])), draw(st.sampled_from([2, 8])), draw(depths))
    ofm = draw(feature_maps(output))
    if kind is Kind.ADD:
        second = Shape(*(draw(st.sampled_from([1, size])) for size in output[:2]), output.depth)
        operation = Operation(kind, "int8", "int8", ifm2_dtype="int8")
        return NpuStep(
            operation, draw(feature_maps(output)), ofm, block, draw(feature_maps(second))
        )
    taps, stride, pad = draw(st.sampled_from([(1, 1, 0), (3, 1, 1), (3, 2, 0), (3, 2, 1)]))
    upscale = draw(st.sampled_from([Upscale.NONE, Upscale.NONE, Upscale.NEAREST]))
    factor = 1 if upscale is Upscale.NONE else 2
    height, width = (-(-((size - 1) * stride + taps - pad) // factor) for size in output[:2])
    depth = draw(depths) if kind is Kind.CONV else output.depth
    return NpuStep(
        Operation(kind, "int8", "int8", Window(taps, taps, stride, stride), upscale),
        draw(feature_maps(Shape(height, width, depth))),
        ofm,
        block,
        padding=Padding(top=pad, left=pad),
        traversal=draw(st.sampled_from(Traversal)),
    )


def addresses(feature_map, ys, xs, channels):
    height0, height1, width0, offsets = feature_map.tiles
    found = set()
    for y, x in product(ys, xs):
        right = x >= width0
        below = y >= (height1 if right else height0)
        pixel = BUFFERS[feature_map.buffer].offset + offsets[right + 2 * below]
        pixel += (y - below * (height1 if right else height0)) * feature_map.stride_y
        pixel += (x - right * width0) * feature_map.stride_x
        brick = feature_map.stride_c if feature_map.layout is Layout.NHCWB16 else 16
        found |= {pixel + c // 16 * brick + c % 16 for c in channels}
    return found


def pieces(extent, size):
    return [range(start, min(start + size, extent)) for start in range(0, extent, size)]


def blocks(step):
    return list(product(*map(pieces, step.ofm.shape, step.block)))


def jobs(step):
    """The addresses that each job loads."""
    operation, window = step.operation, step.operation.window
    factor = 1 if operation.upscale is Upscale.NONE else 2
    slabs = pieces(step.ifm.shape.depth, 16 if step.traversal is Traversal.PART_KERNEL else 32)

    def behind(outputs, pad):
        first, last = (index * window.stride_y - pad for index in (outputs[0], outputs[-1]))
        return {index // factor for index in range(max(first, 0), last + window.height)}

    for ys, xs, channels in blocks(step):
        for slab in slabs if operation.kind is Kind.CONV else [channels]:
            loaded = addresses(
                step.ifm, behind(ys, step.padding.top), behind(xs, step.padding.left), slab
            )
            if step.ifm2:
                height, width, _ = step.ifm2.shape
                loaded |= addresses(
                    step.ifm2, {y % height for y in ys}, {x % width for x in xs}, slab
                )
            yield loaded


@settings(max_examples=250)
@given(kernels(), kernels())
def test_the_dependency_is_the_largest_that_is_safe_and_allowed(before, step):
    written = [addresses(before.ofm, *block) for block in blocks(before)[::-1][:3]]
    clashes = [
        job + back
        for job, loaded in zip(range(3), jobs(step), strict=False)
        for back, stored in enumerate(written)
        if loaded & stored
    ]
    [(*_, found)] = pairings(as_device("ethos-u55-256").npu, Program(BUFFERS, (before, step)))
    assert found.safe == min([3, *clashes])
    assert synchronised([before, step])[1].block_dependency == min(found.safe, found.allowed)
