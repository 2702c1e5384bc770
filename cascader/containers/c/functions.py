"""Operators on the CPU, as C functions. We write the conversions, and the application the rest."""

from collections.abc import Sequence
from typing import NamedTuple

from cascader.backends.linking import constant_bytes
from cascader.containers.c.terminals import C_TYPES, Terminal
from cascader.containers.c_array import c_identifier
from cascader.device.memory import ALIGNMENT
from cascader.graph.part import CpuPart, is_resource
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.program.steps import Buffer, CpuStep, Span

_QUANTISED = ("int8", "uint8", "int16")


class CpuFunction(NamedTuple):
    number: int  # of the operator in the model
    op: str
    layer: str
    reads: tuple[Terminal, ...]
    writes: tuple[Terminal, ...]
    # Positions in `reads`.
    constants: frozenset[int] = frozenset()  # whose offsets are in the routine's data
    state: frozenset[int] = frozenset()  # which it updates in place
    is_generated: bool = False

    @property
    def name(self) -> str:
        """It follows the prefix, and is the same in every plan of the model."""
        return f"{c_identifier(self.op).lower()}_{self.number}"

    @property
    def plain_reads(self) -> list[Terminal]:
        others = self.constants | self.state
        return [each for position, each in enumerate(self.reads) if position not in others]

    @property
    def changes(self) -> list[Terminal]:
        return [*(self.reads[position] for position in sorted(self.state)), *self.writes]


def is_conversion(part: CpuPart) -> bool:
    """Between floats and integers of one scale."""
    if part.op not in ("quantize", "dequantize") or len(part.inputs) != 1:
        return False
    real, stored = (part.inputs[0], part.output_tensors[0])[:: 1 if part.op == "quantize" else -1]
    has_scale = stored.quantization is not None and len(stored.quantization.scales) == 1
    has_scale &= not part.inputs[0].is_constant
    return real.dtype == "float32" and stored.dtype in _QUANTISED and has_scale


def is_copy(part: CpuPart) -> bool:
    """Of a variable that the NPU cannot move, such as one of floats."""
    tensors = (*part.inputs, *part.output_tensors)
    return part.op == "reshape" and len(tensors) == 2 and any(t.is_variable for t in tensors)


def is_supplied(part: CpuPart) -> bool:
    return not (is_conversion(part) or is_copy(part))


def obstacle_to_calling(part: CpuPart) -> str | None:
    tensors = (*part.inputs, *part.output_tensors)
    if part.op == "call_once" or any(t.dtype == "resource" or is_resource(t) for t in tensors):
        return (
            "it works on a table or a variable of the interpreter's. C keeps only variables that"
            " start as constants, and only in a plan that was made for C"
        )
    if odd := next((tensor for tensor in tensors if tensor.dtype not in C_TYPES), None):
        return f"C has no type for its {odd.dtype} tensor"
    if odd := next((t for t in tensors if t.is_constant and t.values is None), None):
        return f"its constant {odd.name!r} is stored in a form that cannot be read"
    return None


def function_of(
    part: CpuPart, step: CpuStep, buffers: Sequence[Buffer], data: bytearray
) -> CpuFunction:
    """Its constants are appended to `data`."""

    def terminal(tensor: Tensor, span: Span) -> Terminal:
        offset = buffers[span.buffer].offset + span.offset
        if tensor.is_constant:
            offset = appended(data, constant_bytes(tensor))
        description = tensor.name, tuple(tensor.shape), tensor.dtype
        return Terminal(*description, offset, tensor.quantization, tensor.source)

    assert part.source is not None
    return CpuFunction(
        part.source,
        part.op,
        part.layer or "",
        tuple(map(terminal, part.inputs, step.reads)),
        tuple(map(terminal, part.output_tensors, step.writes)),
        frozenset(n for n, tensor in enumerate(part.inputs) if tensor.is_constant),
        frozenset(n for n, tensor in enumerate(part.inputs) if tensor.is_variable),
        is_conversion(part),
    )


def appended(data: bytearray, values: bytes) -> int:
    """The offset in `data` at which `values` now lie, aligned."""
    offset = len(data)
    data += values.ljust(round_up(len(values), ALIGNMENT), b"\0")
    return offset
