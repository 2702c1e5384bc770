"""A gather by constant indices runs on every NPU, and a shuffle of channels costs nothing."""

import pytest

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
