"""Readers of TOSA's convolutions, pools, products, reductions and resizing."""

from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.frontends.tflite.node import OpaqueError, require
from cascader.frontends.tosa import schema
from cascader.frontends.tosa.composites import Conv3D
from cascader.frontends.tosa.node import INTEGERS, NARROW, Meaning, TosaNode, TosaReader
from cascader.graph.tensor import Tensor
from cascader.operators import layers
from cascader.operators.geometry import Padding, Window
from cascader.operators.layers import AS_IS, LogicFunction, Reduction, Rescale, SampleGrid
from cascader.operators.npu import UNIT, Scale

_SUMS = {"int8": "int32", "int16": "int64"}  # int64 holds TOSA's int48


def _padding(node: TosaNode, name: str = "pad", least: int | None = 0) -> Padding:
    top, bottom, left, right = node.listed(name, 4, least)
    return Padding(top, left, bottom, right)


def _weighted(node: TosaNode, rank: int = 4) -> tuple[Tensor, Tensor, Tensor, Rescale]:
    source = node.input(0, *NARROW, rank=rank)
    weights, bias = node.input(1, "int8", rank=rank), node.input(2, _SUMS[source.dtype], rank=1)
    if weights.values is not None and (zero_point := node.zero_point(4, "int8")):
        weights = _like(weights, weights.values.astype(np.int16) - zero_point)
    return source, weights, bias, Rescale(input_zero_point=node.zero_point(3, source.dtype))


def _like(constant: Tensor, values: NDArray[Any]) -> Tensor:
    return Tensor(values.shape, values.dtype.name, True, name=constant.name, values=values)


def _convolution(node: TosaNode) -> Meaning:
    source, weights, bias, rescale = _weighted(node)
    kind: type[layers.Convolution] = layers.Conv2D
    (_, height, width, inputs), ohwi = weights.shape, tuple(weights.shape)
    if node.code == "DEPTHWISE_CONV2D":
        height, width, inputs, multiplier = weights.shape
        kind, ohwi = layers.DepthwiseConv2D, (1, height, width, inputs * multiplier)
        weights = (
            weights if weights.values is None else _like(weights, weights.values.reshape(ohwi))
        )
    require(inputs == source.shape[3], f"its weights take {inputs} channels")
    steps = (*node.listed("stride", 2, 1), *node.listed("dilation", 2, 1))
    operator = kind(Window(height, width, *steps), _padding(node), rescale=rescale)
    if weights.values is None:
        operator = replace(operator, weight_zero_point=node.zero_point(4, "int8"))
    shape = operator.result_shape(source.shape, ohwi)
    return Meaning(operator, (source, weights, bias), shape, bias.dtype)


