"""Small TOSA models that between them use every operator that is read, in each of its forms."""

from functools import partial
from typing import NamedTuple

import numpy as np

from tests.support.tosa_models import TosaBuilder, Value, limits

MAP = (1, 6, 7, 20)
_SHIFTS = {"left": "LOGICAL_LEFT_SHIFT", "zeros in": "LOGICAL_RIGHT_SHIFT"}
TO_NHWC, TO_NCHW = (0, 2, 3, 1), (0, 3, 1, 2)


class Sample(NamedTuple):
    data: bytes
    inputs: list[np.ndarray]
    outputs: list[np.ndarray]


def built(case, type="int8", seed=0):
    """A case takes a builder and its first input, and gives the output or a list of them."""
    model = TosaBuilder(type, seed)
    outputs = case(model, model.input(getattr(case, "shape", MAP)))
    return model, [outputs] if isinstance(outputs, Value) else outputs


def sample_of(case, type="int8", seed=0):
    model, outputs = built(case, type, seed)
    sides = ([each.stored for each in side] for side in (model.inputs, outputs))
    return Sample(model.build(*outputs), *sides)


def on(shape, case):
    case = partial(case)
    case.shape = shape
    return case


def _relu(m, x):
    return m.clamp(x, x.zero_point, limits(x.type)[1])


def _leaky_relu(m, x):
    below = m.clamp(x, limits(x.type)[0], x.zero_point)
    return m.add(_relu(m, x), m.multiply(below, m.noise((1, 1, 1, 1))))


def _softmax(m, x):
    powers = m.activation(m.add(x, m.reduce("MAX", x, 3), "SUB", (1, 1)))
    return m.multiply(powers, m.activation(m.sum(powers, 3)))


def _layer_norm(m, x):
    def centred():
        return m.add(x, m.multiply(m.sum(x, 3), share), "SUB")

    share = m.noise((1, 1, 1, 1))
    deviation = centred()
    gain = m.activation(m.sum(m.multiply(deviation, deviation), 3))
    scaled = m.multiply(m.multiply(centred(), gain), m.noise((1, 1, 1, x.shape[3])))
    return m.add(scaled, m.noise((1, 1, 1, x.shape[3])))


def _extreme(code, scales, m, x):
    y = m.input(x.shape)._replace(zero_point=x.zero_point)
    result = m.elementwise(code, *map(m.widen, (x, y), scales))
    return m.rescale(result, 1, zero_point=x.zero_point)


def _residual(m, x):
    """As ExecuTorch leaves it: the sum and the activation are in NCHW."""
    first = m.activation(m.transpose(m.conv(m.transpose(x, *TO_NHWC), 8), *TO_NCHW))
    second = m.transpose(m.conv(m.transpose(first, *TO_NHWC), 8), *TO_NCHW)
    gated = m.multiply(m.add(first, second), m.noise((1, 8, 1, 1)))
    return m.activation(m.transpose(m.conv(m.transpose(gated, *TO_NHWC), 2, 1), *TO_NCHW))


def _conv1d(m, x, depth, dilation):
    x = m.pad(x, ((0, 0), (0, 0), (2 * dilation, 0)))
    image = m.transpose(m.reshape(x, (1, x.shape[1], 1, -1)), *TO_NHWC)
    sums = m.sums(image, m.weights((depth, 1, 3, x.shape[1])), dilation=(1, dilation))
    return m.reshape(m.transpose(m.rescale(sums, channels=True), *TO_NCHW), (1, depth, -1))


def _causal(m, x):
    x = _conv1d(m, x, 4, 1)
    both = _conv1d(m, x, 8, 4)
    signal, gate = (m.activation(m.slice(both, (0, at, 0), x.shape)) for at in (0, 4))
    return _conv1d(m, m.add(x, m.multiply(signal, gate)), 3, 2)


def _flattened(m, x):
    row = m.reshape(m.transpose(m.conv(x, 5), *TO_NCHW), (1, 1, 1, -1))
    return m.reshape(m.conv(row, 10, 1), (1, 10))


def _shuffled(m, x):
    groups = m.reshape(m.transpose(m.conv(x, 12), *TO_NCHW), (1, 3, 4, *x.shape[1:3]))
    mixed = m.reshape(m.transpose(groups, 0, 2, 1, 3, 4), (1, 12, *x.shape[1:3]))
    return m.depthwise(m.transpose(mixed, *TO_NHWC))


def _sliced_for_stride(m, x):
    return m.conv(m.slice(x, (0, 0, 0, 0), (1, 5, 7, 20)), 8, 1, stride=(2, 2))


