"""The self-test: that it passes on a sound target, fails on a faulty one, and is small."""

import ctypes
import re

import numpy as np
import pytest

from cascader.checker.bare import run_payload
from cascader.commands.self_testing import make_self_test
from cascader.device.config import as_device
from cascader.frontends.loader import front_end_of
from cascader.frontends.tflite.litert import LiteRt
from cascader.options import ReadOptions
from tests.support.commands import run, words
from tests.support.firmware import generate, saved
from tests.support.target import SOURCES, WARNINGS, Target, tool
from tests.support.tflite_models import ModelBuilder

CORTEX_M55 = ["-mcpu=cortex-m55", "-mthumb", "-Os", "-std=c11", *WARNINGS, "-I", SOURCES]


def filtered():
    model = ModelBuilder()
    return model, [model.conv(model.input((1, 8, 8, 3)), 8)]


def test_it_fails_when_the_npu_misreads_a_weight(tmp_path):
    generate(saved(filtered, tmp_path))

    def misreading(payload, regions):
        regions[0][8] ^= 0x40  # in the first channel's scale
        run_payload(payload, regions)

    with Target(tmp_path) as target:
        assert target.self_test() == 0
        target.npu = misreading
        assert target.self_test() == target.macros["ERROR_OUTPUTS"]


def test_it_fails_when_a_weight_is_flipped_in_flash(tmp_path):
    generate(saved(filtered, tmp_path))
    source = tmp_path / "net.c"
    byte = list(re.finditer("0x(..),", source.read_text()))[150]  # past the scales of 8 channels
    text = byte.string
    source.write_text(f"{text[: byte.start(1)]}{int(byte[1], 16) ^ 1:02x}{text[byte.end(1) :]}")
    with Target(tmp_path) as target:
        assert target.self_test() == target.macros["ERROR_CONSTANTS"]


def test_it_chooses_an_input_that_does_not_saturate(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 8), scale=1.0, zero_point=0)
    path = model.save(tmp_path / "loud.tflite", model.quantize(x, scale=1 / 30, zero_point=0))
    test = make_self_test(front_end_of(path, as_device("ethos-u55-256"), ReadOptions()))
    assert np.abs(test.stimuli[0].values().astype(int)).max() <= 8
    assert test.unsaturated >= 4


@pytest.mark.parametrize("flags", [(), ("--stream-input", "--stream-output", "--resident-weights")])
def test_it_cross_compiles_and_the_self_test_takes_under_a_kibibyte(tmp_path, flags):
    said = generate(saved(filtered, tmp_path), *flags)
    section = '-DNET_CONSTANTS_ATTRIBUTE=__attribute__((section("nn_model")))'
    pieces = ["-ffunction-sections", "-fdata-sections"]
    tool("arm-none-eabi-gcc", *CORTEX_M55, section, *pieces, "-c", "net.c", folder=tmp_path)
    assert "nn_model" in tool("arm-none-eabi-size", "-A", tmp_path / "net.o")

    def flash_bytes(*entries):
        roots = [f"--undefined=net_{name}" for name in entries]
        tool("arm-none-eabi-ld", "-r", "--gc-sections", *roots, "net.o", folder=tmp_path)
        return int(tool("arm-none-eabi-size", tmp_path / "a.out").split()[6])

    plain = ["init", "input", "output", "run", "run_rows"]
    assert 0 < flash_bytes(*plain, "self_test") - flash_bytes(*plain) < 1024
    stated = int(re.search(r"Flash +([\d,]+)", said)[1].replace(",", ""))
    assert stated - 1024 < flash_bytes(*plain, "self_test") <= stated


def mixed():
    """A float input and a 16-bit one; an integer output, a dequantised one and a float one."""
    model = ModelBuilder()
    x = model.conv(model.quantize(model.input((1, 6, 6, 3), "float32")), 8)
    wide = model.input((1, 5), "int16")
    real = model.dequantize(x)
    sine = model.op("SIN", [real], model.like(real))
    return model, [model.add(wide, wide), real, sine]


def test_fill_and_check_serve_any_runtime(tmp_path):
    path = saved(mixed, tmp_path)
    said = run("compile", path, "-o", tmp_path / "npu.tflite", "--self-test", tmp_path / "proof.c")
    assert "call proof_fill() on each input" in words(said.output)
    assert "Float outputs of CPU operators (1) are left out" in words(said.output)
    tool("gcc", "-std=c11", *WARNINGS, "-shared", "-fPIC", "proof.c", folder=tmp_path)
    tool("g++", "-std=c++11", *WARNINGS, "-x", "c++", "-fsyntax-only", tmp_path / "proof.c")
    library = ctypes.CDLL(tmp_path / "a.out")

    def call(function, index, array):
        return function(index, ctypes.c_void_p(array.ctypes.data), ctypes.c_size_t(array.nbytes))

    model, outputs = mixed()
    inputs = [np.zeros((1, 6, 6, 3), np.float32), np.zeros((1, 5), np.int16)]
    assert [call(library.proof_fill, *each) for each in enumerate(inputs)] == [0, 0]
    assert call(library.proof_fill, 0, inputs[1]) == call(library.proof_fill, 2, inputs[1]) == -2
    values = LiteRt(path.read_bytes()).run(dict(zip(model.graph.inputs, inputs, strict=True)))
    results = [values[handle.index].copy() for handle in outputs]
    assert [call(library.proof_check, *each) for each in enumerate(results)] == [0, 0, 0]
    for result in results:
        result.reshape(-1).view(np.uint8)[-1] ^= 1
    assert [call(library.proof_check, *each) for each in enumerate(results)] == [-4, -4, 0]


def test_every_compile_ends_by_saying_how_to_prove_it(tmp_path):
    path = saved(filtered, tmp_path)
    assert (
        "--self-test FILE.c"
        in words(run("compile", path, "-o", tmp_path / "a.tflite").output)[-99:]
    )
    assert "net_self_test()" in generate(path).splitlines()[-1]
