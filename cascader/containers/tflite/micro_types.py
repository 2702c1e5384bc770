"""The types that TFLite Micro's kernels take. Many refuse the others only when they first run."""

from collections.abc import Sequence

from cascader.containers.tflite.micro_kernels import DETECTION, name_of
from cascader.frontends.tflite.model import OperatorRecord, TensorRecord

# By the types of their data. An operator that is not here takes any.
_OPERATORS = {
    "bool": "LOGICAL_NOT REDUCE_ALL",
    "int8": "CIRCULAR_BUFFER",
    "float32": f"""CEIL COS EXP FLOOR FLOOR_DIV FLOOR_MOD L2_POOL_2D LOG NEG ROUND SIN SQRT SQUARE
        {DETECTION}""",
    "float32 int8": """ADD_N ARG_MAX ARG_MIN BATCH_TO_SPACE_ND CUMSUM DEPTH_TO_SPACE ELU
        EMBEDDING_LOOKUP GATHER GATHER_ND HARD_SWISH L2_NORMALIZATION LOG_SOFTMAX MIRROR_PAD
        REDUCE_MAX REDUCE_MIN RESIZE_BILINEAR SPACE_TO_BATCH_ND SPACE_TO_DEPTH SVDF""",
    "float32 int8 int16": """ABS AVERAGE_POOL_2D BATCH_MATMUL CONV_2D DEPTHWISE_CONV_2D EXPAND_DIMS
        FULLY_CONNECTED LEAKY_RELU LOGISTIC MAX_POOL_2D MEAN PRELU RELU RELU6
        RESIZE_NEAREST_NEIGHBOR RSQRT SELECT_V2 SOFTMAX SUM TANH TRANSPOSE TRANSPOSE_CONV
        UNIDIRECTIONAL_SEQUENCE_LSTM""",
    "float32 int8 int32": "DIV FILL",
    "float32 int8 int16 int32": """ADD DYNAMIC_UPDATE_SLICE MUL PAD PADV2 SPLIT SPLIT_V
        SQUARED_DIFFERENCE SUB UNPACK""",
    "float32 int8 int16 int32 bool": "SLICE STRIDED_SLICE",
    "float32 int8 int16 int32 uint32 bool": "CAST",
    "float32 int8 int16 int32 int64": "MAXIMUM MINIMUM PACK",
    "float32 int8 int16 int32 int64 bool": "CONCATENATION",
    "float32 int8 int16 int32 int64 uint8 bool": "REVERSE_V2",
    "float32 int8 int16 int32 uint8": "QUANTIZE",
    # GREATER does run on int16, but with no scales, and so is never true.
    "float32 int8 int32 int64": "GREATER GREATER_EQUAL LESS LESS_EQUAL ZEROS_LIKE",
    "float32 int8 int32 int64 bool": "EQUAL NOT_EQUAL",
    "int8 int16 uint8": "DEQUANTIZE",
}
_TYPES = {name: types.split() for types, names in _OPERATORS.items() for name in names.split()}
_DATA_SECOND = ("EMBEDDING_LOOKUP", "FILL", "SELECT_V2", "SPLIT")
_DATA_POSITION = {**dict.fromkeys(_DATA_SECOND, 1), "TRANSPOSE_CONV": 2}
_INDICES_SECOND = ("ARG_MAX", "ARG_MIN", "GATHER", "GATHER_ND", "PAD", "PADV2", "TRANSPOSE")
_WEIGHTED = (
    *("BATCH_MATMUL", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "SVDF", "TRANSPOSE_CONV"),
    "UNIDIRECTIONAL_SEQUENCE_LSTM",
)
_QUANTIZED_TO = {
    "float32": ("int8", "int16"),
    "int32": ("int8", "int16"),
    "int16": ("int8", "int16", "int32"),
    "int8": ("int8", "int16", "int32", "uint8"),
    "uint8": ("int8",),
}


def refused_types(operator: OperatorRecord, tensors: Sequence[TensorRecord]) -> str | None:
    """What the operator's kernel does not take, in words that follow its name: "of uint8"."""
    name = name_of(operator)
    inputs = {place: tensors[i] for place, i in enumerate(operator.inputs) if i >= 0}
    data = inputs.get(_DATA_POSITION.get(name, 0))
    if name not in _TYPES or data is None or not operator.outputs:
        return None
    if data.type not in _TYPES[name]:
        return f"of {data.type}"
    if (result := tensors[operator.outputs[0]].type) not in _results(name, data.type, result):
        return f"from {data.type} to {result}"
    if (second := inputs.get(1)) is None:
        return None
    if name in _INDICES_SECOND and second.type != "int32":
        return f"with indices of {second.type}"
    if name in _WEIGHTED and (data.type == "float32") != (second.type == "float32"):
        return f"of {data.type} with weights of {second.type}"
    if name == "PRELU" and data.type == second.type == "int16":
        return "with slopes of int16"
    return _refused_by_cmsis_nn(name, data, second, has_bias=len(inputs) > 3)


def _refused_by_cmsis_nn(
    name: str, data: TensorRecord, second: TensorRecord, *, has_bias: bool
) -> str | None:
    """Vendors build with its kernels, which take a little less than the reference ones."""
    if name == "BATCH_MATMUL" and data.type != second.type:
        return f"of {data.type} by {second.type}"
    if name == "TRANSPOSE_CONV" and data.type == "int16" and not has_bias:
        return "of int16 without a bias"
    scales = len(second.quantization.scales) if second.quantization else 0
    if name == "FULLY_CONNECTED" and scales > 1 and (data.type, second.type) != ("int8", "int8"):
        return f"of {data.type} with a scale for each channel of {second.type}"
    return None


def _results(name: str, source: str, stated: str) -> Sequence[str]:
    match name:
        case "CAST":
            return [each for each in _TYPES[name] if each != "bool"]
        case "QUANTIZE":
            return _QUANTIZED_TO[source]
        case "ARG_MAX" | "ARG_MIN":
            return ["int32"]
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "FULLY_CONNECTED" | "TRANSPOSE_CONV":
            return [source]
    return [stated]
