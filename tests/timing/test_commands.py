"""`cascader compare` and `cascader inspect`, against Vela itself."""

import csv
import json
import subprocess
import sys

import pytest
from click.testing import CliRunner

from cascader.cli import main
from cascader.commands.comparing import compile_with_vela
from cascader.device.config import EthosuDeviceConfig, as_device
from tests.support import sample_models
from tests.support.tflite_models import ModelBuilder


def cascader(*arguments, status=0, columns=120):
    result = CliRunner().invoke(main, list(map(str, arguments)), env={"COLUMNS": str(columns)})
    assert result.exit_code == status, (result.output, result.exception)
    return result


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("compare")


@pytest.fixture(scope="module")
def model(folder):
    builder, outputs = sample_models.classifier()
    return builder.save(folder / "-a [model] é.tflite", *outputs)


@pytest.fixture(scope="module")
def by_hand(model, folder):
    """What a user gets from Vela with Arm's own configuration file: its summary and its model."""
    flags = (
        "--accelerator-config ethos-u55-256 --config Arm/vela.ini --optimise Size"
        " --system-config Ethos_U55_High_End_Embedded --memory-mode Shared_Sram"
    )
    command = [sys.executable, "-m", "ethosu.vela", model, *flags.split(), "--output-dir", folder]
    subprocess.run(command, check=True, capture_output=True)
    (row,) = csv.DictReader(next(folder.glob("*_summary_*.csv")).read_text("utf-8").splitlines())
    return row, next(folder.glob("*_vela.tflite"))


def test_compare_reports_what_vela_does_with_the_same_settings(model, by_hand):
    row, compiled = by_hand
    found = json.loads(cascader("compare", model, "--json", "-").stdout)
    size = found["vela"]["size"]
    assert size["cycles"] == int(row["cycles_total"])
    assert size["sram_bytes"] == float(row["sram_memory_used"]) * 1024
    inspected = json.loads(cascader("inspect", compiled, "--json", "-").stdout)
    assert size["recosted_cycles"] == inspected["summary"]["cycles"]
    assert size["sram_bytes"] == inspected["summary"]["sram_bytes"]
    assert found["vela"]["performance"]["cycles"] <= size["cycles"]
    assert (
        found["frontier"] == json.loads(cascader("plan", model, "--json", "-").stdout)["frontier"]
    )


def test_compare_shows_both_results_and_velas_mistaken_port(model):
    shown = cascader("compare", model, "--board", "himax-we2", columns=80).stdout
    assert all(text in shown for text in (model.name, "Vela Size", "Vela Performance", "16 bytes"))
    assert max(map(len, shown.splitlines())) <= 80
    rows = [line for line in shown.splitlines() if line.startswith("  Cascader ")]
    assert len(rows) == len(set(rows)) > 1


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")
@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("echo 'Error: no such operator'; exit 2", "status 2. It said:\n  Error: no such operator"),
        (
            "echo 'Traceback (most recent call last):\n File x\nKeyError: 3'; exit 1",
            ":\n  KeyError",
        ),
        ("kill -KILL $$", "crashed with signal 9"),
        ("exec sleep 30", "did not finish in 1 s"),
        ("exit 0", "without writing"),
        (None, "Cannot run Vela"),
    ],
)
def test_a_failing_vela_is_a_plain_message(model, tmp_path, script, message):
    vela = tmp_path / "vela"
    if script:
        vela.write_text(f"#!/bin/sh\n{script}\n")
        vela.chmod(0o755)
    flags = ("--vela", vela, "--timeout", 1, "--no-cascade", "--json", "-")
    result = cascader("compare", model, *flags, status=1)
    assert message in result.stderr
    assert not result.stdout


def test_compare_refuses_a_te_file_and_will_not_overwrite_its_model(model):
    assert "Vela cannot read" in cascader("compare", "net.te", status=1).stderr
    assert "Will not write" in cascader("compare", model, "--json", model, status=1).stderr


def test_inspect_adds_up_and_lists_the_slowest_first(by_hand):
    _, compiled = by_hand
    found = json.loads(cascader("inspect", compiled, "--json", "-").stdout)
    cycles = [operation["cycles"] for operation in found["operations"]]
    assert sum(cycles) == sum(found["cycles_by_bound"].values()) == found["summary"]["cycles"]
    for columns in (80, 160):
        lines = cascader("inspect", compiled, columns=columns).stdout.splitlines()
        heading = next(index for index, line in enumerate(lines) if "slowest" in line)
        assert f"{max(cycles):,}" in lines[heading + 2]
        assert max(map(len, lines)) <= columns


