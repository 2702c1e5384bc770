"""A pool over a whole image, a few rows at a time.

The first step rounds nothing and can be striped, so the image need never exist. It also leaves less
of the array idle, which computes four pixels at once where a global pool has only one.
"""

from cascader.device.datapath import SUBKERNEL
from cascader.device.families import Capability
from cascader.integers import ceil_div
from cascader.legalize.building.builder import Builder
from cascader.legalize.building.fixed_point import reciprocal, value_range
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import elementwise, windows
from cascader.legalize.rules.windows import WindowAxis
from cascader.operators.geometry import Window
from cascader.operators.npu import UNIT, Kind, Operation, Rounding, Scale

_MANY_ROWS, _MANY_PIXELS = 12, 100
# For more, 31 bits of a reciprocal do not round every 16-bit average rightly in one step.
_MOST_WIDE_TAPS = 181


def slide(
    builder: Builder,
    pool: Operation,
    source: Strided,
    result: Strided,
    y: WindowAxis,
    x: WindowAxis,
) -> None:
    """`windows.slide`, in two steps if the window is the whole of a tall image."""
    height, width, depth = source.shape
    spans_image = (y.taps, x.taps) == (height, width) and not (y.before or x.before)
    is_global = spans_image and result.shape[:2] == (1, 1)
    is_tall = _MANY_ROWS <= height <= windows.MAX_POOL_HEIGHT and height * width >= _MANY_PIXELS
    # Taller groups need a taller ring of the image, and leave fewer sums.
    rows = min(range(1, windows.MAX_STRIDE + 1), key=lambda n: n * width + 2 * height / n)
    has_stride = pool.kind is Kind.MAX_POOL or builder.can(Capability.STRIDED_SUMS)
    if not has_stride and width <= SUBKERNEL:
        rows = 1  # Vela's sums have a stride only if their window runs in pieces
    first = None
    if is_global and is_tall and builder.rewrites("row-pools"):
        first = _first_step(builder, pool, rows * width, height * width)
    # On a narrow image the extra operations cost more than they save. And no pool reads 32 bits.
    is_slower = first and (width < _MANY_ROWS or first.ofm_dtype == "int32")
    if first is None or (is_slower and not builder.is_lean()):
        windows.slide(builder, pool, source, result, y, x)
        return
    groups = builder.temporary("rows", (ceil_div(height, rows), 1, depth), first.ofm_dtype)
    # Spare rows go first: a cascade keeps pace with its last Part.
    if spare := height % rows:
        windows.emit(builder, first, source[:spare], groups[:1], Window(spare, width))
    window = Window(rows, width, stride_y=rows)
    windows.emit(builder, first, source[spare:], groups[bool(spare) :], window)
    if first.ofm_dtype == "int32":
        _finish_wide(builder, pool, groups, result, height * width)
    else:
        last = pool.but(ifm_dtype=first.ofm_dtype, ifm_zero_point=0)
        windows.emit(builder, last, groups, result, Window(groups.shape[0]))


def _first_step(builder: Builder, pool: Operation, taps: int, all_taps: int) -> Operation | None:
    dtype, zero_point = pool.ifm_dtype, pool.ifm_zero_point
    first = Operation(pool.kind, dtype, dtype, output_scale=UNIT, rounding=Rounding.NATURAL)
    if pool.kind is Kind.MAX_POOL:
        return None if zero_point else first
    if pool.output_scale is None:
        return None
    first = first.but(ifm_zero_point=zero_point)
    least, most = (taps * (end - zero_point) for end in value_range(dtype))
    if -(1 << 15) <= least <= most < 1 << 15:
        return first.but(ofm_dtype="int16")
    first = first.but(ofm_dtype="int32")
    fits = dtype == "int16" and _wide_scale(pool, all_taps) and builder.admission.admits(first)
    return first if fits else None


def _wide_scale(pool: Operation, taps: int) -> Scale | None:
    """The pool's scale for a product of int32, which rounds twice unless it shifts by 31."""
    if pool.rounding is Rounding.DOUBLE:
        return pool.output_scale
    is_average = pool.output_scale == reciprocal(taps) and pool.rounding is Rounding.NATURAL
    return Scale((1 << 31) // taps + 1, 31) if is_average and taps <= _MOST_WIDE_TAPS else None


def _finish_wide(
    builder: Builder, pool: Operation, sums: Strided, result: Strided, taps: int
) -> None:
    add, odd = elementwise.plain(Kind.ADD, "int32"), list[Strided]()
    while half := sums.shape[0] // 2:
        odd += [sums[-1:]] * (sums.shape[0] % 2)
        sums = elementwise.compute(builder, "sums", add, sums[:half], sums[half : 2 * half])
    for row in odd:
        sums = elementwise.compute(builder, "sums", add, sums, row)
    scale = _wide_scale(pool, taps)
    assert scale is not None
    elementwise.scale_wide(builder, sums, scale, result, pool.ofm_zero_point, pool.clamp)
