"""A gather by constant indices runs on every NPU, and a shuffle of channels costs nothing."""

import numpy as np
import pytest

import cascader
from tests.support.plans import rewrites_but
from tests.support.tflite_checks import exact_graph, ops_on
from tests.support.tflite_models import ModelBuilder

SHUFFLE = [channel for pair in zip(range(8), range(8, 16), strict=True) for channel in pair]


def gathered(model, x, indices, axis=3):
    shape = (*x.shape[:axis], len(indices), *x.shape[axis + 1 :])
    return model.op("GATHER", [x, model.constant(indices)], model.like(x, shape), axis=axis)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("indices", [SHUFFLE, [9, 2, 2, 15]])
def test_it_joins_the_convolution_before_it(dtype, indices):
    model = ModelBuilder(dtype)
    y = gathered(model, model.conv(model.input((1, 6, 6, 4)), 16), indices)
    assert ops_on(exact_graph(model, y), "npu") == ["conv2d"]
    plain = exact_graph(model, y, rewrites=rewrites_but("folded-gathers"))
    assert set(ops_on(plain, "npu")) == {"conv2d", "gather"}


def test_a_permutation_joins_all_the_layers_after_it():
    model = ModelBuilder()
    mixed = gathered(model, model.input((1, 6, 6, 16)), SHUFFLE)
    graph = exact_graph(model, model.conv(mixed, 8), model.dense(mixed, 5))
    assert ops_on(graph, "npu") == ["conv2d", "dense"]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_elsewhere_a_shuffle_is_one_operation(dtype):
    model = ModelBuilder(dtype)
    x = model.conv(model.input((1, 6, 6, 4)), 16)
    graph = exact_graph(model, x, model.depthwise(gathered(model, x, SHUFFLE)))
    assert ops_on(graph, "npu") == ["conv2d", "gather", "depthwise_conv2d"]


def test_rows_are_copied():
    model = ModelBuilder()
    graph = exact_graph(model, gathered(model, model.input((1, 9, 4, 8)), [1, 3, 5, 0], axis=1))
    assert (ops_on(graph, "npu"), ops_on(graph, "cpu")) == (["gather"] * 2, [])


SCATTERED = np.random.default_rng(0).permutation(200).tolist()


@pytest.mark.parametrize("indices", [range(199, -1, -1), range(196, 0, -2)])
def test_falling_indices_take_two_passes(indices):
    model = ModelBuilder("int16")
    graph = exact_graph(model, gathered(model, model.input((200, 8)), [*indices], axis=0))
    assert len(ops_on(graph, "npu")) <= 3 * len(indices) ** 0.5


def test_long_axes_are_reversed_in_two_passes_each():
    model = ModelBuilder()
    x = model.input((1, 101, 47, 3))
    backwards = slice(None, None, -1)
    graph = exact_graph(model, model.slice(x, (slice(None), backwards, backwards, slice(None))))
    assert (len(ops_on(graph, "npu")), ops_on(graph, "cpu")) == (21 + 16, [])


@pytest.mark.parametrize(
    ("dtype", "row", "options", "target"),
    [
        ("int8", (8,), {}, "cpu"),
        ("int8", (8, 8, 16), {}, "npu"),  # which moves bytes faster
        ("int16", (8,), {}, "npu"),  # TFLite Micro has no kernel
        ("int8", (8,), {"strict": True}, "npu"),
        ("int8", (8,), {"for_generated_c": True}, "npu"),
    ],
)
def test_scattered_rows_go_where_they_are_faster(dtype, row, options, target):
    model = ModelBuilder(dtype)
    y = gathered(model, model.input((200, *row)), SCATTERED, axis=0)
    assert set(ops_on(exact_graph(model, y, **options), target)) == {"gather"}


def test_a_u85_takes_scattered_rows_in_one_transfer(tmp_path):
    model = ModelBuilder()
    y = gathered(model, model.conv(model.input((1, 200, 1, 4)), 8), SCATTERED, axis=1)
    path = model.save(tmp_path / "model.tflite", model.conv(y, 4))
    plan = cascader.compile(path, "ethos-u85-256").plan
    assert [part.target for part in plan.parts if part.op == "gather"] == ["npu"]
