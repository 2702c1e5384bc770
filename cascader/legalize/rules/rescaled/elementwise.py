"""Rescaled arithmetic: one NPU operation where that is exact, and else several through int32."""

import itertools
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import rescaling, value_range
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import activations
from cascader.legalize.rules.elementwise import (
    addition_gain,
    apply,
    compute,
    plain,
    scale_wide,
)
from cascader.legalize.rules.rescaled.evaluation import FRACTION_BITS, rescale_values
from cascader.legalize.rules.tables import every_value
from cascader.operators.layers import Rescale
from cascader.operators.npu import U85_ONLY, UNIT, Kind, OperandScaling, Operation, Rounding, Scale
from cascader.operators.rescaled import AS_IS, Interpolate, Requantize, RescaledArithmetic

_SUMS = (Kind.ADD, Kind.SUB)
_BITWISE = (Kind.AND, Kind.OR, Kind.XOR)
_MULTIPLIER_BITS = 15  # of the U55's scales on both operands of a sum


def reduced(rescale: Rescale) -> Scale:
    """The first scale in its lowest terms. Two roundings would notice that, so they keep theirs."""
    multiplier, shift = scale = rescale.scales[0]
    if rescale.rounding is not Rounding.NATURAL or not multiplier:
        return scale
    twos = min((multiplier & -multiplier).bit_length() - 1, shift)
    return Scale(multiplier >> twos, shift - twos)


def is_unscaled(rescale: Rescale) -> bool:
    return len(rescale.scales) == 1 and reduced(rescale) == UNIT


@legalizes(Requantize.op_name, inputs=1)
def requantize(builder: Builder) -> None:
    source, result = Strided.of(builder.input()), Strided.of(builder.output)
    require(source.dtype != "int64", "the NPU rescales int48 only as it computes it")
    rescale_map(builder, source, builder.operator(Requantize).rescale, result)


def rescale_map(builder: Builder, source: Strided, rescale: Rescale, result: Strided) -> Strided:
    if source.dtype == "int32":
        return _from_wide(builder, source, rescale, result)
    scale = reduced(rescale)
    if len(rescale.scales) == 1 and result.dtype != "int32":
        operation = rescaling(Operation(Kind.AVERAGE_POOL, source.dtype, result.dtype), rescale)
        write, read = builder.as_map(result, source)
        builder.pointwise(operation.but(output_scale=scale), [read], write)
        return result
    # An operation that widens to int32 applies no multiplier, unless that is its second operand.
    widen = plain(Kind.MUL, source.dtype, "int32").but(ifm_zero_point=rescale.input_zero_point)
    if len(rescale.scales) == 1 and not scale.shift and _holds(source.dtype, scale.multiplier):
        return apply(builder, widen, source, scale.multiplier, result)
    return _from_wide(builder, compute(builder, "wide", widen, source, 1), rescale, result)


def _holds(dtype: str, value: int) -> bool:
    return value <= value_range(dtype)[1]


def _from_wide(builder: Builder, source: Strided, rescale: Rescale, result: Strided) -> Strided:
    ending = rescale.output_zero_point, rescale.clamp, rescale.rounding
    if len(rescale.scales) == 1:
        return scale_wide(builder, source, rescale.scales[0], result, *ending)
    start = 0
    for shift, run in itertools.groupby(rescale.scales, lambda scale: scale.shift):
        multipliers = builder.constant("multipliers", [each.multiplier for each in run], "int32")
        read, write = (m.narrowed(-1, start, multipliers.shape[0]) for m in (source, result))
        operation = rescaling(plain(Kind.MUL, "int32", result.dtype), rescale)
        operation = operation.but(ifm_zero_point=0, output_scale=Scale(1, shift))
        apply(builder, operation, read, Strided.of(multipliers), write)
        start += multipliers.shape[0]
    return result


