"""The machine as a driver and an NPU: it runs one payload on the memory behind its base addresses.

It knows only what the hardware would. No register or lookup table survives from call to call.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from cascader.backends.backend import backend_of
from cascader.backends.payload import read_payload
from cascader.checker.arenas import POISON, Extent, Fault
from cascader.checker.machine import Machine
from cascader.checker.scaling import Array
from cascader.device.catalogue import load_npu
from cascader.device.description import Npu
from cascader.device.memory import ALIGNMENT, Layout, Memory
from cascader.integers import round_up
from cascader.operators.npu import Filter
from cascader.program.steps import Buffer, CpuStep, DmaStep, Holding, NpuStep, Program, Span

Region = NDArray[np.uint8]

_WRITTEN = POISON + 1


def run_payload(payload: bytes, regions: Sequence[Region]) -> None:
    """Changes `regions` as the NPU would. An access beyond one is a `VerificationError`."""
    npu, steps = decoded(bytes(payload))
    run_steps(npu, steps, regions)


@lru_cache(maxsize=32)
def decoded(data: bytes) -> tuple[Npu, tuple[NpuStep | DmaStep, ...]]:
    """The NPU that a payload is for, and its steps, whose buffers are the regions."""
    payload = read_payload(data)
    steps = backend_of(payload.family).decode_steps(payload, lambda region, _: (region, 0))
    return load_npu(payload.npu), tuple(steps)


def run_steps(npu: Npu, steps: Sequence[NpuStep | DmaStep], regions: Sequence[Region]) -> None:
    sizes = [len(region) for region in regions]
    offsets = [0, *accumulate((round_up(size, ALIGNMENT) for size in sizes[1:-1]), initial=0)]
    buffers = tuple(
        Buffer(n, None, Memory.SRAM if n else Memory.FLASH, at, size, Holding.WHOLE, Layout.NHWC)
        for n, (at, size) in enumerate(zip(offsets, sizes, strict=True))
    )
    machine = _BareMachine(npu, Program(buffers, tuple(steps)))
    arenas = machine.arenas
    homes = [arenas.span(Span(buffer.id, 0, buffer.size)) for buffer in buffers]
    for region, home in zip(regions, homes, strict=True):
        arenas.data[home.where], arenas.tags[home.where] = region, _WRITTEN
    before = arenas.data.copy()
    machine.run(range(len(steps)))
    for region, home in zip(regions[1:], homes[1:], strict=True):
        # Regions may overlap, as an input does the arena, so only what has changed goes back.
        changed = arenas.data[home.where] != before[home.where]
        if changed.any():
            region[changed] = arenas.data[home.where][changed]


class _BareMachine(Machine):
    def __init__(self, npu: Npu, program: Program) -> None:
        super().__init__(npu, program, {memory: program.extent_bytes(memory) for memory in Memory})
        self._filters: dict[tuple[object, ...], Filter] = {}

    def label(self, position: int) -> str:
        return f"step {position}"

    def admit(self, step: NpuStep) -> None:
        """The hardware takes any legal step."""

    def check_input(self, step: NpuStep, operand: int, box: Extent) -> None:
        """It reads whatever is there."""

    def check_table(self, step: NpuStep, stage: int, table: Extent) -> None:
        if (self.arenas.tags[table.where] == POISON).any():
            raise Fault("needs a lookup table that this call has not loaded")

    def filter_of(self, step: NpuStep, weights: list[Extent], scales: list[Extent]) -> Filter:
        streams = [
            tuple(self.arenas.data[extent.where].tobytes() for extent in extents)
            for extents in (weights, scales)
        ]
        depths = step.ifm.shape.depth, step.computed.depth, step.block.depth
        key = *streams, step.operation, depths, step.dataflow
        if key not in self._filters:
            self._filters[key] = backend_of(self.npu.family).decode_filter(self.npu, step, *streams)
        return self._filters[key]

    def deliver(self, step: NpuStep, result: Array) -> tuple[Array, int]:
        return result, _WRITTEN

    def run_on_cpu(self, step: CpuStep, reads: list[Extent], writes: list[Extent]) -> None:
        raise AssertionError("a payload has no CPU steps")
