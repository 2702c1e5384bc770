"""Undoes what TOSA's strictness makes of convolutions, pools and products."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.legalize.rules.windows import WindowAxis, axes_of
from cascader.operators.geometry import NO_PADDING, Padding
from cascader.operators.layers import (
    BatchMatMul,
    Conv2D,
    Convolution,
    DepthwiseConv2D,
    Pad,
    Pool2D,
    Slice,
    Transpose,
    TransposeConv2D,
)


def simplify_operands(layers: Sequence[Layer]) -> list[Layer]:
    producers = {tensor: layer for layer in layers for tensor in layer.outputs}
    unsliced = (_unsliced(layer, producers) for layer in layers)
    return [new for layer in unsliced for new in _padded_first(layer) or _by_rows(layer) or [layer]]


def _unsliced(layer: Layer, producers: Mapping[Tensor, Layer]) -> Layer:
    """TOSA's windows must end at the edge, so a slice first drops what no stride reaches."""
    operator = layer.operator
    if not isinstance(operator, Conv2D | DepthwiseConv2D | Pool2D):
        return layer
    part = layer.inputs[0]
    before = producers.get(part) if part else None
    if not (part and before and isinstance(before.operator, Slice) and (whole := before.inputs[0])):
        return layer
    window, padding, result = operator.window, operator.padding, layer.outputs[0]
    batch, rows, columns, depth = (m > n for m, n in zip(whole.shape, part.shape, strict=True))
    is_idle = (
        before.operator == Slice((0,) * 4, part.shape, (1,) * 4)
        and not (batch or depth or (rows and padding.bottom) or (columns and padding.right))
        and window.slid(whole.shape, padding, result.shape[3]) == result.shape
    )
    return replace(layer, inputs=(whole, *layer.inputs[1:])) if is_idle else layer


def _padded_first(layer: Layer) -> list[Layer] | None:
    """The NPU computes no output from padding alone, so there the input itself is padded."""
    operator, source = layer.operator, layer.inputs[0] if layer.inputs else None
    if not (isinstance(operator, Convolution) and operator.rescale and source):
        return None
    window, padding = operator.window, operator.padding
    if isinstance(operator, TransposeConv2D):  # whose padding crops, and if negative adds
        strides = (window.stride_y, window.stride_x) * 2
        added = Padding(*(ceil_div(max(-n, 0), s) for n, s in zip(padding, strides, strict=True)))
        left = Padding(*(n + more * s for n, more, s in zip(padding, added, strides, strict=True)))
    else:
        sizes = source.shape[1:3], layer.outputs[0].shape[1:3]
        is_reached = all(map(_reaches, axes_of(window, padding), *sizes))
        added, left = NO_PADDING if is_reached else padding, NO_PADDING
    if not any(added):
        return None
    widths = (0, 0), (added.top, added.bottom), (added.left, added.right), (0, 0)
    pad = Pad(widths, operator.rescale.input_zero_point)
    padded = Tensor(pad.result_shape(source.shape), source.dtype, name=f"{layer.name}/padded")
    return [
        Layer(padded.name, pad.op_name, pad, (source,), (padded,)),
        replace(
            layer, operator=replace(operator, padding=left), inputs=(padded, *layer.inputs[1:])
        ),
    ]


def _reaches(axis: WindowAxis, inputs: int, outputs: int) -> bool:
    """Whether every window surely has a tap inside the input."""
    last_start = (outputs - 1) * axis.stride - axis.before
    may_straddle = axis.taps > 1 and axis.dilation > inputs
    return axis.before < axis.span and last_start < inputs and not may_straddle


def _by_rows(layer: Layer) -> list[Layer] | None:
    """The NPU multiplies rows by rows. As a layer, that transpose can cancel the model's own."""
    operator = layer.operator
    if not isinstance(operator, BatchMatMul) or not (b := layer.inputs[1]) or b.is_constant:
        return None
    swap = Transpose((0, 2, 1))
    rows = Tensor(swap.result_shape(b.shape), b.dtype, name=f"{layer.name}/rows")
    return [
        Layer(rows.name, swap.op_name, swap, (b,), (rows,)),
        replace(layer, operator=replace(operator, adjoint_b=True), inputs=(layer.inputs[0], rows)),
    ]
