"""A graph as scheduling sees it: stages in a fixed order, and the storage that they touch."""

import math
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from cascader.backends import proven
from cascader.backends.combinations import Role
from cascader.device.description import Device
from cascader.device.job import Job
from cascader.device.memory import ALIGNMENT, BRICK, Layout, Memory
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.maps import axes_of
from cascader.graph.part import EthosuPart, NpuTask, Part, is_resource
from cascader.graph.reaching import reaches_of
from cascader.graph.tensor import Region, Tensor
from cascader.integers import round_up
from cascader.operators.geometry import POINT, Shape
from cascader.operators.npu import Kind, Upscale
from cascader.operators.reach import Reach, Reaches
from cascader.options import SearchOptions
from cascader.schedule import own_parts
from cascader.schedule.fits import Fit, fit_by_rows, shape_around

OUTPUT = -1  # in place of the position of a read


@dataclass(frozen=True, eq=False)
class Storage:
    """A tensor that owns memory. It is alive from stage `first` to stage `last`, inclusive."""

    tensor: Tensor
    shape: Shape  # the view in which it is striped
    memory: Memory  # of the whole tensor; a ring is always in SRAM
    layout: Layout
    first: int  # -1 if it has contents before the first stage
    last: int  # the number of stages if it must outlast them
    writers: tuple[int, ...]
    movable: bool  # the search chose its memory; otherwise the runtime or the user did
    private: bool  # only Parts that can run in stripes use it, so it need never exist whole
    stripable: bool  # every access fits `shape`, and every writer has all its rows
    boxed: bool  # every access is a box of `shape`, so it has columns and channels to cut too
    brickable: bool  # every access would work in NHCWB16

    @cached_property
    def size(self) -> int:
        height, width, depth = self.shape
        depth = round_up(depth, BRICK) if self.layout is Layout.NHCWB16 else depth
        return round_up(height * width * depth * self.tensor.element_bytes, ALIGNMENT)

    @property
    def sram_bytes(self) -> int:
        return self.size if self.memory is Memory.SRAM else 0


_Place = tuple[Region, Shape | None, int, bool, int]  # an access, less its storage


class Access(NamedTuple):
    storage: Storage
    region: Region
    origin: Shape | None  # this and the last two are its `Fit` in `storage.shape`, if it has one
    element_bytes: int
    is_box: bool
    split: int


@dataclass(frozen=True, eq=False)
class Stage:
    """A Part that does work. An NPU operation has a task, and writes one region."""

    part: Part
    task: NpuTask | None
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    reaches: tuple[Reaches, ...]  # one per read, from the Part's propagators
    divisible: bool = True  # in rows and columns, as far as its windows allow

    @cached_property
    def windows(self) -> tuple[Reaches, ...]:
        """The same to the half row, which a step's padding needs where the input is upscaled."""
        return self.task.reaches if self.task else self.reaches

    @cached_property
    def shape(self) -> Shape:
        return self.writes[0].region.shape

    @cached_property
    def constant(self) -> Storage | None:
        """An operand in flash that may be copied to SRAM first, as weights may."""
        if self.task is None or self.task.filter is not None:
            return None
        return next((r.storage for r in self.reads if r.storage.memory is Memory.FLASH), None)

    @cached_property
    def quantum(self) -> int:
        """Steps start at multiples of this many rows and columns."""
        upscales = [axis.upscale for reach in self.reaches for axis in reach[:2]]
        if self.task is None:
            rows, _, _ = axes_of(self.part.output_tensors[0].shape, self.shape)
            upscales.append(1 if rows is None else self.part.get_stripe_align_hint()[rows])
        return math.lcm(*upscales)

    @cached_property
    def cycles(self) -> int:
        """Of a Part without a task, when it runs whole."""
        return own_parts.whole_cycles(self.part)

    def job(self, device: Device) -> Job:
        """Its task, with its weights in SRAM and each tensor in its own memory."""
        assert self.task is not None
        homes = [
            (Memory.SRAM if s is self.constant else s.memory, s.layout)
            for s in (access.storage for access in (*self.reads, *self.writes))
        ]
        return self.task.job(device, homes, Memory.SRAM)


class Arrangement(NamedTuple):
    """The choices that are settled for the whole graph before cascades are looked for."""

    order: tuple[Part, ...]  # without inline Parts
    padded_bricks: frozenset[Tensor] = frozenset()  # in NHCWB16 although that takes more memory
    spill_bytes: int = 0  # with dedicated SRAM, whole tensors above this size are kept in DRAM
    bricks: bool = True  # if not, every whole tensor is in NHWC


