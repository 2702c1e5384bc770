"""What its runtime needs to run a compiled `.tflite`, or the one that a plan would become."""

import math
from collections.abc import Collection
from functools import lru_cache
from itertools import chain
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cascader.backends.payload import read_payload
from cascader.containers.tflite.allocation import Allocation
from cascader.containers.tflite.compiled_file import ALLOCATION_METADATA, NPU_OPERATOR, UNPLACED
from cascader.containers.tflite.listing import Listed, ListedOperator, Listing, RegionTensor
from cascader.containers.tflite.micro_kernels import DETECTION, name_of
from cascader.containers.tflite.outline import Twin, everywhere
from cascader.containers.tflite.pitfalls import UNORDERED, obstacles_in
from cascader.device.description import Device, Runtime
from cascader.device.memory import Memory
from cascader.files import StrPath
from cascader.frontends.loader import format_of
from cascader.frontends.tflite.model import (
    OperatorRecord,
    Subgraph,
    TensorRecord,
    TfliteModel,
    decode_model,
    read_model,
)
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.ends import cut_to_suggest
from cascader.graph.tensor import Tensor
from cascader.operators.tflite_names import CONTROL_FLOW_OPS, op_of
from cascader.program.plan_file import ArenaParts, Plan, RuntimeNeeds
from cascader.program.steps import CpuStep, Step

_NO_DATA, _SOME_DATA = np.zeros(0, np.uint8), np.zeros(1, np.uint8)
_CONSTANT = TensorRecord("", (), (), "uint8", _SOME_DATA, None, False, False)
_NPU = OperatorRecord("CUSTOM", NPU_OPERATOR, (), (), (), {}, _NO_DATA)
_EMPTY = Subgraph("", (), (), (), ())
_OWN_PART = "a Part of the user's own"
_IN_STRIPES = (
    "A Part runs on the CPU in stripes, which needs a runtime of your own: `compile` refuses the"
    " plan. The arena counts TFLite Micro's records as if that Part were called once."
)


def needs_of_file(data: bytes, device: Device, own_kernels: Collection[str] = ()) -> RuntimeNeeds:
    """Of any compiler's file. For one of ours, the arena is that of its plan."""
    model = decode_model(data)
    main = model.whole
    calls = (each for each in main.operators if each.custom_code == NPU_OPERATOR)
    is_packed = any(
        read_payload(main.tensors[c.inputs[0]].data.tobytes()).packed_operands for c in calls
    )
    return _needs_of(model, device, own_kernels, is_packed)


def arena_excess(first: TfliteModel, second: TfliteModel) -> int:
    """How much more arena one compiled form of a model needs than another."""
    return Allocation(first).excess_bytes(Allocation(second))


def with_runtime_needs(plan: Plan, graph: CascaderGraph, path: StrPath | None) -> Plan:
    """`path` is the model's file, if it has one."""
    original = _tflite_model(Path(path), plan.model.sha256) if path else None
    whole = _without_cpu_stripes(plan)
    listing = Listing(graph, whole, original)
    sketch = _sketch(listing, original)
    # A model of another format has no CPU operator that could be compiled, which `compile` says.
    own = (
        plan.model.options.own_kernels if original else map(name_of, sketch.subgraphs[0].operators)
    )
    needs = _needs_of(sketch, plan.device, tuple(own), plan.search.packs_operands)
    needs = _with_moves(needs, plan, graph, listing)
    if needs.obstacles and (cut := cut_to_suggest(graph)):
        needs = replace(needs, obstacles=(*needs.obstacles[:-1], needs.obstacles[-1] + cut))
    if not listing.outline.is_ordered and len(needs.operators) > 1:
        if plan.device.runtime is Runtime.NXP_DELEGATE:
            needs = replace(needs, obstacles=(UNORDERED, *needs.obstacles))
        else:
            needs = replace(needs, warnings=(UNORDERED,))
    if whole is not plan:
        needs = replace(needs, warnings=(*needs.warnings, _IN_STRIPES))
    on_cpu = (each.run for each in everywhere(listing.outline.operators) if not each.called)
    records = (listing.record_of(run) for run in on_cpu if isinstance(run, CpuStep))
    untimed = filter(_is_untimed, filter(None, records))
    summary = replace(
        plan.summary,
        arena_bytes=needs.arena.total_bytes,
        untimed_operators=tuple(dict.fromkeys(map(name_of, untimed))),
    )
    return replace(plan, summary=summary, runtime=needs)


def _without_cpu_stripes(plan: Plan) -> Plan:
    """With each Part's steps together, and one for a Part on the CPU. It is fit only to count."""
    if not any(isinstance(step, CpuStep) and step.pieces for step in plan.steps):
        return plan
    by_part: dict[int | None, list[Step]] = {}
    for step in plan.steps:
        steps = by_part.setdefault(step.part, [])
        steps += [step] * (not (steps and isinstance(step, CpuStep)))
    return replace(plan, steps=tuple(chain.from_iterable(by_part.values())))


