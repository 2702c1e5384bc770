"""What the reader and the driver make of valid models."""

import re

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from cascader.device.config import as_device
from cascader.errors import InputError
from cascader.frontends.loader import load_graph
from cascader.frontends.tflite import schema as tflite_schema
from cascader.frontends.tflite.file import folded_constants, read_tflite
from cascader.frontends.tflite.model import read_model
from cascader.operators.tflite_names import OPERATORS
from cascader.options import ReadOptions
from tests.support import sample_models as samples
from tests.support.tflite_checks import exact_graph, graph_of, ops_on
from tests.support.tflite_models import ModelBuilder, camel, options_name


def test_names_are_those_of_the_schema():
    assert all(getattr(schema.BuiltinOperator, name) == i for i, name in enumerate(OPERATORS))
    types = enumerate(tflite_schema.TYPES)
    assert all(getattr(schema.TensorType, name.upper()) == i for i, name in types)


@pytest.mark.parametrize("code", tflite_schema.OPTIONS)
def test_options_are_read_as_the_schema_writes_them(code, tmp_path):
    fields = tflite_schema.OPTIONS[code]
    defaults = vars(getattr(schema, options_name(code) + "T")())
    examples = {"?": True, "b": 3, "i": -70000, "f": 0.25, "text": "état", "ints": (4, -1)}
    model = ModelBuilder()
    for key, field in fields.items():
        model.op(code, [], [], **{key: examples[field.code]})
    operators = read_model(model.save(tmp_path / "m.tflite")).subgraphs[0].operators
    for changed, operator in zip(fields, operators, strict=True):
        for key, value in operator.options.items():
            default = defaults[key[0] + camel(key)[1:]]
            expected = examples[fields[key].code] if key == changed else default
            assert (value or None) == (expected or None)


@pytest.mark.parametrize("sample", samples.SAMPLES)
def test_inferred_shapes_are_the_stated_ones(sample, tmp_path):
    model, outputs = sample()
    network = read_tflite(model.save(tmp_path / "m.tflite", *outputs), ReadOptions())
    stated = model.model.subgraphs[0].tensors
    made = [t for layer in network.layers for t in layer.outputs if t.source is not None]
    assert made and [t.shape for t in made] == [stated[t.source].shape for t in made]


def test_shape_arithmetic_is_folded_for_any_batch(tmp_path):
    model, outputs = samples.computed_shapes()
    graph = exact_graph(model, *outputs, input_shapes=(("", (3, 8)),))
    (add,) = graph.part_order
    assert np.array_equal(add.inputs[1].values, np.full((3, 8), 1.5 / 0.05 - 3))
    folded = folded_constants(model.save(tmp_path / "m.tflite", *outputs), ReadOptions())
    assert [values.tolist() for values in folded.values()][:3] == [[1, 8], 1, [1, 8]]


def test_constants_are_rearranged_before_planning():
    model = ModelBuilder()
    x = model.input((1, 4, 6, 5))
    table = model.transpose(model.constant_like(x, (1, 3, 4, 2)), (0, 3, 2, 1))
    table = model.pad(table, [(0, 0), (1, 1), (1, 1), (0, 2)], mirror="symmetric")
    table = model.concatenate(model.split(model.slice(table, np.s_[:, ::-1]), [2, 3])[::-1])
    assert [part.op for part in exact_graph(model, model.add(x, table)).part_order] == ["add"]


def test_integer_arithmetic_is_folded_as_litert_runs_it():
    model = ModelBuilder()

    def integers(code, inputs, shape, **options):
        return model.op(code, inputs, model.tensor(shape, "int32"), **options)

    steps = integers("RANGE", [model.constant(n) for n in (-7, 8, 5)], (3,))
    for code, operand in (("DIV", 2), ("MUL", -5), ("FLOOR_DIV", 4), ("FLOOR_MOD", 5), ("ADD", 2)):
        steps = integers(code, [steps, model.constant(operand)], (3,))
    picked = integers("GATHER", [steps, model.constant([2, 0])], (2,), axis=0)
    size = integers("REDUCE_PROD", [picked, model.constant([0])], (1,), keep_dims=True)
    result = model.concatenate([model.input((1,), "int32"), steps, size], 0)
    assert {part.op for part in exact_graph(model, result).part_order} == {"concatenate"}


def test_layers_that_reach_no_output_are_dropped():
    model = ModelBuilder()
    x = model.input((1, 4, 4, 8))
    model.on_cpu(model.conv(x, 8))
    assert [part.op for part in graph_of(model, model.max_pool(x)).part_order] == ["max_pool2d"]