def _convolution_3d(node: TosaNode) -> Meaning:
    source, weights, bias, rescale = _weighted(node, 5)
    (depth, taps, *size, inputs), (batch, planes, *image) = weights.shape, source.shape
    require(inputs == source.shape[4], f"its weights take {inputs} channels")
    (stride, *strides), (gap, *gaps) = node.listed("stride", 3, 1), node.listed("dilation", 3, 1)
    front, back, top, bottom, left, right = node.listed("pad", 6, 0)
    padding = Padding(top, left, bottom, right)
    planar = layers.Conv2D(Window(*size, *strides, *gaps), padding, rescale=rescale)
    spare = planes + front + back - (taps - 1) * gap - 1
    require(spare >= 0, "its window is deeper than its input")
    node.constant(1, "weights")
    assert weights.values is not None
    weights = _like(weights, np.moveaxis(weights.values, 1, 3).reshape(depth, *size, -1))
    shape = (batch, *planar.result_shape((spare // stride + 1, *image), weights.shape))
    operator = Conv3D(planar, taps, stride, gap, (front, back))
    return Meaning(operator, (source, weights, bias), shape, bias.dtype)


def _transposed_convolution(node: TosaNode) -> Meaning:
    source, weights, bias, rescale = _weighted(node)
    depth, height, width, inputs = weights.shape
    require(inputs == source.shape[3], f"its weights take {inputs} channels")
    window = Window(height, width, *node.listed("stride", 2, 1))
    added = _padding(node, "out_pad", None)
    require(-min(added[::2]) < height and -min(added[1::2]) < width, "it crops a whole kernel")
    rows = (source.shape[1] - 1) * window.stride_y + added.top + added.bottom + height
    columns = (source.shape[2] - 1) * window.stride_x + added.left + added.right + width
    operator = layers.TransposeConv2D(window, Padding(*(-n for n in added)), rescale=rescale)
    shape = (source.shape[0], rows, columns, depth)
    return Meaning(operator, (source, weights, bias), shape, bias.dtype)


def _pool(node: TosaNode) -> Meaning:
    source, padding = node.input(0, *NARROW, rank=4), _padding(node)
    window = Window(*node.listed("kernel", 2, 1), *node.listed("stride", 2, 1))
    inside = max(padding[::2]) < window.height and max(padding[1::2]) < window.width
    require(inside, "a window lies wholly in the padding")
    is_max = node.code == "MAX_POOL2D"
    pool = layers.Pool2D(Reduction.MAX if is_max else Reduction.MEAN, window, padding)
    shape = pool.result_shape(source.shape)
    if is_max:
        return Meaning(pool, (source,), shape, source.dtype)
    rescale = Rescale(
        () if any(padding) else (_reciprocal(window.height * window.width),),
        input_zero_point=node.zero_point(1, source.dtype),
        output_zero_point=node.zero_point(2, source.dtype),
    )
    return Meaning(replace(pool, rescale=rescale), (source,), shape, source.dtype)


def _reciprocal(count: int) -> Scale:
    """TOSA's. Like the NPU's own, it is a shade too large, which sends halves away from zero."""
    bits = (count - 1).bit_length()
    return Scale((((1 << 30) + 1) << bits) // count, 30 + bits) if bits else UNIT


def _matmul(node: TosaNode) -> Meaning:
    a = node.input(0, *NARROW, rank=3)
    b = node.input(1, a.dtype, rank=3)
    fits = a.shape[::2] == b.shape[:2]
    require(fits, f"{list(a.shape)} and {list(b.shape)} have no product")
    rescale = Rescale(input_zero_point=node.zero_point(2, a.dtype))
    operator = layers.BatchMatMul(rescale=rescale, second_zero_point=node.zero_point(3, a.dtype))
    return Meaning(operator, (a, b), (*a.shape[:2], b.shape[2]), _SUMS[a.dtype])


def _reduction(node: TosaNode) -> Meaning:
    is_logic = node.code in ("REDUCE_ALL", "REDUCE_ANY")
    source = node.input(0, *(("bool",) if is_logic else INTEGERS))
    axis = node.axis(source)
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    shape, axes = (*before, 1, *after), (axis,)
    if is_logic:
        return Meaning(layers.Logic(LogicFunction[node.code], axes), (source,), shape, "bool")
    if node.code == "REDUCE_SUM":
        return Meaning(layers.Reduce(Reduction.SUM, axes, AS_IS), (source,), shape, "int32")
    if node.code == "ARGMAX":
        return Meaning(layers.Reduce(Reduction.ARG_MAX, axes), (source,), before + after, "int32")
    extreme = layers.Reduce(Reduction[node.code.removeprefix("REDUCE_")], axes)
    return Meaning(extreme, (source,), shape, source.dtype)


def _resize(node: TosaNode) -> Meaning:
    source, mode = node.input(0, *NARROW, rank=4), node.attributes["mode"]
    require(mode in (schema.NEAREST, schema.BILINEAR), f"its mode is {mode}")
    scale = node.numbers(1, "scale", 4, "int64")
    offset, border = node.numbers(2, "offset", 2, "int64"), node.numbers(3, "border", 2, "int64")
    require(min(scale) > 0, f"its scale is {list(scale)}")
    if max(map(abs, (*scale, *offset, *border, *node.output.shape[1:3]))) > 1 << 16:
        raise OpaqueError(f"its scale, offset and size are at most {1 << 16}")
    y, x = map(SampleGrid, scale[::2], scale[1::2], offset)
    rows, columns = (
        ((extent - 1) * axis.parts - axis.first + extra) // axis.step + 1
        for axis, extent, extra in zip((y, x), source.shape[1:3], border, strict=True)
    )
    bilinear = mode == schema.BILINEAR
    shape = (source.shape[0], rows, columns, source.shape[3])
    dtype = _SUMS[source.dtype] if bilinear else source.dtype
    operator = layers.Resize(bilinear, grids=(y, x), rescale=AS_IS if bilinear else None)
    return Meaning(operator, (source,), shape, dtype)


READERS: dict[str, TosaReader] = {
    "CONV2D": _convolution,
    "DEPTHWISE_CONV2D": _convolution,
    "CONV3D": _convolution_3d,
    "TRANSPOSE_CONV2D": _transposed_convolution,
    "AVG_POOL2D": _pool,
    "MAX_POOL2D": _pool,
    "MATMUL": _matmul,
    "RESIZE": _resize,
    **{f"REDUCE_{name}": _reduction for name in ("SUM", "MAX", "MIN", "ALL", "ANY")},
    "ARGMAX": _reduction,
}
