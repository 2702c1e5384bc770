"""Inputs and outputs that pass a few rows at a time."""

import numpy as np
import pytest
from msgspec.structs import replace

import cascader
from cascader.commands.planning import Planner
from cascader.device.description import ASSUMED_CALL_CYCLES
from cascader.options import SearchOptions
from cascader.program.steps import CpuStep
from tests.support import sample_models
from tests.support.commands import plan_of, run, words
from tests.support.firmware import check_on_target, generate, saved
from tests.support.target import Target
from tests.support.tflite_models import ModelBuilder

SMALLEST = ("--optimise", "size")
BOTH = ("--stream-input", "--stream-output")


def one_filter():
    model = ModelBuilder()
    return model, [model.conv(model.input((1, 12, 16, 16)), 16)]


def enlarger():
    """A camera's image with a halo, a table that each call loses, and a small second output."""
    model = ModelBuilder()
    gain = model.input((1, 1, 1, 16))
    x = model.conv(model.input((1, 21, 18, 3), name="image"), 16, stride=2)
    x = model.unary("TANH", model.binary("MUL", model.depthwise(x), gain))
    return model, [model.unary("ABS", gain), model.conv(model.resize(x, (22, 18)), 5)]


def smallest(path, **options):
    return cascader.plan(path, "ethos-u55-128", optimise="size", **options)


def test_a_filter_needs_its_window_and_one_row_of_output(tmp_path):
    path = saved(one_filter, tmp_path)
    plan = smallest(path, stream_input=True, stream_output=True)
    assert plan.summary.sram_bytes == plan.summary.arena_bytes - 16 == (3 + 1) * 16 * 16
    assert plan.summary.io_bytes == 0
    assert cascader.verify(path, plan).bit_exact
    generate(path, *BOTH, *SMALLEST)
    macros = check_on_target(path)
    assert (macros["ARENA_BYTES"], macros["DRIVER_CALLS"]) == (1024 + 16, 12)
    assert (macros["INPUT_MOST_ROWS"], macros["OUTPUT_MOST_ROWS"]) == (2, 1)


@pytest.mark.parametrize(
    "flags",
    [
        ("--stream-input", *SMALLEST),
        ("--stream-output", *SMALLEST),
        (*BOTH, "--sram", "4000", "--buffer-mode", "rolling"),
        (*BOTH, "-d", "ethos-u85-256", "--resident-weights", "--sram", "6000"),
    ],
)
def test_rows_come_from_the_top_each_once_and_give_the_model(tmp_path, flags):
    path = saved(enlarger, tmp_path)
    generate(path, *flags)
    macros = check_on_target(path)
    assert macros.get("STREAMED_INPUT") == (1 if "--stream-input" in flags else None)
    assert macros.get("STREAMED_OUTPUT") == (1 if "--stream-output" in flags else None)


def test_more_sram_buys_fewer_calls(tmp_path):
    search = SearchOptions(stream_input=True, stream_output=True)
    planner = Planner(saved(one_filter, tmp_path), "ethos-u55-128", search=search)
    plans = [planner.choose(point.sram_bytes) for point in planner.frontier]
    calls = [plan.summary.driver_calls for plan in plans]
    assert calls == sorted(calls, reverse=True) and (calls[0], calls[-1]) == (12, 1)
    assert all(p.summary.cpu_cycles >= p.summary.driver_calls * ASSUMED_CALL_CYCLES for p in plans)


def test_a_callback_can_end_the_run(tmp_path):
    generate(saved(one_filter, tmp_path), "--stream-input", *SMALLEST)
    with Target(tmp_path) as target:
        assert target.offset_of("INPUT", 0) == -1
        status, _ = target.run([np.zeros((1, 12, 16, 16), np.int8)], callback_status=7)
        assert (status, target.calls) == (7, 0)
        for given, returned in ((1, target.macros["ERROR_CALLBACK"]), (-9, -9)):
            assert target.run([np.zeros((1, 12, 16, 16), np.int8)], given, True)[0] == returned


@pytest.mark.parametrize(
    ("sample", "flags", "reason"),
    [
        (one_filter, ("-d", "ethos-u65-256", "--memory-mode", "Dedicated_Sram"), "lies in DRAM"),
        (sample_models.recurrent, (), "not one map of several rows"),
    ],
)
def test_what_cannot_be_cut_passes_whole_with_a_warning(tmp_path, sample, flags, reason):
    path = saved(sample, tmp_path)
    assert reason in words(generate(path, *BOTH, *flags))
    assert check_on_target(path)["DRIVER_CALLS"] == 1


def test_the_checker_refuses_rows_out_of_order(tmp_path):
    path = saved(one_filter, tmp_path)
    plan = smallest(path, stream_output=True)
    last = max(n for n, step in enumerate(plan.steps) if isinstance(step, CpuStep))
    with pytest.raises(cascader.VerificationError, match="next whole rows"):
        cascader.verify(path, replace(plan, steps=(*plan.steps, plan.steps[last])))


def test_a_stored_plan_compiles_to_c_and_to_nothing_else(tmp_path):
    path, stored = saved(one_filter, tmp_path), tmp_path / "plan.json"
    report = words(run("plan", path, *BOTH, *SMALLEST, "--exact-only", "--json", stored).output)
    assert "12 calls of the driver" in report and f"{ASSUMED_CALL_CYCLES:,} cycles" in report
    assert "Verified" in run("verify", path, stored).output
    assert "Verified" in generate(path, "--plan", stored)
    for flags in (("--plan", stored), BOTH):
        said = run("compile", path, *flags, "-o", tmp_path / "npu.tflite", status=1).output
        assert "--stream-input and --stream-output" in words(said) and "-o net.c" in words(said)
    assert not (tmp_path / "npu.tflite").exists()


def test_the_advice_gives_what_streaming_gains(tmp_path):
    path = saved(sample_models.classifier, tmp_path, "int8", 64)
    streamed = plan_of(path, "--stream-input", *SMALLEST)["summary"]["sram_bytes"]
    said = words(run("plan", path, *SMALLEST).output)
    assert f"with --stream-input the smallest plan takes {streamed / 1024:.1f} KiB" in said