def _needs_of(
    model: TfliteModel, device: Device, own_kernels: Collection[str], is_packed: bool
) -> RuntimeNeeds:
    allocation = Allocation(model)
    return RuntimeNeeds(
        arena=_scratch_alone(model) if is_packed else allocation.parts,
        operators=tuple(allocation.names),
        resource_variables=len(allocation.variables),
        uncounted=tuple(allocation.uncounted),
        fixed_io=(),
        warnings=(),
        obstacles=tuple(obstacles_in(model, device, own_kernels, is_packed)),
    )


def _scratch_alone(model: TfliteModel) -> ArenaParts:
    """Under Linux, LiteRT allocates all else as it likes."""
    main = model.whole
    arenas = (
        main.tensors[each.inputs[2]] for each in main.operators if each.custom_code == NPU_OPERATOR
    )
    return ArenaParts(max((each.shape[0] for each in arenas), default=0), 0, 0, 0, 0, 0)


def _with_moves(
    needs: RuntimeNeeds, plan: Plan, graph: CascaderGraph, listing: Listing
) -> RuntimeNeeds:
    """Buffers that the file moves to the end of the plan count towards where they came from."""
    homes, arena = listing.outline.homes, needs.arena
    apart = {buffer.id for buffer in plan.buffers if buffer.memory is Memory.IO}
    fixed = [t for t, home in homes.items() if home.id in apart and home.memory is not Memory.IO]
    fixed_bytes = sum(homes[tensor].size for tensor in fixed)
    planned, moved = plan.program.extent_bytes(plan.device.arena), listing.region_bytes
    arena = replace(
        arena,
        plan_bytes=planned,
        fast_memory_bytes=arena.fast_memory_bytes
        + moved[RegionTensor.ARENA]
        - planned
        - fixed_bytes,
        io_bytes=arena.io_bytes + fixed_bytes,
        record_bytes=arena.record_bytes + arena.plan_bytes - moved[RegionTensor.ARENA],
    )
    return replace(needs, arena=arena, fixed_io=tuple(map(graph.get_tensor_id, fixed)))


def _is_untimed(operator: OperatorRecord) -> bool:
    is_unknown = operator.code == "CUSTOM" and operator.custom_code not in (DETECTION, NPU_OPERATOR)
    return is_unknown or op_of(operator.code) in CONTROL_FLOW_OPS


@lru_cache(maxsize=1)
def _tflite_model(path: Path, _sha256: str | None) -> TfliteModel | None:
    """Each point of a frontier is a plan of its own."""
    return read_model(path) if format_of(path) == ".tflite" else None


def _sketch(listing: Listing, original: TfliteModel | None) -> TfliteModel:
    """The file as it would be read back, but for its names and the contents of its constants."""
    original = original or TfliteModel((_EMPTY,), {})
    graphs = list(original.subgraphs)
    offsets = [[UNPLACED] * len(graph.tensors) for graph in graphs]
    for number, listed in listing.subgraphs.items():
        tensors = tuple(_tensor(each, listing, original.whole) for each in listed.tensors)
        operators = tuple(_operator(each, listing) for each in listed.operators)
        graphs[number] = Subgraph("", tensors, operators, listed.inputs, listed.outputs)
        offsets[number] = listed.offsets
    was_called, is_called = (
        {each.options["init_subgraph_index"] for each in side if each.code == "CALL_ONCE"}
        for side in (original.subgraphs[0].operators, graphs[0].operators)
    )
    for idle in was_called - is_called:  # the file empties an idle initialiser, or drops it
        graphs[idle], offsets[idle] = _EMPTY, []
        graphs = graphs[:-1] if idle == len(graphs) - 1 else graphs
    words = np.array([0, 0, 0, *chain.from_iterable(offsets)], "<i4")
    return TfliteModel(tuple(graphs), {ALLOCATION_METADATA: words.view(np.uint8)})


def _tensor(listed: Listed, listing: Listing, original: Subgraph) -> TensorRecord:
    match listed:
        case Twin():
            return _tensor(listed.of, listing, original)
        case Tensor():
            if original.tensors and listed.source is not None:
                record = original.tensors[listed.source]
            else:
                record = replace(_CONSTANT, type=listed.dtype, is_variable=listed.is_variable)
            data = _SOME_DATA if listed.is_constant else _NO_DATA
            return replace(record, shape=_held_shape(listed, listing), data=data)
        case RegionTensor.ARENA | RegionTensor.FAST:
            return replace(_CONSTANT, shape=(listing.region_bytes[listed],), data=_NO_DATA)
        case int():
            return replace(original.tensors[listed], data=_SOME_DATA)
    return _CONSTANT


def _held_shape(tensor: Tensor, listing: Listing) -> tuple[int, ...]:
    """Beside a Part that runs on the CPU in stripes, a tensor's home may be a ring of its rows."""
    shape, home = [*tensor.shape], listing.outline.homes.get(tensor)
    if home and home.size < tensor.size:
        for axis in range(len(shape)):
            inner_bytes = math.prod(shape[axis + 1 :]) * tensor.element_bytes
            shape[axis] = min(shape[axis], max(home.size // inner_bytes, 1))
    return tuple(shape)


def _operator(listed: ListedOperator, listing: Listing) -> OperatorRecord:
    record = _NPU
    if isinstance(step := listed.operator.run, CpuStep):
        record = listing.record_of(step) or replace(_NPU, custom_code=step.op or _OWN_PART)
    return replace(record, inputs=listed.inputs, outputs=listed.outputs)
