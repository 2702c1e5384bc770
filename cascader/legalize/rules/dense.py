"""Matrix products: dense layers and batched products."""

import itertools
import math

import numpy as np

from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    clamp_of,
    quantization_of,
    quantize_scale,
    rescaling,
    shortened,
)
from cascader.legalize.building.strided import MAX_EXTENT, Strided, aligned_maps
from cascader.legalize.rewrites.merging import PermutedMatMul
from cascader.legalize.rules import elementwise, filters, u85, windows
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.operators.layers import BatchMatMul, Dense, Fused, Rescale
from cascader.operators.npu import UNIT, Kind, Operation, Rounding, Scale

_FEW_ROWS = 32  # up to which a product of two feature maps goes one row at a time
_FEW_BATCHES = 6  # into which more rows are cut, where memory allows


@legalizes(Dense.op_name)
def dense(builder: Builder) -> None:
    layer = builder.operator(Dense)
    source, weights, result = map(Strided.of, (builder.input(0), builder.input(1), builder.output))
    features, depth = math.prod(weights.shape[:-1]), weights.ranked(1).shape[-1]
    rows, spare = divmod(math.prod(source.shape), depth)
    require(
        not spare and rows * features == math.prod(result.shape),
        f"weights {list(weights.shape)} do not take {list(source.shape)} to {list(result.shape)}",
    )
    bias = builder.optional_input(2)
    if weights.tensor.is_constant:
        lead = source.shape[:-1] if source.shape[-1:] == (depth,) else (rows,)
        what = filters.of_layer(builder, layer.fused, layer.rescale, as_point_filter)
        across_channels(
            builder, what, source.viewed((*lead, depth)), result.viewed((*lead, features))
        )
    else:
        require(layer.rescale is None, f"weights must be constant; {weights.tensor.name!r} is not")
        matrices = (item.viewed((-1, depth)) for item in (source, weights))
        product = result.viewed((rows, features))
        _multiply_maps(builder, *matrices, result=product, bias=bias, fused=layer.fused)


def as_point_filter(weights: Weights) -> Weights:
    return weights.reshape(-1, 1, 1, weights.shape[-1])


def across_channels(
    builder: Builder, what: Operation | Weighted, source: Strided, result: Strided
) -> None:
    """Apply a 1x1 convolution or a sum along the last axis of selections of any rank."""
    depth, features = source.shape[-1], result.shape[-1]
    largest = max(depth, features)
    require(largest <= MAX_EXTENT, f"a row has at most {MAX_EXTENT} elements, not {largest}")
    result, source = builder.as_map(result, source)
    for write, read in aligned_maps(result, source, keep_depth=True):
        windows.emit(builder, what, read, write)


@legalizes(BatchMatMul.op_name, inputs=2)
def batch_matmul(builder: Builder) -> None:
    layer = builder.operator(BatchMatMul)
    result = Strided.of(builder.output).ranked(2)
    rank = len(result.shape)
    a, b = (Strided.of(builder.input(index)) for index in (0, 1))
    if isinstance(layer, PermutedMatMul):
        b = b.permuted(layer.permutation)
    a, b = a.ranked(rank), b.ranked(rank)
    swap = (*range(rank - 2), rank - 1, rank - 2)
    require(len(a.shape) == len(b.shape) == rank, "an operand has more axes than the product")
    a, b = a.permuted(swap) if layer.adjoint_a else a, b if layer.adjoint_b else b.permuted(swap)
    require(
        a.shape[-1] == b.shape[-1] and (a.shape[-2], b.shape[-2]) == result.shape[-2:],
        f"rows {list(a.shape)} and {list(b.shape)} have no product {list(result.shape)}",
    )
    a = builder.gathered(a)
    if b.tensor.is_constant and math.prod(b.shape[:-2]) == 1:

        def as_ohwi(weights: Weights) -> Weights:
            return as_point_filter(weights if layer.adjoint_b else weights.swapaxes(-1, -2))

        across_channels(builder, filters.of_layer(builder, Fused.NONE, None, as_ohwi), a, result)
        return
    if builder.has_u85 and b.tensor.values is not None:  # in the order and the type that it takes
        values = b.tensor.values.reshape(-1)
        rows = np.lib.stride_tricks.as_strided(
            values, b.shape, np.multiply(b.strides, values.itemsize)
        )
        b = Strided.of(builder.constant("rows", rows, a.dtype))
    _multiply_maps(builder, a, builder.gathered(b), result=result)


