"""The graph API is the planner's own, and a user's Part is planned as it describes itself."""

import math
import runpy
from pathlib import Path

import networkx
import pytest
from msgspec.structs import replace

import cascader
from cascader import (
    BufferMode,
    CascaderGraph,
    InputError,
    Part,
    PerformanceInfo,
    Propagator,
    StripeConfig,
    Tensor,
    VerificationError,
)
from cascader.program.plan_io import decode_plan, encode_plan
from cascader.registry import Op, register_op_attr
from tests.support.commands import run
from tests.support.plans import DEVICE, with_step
from tests.support.tflite_models import ModelBuilder

ROWS, COLUMNS = 32, 8


class Filter(Part):
    """Reads `taps` rows around each one, whole. A call takes 100 cycles, and an element 2."""

    def __init__(self, source, depth, taps=3):
        *_, columns, channels = source.shape
        rows = [[0, 0, 0, 0, 1], [0, 1, 0, 0, taps - 1], [0, 0, 0, 0, columns]]
        matrix = [*rows, [0, 0, 0, 0, channels], [0, 0, 0, 0, 1]]
        super().__init__(None, [Propagator(matrix, [0, -(taps // 2), 0, 0])], name=f"to {depth}")
        self.connect([source], [Tensor((*source.shape[:3], depth), "int8")])

    def get_performance_info(self, stripe_config, buffer_mode):
        elements = stripe_config.elements(self.output_tensor.shape)
        return PerformanceInfo(100 * math.prod(stripe_config.stripes) + 2 * elements, (), 0, None)


def hourglass(part=Filter):
    source = Tensor((1, ROWS, COLUMNS, 2), "int8")
    result = Filter(part(source, 64).output_tensor, 2).output_tensor
    return CascaderGraph([source], [result])


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (Propagator, "propagate"),
        (StripeConfig, "__init__"),
        (Part, "calculate_input_stripe_configs"),
    ],
)
def test_planning_goes_through(tmp_path, monkeypatch, owner, method):
    model = ModelBuilder()
    path = model.save(tmp_path / "model.tflite", model.conv(model.input((1, 8, 8, 4)), 8))

    def broken(*_):
        raise NotImplementedError(method)

    monkeypatch.setattr(owner, method, broken)
    with pytest.raises(NotImplementedError, match=method):
        cascader.plan(path, DEVICE)


def test_a_graph_of_own_parts_has_the_ring_and_cycles_worked_out_by_hand():
    graph = hourglass()
    planner = cascader.Planner(
        graph, DEVICE, search=cascader.options.SearchOptions(keep_inputs=True)
    )
    smallest, fastest = planner.choose(None, "size"), planner.choose()
    (ring,) = [buffer for buffer in smallest.buffers if buffer.mode == "rolling"]
    assert ring.size == 3 * COLUMNS * 64
    assert smallest.summary.sram_bytes == ring.size + 2 * ROWS * COLUMNS * 2
    work = [2 * ROWS * COLUMNS * depth for depth in (64, 2)]
    assert [part.cycles for part in smallest.parts] == [100 * ROWS + each for each in work]
    assert [part.cycles for part in fastest.parts] == [100 + each for each in work]
    assert (fastest.summary.cycles, fastest.summary.cpu_cycles) == (0, 200 + sum(work))
    assert {(part.target, part.stripe) for part in smallest.parts} == {
        ("cpu", (1, COLUMNS, depth)) for depth in (64, 2)
    }
    for point in planner.frontier:
        plan = decode_plan(encode_plan(planner.choose(point.sram_bytes)))
        assert cascader.verify(graph, plan).steps == len(plan.steps)


def test_a_part_is_charged_for_the_rows_that_it_computes_again():
    class Dearer(Filter):
        def get_performance_info(self, stripe_config, buffer_mode):
            calls = math.prod(stripe_config.stripes)
            rows = stripe_config.shape[1] if buffer_mode is BufferMode.RECOMPUTE else 0
            return PerformanceInfo(1000 * calls + rows, (), 0, None)

    given = {"keep_inputs": True, "buffer_mode": "recompute", "optimise": "size"}
    plan = cascader.plan(hourglass(Dearer), DEVICE, **given)
    assert [buffer.mode for buffer in plan.buffers].count("recompute") == 1
    assert plan.parts[0].cycles == 1000 * ROWS + 3  # three rows for each one of the output


def test_a_signal_is_striped_along_its_length():
    class Smooth(Filter):
        def __init__(self, source, depth):
            matrix = [[1, 0, 2], [0, 0, source.shape[1]], [0, 0, 1]]
            Part.__init__(self, None, [Propagator(matrix, [-1, 0])], name=f"to {depth}")
            self.connect([source], [Tensor((source.shape[0], depth), "int8")])

    source = Tensor((64, 1), "int8")
    graph = CascaderGraph([source], [Smooth(Smooth(source, 32).output_tensor, 1).output_tensor])
    plan = cascader.plan(graph, DEVICE, keep_inputs=True, optimise="size")
    assert plan.summary.sram_bytes == 64 + 3 * 32 + 64
    assert cascader.verify(graph, plan).steps == len(plan.steps)


def test_a_target_that_does_not_exist_is_named():
    class OnGpu(Filter):
        target = "gpu"

    with pytest.raises(InputError, match="has the target 'gpu'"):
        cascader.plan(hourglass(OnGpu), DEVICE)


def test_a_part_that_says_so_counts_as_npu_time():
    class OnNpu(Filter):
        target = "npu"

    graph = hourglass(OnNpu)
    plan = cascader.plan(graph, DEVICE)
    assert plan.summary.cycles == 100 + 2 * ROWS * COLUMNS * 64
    assert cascader.verify(graph, plan).steps == 2


def test_the_checker_holds_a_stripe_to_its_propagator():
    plan = cascader.plan(hourglass(), DEVICE, optimise="size")
    with pytest.raises(VerificationError, match=r"needs positions 0 to [34] on axis 1"):
        cascader.verify(hourglass(lambda source, depth: Filter(source, depth, taps=5)), plan)
    step = next(step for step in plan.steps[8:] if step.part == 1)
    (piece,) = step.read_pieces
    lower = replace(piece, start=(0, piece.start[1] + 1, 0, 0))
    with pytest.raises(VerificationError, match="no box"):
        cascader.verify(hourglass(), with_step(plan, step, read_pieces=(lower,)))
    stale = replace(piece, place=plan.steps[plan.steps.index(step) - 2].read_pieces[0].place)
    with pytest.raises(VerificationError, match="needs element"):
        cascader.verify(hourglass(), with_step(plan, step, read_pieces=(stale,)))


def test_a_propagator_of_the_wrong_rank_is_named():
    graph = hourglass()
    graph.part_order[0].propagators = [Propagator([[1, 0], [0, 1]], [0])]
    with pytest.raises(InputError, match=r"Filter\('to 64'\) needs a propagator"):
        cascader.plan(graph, DEVICE)


@pytest.fixture
def striped_tanh():
    same = Propagator([[int(row == column) for column in range(5)] for row in range(5)], [0] * 4)
    register_op_attr("tanh", "cpu_propagators", lambda layer: [same], level=11)
    yield
    Op.get("tanh").reset_attr("cpu_propagators")


def test_a_cascade_runs_through_the_cpu_and_compile_says_that_it_cannot(tmp_path, striped_tanh):
    model = ModelBuilder()
    x = model.unary("TANH", model.conv(model.input((1, 24, 12, 1)), 32))
    path = model.save(tmp_path / "model.tflite", model.conv(x, 1))
    flags = ["--ignore-ops", "TANH", "--optimise", "size"]
    smallest = cascader.plan(path, DEVICE, ignore_ops=["TANH"], optimise="size")
    assert smallest.summary.sram_bytes < 24 * 12 * 32 // 2
    assert cascader.verify(path, smallest).bit_exact
    assert "tanh" in run("plan", path, *flags, "--html", tmp_path / "plan.html").output
    refusal = run("compile", path, *flags, "-o", tmp_path / "npu.tflite", status=1).output
    assert "in stripes" in refusal


def test_the_arena_of_a_plan_with_stripes_on_the_cpu_has_the_runtimes_records(
    tmp_path, striped_tanh
):
    model = ModelBuilder()
    x = model.unary("TANH", model.conv(model.input((1, 24, 12, 1)), 32))
    path = model.save(tmp_path / "model.tflite", model.conv(x, 1))
    whole, striped = (
        cascader.plan(path, DEVICE, ignore_ops=["TANH"], **choice)
        for choice in ({"no_cascade": True}, {"sram": 8000})
    )
    added = [plan.summary.total_sram_bytes - plan.summary.sram_bytes for plan in (whole, striped)]
    assert added[0] == added[1] > 1000
    assert striped.summary.total_sram_bytes <= 8000 < whole.summary.sram_bytes
    assert (whole.warnings, "a runtime of your own" in striped.warnings[0]) == ((), True)


def test_to_networkx():
    graph = hourglass()
    first, second = graph.part_order
    exported = graph.to_networkx()
    assert list(networkx.topological_sort(exported)) == [first, second]
    assert list(exported.edges(data="bytes")) == [(first, second, ROWS * COLUMNS * 64)]


def test_the_example_that_cascades_by_hand_arrives_at_the_planners_numbers(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "by_hand.py"))
    assert capsys.readouterr().out.count(f"a ring of {3 * 32 * 16:,} bytes") == 2
