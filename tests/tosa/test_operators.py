"""Each operator gives the specification's values, in as few NPU operations as it should."""

import numpy as np
import pytest

from cascader.checker.evaluation import evaluate
from cascader.device.config import as_device
from cascader.frontends.loader import load_graph
from cascader.frontends.tosa.file import network_of
from cascader.frontends.tosa.model import read_tosa_model
from cascader.legalize.passes import rewritten
from cascader.options import ReadOptions
from tests.support.tosa_cases import CASES, MAP, TO_NCHW, TO_NHWC, built, every_case, on

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def exact_parts(path, sample, device=U55):
    graph = load_graph(path, as_device(device), ReadOptions())
    values = evaluate(graph, dict(zip(graph.input_tensors, sample.inputs, strict=True)))
    for tensor, wanted in zip(graph.output_tensors, sample.outputs, strict=True):
        np.testing.assert_array_equal(values[tensor], wanted, strict=True)
    return [part for part in graph.part_order if part.target == "npu"]


def ops_of(path):
    network = network_of(read_tosa_model(path), "model")
    layers = rewritten(network, as_device(U55), ReadOptions()).layers
    return [layer.op for layer in layers if layer.op != "reshape"]


@pytest.mark.parametrize(
    ("case", "type", "device"),
    [
        pytest.param(case, type, device, id=f"{name}, {type}, {device}")
        for device in (U55, U85)
        for name, case, type in every_case(with_u85=device == U85)
    ],
)
def test_values_are_exact(saved, case, type, device):
    exact_parts(*saved(case, type), device)


@pytest.mark.parametrize(
    "name",
    [
        *("conv, relu", "conv, activation", "conv, after a slice", "linear", "add"),
        *("add, activation", "add, equal scales", "subtract, from a constant", "multiply"),
        *("maximum", "abs", "leaky relu", "sum, of pixels", "constants"),
    ],
)
def test_rescales_fold_into_one_operation(saved, name):
    assert len(exact_parts(*saved(CASES[name]))) == 1


def test_only_the_u85_adds_any_two_scales_at_once(saved):
    model = saved(CASES["add, odd scales"])
    assert len(exact_parts(*model, U85)) == 1
    assert len(exact_parts(*model, U55)) > 1


def test_a_wide_tensor_that_two_layers_read_is_never_stored(saved):
    def case(m, x):
        wide = m.widen(x)
        return [m.rescale(m.product(wide, m.widen(m.input(MAP)))) for _ in range(2)]

    assert {part.output_tensor.dtype for part in exact_parts(*saved(case))} == {"int8"}


def test_a_sum_that_the_model_also_gives_is_kept(saved):
    def case(m, x):
        sums = m.sums(x, m.weights((4, 1, 1, 20)))
        return [m.rescale(sums, channels=True), sums]

    exact_parts(*saved(case))


def test_a_leap_in_a_table_harms_no_other_value(saved):
    def case(m, x):
        x = m.clamp(x, 0, 32767)
        knots = m.constant(np.where(np.arange(513) < 256, -32768, 32767), "int16")
        return m.rescale(m.op("TABLE", [x, knots], np.full(MAP, 32767 << 7), "int32"), 1 / 128)

    exact_parts(*saved(case, "int16"))


def test_repeated_work_is_done_once(saved):
    def case(m, x):
        return m.multiply(*(m.rescale(m.reduce("SUM", m.widen(x), 3), 0.1, None, 3) for _ in "ab"))

    path, sample = saved(case)
    exact_parts(path, sample)
    assert ops_of(path).count("reduce_sum") == 1


def test_the_order_of_operators_in_the_file_is_free(saved):
    path, sample = saved(CASES["softmax"])
    count = len(exact_parts(path, sample))
    model, outputs = built(CASES["softmax"])
    model.operators.reverse()
    path.write_bytes(model.build(*outputs))
    assert len(exact_parts(path, sample)) == count


@pytest.mark.parametrize(
    ("name", "transposes"),
    [("residual in NCHW", 2), ("causal", 2), ("flattened", 0), ("shuffled", 1)],
)
def test_only_transposes_that_move_something_are_left(saved, name, transposes):
    ops = ops_of(saved(CASES[name])[0])
    assert ops.count("transpose") == transposes
    assert transposes != 2 or ops[0] == ops[-1] == "transpose"


def test_a_pad_in_nchw_joins_its_convolution(saved):
    def case(m, x):
        padded = m.pad(m.transpose(m.conv(x, 4), *TO_NCHW), ((0, 0), (0, 0), (1, 1), (2, 0)))
        return m.conv(m.transpose(padded, *TO_NHWC), 4, pad=(0,) * 4)

    assert [part.op for part in exact_parts(*saved(case))] == ["conv2d", "conv2d"]


def _random_moves(m, x):
    """Layers that work in any order of axes, among transposes and reshapes."""
    made, pick = [x], m.random.integers
    for _ in range(10):
        x = made[-1 - pick(min(len(made), 3))]
        axis, rank = int(pick(len(x.shape))), len(x.shape)
        twins = [each for each in made if each.shape == x.shape]
        split = (2, -1) if x.shape[axis] % 2 == 0 else (1, -1)
        match pick(11):
            case 0 | 1 | 2:
                x = m.transpose(x, *m.random.permutation(rank).tolist())
            case 3 if rank < 5:
                x = m.reshape(x, (*x.shape[:axis], *split, *x.shape[axis + 1 :]))
            case 4:
                x = m.reshape(x, (*x.shape[:axis], -1, *x.shape[axis + 2 :]))
            case 5:
                x = m.add(x, twins[pick(len(twins))])
            case 6:
                x = m.multiply(x, m.noise([n if a == axis else 1 for a, n in enumerate(x.shape)]))
            case 7:
                x = m.pad(x, [(a == axis, 0) for a in range(rank)])
            case 8:
                x = m.concat([x, twins[pick(len(twins))]], axis)
            case 9:
                x = m.sum(x, axis)
            case _:
                start = [n // 2 * (a == axis) for a, n in enumerate(x.shape)]
                x = m.slice(x, start, np.subtract(x.shape, start))
        made.append(x)
    row = m.conv(m.reshape(made[-1], (1, 1, 1, -1)), 3, 1)
    return [row, made[-2], made[5]]


@pytest.mark.parametrize("seed", range(60))
def test_any_order_of_axes_keeps_the_values(saved, seed):
    exact_parts(*saved(on((1, 4, 4, 6), _random_moves), seed=seed))


@pytest.mark.parametrize("device", [U55, U85])
@pytest.mark.parametrize("axes", [(1, 2, 3), (2, 3)])
def test_a_wide_sum_over_the_last_axes_is_one_over_channels(saved, axes, device):
    def case(m, x):
        total = m.widen(x)
        for axis in axes:
            total = m.reduce("SUM", total, axis)
        return total

    (part,) = exact_parts(*saved(on((1, 4, 8, 16), case)), device)
    assert part.task.reads[0].shape.depth >= 8 * 16


def test_a_table_does_not_join_an_operation_that_writes_its_bytes_unsigned(saved):
    def case(model, x):
        return model.table(model.unsigned_rescale(x, "int8", "output"))

    assert len(exact_parts(*saved(case, "int16"))) == 2
