"""A product of int32 keeps its low 32 bits, as TOSA says, although the NPU saturates."""

from itertools import product

import numpy as np
import pytest

from tests.support.tosa_cases import on
from tests.tosa.test_operators import U55, U85, exact_parts

EDGES = [0, 1, -1, 100_000, 46_341, 0x7FFF, 0x8000, -0x8000, 0x7FFF8000, 2**31 - 1, -(2**31)]
EDGES += [-0x7FFF8000, 0xFFFF, 0x10000, -0x8001, 0x12345678]


def _wrapped(m, a, b):
    values = (a.values * b.values).astype(np.int32)
    return m.op("MUL", [a, b, m.constant([0], "int8")], values, "int32")


def _of_inputs(m, _):
    pairs = np.concatenate(
        [[*product(EDGES, repeat=2)], m.random.integers(-(2**31), 2**31, (256, 2))]
    )
    a, b = (m.input((1, 32, 16), "int32") for _ in range(2))
    a.values.flat, b.values.flat = pairs.T
    return _wrapped(m, a, b)


def _by_a_constant(m, x):
    return _wrapped(m, m.widen(x), m.constant([[[-0x12345678]]], "int32"))


@pytest.mark.parametrize("device", [U55, U85])
@pytest.mark.parametrize("case", [_of_inputs, _by_a_constant])
def test_a_product_that_may_overflow_wraps(saved, case, device):
    exact_parts(*saved(on((1, 4, 8), case)), device)


def test_a_product_that_cannot_overflow_stays_one_operation(saved):
    def case(m, x):
        return m.product(m.reduce("SUM", m.widen(x), 2), m.constant([[[1 << 19]]], "int32"))

    ops = [part.op for part in exact_parts(*saved(on((1, 4, 8), case)))]
    assert ops.count("mul") == 1
