"""A compiled `.tflite`, Vela's or ours, read as a program.

The `ethos-u` operator takes its commands, then the constants, the arena, the fast memory, and
last its inputs. The `OfflineMemoryAllocation` metadata places tensors in the arena.
"""

import math
from collections.abc import Iterator, Sequence

from cascader.backends.backend import backend_of, regions_used
from cascader.backends.payload import read_payload
from cascader.backends.regions import FAST_REGION, FIRST_TENSOR_REGION
from cascader.containers.compiled import (
    MEMORIES,
    Callee,
    CompiledModel,
    CompiledOperator,
    PlacedTensor,
    locate_regions,
)
from cascader.device.memory import ALIGNMENT, Layout
from cascader.errors import InputError
from cascader.frontends.tflite.flatbuffer import Flatbuffer
from cascader.frontends.tflite.model import decode_model
from cascader.integers import round_up
from cascader.operators.flow import LATER_JUNCTIONS
from cascader.program.steps import Buffer, CpuStep, Holding, Program, Span, Step

NPU_OPERATOR = "ethos-u"
ALLOCATION_METADATA = "OfflineMemoryAllocation"
SEAL_METADATA = "CascaderRuntimeRules"  # the file claims to keep them: see `outline`
UNPLACED = -1  # in that metadata: the runtime places the tensor
_FLASH, _SRAM, _DRAM, _IO = range(4)
_DESCRIPTION_SLOT = 3
_OWN_OPERANDS = 1 + FIRST_TENSOR_REGION

_Tensors = Sequence[PlacedTensor]


def parse(data: bytes) -> CompiledModel:
    return _Reader(data).read()


