"""Structural operators: bit-exact against LiteRT, and copied only where a view cannot do."""

import numpy as np
import pytest

from tests.support.random_models import random_model
from tests.support.sample_models import atrous
from tests.support.tflite_checks import exact_graph, graph_of, ops_on
from tests.support.tflite_models import ModelBuilder

SPATIAL = [(0, 0), (1, 1), (1, 1), (0, 0)]


def start(shape=(1, 6, 8, 16), dtype="int8"):
    """A model and a feature map that the NPU wrote."""
    model = ModelBuilder(dtype)
    return model, model.conv(model.input(shape), shape[-1], kernel=1)


def tensor_of(graph, handle):
    return next(tensor for tensor in graph.tensor_order if tensor.source == handle.index)


def shuffle(code, shape):
    return lambda m, x: m.op(code, [x], m.like(x, shape), block_size=2)


VIEWS = {
    "reshape": lambda m, x: m.reshape(x, (1, 12, 2, 32)),
    "squeeze and expand": lambda m, x: m.op(
        "EXPAND_DIMS",
        [m.op("SQUEEZE", [x], m.like(x, (6, 8, 16)), squeeze_dims=[0]), m.constant(-4)],
        m.like(x),
    ),
    "rows": lambda m, x: m.slice(x, np.s_[:, 2:5]),
    "every other pixel": lambda m, x: m.slice(x, np.s_[:, 1::2, ::2]),
    "slice of a slice": lambda m, x: m.slice(m.slice(x, np.s_[:, 1:, 2:]), np.s_[:, ::2, 1:, 3:9]),
    "slice to the end": lambda m, x: m.op(
        "SLICE", [x, m.constant([0, 1, 2, 4]), m.constant([1, -1, 3, -1])], m.like(x, (1, 5, 3, 12))
    ),
    "split": lambda m, x: m.add(*m.split(x, 2)),
    "uneven split": lambda m, x: m.split(x, [2, 6], axis=2)[1],
    "unpack": lambda m, x: m.reshape(m.unpack(x, 1)[4], (1, 1, 8, 16)),
    "channel concatenation": lambda m, x: m.concatenate([x, m.depthwise(x)]),
    "nested concatenation": lambda m, x: m.concatenate(
        [m.concatenate([m.depthwise(x), m.depthwise(x)], 1), x], 1
    ),
    "pack": lambda m, x: m.reshape(m.pack([x, m.depthwise(x)], 1), (1, 12, 8, 16)),
}
COPIES = {
    "every other channel": (lambda m, x: m.slice(x, np.s_[:, :, :, ::2]), 1),
    "reversed rows": (lambda m, x: m.slice(x, np.s_[:, ::-1]), 6),
    "reverse": (lambda m, x: m.op("REVERSE_V2", [x, m.constant([2])], m.like(x)), 8),
    "one tensor twice": (lambda m, x: m.concatenate([x, x]), 1),
    "with a constant": (lambda m, x: m.concatenate([x, m.constant_like(x, (1, 6, 8, 3))]), 1),
    "channels first": (lambda m, x: m.transpose(x, (0, 3, 1, 2)), 1),
    "channel pad": (lambda m, x: m.pad(x, [(0, 0), (0, 0), (0, 0), (0, 8)]), 1),
    "pad with a value": (lambda m, x: m.pad(x, SPATIAL, value=9), 4),
    "reflect": (lambda m, x: m.pad(x, SPATIAL, mirror="reflect"), 8),
    "symmetric": (lambda m, x: m.pad(x, [(0, 0), (2, 0), (0, 0), (0, 0)], mirror="symmetric"), 2),
    "space to depth": (shuffle("SPACE_TO_DEPTH", (1, 3, 4, 64)), 2),
    "depth to space": (shuffle("DEPTH_TO_SPACE", (1, 12, 16, 4)), 2),
    "tile": (lambda m, x: m.tile(x, [1, 2, 1, 1]), 2),
    "tile by many": (lambda m, x: m.tile(x, [1, 34, 3, 1]), 3 + 17 + 2),
    "swap height and width": (lambda m, x: m.transpose(x, (0, 2, 1, 3)), 1),
}
ARITHMETIC = ("conv2d", "depthwise_conv2d", "add")


def copies(graph):
    assert not ops_on(graph, "cpu")
    return [op for op in ops_on(graph, "npu") if op not in ARITHMETIC]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
@pytest.mark.parametrize("case", VIEWS)
def test_needs_no_copy(case, dtype):
    model, x = start(dtype=dtype)
    assert copies(exact_graph(model, model.depthwise(VIEWS[case](model, x)))) == []


@pytest.mark.parametrize("case", COPIES)
def test_takes_this_many_copies(case):
    model, x = start()
    make, count = COPIES[case]
    assert len(copies(exact_graph(model, model.depthwise(make(model, x))))) == count


@pytest.mark.parametrize("seed", range(120))
def test_random_tangles_are_exact_and_keep_boundaries_whole(seed):
    model, outputs = random_model(seed)
    graph = exact_graph(model, *outputs)
    on_cpu = [t for p in graph.part_order if p.target == "cpu" for t in p.inputs + p.output_tensors]
    assert not any(tensor.view for tensor in graph.input_tensors + graph.output_tensors + on_cpu)
    assert set(ops_on(graph, "cpu")) <= {"l2_normalization", "quantize", "dequantize"}


