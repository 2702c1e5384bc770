"""The layer at which a loop or a condition starts, turns or ends. See `flow`."""

from dataclasses import dataclass

from cascader.operators.layers import Opaque


@dataclass(frozen=True)
class Junction(Opaque):
    moved_bytes: int = 0  # each time that it is reached
    most_rounds: int | None = None  # at the end of a loop whose counter bounds it
