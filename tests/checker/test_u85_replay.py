"""Vela's U85 streams run on silicon, so replaying them tests our reading of what only a U85 has."""

import pytest
from msgspec.structs import replace

import cascader
from benchmarks.drawing_u85 import u85_drawings
from benchmarks.proven import combinations_in, compiled_by_vela, model_of, read_evidence
from cascader.backends.proven import evidence_path
from cascader.containers.formats import parse_compiled
from cascader.errors import VerificationError
from cascader.operators.geometry import Shape
from cascader.operators.npu import Kind, StoredOrder
from cascader.program.steps import Accumulators, NpuStep

DRAWINGS = {f"{each.name}, {each.dtype}": each for each in u85_drawings(True)}
CHAIN = "chain of 2 links, looked up, int8"
PRODUCT = "BATCH_MATMUL of a batch, int8"
RESIZE = "RESIZE_NEAREST_NEIGHBOR by 2.6, int8"
TRANSPOSED = "a convolution, transposed to (0, 3, 1, 2), int8"
REVERSED = "a convolution, reversed along 3, int8"
KEPT = "CONV_2D, stride 4, int8"

# Each model, and what a step of Vela's for it must have.
FEATURES = {
    CHAIN: lambda step: len(step.chain) == 2,
    "few weights, kernel 1, 1 pixels a side, int16": lambda step: step.fast_weights,
    "FULLY_CONNECTED, int8": lambda step: step.fast_weights,
    "many sparse weights, kernel 3, 16 pixels a side, int8": lambda step: step.sparse,
    KEPT: lambda step: step.accumulators is Accumulators.KEPT,
    PRODUCT: lambda step: step.operation.kind is Kind.MATMUL,
    "BATCH_MATMUL, adjoint, int16": lambda step: step.operation.kind is Kind.MATMUL,
    RESIZE: lambda step: step.operation.kind is Kind.RESIZE,
    "bilinear of (1, 4, 4, 16), int16": lambda step: step.operation.kind is Kind.RESIZE,
    TRANSPOSED: lambda step: step.operation.transpose is StoredOrder.CHW,
    "a max pool, transposed to (0, 2, 3, 1), int16": lambda step: step.operation.rearranges,
    REVERSED: lambda step: step.operation.reverse == 2,
    "a copy, reversed along 1, uint8": lambda step: step.operation.reverse is not None,
    "LESS, int8": lambda step: step.operation.kind is Kind.GT,
}


@pytest.fixture(scope="module")
def by_vela(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vela")

    def compiled(name, macs=256):
        path, drawing = folder / "model.tflite", DRAWINGS[name]
        path.write_bytes(model_of(drawing))
        data = compiled_by_vela(path.read_bytes(), f"ethos-u85-{macs}", drawing.flags, folder)
        return path, parse_compiled(data, "Vela's")

    return compiled


def having(compiled, name):
    return [s for s in compiled.program.steps if isinstance(s, NpuStep) and FEATURES[name](s)]


@pytest.mark.parametrize("name", FEATURES)
def test_velas_stream_reproduces_the_reference(by_vela, name):
    path, compiled = by_vela(name)
    assert having(compiled, name)
    assert cascader.verify(path, compiled).bit_exact


@pytest.mark.parametrize("macs", [128, 512, 1024, 2048])
def test_attention_on_every_other_size(by_vela, macs):
    assert cascader.verify(*by_vela("attention, int8", macs)).bit_exact


def operating(**fields):
    return lambda step: replace(step, operation=step.operation.but(**fields))


def stepping(**fields):
    return lambda step: replace(step, **fields)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (CHAIN, lambda step: replace(step, chain=step.chain[:1]), "differ"),
        (CHAIN, lambda step: replace(step, chain=step.chain * 2), "chains over 4 operations"),
        (PRODUCT, operating(ifm2_zero_point=50), "differ"),
        (PRODUCT, stepping(sparse=True), "fast or sparse weights"),
        (
            PRODUCT,
            stepping(micro_block=Shape(1, 2, 16), block=Shape(1, 2, 16)),
            "micro-block that cannot",
        ),
        (RESIZE, stepping(phase=(0, 0)), "differ|declares"),
        (RESIZE, stepping(block=Shape(2, 2, 16)), "too large for a resize"),
        (REVERSED, operating(reverse=None), "differ"),
        (REVERSED, stepping(block=Shape(2, 2, 32)), "reverses its channels in blocks"),
        (TRANSPOSED, operating(reverse=0), "as the NPU cannot"),
        (KEPT, stepping(accumulators=Accumulators.ZERO), "differ"),
    ],
)
def test_a_changed_step_fails(by_vela, name, change, message):
    path, compiled = by_vela(name)
    chosen = having(compiled, name)[-1]
    steps = tuple(change(step) if step is chosen else step for step in compiled.program.steps)
    changed = replace(compiled, program=compiled.program._replace(steps=steps))
    with pytest.raises(VerificationError, match=message):
        cascader.verify(path, changed)


def test_the_evidence_names_models_that_draw_it(tmp_path):
    evidence = read_evidence(evidence_path("u85"))
    assert {model for _, model in evidence.values()} <= DRAWINGS.keys()
    for name in (CHAIN, KEPT):
        found = combinations_in(
            compiled_by_vela(model_of(DRAWINGS[name]), "ethos-u85-256", (), tmp_path)
        )
        assert {key for key, (_, model) in evidence.items() if model == name} <= found
        assert found <= evidence.keys()
