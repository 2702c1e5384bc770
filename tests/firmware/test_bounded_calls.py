"""`--max-call`: no call of the driver is longer, and the results are the same."""

import re
from itertools import groupby

import pytest

import cascader
from cascader.program.steps import CpuStep
from cascader.program.timeline import time_program
from tests.support.commands import plan_of, run, words
from tests.support.firmware import check_on_target, generate, saved
from tests.support.tflite_models import ModelBuilder

HIMAX = {"board": "himax-we2"}
DEDICATED = {"device": "ethos-u65-256", "memory_mode": "Dedicated_Sram"}
U85 = {"device": "ethos-u85-128", "memory_mode": "Shared_Sram"}


def long_layers():
    """Padding, strides, upscaling, a broadcast, a table, and a dense layer of a single block."""
    model = ModelBuilder()
    gain = model.input((1, 1, 1, 32))
    x = model.conv(model.input((1, 21, 18, 32)), 32, stride=2)
    x = model.unary("TANH", model.binary("MUL", model.depthwise(x), gain))
    x = model.max_pool(model.conv(model.resize(x, (22, 18)), 8))
    return model, [model.dense(model.reshape(x, (1, -1)), 64)]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(long_layers, tmp_path_factory.mktemp("calls"))


def planned(path, settings, **options):
    settings = dict(settings)
    return cascader.plan(path, settings.pop("device", None), **settings, **options)


def spans_of_calls(plan):
    """From the first step's start to the last one's end, on the clock of the timeline."""
    timeline = time_program(plan.program, plan.device)
    timed = zip(plan.steps, timeline.start.tolist(), timeline.end.tolist(), strict=True)
    for on_cpu, steps in groupby(timed, lambda each: isinstance(each[0], CpuStep)):
        _, starts, ends = zip(*steps, strict=True)
        if not on_cpu:
            yield max(ends) - min(starts)


@pytest.mark.parametrize(
    ("settings", "options", "calls"),
    [
        (HIMAX, {}, 10),
        (HIMAX, {"optimise": "size", "stream_input": True}, 40),
        (HIMAX, {"resident_weights": True}, 5),
        (DEDICATED, {}, 3),
        (U85, {}, 4),
    ],
)
def test_every_call_is_short_enough_and_the_plan_is_exact(path, settings, options, calls):
    whole = planned(path, settings, **options)
    most = whole.summary.cycles // calls + whole.device.call_cycles
    plan = planned(path, settings, max_call_seconds=whole.device.seconds(most), **options)
    spans = list(spans_of_calls(plan))
    assert max(spans) + plan.device.call_cycles <= plan.summary.longest_call_cycles <= most
    assert calls <= len(spans) == plan.summary.driver_calls
    assert cascader.verify(path, plan).bit_exact


def test_it_cuts_inside_a_step_at_little_cost(path):
    whole = planned(path, HIMAX)
    plan = planned(path, HIMAX, max_call=f"{whole.device.seconds(whole.summary.cycles) / 10:f}s")
    timeline = time_program(whole.program, whole.device)
    assert (timeline.end - timeline.start).max() > plan.summary.longest_call_cycles
    assert plan.summary.driver_calls <= 13
    assert plan.summary.cycles <= 1.08 * whole.summary.cycles


@pytest.mark.parametrize(
    "flags",
    [
        ("--board", "himax-we2", "--resident-weights", "--max-call", "50us"),
        ("-d", "ethos-u65-256", "--max-call", "12us"),  # whose fast memory is spoilt between calls
    ],
)
def test_generated_c_makes_those_calls(path, flags):
    assert "net_step() makes one of its" in words(generate(path, *flags))
    assert check_on_target(path)["DRIVER_CALLS"] > 2


def test_a_limit_that_is_already_met_changes_nothing(path):
    whole, plan = plan_of(path), plan_of(path, "--max-call", "1s")
    assert plan["steps"] == whole["steps"]
    assert whole["summary"]["longest_call_cycles"] == whole["summary"]["cycles"] + 2000


def test_a_refusal_names_a_limit_that_can_be_met(path):
    flags = ("--board", "himax-we2", "--optimise", "size", "--no-cascade")
    said = words(run("plan", path, *flags, "--max-call", "1us", status=3).output)
    least = re.search(r"least that can be met is .*?--max-call (\S+us)", said)[1]
    assert plan_of(path, *flags, "--max-call", least)["summary"]["driver_calls"] > 3


def test_only_generated_c_can_honour_it(path):
    said = run("compile", path, "--max-call", "1ms", "-o", path.parent / "a.tflite", status=1)
    assert "No interpreter can honour --max-call" in words(said.output)
