"""Random .tflite models of one operator each, for every row of Vela's supported-operator report.

Most are small and ordinary. Now and then an extent, a window or a stride is far beyond the usual.
"""

import math

import numpy as np

from benchmarks.drawn_flow import TFLITE_KINDS
from tests.support.tflite_models import ModelBuilder

_CLAMPS = (None, None, "relu", "relu6", "relu_n1_to_1")
_COMPARISONS = ("EQUAL", "NOT_EQUAL", "GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")
_CURVES = "ABS ELU EXP GELU HARD_SWISH LEAKY_RELU LOG NEG RSQRT"
_RESCALES = "RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1"


class Dice:
    """What both formats draw with. `random` is NumPy's generator."""

    random: np.random.Generator

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def chance(self, share):
        return bool(self.random.random() < share)

    def number(self, usual, rare=0, least=1):
        most = rare if rare and self.chance(0.15) else usual
        return int(self.random.integers(least, max(most, least), endpoint=True))

    def pair(self, usual, rare=0):
        return self.number(usual, rare), self.number(usual, rare)

    def extents(self, least_rank=1, most_rank=5):
        rank = self.number(most_rank, 6 * (most_rank == 5), least_rank)
        shape = [self.number(7 if rank < 6 else 4) for _ in range(rank)]
        if self.chance(0.3):
            shape[self.axis(shape)] = self.number(40, 20_000 // math.prod(shape) + 1)
        return tuple(shape)

    def image(self):
        batch = self.pick(1, 1, 1, 1, 2, 3)
        return batch, *self.pair(14, 70), self.number(12, 40)

    def axis(self, shape):
        return self.number(len(shape)) - 1

    def thinner(self, shape):
        """One that broadcasts to `shape`."""
        return tuple(1 if self.chance(0.25) else extent for extent in shape)


class TfliteDraw(ModelBuilder, Dice):
    def __init__(self, seed):
        super().__init__("int8", seed)
        self.dtype = self.pick("int8", "int8", "uint8", "int16")

    def map(self, shape, *others, dtype=None):
        """An input with its own quantisation, and sometimes one of the `others` for its type."""
        dtype = dtype or (self.pick(*others) if others and self.chance(0.25) else self.dtype)
        signature = [-1, *shape[1:]] if shape[0] == 1 and self.chance(0.1) else None
        return self.input(shape, dtype, *self.scaling(dtype), signature=signature)

    def filter(self, x, shape, axis=0, per_channel=True):
        """Now and then with computed weights, or a bias of another width."""
        weights, bias = super().filter(x, shape, axis, per_channel and self.chance(0.8))
        if len(shape) == 4 and self.chance(0.1):
            weights = self.input(shape, *weights[2:], axis=axis)
        if x.dtype == "int16" and (len(shape), axis) == (4, 0) and self.chance(0.2):
            bias = self.constant(self.values(bias.shape, "int8"), "int32", bias.scale)
        return weights, bias

    def scaling(self, dtype):
        if dtype in ("int32", "int64", "bool"):
            return 1.0, 0
        scale = self.random.uniform(0.01, 0.08) / (256 if dtype == "int16" else 1)
        middle = {"int8": 0, "uint8": 128}.get(dtype)
        return scale, 0 if middle is None else middle + self.number(40, 127, least=-40)

    def movable(self, least_rank=1, most_rank=5):
        return self.map(self.extents(least_rank, most_rank), "int32", "int32", "bool", "int64")

    def twin(self, x, shape):
        if self.chance(0.25):
            return self.constant_like(x, shape)
        return self.input(shape, x.dtype, x.scale, x.zero_point)

    def result(self, shape, dtype):
        return self.tensor(shape, dtype, *self.scaling(dtype))

    def window(self, x, dilation=(1, 1)):
        kernel, padding = self.pair(4, 20), self.pick("same", "valid")
        if padding == "valid":
            room = zip(kernel, x.shape[1:3], dilation, strict=True)
            kernel = tuple(min(taps, (extent - 1) // gap + 1) for taps, extent, gap in room)
        return kernel, self.pair(3, 9), padding


def _convolution(m, code):
    x, dilation = m.map(m.image()), m.pair(1, 12)
    window = (*m.window(x, dilation), dilation, m.pick(*_CLAMPS))
    if code == "DEPTHWISE_CONV_2D":
        return m.depthwise(x, *window, multiplier=m.number(1, 4))
    groups = m.pick(*(n for n in range(1, 5) if x.shape[3] % n == 0)) if m.chance(0.2) else 1
    narrow = x._replace(shape=(*x.shape[:3], x.shape[3] // groups))
    return m.conv(narrow, groups * m.number(20 // groups), *window)


def _transposed_convolution(m, _):
    x = m.map((m.pick(1, 1, 2), *m.pair(8), m.number(12)))
    return m.transpose_conv(x, m.number(12), m.pair(4, 10), m.pair(2, 6), m.pick("same", "valid"))


def _pool(m, code):
    x = m.map(m.image())
    pool = m.max_pool if code == "MAX_POOL_2D" else m.average_pool
    return pool(x, *m.window(x), m.pick(*_CLAMPS))


def _dense(m, _):
    x = m.map(m.extents(2, 4))
    if m.chance(0.7):
        return m.dense(x, m.number(40), m.pick(*_CLAMPS), per_channel=m.chance(0.5))
    features, dtype = m.number(12), "uint8" if x.dtype == "uint8" else "int8"
    weights = m.input((features, x.shape[-1]), dtype, 0.004, 128 * (dtype == "uint8"))
    wide = "int64" if x.dtype == "int16" else "int32"
    bias = m.constant(m.values(features, "int8"), wide, x.scale * weights.scale)
    result = m.result((math.prod(x.shape[:-1]), features), x.dtype)
    inputs = [x, weights, bias if m.chance(0.6) else None]
    return m.op("FULLY_CONNECTED", inputs, result, keep_num_dims=False)


def _product(m, code):
    lead = tuple(m.number(3) for _ in range(m.number(2, least=0)))
    rows, depth, columns = (m.number(12, 70) for _ in range(3))
    turns = m.chance(0.3), m.chance(0.3)
    dtype = m.dtype.replace("uint", "int")
    a = m.map((*m.thinner(lead), *(rows, depth)[:: -1 if turns[0] else 1]), dtype=dtype)
    b = m.twin(a, (*m.thinner(lead), *(depth, columns)[:: -1 if turns[1] else 1]))
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
    result = m.tensor(shape, dtype, a.scale * b.scale * np.iinfo(dtype).max * depth**0.5)
    return m.op(code, [a, b], result, adj_x=turns[0], adj_y=turns[1])


def _operands(m, *others):
    shape = m.extents()
    a = m.map(m.thinner(shape), *others)
    second = m.thinner(shape)[m.axis(shape) * m.chance(0.3) :]
    return a, m.twin(a, second) if m.chance(0.5) else m.map(second, dtype=a.dtype)


def _binary(m, code):
    a, b = _operands(m, "int32")
    if code in ("MINIMUM", "MAXIMUM"):
        return m.binary(code, a, m.twin(a, b.shape))
    if code == "DIV":
        b = m.constant(np.maximum(m.values(b.shape, "int8"), 9), a.dtype, a.scale)
    return m.binary(code, a, b, m.pick(*_CLAMPS))


def _prelu(m, code):
    x = m.map(m.extents(1, 4))
    dtype, shape = "uint8" if x.dtype == "uint8" else "int8", m.thinner(x.shape)
    slopes = m.constant(m.values(shape, dtype), dtype, 0.01, 128 * (dtype == "uint8"))
    return m.binary(code, x, m.twin(slopes, shape))


def _comparison(m, code):
    a, b = _operands(m, "int32", "int64")
    return m.op(code, [a, b], m.result(np.broadcast_shapes(a.shape, b.shape), "bool"))


def _logic(m, code):
    shape = m.extents(1, 4)
    others = [] if code == "LOGICAL_NOT" else [m.map(m.thinner(shape), dtype="bool")]
    return m.op(code, [m.map(shape, dtype="bool"), *others], m.result(shape, "bool"))


def _select(m, code):
    a = m.movable(1, 4)
    thinner = m.thinner if code == "SELECT_V2" else tuple
    inputs = [m.map(thinner(a.shape), dtype="bool"), a, m.twin(a, thinner(a.shape))]
    return m.op(code, inputs, m.like(a))


def _cast(m, code):
    types = ("int8", "uint8", "int16", "int32", "int64", "bool")
    x = m.input(m.extents(), m.pick(*types), 1.0, 0)
    return m.op(code, [x], m.tensor(x.shape, m.pick(*types), 1.0, 0))


def _function(m, code):
    x = m.map(m.extents(), "int32")
    x = m.unary("RELU", x) if code in ("LOG", "RSQRT") else x
    options = {"GELU": {"approximate": m.chance(0.5)}, "SOFTMAX": {"beta": m.pick(1.0, 0.4)}}
    options["LEAKY_RELU"] = {"alpha": m.pick(0.1, 0.3, 1.5, -0.2, 0.0)}
    if code == "SOFTMAX" and x.dtype == "int8" and m.chance(0.2):
        return m.op(code, [x], m.tensor(x.shape, "int16", 2**-16, -32768), **options[code])
    if code in ("LOGISTIC", "TANH", "SOFTMAX"):
        return m.unary(code, x, **options.get(code, {}))
    dtype = m.pick("int8", "uint8", "int16", "int32") if code == "QUANTIZE" else x.dtype
    return m.op(code, [x], m.result(x.shape, dtype), **options.get(code, {}))


def _reduction(m, code):
    is_logic = code in ("REDUCE_ALL", "REDUCE_ANY")
    x = m.map(m.extents(), "int32", dtype="bool" if is_logic else None)
    axes = sorted({m.axis(x.shape) for _ in range(m.number(3))})
    return m.reduce(code, x, axes, m.chance(0.5))


def _arg_max(m, code):
    x, dtype = m.map(m.extents(), "int32"), m.pick("int32", "int64")
    axis = m.pick(len(x.shape) - 1, m.axis(x.shape))
    result = m.tensor(np.delete(x.shape, axis), dtype)
    return m.op(code, [x, m.constant(axis)], result, output_type={"int32": 2, "int64": 4}[dtype])


def _resize(m, code):
    x, mode = m.map((m.pick(1, 1, 2), *m.pair(6), m.number(12))), m.number(3)
    factors = (2 ** m.number(3, 6),) * 2 if m.chance(0.6) else m.pair(5, 30)
    corners = mode == 1
    size = [
        (n - corners) * factor + corners for n, factor in zip(x.shape[1:3], factors, strict=True)
    ]
    size = m.pair(30) if m.chance(0.2) else size
    return m.resize(x, size, code == "RESIZE_BILINEAR", corners, mode == 2)


def _reshape(m, code):
    x = m.movable()
    if code == "SQUEEZE":
        return m.op(code, [x], m.like(x, [n for n in x.shape if n > 1]), squeeze_dims=[])
    if code == "EXPAND_DIMS":
        return m.op(code, [x, m.constant(0)], m.like(x, (1, *x.shape)))
    return m.reshape(x, tuple(m.random.permutation(x.shape)))


def _slice(m, code):
    x = m.movable()
    starts = [m.number(extent) - 1 for extent in x.shape]
    if code == "STRIDED_SLICE":
        runs = [slice(at, None, m.pick(1, 1, 2, 5, -1)) for at in starts]
        return m.slice(x, (runs[0], *(run.start if m.chance(0.15) else run for run in runs[1:])))
    size = [m.number(extent - at) for extent, at in zip(x.shape, starts, strict=True)]
    return m.op(code, [x, m.constant(starts), m.constant(size)], m.like(x, size))


def _split(m, code):
    x = m.movable(1, 4)
    axis = min(m.axis(x.shape), int(np.argmin(x.shape)))
    if code == "UNPACK":
        return m.unpack(x, axis)
    first = m.number(x.shape[axis] - 1)
    is_even = code == "SPLIT" or x.shape[axis] == 1
    return m.split(x, x.shape[axis] if is_even else [first, x.shape[axis] - first], axis)


def _join(m, code):
    x = m.movable(1, 4)
    pieces = [x, *(m.twin(x, x.shape) for _ in range(m.number(3)))]
    if code == "CONCATENATION" and m.chance(0.3):
        pieces.append(m.map(x.shape, dtype=x.dtype))
    return (m.pack if code == "PACK" else m.concatenate)(pieces, m.axis(x.shape))


def _pad(m, code):
    x, mirror = m.movable(), m.pick("reflect", "symmetric") if code == "MIRROR_PAD" else None
    room = [min(extent - (mirror == "reflect"), 3) if mirror else 3 for extent in x.shape]
    widths = [(m.number(most, least=0), m.number(most, least=0)) for most in room]
    return m.pad(x, widths, 1 if code == "PADV2" else None, mirror)


def _rearrangement(m, code):
    x = m.movable(1, 5 if code == "TRANSPOSE" else 4)
    if code == "TRANSPOSE":
        return m.transpose(x, m.random.permutation(len(x.shape)))
    if code == "TILE":
        return m.tile(x, [m.number(2, 5) for _ in x.shape])
    return m.op(code, [x, m.constant([m.axis(x.shape)])], m.like(x))


def _gather(m, code):
    x = m.movable(1, 4)
    axis = m.axis(x.shape)
    batch_axes = m.pick(0, axis)
    shape = (*x.shape[:batch_axes], m.number(8, 40))
    indices = m.constant(m.random.integers(x.shape[axis], size=shape))
    indices = m.input(shape, "int32", None) if m.chance(0.3) else indices
    result = m.like(x, (*x.shape[:axis], shape[-1], *x.shape[axis + 1 :]))
    return m.op(code, [x, indices], result, axis=axis, batch_dims=batch_axes)


def _scatter(m, code):
    x = m.movable(1, 3)
    shape = (x.shape[0] + m.number(6), *x.shape[1:])
    indices = m.random.permutation(shape[0])[: x.shape[0], None]
    return m.op(code, [m.constant(indices), x, m.constant(shape)], m.like(x, shape))


def _lstm(m, code):
    dtype, cells, is_time_major = m.dtype.replace("uint", "int"), m.number(20), m.chance(0.3)
    batch, steps = m.pick(1, 1, 2, 3), m.number(4)
    lead = (steps, batch) if is_time_major else (batch, steps)
    x = m.map((*lead, m.number(20)), dtype=dtype)
    quantization = (2**-15, 0) if dtype == "int16" else (1 / m.pick(128, 150), m.pick(0, -1, 9))
    hidden = m.tensor((batch, cells), dtype, *quantization, variable=True)
    cell = m.tensor((batch, cells), "int16", 2.0 ** -m.number(15, least=9), 0, variable=True)
    gates = [m.filter(x, (cells, x.shape[2]), per_channel=False) for _ in range(4)]
    loops = [m.filter(hidden, (cells, cells), per_channel=False)[0] for _ in range(4)]
    weights, biases = zip(*gates, strict=True)
    operands = [x, *weights, *loops, *[None] * 3, *biases, None, None, hidden, cell, *[None] * 4]
    inner = [m.tensor((0,), "int16", 2**-12) for _ in range(4)] + [m.like(hidden, (0,))]
    options = {"time_major": is_time_major, "cell_clip": m.pick(0.0, 0.0, 0.7, 10.0)}
    result = m.like(hidden, (*lead, cells))
    return m.op(code, operands, result, intermediates=inner, fused_activation_function=4, **options)


def _variable(m, _):
    """It gives the input of the inference before, and at first what it was set to."""
    x = m.movable(1, 4)

    def handle():
        return m.op("VAR_HANDLE", [], m.tensor((), "resource"), shared_name="state")

    m.op("CALL_ONCE", [], [], init_subgraph_index=1)
    variable, main = handle(), m.graph
    result = m.op("READ_VARIABLE", [variable], m.like(x))
    m.op("ASSIGN_VARIABLE", [variable, x], [])
    m.begin_subgraph("initialiser")
    first = m.values(x.shape, x.dtype) if m.chance(0.5) else np.full(x.shape, x.zero_point)
    m.op("ASSIGN_VARIABLE", [handle(), m.constant(first, x.dtype, x.scale, x.zero_point)], [])
    m.graph = main
    return result


STATEFUL = ("UNIDIRECTIONAL_SEQUENCE_LSTM", "READ_VARIABLE", "ASSIGN_VARIABLE")
_KINDS = {
    _convolution: "CONV_2D DEPTHWISE_CONV_2D CONV_2D",
    _transposed_convolution: "TRANSPOSE_CONV",
    _pool: "MAX_POOL_2D AVERAGE_POOL_2D",
    _dense: "FULLY_CONNECTED",
    _product: "BATCH_MATMUL",
    _binary: "ADD SUB MUL MINIMUM MAXIMUM SQUARED_DIFFERENCE DIV",
    _prelu: "PRELU",
    _comparison: " ".join(_COMPARISONS),
    _logic: "LOGICAL_AND LOGICAL_OR LOGICAL_NOT",
    _select: "SELECT SELECT_V2",
    _cast: "CAST",
    _function: f"{_CURVES} {_RESCALES} QUANTIZE LOGISTIC TANH SOFTMAX",
    _reduction: "MEAN SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY",
    _arg_max: "ARG_MAX",
    _resize: "RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR",
    _reshape: "RESHAPE SQUEEZE EXPAND_DIMS",
    _slice: "SLICE STRIDED_SLICE",
    _split: "SPLIT SPLIT_V UNPACK",
    _join: "CONCATENATION PACK",
    _pad: "PAD PADV2 MIRROR_PAD",
    _rearrangement: "TRANSPOSE TILE REVERSE_V2",
    _gather: "GATHER",
    _scatter: "SCATTER_ND",
    _lstm: "UNIDIRECTIONAL_SEQUENCE_LSTM",
    _variable: "READ_VARIABLE ASSIGN_VARIABLE",
    **TFLITE_KINDS,
}
OPERATORS = [(code, draw) for draw, codes in _KINDS.items() for code in codes.split()]


def drawn(seed):
    """The operator, and the file."""
    (code, draw), model = OPERATORS[seed % len(OPERATORS)], TfliteDraw(seed)
    outputs = draw(model, code)
    read = {index for operator in model.graph.operators for index in operator.inputs}
    model.graph.inputs = [index for index in model.graph.inputs if index in read]
    return code, model.build(*(outputs if isinstance(outputs, list) else [outputs]))
