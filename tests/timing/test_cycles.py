"""The cycles of one step, against hand calculations and outside figures."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from cascader.device.blocks import demand_of, usual_dataflow
from cascader.device.catalogue import CONFIGS, npu_names
from cascader.device.config import EthosuDeviceConfig, as_device
from cascader.device.cycles import best_blocks, cost_block, dma_cycles
from cascader.device.job import Operand
from cascader.device.memory import Layout, Memory
from cascader.errors import InputError
from cascader.operators.geometry import POINT, Shape, Window
from cascader.operators.npu import WEIGHTED, Kind, Operation
from tests.support.blocks import is_legal
from tests.support.timing import job_for, operations, shapes

U55 = as_device("ethos-u55-256")


def job(kind=Kind.CONV, window=POINT, depth=32, weights=Memory.SRAM):
    return job_for(Operation(kind, "int8", "int8", window), depth, weights)


def cost(work, shape, block, device=U55):
    dataflow = usual_dataflow(device.npu, work.operation, work.ifm_depth)
    return cost_block(device, work, Shape(*shape), Shape(*block), dataflow)


def best(work, *shape, device=U55):
    return best_blocks(device, work, [Shape(*shape)])[0].cycles


@pytest.mark.parametrize(
    ("kind", "window", "depth", "shape", "block", "tvm_expects"),
    [
        (Kind.CONV, Window(3, 3), 96, (16, 16, 96), (8, 8, 16), 167_733),
        (Kind.CONV, Window(10, 4, 2, 1), 1, (25, 10, 276), (6, 10, 32), 174_105),
        (Kind.DEPTHWISE, Window(3, 3, 2, 2), 276, (13, 5, 276), (7, 6, 16), 17_590),
        (Kind.DEPTHWISE, Window(4, 9), 41, (25, 73, 41), (4, 16, 16), 173_414),
    ],
)
def test_single_convolutions(kind, window, depth, shape, block, tvm_expects):
    cycles = cost(job(kind, window, depth), shape, block, as_device("ethos-u55-128")).cycles
    assert cycles == pytest.approx(tvm_expects, rel=0.1)


@pytest.mark.parametrize("name", npu_names())
def test_a_deep_convolution_can_keep_every_mac_busy(name):
    device = as_device(name)
    ideal = 64 * 64 * 128 * 9 * 128 / device.npu.macs_per_cycle
    assert (
        ideal < best(job(window=Window(3, 3), depth=128), 64, 64, 128, device=device) < 1.03 * ideal
    )


@settings(max_examples=200)
@given(st.sampled_from(npu_names()), operations(), st.integers(1, 200), shapes)
def test_no_step_beats_the_macs_or_the_memories(name, operation, ifm_depth, shape):
    device, work = as_device(name), job_for(operation, ifm_depth, Memory.FLASH)
    cycles = best(work, *shape, device=device)
    assert cycles > shape.elements / device.sram_bus.bytes_per_cycle
    if operation.kind in WEIGHTED:
        weights = work.weight_bytes_per_channel * shape.depth
        assert cycles > weights / device.constant_bus.bytes_per_cycle
        assert cycles > weights * shape.height * shape.width / device.npu.macs_per_cycle


@pytest.mark.parametrize(
    "work",
    [
        job(window=Window(3, 3)),
        job(depth=96, weights=Memory.FLASH),
        job(Kind.DEPTHWISE, Window(3, 3, 2, 2), 48),
        job(Kind.ADD, depth=48),
    ],
    ids=["3x3", "streamed", "depthwise", "add"],
)
@pytest.mark.parametrize("shape", [(2, 28, 48), (14, 14, 48)])
def test_the_chosen_block_is_near_the_best_of_all(work, shape):
    dataflow = usual_dataflow(U55.npu, work.operation, work.ifm_depth)
    demand = demand_of(U55.npu, work.operation, work.ifm_depth, dataflow)
    sizes = itertools.product(range(2, shape[0] + 2, 2), range(2, shape[1] + 2, 2), (16, 32, 48))
    legal = [size for size in sizes if is_legal(U55.npu, demand, Shape(*size), shape[2])]
    least = min(cost(work, shape, size).cycles for size in legal)
    assert least <= best(work, *shape) <= 1.1 * least


def test_shapes_are_costed_alike_alone_and_together():
    boxes = [(1, 7, 16), (2, 56, 96), (7, 7, 320), (4, 4, 16)]
    for device in (U55, as_device("ethos-u85-2048")):
        together = [block.cycles for block in best_blocks(device, job(), boxes)]
        assert together == [best(job(), *box, device=device) for box in boxes]


def test_one_row_half_fills_a_two_row_micro_block():
    work = job(window=Window(3, 3))
    assert cost(work, (1, 32, 32), (2, 32, 16)).mac == cost(work, (2, 32, 32), (2, 32, 16)).mac


def test_a_small_block_waits_for_the_weight_decoder():
    # 32 x 32 weights at 8 a cycle, although one micro-block's products take 16 cycles.
    small = cost(job(), (2, 2, 32), (2, 2, 32))
    assert (small.mac, small.array) == (16, 128)


def test_streamed_weights_are_read_by_every_block_of_pixels():
    work = job(depth=64, weights=Memory.FLASH)
    assert cost(work, (8, 8, 16), (8, 8, 16)).ports[1] == 16 * (64 + 10)
    assert cost(work, (8, 8, 16), (4, 4, 16)).ports[1] == 4 * 16 * (64 + 10)


def test_short_bursts_waste_the_outstanding_transfers():
    """Four writes may be outstanding for 32 cycles, so each burst takes 8 however short."""
    copy = job(Kind.ABS)
    planar = replace(copy, ofm=Operand(Memory.SRAM, Layout.NHWC, 32))
    assert cost(copy, (8, 8, 32), (8, 8, 32)).store == 2048 / 64 * 8
    assert cost(planar, (8, 8, 32), (8, 8, 32)).store == 2048 / 16 * 8


def test_thinner_stripes_cost_more_in_all():
    work = job(Kind.DEPTHWISE, Window(3, 3))
    totals = [16 // rows * best(work, rows, 16, 32) for rows in (16, 4, 2, 1)]
    assert totals == sorted(set(totals))


def test_slow_flash_makes_commands_the_limit():
    device = EthosuDeviceConfig(board="himax-we2").device
    assert best(job(Kind.ABS), 1, 2, 16, device=device) >= 51 / 0.125


def test_dma():
    assert dma_cycles(U55, Memory.FLASH, Memory.SRAM, 4096) == 64 + 4096 + 32
    assert dma_cycles(U55, Memory.FLASH, None, 256) == 64 + 256
    assert dma_cycles(U55, Memory.SRAM, Memory.SRAM, 4096) == 32 + 2 * 512 + 32


def own_npu(folder, tables):
    text = (CONFIGS / "npus" / "ethos-u55-128.toml").read_text(encoding="utf-8")
    path = folder / "npu.toml"
    path.write_text(text.replace("ethos-u55-128", "mine") + tables, encoding="utf-8")
    return path


def test_a_users_file_changes_one_constant_and_keeps_the_rest(tmp_path):
    standard = as_device("ethos-u55-128")
    slower = as_device(own_npu(tmp_path, "[timing]\nstep_cycles = 1048\n"))
    assert slower.npu.timing == replace(standard.npu.timing, step_cycles=1048)
    extra = 1048 - standard.npu.timing.step_cycles
    assert best(job(), 8, 8, 32, device=slower) == best(job(), 8, 8, 32, device=standard) + extra


@pytest.mark.parametrize(
    ("tables", "named"),
    [
        ("[timing]\nweights_per_cycle = 0\n", "weights_per_cycle"),
        ("[timing]\nstep_cycle = 4\n", "step_cycle"),
        ("[storage]\nbanks = 5\n", "No block of a 1x1 conv fits inside mine"),
    ],
)
def test_a_bad_constant_is_named(tmp_path, tables, named):
    with pytest.raises(InputError, match=named):
        best(job(), 8, 8, 32, device=as_device(own_npu(tmp_path, tables)))