def test_a_resource_variable_is_read_then_written():
    model, outputs = samples.streaming(initial=40)
    graph = graph_of(model, *outputs)
    (variable,) = (tensor for tensor in graph.tensor_order if tensor.is_variable)
    assert (variable.name, variable.size) == ("history", 16)
    assert [part.op for part in variable.consumers] == ["read_variable"]
    assert [part.op for part in variable.producers] == ["assign_variable"]
    assert ops_on(graph, "cpu") == ["call_once", "var_handle", "read_variable", "assign_variable"]
    assert not graph.notes  # the initialiser runs once, so no inference lacks its cycles


@pytest.mark.parametrize(
    ("initial", "ignored", "on_cpu"), [(-3, (), 0), (40, (), 4), (-3, ("ASSIGN_VARIABLE",), 4)]
)
def test_the_npu_takes_over_a_variable_that_starts_at_its_zero_point(initial, ignored, on_cpu):
    model, outputs = samples.streaming(initial)
    read = exact_graph if on_cpu == 0 else graph_of  # LiteRT does not show a variable's contents
    graph = read(model, *outputs, ignore_ops=ignored)
    assert len(ops_on(graph, "cpu")) == on_cpu


def test_a_custom_operator_is_named_and_keeps_its_tensors():
    model = ModelBuilder()
    x = model.max_pool(model.input((1, 4, 4, 8)))
    outputs = [model.tensor((10, 4), "float32"), model.tensor((1,), "float32")]
    part = graph_of(model, *model.op("CUSTOM", [x], outputs, custom="Detect")).part_order[-1]
    assert part.reason == "Detect is a custom operator"
    assert [tensor.size for tensor in part.output_tensors] == [160, 4]


def test_a_parameter_computed_at_run_time_keeps_its_operator_on_the_cpu():
    model = ModelBuilder()
    x, order = model.input((3, 3)), model.input((2,), "int32")
    (part,) = graph_of(model, model.op("TRANSPOSE", [x, order], model.like(x))).part_order
    assert "permutation is computed at run time" in part.reason and len(part.inputs) == 2


def test_a_bias_with_its_filters_quantized_dimension_is_tolerated():
    model = ModelBuilder()
    result = model.depthwise(model.input((1, 4, 4, 8)))
    model.graph.tensors[2].quantization.quantizedDimension = 3
    assert ops_on(exact_graph(model, result), "npu") == ["depthwise_conv2d"]


def test_int4_weights_are_unpacked():
    model = ModelBuilder()
    x = model.input((1, 3))
    weights = model.constant([0x7F, 0x08], "uint8", 0.1)
    model.graph.tensors[-1].shape, model.graph.tensors[-1].type = [1, 3], schema.TensorType.INT4
    (part,) = graph_of(
        model, model.op("FULLY_CONNECTED", [x, weights], model.like(x, (1, 1)))
    ).part_order
    assert part.task.filter.weights.ravel().tolist() == [-1, 7, -8]


def test_layers_with_one_name_are_told_apart():
    model = ModelBuilder()
    result = model.max_pool(model.max_pool(model.input((1, 4, 4, 8))))
    for tensor in model.graph.tensors:
        tensor.name = "naïve/\x1b[31m"
    assert [p.layer for p in graph_of(model, result).part_order] == [
        tensor.name,
        f"{tensor.name} (2)",
    ]


class TestOptions:
    @pytest.mark.parametrize("name", ["FULLY_CONNECTED", "dense", " Fully_Connected"])
    def test_ignore_ops_takes_velas_names_and_ours(self, name):
        model, outputs = samples.classifier()
        graph = graph_of(model, *outputs, ignore_ops=(name, "ELU"))
        assert [(p.op, p.reason) for p in graph.part_order if p.target == "cpu"] == [
            ("dense", "--ignore-ops names it")
        ]

    def test_a_misspelt_operator_gets_a_suggestion(self):
        model, outputs = samples.classifier()
        with pytest.raises(InputError, match=r"no operator 'SOFTMX'\. Did you mean SOFTMAX"):
            graph_of(model, *outputs, ignore_ops=("softmx",))

    def test_strict_names_the_layer_and_the_reason(self):
        model = ModelBuilder()
        result = model.on_cpu(model.input((1, 8)))
        with pytest.raises(InputError, match=r"t1 \(l2_normalization\): L2_NORMALIZATION has no"):
            graph_of(model, result, strict=True)


