"""The index of the largest element, or of the first among equals.

Each element gets a rank, in which a countdown from the first index breaks ties. The countdown of
the best rank then gives the index.
"""

import math

import numpy as np

from cascader.legalize.building import constraints
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import MAX_EXTENT, Strided
from cascader.legalize.rules import dense, elementwise, filters, windows
from cascader.legalize.rules.pooling import arranged, maximum, pool
from cascader.operators.geometry import Window
from cascader.operators.layers import Reduce
from cascader.operators.npu import Activation, Kind, Operation, Rounding, Scale

_SEGMENT = 128  # values of int16 that share an entry of a table
_MANY_PIXELS = 256
_SINKING = 1 << 14  # for each step short of the largest; the countdown must stay below it


@legalizes("arg_max", inputs=1, constraint=constraints.index_limits)
def arg_max(builder: Builder) -> None:
    source, result = arranged(
        builder, builder.input(), builder.operator(Reduce).axes, builder.output
    )
    require(source.dtype != "int32", "it compares 8 or 16 bits, not int32")
    count = math.prod(source.shape) // math.prod(result.shape)
    if count > _SINKING:
        _in_32_bits(builder, source, result)
        return
    if _takes_pools(builder, source, result):
        best = _countdown_by_pools(builder, source)
    else:
        best = _countdown_by_sinking(builder, source, result.shape)
    if result.dtype != "int64":
        subtract = elementwise.plain(Kind.SUB, "int16", result.dtype)
        elementwise.apply(builder, subtract, count - 1, best, result)
        return
    # The low and the high word of each index are two channels of int32.
    lead = result.shape[:2] if result.shape[2] == 1 else (-1, result.shape[2])
    best = best.viewed((*lead, 1))
    words = Strided(result.tensor, (*best.shape[:2], 2), 0, (2 * best.shape[1], 2, 1))
    operation = Operation(Kind.CONV, "int16", "int32", rounding=Rounding.NATURAL)
    widen = filters.made_up(builder, operation, [[[[-1]]], [[[0]]]], bias=[count - 1, 0])
    dense.across_channels(builder, widen, best, words)


def _takes_pools(builder: Builder, source: Strided, result: Strided) -> bool:
    height, width, count = source.shape
    is_image = result.shape == (height, width, 1) and height * width >= _MANY_PIXELS
    fits = source.tensor.element_bytes == 1 and 1 < count <= _SEGMENT
    fits = fits and width * math.prod(_strides(count)) <= MAX_EXTENT
    return is_image and fits and builder.rewrites("ranked-arg-max")


def _strides(count: int) -> list[int]:
    """The fewest of 2 and 3 whose product is at least `count`, and among those the least."""
    pools = next(n for n in range(1, count) if 3**n >= count)
    threes = next(n for n in range(pools + 1) if 3**n << (pools - n) >= count)
    return [3] * threes + [2] * (pools - threes)


def _countdown_by_pools(builder: Builder, source: Strided) -> Strided:
    """For an image of classes. The value takes the high bits of a rank, and the countdown the low.

    A pool does not cross channels, so it reads each pixel as two or three narrower ones. The last
    class is repeated until their number divides that way.
    """
    height, width, count = source.shape
    strides = _strides(count)
    classes = np.arange(math.prod(strides)).clip(max=count - 1)
    centre = 128 if source.dtype == "uint8" else 0
    widen = Operation(Kind.CONV, source.dtype, "int16", ifm_zero_point=centre)
    weights = np.eye(count)[classes].reshape(-1, 1, 1, count) * _SEGMENT
    ranks = builder.temporary("ranks", (height, width, len(classes)), "int16")
    windows.emit(
        builder, filters.made_up(builder, widen, weights, count - 1 - classes), source, ranks
    )
    for stride in strides:
        narrower = ranks.viewed((height, width * stride, -1))
        ranks = builder.temporary("ranks", (height, width, narrower.shape[2]), "int16")
        window = Window(1, stride, stride_x=stride)
        windows.emit(builder, pool(Kind.MAX_POOL, "int16"), narrower, ranks, window)
    # Each segment of the table rises from 0 by one at a time, and so keeps the low bits.
    table = builder.constant("table", [[0, _SEGMENT]] * ((1 << 16) // _SEGMENT), "int16")
    low_bits = pool(Kind.AVERAGE_POOL, "int16").but(activation=Activation.TABLE)
    best = builder.temporary("best", ranks.shape, "int16")
    builder.pointwise(low_bits, [ranks], best, table=table)
    return best


def _countdown_by_sinking(builder: Builder, source: Strided, shape: tuple[int, ...]) -> Strided:
    """Elements short of the largest sink below zero, and the rest are left with the countdown."""
    dtype, along = source.dtype, tuple(m // n for m, n in zip(source.shape, shape, strict=True))
    if dtype == "uint8" and not builder.admission.admits(
        elementwise.plain(Kind.SUB, dtype, "int16")
    ):
        source, dtype = builder.as_signed(source), "int8"
    largest = maximum(builder, source, builder.temporary("largest", shape, dtype))
    weight = Scale(_SINKING, 0)
    sink = elementwise.plain(Kind.SUB, dtype, "int16").but(scale_a=weight, scale_b=weight)
    sunk = elementwise.compute(builder, "sunk", sink, source, largest)
    countdown = builder.constant(
        "countdown", np.arange(math.prod(along))[::-1].reshape(along), "int16"
    )
    add = elementwise.plain(Kind.ADD, "int16")
    ranks = elementwise.compute(builder, "ranks", add, sunk, Strided.of(countdown))
    return maximum(builder, ranks, builder.temporary("best", shape, "int16"))


def _in_32_bits(builder: Builder, source: Strided, result: Strided) -> None:
    """The same, for a countdown too long for int16, as over a vocabulary."""
    along = tuple(m // n for m, n in zip(source.shape, result.shape, strict=True))
    count, plain = math.prod(along), elementwise.plain
    ranks = builder.as_signed(source) if source.dtype == "uint8" else source
    largest = maximum(builder, ranks, builder.temporary("largest", result.shape, ranks.dtype))
    ranks = elementwise.compute(
        builder, "short", plain(Kind.SUB, ranks.dtype, "int32"), ranks, largest
    )
    countdown = builder.constant("countdown", np.arange(count)[::-1].reshape(along), "int32")
    for kind, operand in ((Kind.MAX, -1), (Kind.MUL, count), (Kind.ADD, Strided.of(countdown))):
        ranks = elementwise.compute(builder, "ranks", plain(kind, "int32"), ranks, operand)
    best = maximum(builder, ranks, builder.temporary("best", result.shape, "int32"))
    if result.dtype == "int64":
        best, words = best.viewed((-1, 1)), result.viewed((-1,)).words()
        elementwise.apply(builder, plain(Kind.MUL, "int32"), best, 0, words[:, 1:])
        result = words[:, :1]
    elementwise.apply(builder, plain(Kind.SUB, "int32"), count - 1, best, result)
