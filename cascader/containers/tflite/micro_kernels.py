"""TFLite Micro's kernels: which there are, and what each takes from the arena.

Vendors build it with CMSIS-NN, so each figure is the larger of the reference kernel's and that
library's, on a core with MVE or with DSP instructions. Records are those of a 64-bit build, which
are never smaller than a microcontroller's.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from cascader.device.memory import ALIGNMENT
from cascader.frontends.tflite.model import OperatorRecord, TensorRecord
from cascader.integers import round_up

DETECTION = "TFLite_Detection_PostProcess"

# The methods of MicroMutableOpResolver, less "Add".
_BUILT_IN = """
Abs Add AddN ArgMax ArgMin AssignVariable AveragePool2D BatchMatMul BatchToSpaceNd BroadcastArgs
BroadcastTo CallOnce Cast Ceil Concatenation Conv2D Cos CumSum DepthToSpace DepthwiseConv2D
Dequantize Div DynamicUpdateSlice Elu EmbeddingLookup Equal Exp ExpandDims Fill Floor FloorDiv
FloorMod FullyConnected Gather GatherNd Greater GreaterEqual HardSwish If L2Normalization L2Pool2D
LeakyRelu Less LessEqual Log LogSoftmax LogicalAnd LogicalNot LogicalOr Logistic MaxPool2D Maximum
Mean Minimum MirrorPad Mul Neg NotEqual Pack Pad PadV2 Prelu Quantize ReadVariable ReduceAll
ReduceMax ReduceMin Relu Relu6 Reshape ResizeBilinear ResizeNearestNeighbor ReverseV2 Round Rsqrt
SelectV2 Shape Sin Slice Softmax SpaceToBatchNd SpaceToDepth Split SplitV Sqrt Square
SquaredDifference Squeeze StridedSlice Sub Sum Svdf Tanh Transpose TransposeConv
UnidirectionalSequenceLSTM Unpack VarHandle While ZerosLike
"""
_SIGNAL = """
Delay Energy FftAutoScale FilterBank FilterBankLog FilterBankSpectralSubtraction
FilterBankSquareRoot Framer Irfft OverlapAdd PCAN Rfft Stacker Window
"""
_BUILT_IN_METHODS = {method.upper(): method for method in _BUILT_IN.split()}
_CUSTOM_METHODS = {
    "ethos-u": "EthosU",
    "CIRCULAR_BUFFER": "CircularBuffer",
    DETECTION: "DetectionPostprocess",
    **{f"Signal{method}": method for method in _SIGNAL.split()},
}

_USUAL_STATE_BYTES = 192  # an operator's parsed options, and what its kernel works out from them
_STATE_BYTES = {
    "UNIDIRECTIONAL_SEQUENCE_LSTM": 1024,
    "ELU": 320,  # with its table
    **dict.fromkeys(("CALL_ONCE", "VAR_HANDLE"), 48),
    **dict.fromkeys(("READ_VARIABLE", "ASSIGN_VARIABLE"), 0),
}
_SOFTMAX_TABLE_BYTES = 513 * 2
_DEPTHWISE_BYTES_PER_TAP = 4 * 124  # with MVE, CMSIS-NN takes four pixels of 124 channels at once
_DEEP_TRANSPOSED_CHANNELS = 16  # with more, it reverses the filter and convolves
_BITS = {"bool": 8, "string": 8, "resource": 32, "variant": 32}


class KernelMemory(NamedTuple):
    scratch_bytes: tuple[int, ...]  # buffers that it needs while it runs
    lasting_bytes: int


def name_of(operator: OperatorRecord) -> str:
    return operator.custom_code or operator.code


def resolver_method(name: str) -> str | None:
    """What registers an operator of this name, if TFLite Micro has a kernel for it."""
    method = _CUSTOM_METHODS.get(name) or _BUILT_IN_METHODS.get(name.replace("_", ""))
    return method and f"Add{method}"


def tensor_bytes(tensor: TensorRecord) -> int:
    bits = _BITS.get(tensor.type) or int("".join(filter(str.isdigit, tensor.type.split("_")[0])))
    return round_up(_elements(tensor) * max(bits // 8, 1), ALIGNMENT)


def kernel_memory(operator: OperatorRecord, tensors: Sequence[TensorRecord]) -> KernelMemory | None:
    """None if it is not known."""
    if operator.custom_code != DETECTION and (
        operator.code == "CUSTOM" or not resolver_method(operator.code)
    ):
        return None
    inputs = {place: tensors[i] for place, i in enumerate(operator.inputs) if i >= 0}
    outputs = [tensors[index] for index in operator.outputs]
    try:
        reference, optimised, lasting = (
            ask(operator, inputs, outputs) for ask in (_scratch, _optimised_scratch, _lasting)
        )
    except (LookupError, ValueError, TypeError, struct.error):  # the kernel would refuse it
        return None
    scratch = max(reference, optimised, key=sum)
    state = _STATE_BYTES.get(operator.code, _USUAL_STATE_BYTES)
    return KernelMemory(tuple(scratch), state + sum(round_up(n, ALIGNMENT) for n in lasting))


def _scratch(
    operator: OperatorRecord, inputs: dict[int, TensorRecord], outputs: list[TensorRecord]
) -> list[int]:
    match operator.code:
        case "MEAN" | "SUM" | "REDUCE_MAX" | "REDUCE_MIN" | "REDUCE_ALL":
            sums = [4 * _elements(outputs[0])] * (operator.code in ("MEAN", "SUM"))
            return [4 * len(inputs[0].shape), 4 * _elements(inputs[1]), *sums]
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" if inputs[1].type == "int4":
            return [_elements(inputs[1])]
        case "TRANSPOSE_CONV" if outputs[0].type == "int16":
            return [8 * _elements(outputs[0]), 8 * outputs[0].shape[-1]]
        case "TRANSPOSE_CONV" if outputs[0].type == "int8":
            return [4 * _elements(outputs[0])]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":
            return [tensor_bytes(inputs[19])] * 4  # the cell state
        case "SVDF":
            return [4 * inputs[0].shape[0] * inputs[1].shape[0], 4 * _elements(outputs[0])]
        case "MIRROR_PAD":
            return [4 * len(inputs[0].shape)] * 2
        case "ADD_N":
            return [8 * len(inputs)]
        case "CUSTOM":
            return _detection_scratch(operator, inputs[1])
    return []


def _optimised_scratch(
    operator: OperatorRecord, inputs: dict[int, TensorRecord], outputs: list[TensorRecord]
) -> list[int]:
    """What CMSIS-NN's kernels ask for."""
    if not (inputs and outputs and outputs[0].type in ("int8", "int16")):
        return []
    is_wide = outputs[0].type == "int16"
    match operator.code:
        case "CONV_2D":  # its special cases all take less
            return [_columns_bytes(_taps(inputs[1]) * inputs[0].shape[-1] * (1 + is_wide))]
        case "DEPTHWISE_CONV_2D" if not is_wide:
            taps, channels, results = _taps(inputs[1]), inputs[0].shape[-1], outputs[0].shape[-1]
            in_place = taps * max(_DEPTHWISE_BYTES_PER_TAP, 2 * channels) * (channels == results)
            return [max(in_place, (_columns_bytes(taps) + taps * results) * (channels == 1))]
        case "FULLY_CONNECTED" if not is_wide and len(outputs[0].shape) > 2:  # as a convolution
            return [8 * outputs[0].shape[-1], 4 * inputs[1].shape[-1]]
        case "TRANSPOSE_CONV" if not is_wide:
            return _transposed_scratch(operator, inputs[1], inputs[2])
        case "AVERAGE_POOL_2D":
            return [4 * inputs[0].shape[-1]]
        case "BATCH_MATMUL" if not is_wide:
            return [4 * outputs[0].shape[-1]]
    return []


