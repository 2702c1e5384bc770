"""A board gives a verdict by its name alone."""

from pathlib import Path

import pytest

from cascader.device import catalogue
from cascader.device.config import EthosuDeviceConfig
from tests.support.commands import plan_of, run, words

BOARD = """
name = "tiny"
[npus]
ethos-u55-128 = {{ system_config = "{system}", memory_mode = "Shared_Sram" }}
[system_configs.{system}]
clock_hz = 1e8
axi0 = {{ kind = "Sram", size_bytes = {sram} }}
axi1 = {{ kind = "OffChipFlash", clock_scale = 0.1, size_bytes = {flash} }}
"""


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def board(sram=1 << 20, flash=1 << 20, system="Mine"):
    Path("tiny.toml").write_text(BOARD.format(sram=sram, flash=flash, system=system))
    return "--board", "tiny.toml"


@pytest.mark.parametrize("name", catalogue.board_names())
def test_every_board_limits_sram_and_all_without_linux_flash(name):
    device = EthosuDeviceConfig(board=name).device
    assert device.sram_bytes >= 244 * 1024
    assert (device.flash_size_bytes is None) == (name in ("nxp-imx93", "renesas-rzg3e"))


def test_the_report_says_that_the_firmware_needs_its_share(chain):
    report = words(run("plan", chain, "--board", "himax-we2").stdout)
    assert "of 2 MiB SRAM" in report
    assert "The firmware needs its share: give --sram and --max-flash." in report
    flags = "--board", "himax-we2", "--sram", "1M", "--max-flash", "1M"
    assert "its share" not in run("plan", chain, *flags).stdout


def test_the_whole_arena_must_fit_the_chip(chain):
    least = plan_of(chain, *board(), "--optimise", "size")["summary"]
    assert plan_of(chain, *board(sram=least["arena_bytes"]))["summary"] == least
    refusal = run("plan", chain, *board(sram=least["arena_bytes"] - 16), status=3).stderr
    assert f"that tiny has. The least that works is {least['arena_bytes']:,} bytes" in refusal
    sram_only = *board(sram=least["arena_bytes"]), "--memory-mode", "Sram_Only"
    assert "for the constants" in run("plan", chain, *sram_only, status=3).stderr
    run("plan", chain, *sram_only, "--sram", "1M", status=3)  # no flag adds SRAM to a chip


@pytest.mark.parametrize("command", ["plan", "compile"])
def test_a_model_larger_than_the_flash_is_refused(chain, command):
    assert "The flash is too small" in run(command, chain, *board(flash=4096), status=3).stderr
    run(command, chain, *board(flash=4096), "--max-flash", "1M")


@pytest.mark.parametrize(("system", "warns"), [("My_u85_fast", True), ("U55_Menu65", False)])
def test_a_system_named_for_another_family_is_warned_of(system, warns):
    assert ("around an Ethos-U85" in run("devices", *board(system=system)).stderr) == warns


def test_a_refusal_for_sram_names_the_change_that_would_fit(chain):
    least = plan_of(chain, "--optimise", "size")["summary"]["arena_bytes"]
    refusal = run("plan", chain, "--no-cascade", "--sram", least, status=3).stderr
    assert f"--without the smallest plan takes {least:,} bytes, and fits." in refusal
    refusal = run("plan", chain, "--sram", 64, status=3).stderr
    assert "and fits" not in refusal
    assert "The model must shrink around" in refusal
    flags = "-d", "ethos-u65-256", "--memory-mode", "Shared_Sram", "--sram", 64
    assert "--memory-mode Dedicated_Sram" in run("plan", chain, *flags, status=3).stderr
