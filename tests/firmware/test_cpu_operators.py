"""Operators that the NPU cannot run, in generated C."""

import re

import numpy as np
import pytest

from cascader.checker.bare import run_payload
from cascader.options import ReadOptions
from tests.support.commands import run, words
from tests.support.firmware import check_on_target, generate, saved
from tests.support.target import SOURCES, WARNINGS, Target, tool
from tests.support.tflite_models import ModelBuilder

YOURS = """
#include "net.h"
int net_div_3(const float *input0, const float *input1, float *output0)
{
    const int shape[] = NET_DIV_3_INPUT0_SHAPE, channels = shape[NET_DIV_3_INPUT0_RANK - 1];
    for (int i = 0; i < NET_DIV_3_OUTPUT0_BYTES / 4; i++) {
        output0[i] = input0[i] / input1[i % channels];
    }
    return STATUS;
}
int net_max_pool2d_6(const int8_t *input0, int8_t *output0)
{
    for (int i = 0; i < NET_MAX_POOL2D_6_OUTPUT0_BYTES; i++) {
        output0[i] = input0[i]; /* its window is one pixel */
    }
    return 0;
}
"""
ON_CPU = ("--ignore-ops", "MAX_POOL_2D")


def float_ended():
    model = ModelBuilder()
    x = model.quantize(model.input((1, 6, 7, 3), "float32"), "int8", scale=0.05, zero_point=-3)
    return model, [model.dequantize(model.conv(x, 5))]


def interrupted():
    """Floats and a constant on the CPU between two convolutions, and integers after them."""
    model = ModelBuilder()
    x = model.quantize(model.input((1, 6, 7, 3), "float32"), "int8", scale=0.05, zero_point=-3)
    real = model.dequantize(model.conv(x, 5))
    divisor = model.constant(np.array([1, 2, 4, 0.5, -1]), "float32")
    x = model.quantize(model.op("DIV", [real, divisor], model.like(real)), "int8")
    return model, [model.max_pool(model.conv(x, 3), 1, 1)]


def yours(folder, status=0):
    (folder / "yours.c").write_text(YOURS.replace("STATUS", str(status)))
    return {"sources": [folder / "yours.c"]}


@pytest.mark.parametrize("flags", [(), ("--stream-input", "--stream-output")])
def test_float_ends_are_generated(tmp_path, flags):
    path = saved(float_ended, tmp_path)
    assert "Define" not in generate(path, *flags)
    check_on_target(path)


def test_integer_io_drops_them(tmp_path):
    path = saved(float_ended, tmp_path)
    generate(path, "--integer-io")
    check_on_target(path, options=ReadOptions(integer_io=True))


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u65-256"])
def test_any_other_is_a_function_of_the_applications(tmp_path, npu):
    path = saved(interrupted, tmp_path)
    assert "net_div_3(), net_max_pool2d_6()" in words(generate(path, *ON_CPU, "-d", npu))
    assert check_on_target(path, **yours(tmp_path))["DRIVER_CALLS"] == 2
    tool("g++", "-x", "c++", *WARNINGS, "-I", SOURCES, "-fsyntax-only", tmp_path / "net.c")


def test_a_function_can_end_the_run_and_verify_checks_what_it_is_given(tmp_path):
    path = saved(interrupted, tmp_path)
    generate(path, *ON_CPU)
    with Target(tmp_path, **yours(tmp_path, -20)) as target:
        assert (target.self_test(), target.calls) == (-20, 1)
    source = tmp_path / "net.c"
    assert "DIV" in run("inspect", source).output
    table = r"(net_reads_max_pool2d_6\[\] = \{\s*)(\d+)"
    source.write_text(re.sub(table, lambda m: f"{m[1]}{int(m[2]) ^ 16}", source.read_text()))
    assert "max_pool2d 6: input 0" in words(run("verify", path, source, status=1).output)


def test_with_only_float_outputs_the_self_test_checks_the_npus_last_word(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.input((1, 6, 6, 3)), 8)
    path = model.save(
        tmp_path / "m.tflite", model.op("CAST", [x], model.tensor(x.shape, "float32"))
    )
    generate(path)
    (tmp_path / "yours.c").write_text("int net_cast_1(void) { return 0; }")

    def misreading(payload, regions):
        regions[0][8] ^= 0x40
        run_payload(payload, regions)

    with Target(tmp_path, sources=[tmp_path / "yours.c"]) as target:
        assert target.self_test() == 0
        target.npu = misreading
        assert target.self_test() == target.macros["ERROR_OUTPUTS"]
