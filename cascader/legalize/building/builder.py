"""What a rule uses to turn one layer into Parts.

A rule is a function of a `Builder`. Nothing that it adds touches the graph before `commit`, so
it may raise `Declined` at any point.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import ArrayLike

from cascader.backends.u85.operations import native
from cascader.device.description import Device
from cascader.device.families import Capability
from cascader.graph.layer import Layer
from cascader.graph.lookup import LookupPart
from cascader.graph.part import CpuPart, EthosuPart, NpuTask, Part
from cascader.graph.tensor import Tensor
from cascader.legalize.building import arranging, constraints
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.fixed_point import quantization_of, quantize_scale
from cascader.legalize.building.strided import Strided, aligned_maps, rows_as_map
from cascader.operators.geometry import NO_PADDING, Padding
from cascader.operators.layers import Operator, Quantization
from cascader.operators.npu import UNIT, Filter, Kind, Operation
from cascader.options import Leanness, ReadOptions

MAX_OPERATIONS = 20_000  # of one layer

_Described = TypeVar("_Described", bound=Operator)


class Declined(Exception):
    """The NPU cannot run the layer. The message names the limit and the value that broke it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Declined(reason)


class _Pending(NamedTuple):
    part: Part
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Builder:
    """Collects the Parts of one layer, in execution order."""

    def __init__(
        self, layer: Layer, device: Device, options: ReadOptions, given: Collection[Tensor] = ()
    ) -> None:
        self.given = given  # the model's inputs in any shape; they are whole before anything runs
        self.layer = layer
        self.device = device
        self.options = options
        self.admission = Admission.of(device.npu, options)
        self.can = self.admission.can
        self.has_lean_form = False
        self.cpu_advantage: str | None = None  # why the CPU should run it, if there is one
        self._pending: list[_Pending] = []
        self._scalars: dict[tuple[int, str], Tensor] = {}
        self._names: Counter[str] = Counter()

    def rewrites(self, name: str) -> bool:
        """Whether the graph may use this one of `options.REWRITES`."""
        return name in self.options.rewrites

    def is_lean(self) -> bool:
        """Whether to take a slower form that needs less SRAM. Ask only where there is one."""
        self.has_lean_form = True
        return self.options.leanness >= Leanness.LEAN_FORMS

    def operator(self, kind: type[_Described]) -> _Described:
        """The layer's description, which must be a `kind`."""
        operator = self.layer.operator
        if not isinstance(operator, kind):
            raise Declined(f"{self.layer.op} needs a {kind.__name__}, not {operator!r}")
        return operator

    def state(self, operator: _Described) -> _Described:
        """Describe the layer anew, with its arithmetic spelled out for the rewrites to read."""
        if operator is not self.layer.operator:
            self.layer = replace(self.layer, operator=operator)
        return operator

    def input(self, index: int = 0) -> Tensor:
        tensor = self.optional_input(index)
        if tensor is None:
            raise Declined(f"input {index} is missing")
        return tensor

    def optional_input(self, index: int) -> Tensor | None:
        return self.layer.inputs[index] if index < len(self.layer.inputs) else None

    @property
    def output(self) -> Tensor:
        return self.layer.outputs[0]

    @property
    def parts(self) -> list[Part]:
        return [pending.part for pending in self._pending]

    def temporary(
        self, name: str, shape: Sequence[int], dtype: str, quantization: Quantization | None = None
    ) -> Strided:
        return Strided.of(Tensor(shape, dtype, name=self._name(name), quantization=quantization))

    def constant(
        self, name: str, values: ArrayLike, dtype: str, quantization: Quantization | None = None
    ) -> Tensor:
        """An operand, weights or a lookup table that the model does not have."""
        array = np.ascontiguousarray(values, dtype)
        name = self._name(name)
        return Tensor(array.shape, dtype, True, name=name, values=array, quantization=quantization)

    def scalar(self, value: int, dtype: str) -> Tensor:
        if (value, dtype) not in self._scalars:
            self._scalars[value, dtype] = self.constant("scalar", value, dtype)
        return self._scalars[value, dtype]

    def gathered(self, source: Strided) -> Strided:
        """`source`, or a copy of it if its channels are not adjacent."""
        if source.channels_adjacent:
            return source
        copy = self.temporary("gathered", source.shape, source.dtype)
        self.copy(source, copy)
        return copy

    def as_signed(self, source: Strided) -> Strided:
        """Of uint8: a copy in int8, less 128."""
        signed = self.temporary("signed", source.shape, "int8")
        shift = Operation(Kind.AVERAGE_POOL, "uint8", "int8", ifm_zero_point=128, output_scale=UNIT)
        self.pointwise(shift, [source], signed)
        return signed

    def as_map(self, result: Strided, *operands: Strided) -> tuple[Strided, ...]:
        """`rows_as_map`, but a single column becomes a row, which fills a U85's micro-blocks."""
        maps = rows_as_map(result, *operands)
        is_column = maps[0] is not result and maps[0].shape[1] == 1
        if not (self.can(Capability.ROW_MICRO_BLOCKS) and is_column):
            return maps
        return tuple(each.viewed((1, -1, each.shape[-1])) for each in maps)

    def npu(
        self,
        operation: Operation,
        reads: Sequence[Strided],
        write: Strided,
        *,
        padding: Padding = NO_PADDING,
        filter: Filter | None = None,
        constants: Sequence[Tensor] = (),
        table: Tensor | None = None,
        inexact: str | None = None,
    ) -> None:
        """Add one NPU operation on feature maps of rank 3.

        `constants` are the tensors behind `filter`, the weights first.
        """
        inexact = inexact or self.layer.inexact
        scale = operation.output_scale
        if scale and scale.shift < 0 and operation.ofm_dtype != "int32":
            # Converters give a dead channel such a scale. Whatever is not zero saturates.
            operation = operation.but(output_scale=scale._replace(shift=0))
            inexact = "the output scale is so small that TFLite overflows where the NPU saturates"
        if inexact and self.options.exact_only:
            raise Declined(f"the NPU would not be bit-exact: {inexact}")
        reason = constraints.register_limits(operation, filter)
        require(reason is None, reason or "")
        require(len(self._pending) < MAX_OPERATIONS, f"it takes over {MAX_OPERATIONS} operations")
        assert all(read.channels_adjacent for read in reads), reads
        assert operation.rearranges or write.channels_adjacent, write
        regions = tuple(read.region for read in reads)
        weights = constants[0] if constants else None
        task = NpuTask(operation, regions, write.region, padding, filter, weights, table)
        if objection := self.admission.objection(task):
            raise Declined(objection)
        inputs = [*(read.tensor for read in reads), *constants, *([table] if table else [])]
        part = EthosuPart(task, device=self.device, inexact=inexact, **self._labels())
        self._add(part, inputs, [write.tensor])

    def pointwise(
        self,
        operation: Operation,
        reads: Sequence[Strided],
        write: Strided,
        *,
        table: Tensor | None = None,
        inexact: str | None = None,
    ) -> None:
        """Apply an operation without a window to selections of any rank and strides."""
        for maps in aligned_maps(write, *reads):
            for result, *operands in self.admission.pieces(operation, maps):
                self.npu(operation, operands, result, table=table, inexact=inexact)

    def copy(self, source: Strided, destination: Strided) -> None:
        """Move elements unchanged between selections of one shape."""
        if source.dtype == "int64":
            source, destination = source.words(), destination.words()
        dtype = source.taken_as or constraints.npu_dtype(source.tensor)
        require(dtype in constraints.NPU_DTYPES, f"the NPU does not copy {dtype}")
        if self.rearrange(source, destination):
            return
        if dtype == "int32":  # which a pool does not read
            add = Operation(Kind.ADD, dtype, dtype, ifm2_dtype=dtype, output_scale=UNIT)
            self.pointwise(add, [source, Strided.of(self.scalar(0, dtype))], destination)
        else:
            pool = Operation(Kind.AVERAGE_POOL, dtype, dtype, output_scale=UNIT)
            self.pointwise(pool, [source], destination)

    def rearrange(self, source: Strided, destination: Strided) -> bool:
        """`copy`, if it transposes or reverses, and the NPU can do that as it stores."""
        if source.tensor.dtype == "int64":
            return False
        maps = (
            arranging.rearranging_maps(source, destination)
            if self.can(Capability.REARRANGING)
            else None
        )
        dtype = constraints.npu_dtype(source.tensor)
        pool = Operation(Kind.AVERAGE_POOL, dtype, dtype, output_scale=UNIT)
        for write, read in maps or ():
            operation = arranging.arranged(native(pool), write)
            assert operation
            self.npu(operation, [read], write)
        return maps is not None

    def requantize(
        self, source: Strided, destination: Strided, clamp: tuple[int, int] | None = None
    ) -> None:
        """Copy to the type, scale and zero point of the destination, as QUANTIZE does."""
        before, after = quantization_of(source.tensor), quantization_of(destination.tensor)
        for dtype in (source.dtype, destination.dtype):
            require(dtype in ("int8", "uint8", "int16"), f"the NPU does not requantise {dtype}")
        operation = Operation(
            Kind.AVERAGE_POOL,
            source.dtype,
            destination.dtype,
            ifm_zero_point=before.zero_point,
            ofm_zero_point=after.zero_point,
            output_scale=quantize_scale(before.scale / after.scale),
            clamp=clamp,
        )
        self.pointwise(operation, [source], destination)

    def look_up(self, batches: int, table: Tensor, indices: Tensor) -> None:
        """The whole layer is rows of `table`, chosen at run time."""
        self._add(
            LookupPart(batches, self.device, **self._labels()), [table, indices], [self.output]
        )

    def cpu(self, reason: str, cycles: int, macs: int) -> None:
        """Leave the whole layer to the CPU."""
        layer = self.layer
        part = CpuPart(reason, cycles=cycles, macs=macs, source=layer.source, **self._labels())
        self._add(part, [tensor for tensor in layer.inputs if tensor], layer.outputs)

    def commit(self) -> list[Part]:
        """Connect the Parts to their tensors. Several are told apart by a number."""
        for number, (part, inputs, outputs) in enumerate(self._pending):
            if len(self._pending) > 1:
                part.name = f"{self.layer.name}#{number}"
            part.name += self.layer.aside
            part.connect(inputs, outputs)
        return self.parts

    def _add(self, part: Part, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        self._pending.append(_Pending(part, inputs, outputs))

    def _labels(self) -> dict[str, Any]:
        return {"name": self.layer.name, "op": self.layer.op, "subgraph": self.layer.subgraph}

    def _name(self, name: str) -> str:
        self._names[name] += 1
        count = self._names[name]
        return f"{self.layer.name}/{name}{count if count > 1 else ''}"
