import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.on_npu import DTYPES, exact_on, exact_parts, reason
from tests.support.tflite_models import ModelBuilder

dtypes = st.sampled_from(DTYPES)
shapes = st.lists(st.integers(1, 7), min_size=1, max_size=5)
sizes = st.tuples(st.integers(1, 8), st.integers(1, 8))


@settings(max_examples=120)
@given(dtypes, st.booleans(), sizes, sizes, sizes, st.sampled_from(["same", "valid"]))
def test_any_pool_equals_litert(dtype, largest, spare, kernel, stride, padding):
    model = ModelBuilder(dtype)
    x = model.input((2, kernel[0] + 5 * spare[0] - 5, kernel[1] + 5 * spare[1] - 5, 3))
    pool = model.max_pool if largest else model.average_pool
    exact_parts(model, pool(x, kernel, stride, padding, "relu6"))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("taps", [2, 6, 50])
def test_averages_round_halves_away_from_zero(dtype, taps):
    model = ModelBuilder(dtype)
    y = model.average_pool(model.input((1, 1, taps, 500)), (1, taps), 1)
    exact_on(model, y, model.values((taps, 500)))


def test_a_large_padded_average_names_the_limit():
    model = ModelBuilder()
    y = model.average_pool(model.input((1, 80, 80, 2)), 79, 1, "same")
    assert "4096" in reason(model, y)


@settings(max_examples=200)
@given(dtypes, st.sampled_from(["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"]), shapes, st.data())
def test_any_reduction_equals_litert(dtype, code, shape, data):
    axes = data.draw(st.lists(st.sampled_from(range(len(shape))), min_size=1, unique=True))
    keep = data.draw(st.booleans())
    assume(keep or len(axes) < len(shape))
    model = ModelBuilder(dtype)
    x = model.input(shape)
    result = np.zeros(shape).sum(tuple(axes), keepdims=keep).shape
    scale = x.scale * {"MEAN": 0.3, "SUM": 3.7}.get(code, 1)
    y = model.tensor(result, scale=scale)
    exact_parts(model, model.op(code, [x, model.constant(axes)], y, keep_dims=keep))


@pytest.mark.parametrize("size", [(7, 7), (300, 20)])
def test_a_mean_is_one_pool_without_weights(size):
    model = ModelBuilder()
    (part,) = exact_parts(model, model.reduce("MEAN", model.input((1, *size, 16)), [1, 2]))
    assert part.task.filter is None


def test_a_mean_of_more_than_a_pool_covers():
    model = ModelBuilder()
    x = model.input((1, 260, 260, 2))
    y = model.tensor((1, 1, 1, 2), scale=0.002)
    exact_parts(model, model.op("MEAN", [x, model.constant([1, 2])], y, keep_dims=True))


@settings(max_examples=80)
@given(st.sampled_from(["int8", "uint8"]), st.sampled_from(["int32", "int64"]), shapes, st.data())
def test_arg_max_takes_the_first_of_equals(dtype, index_dtype, shape, data):
    axis = data.draw(st.sampled_from(range(len(shape))))
    assume(len(shape) > 1)
    model = ModelBuilder(dtype)
    x = model.input(shape)
    result = model.tensor(np.delete(shape, axis), index_dtype)
    code = {"int32": 2, "int64": 4}[index_dtype]
    y = model.op("ARG_MAX", [x, model.constant(axis)], result, output_type=code)
    exact_on(model, y, model.values(shape) | 0x3E)
