"""Matrix products: dense layers and batched products."""

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.device.families import Capability
from cascader.graph.tensor import Tensor
from cascader.integers import ceil_div
from cascader.legalize.building import stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.constraints import sum_limits
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.fixed_point import (
    quantization_of,
    rescaling,
)
from cascader.legalize.building.strided import MAX_EXTENT, Strided, aligned_maps
from cascader.legalize.rules import elementwise, filters, u85, windows
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.operators.layers import BatchMatMul, Dense, Rescale
from cascader.operators.npu import UNIT, Kind, Operation, Rounding

_FEW_ROWS = 32  # up to which a product of two feature maps goes one row at a time
_FEW_MATRICES = 16  # beyond which a U85 takes constant ones in one product
_FEW_BATCHES = 6  # into which more rows are cut, where memory allows


@legalizes(Dense.op_name)
def dense(builder: Builder) -> None:
    rescale = builder.state(stating.weighted(builder)).rescale
    assert rescale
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
        what = filters.of_layer(builder, rescale, as_point_filter)
        across_channels(
            builder, what, source.viewed((*lead, depth)), result.viewed((*lead, features))
        )
    else:
        a, b = (item.viewed((-1, depth)) for item in (source, weights))
        zero_point = quantization_of(weights.tensor).zero_point
        multiply_rows(builder, a, b, result.viewed((rows, features)), rescale, zero_point, bias)


def as_point_filter(weights: Weights) -> Weights:
    return weights.reshape(-1, 1, 1, weights.shape[-1])


def across_channels(
    builder: Builder, what: Operation | Weighted, source: Strided, result: Strided
) -> None:
    """Apply a 1x1 convolution or a sum along the last axis of selections of any rank."""
    depth, features = source.shape[-1], result.shape[-1]
    if isinstance(what, Weighted) and what.operation.kind is Kind.CONV and features > MAX_EXTENT:
        for start in range(0, features, MAX_EXTENT):
            count = min(features - start, MAX_EXTENT)
            piece = what.channels(start, start + count)
            across_channels(builder, piece, source, result.narrowed(-1, start, count))
        return
    largest = max(depth, features)
    require(largest <= MAX_EXTENT, f"a row has at most {MAX_EXTENT} elements, not {largest}")
    result, source = builder.as_map(result, source)
    for write, read in aligned_maps(result, source, keep_depth=True):
        windows.emit(builder, what, read, write)


@legalizes(BatchMatMul.op_name, inputs=2, constraint=sum_limits)
def batch_matmul(builder: Builder) -> None:
    layer = builder.state(stating.matrix_product(builder))
    assert layer.rescale
    result = Strided.of(builder.output).ranked(2)
    rank = len(result.shape)
    a, b = (Strided.of(builder.input(index)) for index in (0, 1))
    if layer.permutation:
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
    if b.tensor.is_constant and _by_weights(builder, layer, a, b, result):
        return
    if builder.can(Capability.MATRIX_PRODUCTS) and b.tensor.values is not None:
        # In the order and the type that it takes.
        b = Strided.of(builder.constant("rows", _values(b), a.dtype))
    multiply_rows(builder, a, builder.gathered(b), result, layer.rescale, layer.second_zero_point)


def _by_weights(
    builder: Builder, layer: BatchMatMul, a: Strided, b: Strided, result: Strided
) -> bool:
    """Take each matrix of a constant as a convolution's weights, if they can be and it pays."""
    assert layer.rescale
    count, zero_point = math.prod(b.shape[:-2]), layer.second_zero_point

    def as_ohwi(weights: Weights) -> Weights:
        return as_point_filter(weights if layer.adjoint_b else weights.swapaxes(-1, -2))

    is_small = b.tensor.element_bytes == 1
    if count == 1 and b.tensor.quantization and (is_small or a.dtype != b.dtype):
        across_channels(builder, filters.of_layer(builder, layer.rescale, as_ohwi), a, result)
        return True
    if (
        b.tensor.values is None
        or not is_small
        or (count > _FEW_MATRICES and builder.can(Capability.MATRIX_PRODUCTS))
    ):
        return False
    for index in itertools.product(*map(range, result.shape[:-2])):
        left, right = (_matrix(item, index) for item in (a, b))
        weights = builder.constant("weights", _values(right).astype("int16") - zero_point, "int16")
        operands = filters.Operands(a.tensor, weights, None, result.tensor)
        what = filters.of(builder, operands, layer.rescale, as_point_filter)
        across_channels(builder, what, left, result[index])
    return True


def _values(constant: Strided) -> NDArray[Any]:
    values = np.ravel(np.asarray(constant.tensor.values))[constant.offset :]
    strides = np.multiply(constant.strides, values.itemsize).tolist()
    return np.lib.stride_tricks.as_strided(values, constant.shape, strides)


def _matrix(batch: Strided, index: tuple[int, ...]) -> Strided:
    """Its leading axes broadcast."""
    return batch[tuple(np.mod(index, batch.shape[:-2]).astype(int).tolist())]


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
    require(len(rescale.scales) == 1, f"{b.tensor.name!r} has several scales")
    if bias:
        require(bias.dtype == "int32", f"the bias of two feature maps is int32, not {bias.dtype}")
        require(a.dtype == "int8", f"two feature maps take a bias as int8, not {a.dtype}")
    sums = builder.temporary("sums", result.shape, "int32") if bias else result
    own = Rescale((UNIT,), Rounding.NATURAL, rescale.input_zero_point) if bias else rescale
    if builder.can(Capability.MATRIX_PRODUCTS):
        u85.multiply(builder, a, b, sums, own, b_zero_point)
    else:
        for index in itertools.product(*map(range, result.shape[:-2])):
            left, right = (_matrix(item, index) for item in (a, b))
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
