"""Compiling for the U85: all its sizes and memory modes, its weight formats and its chains."""

from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

import cascader
from cascader.commands.compiling import compile_plan
from cascader.commands.inspecting import inspect_compiled
from cascader.commands.planning import Planner
from cascader.containers.formats import parse_compiled
from cascader.device.config import EthosuDeviceConfig
from cascader.errors import CascaderError, VerificationError
from cascader.operators.npu import ELEMENT_BYTES, ELEMENTWISE, Kind
from cascader.options import ReadOptions
from cascader.program.steps import NpuStep
from tests.support.tampering import FLIPS
from tests.support.tflite_models import ModelBuilder

RELEASED = Path(__file__).parents[1] / "data" / "released" / "79323f9"
SYSTEMS = [
    (128, "Sram_Only"),
    (256, "Shared_Sram"),
    (512, "Dedicated_Sram"),
    (1024, "Shared_Sram"),
    (2048, "Dedicated_Sram"),
]
OUTPUT_BUFFER_BYTES = {128: 2048, 256: 2048, 512: 4096, 1024: 4096, 2048: 8192}


def device_of(macs=256, mode="Shared_Sram"):
    system = {} if mode == "Dedicated_Sram" else {"system_config": "Ethos_U85_SYS_Flash_High"}
    return EthosuDeviceConfig(f"ethos-u85-{macs}", memory_mode=mode, **system).device


def planned(path, device=None, **options):
    return Planner(path, device or device_of(), ReadOptions(exact_only=True, **options)).choose()


def kernels(plan):
    return [step for step in plan.steps if isinstance(step, NpuStep)]


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    """A residual block, a table, pools that divide in both ways, a CPU operator and a softmax."""
    model = ModelBuilder()
    x = model.conv(model.input((1, 24, 20, 1)), 16)
    wide = model.depthwise(model.conv(x, 72, 1, activation="relu6"))
    x = model.unary("LOGISTIC", model.add(x, model.conv(wide, 16, 1)))
    x = model.on_cpu(model.average_pool(model.max_pool(x), 3, 1, "same"))
    x = model.average_pool(model.conv(x, 40), (12, 5), (1, 3))
    result = model.softmax(model.dense(model.reshape(x, (1, -1)), 10))
    return model.save(tmp_path_factory.mktemp("u85") / "network.tflite", result)


@cache
def ends(path, system):
    planner = Planner(path, device_of(*system), ReadOptions(exact_only=True))
    return planner.choose(None, "size"), planner.choose()


@pytest.mark.parametrize("system", SYSTEMS, ids=str)
def test_a_file_computes_its_model_in_its_plans_memory_and_time(network, system):
    for plan in ends(network, system):
        result = compile_plan(network, plan)
        assert result.verification.bit_exact
        found = inspect_compiled(parse_compiled(result.data, "ours"), plan.device).summary
        for figure in ("sram_bytes", "dram_bytes", "cycles", "command_bytes"):
            assert getattr(found, figure) == getattr(plan.summary, figure)


@pytest.mark.parametrize("system", SYSTEMS, ids=str)
def test_blocks_are_such_as_vela_chooses(network, system):
    for step in (step for plan in ends(network, system) for step in kernels(plan)):
        (_, width, depth), size = step.block, ELEMENT_BYTES[step.operation.ifm_dtype]
        assert depth % 16 == 0
        assert not any(np.mod(step.block, step.micro_block))
        own = step.ifm2 if step.ifm2 and step.operation.kind in ELEMENTWISE else step.ifm
        if step.operation.kind in ELEMENTWISE and own.shape == step.ofm.shape != (1, 1, 1):
            assert width * depth * size <= OUTPUT_BUFFER_BYTES[system[0]]


@pytest.mark.parametrize("kind", FLIPS)
def test_a_flipped_bit_fails_verification(tmp_path, kind):
    model = ModelBuilder()
    x = model.conv(model.input((1, 12, 10, 3)), 16)
    x = model.add(x, model.conv(model.depthwise(model.conv(x, 40, 1)), 16, 1))
    path = model.save(tmp_path / "m.tflite", model.dense(model.reshape(x, (1, -1)), 24))
    data = compile_plan(path, planned(path, device_of(512, "Sram_Only")), verify=False).data
    for seed in range(4):
        flipped = FLIPS[kind](parse_compiled(data, "ours"), Random(seed))
        with pytest.raises(CascaderError):
            cascader.verify(path, parse_compiled(flipped, "flipped"))


