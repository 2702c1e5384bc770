"""Readers of the TFLite operators that compute: a description and the output's shape for each."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from cascader.frontends.tflite.node import Node, OpaqueError, Reading, axis_of, require
from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.operators import layers
from cascader.operators.geometry import NO_PADDING, Extents, Padding, Window
from cascader.operators.layers import (
    BinaryFunction,
    Fused,
    LogicFunction,
    Quantization,
    Reduction,
    UnaryFunction,
)

_SAME = 0  # TFLite's code; the other padding is VALID
_LSTM_INPUTS = 24


def _window(node: Node, height: int, width: int) -> Window:
    options = node.options
    steps = (options["stride_h"], options["stride_w"])
    dilations = (options.get("dilation_h_factor", 1), options.get("dilation_w_factor", 1))
    require(min(height, width, *steps, *dilations) > 0, "its window or stride is not positive")
    return Window(height, width, *steps, *dilations)


def _padding(node: Node, window: Window, height: int, width: int) -> Padding:
    def along(extent: int, span: int, stride: int) -> tuple[int, int]:
        count = ceil_div(extent if node.options["padding"] == _SAME else extent - span + 1, stride)
        require(count > 0, f"a window of {span} does not fit a {height}x{width} map")
        total = max((count - 1) * stride + span - extent, 0)
        return total // 2, total - total // 2

    top, bottom = along(height, window.span_y, window.stride_y)
    left, right = along(width, window.span_x, window.stride_x)
    return Padding(top, left, bottom, right)


def _bias(node: Node, index: int, channels: int) -> Tensor | None:
    bias = node.optional(index)
    if bias is None or not bias.size:
        return None
    require(math.prod(bias.shape) == channels, f"its bias does not have {channels} entries")
    return bias


def _convolution(node: Node) -> Reading:
    ifm, weights = node.input(0, 4), node.input(1, 4)
    _, height, width, depth = ifm.shape
    first, taps_y, taps_x, last = weights.shape
    window = _window(node, taps_y, taps_x)
    padding = _padding(node, window, height, width)
    operator: layers.Operator
    if node.code == "CONV_2D":
        channels, operator = first, layers.Conv2D(window, padding, node.fused)
        fits = 0 < last <= depth and depth % last == 0 and channels % (depth // last) == 0
    else:
        channels, operator = last, layers.DepthwiseConv2D(window, padding, node.fused)
        fits = first == 1 and depth > 0 and channels % depth == 0
    require(fits, f"weights of shape {list(weights.shape)} do not suit {depth} input channels")
    return _symmetric(Reading.of(operator, ifm, weights, _bias(node, 2, channels)))


def _symmetric(reading: Reading) -> Reading:
    """A convolution as the runtimes compute it, which is without the zero point of int8 weights."""
    ifm, weights, bias = reading.operands
    assert weights
    quantization = weights.quantization
    is_skewed = weights.dtype == "int8" and quantization and any(quantization.zero_points)
    if not (quantization and is_skewed and weights.is_constant):
        return reading
    centred = Tensor(
        weights.shape,
        weights.dtype,
        is_constant=True,
        name=weights.name,
        values=weights.values,
        quantization=Quantization(
            quantization.scales, (0,) * len(quantization.scales), quantization.axis
        ),
        source=weights.source,
    )
    note = (
        "Some convolutions' int8 weights have a zero point. It is ignored, as TFLite Micro ignores "
        "it. If it was meant, quantise the weights symmetrically."
    )
    return reading._replace(operands=(ifm, centred, bias), note=note)


def _transposed_convolution(node: Node) -> Reading:
    weights, ifm = node.input(1, 4), node.input(2, 4)
    channels, taps_y, taps_x, depth = weights.shape
    require(depth == ifm.shape[3], f"its weights need {depth} input channels, not {ifm.shape[3]}")
    window = _window(node, taps_y, taps_x)
    _, rows, columns, _ = _transposed_shape(node, window)
    adapted = node.resized and node.stated_outputs[0][1:3] == (rows, columns)
    if adapted and len(stated := node.stated_inputs[2]) == 4:
        rows += (ifm.shape[1] - stated[1]) * window.stride_y
        columns += (ifm.shape[2] - stated[2]) * window.stride_x
    # The crop is the padding that the forward convolution would have had.
    padding = _padding(node, window, rows, columns)
    operator = layers.TransposeConv2D(window, padding, node.fused)
    operands = (ifm, weights, _bias(node, 3, channels))
    shape = (ifm.shape[0], rows, columns, channels)
    return _symmetric(Reading(operator, operands, (shape,), adapted))


def _transposed_shape(node: Node, window: Window) -> Extents:
    """TFLite Micro never reads this input, so the stated shape will do if it suits the window."""
    stated, is_known = node.stated_outputs[0], node.input(0).values is not None
    if not (is_known or node.resized) and len(stated) == 4:
        strides = np.array([window.stride_y, window.stride_x])
        reach = 1 if node.options["padding"] == _SAME else np.array([window.height, window.width])
        if tuple((np.array(stated[1:3]) - reach) // strides + 1) == node.input(2).shape[1:3]:
            return stated
    return node.parameter(0, "output shape", 4)


def _dense(node: Node) -> Reading:
    ifm, weights = node.input(0), node.input(1)
    require(len(weights.shape) >= 2 and ifm.shape, "its input or weights have too few axes")
    channels, depth = weights.shape[0], math.prod(weights.shape[1:])
    elements = math.prod(ifm.shape)
    fault = f"its weights take {depth} features, but its input has shape {list(ifm.shape)}"
    require(depth and elements % depth == 0, fault)
    if node.resized and ifm.shape[-1] != depth:
        # A flattened map of four times the size would otherwise pass as a batch of four.
        require(ifm.shape[1:] == node.stated_inputs[0][1:], fault)
    if node.options["weights_format"]:
        raise OpaqueError("its weights are shuffled for a CPU kernel")
    shape: Extents = (elements // depth, channels)
    if node.options["keep_num_dims"]:
        require(ifm.shape[-1] == depth, fault)
        shape = (*ifm.shape[:-1], channels)
    elif math.prod(stated := node.stated_outputs[0]) == math.prod(shape):
        shape = stated  # TFLite Micro trusts the file, and some converters rely on that
    return Reading(layers.Dense(node.fused), (ifm, weights, _bias(node, 2, channels)), (shape,))


def _batch_matmul(node: Node) -> Reading:
    a, b = node.input(0), node.input(1)
    require(min(len(a.shape), len(b.shape)) >= 2, "an operand has fewer than two axes")
    operator = layers.BatchMatMul(node.options["adj_x"], node.options["adj_y"])
    inner_a, inner_b = a.shape[-1 - operator.adjoint_a], b.shape[operator.adjoint_b - 2]
    require(inner_a == inner_b, f"it multiplies rows of {inner_a} by columns of {inner_b}")
    return Reading.of(operator, a, b)


def _pool(reduction: Reduction, node: Node) -> Reading:
    ifm = node.input(0, 4)
    _, height, width, _ = ifm.shape
    window = _window(node, node.options["filter_height"], node.options["filter_width"])
    was_global = node.stated_outputs[0][1:3] == (1, 1) and node.stated_inputs[0][1:3] != (1, 1)
    adapted = node.resized and was_global and (height, width) != node.stated_inputs[0][1:3]
    if adapted:
        window = Window(height, width)
    padding = NO_PADDING if adapted else _padding(node, window, height, width)
    operator = layers.Pool2D(reduction, window, padding, node.fused)
    return Reading.of(operator, ifm)._replace(adapted=adapted)


def _reduce(reduction: Reduction | LogicFunction, node: Node) -> Reading:
    ifm = node.input(0)
    axes = sorted({axis_of(axis, len(ifm.shape)) for axis in node.parameter(1, "axis")})
    keep = node.options.get("keep_dims", False)
    shape = tuple(1 if i in axes else n for i, n in enumerate(ifm.shape) if keep or i not in axes)
    if isinstance(reduction, LogicFunction):
        return Reading(layers.Logic(reduction, tuple(axes)), (ifm,), (shape,))
    return Reading(layers.Reduce(reduction, tuple(axes)), (ifm,), (shape,))


def _logic(function: LogicFunction, arity: int, node: Node) -> Reading:
    operands = tuple(map(node.input, range(arity)))
    if node.fused is not Fused.NONE:
        raise OpaqueError(f"the NPU fuses no {node.fused} into {node.code}")
    if node.code == "SELECT" and operands[0].shape != operands[1].shape:
        raise OpaqueError("its condition chooses whole rows; the NPU needs one for each element")
    return Reading.of(layers.Logic(function), *operands)


def _binary(function: BinaryFunction, node: Node) -> Reading:
    return Reading.of(layers.Binary(function, node.fused), node.input(0), node.input(1))


def _unary(operator: layers.Operator, node: Node) -> Reading:
    return Reading.of(operator, node.input(0))


def _leaky_relu(node: Node) -> Reading:
    return _unary(layers.Unary(UnaryFunction.LEAKY_RELU, alpha=_finite(node, "alpha")), node)


def _gelu(node: Node) -> Reading:
    function = UnaryFunction.GELU_TANH if node.options["approximate"] else UnaryFunction.GELU
    return _unary(layers.Unary(function), node)


def _softmax(node: Node) -> Reading:
    require(node.input(0).shape, "its input has no axis")
    return _unary(layers.Softmax(_finite(node, "beta")), node)


def _finite(node: Node, option: str) -> float:
    value = float(node.options[option])
    require(math.isfinite(value), f"its {option} is {value}")
    return value


def _resize(node: Node) -> Reading:
    ifm = node.input(0, 4)
    operator = layers.Resize(node.code == "RESIZE_BILINEAR", **node.options)
    size = node.parameter(1, "size", 2)
    before, now = node.stated_inputs[0][1:3], ifm.shape[1:3]
    adapted = node.resized and before != now and size == node.stated_outputs[0][1:3]
    if adapted:
        size = tuple(map(partial(_rescaled, operator.align_corners), size, before, now))
    require(len(size) == 2 and min(size) > 0, f"it resizes to {list(size)}")
    return Reading(operator, (ifm,), ((ifm.shape[0], *size, ifm.shape[3]),), adapted)


def _rescaled(align_corners: bool, size: int, before: int, now: int) -> int:
    """The size that keeps a resize's factor when its input goes from `before` to `now`."""
    if align_corners and before > 1 and size % before:
        return (size - 1) * (now - 1) // (before - 1) + 1
    return size * now // max(before, 1)


