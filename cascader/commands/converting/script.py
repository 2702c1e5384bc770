"""The text of a .te file while it is written: its lines, its names and its constants."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.building.fixed_point import quantization_of

_WIDTH = 100
_SHORT_NAMES = {"conv2d": "conv", "depthwise_conv2d": "depthwise", "transpose_conv2d": "upconv"}


class Code(str):
    """Source text, which stands in a call as it is."""

    __slots__ = ()


class Unsupported(Exception):
    """Why no builder can express a layer."""


class Script:
    def __init__(self) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        self.uses_topi = False
        self.lines: list[str] = []
        self.names: dict[Tensor, Code] = {}
        self._counts: Counter[str] = Counter()

    def build(self, layer: Layer, method: str, *arguments: Any, **keywords: Any) -> Code:
        """Builders take their tensors, then the layer's name, then the rest."""
        name = self.names[layer.outputs[0]] = self.fresh(_SHORT_NAMES.get(layer.op, layer.op))
        count = sum(isinstance(argument, Code | list) for argument in arguments)
        self.assign(
            name, f"net.{method}", [*arguments[:count], str(name), *arguments[count:]], keywords
        )
        return name

    def topi(self, layer: Layer, function: str, operands: list[Code], **keywords: Any) -> None:
        name = self.names[layer.outputs[0]] = self.fresh(layer.op)
        self.assign(name, f"topi.{function}", operands, keywords)
        self.uses_topi = True

    def keep_quantization(self, x: Tensor, result: Tensor) -> None:
        """These builders pass their input's on, and a file may state another."""
        if quantization_of(x) != quantization_of(result):
            self.lines.append(call("net.quantized", [self.names[result]], quantization(result)))

    def shaped(self, source: Code, shape: Sequence[int], wanted: Sequence[int]) -> Code:
        if tuple(shape) == tuple(wanted):
            return source
        name = self.fresh("reshape")
        self.assign(name, "net.reshape", [source, str(name), tuple(wanted)])
        return name

    def read(self, tensor: Tensor) -> Code:
        if tensor not in self.names:
            if tensor.values is None:
                raise Unsupported("it reads a tensor that nothing computes")
            name = self.names[tensor] = self.fresh("constant")
            arguments = [str(name), tuple(tensor.shape), tensor.dtype]
            self.assign(name, "net.constant", arguments, quantization(tensor))
            self.arrays[name] = tensor.values.reshape(tensor.shape)
        return self.names[tensor]

    def fresh(self, kind: str) -> Code:
        self._counts[kind] += 1
        return Code(f"{kind}{'_' * kind[-1].isdigit()}{self._counts[kind]}")

    def assign(
        self, name: str, function: str, arguments: list[Any], keywords: dict[str, Any] | None = None
    ) -> None:
        self.lines.append(call(f"{name} = {function}", arguments, keywords or {}))


def quantization(tensor: Tensor) -> dict[str, Any]:
    found = quantization_of(tensor)
    return {"scale": real(found.scale), "zero_point": found.zero_point}


def real(value: float) -> float:
    """The fewest digits that give the same float32."""
    short = float(str(np.float32(value)))
    return short if np.float32(short) == np.float32(value) else value


def _literal(value: Any) -> str:
    """Python source for a value. A name from the model stays a string, whatever is in it."""
    if isinstance(value, Code):
        return value
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(_literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, str):
        return '"' + value.encode("unicode_escape").decode().replace('"', '\\"') + '"'
    return repr(value.item() if isinstance(value, np.generic) else value)


def call(start: str, arguments: list[Any], keywords: dict[str, Any]) -> str:
    items = [*map(_literal, arguments), *(f"{k}={_literal(v)}" for k, v in keywords.items())]
    if len(line := f"{start}({', '.join(items)})") <= _WIDTH:
        return line
    rows = [""]
    for item in items:
        if rows[-1] and len(rows[-1]) + len(item) + 6 > _WIDTH:
            rows.append("")
        rows[-1] += f"{item}, "
    return "\n".join([f"{start}(", *(f"    {row.rstrip()}" for row in rows), ")"])


def comment(text: str) -> str:
    """One line of ASCII. TensorFlow joins the names of fused operators with semicolons."""
    plain = text.partition(";")[0].encode("unicode_escape").decode()
    # Python reads "coding:" in a file's first lines as a declaration of its encoding.
    plain = plain.replace("coding:", "coding ").replace("coding=", "coding ")
    return plain if len(plain) <= _WIDTH - 40 else f"...{plain[43 - _WIDTH :]}"
