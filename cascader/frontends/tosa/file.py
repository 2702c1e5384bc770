"""Reads a .tosa file as a Network.

Each operator becomes a layer of its own, with its shapes and types checked. The passes of
`cascader.legalize` then find what belongs together, by structure alone.
"""

import math
from collections.abc import Hashable, Sequence

from msgspec.structs import replace

from cascader.errors import InputError
from cascader.frontends.tflite.flatbuffer import MalformedError
from cascader.frontends.tflite.node import OpaqueError, require
from cascader.frontends.tosa import elementwise, schema, structural, windows
from cascader.frontends.tosa.composites import expanded
from cascader.frontends.tosa.model import TosaLoop, TosaModel, TosaOperator
from cascader.frontends.tosa.node import TosaNode
from cascader.frontends.tosa.operands import simplify_operands
from cascader.frontends.tosa.wrapping import WRAPPING_NOTE, with_wrapping_products
from cascader.graph.layer import Layer, Network
from cascader.graph.tensor import Tensor
from cascader.legalize.building.evaluation import can_evaluate, evaluate
from cascader.legalize.rewrites.folding import MAX_FOLDED_ELEMENTS, fold, make_constant
from cascader.operators.flow import LATER_JUNCTIONS
from cascader.operators.geometry import InconsistentError
from cascader.operators.junction import Junction
from cascader.operators.layers import Concatenate, Lookup, Opaque, Reshape

_READERS = elementwise.READERS | structural.READERS | windows.READERS
_FOLDING_ALLOWANCE_BYTES = 2**28
_SHARED_CONSTANT_BYTES = 4096  # equal constants up to this size are one tensor
_REASONS = {"CUSTOM": "it is a custom operator"}
_NO_BRANCHES = (
    "only the U85 can branch, and elsewhere a loop is unrolled, which takes a constant count of"
    " rounds and at most {:,} operators in all"
)


def network_of(model: TosaModel, name: str) -> Network:
    """Every `source` is an index into the model's tensors."""
    reader = _TosaReader(model)
    try:
        network = reader.read()
    except (InconsistentError, MalformedError) as error:
        raise InputError(
            f"{name} is corrupt: in {reader.place}, {error}. Export it again."
        ) from None
    layers = expanded(network.layers, network.outputs)
    exact = [*with_wrapping_products(layers)]
    notes = (*network.notes, *[WRAPPING_NOTE] * (len(exact) > len(layers)))
    return replace(network, layers=tuple(simplify_operands(exact)), notes=notes)


def _choice(result: Tensor, number: Tensor, *arms: Tensor) -> list[Layer]:
    """Each arm fills a row of a table. `backends.branching` skips the one that is not looked up."""
    table = Tensor((2, *result.shape), result.dtype, name=f"{result.name}/arms")
    return [
        Layer(table.name, "cond_if", Concatenate(0), arms, (table,)),
        Layer(result.name, "cond_if", Lookup(), (table, number), (result,)),
    ]


