"""Every way in judges a model alike, on all that its firmware must provide."""

import json
import random
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import cascader
from cascader.cli import main
from cascader.commands.delegating.contest import Delegator
from cascader.commands.delegating.settings import DelegateOptions
from cascader.commands.planning import Planner
from cascader.device.config import EthosuDeviceConfig
from cascader.limits import Limits
from cascader.options import ReadOptions
from cascader.program.plan_io import encode_plan
from cascader.report.html import render_html
from cascader.report.request import Request
from tests.support.commands import plan_of, run, words
from tests.support.tflite_models import ModelBuilder
from tests.support.tosa_cases import CASES, sample_of

SYSTEMS = [
    {"device": "ethos-u55-128", "memory_mode": "Shared_Sram"},
    {"device": "ethos-u55-64", "memory_mode": "Sram_Only"},
    {"device": "ethos-u85-256", "memory_mode": "Sram_Only"},
]


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def small_model(seed, channels=None, side=12):
    chance, model = random.Random(seed), ModelBuilder(seed=seed)
    x = model.input((1, side, side, 3))
    for count in channels or (chance.choice([16, 24, 32]), chance.choice([4, 8])):
        x = model.conv(x, count)
    return model.save(Path("model.tflite"), x)


def flags(keywords):
    return [f"--{key.replace('_', '-')}={value}" for key, value in keywords.items()]


def passes(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments)], catch_exceptions=False)
    assert result.exit_code in (0, 3), result.output
    return result.exit_code == 0


def returns(function, *arguments, **keywords):
    try:
        function(*arguments, **keywords)
    except cascader.LimitError:
        return False
    return True


def searching_ways(model, given):
    rows = json.loads(run("sweep", model, *flags(given), "--json", "-").stdout)
    return {
        "plan": passes("plan", model, *flags(given), "--json", "-"),
        "compile": passes("compile", model, *flags(given), "--no-verify", "-o", "other.tflite"),
        "sweep": rows[0]["status"] == "ok",
        "cascader.plan": returns(cascader.plan, model, **given),
        "cascader.compile": returns(cascader.compile, model, verify=False, **given),
    }


def ways_for_the_stored_plan(model, given):
    stored = "--plan", "plan.json", "--no-verify", "-o", "other.tflite"
    return {
        "compile --plan": passes("compile", model, *flags(given), *stored),
        "inspect": passes("inspect", "out.tflite", *flags(given)),
        "plan=": returns(cascader.compile, model, plan="plan.json", verify=False, **given),
        "cascader.inspect": returns(cascader.inspect, "out.tflite", **given),
    }


def tones_on_the_page(planner, limits):
    page = render_html(planner, planner.choose(), Request(limits=limits))
    data = json.loads(re.search(r'<script id="data".*?>(.*?)</script>', page, re.S)[1])
    return [plan["tone"] for plan in data["plans"]]


@pytest.mark.parametrize("seed", range(4))
def test_every_way_in_gives_the_verdict_that_the_files_bear_out(seed):
    model, system = small_model(seed), SYSTEMS[seed % len(SYSTEMS)]
    files = {"output": "out.tflite", "json": "plan.json", "c_array": "m.c"}
    cascader.compile(model, optimise="size", verify=False, **system, **files)
    file_bytes = Path("out.tflite").stat().st_size
    arena_bytes = int(re.search(r"M_ARENA_SIZE (\d+)", Path("m.c").read_text())[1])
    sram_bytes = arena_bytes + file_bytes * (system["memory_mode"] == "Sram_Only")
    device = EthosuDeviceConfig(system["device"], memory_mode=system["memory_mode"])
    planner = Planner(model, device)
    for short in (0, 1):
        given = {**system, "sram": sram_bytes - short}
        found = searching_ways(model, given) | ways_for_the_stored_plan(model, given)
        found["page"] = "fits" in tones_on_the_page(planner, Limits(sram_bytes=given["sram"]))
        assert found == dict.fromkeys(found, not short)
        found = ways_for_the_stored_plan(model, {**system, "max_flash": file_bytes - short})
        assert found == dict.fromkeys(found, not short)


