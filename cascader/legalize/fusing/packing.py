"""Packs neighbouring pixels into the channels of an operation that has too few.

The output unit finishes eight channels at a time and the MAC array takes as many, so an RGB image
or a mask leaves most of both idle. In NHWC the pixels of a row are adjacent, and the same bytes can
be read as fewer and deeper ones. Rows stay rows, so the operation is striped as before.

This runs last, when views have settled every stride.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np
from msgspec.structs import replace

from cascader.device.description import Device
from cascader.device.memory import BRICK
from cascader.graph.part import EthosuPart, NpuTask, Part
from cascader.graph.tensor import Region, Tensor
from cascader.legalize.building import prices
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.strided import Strided
from cascader.legalize.fusing.attention import between_products
from cascader.legalize.rules import folds, windows
from cascader.legalize.rules.filters import Weighted, Weights
from cascader.operators.geometry import POINT, Shape
from cascader.operators.npu import ELEMENTWISE, Kind, Upscale

_WORTHWHILE = 0.9  # of the cycles that there were
_FEW_PIXELS = 64


def pack_pixels(
    parts: Sequence[Part], boundary: Collection[Tensor], admission: Admission, is_lean: bool
) -> bool:
    """Change the Parts' tasks, and say whether a lean graph would keep some as they were."""
    on_npu = [part for part in parts if isinstance(part, EthosuPart)]
    needs_bricks, has_lean_form = _needing_bricks(on_npu) - {*boundary}, False
    in_bands_of_tokens = between_products(parts)  # which must stay columns
    for part in (part for part in on_npu if part not in in_bands_of_tokens):
        task = _packed(part.task, part.device) if part.device else None
        if task is None or admission.objection(task):
            continue
        pairs = zip((*part.task.reads, part.task.write), (*task.reads, task.write), strict=True)
        reshaped = [old.tensor for old, new in pairs if old != new and not old.tensor.is_constant]
        # A single row is striped in bands of columns, which all its users must count alike.
        in_bands = any(Region.whole(t).shape.height == 1 and t not in boundary for t in reshaped)
        if in_bands or needs_bricks.intersection(reshaped):
            has_lean_form = True
            if is_lean:
                continue
        _install(part, task)
    return has_lean_form


def _needing_bricks(parts: Sequence[EthosuPart]) -> set[Tensor]:
    """Windows that overlap need a ring in bricks, unless it has one writer and one reader."""
    users: dict[Tensor, int] = defaultdict(int)
    heights: dict[Tensor, set[int]] = defaultdict(set)  # of its writers
    overlapped = set()
    for task in (part.task for part in parts):
        for region in (*task.reads, task.write):
            users[region.tensor] += 1
        heights[task.write.tensor].add(task.write.shape.height)
        if task.operation.window.span_y > task.operation.window.stride_y:
            overlapped.add(task.reads[0].tensor)
    # Where some writer has only some of the rows, there is no ring to lose.
    return {tensor for tensor in overlapped if users[tensor] > 2 and len(heights[tensor]) == 1}


def _install(part: EthosuPart, task: NpuTask) -> None:
    inputs = part.inputs
    for index, (old, new) in enumerate(zip(part.task.reads, task.reads, strict=True)):
        if new.tensor is not old.tensor:
            inputs[index] = new.tensor
    part.task = task
    part.connect(inputs, part.output_tensors)


def _packed(task: NpuTask, device: Device) -> NpuTask | None:
    operation, (height, width, _) = task.operation, task.write.shape
    if operation.upscale is not Upscale.NONE or height * width < _FEW_PIXELS:
        return None
    if task.chain or operation.rearranges:
        return None
    if operation.kind is Kind.CONV:
        return _deeper_results(task, device) or _deeper_input(task, device)
    copies = operation.kind is Kind.AVERAGE_POOL and operation.window == POINT
    return _deeper_operands(task, device) if copies or operation.kind in ELEMENTWISE else None


