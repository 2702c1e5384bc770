"""The examination of a board: its set-up, its combinations, and the fit."""

import json
import random

import pytest
from msgspec.structs import replace

import cascader
from cascader.backends.proven import combinations_by_step, combinations_of, proven_set
from cascader.board.coverage import proven_on
from cascader.checker.bare import run_steps
from cascader.device.config import EthosuDeviceConfig, as_device
from cascader.errors import VerificationError
from cascader.program.steps import DmaStep, NpuStep
from cascader.program.timeline import time_program
from tests.support.commands import run, words
from tests.support.stand_in import Hang, StandIn, built, hidden
from tests.support.tflite_models import ModelBuilder

SET_UP_ONLY = 1 << 20  # as the first trial
RING = "depthwise ifm of 8 bits in NHCWB16, tiled in height, padded"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    builder = ModelBuilder()
    x = builder.conv(builder.depthwise(builder.conv(builder.input((1, 32, 16, 3)), 32)), 8, 1)
    return builder.save(tmp_path_factory.mktemp("model") / "model.tflite", builder.conv(x, 16))


@pytest.mark.parametrize("choice", [{"board": "himax-we2"}, {"name": "ethos-u85-2048"}])
def test_it_has_every_proven_combination_and_no_other_in_256_kib(choice):
    config = EthosuDeviceConfig(**choice)
    probe, own = cascader.probe(device=config), config.device.npu
    programs = (each.exercise.program for each in probe.examination.specimens.values())
    used = {combination for each in programs for _, combination in combinations_by_step(own, each)}
    assert used == set(proven_on(own)) <= proven_set(own)
    assert own.family == "u85" or used == proven_set(own)
    assert probe.flash_bytes <= 256 * 1024


def test_unproven_combinations_are_tried_when_asked_within_a_small_sram():
    with pytest.warns(match="no program"):
        probe = cascader.probe(board="himax-we2", sram="16K", max_flash="96K", allow_unproven=True)
    tried = {each for own in probe.examination.specimens.values() for each in own.combinations}
    assert "conv ifm of 8 bits in NHWC, tiled in height" in tried
    assert probe.arena_bytes <= 16 * 1024 and probe.flash_bytes <= 96 * 1024


def misreading(region, is_refused=False):
    def npu(own, steps, regions):
        if any(isinstance(step, DmaStep) and step.source.buffer == region for step in steps):
            if is_refused:
                raise VerificationError("bus error")
            regions = [each * 0 if n == region else each for n, each in enumerate(regions)]
        run_steps(own, steps, regions)

    return {"npu": npu}


def raising(error):
    def npu(*_):
        raise error

    return {"npu": npu}


SET_UP_FAULTS = [
    ("himax-we2", {"device": as_device("ethos-u55-128")}, "identity", "--device ethos-u55-128"),
    ("himax-we2", raising(VerificationError()), "commands", "NPU_QCONFIG"),
    ("himax-we2", raising(Hang()), "commands", "interrupt"),
    ("himax-we2", {"moved": {0: 0}}, "ports", "NPU_REGIONCFG_0=3"),
    ("himax-we2", {"moved": {"commands": 0}}, "ports", "NPU_QCONFIG=2"),
    ("himax-we2", {"cleans": False}, "cache", "not cleaned"),
    ("himax-we2", {"invalidates": False}, "cache", "not invalidated"),
    ("himax-we2", {"cleans": False, "invalidates": False}, "cache", "PROBE_CACHE_CLEAN"),
    ("himax-we2", misreading(0), "constants", "PROBE_CONSTANTS_ATTRIBUTE"),
    ("himax-we2", misreading(0, is_refused=True), "constants", "PROBE_CONSTANTS_ATTRIBUTE"),
    ("himax-we2", misreading(1, is_refused=True), "arena", "cannot reach the arena"),
    ("nxp-imx93", {"moved": {1: 0}}, "ports", "NPU_REGIONCFG_1=2"),
    ("nxp-imx93", {"moved": {2: 1}}, "ports", "NPU_REGIONCFG_2=1"),
    ("nxp-imx93", {"fast_bytes": 0}, "fast_memory", "has no fast memory"),
    ("nxp-imx93", {"fast_bytes": 1 << 16}, "fast_memory", "smaller than 393,216 bytes"),
    ("nxp-imx93", misreading(2), "fast_memory", "same bytes in the fast memory"),
]


