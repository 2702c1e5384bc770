"""Parts through which the application feeds an input, or takes an output, a few rows at a time.

Each copies between a tensor of the model and its twin on the application's side, which takes no
memory. The model's tensor is then like any other, and a cascade may hold it in a ring.
"""

import math
from collections.abc import Sequence

from cascader.device.description import Device
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import Part
from cascader.graph.performance import BufferMode, PerformanceInfo
from cascader.graph.stripes import Propagator, StripeConfig
from cascader.graph.tensor import Dims, Tensor
from cascader.operators.rows import ROW_SINK, ROW_SOURCE
from cascader.options import SearchOptions

# An assumption, at the NPU's clock. The application's own work on the rows comes on top.
SLIDE_CYCLES_PER_BYTE = 0.5


class RowCopy(Part):
    """Whole rows, from the top. The NPU stops for each stripe, so each costs a call of the driver.

    Where a source's stripes overlap, the shared rows slide to the top of the ring, and the
    application is asked only for the new ones.
    """

    reason = "the application exchanges its rows"
    in_order = True

    def __init__(self, op: str, source: Tensor, copy: Tensor, call_cycles: int) -> None:
        self._call_cycles = call_cycles
        rank = len(copy.shape)
        same = Propagator.by_axis(rank, [(axis, 1, 0, 0) for axis in range(rank)])
        super().__init__(None, [same], name=f"{copy.name}/rows", op=op)
        self.runs_whole = rank < 3 or not 1 < copy.shape[-3] == math.prod(copy.shape[:-2])
        # The model's tensor is not told of this Part: its graph may be planned again without it.
        self.input_tensors, self.output_tensors = [source], [copy]

    def get_performance_info(
        self, stripe_config: StripeConfig, buffer_mode: BufferMode
    ) -> PerformanceInfo:
        tensor = self._output
        elements = stripe_config.elements(tensor.shape, buffer_mode == BufferMode.ROLLING)
        size = elements * tensor.element_bytes
        cycles = self._call_cycles * math.prod(stripe_config.stripes)
        cycles += round(SLIDE_CYCLES_PER_BYTE * max(size - tensor.size, 0))
        return PerformanceInfo(cycles, Dims([size]), size, None)


def with_streams(graph: CascaderGraph, options: SearchOptions, device: Device) -> CascaderGraph:
    """The graph with its largest input and its largest output streamed, if `options` say so."""
    if not (options.stream_input or options.stream_output):
        return graph
    inputs, outputs = list(graph.input_tensors), list(graph.output_tensors)
    parts = list(graph.part_order)
    if options.stream_input and (index := _largest(inputs)) is not None:
        inner, inputs[index] = inputs[index], _twin(inputs[index])
        readers = (n for n, part in enumerate(parts) if _touches(part.inputs, inner))
        parts.insert(
            next(readers, 0), RowCopy(ROW_SOURCE, inputs[index], inner, device.call_cycles)
        )
    if options.stream_output and (index := _largest(outputs)) is not None:
        inner, outputs[index] = outputs[index], _twin(outputs[index])
        writers = (
            n
            for n, part in enumerate(parts)
            if _touches(part.inputs if part.op == "while_end" else part.output_tensors, inner)
        )
        parts.insert(
            max(writers, default=-1) + 1,
            RowCopy(ROW_SINK, inner, outputs[index], device.call_cycles),
        )
    return CascaderGraph(inputs, outputs, parts=parts, notes=graph.notes)


def _largest(tensors: Sequence[Tensor]) -> int | None:
    sizes = [0 if each.is_constant or each.is_variable else each.size for each in tensors]
    return sizes.index(max(sizes)) if any(sizes) else None


def _touches(tensors: Sequence[Tensor], root: Tensor) -> bool:
    return any(tensor.root is root for tensor in tensors)


def _twin(tensor: Tensor) -> Tensor:
    twin = Tensor(
        tensor.shape,
        tensor.dtype,
        name=tensor.name,
        quantization=tensor.quantization,
        source=tensor.source,
    )
    twin.is_streamed = True
    return twin
