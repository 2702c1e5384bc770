"""WHILE and IF, whose subgraphs are planned with the first, in the real TFLite Micro."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import cascader
from cascader.commands.compiling import compile_plan
from cascader.device.config import as_device
from cascader.errors import InputError, LimitError, VerificationError
from cascader.frontends.loader import load_graph
from cascader.frontends.rounds import Counting, count_rounds
from cascader.frontends.tflite.editing import EditableModel, pack
from cascader.frontends.tflite.model import decode_model
from cascader.options import ReadOptions
from cascader.program.plan_io import decode_plan, encode_plan
from tests.support import flow_models, mixed_models
from tests.support.commands import run
from tests.support.in_micro import runs_as_the_original
from tests.support.tflite_models import ModelBuilder

U55, U85 = "ethos-u55-128", "ethos-u85-256"


def saved(folder, make):
    model, outputs = make()
    return model.save(folder / "model.tflite", *outputs)


def codes(data):
    graphs = decode_model(data).subgraphs
    return [[each.custom_code or each.code for each in graph.operators] for graph in graphs]


@pytest.mark.parametrize(
    ("make", "device", "options", "on_cpu"),
    [
        ("refinement", U55, {}, {"while", "less"}),
        ("recurrence", U55, {"keep_inputs": True}, {"while", "less", "gather"}),
        ("swapping", U85, {"memory_mode": "Shared_Sram"}, {"while"}),
        ("open_ended", U85, {"separate_io_regions": True}, {"while"}),
        ("gated", "ethos-u65-256", {}, {"if", "greater"}),
        ("nested", U85, {}, {"while", "if"}),
        ("stateful", U85, {}, {"while"}),
    ],
)
def test_a_stored_plan_runs_its_subgraphs_on_the_npu(tmp_path, make, device, options, on_cpu):
    path = saved(tmp_path, getattr(flow_models, make))
    plan = decode_plan(encode_plan(cascader.plan(path, device, **options)))
    assert {part.op for part in plan.fallbacks} == on_cpu
    assert cascader.verify(path, plan).bit_exact
    verification = compile_plan(path, plan).verification
    assert verification.bit_exact and not verification.warnings
    runs_as_the_original(path, plan, inferences=5)


def test_a_subgraph_takes_no_name_of_the_firsts(tmp_path):
    """Plans of earlier versions find their layers' weights by name."""
    path = saved(tmp_path, flow_models.refinement)
    whole, laid_out = (
        load_graph(path, as_device(U55), ReadOptions(ignore_ops=ops)) for ops in (("WHILE",), ())
    )
    outer = [part for part in whole.part_order if part.op != "while"]
    assert all(part.layer == part.output_tensor.name for part in outer)
    assert any(part.layer.startswith("body2/") for part in laid_out.part_order)


def test_packed_operands_pass_through_a_loop(tmp_path):
    path = saved(tmp_path, flow_models.open_ended)
    plan = cascader.plan(path, "ethos-u65-256", separate_io_regions=True, cop_format="COP2")
    assert compile_plan(path, plan).verification.bit_exact


def test_the_time_counts_the_known_rounds_and_the_limit_is_held_to_that(tmp_path):
    path = saved(tmp_path, flow_models.recurrence)
    plan = cascader.plan(path, U55)
    middle = [part.op for part in plan.parts].index("while_body") + 1
    start, test, body = (
        sum(part.cycles for part in plan.parts[first:last])
        for first, last in ((0, 1), (1, middle), (middle, None))
    )
    assert plan.summary.path_cycles == start + 6 * test + 5 * body
    seconds = plan.device.seconds(plan.summary.path_cycles)
    assert cascader.plan(path, U55, max_latency=f"{seconds * 1.001:.9f}s").summary == plan.summary
    with pytest.raises(LimitError, match="--max-latency"):
        cascader.plan(path, U55, max_latency=f"{seconds * 0.999:.9f}s")


def test_a_loop_without_a_bound_meets_no_limit_on_latency(tmp_path):
    with pytest.raises(LimitError, match="cannot be judged: the time of a loop"):
        cascader.plan(saved(tmp_path, flow_models.open_ended), U55, max_latency="10s")


def test_nor_does_one_that_generated_c_leaves_to_a_function(tmp_path):
    path, result = saved(tmp_path, flow_models.swapping), tmp_path / "net.c"
    refusal = run("compile", path, "-d", U55, "-o", result, "--max-latency", "1s", status=3).stderr
    assert "cannot be judged: the time of WHILE" in refusal


