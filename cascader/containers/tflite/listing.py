"""Numbers the tensors of a compiled `.tflite`, and gives each its address.

The file is written from this list, and a plan's arena is worked out from it without a file.
"""

from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

from cascader.backends.calls import NpuRun, packed_offsets, packed_runs, shared_homes
from cascader.containers.tflite.compiled_file import UNPLACED
from cascader.containers.tflite.outline import FileOperator, Outline, Twin, outline_of
from cascader.device.memory import ALIGNMENT, Memory
from cascader.frontends.tflite.model import OperatorRecord, Subgraph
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


def _outline(graph: CascaderGraph, plan: Plan) -> Outline:
    program = plan.program
    if not plan.search.packs_operands:
        return outline_of(graph, program, plan.device, plan.search.keep_inputs)
    # No operator leaves anything in the arena for another, so any order of their tensors is right.
    homes, operators = shared_homes(graph, program), []
    for run in packed_runs(graph, program, homes):
        if isinstance(run, NpuRun):
            sides = run.inputs, run.outputs
        else:
            assert run.part is not None
            part = graph.part_order[run.part]
            sides = tuple(part.inputs), tuple(part.output_tensors)
        inputs, outputs = ([t for t in side if t in homes] for side in sides)
        operators.append(FileOperator(run, [*inputs], [*outputs]))
    return Outline(program, homes, operators, True)


class Listing:
    """`original` is the first subgraph of the model's file, if that is a .tflite."""

    def __init__(self, graph: CascaderGraph, plan: Plan, original: Subgraph | None) -> None:
        self._device, self._original = plan.device, original
        self._by_source = {
            t.source: t for t in graph.tensor_order if t.source is not None and not t.kept
        }
        self.outline = _outline(graph, plan)
        # As in Vela's files, a packed operand has its offset within its region.
        self._packed = {
            tensor: offset
            for operator in self.outline.operators * plan.search.packs_operands
            if isinstance(run := operator.run, NpuRun)
            for side in (run.inputs, run.outputs)
            for tensor, offset in packed_offsets(side).items()
        }
        self.region_bytes = {
            RegionTensor.ARENA: self.outline.program.extent_bytes(plan.device.arena),
            RegionTensor.FAST: self.outline.program.extent_bytes(Memory.SRAM),
        }
        # A driver without fast memory leaves region 2 where the runtime put its tensor.
        beyond_arena = round_up(self.region_bytes[RegionTensor.ARENA], ALIGNMENT)
        is_overlaid = plan.search.overlay_fast_memory or plan.search.packs_operands
        self._fast_offset = 0 if is_overlaid else beyond_arena
        self.tensors: dict[Listed, int] = {}
        self.inputs = self._numbers(graph.input_tensors)
        fast = RegionTensor.FAST if plan.device.dedicated_sram else RegionTensor.ARENA
        self._regions = self._numbers((RegionTensor.CONSTANTS, RegionTensor.ARENA, fast))
        self.operators = [self._operator(each) for each in self.outline.operators]
        self.outputs = self._numbers(graph.output_tensors)

    def offset(self, listed: Listed) -> int:
        """In the arena, or UNPLACED."""
        if isinstance(listed, Twin):
            return self.offset(listed.of)
        if isinstance(listed, Tensor):
            home = self.outline.homes.get(listed)
            if home and home.memory is self._device.arena:
                return home.offset
            return self._packed.get(listed, UNPLACED)
        if listed is RegionTensor.ARENA:
            return 0
        return self._fast_offset if listed is RegionTensor.FAST else UNPLACED

    def record_of(self, step: CpuStep) -> OperatorRecord | None:
        if self._original is None or step.source is None:
            return None
        return self._original.operators[step.source]

    def _numbers(self, listed: Iterable[Listed]) -> tuple[int, ...]:
        return tuple(self.tensors.setdefault(each, len(self.tensors)) for each in listed)

    def _operator(self, operator: FileOperator) -> ListedOperator:
        if not isinstance(operator.run, CpuStep):
            inputs = (*self._numbers([operator]), *self._regions, *self._numbers(operator.inputs))
            return ListedOperator(operator, inputs, self._numbers(operator.outputs))
        if (record := self.record_of(operator.run)) is None:
            return ListedOperator(
                operator, *map(self._numbers, (operator.inputs, operator.outputs))
            )
        twins = {each.of: each for each in operator.inputs if isinstance(each, Twin)}

        def number(index: int) -> int:
            tensor = self._by_source.get(index)
            listed = index if tensor is None else twins.get(tensor, tensor)
            return index if index < 0 else self._numbers([listed])[0]

        sides = record.inputs, record.outputs, record.intermediates
        return ListedOperator(operator, *(tuple(map(number, side)) for side in sides))
