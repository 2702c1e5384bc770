"""Limits on SRAM, flash and latency, and the comparison with a baseline."""

import json
import re
from types import SimpleNamespace

import pytest

from cascader import LimitError
from cascader.commands.choosing import choose_within
from cascader.commands.planning import Planner
from cascader.device.config import as_device
from cascader.judgement import judge
from cascader.limits import Limits
from tests.support.commands import plan_of, run, words
from tests.support.tflite_models import ModelBuilder

U55 = as_device("ethos-u55-256")  # 500 MHz
USAGE = SimpleNamespace(
    sram_bytes=1000,
    total_sram_bytes=1050,
    flash_bytes=1900,
    stored_bytes=2000,
    latency_cycles=500_000,
    path_cycles=None,
    cpu_cycles=100_000,
    untimed_operators=(),
)
SUBJECT = SimpleNamespace(device=U55, summary=USAGE, obstacles=(), warnings=())


@pytest.fixture(scope="module")
def planner(chain):
    return Planner(chain, U55)


def test_a_limit_that_is_exactly_met_is_met():
    limits = Limits(sram_bytes=1100, reserve_bytes=100, flash_bytes=2000, latency_seconds=0.001)
    assert judge(SUBJECT, limits).fits


@pytest.mark.parametrize(
    ("limits", "flag"),
    [
        (Limits(sram_bytes=1099, reserve_bytes=100), "--sram"),
        (Limits(sram_bytes=1049), "--sram"),
        (Limits(flash_bytes=1999), "--max-flash"),
        (Limits(latency_seconds=0.0009), "--max-latency"),  # the NPU alone takes 0.8 ms
    ],
)
def test_the_limit_that_is_missed_is_named(limits, flag):
    (miss,) = judge(SUBJECT, limits).sentences
    assert miss.startswith(flag)


def test_the_reserve_takes_nothing_from_dedicated_sram():
    assert Limits(reserve_bytes=100).reserved_sram_bytes(as_device("ethos-u65-256")) == 0


def test_too_small_a_budget_names_the_least_and_the_tensors_at_the_peak(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.conv(model.input((1, 64, 64, 16), name="camera"), 16), 16)
    path, plan_file = model.save(tmp_path / "model.tflite", x), tmp_path / "plan.json"
    message = run("plan", path, "--sram", "32KiB", "--json", plan_file, status=3).stderr
    assert re.search("65,536 .*camera", message)
    assert not plan_file.exists()
    least = int(re.search(r"--sram (\d+)", message)[1])
    assert plan_of(path, "--sram", least)["summary"]["total_sram_bytes"] == least >= 64 * 64 * 16
    run("plan", path, "--arena-cache-size", least - 1, status=3)


def test_the_reserve_comes_out_of_the_budget(chain, planner):
    least = planner.frontier[0].sram_bytes
    plan = plan_of(chain, "--sram", least + 4096, "--reserve", "4K")
    assert plan["summary"]["sram_bytes"] == least
    refusal = run("plan", chain, "--sram", least + 4095, "--reserve", "4K", status=3)
    assert f"--sram {least + 4096}." in refusal.stderr


def test_a_reserve_beyond_the_budget_is_refused(planner):
    with pytest.raises(LimitError, match="reserved"):
        choose_within(planner, Limits(sram_bytes=10, reserve_bytes=1 << 20))


@pytest.mark.parametrize("goal", ["size", "performance"])
def test_the_choice_is_as_good_as_any_point_that_meets_every_limit(planner, goal):
    plans = (planner.for_flash_limit(planner.plan_at(point), 0) for point in planner.frontier)
    points = [plan.summary for plan in plans]
    assert len(points) >= 3
    cost = {"size": lambda p: p.sram_bytes, "performance": lambda p: p.cycles}[goal]
    for most_flash in (point.stored_bytes for point in points[::2]):
        for most_cycles in (point.cycles for point in points):
            limits = Limits(flash_bytes=most_flash, latency_seconds=most_cycles / 500e6)
            allowed = [
                p for p in points if p.stored_bytes <= most_flash and p.cycles <= most_cycles
            ]
            if allowed:
                chosen = choose_within(planner, limits, goal).summary
                assert chosen.stored_bytes <= most_flash and chosen.cycles <= most_cycles
                assert cost(chosen) <= min(map(cost, allowed))
    with pytest.raises(LimitError):
        choose_within(planner, Limits(latency_seconds=(points[-1].cycles - 1) / 500e6), goal)


def test_a_refusal_names_the_sram_that_would_meet_the_latency(chain, planner):
    smallest, fastest = planner.frontier[0], planner.frontier[-1]
    latency = f"{(fastest.cycles + 0.5) / 500}us"
    flags = ("--sram", smallest.total_sram_bytes, "--max-latency", latency)
    message = run("plan", chain, *flags, status=3).stderr
    assert "--max-latency is missed" in message
    assert f"--sram {fastest.total_sram_bytes} " in message


def test_a_baseline_shows_what_changed(chain, tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    run("plan", chain, "--json", old)
    assert "no change" in run("plan", chain, "--baseline", old).stdout
    flags = ("--device", "ethos-u55-32", "--ignore-ops", "CONV_2D", "--json", new)
    report = words(run("plan", chain, "--baseline", old, *flags).stdout)
    before, after = (json.loads(path.read_text())["summary"]["sram_bytes"] for path in (old, new))
    assert f"SRAM bytes {before:,} {after:,} {after - before:+,}" in report
    assert "device was ethos-u55-256, and is ethos-u55-32" in report
    assert report.count("npu to cpu") == 3


def test_a_baseline_that_is_no_plan_is_refused(chain, tmp_path):
    (old := tmp_path / "old.json").write_text("{}")
    assert "old.json" in run("plan", chain, "--baseline", old, status=1).stderr
