"""Removes the copies of structural layers by making one tensor a view of another.

A slice's result becomes a view of its source. A piece of a concatenation, together with every
tensor that already shares its memory, moves into the result, so that its producer writes there.
Either happens only if every NPU access to the tensor can still be stated with admitted strides;
otherwise the copy stays. Tensors that the runtime or the CPU addresses are never views.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cascader.device.families import Capability
from cascader.graph.layer import Layer
from cascader.graph.lookup import LookupPart
from cascader.graph.part import CpuPart, EthosuPart, InlinePart, NpuTask, Part
from cascader.graph.tensor import Region, Tensor, View
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.arranging import arranged
from cascader.legalize.building.constraints import npu_dtype
from cascader.legalize.building.moves import Move, moves_of
from cascader.legalize.building.strided import Strided, row_major
from cascader.operators.layers import Concatenate, Reshape, Structural
from cascader.operators.npu import Operation


class LegalLayer(NamedTuple):
    layer: Layer
    parts: list[Part]


def share_memory(
    legal: Sequence[LegalLayer],
    boundary: Iterable[Tensor],
    admission: Admission,
    apart: Collection[Tensor],
) -> list[Part]:
    """All the Parts in order, with an InlinePart in place of the copies that a layer has lost.

    The tensors in `apart` are copied into a concatenation, even where they could be made there.
    """
    memory = _SharedRoots([part for _, parts in legal for part in parts], boundary, admission)
    inline: dict[Layer, InlinePart] = {}
    structural = [item for item in legal if isinstance(item.layer.operator, Structural)]
    # Reshapes go first: they suit every access, and so never need to stay as copies.
    structural.sort(key=lambda item: not isinstance(item.layer.operator, Reshape))
    for layer, parts in structural:
        copies = _copies(parts)
        moves = moves_of(layer) or []
        if isinstance(layer.operator, Concatenate):
            moves = [move for move in moves if move.source.tensor not in apart]
        shared = [move for move in moves if memory.share(move, copies)]
        if shared:
            inline[layer] = _inline_part(layer, shared)
    result: list[Part] = []
    for layer, parts in legal:
        result += [part for part in parts if part not in memory.dropped]
        result += [inline[layer]] if layer in inline else []
    return result


_Copies = dict[tuple[Tensor, Tensor], list[EthosuPart]]


def _copies(parts: list[Part]) -> _Copies:
    """A layer's NPU Parts, by source and destination."""
    copies: _Copies = defaultdict(list)
    for part in parts:
        if isinstance(part, EthosuPart):
            copies[part.inputs[0], part.output_tensors[0]].append(part)
    return copies


def _inline_part(layer: Layer, moves: list[Move]) -> InlinePart:
    part = InlinePart(layer.subgraph, name=layer.name, op=layer.op)
    sources = dict.fromkeys(move.source.tensor for move in moves)
    part.connect(list(sources), list(dict.fromkeys(move.destination.tensor for move in moves)))
    return part


class _SharedRoots:
    """Which tensors share memory so far, and which NPU Parts touch each root."""

    def __init__(self, parts: list[Part], boundary: Iterable[Tensor], admission: Admission) -> None:
        self._admission = admission
        self.dropped: set[Part] = set()
        self._pinned = set(boundary)
        self._views: dict[Tensor, list[Tensor]] = defaultdict(list)
        self._users: dict[Tensor, dict[EthosuPart, None]] = defaultdict(dict)
        for part in parts:
            if isinstance(part, CpuPart | LookupPart):
                self._pinned.update(part.inputs, part.output_tensors)
            elif isinstance(part, EthosuPart):
                for region in (*part.task.reads, part.task.write):
                    self._users[region.tensor][part] = None
                if part.task.operation.ofm_dtype != npu_dtype(part.task.write.tensor):
                    # Its Region counts elements of another size.
                    self._pinned.add(part.task.write.tensor)

    def share(self, move: Move, copies: _Copies) -> bool:
        """Make `move` needless, if a view can, and drop the copies that then do nothing."""
        source, destination, is_verbatim = move
        own = copies.get((source.tensor, destination.tensor))
        if not (own and is_verbatim):
            return False
        # A variable changes under its views, and constants live in another memory.
        if any(s.tensor.is_variable or s.tensor.is_constant for s in move[:2]):
            return False
        choices = [(destination, source), (source, destination)]
        if self._admission.can(Capability.REARRANGING):  # a producer may store it transposed
            order = sorted(range(len(source.shape)), key=lambda axis: -source.strides[axis])
            choices.append((source.permuted(order), destination.permuted(order)))
        if not any(self._relocate(*choice) for choice in choices):
            return False
        for part in [part for part in own if _stands_still(part.task)]:
            own.remove(part)
            self._drop(part)
        return True

    def _drop(self, part: EthosuPart) -> None:
        self.dropped.add(part)
        del self._users[part.task.write.tensor][part]
        part.inputs[0].consumers.remove(part)
        part.output_tensors[0].producers.remove(part)

    def _can_run(self, task: NpuTask | None) -> bool:
        """A copy that stands still is about to be dropped, so its strides do not matter."""
        if task is None:
            return False
        reads_channels = all(read.stride_c == 1 for read in task.reads)
        return _stands_still(task) or (reads_channels and self._admission.objection(task) is None)

    def _relocate(self, guest: Strided, place: Strided) -> bool:
        """Move the root behind `guest` to `place`, if `guest` is all of it and nothing objects."""
        root, host = guest.tensor.root, place.tensor.root
        if root in self._pinned or root is host or not _is_whole(guest) or _repeats(place):
            return False
        target = _composed(place, _placement(place.tensor))
        if target is None:
            return False
        tensors = [root, *self._views[root]]
        views = [_composed(_placement(tensor), target) for tensor in tensors]
        tasks = {
            part: _rebased(part.task, root, target, self._admission) for part in self._users[root]
        }
        if None in views or not all(map(self._can_run, tasks.values())):
            return False
        for tensor, view in zip(tensors, filter(None, views), strict=True):
            tensor.view = View(host, view.offset, view.strides)
        for part, task in tasks.items():
            part.task = task or part.task
        self._views[host] += tensors
        self._users[host] |= self._users.pop(root)
        return True


