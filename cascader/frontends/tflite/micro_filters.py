"""Makes LiteRT compute convolutions and dense layers as TFLite Micro does.

LiteRT's quantised FULLY_CONNECTED rounds once, where TFLite Micro, the NPU and LiteRT's own
CONV_2D round twice; and beside a 64-bit bias they keep only 15 bits of the multiplier. Dense layers
are therefore handed to LiteRT as 1x1 convolutions. It also refuses a convolution that has no bias,
or int8 weights with a zero point, which TFLite Micro ignores.
"""

import copy
import math
from typing import Any

from cascader.frontends.tflite.editing import EditableModel


class FilterRewriter:
    def __init__(self, edited: EditableModel) -> None:
        self._edited, self._schema, self._graph = edited, edited.schema, edited.graph

    def rewrite(self) -> None:
        operators = []
        for operator in self._graph.operators:
            if self._has_filter(operator, "FULLY_CONNECTED") and self._is_centred(operator):
                operators += self._as_convolution(operator)
                continue
            for name, axis in (("CONV_2D", 0), ("DEPTHWISE_CONV_2D", -1)):
                if self._has_filter(operator, name):
                    self._complete(operator, axis)
            operators.append(operator)
        self._graph.operators = operators

    def _has_filter(self, operator: Any, name: str) -> bool:
        """Whether it is that operator, and quantised."""
        if not self._edited.is_operator(operator, name):
            return False
        tensors = [self._graph.tensors[i] for i in (*operator.inputs[:2], operator.outputs[0])]
        types = self._schema.TensorType
        scaled = all(t.quantization and t.quantization.scale is not None for t in tensors)
        known = [[types.INT8] * 3, [types.UINT8] * 3, [types.INT16, types.INT8, types.INT16]]
        return scaled and [t.type for t in tensors] in known

    def _is_centred(self, operator: Any) -> bool:
        """Whether a convolution would read its weights rightly."""
        weights = self._graph.tensors[operator.inputs[1]]
        points = weights.quantization.zeroPoint
        return weights.type == self._schema.TensorType.UINT8 or points is None or not points.any()

    def _complete(self, conv: Any, channel_axis: int) -> None:
        tensors = self._graph.tensors
        source, weights, bias = (*map(int, conv.inputs), -1)[:3]
        if not self._is_centred(conv):
            weights = self._edited.add_tensor(copy.deepcopy(tensors[weights]))
            tensors[weights].quantization.zeroPoint[:] = 0
        if bias < 0:
            bias = self._zero_bias(source, weights, tensors[weights].shape[channel_axis])
        conv.inputs = [source, weights, bias]

    def _as_convolution(self, dense: Any) -> list[Any]:
        """RESHAPE, CONV_2D and RESHAPE."""
        schema, tensors = self._schema, self._graph.tensors
        source, weights, bias = (*map(int, dense.inputs), -1)[:3]
        result = int(dense.outputs[0])
        features, depth = map(int, tensors[weights].shape)
        rows = math.prod(tensors[result].shape) // features
        ifm, ofm = (
            self._like(source, [1, 1, rows, depth]),
            self._like(result, [1, 1, rows, features]),
        )
        filter = self._like(weights, [features, 1, 1, depth])
        options = schema.Conv2DOptionsT()
        options.strideW = options.strideH = 1
        if dense.builtinOptions:
            options.fusedActivationFunction = dense.builtinOptions.fusedActivationFunction
        bias = bias if bias >= 0 else self._zero_bias(source, weights, features)
        conv = self._edited.new_operator("CONV_2D", [ifm, filter, bias], ofm)
        conv.builtinOptionsType, conv.builtinOptions = schema.BuiltinOptions.Conv2DOptions, options
        return [
            self._reshape(source, ifm, [1, 1, -1, depth]),
            self._reshape(weights, filter, [features, 1, 1, depth]),
            conv,
            self._reshape(ofm, result, [-1, *tensors[result].shape[1:]]),
        ]

    def _like(self, index: int, shape: list[int]) -> int:
        tensor = copy.copy(self._graph.tensors[index])
        tensor.shape, tensor.shapeSignature, tensor.buffer = shape, None, 0
        tensor.isVariable = False
        return self._edited.add_tensor(tensor)

    def _zero_bias(self, source: int, weights: int, channels: int) -> int:
        """CONV_2D insists on a bias."""
        tensors = self._graph.tensors
        wide = tensors[source].type == self._schema.TensorType.INT16
        index = self._edited.add_constant([0] * channels, 64 if wide else 32)
        quantization = copy.copy(tensors[weights].quantization)
        quantization.scale = quantization.scale * tensors[source].quantization.scale
        quantization.zeroPoint = quantization.zeroPoint * 0
        quantization.quantizedDimension = 0
        tensors[index].quantization = quantization
        return index

    def _reshape(self, source: int, result: int, shape: list[int]) -> Any:
        inputs = [source, self._edited.add_constant(shape)]
        return self._edited.new_operator("RESHAPE", inputs, result)
