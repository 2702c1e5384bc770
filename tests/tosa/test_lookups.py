"""Rows chosen by computed indices, on a U85: our streams and Vela's."""

import subprocess

import pytest
from msgspec.structs import replace

import cascader
from cascader.commands.comparing import VELA
from cascader.commands.compiling import compile_plan
from cascader.containers.formats import parse_compiled
from cascader.containers.raw import npz
from cascader.errors import VerificationError
from cascader.program.steps import DmaStep
from tests.support.raw_runtime import run_call
from tests.support.tflite_models import ModelBuilder
from tests.support.tosa_cases import on

U85 = "ethos-u85-256"


def tokens(m, shape, rows):
    indices = m.input(shape, "int32")
    indices.values[...] = m.random.integers(0, rows, shape)
    return indices


def _embedding(m, _, count=8):
    indices = m.reshape(tokens(m, (count,), 50), (1, count))
    rows = m.reshape(m.gather(m.noise((1, 50, 24)), indices), (1, count, 1, 24))
    return m.conv(rows, 8, 1)


def _ranked(m, x):
    """The NPU computes both the table and the indices."""
    table = m.activation(x)
    return m.gather(table, m.argmax(m.transpose(table, 0, 2, 1), 2))


CASES = {
    "embedding": on((1, 4), _embedding),
    "one token": on((1, 4), lambda m, x: _embedding(m, x, 1)),
    "batches": on((3, 9, 5), lambda m, x: m.gather(x, tokens(m, (3, 4), 9))),
    "one of each batch": on((3, 9, 5), lambda m, x: m.gather(x, tokens(m, (3, 1), 9))),
    "computed": on((2, 9, 6), _ranked),
}


def lookups(program):
    return [step for step in program.steps if isinstance(step, DmaStep) and step.indexing]


def form(step):
    """Without its addresses."""
    indexing = step.indexing
    repeats = [each if each.times > 1 else 1 for each in step.repeats]
    return step.source.length, repeats, indexing.rows, indexing.row_bytes, indexing.skip_bytes


def by_vela(path, *flags):
    command = [*VELA, path, f"--accelerator-config={U85}", f"--output-dir={path.parent}", *flags]
    subprocess.run(command, check=True, capture_output=True)
    return next(path.parent.glob("*_vela.*")).read_bytes()


@pytest.mark.parametrize("mode", ["Sram_Only", "Dedicated_Sram"])
@pytest.mark.parametrize("name", CASES)
def test_the_rows_are_the_specifications(saved, name, mode):
    path, sample = saved(CASES[name])
    plan = cascader.plan(path, U85, memory_mode=mode)
    cascader.verify(path, plan)
    call, _ = npz.unpack(compile_plan(path, plan, container="raw").data)
    assert run_call(call, sample.inputs) == [each.tobytes() for each in sample.outputs]


@pytest.mark.parametrize("name", ["batches", "one of each batch"])
def test_the_transfer_is_the_one_that_vela_emits(saved, name):
    path, sample = saved(CASES[name])
    data = by_vela(path, "--output-format=raw", "--system-config=internal-default")
    (velas,), (ours,) = lookups(parse_compiled(data, "").program), lookups(cascader.plan(path, U85))
    assert form(ours) == form(velas)
    assert run_call(npz.unpack(data)[0], sample.inputs) == [sample.outputs[0].tobytes()]


def test_the_reshapes_around_an_embedding_cost_nothing(saved):
    plan = cascader.plan(saved(CASES["embedding"])[0], U85)
    assert [part.op for part in plan.parts if part.target == "npu"] == ["gather", "conv2d"]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda step: replace(step, kernel_wait=None),
        lambda step: replace(step, indexing=replace(step.indexing, rows=8)),
        lambda step: replace(step, indexing=replace(step.indexing, row_bytes=5)),
    ],
)
def test_a_wrong_transfer_fails(saved, spoil):
    path, _ = saved(CASES["computed"])
    plan = cascader.plan(path, U85)
    steps = tuple(spoil(step) if step in lookups(plan) else step for step in plan.steps)
    with pytest.raises(VerificationError):
        cascader.verify(path, replace(plan, steps=steps))


@pytest.mark.parametrize("count", [1, 6])
@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_a_tflite_embedding_is_litert_s(tmp_path, dtype, count):
    model = ModelBuilder()
    table = model.constant(model.values((40, 12)), "int8", 0.05, -3)
    operands = [table, model.input((1, count), dtype)]
    rows = model.op("GATHER", operands, model.like(table, (1, count, 12)), axis=0)
    path = model.save(tmp_path / "model.tflite", model.unary("TANH", rows))
    plan = cascader.plan(path, U85, strict=True)
    assert compile_plan(path, plan).verification.bit_exact
    (velas,), (ours,) = lookups(parse_compiled(by_vela(path), "").program), lookups(plan)
    assert form(ours) == form(velas)
    (gather,) = cascader.plan(path, "ethos-u55-128", own_kernels=["GATHER"]).fallbacks
    assert gather.op == "gather"
