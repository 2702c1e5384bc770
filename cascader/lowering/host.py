"""A graph as the engine takes it, and the answers to the engine's questions about it.

`engine/src/schedule/problem.hpp` mirrors the tuples here.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from msgspec import convert

from cascader.backends.neighbours import wrong_starts
from cascader.backends.register_forms import RegisterForms, RegisterSetting
from cascader.device.cycles import workload_for
from cascader.device.memory import Layout
from cascader.device.weights import estimate_bytes_per_channel
from cascader.device.workload import Workload, device_handle
from cascader.engine.calling import Handle, call, holding
from cascader.graph.lookup import LookupPart
from cascader.graph.part import Target
from cascader.lowering.constants import ConstantNumbers, WeightSlice
from cascader.lowering.cpu_steps import lookup_step, whole_step
from cascader.operators.geometry import NO_PADDING
from cascader.program.rows import StepRow, row_of
from cascader.program.steps import TABLE_SLOT_BYTES, CpuStep, DmaStep, Link, NpuStep
from cascader.progress import report
from cascader.schedule.own_parts import striped_cycles
from cascader.schedule.problem import OUTPUT, Access, Problem, Stage, Storage, is_whole


class Host:
    """One serves every arrangement of the graph of `problem`. Parts go by their ids."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._device, graph = problem, problem.device, problem.graph
        self.stages = {graph.get_part_id(stage.part): stage for stage in problem.stages}
        self._buffer_ids = {storage: n for n, storage in enumerate(problem.storages.values())}
        self._constants = ConstantNumbers(graph, self._device)
        self._registers = RegisterForms(self._device.npu)
        self.workloads: dict[int, Workload] = {
            part: workload_for(self._device.npu, stage.job(self._device))
            for part, stage in self.stages.items()
            if stage.task
        }

    def solver_for(self, problem: Problem, effort: int) -> Handle:
        numbers = {stage.part: number for number, stage in enumerate(self.stages.values())}
        order = [numbers[part] for part in problem.arrangement.order]
        storages = list(map(self._storage, problem.storages.values()))
        return call("solver", Handle, self._graph, order, storages, effort, host=self)

    def kernel(self, row: StepRow) -> NpuStep:
        task = self.stages[row.part].task
        assert task is not None and row.ofm is not None
        operation, inputs, padding = task.operation, row.inputs, row.padding
        traversal, micro_block, sparse, fast = self.workloads[row.part].dataflows[row.mode]
        slot = row.tables[0][0] // TABLE_SLOT_BYTES if row.tables else 0
        chain = tuple(
            Link(each, inputs[read] if read else None, slot if each.table_bytes else 0)
            for each, read in task.chain
        )
        own_inputs = len(inputs) - sum(link.operand is not None for link in chain)
        return NpuStep(
            operation,
            ifm=inputs[0],
            ofm=row.ofm,
            block=row.block,
            ifm2=inputs[1] if own_inputs > 1 else None,
            padding=NO_PADDING if operation.resampling else padding,
            traversal=traversal,
            weights=row.weights,
            scales=row.scales,
            table_slot=slot if slot and operation.table_bytes else 0,
            part=row.part,
            origin=row.origin,
            block_dependency=row.block_dependency,
            dma_wait=row.dma_wait,
            kernel_wait=row.kernel_wait,
            command_bytes=row.command_bytes,
            micro_block=micro_block,
            sparse=sparse,
            fast_weights=fast,
            chain=chain,
            phase=(-padding.top, -padding.left) if operation.resampling else (0, 0),
        )

    def transfer(self, row: StepRow) -> DmaStep:
        """Without its waits."""
        if isinstance(part := self.stages[row.part].part, LookupPart):
            return lookup_step(part, self.whole_step(row.part))
        return DmaStep(row.weights[0], row.weights[1], row.part)

    def whole_step(self, part: int) -> CpuStep:
        return whole_step(self.stages[part], part, self._buffer_ids)

    # The engine's questions

    def weight_slices(
        self, part: int, mode: int, block_depth: int, depth: int
    ) -> list[WeightSlice]:
        task, dataflow = self.stages[part].task, self.workloads[part].dataflows[mode]
        assert task is not None
        return self._constants.slices(task, dataflow, block_depth, depth)

    def striped_cycles(self, part: int, *ranges: Sequence[Sequence[int]]) -> int:
        return striped_cycles(self.stages[part].part, ranges)

    def kernel_starts(self, row: list[Any]) -> object:
        return self._registers.starts(self.kernel(convert(row, StepRow)))

    def stream_settings(self, row: list[Any]) -> list[RegisterSetting]:
        own = convert(row, StepRow)
        return self._registers.streams(len(own.weights), len(own.scales))

    def transfer_settings(self, row: list[Any]) -> list[RegisterSetting]:
        return self._registers.transfer(self.transfer(convert(row, StepRow)))

    def surveying(self, stage: int, stages: int) -> None:
        report("Parts", stages - 1 - stage, stages)

    @cached_property
    def _graph(self) -> Handle:
        stages = [self._stage(part, stage) for part, stage in self.stages.items()]
        device, commands = device_handle(self._device), self._registers.command_set()
        return holding("graph", (device, commands, wrong_starts(self._device.npu), stages))

    def _stage(self, number: int, stage: Stage) -> tuple[object, ...]:
        task, part, per_channel, lookup = stage.task, stage.part, 0.0, None
        if task and task.filter:
            per_channel = estimate_bytes_per_channel(self._device, task.filter, task.operation)
        if isinstance(part, LookupPart):
            lookup = row_of(lookup_step(part, self.whole_step(number)), self._device.npu)
        return (
            *(number, task and self.workloads[number].handle),
            [self._access(stage, *each) for each in enumerate(stage.reads)],
            [self._access(stage, OUTPUT, each) for each in stage.writes],
            *(stage.reaches, stage.windows, task.padding if task else NO_PADDING),
            *(stage.divisible, part.in_order, part.target == Target.NPU),
            *(stage.quantum if stage.divisible or task else 1, 0 if task else stage.cycles),
            *(per_channel, task and task.table and self._constants.of(task.table), lookup),
        )

    def _access(self, stage: Stage, operand: int, access: Access) -> tuple[object, ...]:
        storage, region, origin, element_bytes, is_box, split = access
        own = stage.task and stage.task.operand(operand, (storage.memory, Layout.NHWC))
        is_ring = storage.stripable and not storage.tensor.is_constant
        return (
            *(self._buffer_ids[storage], region.shape, region.offset, region.strides),
            *(origin, is_box, split, element_bytes, is_whole(region)),
            *((own.stride_x_bytes, own.broadcast) if own else (0, (False, False, False))),
            [not is_ring or self._problem.may_wrap(stage, operand, layout) for layout in Layout],
        )

    def _storage(self, storage: Storage) -> tuple[object, ...]:
        tensor = storage.tensor
        return (
            *(self._constants.of(tensor), tensor.element_bytes, tensor.is_variable),
            *(storage.shape, storage.memory, storage.layout, storage.first, storage.last),
            *(storage.movable, storage.private, storage.stripable, storage.boxed),
            storage.brickable,
        )
