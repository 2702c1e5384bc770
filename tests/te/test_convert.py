"""A converted model computes what LiteRT does, and so the builders do too."""

import numpy as np
import pytest

import cascader
from cascader.device.config import as_device
from cascader.frontends.loader import front_end_of
from cascader.options import ReadOptions
from tests.support import sample_models
from tests.support.commands import run
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder

LAYERS = {
    "conv": lambda m, x: m.conv(x, 5, (3, 2), (2, 1), activation="relu6"),
    "dilated": lambda m, x: m.conv(x, 5, dilation=2, padding="valid"),
    "depthwise": lambda m, x: m.depthwise(x, stride=2),
    "transposed": lambda m, x: m.transpose_conv(x, 4),
    "dense": lambda m, x: m.dense(m.reshape(x, (1, 480)), 7, "relu"),
    "pools": lambda m, x: m.average_pool(m.max_pool(x), 3, 1, "same"),
    "arithmetic": lambda m, x: m.binary("MUL", m.add(x, m.depthwise(x)), x),
    "table": lambda m, x: m.unary("LOGISTIC", x),
    "mean": lambda m, x: m.reduce("MEAN", x, (1, 2)),
    "softmax": lambda m, x: m.softmax(x),
    "resize": lambda m, x: m.resize(x, (12, 20)),
    "moves": lambda m, x: m.concatenate(
        [x, m.pad(m.slice(x, np.s_[:, 1:]), [(0, 0), (1, 0), (0, 0), (0, 0)])]
    ),
}


def converted(source, folder):
    run("convert", source, "-o", folder / "converted.te")
    return folder / "converted.te"


def reference_output(path, values):
    subject = front_end_of(path, as_device(DEVICE), ReadOptions())
    (source,), (result,) = subject.graph.input_tensors, subject.graph.output_tensors
    return subject.reference().run({source.source: values})[result.source]


@pytest.mark.parametrize("layer", LAYERS)
def test_tvm_gives_litert_values_and_the_planner_the_same_frontier(tmp_path, layer):
    model = ModelBuilder()
    x = model.input((1, 6, 10, 8))
    original = model.save(tmp_path / "model.tflite", LAYERS[layer](model, x))
    path, values = converted(original, tmp_path), model.values(x.shape)
    expected = reference_output(original, values)
    assert len(np.unique(expected)) > 2
    np.testing.assert_array_equal(reference_output(path, values), expected, strict=True)
    assert cascader.plan(path, DEVICE).frontier == cascader.plan(original, DEVICE).frontier


def test_pieces_of_16_bits_are_joined_as_they_are_stored(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 3, 4, 8), "int16")
    halved = model.op("QUANTIZE", [x], model.tensor(x.shape, "int16", x.scale * 2, 0))
    original = model.save(tmp_path / "model.tflite", model.concatenate([x, halved]))
    values = model.values(x.shape, "int16")
    found = reference_output(converted(original, tmp_path), values)
    np.testing.assert_array_equal(found, reference_output(original, values), strict=True)


def _flattened(m):
    return m.dense(m.reshape(m.conv(m.input((1, 24, 10, 1)), 16), (1, -1)), 4)


def _channels_first(m):
    planes = m.transpose(m.conv(m.input((1, 6, 6, 4)), 8), (0, 3, 1, 2))
    return m.conv(m.transpose(m.add(planes, planes), (0, 2, 3, 1)), 4)


def _pool_first(m):
    """The inputs do not tell that the pool, which has no constant, was written last."""
    x = m.input((1, 8, 8, 8))
    return m.add(m.conv(x, 8, stride=2), m.max_pool(x))


def _constant_state(m):
    x = m.input((1, 8))
    return m.add(m.dense(x, 16), m.dense(m.constant_like(x, (1, 64)), 16))


@pytest.mark.parametrize(
    ("network", "ops"),
    [
        (_flattened, ["conv2d", "dense"] * 8),
        (_channels_first, ["conv2d", "add", "conv2d"]),
        (_pool_first, ["conv2d", "max_pool2d", "add"]),
        (_constant_state, ["dense", "add"]),
    ],
)
def test_both_forms_get_the_same_rewrites(tmp_path, network, ops):
    model = ModelBuilder()
    original = model.save(tmp_path / "model.tflite", network(model))
    for path in (original, converted(original, tmp_path)):
        plan = cascader.plan(path, DEVICE, optimise="size")
        found = [part.op for part in plan.parts if part.target == "npu"]
        assert [op for op in found if op in ops] == ops
        assert "transpose" not in found
        assert cascader.verify(path, plan).bit_exact


def test_weights_without_values_are_banded_too(tmp_path):
    model = ModelBuilder()
    path = converted(model.save(tmp_path / "model.tflite", _flattened(model)), tmp_path)
    path.with_suffix(".npz").unlink()
    plan = cascader.plan(path, DEVICE, optimise="size")
    assert plan.summary.sram_bytes < 24 * 10 * 16
    assert cascader.verify(path, plan).bit_exact
    with pytest.raises(cascader.InputError, match="values"):
        cascader.compile(path, DEVICE, optimise="size")


def test_a_model_with_resource_variables_is_refused_by_name(tmp_path):
    model, outputs = sample_models.streaming()
    original = model.save(tmp_path / "model.tflite", *outputs)
    assert "variables" in run("convert", original, "-o", tmp_path / "m.te", status=1).stderr


def test_a_hostile_name_stays_text(tmp_path):
    model, name = ModelBuilder(), "x\"'\\\n\x1b[31m); import os #"
    original = model.save(
        tmp_path / "m.tflite", model.conv(model.input((1, 4, 4, 3), name=name), 4)
    )
    path = converted(original, tmp_path)
    assert "\x1b" not in path.read_text(encoding="utf-8")
    plan = cascader.plan(path, DEVICE)
    assert [part.op for part in plan.parts] == ["conv2d"]
    assert "converted.npz" in plan.model.notes[0]


def test_a_layer_without_a_builder_is_named_and_nothing_is_written(tmp_path):
    model, outputs = sample_models.recurrent()
    original = model.save(tmp_path / "model.tflite", *outputs)
    assert "lstm" in run("convert", original, "-o", tmp_path / "m.te", status=1).stderr.lower()
    assert list(tmp_path.iterdir()) == [original]


@pytest.mark.parametrize(
    "name",
    [
        "mlperf_ad",
        "mlperf_kws",
        "mlperf_resnet8",
        "mlperf_streaming_ww",
        "mlperf_vww",
        "mobilenet_v2_224",
    ],
)
def test_a_real_model_keeps_its_frontier(models, tmp_path, name):
    original = models / f"{name}.tflite"
    path = converted(original, tmp_path)
    assert cascader.plan(path, DEVICE).frontier == cascader.plan(original, DEVICE).frontier
