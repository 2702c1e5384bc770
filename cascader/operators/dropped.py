"""What is left of a model's tensors when channels are dropped, and what went."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray


class Selection(NamedTuple):
    """Some positions along each axis of an array."""

    shape: tuple[int, ...]  # of the whole array
    masks: tuple[bytes, ...]  # for each axis a bit for each position, or nothing for all of them

    @staticmethod
    def of(masks: Sequence[NDArray[np.bool_]]) -> "Selection":
        packed = (b"" if mask.all() else np.packbits(mask).tobytes() for mask in masks)
        return Selection(tuple(map(len, masks)), tuple(packed))

    def taken(self, whole: NDArray[Any]) -> NDArray[Any]:
        """Raises ValueError if `whole` has another size."""
        part = whole.reshape(self.shape)
        for axis, (extent, mask) in enumerate(zip(self.shape, self.masks, strict=True)):
            if mask:
                part = part.compress(
                    np.unpackbits(np.frombuffer(mask, np.uint8), count=extent), axis
                )
        return part


class DroppedChannels(Struct, frozen=True, forbid_unknown_fields=True):
    """What one layer with weights no longer computes, because it could not matter."""

    layer: str
    channels: int  # of its result. It may also read fewer.
    of: int
    weights: int
    macs: int