def test_a_small_model_pays_for_the_commands_that_velas_estimate_leaves_out(by_hand):
    """All that is in flash must cross its bus, at a byte a cycle. Half of it is commands."""
    row, compiled = by_hand
    summary = json.loads(cascader("inspect", compiled, "--json", "-").stdout)["summary"]
    constants = float(row["off_chip_flash_memory_used"]) * 1024
    assert summary["flash_bytes"] == constants + summary["command_bytes"]
    assert int(row["cycles_total"]) < summary["flash_bytes"] < summary["cycles"]


def test_inspect_gates(by_hand, tmp_path):
    row, compiled = by_hand
    report = tmp_path / "report.json"
    found = json.loads(cascader("inspect", compiled, "--json", "-").stdout)["summary"]
    sram = found["arena_bytes"]
    assert sram > round(float(row["sram_memory_used"]) * 1024)
    cascader("inspect", compiled, "--sram", sram, "--max-latency", "1s", "--max-flash", "1MiB")
    for flag, limit in (("--sram", sram - 1), ("--max-latency", "1us"), ("--max-flash", 100)):
        result = cascader("inspect", compiled, flag, limit, "--json", report, status=3)
        assert f"{flag} is missed" in result.stderr
    assert not report.exists()


@pytest.mark.parametrize(
    "flags",
    [("--device", "ethos-u55-64"), ("--board", "himax-we2"), ("--memory-mode", "Dedicated_Sram")],
)
def test_inspect_refuses_flags_that_contradict_the_file(by_hand, flags):
    assert "compiled for ethos-u55-256" in cascader("inspect", by_hand[1], *flags, status=1).stderr


def test_inspect_refuses_a_model_that_is_not_compiled(model):
    assert "not compiled" in cascader("inspect", model, status=1).stderr


def test_inspect_agrees_with_the_plan_that_we_compiled(model, tmp_path):
    summary = json.loads(cascader("plan", model, "--json", "-").stdout)["summary"]
    cascader("compile", model, "-o", tmp_path / "ours.tflite")
    found = json.loads(cascader("inspect", tmp_path / "ours.tflite", "--json", "-").stdout)
    assert found["summary"]["macs"] == summary["macs"]
    assert found["summary"]["cycles"] == pytest.approx(summary["cycles"], rel=0.01)


def inspect_velas(model, device, folder):
    path = folder / "compiled.tflite"
    path.write_bytes(compile_with_vela(model, device, "performance").data)
    return path, json.loads(cascader("inspect", path, "--json", "-").stdout)


@pytest.mark.parametrize("mode", ["Shared_Sram", "Dedicated_Sram"])
def test_a_u85_stream_is_read_with_its_chains(tmp_path, mode):
    builder = ModelBuilder()
    x = builder.input((1, 12, 10, 16))
    model = builder.save(tmp_path / "residual.tflite", builder.add(x, builder.conv(x, 16)))
    device = EthosuDeviceConfig("ethos-u85-512", memory_mode=mode).device
    path, found = inspect_velas(model, device, tmp_path)
    assert (found["device"]["npu"]["name"], found["device"]["memory_mode"][:6]) == (
        "ethos-u85-512",
        mode[:6],
    )
    assert found["summary"]["macs"] == 12 * 10 * 16 * 9 * 16
    # The sum is chained to the convolution, whose result is never written.
    assert [(each["kind"], each["write_bytes"]) for each in found["operations"]] == [("conv", 1920)]
    assert "bit-exact" in cascader("verify", model, path).stdout


def test_cpu_operators_are_named_as_not_timed(tmp_path):
    builder = ModelBuilder()
    x = builder.conv(builder.input((1, 8, 8, 4)), 8)
    model = builder.save(tmp_path / "mixed.tflite", builder.on_cpu(x))
    path, found = inspect_velas(model, as_device("ethos-u55-128"), tmp_path)
    assert found["cpu_operators"] == ["l2_normalization"]
    result = cascader("inspect", path, "--max-latency", "1s", status=3)
    assert "1 l2_normalization" in result.stdout
    assert "cannot be judged: the time of l2_normalization" in result.stderr


def test_compare_gives_no_ratio_of_cycles_where_the_npu_does_other_work(tmp_path):
    built = ModelBuilder()
    x = built.max_pool(built.conv(built.input((1, 12, 10, 8)), 8))
    path = built.save(tmp_path / "model.tflite", built.resize(x, (18, 15)))  # Vela's CPU does that
    headline = " ".join(cascader("compare", path).stdout.split("Frontier")[0].split())
    assert "leave 0 operators to the CPU" in headline
    assert "leaves 1" in headline
    assert "cycles against" not in headline