def _with_depth(region: Region, depth: int) -> Region:
    height, width, own = region.shape
    return replace(region, shape=Shape(height, width * own // depth, depth), stride_x=depth)


def _deeper_operands(task: NpuTask, device: Device) -> NpuTask | None:
    """An operation on single elements does not care which of them make a pixel."""
    shape = task.write.shape
    varying = [r for r in (task.write, *task.reads) if r.shape[1:] != (1, 1)]
    by_channel = [r for r in varying if r.shape == (1, 1, shape.depth) and _is_known(r.tensor)]
    maps = [region for region in varying if region not in by_channel]
    if shape.depth >= prices.output_lanes(device.npu) or task.write not in maps:
        return None
    if any(r.shape[1:] != shape[1:] or r.stride_x != shape.depth for r in maps):
        return None
    unit, row = shape.depth if by_channel else 1, shape.width * shape.depth
    # Beyond a brick, results no longer leave in one burst.
    depths = [depth for depth in range(BRICK // unit * unit, 0, -unit) if row % depth == 0]

    def packed(depth: int) -> NpuTask:
        def deepened(region: Region) -> Region:
            if region in by_channel:
                return _repeated(region, depth)
            return _with_depth(region, depth) if region in maps else region

        return replace(task, reads=tuple(map(deepened, task.reads)), write=deepened(task.write))

    return _fastest(device, task, [packed(depth) for depth in depths if depth > shape.depth])


def _fastest(device: Device, task: NpuTask, forms: list[NpuTask]) -> NpuTask | None:
    """The first of `forms` that is about the fastest, if it is worth taking in place of `task`."""
    priced = {form: prices.task_cycles(device, form) for form in forms}
    best = next((f for f in forms if priced[f] * _WORTHWHILE <= min(priced.values())), None)
    return best if best and priced[best] <= _WORTHWHILE * prices.task_cycles(device, task) else None


def _is_known(tensor: Tensor) -> bool:
    return tensor.is_constant and tensor.values is not None


def _repeated(region: Region, depth: int) -> Region:
    """A constant for each channel, once for each pixel that is packed."""
    tensor = region.tensor
    own = np.ravel(np.asarray(tensor.values))[region.offset :][: region.shape.depth]
    values, name = np.resize(own, depth), f"{tensor.name}/packed"
    return Region.whole(Tensor((depth,), tensor.dtype, True, name=name, values=values))


def _deeper_results(task: NpuTask, device: Device) -> NpuTask | None:
    """A convolution with few results computes those of neighbouring windows as one pixel."""
    assert task.filter is not None
    window, write = task.operation.window, task.write
    outputs, _, columns, _ = task.filter.shape
    if outputs >= prices.output_lanes(device.npu) or write.stride_x != outputs:
        return None
    step = window.stride_x
    counts = [
        count
        for count in range(windows.MAX_STRIDE // step, 1, -1)
        if write.shape.width % count == 0 and columns + (count - 1) * step <= windows.WINDOW_PIECE
    ]
    forms = [_side_by_side(task, count) for count in counts if window.dilation_x == 1]
    return _fastest(device, task, forms)


def _side_by_side(task: NpuTask, count: int) -> NpuTask:
    assert task.filter is not None
    window, write, step = task.operation.window, task.write, task.operation.window.stride_x

    def shifted(weights: Weights) -> Weights:
        margins = ((n * step, (count - 1 - n) * step) for n in range(count))
        return np.concatenate([np.pad(weights, ((0, 0), (0, 0), m, (0, 0))) for m in margins])

    filter = Weighted(task.operation, task.filter, ()).recast(shifted).repeated(count).filter
    window = replace(window, width=filter.shape[2], stride_x=count * step)
    operation, write = task.operation.but(window=window), _with_depth(write, filter.shape[0])
    return replace(task, operation=operation, write=write, filter=filter)


def _deeper_input(task: NpuTask, device: Device) -> NpuTask | None:
    """A thin input is read as pixels as wide as the stride."""
    assert task.filter is not None
    read, window = task.reads[0], task.operation.window
    source = Strided(read.tensor, read.shape, read.offset, read.strides)
    y, x = windows.axes_of(window, task.padding)
    conv = folds.SlidFilter(Weighted(task.operation, task.filter, ()), source, x)
    what, deep, x = paired = folds.paired(conv, device, task.write.shape, y)
    if paired is conv:
        return None
    right = max(task.write.shape.width - 1 + x.taps - x.before - deep.shape[1], 0)
    return replace(
        task,
        operation=task.operation.but(window=replace(window, width=x.taps, stride_x=1)),
        reads=(_with_depth(read, deep.shape[2]),),
        padding=task.padding._replace(left=x.before, right=right),
        filter=what.filter,
    )
