"""Numbers the tensors of a compiled `.tflite`, and gives each its address.

The file is written from this list, and a plan's arena is worked out from it without a file.
"""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import NamedTuple

from cascader.backends.calls import NpuRun, packed_offsets
from cascader.containers.tflite.compiled_file import UNPLACED
from cascader.containers.tflite.outline import (
    FileOperator,
    Twin,
    outline_of,
    packed_outline,
)
from cascader.device.memory import ALIGNMENT, Memory
from cascader.frontends.tflite.model import OperatorRecord, TfliteModel
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep


class RegionTensor(Enum):
    """The operands that every `ethos-u` operator shares, by their names in the file."""

    CONSTANTS = "read_only"
    ARENA = "scratch"
    FAST = "scratch_fast"


# An operator stands for its commands. A number is an original's tensor that no Part lists, such as
# a list of axes.
Listed = Tensor | Twin | RegionTensor | FileOperator | int


class ListedOperator(NamedTuple):
    operator: FileOperator
    inputs: tuple[int, ...]  # -1 for an optional input that is left out
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...] = ()


class ListedSubgraph(NamedTuple):
    tensors: dict[Listed, int]  # each with its number
    offsets: list[int]  # of those in the arena, or UNPLACED
    operators: list[ListedOperator]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


_Side = Sequence[Listed | None]


class Listing:
    """`original` is the model's file, if that is a .tflite."""

    def __init__(self, graph: CascaderGraph, plan: Plan, original: TfliteModel | None) -> None:
        self._graph, self._device, self._original = graph, plan.device, original
        self._by_source: dict[int, Listed | None] = {
            t.source: t for t in graph.tensor_order if t.source is not None and not t.kept
        }
        self.outline = (
            packed_outline(graph, plan.program)
            if plan.search.packs_operands
            else outline_of(graph, plan.program, plan.device, plan.search.keep_inputs)
        )
        self._is_packed = plan.search.packs_operands
        self.region_bytes = {
            RegionTensor.ARENA: self.outline.program.extent_bytes(plan.device.arena),
            RegionTensor.FAST: self.outline.program.extent_bytes(Memory.SRAM),
        }
        # A driver without fast memory leaves region 2 where the runtime put its tensor.
        beyond_arena = round_up(self.region_bytes[RegionTensor.ARENA], ALIGNMENT)
        is_overlaid = plan.search.overlay_fast_memory or plan.search.packs_operands
        self._fast_offset = 0 if is_overlaid else beyond_arena
        fast = RegionTensor.FAST if plan.device.dedicated_sram else RegionTensor.ARENA
        self._regions = RegionTensor.CONSTANTS, RegionTensor.ARENA, fast
        self.subgraphs: dict[int, ListedSubgraph] = {}  # by the numbers of those that they replace
        self._add_subgraph(0, self.outline.operators, graph.input_tensors, graph.output_tensors)

    def _offset(self, listed: Listed, packed: dict[Tensor, int]) -> int:
        if isinstance(listed, Twin):
            return self._offset(listed.of, packed)
        if isinstance(listed, Tensor):
            home = self.outline.homes.get(listed)
            if home and home.memory is self._device.arena:
                return home.offset
            return packed.get(listed, UNPLACED)
        if listed is RegionTensor.ARENA:
            return 0
        return self._fast_offset if listed is RegionTensor.FAST else UNPLACED

    def record_of(self, step: CpuStep) -> OperatorRecord | None:
        if self._original is None or step.source is None:
            return None
        return self._original.whole.operators[step.source]

    def _add_subgraph(
        self, number: int, operators: list[FileOperator], inputs: _Side, outputs: _Side
    ) -> None:
        tensors: dict[Listed, int] = {}

        def numbers(side: Iterable[Listed | None]) -> tuple[int, ...]:
            return tuple(-1 if t is None else tensors.setdefault(t, len(tensors)) for t in side)

        given = numbers(inputs)
        if not number:
            numbers(self._regions)
        listed = [ListedOperator(each, *map(numbers, self._sides(each))) for each in operators]
        results = numbers(outputs)
        # As in Vela's files, a packed operand has its offset within its region.
        packed = {
            tensor: offset
            for operator in operators * self._is_packed
            if isinstance(run := operator.run, NpuRun)
            for side in (run.inputs, run.outputs)
            for tensor, offset in packed_offsets(side).items()
        }
        offsets = [self._offset(each, packed) for each in tensors]
        self.subgraphs[number] = ListedSubgraph(tensors, offsets, listed, given, results)

    def _sides(self, operator: FileOperator) -> tuple[_Side, ...]:
        """Its inputs, its outputs and any intermediates."""
        if not isinstance(operator.run, CpuStep):
            return [operator, *self._regions, *operator.inputs], operator.outputs
        if (record := self.record_of(operator.run)) is None:
            return operator.inputs, operator.outputs
        twins: dict[Listed | None, Listed] = {
            each.of: each for each in operator.inputs if isinstance(each, Twin)
        }
        inputs = self._add_called(operator, record) if operator.called else record.inputs
        sides = map(self._listed, (inputs, record.outputs, record.intermediates))
        return tuple([twins.get(each, each) for each in side] for side in sides)

    def _add_called(self, operator: FileOperator, record: OperatorRecord) -> list[int]:
        """Lists its subgraphs as `frontends.tflite.junctions` has them, and gives its operands."""
        assert self._original and isinstance(operator.run, CpuStep)
        called = list(record.options.values())
        graphs = [self._original.renumbered[number] for number in called]
        is_loop = record.code == "WHILE"
        verdict, operands = record.inputs[: not is_loop], record.inputs[not is_loop :]
        shared = self._listed(record.outputs if is_loop else graphs[0].inputs)
        # An arm's input that is no result of a junction is a constant, and so needs no operand.
        passed = [n for n, t in enumerate(shared) if t in self._written_by(operator.run)]
        for number, graph, operators in zip(called, graphs, operator.called, strict=True):
            for position in passed:
                self._by_source.setdefault(graph.inputs[position], shared[position])
            inputs = self._listed(graph.inputs[position] for position in passed)
            self._add_subgraph(number, operators, inputs, self._listed(graph.outputs))
        return [*verdict, *(operands[position] for position in passed)]

    def _written_by(self, step: CpuStep) -> list[Tensor]:
        assert step.part is not None
        return self._graph.part_order[step.part].output_tensors

    def _listed(self, indices: Iterable[int]) -> list[Listed | None]:
        return [None if index < 0 else self._by_source.get(index, index) for index in indices]
