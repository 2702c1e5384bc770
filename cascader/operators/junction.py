"""The layer at which a loop or a condition starts, turns or ends. See `flow`."""

from cascader.operators.layers import Opaque


class Junction(Opaque, frozen=True):
    moved_bytes: int = 0  # each time that it is reached
    most_rounds: int | None = None  # at the end of a loop whose counter bounds it
