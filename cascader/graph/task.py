"""What the NPU does for one Part: its operation, and the regions that it reads and writes."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from cascader.device.description import Device
from cascader.device.job import Job, Operand
from cascader.device.memory import BRICK, Layout, Memory
from cascader.device.weights import estimate_bytes_per_channel, other_formats
from cascader.graph.tensor import Region, Tensor
from cascader.operators.geometry import NO_PADDING, Padding
from cascader.operators.npu import ELEMENT_BYTES, ELEMENTWISE, Filter, Operation
from cascader.operators.reach import Reaches, reaches

_SIZE_STEP = 1.01
Home = tuple[Memory, Layout]


class ChainedOperation(NamedTuple):
    """An elementwise operation whose first input is the result before it, which is never stored."""

    operation: Operation
    read: int | None  # its second input among the task's reads, if it has one in memory


class NpuTask(Struct, frozen=True, eq=False, dict=True):
    """All that the NPU does for one Part, before it is cut into steps.

    Regions that different Parts write never overlap, except in a variable tensor.
    """

    operation: Operation
    reads: tuple[Region, ...]  # the input, then a second unless it is a scalar, then a chain's
    write: Region  # as computed, whatever order it is stored in
    # May be more than the windows reach; spare input is ignored. Of a resize: its phase, negated.
    padding: Padding = NO_PADDING
    filter: Filter | None = None
    weights: Tensor | None = None  # the constant behind `filter`; one of the Part's inputs
    table: Tensor | None = None  # a constant in the hardware's format; one of the Part's inputs
    chain: tuple[ChainedOperation, ...] = ()  # `table` serves the one operation that has a table

    def operation_on(self, operand: int) -> Operation:
        """The one that takes this read, or with a negative number the one that writes."""
        links = (link for link in reversed(self.chain) if operand < 0 or link.read == operand)
        return next((link.operation for link in links), self.operation)

    @property
    def ofm_dtype(self) -> str:
        return self.operation_on(-1).ofm_dtype

    @cached_property
    def read_dtypes(self) -> tuple[str, ...]:
        others = map(self.operation_on, range(1, len(self.reads)))
        return self.operation.ifm_dtype, *(each.ifm2_dtype or each.ifm_dtype for each in others)

    @cached_property
    def reaches(self) -> tuple[Reaches, ...]:
        """One per read."""
        written = self.write.shape
        return tuple(
            reaches(self.operation_on(operand), self.padding, read.shape, written, operand)
            for operand, read in enumerate(self.reads)
        )

    @cached_property
    def element_bytes(self) -> tuple[int, ...]:
        """Of each read and then of the write. Regions count in these, whatever their tensors do."""
        return tuple(ELEMENT_BYTES[dtype] for dtype in (*self.read_dtypes, self.ofm_dtype))

    def job(self, device: Device, homes: Sequence[Home], weight_memory: Memory) -> Job:
        """The task as the cycle model sees it. `homes` are of each read and then of the write."""
        places = zip((*range(len(self.reads)), -1), homes, strict=True)
        ifm, *others, ofm = operands = [self.operand(*each) for each in places]
        chain = tuple((each, (operands[n],) if n else ()) for each, n in self.chain)
        ifm2 = others[0] if len(others) > sum(bool(n) for _, n in self.chain) else None
        job = Job(self.operation, self.reads[0].shape.depth, ifm, ofm, ifm2, chain=chain)
        if self.filter is None:
            return job
        # This is as fine as the estimate, and lets similar layers share their costs.
        estimate = estimate_bytes_per_channel(device, self.filter, self.operation)
        per_channel = _SIZE_STEP ** round(math.log(max(estimate, 1e-3), _SIZE_STEP))
        formats = other_formats(device, self.filter, self.operation)
        pixels = self.write.shape.height * self.write.shape.width if formats else 0
        weights = weight_memory, per_channel, formats, pixels
        return Job(job.operation, job.ifm_depth, ifm, ofm, None, *weights, chain)

    def operand(self, operand: int, home: Home) -> Operand:
        """One of its reads, or with a negative number its write."""
        region, element_bytes = (*self.reads, self.write)[operand], self.element_bytes[operand]
        height, width, depth = (
            self.operation_on(operand).kind in ELEMENTWISE and have < need
            for have, need in zip(region.shape, self.write.shape, strict=True)
        )
        across = self.operation.transpose.axes[1] if operand < 0 else 1
        pitch = BRICK if home[1] is Layout.NHCWB16 else max(abs(region.strides[across]), 1)
        return Operand(*home, pitch * element_bytes, (height, width, depth))
