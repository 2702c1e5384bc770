"""A .tflite file as plain records, in which every index is known to be in range."""

from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.frontends.foreign_files import describe_foreign
from cascader.frontends.tflite import schema
from cascader.frontends.tflite.flatbuffer import Flatbuffer, MalformedError, Table
from cascader.operators.layers import Quantization
from cascader.operators.tflite_names import OPERATORS

MAX_FILE_BYTES = 2**29
MAX_OPERATORS = 50_000
MAX_TENSORS = 200_000
MAX_RANK = 8

Bytes = NDArray[np.uint8]


class TooLargeError(ValueError):
    """A model is beyond one of the stated limits."""


class TensorRecord(Struct, frozen=True, eq=False):
    name: str
    shape: tuple[int, ...]
    signature: tuple[int, ...]  # the shape, with -1 for each dynamic axis
    type: str  # one of `schema.TYPES`
    data: Bytes  # empty unless the file holds its values
    quantization: Quantization | None
    is_variable: bool
    is_sparse: bool


class OperatorRecord(Struct, frozen=True, eq=False):
    code: str  # "CONV_2D", or "CUSTOM"
    custom_code: str
    inputs: tuple[int, ...]  # -1 for an optional input that is left out
    outputs: tuple[int, ...]
    intermediates: tuple[int, ...]
    options: Mapping[str, Any]  # those that `schema.OPTIONS` lists
    custom_options: Bytes


