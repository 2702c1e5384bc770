"""What types cannot say about a plan's graph: that its Parts can be run on its tensors."""

import math
from collections.abc import Iterable, Iterator

from cascader.operators.npu import (
    BINARY,
    ELEMENT_BYTES,
    ELEMENTWISE,
    READS_ALL_CHANNELS,
    WEIGHTED,
    Activation,
    Kind,
)
from cascader.operators.rows import ROW_OPS
from cascader.program.graph_record import (
    FileArray,
    GraphRecord,
    PartRecipe,
    RegionRecord,
    TaskRecord,
)
from cascader.program.plan_file import PartEntry, Plan, TensorEntry
from cascader.program.steps import NpuStep

MAX_ELEMENTS = 1 << 29  # of one tensor or filter
_MAX_RANK = 32
_MAX_PADDING = 1 << 16
_TYPE_BYTES = ELEMENT_BYTES | {
    "bool": 1,
    "float16": 2,
    "uint32": 4,
    "float32": 4,
    "uint64": 8,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}


def is_sane_tensor(tensor: TensorEntry) -> bool:
    is_sized = min(tensor.shape, default=0) >= 0 and len(tensor.shape) <= _MAX_RANK
    elements = math.prod(max(extent, 1) for extent in tensor.shape)
    return is_sized and elements <= MAX_ELEMENTS and tensor.dtype in _TYPE_BYTES


def graph_flaws(plan: Plan, record: GraphRecord) -> Iterator[str]:
    """The plan's own ids and steps must be sound. Take only the first: the rest build on it."""
    if (len(record.tensors), len(record.parts)) != (len(plan.tensors), len(plan.parts)):
        yield "its graph has not one entry for each tensor and each Part"
    yield from _tensor_flaws(plan, record)
    if not all(a.kept.is_sound for a in record.arrays if isinstance(a, FileArray) and a.kept):
        yield "an array is no part of the model's"
    for index, each in enumerate(record.filters):
        arrays = each.weights, each.bias, each.multipliers, each.shifts
        is_sized = min(each.shape) > 0 and math.prod(each.shape) <= MAX_ELEMENTS
        if not (
            is_sized and _are_ids(arrays, record.arrays) and 0 < (each.assumed_ratio or 1) < 64
        ):
            yield f"filter {index} is out of range, or names an array that is not listed"
    steps = {step.part: step for step in plan.steps if isinstance(step, NpuStep)}
    for entry in plan.parts:
        recipe = record.parts[entry.id]
        if recipe.task is None:
            flaw = _own_part_flaw(plan, entry, recipe)
        else:
            flaw = _task_flaw(plan, record, entry, recipe.task, steps.get(entry.id))
        if flaw:
            yield f"Part {entry.id} {flaw}"


def _are_ids(ids: Iterable[int | None], items: tuple[object, ...]) -> bool:
    return all(each is None or 0 <= each < len(items) for each in ids)


def _size(tensor: TensorEntry) -> int:
    return math.prod(tensor.shape) * _TYPE_BYTES[tensor.dtype]


def _reach(offset: int, shape: Iterable[int], strides: Iterable[int]) -> tuple[int, int]:
    """The first element that is touched, and the one after the last."""
    steps = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return offset + sum(min(n, 0) for n in steps), offset + sum(max(n, 0) for n in steps) + 1


def _tensor_flaws(plan: Plan, record: GraphRecord) -> Iterator[str]:
    for tensor, recipe in zip(plan.tensors, record.tensors, strict=True):
        if not _are_ids([recipe.values], record.arrays):
            yield f"tensor {tensor.id} names an array that is not listed"
        if recipe.kept and not recipe.kept.is_sound:
            yield f"tensor {tensor.id} is no part of the model's"
        if (stored := recipe.quantization) and not (stored.scales and stored.zero_points):
            yield f"tensor {tensor.id} has no scale or no zero point"
        is_filled = tensor.dtype == "int8" and not tensor.is_constant
        if stored and is_filled and not -128 <= stored.zero_points[0] < 128:
            yield f"tensor {tensor.id} has a zero point outside its type"
    for tensor, recipe in zip(plan.tensors, record.tensors, strict=True):
        if tensor.view_of is None:
            continue
        base = plan.tensors[tensor.view_of]
        strides = (0,) * len(tensor.shape) if recipe.strides is None else recipe.strides
        if base.view_of is not None or len(strides) != len(tensor.shape):
            yield f"tensor {tensor.id} is no view of its base"
        start, stop = _reach(recipe.offset, tensor.shape, strides)
        if start < 0 or stop > math.prod(base.shape):
            yield f"tensor {tensor.id} lies outside its base"


