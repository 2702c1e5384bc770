"""The checker can fail: each test spoils a sound plan in one way, and expects to be told which."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

import cascader
from cascader.checker.arenas import tiles_of
from cascader.checker.plan_proof import prove_plan
from cascader.device.memory import Layout, Memory
from cascader.errors import VerificationError
from cascader.frontends.loader import front_end_of, load_graph
from cascader.operators.geometry import Shape
from cascader.operators.npu import Rounding, Traversal
from cascader.program.steps import TABLE_BUFFER, CpuStep, DmaStep, NpuStep
from tests.support.plans import one_cascade, steps_of, with_buffer, with_step, with_summary
from tests.support.sample_models import streaming
from tests.support.tflite_models import ModelBuilder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = ModelBuilder()
    x = model.conv(model.input((1, 12, 10, 16), name="image"), 32)
    y = model.unary("LOGISTIC", model.conv(model.depthwise(x), 32, kernel=1))
    return model.save(tmp_path_factory.mktemp("mutations") / "model.tflite", y)


@pytest.fixture(scope="module")
def plan(path):
    plan = one_cascade(path, 2, buffered=(0,))
    assert cascader.verify(path, plan).bit_exact
    return plan


@pytest.fixture
def fails(path):
    def check(plan, message, model=path):
        with pytest.raises(VerificationError, match=message) as caught:
            cascader.verify(model, plan)
        return str(caught.value)

    return check


def depthwise(plan):
    return steps_of(plan, "depthwise_conv2d")


def without_overlap_in_time(plan):
    """Every step waits for all before it, so that only the order of the steps matters."""
    steps = (replace(step, dma_wait=0, kernel_wait=0) for step in plan.steps)
    return replace(plan, steps=tuple(steps))


def test_a_moved_buffer_names_the_step_the_tensor_the_address_and_the_culprit(plan, fails):
    ring, image = depthwise(plan)[0].ifm.buffer, steps_of(plan, "conv2d")[0].ifm.buffer
    moved = with_buffer(plan, ring, offset=plan.buffers[image].offset + 6 * 160)
    moved = with_summary(moved, sram_bytes=moved.program.extent_bytes(Memory.SRAM))
    message = fails(without_overlap_in_time(moved), r"^Step \d+ \(")
    assert re.search(r"of tensor 'image' at sram 0x\w+, but step \d+ .* wrote element", message)


def test_a_ring_one_row_short(plan, fails):
    ring = plan.buffers[depthwise(plan)[0].ifm.buffer]
    rows = ring.shape.height - 1

    def wrapped(fm, first_row):
        at = first_row % rows
        height = min(rows - at, fm.shape.height)
        offsets = (at * fm.stride_y, 0, 0, 0)
        return replace(fm, tiles=fm.tiles._replace(height0=height, height1=height, offsets=offsets))

    short = plan
    for step in steps_of(plan, "conv2d"):
        short = with_step(short, step, ofm=wrapped(step.ofm, step.origin.height))
    for step in depthwise(plan):
        short = with_step(short, step, ifm=wrapped(step.ifm, max(step.origin.height - 1, 0)))
    fails(without_overlap_in_time(short), r"needs element \[0, \d+, 0, 0\] .* wrote element")


def test_a_buffer_one_row_short_of_its_accesses(plan, fails):
    step = depthwise(plan)[0]
    ring = plan.buffers[step.ifm.buffer]
    short = with_buffer(plan, ring.id, size=ring.size - step.ifm.stride_y)
    short = with_summary(short, sram_bytes=short.program.extent_bytes(Memory.SRAM))
    fails(short, rf"reaches bytes .* of buffer {ring.id} in sram")


def test_every_dropped_step_is_missed(plan, fails):
    serial = without_overlap_in_time(plan)
    for index in range(len(plan.steps)):
        fails(replace(serial, steps=serial.steps[:index] + serial.steps[index + 1 :]), "needs")


def test_two_dependent_steps_swapped(plan, fails):
    steps = list(without_overlap_in_time(plan).steps)
    reader = plan.steps.index(depthwise(plan)[2])
    steps[reader - 1 : reader + 1] = steps[reader], steps[reader - 1]
    fails(replace(plan, steps=tuple(steps)), rf"Step {reader - 1} .* needs element")


def test_a_window_one_row_short(plan, fails):
    step = depthwise(plan)[2]
    ifm = replace(step.ifm, shape=step.ifm.shape._replace(height=step.ifm.shape.height - 1))
    fails(with_step(plan, step, ifm=ifm), "declares an input of 3x10; it reads 4x10")
    padded = with_step(plan, step, ifm=ifm, padding=step.padding._replace(bottom=1))
    fails(padded, "pads its rows by 0 and 1; its windows reach 0 and 0")


@pytest.mark.parametrize(
    "key", ["sram_bytes", "flash_bytes", "read_bytes", "write_bytes", "macs", "cycles"]
)
@pytest.mark.parametrize("error", [-1, 1])
def test_a_misstated_sum(plan, fails, key, error):
    fails(with_summary(plan, **{key: getattr(plan.summary, key) + error}), key)


def test_an_overwrite_is_caught_although_the_values_agree(tmp_path, fails):
    model = ModelBuilder()
    x = model.input((1, 4, 4, 16))
    twins = [model.max_pool(x, 2, 1, "same") for _ in range(2)]
    path = model.save(tmp_path / "twins.tflite", *twins)
    plan = cascader.plan(path, "ethos-u55-256", cascade=False, without=("overlap", "in-place"))
    first, second = (step.ofm.buffer for step in plan.steps)
    shared = with_buffer(plan, second, offset=plan.buffers[first].offset)
    shared = with_summary(shared, sram_bytes=shared.program.extent_bytes(Memory.SRAM))
    fails(shared, "After the last step .* but step 1 .* wrote", path)


def test_an_output_over_the_steps_own_input(plan, fails):
    step = depthwise(plan)[0]
    fails(with_step(plan, step, ofm=replace(step.ifm, shape=step.ofm.shape)), "over its own input")


def test_a_missing_dma_wait(plan, fails):
    steps = tuple(replace(step, dma_wait=None) for step in plan.steps)
    fails(replace(plan, steps=steps), r"while step \d+ \(DMA .* a DMA wait is missing")


def test_a_missing_kernel_wait(plan, fails):
    load = next(s for s in plan.steps if isinstance(s, DmaStep) and s.destination.buffer >= 0)
    after = plan.steps.index(steps_of(plan, "conv2d")[2]) + 1
    steps = (*plan.steps[:after], replace(load, kernel_wait=None), *plan.steps[after:])
    fails(replace(plan, steps=steps), "may still be reading it: a kernel wait is missing")


def test_each_block_dependency_is_at_the_edge_of_what_is_safe(plan, fails):
    kernels = [step for step in plan.steps[2:] if isinstance(step, NpuStep)]
    tight = [step for step in kernels[1:] if step.block_dependency < 3]
    assert len(tight) > 5
    for step in tight:
        fails(with_step(plan, step, block_dependency=step.block_dependency + 1), "too large")


@pytest.mark.parametrize(
    ("block", "message"),
    [
        (Shape(2, 66, 32), "over the largest"),
        (Shape(1, 2, 32), "whole micro-blocks"),
        (Shape(2, 2, 8), "not a multiple of 16"),
        (Shape(16, 16, 32), "needs 88 banks of 44"),  # 18x18x32 bytes twice, and 32 KiB twice
    ],
)
def test_an_illegal_block(plan, fails, block, message):
    fails(with_step(plan, depthwise(plan)[0], block=block), message)


def test_misaligned_bricks(plan, fails):
    step = depthwise(plan)[0]
    assert step.ifm.layout is Layout.NHCWB16
    (*_, offset), *_ = tiles_of(step.ifm)
    tiles = step.ifm.tiles._replace(offsets=(offset + 8, *step.ifm.tiles.offsets[1:]))
    fails(with_step(plan, step, ifm=replace(step.ifm, tiles=tiles)), "not a multiple of 16")


def test_another_operation(plan, fails):
    step = depthwise(plan)[0]
    operation = replace(step.operation, rounding=Rounding.NATURAL)
    fails(with_step(plan, step, operation=operation), "differs from its Part in rounding")


def test_weights_of_another_part_or_order_or_length(plan, fails):
    step, other = steps_of(plan, "conv2d", 1)[0], depthwise(plan)[0]
    fails(with_step(plan, step, weights=other.weights, scales=other.scales), "weights of Part")
    (traversal,) = set(Traversal) - {step.traversal}
    fails(with_step(plan, step, traversal=traversal), "in another order")
    (span,) = step.weights
    fails(with_step(plan, step, weights=(span._replace(length=span.length - 16),)), "whole streams")


def test_a_table_in_the_wrong_slot(plan, fails):
    load = next(
        s for s in plan.steps if isinstance(s, DmaStep) and s.destination[0] == TABLE_BUFFER
    )
    moved = load.destination._replace(offset=load.destination.offset + 256)
    fails(with_step(plan, load, destination=moved), "at table memory 0x0, but nothing")


def test_a_write_to_flash(plan, fails):
    load = next(step for step in plan.steps if isinstance(step, DmaStep))
    fails(with_step(plan, load, destination=load.source), "read-only")


def test_a_variable_that_is_read_after_its_update(tmp_path, fails):
    model, outputs = streaming(initial=40)  # which the runtime must keep
    path = model.save(tmp_path / "streaming.tflite", *outputs)
    plan = cascader.plan(path, "ethos-u55-256")
    assert cascader.verify(path, plan).bit_exact
    read = next(s for s in plan.steps if isinstance(s, CpuStep) and s.op == "read_variable")
    fails(replace(plan, steps=(*plan.steps, read)), "but step", path)
    assign = next(s for s in plan.steps if isinstance(s, CpuStep) and s.op == "assign_variable")
    steps = tuple(step for step in plan.steps if step is not assign)
    fails(replace(plan, steps=steps), "runs 0 times", path)


def test_a_lowering_that_is_off_by_one_is_not_blamed_on_the_plan(path, plan):
    subject = front_end_of(path, plan.device, plan.model.options)
    subject.graph.part_order[0].task.filter.bias[3] += 500
    with pytest.raises(VerificationError, match="as the reference does, whatever the plan"):
        prove_plan(subject, plan, None)


def test_an_inexact_part_is_reported_and_the_rest_stays_exact(path, plan):
    subject = front_end_of(path, plan.device, plan.model.options)
    part = subject.graph.part_order[0]
    part.inexact = "its bias is off"
    filter = part.task.filter
    filter.bias[3] += round(2.5 / np.ldexp(filter.multipliers[3], -filter.shifts[3]))
    verification = prove_plan(subject, plan, None)
    assert verification.differences == ((part.layer, 3, "its bias is off"),)
    assert not verification.bit_exact


def test_a_graph_has_no_reference_and_says_so(path, plan):
    verification = cascader.verify(load_graph(path, plan.device, plan.model.options), plan)
    assert (verification.reference, verification.bit_exact) == (None, False)
    assert "a CascaderGraph has no reference" in verification.verdict
