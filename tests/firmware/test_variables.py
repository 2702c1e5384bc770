"""Resource variables, which generated C keeps in its kept bytes."""

import numpy as np
import pytest

import cascader
from tests.support import mixed_models, sample_models
from tests.support.commands import run, words
from tests.support.firmware import check_on_target, generate, saved
from tests.support.tflite_models import ModelBuilder


def in_floats():
    """As converters write a streaming model unless they are told to quantise its variables."""
    model = ModelBuilder()

    def handle():
        return model.op("VAR_HANDLE", [], model.tensor((), "resource"), shared_name="history")

    x = model.input((1, 1, 1, 8))
    model.op("CALL_ONCE", [], [], init_subgraph_index=1)
    history = handle()
    past = model.op("READ_VARIABLE", [history], model.tensor((1, 2, 1, 8), "float32"))
    rows = model.concatenate([model.quantize(past, "int8", x.scale, x.zero_point), x], 1)
    model.op("ASSIGN_VARIABLE", [history, model.dequantize(model.slice(rows, np.s_[:, 1:]))], [])
    result = model.conv(rows, 8, (3, 1), padding="valid")
    model.begin_subgraph("initialiser")
    start = model.constant(np.linspace(-2, 2, 16).reshape(1, 2, 1, 8), "float32")
    model.op("ASSIGN_VARIABLE", [handle(), start], [])
    return model, [result]


@pytest.mark.parametrize(
    ("sample", "device", "state_bytes"),
    [
        (sample_models.streaming, ("-d", "ethos-u55-32"), 16),
        (mixed_models.two_variables, ("--board", "nxp-imx93"), 32),
        (in_floats, ("-d", "ethos-u55-128"), 64),
    ],
)
def test_they_start_at_their_first_values_and_last(tmp_path, sample, device, state_bytes):
    path = saved(sample, tmp_path)
    assert "Define" not in generate(path, *device)
    assert check_on_target(path)["KEPT_BYTES"] == 16 + state_bytes


def test_an_interpreter_is_not_given_a_plan_whose_variables_need_a_first_value(tmp_path):
    path = saved(sample_models.streaming, tmp_path, 40)
    generate(path, "--json", tmp_path / "plan.json")
    assert cascader.verify(path, tmp_path / "plan.json").bit_exact
    flags = ("--plan", tmp_path / "plan.json", "-o", tmp_path / "npu.tflite")
    assert "was made for generated C" in words(run("compile", path, *flags, status=1).output)


def test_a_u85_gives_an_interpreters_variables_their_first_values(tmp_path):
    build = cascader.compile(saved(mixed_models.two_variables, tmp_path), "ethos-u85-256")
    assert (build.plan.runtime.operators, build.verification.bit_exact) == (("ethos-u",), True)
