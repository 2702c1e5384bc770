"""Softmax in TFLite's fixed point, from tables, shifts and 32-bit products.

Temporaries are as wide as the input or hold one number a row, and rows are independent, so the
whole chain can be cascaded.
"""

import math
from functools import partial

import numpy as np

from cascader.device.families import Capability
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    high_product,
    quantization_of,
    quantize_scale,
    shift_right,
    value_range,
)
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules import dense, elementwise, filters, pooling, tables
from cascader.legalize.rules.elementwise import Operand, plain
from cascader.operators.layers import Softmax
from cascader.operators.npu import UNIT, Kind, Operation, Rounding

_SUM_BITS = 12  # of headroom in the sum of 8-bit exponentials
# From this many rows and classes on, the numbers of the rows are worked on side by side.
_MANY_ROWS, _MANY_CLASSES = 32, 16


@legalizes(Softmax.op_name, inputs=1)
def softmax(builder: Builder) -> None:
    layer = builder.operator(Softmax)
    if layer.exponentials:
        _with_exponentials(builder, np.array(layer.exponentials, np.int64))
        return
    scale = layer.beta * quantization_of(builder.input()).scale
    require(0 < scale < math.inf, f"beta times the input scale is positive, not {scale}")
    if builder.input().dtype == "int16":
        _sixteen_bit(_Steps(builder), scale, *_as_maps(builder))
    else:
        _with_exponentials(builder, tables.exponentials(scale))


def _with_exponentials(builder: Builder, entries: Ints) -> None:
    """Legalize a softmax of 8 bits, given its exponentials as `tables.exponentials` makes them."""
    source, result = _as_maps(builder)
    if source.shape[2] == 2 and result.tensor.element_bytes == 1:
        _two_classes(builder, entries, source, result)
    else:
        _eight_bit(_Steps(builder), entries, source, result)


def _as_maps(builder: Builder) -> tuple[Strided, Strided]:
    source, result = (Strided.of(t).ranked(3) for t in (builder.input(), builder.output))
    require(source.shape == result.shape, f"it keeps the shape {list(source.shape)}")
    _require_probabilities(source.dtype, result.tensor)
    classes = source.shape[-1]
    require(classes <= MAX_EXTENT, f"a row has at most {MAX_EXTENT} classes, not {classes}")
    stacked = (item.viewed((-1, *source.shape[-2:])) for item in (source, result))
    source, result = builder.as_map(*stacked)
    height, width, _ = source.shape
    is_squat = height < _MANY_ROWS <= min(width, classes) and height * width <= MAX_EXTENT
    if (
        is_squat
        and builder.rewrites("tall-softmax")
        and not builder.can(Capability.MATRIX_PRODUCTS)
    ):
        # As in attention, where the thinnest stripe would otherwise be a whole head.
        return source.viewed((-1, 1, classes)), result.viewed((-1, 1, classes))
    return source, result


def _require_probabilities(dtype: str, result: Tensor) -> None:
    forms = {
        ("int8", "int8"): (256, -128),
        ("uint8", "uint8"): (256, 0),
        ("int8", "int16"): (65536, -32768),
        ("int16", "int16"): (32768, 0),
    }
    require((dtype, result.dtype) in forms, f"it does not take {dtype} to {result.dtype}")
    steps, zero_point = forms[dtype, result.dtype]
    if found := result.quantization:
        require(
            math.isclose(found.scale * steps, 1, rel_tol=0.005) and found.zero_point == zero_point,
            f"it gives steps of 1/{steps} from {zero_point}, "
            f"not of {found.scale} from {found.zero_point}",
        )


