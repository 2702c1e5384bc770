import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.on_npu import DTYPES, every_value, exact_on, exact_parts, reason
from tests.support.plans import rewrites_but
from tests.support.tflite_checks import exact_graph, ops_on
from tests.support.tflite_models import ModelBuilder

scales = st.one_of(st.floats(0.004, 0.3), st.sampled_from([1 / 128, 1 / 16]))
points = st.integers(-128, 127)
RELUS = ["RELU", "RELU6", "RELU_N1_TO_1"]
FUNCTIONS = [
    *((code, {}, DTYPES) for code in [*RELUS[:2], "QUANTIZE", "LOGISTIC", "TANH"]),
    *((code, {}, DTYPES[:2]) for code in ["RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"]),
    *((code, {}, ("int8", "int16")) for code in ["ABS", "EXP", "LOG", "RSQRT"]),
    *(("LEAKY_RELU", {"alpha": alpha}, DTYPES) for alpha in (0.1, -0.4, 1.7)),
    *(("GELU", {"approximate": flag}, DTYPES[:2]) for flag in (False, True)),
    *((code, {}, ("int8",)) for code in ["ELU", "SQRT"]),
]


def quantized(dtype, scale, zero_point):
    if dtype == "int16":
        return dtype, scale / 256, 0
    return dtype, scale, zero_point + 128 * (dtype == "uint8")


@pytest.mark.parametrize(
    ("code", "options", "dtype"),
    [(code, options, dtype) for code, options, dtypes in FUNCTIONS for dtype in dtypes],
)
@settings(max_examples=8)
@given(st.tuples(scales, points), st.tuples(scales, points), st.booleans())
def test_every_value_equals_litert(code, options, dtype, before, after, alike):
    model, values = ModelBuilder(dtype), every_value(dtype)
    before = quantized(dtype, *before)
    if code in ("SQRT", "RSQRT"):  # LiteRT refuses a negative input
        values = values[values >= before[2]]
    x = model.input(values.shape, *before)
    if code in ("LOGISTIC", "TANH"):
        y = model.unary(code, x)
    else:
        result = model.tensor(values.shape, *(before if alike else quantized(dtype, *after)))
        y = model.op(code, [x], result, **options)
    exact_on(model, y, values)


@pytest.mark.parametrize(
    "dtypes",
    [
        ("int8", "uint8"),
        ("uint8", "int8"),
        ("int8", "int16"),
        ("int16", "int8"),
        ("int16", "int32"),
    ],
)
def test_quantize_between_types(dtypes):
    model, values = ModelBuilder(), every_value(dtypes[0])
    y = model.quantize(model.input(values.shape, dtypes[0]), dtypes[1], 0.013)
    exact_on(model, y, values)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize(
    ("slopes", "rescaled", "operations"),
    [
        ([20] * 3, True, 1),
        ([9, -30, 40], False, 2),
        ([9, -30, 40], True, 3),
        ([9, 70, -3], True, 4),
    ],
)
def test_prelu_takes_only_the_operations_that_its_slopes_need(dtype, slopes, rescaled, operations):
    model = ModelBuilder(dtype)
    x = model.input((1, 16, 16, 3))
    alpha = model.constant(np.add(slopes, x.zero_point).reshape(1, 1, 3), dtype, 0.02, x.zero_point)
    y = model.op("PRELU", [x, alpha], model.tensor(x.shape, scale=0.037 if rescaled else x.scale))
    assert len(exact_on(model, y, every_value(dtype).repeat(3))) == operations


@pytest.mark.parametrize("constant", [False, True])
def test_a_16x8_prelu_has_slopes_of_int8(constant):
    model, slopes = ModelBuilder("int16"), [9, -30, 120]
    x = model.input((256, 256, 3))
    alpha = model.constant(slopes, "int8", 0.02) if constant else model.input((3,), "int8", 0.02, 0)
    y = model.op("PRELU", [x, alpha], model.tensor(x.shape, scale=0.0003))
    exact_on(model, y, every_value("int16").repeat(3), *[slopes][constant:])


