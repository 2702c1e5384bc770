"""Verification neither cries wolf nor keeps quiet."""

import os
import struct
import sys

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import cascader
from cascader.commands.compiling import compile_plan
from cascader.containers.formats import parse_compiled
from cascader.errors import InputError, VerificationError
from cascader.frontends.tflite import reference
from cascader.frontends.tflite.litert import LiteRt
from cascader.frontends.tflite.micro import Micro
from tests.support.commands import run, words
from tests.support.tflite_models import ModelBuilder

DEVICE = "ethos-u55-128"
UNCHECKED = "Unchecked: the values were not compared, because"


@pytest.fixture
def micro():
    pytest.importorskip("tflite_micro")


@pytest.fixture
def verified(tmp_path):
    """Verifies a plan and the file compiled from it, and gives the plan and the last verdict."""

    def verify(model, *outputs, against=LiteRt, **options):
        path = model.save(tmp_path / "model.tflite", *outputs)
        plan = cascader.plan(path, DEVICE, exact_only=True, **options)
        data = compile_plan(path, plan, verify=False).data
        for result in (plan, parse_compiled(data, "it")):
            verification = cascader.verify(path, result)
            assert verification.verdict.startswith("Verified"), verification.verdict
            assert verification.reference == against.name
        return plan

    return verify


def on_cpu(plan):
    return [part.op for part in plan.parts if part.target == "cpu"]


def with_a_zero_point(model, y):
    weights = model.graph.tensors[model.graph.operators[-1].inputs[1]]
    weights.quantization.zeroPoint = [11] * len(weights.quantization.scale)
    return y


def without_bias(model, y):
    model.graph.operators[-1].inputs[-1] = -1
    return y


FILTERS = {
    "conv": lambda model, x: model.conv(x, 8),
    "depthwise": lambda model, x: model.depthwise(x),
    "transposed": lambda model, x: model.transpose_conv(x, 8),
    "dense": lambda model, x: model.dense(x, 64),
}


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("change", [with_a_zero_point, without_bias])
@pytest.mark.parametrize("layer", FILTERS)
def test_odd_filters_give_what_tflite_micro_gives(
    verified, micro, monkeypatch, layer, change, dtype
):
    model = ModelBuilder(dtype)
    y = change(model, FILTERS[layer](model, model.input((1, 6, 6, 8))))
    values = {0: model.values((1, 6, 6, 8))}
    if (layer, change) == ("depthwise", without_bias):  # on which TFLite Micro crashes
        verified(model, y)
        return
    if (layer, change) != ("dense", with_a_zero_point):
        found, wanted = (kind(model.build(y)).run(values)[y.index] for kind in (LiteRt, Micro))
        assert np.array_equal(found, wanted)
    monkeypatch.setattr(reference, "RUNTIMES", (Micro,))
    plan = verified(model, y, against=Micro)
    assert on_cpu(plan) == []
    is_ignored = change is with_a_zero_point and layer != "dense"
    assert any("zero point" in note for note in plan.model.notes) == is_ignored


def tiny_channels(bias=0):
    model = ModelBuilder()
    y = model.conv(model.input((1, 6, 6, 8)), 16)
    _, weights, biases = (model.graph.tensors[i] for i in model.graph.operators[0].inputs)
    for tensor, factor in ((weights, 1), (biases, 0.05)):
        tensor.quantization.scale[[3, 7, 8]] = np.array([1e-10, 3e-10, 1e-12]) * factor
    model.graph.tensors[y.index].name = "stem"
    model.model.buffers[biases.buffer].data = (
        np.arange(16, dtype="<i4") + bias * np.eye(16, dtype="<i4")[5]
    ).view("u1")
    return model, y


def test_channels_with_a_vanishing_scale_are_no_fault(verified):
    verified(*tiny_channels())


def test_a_wrong_channel_names_its_layer_and_a_next_step(tmp_path):
    (model, y), (other, _) = tiny_channels(), tiny_channels(bias=1)
    path = model.save(tmp_path / "model.tflite", y)
    data = compile_plan(path, cascader.plan(path, DEVICE), verify=False).data
    with pytest.raises(
        VerificationError, match=r"layer 'stem' .* channel 5\. .*--ignore-ops CONV_2D"
    ):
        cascader.verify(other.save(tmp_path / "other.tflite", y), parse_compiled(data, "it"))


def index(model, *shape):
    return model.input(shape, "int32")


def strided(model, x, start, stop):
    inputs = [x, start, stop, model.constant([1, 2, 1, 1])]
    return model.op("STRIDED_SLICE", inputs, model.like(x, (1, 2, 4, 8)), begin_mask=0)


