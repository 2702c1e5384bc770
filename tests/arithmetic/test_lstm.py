import numpy as np
import pytest

from cascader.checker.evaluation import evaluate
from cascader.frontends.tflite.litert import LiteRt
from tests.support.on_npu import npu_parts, reason
from tests.support.tflite_checks import graph_of
from tests.support.tflite_models import ModelBuilder

FEATURES, UNITS = 12, 20


def lstm(model, lead, time_major, cell_clip=0.0, peepholes=False):
    x = model.input((*lead, FEATURES), scale=0.02 if model.dtype == "int8" else 1e-4)
    state = (lead[time_major], UNITS)
    scale, zero_point = (1 / 128, -1) if model.dtype == "int8" else (2**-15, 0)
    hidden = model.tensor(state, None, scale, zero_point, variable=True)
    cell = model.tensor(state, "int16", 2**-12, variable=True)
    direct = [model.filter(x, (UNITS, FEATURES), per_channel=False) for _ in range(4)]
    recurrent = [model.filter(hidden, (UNITS, UNITS), per_channel=False)[0] for _ in range(4)]
    peephole = model.constant(np.ones(UNITS), "int16", 0.01) if peepholes else None
    weights, biases = zip(*direct, strict=True)
    inputs = [x, *weights, *recurrent, *[peephole] * 3, *biases, None, None, hidden, cell]
    return model.op(
        "UNIDIRECTIONAL_SEQUENCE_LSTM",
        [*inputs, *[None] * 4],
        model.like(hidden, (*lead, UNITS)),
        intermediates=[model.like(hidden, (0,)) for _ in range(5)],
        fused_activation_function=4,
        cell_clip=cell_clip,
        time_major=time_major,
    )


def run(model, y):
    graph = graph_of(model, y, exact_only=True)
    assert all("TFLite Micro" in part.inexact for part in npu_parts(graph))
    (x,) = graph.input_tensors
    values = model.values(x.shape)
    return values, evaluate(graph, {x: values})[graph.output_tensors[0]]


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("cell_clip", [0.0, 0.4])
def test_an_lstm_is_within_a_step_of_litert(time_major, cell_clip):
    model = ModelBuilder()
    y = lstm(model, (5, 4), time_major, cell_clip)
    values, computed = run(model, y)
    errors = np.abs(LiteRt(model.build(y)).run({0: values})[y.index].astype(int) - computed)
    assert computed.std() > 10
    assert errors.max() <= 1
    assert errors.mean() < 0.05


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("cell_clip", [0.0, 0.4])
def test_an_lstm_equals_tflite_micro(dtype, time_major, cell_clip):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    model = ModelBuilder(dtype)
    y = lstm(model, (9, 8), time_major, cell_clip)
    values, computed = run(model, y)
    interpreter = runtime.Interpreter.from_bytes(model.build(y), arena_size=1 << 16)
    interpreter.set_input(values, 0)
    interpreter.invoke()
    np.testing.assert_array_equal(computed, interpreter.get_output(0))


def test_peepholes_are_named():
    model = ModelBuilder()
    y = lstm(model, (1, 2), False, peepholes=True)
    assert reason(model, y) == "the NPU runs no LSTM with peepholes"
