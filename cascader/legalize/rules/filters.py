"""The weights, bias and scales of a convolution, and the ways in which rules recast them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import ArrayLike, NDArray

from cascader.device.families import Capability
from cascader.graph.tensor import Tensor
from cascader.integers import Ints
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.fixed_point import (
    quantization_of,
    rescaling,
)
from cascader.operators.layers import Rescale
from cascader.operators.npu import UNIT, Activation, Filter, Kind, Operation, Rounding, Scale

Weights = NDArray[np.int16]

MAX_WEIGHT = 255  # in magnitude, less the zero point


class Weighted(Struct, frozen=True, eq=False):
    """A convolution or depthwise operation without its window."""

    operation: Operation
    filter: Filter
    constants: tuple[Tensor, ...]  # the weights, then the bias if the model has one
    table: Tensor | None = None

    def looked_up(self, table: Tensor) -> "Weighted":
        return replace(self, operation=self.operation.but(activation=Activation.TABLE), table=table)

    def recast(self, change: Callable[[Weights], Weights], kind: Kind | None = None) -> "Weighted":
        """With its OHWI weights changed. Weights that are unknown only change shape."""
        old = self.filter
        known = old.weights is not None
        new = change(np.zeros(old.shape, np.int16) if old.weights is None else old.weights)
        outputs, height, width, inputs = new.shape
        values = np.ascontiguousarray(new) if known else None
        filter = replace(old, shape=(outputs, height, width, inputs), weights=values)
        operation = self.operation.but(kind=kind or self.operation.kind)
        return replace(self, operation=operation, filter=filter)

    def channels(self, start: int, stop: int) -> "Weighted":
        part = self.recast(lambda weights: weights[start:stop])
        return part._per_channel(lambda column: column[start:stop])

    def repeated(self, count: int) -> "Weighted":
        """With its biases and scales so many times over, for weights that were recast so."""
        return self._per_channel(lambda column: np.tile(column, count))

    def _per_channel(self, change: Callable[[Ints], Ints]) -> "Weighted":
        old = self.filter
        bias, multipliers, shifts = map(change, (old.bias, old.multipliers, old.shifts))
        return replace(self, filter=replace(old, bias=bias, multipliers=multipliers, shifts=shifts))


class Operands(NamedTuple):
    source: Tensor
    weights: Tensor
    bias: Tensor | None
    result: Tensor


def of_layer(
    builder: Builder, rescale: Rescale | None, as_ohwi: Callable[[Weights], Weights] = np.asarray
) -> Weighted:
    """From a layer whose inputs are a feature map, weights and perhaps a bias."""
    assert rescale
    operands = Operands(
        builder.input(0), builder.input(1), builder.optional_input(2), builder.output
    )
    return of(builder, operands, rescale, as_ohwi)


def of(
    builder: Builder,
    operands: Operands,
    rescale: Rescale,
    as_ohwi: Callable[[Weights], Weights] = np.asarray,
) -> Weighted:
    source, weights, bias, result = operands
    bits = accumulator_bits(source.dtype)
    operation = Operation(Kind.CONV, source.dtype, result.dtype, accumulator_bits=bits)
    operation = rescaling(operation, rescale).but(output_scale=None)
    multipliers, shifts = (np.array(each, np.int64) for each in zip(*rescale.scales, strict=True))
    return _checked(builder, operation, weights, bias, (multipliers, shifts), as_ohwi)


def _checked(
    builder: Builder,
    operation: Operation,
    weights: Tensor,
    bias: Tensor | None,
    scales: tuple[Ints, Ints],
    as_ohwi: Callable[[Weights], Weights] = np.asarray,
) -> Weighted:
    """From a model's constants, which must be within the device's limits."""
    constants = (weights, bias) if bias else (weights,)
    for tensor in constants:
        require(tensor.is_constant, f"weights and bias must be constant; {tensor.name!r} is not")
    dtype = operation.ifm_dtype
    require(dtype != "int32", "a convolution reads 8 or 16 bits, not int32")
    values = as_ohwi(_centred(weights))
    require(values.ndim == 4, f"{weights.name!r} has the wrong rank: {list(weights.shape)}")
    outputs, height, width, inputs = values.shape
    offsets = np.zeros(1) if bias is None or bias.values is None else bias.values
    columns = [np.asarray(column, np.int64).reshape(-1) for column in (offsets, *scales)]
    for name, column in zip(("biases", "scales"), columns, strict=False):
        require(len(column) in (1, outputs), f"{len(column)} {name} for {outputs} channels")
    offsets, multipliers, shifts = (np.broadcast_to(column, outputs).copy() for column in columns)
    known = None if weights.values is None else np.ascontiguousarray(values)
    ratio = builder.options.assumed_compression
    filter = Filter((outputs, height, width, inputs), known, offsets, multipliers, shifts, ratio)
    _require_no_overflow(filter, dtype, builder.device.npu.traits.wide_accumulator_bits)
    return _within_scales(builder, Weighted(operation, filter, constants))


def made_up(
    builder: Builder,
    operation: Operation,
    weights: ArrayLike,
    bias: ArrayLike = 0,
    scale: Scale = UNIT,
) -> Weighted:
    """From OHWI weights that a rule chose."""
    values = np.ascontiguousarray(weights, np.int16)
    outputs, height, width, inputs = values.shape
    offsets, multipliers, shifts = (np.full(outputs, v, np.int64) for v in (bias, *scale))
    filter = Filter((outputs, height, width, inputs), values, offsets, multipliers, shifts)
    constant = builder.constant("weights", values, "int8" if values.max() < 128 else "uint8")
    bits = accumulator_bits(operation.ifm_dtype)
    return _within_scales(
        builder, Weighted(operation.but(accumulator_bits=bits), filter, (constant,))
    )


def selecting(builder: Builder, dtype: str, picks: ArrayLike, zero_point: int = 0) -> Weighted:
    """A convolution that moves values, by OHWI weights of 0 and 1. Padding is `zero_point`."""
    points = {"ifm_zero_point": zero_point, "ofm_zero_point": zero_point}
    operation = Operation(Kind.CONV, dtype, dtype, rounding=Rounding.NATURAL)
    return made_up(builder, operation.but(**points), picks)


def accumulator_bits(dtype: str) -> int:
    return 40 if dtype == "int16" else 32


def _within_scales(builder: Builder, weighted: Weighted) -> Weighted:
    """The same results from scales that the NPU's records can hold.

    Beside wide accumulators a U85 has short multipliers. A long one is shortened if that is exact,
    and otherwise takes 32-bit accumulators, if every sum fits those.
    """
    if builder.can(Capability.LONG_MULTIPLIERS):
        return weighted
    operation, filter = weighted.operation, weighted.filter
    narrow, wide = builder.device.npu.traits.scale_bits
    if (
        operation.accumulator_bits > 32
        and (excess := int(filter.multipliers.max()).bit_length() - wide[1]) > 0
    ):
        rounds_once = operation.rounding is not Rounding.DOUBLE or filter.shifts.max() <= 31
        if (
            rounds_once
            and filter.shifts.min() >= excess
            and not (filter.multipliers % (1 << excess)).any()
        ):
            short = replace(
                filter, multipliers=filter.multipliers >> excess, shifts=filter.shifts - excess
            )
            return replace(weighted, filter=short)
        totals = (
            0
            if filter.weights is None
            else np.abs(filter.weights).sum(axis=(1, 2, 3), dtype=np.int64)
        )
        require(
            np.max(totals * (1 << 15) + np.abs(filter.bias)) < 1 << 31,
            f"sums of over 32 bits take a multiplier of at most {wide[1]} bits",
        )
        operation = operation.but(accumulator_bits=32)
    bits, _ = wide if operation.accumulator_bits > 32 else narrow
    largest = int(np.abs(filter.bias + 0.5).max())  # the half admits the least value of that type
    require(largest < 1 << (bits - 1), f"a bias has at most {bits} bits, not {largest}")
    return replace(weighted, operation=operation)


def _centred(weights: Tensor) -> Weights:
    if weights.values is None:
        return np.zeros(weights.shape, np.int16)
    quantization = quantization_of(weights)
    values = weights.values.reshape(weights.shape)
    if any(quantization.zero_points):
        points = sorted(set(quantization.zero_points))
        require(len(points) == 1, f"weights have one zero point; {weights.name!r} has {points}")
        values = values.astype(np.int64) - points[0]
    largest = max(int(values.max()), -int(values.min()))
    require(largest <= MAX_WEIGHT, f"a weight is at most {MAX_WEIGHT} in size, not {largest}")
    return values.astype(np.int16)


def _require_no_overflow(filter: Filter, dtype: str, wide_bits: int) -> None:
    largest = int(np.abs(filter.bias).max())
    require(largest < 1 << (wide_bits - 1), f"a bias has at most {wide_bits} bits, not {largest}")
    limit = 127 << (wide_bits - 24 if dtype == "int16" else 16)
    if filter.weights is not None and filter.weights[0].size * MAX_WEIGHT > limit:
        total = int(np.abs(filter.weights).sum(axis=(1, 2, 3), dtype=np.int64).max())
        require(total <= limit, f"one channel's weights sum to at most {limit}, not {total}")
