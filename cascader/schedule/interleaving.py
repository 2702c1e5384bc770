"""The stripes of a cascade, their order, and the rings and overlap that this order allows.

It starts at the cascade's last stage and grows towards its first, so one interleaving serves every
cascade that ends at the same place. Each stripe gets a *time*: that of the first step that needs
its rows. Running steps by time, and at equal times by stage, produces rows only on demand, through
forks and joins too. A ring then needs the most rows that ever lie between the newest row written
and the oldest row still to be read. For two 3x3 convolutions in stripes of 2:

    second   rows 0-2 at t=0 read rows 0-3     rows 2-4 at t=1 read rows 1-5
    first    rows 0-1, 1-3 by t=0              rows 3-5 at t=1: ring of 5 - 1 = 4 rows

An upward cascade is the same with every row numbered from the bottom.
"""

from copy import copy

import numpy as np

from cascader.device.memory import Layout, Memory
from cascader.integers import ceil_div, round_up
from cascader.operators.geometry import Shape
from cascader.operators.reach import Reaches
from cascader.schedule.cascade import Cascade, Tiling
from cascader.schedule.lanes import (
    Lane,
    Ranges,
    ReaderNeed,
    covering,
    oldest_row,
    on_demand,
    stripes_of,
)
from cascader.schedule.membership import Refill, admits, refill_of
from cascader.schedule.own_parts import striped_cycles
from cascader.schedule.problem import Access, Problem, Stage, Storage
from cascader.schedule.rings import Ring, RingBlock, Seam, seam_of

_ROW_TIME = 2**10 * 3**6 * 5**2  # of the last stage; divides by the strides of any real cascade


