"""Runs steps in byte arenas, each from its own fields alone.

The machine knows the hardware: what is legal, what may race, and what each operation computes.
What the bytes ought to hold is for a subclass to say, from a plan's graph or from a compiled
model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from cascader.checker import arithmetic, legality
from cascader.checker.arenas import Arenas, Extent, Fault
from cascader.checker.findings import MOST_ROUNDS, Endless
from cascader.checker.hazards import Flight, Pipeline, loses_tables
from cascader.checker.scaling import CURVES, Array, finish
from cascader.checker.traffic import StepWork, Traffic, work_of
from cascader.checker.windows import other_inputs, padding_of, tapped_pixels
from cascader.device.description import Npu
from cascader.device.memory import Memory
from cascader.errors import VerificationError
from cascader.integers import Ints
from cascader.operators.npu import ELEMENT_BYTES, ELEMENTWISE, Filter
from cascader.operators.rescaling import curve_table
from cascader.program.steps import (
    TABLE_BUFFER,
    TABLE_BYTES,
    TABLE_SLOT_BYTES,
    Accumulators,
    CpuStep,
    DmaStep,
    FeatureMap,
    Indexing,
    NpuStep,
    Program,
    Repeat,
    Span,
)

Progress = Callable[[int, int], None]  # steps done, and steps in all

_TABLES = Extent(0, TABLE_BYTES)


class Machine(ABC):
    def __init__(self, npu: Npu, program: Program, sizes: Mapping[Memory, int]) -> None:
        self.npu = npu
        self.program = program
        self.arenas = Arenas(program.buffers, sizes)
        self.totals = Traffic()
        self.position = 0  # of the step that is running
        self.pipeline = Pipeline(npu, self.arenas, self.label)
        self.visited: set[int] = set()  # the steps that have run
        self._flag: int | None = None  # the last kernel's result, if a branch can go by it
        self._work: dict[tuple[object, ...], StepWork] = {}
        self._well_laid: set[tuple[FeatureMap, int]] = set()
        self._kept: tuple[NpuStep, Ints] | None = None  # the last kernel, and its accumulators

    @abstractmethod
    def label(self, position: int) -> str:
        """A step's name in messages."""

    @abstractmethod
    def admit(self, step: NpuStep) -> None:
        """Check a step's fields before anything is read."""

    @abstractmethod
    def check_input(self, step: NpuStep, operand: int, box: Extent) -> None:
        """Check what an input holds: the first or second, or from 2 on that of each link."""

    @abstractmethod
    def check_table(self, step: NpuStep, stage: int, table: Extent) -> None:
        """Check the table of the step's own operation, or from 1 on that of each link."""

    def observe(self, result: Array) -> None:  # noqa: B027
        """Is shown a result that passes along a chain, or is transposed before it is stored."""

    @abstractmethod
    def filter_of(self, step: NpuStep, weights: list[Extent], scales: list[Extent]) -> Filter: ...

    @abstractmethod
    def deliver(self, step: NpuStep, result: Array) -> tuple[Array, Ints | int]:
        """Given what a step computed, the values and the tags to store."""

    def deliver_rows(
        self, step: DmaStep, table: Extent, indices: Extent, rows: Extent
    ) -> Ints | int:
        """Check what an indexed transfer reads, and give the tags to store. It chose `rows`."""
        return self.arenas.tags[rows.where]

    @abstractmethod
    def run_on_cpu(self, step: CpuStep, reads: list[Extent], writes: list[Extent]) -> None: ...

    def run(self, positions: range, progress: Progress | None = None) -> None:
        steps, following, repeats = self.program.steps, positions.start, 0
        while following in positions:
            self.position = following
            step = steps[self.position]
            try:
                if isinstance(step, NpuStep):
                    self._run_kernel(step)
                elif isinstance(step, DmaStep):
                    self._run_transfer(step)
                else:
                    self._run_operator(step)
                following += self._steps_ahead(step, positions)
                if (repeats := repeats + (following <= self.position)) > MOST_ROUNDS:
                    raise Endless(self.label(self.position))
            except Fault as fault:
                label = self.label(self.position)
                raise VerificationError(f"{label[0].upper()}{label[1:]} {fault}.") from None
            if progress:
                progress(self.position + 1, len(steps))

    def _steps_ahead(self, step: NpuStep | DmaStep | CpuStep, stream: range) -> int:
        self.visited.add(self.position)
        if isinstance(step, CpuStep) or (jump := step.jump) is None:
            return 1
        self.pipeline.drain()
        if not all(stream.start <= self.position + ahead <= stream.stop for ahead in jump):
            raise Fault("jumps out of its stream")
        # Vela branches on a comparison's -1 and on a boolean's 1, and on nothing else.
        if jump.is_conditional and self._flag not in (-1, 0, 1):
            raise Fault("branches, but the last kernel's result was not one truth value")
        return jump.if_true if self._flag else jump.otherwise

    def first_harmful(self, step: NpuStep, operand: int, wrong: NDArray[np.bool_]) -> int | None:
        """The position of the first wrong byte of an input that a tap falls on."""
        if operand == 0:
            wrong = wrong & tapped_pixels(step)
        return int(wrong.argmax()) if wrong.any() else None

    def last_writer(self, address: int, before: int) -> int | None:
        """The last step before this position that wrote or destroyed a byte."""
        byte = Extent(address, address + 1)
        for position in reversed(range(before)):
            for access in self._writes(self.program.steps[position]):
                if self.arenas.shared_address(byte, access) is not None:
                    return position
        return None

    def _writes(self, step: NpuStep | DmaStep | CpuStep) -> tuple[Extent, ...]:
        if isinstance(step, DmaStep):
            return (
                self.arenas.runs(
                    step.destination, [(r.times, r.destination_stride) for r in step.repeats]
                ),
            )
        if isinstance(step, CpuStep):
            return (*self._cpu_operands(step)[1], _TABLES)
        if not step.stores:
            return ()
        ofm = self._box(step.ofm, step.ofm_dtype)
        return (ofm, _TABLES) if loses_tables(self.npu, step) else (ofm,)

    def _box(self, fm: FeatureMap, dtype: str) -> Extent:
        size = ELEMENT_BYTES[dtype]
        if (fm, size) not in self._well_laid:
            legality.check_layout(fm, size, self.program.buffers[fm.buffer])
            self._well_laid.add((fm, size))
        return self.arenas.box(fm, size)

    def _run_transfer(self, step: DmaStep) -> None:
        arenas = self.arenas
        legality.check_transfer(self.npu, step, self.program.buffers)
        legality.check_writable(arenas.memory_of(step.destination.buffer))
        if step.indexing:
            return self._run_lookup(step, step.indexing)
        source = arenas.runs(step.source, [(r.times, r.source_stride) for r in step.repeats])
        [destination] = self._writes(step)
        if (address := arenas.shared_address(source, destination)) is not None:
            raise Fault(f"copies over its own source at {arenas.place(address)}")
        self.pipeline.start(Flight(self.position, step, (source,), (destination,)))
        for array in (arenas.data, arenas.tags):
            array[destination.where] = array[source.where]
        self._count(step.source.length, step.source.length, step.command_bytes, 0)
        return None

    def _run_lookup(self, step: DmaStep, indexing: Indexing) -> None:
        arenas, (destination,) = self.arenas, self._writes(step)
        reads = table, indices = arenas.span(indexing.table), arenas.span(indexing.indices)
        for read in reads:
            if (address := arenas.shared_address(read, destination)) is not None:
                raise Fault(f"copies over its own source at {arenas.place(address)}")
        self.pipeline.start(Flight(self.position, step, reads, (destination,)))
        inner, outer = (*step.repeats, Repeat(1, 0, 0), Repeat(1, 0, 0))[:2]
        if indexing.indices.length != outer.times * (4 * inner.times + indexing.skip_bytes):
            raise Fault("has not one index for each row that it copies")
        words = arenas.data[indices.where].reshape(outer.times, -1)[:, : 4 * inner.times]
        # The model does not say what an index beyond the table gives, so any row will do.
        chosen = words.copy().view("<u4").clip(0, indexing.rows - 1).astype(np.int64)
        starts = chosen * indexing.row_bytes + np.arange(outer.times)[:, None] * outer.source_stride
        offsets = (starts[..., None] + np.arange(step.source.length // chosen.size)).ravel()
        if not 0 <= offsets.min() <= offsets.max() < indexing.table.length:
            raise Fault("reads beyond its table")
        rows = Extent(table.start, table.stop, table.start + offsets)
        arenas.tags[destination.where] = self.deliver_rows(step, table, indices, rows)
        arenas.data[destination.where] = arenas.data[rows.where]
        self._count(step.source.length, step.source.length, step.command_bytes, 0)

    def _run_operator(self, step: CpuStep) -> None:
        self.pipeline.drain()
        self.arenas.poison(_TABLES)
        self._kept = None
        for span in step.writes:
            legality.check_writable(self.arenas.memory_of(span.buffer) if span.length else None)
        self.run_on_cpu(step, *self._cpu_operands(step))
        read_bytes, write_bytes = step.bytes_moved
        self._count(sum(read_bytes), write_bytes, 0, step.macs)

    def _cpu_operands(self, step: CpuStep) -> tuple[list[Extent], list[Extent]]:
        if boxes := [self.arenas.box(piece.place, piece.element_bytes) for piece in step.pieces]:
            return boxes[:-1], boxes[-1:]
        return [*map(self.arenas.span, step.reads)], [*map(self.arenas.span, step.writes)]

    def _run_kernel(self, step: NpuStep) -> None:
        arenas = self.arenas
        self.admit(step)
        work = self._legal_work(step)
        inputs = {0: (step.ifm, step.operation.ifm_dtype), **other_inputs(step)}
        boxes = {operand: self._box(*each) for operand, each in inputs.items()}
        weights, scales = [*map(arenas.span, step.weights)], [*map(arenas.span, step.scales)]
        tables = self._tables(step)
        reads, writes = (*boxes.values(), *weights, *scales, *tables.values()), self._writes(step)
        for operand, box in boxes.items():
            self.check_input(step, operand, box)
        if writes:
            self._check_own_overlap(step, reads, list(boxes), writes[0])
        self.pipeline.start(Flight(self.position, step, reads, writes))
        result = self._compute(
            step,
            {n: arenas.data[box.where].view(inputs[n][1]) for n, box in boxes.items()},
            self.filter_of(step, weights, scales) if scales else None,
            {stage: arenas.data[table.where] for stage, table in tables.items()},
        )
        is_flag = result is not None and result.size == 1 and step.ofm_dtype == "int8"
        self._flag = int(result.item()) if result is not None and is_flag else None
        if result is not None:
            values, arenas.tags[writes[0].where] = self.deliver(step, result)
            arenas.data[writes[0].where] = np.ascontiguousarray(values).view(np.uint8)
        for lost in writes[1:]:
            arenas.poison(lost)
        constants = _length((*step.weights, *step.scales)) * work.weight_passes
        self._count(work.input_bytes + constants, work.output_bytes, step.command_bytes, work.macs)

    def _compute(
        self,
        step: NpuStep,
        inputs: Mapping[int, Array],
        filter: Filter | None,
        tables: Mapping[int, Array],
    ) -> Array | None:
        """What the step stores, if anything."""
        operation, shape, padding = step.operation, step.computed, padding_of(step)
        first, second = inputs[0], inputs.get(1)
        if operation.kind in ELEMENTWISE:
            result = arithmetic.elementwise(operation, first, second, shape, tables.get(0))
        else:
            initial = self._initial_sums(step, second)
            sums = arithmetic.accumulate(operation, first, shape, padding, second, filter, initial)
            self._kept = None if step.stores else (step, sums)
            if not step.stores:
                return None
            scaled = arithmetic.rescale(operation, sums, padding, filter)
            result = finish(operation, scaled, tables.get(0))
        for stage, link in enumerate(step.chain, start=1):
            self.observe(result)
            second = inputs.get(stage + 1, result if link.operation.scalar is None else None)
            result = arithmetic.elementwise(
                link.operation, result, second, shape, tables.get(stage)
            )
        if operation.rearranges:
            self.observe(result)
        return arithmetic.arranged(operation, result)

    def _initial_sums(self, step: NpuStep, second: Array | None) -> Ints | None:
        if step.accumulators is Accumulators.ZERO:
            return None
        if step.accumulators is Accumulators.IFM2:
            assert second is not None
            return second.astype(np.int64)
        if self._kept is None:
            raise Fault("adds to accumulators that the step before it did not leave")
        before, sums = self._kept
        layouts = [
            (each.computed, each.block, each.micro_block, each.operation.accumulator_bits)
            for each in (before, step)
        ]
        if layouts[0] != layouts[1]:
            raise Fault("adds to accumulators that the step before it laid out otherwise")
        return sums

    def _legal_work(self, step: NpuStep) -> StepWork:
        legality.check_writable(self.arenas.memory_of(step.ofm.buffer))
        if step.scales or step.weights:
            legality.check_streams(self.npu, step, self.program.buffers)
        key = (
            *(step.operation, step.ifm.shape, step.ifm2 and step.ifm2.shape, step.ofm.shape),
            *(step.block, step.padding, step.traversal, len(step.weights), len(step.scales)),
            *(step.micro_block, step.sparse, step.fast_weights, step.phase, step.ofm.layout),
            *(step.accumulators, step.stores),
            *((link.operation, link.operand and link.operand.shape) for link in step.chain),
        )
        if key not in self._work:
            legality.check_shapes(self.npu, step)
            self._work[key] = work_of(step)
        return self._work[key]

    def _tables(self, step: NpuStep) -> dict[int, Extent]:
        """By stage: the step's own operation, and then its links."""
        tables = {}
        for stage, (operation, slot) in enumerate(step.operations):
            if not (length := operation.table_bytes):
                continue
            span = Span(TABLE_BUFFER, slot * TABLE_SLOT_BYTES, length)
            tables[stage], activation = self.arenas.span(span), operation.activation
            self.check_table(step, stage, tables[stage])
            held = self.arenas.data[tables[stage].where]
            if activation in CURVES and held.tobytes() != curve_table(activation).tobytes():
                raise Fault(f"has a table that is not that of the built-in {activation}")
        return tables

    def _check_own_overlap(
        self, step: NpuStep, reads: tuple[Extent, ...], operands: list[int], ofm: Extent
    ) -> None:
        """An input may be exactly the output, if each element is read only for its own result."""
        for read, operand in zip_longest(reads, operands):
            if (address := self.arenas.shared_address(ofm, read)) is None:
                continue
            assert ofm.addresses is not None
            in_place = read.addresses is not None and np.array_equal(read.addresses, ofm.addresses)
            if not (in_place and (operand > 1 or legality.is_elementwise(step.operation))):
                raise Fault(f"writes over its own input at {self.arenas.place(address)}")

    def _count(self, read_bytes: int, write_bytes: int, command_bytes: int, macs: int) -> None:
        self.totals.read_bytes += read_bytes + command_bytes
        self.totals.write_bytes += write_bytes
        self.totals.command_bytes += command_bytes
        self.totals.macs += macs


def _length(spans: tuple[Span, ...]) -> int:
    return sum(span.length for span in spans)
