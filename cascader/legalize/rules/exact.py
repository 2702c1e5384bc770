"""Elementwise arithmetic as stated: one NPU operation if that is exact, else several in int32."""

import itertools

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from cascader.device.families import Capability
from cascader.integers import Ints
from cascader.legalize.building import stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.constraints import move_limits, sum_limits
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.evaluation import FRACTION_BITS, rescale_values
from cascader.legalize.building.fixed_point import rescaling, value_range
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import activations
from cascader.legalize.rules.elementwise import (
    KINDS,
    apply,
    compute,
    of_binary,
    plain,
    require_broadcast,
    scale_wide,
)
from cascader.legalize.rules.tables import every_value
from cascader.operators.layers import AS_IS, Binary, BinaryFunction, Rescale, Unary, UnaryFunction
from cascader.operators.npu import (
    U85_ONLY,
    UNIT,
    Kind,
    OperandScaling,
    Operation,
    Rounding,
    Scale,
)

_SUMS = (Kind.ADD, Kind.SUB)
_EXTREMES = (Kind.MIN, Kind.MAX)
_HALF = Scale(1 << 30, 31)
_BITWISE = (Kind.AND, Kind.OR, Kind.XOR)
_MULTIPLIER_BITS = 15  # of the U55's scales on both operands of a sum


@legalizes(
    "quantize", "relu", "relu6", "relu_n1_to_1", "relu_0_to_1", inputs=1, constraint=sum_limits
)
def quantize(builder: Builder) -> None:
    source, result = activations.ends(builder)
    rescale = builder.state(stating.quantize(builder)).rescale
    assert rescale
    rescale_map(builder, source, rescale, result)


def rescale_map(builder: Builder, source: Strided, rescale: Rescale, result: Strided) -> Strided:
    if source.dtype == "int32":
        return from_wide(builder, source, rescale, result)
    if source.dtype == "int64":
        return _from_48_bits(builder, source, rescale, result)
    scale = rescale.lowest_terms
    if len(rescale.scales) == 1 and result.dtype != "int32":
        operation = rescaling(Operation(Kind.AVERAGE_POOL, source.dtype, result.dtype), rescale)
        write, read = builder.as_map(result, source)
        builder.pointwise(operation.but(output_scale=scale), [read], write)
        return result
    # An operation that widens to int32 applies no multiplier, unless that is its second operand.
    widen = plain(Kind.MUL, source.dtype, "int32").but(ifm_zero_point=rescale.input_zero_point)
    centre = widen.but(kind=Kind.ADD)
    if rescale.is_unscaled:
        return apply(builder, centre.but(clamp=rescale.clamp), source, 0, result)
    if len(rescale.scales) == 1 and _holds(source.dtype, scale.multiplier):
        whole = widen.but(clamp=rescale.clamp)
        if scale.shift:
            whole = whole.but(output_scale=Scale(1, scale.shift), rounding=rescale.rounding)
        if not scale.shift or (
            builder.rewrites("shifted-products") and builder.admission.admits(whole)
        ):
            return apply(builder, whole, source, scale.multiplier, result)
    return from_wide(builder, compute(builder, "wide", centre, source, 0), rescale, result)


def _from_48_bits(builder: Builder, source: Strided, rescale: Rescale, result: Strided) -> Strided:
    """A U85 loads its accumulators, and scales them. Channels with another scale are apart."""
    loading = Operation(Kind.RESCALE, "int64", result.dtype, accumulator_bits=48)
    loading, start = rescaling(loading, rescale).but(operand_scaling=OperandScaling.EACH), 0
    for scale, run in itertools.groupby(rescale.scales):
        count = len([*run]) if rescale.scales[1:] else result.ranked(1).shape[-1]
        write, read = (each.ranked(1).narrowed(-1, start, count) for each in (result, source))
        builder.pointwise(loading.but(output_scale=scale), [read], write)
        start += count
    return result


