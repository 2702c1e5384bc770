"""Cascader beside any Vela of its range, and on a machine that some packages have no build for.

`.ci/run` runs these with the oldest Vela too.
"""

import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import cascader
from tests.support.commands import run
from tests.support.tflite_models import ModelBuilder

ROOT = Path(__file__).parents[1]
# It runs each command line in turn, and prints the status of each after its output.
WITHOUT = """
import shlex, sys
sys.modules.update(dict.fromkeys(sys.argv[1].split()))
from cascader.cli import main
for line in sys.argv[2:]:
    try:
        main(shlex.split(line))
    except SystemExit as end:
        print(f"<{end.code}>", file=sys.stderr)
"""


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    model = ModelBuilder()
    x = model.conv(model.depthwise(model.conv(model.input((1, 24, 22, 3)), 32)), 16, 1)
    return model.save(tmp_path_factory.mktemp("install") / "net.tflite", x)


def errors_without(modules, folder, *lines):
    """What each command line printed before it failed, or None."""
    command = [sys.executable, "-c", WITHOUT, modules, *lines]
    said = subprocess.run(command, cwd=folder, capture_output=True, text=True).stderr
    *ends, rest = said.split(">\n")
    assert not rest
    return [None if end.endswith("<0") else end for end in ends]


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
def test_the_installed_vela_is_the_one_to_beat(net, tmp_path, npu):
    flags = f"--accelerator-config={npu}", "--optimise=Size", f"--output-dir={tmp_path}"
    said = run("vela", net, *flags).output
    assert "Cascader against Vela: SRAM" in said
    assert cascader.verify(net, tmp_path / "net_vela.tflite").bit_exact


def test_a_comparison_runs_the_installed_vela(net):
    found = cascader.compare(net, "ethos-u55-128")
    assert found.frontier[0].sram_bytes <= found.vela["size"].sram_bytes


def test_a_variable_names_the_vela_of_another_environment(net, tmp_path, monkeypatch):
    other = tmp_path / "vela"
    other.write_text("#!/bin/sh\necho the other one gave up; exit 7\n")
    other.chmod(0o755)
    monkeypatch.setenv("CASCADER_VELA", str(other))
    assert "the other one gave up" in run("vela", net, status=7).output
    assert "the other one gave up" in run("compare", net, status=1).output
    other.unlink()
    assert "CASCADER_VELA names" in run("vela", net, status=1).output


def test_only_te_and_the_kernels_need_tvm(net):
    (net.parent / "net.te").write_bytes((ROOT / "examples" / "quickstart.te").read_bytes())
    working = [
        "plan net.tflite --json plan.json --html plan.html",
        "compile net.tflite --plan plan.json -o npu.tflite",
        "compile net.tflite -o net.c",
        "verify net.tflite net.c",
        "inspect npu.tflite",
    ]
    refused = ["plan net.te", "kernels list"]
    errors = errors_without("tvm tvm_ffi", net.parent, *working, *refused)
    assert errors[: len(working)] == [None] * len(working)
    assert [each.split(",")[0] for each in errors[len(working) :]] == [
        "Error: TVM is not installed"
    ] * len(refused)


def test_without_litert_a_model_is_planned_and_compiled_to_other_formats(net):
    lines = ("plan net.tflite", "compile net.tflite -o raw.npz", "compile net.tflite -o bare.c")
    *working, refused = errors_without(
        "tvm ai_edge_litert tflite_micro", net.parent, *lines, "compile net.tflite -o no.tflite"
    )
    assert working == [None] * len(lines)
    assert refused.startswith("Error: LiteRT is not installed")


@pytest.mark.parametrize(
    ("platform", "machine", "has_builds"),
    [
        *(("linux", each, True) for each in ("x86_64", "aarch64")),
        *(("win32", "AMD64", True), ("darwin", "arm64", True)),
        *(("win32", "ARM64", False), ("darwin", "x86_64", False)),
    ],
)
def test_an_install_asks_only_for_what_has_a_build(platform, machine, has_builds):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    facts = {"sys_platform": platform, "platform_machine": machine}
    asked = {r.name for r in map(Requirement, listed) if not r.marker or r.marker.evaluate(facts)}
    binaries = {"ai-edge-litert", "apache-tvm", "apache-tvm-ffi"}
    assert asked & binaries == (binaries if has_builds else set())
