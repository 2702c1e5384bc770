"""A rough cost of a layer on a Cortex-M55 that runs at the NPU's clock.

The figures are round assumptions, not measurements. They tell a cheap fallback from a ruinous one.
"""

import math

from cascader.graph.layer import Layer
from cascader.operators import layers

CALL_CYCLES = 500  # the interpreter's dispatch and the kernel's set-up
INTEGER_MAC_CYCLES = 0.5  # a vectorised kernel
FLOAT_MAC_CYCLES = 4.0  # a reference kernel
MOVE_CYCLES_PER_BYTE = 0.5
ELEMENT_CYCLES = 10  # per element of the largest tensor, per tap of a pool, or per gathered row
SOFTMAX_ELEMENT_CYCLES = 60

_MOVES = (layers.Reshape, layers.Slice, layers.Concatenate, layers.Pad, layers.Lookup)


def cycles(layer: Layer) -> int:
    maps = [t for t in (*layer.inputs, *layer.outputs) if t and not t.is_constant]
    elements = max((math.prod(tensor.shape) for tensor in maps), default=0)
    floating = any("float" in tensor.dtype for tensor in maps)
    work = layer.macs * (FLOAT_MAC_CYCLES if floating else INTEGER_MAC_CYCLES)
    match layer.operator:
        case operator if isinstance(operator, _MOVES):
            work += sum(tensor.size for tensor in layer.outputs) * MOVE_CYCLES_PER_BYTE
        case layers.Gather(axis=axis) if source := layer.inputs[0]:
            result = layer.outputs[0]
            rows = math.prod(result.shape) // max(math.prod(source.shape[axis + 1 :]), 1)
            work += rows * ELEMENT_CYCLES + result.size * MOVE_CYCLES_PER_BYTE
        case layers.Pool2D(window=window):
            taps = math.prod(layer.outputs[0].shape) * window.height * window.width
            work += taps * ELEMENT_CYCLES
        case layers.Softmax():
            work += elements * SOFTMAX_ELEMENT_CYCLES
        case _:
            work += elements * ELEMENT_CYCLES
    return CALL_CYCLES + round(work)
