"""The arena that a plan asks for, against what the real TFLite Micro allocates."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from flatbuffers import flexbuffers

from cascader.commands.compiling import compile_plan
from cascader.commands.planning import Planner
from cascader.containers.tflite.micro_kernels import DETECTION, resolver_method
from cascader.containers.tflite.needs import needs_of_file
from cascader.operators.tflite_names import OPERATORS
from cascader.options import ReadOptions, SearchOptions
from tests.support import mixed_models
from tests.support.in_micro import micro, runs_as_the_original
from tests.support.operator_cases import CASES
from tests.support.tflite_models import ModelBuilder

_SEARCHED = ("keep_inputs", "separate_io_regions")
COPIES = 8  # of an operator, so that no fixed margin can hide what each one lacks


def compiled(folder, model, outputs, device="ethos-u55-128", **options):
    path = model.save(folder / "model.tflite", *outputs)
    search = SearchOptions(**{key: options.pop(key) for key in _SEARCHED if key in options})
    plan = Planner(path, device, ReadOptions(exact_only=True, **options), search).choose()
    result = compile_plan(path, plan, verify=False)
    assert result.arena_bytes == plan.summary.arena_bytes == plan.runtime.arena.total_bytes
    read_back = needs_of_file(result.data, plan.device, plan.model.options.own_kernels)
    assert read_back.arena.total_bytes == result.arena_bytes
    # Only the plan has the model at hand, to suggest where to cut it.
    stated = tuple(said.partition(" To do that work")[0] for said in plan.runtime.obstacles)
    assert read_back.obstacles == stated
    return result


def excess_bytes(result):
    return result.arena_bytes - micro().least_arena_bytes(result.data, 2 * result.arena_bytes)


def codes_of(model):
    return tuple(OPERATORS[code.builtinCode] for code in model.model.operatorCodes)


def svdf(model):
    x = model.input((4, 16))
    features, times = (
        model.filter(x, (64, 16), per_channel=False)[0],
        model.values((64, 4), "int16"),
    )
    state = model.tensor((4, 256), "int16", variable=True)
    bias = model.constant(np.zeros(32), "int32", state.scale * 0.001)
    operands = [x, features, model.constant(times, "int16", 0.001), bias, state]
    result = model.op("SVDF", operands, model.tensor((4, 32)))
    operator = model.graph.operators[-1]
    operator.builtinOptionsType = schema.BuiltinOptions.SVDFOptions
    operator.builtinOptions = schema.SVDFOptionsT(rank=2)
    return result


def add_n(model):
    x = model.input((1, 8))
    return model.op("ADD_N", [x] * 40, model.like(x))


def kernel_cases():
    """One for each operator that TFLite Micro has, and 16-bit ones where the kernel differs."""
    cases = {("int8", "SVDF"): svdf, ("int8", "ADD_N"): add_n}
    for case in CASES.values():
        case(model := ModelBuilder())
        if all(map(resolver_method, codes := codes_of(model))):
            cases.setdefault(("int8", codes[-1]), case)
    for code in ("SOFTMAX", "TRANSPOSE_CONV", "MEAN"):
        cases["int16", code] = cases["int8", code]
    return [pytest.param(key[0], case, id=" ".join(key)) for key, case in cases.items()]


def with_an_npu_operator(model, outputs):
    """Also returns the operators that the model had before, for `ignore_ops`."""
    codes, x = codes_of(model), model.input((1, 8, 8, 256))
    return [*outputs, model.add(x, x) if "MAX_POOL_2D" in codes else model.max_pool(x)], codes


@pytest.mark.parametrize(("dtype", "case"), kernel_cases())
def test_each_kernel_allocates(tmp_path, dtype, case):
    model = ModelBuilder(dtype)
    results = [case(model) for _ in range(COPIES)]
    results = [each[0] if isinstance(each, list) else each for each in results]
    outputs, codes = with_an_npu_operator(model, results)
    result = compiled(tmp_path, model, outputs, ignore_ops=codes, keep_inputs=True)
    if not micro().allocates(result.data, result.arena_bytes):
        assert not micro().allocates(model.build(*outputs)), "the arena is too small"
        pytest.skip("TFLite Micro does not take the original either")


def test_an_lstm_on_the_cpu_allocates(tmp_path):
    model, outputs = mixed_models.state_then_cpu(cells=200)
    sums = 8 * 4 * 200  # that only CMSIS-NN's kernel keeps
    outputs, codes = with_an_npu_operator(model, outputs)
    assert 0 <= excess_bytes(compiled(tmp_path, model, outputs, ignore_ops=codes)) - sums <= 4096


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("make", ["npu_alone", "cpu_between", "two_variables", "loop"])
def test_the_arena_is_at_most_4_kib_too_large(tmp_path, make, apart):
    options = {"ignore_ops": mixed_models.ON_CPU, "separate_io_regions": apart}
    assert 0 <= excess_bytes(compiled(tmp_path, *getattr(mixed_models, make)(), **options)) <= 4096


def test_so_is_that_of_a_loop_that_is_all_on_the_cpu(tmp_path):
    sums = 4 * (900 + 256)  # that only CMSIS-NN's dense layers keep
    excess = excess_bytes(compiled(tmp_path, *mixed_models.loop(), ignore_ops=("WHILE",)))
    assert 0 <= excess - sums <= 4096


def test_the_parts_of_the_arena_are_what_they_say(tmp_path):
    model, outputs = mixed_models.cpu_after()
    result = compiled(tmp_path, model, outputs, ignore_ops=("MEAN",), separate_io_regions=True)
    parts = result.plan.runtime.arena
    assert parts.plan_bytes == result.plan.summary.sram_bytes
    assert parts.io_bytes == 10 * 8 * 8 + 8 * 8
    assert parts.cpu_bytes == 4 * 8 * 8 + 16 + 16  # a sum for each result, and two lists of axes
    needs = compiled(tmp_path, *mixed_models.two_variables()).plan.runtime
    assert (needs.resource_variables, needs.arena.variable_bytes) == (2, 2 * 16)


def detector(custom, boxes=300, most=20, stated=True):
    model = ModelBuilder()
    x = model.input((1, boxes, 1, 8))
    heads = [model.dequantize(model.reshape(model.conv(x, n, 1), (1, boxes, n))) for n in (4, 3)]
    anchors = model.constant(np.ones((boxes, 4)), "float32")
    shapes = [(1, most, 4), (1, most), (1, most), (1,)] if stated else [()] * 4
    outputs = [model.tensor(shape, "float32") for shape in shapes]
    model.op("CUSTOM", [*heads, anchors], outputs, custom=custom)
    options = {"max_detections": most, "max_classes_per_detection": 1, "num_classes": 2}
    model.graph.operators[-1].customOptions = list(flexbuffers.Dumps(options))
    return model, outputs


def test_the_scratch_of_the_detection_kernel_is_counted(tmp_path):
    result = compiled(tmp_path, *detector(DETECTION), keep_inputs=True)
    needs = result.plan.runtime
    assert needs.arena.cpu_bytes > 5 * 20 * 300 * 4
    assert (needs.uncounted, needs.obstacles, result.plan.summary.untimed_operators) == ((), (), ())
    assert 0 <= excess_bytes(result) <= 4096
    (obstacle,) = compiled(tmp_path, *detector(DETECTION, stated=False)).plan.runtime.obstacles
    assert "writes past them" in obstacle


def test_an_unknown_kernel_is_said_to_be_missing(tmp_path):
    plan = compiled(tmp_path, *detector("Mine")).plan
    assert plan.runtime.uncounted == plan.summary.untimed_operators == ("Mine",)
    assert "no kernel for Mine" in plan.runtime.obstacles[0]
    assert not compiled(tmp_path, *detector("Mine"), own_kernels=("Mine",)).plan.runtime.obstacles


def test_a_kernel_whose_memory_is_not_known_is_an_obstacle(tmp_path):
    (obstacle,) = compiled(tmp_path, *detector("SignalRfft")).plan.runtime.obstacles
    assert "--own-kernels SignalRfft" in obstacle


def _one_by_fifteen(model):
    return model.depthwise(model.input((1, 30, 1, 40)), (15, 1), padding="valid")


def _dense_of_rank_three(model):
    x = model.input((1, 1, 128))
    operands = [x, *model.filter(x, (257, 128), per_channel=False)]
    return model.op("FULLY_CONNECTED", operands, model.tensor((1, 1, 257)), keep_num_dims=True)


# What CMSIS-NN's functions for these sizes return on a core with MVE.
@pytest.mark.parametrize(
    ("dtype", "case", "scratch_bytes"),
    [
        ("int8", _one_by_fifteen, 7440),
        ("int8", lambda m: m.depthwise(m.input((1, 9, 9, 1)), 5, multiplier=8), 128 + 200),
        ("int8", lambda m: m.conv(m.input((1, 6, 6, 50)), 4), 1856),
        ("int16", lambda m: m.conv(m.input((1, 6, 6, 50)), 4), 3648),
        ("int8", _dense_of_rank_three, 2056),
        ("int8", lambda m: m.transpose_conv(m.input((1, 2, 2, 64)), 16), 2304 + 9216),
    ],
)
def test_the_scratch_of_cmsis_nn_is_counted(tmp_path, dtype, case, scratch_bytes):
    model = ModelBuilder(dtype)
    outputs, codes = with_an_npu_operator(model, [case(model)])
    arena = compiled(tmp_path, model, outputs, ignore_ops=codes).plan.runtime.arena
    assert scratch_bytes <= arena.cpu_bytes <= scratch_bytes + 544


@pytest.mark.parametrize("ends_on_cpu", [False, True])
def test_a_driver_without_fast_memory_gives_the_same_results(tmp_path, ends_on_cpu):
    model = ModelBuilder()
    x = model.input((1, 16, 16, 8))
    y = model.add(x, model.conv(model.conv(x, 64, 1), 8, 1))
    outputs = [model.reduce("MEAN", y, [1]) if ends_on_cpu else y]
    plan = compiled(tmp_path, model, outputs, "ethos-u65-256", ignore_ops=("MEAN",)).plan
    assert plan.device.dedicated_sram and plan.summary.sram_bytes
    runs_as_the_original(tmp_path / "model.tflite", plan, has_fast_memory=False)


def test_the_kernels_that_are_listed_are_the_runtimes():
    micro()
    from tflite_micro.python.tflite_micro import _runtime

    with open(_runtime.__file__, "rb") as library:
        symbols = library.read()
    for name in OPERATORS:
        assert bool(resolver_method(name)) == (f"Register_{name}Ev".encode() in symbols), name
