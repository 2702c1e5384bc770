"""By default nothing is asked of the hardware that Arm's compilers do not ask."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace

import cascader
from benchmarks.drawing import drawings
from benchmarks.proven import combinations_in, compiled_by_vela, model_of, read_evidence
from cascader.backends.combinations import combinations_of, stride_kinds
from cascader.backends.emission import generate_payload
from cascader.backends.payload import read_payload
from cascader.backends.proven import admits, evidence_path, unproven_steps
from cascader.backends.u55.decode import decode_steps
from cascader.commands.compiling import compile_plan
from cascader.commands.opening import opened
from cascader.containers.compiled import PROVEN_DESCRIPTION
from cascader.containers.formats import parse_compiled
from cascader.device.config import as_device
from cascader.device.memory import Layout
from cascader.errors import InputError, VerificationError
from cascader.frontends.loader import load_graph
from cascader.operators.geometry import Padding, Shape, Window
from cascader.operators.npu import Kind, Operation
from cascader.options import ReadOptions
from cascader.program.plan_io import read_plan
from cascader.program.steps import FeatureMap, NpuStep, Tiles
from tests.support.arm_generator import arms_payload
from tests.support.commands import run, words
from tests.support.on_npu import exact_parts, reason
from tests.support.plans import DEVICE
from tests.support.tflite_models import ModelBuilder

NPU = as_device(DEVICE).npu
RELEASED = Path(__file__).parents[1] / "data" / "released" / "79323f9"
AB_START = 0x012D
POOL = Operation(Kind.MAX_POOL, "int8", "int8", Window(3, 3))


def box(height, offset=0, layout=Layout.NHWC, above=None):
    """Rows of 8 pixels of 16 channels, of which `above` lie before a seam."""
    tiles = Tiles(above or height, above or height, 8, (offset, 0, 0, 0))
    return FeatureMap(
        0, Shape(height, 8, 16), layout, tiles, 128, 16, 1 if layout == "NHWC" else 128
    )


def test_a_step_is_described_by_what_meets_in_each_unit():
    ifm = box(3, 256, Layout.NHCWB16, above=1)
    step = NpuStep(POOL, ifm, box(1, 4096), Shape(2, 8, 16), padding=Padding(0, 1, 0, 1))
    assert set(combinations_of(step)) == {
        "max_pool from int8 to int8",
        "max_pool of 8 bits",
        "results with double rounding",
        "max_pool window, padded",
        "max_pool ifm of 8 bits in NHCWB16, tiled in height, padded",
        "max_pool ofm of 8 bits in NHWC",
    }
    assert unproven_steps(NPU, [step]) == {}
    in_nhwc = replace(step, ifm=box(3, 256, above=1))
    assert unproven_steps(NPU, [step, in_nhwc]) == {
        "max_pool ifm of 8 bits in NHWC, tiled in height, padded": [1]
    }


@pytest.mark.parametrize(
    ("axes", "kinds"),
    [
        ([(4, 100), (3, 20), (8, 1)], ()),
        ([(1, 0), (3, 8), (8, 1)], ()),
        ([(4, 0), (3, 8), (8, 1)], ("a stride of 0",)),
        ([(4, -24), (3, 8), (8, 1)], ("a negative stride",)),
        ([(4, 8), (3, 32), (8, 1)], ("transposed strides",)),
        ([(4, 100), (3, 7), (8, 1)], ("overlapping strides",)),
        ([(4, 23), (3, 8), (8, 1)], ("overlapping strides",)),
    ],
)
def test_kinds_of_stride(axes, kinds):
    assert stride_kinds(*axes) == kinds


@pytest.mark.parametrize("name", ["ethos-u55-32", "ethos-u65-256", "ethos-u65-512"])
def test_only_bricks_wrap(name):
    npu, add = as_device(name).npu, Operation(Kind.ADD, "int16", "int16", ifm2_dtype="int16")
    for operation, role in [(POOL, "ifm"), (POOL, "ofm"), (add, "ifm"), (add, "ifm2")]:
        assert admits(npu, operation, role, Layout.NHCWB16, True)
        assert admits(npu, operation, role, Layout.NHWC, False)
        assert not admits(npu, operation, role, Layout.NHWC, True)


def test_the_evidence_names_models_that_draw_it(tmp_path):
    """Those that are hardest to draw: the rings of elementwise operands."""
    evidence = read_evidence(evidence_path(NPU.family))
    models = {f"{each.name}, {each.dtype}": each for each in drawings()}
    assert {model for _, model in evidence.values()} <= models.keys()
    rings = [each for each in evidence if each.startswith("elementwise") and "tiled" in each]
    assert len(rings) >= 6
    for combination in rings:
        drawing = models[evidence[combination][1]]
        compiled = compiled_by_vela(model_of(drawing), DEVICE, drawing.flags, tmp_path)
        assert combination in combinations_in(compiled)


def test_banks_hold_the_whole_of_a_tall_block():
    """Arm's own generator would size them for the one row, which Vela never lets it do."""
    copy = Operation(Kind.AVERAGE_POOL, "int8", "int8")

    def found(generate, rows):
        """In our commands, with the first bank of accumulators that `generate` chooses."""
        steps, places = [NpuStep(copy, box(1), box(1, 4096), Shape(rows, 16, 16))], {0: (1, 0)}
        ours, theirs = (
            np.frombuffer(each(steps, NPU, places), "<u4").copy()
            for each in (generate_payload, generate)
        )
        ours[ours & 0xFFFF == AB_START] = theirs[theirs & 0xFFFF == AB_START]
        decoded = decode_steps(read_payload(ours.tobytes()), lambda *_: (0, 0))
        return list(unproven_steps(NPU, decoded))

    assert found(arms_payload, 16) == ["accumulator banks sized for one row under a taller block"]
    assert found(arms_payload, 2) == found(generate_payload, 16) == []


