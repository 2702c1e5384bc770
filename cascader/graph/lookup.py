"""The Part that looks rows up by computed indices, which a U85 does with its DMA."""

import math
from typing import Any

from cascader.device.cycles import dma_cycles
from cascader.device.description import Device
from cascader.device.memory import Memory
from cascader.graph.part import Part, Target
from cascader.graph.performance import BufferMode, PerformanceInfo
from cascader.graph.stripes import StripeConfig
from cascader.graph.tensor import Dims

MOST_INDICES = (1 << 16) - 1  # in one batch, and of batches


class LookupPart(Part):
    """Its inputs are the table and the indices, each of `batches` equal shares. It runs whole."""

    target = Target.NPU

    def __init__(self, batches: int, device: Device, **names: Any) -> None:
        super().__init__(**names)
        self.batches, self.device = batches, device

    @property
    def count(self) -> int:
        """Of the indices in one batch."""
        return math.prod(self.inputs[1].shape) // self.batches

    @property
    def row_bytes(self) -> int:
        return self._output.size // (self.batches * self.count)

    @property
    def rows(self) -> int:
        """Of the table, in one batch."""
        return self.inputs[0].size // (self.batches * self.row_bytes)

    def get_performance_info(
        self, stripe_config: StripeConfig, buffer_mode: BufferMode
    ) -> PerformanceInfo:
        (table, indices), size, arena = self.inputs, self._output.size, self.device.arena
        cycles = dma_cycles(self.device, Memory.FLASH if table.is_constant else arena, arena, size)
        return PerformanceInfo(cycles, Dims([size, indices.size]), size, None)
