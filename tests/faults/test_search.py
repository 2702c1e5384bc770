"""Small cases on which other planners were erratic or slow.

Those about what the user is told are with the commands, in tests/cli: brick padding as the cause of
a jump, too small a budget, a misspelt .ini key, and a board with an NPU that it lacks.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cascader
from cascader.engine.building import system_compiler
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder


def test_twin_branches_get_the_same_plan_under_every_hash_seed(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 16, 16, 16))
    y = model.add(*(model.conv(model.conv(x, 32), 16) for _ in range(2)))
    path = model.save(tmp_path / "model.tflite", y)
    command = [sys.executable, "-m", "cascader", "plan", path, "--optimise", "size", "--json", "-"]
    first, *others = (
        subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": seed})
        for seed in "123"
    )
    assert b'"steps"' in first
    assert others == [first] * 2


# The compiler calls the first function in every basic block of the engine.
COUNTER = """
long long blocks;
void __sanitizer_cov_trace_pc(void) { ++blocks; }
"""
# For each model, it prints Python's calls and the engine's blocks.
COUNTING = """
import cProfile, ctypes, sys
import cascader
from cascader.engine import calling

counter, engine, device, *models = sys.argv[1:]
blocks = ctypes.c_longlong.in_dll(ctypes.CDLL(counter), "blocks")
calling.library = lambda: engine
for model in models:
    blocks.value = 0
    with cProfile.Profile() as profile:
        cascader.plan(model, device)
    print(sum(entry.callcount for entry in profile.getstats()), blocks.value)
"""


@pytest.mark.skipif(not system_compiler(), reason="needs a C++ compiler")
def test_planning_work_grows_linearly_with_repeats_of_a_convolution_and_a_cpu_operator(tmp_path):
    def repeated(count):
        model = ModelBuilder()
        x = model.input((1, 8, 8, 16))
        for _ in range(count):
            x = model.on_cpu(model.conv(x, 16))
        return model.save(tmp_path / f"{count}.tflite", x)

    counter, engine = tmp_path / "counter.so", tmp_path / "engine.so"
    build = [*system_compiler(), "-shared", "-fPIC"]
    subprocess.run([*build, "-xc", "-", "-o", counter], input=COUNTER, text=True, check=True)
    source = Path(cascader.__file__).parent / "engine" / "src" / "engine.cpp"
    flags = "-std=c++20", "-fsanitize-coverage=trace-pc"
    subprocess.run([*build, *flags, source, counter, "-o", engine], check=True)
    models = map(repeated, (2, 50, 200))  # the first for imports, and what all repeats share
    command = [sys.executable, "-c", COUNTING, counter, engine, DEVICE, *models]
    _, few, many = np.loadtxt(subprocess.check_output(command).splitlines())
    assert all(many < 1.25 * 4 * few)


def test_cycles_never_rise_with_the_budget_and_the_parts_add_up(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 24, 24, 3))
    for channels, stride in ((32, 1), (48, 2), (16, 1), (64, 1), (8, 2)):
        x = model.conv(x, channels, stride=stride)
    planner = cascader.Planner(model.save(tmp_path / "model.tflite", x), DEVICE)
    budgets = np.geomspace(planner.frontier[0].sram_bytes + 1, planner.frontier[-1].sram_bytes, 40)
    cycles = []
    for budget in map(int, budgets):
        plan = planner.choose(budget)
        assert plan.summary.sram_bytes <= budget
        assert sum(part.cycles for part in plan.parts) == plan.summary.cycles
        cycles.append(plan.summary.cycles)
    assert cycles == sorted(cycles, reverse=True)
    assert len(set(cycles)) > 4


def test_a_million_rows_are_refused_unless_nothing_is_striped(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 60_000, 2, 1))
    for _ in range(17):
        x = model.conv(x, 1)
    path = model.save(tmp_path / "model.tflite", x)
    with pytest.raises(cascader.InputError, match="1,020,000 rows"):
        cascader.plan(path, DEVICE)
    assert cascader.plan(path, DEVICE, cascade=False).summary.sram_bytes >= 2 * 120_000
