"""Generated C, built and run against a driver whose NPU is the checker's machine."""

import re
import shutil
from pathlib import Path

import pytest

from tests.support import sample_models
from tests.support.commands import run, words
from tests.support.firmware import check_on_target, generate, saved
from tests.support.target import SOURCES, WARNINGS, Board, Target, build, macros_of, tool
from tests.support.tflite_models import ModelBuilder
from tests.support.tosa_cases import sample_of

U65 = ("-d", "ethos-u65-512", "--memory-mode", "Dedicated_Sram")


def two_by_two(name=None):
    model = ModelBuilder()
    first, second = model.input((1, 6, 5, 3), name=name), model.input((1, 6, 5, 8), scale=0.5)
    total = model.add(model.conv(first, 8), second)
    return model, [model.unary("TANH", total), total]


@pytest.mark.parametrize(
    ("sample", "flags"),
    [
        (sample_models.classifier, ("--board", "himax-we2", "--optimise", "size")),
        (lambda: sample_models.classifier("int16"), ("--memory-mode", "Sram_Only")),
        (two_by_two, ("-d", "ethos-u65-256", "--memory-mode", "Shared_Sram", "--keep-inputs")),
        (sample_models.attention, ("-d", "ethos-u85-256")),
    ],
)
def test_it_computes_the_model(tmp_path, sample, flags):
    path = saved(sample, tmp_path)
    generate(path, *flags)
    assert check_on_target(path)["KEPT_BYTES"] == 0


@pytest.mark.parametrize(
    ("sample", "npu", "state_bytes"),
    [
        (sample_models.recurrent, "ethos-u55-128", 32),
        (sample_models.streaming, "ethos-u85-128", 16),
    ],
)
def test_state_lies_in_the_kept_bytes(tmp_path, sample, npu, state_bytes):
    path = saved(sample, tmp_path)
    generate(path, "-d", npu)
    assert check_on_target(path)["KEPT_BYTES"] == state_bytes + 16  # the way to a cache line


@pytest.mark.parametrize("with_fast_memory", [True, False])
def test_dedicated_sram_is_right_even_if_the_driver_was_given_none(tmp_path, with_fast_memory):
    path = saved(sample_models.classifier, tmp_path)
    generate(path, *U65)
    assert check_on_target(path, with_fast_memory=with_fast_memory)["FAST_MEMORY_BYTES"] > 0


def test_a_te_model(tmp_path):
    path = saved(two_by_two, tmp_path)
    run("convert", path, "-o", tmp_path / "model.te")
    generate(tmp_path / "model.te", "--constants", tmp_path / "model.npz")
    check_on_target(path)


def test_a_tosa_model_needs_no_reference_installed(tmp_path):
    sample = sample_of(lambda model, x: model.add(x, x))
    (path := tmp_path / "model.tosa").write_bytes(sample.data)
    generate(path)
    with Target(tmp_path) as target:
        assert (target.self_test(), target.init()) == (0, 0)
        assert target.run(sample.inputs) == (0, [each.tobytes() for each in sample.outputs])


def test_bad_arguments_and_a_failing_driver_are_reported(tmp_path):
    generate(saved(two_by_two, tmp_path))
    with Target(tmp_path) as target:
        assert target.step(skip=99) == target.macros["ERROR_ARGUMENT"]
        assert target.init(offset=4) == target.macros["ERROR_ARGUMENT"]
        assert [target.offset_of("INPUT", index) >= 0 for index in (-1, 1, 2)] == [0, 1, 0]
        target.npu = lambda payload, regions: -1
        assert target.self_test() == target.macros["ERROR_DRIVER"]


def test_two_models_link_together_and_share_an_arena(tmp_path):
    generate(saved(sample_models.recurrent, tmp_path), stem="wake-word")
    generate(saved(sample_models.classifier, tmp_path), stem="vision")
    (tmp_path / "both.c").write_text("""
        #include "link.h"
        #include "vision.h"
        #include "wake-word.h"
        _Static_assert(WAKE_WORD_ARENA_BYTES < VISION_ARENA_BYTES, "the larger sizes the arena");
        static _Alignas(16) uint8_t arena[WAKE_WORD_KEPT_BYTES + VISION_ARENA_BYTES];
        int main(void) {
            struct ethosu_driver npu = { NULL, 0 };
            int status = wake_word_self_test(&npu, arena);
            status |= vision_self_test(&npu, arena + WAKE_WORD_KEPT_BYTES);
            put_word(RESULT);
            put_word(status);
        }
    """)
    with Board(build(tmp_path, *tmp_path.glob("*.c"))) as board:
        assert (board.result(), board.calls) == (0, 2)


