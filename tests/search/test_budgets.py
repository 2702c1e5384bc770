"""The search answers the budget and the limits that were asked."""

from itertools import pairwise

import pytest

import cascader
from cascader.commands.choosing import choose_within
from cascader.limits import Limits
from cascader.options import SearchOptions
from cascader.progress import listening
from tests.support.commands import run, words
from tests.support.plans import DEVICE, one_cascade, verified
from tests.support.tflite_models import ModelBuilder


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    model = ModelBuilder()
    x = model.conv(model.input((1, 25, 6, 4)), 64)
    for _ in range(2):
        x = model.conv(model.depthwise(x), 64, 1)
    return model.save(tmp_path_factory.mktemp("budgets") / "model.tflite", model.conv(x, 16))


@pytest.fixture(scope="module")
def planner(path):
    return cascader.Planner(path, DEVICE)


def test_a_larger_budget_is_never_slower_whoever_asks_first(path, planner):
    budgets = range(planner.frontier[0].sram_bytes, planner.frontier[-1].sram_bytes + 1200, 600)
    plans = [planner.choose(budget).summary for budget in budgets]
    assert all(plan.sram_bytes <= budget for plan, budget in zip(plans, budgets, strict=True))
    assert all(small.cycles >= large.cycles for small, large in pairwise(plans))
    assert len({plan.cycles for plan in plans}) > len(planner.frontier)
    fresh = cascader.Planner(path, DEVICE)
    assert [fresh.choose(budget).summary for budget in budgets[::-7]] == plans[::-7]


@pytest.mark.parametrize("technique", ["prefetch", "depth-slices"])
def test_a_technique_does_no_harm_where_one_filter_just_fits_ahead(tmp_path, technique):
    """Two overlapped maps take 12,160 bytes, and the two kinds of filter 4,752 and 1,328."""
    model = ModelBuilder()
    x = model.conv(model.input((1, 25, 5, 8)), 64)
    for _ in range(3):
        x = model.conv(model.depthwise(x), 64, 1)
    path = model.save(tmp_path / "model.tflite", x)
    full = cascader.Planner(path, DEVICE)
    without = cascader.Planner(path, DEVICE, search=SearchOptions(without=(technique,)))
    for budget in (20_000, 21_000, 22_000, 23_000):
        plan = verified(path, full.choose(budget))
        assert plan.summary.cycles <= without.choose(budget).summary.cycles * 1.005


def test_the_smallest_plan_may_take_less_than_any_estimate(tmp_path):
    """Eight Parts write the output, and the last of them can write over the input."""
    model = ModelBuilder("int16")
    x = model.resize(model.input((1, 6, 1, 12)), (12, 2), bilinear=True, half_pixel_centers=True)
    path = model.save(tmp_path / "model.tflite", x)
    plan = verified(path, cascader.plan(path, "ethos-u55-128", optimise="size"))
    assert plan.summary.sram_bytes < (6 * 1 + 12 * 2) * 12 * 2


def test_stripes_are_as_tall_as_fit(tmp_path):
    """The output starts a stripe and a row of halo before its input, in rows of 256 bytes."""
    model = ModelBuilder()
    path = model.save(tmp_path / "model.tflite", model.conv(model.input((1, 35, 4, 64)), 64))
    device = "ethos-u55-64"
    plan = cascader.Planner(path, device).choose((35 + 7 + 1) * 256)
    assert verified(path, plan).parts[0].stripe.height == 7


def test_heights_may_differ_along_a_cascade(path):
    plan = verified(path, one_cascade(path, 2, heights=(2, 1, 4, 8, 1, 3)))
    assert [part.stripe.height for part in plan.parts] == [3, 1, 8, 4, 1, 2]


def test_spare_bytes_go_to_taller_stripes_in_the_first_parts(tmp_path):
    """No map but the input fits whole, and the later Parts have no room for two rows."""
    model, without = ModelBuilder(), ("overlap", "in-place", "tiles")
    x = model.conv(model.input((1, 48, 5, 1)), 64)
    for _ in range(3):
        x = model.conv(model.depthwise(x), 64, 1)
    path = model.save(tmp_path / "model.tflite", model.conv(x, 1, 1))
    planner = cascader.Planner(path, DEVICE, search=SearchOptions(without=without))
    for thin in range(1, len(planner.choose().parts)):
        given = one_cascade(path, 2, heights=(1,) * thin).summary
        assert planner.choose(given.sram_bytes).summary.cycles <= given.cycles * 1.005


