"""Layers with equal weights and other scales store the weights once."""

import pytest

import cascader
from tests.support.tflite_models import ModelBuilder


def two_layers(folder, tied):
    model = ModelBuilder()
    y = model.conv(model.conv(model.input((1, 4, 4, 32)), 32), 32)
    first, second = (model.graph.tensors[each.inputs[1]] for each in model.graph.operators)
    second.buffer = first.buffer if tied else second.buffer
    return model.save(folder / f"{tied}.tflite", y)


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u65-512", "ethos-u85-256"])
def test_the_file_and_the_least_sram_hold_them_once(tmp_path, npu):
    apart, tied = (two_layers(tmp_path, tied) for tied in (False, True))
    choices = {"memory_mode": "Sram_Only", "optimise": "size"}
    total = cascader.plan(apart, npu, **choices).summary.total_sram_bytes
    build = cascader.compile(tied, npu, sram=total - 32 * 3 * 3 * 32 * 9 // 10, **choices)
    assert build.verification.bit_exact
