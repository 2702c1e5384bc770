"""Which operators a compiled `.tflite` has, and which tensors each lists.

A plan's addresses are right only if its steps run in order and nothing else writes to its arena.
Runtimes promise less than that, so the file must say more than what each operator reads and writes:

- LiteRT, under NXP's delegate, orders operators by their tensors alone. So an `ethos-u` operator
  also lists a result of each earlier operator that it would not otherwise descend from. A CPU
  operator cannot take more inputs, so if it would not descend from the `ethos-u` operator before
  it, that one gives an input of it a second name.
- TFLite Micro lends a tensor's memory to kernels after the last operator that lists it. So where
  state or inputs must be kept, the last operator lists them, if need be one that only stops.
- The driver lends its fast memory to other models between calls, and the kernel tells it a region's
  size in elements. Buffers that would suffer from either move to the end of the arena.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, field
from msgspec.structs import replace

from cascader.backends.calls import NpuRun, packed_runs, shared_homes, split_runs
from cascader.backends.regions import FIRST_TENSOR_REGION, REGIONS
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Memory
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.operators.tflite_names import STATEFUL_OPS
from cascader.program.nesting import Construct, nested
from cascader.program.steps import Buffer, CpuStep, Program

_Run = NpuRun | CpuStep | Construct[NpuRun | CpuStep]


class Twin(Struct, frozen=True, eq=False):
    """A second tensor at the address of `of`, with the same contents."""

    of: Tensor


class FileOperator(Struct, eq=False):
    """Constants are not listed, nor an `ethos-u` operator's commands and memories."""

    run: NpuRun | CpuStep  # a run without steps only stops
    inputs: list[Tensor | Twin]
    outputs: list[Tensor | Twin] = field(default_factory=list)
    called: tuple[list["FileOperator"], ...] = ()  # the subgraphs of a WHILE or an IF


def everywhere(operators: Sequence[FileOperator]) -> Iterator[FileOperator]:
    """With those of the subgraphs that they call, in the order of the plan's steps."""
    for operator in operators:
        yield operator
        for inner in operator.called:
            yield from everywhere(inner)


class Outline(NamedTuple):
    program: Program  # the plan's, with some buffers moved
    homes: Mapping[Tensor, Buffer]
    operators: list[FileOperator]
    is_ordered: bool  # tensors alone force the order


def outline_of(
    graph: CascaderGraph, program: Program, device: Device, keep_inputs: bool
) -> Outline:
    homes = shared_homes(graph, program)
    # Inputs that are held apart from the arena are never overwritten either.
    kept = [
        tensor
        for tensor in graph.input_tensors
        if tensor in homes and (keep_inputs or homes[tensor].memory is Memory.IO)
    ]
    while True:
        runs = nested(split_runs(program, homes))
        chain = _Chain(graph, homes, runs, graph.input_tensors, graph.output_tensors)
        chain.guard(kept)
        misplaced = {*_without_a_region(everywhere(chain.operators), homes)}
        if not misplaced:
            return Outline(program, homes, chain.operators, chain.is_ordered)
        program = _moved_to_arena(program, misplaced, device)
        homes = shared_homes(graph, program)


def packed_outline(graph: CascaderGraph, program: Program) -> Outline:
    """No operator leaves anything in the arena for another, so any order of tensors is right."""
    homes = shared_homes(graph, program)

    def listed(run: _Run) -> FileOperator:
        if isinstance(run, NpuRun):
            return FileOperator(run, [*run.inputs], [*run.outputs])
        if isinstance(run, Construct):
            start = listed(run.start)
            start.called = [*map(listed, run.first)], [*map(listed, run.second)]
            return start
        inputs, outputs = _ends(run, graph, homes)
        return FileOperator(run, [*inputs], [*outputs])

    return Outline(program, homes, [*map(listed, nested(packed_runs(graph, program, homes)))], True)


def _ends(
    step: CpuStep, graph: CascaderGraph, homes: Mapping[Tensor, Buffer]
) -> tuple[list[Tensor], list[Tensor]]:
    assert step.part is not None
    part = graph.part_order[step.part]
    inputs, outputs = (
        [tensor for tensor in dict.fromkeys(side) if tensor in homes]
        for side in (part.inputs, part.output_tensors)
    )
    return inputs, outputs


