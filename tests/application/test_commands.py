"""Planning an application: its file, its refusals, its reports and its other formats."""

import json
import re

import pytest

import cascader
from cascader.application.file import read_application
from cascader.commands.applications.planning import ApplicationPlanner
from cascader.limits import Limits
from tests.support.applications import write_application
from tests.support.commands import plan_of, run, words
from tests.support.in_micro import micro
from tests.support.tflite_models import ModelBuilder

TWO = """\
board = "himax-we2"
sram = "8KiB"

[models.big]
file = "big.tflite"
rate_hz = 20

[models.small]
file = "small.tflite"
rate_hz = 200
deadline = "1ms"
"""


def filtered(size, depth):
    model = ModelBuilder()
    return model, [model.conv(model.input((1, size, size, depth)), depth)]


@pytest.fixture
def two(tmp_path):
    return write_application(tmp_path, TWO, small=filtered(4, 8), big=filtered(16, 16))


def edited(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
    return path


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace('"big.tflite"', r"'.\big.tflite'").replace("= 20\n", "= 20.0\n"),
        lambda text: text.replace('"8KiB"', "8_192  # bytes").replace('"1ms"', '"1000 µs"'),
        lambda text: text.replace("= 20\n", '= "20"\n').replace("= 200\n", '= "200 Hz"\n'),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(two, saved):
    clean = read_application(two)
    two.write_bytes(saved(TWO).encode())
    assert read_application(two) == clean
    assert [(each.name, each.deadline_seconds) for each in clean.members] == [
        ("small", 0.001),
        ("big", 0.05),
    ]


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            "rate_hz = 20\n",
            "rate = 20\n",
            "models.big.rate: there is no such key. Did you mean rate_hz?",
        ),
        ("rate_hz = 20\n", "", "models.big.rate_hz: it is missing"),
        ("rate_hz = 20\n", "rate_hz = 0\n", "models.big.rate_hz: 0 is not a number above 0"),
        ("rate_hz = 20\n", "rate_hz = nan\n", "models.big.rate_hz: nan is not"),
        ('"1ms"', "0.001", "models.small.deadline: 0.001 has no unit"),
        ('"1ms"', '"1ms"\nsram = 9', "models.small.sram: it concerns the whole application"),
        ('"1ms"', '"1ms"\ninteger_io = "no"', "models.small.integer_io: 'no' is neither"),
        ('"big.tflite"', '"bog.tflite"', "models.big.file: there is no file"),
        ('"8KiB"', '"much"', "sram: 'much' is not a size"),
        ('"8KiB"', '"8KiB"\nrate_hz = 1', "rate_hz: it belongs in a model's table"),
        ("himax-we2", "hmax", "board: There is no board 'hmax'"),
        ("[models.big]", "[models.Small]", "models.small: in C it has the same name as Small"),
        ("[models.big]", '[models."a */ b"]', "models.a */ b: C names a model too"),
        ("[models.big]", "[models.error]", "models.error: in C that name is taken"),
        ("[models.big]", "[model.big]", "model: there is no such key. Did you mean models?"),
    ],
)
def test_each_mistake_is_named_by_its_key(two, old, new, said):
    assert f"app.toml: {said}" in words(run("plan", edited(two, old, new), status=1).output)


def test_flags_override_the_file_and_a_models_key_overrides_the_top(two):
    edited(
        edited(two, '"8KiB"', '"8KiB"\neffort = 2\noptimise = "size"'), '"1ms"', '"1ms"\neffort = 3'
    )
    assert [each.search.effort for each in read_application(two).members] == [3, 2]
    result = run(
        "plan",
        two,
        "--effort",
        "1",
        "--optimise",
        "performance",
        "--sram",
        "1M",
        "-d",
        "u55-128",
        "--json",
        "-",
    )
    plan = json.loads(result.stdout)
    assert plan["summary"]["sram_bytes"] == plan["frontier"][-1]["sram_bytes"] > 8192
    assert plan["models"]["small"]["plan"]["search"]["effort"] == 1
    assert "himax-we2 has no ethos-u55-128" in result.stderr