def _lstm(node: Node) -> Reading:
    ifm, recurrent = node.input(0, 3), node.input(8, 2)
    cells, outputs = recurrent.shape
    time_major = node.options["time_major"]
    batch = ifm.shape[1 if time_major else 0]
    operands = tuple(node.optional(index) for index in range(_LSTM_INPUTS))
    sizes = [cells * ifm.shape[2]] * 4 + [cells * outputs] * 4 + [cells] * 7
    sizes += [outputs * cells, outputs, batch * outputs, batch * cells] + [cells] * 4
    for index, (tensor, size) in enumerate(zip(operands[1:], sizes, strict=True), 1):
        fits = tensor is None or math.prod(tensor.shape) == size
        require(fits, f"input {index} does not have {size} elements")
    for index in (2, 3, 4, 6, 7, 13, 14, 15, 18, 19):
        node.input(index)
    clips = _finite(node, "cell_clip"), _finite(node, "proj_clip")
    return Reading.of(layers.Lstm(time_major, *clips, node.fused, node.intermediates), *operands)


def _division(node: Node) -> Reading:
    if node.fused is not Fused.NONE:
        raise OpaqueError(f"the NPU fuses no {node.fused} into DIV")
    reading = _binary(BinaryFunction.DIV, node)
    if node.input(0).dtype == "int32":
        return reading
    return reading._replace(
        inexact="the NPU divides; TFLite takes a reciprocal, and overflows on tiny quotients"
    )


