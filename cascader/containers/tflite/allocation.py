"""How TFLite Micro divides its arena among a compiled file's tensors, kernels and own records.

It plans one end of the arena when it starts. The tensors that the file places lie there first, and
above them whatever the file leaves to the runtime. At the other end it keeps its records.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Literal

from msgspec import Struct

from cascader.containers.tflite.compiled_file import ALLOCATION_METADATA, NPU_OPERATOR, UNPLACED
from cascader.containers.tflite.micro_kernels import kernel_memory, name_of, tensor_bytes
from cascader.device.memory import ALIGNMENT
from cascader.frontends.tflite.model import OperatorRecord, TensorRecord, TfliteModel
from cascader.integers import round_up
from cascader.program.plan_file import ArenaParts

# The records of a 64-bit build, in bytes. A microcontroller's are about half as large.
_INTERPRETER_BYTES = 768  # allocators and the planner, with room for what a kernel borrows
_SUBGRAPH_BYTES = 32
_TENSOR_BYTES = 24
_OPERATOR_BYTES = 64
_NPU_KERNEL_BYTES = 16
_SCRATCH_HANDLE_BYTES = 8
_VARIABLE_BYTES = 64
_PORT_BYTES = 128  # the full description of an input or output, which kernels also borrow
# What it needs only while it starts, and takes from the end that it has yet to plan.
_PLANNING_BYTES = 96  # for each tensor and scratch buffer
_ZERO_POINT_BYTES = 4

_ARENA_OPERAND, _FAST_OPERAND = 2, 3  # of an `ethos-u` operator
_CALLED_SUBGRAPHS = ("cond", "body", "then", "else", "init")
_DEEPEST_NESTING = 64
_MOST_PLACED = 2000  # beyond that many buffers, placing them would take seconds

_Kind = Literal["io", "cpu", "table", "fast"]


class _Placed(Struct):
    """A buffer in the arena. Time counts operators, those of called subgraphs too."""

    kind: _Kind
    size: int
    first: int
    last: int
    offset: int = UNPLACED  # unless the file places it


class Allocation:
    """Goes through the operators as the runtime does when it starts, and notes what they ask."""

    def __init__(self, model: TfliteModel) -> None:
        self.names: dict[str, None] = {}
        self.uncounted: dict[str, None] = {}
        self.variables: dict[tuple[str, str], int] = {}
        self._subgraphs, self._placed = model.subgraphs, list[_Placed]()
        self._starts = [0, *accumulate(len(graph.tensors) for graph in model.subgraphs)]
        plan = model.metadata.get(ALLOCATION_METADATA)
        words = [] if plan is None else plan[: plan.size // 4 * 4].view("<i4").tolist()
        self._offsets = dict[int, int](enumerate(words[3:]))  # after the version and two counts
        self._state_bytes = 0  # of variable tensors that the file does not place
        self._borrowed_bytes = self._scratch_buffers = self._time = 0
        self._entered: dict[int, list[_Placed]] = {}  # by subgraph, with those that it calls
        self._record_bytes = _INTERPRETER_BYTES + _TENSOR_BYTES * self._starts[-1]
        for index in range(len(model.subgraphs)):  # even one that nothing calls is prepared
            if index not in self._entered:
                self._enter(index, 0)
        main = model.subgraphs[0]
        self._record_bytes += _PORT_BYTES * (len(main.inputs) + len(main.outputs))
        self._record_bytes += _VARIABLE_BYTES * len(self.variables)
        self._record_bytes += _SUBGRAPH_BYTES * len(model.subgraphs)

    @property
    def parts(self) -> ArenaParts:
        """What the runtime places is counted above all that the file places, which errs upwards."""
        fixed = [each for each in self._placed if each.offset >= 0]
        held = _height(fixed)
        planned = _height([each for each in fixed if each.kind != "fast"])
        io, with_cpu, placed = (
            _height([each for each in self._placed if each.offset < 0 and each.kind in kinds])
            for kinds in (("io",), ("io", "cpu"), ("io", "cpu", "table", "fast"))
        )
        with_cpu = max(with_cpu, io)
        start_up = round_up(_PLANNING_BYTES * self._buffers + self._borrowed_bytes, ALIGNMENT)
        head = max(held + with_cpu, held + placed, start_up)
        return ArenaParts(
            plan_bytes=planned,
            fast_memory_bytes=held - planned,
            io_bytes=io,
            cpu_bytes=with_cpu - io,
            variable_bytes=self._state_bytes + sum(self.variables.values()),
            record_bytes=head - held - with_cpu + round_up(self._record_bytes, ALIGNMENT),
        )

    def excess_bytes(self, other: "Allocation") -> int:
        """How much more this needs than another form of the same model, erring on the high side.

        Smaller records earn nothing, since a microcontroller's are smaller than those counted.
        """
        head, other_head = _height(self._placed), _height(other._placed)
        start_up = min(
            _PLANNING_BYTES * (self._buffers - other._buffers),
            _PLANNING_BYTES * self._buffers - other_head,
        )
        return max(head - other_head, start_up) + max(self._record_bytes - other._record_bytes, 0)

    @property
    def _buffers(self) -> int:
        return self._starts[-1] + self._scratch_buffers

    def _enter(self, index: int, depth: int) -> None:
        self._time += 1
        if index in self._entered or depth > _DEEPEST_NESTING:
            for each in self._entered.get(index, ()):
                each.last = self._time
            return
        subgraph, first = self._subgraphs[index], len(self._placed)
        self._entered[index] = []
        held: dict[int, _Placed] = {}
        handles: dict[int, tuple[str, str]] = {}
        kind: _Kind = "cpu" if index else "io"

        def offset(tensor: int) -> int:
            return self._offsets.get(self._starts[index] + tensor, UNPLACED)

        def use(indices: Iterable[int]) -> None:
            for i in (i for i in indices if i >= 0):
                tensor = subgraph.tensors[i]
                if not tensor.data.size and (offset(i) >= 0 or not tensor.is_variable):
                    new = _Placed(kind, tensor_bytes(tensor), self._time, self._time, offset(i))
                    held.setdefault(i, new).last = self._time

        variables = (t for i, t in enumerate(subgraph.tensors) if t.is_variable and offset(i) < 0)
        self._state_bytes += sum(map(tensor_bytes, variables))
        use(subgraph.inputs)
        for operator in subgraph.operators:
            self._time += 1
            use((*operator.inputs, *operator.outputs))
            self.names[name_of(operator)] = None
            if operator.custom_code == NPU_OPERATOR:
                self._npu_operator(operator, held)
            else:
                self._cpu_operator(operator, subgraph.tensors, handles, depth)
            use((*operator.inputs, *operator.outputs))
        use(subgraph.outputs)
        self._placed += held.values()
        self._entered[index] = self._placed[first:]

    def _npu_operator(self, operator: OperatorRecord, held: dict[int, _Placed]) -> None:
        """The kernel lists its operands' addresses and sizes for the driver."""
        self._record_bytes += _OPERATOR_BYTES + _NPU_KERNEL_BYTES
        self._scratch("table", [8 * len((*operator.inputs, *operator.outputs))] * 2, self._time)
        regions = operator.inputs[_ARENA_OPERAND : _FAST_OPERAND + 1]
        if len({*regions}) == 2 and regions[-1] in held:
            held[regions[-1]].kind = "fast"

    def _cpu_operator(
        self,
        operator: OperatorRecord,
        tensors: Sequence[TensorRecord],
        handles: dict[int, tuple[str, str]],
        depth: int,
    ) -> None:
        start = self._time
        self._record_bytes += _OPERATOR_BYTES
        self._note_variable(operator, tensors, handles)
        for key in _CALLED_SUBGRAPHS:
            called = operator.options.get(f"{key}_subgraph_index", 0)
            if 0 < called < len(self._subgraphs):
                self._enter(called, depth + 1)
        if memory := kernel_memory(operator, tensors):
            self._record_bytes += memory.lasting_bytes
            self._scratch("cpu", memory.scratch_bytes, start)
        else:
            self.uncounted[name_of(operator)] = None
        operands = [tensors[i] for i in (*operator.inputs, *operator.outputs) if i >= 0]
        zero_points = sum(len(t.quantization.scales) for t in operands if t.quantization)
        borrowed = _PORT_BYTES * len(operands) + _ZERO_POINT_BYTES * zero_points
        self._borrowed_bytes = max(self._borrowed_bytes, borrowed)

    def _note_variable(
        self,
        operator: OperatorRecord,
        tensors: Sequence[TensorRecord],
        handles: dict[int, tuple[str, str]],
    ) -> None:
        if operator.code == "VAR_HANDLE":
            key = operator.options["container"], operator.options["shared_name"]
            handles.update(dict.fromkeys(operator.outputs, key))
            self.variables.setdefault(key, 0)
        elif operator.code == "ASSIGN_VARIABLE" and len(operator.inputs) == 2:
            handle, value = operator.inputs
            if handle in handles:
                size = max(self.variables[handles[handle]], tensor_bytes(tensors[value]))
                self.variables[handles[handle]] = size
            else:  # it came in as an argument, so it may be any variable
                self._state_bytes += tensor_bytes(tensors[value])

    def _scratch(self, kind: _Kind, sizes: Iterable[int], first: int) -> None:
        for size in sizes:
            self._placed.append(_Placed(kind, round_up(size, ALIGNMENT), first, self._time))
            self._record_bytes += _SCRATCH_HANDLE_BYTES
            self._scratch_buffers += 1


def _height(buffers: list[_Placed]) -> int:
    """As the runtime places them: the largest first, each in the lowest gap that it fits."""
    done = [(each.offset, each) for each in buffers if each.offset >= 0]
    free = sorted((each for each in buffers if each.offset < 0), key=lambda each: each.size)
    stacked = 0
    if len(free) > _MOST_PLACED:
        stacked, free = sum(each.size for each in free), []
    for buffer in reversed(free):  # of equals, the last first
        offset = 0
        for start, stop in sorted(_taken(done, buffer)):
            if start - offset >= buffer.size:
                break
            offset = max(offset, stop)
        done.append((offset, buffer))
    return stacked + max((offset + buffer.size for offset, buffer in done), default=0)


def _taken(done: list[tuple[int, _Placed]], buffer: _Placed) -> Iterator[tuple[int, int]]:
    for offset, other in done:
        if other.first <= buffer.last and buffer.first <= other.last:
            yield offset, offset + other.size