class _Usage(NamedTuple):
    """What is so of a tensor in any arrangement."""

    uses: list["Use"]
    shape: Shape
    on_cpu: bool
    has_stripes: bool  # every Part that uses it can run in stripes
    stripable: bool
    boxed: bool
    takes_bricks: bool


class Problem:
    def __init__(
        self, graph: CascaderGraph, device: Device, options: SearchOptions, arrangement: Arrangement
    ) -> None:
        self.graph, self.device, self.options = graph, device, options
        self._inputs = {t.root for t in graph.input_tensors if not t.is_constant}
        self._outputs = {tensor.root for tensor in graph.output_tensors}
        uses: dict[Tensor, list[Use]] = defaultdict(list)
        for tensor in (*graph.input_tensors, *graph.output_tensors):
            if tensor.root in self._inputs or tensor.root in self._outputs:
                uses[tensor.root] = []
        for part in arrangement.order:
            for use in uses_of(part):
                uses[use.region.tensor].append(use)
        # These are shared with the problems that `but` makes.
        self._usages = {tensor: self._usage(tensor, its) for tensor, its in uses.items()}
        self._outlines = cache(self._outline)
        self._arranged = {arrangement: self}
        self._arrange(arrangement)

    def _arrange(self, arrangement: Arrangement) -> None:
        self.arrangement = arrangement
        self._index = {part: index for index, part in enumerate(arrangement.order)}
        self._on_cpu = [i for part, i in self._index.items() if not isinstance(part, EthosuPart)]
        self.storages = {tensor: self._storage(tensor, its) for tensor, its in self._usages.items()}
        # The SRAM held by whole tensors just before each stage, and after the last.
        self.cut_bytes = self.bytes_across([s for s in self.storages.values() if s.sram_bytes])

    @cached_property
    def stages(self) -> tuple[Stage, ...]:
        return tuple(map(self._stage, self.arrangement.order))

    @cached_property
    def fixed_cpu_cycles(self) -> int:
        """Of the Parts that take the same time in every schedule."""
        return sum(s.cycles for s in self.stages if s.part.target == "cpu" and not s.divisible)

    def but(self, **changes: Any) -> "Problem":
        """The same graph with some fields of the arrangement changed. Equal ones are one object."""
        arrangement = self.arrangement._replace(**changes)
        if arrangement not in self._arranged:
            problem = self._arranged[arrangement] = copy(self)
            vars(problem).pop("stages", None)
            problem._arrange(arrangement)
        return self._arranged[arrangement]

    def whole_sram_bytes(self, index: int) -> int:
        """SRAM for a stage that runs on its own, with nothing overlapped."""
        born = {w.storage for w in self.stages[index].writes if w.storage.first == index}
        return self.cut_bytes[index] + sum(storage.sram_bytes for storage in born)

    def bytes_across(self, storages: Sequence[Storage]) -> list[int]:
        """The size of those of `storages` that are alive across each cut."""
        changes = [0] * (len(self._index) + 3)
        for storage in storages:
            changes[storage.first + 1] += storage.size
            changes[storage.last + 1] -= storage.size
        return list(accumulate(changes))[: len(self._index) + 1]

    def _usage(self, tensor: Tensor, uses: list["Use"]) -> _Usage:
        shape = _natural_shape(tensor, uses)
        fits = [use.fit_in(shape) for use in uses]
        on_cpu = [use.part for use in uses if not isinstance(use.part, EthosuPart)]
        in_bricks = all(fit and fit.is_box and fit.origin.depth % BRICK == 0 for fit in fits)
        has_all_rows = all(use.region.shape.height == shape.height for use in uses if use.writes)
        is_inner = not (on_cpu or tensor.is_constant or tensor.is_variable)
        return _Usage(
            *(uses, shape, bool(on_cpu), all(map(self._has_stripes, on_cpu))),
            stripable=None not in fits and has_all_rows and not tensor.is_variable,
            boxed=all(fit and fit.is_box for fit in fits),
            takes_bricks=is_inner and in_bricks and all(map(self._takes_bricks, uses)),
        )

    def _storage(self, tensor: Tensor, usage: _Usage) -> Storage:
        uses, shape, on_cpu, has_stripes, stripable, boxed, takes_bricks = usage
        writers = tuple(sorted([self._index[use.part] for use in uses if use.operand == OUTPUT]))
        readers = [self._index[use.part] for use in uses if use.operand != OUTPUT]
        first, last = self._lifetime(tensor, writers, readers)
        public = tensor in self._inputs or tensor in self._outputs
        if self.options.packs_operands:  # the runtime then holds all that one call leaves
            public |= on_cpu or self._outlasts_a_call(first, last)
        inner = not (public or tensor.is_variable or tensor.is_constant)
        movable, private = inner and not on_cpu, inner and has_stripes
        brickable = movable and takes_bricks
        memory = self._memory(tensor, public, movable and not self._outlasts_a_call(first, last))
        layout = Layout.NHCWB16 if brickable and self._gains_bricks(tensor, shape) else Layout.NHWC
        traits = movable, private, stripable, boxed, brickable
        return Storage(tensor, shape, memory, layout, first, last, writers, *traits)

    def _lifetime(
        self, tensor: Tensor, writers: Sequence[int], readers: Sequence[int]
    ) -> tuple[int, int]:
        is_input = tensor in self._inputs
        first = -1 if is_input or tensor.is_variable else min(writers, default=-1)
        kept = tensor in self._outputs or tensor.is_variable
        if kept or (is_input and self.options.keep_inputs):
            return first, len(self.arrangement.order)
        return first, max([*writers, *readers], default=-is_input)

    def _memory(self, tensor: Tensor, public: bool, movable: bool) -> Memory:
        if tensor.is_constant:
            return Memory.FLASH
        if tensor.is_streamed:
            return Memory.STREAM
        if (public and self.options.separate_io_regions) or is_resource(tensor):
            return Memory.IO
        if movable and tensor.size <= self.arrangement.spill_bytes:
            return Memory.SRAM
        return self.device.arena

    def _outlasts_a_call(self, first: int, last: int) -> bool:
        """Between two calls of the driver, other models may use the dedicated SRAM."""
        return bisect_right(self._on_cpu, first) < bisect_left(self._on_cpu, last)

    def _has_stripes(self, part: Part) -> bool:
        """For the same reason, a cascade that may use dedicated SRAM stays on the NPU."""
        return own_parts.has_stripes(part) and not self.device.dedicated_sram

    def _gains_bricks(self, tensor: Tensor, shape: Shape) -> bool:
        """Bricks give longer bursts, so they are used wherever they cost nothing."""
        if shape.width == 1:  # the two layouts are then the same but for padding
            return False
        free = shape.depth % BRICK == 0 or tensor in self.arrangement.padded_bricks
        return free and self.arrangement.bricks

    def _takes_bricks(self, use: "Use") -> bool:
        assert isinstance(use.part, EthosuPart)
        npu, operation = self.device.npu, use.part.task.operation_on(use.operand)
        # A sum over depth reads bricks wrongly on two cores, or when its input has 32 bits.
        summed = operation.kind is Kind.REDUCE_SUM and not use.writes
        if summed and (npu.cores > 1 or use.region.tensor.dtype == "int32"):
            return False
        return self.options.allow_unproven or proven.admits(
            npu, operation, role_of(use.operand), Layout.NHCWB16, False
        )

    def _stage(self, part: Part) -> Stage:
        places, reaches, divisible = self._outlines(part)
        accesses = [Access(self.storages[place[0].tensor], *place) for place in places]
        task = part.task if isinstance(part, EthosuPart) else None
        reads = len(task.reads if task else part.inputs)
        return Stage(part, task, (*accesses[:reads],), (*accesses[reads:],), reaches, divisible)

    def _outline(self, part: Part) -> tuple[list["_Place"], tuple[Reaches, ...], bool]:
        """What is so of its stage in any arrangement: its accesses, reaches and divisibility."""
        places: list[_Place] = []
        for use in uses_of(part):
            fit = use.fit_in(self._usages[use.region.tensor].shape)
            origin, is_box, split = fit or (None, False, 1)
            places.append((use.region, origin, use.element_bytes, is_box, split))
        if not isinstance(part, EthosuPart):
            divisible = self._has_stripes(part)
            return places, self._own_reaches(part) if divisible else (), divisible
        task, npu = part.task, self.device.npu
        shapes = [read.shape for read in task.reads]
        reaches = reaches_of(part.on_maps(self.device), shapes, task.write.shape)
        divisible = self.options.allow_unproven or proven.admits_stripes(npu, task.operation)
        if task.operation.resampling:  # at most ratios its phase differs from stripe to stripe
            divisible &= all(axis.stride for axis in reaches[0])
        return places, reaches, divisible

    def may_wrap(self, stage: Stage, operand: int, layout: Layout) -> bool:
        """Whether one step may take this operand from both sides of a ring's seam."""
        if stage.task is None or self.options.allow_unproven:
            return True
        npu = self.device.npu
        if stage.task.chain and not proven.admits_tiled_chains(npu):
            return False
        return proven.admits(npu, stage.task.operation_on(operand), role_of(operand), layout, True)

    def _own_reaches(self, part: Part) -> tuple[Reaches, ...]:
        """Slices of channels pass straight through a cascade, or else take all the channels."""
        *reads, written = (use.region.shape for use in uses_of(part))
        return tuple(
            each
            if each.channels == Reach(depth)
            else each._replace(channels=Reach(depth, 0, depth))
            for each, (_, _, depth) in zip(reaches_of(part, reads, written), reads, strict=True)
        )


