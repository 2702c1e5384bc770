"""Writes an outcome of the search down as the entries of a plan file."""

from collections import Counter, defaultdict
from typing import Literal

from msgspec.structs import replace

from cascader.backends.pauses import call_lengths
from cascader.device.memory import Memory
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.lookup import LookupPart
from cascader.graph.part import EthosuPart, Part, Target
from cascader.integers import Ints
from cascader.lowering.floorplan import Slot
from cascader.program.plan_file import CascadeEntry, PartEntry, Summary, TensorEntry
from cascader.program.step_costs import operand_elements
from cascader.program.steps import TABLE_BUFFER, CpuStep, DmaStep, NpuStep, Program
from cascader.search.explanations import ends_because, holding, in_mode, weight_mode
from cascader.search.frontier import Outcome

_TARGETS: dict[Target, Literal["npu", "cpu", "inline"]] = {
    Target.NPU: "npu",
    Target.CPU: "cpu",
    Target.INLINE: "inline",
}


def tensor_entries(graph: CascaderGraph) -> tuple[TensorEntry, ...]:
    return tuple(
        TensorEntry(
            number,
            tensor.name,
            tuple(tensor.shape),
            tensor.dtype,
            tensor.is_constant,
            float(tensor.compression_ratio),
            graph.get_tensor_id(tensor.root) if tensor.view else None,
        )
        for number, tensor in enumerate(graph.tensor_order)
    )


def rough_summary(outcome: Outcome, program: Program) -> Summary:
    """Without the sums that need every step. `program` may be its outline."""
    figures = outcome.figures
    return Summary(
        sram_bytes=figures.sram_bytes,
        flash_bytes=outcome.flash_bytes,
        cycles=figures.npu_cycles,
        cpu_cycles=figures.cpu_cycles,
        macs=0,
        read_bytes=0,
        write_bytes=0,
        dram_bytes=program.extent_bytes(Memory.DRAM),
        io_bytes=program.extent_bytes(Memory.IO),
        command_bytes=figures.command_bytes,
        encoded_weight_bytes=figures.encoded_weight_bytes,
    )


def summary_of(outcome: Outcome) -> Summary:
    program, timeline = outcome.program, outcome.timeline
    return replace(
        rough_summary(outcome, program),
        macs=int(timeline.macs.sum()),
        read_bytes=int(timeline.read_bytes.sum()),
        write_bytes=int(timeline.write_bytes.sum()),
        longest_call_cycles=max(call_lengths(program.steps, timeline, outcome.device), default=0),
    )


