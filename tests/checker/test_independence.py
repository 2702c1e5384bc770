"""The checker shares no stripe geometry, liveness, allocation or timing with the planner.

Imports say little, since a method can reach all of those. So these tests watch what really runs.
"""

import sys
from pathlib import Path

import pytest

import cascader
from cascader.engine.calling import call
from tests.support.tflite_models import ModelBuilder

PACKAGE = Path(cascader.__file__).parent
PLANNERS_FOLDERS = ("legalize/", "schedule/", "search/", "lowering/")
PLANNERS_FILES = ("graph/stripes.py", "graph/maps.py")
TIMING_FILES = ("program/timeline.py", "device/cycles.py")
# Whether a block dependency is within what Vela gives. Whether it is safe, the checker finds alone.
# And the weights in a stream, which the planner never asks for.
ASKED_OF_THE_ENGINE = {"pairings", "workload", "expand_weights"}
# What a Part offers to the search.
PLANNERS_METHODS = {"reaches", "propagators", "job", "calculate_input_stripe_configs"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    builder = ModelBuilder()
    x = builder.conv(builder.input((1, 16, 16, 3)), 32)
    x = builder.conv(builder.add(x, builder.depthwise(x)), 4, stride=2)
    return builder.save(tmp_path_factory.mktemp("independence") / "model.tflite", x)


def planners_code_run_by(action):
    """Pairs of a file and a function. A module's own body only defines things."""
    seen, asked = set(), set()

    def note(frame, event, _):
        if event == "call":
            seen.add(frame.f_code)
            if frame.f_code is call.__code__:
                asked.add(frame.f_locals["function"])

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    calls = {
        (Path(code.co_filename).relative_to(PACKAGE).as_posix(), code.co_name)
        for code in seen
        if Path(code.co_filename).is_relative_to(PACKAGE) and code.co_name[0].islower()
    }
    return {("engine/", function) for function in asked - ASKED_OF_THE_ENGINE} | {
        (file, name)
        for file, name in calls
        if file.startswith((*PLANNERS_FOLDERS, *PLANNERS_FILES, *TIMING_FILES))
        or (file.startswith("graph/") and name in PLANNERS_METHODS)
    }


def test_planning_would_be_noticed(model):
    files = {file for file, _ in planners_code_run_by(lambda: cascader.plan(model))}
    for watched in (*PLANNERS_FOLDERS, *PLANNERS_FILES, *TIMING_FILES, "graph/part.py", "engine/"):
        assert any(file.startswith(watched) for file in files), watched


@pytest.mark.parametrize("device", ["ethos-u55-128", "ethos-u85-256"])
def test_verifying_runs_none_of_the_planner(model, device, tmp_path):
    file = tmp_path / "npu.tflite"
    settings = {"memory_mode": "Shared_Sram", "optimise": "size", "output": file}
    plan = cascader.compile(model, device, **settings).plan
    assert any(buffer.mode != "whole" for buffer in plan.buffers)
    assert planners_code_run_by(lambda: cascader.verify(model, plan)) == set()
    assert planners_code_run_by(lambda: cascader.verify(model, file)) == set()