def _taps(weights: TensorRecord) -> int:
    return weights.shape[1] * weights.shape[2]


def _columns_bytes(window_bytes: int) -> int:
    """Four windows are laid out side by side, each in whole vectors."""
    return 4 * round_up(window_bytes, 16)


def _transposed_scratch(
    operator: OperatorRecord, weights: TensorRecord, source: TensorRecord
) -> list[int]:
    results, rows, columns, channels = weights.shape
    down, across = operator.options["stride_h"], operator.options["stride_w"]
    if max(down, across) <= 2 and channels > _DEEP_TRANSPOSED_CHANNELS:
        return [_columns_bytes(rows * columns * channels), _elements(weights)]
    width = (source.shape[2] - 1) * across + max(columns, down)  # `down` here too is CMSIS-NN's
    return [4 * results * width * max(rows, down), 0]


def _detection_scratch(operator: OperatorRecord, scores: TensorRecord) -> list[int]:
    from flatbuffers import flexbuffers

    options = flexbuffers.GetRoot(operator.custom_options.tobytes()).AsMap
    most, classes = (max(options[key].AsInt, 0) for key in ("max_detections", "num_classes"))
    _, boxes, columns = scores.shape
    words = [4, columns, 1, 1, 1, most, most, most, max(classes, most), min(boxes, most)]
    return [boxes, *(4 * boxes * count for count in words)]


def _lasting(
    operator: OperatorRecord, inputs: dict[int, TensorRecord], outputs: list[TensorRecord]
) -> list[int]:
    match operator.code:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "TRANSPOSE_CONV":
            return [4 * outputs[0].shape[-1]] * 2  # a multiplier and a shift for each channel
        case "FULLY_CONNECTED" if scales := inputs[1].quantization:
            per_channel = [4 * len(scales.scales)] * 2 * (len(scales.scales) > 1)
            return [*per_channel, 4 * outputs[0].shape[-1]]  # CMSIS-NN keeps the weights' sums
        case "SVDF":
            return [4 * inputs[1].shape[0]]
        case "UNIDIRECTIONAL_SEQUENCE_LSTM":  # sums for each gate's input and state
            return [(8 if inputs[0].type == "int16" else 4) * outputs[0].shape[-1]] * 8
        case "SOFTMAX" if inputs[0].type == "int16":
            return [_SOFTMAX_TABLE_BYTES] * 2
        case "BATCH_MATMUL":
            transposed = [inputs[0]] * operator.options["adj_x"]
            transposed += [inputs[1]] * (not operator.options["adj_y"])
            return [_USUAL_STATE_BYTES, *map(tensor_bytes, transposed)]
        case "CONCATENATION":
            return [4 * len(inputs)] * 2
    return []


def _elements(tensor: TensorRecord) -> int:
    return max(math.prod(tensor.shape), 0)