PARAMETERS = {
    "slice": lambda m, x: m.op(
        "SLICE", [x, index(m, 4), m.constant([1, 4, 4, -1])], m.like(x, (1, 4, 4, 8))
    ),
    "slice size": lambda m, x: m.op(
        "SLICE", [x, index(m, 4), index(m, 4)], m.like(x, (1, 4, 4, 8))
    ),
    "strided": lambda m, x: strided(m, x, index(m, 4), index(m, 4)),
    "strided start": lambda m, x: strided(m, x, index(m, 4), m.constant([1, 6, -1, 8])),
    "gather": lambda m, x: m.op("GATHER", [x, index(m, 5)], m.like(x, (1, 5, 8, 8)), axis=1),
    "reshaped index": lambda m, x: m.op(
        "GATHER", [x, m.reshape(index(m, 1, 5), (5,))], m.like(x, (1, 5, 8, 8)), axis=1
    ),
    "computed index": lambda m, x: m.op(
        "GATHER", [x, m.add(index(m, 5), m.constant([2]))], m.like(x, (1, 5, 8, 8)), axis=1
    ),
    "gather_nd": lambda m, x: m.op("GATHER_ND", [x, index(m, 1, 3, 2, 3)], m.like(x, (1, 3, 2, 8))),
    "pad": lambda m, x: m.op("PAD", [x, index(m, 4, 2)], m.like(x, (1, 11, 10, 8))),
    "tile": lambda m, x: m.op("TILE", [x, index(m, 4)], m.like(x, (1, 16, 8, 8))),
    "transpose": lambda m, x: m.op(
        "TRANSPOSE", [m.slice(x, np.s_[:, :4]), index(m, 4)], m.like(x, (1, 8, 4, 8))
    ),
    "axis": lambda m, x: m.op(
        "REDUCE_MAX", [x, index(m, 1)], m.like(x, (1, 1, 8, 8)), keep_dims=True
    ),
    "resize": lambda m, x: m.op(
        "RESIZE_NEAREST_NEIGHBOR", [x, index(m, 2)], m.like(x, (1, 12, 9, 8)), align_corners=False
    ),
    "rsqrt": lambda m, x: m.add(x, m.unary("RSQRT", m.input(x.shape))),
    "log": lambda m, x: m.add(x, m.quantize(m.unary("LOG", m.input(x.shape, "float32")))),
    "divisor": lambda m, x: m.op(
        "DIV", [x, m.input(x.shape)], m.like(x), fused_activation_function=0
    ),
}


@pytest.mark.parametrize("name", PARAMETERS)
def test_inputs_suit_the_operators_that_take_them(verified, name):
    model = ModelBuilder()
    x = PARAMETERS[name](model, model.conv(model.input((1, 8, 8, 8)), 8))
    verified(model, model.conv(x, 8), own_kernels=["TILE"])


def test_a_transposed_convolution_takes_the_shape_that_the_file_states(verified):
    model = ModelBuilder()
    y = model.transpose_conv(model.input((1, 3, 5, 8)), 8, 4, padding="valid")
    model.graph.operators[0].inputs[0] = index(model, 4).index
    assert on_cpu(verified(model, y)) == []


RESIZED = {
    "average_pool_2d": lambda model, x: model.reshape(model.average_pool(x, 8, 8), (1, 8)),
    "reshape": lambda model, x: model.reshape(x, (1, 128, 4)),
    "resize_bilinear": lambda model, x: model.resize(x, 16, bilinear=True),
    "transpose_conv": lambda model, x: model.transpose_conv(x, 8),
}


@pytest.mark.parametrize("is_on_cpu", [False, True])
@pytest.mark.parametrize("op", RESIZED)
def test_sizes_follow_another_input_shape_in_the_reference_too(verified, op, is_on_cpu):
    model = ModelBuilder()
    y = RESIZED[op](model, model.conv(model.input((1, 8, 8, 8)), 8))
    verified(model, y, input_shape=[("", (1, 12, 10, 8))], ignore_ops=[op] * is_on_cpu)


def with_state(model):
    x = model.dense(model.input((1, 16)), 16)
    state = model.tensor((1, 32), scale=0.2, zero_point=0, variable=True)
    feature, time = (
        model.constant(model.values(shape), "int8", 0.004) for shape in ((8, 16), (8, 4))
    )
    inputs = [x, feature, time, model.constant([0] * 8, scale=0.0008), state]
    model.op("SVDF", inputs, y := model.tensor((1, 8)))
    operator = model.graph.operators[-1]
    operator.builtinOptionsType = schema.BuiltinOptions.SVDFOptions
    operator.builtinOptions = schema.SVDFOptionsT(rank=1, fusedActivationFunction=1)
    return model.dense(y, 8)


