"""What a kernel becomes: NPU operations if it is on integers, or else a CPU Part.

Most are one operation. `old + (a + 3)` and `old + a * 3` on 8 bits are too, through the zero
point and the operand scale of an ADD. Other accumulations and summed products take a temporary.
"""

import math

from cascader.graph.layer import Layer
from cascader.graph.stripes import Propagator, broadcasting, whole_axis
from cascader.integers import ceil_div
from cascader.legalize.building import cpu_cost, stating
from cascader.legalize.building.builder import Builder, require
from cascader.legalize.building.dispatch import legalizes
from cascader.legalize.building.strided import Strided
from cascader.legalize.rules import elementwise, pooling
from cascader.operators.kernel import Formula, Kernel
from cascader.operators.npu import Kind, Scale
from cascader.registry import register_op_attr

_KINDS = {Formula.ADD: Kind.ADD, Formula.MULTIPLY: Kind.MUL}
# Beside `add` and `multiply`, which TFLite has too.
_OPS = (
    "add_scalar",
    "multiply_scalar",
    "deg2rad",
    "rad2deg",
    "backward_vadd",
    "backward_multiply",
    "backward_add_scalar",
    "backward_multiply_scalar",
    "backward_deg2rad",
    "backward_rad2deg",
)


@legalizes(*_OPS)
def legalize_kernel(builder: Builder) -> None:
    kernel, result = builder.operator(Kernel), Strided.of(builder.output)
    inputs = [Strided.of(tensor) for tensor in builder.layer.inputs if tensor]
    require(kernel.formula in (*_KINDS, Formula.COPY), f"the NPU has no {kernel.formula}")
    require(not (kernel.scalar or 0) % 1, f"a scalar is a whole number, not {kernel.scalar}")
    if not kernel.accumulates:
        _value(builder, kernel, inputs, result)
        return
    *operands, old = inputs
    add = elementwise.plain(Kind.ADD, result.dtype)
    if not kernel.is_one_addition(result.dtype):
        new = builder.temporary("new", result.shape, result.dtype)
        _value(builder, kernel, operands, new)
    elif kernel.formula is Formula.ADD:
        new, add = operands[0], add.but(ofm_zero_point=int(kernel.scalar or 0))
    else:
        factor = int(kernel.scalar or 0)
        kind = Kind.SUB if factor < 0 else Kind.ADD
        new, add = operands[0], add.but(kind=kind, scale_b=Scale(abs(factor)))
    elementwise.apply(builder, add, old, new, result)


def _value(builder: Builder, kernel: Kernel, operands: list[Strided], result: Strided) -> None:
    term = operands[0]
    if kernel.formula is not Formula.COPY:
        second = operands[1] if kernel.scalar is None else int(kernel.scalar)
        term = builder.temporary("terms", term.shape, term.dtype) if kernel.summed else result
        operation = elementwise.plain(_KINDS[kernel.formula], result.dtype)
        elementwise.apply(builder, operation, operands[0], second, term)
    if kernel.summed:
        rescale = stating.of_rescaling(term.tensor, result.tensor)
        pooling.total(builder, term.tensor, kernel.summed, result.tensor, rescale)


def cpu_cycles(layer: Layer) -> int:
    """The usual cost of an element for each term and each accumulation; twice that on 64 bits."""
    kernel, result = _kernel(layer), layer.outputs[0]
    terms = max(math.prod(tensor.shape) for tensor in (*layer.inputs, result) if tensor)
    elements = terms + math.prod(result.shape) * kernel.accumulates
    words = ceil_div(result.element_bytes, 4)
    return cpu_cost.CALL_CYCLES + elements * words * cpu_cost.ELEMENT_CYCLES


def cpu_propagators(layer: Layer) -> list[Propagator]:
    """A stripe of the result needs the same stripe of each input, and all of a summed axis."""
    kernel, result = _kernel(layer), layer.outputs[0].shape
    shapes = [tensor.shape for tensor in layer.inputs if tensor]
    if not kernel.summed:
        return [broadcasting(shape, result) for shape in shapes]
    kept = [axis for axis, size in enumerate(shapes[0]) if size > 1 and axis not in kernel.summed]
    follows = dict(zip(kept, (axis for axis, size in enumerate(result) if size > 1), strict=True))

    def summing(shape: tuple[int, ...]) -> Propagator:
        axes = enumerate(shape, start=len(shapes[0]) - len(shape))
        maps = [(follows[a], 1, 0, 0) if n > 1 and a in follows else whole_axis(n) for a, n in axes]
        return Propagator.by_axis(len(result), maps)

    if kernel.accumulates:
        return [*map(summing, shapes[:-1]), broadcasting(shapes[-1], result)]
    return list(map(summing, shapes))


def _kernel(layer: Layer) -> Kernel:
    assert isinstance(layer.operator, Kernel)
    return layer.operator


register_op_attr(Kernel.op_name, "lower", legalize_kernel)
register_op_attr(Kernel.op_name, "cpu_cycles", cpu_cycles)
register_op_attr(Kernel.op_name, "cpu_propagators", cpu_propagators)
