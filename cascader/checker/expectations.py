"""What every Part of a graph must read and write, whatever the plan.

The graph is first run Part by Part on whole tensors and held to the reference. The replay then
holds each step to its Part, so a fault of arithmetic and a fault of planning never look alike.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.checker.evaluation import Values, looked_up, region_of, run_loop, run_task, tensor_of
from cascader.checker.findings import Difference, Endless, quoted
from cascader.checker.referee import random_values
from cascader.checker.scaling import Array
from cascader.errors import VerificationError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.junction import NpuJunction
from cascader.graph.lookup import LookupPart
from cascader.graph.part import EthosuPart, NpuTask, Part
from cascader.graph.rows import RowCopy
from cascader.graph.tensor import Tensor


class Expectation(NamedTuple):
    task: NpuTask  # with seeded weights in place of unknown ones
    computed: Array  # all of `task.write`
    stored: Array  # the same, or for an inexact Part the reference's values


class Expectations:
    def __init__(
        self,
        graph: CascaderGraph,
        inputs: Mapping[Tensor, Array],
        reference: Mapping[Tensor, Array],
        random: np.random.Generator,
    ) -> None:
        self.values = Values()  # when the inference ends
        self.initial: dict[Tensor, Array] = {}  # of inputs, constants and variables
        self.outcomes: dict[Part, Expectation] = {}
        self.cpu_results: dict[Part, list[Array]] = {}
        self.differences: dict[str, Difference] = {}
        self.has_stalled = False  # in a loop, after which nothing can be compared
        self._random = random
        self._reference = reference
        self._views: dict[Tensor, list[Tensor]] = {}
        for tensor in self._reference:
            self._views.setdefault(tensor.root, []).append(tensor)
        npu_parts = [part for part in graph.part_order if isinstance(part, EthosuPart)]
        self._inexact = {part.layer: part.inexact for part in npu_parts if part.inexact}
        self._start(graph, inputs)
        after_loop = 0
        for position, part in enumerate(graph.part_order):
            if isinstance(part, NpuJunction):
                # A plan is replayed for one round, from the state that the loop ends in.
                if position >= after_loop:
                    after_loop = self._run_loop(graph.part_order, position)
                self.cpu_results[part] = [self.values[t].copy() for t in part.output_tensors]
            elif isinstance(part, EthosuPart):
                self._run_task(part)
            elif not part.in_line:
                self._run_operator(part)
        self.compared = self._compare_all()

    def _start(self, graph: CascaderGraph, inputs: Mapping[Tensor, Array]) -> None:
        for tensor in graph.tensor_order:
            if tensor in inputs:
                self.values[tensor] = inputs[tensor]
            elif tensor.is_constant and tensor.root.values is None:
                self.values[tensor] = random_values(tensor.shape, tensor.dtype, self._random)
        for root in dict.fromkeys(tensor.root for tensor in graph.tensor_order):
            if root in inputs or root.is_constant or root.is_variable:
                self.initial[root] = self.values[root].copy()

    def _run_loop(self, parts: Sequence[Part], start: int) -> int:
        try:
            return run_loop(parts, start, self.values)
        except Endless:
            self.has_stalled, self._reference, self._views = True, {}, {}
            return len(parts)

    def _run_operator(self, part: Part) -> None:
        self.cpu_results[part] = []
        for tensor in part.output_tensors:
            is_copy = isinstance(part, RowCopy)
            result = self.values[part.inputs[0]] if is_copy else self._reference.get(tensor)
            if isinstance(part, LookupPart):
                result = looked_up(part, self.values)
            if result is None:
                result = random_values(tensor.shape, tensor.dtype, self._random)
            self.values[tensor] = result
            self.cpu_results[part].append(self.values[tensor].copy())

    def _run_task(self, part: EthosuPart) -> None:
        task = part.task
        if task.filter and task.filter.weights is None:
            weights = self._random.integers(-127, 128, task.filter.shape, np.int16)
            task = replace(task, filter=replace(task.filter, weights=weights))
        run_task(task, self.values)
        root = task.write.tensor
        stored = region_of(self.values.flat(root), task.write, task.ofm_dtype)
        if root.is_variable:
            computed = stored = stored.copy()
        else:
            computed = stored.copy() if part.layer in self._inexact else stored
            if root in self._views:
                self._hold_to_reference(part, stored)
        self.outcomes[part] = Expectation(task, computed, stored)

    def _hold_to_reference(self, part: EthosuPart, stored: Array) -> None:
        """An inexact Part's results give way to the reference's, so that the rest stays exact."""
        root = part.task.write.tensor
        flat = self.values.flat(root).copy()
        for tensor in self._views[root]:
            tensor_of(flat, tensor)[...] = self._reference[tensor]
        wanted = region_of(flat, part.task.write, part.task.ofm_dtype)
        if reason := self._inexact.get(part.layer):
            earlier = self.differences.get(part.layer, Difference(part.layer, 0, reason))
            greatest = max(earlier.greatest, greatest_difference(stored, wanted))
            self.differences[part.layer] = earlier._replace(greatest=greatest)
            stored[...] = wanted
        elif not np.array_equal(stored, wanted):
            raise VerificationError(
                f"Part {quoted(part.name)} ({part.op}) does not compute tensor {quoted(root.name)} "
                f"as the reference does, whatever the plan: {describe_mismatch(stored, wanted)}."
            )

    def _compare_all(self) -> int:
        """This also covers views, which no Part computes."""
        compared = [t for t in self._reference if not (t.is_variable and self._inexact)]
        for tensor in compared:
            found, wanted = self.values[tensor], self._reference[tensor]
            if found.tobytes() != wanted.tobytes():
                raise VerificationError(
                    f"Tensor {quoted(tensor.name)} is not the reference's, whatever the plan: "
                    f"{describe_mismatch(found, wanted)}."
                )
        return len(compared)


def greatest_difference(found: Array, wanted: Array) -> int:
    return math.ceil(float(np.abs(found.astype(np.float64) - wanted).max(initial=0)))


def describe_mismatch(found: Array, wanted: Array) -> str:
    wrong: NDArray[np.bool_] = found != wanted
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    greatest = np.abs(found.astype(np.float64) - wanted).max()
    return (
        f"{wrong.sum():,} of {wrong.size:,} elements differ, by up to {greatest:g}; "
        f"element {[int(n) for n in first]} is {found[first]}, not {wanted[first]}"
    )
