"""The search against every schedule of small graphs, lowered and timed."""

from statistics import mean

import pytest

import cascader
from cascader.device.config import as_device
from tests.support.enumeration import optimum
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder


def chain(model):
    x = model.conv(model.input((1, 7, 6, 3)), 48)
    return model.conv(model.depthwise(x, stride=2), 16, 1)


def hourglass(model):
    return model.conv(model.conv(model.input((1, 6, 9, 4)), 64), 8)


@pytest.mark.parametrize("build", [chain, hourglass])
def test_no_schedule_is_smaller_and_none_is_much_faster(tmp_path, build):
    model = ModelBuilder()
    path = model.save(tmp_path / "model.tflite", build(model))
    curve, planner = optimum(path, as_device(DEVICE)), cascader.Planner(path, DEVICE)
    assert len(curve) > 5
    assert planner.frontier[0].sram_bytes <= curve[0][0]
    ratios = [planner.choose(size).summary.cycles / cycles for size, cycles, _ in curve]
    assert mean(ratios) < 1.02
    assert max(ratios) < 1.1
