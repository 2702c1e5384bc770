"""The graph that a plan was made for, as the plan file holds it.

With `tensors`, `parts` and the arrays in the model's file it is all that the checker and the back
ends know of the model. So a plan means the same whatever the rules and rewrites become.
"""

from typing import NamedTuple

from cascader.operators.dropped import KeptPositions
from cascader.operators.geometry import NO_PADDING, Padding, Shape
from cascader.operators.npu import Operation
from cascader.program.steps import Record


class FileArray(Record, frozen=True, tag="model", tag_field="kind"):
    """An array of the model's file, after these changes in this order."""

    index: int  # the tensor of a .tflite or .tosa file, or the input of a .te file
    crc32: int  # of the result, in the narrowest signed type that holds it
    kept: KeptPositions | None = None
    axes: tuple[int, ...] = ()  # as NumPy's `transpose` takes them
    flipped: tuple[int, ...] = ()
    minus: int = 0


class OwnArray(Record, frozen=True, tag="own", tag_field="kind"):
    """An array that a rule made: a table, multipliers, or weights in another shape."""

    dtype: str
    data: bytes  # little-endian, and compressed by zlib


ArrayRecord = FileArray | OwnArray  # flat: whatever names one gives it a shape and a type


class QuantizationRecord(NamedTuple):
    scales: tuple[float | None, ...]  # JSON has no other way to say "not finite"
    zero_points: tuple[int, ...]
    axis: int


class TensorRecipe(Record, frozen=True):
    """What `tensors` leaves unsaid."""

    source: int | None = None  # the model's number for it, by which the reference knows it
    kept: KeptPositions | None = None  # the part of that tensor which it is, if not all
    values: int | None = None  # index in `arrays`
    is_assumed: bool = False  # the model gives no values; `values` are seeded, for verifying
    quantization: QuantizationRecord | None = None
    is_variable: bool = False
    is_streamed: bool = False
    # Where a view lies in its base. None: nothing that reads the plan needs to know.
    offset: int = 0
    strides: tuple[int, ...] | None = None


class RegionRecord(NamedTuple):
    """Counted in elements."""

    tensor: int
    shape: Shape
    offset: int
    stride_y: int
    stride_x: int
    stride_c: int


class FilterRecord(Record, frozen=True):
    shape: tuple[int, int, int, int]  # OHWI
    weights: int | None  # this and the next three are indices in `arrays`
    bias: int
    multipliers: int
    shifts: int
    assumed_ratio: float | None = None  # set if the weights were planned without their values


class TaskRecord(Record, frozen=True):
    operation: Operation
    reads: tuple[RegionRecord, ...]
    write: RegionRecord
    padding: Padding = NO_PADDING
    filter: int | None = None  # index in `filters`
    weights: int | None = None  # this and the next are tensor ids
    table: int | None = None
    chain: tuple[tuple[Operation, int | None], ...] = ()  # each with its operand among `reads`


class PropagatorRecord(NamedTuple):
    transform: tuple[tuple[float, ...], ...]
    offset: tuple[int, ...]


class PartRecipe(Record, frozen=True):
    """What `parts` leaves unsaid."""

    task: TaskRecord | None = None
    inexact: str | None = None
    source: int | None = None  # the model's number for an operator that is left to the CPU
    macs: int = 0
    propagators: tuple[PropagatorRecord, ...] | None = None  # of a user's Part that has stripes
    lookup_batches: int | None = None  # if it looks rows up by computed indices


class GraphRecord(Record, frozen=True):
    tensors: tuple[TensorRecipe, ...]  # by id
    parts: tuple[PartRecipe, ...]  # by id
    filters: tuple[FilterRecord, ...]
    arrays: tuple[ArrayRecord, ...]