@pytest.mark.parametrize("approximate", [False, True])
def test_a_gelu_of_int16_is_within_a_step_and_says_so(approximate):
    model = ModelBuilder("int16")
    y = model.unary("GELU", model.input((1 << 16,), scale=0.005 / 256), approximate=approximate)
    (part,) = exact_on(model, y, every_value("int16"), within=1)
    assert "C library" in part.inexact
    assert "would not be bit-exact" in reason(model, y, exact_only=True)


def test_a_square_root_of_int16_is_too_steep_for_a_table():
    model = ModelBuilder("int16")
    assert reason(model, model.unary("SQRT", model.input((4,)))) == "sqrt reads 8 bits, not int16"


def scalar(model, value):
    return model.constant(value, model.dtype, 0.01, 4)


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_a_run_of_functions_folds_into_its_producer_through_a_reshape(dtype):
    model = ModelBuilder(dtype)
    x = model.conv(model.input((1, 12, 12, 4)), 16, activation="relu6")
    x = model.reshape(model.unary("HARD_SWISH", x), (144, 16))
    x = model.binary("SUB", scalar(model, 90), model.binary("MUL", x, scalar(model, 120)))
    x = model.binary("MAXIMUM", x, model.constant(x.zero_point, dtype, x.scale, x.zero_point))
    graph = exact_graph(model, model.unary("TANH", model.add(x, scalar(model, 0))))
    assert ops_on(graph, "npu") == ["conv2d"]
    assert {"hard_swish", "multiply", "subtract", "add", "tanh"} < {*ops_on(graph, "inline")}


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_relu_becomes_the_producers_clamp(dtype):
    model = ModelBuilder(dtype)
    x = model.conv(model.input((1, 6, 6, 4)), 8, activation="relu_n1_to_1")
    (part,) = exact_parts(model, model.unary("RELU", x))
    assert part.task.table is None
    assert part.task.operation.clamp == (x.zero_point, x.zero_point + round(1 / x.scale))


@pytest.mark.parametrize("also_an_output", [False, True])
def test_a_tensor_with_another_reader_keeps_its_values(also_an_output):
    model = ModelBuilder()
    x = model.conv(model.input((1, 6, 6, 4)), 8)
    gate = model.unary("LOGISTIC", x)
    outputs = (x, gate) if also_an_output else (model.binary("MUL", model.depthwise(x), gate),)
    assert "logistic" in ops_on(exact_graph(model, *outputs), "npu")


@pytest.mark.parametrize("combine", ["MUL", "ADD", "SUB", "MAXIMUM"])
def test_a_function_that_forks_is_one_table_of_its_producer(combine):
    model = ModelBuilder()
    x = model.conv(model.input((1, 12, 12, 4)), 16)
    y = model.binary(combine, x, model.unary("LOGISTIC", x))
    assert ops_on(exact_graph(model, y), "npu") == ["conv2d"]
    assert len(ops_on(exact_graph(model, y, rewrites=rewrites_but("tables")), "npu")) == 3


def test_a_table_folds_through_a_concatenation_but_not_into_the_cpu():
    model = ModelBuilder()
    x = model.input((1, 4, 4, 16))
    joined = model.concatenate([model.conv(x, 16), model.conv(x, 16)])
    y = model.unary("TANH", model.on_cpu(model.unary("LOGISTIC", joined)))
    assert ops_on(exact_graph(model, y), "npu") == ["conv2d", "conv2d", "tanh"]
    unfused = exact_graph(model, y, rewrites=rewrites_but("fusion-through-joins"))
    assert ops_on(unfused, "npu") == ["conv2d", "conv2d", "logistic", "tanh"]


def test_a_table_reaches_every_operation_of_its_producer():
    model = ModelBuilder()
    x = model.conv(model.input((2, 6, 6, 4)), 8)
    parts = exact_parts(model, model.unary("TANH", x))
    assert [part.op for part in parts] == ["conv2d"] * 2
