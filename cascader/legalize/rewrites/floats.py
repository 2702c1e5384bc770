"""Models that compute in floating point: saying so, and answering what int8 would take."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.operators import layers
from cascader.operators.layers import Quantization, UnaryFunction

_WEIGHTED = (layers.Convolution, layers.Dense, layers.Lstm, layers.BatchMatMul)

# Without calibration data the ranges are unknown. They do not change memory or cycles.
_NOMINAL = Quantization((1 / 16,), (0,))
_PROBABILITY = Quantization((1 / 256,), (-128,))
_FIXED_RANGES = {
    UnaryFunction.LOGISTIC: _PROBABILITY,
    UnaryFunction.TANH: Quantization((1 / 128,), (0,)),
}
_LSTM_BIASES = (12, 13, 14, 15, 17)
_LSTM_CELL = 19

_ASSUMED = (
    "Planned as if quantised to int8 (--assume-int8): sizes and cycles are those to expect, but "
    "the scales are nominal, so the plan does not compute the model's results."
)


def float_notes(all_layers: Sequence[Layer]) -> tuple[str, ...]:
    """A warning if floating point keeps the model's real work from the NPU."""
    work = [layer for layer in all_layers if isinstance(layer.operator, _WEIGHTED)]
    floating = [layer for layer in work or all_layers if any(map(_is_float, layer.outputs))]
    if not floating or (not work and len(floating) < len(all_layers)):
        return ()
    weights = [t for layer in floating for t in layer.inputs[1:2] if t and t.is_constant]
    kind = "in floating point"
    if not all(map(_is_float, weights)):
        kind = "hybrid (integer weights, floating-point feature maps)"
    elif len(floating) < len(work):
        kind = "partly in floating point"
    return (
        f"The NPU needs integer quantisation, and this model is {kind}: those layers are planned "
        "on the CPU. --assume-int8 shows what it would take once quantised.",
    )


def assume_int8(network: Network) -> Network:
    """`network` as a converter would quantise it, inputs and outputs included."""
    tensors = [t for layer in network.layers for t in (*layer.inputs, *layer.outputs) if t]
    if not any(map(_is_float, tensors)):
        return network
    for tensor in filter(_is_float, network.inputs):
        _retype(tensor, "int8", _NOMINAL)
    quantized = tuple(map(_quantized_layer, network.layers))
    return replace(network, layers=quantized, notes=(_ASSUMED, *network.notes))


def _is_float(tensor: Tensor) -> bool:
    return "float" in tensor.dtype


def _retype(tensor: Tensor, dtype: str, quantization: Quantization) -> None:
    tensor.dtype, tensor.quantization = dtype, quantization


def _quantized_layer(layer: Layer) -> Layer:
    operands = [tensor for tensor in layer.inputs if tensor]
    for index, tensor in enumerate(layer.inputs):
        if tensor and _is_float(tensor) and not tensor.is_constant:
            is_cell = isinstance(layer.operator, layers.Lstm) and index == _LSTM_CELL
            _retype(
                tensor,
                *(("int16", Quantization((2**-11,), (0,))) if is_cell else ("int8", _NOMINAL)),
            )
    if layer.op in ("quantize", "dequantize") and operands[0].dtype == "int8":
        (result,) = layer.outputs
        if _is_float(result) or result.dtype == "int8":
            _retype(result, "int8", operands[0].quantization or _NOMINAL)
            return replace(layer, operator=layers.Reshape(), op="reshape")
    if not any(map(_is_float, layer.outputs)):
        return layer
    for tensor in filter(_is_float, layer.outputs):
        _retype(tensor, "int8", _result_range(layer))
    inputs = tuple(_operand(layer, index) for index in range(len(layer.inputs)))
    operator = layer.operator
    if isinstance(operator, layers.Pad) and operator.value is not None:
        operator = replace(operator, value=int(_stored(operator.value, _result_range(layer))))
    elif isinstance(operator, layers.Lstm):
        operator = replace(operator, intermediates=(None,) * 4 + (_NOMINAL,))
    elif layer.op == "dequantize":
        layer, operator = replace(layer, op="quantize"), layers.Unary(UnaryFunction.QUANTIZE)
    return replace(layer, operator=operator, inputs=inputs)


def _result_range(layer: Layer) -> Quantization:
    match layer.operator:
        case layers.Softmax():
            return _PROBABILITY
        case layers.Unary(function=function):
            return _FIXED_RANGES.get(function, _NOMINAL)
        case operator if isinstance(operator, _WEIGHTED):
            return _NOMINAL
    maps = [t for t in layer.inputs if t and t.dtype == "int8" and not t.is_constant]
    return (maps[0].quantization if maps else None) or _NOMINAL


def _operand(layer: Layer, index: int) -> Tensor | None:
    tensor = layer.inputs[index]
    if tensor is None or not (tensor.is_constant and _is_float(tensor)):
        return tensor
    values = None if tensor.values is None else np.nan_to_num(tensor.values.astype(np.float32))
    biases = _LSTM_BIASES if isinstance(layer.operator, layers.Lstm) else (2,)
    dtype, quantization = "int8", layer.outputs[0].quantization or _NOMINAL
    if isinstance(layer.operator, _WEIGHTED) and index in biases:
        dtype, values = "int32", np.zeros(tensor.shape, np.float32)
    elif isinstance(layer.operator, _WEIGHTED) and values is not None:
        quantization = _weight_scales(layer.operator, values)
    stored = None if values is None else _stored(values, quantization).astype(dtype)
    return Tensor(
        tensor.shape, dtype, True, name=tensor.name, values=stored, quantization=quantization
    )


def _weight_scales(operator: layers.Operator, values: np.ndarray) -> Quantization:
    """Symmetric, and per channel for convolutions: that decides how well the weights compress."""
    axis = values.ndim - 1 if isinstance(operator, layers.DepthwiseConv2D) else 0
    others = tuple(a for a in range(values.ndim) if a != axis) if values.ndim == 4 else None
    peaks = np.abs(values).max(others, initial=2**-20).reshape(-1)
    return Quantization(tuple((peaks / 127).tolist()), (0,) * peaks.size, axis)


def _stored(values: np.ndarray | float, quantization: Quantization) -> np.ndarray:
    reals = np.nan_to_num(np.asarray(values, np.float64))
    scales = np.array(quantization.scales)
    shape = [-1 if axis == quantization.axis else 1 for axis in range(reals.ndim)]
    with np.errstate(over="ignore"):
        steps = np.rint(reals / scales.reshape(shape))
    return np.asarray(np.clip(steps + quantization.zero_point, -128, 127))
