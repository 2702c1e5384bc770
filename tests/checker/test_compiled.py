"""Vela's output is known to work on silicon, so replaying it tests our reading of the hardware."""

import sys

import ai_edge_litert
import numpy as np
import pytest
from msgspec.structs import replace

from cascader.commands.comparing import compile_with_vela
from cascader.commands.compiling import compile_plan
from cascader.commands.verifying import verify
from cascader.containers.formats import parse_compiled
from cascader.device.config import as_device
from cascader.device.memory import Memory
from cascader.errors import InputError, VerificationError
from cascader.frontends.tflite.model import read_model
from cascader.integers import round_up
from cascader.operators.npu import Kind
from cascader.program.steps import NpuStep
from tests.support.plans import one_cascade, steps_of, with_step
from tests.support.sample_models import classifier
from tests.support.tflite_models import ModelBuilder


def with_vela(path, device="ethos-u55-256", objective="size"):
    return parse_compiled(compile_with_vela(path, as_device(device), objective).data, "Vela's")


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    model = ModelBuilder()
    x = model.conv(model.input((1, 24, 12, 3)), 32, stride=(1, 2))
    x = model.add(x, model.conv(model.depthwise(x, dilation=2), 32, 1))
    x = model.on_cpu(model.average_pool(model.resize(x, (48, 12)), 3, 3, "same"))
    x = model.binary("MUL", x, model.unary("LOGISTIC", model.conv(x, 32, 1)))
    path = model.save(tmp_path_factory.mktemp("vela") / "model.tflite", x, model.softmax(x))
    return path, with_vela(path)


def changed(compiled, kind, change):
    """With the last step of `kind` changed."""
    steps = list(compiled.program.steps)
    index = max(
        i for i, s in enumerate(steps) if isinstance(s, NpuStep) and s.operation.kind is kind
    )
    steps[index] = change(steps[index])
    return replace(compiled, program=compiled.program._replace(steps=tuple(steps)))


def test_velas_output_is_bit_exact_around_a_cpu_operator(mixed):
    verification = verify(*mixed)
    assert verification.bit_exact
    assert "128 channels have the model's weights" in " ".join(verification.checked)
    assert "CPU operators (1) were run by LiteRT" in verification.not_checked[0]


@pytest.mark.parametrize(
    ("device", "dtype"), [("ethos-u55-64", "int16"), ("ethos-u65-512", "uint8")]
)
def test_on_other_npus_and_types(tmp_path, device, dtype):
    model, outputs = classifier(dtype)
    path = model.save(tmp_path / "model.tflite", *outputs)
    assert verify(path, with_vela(path, device, "performance")).bit_exact


@pytest.mark.parametrize("name", ["mlperf_ad", "mlperf_vww", "rnnoise", "ds_cnn_s_int16"])
def test_on_real_models(models, name):
    path = models / f"{name}.tflite"
    assert verify(path, with_vela(path)).bit_exact


def test_a_difference_is_traced_to_its_operator_and_may_be_tolerated(mixed):
    def off_by_one(step):
        operation = step.operation
        return replace(
            step, operation=replace(operation, ofm_zero_point=operation.ofm_zero_point + 1)
        )

    path, compiled = mixed[0], changed(mixed[1], Kind.DEPTHWISE, off_by_one)
    with pytest.raises(
        VerificationError, match=r"no step reproduces is '\w+', of DEPTHWISE_CONV_2D"
    ):
        verify(path, compiled)
    tolerated = verify(path, compiled, tolerance=100)
    assert not tolerated.bit_exact
    assert "DEPTHWISE_CONV_2D" in tolerated.differences[0].reason


def test_the_last_bit_of_one_scale_is_noticed(mixed):
    path, compiled = mixed
    bias = next(t for t in read_model(path).subgraphs[0].tensors if t.type == "int32").data
    flash = bytearray(compiled.flash)
    flash[flash.index(bias[3 * 4 : 4 * 4].tobytes()) + 5] ^= 1  # after five bytes of bias
    with pytest.raises(VerificationError, match="channels, but not in its channel 3"):
        verify(path, replace(compiled, flash=bytes(flash)))


