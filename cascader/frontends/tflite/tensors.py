"""The tensors of a subgraph, made as its operators first write or read them."""

import math
from contextlib import suppress

import numpy as np

from cascader.frontends.tflite.model import MAX_RANK, Subgraph, TensorRecord, TooLargeError
from cascader.frontends.tflite.node import require
from cascader.frontends.tflite.schema import STAND_IN_TYPES
from cascader.graph.tensor import Tensor
from cascader.legalize.rewrites.folding import Array
from cascader.operators.geometry import Extents, InconsistentError

MAX_ELEMENTS = 2**28  # of one tensor


class Tensors:
    def __init__(self, subgraph: Subgraph) -> None:
        self._records = subgraph.tensors
        self._outputs = frozenset(subgraph.outputs)
        self._made: dict[int, Tensor] = {}

    def is_output(self, index: int) -> bool:
        return index in self._outputs

    def define(self, index: int, shape: Extents) -> Tensor:
        """The tensor that an operator, or the caller of the model, writes."""
        require(index not in self._made, f"tensor {index} is written twice")
        return self._make(index, shape)

    def alias(self, index: int, tensor: Tensor) -> None:
        """An input of a called subgraph, which lies where `tensor` does."""
        require(index not in self._made, f"tensor {index} is written twice")
        self._made[index] = tensor

    def use(self, index: int) -> Tensor:
        """A tensor that has been written, a constant or a variable."""
        if index in self._made:
            return self._made[index]
        record = self._records[index]
        tensor = self._make(index, record.shape)
        tensor.is_variable = record.is_variable
        if not record.is_variable:
            written = record.data.size or not tensor.size
            require(written, f"tensor {index} is read, but has no data and is not yet written")
            tensor.is_constant, tensor.values = True, _values(record)
        return tensor

    def _make(self, index: int, shape: Extents) -> Tensor:
        record = self._records[index]
        require(min(shape, default=0) >= 0, f"tensor {index} has shape {list(shape)}")
        if len(shape) > MAX_RANK or math.prod(max(n, 1) for n in shape) > MAX_ELEMENTS:
            raise TooLargeError(
                f"tensor {index} has shape {list(shape[: 2 * MAX_RANK])}, and the limits are "
                f"{MAX_RANK} axes and {MAX_ELEMENTS:,} elements"
            )
        quantization = record.quantization
        if quantization and (count := len(quantization.scales)) > 1:
            fits = shape[quantization.axis : quantization.axis + 1] == (count,)
            require(fits, f"tensor {index} has {count} scales for shape {list(shape)}")
        self._made[index] = Tensor(
            shape,
            element_type(record),
            name=record.name or f"tensor {index}",
            quantization=quantization,
            source=index,
        )
        return self._made[index]


def stored_constants(subgraph: Subgraph) -> dict[int, Array]:
    """By index. A damaged tensor is left out: it is a fault only where an operator reads it."""
    constants = {}
    for index, record in enumerate(subgraph.tensors):
        if record.data.size and min(record.shape, default=1) > 0:
            with suppress(InconsistentError):
                if (values := _values(record)) is not None:
                    constants[index] = values
    return constants


def element_type(record: TensorRecord) -> str:
    return STAND_IN_TYPES.get(record.type, record.type)


def _values(record: TensorRecord) -> Array | None:
    """None for the encodings that only a CPU kernel reads."""
    count, data = math.prod(record.shape), record.data
    if record.type == "int4":
        # Two to a byte, low half first. The arithmetic shift extends the sign.
        halves = np.stack([data[:count] << 4, data[:count]], axis=-1)
        data = (halves.view(np.int8) >> 4).view(np.uint8).reshape(-1)
    elif record.is_sparse or record.type in STAND_IN_TYPES:
        return None
    dtype = np.dtype(element_type(record))
    size = count * dtype.itemsize
    require(data.size >= size, f"{record.name!r} has {data.size} bytes of data, not {size}")
    return np.frombuffer(data, dtype, count).reshape(record.shape)
