"""Arm's encoded weight streams, which `engine/src/backends/weight_stream.hpp` reads."""

import numpy as np
from numpy.typing import NDArray

from cascader.engine.calling import call
from cascader.errors import InputError, VerificationError


def expand(stream: bytes, most: int) -> NDArray[np.int16]:
    """The weights in the order that the NPU consumes them. More than `most` is an error."""
    try:
        return np.frombuffer(call("expand_weights", bytes, stream, most), np.int16)
    except InputError as cause:
        raise VerificationError(f"the encoded weights are corrupt: {cause}") from None
