"""Readers of the TFLite operators that only move elements."""

import math
from collections.abc import Callable
from operator import mul

from cascader.frontends.tflite.node import Node, OpaqueError, Reading, axis_of, require
from cascader.legalize.building.strided import row_major
from cascader.operators import layers
from cascader.operators.geometry import Extents, Padding


def _reshape(node: Node) -> Reading:
    ifm = node.input(0)
    elements = math.prod(ifm.shape)
    shape = _requested_shape(node)
    adapted = node.resized and -1 not in shape and math.prod(shape) != elements
    if adapted:
        # The spatial size ends up in the first axis that is more than one, as in [1, boxes, 4].
        grown = [axis for axis, extent in enumerate(shape) if extent > 1]
        batched = ifm.shape[1:] == node.stated_inputs[0][1:]
        free = grown[0] if grown and not batched else 0
        shape = (*shape[:free], -1, *shape[free + 1 :])
    known = math.prod(extent for extent in shape if extent != -1)
    settled = tuple(elements // max(known, 1) if extent == -1 else extent for extent in shape)
    require(
        math.prod(settled) == elements,
        f"shape {list(ifm.shape)} cannot become {list(_requested_shape(node))}",
    )
    return Reading(layers.Reshape(), (ifm,), (settled,), adapted)


def _requested_shape(node: Node) -> Extents:
    given, stated = node.optional(1), node.stated_outputs[0]
    if given is not None and given.values is not None and len(given.shape) == 1:
        return node.parameter(1, "shape")
    if not node.resized and math.prod(stated) == math.prod(node.input(0).shape):
        return stated  # as TFLite Micro does
    return node.options["new_shape"] or stated


def _squeeze(node: Node) -> Reading:
    ifm = node.input(0)
    named = {axis_of(axis, len(ifm.shape)) for axis in node.options["squeeze_dims"]}
    require(all(ifm.shape[axis] == 1 for axis in named), "it removes an axis longer than one")
    shape = tuple(n for i, n in enumerate(ifm.shape) if n != 1 or (named and i not in named))
    return Reading(layers.Reshape(), (ifm,), (shape,))


def _expand_dims(node: Node) -> Reading:
    ifm = node.input(0)
    axis = axis_of(node.parameter(1, "axis", 1)[0], len(ifm.shape) + 1)
    return Reading(layers.Reshape(), (ifm,), ((*ifm.shape[:axis], 1, *ifm.shape[axis:]),))


def _sliced(node: Node, ranges: list[range], shape: Extents | None = None) -> Reading:
    size = tuple(map(len, ranges))
    operator = layers.Slice(tuple(r.start for r in ranges), size, tuple(r.step for r in ranges))
    return Reading(operator, (node.input(0),), (size if shape is None else shape,))


def _slice(node: Node) -> Reading:
    shape = node.input(0).shape
    begins, sizes = node.parameter(1, "begin", len(shape)), node.parameter(2, "size", len(shape))
    ranges = []
    for begin, size, extent in zip(begins, sizes, shape, strict=True):
        end = extent if size == -1 else begin + size
        require(0 <= begin <= end <= extent, f"it takes {begin} to {end} from an axis of {extent}")
        ranges.append(range(begin, end))
    return _sliced(node, ranges)


def _strided_slice(node: Node) -> Reading:
    extents = list(node.input(0).shape)
    subscripts = _subscripts(node)
    spare = len(extents) - sum(isinstance(entry, int | slice) for entry in subscripts)
    require(spare >= 0 and subscripts.count(...) <= 1, "it has more subscripts than axes")
    at = subscripts.index(...) if ... in subscripts else len(subscripts)
    subscripts[at : at + 1] = [slice(None)] * spare
    ranges, shape = [], []
    for entry in subscripts:
        if isinstance(entry, slice):
            ranges.append(range(extents.pop(0))[entry])
            shape.append(len(ranges[-1]))
        elif isinstance(entry, int):
            extent = extents.pop(0)
            require(-extent <= entry < extent, f"it takes index {entry} from an axis of {extent}")
            ranges.append(range(entry % extent, entry % extent + 1))
        else:
            shape.append(1)
    return _sliced(node, ranges, tuple(shape))


def _subscripts(node: Node) -> list[object]:
    """A strided slice's masks and vectors as the Python subscripts that they encode."""
    begins = node.parameter(1, "begin")
    ends, steps = node.parameter(2, "end", len(begins)), node.parameter(3, "stride", len(begins))
    require(all(steps), "it has a stride of 0")

    def subscript(index: int, begin: int, end: int, step: int) -> object:
        def masked(mask: str) -> bool:
            return bool(node.options[f"{mask}_mask"] >> index & 1)

        if masked("ellipsis"):
            return ...
        if masked("new_axis"):
            return None
        if masked("shrink_axis"):
            return 0 if masked("begin") else begin
        end += begin if node.options["offset"] else 0
        return slice(None if masked("begin") else begin, None if masked("end") else end, step)

    return list(map(subscript, range(len(begins)), begins, ends, steps))


def _reverse(node: Node) -> Reading:
    shape = node.input(0).shape
    axes = {axis_of(axis, len(shape)) for axis in node.parameter(1, "axis")}
    return _sliced(node, [range(n)[:: -1 if i in axes else 1] for i, n in enumerate(shape)])


def _split(node: Node) -> Reading:
    count = len(node.stated_outputs)
    ifm = node.input(1 if node.code == "SPLIT" else 0)
    if node.code == "UNPACK":
        axis, sizes = axis_of(node.options["axis"], len(ifm.shape)), (1,) * count
    elif node.code == "SPLIT":
        axis = axis_of(node.parameter(0, "axis", 1)[0], len(ifm.shape))
        sizes = (ifm.shape[axis] // count,) * count
    else:
        axis = axis_of(node.parameter(2, "axis", 1)[0], len(ifm.shape))
        given = node.parameter(1, "list of sizes", count)
        sizes = tuple(ifm.shape[axis] - sum(given) - 1 if n == -1 else n for n in given)
    require(
        sum(sizes) == ifm.shape[axis] and min(sizes) >= 0,
        f"it cannot cut an axis of {ifm.shape[axis]} into these {count} pieces",
    )
    before, after = ifm.shape[:axis], ifm.shape[axis + 1 :]
    shapes = tuple(before + (() if node.code == "UNPACK" else (n,)) + after for n in sizes)
    return Reading(layers.Split(axis, sizes), (ifm,), shapes)


def _concatenate(node: Node) -> Reading:
    first = node.input(0).shape
    pieces = tuple(node.input(index, len(first)) for index in range(len(node.inputs)))
    stacked = node.code == "PACK"
    axis = axis_of(node.options["axis"], len(first) + stacked)
    rest = axis if stacked else axis + 1
    for piece in pieces:
        require(
            (piece.shape[:axis], piece.shape[rest:]) == (first[:axis], first[rest:]),
            f"shapes {list(first)} and {list(piece.shape)} cannot be joined on axis {axis}",
        )
    extent = len(pieces) if stacked else sum(piece.shape[axis] for piece in pieces)
    shape = (*first[:axis], extent, *first[rest:])
    return Reading(layers.Concatenate(axis, node.fused), pieces, (shape,))


def _pad(node: Node) -> Reading:
    ifm = node.input(0)
    flat = node.parameter(1, "padding", 2 * len(ifm.shape))
    require(min(flat, default=0) >= 0, "its padding is negative")
    widths = tuple(zip(flat[::2], flat[1::2], strict=True))
    operator = layers.Pad(widths)
    if node.code == "MIRROR_PAD":
        symmetric = bool(node.options["mode"])
        fits = all(max(w) < n + symmetric for w, n in zip(widths, ifm.shape, strict=True) if any(w))
        require(fits, "it mirrors more than the input holds")
        operator = layers.Pad(widths, mirror="symmetric" if symmetric else "reflect")
    elif (value := node.optional(2)) is not None:
        if value.values is None:
            raise OpaqueError("its fill value is computed at run time; the NPU needs a constant")
        require(value.values.size == 1 and value.dtype == ifm.dtype, "its fill value is unfit")
        operator = layers.Pad(widths, value.values.item())
    return Reading.of(operator, ifm)


def _transpose(node: Node) -> Reading:
    ifm = node.input(0)
    rank = len(ifm.shape)
    order = tuple(axis_of(axis, rank) for axis in node.parameter(1, "permutation", rank))
    require(len(set(order)) == rank, f"{list(order)} is not a permutation")
    return Reading.of(layers.Transpose(order), ifm)


def _shuffle(node: Node) -> Reading:
    """Both directions swap the two middle axes of the same kind of six-axis view."""
    ifm, block = node.input(0, 4), node.options["block_size"]
    batch, height, width, depth = ifm.shape
    require(block > 0, f"its block size is {block}")
    if node.code == "SPACE_TO_DEPTH":
        view = (batch, height // block, block, width // block, block, depth)
        shape = (batch, height // block, width // block, depth * block**2)
    else:
        view = (batch, height, width, block, block, depth // block**2)
        shape = (batch, height * block, width * block, depth // block**2)
    require(math.prod(view) == math.prod(ifm.shape), f"its input is not whole blocks of {block}")
    return Reading(layers.Transpose((0, 1, 3, 2, 4, 5), view), (ifm,), (shape,))


def _batch_shuffle(node: Node) -> Reading:
    ifm = node.input(0)
    if len(ifm.shape) != 4:
        raise OpaqueError(f"the NPU takes it with 4 axes, not {len(ifm.shape)}")
    batch, height, width, depth = ifm.shape
    rows, columns = node.parameter(1, "block", 2)
    top, bottom, left, right = node.parameter(2, "margin", 4)
    margin, block = Padding(top, left, bottom, right), (rows, columns)
    require(min(block) > 0 and min(margin) >= 0, "its block or margin is negative")
    fault = f"shape {list(ifm.shape)} is not whole blocks of {rows}x{columns}"
    if node.code == "BATCH_TO_SPACE_ND":
        require(batch % (rows * columns) == 0, fault)
        height, width = height * rows - top - bottom, width * columns - left - right
        shape = (batch // (rows * columns), height, width, depth)
        return Reading(layers.BatchToSpace(block, margin), (ifm,), (shape,))
    height, width = height + top + bottom, width + left + right
    require(height % rows == width % columns == 0, fault)
    shape = (batch * rows * columns, height // rows, width // columns, depth)
    return Reading(layers.SpaceToBatch(block, margin), (ifm,), (shape,))


def _tile(node: Node) -> Reading:
    ifm = node.input(0)
    return Reading.of(layers.Tile(node.parameter(1, "list of multiples", len(ifm.shape))), ifm)


def _gather(node: Node) -> Reading:
    ifm, index_shape = node.input(0), node.input(1).shape
    axis, batch_axes = axis_of(node.options["axis"], len(ifm.shape)), node.options["batch_dims"]
    batch_axes += len(index_shape) if batch_axes < 0 else 0
    require(
        0 <= batch_axes <= axis and index_shape[:batch_axes] == ifm.shape[:batch_axes],
        f"its input and its indices do not share {batch_axes} batch axes before axis {axis}",
    )
    shape = (*ifm.shape[:axis], *index_shape[batch_axes:], *ifm.shape[axis + 1 :])
    if node.input(1).values is None and math.prod(ifm.shape[batch_axes:axis]) == 1:
        return Reading(layers.Lookup(math.prod(ifm.shape[:axis])), (ifm, node.input(1)), (shape,))
    indices = node.parameter(1, "index")
    require(all(0 <= index < ifm.shape[axis] for index in indices), "an index is out of range")
    return Reading(layers.Gather(axis, indices, batch_axes), (ifm, node.input(1)), (shape,))


def _scatter(node: Node) -> Reading:
    updates, shape, flat = node.input(1), node.parameter(2, "shape"), node.parameter(0, "index")
    *outer, axes = node.input(0).shape or (0,)
    require(
        0 < axes <= len(shape) and updates.shape == (*outer, *shape[axes:]),
        f"its indices and updates {list(updates.shape)} do not suit the shape {list(shape)}",
    )
    inside = all(0 <= index < shape[at % axes] for at, index in enumerate(flat))
    require(inside, "an index is out of range")
    strides = row_major(shape[:axes])
    indices = tuple(
        sum(map(mul, flat[at : at + axes], strides)) for at in range(0, len(flat), axes)
    )
    if len(set(indices)) < len(indices):
        raise OpaqueError("an index is repeated; the NPU does not add up updates")
    return Reading(layers.Scatter(indices, axes), (updates, node.input(0)), (shape,))


READERS: dict[str, Callable[[Node], Reading]] = {
    "RESHAPE": _reshape,
    "SQUEEZE": _squeeze,
    "EXPAND_DIMS": _expand_dims,
    "SLICE": _slice,
    "STRIDED_SLICE": _strided_slice,
    "REVERSE_V2": _reverse,
    "SPLIT": _split,
    "SPLIT_V": _split,
    "UNPACK": _split,
    "CONCATENATION": _concatenate,
    "PACK": _concatenate,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _pad,
    "TRANSPOSE": _transpose,
    "SPACE_TO_DEPTH": _shuffle,
    "DEPTH_TO_SPACE": _shuffle,
    "SPACE_TO_BATCH_ND": _batch_shuffle,
    "BATCH_TO_SPACE_ND": _batch_shuffle,
    "TILE": _tile,
    "GATHER": _gather,
    "SCATTER_ND": _scatter,
}
