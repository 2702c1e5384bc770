"""Every operator that Vela lists, in int8. `benchmarks/coverage.py` asks Vela itself."""

import pytest

import cascader
from tests.support.on_npu import every_value, exact_on, exact_parts, npu_parts, reason
from tests.support.operator_cases import CASES
from tests.support.tflite_checks import exact_graph, graph_of, ops_on
from tests.support.tflite_models import ModelBuilder

LITERT_REFUSES = ["CONV_2D without a bias", "CONCATENATION, rescaled"]
BEYOND_A_LIMIT = {
    "FULLY_CONNECTED of 70,000": "not 70000",
}
EXACT = [case for case in CASES if case not in {*LITERT_REFUSES, *BEYOND_A_LIMIT}]


def built(case):
    model = ModelBuilder()
    return model, CASES[case](model)


@pytest.mark.parametrize("case", EXACT)
def test_it_runs_on_the_npu_and_is_bit_exact(case):
    assert exact_parts(*built(case))


@pytest.mark.parametrize("case", LITERT_REFUSES)
def test_it_runs_on_the_npu_without_a_reference(case):
    assert npu_parts(graph_of(*built(case)))


@pytest.mark.parametrize("case", BEYOND_A_LIMIT)
def test_it_is_left_to_the_cpu_with_the_limit(case):
    assert BEYOND_A_LIMIT[case] in reason(*built(case))


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_negation_is_of_the_stored_integers_and_wraps_as_in_litert(dtype):
    values, model = every_value(dtype), ModelBuilder(dtype)
    x = model.input(values.shape)
    exact_on(model, model.op("NEG", [x], model.tensor(x.shape, scale=0.3)), values)


def test_a_dilated_window_may_miss_the_input():
    model = ModelBuilder()
    assert exact_parts(model, model.depthwise(model.input((1, 1, 3, 4)), (4, 1), dilation=(11, 1)))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_a_u85_convolves_by_computed_weights(dtype):
    model = ModelBuilder(dtype)
    y = model.conv(model.input((1, 5, 5, 3)), 4, activation="relu")
    operator = model.graph.operators[-1]
    form = ("uint8", 0.002, 120) if dtype == "uint8" else ("int8", 0.002, 0)
    operator.inputs[1] = model.input((4, 3, 3, 3), *form).index
    model.graph.tensors[operator.inputs[2]].quantization.scale[:] = 0.002 * y.scale
    assert exact_parts(model, y, device="ethos-u85-256")
    assert "must be constant" in reason(model, y)


def _arg_max(model, dtype):
    x, code = model.input((2, 20_000)), {"int32": 2, "int64": 4}[dtype]
    return model.op("ARG_MAX", [x, model.constant(1)], model.tensor((2,), dtype), output_type=code)


@pytest.mark.parametrize(
    "case",
    [
        lambda m: m.reduce("REDUCE_MAX", m.conv(m.input((1, 70_000, 1, 1)), 2, 1), [1]),
        lambda m: m.dense(m.input((1, 2)), 70_000),
        lambda m: m.max_pool(m.input((1, 260, 2, 1)), (256, 1), 1, "same"),
        lambda m: _arg_max(m, "int32"),
        lambda m: _arg_max(m, "int64"),
    ],
)
def test_an_extent_beyond_one_operation_is_exact(case):
    model = ModelBuilder()
    graph = exact_graph(model, case(model))
    assert graph.output_tensors[0].producers and not ops_on(graph, "cpu")


def test_uint8_is_not_interpolated_beside_an_axis_whose_shares_tflite_rounds():
    model = ModelBuilder("uint8")
    y = model.resize(model.input((1, 6, 1, 3)), (4, 15), True, half_pixel_centers=True)
    assert "not from 1 to 15" in reason(model, y)


def test_a_u85_multiplies_16_bits_by_computed_weights_of_8():
    model = ModelBuilder("int16")
    inputs = [model.input((3, 5)), model.input((4, 5), "int8", 0.002, 0), None]
    y = model.op("FULLY_CONNECTED", inputs, model.tensor((3, 4)), keep_num_dims=False)
    assert exact_parts(model, y, device="ethos-u85-256")


def test_a_sum_of_int32_around_a_kept_axis_gathers_once(tmp_path):
    model = ModelBuilder()
    y = model.reduce("SUM", model.input((3, 6, 2, 2), "int32", 1.0), [0, 2, 3])
    build = cascader.compile(model.save(tmp_path / "model.tflite", y), "ethos-u55-128")
    assert build.verification.bit_exact
