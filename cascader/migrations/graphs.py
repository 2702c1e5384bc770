"""The graph that an old plan was made for."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import CpuPart, EthosuPart, InlinePart, Part, Target
from cascader.graph.rows import RowCopy
from cascader.graph.task import ChainedOperation, NpuTask
from cascader.graph.tensor import Region, Tensor, View
from cascader.migrations.constants import Donors, NotRecovered, OldConstants, signature
from cascader.migrations.regions import PartGeometry
from cascader.operators.npu import WEIGHTED
from cascader.operators.rows import ROW_OPS, ROW_SOURCE
from cascader.program.plan_file import PartEntry, Plan, TensorEntry
from cascader.program.steps import CpuStep


def old_graph(plan: Plan, geometry: dict[int, PartGeometry], donors: Donors) -> CascaderGraph:
    """Raises NotRecovered. A graph that is returned may still have the wrong constants."""
    return _OldGraph(plan, geometry, donors).build()


class _OldGraph:
    def __init__(self, plan: Plan, geometry: dict[int, PartGeometry], donors: Donors) -> None:
        self._plan, self._geometry, self._donors = plan, geometry, donors
        self._constants = OldConstants(plan, geometry, donors)
        self._entries = sorted(plan.parts, key=lambda entry: entry.id)
        self._tensors = [
            Tensor(t.shape, t.dtype, t.is_constant, t.compression_ratio, name=t.name)
            for t in plan.tensors
        ]
        self._cpu_steps: dict[int | None, list[CpuStep]] = defaultdict(list)
        for step in plan.steps:
            if isinstance(step, CpuStep):
                self._cpu_steps[step.part].append(step)
        self._settled: set[int] = set()  # tensors that have their values, or need none

    def build(self) -> CascaderGraph:
        plan = self._plan
        for tensor, entry in zip(self._tensors, plan.tensors, strict=True):
            if entry.view_of is not None:  # its place in its base is lost, and no step needs it
                tensor.view = View(self._tensors[entry.view_of], 0, (0,) * len(entry.shape))
        self._identify_results()
        self._identify_ends()
        parts = list(map(self._part, self._entries))
        inputs, outputs = map(self._named, (plan.model.inputs, plan.model.outputs))
        graph = CascaderGraph(inputs, outputs, parts=parts, notes=plan.model.notes)
        if graph.tensor_order != self._tensors:
            raise NotRecovered("the tensors of its Parts")
        return graph

    def _named(self, ids: tuple[int, ...]) -> list[Tensor]:
        return [self._tensors[number] for number in ids]

    def _identify(self, number: int, twin: Tensor) -> None:
        tensor = self._tensors[number]
        if math.prod(tensor.shape) != math.prod(twin.shape):
            raise NotRecovered(f"which of the model's tensors {tensor.name!r} is")
        tensor.source, tensor.quantization = twin.source, twin.quantization
        tensor.values, tensor.is_variable = twin.values, twin.is_variable
        self._settled.add(number)

    def _identify_results(self) -> None:
        """By name, so that the reference can be asked for them.

        Left out are views, tensors that the steps compute only in part, and those that a fused
        activation or a rewrite has given other contents than the model's.
        """
        written: Counter[int] = Counter()
        for geometry in self._geometry.values():
            written[geometry.write.tensor] += geometry.write.shape.elements
        layers = self._donors.network.layers
        known = {signature(t): t for layer in layers for t in layer.outputs}
        names = Counter(entry.name for entry in self._plan.tensors)
        today = next(iter(self._donors))
        for entry in self._plan.tensors:
            is_whole = not 0 < written[entry.id] < math.prod(entry.shape)
            twin = next(iter(today.tensors.get(key := signature(entry), ())), known.get(key))
            is_plain = not entry.is_constant and entry.view_of is None and names[entry.name] == 1
            if twin and is_plain and (is_whole or twin.is_variable):
                self._identify(entry.id, twin)

    def _identify_ends(self) -> None:
        model, today = self._plan.model, next(iter(self._donors)).graph
        ends = (*model.inputs, *model.outputs), (*today.input_tensors, *today.output_tensors)
        if len(ends[0]) != len(ends[1]):
            raise NotRecovered("its inputs and outputs")
        twins = dict(zip(*ends, strict=True))
        for entry in (each for each in self._entries if each.op in ROW_OPS):
            outer, inner = (*entry.inputs, *entry.outputs)[:: 1 if entry.op == ROW_SOURCE else -1]
            twins[inner], self._tensors[outer].is_streamed = twins[outer], True
        for number, twin in twins.items():
            self._identify(number, twin)

    def _part(self, entry: PartEntry) -> Part:
        inputs, outputs = self._named(entry.inputs), self._named(entry.outputs)
        if entry.op in ROW_OPS:
            return RowCopy(entry.op, inputs[0], outputs[0], self._plan.device.call_cycles)
        part: Part
        if entry.id in self._geometry:
            part = self._npu_part(entry)
        else:
            part = InlinePart() if entry.target == "inline" else self._cpu_part(entry)
        for number in (*entry.inputs, *entry.outputs):
            self._settle(self._plan.tensors[number], entry)
        part.name, part.layer, part.op = entry.name, entry.layer, entry.op
        part.connect(inputs, outputs)
        return part

    def _settle(self, tensor: TensorEntry, reader: PartEntry) -> None:
        """Give a constant its values, or find that a tensor is a variable."""
        if tensor.id in self._settled:
            return
        self._settled.add(tensor.id)
        twin = self._constants.twin(tensor, reader.layer) if self._may_have_values(tensor) else None
        if twin and (tensor.is_constant or twin.is_variable):
            self._identify(tensor.id, twin)
        elif tensor.is_constant:
            values = self._constants.made(tensor, reader)
            self._tensors[tensor.id].values = np.asarray(values, tensor.dtype).reshape(tensor.shape)

    def _may_have_values(self, tensor: TensorEntry) -> bool:
        twins = next(iter(self._donors)).tensors.get(signature(tensor), ())
        return tensor.is_constant or any(twin.is_variable for twin in twins)

    def _npu_part(self, entry: PartEntry) -> EthosuPart:
        step, reads, write, padding = self._geometry[entry.id]
        others = list(entry.inputs[len(reads) :])
        has_table = any(operation.table_bytes for operation, _ in step.operations)
        tables = (n for n in reversed(others) if "/table" in self._plan.tensors[n].name)
        table = self._tensors[next(tables, others[-1])] if has_table else None
        filter = weights = None
        if step.operation.kind in WEIGHTED:
            listed, weights = self._plan.tensors[others[0]], self._tensors[others[0]]
            filter = self._constants.filter(entry, listed)
            if listed.id not in self._settled:
                self._settle_weights(listed, entry, filter.weights)
        *regions, written = (Region(self._tensors[r.tensor], *r[1:]) for r in (*reads, write))
        chain = tuple(_links(self._geometry[entry.id]))
        task = NpuTask(
            step.operation, tuple(regions), written, padding, filter, weights, table, chain
        )
        return EthosuPart(task, device=self._plan.device, inexact=self._inexact(entry))

    def _settle_weights(self, listed: TensorEntry, reader: PartEntry, values: object) -> None:
        """Only the filter is ever read, so weights that a rewrite made up need no more than it."""
        if twin := self._constants.twin(listed, reader.layer):
            self._identify(listed.id, twin)
        elif values is not None:
            self._tensors[listed.id].values = np.resize(values, listed.shape).astype(listed.dtype)  # type: ignore[call-overload]
        self._settled.add(listed.id)

    def _inexact(self, entry: PartEntry) -> str | None:
        return next(iter(self._donors)).inexact.get(entry.layer)

    def _cpu_part(self, entry: PartEntry) -> Part:
        steps = self._cpu_steps[entry.id]
        source = steps[0].source if steps else None
        macs = sum(step.macs for step in steps)
        part = CpuPart(entry.reason or Part.reason, cycles=entry.cycles, macs=macs, source=source)
        part.target = Target(entry.target)
        layers = self._donors.network.layers
        for layer in (each for each in layers if source is not None and each.source == source):
            twins = [tensor for tensor in (*layer.inputs, *layer.outputs) if tensor]
            ids = *entry.inputs, *entry.outputs
            if list(map(signature, twins)) == [signature(self._plan.tensors[n]) for n in ids]:
                for number, twin in zip(ids, twins, strict=True):
                    self._identify(number, twin)
        if any(step.pieces for step in steps):  # a user's Part, which says itself what it needs
            today = next(iter(self._donors)).graph.part_order
            for twin_part in (each for each in today if each.name == entry.name):
                part.propagators, part.macs = twin_part.propagators, twin_part.macs
        return part


def _links(geometry: PartGeometry) -> Iterator[ChainedOperation]:
    read = 1 if geometry.step.ifm2 is None else 2
    for link in geometry.step.chain:
        yield ChainedOperation(link.operation, read if link.operand else None)
        read += link.operand is not None