class Use(NamedTuple):
    """A Part's read or write of a region."""

    part: Part
    region: Region
    operand: int  # its position among the reads, or OUTPUT
    element_bytes: int  # as the Part sees them, which is how the region counts

    @property
    def writes(self) -> bool:
        return self.operand == OUTPUT

    def fit_in(self, shape: Shape) -> Fit | None:
        if self.element_bytes != self.region.tensor.element_bytes:
            return None
        if origin := origin_of(self.region, shape):
            return Fit(origin, is_box=True)
        if not isinstance(self.part, EthosuPart):
            return None
        operation = self.part.task.operation
        is_pointwise = operation.window == POINT and operation.upscale is Upscale.NONE
        return fit_by_rows(self.region, shape, may_split=is_pointwise and not self.writes)


def uses_of(part: Part) -> Iterator[Use]:
    """What a Part reads, and then what it writes."""
    if isinstance(part, EthosuPart):
        *read_sizes, write_size = part.task.element_bytes
        for operand, (region, size) in enumerate(zip(part.task.reads, read_sizes, strict=True)):
            yield Use(part, region, operand, size)
        yield Use(part, part.task.write, OUTPUT, write_size)
        return
    for operand, tensor in (*enumerate(part.inputs), *((OUTPUT, t) for t in part.output_tensors)):
        shape = own_parts.map_of(tensor.root) if part.may_be_striped else None
        yield Use(part, Region.whole(tensor.root, shape), operand, tensor.element_bytes)


