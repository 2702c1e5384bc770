"""The numbers of TOSA 1.0's flatbuffer schema."""

from collections.abc import Callable
from typing import Any

from cascader.frontends.tflite.flatbuffer import Table

IDENTIFIER = b"TOSA"

# By code. Later versions only append.
OPERATORS = """
    UNKNOWN ARGMAX AVG_POOL2D CONV2D CONV3D DEPTHWISE_CONV2D FFT2D MATMUL MAX_POOL2D RFFT2D
    TRANSPOSE_CONV2D CLAMP ERF SIGMOID TANH ADD ARITHMETIC_RIGHT_SHIFT BITWISE_AND BITWISE_OR
    BITWISE_XOR INTDIV LOGICAL_AND LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT LOGICAL_OR LOGICAL_XOR
    MAXIMUM MINIMUM MUL POW SUB TABLE ABS BITWISE_NOT CEIL CLZ COS EXP FLOOR LOG LOGICAL_NOT NEGATE
    RECIPROCAL RSQRT SIN SELECT EQUAL GREATER GREATER_EQUAL REDUCE_ALL REDUCE_ANY REDUCE_MAX
    REDUCE_MIN REDUCE_PRODUCT REDUCE_SUM CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE GATHER
    SCATTER RESIZE CAST RESCALE CONST IDENTITY CUSTOM COND_IF WHILE_LOOP VARIABLE VARIABLE_WRITE
    VARIABLE_READ CONST_SHAPE
""".split()  # noqa: SIM905
TYPES = """
    unknown bool int4 int8 int16 int32 int48 float32 float16 bfloat16 shape float8_e4m3 float8_e5m2
""".split()  # noqa: SIM905

# The NumPy type that holds each integer type.
HELD_AS = {name: name for name in ("bool", "int8", "int16", "int32")} | {
    "int4": "int8",
    "int48": "int64",
    "shape": "int64",
}

NEAREST, BILINEAR = 1, 2
SINGLE_ROUND, INEXACT_ROUND, DOUBLE_ROUND = 1, 2, 3

_Field = Callable[[Table, int], Any]


def _number(code: str) -> _Field:
    return lambda table, slot: table.number(slot, code)


def _list(table: Table, slot: int) -> tuple[int, ...]:
    return table.numbers(slot, "i")


_AXIS = {"axis": _number("i")}
_CONVOLUTION: dict[str, _Field] = dict.fromkeys(("pad", "stride", "dilation"), _list)
_POOL: dict[str, _Field] = dict.fromkeys(("kernel", "stride", "pad"), _list)

# The leading fields of each operator's attribute, in the order of their slots.
ATTRIBUTES: dict[str, dict[str, _Field]] = {
    **dict.fromkeys(("ARGMAX", "CONCAT", "REVERSE"), _AXIS),
    **dict.fromkeys((name for name in OPERATORS if name.startswith("REDUCE_")), _AXIS),
    **dict.fromkeys(("CONV2D", "CONV3D", "DEPTHWISE_CONV2D"), _CONVOLUTION),
    **dict.fromkeys(("AVG_POOL2D", "MAX_POOL2D"), _POOL),
    "TRANSPOSE_CONV2D": {"out_pad": _list, "stride": _list},
    "CLAMP": {"min_val": Table.data, "max_val": Table.data},
    "ARITHMETIC_RIGHT_SHIFT": {"round": _number("?")},
    "TRANSPOSE": {"perms": _list},
    "COND_IF": {"then_graph": Table.text, "else_graph": Table.text},
    "WHILE_LOOP": {"cond_graph": Table.text, "body_graph": Table.text},
    "RESIZE": {"mode": _number("I")},
    "RESCALE": {
        "scale32": _number("?"),
        "rounding_mode": _number("I"),
        **dict.fromkeys(("per_channel", "input_unsigned", "output_unsigned"), _number("?")),
    },
}
