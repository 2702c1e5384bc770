"""Which values an input of a model may take, judged by the operators that it reaches.

Noise is no index, shape, divisor or argument of a logarithm, and a runtime that is given it as one
refuses or reads out of bounds.
"""

import math
from collections.abc import Callable
from itertools import combinations, permutations

import numpy as np

from cascader.frontends.front_end import Bounds
from cascader.frontends.rounds import FEW_ROUNDS
from cascader.frontends.tflite.model import OperatorRecord, Subgraph, TensorRecord

_POSITIVE = {("LOG", 0), ("SQRT", 0), ("RSQRT", 0), ("POW", 0)}
_POSITIVE |= {("DIV", 1), ("FLOOR_DIV", 1), ("FLOOR_MOD", 1)}
_KEEP_ORDER = {"CAST", "EXPAND_DIMS", "RESHAPE", "SQUEEZE"}
_LOSE_SIGN = {"CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"}
_LOSE_SIGN |= {"ABS", "EXP", "LOGISTIC", "SOFTMAX", "SQUARE", "SQUARED_DIFFERENCE"}
_LEAST_REAL = 1 / 16  # stays positive when it is quantised


def input_bounds(graph: Subgraph) -> dict[int, Bounds]:
    """For those inputs, by index, that cannot take just any value."""
    # For each tensor: the inputs that it comes from, and whether it has their very values.
    origins = {index: {index: True} for index in graph.inputs}
    found: dict[int, Bounds] = {}
    for operator in graph.operators:
        passed: dict[int, bool] = {}
        for position, index in enumerate(operator.inputs):
            for origin, is_same in origins.get(index, {}).items():
                if bounds := _demand(graph, operator, position, graph.tensors[origin], is_same):
                    low, high = found.get(origin, bounds)
                    low = np.maximum(low, bounds[0])
                    found[origin] = low, np.maximum(np.minimum(high, bounds[1]), low)
                passed[origin] = is_same and position == 0 and operator.code in _KEEP_ORDER
        if operator.code not in _LOSE_SIGN:
            origins |= dict.fromkeys(operator.outputs, passed)
    return found


def _demand(
    graph: Subgraph, operator: OperatorRecord, position: int, origin: TensorRecord, is_same: bool
) -> Bounds | None:
    if (operator.code, position) in _POSITIVE:
        if "float" in origin.type:
            return _LEAST_REAL, 1
        zero = origin.quantization.zero_point if origin.quantization else 0
        return zero + 1, zero + (1 << 15)
    is_count = origin.type in ("int32", "int64") and math.prod(origin.shape) == 1
    if operator.code == "WHILE" and is_count:
        return 0, FEW_ROUNDS
    rule = _PARAMETERS.get((operator.code, position))
    if rule is None or not (is_same or origin.type in ("int32", "int64")):
        return None
    if not is_same:
        return 0, 0  # arithmetic lies between, which is most likely to hold at the start
    try:
        low, high = rule(_Site(graph, operator))
        if np.ndim(high):
            shape = graph.tensors[operator.inputs[position]].shape
            low, high = (np.broadcast_to(end, shape).reshape(origin.shape) for end in (low, high))
        return low, high
    except (ValueError, LookupError):  # the file does not state shapes that agree
        return 0, 0


class _Site:
    """An operator, with the shapes that the file states around it."""

    def __init__(self, graph: Subgraph, operator: OperatorRecord) -> None:
        self.options = operator.options
        self.inputs = [graph.tensors[index] for index in operator.inputs]
        self.before = np.array(self.inputs[0].shape, np.int64)
        self.after = np.array(graph.tensors[operator.outputs[0]].shape, np.int64)

    def constant(self, position: int, default: int) -> np.ndarray:
        record = self.inputs[position]
        return record.data.view(record.type) if record.data.size else np.array(default)

    def slice_lengths(self) -> np.ndarray:
        """What a STRIDED_SLICE spans on each axis, those that it drops among them."""
        kept, dropped = iter(self.after), self.options["shrink_axis_mask"]
        counts = [1 if dropped >> axis & 1 else next(kept, 1) for axis in range(len(self.before))]
        return np.asarray((np.array(counts) - 1) * self.constant(3, 1) + 1)


def _exactly(values: object) -> Bounds:
    return np.asarray(values), np.asarray(values)


def _slice_start(site: _Site) -> Bounds:
    if not site.inputs[2].data.size or site.options["offset"]:
        return 0, 0
    end = site.constant(2, 0)
    return _exactly(np.maximum(np.where(end > 0, end, end + site.before) - site.slice_lengths(), 0))


def _permutation(site: _Site) -> Bounds:
    orders = map(list, permutations(range(len(site.before))))
    return _exactly(next((o for o in orders if np.array_equal(site.before[o], site.after)), 0))


def _paddings(site: _Site) -> Bounds:
    added = site.after - site.before
    return _exactly(np.stack([added // 2, added - added // 2], axis=1))


def _axes(site: _Site) -> Bounds:
    """The last ones whose loss leaves the stated shape."""
    count, rank = math.prod(site.inputs[1].shape), len(site.before)
    for axes in combinations(reversed(range(rank)), count):
        kept = np.where(np.isin(range(rank), axes), 1, site.before)
        if site.after.tolist() in (kept.tolist(), np.delete(kept, axes).tolist()):
            return _exactly(np.reshape(axes, site.inputs[1].shape))
    return 0, 0


_REDUCTIONS = ("ARG_MAX", "ARG_MIN", "MEAN", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "SUM")
_SIZES = ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_SHAPES = (("BROADCAST_TO", 1), ("FILL", 0), ("RESHAPE", 1), ("SLICE", 2), ("TRANSPOSE_CONV", 0))
# By operator and position among its inputs.
_PARAMETERS: dict[tuple[str, int], Callable[[_Site], Bounds]] = {
    ("EMBEDDING_LOOKUP", 0): lambda site: (0, site.inputs[1].shape[0] - 1),
    ("GATHER", 1): lambda site: (0, site.before[site.options["axis"]] - 1),
    ("GATHER_ND", 1): lambda site: (0, site.before[: site.inputs[1].shape[-1]] - 1),
    ("SLICE", 1): lambda site: (0, (site.before - site.after) * (site.constant(2, 0) >= 0)),
    ("STRIDED_SLICE", 1): _slice_start,
    ("STRIDED_SLICE", 2): lambda site: _exactly(site.constant(1, 0) + site.slice_lengths()),
    ("STRIDED_SLICE", 3): lambda site: (1, 1),
    ("TILE", 1): lambda site: _exactly(site.after // np.maximum(site.before, 1)),
    ("TRANSPOSE", 1): _permutation,
    **{(code, 1): _paddings for code in ("PAD", "PADV2", "MIRROR_PAD")},
    **{(code, 1): _axes for code in _REDUCTIONS},
    **{(code, 1): lambda site: _exactly(site.after[1:3]) for code in _SIZES},
    **dict.fromkeys(_SHAPES, lambda site: _exactly(site.after)),
}