def _element_bytes(dtype: str) -> int:
    bits = "".join(filter(str.isdigit, dtype))
    return max(int(bits or 8) // 8, 1)


def _spans(tensors: _Tensors, indices: Sequence[int]) -> tuple[Span, ...]:
    return tuple(tensors[index].span for index in indices)


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.model = data, decode_model(data)
        self.graph = self.model.whole
        self.operators = self.graph.operators
        self.entered: set[int] = set()  # the operators whose subgraphs are read too
        self.payloads = {
            index: read_payload(self.graph.tensors[operator.inputs[0]].data.tobytes())
            for index in self._reached(0)
            if (operator := self.operators[index]).custom_code == NPU_OPERATOR
        }
        self.steps: list[Step] = []
        self.flash = bytearray()
        self.sizes = [0] * len(MEMORIES)

    def read(self) -> CompiledModel:
        npu = self._npu()
        dedicated = any(self._has_fast_memory(index) for index in self.payloads)
        tensors = self._place_tensors(dedicated)
        operators = self._operators(0, tensors)
        buffers = tuple(
            Buffer(index, None, memory, 0, self.sizes[index], Holding.WHOLE, Layout.NHWC)
            for index, memory in enumerate(MEMORIES)
        )
        is_packed = any(payload.packed_operands for payload in self.payloads.values())
        return CompiledModel(
            npu=npu,
            program=Program(buffers, tuple(self.steps)),
            flash=bytes(self.flash),
            tensors=tensors,
            operators=operators,
            inputs=self.graph.inputs,
            outputs=self.graph.outputs,
            dedicated_sram=dedicated,
            is_placed=self._arena_offsets() is not None,
            description=Flatbuffer(self.data).root().text(_DESCRIPTION_SLOT),
            data=self.data,
            packed_operands=is_packed,
            is_sealed=None if is_packed else SEAL_METADATA in self.model.metadata,
        )

    def _reached(self, subgraph: int) -> Iterator[int]:
        """Its operators, and those of the subgraphs that can be followed from there."""
        for index in self.model.operator_numbers(subgraph):
            yield index
            if self.operators[index].code in ("WHILE", "IF"):
                yield from self._enter(index)

    def _enter(self, index: int) -> list[int]:
        """Subgraphs that no compiler has touched run as a whole, like any other CPU operator."""
        from cascader.frontends.tflite.subgraphs import obstacle_to_entering

        if obstacle_to_entering(self.model, self.operators[index]):
            return []
        called, first = self.operators[index].options.values(), self.model.first_tensor
        inner = [each for number in called for each in self._reached(number)]
        offsets = self._arena_offsets() or []
        if not (
            any(self.operators[n].custom_code == NPU_OPERATOR or n in self.entered for n in inner)
            or any(offset >= 0 for n in called for offset in offsets[first(n) : first(n + 1)])
        ):
            return []
        self.entered.add(index)
        return inner

    def _operators(self, subgraph: int, tensors: _Tensors) -> tuple[CompiledOperator, ...]:
        operators = []
        for index in self.model.operator_numbers(subgraph):
            operator, first, called = self.operators[index], len(self.steps), tuple[Callee, ...]()
            inputs, outputs = tuple(i for i in operator.inputs if i >= 0), operator.outputs
            reads, writes = _spans(tensors, inputs), _spans(tensors, outputs)
            if payload := self.payloads.get(index):
                decode = backend_of(payload.family).decode_steps
                self.steps += decode(payload, locate_regions(payload, reads[1:], writes))
                inputs = inputs[_OWN_OPERANDS:]
            elif index in self.entered:
                called = self._called(index, tensors)
            else:
                name = operator.custom_code or operator.code.lower()
                self.steps.append(CpuStep(name, reads, writes, cycles=0, source=index))
            steps = range(first, len(self.steps))
            operators.append(CompiledOperator(payload is not None, inputs, outputs, steps, called))
        return tuple(operators)

    def _called(self, index: int, tensors: _Tensors) -> tuple[Callee, ...]:
        """Each junction has the copies that the runtime makes there."""
        operator = self.operators[index]
        numbers, op = list(operator.options.values()), operator.code.lower()
        first, second = (self.model.renumbered[number] for number in numbers)
        state, (middle, end) = operator.outputs * (op == "while"), LATER_JUNCTIONS[op]

        def add_junction(name: str, reads: Sequence[int], writes: Sequence[int]) -> None:
            spans = _spans(tensors, reads), _spans(tensors, writes)
            self.steps.append(CpuStep(name, *spans, cycles=0, source=index))

        def callee(number: int) -> Callee:
            graph = self.model.renumbered[number]
            return Callee(number, graph.inputs, graph.outputs, self._operators(number, tensors))

        add_junction(op, operator.inputs, first.inputs + state)
        called = [callee(numbers[0])]
        add_junction(middle, first.outputs + state, second.inputs)
        called.append(callee(numbers[1]))
        add_junction(end, second.outputs, operator.outputs)
        return tuple(called)

    def _npu(self) -> str:
        names = sorted({payload.npu for payload in self.payloads.values()})
        if not names:
            raise InputError("it has no `ethos-u` operator, so it is not compiled for an NPU")
        if len(names) > 1:
            raise InputError(f"it mixes commands for {' and '.join(names)}")
        return names[0]

    def _has_fast_memory(self, index: int) -> bool:
        """Without dedicated SRAM, Vela passes the arena twice or a twin that no command uses."""
        arena, fast = (self.graph.tensors[self.operators[index].inputs[i]] for i in (2, 3))
        if arena.name == fast.name:
            return False
        return arena.shape != fast.shape or FAST_REGION in regions_used(self.payloads[index])

    def _arena_offsets(self) -> list[int] | None:
        """None unless the file has one offset for each tensor, as TFLite Micro demands."""
        count = sum(len(graph.tensors) for graph in self.model.subgraphs)
        if ALLOCATION_METADATA not in self.model.metadata:
            return None
        words = self.model.metadata[ALLOCATION_METADATA].view("<i4")
        _version, _subgraphs, stated, *offsets = map(int, words)
        return offsets if stated == count <= len(offsets) else None

    def _place_tensors(self, dedicated: bool) -> tuple[PlacedTensor, ...]:
        offsets = self._arena_offsets() or [UNPLACED] * len(self.graph.tensors)
        operands = {index: self.operators[index].inputs for index in self.payloads}
        streams, constants, arenas, fast = ({row[i] for row in operands.values()} for i in range(4))
        for index in arenas | fast:
            offsets[index] = max(offsets[index], 0)
        for index, payload in self.payloads.items():
            if payload.packed_operands:
                outputs = self.operators[index].outputs
                for tensor_index in (*operands[index][_OWN_OPERANDS:], *outputs):
                    offsets[tensor_index] = UNPLACED
        placed, images = {}, dict[bytes, Span]()
        followed = self._followed_tensors()
        # The NPU's constants come first, so that their addresses are those in the registers.
        for index in sorted(range(max(followed) + 1), key=lambda i: i not in constants):
            tensor = self.graph.tensors[index]
            shape, dtype = tensor.shape, tensor.type
            size = math.prod(shape) * _element_bytes(dtype)
            contents = b"" if tensor.is_variable else tensor.data.tobytes()
            if index in streams or index not in followed:
                span = Span(_FLASH, 0, 0)
            elif index in constants and contents in images:  # as each subgraph lists them
                span = images[contents]
            elif contents or index in constants:
                span = self._append(_FLASH, len(contents))
                self.flash += bytes(span.offset - len(self.flash)) + contents
                images[contents] = span
            elif dedicated and index in fast:
                span = self._claim(Span(_SRAM, 0, size))
            elif offsets[index] < 0:
                span = self._append(_IO, size)
            else:
                span = self._claim(Span(_DRAM if dedicated else _SRAM, offsets[index], size))
            # TFLite Micro fills int8 variables with their zero point, and all others with zero.
            rest = tensor.quantization.zero_point if tensor.quantization and dtype == "int8" else 0
            is_variable = tensor.is_variable and index in followed
            placed[index] = PlacedTensor(tensor.name, shape, dtype, span, is_variable, rest)
        return tuple(placed[index] for index in sorted(placed))

    def _followed_tensors(self) -> set[int]:
        called = (n for index in self.entered for n in self.operators[index].options.values())
        first = self.model.first_tensor
        return {index for n in (0, *called) for index in range(first(n), first(n + 1))}

    def _append(self, buffer: int, size: int) -> Span:
        return self._claim(Span(buffer, round_up(self.sizes[buffer], ALIGNMENT), size))

    def _claim(self, span: Span) -> Span:
        self.sizes[span.buffer] = max(self.sizes[span.buffer], span.offset + span.length)
        return span
