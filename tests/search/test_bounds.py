"""Lower bounds, worked by hand. The test of random graphs holds them below every plan."""

import numpy as np
import pytest

import cascader
from cascader.options import ReadOptions
from tests.support.plans import DEVICE, rewrites_but
from tests.support.tflite_models import ModelBuilder


def bound_of(model, result, folder, device=DEVICE, **options):
    plan = cascader.plan(model.save(folder / "model.tflite", result), device, **options)
    assert plan.lower_bound.sram_bytes <= plan.frontier[0].sram_bytes
    assert plan.lower_bound.cycles <= plan.frontier[-1].cycles
    return plan.lower_bound


def test_a_convolution_fills_the_array_and_a_depthwise_does_not(tmp_path):
    model = ModelBuilder()
    x = model.depthwise(model.conv(model.input((1, 24, 24, 32)), 32))
    bound, elements = bound_of(model, x, tmp_path), 24 * 24 * 32
    assert bound.sram_bytes == elements
    # A depthwise takes its nine taps in three fours, on one multiplier in eight.
    assert bound.cycles == elements * 9 * 32 // 256 + elements * 12 // 32


def test_rows_that_no_result_needs_cost_nothing(tmp_path):
    model = ModelBuilder()
    x = model.slice(model.conv(model.input((1, 12, 96, 32)), 32), np.s_[:, :4])
    bound = bound_of(model, model.conv(x, 32), tmp_path)
    assert bound.cycles == 2 * (4 * 96 * 32) * 9 * 32 // 256


def test_a_dense_layer_needs_all_its_input_at_once(tmp_path):
    model = ModelBuilder()
    x = model.reshape(model.conv(model.input((1, 10, 10, 1)), 32), (1, 3200))
    whole = rewrites_but("banded-dense")
    path = model.save(tmp_path / "model.tflite", model.dense(x, 4))
    plan = cascader.Planner(path, DEVICE, ReadOptions(rewrites=whole)).choose()
    assert plan.lower_bound.sram_bytes == 3200


@pytest.mark.parametrize(("inner", "last"), [(32, 64), (64, 32)])
def test_a_global_pool_needs_its_map_or_the_one_before(inner, last, tmp_path):
    model = ModelBuilder()
    x = model.conv(model.conv(model.input((1, 10, 10, 1)), inner), last, 1)
    pooled = model.max_pool(model.depthwise(x), 10, 10)
    assert bound_of(model, pooled, tmp_path).sram_bytes == 10 * 10 * 32
    assert bound_of(model, pooled, tmp_path, "ethos-u65-256").sram_bytes == 0
