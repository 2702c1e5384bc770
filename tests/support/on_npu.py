"""Checks that a built model runs wholly on the NPU and gives LiteRT's results."""

import numpy as np

from cascader.checker.evaluation import evaluate
from cascader.frontends.tflite.litert import LiteRt
from tests.support.tflite_checks import exact_graph, graph_of

DTYPES = ("int8", "uint8", "int16")


def npu_parts(graph):
    assert [part.reason for part in graph.part_order if part.target == "cpu"] == []
    return [part for part in graph.part_order if part.target == "npu"]


def exact_parts(model, *outputs, **options):
    """The NPU Parts, once every tensor has equalled LiteRT's on seeded inputs."""
    return npu_parts(exact_graph(model, *outputs, **options))


def exact_on(model, output, *arrays, within=0):
    """The NPU Parts, once the output has equalled LiteRT's on the given inputs."""
    graph = graph_of(model, output)
    inputs = {
        tensor: np.reshape(array, tensor.shape).astype(tensor.dtype)
        for tensor, array in zip(graph.input_tensors, arrays, strict=True)
    }
    parts = npu_parts(graph)
    expected = LiteRt(model.build(output)).run({t.source: v for t, v in inputs.items()})
    computed = evaluate(graph, inputs)[graph.output_tensors[0]]
    np.testing.assert_allclose(
        computed.astype(int), expected[output.index].astype(int), 0, within, strict=True
    )
    return parts


def reason(model, output, **options):
    """Why the model's only operator is left to the CPU."""
    (part,) = graph_of(model, output, **options).part_order
    assert part.target == "cpu"
    assert part.cycles > 0
    return part.reason


def every_value(dtype):
    return np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1)
