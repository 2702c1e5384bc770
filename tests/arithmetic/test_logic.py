"""The U85's own operators, planned and replayed against LiteRT."""

from itertools import product

import numpy as np
import pytest

import cascader
from cascader.checker.evaluation import evaluate
from cascader.device.config import as_device
from cascader.frontends.loader import load_graph
from cascader.frontends.tflite.litert import LiteRt
from cascader.options import ReadOptions
from cascader.program.steps import NpuStep
from tests.support.on_npu import DTYPES, every_value, reason
from tests.support.tflite_checks import graph_of
from tests.support.tflite_models import ModelBuilder

SHAPE = (1, 9, 7, 20)
COMPARISONS = ["EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"]
TYPES = ["bool", "int8", "uint8", "int16", "int32"]


@pytest.fixture
def model():
    return ModelBuilder()


@pytest.fixture
def operations(model, tmp_path):
    """How many NPU operations compute a result, once they have proved bit-exact."""

    def count(result):
        path = model.save(tmp_path / "model.tflite", result)
        plan = cascader.plan(path, "ethos-u85-256", strict=True)
        assert cascader.verify(path, plan).bit_exact
        kernels = (step for step in plan.steps if isinstance(step, NpuStep))
        return sum({step.part: 1 + len(step.chain) for step in kernels}.values())

    return count


@pytest.mark.parametrize("code", COMPARISONS)
@pytest.mark.parametrize(
    ("dtype", "scales", "expected"),
    [
        ("int8", (0.05, 0.05), 2),
        ("uint8", (0.05, 0.03), 4),
        ("int8", (0.001, 0.001), 4),  # so fine that TFLite takes neighbours for equal
        ("int32", (None, None), 2),
    ],
)
def test_comparisons(model, operations, code, dtype, scales, expected):
    a, b = model.input(SHAPE, dtype, scales[0]), model.input((20,), dtype, scales[1])
    assert operations(model.op(code, [a, b], model.tensor(SHAPE, "bool"))) == expected


@pytest.mark.parametrize("code", ["LOGICAL_AND", "LOGICAL_OR"])
def test_logic(model, operations, code):
    a, b = model.input(SHAPE, "bool"), model.input(SHAPE, "bool")
    joined = model.op(code, [a, b], model.like(a))
    assert operations(model.op("LOGICAL_NOT", [joined], model.like(a))) <= 2


@pytest.mark.parametrize(("code", "axis"), list(product(["REDUCE_ALL", "REDUCE_ANY"], [1, 3])))
def test_all_and_any(model, operations, code, axis):
    assert operations(model.reduce(code, model.input((1, 2, 30, 2), "bool"), [axis])) == 3


@pytest.mark.parametrize(("code", "dtype"), list(product(["SELECT", "SELECT_V2"], TYPES)))
def test_selection(model, operations, code, dtype):
    condition = model.input(SHAPE if code == "SELECT" else (7, 1), "bool")
    a, b = model.input(SHAPE, dtype), model.input(SHAPE, dtype)
    assert operations(model.op(code, [condition, a, b], model.like(a))) == 4


@pytest.mark.parametrize(("source", "result"), list(product(TYPES, TYPES)))
def test_casts(model, operations, source, result):
    x = model.input(SHAPE, source, None)
    narrows = np.dtype(result).itemsize < np.dtype(source).itemsize
    expected = 2 if result == "bool" != source else 3 if narrows else 1
    assert operations(model.op("CAST", [x], model.tensor(SHAPE, result, None))) == expected


def test_division_truncates(model, operations):
    x = model.input((4, 3), "int32")
    assert operations(model.op("DIV", [x, model.constant([7, -3, 1 << 20])], model.like(x))) == 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("scale", [0.02, 0.9])
def test_a_quantised_quotient_is_the_nearest_step(model, dtype, scale):
    a, b = model.input((256, 1), dtype), model.input((255,), dtype)
    result = model.op("DIV", [a, b], model.tensor((256, 255), dtype, scale))
    graph = graph_of(model, result, device="ethos-u85-256")
    values = every_value(dtype)[:: 257 if dtype == "int16" else 1]
    above, below = values[:, None], values[values != b.zero_point][:255]
    inputs = dict(zip(graph.input_tensors, (above.astype(dtype), below.astype(dtype)), strict=True))
    steps = (above - a.zero_point) / (below - b.zero_point) / np.float32(scale)
    exact = np.clip(steps + result.zero_point, values[0], values[-1])
    assert np.abs(evaluate(graph, inputs)[graph.output_tensors[0]] - exact).max() <= 0.501


def test_a_quantised_quotient_is_within_a_step_of_tflites(model, tmp_path):
    x = model.input(SHAPE)
    divisors = model.constant(np.arange(20) * 4 - 37, "int8", 0.05)
    path = model.save(tmp_path / "model.tflite", model.op("DIV", [x, divisors], model.like(x)))
    device = as_device("ethos-u85-256")
    assert "bit-exact" in cascader.plan(path, device).fallbacks[0].reason
    result = cascader.verify(path, cascader.plan(load_graph(path, device, ReadOptions()), device))
    (difference,) = result.differences
    assert difference.greatest <= 1
    assert "reciprocal" in difference.reason