def _padded(model):
    return model.pad(model.input((1, 40, 40, 3)), [(0, 0), (1, 2), (0, 30), (2, 13)], 7)


def _arg_max(model):
    inputs = [model.input((1, 5, 4, 9), "uint8"), model.constant(3)]
    return model.op("ARG_MAX", inputs, model.tensor((1, 5, 4), "int32"), output_type=2)


DETOURS = {
    "a stride of 0": _padded,
    "ifm of 8 bits in NHWC, a stride of 0": lambda m: m.tile(m.input((1, 2, 3, 4)), (1, 5, 6, 1)),
    "transposed strides": lambda m: m.transpose(m.input((1, 5, 6, 7)), (0, 3, 1, 2)),
    "an input zero point": lambda m: m.reduce("MEAN", m.input((1, 5, 4, 24)), [3]),
    "sub from uint8 to int16": _arg_max,
}


@pytest.mark.parametrize("construct", DETOURS)
def test_a_layer_takes_a_proven_way_unless_another_is_allowed(construct, tmp_path):
    model = ModelBuilder()
    result = DETOURS[construct](model)
    assert exact_parts(model, result)
    path = model.save(tmp_path / "model.tflite", result)
    assert unproven_steps(NPU, cascader.plan(path, DEVICE, strict=True).steps) == {}
    allowed = cascader.plan(path, DEVICE, allow_unproven=True)
    assert any(construct in each for each in allowed.unproven)


def test_windows_that_overlap_in_memory_are_gathered_in_runs_of_channels():
    model = ModelBuilder()
    result = model.conv(model.input((1, 1, 995, 1)), 4, (1, 25), (1, 10), "valid")
    parts = exact_parts(model, result, rewrites=())
    assert [part.task.reads[0].shape.depth for part in parts] == [10, 10, 5, 25]


def test_a_strided_pool_of_one_tap_stays_on_the_u85(tmp_path):
    model = ModelBuilder()
    path = model.save(tmp_path / "m.tflite", model.average_pool(model.input((1, 9, 8, 8)), 1, 2))
    plan = cascader.plan(path, "ethos-u85-256", strict=True)
    assert compile_plan(path, plan).verification.bit_exact


def test_a_layer_with_no_proven_way_goes_to_the_cpu():
    model = ModelBuilder("uint8")
    a = model.input((1, 4, 4, 8))
    result = model.op("MUL", [a, a], model.tensor(a.shape, "int16"), fused_activation_function=0)
    assert "'mul from uint8 to int16'; --allow-unproven admits it" in reason(model, result)


@pytest.fixture
def filled(tmp_path):
    model = ModelBuilder()
    return model.save(tmp_path / "model.tflite", _padded(model))


def test_a_graph_made_elsewhere_is_held_to_the_set_too(filled):
    graph = load_graph(filled, as_device(DEVICE), ReadOptions(allow_unproven=True))
    with pytest.raises(InputError, match=r"a stride of 0'; --allow-unproven admits it"):
        cascader.plan(graph, DEVICE)


@pytest.mark.parametrize("command", ["plan", "compile", "sweep"])
def test_the_flag_names_what_it_admitted(command, filled, tmp_path):
    rest = {"compile": ["-o", tmp_path / "npu.tflite"], "sweep": ["--device", DEVICE]}
    arguments = [command, filled, *rest.get(command, [])]
    assert "a stride of 0" in words(run(*arguments, "--allow-unproven").stdout)
    assert "unproven" not in run(*arguments).output


def test_a_file_is_held_to_what_it_claims(filled):
    def compiled(**options):
        plan = cascader.plan(filled, DEVICE, **options)
        return parse_compiled(compile_plan(filled, plan, verify=False).data, "it")

    assert compiled().description == PROVEN_DESCRIPTION
    allowed = compiled(allow_unproven=True)
    assert "unproven on silicon" in cascader.verify(filled, allowed).verdict
    claiming = replace(allowed, description=PROVEN_DESCRIPTION)
    with pytest.raises(VerificationError, match=r"unproven: .* a stride of 0"):
        cascader.verify(filled, claiming)
    assert cascader.verify(filled, claiming, allow_unproven=True).unproven


def test_a_plan_that_leans_on_the_queue_of_transfers_fails_and_is_mended(tmp_path):
    """A stored plan, since the order of today's transfers is the search's to choose."""
    model = RELEASED / "padded.tflite"
    plan, _ = opened(model, read_plan(RELEASED / "padded.json"))
    assert any("DMA_WAIT" in e for e in cascader.verify(model, plan, allow_unproven=True).unproven)
    with pytest.MonkeyPatch.context() as patch:  # it has other faults, which would come first
        patch.setattr("cascader.checker.unproven.unsafe_steps", lambda *_: {})
        with pytest.raises(VerificationError, match="no DMA_WAIT"):
            cascader.verify(model, plan)
    output = tmp_path / "npu.tflite"
    run("compile", model, "--plan", RELEASED / "padded.json", "-o", output, "--allow-unproven")
    found = cascader.verify(model, output).unproven
    assert found and not any("DMA_WAIT" in each for each in found)


@pytest.mark.parametrize(
    ("name", "construct"),
    [("rings", "in NHWC, tiled in height"), ("decoder", "with zeros, starting inside the map")],
)
def test_a_file_that_makes_no_claim_has_its_unproven_steps_listed(name, construct):
    output = words(
        run("verify", RELEASED / f"{name}.tflite", RELEASED / f"{name}_npu.tflite").output
    )
    assert "unproven on silicon" in output and construct in output
