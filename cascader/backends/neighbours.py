"""What holds between a kernel and the one before it, at their addresses."""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from cascader.backends.allowance import Distances, allowance, is_broadcast, is_reshaped
from cascader.backends.block_dependency import block_dependency
from cascader.backends.combinations import phrase
from cascader.backends.footprints import Interval, whole
from cascader.backends.regions import tile_registers
from cascader.device.description import Npu
from cascader.device.memory import Memory
from cascader.program.steps import TABLE_BUFFER, Buffer, CpuStep, FeatureMap, NpuStep, Span, Step

_EARLY, _BEYOND = "early start on the result before", "with a block dependency above Vela's"
MERELY_EARLIER = phrase(_EARLY, _BEYOND)  # on a result that is read just as it was written

_SPACE_BYTES = 1 << 44  # memories are laid this far apart, so that one number is an address
_ORIGINS = {memory: (index + 1) * _SPACE_BYTES for index, memory in enumerate(Memory)}


class PlacedMap(NamedTuple):
    """A feature map at its address."""

    form: tuple[Any, ...]  # equal for maps that differ only by a move
    corner: int
    start: int  # of everything that it touches
    stop: int
    tiles: tuple[Interval, ...]


class Pairing(NamedTuple):
    """The limits on a kernel's block dependency, and how it takes the result before it."""

    safe: int  # by what its jobs read
    allowed: int  # by Vela's rules
    traits: tuple[str, ...] | None  # None if the two have nothing to do with each other


@lru_cache(maxsize=1 << 15)
def _memo(key: tuple[Any, ...]) -> list[Any]:
    """Room for one result. The programs of a frontier have most of their steps' forms in common."""
    return []


def kernel_pairs(steps: Iterable[Step]) -> Iterator[tuple[int, NpuStep, NpuStep]]:
    """Each kernel's position, the kernel before it in the same stream, and itself."""
    before = None
    for position, step in enumerate(steps):
        if isinstance(step, NpuStep):
            if before:
                yield position, before, step
            before = step
        if isinstance(step, CpuStep) or step.jump:
            before = None


class AddressSpace:
    """All the memories of one program."""

    def __init__(self, npu: Npu, buffers: Sequence[Buffer]) -> None:
        self._npu = npu
        self._bases = {b.id: _ORIGINS[b.memory] + b.offset for b in buffers}
        self._bases[TABLE_BUFFER] = 0
        self._placed: dict[FeatureMap, PlacedMap] = {}
        self._strangers = Pairing(npu.max_block_dependency, npu.max_block_dependency, None)

    def interval(self, span: Span) -> Interval:
        start = self._bases[span.buffer] + span.offset
        return start, start + span.length

    def place(self, feature_map: FeatureMap) -> PlacedMap:
        placed = self._placed.get(feature_map)
        if placed is None:
            placed = self._placed[feature_map] = self._move(feature_map)
        return placed

    def pairing(self, before: NpuStep, step: NpuStep) -> Pairing:
        if before.operation.rearranges:
            return Pairing(0, 0, ("rearranged",))
        written, inputs = self.place(before.ofm), step.inputs
        overlaps = [
            (operand, read.form, read.corner - written.corner)
            for operand, read in enumerate(map(self.place, inputs))
            if read.start < written.stop and written.start < read.stop
        ]
        if not overlaps:
            return self._strangers
        key = (
            *(written.form, before.block, *overlaps, step.operation, step.ifm.shape.depth),
            *(step.ofm.shape, step.block, step.padding, step.dataflow, not step.ifm2, self._npu),
        )
        known = _memo(key)
        if not known:
            origin = self._bases[before.ofm.buffer]
            distances = {n: self._bases[inputs[n].buffer] - origin for n, _, _ in overlaps}
            known.append(_pairing(self._npu, before, step, distances))
        found: Pairing = known[0]
        return found

    def combination(self, before: NpuStep, step: NpuStep) -> str | None:
        """The pair in the words of the proven set. One that waits for all needs no proof."""
        if not step.block_dependency or (found := self.pairing(before, step)).traits is None:
            return None
        is_beyond = step.block_dependency > found.allowed
        return phrase(_EARLY, *found.traits, is_beyond and _BEYOND)

    def _move(self, feature_map: FeatureMap) -> PlacedMap:
        """Stripes walk through memory, but take few forms: measure each once, from its corner."""
        first = feature_map.tiles.offsets[0]
        key = (
            feature_map.shape,
            feature_map.layout,
            tile_registers(feature_map, -first),
            (feature_map.stride_y, feature_map.stride_x, feature_map.stride_c),
        )
        known = _memo(key)
        if not known:
            tiles = tuple((start - first, stop - first) for start, stop, _ in whole(feature_map))
            low = min((start for start, _ in tiles), default=0)
            high = max((stop for _, stop in tiles), default=0)
            known.append(PlacedMap(key, 0, low, high, tiles))
        form: PlacedMap = known[0]
        corner = self._bases[feature_map.buffer] + first
        tiles = tuple([(corner + start, corner + stop) for start, stop in form.tiles])
        return PlacedMap(form.form, corner, corner + form.start, corner + form.stop, tiles)


def _pairing(npu: Npu, before: NpuStep, step: NpuStep, distances: Distances) -> Pairing:
    traits = {
        "broadcast": any(is_broadcast(step, operand) for operand in distances),
        "reshaped": any(is_reshaped(before.ofm, step.inputs[n]) for n in distances),
    }
    return Pairing(
        min(block_dependency(npu, before, step, *each) for each in distances.items()),
        allowance(npu, before, step, distances),
        tuple(name for name, holds in traits.items() if holds),
    )
