"""The built-in matchers, in the order that they are tried, and what is left to the CPU."""

from collections.abc import Callable

from cascader.legalize.building.constraints import NPU_DTYPES
from cascader.matchers.elementwise import match_binary
from cascader.matchers.expressions import Call, Computation, Fn, Fold, loads, walk
from cascader.matchers.indices import is_pointwise
from cascader.matchers.kernels import match_kernel
from cascader.matchers.match import Match, StageMatcher
from cascader.matchers.movement import match_movement
from cascader.matchers.pooling import match_pooling
from cascader.matchers.templates import match_arg_max, match_bilinear, match_softmax
from cascader.matchers.unary import match_unary
from cascader.matchers.weighted import match_weighted
from cascader.operators.layers import Opaque

BUILT_IN: tuple[StageMatcher, ...] = (
    match_weighted,
    match_pooling,
    match_softmax,
    match_bilinear,
    match_arg_max,
    match_binary,
    match_kernel,
    match_movement,
    match_unary,
)
_GLUE = {Fn.CAST, Fn.SELECT, Fn.AND, Fn.OR, Fn.NOT, Fn.LT, Fn.LE, Fn.GT, Fn.GE, Fn.EQ, Fn.NE}


def match_built_in(stage: Computation) -> Match | None:
    return next(filter(None, (matcher(stage) for matcher in BUILT_IN)), None)


def unmatched(stage: Computation, find: Callable[[Computation], Match | None]) -> Match:
    """One CPU operator for the stage, and for what only it reads and `find` cannot match either."""
    group = [stage]
    inputs: dict[Computation, None] = {}
    for member in group:
        assert member.body is not None
        for read in member.reads:
            is_private = read.readers == [member] and not (read.is_kept or read.is_constant)
            own = (load for load in loads(member.body) if load.stage is read)
            is_inline = is_private and all(is_pointwise(load, member.axes) for load in own)
            if is_inline and read.body and not find(read):
                group.append(read)
            else:
                inputs[read] = None
    functions = _functions(group)
    dtypes = [other.dtype for other in (*inputs, *group) if other.dtype not in NPU_DTYPES]
    reason = f"no matcher knows this expression of {', '.join(functions)}"
    if foreign := next((dtype for dtype in dtypes if dtype != "bool"), None):
        reason = f"the NPU takes {', '.join(NPU_DTYPES)}; this works in {foreign}"
    return Match(functions[0] if len(functions) == 1 else "compute", Opaque(reason), tuple(inputs))


def _functions(group: list[Computation]) -> list[str]:
    """What the stages compute, leaving out the arithmetic on their indices."""
    found: dict[str, None] = {}
    for stage in reversed(group):
        assert stage.body is not None
        for node in walk(stage.body):
            if isinstance(node, Call | Fold) and loads(node):
                found[str(node.function)] = None
    return [name for name in found if name not in _GLUE] or list(found) or ["indices"]