@legalizes(RescaledArithmetic.op_name)
def arithmetic(builder: Builder) -> None:
    layer, device = builder.operator(RescaledArithmetic), builder.device
    is_extended = device.npu.traits.has_extended_operators
    require(is_extended or layer.kind not in U85_ONLY, f"only the U85 has it, not {device.name}")
    inputs = [Strided.of(builder.input(index)) for index in range(len(layer.operands))]
    result = Strided.of(builder.output)
    dtype, *others = dict.fromkeys(item.dtype for item in inputs)
    if dtype == "int32" or others:
        _through_wide(builder, layer, inputs, result)
    elif operation := _in_one(layer, dtype, result.dtype, is_extended):
        _apply(builder, operation, inputs, result)
    elif layer.kind in (Kind.MIN, Kind.MAX) and dtype == result.dtype:
        # A rescale keeps the order of values, so each operand can go all the way first.
        a, b = (
            _all_the_way(builder, item, first, layer.rescale)
            for item, first in zip(inputs, layer.operands, strict=True)
        )
        apply(builder, plain(layer.kind, dtype), a, b, result)
    else:
        _through_wide(builder, layer, inputs, result)


def _in_one(
    layer: RescaledArithmetic, dtype: str, result_dtype: str, is_extended: bool
) -> Operation | None:
    """The operation on 8 or 16 bits that gives the same results, if there is one."""
    if layer.kind in _BITWISE:
        is_bare = {*layer.operands, layer.rescale} == {AS_IS}
        return plain(layer.kind, dtype) if is_bare else None
    if layer.kind is Kind.ABS and dtype == result_dtype and is_unscaled(layer.operands[0]):
        operation = rescaling(Operation(Kind.ABS, dtype, dtype), layer.rescale)
        return operation.but(ifm_zero_point=layer.operands[0].input_zero_point)
    if layer.kind not in (*_SUMS, Kind.MUL) or result_dtype == "int32":
        return None
    first, second = layer.operands
    operation = rescaling(plain(layer.kind, dtype, result_dtype), layer.rescale).but(
        ifm_zero_point=first.input_zero_point, ifm2_zero_point=second.input_zero_point
    )
    a, b = reduced(first), reduced(second)
    if a == b == UNIT:
        return operation
    if layer.kind is Kind.MUL or not first.rounding == second.rounding == Rounding.NATURAL:
        return None
    operation = operation.but(operand_rounding=Rounding.NATURAL)
    if is_extended:
        scales = {"scale_a": first.scales[0], "scale_b": second.scales[0]}
        return operation.but(operand_scaling=OperandScaling.EACH, **scales)
    if a == b:
        return _with_equal_scales(operation, a)
    # The U55 scales one operand, and shifts the other, which must be the larger, by a fixed amount.
    fixed = Scale(1 << (addition_gain(dtype) - 1), 0)
    scaling, other = (OperandScaling.A, first) if b == fixed else (OperandScaling.B, second)
    multiplier, shift = other.scales[0]
    if fixed in (a, b) and multiplier <= fixed.multiplier << shift:
        return operation.but(operand_scaling=scaling, scale_a=other.scales[0])
    return None


def _with_equal_scales(operation: Operation, scale: Scale) -> Operation | None:
    """The gain that the operands' multipliers cannot hold comes off the result's shift."""
    assert operation.output_scale
    multiplier, shift = operation.output_scale
    spare = max(scale.multiplier.bit_length() - _MULTIPLIER_BITS, 0)
    is_exact = scale.multiplier % (1 << spare) == 0 and operation.rounding is Rounding.NATURAL
    if scale.shift or spare > shift or (spare and not is_exact):
        return None
    held = Scale(scale.multiplier >> spare, 0)
    return operation.but(scale_a=held, scale_b=held, output_scale=Scale(multiplier, shift - spare))


