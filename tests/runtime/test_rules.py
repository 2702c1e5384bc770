"""The rules of the runtimes: files keep them, and `verify` notices one that does not."""

import flatbuffers
import pytest
from ai_edge_litert import schema_py_generated as schema
from msgspec.structs import replace

import cascader
from cascader.commands.compiling import compile_plan
from cascader.commands.verifying import verify
from cascader.containers.formats import parse_compiled
from cascader.containers.tflite import outline
from cascader.device.config import EthosuDeviceConfig
from cascader.device.memory import Memory
from cascader.errors import VerificationError
from cascader.program.steps import CpuStep
from cascader.search import arrangements
from tests.support import mixed_models, sample_models
from tests.support.in_micro import runs_as_the_original

DEDICATED = EthosuDeviceConfig("ethos-u65-256", memory_mode="Dedicated_Sram").device


def planned(folder, make, device="ethos-u55-128", **options):
    model, outputs = make()
    path = model.save(folder / "model.tflite", *outputs)
    options |= {"exact_only": True, "ignore_ops": mixed_models.ON_CPU, "without": ("reorder",)}
    return path, cascader.plan(path, device, **options)


def edited(data, edit):
    model = schema.ModelT.InitFromPackedBuf(data, 0)
    edit(model)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return parse_compiled(bytes(builder.Output()), "edited")


def fails_only_if_sealed(path, plan, message, edit=lambda model: None):
    """Vela's files claim nothing, and get a warning."""

    def unsealed(model):
        edit(model)
        model.metadata.pop()

    data = compile_plan(path, plan, verify=False).data
    with pytest.raises(VerificationError, match=message):
        verify(path, edited(data, edit))
    found = verify(path, edited(data, unsealed))
    assert found.bit_exact
    assert message in found.warnings[0]
    assert "see the warnings" in found.verdict


@pytest.mark.parametrize("make", mixed_models.MIXED, ids=lambda make: make.__name__)
def test_a_file_verifies_and_its_tensors_force_its_order(tmp_path, make):
    """An operator without data, or without a result, has no tensor that could place it."""
    compiled = compile_plan(*planned(tmp_path, make, keep_inputs=True, optimise="size"))
    assert (compiled.verification.bit_exact, compiled.verification.warnings) == (True, ())
    operators = parse_compiled(compiled.data, "compiled").operators
    if make is mixed_models.two_variables:
        assert sum(operator.on_npu for operator in operators) == 2  # its second read splits them
        return
    ancestors = []
    for operator in operators:
        parents = [i for i, other in enumerate(operators) if {*other.outputs} & {*operator.inputs}]
        ancestors.append({*parents}.union(*(ancestors[parent] for parent in parents)))
    for later, second in enumerate(operators):
        for earlier, first in enumerate(operators[:later]):
            if first.outputs and (first.on_npu or second.on_npu):
                assert earlier in ancestors[later]


def test_a_region_that_could_overtake_the_cpu_is_noticed(tmp_path):
    def edit(model):
        last = model.subgraphs[0].operators[-1]
        last.inputs = last.inputs[:4]

    fails_only_if_sealed(*planned(tmp_path, mixed_models.side_output), "No tensor keeps", edit)


def test_a_cpu_operator_that_could_overtake_the_npu_is_noticed(tmp_path):
    def edit(model):
        graph = model.subgraphs[0]
        graph.operators[-1].inputs = graph.inputs

    fails_only_if_sealed(*planned(tmp_path, mixed_models.late_conversions), "No tensor keeps", edit)


@pytest.mark.parametrize(
    ("make", "options"),
    [(mixed_models.state_then_cpu, {}), (mixed_models.cpu_after, {"keep_inputs": True})],
)
def test_without_the_last_operator_scratch_would_spoil_what_is_kept(
    tmp_path, monkeypatch, make, options
):
    path, plan = planned(tmp_path, make, optimise="size", **options)
    monkeypatch.setattr(outline._Chain, "_is_unguarded", lambda *_: False)
    with pytest.raises(AssertionError):
        runs_as_the_original(path, plan)
    if not options:
        fails_only_if_sealed(path, plan, "may lend the memory of state")


def test_a_wide_tensor_in_a_region_of_its_own_is_noticed(tmp_path, monkeypatch):
    path, plan = planned(tmp_path, mixed_models.sixteen_bits, separate_io_regions=True)
    assert plan.runtime.fixed_io == (*plan.model.inputs, *plan.model.outputs)
    monkeypatch.setattr(outline, "_without_a_region", lambda *_: ())
    fails_only_if_sealed(path, plan, "gives the driver in elements")


def test_fast_memory_holds_nothing_between_calls(tmp_path):
    path, plan = planned(tmp_path, mixed_models.cpu_between, DEDICATED)
    steps = [(at, step) for at, step in enumerate(plan.steps) if hasattr(step, "ofm")]
    (cpu,) = (at for at, step in enumerate(plan.steps) if isinstance(step, CpuStep))
    before = {step.ofm.buffer for at, step in steps if at < cpu}
    (held,) = before & {m.buffer for at, step in steps if at > cpu for m in step.inputs}
    assert plan.buffers[held].memory is Memory.DRAM
    buffers = list(plan.buffers)
    buffers[held] = replace(buffers[held], memory=Memory.SRAM, offset=plan.summary.sram_bytes)
    fails_only_if_sealed(path, replace(plan, buffers=tuple(buffers)), "left in fast memory")


def test_a_plan_that_no_tensor_can_order_compiles_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(arrangements, "loose_ends_outside", tuple)
    path, plan = planned(tmp_path, mixed_models.two_variables)
    runs_as_the_original(path, plan)
    assert "may run them in another" in plan.runtime.warnings[0]
    assert "No tensor keeps" in compile_plan(path, plan).verification.warnings[0]


@pytest.mark.parametrize("container", ["tflite", "raw", "c"])
def test_variables_that_a_u85_takes_over_start_at_rest_and_need_no_cpu(tmp_path, container):
    path, plan = planned(tmp_path, sample_models.streaming, "ethos-u85-256")
    assert (plan.runtime.operators, plan.runtime.resource_variables) == (("ethos-u",), 0)
    compiled = compile_plan(path, plan, container=container)
    assert compiled.verification.bit_exact
    if container == "tflite":
        assert len(schema.ModelT.InitFromPackedBuf(compiled.data, 0).subgraphs) == 1


def test_resource_variables_take_no_room_in_the_plan(tmp_path):
    path, plan = planned(tmp_path, mixed_models.two_variables)
    homes = [b for b in plan.buffers if plan.tensors[b.tensor].name in ("first", "second")]
    assert [home.memory for home in homes] == [Memory.IO] * 2
    assert verify(path, plan).bit_exact
