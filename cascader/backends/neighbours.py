"""What holds between a kernel and the one before it. `engine/src/program/` has the rules."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from cascader.backends.combinations import phrase
from cascader.device.description import Npu
from cascader.device.workload import npu_facts
from cascader.engine.calling import call
from cascader.program.rows import rows_of
from cascader.program.steps import CpuStep, NpuStep, Program, Step

_EARLY, _BEYOND = "early start on the result before", "with a block dependency above Vela's"
MERELY_EARLIER = phrase(_EARLY, _BEYOND)  # on a result that is read just as it was written


class Pairing(NamedTuple):
    """The limits on a kernel's block dependency, and how it takes the result before it."""

    safe: int  # by what its jobs read
    allowed: int  # by Vela's rules
    is_related: bool
    is_rearranged: bool
    is_broadcast: bool
    is_reshaped: bool

    def combination(self, block_dependency: int) -> str | None:
        """The pair in the words of the proven set. One that waits for all needs no proof."""
        if not (block_dependency and self.is_related):
            return None
        return phrase(
            _EARLY,
            self.is_rearranged and "rearranged",
            self.is_broadcast and "broadcast",
            self.is_reshaped and "reshaped",
            block_dependency > self.allowed and _BEYOND,
        )


def pairings(npu: Npu, program: Program) -> Iterator[tuple[int, NpuStep, Pairing]]:
    """For each kernel that follows another in its stream, with its position."""
    pairs = dict(_kernel_pairs(program.steps))
    found = call("pairings", list[Pairing], npu_facts(npu), rows_of(program, npu), [*pairs])
    for ((_, position), step), pairing in zip(pairs.items(), found, strict=True):
        yield position, step, pairing


def wrong_starts(npu: Npu) -> list[list[bool]]:
    """Whether an early start failed on this board: by broadcast, and then by reshaping."""
    return [
        [
            Pairing(1, 1, True, False, broadcast, reshaped).combination(1) in npu.wrong_combinations
            for reshaped in (False, True)
        ]
        for broadcast in (False, True)
    ]


def _kernel_pairs(steps: Iterable[Step]) -> Iterator[tuple[tuple[int, int], NpuStep]]:
    before = None
    for position, step in enumerate(steps):
        if isinstance(step, NpuStep):
            if before is not None:
                yield (before, position), step
            before = position
        if isinstance(step, CpuStep) or step.jump:
            before = None
