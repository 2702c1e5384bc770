"""TOSA keeps the low 32 bits of a product, where the NPU saturates.

A product that may overflow is therefore built from halves, none of whose steps can. Most cannot
overflow, as their operands were widened from 8 or 16 bits, and those stay as they are.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.operators import layers as described
from cascader.operators.layers import AS_IS, Binary, BinaryFunction, Rescale, Unary, UnaryFunction

WRAPPING_NOTE = (
    "A MUL of int32 may overflow, so it is built from halves, and wraps as TOSA says. Vela's would"
    " saturate."
)
_PRODUCT = Binary(BinaryFunction.MUL, rescale=AS_IS)
_HALF_BITS, _TABLE_FRACTION_BITS = 16, 7
_BEYOND = 1 << 31


def with_wrapping_products(layers: Iterable[Layer]) -> Iterator[Layer]:
    magnitudes: dict[Tensor, int] = {}  # which no element exceeds

    def magnitude(tensor: Tensor) -> int:
        if tensor.values is not None:
            return int(np.abs(tensor.values.astype(np.int64)).max(initial=0))
        most = 1 << (8 * tensor.element_bytes - 1)
        return min(magnitudes.get(tensor, most), most)

    for layer in layers:
        bound = _magnitude(layer, [magnitude(tensor) for tensor in layer.inputs if tensor])
        magnitudes |= {tensor: bound for tensor in layer.outputs if bound is not None}
        may_wrap = layer.operator == _PRODUCT and bound is not None and bound >= _BEYOND
        yield from _by_halves(layer) if may_wrap and not layer.outputs[0].is_constant else [layer]


def _magnitude(layer: Layer, inputs: list[int]) -> int | None:
    """Of the result, given those of the inputs. None if only its type bounds it."""
    match operator := layer.operator:
        case Binary(function, rescale=Rescale() as rescale):
            a, b = map(_rescaled, inputs, operator.operands)
            combined = _combined(function, a, b)
            return None if combined is None else _rescaled(combined, rescale)
        case Unary(UnaryFunction.QUANTIZE | UnaryFunction.ABS, rescale=Rescale() as rescale):
            return _rescaled(inputs[0], rescale)
        case Unary(UnaryFunction.LOOKUP):
            return max(map(abs, operator.table)) << _TABLE_FRACTION_BITS
        case Unary(UnaryFunction.CLZ):
            return 32
        case described.Reduce(reduction) if layer.inputs[0]:
            terms = math.prod(layer.inputs[0].shape) // max(math.prod(layer.outputs[0].shape), 1)
            if reduction is described.Reduction.ARG_MAX:
                return terms
            return inputs[0] * (terms if reduction is described.Reduction.SUM else 1)
        case described.Pad():
            return max(inputs[0], abs(int(operator.value or 0)))
        case described.Gather() | described.Lookup():
            return inputs[0]
        case described.Structural() | described.Logic():
            return max(inputs)
    return None


def _combined(function: BinaryFunction, a: int, b: int) -> int | None:
    match function:
        case BinaryFunction.MUL:
            return a * b
        case BinaryFunction.ADD | BinaryFunction.SUB:
            return a + b
        case BinaryFunction.MINIMUM | BinaryFunction.MAXIMUM:
            return max(a, b)
        case BinaryFunction.SHIFT_RIGHT | BinaryFunction.DIV:
            return a
        case BinaryFunction.SHIFT_LEFT:
            return a << min(b, 31)
    return None


def _rescaled(magnitude: int, rescale: Rescale) -> int:
    centred = magnitude + abs(rescale.input_zero_point)
    scaled = max(-(-centred * multiplier >> shift) for multiplier, shift in rescale.scales)
    return scaled + abs(rescale.output_zero_point)


def _by_halves(layer: Layer) -> list[Layer]:
    """With x = high * 2**16 + low, where both are signed."""
    made: list[Layer] = []

    def step(
        function: BinaryFunction, a: Tensor, b: Tensor | int, *, is_last: bool = False
    ) -> Tensor:
        name = f"{layer.name}/half{len(made)}"
        if isinstance(b, int):
            values = np.full((1,) * len(a.shape), b, np.int32)
            b = Tensor(values.shape, "int32", True, name=f"{name}/scalar", values=values)
        shape = np.broadcast_shapes(tuple(a.shape), tuple(b.shape))
        result = layer.outputs[0] if is_last else Tensor(shape, "int32", name=name)
        operator, aside = Binary(function, rescale=AS_IS), f" (step {len(made)})"
        made.append(Layer(layer.name, layer.op, operator, (a, b), (result,), aside=aside))
        return result

    def raised(x: Tensor) -> Tensor:
        return step(BinaryFunction.SHIFT_LEFT, x, _HALF_BITS)  # which wraps

    def high(x: Tensor) -> Tensor:
        return step(BinaryFunction.SHIFT_RIGHT, x, _HALF_BITS)  # which rounds

    def low(x: Tensor) -> Tensor:
        return high(raised(x))

    a, b = filter(None, layer.inputs)
    low_a, low_b = low(a), low(b)
    lows = step(BinaryFunction.MUL, low_a, low_b)
    # Rounded down, so that the rest is not negative and the last sum cannot overflow.
    carry = high(step(BinaryFunction.SUB, lows, 1 << (_HALF_BITS - 1)))
    rest = step(BinaryFunction.SUB, lows, raised(carry))
    upper = step(BinaryFunction.ADD, carry, low(step(BinaryFunction.MUL, high(a), low_b)))
    upper = step(BinaryFunction.ADD, upper, step(BinaryFunction.MUL, low_a, high(b)))
    step(BinaryFunction.ADD, raised(upper), rest, is_last=True)
    return made