def _holds(dtype: str, value: int) -> bool:
    return value <= value_range(dtype)[1]


def from_wide(builder: Builder, source: Strided, rescale: Rescale, result: Strided) -> Strided:
    if result.dtype == "int32" and rescale.clamp and max(map(abs, rescale.clamp)) >= 1 << 15:
        scaled = builder.temporary("scaled", result.shape, "int32")
        from_wide(builder, source, replace(rescale, clamp=None), scaled)
        return clamp_wide(builder, scaled, rescale.clamp, result)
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


@legalizes("add", "subtract", "multiply", "minimum", "maximum", inputs=2)
@legalizes("bitwise_and", "bitwise_or", "shift_right", inputs=2)
def binary(builder: Builder) -> None:
    function, device = builder.operator(Binary).function, builder.device
    require(function in KINDS, f"{builder.layer.op} does not compute {function}")
    has_logic, kind = device.npu.can(Capability.LOGIC), KINDS[function]
    scales_each = device.npu.can(Capability.OPERAND_SCALES)
    require(has_logic or kind not in U85_ONLY, f"only the U85 has it, not {device.name}")
    layer = builder.state(stating.binary(builder))
    a, b, result = map(Strided.of, (builder.input(0), builder.input(1), builder.output))
    require_broadcast(a, b, result)
    assert layer.rescale
    is_narrow = a.dtype == b.dtype != "int32"
    if is_narrow and (operation := _in_one(layer, a.dtype, result.dtype, scales_each)):
        apply(builder, operation, a, b, result)
    elif is_narrow and kind in _EXTREMES and a.dtype == result.dtype:
        # A rescale keeps the order of values, so each operand can go all the way first.
        first, second = (
            _all_the_way(builder, item, operand, layer.rescale)
            for item, operand in zip((a, b), layer.operands, strict=True)
        )
        apply(builder, plain(kind, a.dtype), first, second, result)
    else:
        require(not layer.gain_bits, "its operands' scales are not those of TFLite's sum")
        _through_wide(builder, kind, layer, [a, b], result)


@legalizes("bitwise_xor", inputs=2, constraint=move_limits)
def exclusive_or(builder: Builder) -> None:
    """Also of the types that only a variable in disguise holds."""
    maps = [*map(Strided.of, (builder.input(0), builder.input(1), builder.output))]
    if maps[0].dtype in ("int8", "int16", "int32"):
        binary(builder)
        return
    require(builder.can(Capability.LOGIC), f"only the U85 has it, not {builder.device.name}")
    a, b, result = (m.words() if m.dtype == "int64" else replace(m, taken_as="int8") for m in maps)
    builder.pointwise(plain(Kind.XOR, a.dtype), [a, b], result)


@legalizes(UnaryFunction.ABS, UnaryFunction.CLZ, inputs=1)
def magnitude(builder: Builder) -> None:
    layer = builder.operator(Unary)
    (source, result), kind = activations.ends(builder), Kind[layer.function.name]
    if not layer.rescale and source.dtype == "int32":  # which TFLite takes as it is stored
        layer = builder.state(replace(layer, rescale=AS_IS))
    if not layer.rescale:
        activations.function(builder)
        return
    (operand,) = layer.operands
    if kind is Kind.ABS and source.dtype == result.dtype != "int32" and operand.is_unscaled:
        operation = rescaling(Operation(kind, source.dtype, result.dtype), layer.rescale)
        _apply(builder, operation.but(ifm_zero_point=operand.input_zero_point), [source], result)
    else:
        _through_wide(builder, kind, layer, [source], result)


