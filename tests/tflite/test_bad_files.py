"""Files that cannot be planned each get one line that says what they are."""

import io
import random
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from cascader.device.config import as_device
from cascader.errors import InputError
from cascader.frontends.loader import load_graph
from cascader.frontends.tflite.flatbuffer import Flatbuffer, MalformedError
from cascader.frontends.tflite.model import MAX_FILE_BYTES, MAX_OPERATORS
from cascader.legalize.building.fixed_point import quantize_scale, rescaled
from cascader.options import ReadOptions
from tests.support.on_npu import reason
from tests.support.sample_models import classifier
from tests.support.tflite_models import ModelBuilder
from tests.support.tflite_mutations import mutate, originals

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def zipped(member):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(member, "{}")
    return archive.getvalue()


def load(path):
    return load_graph(path, as_device("ethos-u55-256"), ReadOptions())


def refusal(path, data=None):
    if data is not None:
        path.write_bytes(data)
    with pytest.raises(InputError) as caught:
        load(path)
    message = str(caught.value)
    assert "\n" not in message and path.name in message
    return message.replace(str(path), "FILE")


@pytest.mark.parametrize(
    ("name", "data", "expected"),
    [
        ("m.tflite", b"", "is empty"),
        ("m.tflite", LFS_POINTER, "Git LFS pointer"),
        ("m.tflite", b"\xef\xbb\xbf" + LFS_POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
        ("m.tflite", b"\n\n<!DOCTYPE html><html>", "web page"),
        ("m.tflite", b"\x08\x08\x12\x07pytorch\x1a\x052.1.0", "ONNX"),
        ("m.tflite", b"\x89HDF\r\n\x1a\n", "Keras"),
        ("m.tflite", zipped("metadata.json"), "Keras"),
        ("m.tflite", zipped("archive/data.pkl"), "PyTorch"),
        ("m.tflite", zipped("model.tflite"), "archive"),
        ("m.tflite", b"\x20\0\0\0ET12eh00", "ExecuTorch (.pte)"),
        ("m.tflite", b"\x1c\0\0\0TF", "truncated or corrupt"),
        ("m.ONNX", b"unusual", "ONNX"),
        ("notes.txt", b"hello", "give a .tflite, .tosa or .te file"),
    ],
)
def test_other_files_are_named(tmp_path, name, data, expected):
    assert expected in refusal(tmp_path / name, data)


def test_a_missing_file_and_a_folder(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.tflite")
    assert "directory" in refusal(tmp_path)


def test_a_model_is_known_by_its_contents_not_its_suffix(tmp_path):
    model, outputs = classifier()
    assert load(model.save(tmp_path / "modèle.bin", *outputs)).output_tensors[0].shape == (1, 10)


def test_a_model_cut_short_anywhere_is_refused(tmp_path):
    data = originals()[0]
    for length in range(8, len(data) - 8, 97):
        assert "truncated or corrupt" in refusal(tmp_path / "m.tflite", data[:length])


def test_a_compiled_model_is_recognised(tmp_path):
    model = ModelBuilder()
    result = model.op("CUSTOM", [model.input((1, 8))], model.tensor((1, 8)), custom="ethos-u")
    assert "already compiled" in refusal(tmp_path / "m.tflite", model.build(result))


def test_contradictions_name_the_operator(tmp_path):
    model = ModelBuilder()
    result = model.op("ADD", [model.input((1, 8)), model.input((1, 7))], model.tensor((1, 8)))
    message = refusal(tmp_path / "m.tflite", model.build(result))
    assert "in operator 0 (ADD), shapes [1, 8] and [1, 7] do not broadcast" in message


def test_a_cycle_is_refused(tmp_path):
    model = ModelBuilder()
    loop = model.tensor((1, 8))
    result = model.op("ADD", [model.input((1, 8)), loop], loop)
    assert "not yet written" in refusal(tmp_path / "m.tflite", model.build(result))


class TestLimits:
    def test_file_size(self, tmp_path):
        path = tmp_path / "m.tflite"
        with path.open("wb") as file:
            file.truncate(MAX_FILE_BYTES + 1)
        assert "over the limit" in refusal(path)

    @pytest.mark.parametrize("shape", [(1, 2**15, 2**15, 1), (1,) * 9])
    def test_tensor(self, tmp_path, shape):
        model = ModelBuilder()
        result = model.unary("RELU", model.input(shape))
        assert "too large" in refusal(tmp_path / "m.tflite", model.build(result))

    def test_operators(self, tmp_path):
        model = ModelBuilder()
        result = model.unary("RELU", model.input((1, 8)))
        model.graph.operators *= 77
        data, count = model.build(result), struct.pack("<I", 77)
        assert data.count(count) == 1
        data = data.replace(count, struct.pack("<I", MAX_OPERATORS + 1))
        assert "50,001 operators, and the limit" in refusal(tmp_path / "m.tflite", data)

    def test_a_vector_cannot_be_decoded_over_and_over(self):
        vtable, table = struct.pack("<3H2x", 6, 8, 4), struct.pack("<iI", 8, 4)
        vector = struct.pack("<I", 2**16) + bytes(2**18)
        root = Flatbuffer(struct.pack("<I", 12) + vtable + table + vector).root()
        assert len(root.numbers(0, "i")) == 2**16
        with pytest.raises(MalformedError, match="over and over"):
            for _ in range(20):
                root.numbers(0, "i")


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_damaged_models_load_or_are_refused(tmp_path):
    chance, path, loaded = random.Random(0), tmp_path / "m.tflite", 0
    for _ in range(400):
        path.write_bytes(mutate(chance.choice(originals()), chance))
        try:
            loaded += bool(load(path).part_order)
        except InputError as error:
            assert "\n" not in str(error)
    assert 100 < loaded < 300


def test_reading_imports_no_heavy_package(tmp_path):
    path = tmp_path / "m.tflite"
    path.write_bytes(originals()[0])
    script = f"""
import sys
from cascader.device.config import as_device
from cascader.frontends.loader import load_graph
from cascader.options import ReadOptions
load_graph({str(path)!r}, as_device("ethos-u55-256"), ReadOptions())
print(*{{"tvm", "tflite", "ai_edge_litert", "networkx", "numpy"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["numpy"]


def test_a_constant_with_an_infinite_scale_is_left_to_the_cpu():
    model = ModelBuilder()
    piece = model.constant(np.ones((1, 4)), "int8", np.inf)
    joined = model.concatenate([model.input((1, 4)), piece])
    assert "has inf" in reason(model, joined)


def test_a_batch_of_countless_operations_is_declined_before_they_are_made():
    model = ModelBuilder()
    result = model.depthwise(model.input((200, 4, 4, 400)), multiplier=2)
    assert "10000 operations" in reason(model, result)


def test_a_scale_too_large_for_the_multiplier_saturates():
    steps = rescaled(np.array([-1, 0, 1]), quantize_scale(2.0**40))
    assert np.clip(steps, -128, 127).tolist() == [-128, 0, 127]