def role_of(operand: int) -> Role:
    return "ofm" if operand == OUTPUT else "ifm2" if operand else "ifm"


def origin_of(region: Region, shape: Shape) -> Shape | None:
    """Where `region` lies in its tensor seen as `shape`, if it is a box of that."""
    if not shape.elements or region.stride_c != 1:
        return None
    height, width, depth = region.shape
    y, in_row = divmod(region.offset, shape.width * shape.depth)
    x, c = divmod(in_row, shape.depth)
    aligned = (height == 1 or region.stride_y == shape.width * shape.depth) and (
        width == 1 or region.stride_x == shape.depth
    )
    inside = y + height <= shape.height and x + width <= shape.width and c + depth <= shape.depth
    return Shape(y, x, c) if aligned and inside else None


def is_whole(region: Region) -> bool:
    covers = region.shape.elements * region.tensor.element_bytes == region.tensor.size
    return covers and origin_of(region, region.shape) is not None


def _natural_shape(tensor: Tensor, uses: list[Use]) -> Shape:
    """The view that most accesses fit, then of which most are boxes, then with most rows."""
    whole = [use.region.shape for use in uses if is_whole(use.region)]
    shapes = list(dict.fromkeys([*whole, Region.whole(tensor).shape]))

    def merit(shape: Shape) -> tuple[int, int, int]:
        fits = list(filter(None, (use.fit_in(shape) for use in uses)))
        return len(fits), sum(fit.is_box for fit in fits), shape.height

    merits = {shape: merit(shape) for shape in shapes}
    if max(merits.values())[0] < len(uses):
        suggested = dict.fromkeys(filter(None, (shape_around(use.region) for use in uses)))
        merits |= {shape: merit(shape) for shape in suggested if shape not in merits}
    return max(merits, key=merits.__getitem__)
