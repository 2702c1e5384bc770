"""What `plan` and `compile` say of each memory, and what they tell the author of the firmware."""

import json
import re
from pathlib import Path

import pytest

import cascader
from cascader.commands.planning import Planner
from cascader.options import ReadOptions
from tests.support import flow_models, mixed_models
from tests.support.commands import plan_of, run, words
from tests.support.in_micro import micro
from tests.support.tflite_models import ModelBuilder


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(make):
    model, outputs = make()
    return model.save(Path("model.tflite"), *outputs)


def compiled(*arguments, status=0):
    return run("compile", *arguments, "--no-verify", "-o", "out.tflite", status=status, columns=200)


def figures(report):
    return {
        label: int(count.replace(",", ""))
        for label, count in re.findall(r"^  (\w+) +([\d,]+) bytes", report, re.MULTILINE)
    }


def weights_on_both_sides():
    """The CPU's 36,864 bytes of weights come first."""
    model = ModelBuilder()
    return model, [model.depthwise(model.conv(model.input((1, 24, 24, 64)), 64))]


def test_the_cpus_constants_are_stored_once_and_the_limit_holds_for_the_file():
    flags = saved(weights_on_both_sides), "--ignore-ops", "CONV_2D", "--optimise", "size"
    report = compiled(*flags).stdout
    size = Path("out.tflite").stat().st_size
    assert figures(report)["Flash"] == size < 1.2 * 36_864
    assert " 0 to spare" in compiled(*flags, "--max-flash", size).stdout
    Path("out.tflite").unlink()
    run("plan", *flags, "--exact-only", "--json", "plan.json")
    refusal = compiled(flags[0], "--plan", "plan.json", "--max-flash", size - 1, status=3).stderr
    assert f"takes {size:,} bytes" in refusal
    assert not Path("out.tflite").exists()


def test_another_plan_is_taken_when_only_the_file_is_too_large():
    def deep():
        model = ModelBuilder()
        x = model.input((1, 32, 32, 3))
        return model, [model.conv(model.conv(model.conv(x, 32), 32), 4)]

    flags = saved(deep), "--optimise", "size"
    compiled(*flags)
    limit = Path("out.tflite").stat().st_size - 1
    assert plan_of(*flags)["summary"]["flash_bytes"] <= limit
    compiled(*flags, "--max-flash", limit)
    assert Path("out.tflite").stat().st_size <= limit


def test_constants_in_sram_count_as_sram():
    flags = saved(weights_on_both_sides), "--memory-mode", "Sram_Only", "--optimise", "size"
    arena_bytes = figures(compiled(*flags).stdout)["Arena"]
    file_bytes = Path("out.tflite").stat().st_size
    report = run("plan", *flags, "--sram", arena_bytes + file_bytes, columns=200).stdout
    assert "model.tflite fits" in report
    assert figures(report) == {
        "SRAM": arena_bytes + file_bytes,
        "Arena": arena_bytes,
        "Constants": file_bytes,
    }
    refusal = run("plan", *flags, "--sram", arena_bytes + file_bytes - 1, status=3).stderr
    assert f"{file_bytes:,} for the constants" in refusal


def test_the_search_leaves_room_for_the_runtime():
    path = saved(weights_on_both_sides)
    limit = plan_of(path)["summary"]["sram_bytes"]
    compiled(path, "--sram", limit)
    assert micro().allocates(Path("out.tflite").read_bytes(), limit)


def test_with_dedicated_sram_one_figure_is_the_arena():
    model = ModelBuilder()
    wide = model.conv(model.input((1, 32, 32, 8)), 64, 1)  # which is much faster in SRAM
    path = model.save(Path("model.tflite"), model.conv(wide, 8, 1))
    report = compiled(path, "--board", "nxp-imx93", "--json", "p.json").stdout
    plan = json.loads(Path("p.json").read_text())
    summary, parts = plan["summary"], plan["runtime"]["arena"]
    assert summary["sram_bytes"] > 0
    assert parts["plan_bytes"] == summary["dram_bytes"]
    assert parts["fast_memory_bytes"] == summary["sram_bytes"]
    assert figures(report)["Arena"] == summary["arena_bytes"] == sum(parts.values())
    assert re.findall(r"arena of ([\d,]+)", report) == [f"{summary['arena_bytes']:,}"]
    assert f"ethosu_init() {summary['sram_bytes']:,} bytes" in report


