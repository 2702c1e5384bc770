"""A self-test as values: how the target makes each input, and what each output must sum to.

`Stimulus.values` and `templates/self_test.jinja` are the same generator in two languages.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FLOAT_STEPS = 128  # per unit. A power of two, so that every target computes the same floats.


class Stimulus(NamedTuple):
    """Integers from `low` to `low + span - 1`, in runs of `2 ** shift` equal ones.

    Each depends on its position alone, so that an input can be made a few rows at a time.
    """

    shape: tuple[int, ...]
    dtype: str
    seed: int
    low: int
    span: int  # a power of two
    shift: int

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def element_bytes(self) -> int:
        return np.dtype(self.dtype).itemsize

    def values(self) -> NDArray[Any]:
        noise = (np.arange(self.elements, dtype=np.uint32) >> self.shift) + np.uint32(self.seed)
        for factor in (0x9E3779B1, 0x85EBCA77):
            noise *= np.uint32(factor)
            noise ^= noise >> 15
        steps = (noise.astype(np.int64) & self.span - 1) + self.low
        scaled = steps / FLOAT_STEPS if self.dtype == "float32" else steps
        return scaled.astype(self.dtype).reshape(self.shape)


class Answer(NamedTuple):
    size: int  # bytes
    crc32: int | None  # None where runtimes may rightly differ in the last bit


class SelfTest(NamedTuple):
    stimuli: tuple[Stimulus, ...]  # one per input
    answers: tuple[Answer, ...]  # one per output
    unsaturated: int  # how many output elements are at neither end of their type's range
    is_independent: bool  # the answers are an outside reference's, and not our own arithmetic's
    # Of what the NPU hands to the application's functions, by the model's number for the tensor.
    operand_crc32s: tuple[tuple[int, int], ...] = ()
