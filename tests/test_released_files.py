"""Files that a release wrote still verify and compile. `tests/data/released` has them by commit."""

import json
from contextlib import chdir
from pathlib import Path

import pytest

import cascader
from tests.support.commands import run

RELEASED = Path(__file__).parent / "data" / "released"
PLANS = sorted(RELEASED.glob("*/*.json"))
COMPILED = sorted(RELEASED.glob("*/*_npu.tflite"))
UNSAFE = {"25a5835/chained.u85-least"}  # a chain crosses the seam of a ring


def name_of(path):
    return f"{path.parent.name}/{path.stem}"


def model_of(path):
    if path.suffix == ".json":
        return path.with_name(json.loads(path.read_bytes())["model"]["name"])
    return path.with_name(path.name.replace("_npu", ""))


@pytest.mark.parametrize("path", [*PLANS, *COMPILED], ids=name_of)
def test_a_stored_file_verifies(path):
    with chdir(path.parent):  # a plan names its file of constants as the user did
        is_unsafe = name_of(path) in UNSAFE
        verification = cascader.verify(model_of(path), path, allow_unproven=is_unsafe)
    assert not is_unsafe or verification.unproven
    assert verification.reference or model_of(path).suffix == ".tosa"  # whose reference is optional


@pytest.mark.parametrize("path", COMPILED, ids=name_of)
def test_a_stored_plan_compiles(path, tmp_path):
    model, output = model_of(path), tmp_path / "npu.tflite"
    run("compile", model, "--plan", model.with_suffix(".json"), "--sram", "1M", "-o", output)
    assert cascader.verify(model, output).bit_exact
