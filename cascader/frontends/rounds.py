"""How often a loop runs, where a counter decides that. All else is taken as unknown."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

MOST_ROUNDS = 100_000  # that are counted
FEW_ROUNDS = 5  # that a random input asks for, where it gives their number

_Known = int | None
_INT32 = range(-(2**31), 2**31)
# By TFLite's and TOSA's names.
_FUNCTIONS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "IDENTITY"), int),
    "ADD": operator.add,
    "SUB": operator.sub,
    "EQUAL": operator.eq,
    "NOT_EQUAL": operator.ne,
    "LESS": operator.lt,
    "LESS_EQUAL": operator.le,
    "GREATER": operator.gt,
    "GREATER_EQUAL": operator.ge,
    "LOGICAL_NOT": operator.not_,
    "LOGICAL_AND": operator.and_,
    "LOGICAL_OR": operator.or_,
}


class Counting(NamedTuple):
    """What a block does to single integers and truth values. Tensors are numbers."""

    inputs: Sequence[int]
    outputs: Sequence[int]
    constants: Mapping[int, int]
    operations: Sequence[tuple[str, Sequence[int], int]]  # a name, operands and a result

    def results(self, given: Sequence[_Known]) -> list[_Known]:
        values: dict[int, _Known] = {**self.constants, **dict(zip(self.inputs, given, strict=True))}
        for name, operands, result in self.operations:
            values[result] = _result(name, [values.get(each) for each in operands])
        return [values.get(each) for each in self.outputs]

    def heeds(self, given: Sequence[_Known]) -> bool:
        """Whether the inputs that are known could ever settle its first result."""
        known = {i for i, value in zip(self.inputs, given, strict=True) if value is not None}
        known.update(self.constants)
        for name, operands, result in self.operations:
            needs = any if name in ("LOGICAL_AND", "RESHAPE", "EXPAND_DIMS") else all
            known.update([result] * needs(each in known for each in operands))
        return self.outputs[0] in known


class Rounds(NamedTuple):
    most: int
    is_exact: bool  # if not, the data may end it sooner


def count_rounds(test: Counting, body: Counting, start: Sequence[_Known]) -> Rounds | None:
    """None if no bound is known."""
    state, is_exact = list(start), True
    for done in range(MOST_ROUNDS + 1):
        goes_on = test.results(state)[0]
        if goes_on is not None and not goes_on:
            return Rounds(done, is_exact)
        is_exact &= goes_on is not None
        if not test.heeds(state) or state == (state := body.results(state)):
            break
    return None


def _result(name: str, operands: list[_Known]) -> _Known:
    if name == "LOGICAL_AND" and 0 in operands:
        return 0
    if name in ("RESHAPE", "EXPAND_DIMS"):
        operands = operands[:1]
    if name not in _FUNCTIONS or None in operands:
        return None
    try:
        value = int(_FUNCTIONS[name](*operands))
    except TypeError:  # a damaged file gives it other operands
        return None
    return value if value in _INT32 else None
