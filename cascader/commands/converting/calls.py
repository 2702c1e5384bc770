"""The call of a builder that stands for each kind of layer."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from cascader.builders.windows import padding_of
from cascader.commands.converting.script import (
    Code,
    Script,
    Unsupported,
    call,
    comment,
    quantization,
    real,
)
from cascader.errors import InputError
from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import quantization_of
from cascader.operators import layers
from cascader.operators.geometry import NO_PADDING, Padding, Window
from cascader.operators.layers import BinaryFunction, Fused, Reduction, UnaryFunction

_BUILT = (BinaryFunction.ADD, BinaryFunction.SUB, BinaryFunction.MUL)


class LayerWriter(Script):
    def write(self, network: Network) -> str:
        for tensor in network.inputs:
            name = self.fresh("input")
            arguments = [tuple(tensor.shape), tensor.dtype]
            self.assign(name, "te.placeholder", arguments, {"name": tensor.name or str(name)})
            self.lines.append(call("net.input", [name], quantization(tensor)))
            self.names[tensor] = name
        for number, layer in enumerate(network.layers):
            self.lines += ["", f"# {comment(layer.name)}"]
            try:
                self._layer(layer)
            except Unsupported as reason:
                raise InputError(
                    f"Cannot convert layer {number} ({layer.op}): {reason}. "
                    "The .tflite file itself can still be planned."
                ) from None
        outputs = ", ".join(self.read(tensor) for tensor in network.outputs)
        ending = ["", "inputs, constants = net.inputs, net.constants", f"outputs = [{outputs}]", ""]
        return "\n".join([*self.lines, *ending])

    def _layer(self, layer: Layer) -> None:
        tensors = [tensor for tensor in (*layer.inputs, *layer.outputs) if tensor]
        _require(not layer.has_effects, "a TE graph keeps no variables")
        if layer.op not in ("quantize", "dequantize"):
            is_integer = all("int" in tensor.dtype for tensor in tensors)
            _require(is_integer or isinstance(layer.operator, layers.Opaque), _NEEDS_INTEGERS)
        operator = layer.operator
        _require(getattr(operator, "fused", None) is not Fused.TANH, "no builder fuses a tanh")
        if isinstance(operator, layers.Split):
            self._split(layer, operator)
        elif not (self._weighted(layer) or self._arithmetic(layer) or self._movement(layer)):
            raise Unsupported("there is no builder for it")

    def _weighted(self, layer: Layer) -> bool:
        operator, keywords = layer.operator, dict[str, Any]()
        if not isinstance(operator, layers.Convolution | layers.Dense):
            return False
        (x, weights, bias, *_), result = (*layer.inputs, None), layer.outputs[0]
        assert x is not None
        if weights is None or weights.values is None or (bias and bias.values is None):
            raise Unsupported("its weights are not constant")
        _require(x.dtype == result.dtype, f"it takes {x.dtype} to {result.dtype}")
        source, channels = self.read(x), result.shape[-1]
        if isinstance(operator, layers.Dense):
            source, keywords = self._rows(x, weights.shape[-1], result)
        else:
            is_transposed = isinstance(operator, layers.TransposeConv2D)
            size = (result if is_transposed else x).shape[1:3]
            keywords = _window(operator.window, operator.padding, size)
        arguments = [channels]
        if isinstance(operator, layers.DepthwiseConv2D):
            arguments, keywords["multiplier"] = [], channels // x.shape[-1]
        elif isinstance(operator, layers.Conv2D):
            keywords["groups"] = x.shape[-1] // weights.shape[-1]
        keywords = {k: v for k, v in keywords.items() if v != 1 or k in ("kernel", "keep_dims")}
        if isinstance(operator, layers.TransposeConv2D):
            keywords.setdefault("stride", 1)
        keywords |= _result(layer)
        scaling = quantization_of(weights)
        if len(scaling.scales) == 1:
            keywords["weight_scale"] = real(scaling.scale)
        if scaling.zero_point or weights.dtype == "uint8":
            keywords["weight_zero_point"] = scaling.zero_point
        name = self.build(layer, layer.op, source, *arguments, **keywords)
        self.arrays[f"{name}.weights"] = weights.values.reshape(weights.shape)
        offsets = bias.values if bias else None
        self.arrays[f"{name}.bias"] = np.zeros(channels, np.int32) if offsets is None else offsets
        if len(scaling.scales) > 1:
            self.arrays[f"{name}.weight_scales"] = np.array(scaling.scales, np.float32)
        return True

    def _rows(self, x: Tensor, depth: int, result: Tensor) -> tuple[Code, dict[str, Any]]:
        """A dense layer's input, in a shape from which the builder gets the result's."""
        if len(result.shape) == 2 and x.shape[0] == result.shape[0]:
            return self.read(x), {}
        source = self.shaped(self.read(x), x.shape, (*result.shape[:-1], depth))
        return source, {"keep_dims": True}

    def _arithmetic(self, layer: Layer) -> bool:
        x, result = layer.inputs[0] if layer.inputs else None, layer.outputs[0]
        operands = [self.read(tensor) for tensor in layer.inputs if tensor]
        match layer.operator:
            case _ if x is None:
                return False
            case layers.Pool2D(_, window, padding):
                is_global = (window.height, window.width) == x.shape[1:3] and not any(padding)
                keywords = {} if is_global else _window(window, padding, x.shape[1:3], is_pool=True)
                self.build(layer, layer.op, *operands, **keywords, **_activation(layer))
            case layers.Binary(function) if (
                function in _BUILT and x.dtype == result.dtype != "int32"
            ):
                self.build(layer, layer.op, *operands, **_result(layer))
                return True
            case layers.Binary(BinaryFunction.MINIMUM | BinaryFunction.MAXIMUM, Fused.NONE):
                self.topi(layer, layer.op, operands)
            case layers.Reduce(Reduction.MEAN, axes) if x.dtype == result.dtype:
                keeps = len(x.shape) == len(result.shape)
                self.build(layer, "mean", *operands, axes=axes, keep_dims=keeps, **_result(layer))
                return True
            case layers.Reduce(Reduction.MAX | Reduction.MIN as reduction, axes):
                keeps = len(x.shape) == len(result.shape)
                self.topi(layer, reduction.value, operands, axis=axes, keepdims=keeps)
            case layers.Unary(UnaryFunction.QUANTIZE):
                self.build(layer, "quantize", *operands, dtype=result.dtype, **_result(layer))
                return True
            case layers.Unary(UnaryFunction.NEG_STORED):
                return False
            case layers.Unary(function, _, alpha) if x.element_bytes == result.element_bytes == 1:
                slope = {"alpha": real(alpha)} if function is UnaryFunction.LEAKY_RELU else {}
                self.build(
                    layer, "activation", *operands, function.value, **slope, **_result(layer)
                )
                return True
            case layers.Softmax(beta) if x.element_bytes == 1 and x.dtype == result.dtype:
                self.build(
                    layer, "softmax", *operands, **({} if beta == 1 else {"beta": real(beta)})
                )
                return True
            case layers.Opaque() if layer.op == "dequantize" and "int" in x.dtype:
                self.build(layer, "dequantize", *operands)
                return True
            case _:
                return False
        self.keep_quantization(x, result)
        return True

    def _movement(self, layer: Layer) -> bool:
        pieces, result = [tensor for tensor in layer.inputs if tensor], layer.outputs[0]
        operands, shape = [self.read(tensor) for tensor in pieces], tuple(result.shape)
        match layer.operator:
            case layers.Reshape():
                self.build(layer, "reshape", operands[0], shape)
            case layers.Slice(begin, size, step):
                steps = {} if set(step) == {1} else {"step": step}
                name = self.build(layer, "slice", operands[0], begin, size, **steps)
                self.names[result] = self.shaped(name, size, shape)
            case layers.Transpose(axes, None):
                self.build(layer, "transpose", operands[0], axes)
            case layers.Pad(widths, value, None):
                self.build(layer, "pad", operands[0], widths, *([] if value is None else [value]))
            case layers.Resize(bilinear, corners, centres):
                modes = {
                    "bilinear": bilinear,
                    "align_corners": corners,
                    "half_pixel_centers": centres,
                }
                self.build(
                    layer, "resize", operands[0], shape[1:3], **{k: True for k in modes if modes[k]}
                )
            case layers.Concatenate(axis):
                lone = (*shape[:axis], 1, *shape[axis + 1 :])
                if result.dtype == "int16":  # which the runtimes copy, whatever its scale
                    operands = [self._relabelled(piece, result) for piece in pieces]
                stacked = [
                    name if len(piece.shape) == len(shape) else self.shaped(name, piece.shape, lone)
                    for name, piece in zip(operands, pieces, strict=True)
                ]
                self.build(layer, "concatenate", stacked, axis, **_result(layer))
                return True
            case _:
                return False
        self.keep_quantization(pieces[0], result)
        return True

    def _relabelled(self, x: Tensor, like: Tensor) -> Code:
        """The stored values of `x` under another's quantisation, which its other readers keep."""
        if quantization_of(x) == quantization_of(like):
            return self.read(x)
        name = self.fresh("reshape")
        self.assign(name, "net.reshape", [self.read(x), str(name), tuple(x.shape)])
        self.lines.append(call("net.quantized", [name], quantization(like)))
        return name

    def _split(self, layer: Layer, operator: layers.Split) -> None:
        x, axis = layer.inputs[0], operator.axis
        assert x is not None
        starts = accumulate(operator.sizes, initial=0)
        for result, start, count in zip(layer.outputs, starts, operator.sizes, strict=False):
            begin = tuple(start * (place == axis) for place in range(len(x.shape)))
            size = (*x.shape[:axis], count, *x.shape[axis + 1 :])
            name = self.fresh("slice")
            self.assign(name, "net.slice", [self.read(x), str(name), begin, size])
            self.names[result] = self.shaped(name, size, result.shape)


