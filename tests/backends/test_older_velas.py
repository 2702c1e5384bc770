"""What the streams of Vela 2 and 3 have that today's lack, put into files of ours."""

import struct

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import cascader
from cascader.backends.backend import backend_of
from cascader.backends.payload import read_payload
from cascader.frontends.tflite.editing import EditableModel, pack
from tests.support.tflite_models import ModelBuilder


def compiled(folder, npu):
    model = ModelBuilder()
    x = model.input((1, 6, 6, 64))
    for _ in range(4):
        x = model.conv(x, 64)
    path = model.save(folder / "model.tflite", x)
    return path, bytearray(cascader.compile(path, npu, verify=False).data)


def test_a_wait_that_leaves_two_kernels_in_flight_waits_for_nothing(tmp_path):
    path, data = compiled(tmp_path, "ethos-u55-128")
    payload = read_payload(bytes(data[data.index(b"COP1") :]))
    commands = backend_of(payload.family).commands
    start, wait = data.index(payload.commands), commands["OP_KERNEL_WAIT"].code
    count = len(payload.commands) // 4
    # The idle action before the commands makes room for one more of them.
    data[start - 8 : start] = struct.pack("<BBHHH", 2, 0, count + 1, wait, 2)
    (file := tmp_path / "old.tflite").write_bytes(data)
    assert cascader.verify(path, file).bit_exact
    assert cascader.inspect(file).summary.command_bytes == len(payload.commands) + 4


@pytest.mark.parametrize("npu", ["ethos-u65-256", "ethos-u65-512"])
def test_a_u65_is_known_without_its_product_number(tmp_path, npu):
    _, data = compiled(tmp_path, npu)
    data[data.index(b"COP1") + 11] &= 0x0F
    (file := tmp_path / "old.tflite").write_bytes(data)
    assert cascader.inspect(file).device.name == npu


def test_a_scratch_tensor_with_an_empty_buffer_leaves_the_values_checked(tmp_path):
    model = ModelBuilder()
    x = model.unary("TANH", model.conv(model.input((1, 6, 6, 4)), 4))
    path = model.save(tmp_path / "model.tflite", x)
    data = cascader.compile(path, "ethos-u55-128", ignore_ops=["TANH"], verify=False).data
    edited = EditableModel(data, schema)
    (scratch,) = (tensor for tensor in edited.graph.tensors if tensor.name == b"scratch")
    scratch.buffer = len(edited.model.buffers)
    edited.model.buffers.append(schema.BufferT())
    edited.model.buffers[-1].data = np.zeros(0, np.uint8)
    (file := tmp_path / "old.tflite").write_bytes(pack(edited.model))
    assert cascader.verify(path, file).bit_exact