@pytest.mark.parametrize("seed", range(4, 10))
def test_the_ways_that_search_agree_under_any_limits(seed):
    model, system, chance = small_model(seed), SYSTEMS[seed % len(SYSTEMS)], random.Random(seed)
    point = chance.choice(cascader.plan(model, **system).frontier)
    limits = {
        "sram": point.total_sram_bytes + chance.randrange(-64, 2048),
        "max_flash": point.flash_bytes + chance.randrange(2048),  # about what a file adds
        "max_latency": f"{point.cycles * chance.uniform(1, 3) / 1000:.0f}us",
    }
    given = system | dict(chance.sample(sorted(limits.items()), 2))
    found = searching_ways(model, given)
    assert len(set(found.values())) == 1, found
    if found["compile"]:
        assert Path("other.tflite").stat().st_size <= given.get("max_flash", 1 << 30)
        assert passes("inspect", "other.tflite", *flags(given))


@pytest.mark.parametrize("mode", ["Shared_Sram", "Sram_Only"])
def test_the_partitioner_agrees_with_the_commands(mode):
    Path("model.tosa").write_bytes(tosa := sample_of(CASES["residual in NCHW"]).data)
    system = {"device": "ethos-u55-128", "memory_mode": mode}
    spec = ["--accelerator-config=ethos-u55-128", f"--memory-mode={mode}"]
    cascader.compile("model.tosa", output="out.npz", optimise="size", verify=False, **system)
    arrays = np.load("out.npz")
    stored = sum(len(arrays[name].tobytes()) for name in ("cmd_data", "weight_data"))
    needed = int(arrays["scratch_size"]) + stored * (mode == "Sram_Only")
    for limit in (needed, needed - 1):
        found = [
            returns(Delegator(spec, DelegateOptions(sram_bytes=limit, verify=False)).compile, tosa),
            returns(cascader.plan, "model.tosa", sram=limit, **system),
            returns(cascader.inspect, "out.npz", sram=limit, **system),
        ]
        assert found == [limit == needed] * 3


@pytest.mark.parametrize("mode", ["Shared_Sram", "Sram_Only"])
def test_generated_c_is_judged_by_its_own_arena(mode):
    model, system = small_model(0), {"device": "ethos-u55-128", "memory_mode": mode}
    made = cascader.compile(model, output="net.c", optimise="size", verify=False, **system)
    needed = int(re.search(r"NET_ARENA_BYTES (\d+)", made.header)[1])
    needed += made.flash_bytes * (mode == "Sram_Only")
    for limit in (needed, needed - 1):
        given = {**system, "sram": limit}
        found = [
            returns(cascader.plan, model, format="c", **given),
            returns(cascader.compile, model, format="c", verify=False, **given),
            returns(cascader.inspect, "net.c", **given),
        ]
        assert found == [limit == needed] * 3


@pytest.mark.parametrize("mode", ["Shared_Sram", "Sram_Only"])
def test_the_total_of_a_point_asks_for_that_point_or_better(mode):
    model = small_model(0, channels=(32, 32, 4), side=24)
    frontier = cascader.plan(model, memory_mode=mode).frontier
    assert len(frontier) > 1
    for point in frontier:
        found = cascader.plan(model, memory_mode=mode, sram=point.total_sram_bytes).summary
        assert found.total_sram_bytes <= point.total_sram_bytes and found.cycles <= point.cycles


def test_where_constants_lie_in_sram_the_smallest_plan_counts_its_commands():
    model, system = small_model(0, channels=(8, 8, 8, 3)), SYSTEMS[2]
    planner = Planner(model, EthosuDeviceConfig(system["device"], memory_mode="Sram_Only"))
    files = [
        cascader.compile(model, plan=planner.plan_at(p), verify=False) for p in planner.frontier
    ]
    totals = [each.arena_bytes + len(each.data) for each in files]
    assert min(totals) < totals[0]  # the least arena takes many stripes, each with its commands
    smallest = cascader.compile(model, optimise="size", verify=False, **system)
    assert smallest.arena_bytes + len(smallest.data) <= min(totals)
    assert smallest.plan.frontier[0].total_sram_bytes == min(totals)