class Interleaving:
    def __init__(self, problem: Problem, last: int, tiling: Tiling) -> None:
        self.problem, self.last, self.tiling, self.upward = problem, last, tiling, tiling.upward
        self.first = last + 1
        self.lanes: dict[int, Lane] = {}
        self.rings: dict[Storage, Ring] = {}  # of the tensors that exist only in part
        self.wants_padding = False  # some ring would be smaller with `Tiling.unpadded`
        self.block = RingBlock()
        self.born_bytes = 0  # of SRAM for the whole tensors that the cascade creates
        self.demands: dict[Storage, list[ReaderNeed]] = {}
        self.outputs: list[Storage] = []  # those of them that fill from one end

    @staticmethod
    def of(problem: Problem, cascade: Cascade) -> "Interleaving | None":
        interleaving = Interleaving(problem, cascade.last, cascade.tiling)
        return interleaving if all(interleaving.extend() for _ in cascade.stages) else None

    @property
    def layouts(self) -> dict[Storage, Layout]:
        return {storage: ring.layout for storage, ring in self.rings.items()}

    @property
    def stripes(self) -> int:
        """Of all its stages, in one band or slice."""
        return sum(len(lane.time) for lane in self.lanes.values())

    def own_cycles(self, index: int) -> int:
        """Of a stage without a task, as its Part gives them for these stripes."""
        stage, lane = self.problem.stages[index], self.lanes[index]
        channels = stripes_of(stage.shape.depth, self.tiling.depth or stage.shape.depth, 0)
        return striped_cycles(stage.part, (lane.rows, lane.columns, channels))

    def extend(self) -> bool:
        """Take in the stage before the first, if it can be part of this cascade."""
        index = self.first - 1
        stage = self.problem.stages[index]
        if not admits(self.problem, index, self.last, self.tiling):
            return False
        write = stage.writes[0]
        demands = self.demands.get(write.storage, [])
        refill = refill_of(self.problem, index, self.last, self.tiling)
        self.wants_padding |= refill is Refill.IF_UNPADDED
        refills = refill is Refill.ALWAYS or (refill is Refill.IF_UNPADDED and self.tiling.unpadded)
        lane = self._lane(stage, demands, refills, self.tiling.rows_of(self.last - index))
        self.first, self.lanes[index] = index, lane
        if index == write.storage.first:
            self._create(write.storage, demands, refills)
        for access, reach in zip(stage.reads, stage.reaches, strict=True):
            if access.storage.memory is not Memory.FLASH:
                earlier = self.demands.get(access.storage, [])
                self.demands[access.storage] = [*earlier, self._demand(stage, lane, access, reach)]
        return True

    def extended(self) -> "Interleaving | None":
        """A copy that starts a stage sooner."""
        longer = copy(self)
        longer.lanes, longer.rings, longer.demands = (
            {**self.lanes},
            {**self.rings},
            {**self.demands},
        )
        longer.block, longer.outputs = self.block.copy(), [*self.outputs]
        return longer if longer.extend() else None

    def _lane(self, stage: Stage, demands: list[ReaderNeed], refills: bool, step: int) -> Lane:
        height, width, _ = stage.shape
        step = round_up(step, stage.quantum) or height
        if not self.lanes:
            rows = stripes_of(height, step, 0)
            band_width = round_up(ceil_div(width, self.tiling.bands), stage.quantum)
            return Lane(rows, stripes_of(width, band_width, 0), rows.start * _ROW_TIME, _ROW_TIME)
        columns = stripes_of(width, width, 0)
        if self.tiling.bands > 1:
            columns = covering([d.columns for d in demands if d.columns], width, stage.quantum)
        if refills:
            rows = covering([demand.rows for demand in demands], height, stage.quantum)
            return Lane(rows, columns, demands[0].time, demands[0].row_time)
        if not demands:
            return self._paced(height, step, columns)
        # Ending stripes where the nearest reader's windows end leaves no row waiting in the ring.
        aligned = stage.quantum > 1 or stage.task is None
        phase = 0 if aligned or step >= height else int(demands[-1].rows.stop[0]) % step
        rows = stripes_of(height, step, phase)
        row_time = min(demand.row_time for demand in demands)
        return Lane(rows, columns, on_demand(rows.start, demands, row_time, step), row_time)

    def _paced(self, height: int, step: int, columns: Ranges) -> Lane:
        """A stage that nothing in the cascade waits for keeps pace with the last one."""
        row_time = max(self.problem.stages[self.last].shape.height * _ROW_TIME // height, 1)
        rows = stripes_of(height, step, 0)
        return Lane(rows, columns, rows.start * row_time, row_time)

    def _demand(self, stage: Stage, lane: Lane, access: Access, reach: Reaches) -> ReaderNeed:
        rows, columns, _ = reach
        if self.upward:
            rows = rows.mirrored(stage.shape.height)
        low, high = rows.needed(*lane.rows)
        if access.split > 1:
            low, high = low // access.split, ceil_div(high, access.split)
        if top := self.top(access):
            low, high = low + top, high + top
        across = None
        if self.tiling.bands > 1:
            left, right = columns.needed(*lane.columns)
            x = access.origin.width if access.origin else 0
            across = Ranges(left + x, right + x)
        row_time = max(lane.row_time * rows.upscale * access.split // max(rows.stride, 1), 1)
        halo = max(rows.span - rows.stride, 0)
        needs = Ranges(low, high), across, lane.time, row_time
        return ReaderNeed(self.first, *needs, access, halo)

    def top(self, access: Access) -> int:
        """The storage's row at which a region starts, in the direction of the cascade."""
        if access.origin is None or access.split > 1:
            return 0
        if self.upward:
            return access.storage.shape.height - access.region.shape.height - access.origin.height
        return access.origin.height

    def _create(self, storage: Storage, demands: list[ReaderNeed], refilled: bool) -> None:
        interior = storage.last <= self.last and storage.private and storage.stripable
        ring = self._ring(storage, demands, refilled) if interior and demands else None
        if ring and ring.size < storage.size:
            self.rings[storage] = ring
            self.block.add(storage, ring)
            return
        self.born_bytes += storage.sram_bytes
        writers = (self.problem.stages[index] for index in storage.writers if index <= self.last)
        if storage.sram_bytes and all(stage.writes[0].origin is not None for stage in writers):
            self.outputs.append(storage)

    def _ring(self, storage: Storage, demands: list[ReaderNeed], refilled: bool) -> Ring | None:
        seamless = refilled or not self.tiling.height
        seam = Seam(storage.layout) if seamless else seam_of(self.problem, storage)
        if seam is None:
            return None
        # What a Part off the NPU leaves in its ring, it may count on finding there.
        on_npu = all(self.problem.stages[index].task for index in storage.writers)
        height, transient = 0, on_npu and (seamless or not any(each.halo for each in demands))
        for index in storage.writers:
            rows, columns, time, _ = self.lanes[index]
            oldest = rows.start if refilled else np.minimum(rows.start, oldest_row(demands, time))
            height = max(height, int((rows.stop - oldest).max()))
            if transient and not seamless:
                transient = bool((oldest_row(demands, time, self.last + 1) >= rows.stop).all())
        whole_height, width, depth = storage.shape
        if self.tiling.bands > 1:
            width = int((columns.stop - columns.start).max())
        shape = Shape(round_up(height, seam.pitch), width, min(self.tiling.depth or depth, depth))
        # With the seam where a stripe ends, stripes that divide the ring never span it.
        edge = whole_height - int(rows.stop[0]) if self.upward else int(rows.stop[0])
        phase = (edge - (edge - seam.origin) % seam.pitch) % shape.height
        size = storage.bytes_of(shape, seam.layout)
        return Ring(shape, seam.layout, size, phase, refilled, transient)