def _multiply_maps(
    builder: Builder,
    *matrices: Strided,
    result: Strided,
    bias: Tensor | None = None,
    fused: Fused = Fused.NONE,
) -> None:
    """`multiply_rows` with TFLite's arithmetic for the layer's tensors."""
    a, b = matrices
    source, weights = builder.input(0), builder.input(1)
    require(len(quantization_of(weights).scales) == 1, f"{weights.name!r} has several scales")
    require(fused is not Fused.TANH, "the NPU fuses no tanh into a product")
    scale = quantize_scale(filters.real_scales(source, weights, result.tensor)[0])
    first, second, last = (quantization_of(t).zero_point for t in (source, weights, result.tensor))
    rounding = Rounding.DOUBLE
    if a.dtype == "int16":
        scale, rounding = Scale(*map(int, shortened(*scale))), Rounding.NATURAL
    rescale = Rescale((scale,), rounding, first, last, clamp_of(fused, result.tensor))
    multiply_rows(builder, a, b, result, rescale, second, bias)


def multiply_rows(
    builder: Builder,
    a: Strided,
    b: Strided,
    result: Strided,
    rescale: Rescale,
    b_zero_point: int,
    bias: Tensor | None = None,
) -> None:
    """`result[..., i, j]` from row i of `a` and row j of `b`, whose leading axes broadcast."""
    if bias:
        require(bias.dtype == "int32", f"the bias of two feature maps is int32, not {bias.dtype}")
        require(a.dtype == "int8", f"two feature maps take a bias as int8, not {a.dtype}")
    sums = builder.temporary("sums", result.shape, "int32") if bias else result
    own = Rescale((UNIT,), Rounding.NATURAL, rescale.input_zero_point) if bias else rescale
    if builder.has_u85:
        u85.multiply(builder, a, b, sums, own, b_zero_point)
    else:
        for index in itertools.product(*map(range, result.shape[:-2])):
            left, right = (m[tuple(np.mod(index, m.shape[:-2]).tolist())] for m in (a, b))
            _multiply_by_rows(builder, left, right, sums[index], own, b_zero_point)
    if bias:
        add = elementwise.plain(Kind.ADD, "int32")
        biased = elementwise.compute(builder, "biased", add, sums, Strided.of(bias))
        ending = rescale.output_zero_point, rescale.clamp, rescale.rounding
        elementwise.scale_wide(builder, biased, rescale.scales[0], result, *ending)


def _multiply_by_rows(
    builder: Builder, a: Strided, b: Strided, result: Strided, rescale: Rescale, b_zero_point: int
) -> None:
    """Weights must be encoded ahead of time, so this multiplies by one row at a time and sums."""
    require(a.dtype == b.dtype == "int8", f"two feature maps multiply as int8, not {a.dtype}")
    points = [rescale.input_zero_point, b_zero_point]
    total = rescaling(Operation(Kind.REDUCE_SUM, "int32", result.dtype), rescale)
    total, columns = total.but(ifm_zero_point=0), result
    batch = _batch_rows(a, b) if builder.rewrites("batched-products") else 0
    if batch or a.shape[0] < b.shape[0]:
        a, b, columns, points = b, a, result.permuted((1, 0)), points[::-1]
    product = elementwise.plain(Kind.MUL, "int8", "int32")
    product = product.but(ifm_zero_point=points[0], ifm2_zero_point=points[1])
    if batch:
        _multiply_batches(builder, (product, total), (a, b), result, batch)
    else:
        for row in range(b.shape[0]):
            terms = elementwise.compute(builder, "terms", product, a, b[row])
            across_channels(builder, total, terms, columns[:, row : row + 1])


def _batch_rows(a: Strided, b: Strided) -> int:
    """How many rows of `a` to multiply at once, or 0 if a row of either at a time is as good.

    Only one operand can be broadcast, so `b` is repeated for each. The repeats take no more memory
    than twice `a` or twice the result.
    """
    (rows, depth), columns = a.shape, b.shape[0]
    count = max(min(ceil_div(rows, _FEW_BATCHES), 2 * rows // min(depth, columns)), 1)
    operations = 2 * ceil_div(rows, count) + count.bit_length()
    return count if rows > _FEW_ROWS and operations < 2 * columns else 0


def _multiply_batches(
    builder: Builder,
    operations: tuple[Operation, Operation],
    matrices: tuple[Strided, Strided],
    sums: Strided,
    count: int,
) -> None:
    """`sums[i, j]` from row j of the first matrix and row i of the second, `count` rows at once."""
    (product, total), (a, b) = operations, matrices
    (rows, depth), repeated = b.shape, a.ranked(3)
    if count > 1:
        repeated = builder.temporary("repeated", (count, *a.shape), a.dtype)
        builder.copy(a, repeated[0])
        for done in (1 << n for n in range((count - 1).bit_length())):
            builder.copy(repeated[: min(done, count - done)], repeated[done : 2 * done])
    for start in range(0, rows, count):
        batch = b[start : start + count].viewed((-1, 1, depth))
        size = batch.shape[0]
        terms = elementwise.compute(builder, "terms", product, repeated[:size], batch)
        across_channels(builder, total, terms, sums[start : start + size].viewed((size, -1, 1)))
