"""What the planner asks of a family's insides. Each back end answers in its `datapath` module."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from cascader.device.description import Npu
from cascader.device.job import Dataflow, WeightFormat
from cascader.integers import Ints
from cascader.operators.geometry import Shape, Window
from cascader.operators.npu import Filter, Kind, Operation, Ratio, Traversal, Upscale
from cascader.operators.reach import Reach

SUBKERNEL = 8  # a window runs in pieces of at most this height and width
DOT_PRODUCT = 8  # input channels that one MAC unit takes at a time


class Demand(NamedTuple):
    """What an operation asks of the inner memory. Many operations share one."""

    kind: Kind
    window: Window
    upscale: Upscale
    element_bytes: int
    input_depth: int | None  # channels loaded at a time; None when they are the block's own
    wide_accumulators: bool
    input_areas: int
    uses_table: bool
    slab_depth: int  # the most that `input_depth` can be
    broadcast: tuple[bool, bool, bool]  # the axes along which a second input is
    most_depth: int | None = None  # of a block whose channels are stored in another order
    resize_columns: Ratio | None = None

    def input_block(self, height: Any, width: Any) -> tuple[Any, Any]:
        """The rows and columns that blocks of this size load for one piece of the window."""
        window, factor = self.window, 1 if self.upscale is Upscale.NONE else 2
        odd_start = self.upscale is Upscale.NEAREST
        rows = Reach(0, window.stride_y, min(window.span_y, SUBKERNEL) + odd_start, 0, factor)
        columns = Reach(0, window.stride_x, min(window.span_x, SUBKERNEL) + odd_start, 0, factor)
        return rows.size_for(height), columns.size_for(width)


class ArrayUse(NamedTuple):
    """How an operation fills the MAC array."""

    slots: int  # products behind one output element, with those that only fill up a group
    channel_granule: int
    lays_rows_flat: bool = False  # a single row of even width fills a 2x2 micro-block as 1x4


class WeightOrder(Protocol):
    """All that decides a filter's bytes, but the block depth. Equal orders give equal bytes."""

    def depth_key(self, shape: tuple[int, ...], channels: int, block_depth: int) -> int:
        """One block depth for all those that give a slice of `channels` the same bytes."""

    def shares(self, channels: int) -> list[int]:
        """How many of them each stream of weights takes."""

    def encode(self, weights: NDArray[np.int16], block_depth: int) -> tuple[bytes, ...]: ...
    def scale_lengths(self, channels: int) -> list[int]: ...
    def encode_scales(self, filter: Filter, start: int, stop: int) -> list[bytes]: ...
    def in_one_stream(self) -> "WeightOrder": ...


class Datapath(Protocol):
    DEPTH_GRANULE: int  # of a block, beyond that of its micro-block

    def choose_traversal(
        self, npu: Npu, operation: Operation, ifm_depth: int, sparse: bool
    ) -> Traversal:
        """The order of weights that leaves fewer MAC units idle."""

    def input_slice(self, npu: Npu, element_bytes: int, dataflow: Dataflow) -> int:
        """The most channels that a sum over channels loads at a time."""

    def micro_blocks(self, npu: Npu, demand: Demand) -> tuple[Shape, ...]:
        """Those that can do this work."""

    def widest(self, npu: Npu, demand: Demand, micro: Shape, heights: Ints, depths: Ints) -> Ints:
        """The greatest legal width of a block, or 0, for a column of heights by a row of depths."""

    def kept_pixels(self, npu: Npu, demand: Demand, ifm_depth: int) -> int:
        """The most of a block's input that stay inside the NPU for the next block of channels."""

    def array_use(
        self, operation: Operation, pieces: list[int], depth: int, micro: Shape, sparse: bool
    ) -> ArrayUse:
        """From the taps in each piece of the window, for a traversal that takes them in groups."""

    def ordering(self, npu: Npu, operation: Operation, dataflow: Dataflow) -> WeightOrder: ...
    def other_formats(
        self, npu: Npu, filter: Filter, operation: Operation, standard: float
    ) -> tuple[WeightFormat, ...]:
        """Those that the filter can take besides the standard one, whose size is given."""


@cache
def datapath_of(npu: Npu) -> Datapath:
    """The back ends lie above the cycle model that asks them, so they are loaded by name."""
    datapath: Datapath = import_module(f"cascader.backends.{npu.traits.folder}.datapath")
    return datapath