class Describer:
    def __init__(self, outcome: Outcome) -> None:
        self.floorplan, self.program = outcome.floorplan, outcome.program
        self.timeline, self.problem = outcome.timeline, outcome.floorplan.problem
        self.graph = self.problem.graph
        self._steps: dict[int | None, list[int]] = defaultdict(list)
        for position, step in enumerate(self.program.steps):
            self._steps[step.part].append(position)

    def parts(self) -> tuple[PartEntry, ...]:
        """In execution order. A view follows the last Part that makes any of its inputs."""
        slot_of = [slot for slot in self.floorplan.slots for _ in slot.cascade.stages]
        place = {stage.part: index for index, stage in enumerate(self.problem.stages)}
        entries = {}
        for part in self.graph.part_order:
            if part.in_line:
                makers = (place.get(maker, -1) for t in part.inputs for maker in t.producers)
                place[part] = max(makers, default=-1)
                entries[part] = self._entry(part)
            else:
                entries[part] = self._working_entry(slot_of[place[part]], place[part])
        order = sorted(entries, key=lambda part: (place[part], part.in_line))
        return tuple(entries[part] for part in order)

    def cascades(self) -> tuple[CascadeEntry, ...]:
        kept = [buffer.id for buffer in self.program.buffers if buffer.copy_of is not None]
        return tuple(self._cascade(slot, slot.maps + kept) for slot in self.floorplan.slots)

    def _cascade(self, slot: Slot, feature_maps: list[int]) -> CascadeEntry:
        cascade, posed = slot.cascade, self.floorplan.posed
        parts = [self.graph.get_part_id(self.problem.stages[i].part) for i in cascade.stages]
        buffers = [
            *feature_maps,
            *(b for p in parts for b in self._weight_buffers(p, cascade.copies)),
        ]
        whole_bytes = sum(self.program.buffers[number].size for number in feature_maps)
        return CascadeEntry(
            parts=tuple(parts),
            sram_bytes=self._covered_bytes(buffers),
            cycles=sum(self._total(self.timeline.charged, part) for part in parts),
            mode=holding(cascade, slot.stripes),
            buffers=tuple(buffers),
            overlap_bytes=whole_bytes - self._covered_bytes(feature_maps),
            ends_because=ends_because(posed, cascade),
            rolling=in_mode(posed, cascade, recompute=False),
            recompute=in_mode(posed, cascade, recompute=True),
        )

    def _weight_buffers(self, part: int, copies: int) -> list[int]:
        """Those that a Part needs at one time."""
        steps = (self.program.steps[position] for position in self._steps[part])
        loads = (s.destination.buffer for s in steps if isinstance(s, DmaStep) and not s.indexing)
        return [buffer for buffer in loads if buffer != TABLE_BUFFER][:copies]

    def _covered_bytes(self, numbers: list[int]) -> int:
        buffers = sorted((self.program.buffers[n] for n in numbers), key=lambda b: b.offset)
        covered = end = 0
        for buffer in buffers:
            covered += max(buffer.offset + buffer.size - max(buffer.offset, end), 0)
            end = max(end, buffer.offset + buffer.size)
        return covered

    def _working_entry(self, slot: Slot, index: int) -> PartEntry:
        stage = self.problem.stages[index]
        entry = self._entry(stage.part)
        if stage.task is None and not isinstance(stage.part, LookupPart):
            steps = (self.program.steps[position] for position in self._steps[entry.id])
            cycles = sum(step.cycles for step in steps if isinstance(step, CpuStep))
            reason = stage.part.reason if entry.target == "cpu" else None
            entry = replace(entry, reason=reason, cycles=cycles)
        if not slot.stripes:
            return entry
        stripe, block, mode = slot.stripes[index - slot.cascade.first]
        return replace(
            entry,
            stripe=stripe,
            block=block,
            mode=mode,
            weights="kept"
            if self._reads_only_residents(entry.id)
            else weight_mode(self.problem, slot.cascade, index),
        )

    def _reads_only_residents(self, part: int) -> bool:
        steps = (self.program.steps[position] for position in self._steps[part])
        spans = (span for step in steps if isinstance(step, NpuStep) for span in step.weights)
        return {self.program.buffers[span.buffer].copy_of is None for span in spans} == {False}

    def _entry(self, part: Part) -> PartEntry:
        number, timeline = self.graph.get_part_id(part), self.timeline
        return PartEntry(
            id=number,
            name=part.name or type(part).__name__,
            layer=part.layer or type(part).__name__,
            op=part.op,
            target=_TARGETS[part.target],
            reason=None,
            inputs=tuple(map(self.graph.get_tensor_id, part.inputs)),
            outputs=tuple(map(self.graph.get_tensor_id, part.output_tensors)),
            cycles=self._total(timeline.charged, number),
            macs=self._total(timeline.macs, number),
            read_bytes=self._read_bytes(part),
            write_bytes=self._total(timeline.write_bytes, number),
            command_bytes=self._total(timeline.command_bytes, number),
            stripe=None,
            block=None,
            mode=None,
            weights=None,
            bound=self._bound(number),
        )

    def _read_bytes(self, part: Part) -> tuple[int, ...]:
        """Per input. Scales and biases are stored with the weights, and counted with them."""
        if isinstance(part, LookupPart):
            return part.output_tensors[0].size, 0  # the timeline leaves the indices out
        if not isinstance(part, EthosuPart):
            steps = (self.program.steps[n] for n in self._steps[self.graph.get_part_id(part)])
            reads = (step.bytes_moved[0] for step in steps if isinstance(step, CpuStep))
            return tuple(map(sum, zip([0] * len(part.inputs), *reads, strict=True)))
        task, timeline, number = part.task, self.timeline, self.graph.get_part_id(part)
        loads = (self.program.steps[position] for position in self._steps[number])
        table_bytes = sum(
            step.source.length
            for step in loads
            if isinstance(step, DmaStep) and step.destination.buffer == TABLE_BUFFER
        )
        counts, roots = [0] * len(part.inputs), [tensor.root for tensor in part.inputs]
        for position, column in zip(
            range(len(task.reads)), ("ifm_bytes", "ifm2_bytes"), strict=False
        ):
            counts[position] = self._total(getattr(timeline, column), number)
        steps = (self.program.steps[position] for position in self._steps[number])
        for step in (each for each in steps if task.chain and isinstance(each, NpuStep)):
            # The timeline counts all but the first input together.
            for link, (_, read) in zip(step.chain, task.chain, strict=True):
                if link.operand and read:
                    size = operand_elements(step, link.operand) * task.element_bytes[read]
                    counts[1] -= size
                    counts[read] += size
        weight_bytes = self._total(timeline.weight_bytes, number) - table_bytes
        operand = next((r.tensor for r in task.reads if r.tensor.is_constant), None)
        for tensor, count in ((task.weights or operand, weight_bytes), (task.table, table_bytes)):
            if count:
                counts[roots.index(tensor.root) if tensor and tensor.root in roots else -1] += count
        return tuple(counts)

    def _bound(self, part: int) -> str | None:
        """The limit under which the Part spends most of its cycles."""
        cycles: Counter[str] = Counter()
        for position in self._steps[part]:
            cycles[self.timeline.bound[position]] += int(self.timeline.charged[position])
        return str(cycles.most_common(1)[0][0]) if cycles else None

    def _total(self, column: Ints, part: int) -> int:
        return int(column[self._steps[part]].sum())
