"""One TOSA operator with its tensors, and the checks that its readers share."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import Struct
from numpy.typing import NDArray

from cascader.frontends.tflite.node import OpaqueError, require
from cascader.graph.tensor import Tensor
from cascader.operators.geometry import Extents
from cascader.operators.layers import Operator

NARROW = ("int8", "int16")
INTEGERS = (*NARROW, "int32")


class Meaning(NamedTuple):
    """What an operator computes, with the shape and the type that TOSA gives its result."""

    operator: Operator
    operands: tuple[Tensor, ...]
    shape: Extents
    dtype: str


class TosaNode(Struct, frozen=True):
    code: str
    attributes: Mapping[str, Any]
    inputs: tuple[Tensor, ...]
    output: Tensor  # as the file states it

    def input(self, index: int, *dtypes: str, rank: int | None = None) -> Tensor:
        require(index < len(self.inputs), f"input {index} is missing")
        tensor = self.inputs[index]
        require(not dtypes or tensor.dtype in dtypes, f"input {index} is {tensor.dtype}")
        require(rank in (None, len(tensor.shape)), f"input {index} does not have {rank} axes")
        return tensor

    def constant(self, index: int, what: str, *dtypes: str) -> NDArray[Any]:
        values = self.input(index, *dtypes).values
        if values is None:
            raise OpaqueError(f"its {what} must be constant")
        return values

    def numbers(self, index: int, what: str, count: int, *dtypes: str) -> tuple[int, ...]:
        values = self.constant(index, what, *dtypes)
        require(values.size == count, f"its {what} has {values.size} values, not {count}")
        return tuple(map(int, values.flat))

    def zero_point(self, index: int, dtype: str) -> int:
        (value,) = self.numbers(index, "zero point", 1, dtype)
        require(dtype == "int8" or not value, f"only int8 has a zero point, not {dtype}")
        return value

    def listed(self, name: str, count: int, least: int | None = None) -> tuple[int, ...]:
        values: tuple[int, ...] = self.attributes[name]
        fits = len(values) == count and (least is None or min(values, default=least) >= least)
        require(fits, f"its {name} is {list(values[:8])}")
        return values

    def axis(self, tensor: Tensor) -> int:
        axis: int = self.attributes["axis"]
        require(0 <= axis < len(tensor.shape), f"its input has no axis {axis}")
        return axis


TosaReader = Callable[[TosaNode], Meaning]
