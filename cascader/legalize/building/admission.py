"""Keeps the Parts of a graph to the combinations that Arm's compilers emit."""

from collections.abc import Iterator
from typing import NamedTuple

from cascader.backends import proven
from cascader.device.description import Npu
from cascader.device.families import FAMILIES, Capability, Family
from cascader.graph.task import NpuTask
from cascader.legalize.building.strided import Strided
from cascader.operators.npu import Operation
from cascader.options import ReadOptions

Maps = tuple[Strided, ...]  # of rank 3: the result, then the operands


class Admission(NamedTuple):
    npu: Npu
    is_strict: bool  # otherwise everything is admitted
    capabilities: Capability  # those that rules may use

    @staticmethod
    def of(npu: Npu, options: ReadOptions) -> "Admission":
        family = npu.family if "u85" in options.rewrites else Family.U55
        return Admission(npu, not options.allow_unproven, FAMILIES[family].capabilities)

    def can(self, capability: Capability) -> bool:
        return capability in self.capabilities

    def objection(self, task: NpuTask) -> str | None:
        """Why the task may not run, if it may not."""
        if self.is_strict and (found := proven.unproven_in_task(self.npu, task)):
            return proven.objection_to(self.npu, found[0])
        return None

    def admits(self, operation: Operation) -> bool:
        """Whether the operation's types, rounding and table are admitted."""
        return not self.is_strict or proven.admits_arithmetic(self.npu, operation)

    def admits_upscale(self, operation: Operation) -> bool:
        return not self.is_strict or proven.admits_upscale(self.npu, operation)

    def pieces(self, operation: Operation, maps: Maps) -> Iterator[Maps]:
        """Cover an operation without a window by pieces whose strides are admitted.

        Height and width may trade places, which moves a transposition from the input to the
        output. Failing that, a thin enough piece has no stride to object to.
        """
        height, width, _ = maps[0].shape
        if height == width == 1 or self.admits_strides(operation, maps):
            yield maps
        elif self.admits_strides(operation, turned := tuple(m.permuted((1, 0, 2)) for m in maps)):
            yield turned
        else:
            axis, size = _cut(maps)
            extent = maps[0].shape[axis]
            for start in range(0, extent, size):
                count = min(size, extent - start)
                piece = (m.narrowed(axis, start, count) if m.shape[axis] > 1 else m for m in maps)
                yield from self.pieces(operation, tuple(piece))

    def admits_strides(self, operation: Operation, maps: Maps) -> bool:
        regions = (each.region for each in maps)
        return not self.is_strict or proven.admits_strides(self.npu, operation, regions)


def _cut(maps: Maps) -> tuple[int, int]:
    """An axis and a thickness. Pixels that share channels part in depth, all else in lines."""
    for each in maps:
        if each.shape[1] > 1 and 0 < each.strides[1] < each.shape[2]:
            return 2, each.strides[1]
    axes = [axis for axis in (0, 1) if maps[0].shape[axis] > 1]
    still = [a for a in axes if any(m.shape[a] > 1 and not m.strides[a] for m in maps)]
    return min(still or axes, key=lambda axis: maps[0].shape[axis]), 1
