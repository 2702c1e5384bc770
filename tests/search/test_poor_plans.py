"""Kinds of model on which a release found a poor plan, or none."""

import numpy as np
import pytest

import cascader
from cascader.device.config import EthosuDeviceConfig
from cascader.options import ReadOptions, SearchOptions
from tests.support.plans import DEVICE, rewrites_but, verified
from tests.support.tflite_models import ModelBuilder

RESTRICTIONS = [
    SearchOptions(without=("overlap",)),
    SearchOptions(without=("prefetch",)),
    SearchOptions(buffer_mode="rolling"),
    SearchOptions(cascade=False),
]


@pytest.fixture(scope="module")
def residual(tmp_path_factory):
    model = ModelBuilder()
    x = model.conv(model.input((1, 12, 12, 3)), 16)
    x = model.add(x, model.conv(model.conv(x, 16), 16))
    y = model.conv(model.conv(x, 32, stride=2), 32)
    return model.save(tmp_path_factory.mktemp("poor") / "model.tflite", y)


@pytest.fixture(scope="module")
def free(residual):
    return cascader.Planner(residual, DEVICE, curve=False)


def budgets_of(planner):
    ends = planner.smallest().summary.sram_bytes, planner.choose().summary.sram_bytes
    return np.geomspace(ends[0] + 0.5, ends[1], 6).astype(int).tolist()


@pytest.mark.parametrize("search", RESTRICTIONS, ids=["overlap", "prefetch", "rolling", "whole"])
def test_less_freedom_is_neither_smaller_nor_faster(residual, free, search):
    bound = cascader.Planner(residual, DEVICE, search=search, curve=False)
    for budget in budgets_of(bound):
        assert free.choose(budget).summary.cycles <= bound.choose(budget).summary.cycles * 1.01


def test_more_effort_is_never_slower(residual, free):
    keen = cascader.Planner(residual, DEVICE, search=SearchOptions(effort=2), curve=False)
    for budget in budgets_of(free)[::2]:
        assert keen.choose(budget).summary.cycles <= free.choose(budget).summary.cycles


def test_bands_serve_where_the_ends_alone_exceed_what_overlap_needs(tmp_path):
    """One band of single rows takes the input and two rings of 3 x 32 x 64 bytes."""
    model = ModelBuilder()
    x = model.depthwise(model.conv(model.input((1, 16, 32, 8)), 64, 1))
    path = model.save(tmp_path / "model.tflite", model.conv(x, 8))
    least = verified(path, cascader.Planner(path, DEVICE, curve=False).smallest())
    assert least.summary.sram_bytes <= 2 * 16 * 32 * 8 + 3 * (8 + 6) * 64


def test_an_input_that_nothing_reads_gives_way(tmp_path):
    model = ModelBuilder()
    x, _ = model.input((1, 1, 1, 32)), model.input((1, 1, 1, 16))
    path = model.save(tmp_path / "model.tflite", model.conv(x, 64, 1))
    assert verified(path, cascader.plan(path, DEVICE)).summary.sram_bytes == 32 + 64
    kept = cascader.plan(path, DEVICE, keep_inputs=True, optimise="size")
    assert verified(path, kept).summary.sram_bytes == 32 + 16 + 64


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("per_channel", [False, True])
def test_gates_are_made_one_at_a_time(tmp_path, per_channel, is_split):
    model = ModelBuilder()
    gates = model.dense(model.input((1, 16)), 48, per_channel=per_channel)
    slices = (model.slice(gates, np.s_[:, start : start + 16]) for start in (0, 16, 32))
    a, b, c = model.split(gates, 3) if is_split else slices
    path = model.save(tmp_path / "model.tflite", model.add(model.add(a, b), c))
    together = cascader.Planner(path, DEVICE, ReadOptions(rewrites=rewrites_but("split-gates")))
    assert together.smallest().summary.sram_bytes == 16 + 48
    assert verified(path, cascader.Planner(path, DEVICE).smallest()).summary.sram_bytes == 3 * 16


def test_weights_in_sram_are_not_padded_for_the_fast_decoder(tmp_path):
    model = ModelBuilder()
    path = model.save(tmp_path / "model.tflite", model.dense(model.input((1, 16)), 96))
    device = EthosuDeviceConfig("ethos-u85-256", memory_mode="Sram_Only")
    assert verified(path, cascader.plan(path, device)).summary.encoded_weight_bytes < 2 * 16 * 96