def _in_one(layer: Binary, dtype: str, result_dtype: str, scales_each: bool) -> Operation | None:
    """The operation on 8 or 16 bits that gives the same results, if there is one."""
    kind, (first, second), last = KINDS[layer.function], layer.operands, layer.rescale
    assert last
    if kind in (*_BITWISE, *_EXTREMES):
        is_bare = first == second == AS_IS and last.only_clamps and dtype == result_dtype
        return plain(kind, dtype).but(clamp=last.clamp) if is_bare else None
    if kind not in (*_SUMS, Kind.MUL):
        return None
    operation = of_binary(layer, dtype, result_dtype)
    a, b = first.lowest_terms, second.lowest_terms
    if result_dtype == "int32" and (last.lowest_terms.multiplier != 1 or layer.gain_bits):
        return None  # an operation that widens applies no multiplier
    if result_dtype == "int32":
        rounding = last.rounding if last.lowest_terms.shift else Rounding.DOUBLE
        operation = operation.but(output_scale=last.lowest_terms, rounding=rounding)
    if layer.gain_bits:
        return _with_gain(operation, layer)
    if a == b == UNIT:
        return operation
    if kind is Kind.MUL:
        return None
    is_whole = all(not s.shift and s.multiplier.bit_length() <= _MULTIPLIER_BITS for s in (a, b))
    if is_whole:
        return operation.but(scale_a=a, scale_b=b)
    if result_dtype == "int32" or not first.rounding == second.rounding == Rounding.NATURAL:
        return None
    return _rounding_once(operation, first, second, scales_each)


def _with_gain(operation: Operation, layer: Binary) -> Operation | None:
    """TFLite's sum, in which one operand is halved and the other scaled by no more."""
    (a, b), gain = (operand.scales[0] for operand in layer.operands), layer.gain_bits
    if gain != stating.addition_gain(operation.ifm_dtype) or _HALF not in (a, b):
        return None
    assert operation.output_scale
    multiplier, shift = operation.output_scale
    if a == b and (gain == 15 or multiplier % (1 << 12) == 0):
        # The 16-bit multipliers hold less gain, which these multipliers cannot notice.
        held = min(gain, 16)
        half, rest = Scale(1 << (held - 1), 0), Scale(multiplier, shift - gain + held)
        return operation.but(scale_a=half, scale_b=half, output_scale=rest)
    scaling, smaller = (OperandScaling.A, a) if b == _HALF else (OperandScaling.B, b)
    return operation.but(
        operand_scaling=scaling, scale_a=Scale(smaller.multiplier, smaller.shift - gain)
    )


def _rounding_once(
    operation: Operation, first: Rescale, second: Rescale, scales_each: bool
) -> Operation | None:
    a, b = first.lowest_terms, second.lowest_terms
    operation = operation.but(operand_rounding=Rounding.NATURAL)
    if scales_each:
        scales = {"scale_a": first.scales[0], "scale_b": second.scales[0]}
        return operation.but(operand_scaling=OperandScaling.EACH, **scales)
    if a == b:
        return _with_equal_scales(operation, a)
    # The U55 scales one operand, and shifts the other, which must be the larger, by a fixed amount.
    fixed = Scale(1 << (stating.addition_gain(operation.ifm_dtype) - 1), 0)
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
    return from_wide(builder, widened(builder, source, first), last, result)


def widened(builder: Builder, source: Strided, rescale: Rescale) -> Strided:
    if source.dtype == "int32" and rescale.is_unscaled:
        return source
    if (values := source.tensor.values) is not None:
        return Strided.of(builder.constant("operand", rescale_values(values, rescale), "int32"))
    return rescale_map(builder, source, rescale, builder.temporary("wide", source.shape, "int32"))


