"""Runs a graph Part by Part on whole tensors, with no stripes and no addresses."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cascader.checker.arithmetic import compute
from cascader.checker.findings import MOST_ROUNDS, Endless, quoted
from cascader.checker.scaling import Array
from cascader.errors import VerificationError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.junction import NpuJunction
from cascader.graph.lookup import LookupPart
from cascader.graph.part import EthosuPart, NpuTask, Part
from cascader.graph.rows import RowCopy
from cascader.graph.tensor import Region, Tensor


def strided(flat: Array, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
    """A view of a flat array. Unlike `as_strided`, it refuses to reach outside."""
    size = flat.itemsize
    return np.ndarray(shape, flat.dtype, flat, offset * size, tuple(s * size for s in strides))


def region_of(flat: Array, region: Region, dtype: str) -> Array:
    """The HxWxC view of `region` in its tensor's bytes, taken as elements of `dtype`."""
    return strided(flat.view(dtype), region.offset, region.shape, region.strides)


def tensor_of(flat: Array, tensor: Tensor) -> Array:
    """The view of `tensor` in its root's row-major elements."""
    if tensor.view is None:
        return flat.reshape(tensor.shape)
    return strided(flat, tensor.view.offset, tuple(tensor.shape), tensor.view.strides)


def raw_bytes(values: Array) -> NDArray[np.uint8]:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8)


class Values:
    """The contents of every tensor. Views share the array of their root."""

    def __init__(self) -> None:
        self._flat: dict[Tensor, Array] = {}

    def flat(self, root: Tensor) -> Array:
        if root not in self._flat:
            self._flat[root] = (
                np.full(math.prod(root.shape), root.resting_value, root.dtype)
                if root.values is None
                else np.array(root.values, root.dtype).reshape(-1)
            )
        return self._flat[root]

    def __getitem__(self, tensor: Tensor) -> Array:
        return tensor_of(self.flat(tensor.root), tensor)

    def __setitem__(self, tensor: Tensor, values: Array) -> None:
        self[tensor][...] = np.reshape(values, tensor.shape)


def run_task(task: NpuTask, values: Values) -> None:
    """Compute all of `task.write`."""
    reads = zip(task.reads, task.read_dtypes, strict=True)
    maps = [region_of(values.flat(region.tensor), region, dtype) for region, dtype in reads]
    shape, table = task.write.shape, raw_bytes(values[task.table]) if task.table else None
    own = len(maps) - sum(link.read is not None for link in task.chain)
    result = compute(
        task.operation,
        maps[0],
        shape,
        padding=task.padding,
        ifm2=maps[1] if own > 1 else None,
        filter=task.filter,
        table=table,
    )
    for operation, read in task.chain:
        second = maps[read] if read else result if operation.scalar is None else None
        result = compute(operation, result, shape, ifm2=second, table=table)
    region_of(values.flat(task.write.tensor), task.write, task.ofm_dtype)[...] = result


def looked_up(part: LookupPart, values: Values) -> Array:
    table, indices = (values[tensor] for tensor in part.inputs)
    chosen = indices.reshape(part.batches, -1, 1).astype(np.uint32).clip(0, part.rows - 1)
    return np.take_along_axis(table.reshape(part.batches, part.rows, -1), chosen, 1)


def evaluate(
    graph: CascaderGraph,
    inputs: Mapping[Tensor, Array],
    reference: Mapping[int, Array] | None = None,
) -> Values:
    """Every tensor of `graph`. CPU Parts take their results from `reference`, by `source`."""
    values = Values()
    for tensor, array in inputs.items():
        values[tensor] = array
    run_parts(graph.part_order, values, reference)
    return values


def run_parts(
    parts: Sequence[Part], values: Values, reference: Mapping[int, Array] | None = None
) -> None:
    """The NPU's own loops go round as often as their tests say."""
    position = 0
    while position < len(parts):
        part, position = parts[position], position + 1
        if isinstance(part, NpuJunction):
            position = run_loop(parts, position - 1, values)
        elif isinstance(part, EthosuPart):
            run_task(part.task, values)
        elif isinstance(part, LookupPart):
            values[part.output_tensors[0]] = looked_up(part, values)
        elif isinstance(part, RowCopy):
            values[part.output_tensors[0]] = values[part.inputs[0]]
        elif not part.in_line:
            for tensor in part.output_tensors:
                if reference is None or tensor.source is None or tensor.source not in reference:
                    raise VerificationError(f"no reference value for CPU operator {part.name}")
                values[tensor] = reference[tensor.source]


def run_loop(parts: Sequence[Part], start: int, values: Values) -> int:
    """Runs the one whose first junction is at `start`, and gives the position after its last."""
    first = parts[start]
    own = (
        n for n, p in enumerate(parts) if isinstance(p, NpuJunction) and p.source == first.source
    )
    _, middle, end = own
    given = first
    for _ in range(MOST_ROUNDS + 1):
        for source, state in zip(given.inputs, first.output_tensors, strict=False):
            values[state] = values[source]
        run_parts(parts[start + 1 : middle], values)
        if not values[parts[middle].inputs[0]].any():
            return end + 1
        run_parts(parts[middle + 1 : end], values)
        given = parts[end]
    raise Endless(f"Part {quoted(first.name)}")