class _Chain:
    """Lists a subgraph's operators. A set of those is an integer with a bit for each position."""

    def __init__(
        self,
        graph: CascaderGraph,
        homes: Mapping[Tensor, Buffer],
        runs: Sequence[_Run],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> None:
        self.operators: list[FileOperator] = []
        self.is_ordered = True
        self._graph, self._homes = graph, homes
        self._handles = {
            t for part in graph.part_order if part.op == "var_handle" for t in part.output_tensors
        }
        self._lineage: dict[Tensor | Twin, int] = dict.fromkeys(inputs, 0)
        self._last_stateful = 0  # LiteRT keeps the order of operators with side effects
        self._last_npu: FileOperator | None = None
        self._last_npu_lineage = 0
        listed = [self._listed(run) for run in runs]
        self._needed = {*outputs, *(t for each in listed for t in each.inputs)}
        for operator in listed:
            (self._add_cpu if isinstance(operator.run, CpuStep) else self._add_npu)(operator)

    def guard(self, kept: list[Tensor]) -> None:
        has_npu = any(isinstance(each.run, NpuRun) for each in everywhere(self.operators))
        if has_npu and self._is_unguarded(self.operators[-1], kept):
            self._add_npu(FileOperator(NpuRun((), (), (), frozenset()), [*kept]))

    def _listed(self, run: _Run) -> FileOperator:
        if isinstance(run, NpuRun):
            return FileOperator(run, [*run.inputs], [*run.outputs])
        if isinstance(run, CpuStep):
            inputs, outputs = _ends(run, self._graph, self._homes)
            return FileOperator(run, [*inputs], [*outputs])
        (inputs, early), (first, late), (second, _) = (
            _ends(each, self._graph, self._homes) for each in (run.start, run.middle, run.end)
        )
        chains = [
            _Chain(self._graph, self._homes, runs, early + late, results)
            for runs, results in ((run.first, first), (run.second, second))
        ]
        self.is_ordered &= all(each.is_ordered for each in chains)
        called = tuple(each.operators for each in chains)
        return FileOperator(run.start, [*inputs], [*early, *late], called)

    def _is_unguarded(self, last: FileOperator, kept: list[Tensor]) -> bool:
        if isinstance(last.run, CpuStep):
            return bool(kept) or any(tensor.is_variable for tensor in self._homes)
        return any(self._homes[t].memory is Memory.IO and t not in last.inputs for t in kept)

    def _add_npu(self, operator: FileOperator) -> None:
        # What is only partly written has no producer yet, and to list it would make a cycle.
        operator.inputs = [t for t in operator.inputs if t in self._lineage or _is_variable(t)]
        ancestors = self._ancestors(operator)
        for position in reversed(range(self._last_npu_lineage.bit_length(), len(self.operators))):
            ancestors = self._descend(operator, ancestors, position)
        if self._last_npu:
            ancestors = self._descend(operator, ancestors, self._last_npu_lineage.bit_length() - 1)
        self._last_npu, self._last_npu_lineage = operator, self._append(operator, ancestors)

    def _descend(self, operator: FileOperator, ancestors: int, position: int) -> int:
        earlier = self.operators[position]
        if ancestors >> position & 1 or not self._touches_arena(earlier):
            return ancestors
        intact = (t for t in earlier.outputs if t in self._needed and self._is_data(t))
        if (result := next(intact, None)) is None:
            # Nothing that an operator which only stops could do would harm an earlier one.
            self.is_ordered &= isinstance(operator.run, NpuRun) and not operator.run.steps
            return ancestors
        operator.inputs.append(result)
        return ancestors | self._lineage[result]

    def _add_cpu(self, operator: FileOperator) -> None:
        assert isinstance(operator.run, CpuStep)
        is_stateful = operator.run.op in STATEFUL_OPS
        ancestors = self._ancestors(operator) | self._last_stateful * is_stateful
        if self._last_npu and self._last_npu_lineage & ~ancestors and self._touches_arena(operator):
            ancestors |= self._rename_an_input(operator, self._last_npu)
        lineage = self._append(operator, ancestors)
        self._last_stateful = lineage if is_stateful else self._last_stateful

    def _rename_an_input(self, operator: FileOperator, npu: FileOperator) -> int:
        choices = [t for t in operator.inputs if isinstance(t, Tensor) and self._is_data(t)]
        if not choices:
            self.is_ordered = False
            return 0
        tensor = min(choices, key=lambda t: self._homes[t].memory is Memory.IO)
        twin = next((t for t in npu.outputs if isinstance(t, Twin) and t.of is tensor), None)
        if twin is None:
            twin = Twin(tensor)
            npu.inputs += [tensor] * (tensor not in npu.inputs)
            npu.outputs.append(twin)
            self._lineage[twin] = self._last_npu_lineage
        operator.inputs[operator.inputs.index(tensor)] = twin
        return self._last_npu_lineage

    def _ancestors(self, operator: FileOperator) -> int:
        ancestors = 0
        for tensor in operator.inputs:
            ancestors |= self._lineage.get(tensor, 0)
        return ancestors

    def _append(self, operator: FileOperator, ancestors: int) -> int:
        lineage = ancestors | 1 << len(self.operators)
        self.operators.append(operator)
        self._lineage |= dict.fromkeys(operator.outputs, lineage)
        return lineage

    def _is_data(self, tensor: Tensor | Twin) -> bool:
        return tensor not in self._handles and not _is_variable(tensor)

    def _touches_arena(self, operator: FileOperator) -> bool:
        is_npu = isinstance(operator.run, NpuRun)
        return is_npu or not self._handles.issuperset((*operator.inputs, *operator.outputs))


def _is_variable(tensor: Tensor | Twin) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_variable


def _without_a_region(
    operators: Iterable[FileOperator], homes: Mapping[Tensor, Buffer]
) -> Iterator[int]:
    """The buffers held apart that cannot be, in this file."""
    written: set[Tensor] = set()
    for operator in operators:
        if isinstance(run := operator.run, NpuRun):
            tensors = [t for t in (*run.inputs, *run.outputs) if t.element_bytes > 1]
            tensors += [t.of for t in operator.outputs if isinstance(t, Twin)]
            # A region's number is its operand's position, and a tensor has but one producer.
            is_shifted = operator.inputs != [*run.inputs]
            tensors += [t for t in run.outputs if is_shifted or t in written]
            tensors += (*run.inputs, *run.outputs)[REGIONS - FIRST_TENSOR_REGION :]
            written.update(run.outputs)
            yield from (homes[t].id for t in tensors if homes[t].memory is Memory.IO)


def _moved_to_arena(program: Program, moved: Collection[int], device: Device) -> Program:
    buffers, end = list(program.buffers), program.extent_bytes(device.arena)
    for number in sorted(moved):
        offset = round_up(end, ALIGNMENT)
        buffers[number] = replace(buffers[number], memory=device.arena, offset=offset)
        end = offset + buffers[number].size
    return program._replace(buffers=tuple(buffers))