def _all_the_way(builder: Builder, source: Strided, first: Rescale, last: Rescale) -> Strided:
    values = every_value(source.dtype)
    entries = rescale_values(rescale_values(values, first), last, source.dtype)
    if np.array_equal(entries, values):
        return source
    result = builder.temporary("operand", source.shape, source.dtype)
    if source.dtype == "int8":
        activations.look_up(builder, entries, source, result)
        return result
    return _from_wide(builder, _widened(builder, source, first), last, result)


def _widened(builder: Builder, source: Strided, rescale: Rescale) -> Strided:
    if source.dtype == "int32" and is_unscaled(rescale):
        return source
    if (values := source.tensor.values) is not None:
        return Strided.of(builder.constant("operand", rescale_values(values, rescale), "int32"))
    return rescale_map(builder, source, rescale, builder.temporary("wide", source.shape, "int32"))


def _through_wide(
    builder: Builder, layer: RescaledArithmetic, inputs: list[Strided], result: Strided
) -> None:
    kind, rescale = layer.kind, layer.rescale
    operation = plain(kind, "int32")
    is_scaled = kind in (*_SUMS, Kind.MUL)
    if is_scaled and len({m.dtype for m in inputs}) == 1 and all(map(is_unscaled, layer.operands)):
        first, second = (each.input_zero_point for each in layer.operands)
        operation = plain(kind, inputs[0].dtype, "int32")
        operation = operation.but(ifm_zero_point=first, ifm2_zero_point=second)
    else:
        inputs = [_widened(builder, *pair) for pair in zip(inputs, layer.operands, strict=True)]
    if kind is Kind.ABS:
        operation = Operation(kind, "int32", "int32", output_scale=UNIT)
    if result.dtype == "int32" and is_unscaled(rescale):
        _apply(builder, operation, inputs, result)
    elif is_scaled and operation.ifm_dtype == "int32" and reduced(rescale).multiplier == 1:
        shifting = rescaling(operation, replace(rescale, scales=(reduced(rescale),)))
        _apply(builder, shifting.but(ofm_dtype=result.dtype), inputs, result)
    else:
        exact = builder.temporary("exact", result.shape, "int32")
        _apply(builder, operation, inputs, exact)
        _from_wide(builder, exact, rescale, result)


def _apply(builder: Builder, operation: Operation, inputs: list[Strided], result: Strided) -> None:
    if len(inputs) == 2:
        apply(builder, operation, inputs[0], inputs[1], result)
    else:
        write, read = builder.as_map(result, *inputs)
        builder.pointwise(operation.but(ifm2_dtype=None), [read], write)


@legalizes(Interpolate.op_name, inputs=1)
def interpolate(builder: Builder) -> None:
    """The NPU's table rounds the fraction away. To keep it, look up each term of the sum."""
    layer = builder.operator(Interpolate)
    source, result = Strided.of(builder.input()), Strided.of(builder.output)
    # A reciprocal's table leaps at zero by more than int16 holds. TOSA leaves results there open.
    slopes = np.diff(layer.knots).clip(*value_range("int16"))
    bases, rescale = layer.knots[:-1], layer.rescale

    def looked_up(base: ArrayLike, slope: ArrayLike) -> Strided:
        pairs = np.stack(np.broadcast_arrays(base, slope, bases)[:2], axis=1)
        found = builder.temporary("found", source.shape, "int16")
        activations.look_up(builder, pairs, source, found)
        return found

    if result.dtype == "int16" and reduced(rescale) == Scale(1, FRACTION_BITS):
        if rescale.clamp is None:
            activations.look_up(builder, np.stack([bases, slopes], axis=1), source, result)
        else:
            rescale_map(builder, looked_up(bases, slopes), Rescale(clamp=rescale.clamp), result)
        return
    product, whole = plain(Kind.MUL, "int16", "int32"), 1 << FRACTION_BITS
    start = compute(builder, "start", product, looked_up(bases, 0), whole)
    rise = compute(builder, "rise", product, looked_up(slopes, 0), looked_up(0, whole))
    _through_wide(builder, RescaledArithmetic(Kind.ADD, rescale=rescale), [start, rise], result)
