"""What a built-in matcher finds."""

from __future__ import annotations

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from cascader.graph.part import Part
from cascader.graph.tensor import Tensor
from cascader.matchers.expressions import Computation
from cascader.operators.layers import Operator, Reshape


class Match(Struct, frozen=True):
    """A stage, with the stages folded into it, as one layer that `cascader.legalize` takes."""

    op: str  # as the registry and the report name it
    operator: Operator
    # A Tensor is a constant that the matcher laid out itself; None is an input left out.
    inputs: tuple[Computation | Interim | Tensor | None, ...]
    inexact: str | None = None  # how the NPU's result can differ from TE's
    part: Part | None = None  # of a user's matcher, for which this stands in

    @property
    def stages(self) -> list[Computation]:
        """Those that it reads from memory."""
        nested = (
            item.match.stages if isinstance(item, Interim) else [item] for item in self.inputs
        )
        return [item for items in nested for item in items if isinstance(item, Computation)]


class Interim(Struct, frozen=True, eq=False):
    """A tensor that TE does not have, between two of the layers that one stage takes."""

    match: Match
    shape: tuple[int, ...]
    dtype: str


StageMatcher = Callable[[Computation], Match | None]


def reshaped(source: Computation | Interim, shape: tuple[int, ...]) -> Computation | Interim:
    if source.shape == shape:
        return source
    return Interim(Match("reshape", Reshape(), (source,)), shape, source.dtype)


def viewed(
    match: Match, source: tuple[int, ...], result: tuple[int, ...], stage: Computation
) -> Match:
    """`match` with its first input and its result in the shapes that its operator expects."""
    first, *others = match.inputs
    assert isinstance(first, Computation | Interim)
    match = replace(match, inputs=(reshaped(first, source), *others))
    if result == stage.shape:
        return match
    return Match("reshape", Reshape(), (Interim(match, result, stage.dtype),))