def _own_part_flaw(plan: Plan, entry: PartEntry, recipe: PartRecipe) -> str | None:
    shapes = [plan.tensors[number].shape for number in (*entry.inputs, *entry.outputs)]
    if entry.op in ROW_OPS and (len(entry.inputs), shapes[1:]) != (1, shapes[:1]):
        return "does not copy one tensor to another like it"
    if recipe.lookup_batches is not None and not _is_lookup(plan, entry, recipe.lookup_batches):
        return "has not the table, the indices and the result of a lookup"
    if recipe.propagators is None:
        return None
    sizes = [[len(row) for row in each.transform] for each in recipe.propagators]
    wanted = [[len(shapes[-1]) + 1] * (len(shape) + 1) for shape in shapes[:-1]]
    return None if sizes == wanted else "has not one propagator for each input"


def _is_lookup(plan: Plan, entry: PartEntry, batches: int) -> bool:
    sizes = [math.prod(plan.tensors[number].shape) for number in (*entry.inputs, *entry.outputs)]
    if (len(entry.inputs), len(entry.outputs)) != (2, 1) or min(batches, *sizes) < 1:
        return False
    table, indices, result = sizes
    return not (indices % batches or result % indices or table % (batches * result // indices))


def _task_flaw(
    plan: Plan, record: GraphRecord, entry: PartEntry, task: TaskRecord, step: NpuStep | None
) -> str | None:
    operations = [task.operation, *(operation for operation, _ in task.chain)]
    if step is None or not entry.outputs:
        return "has no step, or no output"
    seconds = [read for _, read in task.chain if read is not None]
    own = len(task.reads) - len(seconds)
    tensors = [task.weights, task.table, *(region.tensor for region in (*task.reads, task.write))]
    if not (_are_ids(tensors, plan.tensors) and _are_ids([task.filter], record.filters)):
        return "names a tensor or a filter that is not listed"
    takes_two = task.operation.kind is Kind.MATMUL or (
        task.operation.kind in BINARY and task.operation.scalar is None
    )
    if own != 1 + takes_two or seconds != list(range(own, len(task.reads))):
        return "has not one region for each operand"
    takers = [task.operation] * own + [each for each, read in task.chain if read is not None]
    dtypes = [task.operation.ifm_dtype, *(t.ifm2_dtype or t.ifm_dtype for t in takers[1:])]
    regions = zip((*task.reads, task.write), (*dtypes, operations[-1].ofm_dtype), strict=True)
    if not all(
        _lies_inside(region, dtype, plan.tensors[region.tensor]) for region, dtype in regions
    ):
        return "has a region outside its tensor"
    for operation in (each for each in operations if each.activation is Activation.TABLE):
        if task.table is None or _size(plan.tensors[task.table]) != operation.table_bytes:
            return "has no table of the size that it reads"
    return _shape_flaw(record, task)


def _lies_inside(region: RegionRecord, dtype: str, tensor: TensorEntry) -> bool:
    start, stop = _reach(region.offset, region.shape, region[3:])
    is_sized = min(region.shape) > 0 and region.shape.elements <= MAX_ELEMENTS
    elements, spare = divmod(_size(tensor), ELEMENT_BYTES[dtype])
    return is_sized and tensor.view_of is None and not spare and start >= 0 and stop <= elements


def _shape_flaw(record: GraphRecord, task: TaskRecord) -> str | None:
    operation, result = task.operation, task.write.shape
    first, *others = (read.shape for read in task.reads)
    if operation.kind is Kind.MATMUL:
        rows, columns, depth = others.pop(0)
        if rows not in (1, result.height) or (columns, depth) != (result.depth, first.depth):
            return "has operands that have no such product"
    broadcast = [*others, *[first] * (operation.kind in ELEMENTWISE)]
    if any(
        n not in (1, wanted) for shape in broadcast for n, wanted in zip(shape, result, strict=True)
    ):
        return "has an operand of another shape than its result"
    if operation.kind not in READS_ALL_CHANNELS and first.depth != result.depth:
        return "has another depth than its input"
    if max(map(abs, task.padding)) > _MAX_PADDING:
        return "has padding out of range"
    window, inputs = operation.window, first.depth if operation.kind is Kind.CONV else 1
    wanted = (result.depth, window.height, window.width, inputs)
    shape = None if task.filter is None else record.filters[task.filter].shape
    is_right = shape == (wanted if operation.kind in WEIGHTED else None)
    return None if is_right else "has not the filter that its operation takes"