def _unsigned(m, x):
    one = [m.constant([1 << 30], "int32"), m.constant([30], "int8")]
    points = [m.constant([-128], "int8"), m.constant([0], "int8")]
    attributes = (True, 1, False, True, False)
    return m.op("RESCALE", [x, *one, *points], (x.values & 255) - 128, "int8", attributes)


def _shift(rounds, m, x):
    amounts = m.random.integers(0, 7, (1, 1, 1, x.shape[3] if rounds else 1), endpoint=True)
    return m.shift_right(x, m.constant(np.maximum(amounts, 1 - rounds), x.type), rounds)


def _shifted(name, type, is_constant, m, x):
    """Of every bit pattern, by amounts from none to all but one of the bits."""
    type, shape = type or x.type, (1, 1, 1, x.shape[3])
    values = m.random.integers(*limits(type), x.shape, endpoint=True)
    values[0, 0, :2] = np.reshape(limits(type), (2, 1))
    amounts = np.resize([0, int(type[3:]) - 1, *m.random.integers(int(type[3:]), size=9)], shape)
    a, b = m.given(values, type), (m.constant if is_constant else m.given)(amounts, type)
    shifted = m.shift_right(a, b, False) if name == "down" else m.shift_bits(_SHIFTS[name], a, b)
    return [shifted, m.elementwise("IDENTITY", x)]


def _unsigned_ends(m, x):
    """As ExecuTorch wraps a 16x8 network that takes and gives uint8."""
    y = m.conv(m.unsigned_rescale(m.input(MAP, "int8"), "int16", "input"), 8)
    return [m.unsigned_rescale(y, "int8", "output"), m.elementwise("IDENTITY", x)]


def _volume(m, x):
    weights = m.weights((5, 2, 3, 2, x.shape[4]))
    sums = m.sums_3d(x, weights, (2, 1, 2), (1, 2, 1, 1, 0, 0), (2, 1, 1))
    return _relu(m, m.rescale(sums, channels=True))


def _scattered(is_constant, m, x):
    indices = (m.constant if is_constant else m.given)([[3, 1, 4], [0, 8, 7]], "int32")
    return m.scatter(x, indices, m.input((2, 3, 8)))


def _wide(code, m, x):
    amounts = m.constant(m.random.integers(1, 9, (1, 1, 1, x.shape[3])), "int32")
    return m.elementwise(code, m.cast(x, "int32"), amounts)


def _compared(m, x, code="GREATER"):
    return m.elementwise(code, m.widen(x), m.widen(m.noise((1, 1, 1, x.shape[3]))))


def _connected(m, x):
    a, b = _compared(m, x, "EQUAL"), _compared(m, x, "GREATER_EQUAL")
    codes = ("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_XOR")
    return [m.elementwise("LOGICAL_NOT", a), *(m.elementwise(code, a, b) for code in codes)]


def _bitwise(m, x):
    y = m.input(x.shape)
    return [m.elementwise(f"BITWISE_{name}", x, y) for name in ("AND", "OR", "XOR")]


_matmul = on((2, 5, 12), lambda m, x: m.rescale(m.matmul(x, m.input((2, 12, 3)))))

