import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from cascader.frontends.tflite.model import read_model
from tests.support.commands import plan_of, run, words
from tests.support.tflite_checks import graph_of, ops_on
from tests.support.tflite_models import ModelBuilder


def signature_entries(handles):
    entries = [schema.TensorMapT() for _ in handles]
    for entry, (name, handle) in zip(entries, handles.items(), strict=True):
        entry.name, entry.tensorIndex = name, handle.index
    return entries


@pytest.fixture
def float_ended(tmp_path):
    model = ModelBuilder()
    image = model.input((1, 32, 32, 4), "float32", name="image")
    x = model.conv(model.quantize(image, "int8", 0.02, -5), 8, stride=2)
    outputs = {"boxes": model.dequantize(model.max_pool(x)), "map": model.dequantize(x)}
    signature = schema.SignatureDefT()
    signature.inputs = signature_entries({"image": image})
    signature.outputs = signature_entries(outputs)
    model.model.signatureDefs = [signature]
    return model.save(tmp_path / "model.tflite", *outputs.values())


def test_the_float_tensors_are_gone_and_the_scale_is_printed(float_ended):
    before = plan_of(float_ended, "--optimise", "size")
    after = plan_of(float_ended, "--optimise", "size", "--integer-io")
    assert before["summary"]["sram_bytes"] == 32 * 32 * 4 * (4 + 1)
    assert after["summary"]["sram_bytes"] <= 32 * 32 * 4 + 16 * 16 * 8
    assert {part["target"] for part in after["parts"]} == {"npu"}
    for command in (["plan", "--verify"], ["graph"], ["compare"]):
        shown = words(run(*command, float_ended, "--integer-io").output)
        assert "'image' (int8, scale 0.02, zero point -5)" in shown


def test_the_advice_gives_the_sram_of_the_plan_with_the_flag(float_ended):
    least = plan_of(float_ended, "--integer-io")["frontier"][0]["total_sram_bytes"]
    shown = words(run("plan", float_ended).output)
    assert f"with --integer-io the smallest plan takes {least / 1024:.1f} KiB" in shown


def test_a_compiled_model_has_integer_ends_under_the_same_names(float_ended, tmp_path):
    compiled = tmp_path / "npu.tflite"
    run("compile", float_ended, "--integer-io", "-o", compiled)
    graph = read_model(compiled).subgraphs[0]
    assert [graph.tensors[i].type for i in (*graph.inputs, *graph.outputs)] == ["int8"] * 3
    assert graph.tensors[graph.inputs[0]].quantization.scales == (np.float32(0.02),)
    (signature,) = schema.ModelT.InitFromPackedBuf(compiled.read_bytes(), 0).signatureDefs
    named = {entry.name: entry.tensorIndex for entry in (*signature.inputs, *signature.outputs)}
    assert named == dict(
        zip((b"image", b"boxes", b"map"), (*graph.inputs, *graph.outputs), strict=True)
    )
    assert "bit for bit" in words(run("verify", float_ended, compiled, "--integer-io").output)
    assert "--integer-io" in run("verify", float_ended, compiled, status=1).output


def test_an_input_that_is_also_read_as_float_stays():
    model = ModelBuilder()
    x = model.input((1, 8), "float32", name="x")
    inner = model.dequantize(model.dense(model.quantize(x, "int8"), 8))
    graph = graph_of(model, inner, model.add(x, inner), integer_io=True)
    assert ops_on(graph, "cpu") == ["quantize", "dequantize", "add"]
    assert [tensor.dtype for tensor in graph.output_tensors] == ["int8", "float32"]
    assert any("leaves 'x'" in note for note in graph.notes)
