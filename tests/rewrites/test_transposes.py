import numpy as np
import pytest

import cascader
from cascader.commands.planning import Planner
from cascader.options import REWRITES, ReadOptions
from tests.support.on_npu import DTYPES, exact_parts
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder

SHAPES = [
    ((1, 3, 32, 48), (0, 2, 3, 1)),  # planes to pixels
    ((1, 24, 24, 21), (0, 3, 1, 2)),  # and back
    ((1, 7, 7, 160), (0, 3, 1, 2)),  # ragged rows, which are merged
    ((131, 67), (1, 0)),  # primes, which leave a strip on each side
    ((2, 50, 4, 16), (0, 2, 3, 1)),
    ((400, 4, 3), (0, 2, 1)),  # tiles that are contiguous on both sides
    ((3, 200, 4, 3), (1, 0, 3, 2)),
    ((48, 5, 80), (2, 1, 0)),
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("shape", "order"), SHAPES)
def test_a_large_transpose_is_exact_on_the_mac_array(shape, order, dtype):
    model = ModelBuilder(dtype)
    parts = exact_parts(model, model.transpose(model.input(shape), order))
    assert any(part.task.operation.kind == "conv" for part in parts)


@pytest.mark.parametrize("seed", range(30))
def test_any_transpose_is_exact(seed):
    random, model = np.random.default_rng(seed), ModelBuilder()
    shape = random.choice([1, 2, 3, 8, 13, 16, 40], random.integers(2, 5)).tolist()
    x = model.unary("TANH", model.input(shape))
    exact_parts(model, model.unary("TANH", model.transpose(x, random.permutation(len(shape)))))


def test_a_small_transpose_stays_a_copy():
    model = ModelBuilder()
    (part,) = exact_parts(model, model.transpose(model.input((8, 9)), (1, 0)))
    assert part.task.filter is None


def test_planes_become_pixels_in_under_two_cycles_each(tmp_path):
    model = ModelBuilder()
    image = model.transpose(model.input((1, 3, 64, 64)), (0, 2, 3, 1))
    path = model.save(tmp_path / "model.tflite", image)
    tiled, plain = (Planner(path, DEVICE, ReadOptions(rewrites=r)).choose() for r in (REWRITES, ()))
    assert tiled.summary.cycles < 2 * 3 * 64 * 64 < plain.summary.cycles / 3
    assert cascader.verify(path, tiled).bit_exact