class _Steps:
    """Operations on int32 temporaries."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def __call__(self, name: str, kind: Kind, a: Operand, b: Operand, shift: int = 0) -> Strided:
        return elementwise.compute(self.builder, name, plain(kind, "int32", shift=shift), a, b)

    def row_maxima(self, source: Strided) -> Strided:
        largest = self.builder.temporary("largest", (*source.shape[:2], 1), source.dtype)
        return pooling.maximum(self.builder, source, largest)

    def row_sums(self, terms: Strided) -> Strided:
        sums = self.builder.temporary("sum", (*terms.shape[:2], 1), "int32")
        operation = Operation(
            Kind.REDUCE_SUM, terms.dtype, "int32", output_scale=UNIT, rounding=Rounding.NATURAL
        )
        return pooling.sum_channels(self.builder, operation, terms, sums)

    def leading_zeros(self, source: Strided) -> Strided:
        count = self.builder.temporary("zeros", source.shape, "int32")
        write, read = self.builder.as_map(count, source)
        self.builder.pointwise(Operation(Kind.CLZ, "int32", "int32"), [read], write)
        return count


def _is_large(source: Strided) -> bool:
    return source.shape[0] * source.shape[1] >= _MANY_ROWS and source.shape[2] >= _MANY_CLASSES


def _side_by_side(column: Strided) -> Strided:
    """One number a row would use one lane of the NPU. As channels they fill them all."""
    lanes = math.gcd(math.prod(column.shape), 16)
    return column.viewed((-1, lanes) if lanes >= 8 else (-1,))


def _eight_bit(step: _Steps, entries: Ints, source: Strided, result: Strided) -> None:
    builder, largest = step.builder, step.row_maxima(source)

    def looked_up(name: str, entries: Ints) -> Strided:
        subtract = plain(Kind.SUB, source.dtype, "int32").but(ofm_zero_point=127)
        table = builder.constant("table", entries, "int32")
        return elementwise.compute(builder, name, subtract, source, largest, table)

    if _is_large(source):  # a second table spares keeping the exponentials, four bytes each
        exponentials = None
        sums = step.row_sums(looked_up("terms", shift_right(entries, _SUM_BITS)))
        # A U85 cascades this between two products, for which each Part must keep the rows' order.
        sums = sums if builder.can(Capability.MATRIX_PRODUCTS) else _side_by_side(sums)
    else:
        exponentials = looked_up("exp", entries)
        sums = step.row_sums(step("terms", Kind.SHR, exponentials, _SUM_BITS))
    zeros = step.leading_zeros(sums)
    normal = step("normal", Kind.SHL, sums, step("headroom", Kind.SUB, zeros, 1))
    inverse = _reciprocal(step, normal).viewed(largest.shape)
    bits = _SUM_BITS + 31 - 8 * result.tensor.element_bytes
    shift = step("shift", Kind.SUB, bits, zeros).viewed(largest.shape)
    shares = step("shares", Kind.MUL, exponentials or looked_up("exp", entries), inverse, 30)
    least = value_range(result.dtype)[0]
    if result.dtype == "int16":  # Vela, too, adds so large a zero point apart
        shifted = step("shifted", Kind.SHR, shares, shift)
        elementwise.apply(builder, plain(Kind.ADD, "int32", "int16"), shifted, least, result)
    else:
        narrow = plain(Kind.SHR, "int32", result.dtype).but(ofm_zero_point=least)
        elementwise.apply(builder, narrow, shares, shift, result)


def _reciprocal(step: _Steps, normal: Strided) -> Strided:
    """Newton's method, for `normal` from 1/2 to 1 in Q0.31."""
    product = partial(step, "product", Kind.MUL, shift=31)
    x = step("guess", Kind.ADD, product(normal, tables.FIRST_SLOPE), tables.FIRST_OFFSET)
    for _ in range(tables.NEWTON_ROUNDS):
        error = step("error", Kind.SUB, tables.NEWTON_ONE, product(x, normal))
        x = step("guess", Kind.ADD, x, step("change", Kind.MUL, product(x, error), 4))
    return x


def _probabilities(own: Ints, other: Ints) -> Ints:
    """What `_eight_bit` makes of one exponential beside one other, in 256ths."""
    sums = shift_right(own, _SUM_BITS) + shift_right(other, _SUM_BITS)
    zeros = 32 - np.frexp(sums)[1].astype(np.int64)
    normal = sums << (zeros - 1)
    x = tables.newton_reciprocal(normal)
    return np.minimum(shift_right(high_product(own, x, 30), _SUM_BITS + 23 - zeros), 255)


def _two_classes(builder: Builder, lower: Ints, source: Strided, result: Strided) -> None:
    """Each result depends only on the difference of the two scores, so tables can hold it."""
    upper, dtype = np.full_like(lower, lower[-1]), source.dtype
    behind, ahead = _probabilities(lower, upper), _probabilities(upper, lower)[::-1]
    least = value_range(dtype)[0]

    def look_up(entries: Ints, first_difference: int, into: Strided) -> Strided:
        operation = Operation(Kind.CONV, dtype, dtype, ofm_zero_point=least)
        weights = np.reshape([1, -1, -1, 1], (2, 1, 1, 2))
        what = filters.made_up(builder, operation, weights, bias=-first_difference)
        table = builder.constant("table", entries, dtype)
        dense.across_channels(builder, what.looked_up(table), source, into)
        return into

    if behind[0] == behind[127] and ahead[127] == ahead[-1]:  # settled within one table
        look_up(np.append(behind[127:], ahead[1:128]) + least, -128, result)
        return
    low = look_up(behind + least, -255, builder.temporary("low", result.shape, dtype))
    high = look_up(ahead - ahead[0], 0, builder.temporary("high", result.shape, dtype))
    elementwise.apply(builder, plain(Kind.ADD, dtype), low, high, result)


def _sixteen_bit(step: _Steps, scale: float, source: Strided, result: Strided) -> None:
    builder, span = step.builder, 65535
    exponential, reciprocal = tables.softmax_curves()

    def looked_up(kind: Kind, a: Strided, b: int, entries: Ints) -> Strided:
        table = builder.constant("table", entries, "int16")
        return elementwise.compute(builder, "curve", plain(kind, "int32", "int16"), a, b, table)

    subtract = plain(Kind.SUB, "int16", "int32")
    below = elementwise.compute(builder, "below", subtract, source, step.row_maxima(source))
    multiplier, shift = quantize_scale(scale / (10 / span))
    powers = step("powers", Kind.MUL, below, multiplier, shift)
    exponentials = looked_up(Kind.ADD, powers, 32767, exponential)
    sums = step.row_sums(exponentials)
    zeros = step.leading_zeros(sums)
    normal = step("normal", Kind.SHL, sums, step("headroom", Kind.SUB, zeros, 1))
    fraction = step("fraction", Kind.SHR, normal, 14)
    inverse = looked_up(Kind.SUB, fraction, 3 << 15, reciprocal)
    shares = elementwise.compute(
        builder, "shares", plain(Kind.MUL, "int16", "int32"), exponentials, inverse
    )
    narrow = plain(Kind.SHR, "int32", "int16")
    elementwise.apply(builder, narrow, shares, step("shift", Kind.SUB, 31, zeros), result)