def test_tflite_micro_stands_in_for_a_litert_that_dies(verified, micro, monkeypatch):
    monkeypatch.setattr(LiteRt, "_invoke", lambda *_: os.abort())
    model = ModelBuilder()
    x = model.on_cpu(model.conv(model.input((1, 4, 4, 8)), 8))
    verified(model, model.conv(x, 8), against=Micro)


def test_and_for_an_svdf_with_eight_bits_of_state(verified, micro):
    model = ModelBuilder()
    assert on_cpu(verified(model, with_state(model), against=Micro)) == ["svdf"]


@pytest.fixture
def small(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ModelBuilder()
    return model.save(tmp_path / "small.tflite", model.conv(model.input((1, 6, 6, 8)), 8))


@pytest.mark.parametrize("command", [("compile",), ("plan", "--verify")])
def test_the_first_line_says_that_no_values_were_compared(small, monkeypatch, command):
    monkeypatch.setattr(LiteRt, "_invoke", lambda *_: os.abort())
    monkeypatch.setitem(sys.modules, "tflite_micro.python.tflite_micro", None)
    text = words(run(*command, small).output)
    assert text.startswith(f"{UNCHECKED} the run in LiteRT's reference kernels crashed")
    assert "TFLite Micro is not installed" in text
    assert "Verified" not in text


def test_so_it_does_without_verification(small):
    assert run("compile", small, "--no-verify").output.startswith(f"{UNCHECKED} of --no-verify.")
    assert "Unchecked" not in run("compile", small).output


def test_an_endless_reference_is_stopped(small, monkeypatch):
    monkeypatch.setattr(reference, "RUNTIMES", (LiteRt,))
    monkeypatch.setattr(reference, "_SECONDS_TO_START", 0.3)
    monkeypatch.setattr(LiteRt, "_invoke", lambda *_: sum(range(1 << 60)))
    assert "ran past its limit" in cascader.verify(small, cascader.plan(small, DEVICE)).verdict


def test_a_damaged_field_that_planning_never_reads_is_one_line(small):
    data = bytearray(small.read_bytes())
    root = struct.unpack_from("<I", data)[0]
    vtable = root - struct.unpack_from("<i", data, root)[0]
    description = root + struct.unpack_from("<H", data, vtable + 10)[0]
    struct.pack_into("<I", data, description, 1 << 20)
    small.write_bytes(data)
    (line,) = run("compile", small, status=1).output.splitlines()
    assert "small.tflite is a truncated or corrupt" in line


def test_a_filter_on_the_cpu_may_have_any_zero_point(tmp_path):
    model = ModelBuilder()
    y = model.dense(model.conv(model.input((1, 4, 4, 8)), 8), 8)
    model.graph.tensors[model.graph.operators[-1].inputs[1]].quantization.zeroPoint = [1 << 40]
    run("compile", model.save(tmp_path / "odd.tflite", y), "-o", tmp_path / "npu.tflite")


def test_cpu_operators_that_do_not_run_are_a_fault(tmp_path, monkeypatch):
    model = ModelBuilder()
    y = model.reshape(model.conv(model.input((1, 8, 8, 8)), 8), (1, 128, 4))
    path = model.save(tmp_path / "model.tflite", y)
    plan = cascader.plan(path, DEVICE, input_shape=[("", (1, 9, 8, 8))], ignore_ops=["reshape"])
    monkeypatch.setattr("cascader.containers.tflite.emit.read_resized", lambda *_: None)
    with pytest.raises(VerificationError, match="compiled model's CPU operators do not"):
        compile_plan(path, plan)


TE = """from tvm import te
x = te.placeholder((1, 64, 64, 8), "int8", name="x")
k = te.reduce_axis((0, 1 << 30), "k")
outputs = [te.compute(x.shape, lambda n, h, w, c: {}, name="y")]
"""


def test_a_reduction_past_the_limit_is_refused_before_it_runs(tmp_path):
    path = tmp_path / "long.te"
    path.write_text(TE.format("te.max(x[n, (h + k) % 64, w, c], axis=k)"))
    with pytest.raises(InputError, match="most of them in 'y', and the limit is 50,000,000,000"):
        cascader.verify(path, cascader.plan(path, DEVICE))


def test_only_an_exact_result_is_called_verified(tmp_path):
    path = tmp_path / "wraps.te"
    path.write_text(TE.format("x[n, h, w, c] + x[n, h, w, c]"))
    text = run("plan", path, "--verify").stdout
    assert text.startswith("Inexact: ")
    assert "Verified" not in text
