"""Tensors, and the strided regions of them that the NPU reads and writes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cascader.operators.dropped import KeptPositions
from cascader.operators.geometry import Shape
from cascader.operators.layers import Quantization


class Dims(tuple[Any, ...]):
    """An immutable value per axis that also equals a list, which is what TVM's cascader returns."""

    __slots__ = ()
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, tuple(other) if isinstance(other, list) else other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class View(Struct, frozen=True):
    """Where a tensor's elements lie in the row-major elements of `base`, which is no view."""

    base: Tensor
    offset: int
    strides: tuple[int, ...]  # one per axis of the viewing tensor


class Tensor:
    """An array in the graph. Tensors compare by identity."""

    def __init__(
        self,
        shape: Iterable[int],
        dtype: str,
        is_constant: bool = False,
        compression_ratio: float = 1,
        *,
        name: str = "",
        values: NDArray[Any] | None = None,
        quantization: Quantization | None = None,
        is_variable: bool = False,
        source: int | None = None,
    ) -> None:
        self.shape: tuple[int, ...] = Dims(int(extent) for extent in shape)
        self.dtype = str(dtype)
        self.is_constant = is_constant
        self.compression_ratio = compression_ratio
        self.name = name
        self.values = values  # None for a constant whose values are not known yet
        self.quantization = quantization
        self.is_variable = is_variable  # keeps its contents from one inference to the next
        self.source = source  # the front end's number for it; None for a temporary of ours
        self.is_streamed = False  # the application makes or takes it a few rows at a time
        self.kept: KeptPositions | None = None  # of the source, if some of its channels are dropped
        self.view: View | None = None
        # Parts enter themselves here. A tensor asks nothing of them.
        self.producers: list[Any] = []
        self.consumers: list[Any] = []

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    @property
    def size(self) -> int:
        """Bytes, uncompressed."""
        return math.prod(self.shape) * self.element_bytes

    @property
    def root(self) -> Tensor:
        """The tensor that owns the memory."""
        return self.view.base if self.view else self

    @property
    def resting_value(self) -> int:
        """What a runtime fills a variable with before the first inference."""
        return self.quantization.zero_point if self.dtype == "int8" and self.quantization else 0

    @property
    def starts_at_rest(self) -> bool:
        """Of a variable: whether a runtime's reset gives it its first values."""
        return self.values is None or bool((self.values == self.resting_value).all())

    def add_producer(self, part: object) -> None:
        if part not in self.producers:
            self.producers.append(part)

    def add_consumer(self, part: object) -> None:
        if part not in self.consumers:
            self.consumers.append(part)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {list(self.shape)}, {self.dtype})"


class Region(Struct, frozen=True):
    """A feature map inside a tensor that is no view.

    Element (y, x, c) is the tensor's row-major element `offset + y * stride_y + x * stride_x + c`.
    The NPU has no stride between channels, and none below zero. Only what a U85 writes may have
    those, where the operation transposes or reverses its output.
    """

    tensor: Tensor
    shape: Shape
    offset: int
    stride_y: int
    stride_x: int
    stride_c: int = 1

    @property
    def strides(self) -> tuple[int, int, int]:
        return self.stride_y, self.stride_x, self.stride_c

    @staticmethod
    def whole(tensor: Tensor, shape: Shape | None = None) -> Region:
        """All of `tensor` as `shape`; by default its leading axes are merged into the height."""
        *leading, width, depth = (1, 1, *tensor.shape)
        shape = shape or Shape(math.prod(leading), width, depth)
        return Region(tensor, shape, 0, shape.width * shape.depth, shape.depth)
