"""The facts of TFLite's schema that reading a model needs. Tests hold them against LiteRT's."""

from typing import NamedTuple

IDENTIFIER = b"TFL3"

_TYPES = """
float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 uint64
resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2
"""
TYPES = tuple(_TYPES.split())  # by code

# NumPy types that stand in for those which NumPy lacks. Handles are integers in the runtime.
STAND_IN_TYPES = {
    "string": "uint8",
    "resource": "int32",
    "variant": "int32",
    "int4": "int8",
    "int2": "int8",
    "uint4": "uint8",
    "bfloat16": "float16",
    "float8_e4m3fn": "uint8",
    "float8_e5m2": "uint8",
}


class OptionField(NamedTuple):
    """One of an operator's options."""

    slot: int
    code: str  # as the `struct` module names it; "text" is a string and "ints" a vector
    default: int = 0


_STRIDED = {
    "padding": OptionField(0, "b"),
    "stride_w": OptionField(1, "i"),
    "stride_h": OptionField(2, "i"),
}
_POOL = {
    **_STRIDED,
    "filter_width": OptionField(3, "i"),
    "filter_height": OptionField(4, "i"),
    "fused_activation_function": OptionField(5, "b"),
}
_FUSED = {"fused_activation_function": OptionField(0, "b")}
_REDUCER = {"keep_dims": OptionField(0, "?")}

OPTIONS: dict[str, dict[str, OptionField]] = {
    "ADD": _FUSED,
    "AVERAGE_POOL_2D": _POOL,
    "BATCH_MATMUL": {"adj_x": OptionField(0, "?"), "adj_y": OptionField(1, "?")},
    "CALL_ONCE": {"init_subgraph_index": OptionField(0, "i")},
    "CONCATENATION": {
        "axis": OptionField(0, "i"),
        "fused_activation_function": OptionField(1, "b"),
    },
    "CONV_2D": {
        **_STRIDED,
        "fused_activation_function": OptionField(3, "b"),
        "dilation_w_factor": OptionField(4, "i", 1),
        "dilation_h_factor": OptionField(5, "i", 1),
    },
    "DEPTHWISE_CONV_2D": {
        **_STRIDED,
        "fused_activation_function": OptionField(4, "b"),
        "dilation_w_factor": OptionField(5, "i", 1),
        "dilation_h_factor": OptionField(6, "i", 1),
    },
    "DEPTH_TO_SPACE": {"block_size": OptionField(0, "i")},
    "DIV": _FUSED,
    "FULLY_CONNECTED": {
        **_FUSED,
        "weights_format": OptionField(1, "b"),
        "keep_num_dims": OptionField(2, "?"),
    },
    "GATHER": {"axis": OptionField(0, "i"), "batch_dims": OptionField(1, "i")},
    "GELU": {"approximate": OptionField(0, "?")},
    "IF": {"then_subgraph_index": OptionField(0, "i"), "else_subgraph_index": OptionField(1, "i")},
    "LEAKY_RELU": {"alpha": OptionField(0, "f")},
    "MAX_POOL_2D": _POOL,
    "MEAN": _REDUCER,
    "MIRROR_PAD": {"mode": OptionField(0, "b")},
    "MUL": _FUSED,
    "PACK": {"axis": OptionField(1, "i")},
    "REDUCE_ALL": _REDUCER,
    "REDUCE_ANY": _REDUCER,
    "REDUCE_MAX": _REDUCER,
    "REDUCE_MIN": _REDUCER,
    "REDUCE_PROD": _REDUCER,
    "RESHAPE": {"new_shape": OptionField(0, "ints")},
    "RESIZE_BILINEAR": {
        "align_corners": OptionField(2, "?"),
        "half_pixel_centers": OptionField(3, "?"),
    },
    "RESIZE_NEAREST_NEIGHBOR": {
        "align_corners": OptionField(0, "?"),
        "half_pixel_centers": OptionField(1, "?"),
    },
    "SOFTMAX": {"beta": OptionField(0, "f")},
    "SPACE_TO_DEPTH": {"block_size": OptionField(0, "i")},
    "SQUEEZE": {"squeeze_dims": OptionField(0, "ints")},
    "STRIDED_SLICE": {
        "begin_mask": OptionField(0, "i"),
        "end_mask": OptionField(1, "i"),
        "ellipsis_mask": OptionField(2, "i"),
        "new_axis_mask": OptionField(3, "i"),
        "shrink_axis_mask": OptionField(4, "i"),
        "offset": OptionField(5, "?"),
    },
    "SUB": _FUSED,
    "SUM": _REDUCER,
    "TRANSPOSE_CONV": {**_STRIDED, "fused_activation_function": OptionField(3, "b")},
    "UNIDIRECTIONAL_SEQUENCE_LSTM": {
        **_FUSED,
        "cell_clip": OptionField(1, "f"),
        "proj_clip": OptionField(2, "f"),
        "time_major": OptionField(3, "?"),
    },
    "UNPACK": {"axis": OptionField(1, "i")},
    "VAR_HANDLE": {"container": OptionField(0, "text"), "shared_name": OptionField(1, "text")},
    "WHILE": {
        "cond_subgraph_index": OptionField(0, "i"),
        "body_subgraph_index": OptionField(1, "i"),
    },
}