@pytest.mark.parametrize(
    ("move", "copies"),
    [
        (lambda m, x: m.reshape(x, (1, 7, 9, 20)), 0),
        (lambda m, x: m.slice(x, np.s_[:, 2:5]), 0),
        (lambda m, x: m.transpose(x, (0, 3, 1, 2)), 0),
        (lambda m, x: m.concatenate([x, x]), 1),
    ],
)
def test_booleans_move_as_bytes(model, operations, move, copies):
    x = model.input(SHAPE, "bool")
    moved = move(model, model.op("LOGICAL_NOT", [x], model.like(x)))
    assert operations(model.op("LOGICAL_OR", [moved, moved], model.like(moved))) == 2 + copies


@pytest.mark.parametrize("dtype", [*DTYPES, "int32"])
@pytest.mark.parametrize(
    ("indices", "axis", "batch_dims", "shape", "copies"),
    [
        ([1, 3, 5, 4, 4, 0], 1, 0, (2, 6, 7, 20), 4),
        ([[19, 0], [1, 2]], -1, 0, (2, 9, 7, 2, 2), 2),
        (5, 2, 0, (2, 9, 20), 1),
        ([[0, 8], [4, 2]], 1, 1, (2, 2, 7, 20), 3),
        ([[0, 6], [2, 4]], 2, -1, (2, 9, 2, 20), 2),
    ],
)
def test_a_gather_copies_each_even_run(
    model, operations, dtype, indices, axis, batch_dims, shape, copies
):
    x = model.input((2, 9, 7, 20), dtype)
    operands = [x, model.constant(indices)]
    result = model.op("GATHER", operands, model.like(x, shape), axis=axis, batch_dims=batch_dims)
    assert operations(result) == copies


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32"])
@pytest.mark.parametrize(
    ("indices", "updates", "copies", "gaps"),
    [([[4], [1], [2]], (3, 3, 8), 2, 3), ([[0, 0], [5, 2], [0, 1]], (3, 8), 2, 1)],
)
def test_a_scatter_fills_its_gaps(model, operations, dtype, indices, updates, copies, gaps):
    x, shape = model.input(updates, dtype), (6, 3, 8)
    operands = [model.constant(indices), x, model.constant(shape)]
    assert operations(model.op("SCATTER_ND", operands, model.like(x, shape))) == copies + gaps


@pytest.mark.parametrize("code", ["GATHER", "SCATTER_ND"])
def test_indices_take_flash_on_the_cpu(model, tmp_path, code):
    x, order = model.input((500, 4)), np.arange(500)[::-1]
    if code == "GATHER":
        operands = [x, model.constant(order)]
    else:
        operands = [model.constant(order[:, None]), x, model.constant(x.shape)]
    path = model.save(tmp_path / "model.tflite", model.op(code, operands, model.like(x)))
    assert (
        cascader.plan(path, "ethos-u55-256", ignore_ops=code, own_kernels=code).summary.flash_bytes
        == 500 * 4
    )


def test_indices_that_the_npu_cannot_follow():
    def why(code, operands, device="ethos-u85-256"):
        model = ModelBuilder()
        x = model.input((2, 8))
        result = model.op(code, operands(model, x), model.like(x))
        return reason(model, result, device=device)

    computed = why("GATHER", lambda m, x: [x, m.input((2,), "int32")], "ethos-u55-256")
    assert "at run time" in computed
    twice = why("SCATTER_ND", lambda m, x: [m.constant([[1], [1]]), x, m.constant([2, 8])])
    assert "repeated" in twice


def test_a_u55_leaves_them_to_the_cpu(model):
    x = model.input(SHAPE)
    assert "only the U85" in reason(model, model.op("LESS", [x, x], model.tensor(SHAPE, "bool")))


@pytest.mark.parametrize("code", ["EQUAL", "NOT_EQUAL", "LESS", "GREATER_EQUAL"])
@pytest.mark.parametrize("scale", [0.0002, 0.00023])
def test_neighbours_of_16_bits_compare_as_in_litert(code, scale):
    model, values = ModelBuilder("int16"), np.arange(-300, 300, dtype=np.int16)
    a, b = (model.input(values.shape, scale=each) for each in (0.0002, scale))
    result = model.op(code, [a, b], model.tensor(values.shape, "bool"))
    arrays = values, values + model.random.integers(-20, 20, 600, np.int16)
    graph = graph_of(model, result, device="ethos-u85-256")
    found = evaluate(graph, dict(zip(graph.input_tensors, arrays, strict=True)))
    wanted = LiteRt(model.build(result)).run(dict(zip((a.index, b.index), arrays, strict=True)))
    np.testing.assert_array_equal(found[graph.output_tensors[0]], wanted[result.index])
