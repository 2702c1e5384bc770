import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from tests.support.on_npu import (
    DTYPES,
    every_value,
    exact_on,
    exact_parts,
    npu_parts,
    reason,
)
from tests.support.tflite_checks import exact_graph, graph_of, ops_on
from tests.support.tflite_models import ModelBuilder

CODES = ["ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM"]
scales = st.one_of(st.floats(0.004, 0.3), st.sampled_from([1 / 64, 1 / 16, 0.05]))
points = st.integers(-128, 127)


@settings(max_examples=150)
@given(
    st.sampled_from([*DTYPES, "int32"]),
    st.sampled_from(CODES),
    mutually_broadcastable_shapes(num_shapes=2, max_dims=5, max_side=4),
    st.sampled_from([None, 0, 1]),
)
def test_any_broadcast_equals_litert(dtype, code, shapes, constant):
    model = ModelBuilder(dtype)
    like, operands, arrays = model.tensor(()), [], []
    for index, shape in enumerate(shapes.input_shapes):
        values = model.values(shape, "int16" if dtype == "int32" else dtype)
        if index == constant:
            operands.append(model.constant(values, dtype, like.scale, like.zero_point))
        else:
            operands.append(model.input(shape))
            arrays.append(values)
    exact_on(model, model.binary(code, *operands), *arrays)


@settings(max_examples=100)
@given(
    st.sampled_from(["ADD", "SUB", "MUL", "SQUARED_DIFFERENCE"]),
    st.tuples(scales, points),
    st.tuples(scales, points),
    st.tuples(scales, points),
)
def test_every_pair_of_int8_values_equals_litert(code, first, second, result):
    model = ModelBuilder()
    operands = [model.input((256, 256), None, *quantization) for quantization in (first, second)]
    options = {} if code == "SQUARED_DIFFERENCE" else {"fused_activation_function": 0}
    y = model.op(code, operands, model.tensor((256, 256), None, *result), **options)
    exact_on(model, y, *np.meshgrid(every_value("int8"), every_value("int8")))


@settings(max_examples=30)
@given(st.sampled_from(["ADD", "SUB", "MUL"]), scales, scales)
def test_int16_operands_of_any_scales_equal_litert(code, first, second):
    model = ModelBuilder("int16")
    a, b = (model.input((100, 100), scale=scale / 256) for scale in (first, second))
    assert len(exact_parts(model, model.binary(code, a, b, "relu"))) == 1


@pytest.mark.parametrize("shape", [(), (8,), (1, 6, 6, 8)])
def test_a_constant_minus_a_tensor_keeps_its_order(shape):
    model = ModelBuilder()
    x = model.conv(model.input((1, 6, 6, 8)), 8)
    exact_parts(model, model.binary("SUB", model.constant_like(x, shape), x))


def test_an_axis_longer_than_the_registers_is_cut():
    model = ModelBuilder()
    parts = exact_parts(model, model.add(model.input((70_000,)), model.input((70_000,))))
    assert [part.task.write.shape.depth for part in parts] == [65_536, 4_464]


def test_a_dead_channels_scale_saturates_and_says_so():
    model = ModelBuilder()
    x = model.input((4, 4))
    y = model.op("MUL", [x, x], model.tensor((4, 4), scale=1e-35), fused_activation_function=0)
    (part,) = npu_parts(graph_of(model, y))
    assert "TFLite overflows" in part.inexact
    assert "would not be bit-exact" in reason(model, y, exact_only=True)


@pytest.mark.parametrize("activation", ["relu", "relu6"])
def test_an_activation_of_int32_counts_in_whole_numbers(activation):
    model = ModelBuilder("int32")
    x = model.input((40,), scale=0.25)
    y = model.add(x, model.constant(np.arange(40), scale=0.25), activation)
    assert set(ops_on(exact_graph(model, y), "npu")) == {"add"}


def test_a_square_of_int32_is_left_to_the_cpu_which_wraps_it():
    model = ModelBuilder("int32")
    y = model.binary("SQUARED_DIFFERENCE", model.input((4,)), model.input((4,)))
    assert "wraps" in reason(model, y, exact_only=True)


def test_int16_is_joined_as_it_is_stored_whatever_its_scale():
    model = ModelBuilder("int16")
    y = model.concatenate([model.input((2, 4)), model.input((2, 4), scale=0.001)])
    assert not ops_on(exact_graph(model, y), "cpu")