def test_so_is_that_of_a_channel_with_only_a_bias(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 4, 4, 8))
    weights = model.values((16, 1, 1, 8))
    weights[3] = 0
    bias = np.arange(16, dtype=np.int32) + 1000
    operands = [x, model.constant(weights, "int8", 0.01), model.constant(bias, "int32", 0.0005)]
    result = model.op("CONV_2D", operands, model.like(x, (1, 4, 4, 16)), stride_h=1, stride_w=1)
    path = model.save(tmp_path / "model.tflite", result)
    compiled = with_vela(path)
    assert verify(path, compiled).bit_exact
    flash = bytearray(compiled.flash)
    flash[flash.index(bias[3].tobytes()) + 5] ^= 1
    with pytest.raises(VerificationError, match="channels, but not in its channel 3"):
        verify(path, replace(compiled, flash=bytes(flash)))


def test_an_address_beyond_the_arena(mixed):
    def astray(step):
        tiles = step.ofm.tiles._replace(offsets=(1 << 20, 0, 0, 0))
        return replace(step, ofm=replace(step.ofm, tiles=tiles))

    with pytest.raises(VerificationError, match=r"Step \d+ \(conv\) reaches bytes 1,048,576"):
        verify(mixed[0], changed(mixed[1], Kind.CONV, astray))


def test_a_result_that_goes_astray_inside_a_softmax(mixed):
    """Without one of its refinements, the reciprocal is still almost always good enough."""
    program = mixed[1].program
    spare = round_up(program.extent_bytes(Memory.SRAM), 16)
    roomy = tuple(replace(buffer, size=buffer.size + (1 << 16)) for buffer in program.buffers)
    compiled = replace(mixed[1], program=program._replace(buffers=roomy))

    def astray(step):
        return replace(
            step, ofm=replace(step.ofm, tiles=step.ofm.tiles._replace(offsets=(spare,) * 4))
        )

    with pytest.raises(VerificationError, match=r"\(add\) is never read"):
        verify(mixed[0], changed(compiled, Kind.ADD, astray))


def test_another_models_file(mixed, tmp_path):
    model, outputs = classifier()
    with pytest.raises(InputError, match="other inputs or outputs"):
        verify(model.save(tmp_path / "other.tflite", *outputs), mixed[1])


def test_the_arguments_in_the_wrong_order(mixed, tmp_path):
    path, compiled = mixed[0], tmp_path / "compiled.tflite"
    compiled.write_bytes(mixed[1].data)
    with pytest.raises(InputError, match="not compiled"):
        verify(compiled, path)
    with pytest.raises(InputError, match="compiled already"):
        verify(compiled, compiled)


def test_without_a_runtime_only_the_data_flow_is_checked(mixed, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro.python.tflite_micro", None)
    monkeypatch.delattr(ai_edge_litert, "schema_py_generated")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.schema_py_generated", None)
    verification = verify(*mixed)
    assert verification.verdict.startswith("Unchecked: the values were not compared")
    assert "LiteRT is not installed" in verification.verdict


def test_a_fault_that_loud_inputs_hide_shows_on_quiet_ones(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 16, 16, 16), zero_point=-128)
    weights = model.constant(np.ones((16, 1, 1, 16)), "int8", 1 / 16)
    operands = [x, weights, model.constant(np.zeros(16), "int32", 0.05 / 16)]
    means = model.op("CONV_2D", operands, model.like(x), stride_h=1, stride_w=1)
    largest = model.max_pool(model.max_pool(means, 4, 4), 4)
    path = model.save(tmp_path / "model.tflite", model.unary("TANH", largest))
    compiled = with_vela(path)
    assert verify(path, compiled).bit_exact

    def raised(step):
        return replace(step, operation=replace(step.operation, ofm_zero_point=-28))

    with pytest.raises(VerificationError, match="is not the reference's"):
        verify(path, changed(compiled, Kind.CONV, raised))


def test_a_fault_that_the_output_hides_is_found_inside(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.conv(model.conv(model.input((1, 32, 8, 16)), 16), 16), 16)
    deaf = model.binary("MUL", x, model.constant([0], "int8", 0.05))
    path = model.save(tmp_path / "model.tflite", deaf)
    plan = one_cascade(path, 2)
    step = steps_of(plan, "conv2d")[1]
    tiles = step.ifm.tiles._replace(offsets=(step.ifm.tiles.offsets[0] + 16, 0, 0, 0))
    assert compile_plan(path, plan).verification.bit_exact
    with pytest.raises(VerificationError, match="only partly"):
        compile_plan(path, with_step(plan, step, ifm=replace(step.ifm, tiles=tiles)))
