"""Random .tosa models, each of one operator of the integer profile with its rescales."""

import numpy as np

from benchmarks.drawn_flow import TOSA_KINDS
from benchmarks.drawn_tflite import Dice
from tests.support.tosa_cases import Sample
from tests.support.tosa_models import TosaBuilder, limits

_INTEGERS = ("int8", "int16", "int32")


class TosaDraw(TosaBuilder, Dice):
    def __init__(self, seed):
        super().__init__("int8", seed)
        self.type = self.pick("int8", "int8", "int16")

    def any(self, *types, least_rank=1):
        return self.input(self.extents(least_rank), self.pick(*types))

    def operand(self, shape, type):
        return self.noise(shape, type) if self.chance(0.25) else self.input(shape, type)

    def operands(self, *types):
        shape, type = self.extents(), self.pick(*types)
        return self.input(self.thinner(shape), type), self.operand(self.thinner(shape), type)

    def window(self, size, gaps=None, most_padding=None):
        """An input that the windows end at the edge of, with the strides and the padding."""
        gaps, stride = gaps or (1,) * len(size), tuple(self.number(3, 8) for _ in size)
        extents, pad = [], []
        for taps, gap, step in zip(size, gaps, stride, strict=True):
            reach = (self.number(7) - 1) * step + (taps - 1) * gap + 1
            most = min(most_padding or taps - 1, (reach - 1) // 2)
            pad += [self.number(most, least=0), self.number(most, least=0)]
            extents.append(reach - sum(pad[-2:]))
        return self.input((self.pick(1, 1, 1, 2), *extents, self.number(12))), stride, tuple(pad)

    def ended(self, sums):
        """As a convolution or a product may end."""
        if self.chance(0.15):
            return sums
        type = self.pick(self.type, self.type, *_INTEGERS)
        is_twice = sums.type == "int32" and self.chance(0.3)
        scale = 0.6 if type == "int32" else None
        return self.rescale(sums, scale, type, channels=self.chance(0.5), twice=is_twice)

    def bias(self, values, type):
        return self.given(values, type) if self.chance(0.08) else self.constant(values, type)

    def filter(self, shape):
        type = "int4" if self.type == "int8" and self.chance(0.1) else "int8"
        weights = self.weights(shape, type, self.pick(0, 0, 0, -5) * (type == "int8"))
        return self.input(shape, "int8") if self.chance(0.08) else weights


def _convolution(m, code):
    size, gaps = m.pair(4, 12), m.pair(1, 6)
    x, stride, pad = m.window(size, gaps, m.pick(0, 0, 4))
    is_depthwise = code == "DEPTHWISE_CONV2D"
    shape = (
        (*size, x.shape[3], m.number(1, 4)) if is_depthwise else (m.number(20), *size, x.shape[3])
    )
    return m.ended(m.sums(x, m.filter(shape), stride, pad, gaps, is_depthwise))


def _convolution_3d(m, _):
    size = (m.number(3), *m.pair(3))
    gaps = (m.number(1, 3), *m.pair(1, 3))
    x, stride, pad = m.window(size, gaps)
    return m.ended(m.sums_3d(x, m.weights((m.number(12), *size, x.shape[4])), stride, pad, gaps))


def _transposed_convolution(m, _):
    x, size = m.input((m.pick(1, 1, 2), *m.pair(7, 3), m.number(10))), m.pair(4, 9)
    added = tuple(m.number(2, least=-((taps - 1) // 2)) for taps in size for _ in "ab")
    return m.transposed_conv(x, m.number(10), size, m.pair(2, 5), added)


def _pool(m, code):
    size = m.pair(4, 20)
    x, stride, pad = m.window(size)
    pool = m.max_pool if code == "MAX_POOL2D" else m.average_pool
    return pool(x, size, stride, pad)


def _product(m, _):
    batch, (rows, depth, columns) = m.number(3), (m.number(12, 70) for _ in range(3))
    a, b = m.input((batch, rows, depth)), m.operand((batch, depth, columns), m.type)
    return m.ended(m.matmul(a, b))


def _arithmetic(m, code):
    if code in ("ADD", "SUB", "MAXIMUM", "MINIMUM") and m.chance(0.5):
        return m.add(*m.operands(m.type), code, m.pick((1, 1), (1, 0.37), (0.8, 0.6)))
    a, b = m.operands(*(_INTEGERS if code.startswith("BITWISE") else ["int32"]))
    if code == "INTDIV":
        b = m.constant(b.values | 1, "int32")
    return m.elementwise(code, a, b)


def _multiply(m, _):
    a, b = m.operands(*_INTEGERS)
    b = m.constant(b.values >> 16, b.type) if b.name in m.constants and b.type == "int32" else b
    product = m.product(a, b, m.number(20, least=0) * (a.type == "int32"))
    return m.rescale(product) if m.chance(0.5) else product


def _shift(m, code):
    type = m.pick(*_INTEGERS)
    a = m.given(m.random.integers(*limits(type), m.extents(), endpoint=True), type)
    shape = m.pick(m.thinner(a.shape), (1,) * len(a.shape))
    amounts = m.random.integers(int(a.type[3:]), size=shape)
    b = m.constant(amounts, a.type) if m.chance(0.6) else m.given(amounts, a.type)
    if code == "ARITHMETIC_RIGHT_SHIFT":
        return m.shift_right(a, b, m.chance(0.5))
    return m.shift_bits(code, a, b)


def _logic(m, code):
    if code == "SELECT":
        a, b = m.operands("bool", *_INTEGERS)
        return m.elementwise(code, m.input(m.thinner(a.shape), "bool"), a, b)
    return m.elementwise(code, *m.operands("bool")[: 1 if code == "LOGICAL_NOT" else 2])


def _unary(m, code):
    if code == "NEGATE":
        return m.negate(m.any(*_INTEGERS))
    if code == "CLAMP":
        x = m.any(m.type)
        return m.clamp(x, *sorted(m.random.integers(*limits(x.type), 2).tolist()))
    if code == "TABLE":
        return m.pick(m.table, m.activation)(m.any(m.type))
    if code == "IDENTITY" and m.chance(0.2):
        return m.elementwise(code, m.any("int48"))
    if code == "CAST":
        x = m.any("bool", *_INTEGERS)
        return m.cast(x, m.pick(*(type for type in ("bool", *_INTEGERS) if type != x.type)))
    return m.elementwise(code, m.any(*(["int32"] if code in ("ABS", "CLZ") else _INTEGERS)))


def _rescale(m, _):
    x, type = m.any(*_INTEGERS), m.pick(*_INTEGERS)
    if m.chance(0.1):
        wide = m.given(m.random.integers(*limits("int48"), x.shape) >> m.number(30), "int48")
        return m.rescale(wide, None, m.pick("int8", "int16"), channels=m.chance(0.3))
    if "int32" not in (x.type, type) and m.chance(0.6):
        return m.unsigned_rescale(x, type, m.pick("input", "output"), m.chance(0.2))
    scale = m.random.uniform(0.1, 900) if type == "int32" else None
    return m.rescale(x, scale, type, channels=m.chance(0.3), twice=m.chance(0.3))


def _reduction(m, code):
    types = {"SUM": ["int32"], "ALL": ["bool"], "ANY": ["bool"], "ARGMAX": [m.type]}
    name = code.removeprefix("REDUCE_")
    x = m.any(*types.get(name, _INTEGERS))
    axis = m.axis(x.shape)
    return m.argmax(x, axis) if name == "ARGMAX" else m.reduce(name, x, axis)


def _resize(m, _):
    x = m.input((m.pick(1, 1, 2), *(1 + n for n in m.pair(5)), m.number(10)))
    corners, factor = m.chance(0.3), 2 ** m.number(3, 5)
    size = [(extent - corners) * factor + corners for extent in x.shape[1:3]]
    size = [1 + n for n in m.pair(30)] if m.chance(0.4) else size
    return m.resize(x, size, m.chance(0.5), corners, m.chance(0.2))


def _move(m, code):
    x = m.any("bool", *_INTEGERS, *_INTEGERS)
    shape, axis = x.shape, m.axis(x.shape)
    match code:
        case "CONCAT":
            return m.concat([x, *(m.operand(shape, x.type) for _ in range(m.number(3)))], axis)
        case "PAD":
            return m.pad(x, [(m.number(2, least=0), m.number(2, least=0)) for _ in shape])
        case "RESHAPE":
            return m.reshape(x, tuple(m.random.permutation(shape)))
        case "REVERSE":
            return m.reverse(x, axis)
        case "SLICE":
            size = [m.number(extent) for extent in shape]
            starts = [m.number(extent - n, least=0) for extent, n in zip(shape, size, strict=True)]
            return m.slice(x, starts, size)
        case "TILE":
            return m.tile(x, [m.number(2, 4) for _ in shape])
    return m.transpose(x, *m.random.permutation(len(shape)).tolist())


def _by_index(m, code):
    batch, rows, depth = m.number(2), m.number(12), m.number(20)
    x = m.operand((batch, rows, depth), m.pick(*_INTEGERS))
    places = np.array([m.random.permutation(rows) for _ in range(batch)])[:, : m.number(rows)]
    is_computed = x.name in m.constants or m.chance(0.4)
    indices = m.given(places, "int32") if is_computed else m.constant(places, "int32")
    if code == "GATHER":
        return m.gather(x, indices)
    return m.scatter(x, indices, m.input((*places.shape, depth), x.type))


_KINDS = {
    _convolution: "CONV2D DEPTHWISE_CONV2D CONV2D",
    _convolution_3d: "CONV3D",
    _transposed_convolution: "TRANSPOSE_CONV2D",
    _pool: "MAX_POOL2D AVG_POOL2D",
    _product: "MATMUL",
    _arithmetic: "ADD SUB MAXIMUM MINIMUM INTDIV EQUAL GREATER GREATER_EQUAL "
    "BITWISE_AND BITWISE_OR BITWISE_XOR",
    _multiply: "MUL",
    _shift: "ARITHMETIC_RIGHT_SHIFT LOGICAL_LEFT_SHIFT LOGICAL_RIGHT_SHIFT",
    _logic: "LOGICAL_AND LOGICAL_OR LOGICAL_XOR LOGICAL_NOT SELECT",
    _unary: "ABS CLZ BITWISE_NOT NEGATE CLAMP TABLE CAST IDENTITY",
    _rescale: "RESCALE RESCALE",
    _reduction: "REDUCE_SUM REDUCE_MAX REDUCE_MIN REDUCE_ALL REDUCE_ANY ARGMAX",
    _resize: "RESIZE",
    _move: "CONCAT PAD RESHAPE REVERSE SLICE TILE TRANSPOSE",
    _by_index: "GATHER SCATTER",
    **TOSA_KINDS,
}
OPERATORS = [(code, draw) for draw, codes in _KINDS.items() for code in codes.split()]


def drawn(seed):
    """The operator, and the file with inputs that are valid and the results that they give."""
    (code, draw), model = OPERATORS[seed % len(OPERATORS)], TosaDraw(seed)
    result = draw(model, code)
    read = {name for _, _, names, _ in model.operators for name in names}
    unread = {each.name for each in model.inputs} - read
    model.inputs, model.tensors = (
        [each for each in side if each.name not in unread] for side in (model.inputs, model.tensors)
    )
    inputs = [each.stored for each in model.inputs]
    return code, Sample(model.build(result), inputs, [result.stored])