def test_it_is_cpp_too_has_no_global_state_and_needs_only_the_driver(tmp_path):
    generate(saved(sample_models.recurrent, tmp_path))
    flags = ["-std=c++11", *WARNINGS, "-I", SOURCES, "-c", "net.c"]
    tool("g++", "-x", "c++", *flags, "-fno-stack-protector", "-fno-pic", folder=tmp_path)
    symbols = [line.split()[-2:] for line in tool("nm", tmp_path / "net.o").splitlines()]
    assert {kind for kind, _ in symbols} <= set("TtUr")
    needed = {name for kind, name in symbols if kind == "U"}
    assert needed <= {"ethosu_invoke_v3", "memcpy", "memset"}
    public = {name for kind, name in symbols if kind == "T"}
    assert public == {"net_init", "net_input", "net_output", "net_run", "net_step", "net_self_test"}


def test_the_header_describes_tensors_and_their_names_stay_text(tmp_path):
    name = 'a"); */ #error ??/\n\\ // é\\'
    path = saved(two_by_two, tmp_path, name)
    path = Path(shutil.move(path, tmp_path / 'odd"??).tflite'))
    generate(path)
    (tmp_path / "show.c").write_text("""
        #include <stdio.h>
        #include "net.h"
        int main(void) {
            const int shape[NET_INPUT1_RANK] = NET_INPUT1_SHAPE;
            printf("%s|%s|%d|%d|%g|%d", NET_MODEL, NET_INPUT0_NAME, shape[3],
                   (int)sizeof(NET_INPUT1_TYPE), (double)NET_INPUT1_SCALE, NET_INPUT1_ZERO_POINT);
        }
    """)
    shown = tool(build(tmp_path, tmp_path / "show.c"))
    assert shown == f"{path.name}|{name}|8|1|0.5|-3"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["-o", "ethosu.c"], "is the driver's"),
        (["-o", 'a"b.c'], "cannot include"),
        (["-o", "mine.c"], "Cascader did not generate it"),
        (["-o", "net.c", "--self-test", "net.h"], "also another output"),
        (["--format", "c", "-o", "-"], "-o names a .c file"),
        (["--format", "tflite", "-o", "net.c"], "-o names a .tflite file"),
        (["-o", "net.c", "--separate-io-regions"], "Leave it out"),
        (["--self-test", "model.json"], "--self-test names a .c"),
    ],
)
def test_refusals_write_nothing(tmp_path, monkeypatch, flags, complaint):
    monkeypatch.chdir(tmp_path)
    path = saved(two_by_two, tmp_path)
    Path("mine.h").write_text("int mine;")
    assert complaint in words(run("compile", path, *flags, status=1).output)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["mine.h", "model.tflite"]


def test_the_source_is_verified_and_inspected_as_it_stands(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = saved(sample_models.classifier, tmp_path)
    run("compile", path, "--format", "c")
    source, cycles = Path("model_npu.c"), macros_of("model_npu.h")["NPU_ESTIMATED_CYCLES"]
    text = source.read_text()
    source.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert "bit-exact" in run("verify", path, source).output
    assert f"{cycles:,}" in run("inspect", source).output
    moved = re.sub(r"(\d+)(, /\* int8 \[1 10\])", lambda m: f"{int(m[1]) + 16}{m[2]}", text)
    source.write_text(moved)
    assert "'output 0'" in run("verify", path, source, status=1).output
    source.write_text(text[: len(text) // 2])
    assert "truncated" in run("verify", path, source, status=1).output


def test_the_examples_in_the_docs_compile(tmp_path):
    path = saved(two_by_two, tmp_path)
    generate(path)
    generate(path, "--stream-input", stem="camera")
    page = (Path(__file__).parents[2] / "docs" / "firmware.md").read_text(encoding="utf-8")
    examples = re.findall(r'(?s)```c title="(.+?)"\n(.*?)```', page)
    assert len(examples) == 3
    for name, source in examples:
        (tmp_path / name).write_text(source)
        tool("gcc", "-std=c11", *WARNINGS, "-I", SOURCES, "-fsyntax-only", tmp_path / name)
