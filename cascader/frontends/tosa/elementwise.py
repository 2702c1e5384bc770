"""Readers of the TOSA operators that compute each element from those at its own place."""

import numpy as np

from cascader.frontends.tflite.node import require
from cascader.frontends.tosa import schema
from cascader.frontends.tosa.node import INTEGERS, NARROW, Meaning, TosaNode, TosaReader
from cascader.graph.tensor import Tensor
from cascader.legalize.building.evaluation import rescale_values
from cascader.legalize.building.fixed_point import MAX_SHIFT
from cascader.operators import layers
from cascader.operators.geometry import broadcast
from cascader.operators.layers import (
    AS_IS,
    Binary,
    BinaryFunction,
    LogicFunction,
    Rescale,
    Unary,
    UnaryFunction,
)
from cascader.operators.npu import Rounding, Scale

_FUNCTIONS = {
    "ADD": BinaryFunction.ADD,
    "SUB": BinaryFunction.SUB,
    "MAXIMUM": BinaryFunction.MAXIMUM,
    "MINIMUM": BinaryFunction.MINIMUM,
    "INTDIV": BinaryFunction.DIV,
    "LOGICAL_LEFT_SHIFT": BinaryFunction.SHIFT_LEFT,
    "LOGICAL_RIGHT_SHIFT": BinaryFunction.SHIFT_ZEROS_IN,
    "BITWISE_AND": BinaryFunction.BITWISE_AND,
    "BITWISE_OR": BinaryFunction.BITWISE_OR,
    "BITWISE_XOR": BinaryFunction.BITWISE_XOR,
}
_COMPARISONS = ("EQUAL", "GREATER", "GREATER_EQUAL")
_CONNECTIVES = {
    "LOGICAL_AND": LogicFunction.LOGICAL_AND,
    "LOGICAL_OR": LogicFunction.LOGICAL_OR,
    "LOGICAL_XOR": LogicFunction.NOT_EQUAL,
}
_FIRST_DOUBLE_SHIFT = 32  # below it, rounding twice is rounding once


def _over(operator: layers.Operator, operands: tuple[Tensor, ...], dtype: str) -> Meaning:
    require(len({len(tensor.shape) for tensor in operands}) == 1, "its inputs differ in rank")
    return Meaning(operator, operands, broadcast(*(tensor.shape for tensor in operands)), dtype)


def _rescaling(rescale: Rescale) -> Unary:
    return Unary(UnaryFunction.QUANTIZE, rescale=rescale)


def _pair(node: TosaNode, *dtypes: str) -> tuple[Tensor, Tensor]:
    first = node.input(0, *dtypes)
    return first, node.input(1, first.dtype)


def _scalar(node: TosaNode, value: int) -> Tensor:
    """An operand to go with the first input."""
    source = node.input(0)
    values = np.full((1,) * len(source.shape), value, source.dtype)
    return Tensor(
        values.shape, source.dtype, True, name=f"{node.output.name}/scalar", values=values
    )


def _binary(node: TosaNode) -> Meaning:
    a, b = _pair(node, *INTEGERS)
    return _over(Binary(_FUNCTIONS[node.code], rescale=AS_IS), (a, b), a.dtype)


def _multiply(node: TosaNode) -> Meaning:
    (shift,) = node.numbers(2, "shift", 1, "int8")
    require(0 <= shift <= MAX_SHIFT, f"its shift is {shift}")
    operator = Binary(BinaryFunction.MUL, rescale=Rescale((Scale(1, shift),)))
    return _over(operator, _pair(node, *INTEGERS), "int32")


def _shift_right(node: TosaNode) -> Meaning:
    a, b = _pair(node, *INTEGERS)
    if node.attributes["round"]:
        return _over(Binary(BinaryFunction.SHIFT_RIGHT, rescale=AS_IS), (a, b), a.dtype)
    if b.values is None or b.values.size > 1:
        return _over(Binary(BinaryFunction.SHIFT_DOWN, rescale=AS_IS), (a, b), a.dtype)
    shift = int(b.values.item())
    require(0 <= shift < 8 * a.element_bytes, f"its shift is {shift}")
    # To round down, take off the half that rounding to nearest adds.
    operator = Binary(BinaryFunction.SUB, rescale=Rescale((Scale(1, shift),)))
    return _over(operator, (a, _scalar(node, (1 << shift) >> 1)), a.dtype)


def _unary(node: TosaNode) -> Meaning:
    source = node.input(0, *(("int32",) if node.code == "CLZ" else INTEGERS))
    return _over(Unary(UnaryFunction[node.code], rescale=AS_IS), (source,), source.dtype)


def _negate(node: TosaNode) -> Meaning:
    source = node.input(0, *INTEGERS)
    before, after = node.zero_point(1, source.dtype), node.zero_point(2, source.dtype)
    operands = (AS_IS, Rescale(input_zero_point=before))
    operator = Binary(
        BinaryFunction.SUB, rescale=Rescale(output_zero_point=after), operands=operands
    )
    return _over(operator, (_scalar(node, 0), source), source.dtype)


def _invert(node: TosaNode) -> Meaning:
    source = node.input(0, *INTEGERS)
    return _over(
        Binary(BinaryFunction.SUB, rescale=AS_IS), (_scalar(node, -1), source), source.dtype
    )


