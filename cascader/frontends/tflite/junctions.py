"""Lays a WHILE or an IF out as junctions and blocks, by what TFLite Micro's kernels do.

Those copy each operand to its subgraph's input, and each result back. An input that lies where its
value already is takes no memory and no time. So a loop's test and body read the operator's own
outputs, which hold the loop's state, and both arms of a condition read one copy of the operands.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from cascader.frontends.rounds import Counting, count_rounds
from cascader.frontends.tflite.model import Subgraph, TensorRecord, TfliteModel
from cascader.frontends.tflite.node import require
from cascader.frontends.tflite.subgraphs import called_by
from cascader.frontends.tflite.tensors import Tensors
from cascader.graph.layer import Layer
from cascader.graph.tensor import Tensor
from cascader.legalize.rewrites.folding import make_constant
from cascader.operators.flow import LATER_JUNCTIONS
from cascader.operators.junction import Junction

_Ends = Sequence[Tensor]


class Unfolder:
    """`read` gives the layers of a subgraph whose inputs are defined."""

    def __init__(
        self, model: TfliteModel, tensors: Tensors, read: Callable[[int], list[Layer]]
    ) -> None:
        self._model, self._tensors, self._read = model, tensors, read
        self._records = model.whole.tensors
        self.constants: list[Tensor] = []  # the inputs of arms that were given constants

    def unfolded(self, layer: Layer) -> tuple[Layer, ...]:
        """Raises InconsistentError if its subgraphs do not keep the sizes that it states."""
        assert layer.source is not None
        called = called_by(self._model.whole.operators[layer.source])
        return (self._loop if layer.op == "while" else self._condition)(layer, *called)

    def _loop(self, layer: Layer, test: int, body: int) -> tuple[Layer, ...]:
        operands, state = [t for t in layer.inputs if t], layer.outputs
        _require_alike(operands, state)
        own_test, own_body = (self._model.renumbered[index] for index in (test, body))
        # The results are copied one by one, so one that changes places must not be the state.
        pairs = zip(own_body.inputs, own_body.outputs, strict=True)
        moving = {result for given, result in pairs if given != result}
        tested = self._arguments(own_test.inputs, state)
        first, verdict = self._block(test)
        given = self._arguments(own_body.inputs, state, moving)
        second, results = self._block(body)
        _require_alike(results, state)
        start = [_number(t) for t in operands]
        rounds = count_rounds(self._counting(own_test), self._counting(own_body), start)
        size, (middle, end) = sum(t.size for t in state), LATER_JUNCTIONS[layer.op]
        return (
            _junction(layer, layer.op, operands, [*state, *tested], 2 * size),
            *first,
            # Older runtimes read the operands again after the first test.
            _junction(layer, middle, [*verdict, *operands, *state], given, size),
            *second,
            _junction(layer, end, [*results, *state], [], 2 * size, rounds and rounds.most),
        )

    def _condition(self, layer: Layer, then: int, otherwise: int) -> tuple[Layer, ...]:
        """A constant operand goes into the arms, whose weights it often is."""
        verdict, *operands = (t for t in layer.inputs if t)
        sides = [self._model.renumbered[index].inputs for index in (then, otherwise)]
        passed = []
        for operand, *indices in zip(operands, *sides, strict=True):
            if not operand.is_constant or operand.values is None:
                passed.append((operand, *indices))
                continue
            for index in indices:
                self.constants.append(constant := self._argument(index, operand))
                make_constant(constant, operand.values.reshape(constant.shape))
        shared = [self._argument(index, operand) for operand, index, _ in passed]
        first, first_results = self._block(then)
        apart = self._arguments([index for *_, index in passed], shared)
        second, second_results = self._block(otherwise)
        for results in (first_results, second_results):
            _require_alike(results, layer.outputs)
        reads, (middle, end) = [verdict, *(each for each, *_ in passed)], LATER_JUNCTIONS[layer.op]
        size = sum(t.size for t in layer.outputs)
        return (
            _junction(layer, layer.op, reads, [*shared, *apart], sum(t.size for t in reads)),
            *first,
            _junction(layer, middle, [*first_results, *shared, *apart], layer.outputs, size),
            *second,
            _junction(layer, end, [*second_results, *layer.outputs], [], size),
        )

    def _block(self, index: int) -> tuple[list[Layer], list[Tensor]]:
        layers = self._read(index)
        return layers, [*map(self._tensors.use, self._model.renumbered[index].outputs)]

    def _arguments(
        self, indices: Sequence[int], given: _Ends, unshared: set[int] | None = None
    ) -> list[Tensor]:
        """Each is the tensor that it is given, if it can be. Returns the others."""
        own = []
        for index, tensor in zip(indices, given, strict=True):
            assert tensor.source is not None
            forms = (_form(self._records[each]) for each in (index, tensor.source))
            if next(forms) == next(forms) and index not in (unshared or ()):
                self._tensors.alias(index, tensor)
            else:
                own.append(self._argument(index, tensor))
        return own

    def _argument(self, index: int, given: Tensor) -> Tensor:
        tensor = self._tensors.define(index, self._records[index].shape)
        _require_alike([tensor], [given])
        return tensor

    def _counting(self, graph: Subgraph) -> Counting:
        def counts(index: int) -> bool:
            record = self._records[index]
            is_plain = record.type in ("int32", "bool") and not record.quantization
            return is_plain and math.prod(record.shape) == 1

        plain = [
            each
            for each in graph.operators
            if len(each.outputs) == 1 and counts(each.outputs[0])
            if not each.options.get("fused_activation_function")
        ]
        read = {*graph.outputs, *(index for each in plain for index in each.inputs if index >= 0)}
        numbers = {index: _number(self._tensors.use(index)) for index in read if counts(index)}
        return Counting(
            graph.inputs,
            graph.outputs,
            {index: number for index, number in numbers.items() if number is not None},
            [(each.code, each.inputs, each.outputs[0]) for each in plain],
        )


def _junction(
    whole: Layer, op: str, reads: _Ends, writes: _Ends, moved_bytes: int, rounds: int | None = None
) -> Layer:
    name = whole.name if op == whole.op else f"{whole.name} ({op})"
    operator = Junction("the runtime calls its subgraphs", 0, moved_bytes, rounds)
    return Layer(name, op, operator, (*dict.fromkeys(reads),), tuple(writes), whole.source)


def _number(tensor: Tensor) -> int | None:
    is_plain = tensor.dtype in ("int32", "bool") and not tensor.quantization
    if tensor.values is None or tensor.values.size != 1 or not is_plain:
        return None
    return int(np.ravel(tensor.values)[0])


def _form(record: TensorRecord) -> object:
    return record.shape, record.type, record.quantization


def _require_alike(first: _Ends, second: _Ends) -> None:
    forms = ([(t.dtype, t.size) for t in side] for side in (first, second))
    require(next(forms) == next(forms), "a tensor changes its size between its subgraphs")
