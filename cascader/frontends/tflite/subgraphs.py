"""The subgraphs that WHILE and IF run, and which of them can be planned with the first."""

from collections import Counter
from collections.abc import Iterator

from cascader.frontends.tflite.model import OperatorRecord, TfliteModel

CALLED = {
    "WHILE": ("cond_subgraph_index", "body_subgraph_index"),
    "IF": ("then_subgraph_index", "else_subgraph_index"),
}
DEEPEST_NESTING = 16


def called_by(operator: OperatorRecord) -> tuple[int, ...]:
    return tuple(n for key, n in operator.options.items() if key.endswith("_subgraph_index"))


def obstacle_to_entering(model: TfliteModel, operator: OperatorRecord) -> str | None:
    """Why a WHILE or an IF must run as a whole, with all that it calls."""
    callers = Counter(n for each in model.whole.operators for n in called_by(each))
    for index, depth in _reached(model, operator, 1):
        if not 0 < index < len(model.subgraphs):
            return f"there is no subgraph {index} to call"
        if depth > DEEPEST_NESTING:
            return f"its subgraphs are nested over {DEEPEST_NESTING} deep"
        if callers[index] > 1:
            return "another operator calls the same subgraph"
        if any(t.is_variable or t.type == "resource" for t in model.subgraphs[index].tensors):
            return "its subgraphs use variables"
        if any(t.type in ("string", "variant") for t in model.subgraphs[index].tensors):
            return "its subgraphs use lists or strings"
    return None if _fits(model, operator) else "its operands are not those of its subgraphs"


def _reached(model: TfliteModel, operator: OperatorRecord, depth: int) -> Iterator[tuple[int, int]]:
    for index in called_by(operator):
        yield index, depth
        for inner in model.subgraphs[index].operators:
            yield from _reached(model, inner, depth + 1)


def _fits(model: TfliteModel, operator: OperatorRecord) -> bool:
    first, second = (model.subgraphs[index] for index in called_by(operator))
    is_loop, results = operator.code == "WHILE", len(operator.outputs)
    given = len(operator.inputs) - (not is_loop)
    return (
        min(operator.inputs, default=-1) >= 0
        and len(first.inputs) == len(second.inputs) == given
        and (len(first.outputs), len(second.outputs)) == (1 if is_loop else results, results)
        and (not is_loop or results == given)
    )
