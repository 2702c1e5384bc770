import numpy as np
import pytest

from cascader.commands.planning import Planner
from cascader.options import REWRITES, ReadOptions
from tests.support.on_npu import DTYPES, exact_parts
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder


@pytest.mark.parametrize("seed", range(40))
def test_any_wide_stride_is_exact_in_a_few_operations(seed):
    random, model = np.random.default_rng(seed), ModelBuilder(DTYPES[seed % 3])
    stride, depth = int(random.integers(4, 40)), int(random.integers(1, 4))
    taps, width = int(random.integers(stride + 1, 4 * stride)), int(random.integers(160, 900))
    padding = ("same", "valid")[seed % 2]
    x = model.input((1, 3, width, depth))
    assert len(exact_parts(model, model.conv(x, 5, (2, taps), (1, stride), padding))) <= 4


def test_padding_a_wide_stride_costs_no_copy():
    model = ModelBuilder()
    y = model.conv(model.input((1, 1, 4000, 1)), 16, (1, 125), (1, 80))
    (part,) = exact_parts(model, y)
    assert part.task.reads[0].shape == (1, 50, 80)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("depth", "kernel", "stride", "dilation", "padding"),
    [(1, (10, 4), 2, 1, "same"), (1, (10, 4), 1, 1, "valid"), (2, (4, 7), (3, 1), 1, "same"),
     (1, 5, 1, 2, "same")],
)  # fmt: skip
def test_a_thin_input_is_stacked_exactly(depth, kernel, stride, dilation, padding, dtype):
    model = ModelBuilder(dtype)
    y = model.conv(model.input((1, 49, 12, depth)), 64, kernel, stride, padding, dilation)
    stack, convolve = exact_parts(model, y)
    assert stack.task.operation.window.width == convolve.task.operation.window.height == 1


def test_stacking_saves_a_quarter_of_the_cycles_and_needs_one_more_row(tmp_path):
    model = ModelBuilder()
    y = model.conv(model.input((1, 49, 10, 1)), 64, (10, 4), 2)
    path = model.save(tmp_path / "model.tflite", y)
    stacked, plain = (
        Planner(path, DEVICE, ReadOptions(rewrites=r)).choose() for r in (REWRITES, ())
    )
    assert stacked.summary.cycles < 0.75 * plain.summary.cycles
    assert stacked.frontier[0].sram_bytes <= plain.frontier[0].sram_bytes + 128


def test_an_image_in_colour_is_not_stacked():
    model = ModelBuilder()
    assert len(exact_parts(model, model.conv(model.input((1, 64, 64, 3)), 32, 3, 2))) == 1
