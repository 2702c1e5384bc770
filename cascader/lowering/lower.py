"""Turns a floorplan into a program: buffers, kernels, and the loads between them."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends.synchronise import synchronise
from cascader.device.cycles import dma_cycles
from cascader.device.memory import Memory
from cascader.device.timing import SharedBanks
from cascader.graph.lookup import LookupPart
from cascader.graph.task import NpuTask
from cascader.lowering.boxes import Box, as_stored
from cascader.lowering.cpu_steps import lookup_step, striped_steps, whole_step
from cascader.lowering.flash import Flash
from cascader.lowering.floorplan import Floorplan, Plot, Slot, room_bytes
from cascader.lowering.prefetch import Load, Tenant, schedule_loads
from cascader.lowering.runs import StageWork
from cascader.lowering.tables import TableMemory
from cascader.operators.geometry import NO_PADDING
from cascader.program.steps import (
    TABLE_BUFFER,
    TABLE_SLOT_BYTES,
    Buffer,
    CpuStep,
    DmaStep,
    Holding,
    Link,
    NpuStep,
    Program,
    Span,
    Step,
)
from cascader.schedule.interleaving import Interleaving
from cascader.schedule.problem import Stage, Storage
from cascader.schedule.rings import Ring


@dataclass(frozen=True, eq=False)
class Lowered:
    floorplan: Floorplan
    program: Program
    encoded_weight_bytes: int


class _Weights(NamedTuple):
    """Where steps find one slice of weights."""

    weights: tuple[Span, ...] = ()
    scales: tuple[Span, ...] = ()
    load: Load | None = None


def lower(
    floorplan: Floorplan, budget_bytes: int, resident: Container[int] = (), early: bool = True
) -> Lowered:
    """SRAM up to `budget_bytes` that the floorplan leaves free is used to fetch weights ahead.

    Unless `early`, each load runs only beside the step before its first use.
    Constants at the offsets in `resident` are read where they are, as `lowering.resident` needs.
    """
    return _Lowering(floorplan, resident, early).run(max(budget_bytes, floorplan.sram_bytes))


class _Lowering:
    def __init__(self, floorplan: Floorplan, resident: Container[int], early: bool) -> None:
        self.floorplan, self.problem = floorplan, floorplan.runs.problem
        self.resident, self.early = (
            resident,
            early and "prefetch" not in self.problem.options.without,
        )
        self.graph, self.device = self.problem.graph, self.problem.device
        self.buffers: list[Buffer] = []
        self.flash = Flash(self.graph, self.buffers)
        self.tables = TableMemory()
        self.steps: list[Step] = []
        self.shares: list[float] = []  # the cycles of loading that fit beside each step
        self.quiet: set[int] = set()
        self.passes: list[int] = []  # the position at which each starts
        self.bookings = {(i, b.last): b for b in floorplan.bookings for i in b.stages}
        self.loads: list[Load] = []
        self.copies: dict[Load, int] = {}  # the buffer that each load of weights fills
        self.positions = 0, 0  # the first and last of the current cascade
        self.stream_start = 0  # no load is carried across a CPU operator
        banks = self.device.npu.storage
        self.tables_last = not isinstance(banks, SharedBanks) or banks.table_is_reserved

    def run(self, budget_bytes: int) -> Lowered:
        self.buffers += map(self._storage_buffer, self.problem.storages.values())
        starts = [0]
        for slot in self.floorplan.slots:
            if slot.interleaving is None:
                self.passes.append(len(self.steps))
                self._add_whole(slot.cascade.first)
            else:
                self._add_cascade(slot)
            starts.append(len(self.steps))
        tenants = [
            Tenant(
                plot.offset, plot.offset + plot.size, starts[plot.first], starts[plot.last + 1] - 1
            )
            for plot in self.floorplan.plots.values()
            if plot.memory is Memory.SRAM and self.loads
        ]
        schedule_loads(self.loads, self.shares, self.quiet, tenants, budget_bytes)
        steps = self._with_loads()
        program = synchronise(Program(tuple(self.buffers), tuple(steps)), self.device)
        return Lowered(self.floorplan, program, self.flash.encoded_weight_bytes)

    def _storage_buffer(self, storage: Storage) -> Buffer:
        ids = self.floorplan.runs.buffer_ids[storage], self.graph.get_tensor_id(storage.tensor)
        plot = self.floorplan.plots.get(storage)
        if plot is None:
            offset, size = self.flash.offset_of(storage.tensor), storage.size
            plot = Plot(Memory.FLASH, offset, size, storage.first, storage.last, None)
        held, mode = plot.ring or storage, ring_holding(plot.ring)
        return Buffer(*ids, plot.memory, plot.offset, plot.size, mode, held.layout, held.shape)

    def _whole_step(self, index: int) -> CpuStep:
        stage = self.problem.stages[index]
        return whole_step(stage, self.graph.get_part_id(stage.part), self.floorplan.runs.buffer_ids)

    def _add_whole(self, index: int) -> None:
        step, part = self._whole_step(index), self.problem.stages[index].part
        self._add_cpu_step(step)
        if isinstance(part, LookupPart):  # to the schedule, it is like an operator on the CPU
            self.steps[-1] = lookup_step(part, step)

    def _add_cpu_step(self, step: CpuStep) -> None:
        self.tables.lose(len(self.steps))
        self.steps.append(step)
        self.shares.append(0)
        self.stream_start = len(self.steps)

    def _add_cascade(self, slot: Slot) -> None:
        found: dict[tuple[int, int], _Weights] = {}
        boxes = self.floorplan.runs.boxes(slot.interleaving)
        self.positions = len(self.steps), len(self.steps) + len(boxes) - 1
        if slot.cascade.quiet:
            self.quiet.update(range(len(self.steps), len(self.steps) + len(boxes)))
        own = {
            index: striped_steps(
                self.problem.stages[index],
                self._whole_step(index),
                [box for box in boxes if box.stage == index],
                work.block.cycles,
            )
            for index, work in slot.work.items()
            if self.problem.stages[index].task is None
        }
        channel = None
        for box in boxes:
            if channel != (channel := box.origin.depth):
                self.passes.append(len(self.steps))
            if box.stage in own:
                self._add_cpu_step(next(own[box.stage]))
                continue
            work = slot.work[box.stage]
            key = box.stage, box.origin.depth if work.slices else 0
            if key not in found:
                found[key] = (self._weights if work.slices else self._operand)(slot, box, work)
            self._add_kernel(box, work, found[key])

    def _add_kernel(self, box: Box, work: StageWork, weights: _Weights) -> None:
        stage = self.problem.stages[box.stage]
        assert stage.task is not None
        if weights.load:
            weights.load.last_use = len(self.steps)
            box = box if work.slices else self._reading_copy(box, weights.load)
        block = work.smaller.get(box.ofm.shape, work.block)
        dataflow, slot = block.dataflow, self._table_slot(stage)
        chain = tuple(
            Link(each, box.inputs[read] if read else None, slot if each.table_bytes else 0)
            for each, read in stage.task.chain
        )
        own_inputs = len(box.inputs) - sum(link.operand is not None for link in chain)
        step = NpuStep(
            stage.task.operation,
            box.inputs[0],
            box.ofm,
            block.shape,
            box.inputs[1] if own_inputs > 1 else None,
            box.padding,
            dataflow.traversal,
            weights.weights,
            weights.scales,
            slot if stage.task.operation.table_bytes else 0,
            self.graph.get_part_id(stage.part),
            box.origin,
            micro_block=dataflow.micro_block,
            sparse=dataflow.sparse,
            fast_weights=dataflow.fast_weights,
            chain=chain,
        )
        if step.operation.rearranges:
            step = replace(step, ofm=as_stored(box.ofm, step.operation))
        if step.operation.resampling:
            step = replace(step, padding=NO_PADDING, phase=_phase(stage.task, box))
        self.steps.append(step)
        self.shares.append(work.load_cycles * box.ofm.shape.height / work.stripe.height)

    def _weights(self, slot: Slot, box: Box, work: StageWork) -> _Weights:
        task, piece = self.problem.stages[box.stage].task, work.slices[box.origin.depth]
        assert task is not None
        home = self.flash.weights(task, piece)
        buffer, load = home.buffer, None
        if box.stage in slot.cascade.buffered and self.buffers[buffer].offset not in self.resident:
            load = self._load_weights(slot, box, home, piece.encoding.part)
            buffer = self.copies[load]
        weights, scales = (
            tuple(Span(buffer, *extent) for extent in extents)
            for extents in (piece.layout.weights, piece.layout.scales)
        )
        return _Weights(weights, scales, load)

    def _operand(self, slot: Slot, box: Box, work: StageWork) -> _Weights:
        stage = self.problem.stages[box.stage]
        if stage.constant is None or box.stage not in slot.cascade.buffered:
            return _Weights()
        home = Span(self.floorplan.runs.buffer_ids[stage.constant], 0, work.buffer_bytes)
        if self.buffers[home.buffer].offset in self.resident:
            return _Weights()
        return _Weights(
            load=self._load_weights(slot, box, home, self.graph.get_part_id(stage.part))
        )

    def _reading_copy(self, box: Box, load: Load) -> Box:
        inputs = list(box.inputs)
        operand = [each.buffer for each in inputs].index(load.source.buffer)
        inputs[operand] = replace(inputs[operand], buffer=self.copies[load])
        return box._replace(inputs=tuple(inputs))

    def _load_weights(self, slot: Slot, box: Box, source: Span, part: int) -> Load:
        position, booked_from = len(self.steps), None
        cascade = slot.cascade._replace(buffered=slot.in_room)
        end = slot.weights_offset + room_bytes(cascade, slot.work)
        room = Tenant(slot.weights_offset, end, *self.positions)
        if booking := self.bookings.get((box.stage, len(self.passes) - 1)):
            before = booking.stages[: booking.stages.index(box.stage)]
            home = self.floorplan.bookings[booking]
            home += sum(slot.work[i].slices[box.origin.depth].layout.size for i in before)
            booked_from = self.passes[booking.first]
        else:
            before = slot.in_room[: slot.in_room.index(box.stage)]
            turn = box.origin.depth // (cascade.tiling.depth or 1) % cascade.copies
            home = room.start + room_bytes(cascade._replace(buffered=before), slot.work)
            home += turn * slot.work[box.stage].buffer_bytes
        earliest = self.stream_start if self.early else position
        cycles = dma_cycles(self.device, Memory.FLASH, Memory.SRAM, source.length)
        self.loads.append(
            Load(source, part, cycles, earliest, position, position, home, room, booked_from)
        )
        self.copies[self.loads[-1]] = len(self.buffers)
        self.buffers.append(self.buffers[source.buffer])  # moved to SRAM once it has an address
        return self.loads[-1]

    def _table_slot(self, stage: Stage) -> int:
        position = len(self.steps)
        if stage.task is None or stage.task.table is None:
            if not self.tables_last:
                self.tables.lose(position)
            return 0
        source = self.flash.table(stage.task.table)
        slot, free_from = self.tables.use(source, position)
        if free_from is not None:
            part = self.graph.get_part_id(stage.part)
            cycles = dma_cycles(self.device, Memory.FLASH, None, source.length)
            earliest = min(free_from + 1, position) if free_from else 0
            offset = slot * TABLE_SLOT_BYTES
            self.loads.append(
                Load(source, part, cycles, earliest, position, position, offset, None)
            )
        return slot

    def _with_loads(self) -> list[Step]:
        steps: list[Step] = []
        done = 0
        for load in self.loads:
            steps += self.steps[done : load.issued_at]
            steps.append(DmaStep(load.source, self._destination(load), load.part))
            done = load.issued_at
        return steps + self.steps[done:]

    def _destination(self, load: Load) -> Span:
        size = load.source.length
        if load.room is None:
            return Span(TABLE_BUFFER, load.offset, size)
        number = self.copies[load]
        self.buffers[number] = replace(
            self.buffers[number], id=number, memory=Memory.SRAM, offset=load.offset, encoding=None
        )
        return Span(number, 0, size)


def ring_holding(ring: Ring | None) -> Holding:
    if ring is None:
        return Holding.WHOLE
    return Holding.RECOMPUTE if ring.refilled else Holding.ROLLING


def _phase(task: NpuTask, box: Box) -> tuple[int, int]:
    """That of a resize's Part, and a pixel later where the step also reads the one before."""
    assert task.operation.resampling
    _, *ratios = task.operation.resampling
    axes = zip(ratios, task.reaches[0], task.padding, box.padding, strict=False)
    y, x = (ratio.outputs * (reach.padding > own) - before for ratio, reach, before, own in axes)
    return y, x


def holding(interleaving: Interleaving | None) -> Holding:
    """How a cascade holds the tensors between its Parts."""
    if interleaving is None or not interleaving.rings:
        return Holding.WHOLE
    return Holding.RECOMPUTE if interleaving.tiling.recompute else Holding.ROLLING
