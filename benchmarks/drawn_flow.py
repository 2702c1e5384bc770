"""Random loops and conditions for both formats: a few operators in each block, nested up to twice.

Every block keeps the shape of one small map, so that any can go inside any other.
"""

from functools import partial

import numpy as np

from tests.support import flow_models, tosa_loops
from tests.support.tflite_models import ModelBuilder

_DEEPEST = 2


def _shape(m):
    return 1, *m.pair(8), m.number(12)


def _tflite_block(m, x, depth):
    for _ in range(m.number(3)):
        steps = [
            lambda x: m.conv(m.conv(x, m.number(20), m.number(3)), x.shape[3], 1),
            lambda x: m.depthwise(x, m.number(3)),
            lambda x: m.max_pool(x, m.number(3), 1, "same"),
            lambda x: m.binary(m.pick("ADD", "SUB", "MUL"), x, m.depthwise(x, 1)),
            lambda x: m.unary(m.pick("RELU", "TANH", "LOGISTIC"), x),
            lambda x: m.reshape(m.dense(x, x.shape[3]), x.shape),
            lambda x: m.quantize(m.dequantize(x), x.dtype),  # as the converter ends a subgraph
        ]
        if depth < _DEEPEST:
            steps += [lambda x: _tflite_flow(m, m.pick("WHILE", "IF"), x, depth + 1)]
        x = m.pick(*steps)(x)
    return x


def _tflite_flow(m, code, x, depth):
    other = m.pick(m.depthwise, lambda x: x, lambda x: m.constant_like(x, x.shape))(x)
    swaps, has_state = m.chance(0.3), depth == 1 and m.chance(0.1)

    def block(*both):
        a, b = both[-2:]
        a = m.add(a, _remembered(m, b) if has_state else b)
        return [_tflite_block(m, a, depth), both[-2] if swaps else b]

    if code == "IF":
        verdict = flow_models.is_high(m, x)
        results = flow_models.condition(m, verdict, block, m.pick(block, lambda *x: x), x, other)
    elif m.chance(0.7):
        results = flow_models.counted_loop(m, m.number(3, least=0), block, x, other)
    else:  # the data may end it sooner
        zero = m.constant([0])

        def test(count, a, _):
            is_early = flow_models.compared(m, "LESS", count, m.constant([4]))
            return m.op("LOGICAL_AND", [is_early, flow_models.is_high(m, a)], m.like(is_early))

        def body(count, *both):
            return [m.add(count, m.constant([1])), *block(*both)]

        results = flow_models.loop(m, test, body, zero, x, other)[1:]
    return m.add(m.add(*results), x)


def _remembered(m, x):
    handle = m.op("VAR_HANDLE", [], m.tensor((), "resource", None), shared_name="last")
    m.op("ASSIGN_VARIABLE", [handle, x], [])
    return m.op("READ_VARIABLE", [handle], m.like(x))


def tflite_flow(m, code):
    m.dtype = m.pick("int8", "int8", "int16")
    m.filter = partial(ModelBuilder.filter, m)  # computed weights would be inputs of a subgraph
    return _tflite_block(m, _tflite_flow(m, code, m.depthwise(m.input(_shape(m))), 1), _DEEPEST)


def _tosa_block(m, x, depth):
    for _ in range(m.number(3)):
        steps = [
            lambda x: m.conv(m.conv(x, m.number(20), m.pick(1, 3)), x.shape[3], 1),
            lambda x: m.depthwise(x),
            lambda x: m.max_pool(x, (3, 3), pad=(1,) * 4),
            lambda x: m.pick(m.add, m.multiply)(x, m.depthwise(x)),
            lambda x: m.activation(x),
            lambda x: m.reverse(x, m.number(3)),
        ]
        if depth < _DEEPEST:
            steps += [lambda x: _tosa_flow(m, m.pick("WHILE_LOOP", "COND_IF"), x, depth + 1)]
        x = m.pick(*steps)(x)
    return x


def _few(m, x):
    """From 0 to 3, by the first element."""
    first = m.cast(m.reshape(m.slice(x, [0] * 4, [1] * 4), (1,)), "int32")
    bits = 8 * np.dtype(x.type).itemsize
    raised = m.elementwise("ADD", first, m.constant([1 << bits - 1], "int32"))
    return m.shift_right(raised, m.constant([bits - 2], "int32"), False)


def _tosa_flow(m, code, x, depth):
    other, swaps = m.depthwise(x) if m.chance(0.7) else m.noise(x.shape), m.chance(0.3)

    def block(m, *both):
        a, b = both[-2:]
        return [_tosa_block(m, m.add(a, b), depth), tosa_loops.kept(m, a if swaps else b)]

    if code == "COND_IF":
        verdict = m.elementwise("GREATER", _few(m, x), m.constant([1], "int32"))
        results = m.condition(verdict, block, block, x, other)
    else:
        count = m.number(3, 12 if depth == 1 else 3, least=0)
        rounds = m.constant([count], "int32") if m.chance(0.5) else _few(m, x)
        results = tosa_loops.counted_loop(m, rounds, block, x, other)
    return m.add(m.add(*results), x)


def tosa_flow(m, code):
    m.bias = m.constant  # and never an input, which a block cannot reach
    return _tosa_block(m, _tosa_flow(m, code, m.depthwise(m.input(_shape(m))), 1), _DEEPEST)


TFLITE_KINDS = {tflite_flow: "WHILE IF WHILE"}
TOSA_KINDS = {tosa_flow: "WHILE_LOOP COND_IF WHILE_LOOP"}
CODES = {"WHILE", "IF", "WHILE_LOOP", "COND_IF"}