# For any NPU, in 8 bits and in 16.
CASES = {
    "conv": lambda m, x: m.conv(x, 18),
    "conv, relu": lambda m, x: _relu(m, m.conv(x, 8)),
    "conv, activation": lambda m, x: m.activation(m.conv(x, 8)),
    "conv, strided and dilated": lambda m, x: m.conv(
        x, 8, stride=(1, 2), dilation=(3, 1), pad=(3, 2, 1, 1)
    ),
    "conv, beyond its input": lambda m, x: m.conv(x, 4, 1, pad=(1, 2, 0, 1)),
    "conv, astride its input": on(
        (1, 2, 2, 4), lambda m, x: m.conv(x, 4, 2, dilation=(3, 3), pad=(1, 1, 1, 1))
    ),
    "conv, to int32": lambda m, x: m.rescale(m.sums(x, m.weights((5, 1, 1, 20))), 1, "int32"),
    "conv, weights with a zero point": lambda m, x: m.rescale(
        m.sums(x, m.weights((5, 1, 1, 20), zero_point=-9))
    ),
    "conv, after a slice": _sliced_for_stride,
    "linear": on((12, 1, 1, 20), lambda m, x: m.conv(x, 9, 1)),
    "conv, over three axes": on((2, 6, 4, 6, 3), _volume),
    "scatter": on((2, 9, 8), partial(_scattered, True)),
    "average, padded and wide": lambda m, x: m.average_pool(x, (3, 10), pad=(1, 1, 4, 5)),
    "depthwise": lambda m, x: m.depthwise(x),
    "depthwise, multiplier": on((1, 6, 7, 3), lambda m, x: m.depthwise(x, 4)),
    "transposed conv, 2x2": lambda m, x: m.transposed_conv(x, 8, (2, 2), (2, 2)),
    "transposed conv, cropped": lambda m, x: m.transposed_conv(x, 8, (4, 4), (2, 2), (-1,) * 4),
    "transposed conv, grown": lambda m, x: m.transposed_conv(x, 4, (3, 3), (2, 2), (-1, 0, 0, 1)),
    "transposed conv, cut": lambda m, x: m.transposed_conv(x, 4, (3, 3), (2, 2), (-2, 0, -2, 0)),
    "transposed conv, beyond": lambda m, x: m.transposed_conv(x, 4, (2, 2), (2, 2), (1, 0, 0, 3)),
    "transposed conv, stride 3": lambda m, x: m.transposed_conv(x, 4, (3, 4), (3, 3)),
    "max pool": lambda m, x: m.max_pool(x, (3, 3), (1, 2), (1, 1, 1, 1)),
    "average": lambda m, x: m.average_pool(x, (2, 3), (2, 2)),
    "average, padded": lambda m, x: m.average_pool(x, (3, 3), pad=(1, 1, 1, 1)),
    "average, global": on((1, 12, 9, 8), lambda m, x: m.average_pool(x, (12, 9))),
    "add": lambda m, x: _relu(m, m.add(x, m.input(MAP))),
    "add, activation": lambda m, x: m.activation(m.add(x, m.input(MAP), ratios=(0.6, 1))),
    "add, equal scales": lambda m, x: m.add(x, m.input(MAP), ratios=(1, 1)),
    "add, odd scales": lambda m, x: m.add(x, m.input(MAP), ratios=(0.9, 0.4)),
    "add, three terms": lambda m, x: m.rescale(
        m.elementwise("ADD", m.elementwise("ADD", m.widen(x, 9), m.widen(m.input(MAP))), m.widen(x))
    ),
    "subtract": lambda m, x: m.add(x, m.input((1, 6, 7, 1)), "SUB"),
    "subtract, activation": lambda m, x: m.activation(m.add(x, m.input(MAP), "SUB")),
    "subtract, equal scales": lambda m, x: m.add(x, m.input(MAP), "SUB", (1, 1)),
    "subtract, from a constant": lambda m, x: m.add(m.noise((1, 1, 1, 20)), x, "SUB", (0.2, 1)),
    "multiply": lambda m, x: m.multiply(x, m.input((1, 1, 1, 20))),
    "multiply, activation": lambda m, x: m.activation(m.multiply(x, m.input(MAP))),
    "multiply, to int32": lambda m, x: m.product(x, m.input(MAP)),
    "multiply, with a shift": lambda m, x: m.product(m.widen(x), m.input(MAP, "int32"), 5),
    "maximum": partial(_extreme, "MAXIMUM", (1, 1)),
    "minimum, other scales": partial(_extreme, "MINIMUM", (1, 1.3)),
    "abs": lambda m, x: m.rescale(m.elementwise("ABS", m.widen(x))),
    "abs, of int32": lambda m, x: m.elementwise("ABS", m.input(MAP, "int32")),
    "maximum, of int32": lambda m, x: m.elementwise("MAXIMUM", m.widen(x), m.input(MAP, "int32")),
    "minimum, of int32": lambda m, x: m.elementwise("MINIMUM", m.widen(x), m.input(MAP, "int32")),
    "subtract, shifted": lambda m, x: [
        m.rescale(m.elementwise(code, m.widen(x), m.input(MAP, "int32")), 1 / 256)
        for code in ("ADD", "SUB")
    ],
    "negate": lambda m, x: m.negate(x),
    "invert": lambda m, x: m.elementwise("BITWISE_NOT", x),
    "leaky relu": _leaky_relu,
    "relu": _relu,
    "activation": lambda m, x: m.activation(x),
    "table, rescaled": lambda m, x: m.rescale(m.table(x)),
    "rescale": lambda m, x: m.rescale(x, 0.7),
    "rescale, to the other width": lambda m, x: m.rescale(
        x, type="int16" if x.type == "int8" else "int8"
    ),
    "rescale, by channel": lambda m, x: m.rescale(x, channels=True),
    "rescale, rounding twice": lambda m, x: m.rescale(m.widen(x, 1000), twice=True),
    "rescale, of int32": lambda m, x: [m.widen(x, 0.5), m.rescale(m.input(MAP, "int32"))],
    "shift right": partial(_shift, False),
    "shift right, rounding": partial(_shift, True),
    "shift left": partial(_wide, "LOGICAL_LEFT_SHIFT"),
    **{
        f"shift {name}, by {how}{', of int32' * bool(type)}": partial(_shifted, name, type, known)
        for name in ("down", *_SHIFTS)
        for type, how, known in ((None, "inputs", False), ("int32", "constants", True))
    },
    "unsigned, read": lambda m, x: m.unsigned_rescale(x, "int16", "input", channels=True),
    "unsigned, written": lambda m, x: m.unsigned_rescale(x, "int16", "output"),
    "extremes of int32": lambda m, x: [
        m.reduce(name, m.widen(x, 999), axis) for name, axis in (("MAX", 1), ("MIN", 2), ("MIN", 0))
    ],
    "cast, narrowing": lambda m, x: m.cast(m.widen(x, 999), x.type),
    "leading zeros": lambda m, x: m.elementwise("CLZ", m.cast(x, "int32")),
    "sum, of channels": lambda m, x: m.sum(x, 3),
    "sum, of pixels": lambda m, x: m.sum(x, 1, 2),
    "sum, of rows and channels": lambda m, x: m.sum(x, 3, 1),
    "sum, of int32": lambda m, x: [m.reduce("SUM", m.widen(x, 7), axis) for axis in (1, 3)],
    "reduce max": lambda m, x: [m.reduce("MAX", x, axis) for axis in (1, 3)],
    "reduce min": lambda m, x: [m.reduce("MIN", x, axis) for axis in (2, 3)],
    "argmax": lambda m, x: m.argmax(x, 3),
    "softmax": _softmax,
    "layer norm": _layer_norm,
    "nearest": lambda m, x: m.resize(x, (12, 14)),
    "nearest, any ratio": lambda m, x: m.resize(x, (9, 4)),
    "nearest, many phases": on((1, 7, 5, 3), lambda m, x: m.resize(x, (24, 26))),
    "bilinear": lambda m, x: m.resize(x, (12, 14), bilinear=True),
    "moves": lambda m, x: m.concat(
        [m.pad(m.slice(x, (0, 1, 0, 2), (1, 3, 7, 9)), ((0, 0), (2, 1), (0, 0), (0, 1))), x], 3
    ),
    "tile and reverse": lambda m, x: m.reverse(m.tile(x, (1, 2, 1, 2)), 2),
    "transpose": lambda m, x: m.transpose(x, 0, 2, 3, 1),
    "constants": lambda m, x: m.add(
        x, m.transpose(m.negate(m.activation(m.noise((1, 20, 1, 7)))), *TO_NHWC)
    ),
    "ends": lambda m, x: [m.elementwise("IDENTITY", x), m.noise((3, 4))],
    "residual in NCHW": on((1, 3, 6, 7), _residual),
    "causal": on((1, 5, 24), _causal),
    "flattened": _flattened,
    "shuffled": _shuffled,
}
ONLY_8_BITS = {
    "matmul": _matmul,
    "conv, 4-bit weights": lambda m, x: m.rescale(m.sums(x, m.weights((5, 3, 3, 20), "int4"))),
    "conv, rounding twice": lambda m, x: m.rescale(m.sums(x, m.weights((5, 1, 1, 20))), twice=True),
    "conv, bare": lambda m, x: m.sums(x, m.weights((5, 1, 1, 20))),
    "matmul, transposed": on(
        (2, 5, 12), lambda m, x: m.rescale(m.matmul(x, m.transpose(m.input((2, 7, 12)), 0, 2, 1)))
    ),
    "matmul, constant": on((2, 5, 12), lambda m, x: m.rescale(m.matmul(x, m.noise((2, 12, 3))))),
    "bilinear, aligned corners": lambda m, x: m.resize(x, (12, 14), True, align_corners=True),
    "unsigned": _unsigned,
    "unsigned, round 16 bits": _unsigned_ends,
}
ONLY_U85 = {
    "matmul, of either width": _matmul,
    "bilinear, any ratio": lambda m, x: m.resize(x, (25, 40), bilinear=True),
    "select": lambda m, x: m.elementwise("SELECT", _compared(m, x), x, m.input(MAP)),
    "logic": _connected,
    "all and any": lambda m, x: [m.reduce(name, _compared(m, x), 3) for name in ("ALL", "ANY")],
    "bitwise": _bitwise,
    "scatter, by computed indices": on((2, 9, 8), partial(_scattered, False)),
    "divide": partial(_wide, "INTDIV"),
    "casts": lambda m, x: [m.cast(m.widen(x, 3), "int8"), m.cast(m.cast(x, "bool"), "int16")],
    "gather": on((2, 9, 8), lambda m, x: m.gather(x, m.constant([[3, 1], [0, 8]], "int32"))),
}


def every_case(with_u85):
    """The name, the case and its type."""
    for name, case in (CASES | ONLY_8_BITS | (ONLY_U85 if with_u85 else {})).items():
        for type in ("int8",) if name in ONLY_8_BITS else ("int8", "int16"):
            yield name, case, type
