"""Shifts, and rescales of unsigned numbers: what depends on the bits that hold a value.

A U85 has an operation for each shift to the right. The rest are built in int32 from the two that
every NPU has: one to the left, which drops what leaves the word, and one to the right that rounds.
"""

import numpy as np
from msgspec.structs import replace

from cascader.device.families import Capability
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import activations, exact
from cascader.legalize.rules.elementwise import Operand, apply, compute, plain, require_broadcast
from cascader.operators.layers import AS_IS, Binary, BinaryFunction, Rescale, Unary, UnaryFunction
from cascader.operators.npu import Kind, Rounding

_NATIVE = {
    BinaryFunction.SHIFT_LEFT: Kind.SHL,
    BinaryFunction.SHIFT_DOWN: Kind.SHR,
    BinaryFunction.SHIFT_ZEROS_IN: Kind.LSR,
}


class _Int32:
    """Operations on int32. Where both operands are known, so is the result."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def __call__(self, kind: Kind, a: Operand, b: Operand, into: Strided | None = None) -> Strided:
        if into:
            return apply(self._builder, plain(kind, "int32", into.dtype), a, b, into)
        known = [each if isinstance(each, int) else each.tensor.values for each in (a, b)]
        if known[0] is None or known[1] is None or kind not in _OF_KNOWN:
            return compute(self._builder, kind, plain(kind, "int32"), a, b)
        values = _OF_KNOWN[kind](np.int64(known[0]), np.int64(known[1])).astype(np.int32)
        return Strided.of(self._builder.constant("amounts", values, "int32"))

    def down(self, a: Strided, bits: Operand, into: Strided | None = None) -> Strided:
        """Take off the half that rounding adds. Where that saturates, the result is the same."""
        half = self(Kind.SHL, self(Kind.MIN, bits, 1), self(Kind.MAX, self(Kind.SUB, bits, 1), 0))
        return self(Kind.SHR, self(Kind.SUB, a, half), bits, into)

    def zeros_in(self, a: Strided, bits: Strided, into: Strided | None = None) -> Strided:
        """Shifted down, a negative number is short by the bit just above the word, so shifted."""
        above = self(Kind.SHL, self(Kind.SHL, self.down(a, 31), self(Kind.SUB, 31, bits)), 1)
        return self(Kind.SUB, self.down(a, bits), above, into)


_OF_KNOWN: dict[Kind, np.ufunc] = {
    Kind.ADD: np.add,
    Kind.SUB: np.subtract,
    Kind.MIN: np.minimum,
    Kind.MAX: np.maximum,
    Kind.SHL: np.left_shift,
}


@legalizes(*_NATIVE, inputs=2)
def shift(builder: Builder) -> None:
    layer = builder.operator(Binary)
    a, b, result = map(Strided.of, (builder.input(0), builder.input(1), builder.output))
    require_broadcast(a, b, result)
    rescale, dtype = layer.rescale or AS_IS, a.dtype
    if layer.operands != (AS_IS, AS_IS) or a.dtype != b.dtype:
        a, b = (exact.widened(builder, *pair) for pair in zip((a, b), layer.operands, strict=True))
        dtype = "int32"
    is_bare = rescale == AS_IS and result.dtype == dtype
    shifted = result if is_bare else builder.temporary("shifted", result.shape, dtype)
    _shift(builder, layer.function, a, b, shifted)
    if not is_bare:
        exact.rescale_map(builder, shifted, rescale, result)


def _shift(
    builder: Builder, function: BinaryFunction, a: Strided, b: Strided, result: Strided
) -> None:
    operation = plain(_NATIVE[function], a.dtype)
    if function is BinaryFunction.SHIFT_DOWN:
        operation = operation.but(rounding=Rounding.FLOOR)
    if function is BinaryFunction.SHIFT_LEFT:  # a narrower result would saturate
        is_native = a.dtype == "int32"
    else:
        is_native = builder.device.npu.can(Capability.LOGIC) and builder.admission.admits(operation)
    if is_native:
        apply(builder, operation, a, b, result)
        return
    words, spare = _Int32(builder), 32 - 8 * a.tensor.element_bytes
    a, b = (exact.widened(builder, each, AS_IS) for each in (a, b))
    if function is BinaryFunction.SHIFT_DOWN:
        words.down(a, b, result)
    elif function is BinaryFunction.SHIFT_LEFT:
        words(Kind.SHR, words(Kind.SHL, a, words(Kind.ADD, b, spare)), spare, result)
    elif spare:
        words.down(words.zeros_in(words(Kind.SHL, a, spare), b), spare, result)
    else:
        words.zeros_in(a, b, result)


def keep_low_bits(builder: Builder, source: Strided, result: Strided) -> None:
    """As many as the result has, whether or not it counts them with a sign."""
    words, spare = _Int32(builder), 32 - 8 * result.tensor.element_bytes
    raised = words(Kind.SHL, exact.widened(builder, source, AS_IS), spare)
    words(Kind.SHR, raised, spare, replace(result, taken_as=result.dtype.removeprefix("u")))


@legalizes(UnaryFunction.FROM_UNSIGNED, inputs=1)
def from_unsigned(builder: Builder) -> None:
    (source, result), (rescale,) = activations.ends(builder), builder.operator(Unary).operands
    if source.tensor.element_bytes == 1:
        exact.rescale_map(builder, replace(source, taken_as="uint8"), rescale, result)
        return
    words, wide = _Int32(builder), exact.widened(builder, source, AS_IS)
    unsigned = words(Kind.SUB, wide, words(Kind.SHL, words.down(wide, 16), 16))
    if rescale.input_zero_point:
        unsigned = words(Kind.SUB, unsigned, rescale.input_zero_point)
    exact.from_wide(builder, unsigned, replace(rescale, input_zero_point=0), result)


@legalizes(UnaryFunction.TO_UNSIGNED, inputs=1)
def to_unsigned(builder: Builder) -> None:
    (source, result), (rescale,) = activations.ends(builder), builder.operator(Unary).operands
    if result.tensor.element_bytes == 1:
        exact.rescale_map(builder, source, rescale, replace(result, taken_as="uint8"))
        return
    words, zero_point = _Int32(builder), rescale.output_zero_point
    centred = Rescale(rescale.scales, rescale.rounding, rescale.input_zero_point)
    kept = builder.temporary("kept", result.shape, "int32")
    ends = -zero_point, 0xFFFF - zero_point
    exact.clamp_wide(builder, exact.widened(builder, source, centred), ends, kept)
    unsigned = words(Kind.ADD, kept, zero_point) if zero_point else kept
    keep_low_bits(builder, unsigned, result)


@legalizes(UnaryFunction.NEG_STORED, inputs=1)
def negate(builder: Builder) -> None:
    (source, result), layer = activations.ends(builder), builder.operator(Unary)
    require(source.dtype == result.dtype, f"it keeps {source.dtype}, but gives {result.dtype}")
    if source.dtype == "int8":
        entries = np.negative(np.arange(-128, 128)).astype(np.int8)
        activations.look_up(builder, entries, source, result)
        builder.state(replace(layer, table=tuple(entries.tolist())))
    else:
        negated = compute(builder, "negated", plain(Kind.SUB, source.dtype, "int32"), 0, source)
        keep_low_bits(builder, negated, result)
