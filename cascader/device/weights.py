"""Encoded weights: their exact sizes, which the planner needs for every slice, and their bytes."""

import math
from itertools import zip_longest
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from cascader.device.blocks import usual_dataflow
from cascader.device.datapath import WeightOrder, datapath_of
from cascader.device.description import Device, Npu
from cascader.device.job import Dataflow, WeightFormat
from cascader.device.memory import ALIGNMENT, BRICK
from cascader.integers import ceil_div, round_up
from cascader.operators.npu import Filter, Operation

SCALE_BYTES = 10  # per output channel: a bias, a multiplier and a shift
_SAMPLE_WEIGHTS = 4096
_SAMPLE_CHANNELS = 8
_MOST_GROWTH_IN_SRAM = 1.25

Extent = tuple[int, int]  # offset and length, in bytes


class SliceLayout(NamedTuple):
    """Where the streams of some output channels lie: one of scales, one of weights, and so on."""

    size: int
    scales: tuple[Extent, ...]
    weights: tuple[Extent, ...]


def ordering(npu: Npu, operation: Operation, dataflow: Dataflow) -> WeightOrder:
    return datapath_of(npu).ordering(npu, operation, dataflow)


def slice_layout(
    device: Device,
    filter: Filter,
    operation: Operation,
    start: int,
    stop: int,
    block_depth: int,
    dataflow: Dataflow,
) -> SliceLayout:
    """The layout of output channels `start` to `stop`."""
    order = ordering(device.npu, operation, dataflow)
    if filter.weights is None:
        per_channel = estimate_bytes_per_channel(device, filter, operation)
        sizes = (math.ceil(n * per_channel) for n in order.shares(stop - start))
        lengths = [round_up(max(size, 1), ALIGNMENT) for size in sizes]
    else:
        lengths = [len(stream) for stream in _streams(order, filter, start, stop, block_depth)]
    scales, weights, offset = [], [], 0
    for scale_length, length in zip_longest(
        order.scale_lengths(stop - start), lengths, fillvalue=0
    ):
        scales += [(offset, scale_length)] if scale_length else []
        weights.append((offset + scale_length, length))
        offset += scale_length + length
    return SliceLayout(offset, tuple(scales), tuple(weights))


def encode_slice(
    device: Device,
    filter: Filter,
    operation: Operation,
    start: int,
    stop: int,
    block_depth: int,
    dataflow: Dataflow,
) -> bytes:
    """The bytes that `slice_layout` describes. The filter must have values."""
    order = ordering(device.npu, operation, dataflow)
    streams = _streams(order, filter, start, stop, block_depth)
    pairs = zip_longest(order.encode_scales(filter, start, stop), streams, fillvalue=b"")
    return b"".join(scales + weights for scales, weights in pairs)


def estimate_bytes_per_channel(device: Device, filter: Filter, operation: Operation) -> float:
    """Encoded weight bytes of one output channel, without its scale, judged from a sample."""
    channels, height, width, depth = filter.shape
    if filter.weights is None:
        return height * width * depth * filter.assumed_ratio
    taps = height * width
    order = ordering(device.npu, operation, usual_dataflow(device.npu, operation, depth))
    estimates = _encodings(filter).estimates
    if order not in estimates:
        rows = min(channels, round_up(ceil_div(_SAMPLE_WEIGHTS, taps * depth), _SAMPLE_CHANNELS))
        chosen = (2 * np.arange(rows) + 1) * channels // (2 * rows)
        if rows < channels:  # pruning leaves channels very unlike, so take some of every density
            densities = np.count_nonzero(filter.weights.reshape(channels, -1), axis=1)
            chosen = np.sort(densities.argsort(kind="stable")[chosen])
        (stream,) = order.in_one_stream().encode(filter.weights[chosen], round_up(rows, BRICK))
        estimates[order] = len(stream) / rows
    return estimates[order]


def other_formats(device: Device, filter: Filter, operation: Operation) -> tuple[WeightFormat, ...]:
    """Those besides the standard one that the NPU could take these weights in."""
    if filter.weights is None:
        return ()
    formats, key = _encodings(filter).formats, (device.npu, operation)
    if key not in formats:
        standard = estimate_bytes_per_channel(device, filter, operation)
        formats[key] = datapath_of(device.npu).other_formats(
            device.npu, filter, operation, standard
        )
    # In SRAM, the bytes that a faster format adds are dearer than the cycles that it saves.
    most = estimate_bytes_per_channel(device, filter, operation) * _MOST_GROWTH_IN_SRAM
    return tuple(
        f for f in formats[key] if f.bytes_per_channel <= most or not device.constants_in_sram
    )


class _Encodings:
    """What has been encoded of one set of weights. It lives as long as a filter that has them."""

    def __init__(self) -> None:
        self.estimates: dict[WeightOrder, float] = {}
        self.formats: dict[tuple[Npu, Operation], tuple[WeightFormat, ...]] = {}
        self.streams: dict[tuple[WeightOrder, int, int, int], tuple[bytes, ...]] = {}


_BY_FILTER: WeakKeyDictionary[Filter, _Encodings] = WeakKeyDictionary()
_BY_CONTENT: WeakValueDictionary[bytes, _Encodings] = WeakValueDictionary()


def _encodings(filter: Filter) -> _Encodings:
    if filter not in _BY_FILTER:
        _BY_FILTER[filter] = _BY_CONTENT.setdefault(filter.weights_key, _Encodings())
    return _BY_FILTER[filter]


def _streams(
    order: WeightOrder, filter: Filter, start: int, stop: int, block_depth: int
) -> tuple[bytes, ...]:
    assert filter.weights is not None
    depth = order.depth_key(filter.shape, stop - start, block_depth)
    streams, key = _encodings(filter).streams, (order, start, stop, depth)
    if key not in streams:
        streams[key] = order.encode(filter.weights[start:stop], depth)
    return streams[key]
