"""The program: what the hardware runs, and where.

A step is timed, replayed and emitted from its own fields alone. Steps address memory through
buffer ids, so a moved buffer moves its accesses. A program decoded from a command stream has one
buffer per memory, and no Parts or tensors.
"""

from enum import StrEnum, auto
from typing import NamedTuple

from msgspec import Struct

from cascader.device.job import Dataflow
from cascader.device.memory import Layout, Memory
from cascader.operators.geometry import NO_PADDING, Padding, Shape
from cascader.operators.npu import Operation, StoredOrder, Traversal

TABLE_BUFFER = -1  # stands for the lookup table memory inside the NPU
COMMANDS_BUFFER = -2  # stands for the command streams in flash
TABLE_BYTES = 2048
TABLE_SLOT_BYTES = 256


class Record(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """An immutable part of the plan file."""


class Holding(StrEnum):
    """How much of its tensor a buffer holds."""

    WHOLE = auto()
    ROLLING = auto()  # a ring of rows
    RECOMPUTE = auto()  # one tile; what neighbouring tiles share is computed again


class Encoding(Record, frozen=True):
    """A buffer holds these output channels of a Part's filter, encoded for one block depth."""

    part: int
    channel_start: int
    channel_stop: int
    block_depth: int
    traversal: Traversal
    micro_block: Shape | None = None
    sparse: bool = False
    fast_weights: bool = False

    @property
    def dataflow(self) -> Dataflow:
        return Dataflow(self.traversal, self.micro_block, self.sparse, self.fast_weights)


class Buffer(Record, frozen=True):
    id: int  # its index among the program's buffers
    tensor: int | None
    memory: Memory
    offset: int
    size: int
    mode: Holding
    layout: Layout
    shape: Shape | None = None  # of the elements that it holds at one time, for a feature map
    encoding: Encoding | None = None  # set on the home of encoded weights, not on their copies
    copy_of: int | None = None  # a resident copy of this buffer, made before the first inference


class Span(NamedTuple):
    buffer: int
    offset: int
    length: int


class Tiles(NamedTuple):
    """Up to four rectangles that make one feature map, as the registers describe them.

    Tile 0 is `height0` by `width0`, tile 1 lies to its right and is `height1` high, and tiles 2 and
    3 lie below those. An offset is that of a tile's first element, and 0 if the tile is unused.
    """

    height0: int
    height1: int
    width0: int
    offsets: tuple[int, int, int, int]


class FeatureMap(Record, frozen=True):
    """The box that a step reads or writes. Strides are in bytes."""

    buffer: int
    shape: Shape  # before upscaling and padding; 1 along an axis that is broadcast
    layout: Layout
    tiles: Tiles
    stride_y: int
    stride_x: int
    stride_c: int  # between bricks; the element size in NHWC


class Link(Record, frozen=True):
    """An elementwise operation on the result before it in a U85's chain, which is never stored.

    That result is its first input. It is the second too, if there is no `operand` and no scalar.
    """

    operation: Operation
    operand: FeatureMap | None = None
    table_slot: int = 0
    part: int | None = None
    # Only as decoded: it sets another format of accumulators than the chain's first operation.
    reformats_accumulators: bool = False


class Accumulators(StrEnum):
    """What a U85's accumulators hold as a step starts."""

    ZERO = auto()
    KEPT = auto()  # the sums of the step before
    IFM2 = auto()


class Jump(NamedTuple):
    """Once all in flight has finished, how many steps further the stream goes on.

    It is the first if the last kernel's one result is not 0. A plan has none: see `branching`.
    """

    if_true: int
    otherwise: int

    @property
    def is_conditional(self) -> bool:
        return self.if_true != self.otherwise


class NpuStep(Record, frozen=True, tag="npu", tag_field="kind"):
    operation: Operation
    ifm: FeatureMap
    ofm: FeatureMap  # as stored: after any chain, and transposed
    block: Shape  # as computed
    ifm2: FeatureMap | None = None
    padding: Padding = NO_PADDING
    traversal: Traversal = Traversal.DEPTH_FIRST
    weights: tuple[Span, ...] = ()  # one per core that has any
    scales: tuple[Span, ...] = ()
    table_slot: int = 0
    part: int | None = None
    origin: Shape | None = None  # of `ofm` within the Part's whole output
    block_dependency: int = 0
    dma_wait: int | None = None  # first wait until at most this many transfers are in flight
    kernel_wait: int | None = None  # likewise for kernels
    command_bytes: int = 0
    # Only as decoded: the banks hold the accumulators of less than a block of over two rows.
    short_accumulators: bool = False
    # The rest is the U85's.
    micro_block: Shape | None = None
    sparse: bool = False  # two of every four weights are zero, and are skipped
    fast_weights: bool = False
    chain: tuple[Link, ...] = ()
    phase: tuple[int, int] = (0, 0)  # of a resize's first row and column
    accumulators: Accumulators = Accumulators.ZERO
    stores: bool = True  # if not, the sums stay in the accumulators, and `ofm` gives their shape
    jump: Jump | None = None

    @property
    def dataflow(self) -> Dataflow:
        return Dataflow(self.traversal, self.micro_block, self.sparse, self.fast_weights)

    @property
    def computed(self) -> Shape:
        """The shape of the output before it is transposed."""
        order = self.operation.transpose
        return self.ofm.shape if order is StoredOrder.HWC else order.computed(self.ofm.shape)

    @property
    def inputs(self) -> list[FeatureMap]:
        """All that it reads from memory, with its chain."""
        maps = [self.ifm] if self.ifm2 is None else [self.ifm, self.ifm2]
        return maps + [link.operand for link in self.chain if link.operand] if self.chain else maps

    @property
    def operations(self) -> list[tuple[Operation, int]]:
        """Its own and those of its chain, each with its table slot."""
        links = [(link.operation, link.table_slot) for link in self.chain]
        return [(self.operation, self.table_slot), *links]

    @property
    def ofm_dtype(self) -> str:
        return (self.chain[-1] if self.chain else self).operation.ofm_dtype


class Repeat(NamedTuple):
    """One more dimension of a U85's transfer."""

    times: int
    source_stride: int
    destination_stride: int


class Indexing(Record, frozen=True):
    """The indices of a transfer: 32 bits for each run, which choose the row that it reads."""

    indices: Span
    table: Span  # all that the runs may read
    rows: int
    row_bytes: int  # from one row to the next. It stands for the innermost source stride.
    skip_bytes: int = 0  # between the indices of one outer repeat and those of the next
    scatters: bool = False  # they choose the row that is written instead. Only Vela's do.


class DmaStep(Record, frozen=True, tag="dma", tag_field="kind"):
    """With `repeats`, innermost first, each span has the start and the bytes of all its runs."""

    source: Span
    destination: Span
    part: int | None = None  # the Part that it serves
    dma_wait: int | None = None
    kernel_wait: int | None = None
    command_bytes: int = 0
    repeats: tuple[Repeat, ...] = ()
    indexing: Indexing | None = None
    jump: Jump | None = None

    @property
    def reads(self) -> tuple[Span, ...]:
        return (self.indexing.table, self.indexing.indices) if self.indexing else (self.source,)


class Piece(Record, frozen=True):
    """A box of a tensor, along the tensor's own axes, and where its elements lie in NHWC."""

    start: tuple[int, ...]
    stop: tuple[int, ...]
    place: FeatureMap

    @property
    def element_bytes(self) -> int:
        return self.place.stride_c


class CpuStep(Record, frozen=True, tag="cpu", tag_field="kind"):
    """A CPU operator. The NPU has finished before it starts, and its tables are lost after it."""

    op: str
    reads: tuple[Span, ...]  # one per input of the Part
    writes: tuple[Span, ...]
    cycles: int
    macs: int = 0
    part: int | None = None
    source: int | None = None  # the front end's number for the operator
    on_npu: bool = False  # a user's Part says so, and its cycles count as the NPU's
    # A stripe of a Part has these in place of `reads` and `writes`.
    read_pieces: tuple[Piece, ...] = ()
    written_piece: Piece | None = None
    most_rounds: int | None = None  # at the end of a loop whose counter bounds it

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return (*self.read_pieces, self.written_piece) if self.written_piece else ()

    @property
    def bytes_moved(self) -> tuple[list[int], int]:
        """Read from each input, and written."""
        if sizes := [each.place.shape.elements * each.element_bytes for each in self.pieces]:
            return sizes[:-1], sizes[-1]
        return [span.length for span in self.reads], sum(span.length for span in self.writes)


Step = NpuStep | DmaStep | CpuStep


class Program(NamedTuple):
    buffers: tuple[Buffer, ...]
    steps: tuple[Step, ...]

    def extent_bytes(self, memory: Memory) -> int:
        """The highest address used in `memory`."""
        return max((b.offset + b.size for b in self.buffers if b.memory is memory), default=0)