def test_the_c_macro_suffices_with_separate_inputs_and_outputs():
    compiled(saved(weights_on_both_sides), "--separate-io-regions", "--c-array", "net.cc")
    macro = int(re.search(r"NET_ARENA_SIZE (\d+)", Path("net.cc").read_text())[1])
    assert micro().allocates(Path("out.tflite").read_bytes(), macro)


def test_a_latency_limit_is_not_passed_over_a_loop():
    path = saved(flow_models.open_ended)
    for command in ("plan", "compile"):
        refusal = run(command, path, "--max-latency", "1s", status=3).stderr
        assert "cannot be judged: the time of a loop" in refusal
    assert "has no known bound, so the time in all counts one round" in words(
        run("plan", path).stdout
    )
    assert "counts 3 rounds of loop" in words(run("plan", saved(mixed_models.loop)).stdout)


def test_the_checklist_has_the_operators_of_every_subgraph_and_the_variables():
    calls = "AddEthosU(), AddWhile(), AddLess(), AddAdd(), AddFullyConnected()"
    report = compiled(saved(mixed_models.loop), "--ignore-ops", "WHILE").stdout
    assert f"Register 5 operators: {calls}." in report
    report = compiled(saved(mixed_models.two_variables)).stdout
    assert "MicroResourceVariables::Create(allocator, 2)" in report
    assert {*re.findall(r"Add(\w+)\(\)", report)} == {
        *("EthosU", "CallOnce", "VarHandle", "ReadVariable", "AssignVariable")
    }


def test_what_cannot_work_on_the_imx93_is_refused():
    board = "--board", "nxp-imx93"
    for command in ("plan", "compile"):
        result = run(
            command, saved(mixed_models.npu_alone), *board, "--separate-io-regions", status=1
        )
        assert "only three base addresses" in result.stderr

    def obstacles(path, *flags):
        imx93 = cascader.EthosuDeviceConfig(board="nxp-imx93")
        planner = Planner(path, flags[0] if flags else imx93, ReadOptions(ignore_ops=("MEAN",)))
        return planner.choose().runtime.obstacles

    def normalised():
        model = ModelBuilder()
        x = model.conv(model.input((1, 4, 4, 8)), 8)
        return model, [model.op("L2_NORMALIZATION", [x], model.tensor(x.shape, scale=1 / 128))]

    assert not obstacles(saved(mixed_models.side_output))
    assert not obstacles(saved(normalised))  # which the delegate never claims
    claimed, forgotten = obstacles(saved(mixed_models.state_then_cpu))
    assert "may claim the CPU's MEAN" in claimed
    assert "would forget" in forgotten
    assert not obstacles(saved(mixed_models.state_then_cpu), "ethos-u65-256")


def test_a_plan_that_understates_its_arena_fails():
    path = saved(mixed_models.npu_alone)
    plan = plan_of(path)
    plan["summary"]["arena_bytes"] -= 16
    Path("plan.json").write_text(json.dumps(plan))
    assert "arena_bytes" in run("verify", path, "plan.json", status=1).stderr


def test_a_map_too_large_to_replay_is_refused_at_once():
    model = ModelBuilder()
    path = model.save(Path("huge.tflite"), model.conv(model.input((1, 4000, 4000, 1)), 1))
    for command in (("compile",), ("plan", "--verify")):
        assert "too large to verify" in words(run(*command, path, status=1).stderr)


def test_a_type_that_tflite_micro_has_no_kernel_for_does_not_fit():
    model = ModelBuilder()
    floats = model.op(
        "CAST", [model.input((1, 4, 4, 8), "uint8")], model.tensor((1, 4, 4, 8), "float32")
    )
    path = model.save(Path("model.tflite"), model.conv(model.quantize(floats), 8))
    assert "no kernel for CAST of uint8" in compiled(path, status=3).stderr
    assert not Path("out.tflite").exists()
    compiled(path, "--own-kernels", "cast")
