"""What a .tflite model is verified against, on which inputs, and what that may take."""

import math
from collections.abc import Collection

from msgspec.structs import replace

from cascader.frontends.front_end import Port, Reference
from cascader.frontends.tflite.domains import input_bounds
from cascader.frontends.tflite.editing import shapes_of
from cascader.frontends.tflite.litert import LiteRt
from cascader.frontends.tflite.micro import Micro
from cascader.frontends.tflite.model import OperatorRecord, Subgraph
from cascader.graph.layer import Network
from cascader.isolation import Allowance

RUNTIMES = (LiteRt, Micro)  # in order of preference
# All are generous: the plain kernels do some hundreds of millions of terms a second.
_SECONDS_TO_START, _TERMS_PER_SECOND = 15, 1e7
_PRODUCTS = ("BATCH_MATMUL", "FULLY_CONNECTED", "UNIDIRECTIONAL_SEQUENCE_LSTM")
_BYTES_TO_START, _BYTES_PER_ELEMENT = 1 << 30, 32


def reference_of(
    content: bytes, graph: Subgraph, without: Collection[int], resized: Network | None
) -> Reference:
    """`graph` is the first of the file `content`, less the operators in `without`."""
    if resized:
        shapes = shapes_of(resized)
        tensors = (replace(t, shape=shapes.get(i, t.shape)) for i, t in enumerate(graph.tensors))
        graph = replace(graph, tensors=tuple(tensors))
    bounds, records = input_bounds(graph), graph.tensors
    inputs, outputs = (
        [Port(i, records[i].type, records[i].name, records[i].shape, bounds.get(i)) for i in side]
        for side in (graph.inputs, graph.outputs)
    )
    terms = sum(_terms(graph, operator) for operator in graph.operators)
    elements = len(content) + sum(abs(math.prod(tensor.shape)) for tensor in records)
    allowance = Allowance(
        _SECONDS_TO_START + terms / _TERMS_PER_SECOND,
        _BYTES_TO_START + _BYTES_PER_ELEMENT * elements,
    )
    reference = None
    for kind in reversed(RUNTIMES):
        run = kind(content, without, resized, graph if without else None).run
        reference = Reference(kind.name, inputs, outputs, run, graph, allowance, reference)
    assert reference
    return reference


def _terms(graph: Subgraph, operator: OperatorRecord) -> int:
    """Roughly what an operator computes: each pixel of its result uses each weight once."""
    sizes = [abs(math.prod(graph.tensors[i].shape)) for i in operator.inputs if i >= 0]
    if not operator.outputs or not ("CONV" in operator.code or operator.code in _PRODUCTS):
        return sum(sizes)
    return abs(math.prod(graph.tensors[operator.outputs[0]].shape[:-1])) * sum(sizes[1:2])
