"""What is left of a model's tensors when channels are dropped, and what went."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from cascader.integers import Ints


class KeptPositions(NamedTuple):
    """Some positions along each axis of an array."""

    shape: tuple[int, ...]  # of the whole array
    runs: tuple[tuple[int, ...], ...]  # for each axis, in order: a start, a stop, a start, ...

    @staticmethod
    def of(shape: Sequence[int], positions: Sequence[Ints]) -> "KeptPositions":
        def runs(along: Ints) -> tuple[int, ...]:
            pieces = np.split(along, np.flatnonzero(np.diff(along) != 1) + 1)
            return tuple(int(edge) for piece in pieces for edge in (piece[0], piece[-1] + 1))

        return KeptPositions(tuple(shape), tuple(map(runs, positions)))

    @property
    def is_sound(self) -> bool:
        """Whether it has runs within each axis, and no more positions than that has."""
        return len(self.runs) == len(self.shape) and all(
            edges
            and len(edges) % 2 == 0
            and all(0 <= a < b <= extent for a, b in zip(edges[::2], edges[1::2], strict=True))
            and sum(edges[1::2]) - sum(edges[::2]) <= extent
            for extent, edges in zip(self.shape, self.runs, strict=True)
        )

    def taken(self, whole: NDArray[Any]) -> NDArray[Any]:
        """Raises ValueError if `whole` has another size."""
        part = whole.reshape(self.shape)
        for axis, (extent, edges) in enumerate(zip(self.shape, self.runs, strict=True)):
            if edges != (0, extent):
                part = part.take(np.concatenate([*map(np.arange, edges[::2], edges[1::2])]), axis)
        return part


class DroppedChannels(Struct, frozen=True, forbid_unknown_fields=True):
    """What one layer with weights no longer computes, because it could not matter."""

    layer: str
    channels: int  # of its result. It may also read fewer.
    of: int
    weights: int
    macs: int