class _TosaReader:
    def __init__(self, model: TosaModel) -> None:
        self.place = "the model's inputs"  # what is being read, for messages
        self._model = model
        self._tensors = [
            Tensor(record.shape, schema.HELD_AS[record.type], name=record.name, source=index)
            for index, record in enumerate(model.tensors)
        ]
        self._outputs = set(model.outputs)
        self._layers: list[Layer] = []
        self._seen: dict[Hashable, Tensor] = {}
        self._folded_bytes = 0

    def read(self) -> Network:
        inputs = tuple(self._tensors[index] for index in self._model.inputs)
        self._read_block(self._model.operators)
        outputs = tuple(self._written(self._tensors[i], inputs) for i in self._model.outputs)
        return Network(tuple(self._layers), inputs, outputs, has_cpu=False)

    def _read_block(self, operators: Sequence[TosaOperator]) -> None:
        for record in operators:
            require(record.outputs or record.code not in _READERS, f"a {record.code} has no result")
            for index in record.outputs[:1]:
                self.place = f"{record.code} {self._tensors[index].name!r}"
                self._read_operator(record, index)

    def _read_loop(self, record: TosaOperator, loop: TosaLoop) -> None:
        """As `backends.looping` takes its junctions. Nothing in a block stands for one outside."""
        from cascader.frontends.tosa.loops import MOST_UNROLLED

        def at(indices: Sequence[int]) -> tuple[Tensor, ...]:
            return tuple(self._tensors[index] for index in indices)

        def add(op: str, reads: Sequence[int], size: int, rounds: int | None = None) -> None:
            junction = Junction(_NO_BRANCHES.format(MOST_UNROLLED), 0, size, rounds)
            is_first = op == "while_loop"
            name, writes = state[0].name + f" ({op})" * (not is_first), state * is_first
            self._layers.append(Layer(name, op, junction, at(reads), writes, record.outputs[0]))

        state, seen = at(record.outputs), self._seen
        size, (middle, end) = sum(t.size for t in state), LATER_JUNCTIONS["while_loop"]
        add("while_loop", record.inputs[: len(state)], size)
        self._seen = dict(seen)
        self._read_block(loop.test)
        require(not self._tensors[loop.verdict].is_constant, "its condition never changes")
        add(middle, [loop.verdict], 0)
        self._seen = dict(seen)
        self._read_block(loop.body)
        add(end, [*loop.results, *record.outputs], size, loop.most_rounds)
        self._seen = seen

    def _read_operator(self, record: TosaOperator, index: int) -> None:
        result = self._tensors[index]
        if record.code in ("CONST", "CONST_SHAPE"):
            require(len(record.outputs) == 1, "it has several results")
            make_constant(result, self._model.tensors[index].values())
            assert result.values is not None
            if result.size <= _SHARED_CONSTANT_BYTES:
                self._share(index, result.values.tobytes())
            return
        if record.loop:
            self._read_loop(record, record.loop)
            return
        if record.code == "COND_IF":
            self._layers += _choice(result, *(self._tensors[each] for each in record.inputs))
            return
        layer = self._layer(record, result)
        # ExecuTorch repeats itself: a layer norm works out its mean twice.
        if isinstance(layer.operator, Opaque) or self._share(index, (layer.operator, layer.inputs)):
            self._fold(layer)
            self._layers.append(layer)

    def _layer(self, record: TosaOperator, result: Tensor) -> Layer:
        inputs = tuple(self._tensors[index] for index in record.inputs)
        op = record.code.lower()
        try:
            if record.code not in _READERS:
                raise OpaqueError(_REASONS.get(record.code, "the NPU has no such operator"))
            meaning = _READERS[record.code](
                TosaNode(record.code, record.attributes, inputs, result)
            )
        except OpaqueError as reason:
            outputs = tuple(self._tensors[index] for index in record.outputs)
            return Layer(result.name, op, Opaque(str(reason)), inputs, outputs)
        require(len(record.outputs) == 1, "it has several results")
        require(
            (result.dtype, result.shape) == (meaning.dtype, meaning.shape),
            f"the result is {meaning.dtype} {list(meaning.shape)}, but the file says "
            f"{result.dtype} {list(result.shape)}",
        )
        return Layer(result.name, op, meaning.operator, meaning.operands, (result,))

    def _share(self, index: int, origin: Hashable) -> bool:
        """Whether the tensor stays itself, rather than an earlier one of the same origin."""
        tensor = self._tensors[index]
        first = self._seen.setdefault((origin, tensor.dtype, tuple(tensor.shape)), tensor)
        if index not in self._outputs:
            self._tensors[index] = first
        return self._tensors[index] is tensor

    def _fold(self, layer: Layer) -> None:
        """A folded layer stays for now, since a constant may serve better before its rescale."""
        result, values = layer.outputs[0], [t.values for t in layer.inputs if t]
        known = [each for each in values if each is not None]
        is_small = math.prod(result.shape) <= MAX_FOLDED_ELEMENTS
        if (
            len(known) < len(values)
            or not is_small
            or self._folded_bytes > _FOLDING_ALLOWANCE_BYTES
        ):
            return
        if can_evaluate(layer.operator):
            make_constant(result, evaluate(layer.operator, known, result.dtype))
        else:
            fold(layer)
        self._folded_bytes += result.size * result.is_constant

    def _written(self, tensor: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """The NPU must write each output, even one that is a constant or an input."""
        if not tensor.is_constant and tensor not in inputs:
            return tensor
        name = f"{tensor.name}/copy"
        copy = Tensor(tensor.shape, tensor.dtype, name=name, source=tensor.source)
        self._layers.append(Layer(name, "identity", Reshape(), (tensor,), (copy,)))
        return copy
