"""The CMake function, the Zephyr module's files, and the doorbell example."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.applications import watcher, write_application
from tests.support.target import SOURCES, tool

ROOT = Path(__file__).parents[2]
ONE = 'sram = "8KiB"\n[models.eye]\nfile = "an eye.tflite"\nrate_hz = 1\n'
# As Zephyr's build does it: Kconfig's values, then the modules, then the application.
PROJECT = f"""
cmake_minimum_required(VERSION 3.20)
project(product C)
set(CONFIG_CASCADER y)
set(CONFIG_ETHOS_U_NPU_NAME ethos-u55-32)
add_subdirectory("{ROOT / "zephyr"}" module)
add_library(app STATIC)
target_include_directories(app PRIVATE "{SOURCES}")
cascader_add_model(app MODEL app.toml)
cascader_add_model(app MODEL "an eye.tflite" NAME alone OPTIONS --no-verify)
"""


@pytest.fixture(autouse=True)
def this_cascader(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def test_a_build_follows_the_models_and_fails_on_a_missed_limit(tmp_path):
    path = write_application(tmp_path, ONE, **{"an eye": watcher(8, 8)})
    (tmp_path / "CMakeLists.txt").write_text(PROJECT)
    folder = tmp_path / "build"
    tool("cmake", "-S", tmp_path, "-B", folder)
    assert tool("cmake", "--build", folder).count("for the Ethos-U") == 2
    assert '"ethos-u55-32"' in (folder / "cascader/app/alone.h").read_text()
    assert "for the Ethos-U" not in tool("cmake", "--build", folder)
    model, outputs = watcher(128, 8)
    model.save(path.with_name("an eye.tflite"), *outputs)
    command = ["cmake", "--build", folder, "--target", "app_cascader_app"]
    failed = subprocess.run(command, capture_output=True, text=True)
    assert failed.returncode and "No plan fits in 8,192 bytes" in failed.stderr


def test_the_doorbell_runs_on_the_host_and_builds_for_a_cortex_m55(tmp_path):
    example = ROOT / "examples" / "doorbell"
    tool("cmake", "-S", example, "-B", tmp_path)
    tool("cmake", "--build", tmp_path)
    command = [sys.executable, example / "host" / "run.py", tmp_path / "doorbell_on_host"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert [lines.count(name) for name in ("Self-test: 0", "wake", "person", "parcel")] == [
        1,
        6,
        2,
        1,
    ]
    generated = tmp_path / "cascader" / "doorbell"
    flags = ["-mcpu=cortex-m55", "-Wall", "-Werror", "-I", example / "host", "-I", generated, "-c"]
    tool("arm-none-eabi-gcc", *flags, example / "doorbell.c", generated / "app.c", folder=tmp_path)
