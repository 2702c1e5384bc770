"""Each family of operators, as TOPI and bare `te.compute` write it, against TVM's own results."""

import pytest
from tvm import te, topi

import cascader
from tests.support.plans import DEVICE

SHAPE = (1, 8, 10, 16)


def constant(*shape, dtype="int8"):
    return te.placeholder(shape, dtype, name=f"constant {shape}")


def wide(tensor):
    return topi.cast(tensor, "int32")


def narrow(accumulator, shift=9):
    return topi.cast(topi.clip(topi.right_shift(accumulator, shift), -128, 127), "int8")


def conv(x, padding=1):
    weights = constant(3, 3, int(x.shape[3]), 16)
    return topi.nn.conv2d_nhwc(x, weights, 1, padding, 1, "int32")


def bare_conv(x):
    """With OHWI weights, and the factors and the axes in an unusual order."""
    w = constant(4, 2, 3, 16)
    c, kx, ky = (te.reduce_axis((0, n)) for n in (16, 3, 2))

    def total(n, y, col, o):
        pixel = x[n, ky + 2 * y, col + kx * 2, c].astype("int32")
        return te.sum(w[o, ky, kx, c].astype("int32") * pixel, [c, kx, ky])

    return narrow(te.compute((1, 4, 6, 4), total, name="max_pool", tag="pool_max"))


def pool(x, kind):
    return topi.nn.pool2d(x, (2, 2), (2, 2), (1, 1), (0, 0, 0, 0), kind, layout="NHWC")


def depthwise(x):
    return narrow(topi.nn.depthwise_conv2d_nhwc(x, constant(3, 3, 16, 1), 2, 1, 1, "HWOI", "int32"))


def dense(x):
    rows = topi.reshape(x, (1, 1280))
    return narrow(topi.nn.dense(rows, constant(5, 1280), constant(5, dtype="int32"), "int32"), 12)


CASES = {
    "conv2d with a bias": lambda x: narrow(topi.add(conv(x), constant(16, dtype="int32"))),
    "conv2d after a pad": lambda x: narrow(conv(topi.nn.pad(x, (0, 2, 0, 0), (0, 1, 1, 0)), 0)),
    "conv2d under a false name": bare_conv,
    "depthwise_conv2d": depthwise,
    "dense": dense,
    "max_pool2d": lambda x: pool(x, "max"),
    "avg_pool2d": lambda x: topi.cast(pool(wide(x), "avg"), "int8"),
    "add with broadcasting": lambda x: narrow(topi.add(wide(x), wide(constant(16))), 1),
    "subtract from a constant": lambda x: narrow(topi.subtract(wide(constant(10, 1)), wide(x)), 1),
    "subtract from a wide constant": lambda x: topi.subtract(constant(16, dtype="int32"), wide(x)),
    "multiply": lambda x: narrow(topi.multiply(wide(x), wide(x)), 7),
    "maximum": lambda x: topi.maximum(x, constant(1, 8, 1, 16)),
    "resize_nearest": lambda x: topi.nn.upsampling(x, 2, 2, "NHWC"),
    "pad": lambda x: topi.nn.pad(x, (0, 1, 1, 0), pad_value=3),
    "slice": lambda x: topi.strided_slice(x, (0, 2, 1, 0), (1, 7, 9, 8)),
    "concatenate": lambda x: topi.concatenate([x, topi.nn.relu(x)], 3),
    "transpose": lambda x: topi.transpose(x, (0, 2, 1, 3)),
    "backward_vadd is a sum": lambda x: topi.sum(wide(x), 3, keepdims=True),
}


def graph_of(build, shape=SHAPE):
    x = te.placeholder(shape, "int8", name="x")
    built = build(x)
    outputs = built if isinstance(built, list) else [built]
    found, pending = {}, list(outputs)
    for tensor in pending:
        pending.extend(tensor.op.input_tensors)
        if tensor.name.startswith("constant"):
            found[tensor.name] = tensor
    return cascader.TEGraph([x, *found.values()], outputs, dict.fromkeys(found))


@pytest.mark.parametrize("case", CASES)
def test_it_runs_on_the_npu_and_gives_tvms_values(case):
    graph = graph_of(CASES[case])
    truncates = case in ("avg_pool2d", "multiply")  # a rounding that Vela never asks for
    plan = cascader.plan(graph, DEVICE, strict=True, allow_unproven=truncates)
    assert case.split()[0] in {part.op for part in plan.parts}
    verification = cascader.verify(graph, plan)
    assert verification.reference
    assert verification.bit_exact or case == "avg_pool2d"


@pytest.mark.parametrize("case", [name for name in CASES if "conv2d" in name or name == "dense"])
def test_padding_bias_rescale_clip_and_cast_fold_in(case):
    plan = cascader.plan(graph_of(CASES[case]), DEVICE)
    assert [part.target for part in plan.parts].count("npu") == 1
    assert {tensor.dtype for tensor in plan.tensors if not tensor.is_constant} == {"int8"}


def test_an_accumulator_that_is_read_twice_is_a_tensor():
    def twice(x):
        accumulator = conv(x)
        return [narrow(accumulator), accumulator]

    graph = graph_of(twice)
    plan = cascader.plan(graph, DEVICE, strict=True)
    assert [part.op for part in plan.parts].count("conv2d") == 1
    assert plan.tensors[plan.model.outputs[1]].dtype == "int32"
    assert cascader.verify(graph, plan).bit_exact


def test_what_nothing_matches_runs_on_the_cpu_with_a_reason():
    graph = graph_of(lambda x: topi.exp(topi.cast(x, "float32")))
    plan = cascader.plan(graph, DEVICE)
    assert {part.target for part in plan.parts} == {"cpu"}
    assert all("float32" in part.reason for part in plan.parts)
    with pytest.raises(cascader.InputError, match="float32"):
        cascader.plan(graph, DEVICE, strict=True)


def test_a_computed_input_cuts_the_graph():
    x = te.placeholder(SHAPE, "int8")
    middle = pool(x, "max")
    graph = cascader.create_cascader_graph(
        cascader.TESubgraph([middle], pool(middle, "max")), {}, DEVICE
    )
    assert [tuple(tensor.shape) for tensor in graph.tensor_order] == [(1, 4, 5, 16), (1, 2, 2, 16)]


def test_a_chain_far_deeper_than_pythons_stack():
    x = y = te.placeholder((1, 2, 2, 1), "int16")
    for _ in range(1500):
        y = topi.maximum(y, x)
    graph = cascader.create_cascader_graph(cascader.TEGraph([x], [y]), {}, DEVICE)
    assert len(graph.part_order) == 1500
