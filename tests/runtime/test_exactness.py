"""The NPU's results, and the reference that they are verified against, are TFLite Micro's."""

import numpy as np
import pytest

import cascader
from cascader.checker.evaluation import evaluate
from cascader.commands.compiling import compile_plan
from tests.support.in_micro import micro, runs_as_the_original
from tests.support.on_npu import every_value
from tests.support.scaled_operators import SCALED, differences
from tests.support.tflite_checks import graph_of
from tests.support.tflite_models import ModelBuilder


@pytest.mark.parametrize("name", SCALED)
def test_each_operator_at_drawn_scales(name):
    found = [differences(name, dtype, seed) for dtype in ("int8", "int16") for seed in (0, 22)]
    assert set(found) - {None} == {(0, 0)}


def _equals_micro(model, output, values, device="ethos-u55-128"):
    graph = graph_of(model, output, device=device, strict=True)
    values = values.astype(model.dtype)
    ours = evaluate(graph, {graph.input_tensors[0]: values})[graph.output_tensors[0]]
    np.testing.assert_array_equal(ours, *micro().Micro(model.build(output)).infer([values]))


@pytest.mark.parametrize("code", ["LOGISTIC", "TANH"])
@pytest.mark.parametrize("scale", [2.0**-n for n in range(-4, 13)])
def test_a_curve_at_scales_that_put_results_half_way(code, scale):
    model = ModelBuilder()
    output = model.unary(code, model.input((256,), scale=scale, zero_point=0))
    _equals_micro(model, output, every_value("int8"))


@pytest.mark.parametrize("device", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("scales", [(1e-4, 3e-3), (1.0, 2**-15), (3.8e-4, 2**-15)])
def test_the_reciprocal_root_of_every_16_bit_value(device, scales):
    model = ModelBuilder("int16")
    x, y = model.input((1 << 15,), scale=scales[0]), model.tensor((1 << 15,), scale=scales[1])
    _equals_micro(model, model.op("RSQRT", [x], y), np.arange(1 << 15), device)


def _softmax_of_distances():
    model = ModelBuilder("int16")
    a, b = (model.input((256, 10), scale=3e-5) for _ in range(2))
    distances = model.op("SQUARED_DIFFERENCE", [a, b], model.tensor(a.shape, scale=1e-4))
    return model, [model.softmax(distances)]


def _constant_output():
    model = ModelBuilder()
    x = model.input((1, 8, 8, 8))
    return model, [model.conv(x, 8), model.constant_like(x, (1, 16))]


@pytest.mark.parametrize("make", [_softmax_of_distances, _constant_output])
def test_it_compiles_and_verifies(tmp_path, make):
    model, outputs = make()
    path = model.save(tmp_path / "model.tflite", *outputs)
    plan = cascader.plan(path, "ethos-u55-128", exact_only=True)
    assert compile_plan(path, plan).verification.bit_exact
    runs_as_the_original(path, plan)
