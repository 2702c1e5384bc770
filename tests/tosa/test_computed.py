"""On a U85, weights and biases may be computed, and sums of 48 bits may be stored."""

import numpy as np
import pytest

import cascader
from cascader.containers.raw import npz
from tests.support.raw_runtime import run_call
from tests.support.tosa_cases import on

IMAGE = (1, 5, 6, 3)
SLID = {"stride": (2, 1), "pad": (2, 0, 1, 1), "dilation": (2, 1)}


def conv(m, x):
    return m.rescale(m.sums(x, m.input((4, 2, 3, 3), "int8"), **SLID), channels=True)


def depthwise(m, x):
    return m.rescale(m.sums(x, m.input((2, 3, 3, 2), "int8"), depthwise=True, **SLID))


def computed_bias(m, x):
    """Its size makes the low words of int48 carry."""
    bits = 46 if x.type == "int16" else 30
    m.bias = lambda values, type: m.given(m.random.integers(-(1 << bits), 1 << bits, 4), type)
    return m.sums(x, m.weights((4, 1, 1, 3)))


def product_by_channel(m, x):
    return m.rescale(m.matmul(x, m.input((1, 6, 3))), channels=True)


@pytest.mark.parametrize("type", ["int8", "int16"])
@pytest.mark.parametrize(
    "case",
    [
        *(on(IMAGE, case) for case in (conv, depthwise, computed_bias)),
        on((1, 4, 6), product_by_channel),
        on(IMAGE, lambda m, x: m.average_pool(x, (1, 1), (2, 1))),
    ],
)
def test_the_commands_give_the_specifications_values(saved, case, type):
    path, sample = saved(case, type)
    call, _ = npz.unpack(cascader.compile(path, "ethos-u85-256", verify=False).data)
    for found, wanted in zip(run_call(call, sample.inputs), sample.outputs, strict=True):
        np.testing.assert_array_equal(np.frombuffer(found, wanted.dtype), wanted.ravel())


def test_a_scatter_that_replaces_every_row_copies_no_old_one(saved):
    def case(m, x):
        return m.scatter(x, m.constant([[1, 0]], "int32"), m.input(x.shape))

    path, _ = saved(on((1, 2, 9), case), "int32")
    assert {part.op for part in cascader.plan(path, "ethos-u55-128").parts} == {"gather"}