class TestInputShapes:
    @pytest.mark.parametrize("sample", [samples.classifier, samples.segmenter])
    def test_another_resolution_gives_the_graph_of_a_model_built_for_it(self, sample):
        def outline(size, **options):
            model, outputs = sample(size=size)
            graph = graph_of(model, *outputs, **options)
            return [(p.op, p.target, p.output_tensor.shape) for p in graph.part_order], graph.notes

        adapted, (note,) = outline(16, input_shapes=(("image", (1, 24, 24, 3)),))
        assert adapted == outline(24)[0]
        assert "adapted to the new input shape" in note

    def dynamic(self):
        model = ModelBuilder()
        x = model.input((1, 1, 1, 3), name="image", signature=[-1, -1, -1, 3])
        return model, model.conv(x, 8, stride=2)

    def test_open_axes_are_named(self):
        with pytest.raises(InputError, match=r"'image', axes 1 and 2 are open.*-shape 1,N,N,3"):
            graph_of(*self.dynamic())

    def test_open_axes_are_settled(self):
        graph = exact_graph(*self.dynamic(), input_shapes=(("", (1, 9, 12, 3)),))
        assert graph.output_tensors[0].shape == (1, 5, 6, 8) and not graph.notes

    def test_an_open_batch_is_one(self):
        model = ModelBuilder()
        result = model.dense(model.input((4, 8), signature=[-1, 8]), 5)
        assert graph_of(model, result).output_tensors[0].shape == (1, 5)

    @pytest.mark.parametrize(
        ("name", "shape", "message"),
        [
            ("imag", (1, 8, 8, 3), "no input 'imag'. Did you mean image?"),
            ("", (8, 8, 3), "needs 4 positive numbers"),
            ("", (1, 0, 8, 3), "needs 4 positive numbers"),
            ("", (1, 8, 8, 4), "cannot take that input shape: in operator 0 (CONV_2D), weights"),
            ("", (1, 10**6, 10**6, 3), "too large"),
        ],
    )
    def test_a_wrong_shape_is_refused(self, name, shape, message):
        with pytest.raises(InputError, match=re.escape(message)):
            graph_of(*self.dynamic(), input_shapes=((name, shape),))

    def test_a_flattened_map_does_not_pass_as_a_batch(self):
        model = ModelBuilder()
        result = model.dense(model.reshape(model.input((1, 4, 4, 2)), (1, -1)), 5)
        with pytest.raises(InputError, match="weights take 32 features"):
            graph_of(model, result, input_shapes=(("", (1, 8, 8, 2)),))


class TestFloatingPoint:
    def test_a_float_model_is_planned_on_the_cpu_under_a_warning(self):
        model, outputs = samples.classifier("float32")
        graph = graph_of(model, *outputs)
        assert len(ops_on(graph, "cpu")) == len(graph.part_order) == 9
        assert graph.notes[0].startswith("The NPU needs integer quantisation")

    def test_a_hybrid_model_is_called_one(self):
        model = ModelBuilder("float32")
        weights = model.constant(model.values((4, 8), "int8"), "int8", 0.01)
        result = model.op("FULLY_CONNECTED", [model.input((1, 8)), weights], model.tensor((1, 4)))
        assert "is hybrid" in graph_of(model, result).notes[0]
        assert ops_on(graph_of(model, result, assume_int8=True), "npu") == ["dense"]

    def test_float_inputs_and_outputs_alone_draw_no_warning(self):
        model = ModelBuilder()
        result = model.dequantize(
            model.conv(model.quantize(model.input((1, 4, 4, 3), "float32")), 8)
        )
        assert graph_of(model, result).notes == ()

    def test_assuming_int8_gives_the_quantised_models_parts_and_sizes(self):
        def outline(dtype):
            model, outputs = samples.classifier(dtype)
            graph = graph_of(model, *outputs, assume_int8=True)
            return [(p.op, p.target, p.output_tensor.size) for p in graph.part_order], graph.notes

        (assumed, notes), (real, none) = outline("float32"), outline("int8")
        assert assumed == real and "--assume-int8" in notes[0] and not none


def test_real_models_keep_their_stated_shapes(models):
    for path in sorted(models.glob("*.tflite")):
        stated = read_model(path)
        if not stated.is_compiled:
            graph = load_graph(path, as_device("ethos-u55-256"), ReadOptions())
            own = [tensor for tensor in graph.tensor_order if tensor.source is not None]
            assert [t.kept.shape if t.kept else t.shape for t in own] == [
                stated.subgraphs[0].tensors[t.source].shape for t in own
            ]


@pytest.mark.parametrize("code", ["REDUCE_ALL", "REDUCE_ANY"])
def test_a_logical_reduction_keeps_its_axes_if_told_to(code):
    model = ModelBuilder()
    x = model.input((1, 2, 2, 3), "bool")
    found = model.reduce(code, x, [2], keep_dims=True)
    joined = model.op("LOGICAL_AND", [x, found], model.like(x))
    graph = exact_graph(model, found, joined, device="ethos-u85-256")
    assert graph.output_tensors[0].shape == (1, 2, 1, 3)