def _stands_still(task: NpuTask) -> bool:
    read, write = task.reads[0], task.write
    same_start = read.tensor is write.tensor and read.offset == write.offset
    return same_start and _axes(_selection(read)) == _axes(_selection(write))


def _is_whole(selection: Strided) -> bool:
    """Whether `selection` is every element of its tensor's root, in order."""
    everything = _axes(_placement(selection.tensor.root))
    return _axes(selection) == everything == _axes(_placement(selection.tensor))


def _placement(tensor: Tensor) -> Strided:
    """Where the elements of `tensor` lie in its root."""
    view = tensor.view or View(tensor, 0, row_major(tensor.shape))
    return Strided(view.base, tuple(tensor.shape), view.offset, view.strides)


def _repeats(selection: Strided) -> bool:
    return any(stride == 0 for _, stride in _axes(selection))


def _axes(selection: Strided) -> list[tuple[int, int]]:
    """Extents and strides, without axes of one element and with adjoining axes merged."""
    axes: list[tuple[int, int]] = []
    for extent, stride in zip(selection.shape, selection.strides, strict=True):
        if axes and axes[-1][1] == extent * stride:
            axes[-1] = (axes[-1][0] * extent, stride)
        elif extent > 1:
            axes.append((extent, stride))
    return axes


def _composed(access: Strided, target: Strided) -> Strided | None:
    """Where `access` falls once the row-major elements that it counts are those of `target`.

    Offset and strides are written as digits, one for each axis of `target`. The result is strided
    if no sum of them ever carries from one digit into the next.
    """
    if min(access.strides, default=0) < 0:
        return None
    axes = _axes(target)
    units = row_major([extent for extent, _ in axes])
    offset, strides = target.offset, [0] * len(access.shape)
    for (extent, stride), unit in zip(axes, units, strict=True):
        start = access.offset // unit % extent
        digits = [step // unit % extent for step in access.strides]
        if start + sum((n - 1) * d for n, d in zip(access.shape, digits, strict=True)) >= extent:
            return None
        offset += start * stride
        strides = [total + digit * stride for total, digit in zip(strides, digits, strict=True)]
    return Strided(target.tensor.root, access.shape, offset, tuple(strides))


def _selection(region: Region) -> Strided:
    return Strided(region.tensor, tuple(region.shape), region.offset, region.strides)


def _rebased(task: NpuTask, root: Tensor, target: Strided, admission: Admission) -> NpuTask | None:
    contiguous = all(stride == 1 for _, stride in _axes(target))
    operation: Operation | None = task.operation
    regions = []
    for region in (*task.reads, task.write):
        if region.tensor is not root:
            regions.append(region)
        elif contiguous:  # which keeps the strides of one-element axes as the rule chose them
            regions.append(
                replace(region, tensor=target.tensor, offset=target.offset + region.offset)
            )
        elif not (moved := _composed(_selection(region), target)):
            return None
        elif len(regions) == len(task.reads) and admission.can(Capability.REARRANGING):
            operation = arranged(task.operation, moved)
            regions.append(moved.region)
        elif moved.channels_adjacent or admission.can(Capability.REARRANGING):
            regions.append(moved.region)
        else:
            return None
    *reads, write = regions
    if operation is None:
        return None
    return replace(task, operation=operation, reads=tuple(reads), write=write)