def test_it_is_never_busier_than_a_simple_layout_or_its_own_curve(two):
    application = read_application(two)
    planner = ApplicationPlanner(application, application.settled_device())
    smallest = planner.choose(Limits(), "size")
    for point in smallest.frontier[::2]:
        plan = planner.choose(Limits(sram_bytes=point.sram_bytes), "performance")
        others = [each for each in (plan.one_arena, plan.an_arena_each) if each and not each.late]
        assert plan.summary.sram_bytes <= point.sram_bytes
        assert all(plan.summary.npu_load <= each.npu_load for each in (point, *others))
    balanced = planner.choose(Limits(), "balanced").summary
    assert balanced.npu_load <= 1.05 * smallest.frontier[-1].npu_load
    with pytest.raises(cascader.LimitError, match=f"--sram {smallest.summary.sram_bytes} would do"):
        planner.choose(Limits(sram_bytes=smallest.summary.sram_bytes - 1), "size")


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"1ms"', '"1us"', "The deadline of small, 0.001 ms, cannot be met"),
        ("rate_hz = 20\n", "rate_hz = 900000\n", "The deadline of big, 0.00111 ms, cannot be met"),
    ],
)
def test_a_refusal_names_the_deadline_and_a_change_that_does(two, old, new, said):
    edited(two, 'board = "himax-we2"', 'device = "ethos-u55-256"\nresident_weights = false')
    refusal = run("plan", edited(two, old, new), status=3).output
    assert said in refusal and "No amount of SRAM" in refusal
    value = re.search(r"(?m)^models\.\w+\.(\w+ = \S+) would do", refusal)[1]
    edited(two, new if "rate" in new else f"deadline = {new}", f"{value}\n")
    assert cascader.plan(two).summary.npu_load < 1


def test_flash_that_is_too_small_is_refused_with_the_least(two):
    refusal = run("plan", two, "--max-flash", "2K", status=3).output
    least = re.search(r"the models take ([\d,]+) bytes", refusal)[1].replace(",", "")
    assert cascader.plan(two, max_flash=least).summary.flash_bytes <= int(least)


def test_a_larger_npu_is_named_if_it_would_do(two):
    edited(two, 'board = "himax-we2"', 'device = "u55-128"\nmemory_mode = "Sram_Only"')
    own = cascader.plan(two, sram="1M").models["big"]
    rate_hz = 1.1 * 500e6 / sum(own.call_cycles)
    with pytest.raises(cascader.LimitError, match="An ethos-u55-256 with the same clock"):
        cascader.plan(
            edited(two, "rate_hz = 20\n", f'rate_hz = {rate_hz}\ndeadline = "1s"\n'), sram="1M"
        )


def test_the_report_and_the_page(two):
    named = two.rename(two.with_name("<b>.toml"))
    report = run("plan", named, "--html", two.with_suffix(".html")).output
    page = two.with_suffix(".html").read_text()
    assert max(map(len, report.splitlines())) <= 80 and "<b>" not in page
    for title in ("every deadline", "simple layouts", "against SRAM", "Memory map", "Worst case"):
        assert title in words(report) and title in page


def test_for_tflite_micro_each_model_has_a_file_and_nothing_is_interrupted(two, tmp_path):
    flags = "-o", tmp_path / "out.tflite", "--json", "-", "--sram", "16K"
    plan = json.loads(run("compile", two, *flags).stdout)
    arenas = [model["plan"]["summary"]["arena_bytes"] for model in plan["models"].values()]
    assert max(arenas) < plan["summary"]["arena_bytes"] < sum(arenas)
    sizes = [(tmp_path / f"out_{name}.tflite").stat().st_size for name in plan["models"]]
    assert plan["summary"]["flash_bytes"] == sum(sizes)
    for (name, model), arena in zip(plan["models"].items(), arenas, strict=True):
        assert model["interrupts"] == [] and model["plan"]["summary"]["kept_bytes"] == 0
        micro().Micro((tmp_path / f"out_{name}.tflite").read_bytes(), arena)


def test_a_sweep_has_the_files_device_and_a_row_for_each_budget(two):
    rows = cascader.sweep(two, sram_bytes=["1K", None])
    assert [(row.board, row.status) for row in rows] == [
        ("himax-we2", "over SRAM"),
        ("himax-we2", "ok"),
    ]
    assert rows[1].npu_load == cascader.plan(two).summary.npu_load


@pytest.mark.parametrize("name", ["app.toml", "big.tflite"])
def test_max_regression_fails_only_beyond_its_share(two, name):
    model, baseline = two.with_name(name), two.with_name("old.json")
    old = plan_of(model)
    new = old["summary"]["flash_bytes"]
    old["summary"]["flash_bytes"] = round(new / 1.03)
    baseline.write_text(json.dumps(old))
    run("plan", model, "--baseline", baseline, "--max-regression", "3.1")
    result = run(
        "plan",
        model,
        "--baseline",
        baseline,
        "--max-regression",
        "2%",
        "--json",
        baseline,
        status=3,
    )
    assert f"to {new:,} (+" in result.output and json.loads(baseline.read_text()) == old
    run("plan", model, "--max-regression", "2%", status=2)
