"""Builds small .tosa files, and works out their values on the way as the specification says.

The arithmetic here shares nothing with the package. tests/tosa/test_reference.py holds it to the
TOSA reference model.
"""

import math
from typing import NamedTuple

import flatbuffers
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cascader.frontends.tosa.schema import OPERATORS, TYPES

_BITS = {"int4": 4, "int8": 8, "int16": 16, "int32": 32, "int48": 48}
_SUMS = {"int8": "int32", "int16": "int48"}
_PROPAGATE = 1  # what to do with a NaN, which even integer operators must say
_FUNCTIONS = {
    "ADD": np.add,
    "SUB": np.subtract,
    "MAXIMUM": np.maximum,
    "MINIMUM": np.minimum,
    "INTDIV": lambda a, b: np.sign(a * b) * (abs(a) // abs(b)),
    "LOGICAL_LEFT_SHIFT": np.left_shift,
    "BITWISE_AND": np.bitwise_and,
    "BITWISE_OR": np.bitwise_or,
    "BITWISE_XOR": np.bitwise_xor,
    "BITWISE_NOT": np.invert,
    "ABS": np.abs,
    "CLZ": lambda a: np.where(a < 0, 0, 32 - np.frexp(a)[1]),
    "EQUAL": np.equal,
    "GREATER": np.greater,
    "GREATER_EQUAL": np.greater_equal,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_OR": np.logical_or,
    "LOGICAL_XOR": np.logical_xor,
    "LOGICAL_NOT": np.logical_not,
    "SELECT": np.where,
    "IDENTITY": np.asarray,
}
_REDUCTIONS = {"SUM": np.sum, "MAX": np.max, "MIN": np.min, "ALL": np.all, "ANY": np.any}


class Value(NamedTuple):
    name: str
    type: str
    values: np.ndarray  # int64, for the builder's own inputs
    zero_point: int = 0

    @property
    def shape(self):
        return self.values.shape

    @property
    def stored(self):
        return self.values.astype("int64" if self.type == "int48" else self.type)


def limits(type):
    return -(1 << _BITS[type] - 1), (1 << _BITS[type] - 1) - 1


def _encoded(values, type):
    if type == "int4":
        nibbles = np.append(values.reshape(-1) & 15, [0] * (values.size % 2)).astype(np.uint8)
        return (nibbles[::2] | nibbles[1::2] << 4).tobytes()
    size = {"bool": 1, "shape": 8}.get(type) or _BITS[type] // 8
    return values.astype("<i8").reshape(-1, 1).view(np.uint8)[:, :size].tobytes()


def _scaled(values, multiplier, shift, twice=False):
    half = 1 << shift - 1
    nudge = np.where(values < 0, -(1 << 30), 1 << 30) * (twice & (shift > 31))
    return (values * multiplier + half + nudge) >> shift


class TosaBuilder:
    def __init__(self, type="int8", seed=0):
        self._peaks, self._peaks_used = [], 0
        self.type, self.random = type, np.random.default_rng(seed)
        self.tensors, self.constants, self.operators, self.inputs = [], set(), [], []
        self.arms = []  # the blocks of conditions and loops
        self.stated_shapes = {}  # by name, where a damaged file is to say another

    def _as_first_seen(self, peak):
        """Each round of a loop must have the scales of the first."""
        self._peaks += [peak] * (self._peaks_used == len(self._peaks))
        self._peaks_used += 1
        return self._peaks[self._peaks_used - 1]

    def _noise(self, shape, type):
        least, most = (0, 1) if type == "bool" else limits(type)
        return self.random.integers(least + (type == "int4"), most, shape, endpoint=True)

    def _zero_point(self, type):
        return int(self.random.integers(-20, 20)) if type == "int8" else 0

    def _tensor(self, stem, type, values, zero_point=0):
        name = f"{stem.lower()}_{len(self.tensors)}"
        self.tensors.append(Value(name, type, np.asarray(values, np.int64), zero_point))
        return self.tensors[-1]

    def input(self, shape, type=None):
        type = type or self.type
        values = self._noise(shape, "int16" if type == "int32" else type)
        self.inputs.append(self._tensor("input", type, values, self._zero_point(type)))
        return self.inputs[-1]

    def given(self, values, type):
        """An input for which only some values are valid."""
        self.inputs.append(self._tensor("input", type, values))
        return self.inputs[-1]

    def constant(self, values, type=None):
        type = type or self.type
        result = self.op("CONST_SHAPE" if type == "shape" else "CONST", [], values, type)
        self.constants.add(result.name)
        return result

    def noise(self, shape, type=None):
        type = type or self.type
        constant = self.constant(self._noise(shape, type), type)
        return constant._replace(zero_point=self._zero_point(type))

    def op(self, code, inputs, values, type=None, attributes=(), zero_point=None):
        """`attributes` are in the order of their slots. The type is by default the input's."""
        if zero_point is None:
            zero_point = 0 if type else inputs[0].zero_point
        result = self._tensor(code, type or inputs[0].type, values, zero_point)
        self.operators.append((code, attributes, [each.name for each in inputs], [result.name]))
        return result

    def _zero(self, x):
        return self.constant([x.zero_point], x.type)

    def _shape(self, values):
        return self.constant(np.reshape(values, -1), "shape")

    def rescale(self, x, scale=None, type=None, zero_point=None, channels=False, twice=False):
        """Without a scale, one that spreads the values over a little more than the type holds."""
        type = type or self.type
        centred, wide = x.values - x.zero_point, x.type != "int48"
        if scale is None:
            peak = self._as_first_seen(max(abs(centred).max(), 1))
            scale = limits(type)[1] / peak * self.random.uniform(0.9, 1.2)
        scales = scale * self.random.uniform(0.3, 1, x.shape[-1]) if channels else [scale]
        fractions, exponents = np.frexp(scales)
        bits = 31 if wide else 15
        multipliers, shifts = (fractions * 2**bits).astype(np.int64), bits - exponents.astype(int)
        zero_point = self._zero_point(type) if zero_point is None else zero_point
        values = (_scaled(centred, multipliers, shifts, twice) + zero_point).clip(*limits(type))
        inputs = [
            *(x, self.constant(multipliers, f"int{bits + 1}"), self.constant(shifts, "int8")),
            *(self._zero(x), self.constant([zero_point], type)),
        ]
        attributes = (wide, 3 if twice else 1, channels, False, False)
        return self.op("RESCALE", inputs, values, type, attributes, zero_point)

    def unsigned_rescale(self, x, type, side, channels=False):
        """The "input" or the "output" holds unsigned numbers, in the bytes of its signed type."""
        own = x.type if side == "input" else type
        modulus = 1 << _BITS[own]
        point = int(self.random.integers(256 if own == "int8" else 2)) * (
            1 if own == "int8" else 32768
        )
        before, after = (
            (point, self._zero_point(type)) if side == "input" else (x.zero_point, point)
        )
        centred = (x.values % modulus if side == "input" else x.values) - before
        count, scale = x.shape[-1] if channels else 1, 2.0 ** (_BITS[type] - _BITS[x.type])
        fractions, exponents = np.frexp(scale * self.random.uniform(0.4, 1.3, count))
        multipliers, shifts = (fractions * 2**31).astype(np.int64), 31 - exponents.astype(int)
        ends = limits(type) if side == "input" else (0, modulus - 1)
        values = (_scaled(centred, multipliers, shifts) + after).clip(*ends).astype(type)
        inputs = [
            *(x, self.constant(multipliers, "int32"), self.constant(shifts, "int8")),
            self.constant(np.array([before]).astype(x.type), x.type),
            self.constant(np.array([after]).astype(type), type),
        ]
        attributes = (True, 1, channels, side == "input", side == "output")
        return self.op("RESCALE", inputs, values, type, attributes, after * (side == "input"))

    def widen(self, x, scale=1):
        return self.rescale(x, scale, "int32")

    def _windows(self, values, size, stride, pad, dilation=(1, 1), fill=0):
        """By image, row, column, channel, tap row and tap column."""
        padded = np.pad(values, ((0, 0), pad[:2], pad[2:], (0, 0)), constant_values=fill)
        spans = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
        taps = sliding_window_view(padded, spans, (1, 2))
        return taps[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]

    def _weighted(self, code, x, weights, sums, attributes):
        type = _SUMS[x.type]
        bias = self.bias(self.random.integers(-9999, 9999, sums.shape[-1]), type)
        inputs = [x, weights, bias, self._zero(x), self._zero(weights)]
        attributes = (*attributes, False, TYPES.index(type))
        return self.op(code, inputs, sums + bias.values, type, attributes)

    def bias(self, values, type):
        return self.constant(values, type)

    def weights(self, shape, type="int8", zero_point=0):
        return self.noise(shape, type)._replace(zero_point=zero_point)

    def sums(self, x, weights, stride=(1, 1), pad=(0,) * 4, dilation=(1, 1), depthwise=False):
        size = weights.shape[:2] if depthwise else weights.shape[1:3]
        taps = self._windows(x.values - x.zero_point, size, stride, pad, dilation)
        formula = "nhwcyx,yxcm->nhwcm" if depthwise else "nhwcyx,oyxc->nhwo"
        sums = np.einsum(formula, taps, weights.values - weights.zero_point)
        code, sums = "DEPTHWISE_" * depthwise + "CONV2D", sums.reshape(*taps.shape[:3], -1)
        return self._weighted(code, x, weights, sums, (pad, stride, dilation))

    def sums_3d(self, x, weights, stride, pad, dilation):
        widths = ((0, 0), *np.reshape(pad, (3, 2)), (0, 0))
        spans = [(n - 1) * d + 1 for n, d in zip(weights.shape[1:4], dilation, strict=True)]
        taps = sliding_window_view(np.pad(x.values - x.zero_point, widths), spans, (1, 2, 3))
        taps = taps[tuple(slice(None, None, step) for step in (1, *stride, 1, *dilation))]
        sums = np.einsum("ndhwczyx,ozyxc->ndhwo", taps, weights.values - weights.zero_point)
        return self._weighted("CONV3D", x, weights, sums, (pad, stride, dilation))

    def conv(self, x, depth, size=3, **options):
        options.setdefault("pad", (size // 2,) * 4)
        weights = self.weights((depth, size, size, x.shape[3]))
        return self.rescale(self.sums(x, weights, **options), channels=True)

    def depthwise(self, x, multiplier=1, size=3, **options):
        options.setdefault("pad", (size // 2,) * 4)
        weights = self.weights((size, size, x.shape[3], multiplier))
        return self.rescale(self.sums(x, weights, depthwise=True, **options), channels=True)

    def transposed_conv(self, x, depth, size, stride, added=(0,) * 4):
        weights = self.weights((depth, *size, x.shape[3]))
        rows, columns = ((n - 1) * s + 1 for n, s in zip(x.shape[1:3], stride, strict=True))
        sums = np.zeros((x.shape[0], rows + size[0] - 1, columns + size[1] - 1, depth), np.int64)
        for y, at in np.ndindex(*size):
            terms = (x.values - x.zero_point) @ weights.values[:, y, at].T
            sums[:, y : y + rows : stride[0], at : at + columns : stride[1]] += terms
        top, bottom, left, right = np.maximum(np.negative(added), 0)
        sums = sums[:, top : sums.shape[1] - bottom, left : sums.shape[2] - right]
        sums = np.pad(sums, ((0, 0), *np.maximum(added, 0).reshape(2, 2), (0, 0)))
        result = self._weighted("TRANSPOSE_CONV2D", x, weights, sums, (added, stride))
        return self.rescale(result, channels=True)

    def max_pool(self, x, size, stride=(1, 1), pad=(0,) * 4):
        values = self._windows(x.values, size, stride, pad, fill=-(1 << 20)).max((4, 5))
        return self.op("MAX_POOL2D", [x], values, attributes=(size, stride, pad, _PROPAGATE))

    def average_pool(self, x, size, stride=(1, 1), pad=(0,) * 4):
        sums = self._windows(x.values - x.zero_point, size, stride, pad).sum((4, 5))
        counts = self._windows(np.ones_like(x.values), size, stride, pad).sum((4, 5))
        bits = np.frexp(counts - 1)[1].astype(np.int64)
        zero_point = self._zero_point(x.type)
        values = _scaled(sums, ((1 << 30) + 1 << bits) // counts, 30 + bits) + zero_point
        inputs = [x, self._zero(x), self.constant([zero_point], x.type)]
        attributes = (size, stride, pad, TYPES.index("int32"))
        return self.op(
            "AVG_POOL2D", inputs, values.clip(*limits(x.type)), None, attributes, zero_point
        )

    def matmul(self, a, b):
        values = (a.values - a.zero_point) @ (b.values - b.zero_point)
        return self.op("MATMUL", [a, b, self._zero(a), self._zero(b)], values, _SUMS[a.type])

    def elementwise(self, code, *inputs):
        values = _FUNCTIONS[code](*(each.values for each in inputs))
        type = "bool" if values.dtype == bool else inputs[-1].type
        attributes = (_PROPAGATE,) * (code in ("MAXIMUM", "MINIMUM"))
        return self.op(code, inputs, values, type, attributes, inputs[-1].zero_point)

    def add(self, a, b, code="ADD", ratios=(1, 0.37)):
        """As ExecuTorch does it."""
        gain = 2 ** (19 if a.type == "int8" else 11)
        a, b = (self.widen(x, gain * ratio) for x, ratio in zip((a, b), ratios, strict=True))
        return self.rescale(self.elementwise(code, a, b))

    def product(self, a, b, shift=0):
        values = _scaled(a.values, b.values, shift) if shift else a.values * b.values
        return self.op("MUL", [a, b, self.constant([shift], "int8")], values, "int32")

    def multiply(self, a, b):
        return self.rescale(self.product(self.widen(a), self.widen(b)))

    def shift_right(self, a, b, rounds):
        values = (a.values + rounds * (1 << b.values >> 1)) >> b.values
        return self.op("ARITHMETIC_RIGHT_SHIFT", [a, b], values, attributes=(rounds,))

    def shift_bits(self, code, a, b):
        """A logical shift, to the left or to the right."""
        bits = a.values % (1 << _BITS[a.type])
        values = bits << b.values if code == "LOGICAL_LEFT_SHIFT" else bits >> b.values
        return self.op(code, [a, b], values.astype(a.type))

    def negate(self, x):
        zero_point = self._zero_point(x.type)
        values = (x.zero_point - x.values + zero_point).clip(*limits(x.type))
        inputs = [x, self._zero(x), self.constant([zero_point], x.type)]
        return self.op("NEGATE", inputs, values, zero_point=zero_point)

    def clamp(self, x, least, most):
        bounds = (_encoded(np.array(end), x.type).ljust(8, b"\0") for end in (least, most))
        return self.op("CLAMP", [x], x.values.clip(least, most), attributes=(*bounds, _PROPAGATE))

    def table(self, x):
        if x.type == "int8":
            entries = self.noise(256, "int8")
            return self.op("TABLE", [x, entries], entries.values[x.values + 128])
        knots = self.constant(30000 * np.sin(np.arange(513) / 40), "int16")
        index, fraction = np.divmod(x.values + 32768, 128)
        values = knots.values[index] * (128 - fraction) + knots.values[index + 1] * fraction
        return self.op("TABLE", [x, knots], values, "int32")

    def activation(self, x):
        return self.table(x) if x.type == "int8" else self.rescale(self.table(x), 1 / 128)

    def cast(self, x, type):
        return self.op("CAST", [x], x.values.astype(type), type)

    def reduce(self, name, x, axis):
        values = _REDUCTIONS[name](x.values, axis, keepdims=True)
        attributes = (axis, *(_PROPAGATE,) * (name in ("MAX", "MIN")))
        return self.op(f"REDUCE_{name}", [x], values, attributes=attributes)

    def sum(self, x, *axes):
        x = self.widen(x)
        for axis in axes:
            x = self.reduce("SUM", x, axis)
        return self.rescale(x)

    def argmax(self, x, axis):
        return self.op("ARGMAX", [x], x.values.argmax(axis), "int32", (axis, _PROPAGATE))

    def resize(self, x, size, bilinear=False, align_corners=False, as_sums=False):
        values, scale, offset, border = x.values, [], [], []
        for axis, outputs in enumerate(size, 1):
            inputs = x.shape[axis]
            parts, step = 2 * (outputs - align_corners), 2 * (inputs - align_corners)
            parts, step = (2 * n // math.gcd(parts, step) for n in (parts, step))
            first = 0 if align_corners else (step - parts) // 2
            before, share = np.divmod(first + step * np.arange(outputs), parts)
            a, b = (values.take(index.clip(0, inputs - 1), axis) for index in (before, before + 1))
            share = share.reshape(-1, *(1,) * (3 - axis))
            values = (
                a * (parts - share) + b * share if bilinear else np.where(2 * share < parts, a, b)
            )
            scale, offset = [*scale, parts, step], [*offset, first]
            border.append(step * (outputs - 1) - parts * (inputs - 1) + first)
        inputs = [x, *map(self._shape, (scale, offset, border))]
        if not bilinear:
            return self.op("RESIZE", inputs, values, attributes=(1,))
        sums = self.op("RESIZE", inputs, values, _SUMS[x.type], (2,))
        return sums if as_sums else self.rescale(sums, 1 / (scale[0] * scale[2]), x.type, 0)

    def reshape(self, x, shape):
        values = x.values.reshape(shape)
        return self.op("RESHAPE", [x, self._shape(values.shape)], values)

    def transpose(self, x, *order):
        return self.op("TRANSPOSE", [x], x.values.transpose(order), attributes=(order,))

    def slice(self, x, start, size):
        values = x.values[tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))]
        return self.op("SLICE", [x, self._shape(start), self._shape(size)], values)

    def pad(self, x, widths):
        values = np.pad(x.values, widths, constant_values=x.zero_point)
        return self.op("PAD", [x, self._shape(widths), self._zero(x)], values)

    def tile(self, x, multiples):
        return self.op("TILE", [x, self._shape(multiples)], np.tile(x.values, multiples))

    def reverse(self, x, axis):
        return self.op("REVERSE", [x], np.flip(x.values, axis), attributes=(axis,))

    def concat(self, pieces, axis):
        values = np.concatenate([each.values for each in pieces], axis)
        return self.op("CONCAT", pieces, values, attributes=(axis,))

    def gather(self, x, indices):
        values = np.take_along_axis(x.values, indices.values[..., None], 1)
        return self.op("GATHER", [x, indices], values)

    def scatter(self, x, indices, updates):
        values = x.values.copy()
        np.put_along_axis(values, indices.values[..., None], updates.values, 1)
        return self.op("SCATTER", [x, indices, updates], values)

    def condition(self, test, if_true, if_false, *operands):
        """Each arm takes this builder and the operands, and gives a list of results."""
        (first, kept), (second, other) = (
            self._called(arm, operands) for arm in (if_true, if_false)
        )
        pairs = zip(kept, kept if test.values.item() else other, strict=True)
        chosen = [first._replace(values=each.values) for first, each in pairs]
        return self._control("COND_IF", [first, second], (test, *operands), chosen)

    def loop(self, test, body, *operands):
        """Its values come from building both blocks again for each round, up to the 64th."""
        start = self.random.bit_generator.state, self._peaks_used
        names = [self._called(block, operands)[0] for block in (test, body)]
        end, blocks = (self.random.bit_generator.state, self._peaks_used), self.arms[:]
        state = operands
        for _ in range(64):
            self.random.bit_generator.state, self._peaks_used = start
            if not self._called(test, state)[1][0].values.item():
                break
            pairs = zip(operands, self._called(body, state)[1], strict=True)
            state = [x._replace(values=result.values) for x, result in pairs]
        (self.random.bit_generator.state, self._peaks_used), self.arms = end, blocks
        return self._control("WHILE_LOOP", names, operands, state)

    def _called(self, build, operands):
        """The name of a new block, and its results."""
        outer = self.operators, self.tensors
        self.operators, self.tensors = [], self.tensors[:]
        inputs = [self._tensor("operand", x.type, x.values, x.zero_point) for x in operands]
        results = build(self, *inputs)
        name, own = f"block_{len(self.arms)}", self.tensors[len(outer[1]) :]
        self.arms.append(self._block(name, own, inputs, results))
        self.constants -= {each.name for each in own}
        self.operators, self.tensors = outer
        return name, results

    def _control(self, code, blocks, inputs, results):
        outputs = [self._tensor(code, x.type, x.values, x.zero_point) for x in results]
        ends = ([each.name for each in side] for side in (inputs, outputs))
        self.operators.append((code, blocks, *ends))
        return outputs

    def build(self, *outputs, version=(1, 0)):
        file = flatbuffers.Builder()
        file.ForceDefaults(True)
        blocks = [self._block("main", self.tensors, self.inputs, outputs), *self.arms]
        regions = [Table(block.fields[0], [block]) for block in blocks]
        file.Finish(write(file, Table(Table(*version, 0, False), regions)), b"TOSA")
        return bytes(file.Output())

    def _block(self, name, values, inputs, outputs):
        tensors = [each for each in values if each.type != "shape"]
        shapes = [each for each in values if each.type == "shape"]
        return Table(
            name,
            [
                Table(OPERATORS.index(code), np.uint8(OPERATORS.index(code)), Table(*fields), *ends)
                for code, fields, *ends in self.operators
            ],
            [Table(t.name, self._stated(t), TYPES.index(t.type), self._data(t)) for t in tensors],
            [each.name for each in inputs],
            [each.name for each in outputs],
            [Table(each.name, each.values.size, self._data(each)) for each in shapes],
        )

    def _stated(self, tensor):
        return self.stated_shapes.get(tensor.name, tensor.shape)

    def _data(self, tensor):
        return _encoded(tensor.values, tensor.type) if tensor.name in self.constants else b""


class Table:
    """Of a flatbuffer. A field is left out if it is None."""

    def __init__(self, *fields):
        self.fields = fields


def write(file, item):
    """The offset of a string, of bytes, of numbers, of a list or of a table."""
    match item:
        case str():
            return file.CreateString(item)
        case bytes():
            file.Prep(8, len(item))
            return file.CreateByteVector(item)
        case tuple():
            return file.CreateNumpyVector(np.array(item, np.int32))
        case np.ndarray():
            return file.CreateNumpyVector(item)
        case list():
            offsets = [write(file, each) for each in item]
            file.StartVector(4, len(offsets), 4)
            for offset in reversed(offsets):
                file.PrependUOffsetTRelative(offset)
            return file.EndVector()
    is_inline = [each is None or isinstance(each, int | np.integer) for each in item.fields]
    offsets = [None if it else write(file, f) for f, it in zip(item.fields, is_inline, strict=True)]
    file.StartObject(len(offsets))
    for slot, (field, offset) in enumerate(zip(item.fields, offsets, strict=True)):
        if offset is not None:
            file.PrependUOffsetTRelativeSlot(slot, offset, 0)
        elif isinstance(field, bool | np.uint8):
            file.PrependUint8Slot(slot, int(field), 0)
        elif isinstance(field, np.uint64):
            file.PrependUint64Slot(slot, int(field), 0)
        elif field is not None:
            file.PrependInt32Slot(slot, field, 0)
    return file.EndObject()