def _clamp(node: TosaNode) -> Meaning:
    source = node.input(0, *NARROW)
    bounds = [node.attributes[name][: source.element_bytes] for name in ("min_val", "max_val")]
    require(all(bound.size == source.element_bytes for bound in bounds), "a bound is missing")
    least, most = (int.from_bytes(bound.tobytes(), "little", signed=True) for bound in bounds)
    require(least <= most, f"it keeps {least} to {most}")
    return _over(_rescaling(Rescale(clamp=(least, most))), (source,), source.dtype)


def _table(node: TosaNode) -> Meaning:
    source = node.input(0, *NARROW)
    is_bytes = source.dtype == "int8"
    entries = node.numbers(1, "table", 256 if is_bytes else 513, source.dtype)
    if is_bytes:
        return _over(Unary(UnaryFunction.LOOKUP, table=entries), (source,), "int8")
    return _over(Unary(UnaryFunction.LOOKUP, rescale=AS_IS, table=entries), (source,), "int32")


def _rescale(node: TosaNode) -> Meaning:
    source, dtype = node.input(0, *INTEGERS, "int64"), node.output.dtype
    require(dtype in INTEGERS, f"its result is {dtype}")
    is_wide, mode = node.attributes["scale32"], node.attributes["rounding_mode"]
    require(not (is_wide and source.dtype == "int64"), "int48 takes 16-bit multipliers")
    require(schema.SINGLE_ROUND <= mode <= schema.DOUBLE_ROUND, f"its rounding mode is {mode}")
    count = (1, *source.shape)[-1] if node.attributes["per_channel"] else 1
    multipliers = node.numbers(1, "multiplier", count, "int32" if is_wide else "int16")
    shifts = node.numbers(2, "shift", count, "int8")
    is_sound = min(*multipliers, *shifts) >= 0 and max(shifts) <= MAX_SHIFT
    require(is_sound, "a multiplier or a shift is out of range")
    scales = tuple(map(Scale, multipliers, shifts))
    twice = mode == schema.DOUBLE_ROUND and max(shifts) >= _FIRST_DOUBLE_SHIFT
    rounding = Rounding.DOUBLE if twice else Rounding.NATURAL
    scales = scales[:1] if len(set(scales)) == 1 else scales
    if node.attributes["input_unsigned"] or node.attributes["output_unsigned"]:
        return _over(_unsigned_rescale(node, scales, rounding), (source,), dtype)
    zero_points = node.zero_point(3, source.dtype), node.zero_point(4, dtype)
    return _over(_rescaling(Rescale(scales, rounding, *zero_points)), (source,), dtype)


def _unsigned_rescale(node: TosaNode, scales: tuple[Scale, ...], rounding: Rounding) -> Unary:
    """TOSA has no unsigned type: these operators read or write the bytes of a signed one so."""
    source, result = node.input(0, *NARROW), node.output
    reads, writes = (node.attributes[f"{side}_unsigned"] for side in ("input", "output"))
    require(result.dtype in NARROW, f"its result is {result.dtype}, beside an unsigned input")
    before, after = "u" * reads + source.dtype, "u" * writes + result.dtype
    first, last = (
        int(node.constant(index, "zero point", tensor.dtype).reshape(-1)[:1].view(dtype).sum())
        for index, tensor, dtype in ((3, source, before), (4, result, after))
    )
    rescale = Rescale(scales, rounding, first, last)
    if source.dtype == result.dtype == "int8" and len(scales) == 1:
        entries = rescale_values(np.arange(-128, 128).astype(before), rescale, after)
        return Unary(UnaryFunction.LOOKUP, table=tuple(entries.view(np.int8).tolist()))
    require(not (reads and writes), "its input and its result are both unsigned")
    function = UnaryFunction.FROM_UNSIGNED if reads else UnaryFunction.TO_UNSIGNED
    return Unary(function, operands=(rescale,))


def _cast(node: TosaNode) -> Meaning:
    source, result = node.input(0, "bool", *INTEGERS), node.output
    require(result.dtype in ("bool", *INTEGERS), f"its result is {result.dtype}")
    widens = "bool" not in (source.dtype, result.dtype) and source.size <= result.size
    operator = _rescaling(AS_IS) if widens else layers.Logic(LogicFunction.CAST)
    return _over(operator, (source,), result.dtype)


def _compare(node: TosaNode) -> Meaning:
    return _over(layers.Logic(LogicFunction[node.code]), _pair(node, *INTEGERS), "bool")


def _connect(node: TosaNode) -> Meaning:
    return _over(layers.Logic(_CONNECTIVES[node.code]), _pair(node, "bool"), "bool")


def _deny(node: TosaNode) -> Meaning:
    return _over(layers.Logic(LogicFunction.LOGICAL_NOT), (node.input(0, "bool"),), "bool")


def _select(node: TosaNode) -> Meaning:
    a = node.input(1, "bool", *INTEGERS)
    operands = (node.input(0, "bool"), a, node.input(2, a.dtype))
    return _over(layers.Logic(LogicFunction.SELECT_V2), operands, a.dtype)


READERS: dict[str, TosaReader] = {
    **dict.fromkeys(_FUNCTIONS, _binary),
    **dict.fromkeys(_COMPARISONS, _compare),
    **dict.fromkeys(_CONNECTIVES, _connect),
    **dict.fromkeys(("ABS", "CLZ"), _unary),
    "MUL": _multiply,
    "ARITHMETIC_RIGHT_SHIFT": _shift_right,
    "NEGATE": _negate,
    "BITWISE_NOT": _invert,
    "CLAMP": _clamp,
    "TABLE": _table,
    "RESCALE": _rescale,
    "CAST": _cast,
    "LOGICAL_NOT": _deny,
    "SELECT": _select,
}
