"""What types cannot say about a plan: that its ids name something and its sizes are sane.

Code that is handed a plan from a file can rely on these. Whether the plan is right is for the
replay to say.
"""

from collections.abc import Iterable, Iterator

from cascader.operators.npu import ELEMENT_BYTES, Operation
from cascader.program.graph_flaws import graph_flaws, is_sane_tensor
from cascader.program.nesting import nested
from cascader.program.plan_file import Plan
from cascader.program.steps import (
    COMMANDS_BUFFER,
    TABLE_BUFFER,
    CpuStep,
    DmaStep,
    FeatureMap,
    NpuStep,
    Span,
    Step,
)

MAX_EXTENT = 1 << 16  # elements along one axis of a step: the width of the NPU's registers
MAX_ADDRESS = 1 << 32
_MAX_COUNT = 1 << 62


def first_flaw(plan: Plan) -> str | None:
    return next(_flaws(plan), None)


def _within(values: Iterable[int | None], low: int, high: int) -> bool:
    return all(value is None or low <= value <= high for value in values)


def _flaws(plan: Plan) -> Iterator[str]:
    tensors, parts, buffers = len(plan.tensors), len(plan.parts), len(plan.buffers)
    if [tensor.id for tensor in plan.tensors] != list(range(tensors)):
        yield "tensor ids do not count up from 0"
    for tensor in (each for each in plan.tensors if not is_sane_tensor(each)):
        yield f"tensor {tensor.id} has an unknown type, or a shape out of range"
    if [buffer.id for buffer in plan.buffers] != list(range(buffers)):
        yield "buffer ids do not count up from 0"
    if sorted(part.id for part in plan.parts) != list(range(parts)):
        yield "Part ids are repeated or missing"
    named = [*plan.model.inputs, *plan.model.outputs, *(t.view_of for t in plan.tensors)]
    named += [tensor for part in plan.parts for tensor in (*part.inputs, *part.outputs)]
    if not _within([*named, *(b.tensor for b in plan.buffers)], 0, tensors - 1):
        yield "it names a tensor that it does not list"
    for index, cascade in enumerate(plan.cascades):
        if not _within(cascade.parts, 0, parts - 1) or not _within(cascade.buffers, 0, buffers - 1):
            yield f"cascade {index} names a Part or a buffer that is not listed"
    for buffer in plan.buffers:
        if not _within((buffer.offset, buffer.size, buffer.offset + buffer.size), 0, MAX_ADDRESS):
            yield f"buffer {buffer.id} lies outside the 32-bit address space"
        if buffer.encoding and not 0 <= buffer.encoding.part < parts:
            yield f"buffer {buffer.id} names a Part that is not listed"
        if buffer.copy_of != COMMANDS_BUFFER and not _within([buffer.copy_of], 0, buffers - 1):
            yield f"buffer {buffer.id} is a copy of one that is not listed"
    kernels = (step for step in plan.steps if isinstance(step, NpuStep))
    operations = {operation for step in kernels for operation, _ in step.operations}
    flawed = {operation for operation in operations if not _is_sane_operation(operation)}
    for index, step in enumerate(plan.steps):
        if flaw := _step_flaw(step, parts, buffers, flawed):
            yield f"step {index} {flaw}"
    try:
        nested(plan.steps)
    except (ValueError, RecursionError):
        yield "its loops and conditions do not nest"
    if plan.graph:
        tasks = [recipe.task for recipe in plan.graph.parts if recipe.task]
        own = {task.operation for task in tasks} | {o for task in tasks for o, _ in task.chain}
        if not all(map(_is_sane_operation, own - operations)):
            yield "a Part has an operation that no register could hold"
        yield from graph_flaws(plan, plan.graph)


