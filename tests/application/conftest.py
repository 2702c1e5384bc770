import json

import pytest

from tests.support import sample_models
from tests.support.applications import watcher, write_application
from tests.support.commands import run

THREE = """\
board = "himax-we2"
sram = "14KiB"

[models.wake]
file = "wake.tflite"
rate_hz = 500
deadline = "160us"

[models.person]
file = "person.tflite"
rate_hz = 100
deadline = "350us"

[models.parcel]
file = "parcel.tflite"
rate_hz = 20
"""


@pytest.fixture(scope="session")
def three(tmp_path_factory):
    """An application of a model with state and two without, and its C and plan beside it."""
    folder = tmp_path_factory.mktemp("three")
    samples = {"wake": sample_models.streaming(), "person": watcher(16, 16)}
    path = write_application(folder, THREE, **samples, parcel=watcher(24, 24))
    run("compile", path, "-o", folder / "app.c", "--json", folder / "app.json")
    return path


@pytest.fixture
def planned(three):
    return json.loads(three.with_suffix(".json").read_bytes())