def _negation(node: Node) -> Reading:
    """TFLite Micro has no integer kernel, and LiteRT's pay no heed to scales."""
    is_stored = node.input(0).dtype in ("int8", "int16")
    return _unary(layers.Unary(UnaryFunction.NEG_STORED if is_stored else UnaryFunction.NEG), node)


_PLAIN_UNARY = "QUANTIZE ABS LOGISTIC TANH HARD_SWISH EXP LOG SQRT RSQRT ELU"
_BINARY_LOGIC = "EQUAL NOT_EQUAL GREATER GREATER_EQUAL LESS LESS_EQUAL LOGICAL_AND LOGICAL_OR"
_CLAMPS = (Fused.RELU, Fused.RELU6, Fused.RELU_N1_TO_1, Fused.RELU_0_TO_1)

READERS: dict[str, Callable[[Node], Reading]] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _convolution,
    "TRANSPOSE_CONV": _transposed_convolution,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _batch_matmul,
    "MAX_POOL_2D": partial(_pool, Reduction.MAX),
    "AVERAGE_POOL_2D": partial(_pool, Reduction.MEAN),
    "MEAN": partial(_reduce, Reduction.MEAN),
    "SUM": partial(_reduce, Reduction.SUM),
    "REDUCE_MAX": partial(_reduce, Reduction.MAX),
    "REDUCE_MIN": partial(_reduce, Reduction.MIN),
    "ARG_MAX": partial(_reduce, Reduction.ARG_MAX),
    "REDUCE_ALL": partial(_reduce, LogicFunction.REDUCE_ALL),
    "REDUCE_ANY": partial(_reduce, LogicFunction.REDUCE_ANY),
    **{code: partial(_logic, LogicFunction[code], 1) for code in ("LOGICAL_NOT", "CAST")},
    **{code: partial(_logic, LogicFunction[code], 2) for code in _BINARY_LOGIC.split()},
    **dict.fromkeys(("SELECT", "SELECT_V2"), partial(_logic, LogicFunction.SELECT_V2, 3)),
    "LEAKY_RELU": _leaky_relu,
    "GELU": _gelu,
    "DIV": _division,
    "NEG": _negation,
    "SOFTMAX": _softmax,
    "RESIZE_BILINEAR": _resize,
    "RESIZE_NEAREST_NEIGHBOR": _resize,
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _lstm,
    **{
        code: partial(_binary, BinaryFunction[code])
        for code in ("ADD", "SUB", "MUL", "MINIMUM", "MAXIMUM", "SQUARED_DIFFERENCE", "PRELU")
    },
    **{code: partial(_unary, layers.Unary(UnaryFunction[code])) for code in _PLAIN_UNARY.split()},
    **{f.name: partial(_unary, layers.Unary(UnaryFunction.QUANTIZE, f)) for f in _CLAMPS},
}
