"""No command loses work that lies in, or beside, the file that it is told to write."""

from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.tflite_models import ModelBuilder


@pytest.fixture(autouse=True)
def converted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ModelBuilder()
    model.save(Path("model.tflite"), model.conv(model.input((1, 8, 8, 3)), 8))
    run("convert", "model.tflite", "-o", "model.te")


def test_a_converted_model_is_replaced_only_until_it_is_edited():
    text = Path("model.te").read_text()
    Path("model.te").write_text(text, newline="\r\n")
    run("convert", "model.tflite", "-o", "model.te")
    Path("model.te").write_text(edited := text.replace("8", "16"))
    assert "Move it" in run("convert", "model.tflite", "-o", "model.te", status=1).stderr
    assert Path("model.te").read_text() == edited != text


def test_convert_leaves_another_archive_alone():
    Path("other.npz").write_bytes(b"mine")
    assert "other.npz" in run("convert", "model.tflite", "-o", "other.te", status=1).stderr
    assert Path("other.npz").read_bytes() == b"mine"


def test_raw_output_does_not_replace_the_constants_beside_its_model():
    constants = Path("model.npz").read_bytes()
    assert "constants" in run("compile", "model.te", "-o", "model.npz", status=1).stderr
    assert Path("model.npz").read_bytes() == constants
