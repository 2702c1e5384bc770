"""Replays a compiled model from its register values and its encoded weights.

A command stream names no tensors, so a byte's tag says only which step wrote it, if any. The
operators around the streams do name theirs, and those are followed from writer to reader.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from cascader.backends.backend import backend_of
from cascader.checker.arenas import POISON, Extent, Fault
from cascader.checker.channels import ModelChannels
from cascader.checker.cpu_operators import CpuOperators
from cascader.checker.evaluation import raw_bytes
from cascader.checker.findings import MOST_ROUNDS, Endless, quoted
from cascader.checker.machine import Machine, Progress
from cascader.checker.scaling import Array
from cascader.checker.tracing import Trace
from cascader.containers.compiled import Callee, CompiledModel, CompiledOperator
from cascader.device.description import Npu
from cascader.device.memory import ALIGNMENT, Memory
from cascader.errors import VerificationError
from cascader.frontends.front_end import NoReference
from cascader.operators.npu import Filter
from cascader.operators.rows import PAUSE
from cascader.program.steps import TABLE_BYTES, CpuStep, DmaStep, NpuStep

_GIVEN = POISON + 1  # the tag of a byte that no NPU step wrote
_FIRST_STEP = _GIVEN + 1
_TENSOR_BASES = 5  # of the NPU's eight, after the constants, the arena and the fast memory


class CompiledReplay(Machine):
    """Where `cpu` gives no results, the CPU's operators write arbitrary values."""

    def __init__(
        self,
        npu: Npu,
        compiled: CompiledModel,
        cpu: CpuOperators,
        channels: ModelChannels,
        resting: Mapping[int, int],
    ) -> None:
        program = compiled.program
        super().__init__(npu, program, {memory: program.extent_bytes(memory) for memory in Memory})
        self._compiled, self._cpu, self._channels = compiled, cpu, channels
        self._filters: dict[tuple[object, ...], Filter] = {}
        # Several streams may each write a part of a concatenation.
        self._last_writers = {index: op for op in compiled.all_operators for index in op.outputs}
        self._inner = {op.steps.start: op for each in compiled.callees for op in each.operators}
        self._unsized: dict[int, Array] = {}  # results whose size the file leaves to the runtime
        self._held: dict[int, bytes] = {}  # each tensor as its writer left it
        self._given: dict[int, Array] = {}  # what the CPU's operators start from
        self._cpu_values: Mapping[int, Array] | None = None
        self._was_read = np.zeros(_FIRST_STEP + len(program.steps), np.bool_)  # by tag
        self.trace = Trace()
        self.reads_lent_memory: int | None = None  # a step that needs fast memory to outlast a call
        self._stream_start = 0
        fast_bytes = program.extent_bytes(Memory.SRAM) * compiled.dedicated_sram
        self._fast_memory_end = self.arenas.bases[Memory.SRAM] + fast_bytes
        flash = self.arenas.bases[Memory.FLASH]
        self._store(Extent(flash, flash + len(compiled.flash)), np.frombuffer(compiled.flash, "u1"))
        for index, value in resting.items():
            tensor = compiled.tensors[index]
            self._store(self._home(index), np.full(tensor.shape, value, tensor.dtype))
        arena = self.arenas.bases[Memory.DRAM if compiled.dedicated_sram else Memory.SRAM]
        self._store(Extent(arena, arena + len(compiled.kept)), np.frombuffer(compiled.kept, "u1"))
        self._lasting = self.arenas.tags != POISON
        self._resident = self._lasting.copy()  # what lasts, and is no state
        for index in resting:
            self._resident[self._home(index).where] = False

    def infer(self, inputs: Sequence[Array], progress: Progress | None) -> dict[int, Array]:
        """One inference: the model's outputs, and every tensor that an NPU operator wrote."""
        compiled = self._compiled
        self.arenas.tags[~self._lasting] = POISON
        self._held, self._given, self._cpu_values = {}, {}, None
        for index, values in zip(compiled.inputs, inputs, strict=True):
            self._store(self._home(index), values)
            self._held[index], self._given[index] = values.tobytes(), values
        results: dict[int, Array] = {}
        for operator in compiled.operators:
            if given := self._run_any(operator, progress):
                results |= given
                self._given |= given
                self._cpu_values = None
        results |= self._fetch_all(compiled.outputs, "After the last step the application")
        self._check_all_read()
        self._check_resident()
        self._cpu.finish(self._given)
        return results | self._unsized

    def _check_all_read(self) -> None:
        """Rows of a feature map may go unread, but 32-bit working values only by mistake."""
        tags = self.arenas.tags
        self._was_read[tags[self._lasting & (tags >= _FIRST_STEP)]] = True
        for position in sorted(self.visited):
            step = self.program.steps[position]
            if not isinstance(step, NpuStep) or self._was_read[_FIRST_STEP + position]:
                continue
            if step.stores and step.operation.ifm_dtype == step.ofm_dtype == "int32":
                raise VerificationError(
                    f"The result of {self.label(position)} is never read: an address is wrong."
                )

    def _check_resident(self) -> None:
        spoiled = self._resident & (self.arenas.tags != _GIVEN)
        if spoiled.any():
            place = self.arenas.place(int(spoiled.argmax()))
            raise VerificationError(f"A step writes at {place}, which the next inference needs.")

    def _run_stream(
        self, operator: CompiledOperator, progress: Progress | None
    ) -> dict[int, Array]:
        self._check_bases(operator)
        self._stream_start = operator.steps.start
        if self._compiled.packed_operands:  # under Linux, each call has a new scratch
            for memory in (Memory.SRAM, Memory.DRAM):
                start = self.arenas.bases[memory]
                self.arenas.poison(Extent(start, start + self.program.extent_bytes(memory)))
        complete = [index for index in operator.inputs if index in self._held]
        self._fetch_all(complete, f"The stream from step {operator.steps.start}")
        self.run(operator.steps, progress)
        self.pipeline.drain()
        self.position = operator.steps.stop
        finished = [index for index in operator.outputs if self._last_writers[index] is operator]
        results = self._fetch_all(finished, f"After step {self.position - 1} the runtime")
        self._held |= {index: values.tobytes() for index, values in results.items()}
        return results

    def _run_any(self, operator: CompiledOperator, progress: Progress | None) -> dict[int, Array]:
        """Its results, unless the runtime of the CPU's operators computed them."""
        if operator.on_npu:
            return self._run_stream(operator, progress)
        self.run(operator.steps[:1] if operator.called else operator.steps, progress)
        if not operator.called:
            return {}
        step = self.program.steps[operator.steps.start]
        is_loop = isinstance(step, CpuStep) and step.op == "while"
        (self._run_loop if is_loop else self._run_condition)(operator, progress)
        return self._fetch_all(operator.outputs, f"After {self.label(operator.steps.start)} it")

    def _run_loop(self, operator: CompiledOperator, progress: Progress | None) -> None:
        """As TFLite Micro's kernel does. Without the CPU's results it goes round once."""
        (test, body), state = operator.called, operator.outputs
        self._copy(operator, operator.inputs, test.inputs)
        self._copy(operator, operator.inputs, state)
        for rounds in range(MOST_ROUNDS + 1):
            self._run_callee(test, progress)
            goes_on = self._is_true(operator, test.outputs[0])
            if not (goes_on if self._cpu.can_run_inner else rounds == 0):
                return
            self._copy(operator, state, body.inputs)
            self._run_callee(body, progress)
            self._copy(operator, body.outputs, state)
            self._copy(operator, state, test.inputs)
        raise Endless(self.label(operator.steps.start))

    def _run_condition(self, operator: CompiledOperator, progress: Progress | None) -> None:
        arm = operator.called[not self._is_true(operator, operator.inputs[0])]
        self._copy(operator, operator.inputs[1:], arm.inputs)
        self._run_callee(arm, progress)
        self._copy(operator, arm.outputs, operator.outputs)

    def _run_callee(self, callee: Callee, progress: Progress | None) -> None:
        for index in (index for operator in callee.operators for index in operator.outputs):
            self._held.pop(index, None)  # from the round before
        for operator in callee.operators:
            self._run_any(operator, progress)

    def _is_true(self, operator: CompiledOperator, index: int) -> bool:
        return bool(self._taken_by(operator, index).any())

    def _taken_by(self, operator: CompiledOperator, index: int) -> Array:
        return self._fetch_all([index], f"The runtime, in {self.label(operator.steps.start)},")[
            index
        ]

    def _copy(
        self, operator: CompiledOperator, sources: Sequence[int], destinations: Sequence[int]
    ) -> None:
        """One after another, so that one may spoil the next."""
        self.arenas.poison(Extent(0, TABLE_BYTES))
        for source, destination in zip(sources, destinations, strict=True):
            values, home = self._taken_by(operator, source), self._home(destination)
            label = self.label(operator.steps.start)
            if values.nbytes != home.stop - home.start:
                raise VerificationError(f"The runtime refuses {label}: a tensor changes its size.")
            own = self._home(source)
            if own.start != home.start and self.arenas.shared_address(own, home) is not None:
                name = quoted(self._compiled.tensors[source].name)
                raise VerificationError(f"The runtime, in {label}, copies {name} over itself.")
            self._store(home, values)
            self._held[destination] = values.tobytes()

    def _check_bases(self, operator: CompiledOperator) -> None:
        """The driver is handed an address for each of the first operands, used or not."""
        for index in (*operator.inputs, *operator.outputs)[:_TENSOR_BASES]:
            tensor = self._compiled.tensors[index]
            if tensor.span.offset % ALIGNMENT:
                raise VerificationError(
                    f"The driver would refuse the stream from step {operator.steps.start}: tensor "
                    f"{quoted(tensor.name)} is not aligned to {ALIGNMENT} bytes."
                )

    def _home(self, index: int) -> Extent:
        return self.arenas.span(self._compiled.tensors[index].span)

    def _store(self, home: Extent, values: Array) -> None:
        self.arenas.data[home.where], self.arenas.tags[home.where] = raw_bytes(values), _GIVEN

    def _fetch_all(self, indices: Sequence[int], subject: str) -> dict[int, Array]:
        try:
            return {index: self._fetch(index) for index in indices}
        except Fault as fault:
            raise VerificationError(f"{subject} {fault}.") from None

    def _fetch(self, index: int) -> Array:
        tensor, home = self._compiled.tensors[index], self._home(index)
        self._require_written(home, f"tensor {quoted(tensor.name)}")
        self._was_read[self.arenas.tags[home.where]] = True
        data = self.arenas.data[home.where].copy()
        if index in self._held and not tensor.is_variable:
            changed = data != np.frombuffer(self._held[index], np.uint8)
            if changed.any():
                address = home.address(int(changed.argmax()))
                writer = self.last_writer(address, self.position + 1)
                culprit = "another input" if writer is None else self.label(writer)
                raise Fault(
                    f"needs tensor {quoted(tensor.name)} at {self.arenas.place(address)}, but "
                    f"{culprit} overwrote it"
                )
        return data.view(tensor.dtype).reshape(tensor.shape)

    def _require_written(self, access: Extent, what: str) -> None:
        empty = self.arenas.tags[access.where] == POISON
        if empty.any():
            raise self._unwritten(access.address(int(empty.argmax())), what)

    def _unwritten(self, address: int, what: str) -> Fault:
        return Fault(f"needs {what} at {self.arenas.place(address)}, which holds nothing")

    def label(self, position: int) -> str:
        step = self.program.steps[position]
        if isinstance(step, NpuStep):
            return f"step {position} ({step.operation.kind})"
        return f"step {position} ({'DMA' if isinstance(step, DmaStep) else quoted(step.op)})"

    def admit(self, step: NpuStep) -> None:
        """Any legal step may be right: only its results can tell."""

    def check_input(self, step: NpuStep, operand: int, box: Extent) -> None:
        tags = self.arenas.tags[box.where]
        self._was_read[tags] = True
        empty = tags == POISON
        if empty.any() and (position := self.first_harmful(step, operand, empty)) is not None:
            raise self._unwritten(box.address(position), "input")
        is_fast = self.arenas.bases[Memory.SRAM] <= box.start < self._fast_memory_end
        if is_fast and self._stream_start:
            earlier = (tags >= _FIRST_STEP) & (tags < _FIRST_STEP + self._stream_start)
            if self.first_harmful(step, operand, earlier) is not None:
                self.reads_lent_memory = self.position

    def check_table(self, step: NpuStep, stage: int, table: Extent) -> None:
        self._require_written(table, "a lookup table")

    def filter_of(self, step: NpuStep, weights: list[Extent], scales: list[Extent]) -> Filter:
        for access in (*weights, *scales):
            self._require_written(access, "weights")
        streams = [
            tuple(self.arenas.data[access.where].tobytes() for access in accesses)
            for accesses in (weights, scales)
        ]
        depths = (step.ifm.shape.depth, step.computed.depth, step.block.depth)
        key = (*streams, step.operation, depths, step.dataflow)
        if key not in self._filters:
            try:
                self._filters[key] = backend_of(self.npu.family).decode_filter(
                    self.npu, step, *streams
                )
            except VerificationError as error:
                place = self.arenas.place((weights or scales)[0].start)
                raise Fault(f"cannot decode its weights at {place}: {error}") from None
            self._channels.check(self._filters[key])
        return self._filters[key]

    def observe(self, result: Array) -> None:
        self.trace.record(result)

    def deliver(self, step: NpuStep, result: Array) -> tuple[Array, int]:
        self.trace.record(result)
        return result, _FIRST_STEP + self.position

    def deliver_rows(self, step: DmaStep, table: Extent, indices: Extent, rows: Extent) -> int:
        self._require_written(indices, "indices")
        self._require_written(rows, "rows")
        for read in (table, indices):
            self._was_read[self.arenas.tags[read.where]] = True
        self.trace.record(self.arenas.data[rows.where])
        return _FIRST_STEP + self.position

    def _junctions(self, operator: CompiledOperator) -> set[int]:
        inner = (each.steps for callee in operator.called for each in callee.operators)
        return set(operator.steps).difference(*inner)

    def run_on_cpu(self, step: CpuStep, reads: list[Extent], writes: list[Extent]) -> None:
        if step.op == PAUSE:  # another model may run now, and use the fast memory
            self.arenas.poison(Extent(self.arenas.bases[Memory.SRAM], self._fast_memory_end))
            for lent in writes:
                self.arenas.poison(lent)
            return
        if step.source is None:  # generated C moves rows, or has a callback do so
            self._require_written(reads[0], "rows")
            self._was_read[self.arenas.tags[reads[0].where]] = True
            self.arenas.data[writes[0].where] = self.arenas.data[reads[0].where]
            self.arenas.tags[writes[0].where] = _FIRST_STEP + self.position
            return
        operator = self._inner.get(self.position) or self._compiled.operators[step.source]
        if operator.called:
            self.visited.update(self._junctions(operator))
            return
        given = {index: self._fetch(index) for index in self._held.keys() & operator.inputs}
        try:
            if self.position in self._inner:
                results = self._cpu.run_inner(step.source, given)
            else:
                results = self._cpu_values = self._cpu_values or self._cpu.preview(self._given)
        except NoReference as error:
            raise Fault(f"cannot run on what the NPU gave it: {error}") from None
        for index, home in zip(operator.outputs, writes, strict=True):
            if self._compiled.tensors[index].dtype in ("resource", "string", "variant"):
                continue
            values = results.get(index)
            if values is not None and values.nbytes != home.stop - home.start:
                self._unsized[index], values = values, None
            if values is None:
                values = np.arange(home.stop - home.start).astype(np.uint8)
            self._store(home, values)
            self._held[index] = values.tobytes()