def test_rings_that_are_emptied_at_once_share_their_bytes(path):
    plan = verified(path, one_cascade(path, 1))
    rings = [buffer for buffer in plan.buffers if buffer.mode == "rolling"]
    assert len({ring.offset for ring in rings if ring.shape.height == 1}) == 1
    row = 6 * 64
    assert plan.summary.sram_bytes == 608 + (3 * 3 + 1) * row + 25 * 6 * 16


def test_late_rings_lie_in_dead_input(tmp_path):
    model = ModelBuilder()
    x = model.input((1, 40, 16, 16))
    for _ in range(4):
        x = model.depthwise(x)
    path = model.save(tmp_path / "model.tflite", model.conv(x, 1, 1))
    plan = verified(path, cascader.plan(path, DEVICE, optimise="size"))
    assert plan.summary.sram_bytes <= (40 + 2) * 256


def test_two_outputs_lie_over_two_inputs(tmp_path):
    model = ModelBuilder()
    a, b = (model.input((1, 32, 8, 16)) for _ in range(2))
    mixed = model.concatenate([model.depthwise(a), model.depthwise(b)])
    path = model.save(tmp_path / "model.tflite", model.conv(mixed, 16, 1), model.conv(mixed, 16, 1))
    plan = verified(path, one_cascade(path, 1, without=()))
    assert plan.summary.sram_bytes < 2.25 * 32 * 8 * 16


def test_a_limit_on_flash_steers_the_search(path, planner):
    """Whole layers that read their weights from flash take the fewest commands of all."""
    plain = cascader.Planner(path, DEVICE, search=SearchOptions(cascade=False)).frontier[0]
    assert all(point.flash_bytes > plain.flash_bytes for point in planner.frontier)
    limit = cascader.compile(path, DEVICE, cascade=False, optimise="size", verify=False)
    plan = choose_within(planner, Limits(flash_bytes=len(limit.data)))
    assert verified(path, plan).summary.flash_bytes <= plain.flash_bytes


def test_the_smallest_plan_within_a_latency_need_not_be_a_point(planner):
    between = (
        planner.choose((small.sram_bytes + large.sram_bytes) // 2)
        for small, large in pairwise(planner.frontier)
    )
    known = next(plan for plan in between if plan.point not in planner.frontier).summary
    limits = Limits(latency_seconds=planner.device.seconds(known.cycles))
    assert choose_within(planner, limits, "size").summary.sram_bytes <= known.sram_bytes * 1.005


def test_balanced_is_the_smallest_within_a_twentieth_of_time_and_flash(path, planner):
    fastest = planner.frontier[-1]
    expected = next(
        point
        for point in planner.frontier
        if point.cycles <= 1.05 * fastest.cycles and point.flash_bytes <= 1.05 * fastest.flash_bytes
    )
    assert cascader.plan(path, DEVICE, optimise="balanced").point == expected
    assert all(planner.choose(point.sram_bytes).point == point for point in planner.frontier)


@pytest.mark.parametrize("command", ["plan", "compile"])
def test_an_extreme_is_the_first_advice(path, tmp_path, command):
    written = ["-o", tmp_path / "npu.tflite", "--no-verify"] * (command == "compile")
    report = words(run(command, path, "--optimise", "size", *written).output)
    assert "What would help - The smallest plan is an extreme" in report
    assert "an extreme" not in run(command, path, "--optimise", "balanced", *written).output


def test_a_long_search_says_how_far_it_is(path):
    heard = []
    with listening(lambda *progress: heard.append(progress)):
        cascader.plan(path, DEVICE)
    assert {what for what, _, _ in heard} == {"Parts", "plans"}
    assert all(0 <= done < total for _, done, total in heard)


def test_a_limit_gets_the_same_plan_with_and_without_the_curve(path, planner):
    low, high = (planner.frontier[end].total_sram_bytes for end in (0, -1))
    quick = cascader.Planner(path, DEVICE, curve=False)
    for limit in (low, (2 * low + high) // 3, high - 16):
        own, other = (choose_within(each, Limits(sram_bytes=limit)) for each in (quick, planner))
        assert own.summary.total_sram_bytes <= limit
        assert (own.steps, own.buffers, own.frontier) == (other.steps, other.buffers, ())
    assert "points" not in vars(quick._frontier)
