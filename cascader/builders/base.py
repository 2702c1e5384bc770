"""What every builder needs: the model's inputs and constants, and each tensor's quantisation."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray
from tvm import te

from cascader.builders.fixed_point import narrowed
from cascader.errors import InputError
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import clamp_of, value_range
from cascader.operators.layers import Fused, Quantization

_DEFAULT_SCALE = 1 / 16
_CLAMPS = [fused.value for fused in Fused if fused not in (Fused.NONE, Fused.TANH)]


class Result(TypedDict, total=False):
    """The keywords with which a layer states its result."""

    activation: str | None
    scale: float
    zero_point: int


class Output(NamedTuple):
    dtype: str
    scale: float
    zero_point: int
    clamp: tuple[int, int]


def single(value: float) -> float:
    """A scale as a .tflite file holds it."""
    if not 1e-30 < value < 1e30:
        raise InputError(f"a scale is a positive number, not {value}")
    return float(np.float32(value))


class Base:
    def __init__(self, seed: int | None = None) -> None:
        """With a `seed` weights are random. Without, they have no values until some are given."""
        self.inputs: list[Any] = []
        self.constants: dict[str, NDArray[Any] | None] = {}
        self._random = None if seed is None else np.random.default_rng(seed)
        self._quantizations: dict[Any, Quantization] = {}

    def input(self, tensor: Any, scale: float = _DEFAULT_SCALE, zero_point: int = 0) -> Any:
        """Enter a placeholder as an input, whose real values are scale * (stored - zero_point)."""
        self.inputs.append(tensor)
        return self.quantized(tensor, scale, zero_point)

    def constant(
        self,
        name: str,
        shape: Sequence[int],
        dtype: str = "int8",
        scale: float = _DEFAULT_SCALE,
        zero_point: int = 0,
        values: Any = None,
    ) -> Any:
        """A constant operand."""
        if values is None:
            values = self._random_values(shape, dtype, zero_point, 32)
        return self.quantized(self._constant(name, shape, dtype, values), scale, zero_point)

    def quantized(self, tensor: Any, scale: float, zero_point: int = 0) -> Any:
        """State the quantisation of a tensor that plain TE made, so that layers can read it."""
        self._quantizations[tensor.op] = Quantization((single(scale),), (int(zero_point),))
        return tensor

    def quantization(self, tensor: Any) -> tuple[float, int]:
        """The scale and zero point. A tensor of plain TE has those of the first one it reads."""
        if not isinstance(tensor, te.Tensor):
            raise InputError(f"a layer reads a TE tensor, not {type(tensor).__name__}")
        op = tensor.op
        while op not in self._quantizations and len(op.input_tensors):
            op = op.input_tensors[0].op
        if op not in self._quantizations:
            raise InputError(f"{op.name!r} has no scale yet. Pass it through the model's input().")
        return self._quantizations[op].scale, self._quantizations[op].zero_point

    def _constant(self, name: str, shape: Sequence[int], dtype: str, values: Any) -> Any:
        if name in self.constants:
            raise InputError(f"there is already a constant {name!r}; give each layer its own name")
        self.inputs.append(te.placeholder(tuple(shape), dtype, name))
        self.constants[name] = values
        return self.inputs[-1]

    def _random_values(self, shape: Sequence[int], dtype: str, mean: int, spread: int) -> Any:
        if self._random is None:
            return None
        values = self._random.standard_normal(tuple(shape), np.float32) * spread + mean
        return np.clip(np.rint(values), *value_range(dtype)).astype(dtype)

    def _output(self, dtype: str, result: Result, like: Any = None) -> Output:
        """Unless stated, the quantisation is that of `like`, or one that suits the activation."""
        if unknown := set(result) - set(Result.__annotations__):
            raise InputError(f"this layer has no argument {min(unknown)!r}")
        activation, (least, most) = result.get("activation"), value_range(dtype)
        if activation not in (None, *_CLAMPS):
            raise InputError(f"a fused activation is {' or '.join(_CLAMPS)}, not {activation!r}")
        if like is not None:
            scale, zero_point = self.quantization(like)
        elif activation in (Fused.RELU, Fused.RELU6) and dtype != "int16":
            scale, zero_point = 6 / (most - least), least
        else:
            scale, zero_point = _DEFAULT_SCALE * 255 / (most - least), (least + most + 1) // 2
        if "scale" in result:
            scale, zero_point = result["scale"], 0
        scale, zero_point = single(scale), int(result.get("zero_point", zero_point))
        if not least <= zero_point <= most:
            raise InputError(f"a zero point of {dtype} is {least} to {most}, not {zero_point}")
        stored = Tensor((), dtype, quantization=Quantization((scale,), (zero_point,)))
        clamp = clamp_of(Fused(activation or Fused.NONE), stored)
        return Output(dtype, scale, zero_point, clamp or (least, most))

    def _finish(self, name: str, shape: Any, out: Output, steps: Callable[..., Any]) -> Any:
        """A layer's last stage: `steps(*indices)`, counted from the zero point, and clamped."""
        tensor = te.compute(
            shape, lambda *i: narrowed(steps(*i) + out.zero_point, out.clamp, out.dtype), name=name
        )
        return self.quantized(tensor, out.scale, out.zero_point)

    def _centred(self, tensor: Any, element: Any) -> Any:
        return element.astype("int32") - self.quantization(tensor)[1]
