"""The cycles of the MAC array, the weight decoder and the output unit, with memory left out."""

from functools import lru_cache
from typing import NamedTuple

from cascader.device.datapath import DOT_PRODUCT, SUBKERNEL, datapath_of
from cascader.device.description import Npu
from cascader.device.job import Dataflow
from cascader.integers import round_up
from cascader.operators.geometry import Shape, Window
from cascader.operators.npu import (
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    WEIGHTED,
    Activation,
    Kind,
    Operation,
    Traversal,
)

DEPTH_FIRST_BYTES = 32  # of one pixel's channels, that a convolution takes together
_DIVISION_CYCLES = 33.0


class ChannelWork(NamedTuple):
    """What one output channel costs."""

    mac_cycles: float  # for each micro-block of height and width
    decode_cycles: float  # for each block of height and width
    output_cycles: float  # for each element
    micro: Shape
    channel_granule: int
    lays_rows_flat: bool = False


@lru_cache(maxsize=4096)
def work_of(
    npu: Npu, operation: Operation, ifm_depth: int, dataflow: Dataflow, micro: Shape
) -> ChannelWork:
    kind, size = operation.kind, ELEMENT_BYTES[operation.ifm_dtype]
    output_cycles = _output_cycles(npu, operation)
    if kind in ELEMENTWISE or kind is Kind.RESIZE:
        return ChannelWork(0, 0, output_cycles, micro, micro.depth * npu.cores)
    pieces, sparse = _subkernel_taps(operation.window), dataflow.sparse
    slots, granule, flat = datapath_of(npu).array_use(operation, pieces, ifm_depth, micro, sparse)
    if kind in READS_ALL_CHANNELS and dataflow.traversal is Traversal.DEPTH_FIRST:
        slots = sum(pieces) * round_up(ifm_depth, DEPTH_FIRST_BYTES // size * (1 + sparse))
    slots //= 1 + sparse  # the array skips the zeros of sparse weights
    # Without a sum over channels, one of the eight multipliers of each MAC unit has work.
    lanes = slots if kind in READS_ALL_CHANNELS else slots * DOT_PRODUCT
    mac_cycles = lanes * size * micro.height * micro.width / npu.macs_per_cycle
    # As in Vela, a depthwise's few weights take as long to load as a convolution's full set.
    rate = (
        npu.timing.fast_weights_per_cycle if dataflow.fast_weights else npu.timing.weights_per_cycle
    )
    decode_cycles = lanes / rate if kind in WEIGHTED else 0
    if kind is Kind.MATMUL:  # whose weights are plain, like those of the fast decoder
        decode_cycles = lanes * size / npu.timing.fast_weights_per_cycle
    return ChannelWork(mac_cycles, decode_cycles, output_cycles, micro, granule * npu.cores, flat)


def _subkernel_taps(window: Window) -> list[int]:
    rows, columns = SUBKERNEL // window.dilation_y or 1, SUBKERNEL // window.dilation_x or 1
    return [
        min(rows, window.height - top) * min(columns, window.width - left)
        for top in range(0, window.height, rows)
        for left in range(0, window.width, columns)
    ]


def _output_cycles(npu: Npu, operation: Operation) -> float:
    rates, kind = npu.timing.output_cycles, operation.kind
    if kind is Kind.DIV:
        cycles = _DIVISION_CYCLES
    elif operation.resampling:
        _, *ratios = operation.resampling
        # The widest output units outrun a resize, unless it makes several pixels of each.
        is_slow = min(round(n / d) for n, d in ratios) < npu.macs_per_cycle // 512
        cycles = rates.table * (2 if is_slow or ELEMENT_BYTES[operation.ifm_dtype] > 1 else 1)
    elif kind in ELEMENTWISE and operation.ifm_dtype == "int32":
        cycles = rates.unary_int32 if operation.ifm2_dtype is None else rates.binary_int32
    elif kind is Kind.MUL:
        cycles = rates.wide_product if operation.ofm_dtype == "int32" else rates.multiply
    elif kind in (Kind.ADD, Kind.SUB):
        cycles = rates.add
    elif kind is Kind.MAX_POOL:
        cycles = rates.maximum
    else:
        cycles = rates.wide_rescale if operation.accumulator_bits > 32 else rates.rescale
    order = operation.transpose.axes
    if order.index(1) < order.index(0) or operation.reverse == 1:  # columns leave at half the rate
        cycles = max(cycles, 2 * rates.table)
    return cycles if operation.activation is Activation.NONE else max(cycles, rates.table)