def test_a_stored_plan_is_held_to_the_board_that_it_is_compiled_for():
    model = small_model(0, channels=(16, 16), side=200)
    system = "-d ethos-u65-256 --system-config Ethos_U65_High_End --memory-mode Dedicated_Sram"
    stored = "--plan", "p.json", "--board", "nxp-imx93", "--no-verify"
    run("plan", model, *system.split(), "--no-cascade", "--json", "p.json")
    assert json.loads(Path("p.json").read_text())["summary"]["sram_bytes"] > 384 * 1024
    assert "393,216" in run("compile", model, *stored, status=3).stderr
    assert "393,216" in run("compile", model, *stored, "--sram", "8M", status=3).stderr
    run("plan", model, *system.split(), "--sram", "8K", "--separate-io-regions", "--json", "p.json")
    assert "three base addresses" in run("compile", model, *stored, status=1).stderr


def test_a_stored_plan_may_be_given_the_firmwares_own_kernels():
    model = ModelBuilder()
    x = model.conv(model.input((1, 8, 8, 3)), 8)
    path = model.save(Path("model.tflite"), model.op("SIGN", [x], model.tensor(x.shape)))
    Path("p.json").write_bytes(encode_plan(Planner(path, "ethos-u55-128").choose()))
    stored = "compile", path, "--plan", "p.json", "--no-verify"
    assert "--own-kernels SIGN" in run(*stored, status=3).stderr
    run(*stored, "--own-kernels", "SIGN")
    run("inspect", "model_npu.tflite", status=3)
    run("inspect", "model_npu.tflite", "--own-kernels", "SIGN")


def test_a_stored_plan_that_its_runtime_cannot_run_is_planned_again():
    model = ModelBuilder()
    x = model.reshape(model.conv(model.input((1, 4, 4, 3)), 8), (16, 8))
    path = model.save(Path("model.tflite"), model.softmax(x))
    imx93, read = EthosuDeviceConfig(board="nxp-imx93"), ReadOptions(ignore_ops=("SOFTMAX",))
    Path("p.json").write_bytes(encode_plan(Planner(path, imx93, read).choose()))
    assert "planned again" in run("compile", path, "--plan", "p.json").stderr
    assert cascader.inspect("model_npu.tflite", board="nxp-imx93").cpu_operators == ()


def test_the_warnings_of_a_configuration_reach_python():
    model = small_model(0)
    Path("mine.ini").write_text(
        "[System_Config.Mine]\ninherit=System_Config.Ethos_U55_High_End_Embedded\ncore_clok=1e8\n"
    )
    config = {"config": ["Arm/vela.ini", "mine.ini"], "system_config": "Mine"}
    cascader.compile(model, output="out.tflite", verify=False)
    device = EthosuDeviceConfig("ethos-u55-256", **config)
    for way in (
        lambda: cascader.plan(model, **config),
        lambda: cascader.compile(model, verify=False, **config),
        lambda: cascader.inspect("out.tflite", **config),
        lambda: cascader.sweep(model, device),
    ):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            way()
        assert any("core_clok" in str(each.message) for each in caught)


def test_a_sweep_has_a_row_for_each_board():
    boards = "--board", "himax-we2", "--board", "nuvoton-m55m1"
    rows = json.loads(run("sweep", small_model(0), *boards, "--json", "-").stdout)
    expected = [("himax-we2", "ethos-u55-64"), ("nuvoton-m55m1", "ethos-u55-256")]
    assert [(row["board"], row["device"]) for row in rows] == expected


@pytest.mark.parametrize(
    "twice", [("--board", "himax-we2", "nuvoton-m55m1"), ("--sram", "1M", "2M")]
)
def test_a_flag_that_takes_one_value_is_not_given_two(twice):
    flag, first, second = twice
    refusal = run("plan", small_model(0), flag, first, flag, second, status=2).stderr
    assert first in refusal and second in refusal
    assert plan_of("model.tflite", flag, first, flag, first)


def test_an_error_gives_its_remedy():
    model = ModelBuilder("float32")
    path = model.save(Path("float.tflite"), model.conv(model.input((1, 8, 8, 3)), 4))
    assert "Quantise it" in words(run("compile", path, status=1).stderr)
    assert "--board himax-we2" in run("plan", path, "--device", "himax-we2", status=1).stderr
    assert "--device ethos-u55-64" in run("plan", path, "--board", "ethos-u55-64", status=1).stderr
