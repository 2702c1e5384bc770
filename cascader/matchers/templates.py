"""Operators that take many stages, known by building them again and comparing the expressions."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import tvm_ffi
from tvm import te, topi

from cascader.builders import formulas
from cascader.matchers.evaluation import assumed
from cascader.matchers.expressions import Call, Computation, Element, Expr, Fn, Fold, Var, loads
from cascader.matchers.match import Match
from cascader.matchers.stages import key_of, read_stages
from cascader.operators import layers

_TOPI_MODES = {
    "asymmetric": (False, False),
    "align_corners": (True, False),
    "half_pixel": (False, True),
}
_RESIZES_IN_FLOAT = "the NPU resizes in fixed point and rounds; TOPI's result can differ by 1"


def match_softmax(stage: Computation) -> Match | None:
    return _float_softmax(stage) if "float" in stage.dtype else _table_softmax(stage)


def _float_softmax(stage: Computation) -> Match | None:
    if len(stage.reads) != 2 or not stage.reads[0].reads:
        return None
    x = stage.reads[0].reads[0]
    is_alike = x.shape == stage.shape and x.dtype == stage.dtype and bool(stage.shape)
    found = is_alike and _is_built_by(topi.nn.softmax, stage, [x])
    return Match("softmax", layers.Softmax(), (x,)) if found else None


def _table_softmax(stage: Computation) -> Match | None:
    table = next((read for read in stage.reads if read.is_constant), None)
    x = next(
        (read for read in stage.reads if read.shape == stage.shape and read is not table), None
    )
    if x is None or table is None or len(stage.reads) != 5 or x.dtype not in ("int8", "uint8"):
        return None
    if (
        table.shape != (256,)
        or not x.shape
        or not _is_built_by(formulas.softmax, stage, [x, table])
    ):
        return None
    entries = assumed(table.element, table.axes)
    if entries is None:
        return None
    return Match("softmax", layers.Softmax(exponentials=tuple(entries.tolist())), (x,))


def match_bilinear(stage: Computation) -> Match | None:
    assert stage.body is not None
    if len(stage.reads) != 1 or len(loads(stage.body)) < 4:
        return None
    x = stage.reads[0]
    if not len(x.shape) == len(stage.shape) == 4:
        return None
    for build, operator, inexact in _bilinear_forms((stage.shape[1], stage.shape[2])):
        if _is_built_by(build, stage, [x]):
            return Match("resize_bilinear", operator, (x,), inexact)
    return None


def _bilinear_forms(
    size: tuple[int, int],
) -> Iterator[tuple[Callable[..., Any], layers.Resize, str | None]]:
    for mode, (corners, centres) in _TOPI_MODES.items():
        operator = layers.Resize(True, corners, centres)
        modes: dict[str, Any] = {"align_corners": corners, "half_pixel_centers": centres}
        yield partial(formulas.resize, size=size, bilinear=True, **modes), operator, None
        stock = partial(topi.image.resize2d, roi=[0.0] * 4, size=size, layout="NHWC")
        yield partial(stock, coordinate_transformation_mode=mode), operator, _RESIZES_IN_FLOAT


def match_arg_max(stage: Computation) -> Match | None:
    pairs = stage.reads[0] if len(stage.reads) == 1 else stage
    if not (isinstance(pairs.body, Fold) and pairs.body.function is Fn.UNKNOWN and pairs.reads):
        return None
    x = pairs.reads[0]
    for axis in range(len(x.shape)):
        build = partial(topi.argmax, axis=axis, keepdims=len(x.shape) == len(stage.shape))
        # Our expressions do not spell out such a reducer, so TVM compares that.
        if _is_built_by(build, stage, [x]) and _same_reducer(build(x.tensor), stage.tensor):
            return Match("arg_max", layers.Reduce(layers.Reduction.ARG_MAX, (axis,)), (x,))
    return None


def _same_reducer(*results: Any) -> bool:
    first, second = (result.op.input_tensors[0].op.body[0].combiner for result in results)
    return bool(tvm_ffi.structural_equal(first, second, map_free_vars=True))


def _is_built_by(
    build: Callable[..., Any], stage: Computation, inputs: Sequence[Computation]
) -> bool:
    stand_ins = [te.placeholder(source.shape, source.dtype) for source in inputs]
    result = build(*stand_ins)
    stages = read_stages(stand_ins, [result])
    twins: dict[Any, Any] = {stages[key_of(t)]: s for t, s in zip(stand_ins, inputs, strict=True)}
    return _same_stage(stages[key_of(result)], stage, twins)


def _same_stage(wanted: Computation, found: Computation, twins: dict[Any, Any]) -> bool:
    """`twins` holds the stages and variables that are already known to correspond."""
    if wanted in twins:
        return twins[wanted] is found
    is_inner = bool(wanted.readers)
    if (wanted.shape, wanted.dtype) != (found.shape, found.dtype) or (is_inner and found.is_kept):
        return False
    twins[wanted] = found
    twins.update(zip(wanted.axes, found.axes, strict=True))
    return _same(wanted.body, found.body, twins)


def _same(wanted: Expr | None, found: Expr | None, twins: dict[Any, Any]) -> bool:
    def all_same(ours: Sequence[Expr], theirs: Sequence[Expr]) -> bool:
        pairs = zip(ours, theirs, strict=False)
        return len(ours) == len(theirs) and all(_same(a, b, twins) for a, b in pairs)

    match wanted, found:
        case Var() as a, Var() as b:
            return a.extent == b.extent and twins.setdefault(a, b) is b
        case Element() as a, Element() as b:
            return _same_stage(a.stage, b.stage, twins) and all_same(a.indices, b.indices)
        case Call() as a, Call() as b:
            return (a.function, a.dtype) == (b.function, b.dtype) and all_same(a.args, b.args)
        case Fold() as a, Fold() as b:
            return a.function == b.function and all_same((*a.axes, a.body), (*b.axes, b.body))
    return wanted == found