def test_producers_write_straight_into_a_concatenated_output():
    model, x = start()
    heads = [model.reshape(model.conv(x, channels), (1, -1, 4)) for channels in (8, 12)]
    joined = model.concatenate(heads, 1)
    graph = exact_graph(model, joined)
    writes = [part.task.write for part in graph.part_order if part.target == "npu"][1:]
    assert [(w.tensor, w.offset, w.shape) for w in writes] == [
        (tensor_of(graph, joined), 0, (6, 8, 8)),
        (tensor_of(graph, joined), 6 * 8 * 8, (6, 8, 12)),
    ]


def test_a_slice_moves_its_readers_box():
    model, x = start((1, 16, 16, 16))
    graph = exact_graph(model, model.conv(model.slice(x, np.s_[:, 3:11]), 16))
    (read,) = graph.part_order[-1].task.reads
    assert (read.tensor, read.offset, read.shape) == (tensor_of(graph, x), 3 * 256, (8, 16, 16))


def test_an_input_reshaped_to_an_output_is_copied():
    model = ModelBuilder()
    assert copies(exact_graph(model, model.reshape(model.input((1, 4, 6)), (24,)))) == ["reshape"]


def test_an_image_arrives_from_planes_one_channel_at_a_time():
    model = ModelBuilder()
    image = model.transpose(model.input((1, 3, 10, 12)), (0, 2, 3, 1))
    writes = [part.task.write for part in exact_graph(model, image).part_order]
    assert [(w.offset, w.shape, w.stride_x) for w in writes] == [
        (c, (10, 12, 1), 3) for c in range(3)
    ]


@pytest.mark.parametrize("scale", [0.013, 0.05, 0.1, 0.37])
def test_a_uint8_concatenation_rescales_as_tflite_does(scale):
    model = ModelBuilder("uint8")
    a, b = model.input((1, 32, 32, 4)), model.input((1, 32, 32, 4), scale=scale, zero_point=17)
    assert ops_on(exact_graph(model, model.concatenate([a, b])), "cpu") == []


def test_int32_is_moved_on_the_npu_and_float_on_the_cpu():
    for dtype, target in (("int32", "npu"), ("float32", "cpu")):
        model = ModelBuilder()
        graph = exact_graph(model, model.transpose(model.input((3, 4, 5), dtype), (1, 0, 2)))
        assert set(ops_on(graph, target)) == {"transpose"}


def test_subscripts_with_an_ellipsis_and_a_new_axis():
    model = ModelBuilder()
    x = model.input((2, 3, 4, 5))
    vectors = map(model.constant, ([1, 0, 0, -4], [2, 0, 0, -1], [1, 1, 1, 2]))
    masks = {"shrink_axis_mask": 1, "ellipsis_mask": 2, "new_axis_mask": 4}
    result = model.op("STRIDED_SLICE", [x, *vectors], model.like(x, (3, 4, 1, 2)), **masks)
    assert exact_graph(model, result).output_tensors[0].shape == (3, 4, 1, 2)


def test_too_many_operations_are_left_to_the_cpu():
    model = ModelBuilder()
    (part,) = graph_of(model, model.slice(model.input((4100**2,)), np.s_[::-1])).part_order
    assert part.reason == "it would take more than 4096 NPU operations"


class TestPadFolding:
    def test_into_a_strided_convolution(self):
        model, x = start()
        padded = model.pad(x, [(0, 0), (0, 1), (2, 1), (0, 0)])
        graph = exact_graph(model, model.conv(padded, 8, stride=2, padding="valid"))
        assert [part.op for part in graph.part_order] == ["conv2d", "conv2d"]
        assert graph.part_order[-1].task.padding[:2] == (0, 2)

    @pytest.mark.parametrize(("value", "folded"), [(-128, True), (None, False)])
    def test_into_a_max_pool_only_with_the_least_value(self, value, folded):
        model, x = start()
        graph = exact_graph(model, model.max_pool(model.pad(x, SPATIAL, value), 3))
        assert (ops_on(graph, "npu") == ["conv2d", "max_pool2d"]) == folded

    def test_never_into_an_average(self):
        model, x = start()
        assert "pad" in ops_on(exact_graph(model, model.average_pool(model.pad(x, SPATIAL))), "npu")

    def test_not_where_a_window_would_miss_the_input(self):
        model, x = start()
        graph = exact_graph(model, model.conv(model.pad(x, SPATIAL), 8, kernel=1))
        assert ops_on(graph, "npu").count("pad") == 4

    def test_not_into_a_cpu_operator(self):
        model, x = start()
        result = model.depthwise(model.pad(x, SPATIAL), padding="valid")
        graph = exact_graph(model, result, ignore_ops=("DEPTHWISE_CONV_2D",))
        assert graph.part_order[-1].inputs[0].shape == (1, 8, 10, 16)

    def test_the_pad_stays_for_another_reader(self):
        model, x = start()
        padded = model.pad(x, SPATIAL)
        graph = exact_graph(model, model.depthwise(padded, padding="valid"), padded)
        assert graph.part_order[-1].inputs[0] is tensor_of(graph, x)


@pytest.mark.parametrize("rate", [2, 4])
def test_an_atrous_chain_becomes_a_dilated_convolution(rate):
    model, outputs = atrous(rate)
    assert {p.op for p in exact_graph(model, *outputs).part_order} == {"conv2d", "depthwise_conv2d"}