_NEEDS_INTEGERS = "it is not quantised to integers"


def _require(condition: bool, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _window(
    window: Window, padding: Padding, size: Sequence[int], is_pool: bool = False
) -> dict[str, Any]:
    """Padding goes by its name where it has one, so that it suits another input shape too."""

    def both(first: int, second: int) -> int | tuple[int, int]:
        return first if first == second else (first, second)

    keywords: dict[str, Any] = {
        "kernel": both(window.height, window.width),
        "stride": both(window.stride_y, window.stride_x),
    }
    if not is_pool:
        keywords["dilation"] = both(window.dilation_y, window.dilation_x)
    names = {padding_of("same", window, size): "same"}
    if is_pool or NO_PADDING not in names:
        names[NO_PADDING] = "valid"
    _require(min(padding) >= 0, "its result is larger than its windows reach")
    if names.get(padding) != ("valid" if is_pool else "same"):
        keywords["padding"] = names.get(padding, tuple(padding))
    return keywords


def _result(layer: Layer) -> dict[str, Any]:
    return _activation(layer) | quantization(layer.outputs[0])


def _activation(layer: Layer) -> dict[str, Any]:
    fused = getattr(layer.operator, "fused", Fused.NONE)
    return {} if fused is Fused.NONE else {"activation": fused.value}
