"""Finds a damaged channel in a compiled filter, which one input may never bring to light.

A compiler may reorder a filter's taps and pad them with zeros, so a channel is known by sums of
powers of its weights, its bias and its scale. It may also rewrite a whole filter; only the values
can judge that. But a filter in which most channels are the model's and a few are not is damaged.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from cascader.checker.arenas import Fault
from cascader.checker.findings import quoted
from cascader.checker.scaling import Array
from cascader.frontends.tflite.model import OperatorRecord, Subgraph
from cascader.operators.npu import Filter

_CHANNEL_AXES = {"CONV_2D": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": -1}
_VANISHING_SCALE = 2.0**-32  # takes any int32 sum to 0, so compilers may restate it
_Channel = tuple[int, int, int, int, float]


class ModelChannels:
    def __init__(self, graph: Subgraph | None) -> None:
        self._graph, self._known = graph, dict[_Channel, OperatorRecord]()
        for operator in graph.operators if graph else ():
            if graph and operator.code in _CHANNEL_AXES:
                # Constants that contradict each other are on no NPU.
                with suppress(ValueError, OverflowError, LookupError):
                    self._known |= dict.fromkeys(_channels_of(graph, operator), operator)
        self.matched = 0
        self.others = 0

    def check(self, filter: Filter) -> None:
        assert filter.weights is not None
        scales = np.ldexp(filter.multipliers, -filter.shifts)
        channels = list(_fingerprints(_power_sums(filter.weights), filter.bias, scales))
        live = [index for index, channel in enumerate(channels) if channel[1]]
        if live and all(channels[index] in self._known for index in live):
            # The filter is the model's own, so a channel with only a bias is too. The rest pad it.
            live = [index for index, channel in enumerate(channels) if channel[1] or channel[3]]
        odd = [index for index in live if channels[index] not in self._known]
        if odd and 2 * len(odd) <= len(live):
            owners = Counter(self._known.get(channels[index]) for index in live)
            layer = next(operator for operator, _ in owners.most_common() if operator)
            assert self._graph
            if _has_fewer_inputs(filter, self._graph.tensors[layer.inputs[1]].shape, layer.code):
                self.others += len(live)
                return
            name = quoted(self._graph.tensors[layer.outputs[0]].name)
            raise Fault(
                f"has the weights, bias and scale of layer {name} in {len(live) - len(odd)} "
                f"channels, but not in its channel {odd[0]}. Check that the file was compiled from "
                f"this model; if so, compile again with --ignore-ops {layer.code}"
            )
        self.matched += len(live) - len(odd)
        self.others += len(odd)


def _has_fewer_inputs(filter: Filter, stated: tuple[int, ...], code: str) -> bool:
    """Dropping an input changes only the channels that had a weight for it."""
    _, height, width, inputs = filter.shape
    is_smaller = height * width * inputs < math.prod(stated[1:])
    return code != "DEPTHWISE_CONV_2D" and (is_smaller or inputs % stated[-1] > 0)


def _power_sums(weights: Array) -> tuple[Array, ...]:
    flat = weights.reshape(len(weights), -1).astype(np.int64)
    return flat.sum(1), np.einsum("ck,ck->c", flat, flat), np.einsum("ck,ck->c", flat * flat, flat)


def _fingerprints(sums: tuple[Array, ...], bias: Array, scales: Array) -> Iterator[_Channel]:
    scales = np.where(scales < _VANISHING_SCALE, 0, scales)
    return zip(*(column.tolist() for column in (*sums, bias, scales)), strict=True)


def _channels_of(graph: Subgraph, operator: OperatorRecord) -> Iterator[_Channel]:
    ifm, filter, ofm = (graph.tensors[i] for i in (*operator.inputs[:2], operator.outputs[0]))
    quantized = filter.type in ("int8", "uint8") and filter.data.size == np.prod(filter.shape)
    if not (quantized and ifm.quantization and filter.quantization and ofm.quantization):
        return
    weights = filter.data.view(filter.type).astype(np.int16)
    if filter.type == "uint8" or operator.code == "FULLY_CONNECTED":  # int8 convolutions ignore it
        weights -= filter.quantization.zero_point
    weights = np.moveaxis(weights.reshape(filter.shape), _CHANNEL_AXES[operator.code], 0)
    bias = np.zeros(len(weights), np.int64)
    if len(operator.inputs) > 2 and operator.inputs[2] >= 0:
        record = graph.tensors[operator.inputs[2]]
        if record.type not in ("int32", "int64") or not record.data.size:
            return
        bias = record.data.view(record.type)
    sums = _power_sums(weights)
    products = np.broadcast_to(filter.quantization.scales, len(weights)) * ifm.quantization.scale
    # Vela multiplies some scales in single precision, and 16-bit kernels keep only 15 bits.
    for product in (products, products.astype(np.float32).astype(np.float64)):
        fraction, exponent = np.frexp(product / ofm.quantization.scale)
        wide = np.floor(fraction * 2**31 + 0.5)
        narrow = np.minimum(np.floor(wide / 2**16 + 0.5), 32767) * 2**16
        for multiplier in (wide, narrow) if ifm.type == "int16" else (wide,):
            yield from _fingerprints(sums, bias, np.ldexp(multiplier, exponent - 31))