class Subgraph(Struct, frozen=True, eq=False):
    name: str
    tensors: tuple[TensorRecord, ...]
    operators: tuple[OperatorRecord, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


class TfliteModel(Struct, frozen=True, eq=False, dict=True):
    subgraphs: tuple[Subgraph, ...]  # the first is the one that runs
    metadata: Mapping[str, Bytes]

    @property
    def is_compiled(self) -> bool:
        """Whether it holds an Ethos-U command stream."""
        return any(op.custom_code == "ethos-u" for sub in self.subgraphs for op in sub.operators)

    @cached_property
    def whole(self) -> Subgraph:
        """The first subgraph, with the tensors and the operators of the others after its own."""
        operators = tuple(each for graph in self.renumbered for each in graph.operators)
        return replace(self.renumbered[0], operators=operators)

    @cached_property
    def renumbered(self) -> tuple[Subgraph, ...]:
        """Each subgraph with the tensors of `whole`, which the offline plan numbers alike."""
        tensors = tuple(each for graph in self.subgraphs for each in graph.tensors)
        starts = accumulate((len(graph.tensors) for graph in self.subgraphs), initial=0)
        return tuple(
            _shifted(replace(graph, tensors=tensors), start)
            for graph, start in zip(self.subgraphs, starts, strict=False)
        )

    def first_tensor(self, subgraph: int) -> int:
        return sum(len(graph.tensors) for graph in self.subgraphs[:subgraph])

    def operator_numbers(self, subgraph: int) -> range:
        """Where its operators are in `whole`."""
        start = sum(len(graph.operators) for graph in self.subgraphs[:subgraph])
        return range(start, start + len(self.subgraphs[subgraph].operators))


def _shifted(graph: Subgraph, start: int) -> Subgraph:
    def ends(owner: Subgraph | OperatorRecord, *sides: str) -> dict[str, Any]:
        return {s: tuple(i if i < 0 else i + start for i in getattr(owner, s)) for s in sides}

    if not start:
        return graph
    sides = "inputs", "outputs"
    operators = (replace(each, **ends(each, *sides, "intermediates")) for each in graph.operators)
    return replace(graph, operators=tuple(operators), **ends(graph, *sides))


def read_model(path: StrPath) -> TfliteModel:
    data = read_bytes(path, MAX_FILE_BYTES)
    if data[4:8] != schema.IDENTIFIER:
        raise InputError(f"{path} is {describe_foreign(data, Path(path).suffix)}.")
    try:
        return decode_model(data)
    except MalformedError as error:
        raise InputError(
            f"{path} is a truncated or corrupt .tflite file ({error}); copy or export it again."
        ) from None
    except TooLargeError as error:
        raise InputError(f"{path} is too large: {error}.") from None


@lru_cache(maxsize=2)  # planning, packing and verifying read the same model and compiled model
def decode_model(data: bytes) -> TfliteModel:
    """Raises MalformedError or TooLargeError."""
    flatbuffer = Flatbuffer(data)
    root = flatbuffer.root()
    tables = root.tables(2)
    if not tables:
        raise MalformedError("it has no subgraph")
    _limit(sum(table.length(3) for table in tables), MAX_OPERATORS, "operators")
    _limit(sum(table.length(0) for table in tables), MAX_TENSORS, "tensors")
    _limit(root.length(4), MAX_TENSORS, "buffers")
    codes = [_operator_code(table) for table in root.tables(1)]
    buffers = [_buffer(flatbuffer, table) for table in root.tables(4)] or [np.empty(0, np.uint8)]
    metadata = {
        table.text(0): _item(buffers, table.number(1, "I"), "buffer")
        for table in reversed(root.tables(6))  # the first of a name holds
    }
    return TfliteModel(tuple(_subgraph(table, codes, buffers) for table in tables), metadata)


def _limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLargeError(f"it has {count:,} {what}, and the limit is {limit:,}")


def _item(items: Sequence[Any], index: int, what: str) -> Any:
    if not 0 <= index < len(items):
        raise MalformedError(f"it refers to {what} {index} of {len(items)}")
    return items[index]


def _operator_code(table: Table) -> tuple[str, str]:
    # Codes outgrew their first field, a byte. Old files have only that one.
    code = max(table.number(0, "b"), table.number(3, "i"))
    name = OPERATORS[code] if 0 <= code < len(OPERATORS) else f"BUILTIN_{code}"
    return name, table.text(1) if name == "CUSTOM" else ""


def _buffer(flatbuffer: Flatbuffer, table: Table) -> Bytes:
    offset, size = table.number(1, "Q"), table.number(2, "Q")
    if offset <= 1:
        return table.data(0)
    flatbuffer.require(offset, size)  # newer converters append the data to the flatbuffer
    return np.frombuffer(flatbuffer.data, np.uint8, size, offset)


def _subgraph(table: Table, codes: list[tuple[str, str]], buffers: list[Bytes]) -> Subgraph:
    tensors = tuple(_tensor(tensor, buffers) for tensor in table.tables(0))
    operators = tuple(_operator(operator, codes) for operator in table.tables(3))
    inputs, outputs = table.numbers(1, "i"), table.numbers(2, "i")
    indices = {*inputs, *outputs}
    for operator in operators:
        indices.update(operator.outputs, set(operator.inputs + operator.intermediates) - {-1})
    for index in sorted(indices):
        _item(tensors, index, "tensor")
    return Subgraph(table.text(4), tensors, operators, inputs, outputs)


def _tensor(table: Table, buffers: list[Bytes]) -> TensorRecord:
    name, shape, signature = table.text(3), table.numbers(0, "i"), table.numbers(7, "i")
    _limit(len(shape), MAX_RANK, "axes in one tensor")
    if len(signature) != len(shape):
        signature = shape
    return TensorRecord(
        name=name,
        shape=shape,
        signature=tuple(-1 if s < 0 else n for s, n in zip(signature, shape, strict=True)),
        type=_item(schema.TYPES, table.number(1, "b"), "tensor type"),
        data=_item(buffers, table.number(2, "I"), "buffer"),
        quantization=_quantization(table.table(4), shape),
        is_variable=table.number(5, "?", False),
        is_sparse=table.table(6) is not None,
    )


def _quantization(table: Table | None, shape: tuple[int, ...]) -> Quantization | None:
    if table is None or not (scales := table.numbers(2, "f")):
        return None
    zero_points = table.numbers(3, "q") or (0,)
    if len(zero_points) != len(scales):
        zero_points = zero_points[:1] * len(scales)
    axis = table.number(6, "i") if len(scales) > 1 else 0
    if not (0 <= axis < len(shape) and shape[axis] == len(scales)):
        # Early converters gave a bias the axis of its weights.
        axis = shape.index(len(scales)) if len(scales) > 1 and len(scales) in shape else 0
    return Quantization(scales, zero_points, axis)


def _operator(table: Table, codes: list[tuple[str, str]]) -> OperatorRecord:
    code, custom_code = _item(codes, table.number(0, "I"), "operator code")
    options = table.table(4)
    return OperatorRecord(
        code=code,
        custom_code=custom_code,
        inputs=table.numbers(1, "i"),
        outputs=table.numbers(2, "i"),
        intermediates=table.numbers(8, "i"),
        options={key: _option(options, f) for key, f in schema.OPTIONS.get(code, {}).items()},
        custom_options=table.data(5),
    )


def _option(table: Table | None, field: schema.OptionField) -> Any:
    if field.code == "text":
        return table.text(field.slot) if table else ""
    if field.code == "ints":
        return table.numbers(field.slot, "i") if table else ()
    return table.number(field.slot, field.code, field.default) if table else field.default
