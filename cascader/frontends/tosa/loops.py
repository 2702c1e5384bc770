"""How many rounds a WHILE_LOOP has, and the same model with its short loops written out."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

from cascader.frontends.rounds import Counting, Rounds, count_rounds
from cascader.frontends.tflite.flatbuffer import MalformedError
from cascader.frontends.tosa.model import TosaLoop, TosaModel, TosaOperator

# The most operators that one loop is unrolled to. An NPU that branches needs none of that, and
# gains only a little time for the commands that it costs.
MOST_UNROLLED, MOST_UNROLLED_IF_IT_BRANCHES = 4096, 256


def unrolled(model: TosaModel, most_operators: int) -> TosaModel:
    """The loops that are left state their bounds. New tensors follow the file's."""
    unroller = _Unroller(model, most_operators)
    operators = list(unroller.rewritten(model.operators))
    return model._replace(tensors=unroller.tensors, operators=operators)


class _Unroller:
    def __init__(self, model: TosaModel, most_operators: int) -> None:
        self.tensors, self._most = list(model.tensors), most_operators
        constants = (i for each in model.operators if each.code == "CONST" for i in each.outputs)
        self._numbers: dict[int, int] = {}
        for index in filter(self._counts, constants):
            with suppress(MalformedError):  # which the reader will report
                self._numbers[index] = int(self.tensors[index].values().item())

    def rewritten(self, operators: Sequence[TosaOperator]) -> Iterator[TosaOperator]:
        for operator in operators:
            if (loop := operator.loop) is None:
                yield operator
                continue
            rounds = self._rounds(operator, loop)
            test, body = (list(self.rewritten(each)) for each in (loop.test, loop.body))
            loop = loop._replace(test=test, body=body, most_rounds=rounds.most if rounds else None)
            is_short = rounds and rounds.is_exact and rounds.most * len(body) <= self._most
            if is_short and not any(each.loop for each in body):
                yield from self._written_out(operator, loop)
            else:
                yield operator._replace(loop=loop)

    def _rounds(self, operator: TosaOperator, loop: TosaLoop) -> Rounds | None:
        def counting(operators: Sequence[TosaOperator], results: Sequence[int]) -> Counting:
            plain = (e for e in operators if len(e.outputs) == 1 and self._counts(e.outputs[0]))
            operations = [(each.code, each.inputs, each.outputs[0]) for each in plain]
            read = {*results, *(index for _, inputs, _ in operations for index in inputs)}
            constants = {index: self._numbers[index] for index in read & self._numbers.keys()}
            return Counting(operator.outputs, results, constants, operations)

        start = [self._numbers.get(index) for index in operator.inputs[: len(operator.outputs)]]
        test = counting(loop.test, [loop.stated_verdict])
        return count_rounds(test, counting(loop.body, loop.results), start)

    def _counts(self, index: int) -> bool:
        tensor = self.tensors[index]
        return tensor.type in ("int32", "bool") and math.prod(tensor.shape) == 1

    def _written_out(self, operator: TosaOperator, loop: TosaLoop) -> Iterator[TosaOperator]:
        state = operator.inputs[: len(operator.outputs)]
        for number in range(loop.most_rounds or 0):
            own = dict(zip(operator.outputs, state, strict=True))
            for each in loop.body:
                for index in each.outputs:
                    own[index], tensor = len(self.tensors), self.tensors[index]
                    self.tensors.append(tensor._replace(name=f"{tensor.name}/round{number}"))
                inputs, outputs = (
                    tuple(own.get(i, i) for i in side) for side in (each.inputs, each.outputs)
                )
                yield each._replace(inputs=inputs, outputs=outputs)
            state = tuple(own.get(index, index) for index in loop.results)
        for last, result in zip(state, operator.outputs, strict=True):
            yield TosaOperator("IDENTITY", {}, (last,), (result,))