def test_fast_weights_are_taken_only_where_the_decoder_is_the_limit(tmp_path):
    model = ModelBuilder()
    path = model.save(tmp_path / "dense.tflite", model.dense(model.input((1, 256)), 256))
    from_sram, from_flash = planned(path, device_of(mode="Sram_Only")), planned(path)
    assert {step.fast_weights for step in kernels(from_sram)} == {True}
    assert {step.fast_weights for step in kernels(from_flash)} == {False}
    # The standard decoder gives 8 weights a cycle, and the fast one 32.
    assert 256 * 256 / 32 < from_sram.summary.cycles < 256 * 256 / 16
    assert compile_plan(path, from_sram).verification.bit_exact


def test_a_pruned_filter_takes_half_the_time_and_no_other_may_claim_to_be_one(tmp_path):
    plans = {}
    for name, kept in (("dense", [1, 1, 0, 1]), ("pruned", [1, 0, 0, 1])):
        model = ModelBuilder()
        result = model.conv(model.input((1, 16, 16, 128)), 32)
        stored = model.model.buffers[model.graph.tensors[1].buffer]
        stored.data = stored.data * np.resize(np.uint8(kept), len(stored.data))
        path = model.save(tmp_path / f"{name}.tflite", result)
        plans[name] = planned(path, device_of(mode="Sram_Only"))
        assert {step.sparse for step in kernels(plans[name])} == {name == "pruned"}
        assert compile_plan(path, plans[name]).verification.bit_exact
    macs = 16 * 16 * 128 * 9 * 32
    assert macs / 512 < plans["pruned"].summary.cycles < 0.6 * macs / 256
    plan = plans["dense"]
    claimed = replace(
        plan,
        steps=tuple(replace(step, sparse=True) for step in plan.steps),
        buffers=tuple(
            replace(b, encoding=replace(b.encoding, sparse=True)) if b.encoding else b
            for b in plan.buffers
        ),
    )
    with pytest.raises(VerificationError, match="marked as sparse"):
        cascader.verify(tmp_path / "dense.tflite", claimed)


@pytest.mark.parametrize("is_first", [True, False])
def test_a_chain_stores_only_its_result(tmp_path, is_first):
    model = ModelBuilder()
    x = model.input((1, 16, 16, 16))
    inner = model.conv(x, 16)
    path = model.save(
        tmp_path / "m.tflite", model.binary("SUB", *((inner, x) if is_first else (x, inner)))
    )
    plan = planned(path)
    assert {tuple(op.kind for op, _ in s.operations) for s in kernels(plan)} == {
        (Kind.CONV, Kind.SUB)
    }
    (part,) = plan.parts
    assert (part.op, part.read_bytes[1]) == ("conv2d+subtract", 16 * 16 * 16)
    assert sum(step.ofm.shape.elements for step in kernels(plan)) == 16 * 16 * 16
    assert cascader.verify(path, plan).reference
    assert compile_plan(path, plan).verification.bit_exact
    steps = (replace(s, chain=()) if isinstance(s, NpuStep) else s for s in plan.steps)
    with pytest.raises(VerificationError, match="another chain"):
        cascader.verify(path, replace(plan, steps=tuple(steps)))


def test_a_result_that_is_needed_again_starts_no_chain(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 16, 16, 16))
    inner = model.conv(x, 16)
    plan = planned(model.save(tmp_path / "m.tflite", model.add(inner, x), inner))
    assert not any(step.chain for step in kernels(plan))


def test_a_16_bit_convolution_keeps_the_whole_multiplier_of_its_32_bit_bias(tmp_path):
    model = ModelBuilder("int16")
    weights = model.constant(model.random.integers(-127, 128, (8, 1, 1, 8)), "int8", 0.0013)
    bias = model.constant(model.random.integers(-999, 999, 8), "int32", 0.0013 * 0.0002)
    steps = dict.fromkeys(("stride_h", "stride_w", "dilation_h_factor", "dilation_w_factor"), 1)
    inputs = [model.input((1, 6, 6, 8)), weights, bias]
    path = model.save(
        tmp_path / "m.tflite", model.op("CONV_2D", inputs, model.tensor((1, 6, 6, 8)), **steps)
    )
    plan = cascader.plan(path, device_of(), allow_unproven=True)
    assert {step.operation.accumulator_bits for step in kernels(plan)} == {32}
    assert compile_plan(path, plan).verification.bit_exact


@pytest.mark.parametrize("size", [(7, 9), (3, 3)])
def test_the_bytes_that_an_uneven_resize_reads_are_those_of_the_replay(tmp_path, size):
    model = ModelBuilder()
    path = model.save(tmp_path / "m.tflite", model.resize(model.input((1, 5, 6, 8)), size))
    plan = planned(path)
    assert {step.operation.kind for step in kernels(plan)} == {Kind.RESIZE}
    assert cascader.verify(path, plan).reference