def _step_flaw(step: Step, parts: int, buffers: int, flawed: set[Operation]) -> str | None:
    if not _within([step.part], 0, parts - 1):
        return "names a Part that is not listed"
    if not isinstance(step, CpuStep) and step.jump:
        return "jumps, as only a compiled step may"
    if isinstance(step, CpuStep):
        spans, counts = (*step.reads, *step.writes), [step.cycles, step.macs, step.source]
        if not all(_is_sane_piece(piece.place, buffers) for piece in step.pieces):
            return "has a piece out of range, or names a buffer that is not listed"
    elif isinstance(step, DmaStep):
        spans = (step.source, step.destination, *step.reads)
        counts = [step.dma_wait, step.kernel_wait, step.command_bytes]
        if indexing := step.indexing:
            counts += [indexing.rows - 1, indexing.row_bytes, indexing.skip_bytes]
    else:
        spans = (*step.weights, *step.scales)
        counts = [step.dma_wait, step.kernel_wait, step.command_bytes, step.block_dependency]
        if flawed and any(operation in flawed for operation, _ in step.operations):
            return "has an operation that no register could hold"
        if not _is_sane_geometry(step, buffers):
            return "has a box, block or stride out of range, or names a buffer that is not listed"
    if not all(_is_sane_span(span, buffers) for span in spans):
        return "has an address range out of bounds, or names a buffer that is not listed"
    return None if _within(counts, 0, _MAX_COUNT) else "has a count out of range"


def _is_sane_span(span: Span, buffers: int) -> bool:
    return TABLE_BUFFER <= span.buffer < buffers and _within(span[1:], 0, MAX_ADDRESS)


def _is_sane_geometry(step: NpuStep, buffers: int) -> bool:
    places = (*step.padding, *(step.origin or ()), *(slot for _, slot in step.operations))
    return (
        _within((*step.block, *(step.micro_block or ())), 1, MAX_EXTENT)
        and _within(step.phase, -MAX_EXTENT, MAX_EXTENT)
        and 0 <= min(places) <= max(places) <= MAX_ADDRESS
        and all(_is_sane_map(fm, buffers) for fm in (*step.inputs, step.ofm))
    )


def _is_sane_piece(fm: FeatureMap, buffers: int) -> bool:
    return _is_sane_map(fm, buffers, MAX_ADDRESS) and fm.stride_c in (1, 2, 4, 8, 16)


def _is_sane_map(fm: FeatureMap, buffers: int, most: int = MAX_EXTENT) -> bool:
    extents = (*fm.shape, fm.tiles.height0, fm.tiles.width0)
    distances = (fm.stride_y, fm.stride_x, fm.stride_c, fm.tiles.height1, *fm.tiles.offsets)
    return (
        0 <= fm.buffer < buffers
        and 1 <= min(extents) <= max(extents) <= most
        and -MAX_ADDRESS <= min(distances) <= max(distances) <= MAX_ADDRESS
    )


def _is_sane_operation(operation: Operation) -> bool:
    window = operation.window
    dtypes = {operation.ifm_dtype, operation.ofm_dtype, operation.ifm2_dtype or operation.ifm_dtype}
    steps = [window.stride_y, window.stride_x, window.dilation_y, window.dilation_x]
    if resampling := operation.resampling:
        steps += (*resampling.rows, *resampling.columns)
    scales = [s for s in (operation.scale_a, operation.scale_b, operation.output_scale) if s]
    zero_points = (operation.ifm_zero_point, operation.ifm2_zero_point, operation.ofm_zero_point)
    numbers = (*zero_points, operation.scalar, *(operation.clamp or ()))
    return (
        dtypes <= ELEMENT_BYTES.keys()
        and _within((window.height, window.width, *steps), 1, MAX_EXTENT)
        and _within((scale.shift for scale in scales), 0, 63)
        and _within((*numbers, *(scale.multiplier for scale in scales)), -(1 << 31), 1 << 32)
        and _within([operation.reverse], 0, 2)
        and 1 <= operation.accumulator_bits <= 64
    )
