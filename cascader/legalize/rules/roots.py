"""The reciprocal square root of 16 bits, by TFLite Micro's own steps.

A table with interpolation, which LiteRT and Vela use, is far off near zero.
"""

from cascader.legalize.building.builder import Builder
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import elementwise, tables
from cascader.legalize.rules.elementwise import Operand, plain
from cascader.operators.npu import Kind, Operation, Scale

_ONE, _THREE_HALVES = 1 << 28, 3 << 27  # in Q3.28


def reciprocal_root(builder: Builder, scale: Scale, source: Strided, result: Strided) -> None:
    """What `tables.reciprocal_root` computes. `scale` is that of `tables.root_scale`."""

    def step(kind: Kind, a: Operand, b: Operand, shift: int = 0) -> Strided:
        return elementwise.compute(builder, "root", plain(kind, "int32", shift=shift), a, b)

    def product(a: Operand, b: Operand) -> Strided:
        return step(Kind.MUL, a, b, 31)

    def narrow(kind: Kind, a: Operand, b: Operand, dtype: str = "int16") -> Strided:
        return elementwise.compute(builder, "edge", plain(kind, "int16", dtype), a, b)

    values = narrow(Kind.ADD, narrow(Kind.MAX, source, 1), 0, "int32")
    zeros = builder.temporary("zeros", values.shape, "int32")
    write, read = builder.as_map(zeros, values)
    builder.pointwise(Operation(Kind.CLZ, "int32", "int32"), [read], write)
    # The pairs of bits by which a value can grow and stay below 2**29. The shift rounds up.
    pairs = step(Kind.SHR, step(Kind.SUB, zeros, 4), 1)
    half = step(Kind.SHR, step(Kind.SHL, values, step(Kind.ADD, pairs, pairs)), 2)
    error = step(Kind.SUB, _THREE_HALVES >> 3, product(half, _ONE))  # the first guess is 1
    x = step(Kind.MUL, error, 8)
    for _ in range(tables.ROOT_ROUNDS - 1):
        cube = step(Kind.MUL, product(product(x, x), x), 64)
        x = step(Kind.MUL, step(Kind.SUB, product(x, _THREE_HALVES), product(half, cube)), 8)
    roots = step(Kind.SHR, product(x, round(2**30.5)), step(Kind.SUB, 22, pairs))
    scaled = builder.temporary("scaled", result.shape, "int16")
    elementwise.scale_wide(builder, roots, scale, scaled)
    most_at_zero = narrow(Kind.MUL, narrow(Kind.SUB, 1, source), (1 << 15) - 1)
    elementwise.apply(builder, plain(Kind.MAX, "int16"), scaled, most_at_zero, result)
