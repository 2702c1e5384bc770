"""Reads a built model, and holds its graph against LiteRT."""

import tempfile
from pathlib import Path

import numpy as np

from cascader.checker.evaluation import evaluate
from cascader.device.config import as_device
from cascader.frontends.loader import load_graph
from cascader.frontends.tflite.litert import LiteRt
from cascader.options import ReadOptions


def graph_of(model, *outputs, device="ethos-u55-256", **options):
    with tempfile.TemporaryDirectory() as folder:
        path = model.save(Path(folder) / "model.tflite", *outputs)
        return load_graph(path, as_device(device), ReadOptions(**options))


def exact_graph(model, *outputs, **options):
    """The model's graph, once every tensor of the file that it keeps has equalled LiteRT's."""
    graph = graph_of(model, *outputs, **options)
    inputs = {tensor: model.values(tensor.shape, tensor.dtype) for tensor in graph.input_tensors}
    reference = LiteRt(model.build(*outputs)).run({t.source: v for t, v in inputs.items()})
    values = evaluate(graph, inputs, reference)
    assert [tensor.source for tensor in graph.output_tensors] == [out.index for out in outputs]
    for tensor in graph.tensor_order:
        if tensor.source is not None and (tensor.producers or tensor in graph.output_tensors):
            whole = reference[tensor.source]
            wanted = tensor.kept.taken(whole) if tensor.kept else whole
            np.testing.assert_array_equal(values[tensor], wanted, tensor.name, strict=True)
    return graph


def ops_on(graph, target):
    """The `op` of each Part on "npu", "cpu" or "inline", in order."""
    return [part.op for part in graph.part_order if part.target == target]
