"""The Part at which a U85 enters, tests or repeats a loop. See `operators.flow`."""

from typing import Any

from cascader.graph.part import Part, Target
from cascader.graph.performance import BufferMode, PerformanceInfo
from cascader.graph.stripes import StripeConfig
from cascader.graph.tensor import Dims


class NpuJunction(Part):
    """It is planned like an operator on the CPU. `backends.looping` gives it its commands."""

    target = Target.NPU

    def __init__(self, cycles: int, source: int | None, **names: Any) -> None:
        super().__init__(**names)
        self.cycles, self.source = cycles, source

    def get_performance_info(
        self, stripe_config: StripeConfig, buffer_mode: BufferMode
    ) -> PerformanceInfo:
        written = sum(tensor.size for tensor in self.output_tensors)
        return PerformanceInfo(self.cycles, Dims(t.size for t in self.inputs), written, None)
