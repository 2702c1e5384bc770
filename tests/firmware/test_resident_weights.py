"""Weights and commands that stay in SRAM between inferences."""

import json
import re

import pytest
from msgspec.structs import replace

import cascader
from cascader.commands.choosing import choose_within
from cascader.commands.planning import Planner
from cascader.device.memory import Memory
from cascader.limits import Limits
from cascader.options import SearchOptions
from cascader.program.steps import COMMANDS_BUFFER
from tests.support import sample_models
from tests.support.commands import plan_of, run, words
from tests.support.firmware import check_on_target, generate, saved
from tests.support.target import cache_flags
from tests.support.tflite_models import ModelBuilder

BOARD = ("--board", "himax-we2")
RESIDENT = (*BOARD, "--resident-weights")


def weighty():
    """Filters that are read for every block, a constant operand, tables, and two dense layers."""
    model = ModelBuilder()
    x = model.conv(model.conv(model.input((1, 12, 12, 3)), 16), 32, stride=2)
    x = model.unary("TANH", model.add(x, model.constant_like(x, x.shape)))
    return model, [model.softmax(model.dense(model.dense(model.reshape(x, (1, -1)), 48), 10))]


def device(**system):
    return cascader.EthosuDeviceConfig(board="himax-we2", **system).device


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(weighty, tmp_path_factory.mktemp("resident"))


@pytest.fixture(scope="module")
def planner(path):
    return Planner(path, device(), search=SearchOptions(resident_weights=True))


def test_with_room_for_everything_it_is_as_fast_as_sram_alone(path, planner):
    plan = planner.choose()
    alone = cascader.plan(path, device(memory_mode="Sram_Only"))
    assert plan.summary.cycles <= 1.02 * alone.summary.cycles
    assert {part.weights for part in plan.parts if part.op == "dense"} == {"kept"}
    assert plan.lower_bound.cycles <= plan.summary.cycles


def test_no_budget_is_slower_than_without_or_than_a_smaller_one(path, planner):
    plain, least = Planner(path, device()), planner.frontier[0].sram_bytes
    budgets = range(least, planner.frontier[-1].sram_bytes + 9000, 9000)
    plans = [planner.choose(budget).summary for budget in budgets]
    assert [each.cycles for each in plans] == sorted((each.cycles for each in plans), reverse=True)
    for budget, summary in zip(budgets, plans, strict=True):
        assert summary.sram_bytes <= budget
        assert summary.cycles <= plain.choose(budget).summary.cycles
    for limit in budgets[1:]:
        assert choose_within(planner, Limits(sram_bytes=limit)).summary.arena_bytes <= limit
    assert 0 < plans[len(plans) // 2].kept_bytes < plans[-1].kept_bytes


@pytest.mark.parametrize(
    ("budget", "flags"), [("30K", ()), ("1M", ()), ("1M", ("-DNET_RESIDENT_COMMANDS=0",))]
)
def test_residents_survive_in_the_kept_bytes(path, budget, flags):
    generate(path, *RESIDENT, "--sram", budget)
    assert check_on_target(path, flags=[*cache_flags(), *flags])["KEPT_BYTES"] > 10_000


def test_state_and_residents_are_kept_together(tmp_path):
    path = saved(sample_models.recurrent, tmp_path)
    generate(path, *RESIDENT)
    assert check_on_target(path)["KEPT_BYTES"] > 32


def test_the_checker_refuses_a_plan_that_spoils_or_overstates_its_residents(path, planner):
    plan = planner.choose()
    assert cascader.verify(path, plan).bit_exact
    commands = next(b for b in plan.buffers if b.copy_of == COMMANDS_BUFFER)
    output = next(b for b in plan.buffers if b.tensor == plan.model.outputs[0])
    assert output.memory is Memory.SRAM

    def changed(buffer, **fields):
        buffers = tuple(replace(b, **fields) if b is buffer else b for b in plan.buffers)
        return replace(plan, buffers=buffers)

    for broken, complaint in (
        (changed(output, offset=commands.offset), "The next inference needs the resident"),
        (changed(commands, size=16), "is smaller than"),
        (replace(plan, summary=replace(plan.summary, kept_bytes=16)), "not in the kept bytes"),
    ):
        with pytest.raises(cascader.VerificationError, match=complaint):
            cascader.verify(path, broken)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (("--memory-mode", "Sram_Only"), "in SRAM already"),
        (("-d", "ethos-u65-256", "--memory-mode", "Dedicated_Sram"), "share the dedicated SRAM"),
    ],
)
def test_where_nothing_can_be_kept_it_says_why(path, flags, reason):
    plan = plan_of(path, "--resident-weights", *flags)
    assert plan["summary"]["kept_bytes"] == 0 and reason in plan["model"]["notes"][0]


def test_a_tflite_is_refused(path):
    said = run("compile", path, *RESIDENT, "-o", path.parent / "npu.tflite", status=1).output
    assert "--resident-weights" in said and "-o net.c" in words(said)


def test_the_advice_promises_no_more_than_the_flag_gives(path, planner):
    said = words(run("plan", path, *BOARD).output)
    assert "as fast as the SRAM" not in said
    promised = int(re.search(r"--resident-weights.*? saves .*? \((\d+)%\)", said)[1])
    own, resident = plan_of(path, *BOARD)["summary"], planner.choose().summary
    assert 20 < promised <= 100 * (1 - resident.cycles / own["cycles"]) + 1


def test_inspect_finds_the_residents_and_the_plans_figures(path):
    flags = (*RESIDENT, "--stream-input", "--json", path.parent / "plan.json")
    generate(path, *flags)
    planned = json.loads(flags[-1].read_text())["summary"]
    found = cascader.inspect(path.parent / "net.c", board="himax-we2")
    assert (found.summary.sram_bytes, found.summary.io_bytes) == (planned["arena_bytes"], 0)
    assert found.summary.cycles == pytest.approx(planned["cycles"], rel=0.01)
    kept = sum(each.live_bytes for each in found.peak.occupants if "resident" in each.holds)
    assert planned["kept_bytes"] - 128 <= kept <= planned["kept_bytes"]
    assert found.compiler.endswith("within what Arm's compilers emit")
