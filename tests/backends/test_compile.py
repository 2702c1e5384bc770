"""Compiled files: that they hold the plan, compute the model, and suit the runtime."""

import re
from functools import cache
from pathlib import Path
from random import Random

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ethosu.vela import api
from flatbuffers import flexbuffers
from msgspec.structs import replace

import cascader
from cascader.backends.emission import generate_payload
from cascader.backends.payload import read_payload
from cascader.backends.regions import region_of, tile_registers
from cascader.backends.u55 import encode
from cascader.backends.u55.commands import COMMANDS
from cascader.commands.compiling import compile_plan
from cascader.commands.inspecting import inspect_compiled
from cascader.commands.planning import Planner
from cascader.commands.verifying import verify
from cascader.containers.formats import parse_compiled
from cascader.device.config import EthosuDeviceConfig
from cascader.device.memory import Memory
from cascader.errors import CascaderError, InputError
from cascader.operators.npu import Scale
from cascader.options import ReadOptions
from cascader.program.steps import TABLE_BUFFER, CpuStep, DmaStep, NpuStep
from tests.support import sample_models
from tests.support.arm_generator import accelerator, arms_payload, describe
from tests.support.random_models import random_model
from tests.support.tampering import FLIPS
from tests.support.tflite_models import ModelBuilder

TE_FILES = Path(__file__).parents[1] / "data" / "te"
SYSTEMS = [
    ("ethos-u55-32", "Sram_Only"),
    ("ethos-u55-64", "Shared_Sram"),
    ("ethos-u55-128", "Shared_Sram"),
    ("ethos-u55-256", "Shared_Sram"),
    ("ethos-u65-256", "Shared_Sram"),
    ("ethos-u65-512", "Dedicated_Sram"),
]


def device_of(system):
    return EthosuDeviceConfig(system[0], memory_mode=system[1]).device


def planned(path, system=SYSTEMS[3], **options):
    return cascader.plan(path, device_of(system), exact_only=True, **options)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A residual cascade, a table, a CPU operator that a tensor outlives, and a softmax."""
    model = ModelBuilder()
    x = model.conv(model.input((1, 24, 20, 3), name="picture"), 16)
    wide = model.depthwise(model.conv(x, 48, 1, activation="relu6"))
    x = model.unary("LOGISTIC", model.add(x, model.conv(wide, 16, 1)))
    x = model.average_pool(model.max_pool(x), 3, 1, "same")
    x = model.add(x, model.on_cpu(model.conv(x, 16)))
    x = model.dense(model.reshape(model.conv(x, 40, 3, 2), (1, -1)), 10)
    signature = schema.SignatureDefT(signatureKey="serving", inputs=[], outputs=[])
    result = model.softmax(x)
    signature.inputs.append(schema.TensorMapT(name="image", tensorIndex=0))
    signature.outputs.append(schema.TensorMapT(name="scores", tensorIndex=result.index))
    model.model.signatureDefs = [signature]
    model.model.buffers.append(schema.BufferT(data=np.frombuffer(b"cat\ndog", np.uint8)))
    model.model.metadata = [schema.MetadataT(name="labels", buffer=len(model.model.buffers) - 1)]
    return model.save(tmp_path_factory.mktemp("compile") / "mixed.tflite", result)


@cache
def three_plans(path, system):
    planner = Planner(path, device_of(system), ReadOptions(exact_only=True))
    points = planner.frontier
    return [planner.choose(p.sram_bytes) for p in (points[0], points[len(points) // 2], points[-1])]


def compiled_form(path, plan):
    return parse_compiled(compile_plan(path, plan, verify=False).data, "compiled")


def at_addresses(program):
    """The NPU's steps, with memories for buffers, and nothing that registers leave out."""

    def span(each):
        if each.buffer == TABLE_BUFFER:
            return each
        buffer = program.buffers[each.buffer]
        return buffer.memory, buffer.offset + each.offset, each.length

    def box(each):
        buffer = program.buffers[each.buffer]
        return replace(each, buffer=buffer.memory, tiles=tile_registers(each, buffer.offset))

    for step in program.steps:
        if isinstance(step, DmaStep):
            yield replace(
                step, source=span(step.source), destination=span(step.destination), part=0
            )
        elif isinstance(step, NpuStep):
            yield replace(
                step,
                operation=in_effect(step),
                ifm=box(step.ifm),
                ofm=box(step.ofm),
                ifm2=step.ifm2 and box(step.ifm2),
                weights=[*map(span, step.weights)],
                scales=[*map(span, step.scales)],
                part=0,
                origin=None,
            )


def in_effect(step):
    """A scale or a clamp may be left unsaid, or said although it changes nothing."""
    operation = step.operation
    return replace(
        operation,
        output_scale=encode.output_scale(operation, any(step.padding)),
        clamp=encode.activation_fields(operation, step.table_slot),
    )


@pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system[0])
def test_a_compiled_file_is_its_plan_and_computes_its_model(mixed, system):
    for plan in three_plans(mixed, system):
        compiled = compiled_form(mixed, plan)
        assert [*at_addresses(compiled.program)] == [*at_addresses(plan.program)]
        found = inspect_compiled(compiled, plan.device).summary
        for figure in ("sram_bytes", "dram_bytes", "cycles", "command_bytes"):
            assert getattr(found, figure) == getattr(plan.summary, figure)
        assert verify(mixed, compiled).bit_exact


@pytest.mark.parametrize("system", SYSTEMS, ids=lambda system: system[0])
def test_arms_generator_accepts_our_steps_and_writes_the_same_commands(mixed, system):
    for plan in three_plans(mixed, system):
        npu = plan.device.npu
        places = {b.id: (region_of(plan.device, b), b.offset) for b in plan.buffers}
        steps = [step for step in plan.steps if not isinstance(step, CpuStep)]
        operations = [describe(step, npu, places) for step in steps]
        words = api.npu_generate_register_command_stream(operations, accelerator(npu))
        assert len(words) > len(steps)
        ours, arms = (make(steps, npu, places) for make in (generate_payload, arms_payload))
        assert ours[:29] == arms[:29]
        assert but_arithmetic(ours) == but_arithmetic(arms)


def but_arithmetic(payload):
    commands = COMMANDS.read(read_payload(payload).commands)
    arithmetic = re.compile("ACTIVATION.*|.*_SCALE|IFM2_SCALAR")
    return [
        (each.name, value) for each, value, _ in commands if not arithmetic.fullmatch(each.name)
    ]


@pytest.mark.parametrize("seed", range(12))
def test_tangles_of_views_and_forks_compile(tmp_path, seed):
    model, outputs = random_model(seed)
    path = model.save(tmp_path / "random.tflite", *outputs)
    plan = planned(path, SYSTEMS[seed % 6], optimise="size", own_kernels=["L2_NORMALIZATION"])
    compiled = compiled_form(path, plan)
    assert [*at_addresses(compiled.program)] == [*at_addresses(plan.program)]
    assert verify(path, compiled).bit_exact


@pytest.mark.parametrize("sample", sample_models.SAMPLES, ids=lambda sample: sample.__name__)
def test_each_kind_of_model_compiles(tmp_path, sample):
    model, outputs = sample()
    path = model.save(tmp_path / "sample.tflite", *outputs)
    assert compile_plan(path, planned(path)).verification.bit_exact


def test_a_folded_parameter_of_a_cpu_operator_is_written(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.input((1, 4, 4, 8)), 8)
    shape = model.pack([model.constant(1), model.constant(128)], 0)
    flat = model.op("RESHAPE", [x, shape], model.like(x, (1, 128)))
    path = model.save(tmp_path / "folded.tflite", flat)
    compiled = compiled_form(path, planned(path, ignore_ops=("RESHAPE",)))
    _, offset, length = compiled.tensors[compiled.operators[-1].inputs[1]].span
    assert np.frombuffer(compiled.flash[offset : offset + length], "<i4").tolist() == [1, 128]


def test_another_input_shape_is_compiled_in(tmp_path):
    model = ModelBuilder()
    path = model.save(
        tmp_path / "open.tflite", model.on_cpu(model.conv(model.input((1, 8, 8, 3)), 8))
    )
    result = compile_plan(path, planned(path, input_shape=(("", (1, 12, 10, 3)),)))
    compiled = parse_compiled(result.data, "compiled")
    assert compiled.tensors[compiled.outputs[0]].shape == (1, 12, 10, 8)
    assert result.verification.bit_exact


def test_separate_inputs_and_outputs_are_regions_outside_the_arena(mixed):
    plan = planned(mixed, separate_io_regions=True, optimise="size")
    compiled = compiled_form(mixed, plan)
    ends = [compiled.tensors[index].span for index in (*compiled.inputs, *compiled.outputs)]
    assert {compiled.program.buffers[span.buffer].memory for span in ends} == {Memory.IO}
    assert compiled.program.extent_bytes(Memory.SRAM) == plan.summary.sram_bytes
    assert compiled.command_bytes == plan.summary.command_bytes
    assert verify(mixed, compiled).bit_exact