@pytest.mark.parametrize(("board", "faults", "kind", "remedy"), SET_UP_FAULTS)
def test_each_fault_of_the_set_up_has_its_own_message(examined, board, faults, kind, remedy):
    log = examined(board).log(first_trial=SET_UP_ONLY, **faults)
    [problem] = json.loads(run("profile", log, "--json", "-", status=1).stdout)["problems"]
    assert problem["kind"] == kind and remedy in problem["message"]
    assert remedy in run("calibrate", log, "-o", log.with_name("never.toml"), status=1).output
    assert not log.with_name("never.toml").exists()


def without_specimens(examined, board, **faults):
    """A log that ends after the timed programs, whose results nothing looks at."""
    own = examined(board)
    stand_in, timed = StandIn(faults.pop("device"), **faults), own.examination.timed[0][1][0]

    def npu(*call):
        if stand_in.trial < timed:
            run_steps(*call)
        elif stand_in.trial in own.examination.specimens:
            raise Hang

    stand_in.npu = npu
    text = stand_in.log(own.probe)
    (own.folder / "timed.log").write_text(text[: text.rindex("cascader")])
    return own.folder / "timed.log"


@pytest.mark.filterwarnings("ignore:The log is incomplete")
def test_hidden_figures_are_recovered(examined, model):
    board = "nxp-imx93"  # which writes to both of its memories
    vendor = examined(board).device
    truth = hidden(vendor, random.Random(board))
    log = without_specimens(examined, board, device=truth, noise=0.02)
    found = cascader.calibrate(log, output=log.with_name("mine.toml"))
    mine = EthosuDeviceConfig(board=log.with_name("mine.toml")).device
    assert mine.margin == found.error_after and found.error_after.mean_error < 0.03
    assert found.error_before.mean_error > 0.1
    assert mine.call_cycles == pytest.approx(truth.call_cycles, rel=0.05)
    for goal in ("size", "performance"):
        plan = cascader.plan(model, mine, optimise=goal)
        assert plan.summary.cycles == pytest.approx(time_program(plan.program, truth).cycles, 0.03)


def test_figures_that_agree_or_cannot_be_told_are_left_alone(examined, model):
    vendor = examined("himax-we2").device
    # This flash is so slow that no number of outstanding reads would matter.
    truth = replace(vendor, constant_bus=replace(vendor.constant_bus, max_reads=8))
    log, file = (
        without_specimens(examined, "himax-we2", device=truth, noise=0.02),
        model.with_name("b.toml"),
    )
    said = run("calibrate", log, "--board", "himax-we2", "-o", file).output
    assert "OffChipFlash reads outstanding 2 2 undetermined" in words(said)
    assert "OffChipFlash bytes a cycle 0.125 0.125 confirmed" in words(said)
    mine = EthosuDeviceConfig(board=file).device
    assert (mine.sram_bus, mine.constant_bus) == (vendor.sram_bus, vendor.constant_bus)
    margin = f"the error is {mine.margin.mean_error:.1%} on average"
    assert margin in words(run("plan", model, "--board", file).output)

    assert "another device" in run("calibrate", log, "--board", "renesas-ra8p1", status=1).output
    file.write_text("name = 'written by hand'")
    assert "did not generate it" in run("calibrate", log, "-o", file, status=1).output


