"""The types that we say TFLite Micro's kernels take, against the real runtime."""

import numpy as np
import pytest

from cascader.containers.tflite.micro_types import refused_types
from cascader.frontends.tflite.model import decode_model
from tests.support.in_micro import micro
from tests.support.operator_cases import CASES as OPERATOR_CASES
from tests.support.tflite_models import ModelBuilder

TYPES = ("float32", "int8", "uint8", "int16", "int32", "bool")
SHAPE = (1, 2, 2, 4)
POOL = {"stride_h": 1, "stride_w": 1, "filter_height": 1, "filter_width": 1}
PADS = [[0, 0]] * 4


def case(code, operands=1, constants=(), shape=SHAPE, result=None, **options):
    def make(model):
        dtype = model.dtype
        is_narrow = dtype in ("int8", "uint8", "int16") or code == "QUANTIZE"
        scale = (
            {"scale": 2**-12 if dtype == "int16" else 2**-8, "zero_point": 0} if is_narrow else {}
        )
        inputs = [model.input(SHAPE, **scale) for _ in range(operands)]
        output = model.like(inputs[0], shape)
        if result:
            output = model.tensor(shape, result, 0.1 if code == "QUANTIZE" else ...)
        return model.op(code, [*inputs, *map(model.constant, constants)], output, **options)

    return pytest.param(make, id=f"{code} {result or ''}")


UNARY = """ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOG LOGICAL_NOT NEG RELU RELU6 ROUND SIN SQRT
    SQUARE ZEROS_LIKE"""
BINARY = """ADD ADD_N FLOOR_DIV FLOOR_MOD LOGICAL_AND LOGICAL_OR MAXIMUM MINIMUM MUL PRELU
    SQUARED_DIFFERENCE SUB"""
COMPARISONS = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL"
CASES = [
    *map(case, UNARY.split()),
    *(case(code, 2) for code in BINARY.split()),
    *(case(code, 2, result="bool") for code in COMPARISONS.split()),
    *(case(code, result=result) for code in ("CAST", "QUANTIZE") for result in TYPES[:5]),
    *(case(code, 1, [[0]], keep_dims=True) for code in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")),
    *(case(code, **POOL) for code in ("AVERAGE_POOL_2D", "MAX_POOL_2D")),
    *(case("ARG_MAX", 1, [3], SHAPE[:3], result) for result in ("int32", "int64")),
    case("DEQUANTIZE", result="float32"),
    case("LEAKY_RELU", alpha=0.5),
    case("CONCATENATION", 2, shape=(2, 2, 2, 4), axis=0),
    case("PACK", 2, shape=(2, *SHAPE), values_count=2),
    case("UNPACK", shape=SHAPE[1:], num=1),
    case("GATHER", 1, [[0]], axis=0),
    case("GATHER_ND", 1, [[[0]]]),
    case("PAD", 1, [PADS]),
    case("MIRROR_PAD", 1, [PADS], mode=0),
    case("RESHAPE", 1, [SHAPE]),
    case("EXPAND_DIMS", 1, [0], (1, *SHAPE)),
    case("TRANSPOSE", 1, [range(4)]),
    case("REVERSE_V2", 1, [[1]]),
    case("SLICE", 1, [[0] * 4, SHAPE]),
    case("STRIDED_SLICE", 1, [[0] * 4, SHAPE, [1] * 4], begin_mask=0),
    case("SPLIT_V", 1, [[1], 0], num_splits=1),
    case("RESIZE_BILINEAR", 1, [[2, 2]], align_corners=False),
    case("RESIZE_NEAREST_NEIGHBOR", 1, [[2, 2]], align_corners=False),
    case("SPACE_TO_DEPTH", shape=(1, 1, 1, 16), block_size=2),
    case("DEPTH_TO_SPACE", shape=(1, 4, 4, 1), block_size=2),
    case("SPACE_TO_BATCH_ND", 1, [[1, 1], PADS[:2]]),
    case("BATCH_TO_SPACE_ND", 1, [[1, 1], PADS[:2]]),
]


@pytest.mark.parametrize("make", CASES)
def test_a_type_is_refused_if_the_runtime_refuses_it(make):
    ours, real = [], []
    for dtype in TYPES:
        data = (model := ModelBuilder(dtype)).build(make(model))
        (graph,) = decode_model(data).subgraphs
        ours += [dtype] * (not refused_types(graph.operators[0], graph.tensors))
        is_void = (graph.operators[0].code, dtype) == ("GREATER", "int16")
        real += [dtype] * (micro().runs(data) and not is_void)
    assert ours == real


def test_the_runtimes_greater_of_int16_is_never_true():
    model = ModelBuilder("int16")
    data = model.build(
        model.op("GREATER", [*map(model.input, [(1,)] * 2)], model.tensor((1,), "bool"))
    )
    assert not micro().Micro(data).infer([np.int16([9000]), np.int16([-9000])])[0]


def test_a_hybrid_layer_is_refused():
    model = ModelBuilder("float32")
    weights = model.constant(np.ones((4, 8)), "int8", 0.1)
    dense = model.op("FULLY_CONNECTED", [model.input((1, 8)), weights, None], model.tensor((1, 4)))
    (graph,) = decode_model(data := model.build(dense)).subgraphs
    assert refused_types(graph.operators[0], graph.tensors) == "of float32 with weights of int8"
    assert not micro().runs(data)


@pytest.mark.parametrize(
    "name",
    ["BATCH_MATMUL by a constant", "TRANSPOSE_CONV without a bias", "FULLY_CONNECTED, per channel"],
)
def test_what_only_cmsis_nn_refuses_is_refused(name):
    """Its kernels fail to prepare these in 16x8."""
    for dtype in ("int8", "int16"):
        model = ModelBuilder(dtype)
        (graph,) = decode_model(model.build(OPERATOR_CASES[name](model))).subgraphs
        assert bool(refused_types(graph.operators[0], graph.tensors)) == (dtype == "int16")
