"""`--inputs` and `--outputs`, in every format and from every command."""

import json
import shlex

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import cascader
from cascader.checker.evaluation import evaluate
from cascader.device.config import as_device
from cascader.frontends.loader import front_end_of
from cascader.options import ReadOptions
from tests.support.commands import run
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder
from tests.support.tosa_models import TosaBuilder

TE = """\
from tvm import te, topi
from cascader.builders import Model
net = Model(seed=0)
x = net.input(te.placeholder((1, 8, 8, 4), "int8", name="image"))
x = net.conv2d(x, "first", 8, kernel=3)
x = net.conv2d(x, "second", 8, kernel=3)
x = te.compute(x.shape, lambda *i: te.max(x(*i), 0), name="positive")
x = net.dequantize(net.conv2d(x, "third", 4), "reals")
inputs, constants, outputs = net.inputs, net.constants, [x]
"""


def named(model, handle, name):
    model.graph.tensors[handle.index].name = name
    return handle


@pytest.fixture
def detector(tmp_path):
    """A custom operator at each end of a residual block."""
    model = ModelBuilder()
    raw = model.input((1, 8, 8, 4), name="raw")
    image = model.op("CUSTOM", [raw], model.like(raw, name="image"), custom="Debayer")
    stem = named(model, model.conv(image, 16), "stem/Relu;stem/Conv2D")
    inner = named(model, model.conv(stem, 16), "inner")
    block = named(model, model.add(stem, inner), "block")
    heads = [named(model, model.conv(block, 4, 1), name) for name in ("boxes", "class scores")]
    found = model.op("CUSTOM", heads, model.tensor((1, 10), "float32"), custom="Suppress")
    return model.save(tmp_path / "detector.tflite", found)


def graph_of(path, **ends):
    return front_end_of(path, as_device(DEVICE), ReadOptions(**ends)).graph


def names(tensors):
    return [tensor.name for tensor in tensors]


def test_a_cut_computes_what_litert_does_inside_the_whole_model(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 8, 8, 4))
    start = named(model, model.conv(x, 8), "start")
    end = named(model, model.add(start, model.depthwise(start)), "end")
    path = model.save(tmp_path / "m.tflite", model.softmax(end))
    whole = Interpreter(
        str(path),
        experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
        experimental_preserve_all_tensors=True,
    )
    whole.allocate_tensors()
    whole.set_tensor(x.index, model.values(x.shape))
    whole.invoke()
    graph = graph_of(path, inputs=("start",), outputs=("end",))
    assert [part.op for part in graph.part_order] == ["depthwise_conv2d", "add"]
    values = evaluate(graph, {graph.input_tensors[0]: whole.get_tensor(start.index)})
    np.testing.assert_array_equal(values[graph.output_tensors[0]], whole.get_tensor(end.index))


@pytest.mark.parametrize("suffix", [".tflite", ".c"])
def test_the_suggested_cut_compiles_and_verifies(detector, suffix):
    refusal = run("plan", detector, "-d", DEVICE, "--strict", status=1).stderr
    flags = shlex.split(" ".join(refusal.split()).partition("cut it off with ")[2])
    assert flags == ["--inputs", "image", "--outputs", "boxes,class scores"]
    result = detector.with_name(f"net{suffix}")
    run("compile", detector, "-d", DEVICE, *flags, "-o", result)
    assert "bit-exact" in run("verify", detector, result, *flags).stdout.lower()
    assert "--outputs" in run("verify", detector, result, status=1).stderr


def test_a_runtime_without_the_kernel_suggests_the_cut(detector):
    with pytest.raises(cascader.LimitError, match="cut it off with --outputs 'boxes,class scores'"):
        cascader.plan(detector, DEVICE, inputs="image")


def test_no_cut_is_suggested_that_would_lose_the_model(tmp_path):
    model = ModelBuilder()
    x = model.on_cpu(model.conv(model.input((1, 8, 8, 8)), 8))
    path = model.save(tmp_path / "m.tflite", model.conv(x, 8))
    with pytest.raises(cascader.InputError, match="l2_normalization") as refusal:
        cascader.plan(path, DEVICE, strict=True)
    assert "cut it off" not in str(refusal.value)