@pytest.mark.parametrize(
    ("test", "start", "rounds"),
    [
        ([("LESS", [0, 2], 9)], [0, None], (7, True)),  # 0, 3, ... 18 are below 20
        ([("LESS", [0, 2], 9)], [20, None], (0, True)),
        ([("LESS", [0, 2], 8), ("LOGICAL_AND", [1, 8], 9)], [0, None], (7, False)),
        ([("LESS", [0, 2], 8), ("LOGICAL_OR", [1, 8], 9)], [0, None], None),
        ([("LESS", [0, 2], 9)], [None, None], None),
        ([("NOT_EQUAL", [0, 2], 9)], [2**31 - 10, None], None),  # it overflows first
    ],
)
def test_rounds_are_counted_from_a_counter_alone(test, start, rounds):
    body = Counting([0, 1], [3, 1], {2: 3}, [("ADD", [0, 2], 3)])
    assert count_rounds(Counting([0, 1], [9], {2: 20}, test), body, start) == rounds


def test_weights_that_are_operands_of_a_condition_go_into_its_arms(tmp_path):
    model = ModelBuilder()
    verdict, x = model.input((1,), "bool"), model.input((1, 16))
    weights, bias = model.filter(x, (16, 16), per_channel=False)
    arms = (
        lambda x, *constants: [model.op("FULLY_CONNECTED", [x, *constants], model.like(x))],
        lambda x, *_: [model.add(x, x)],
    )
    results = flow_models.condition(model, verdict, *arms, x, weights, bias)
    path = model.save(tmp_path / "model.tflite", *results)
    compiled = runs_as_the_original(path, cascader.plan(path, U55), inferences=6)
    assert codes(compiled.data) == [["IF"], ["ethos-u"], ["ethos-u"]]
    assert len(decode_model(compiled.data).subgraphs[0].operators[0].inputs) == 2


def test_a_loop_stays_whole_if_that_is_asked_for(tmp_path):
    path = saved(tmp_path, flow_models.swapping)
    plan = cascader.plan(path, U55, ignore_ops="WHILE")
    assert plan.summary.untimed_operators == ("WHILE",)
    assert codes(runs_as_the_original(path, plan).data)[1:] == [["LESS"], ["ADD", "ADD"]]


def test_a_body_that_spoils_what_outlasts_its_loop_fails_verification(tmp_path):
    """Vela's files do so: each subgraph has its addresses from zero."""
    path = saved(tmp_path, flow_models.swapping)
    data = compile_plan(path, cascader.plan(path, U55), verify=False).data
    model, edited = decode_model(data), EditableModel(data, schema).model
    offsets = model.metadata["OfflineMemoryAllocation"].view("<i4").copy()
    state = model.whole.operators[1].outputs
    offsets[3 + model.renumbered[2].inputs[1]] = offsets[3 + state[2]]
    edited.buffers[edited.metadata[0].buffer].data = offsets.view(np.uint8)
    (spoilt := tmp_path / "spoilt.tflite").write_bytes(pack(edited))
    with pytest.raises(VerificationError, match="overwrote it"):
        cascader.verify(path, spoilt)


def test_a_plan_whose_junctions_do_not_nest_is_refused(tmp_path):
    text = encode_plan(cascader.plan(saved(tmp_path, flow_models.swapping), U55))
    with pytest.raises(InputError, match="do not nest"):
        decode_plan(text.replace(b'"while_end"', b'"if_end"'))


def test_a_loop_with_a_variable_runs_whole_and_verifies(tmp_path):
    """LiteRT would not write the constant that it only passes on."""
    model = ModelBuilder()

    def body(_, x, kept):
        handle = model.op("VAR_HANDLE", [], model.tensor((), "resource", None), shared_name="last")
        model.op("ASSIGN_VARIABLE", [handle, x], [])
        return [model.op("READ_VARIABLE", [handle], model.like(x)), kept]

    x = model.dense(model.input((1, 16)), 16)
    results = flow_models.counted_loop(model, 2, body, x, model.constant_like(x, x.shape))
    path = model.save(tmp_path / "model.tflite", model.add(*results))
    plan = cascader.plan(path, U55)
    assert [p.reason for p in plan.fallbacks] == [
        "it runs whole, since its subgraphs use variables"
    ]
    assert compile_plan(path, plan).verification.bit_exact


def test_a_slice_of_a_computed_size_does_not_fit_tflite_micro(tmp_path):
    model = ModelBuilder()
    x, size = model.dense(model.input((1, 16)), 16), model.input((2,), "int32")
    piece = model.like(x, (1, 1), signature=(1, -1))
    model.op("SLICE", [x, model.constant([0, 0]), size], piece)
    with pytest.raises(LimitError, match="resizes no tensor"):
        cascader.plan(model.save(tmp_path / "model.tflite", piece), U55)


def test_cascader_vela_does_not_pass_on_a_loop_that_spoils_its_state(tmp_path):
    path = saved(tmp_path, mixed_models.loop)
    result = run("vela", path, "--accelerator-config", U85, "--output-dir", tmp_path)
    assert "Vela's own file fails verification" in result.stderr
    assert cascader.verify(path, tmp_path / "model_vela.tflite").bit_exact
