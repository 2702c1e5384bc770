"""The tensors that generated C shows to the application."""

import math
from typing import NamedTuple

import numpy as np

from cascader.operators.layers import Quantization

C_TYPES = {
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "bool": "uint8_t",
    "float16": "uint16_t",  # its bits
    "float32": "float",
    "float64": "double",
}


class Terminal(NamedTuple):
    """An input or an output: of a model, or of an operator on the CPU."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    offset: int | None  # in the arena; None if it is streamed
    quantization: Quantization | None = None
    source: int | None = None  # the model's number for it

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def limits(self) -> tuple[int, int]:
        return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max

    @property
    def size(self) -> int:
        return self.elements * np.dtype(self.dtype).itemsize