def failing_on(combination, fault):
    def npu(own, steps, regions):
        kernels = (step for step in steps if isinstance(step, NpuStep))
        if not any(combination in combinations_of(own, step) for step in kernels):
            run_steps(own, steps, regions)
        elif fault:
            raise fault

    return npu


def test_a_combination_that_was_wrong_is_never_used(examined, model, tmp_path):
    def uses_it(**options):
        plan = cascader.plan(model, optimise="size", **options)
        return RING in {each for _, each in combinations_by_step(plan.device.npu, plan.program)}

    log = examined("himax-we2").log(npu=failing_on(RING, None))
    assert RING in words(run("calibrate", log, "-o", tmp_path / "mine.toml").output)
    assert EthosuDeviceConfig(board=tmp_path / "mine.toml").device.npu.wrong_combinations == (RING,)
    assert uses_it(board="himax-we2")
    assert not uses_it(board=tmp_path / "mine.toml")
    with pytest.raises(cascader.InputError, match="gave a wrong result on this board"):
        uses_it(board=tmp_path / "mine.toml", allow_unproven=True, buffer_mode="rolling")


@pytest.mark.parametrize(
    "combination",
    [
        "early start on the result before",
        "conv of 8 bits in micro-blocks of 2x2x8 on 256 MACs",
        "conv of 8 bits, part kernel, sparse",
        "depthwise window, padded",
    ],
)
def test_plans_find_a_way_around_what_was_wrong(tmp_path, combination):
    def used(device):
        plan = cascader.plan(model, device)
        return {each for _, each in combinations_by_step(device.npu, plan.program)}

    builder, device = ModelBuilder(), as_device("ethos-u85-256")
    x = builder.depthwise(builder.conv(builder.input((1, 18, 18, 3)), 32))
    x = builder.reshape(builder.max_pool(x, 9, 9), (1, 128))
    model = builder.save(tmp_path / "model.tflite", builder.dense(builder.dense(x, 96), 64))
    avoiding = replace(device, npu=replace(device.npu, wrong_combinations=(combination,)))
    assert combination in used(device) - used(avoiding)


def test_a_user_goes_on_after_a_hang(examined):
    own, combination = examined("himax-we2"), "clz of 32 bits"
    trials = [
        n for n, each in own.examination.specimens.items() if combination in each.combinations
    ]
    logs = []
    for first, hanging in zip([0, *(n + 1 for n in trials)], [*trials, None], strict=True):
        logs.append(own.log(f"{first}.log", first, npu=failing_on(combination, Hang())))
        said = words(run("profile", *logs, status=1).output)
        assert f"-DPROBE_FIRST_TRIAL={hanging + 1}," in said if hanging else "-DPROBE" not in said
    found = cascader.profile(logs)
    assert set(found.wrong_combinations) == {combination, "clz from int32 to int32"}
    assert not found.untried_combinations


def test_a_model_s_log_calibrates_too(tmp_path):
    builder, vendor = ModelBuilder(), as_device("ethos-u55-128")
    x = builder.input((1, 16, 16, 3))
    for index, depth in enumerate((8, 16, 24, 8, 32, 16, 48, 24, 64)):
        x = builder.depthwise(builder.conv(x, depth, 1), 3, 1 + (index % 3 == 2))
    model = builder.save(tmp_path / "model.tflite", x)
    plan = cascader.probe(model, vendor, tmp_path / "probe.c", verify=False).plan
    truth, log = hidden(vendor, random.Random(0)), tmp_path / "serial.log"
    log.write_text(StandIn(truth, 0.02).log(built(tmp_path / "probe.c")))
    with pytest.raises(cascader.InputError, match="Add --plan"):
        cascader.calibrate(log, "ethos-u55-128")
    found = cascader.calibrate(log, "ethos-u55-128", plan=plan)
    true = time_program(plan.program, truth).cycles
    assert time_program(plan.program, found.device).cycles == pytest.approx(true, rel=0.03)