def test_a_plan_records_its_cut_and_the_order_of_its_ends(detector, tmp_path):
    stored = tmp_path / "plan.json"
    ends = {"inputs": "stem/Conv2D", "outputs": ["class scores", "inner"]}
    plan = cascader.plan(detector, DEVICE, json=stored, **ends)
    assert json.loads(stored.read_text())["model"]["options"]["outputs"] == ends["outputs"]
    assert "gives 'class scores' (int8 [1, 8, 8, 4], scale 0.05" in plan.model.notes[0]
    assert cascader.verify(detector, stored).bit_exact
    with pytest.raises(cascader.InputError, match="with other --outputs"):
        cascader.verify(detector, stored, outputs="inner")


@pytest.mark.parametrize(
    ("ends", "message"),
    [
        ({"outputs": ("boxs",)}, "no tensor 'boxs'. Did you mean boxes"),
        ({"outputs": ("t2",)}, "'t2' is a constant"),
        ({"outputs": ("raw",)}, "leaves no layer"),
        ({"inputs": ("inner",)}, "also reads 'stem/Relu;stem/Conv2D', from before"),
        ({"inputs": ("block",), "outputs": ("inner",)}, "no output depends on 'block'"),
        ({"inputs": ("block",), "outputs": ("block", "boxes")}, "an input and an output"),
    ],
)
def test_a_cut_that_cannot_be_is_refused_by_name(detector, ends, message):
    with pytest.raises(cascader.InputError, match=message):
        graph_of(detector, **ends)


def test_an_input_beside_the_cut_stays(tmp_path):
    model = ModelBuilder()
    a, b = (model.input((1, 4, 4, 8), name=name) for name in "ab")
    path = model.save(tmp_path / "m.tflite", model.add(named(model, model.conv(a, 8), "c"), b))
    assert names(graph_of(path, inputs=("c",)).input_tensors) == ["c", "b"]


def test_convert_and_compare_take_the_same_cut(detector):
    flags = ["--inputs", "block", "--outputs", "boxes"]
    run("convert", detector, *flags, "-o", detector.with_suffix(".te"))
    assert [part.op for part in graph_of(detector.with_suffix(".te")).part_order] == ["conv2d"]
    found = cascader.compare(detector, DEVICE, inputs="block", outputs="boxes")
    assert found.vela["size"].cpu_operators == found.cpu_operators == 0
    assert found.vela["size"].sram_bytes <= 8 * 8 * (16 + 4)


@pytest.mark.parametrize(("output", "layers"), [("third", 2), ("second", 1)])
def test_a_te_file_is_cut_even_inside_a_layer(tmp_path, output, layers):
    path = tmp_path / "m.te"
    path.write_text(TE)
    plan = cascader.plan(path, DEVICE, inputs="first", outputs=output)
    assert [part.op for part in plan.parts] == ["conv2d"] * layers
    assert cascader.verify(path, plan).bit_exact


def test_a_tosa_file_is_cut_for_the_npu_and_for_its_reference(tmp_path):
    model, path = TosaBuilder(), tmp_path / "m.tosa"
    start = model.conv(model.input((1, 6, 6, 4)), 8)
    end = model.conv(model.activation(start), 16)
    path.write_bytes(model.build(model.op("CUSTOM", [end], end.values)))
    with pytest.raises(cascader.InputError, match=f"cut it off with --outputs {end.name}"):
        graph_of(path)
    graph = graph_of(path, inputs=(start.name,), outputs=(end.name,))
    values = evaluate(graph, {graph.input_tensors[0]: start.stored})
    np.testing.assert_array_equal(values[graph.output_tensors[0]], end.stored)
    pytest.importorskip("tosa_reference_model")
    compiled = cascader.compile(path, DEVICE, inputs=start.name, outputs=end.name)
    assert compiled.verification.bit_exact
