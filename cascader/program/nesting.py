"""The loops and conditions among a plan's steps."""

from collections.abc import Iterator, Sequence
from typing import Any, Generic, TypeVar

from msgspec import Struct

from cascader.operators.flow import INNER_JUNCTION_OPS, LATER_JUNCTIONS
from cascader.program.steps import CpuStep

_Item = TypeVar("_Item")


class Construct(Struct, Generic[_Item], frozen=True):
    """A loop, with its test and its body, or a condition with its arms. See `operators.flow`."""

    start: CpuStep
    first: "list[_Item | Construct[_Item]]"
    middle: CpuStep
    second: "list[_Item | Construct[_Item]]"
    end: CpuStep

    @property
    def is_loop(self) -> bool:
        return self.start.op != "if"


def is_junction(step: object) -> bool:
    """Of a loop that the NPU runs itself."""
    return isinstance(step, CpuStep) and step.on_npu and step.op in _OF_THE_NPU


_OF_THE_NPU = ("while_loop", *LATER_JUNCTIONS["while_loop"])


def has_constructs(items: Sequence[object]) -> bool:
    return any(isinstance(each, CpuStep) and each.op in INNER_JUNCTION_OPS for each in items)


def nested(items: Sequence[_Item]) -> list[_Item | Construct[_Item]]:
    """Raises ValueError unless the junctions among them come in threes, one inside another."""
    steps = [each for each in items if isinstance(each, CpuStep)]
    # An operator that the CPU runs whole has the name of a first junction too.
    laid_out = {step.source for step in steps if step.op in INNER_JUNCTION_OPS}
    remaining = iter(items)

    def block(closer: tuple[str, int | None] | None) -> tuple[list[Any], Any]:
        found: list[_Item | Construct[_Item]] = []
        for item in remaining:
            if not isinstance(item, CpuStep) or item.source not in laid_out:
                found.append(item)
            elif (item.op, item.source) == closer:
                return found, item
            elif item.op in LATER_JUNCTIONS:
                first, second = (block((op, item.source)) for op in LATER_JUNCTIONS[item.op])
                found.append(Construct(item, *first, *second))
            else:
                raise ValueError(f"a {item.op} is out of place")
        if closer:
            raise ValueError(f"a {closer[0]} is missing")
        return found, None

    return block(None)[0]


def constructs(items: Sequence[object]) -> Iterator[Construct[Any]]:
    """At any depth."""
    for item in items:
        if isinstance(item, Construct):
            yield from (item, *constructs(item.first), *constructs(item.second))