def _through_wide(
    builder: Builder, kind: Kind, layer: Binary | Unary, inputs: list[Strided], result: Strided
) -> None:
    rescale = layer.rescale
    assert rescale
    operation = plain(kind, "int32")
    is_scaled = kind in (*_SUMS, Kind.MUL)
    if (
        is_scaled
        and len({m.dtype for m in inputs}) == 1
        and all(o.is_unscaled for o in layer.operands)
    ):
        first, second = (each.input_zero_point for each in layer.operands)
        operation = plain(kind, inputs[0].dtype, "int32")
        operation = operation.but(ifm_zero_point=first, ifm2_zero_point=second)
    else:
        inputs = [widened(builder, *pair) for pair in zip(inputs, layer.operands, strict=True)]
    if kind is Kind.ABS:
        operation = Operation(kind, "int32", "int32", output_scale=UNIT)
    if result.dtype == "int32" and rescale.is_unscaled:
        if rescale.clamp and max(map(abs, rescale.clamp)) >= 1 << 15:
            exact = builder.temporary("exact", result.shape, "int32")
            _apply(builder, operation, inputs, exact)
            clamp_wide(builder, exact, rescale.clamp, result)
        else:
            _apply(builder, operation.but(clamp=rescale.clamp), inputs, result)
    elif is_scaled and operation.ifm_dtype == "int32" and rescale.lowest_terms.multiplier == 1:
        shifting = rescaling(operation, replace(rescale, scales=(rescale.lowest_terms,)))
        _apply(builder, shifting.but(ofm_dtype=result.dtype), inputs, result)
    else:
        exact = builder.temporary("exact", result.shape, "int32")
        _apply(builder, operation, inputs, exact)
        from_wide(builder, exact, rescale, result)


def clamp_wide(
    builder: Builder, source: Strided, ends: tuple[int, int], result: Strided
) -> Strided:
    """The NPU's own clamp has only 16 bits."""
    least, most = ends
    if most < value_range("int32")[1]:
        source = compute(builder, "capped", plain(Kind.MIN, "int32"), source, most)
    return apply(builder, plain(Kind.MAX, "int32"), source, least, result)


def _apply(builder: Builder, operation: Operation, inputs: list[Strided], result: Strided) -> None:
    if len(inputs) == 2:
        apply(builder, operation, inputs[0], inputs[1], result)
    else:
        write, read = builder.as_map(result, *inputs)
        builder.pointwise(operation.but(ifm2_dtype=None), [read], write)


@legalizes(UnaryFunction.LOOKUP, inputs=1)
def look_up(builder: Builder) -> None:
    layer, (source, result) = builder.operator(Unary), activations.ends(builder)
    if source.dtype == "int16" and len(layer.table) == 513:
        _interpolate(builder, np.array(layer.table), layer.rescale or AS_IS, source, result)
        return
    is_bytes = source.tensor.element_bytes == result.tensor.element_bytes == 1
    require(is_bytes and len(layer.table) == 256, "a table takes 8 bits to 8 bits, in 256 entries")
    activations.look_up(builder, layer.table, source, result)


def _interpolate(
    builder: Builder, knots: Ints, rescale: Rescale, source: Strided, result: Strided
) -> None:
    """The NPU's table rounds the fraction away. To keep it, look up each term of the sum."""
    # A reciprocal's table leaps at zero by more than int16 holds. TOSA leaves results there open.
    slopes = np.diff(knots).clip(*value_range("int16"))
    bases = knots[:-1]

    def looked_up(base: ArrayLike, slope: ArrayLike) -> Strided:
        pairs = np.stack(np.broadcast_arrays(base, slope, bases)[:2], axis=1)
        found = builder.temporary("found", source.shape, "int16")
        activations.look_up(builder, pairs, source, found)
        return found

    if result.dtype == "int16" and rescale.lowest_terms == Scale(1, FRACTION_BITS):
        if rescale.clamp is None:
            activations.look_up(builder, np.stack([bases, slopes], axis=1), source, result)
        else:
            rescale_map(builder, looked_up(bases, slopes), Rescale(clamp=rescale.clamp), result)
        return
    product, whole = plain(Kind.MUL, "int16", "int32"), 1 << FRACTION_BITS
    start = compute(builder, "start", product, looked_up(bases, 0), whole)
    rise = compute(builder, "rise", product, looked_up(slopes, 0), looked_up(0, whole))
    add = Binary(BinaryFunction.ADD, rescale=rescale)
    _through_wide(builder, Kind.ADD, add, [start, rise], result)