@pytest.mark.parametrize("system", [SYSTEMS[3], SYSTEMS[5]], ids=lambda system: system[1])
def test_the_file_is_what_the_runtime_expects(mixed, system):
    plan = three_plans(mixed, system)[0]
    data = compile_plan(mixed, plan, verify=False).data
    model, original = (schema.ModelT.InitFromPackedBuf(d, 0) for d in (data, mixed.read_bytes()))
    graph, source = model.subgraphs[0], original.subgraphs[0]
    metadata = {entry.name: bytes(model.buffers[entry.buffer].data) for entry in model.metadata}
    version, subgraphs, count, *offsets = np.frombuffer(metadata[b"OfflineMemoryAllocation"], "<i4")
    assert (version, subgraphs, count, len(offsets)) == (0, 1, len(graph.tensors), count)
    assert metadata[b"labels"] == b"cat\ndog"

    codes = [model.operatorCodes[operator.opcodeIndex] for operator in graph.operators]
    assert [code.customCode for code in codes] == [b"ethos-u", None, b"ethos-u"]
    assert len(model.operatorCodes) == 2
    arena_bytes = plan.summary.dram_bytes or plan.summary.sram_bytes
    for operator in graph.operators[::2]:
        assert flexbuffers.Loads(bytes(operator.customOptions)) == 1
        commands, constants, arena, fast = (graph.tensors[i] for i in operator.inputs[:4])
        for tensor in (commands, constants):
            assert data.index(bytes(model.buffers[tensor.buffer].data)) % 16 == 0
        assert bytes(model.buffers[commands.buffer].data[:4]) == b"COP1"
        assert (arena.shape[0], fast.shape[0]) == (arena_bytes, plan.summary.sram_bytes)
        beyond = plan.summary.dram_bytes  # so that a driver with no fast memory can use the tensor
        assert [offsets[i] for i in operator.inputs[:4]] == [-1, -1, 0, beyond]

    (signature,) = model.signatureDefs
    for side in ("inputs", "outputs"):
        ((index,), (old,), (entry,)) = (getattr(each, side) for each in (graph, source, signature))
        kept, was = graph.tensors[index], source.tensors[old]
        assert entry.tensorIndex == index
        assert (kept.name, kept.type, [*kept.shape]) == (was.name, was.type, [*was.shape])
        assert kept.quantization.scale == was.quantization.scale
        assert kept.quantization.zeroPoint == was.quantization.zeroPoint


@pytest.mark.parametrize(("stale", "kept"), [(["scores"], [b"scores"]), (["a", "b"], [])])
def test_a_signature_that_points_inside_the_model_is_mended(tmp_path, stale, kept):
    model = ModelBuilder()
    inner = model.conv(model.input((1, 4, 4, 3)), 4)
    entries = [schema.TensorMapT(name=name, tensorIndex=inner.index) for name in stale]
    model.model.signatureDefs = [schema.SignatureDefT(signatureKey="serving", outputs=entries)]
    path = model.save(tmp_path / "model.tflite", model.conv(inner, 4))
    data = compile_plan(path, Planner(path, "ethos-u55-256").choose()).data
    compiled = schema.ModelT.InitFromPackedBuf(data, 0)
    (result,) = compiled.subgraphs[0].outputs
    found = [(entry.name, entry.tensorIndex) for entry in compiled.signatureDefs[0].outputs or ()]
    assert found == [(name, result) for name in kept]


def test_tflite_micro_allocates_the_plans_arena(mixed, capfd):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    plan = three_plans(mixed, SYSTEMS[3])[-1]
    model = schema.ModelT.InitFromPackedBuf(compile_plan(mixed, plan, verify=False).data, 0)
    # The wheel has no NPU driver. PACK takes any operands, and so gives them the same lifetimes.
    for code in filter(lambda code: code.customCode, model.operatorCodes):
        code.builtinCode = code.deprecatedBuiltinCode = schema.BuiltinOperator.PACK
    for operator in model.subgraphs[0].operators:
        operator.customOptions = None
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    interpreter = runtime.Interpreter.from_bytes(bytes(builder.Output()), arena_size=1 << 20)
    interpreter.print_allocations()
    head_bytes = -(-plan.summary.sram_bytes // 16) * 16
    assert f"Arena allocation head {head_bytes} bytes" in capfd.readouterr().err


@pytest.mark.parametrize("kind", FLIPS)
def test_a_flipped_bit_fails_verification(mixed, kind):
    compiled = compiled_form(mixed, three_plans(mixed, SYSTEMS[3])[-1])
    for seed in range(6):
        with pytest.raises(CascaderError):
            verify(mixed, parse_compiled(FLIPS[kind](compiled, Random(seed)), "flipped"))


def test_the_same_plan_gives_the_same_bytes(mixed):
    first, second = (compile_plan(mixed, planned(mixed), verify=False).data for _ in range(2))
    assert first == second


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ifm_zero_point": 70000}, "70000 does not fit"),
        ({"output_scale": Scale(3, 1)}, "one scale for all channels"),
        ({"accumulator_bits": 40}, "40-bit accumulators"),
    ],
)
def test_what_the_registers_cannot_say_is_refused(mixed, change, message):
    plan = three_plans(mixed, SYSTEMS[3])[-1]
    steps = [
        replace(s, operation=replace(s.operation, **change)) if getattr(s, "weights", ()) else s
        for s in plan.steps
    ]
    with pytest.raises(InputError, match=f"Part .* cannot be compiled: .*{message}"):
        compile_plan(mixed, replace(plan, steps=tuple(steps)), verify=False)


def test_a_model_with_nothing_for_the_npu_is_refused(tmp_path):
    model = ModelBuilder("float32")
    path = model.save(tmp_path / "float.tflite", model.conv(model.input((1, 4, 4, 3)), 8))
    with pytest.raises(InputError, match="nothing runs on the NPU"):
        compile_plan(path, planned(path))
    with pytest.raises(InputError, match="Quantise the model"):
        compile_plan(path, planned(path, assume_int8=True))
