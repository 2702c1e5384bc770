"""What `cascader plan` and `cascader graph` print."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from cascader.commands.planning import Planner
from cascader.device.config import as_device
from cascader.device.memory import Memory
from cascader.program.plan_file import Point
from cascader.report import charts
from cascader.report.occupancy import lifetimes, live_bytes
from tests.support.commands import plan_of, run, words
from tests.support.tflite_models import ModelBuilder

HOSTILE = '[red]"<b>&lt;\\N\x1b[2J\n=né'


def section(report, title):
    return report.partition(f"\n{title}")[2].partition("\n\n")[0]


def numbers(text):
    return [int(number.replace(",", "")) for number in text]


def convs(path, shape, *channels):
    model = ModelBuilder()
    x = model.input(shape)
    for each in channels:
        x = model.conv(x, each)
    return model.save(path, x)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Sixty layers with TensorFlow's kind of names, and CPU operators among them."""
    model = ModelBuilder()
    x = model.input((1, 16, 16, 8))
    for _ in range(15):
        x = model.on_cpu(model.conv(model.depthwise(model.conv(x, 48, 1)), 8, 1))
    content = model.build(x)
    return rename(content, tmp_path_factory.mktemp("large") / "large.tflite", long_name)


def long_name(index):
    return ";".join(f"Network/tower/block_{index}/{op}/ReadVariableOp/resource" for op in "ABCD")


def rename(content, path, name_of):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(content)
    for index, tensor in enumerate(model.subgraphs[0].tensors):
        tensor.name = name_of(index)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path


def test_the_verdict_comes_first_and_agrees_with_the_plan_file(chain):
    summary = plan_of(chain, "--sram", "40K")["summary"]
    head = run("plan", chain, "--sram", "40K").stdout.partition("\n\n")[0]
    assert re.match(r"chain.tflite fits ethos-u55-256: .* of 40 KiB SRAM, [\d.]+ ms\n", head)
    assert float(re.search(r"([\d.]+) ms", head)[1]) == pytest.approx(
        summary["cycles"] / 500e3, rel=0.01
    )
    for label, key in [("SRAM", "arena_bytes"), ("Flash", "flash_bytes"), ("NPU", "cycles")]:
        assert f"{label} {summary[key]:,} " in words(head)


@pytest.mark.parametrize("columns", [80, 160])
def test_a_large_models_report_is_two_screens_that_fit_the_width(large, columns):
    lines = run("plan", large, "--optimise", "size", columns=columns).stdout.splitlines()
    assert len(lines) <= 90
    assert max(map(len, lines)) <= columns
    assert not any(line.endswith(" ") or "ReadVariableOp/resource;" in line for line in lines)


def test_verbose_lists_every_part_and_the_rows_add_up(large):
    report = run("plan", large, "--verbose", columns=160).stdout
    rows = [re.split(r"\s{2,}", row.strip()) for row in section(report, "Parts").splitlines()[2:]]
    summary = plan_of(large)["summary"]
    assert len({row[1] for row in rows}) == 60
    assert sum(numbers(row[-4] for row in rows)) == summary["cycles"] + summary["cpu_cycles"]


@pytest.mark.parametrize("goal", ["size", "performance"])
def test_the_buffers_at_the_peak_add_up_to_the_sram(chain, goal):
    rows = section(run("plan", chain, "--optimise", goal).stdout, "At the peak").splitlines()[2:]
    sram_bytes = plan_of(chain, "--optimise", goal)["summary"]["sram_bytes"]
    assert sum(numbers(row.split()[0] for row in rows)) == sram_bytes


def test_a_cascade_says_why_it_ends_and_what_the_other_mode_costs(large):
    cascades = words(section(run("plan", large, "--optimise", "size").stdout, "Cascades"))
    assert "rolling" in cascades
    assert "recompute" in cascades
    assert "the next Part runs on the CPU" in cascades


def test_live_bytes_equal_a_count_of_addresses(chain):
    planner = Planner(chain, "ethos-u55-256")
    for point in planner.frontier:
        plan = planner.choose(point.sram_bytes)
        lives = lifetimes(plan)
        used = np.zeros((len(plan.steps), plan.program.extent_bytes(Memory.SRAM)), bool)
        for buffer, first, last in lives:
            used[first : last + 1, buffer.offset : buffer.offset + buffer.size] = True
        assert live_bytes(lives, len(plan.steps)).tolist() == used.sum(axis=1).tolist()


def test_an_output_lives_to_the_end_and_an_input_from_the_start(tmp_path):
    model = ModelBuilder()
    early = model.on_cpu(model.input((1, 4, 4, 16)))
    late = model.on_cpu(model.input((1, 4, 4, 32)))
    plan = Planner(model.save(tmp_path / "m.tflite", early, late), "ethos-u55-256").choose()
    plan = replace(plan, steps=tuple(sorted(plan.steps, key=lambda step: step.part)))
    spans = sorted((b.size, first, last) for b, first, last in lifetimes(plan))
    assert spans == [(256, 0, 0), (256, 0, 1), (512, 0, 1), (512, 1, 1)]


def test_the_charts_put_things_where_they_belong():
    device = as_device("ethos-u55-256")
    points = [Point(999, 99_999), Point(9_999, 9_999), Point(99_999, 999)]
    lines = charts.frontier_chart(points, points[1], device, 33, 3).plain.splitlines()
    assert [line[12:].rstrip() for line in lines[:3]] == [
        "●─────────",
        "          ◆─────────",
        "                    ●",
    ]
    used, ends = np.array([50, 100, 50, 0]), np.array([54, 55, 149, 200])
    lines = charts.memory_chart(used, ends, device, 32, 2).plain.splitlines()
    assert [line[12:].rstrip() for line in lines[:2]] == ["     █", "█" * 15]


def test_the_gain_of_more_sram_is_what_that_budget_gives(chain):
    smallest = plan_of(chain, "--optimise", "size")["summary"]
    advice = words(run("plan", chain, "--optimise", "size").stdout)
    budget, saved = re.search(
        r"more SRAM \(--sram (\d+) --optimise performance\) saves ([\d.]+) ms", advice
    ).groups()
    cycles = smallest["cycles"] - plan_of(chain, "--sram", budget)["summary"]["cycles"]
    assert float(saved) == pytest.approx(cycles / 500e3, abs=0.006)


def test_brick_padding_is_named_when_a_seventeenth_channel_causes_a_jump(tmp_path):
    paths = {n: convs(tmp_path / f"{n}.tflite", (1, 128, 128, 1), n, n, n) for n in (16, 17)}
    for goal in ("size", "performance"):
        reports = {n: words(run("plan", paths[n], "--optimise", goal).stdout) for n in paths}
        assert "Brick padding" not in reports[16]
        assert re.search("Brick padding costs .*: 17 channels take the bricks of 32", reports[17])


def test_flash_bound_layers_are_named_only_where_there_is_flash(tmp_path):
    model = ModelBuilder()
    path = model.save(tmp_path / "dense.tflite", model.dense(model.input((1, 256)), 256))
    saved = re.search(r"flash-bound.*? \((\d+)%\)", words(run("plan", path).stdout))
    cycles, in_sram = (
        plan_of(path, "--memory-mode", mode)["summary"]["cycles"]
        for mode in ("Shared_Sram", "Sram_Only")
    )
    assert int(saved[1]) == pytest.approx(100 * (1 - in_sram / cycles), abs=5)
    assert "flash-bound" not in run("plan", path, "--memory-mode", "Sram_Only").stdout


def test_a_cpu_operator_that_splits_a_cascade_is_named(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.on_cpu(model.conv(model.input((1, 32, 32, 3)), 32)), 4)
    report = words(run("plan", model.save(tmp_path / "m.tflite", x)).stdout)
    assert re.search(r"\(Part 1\) splits a cascade.*whole tensors: 64 KiB", report)


def test_an_operator_better_left_to_the_cpu_comes_with_its_true_gain(tmp_path):
    model = ModelBuilder()
    path = model.save(tmp_path / "m.tflite", model.softmax(model.input((1, 2048))))
    assert "softmax may be better left to the CPU" in words(run("plan", path).stdout)
    on_cpu = plan_of(path, "--ignore-ops", "SOFTMAX")["summary"]
    assert on_cpu["sram_bytes"] == 2 * 2048
    verbose = words(run("plan", path, "--verbose").stdout)
    kibibytes = on_cpu["arena_bytes"] / 1024
    assert f"with --ignore-ops SOFTMAX the smallest plan takes {kibibytes:.1f} KiB" in verbose


def test_a_float_model_opens_with_the_need_to_quantise(tmp_path):
    model = ModelBuilder("float32")
    path = model.save(tmp_path / "m.tflite", model.conv(model.input((1, 8, 8, 3)), 8))
    assert run("plan", path).stdout.startswith("The NPU needs integer quantisation")


def test_explain_shows_both_modes_and_marks_the_choice(chain):
    (part,) = (p for p in plan_of(chain, "--optimise", "size")["parts"] if p["id"] == 1)
    report = run("plan", chain, "--optimise", "size", "--explain", "1").stdout
    rows = [row.split() for row in section(report, "Alternatives").splitlines()]
    (chosen,) = (row for row in rows if row[:1] == ["*"])
    assert chosen[1] == "x".join(map(str, part["stripe"]))
    assert {"rolling", "recompute"} <= {word for row in rows for word in row}
    assert run("plan", chain, "--optimise", "size", "--explain", part["name"]).stdout == report


def test_explain_takes_a_name_as_the_report_shortened_it(large):
    row = section(run("plan", large).stdout, "Parts").splitlines()[2].split()
    assert f"\nPart {row[0]} " in run("plan", large, "--explain", row[1]).stdout
    assert "several Parts" in run("plan", large, "--explain", "block_1", status=1).stderr
    assert "0 to 59" in run("plan", large, "--explain", "60", status=1).stderr


def test_verify_reports_beside_json(chain):
    result = run("plan", chain, "--verify", "--json", "-")
    assert "bit-exact" in result.stderr
    assert result.stdout.rstrip().endswith("}")


@pytest.fixture
def hostile(tmp_path):
    model = ModelBuilder()
    content = model.build(model.conv(model.input((1, 8, 8, 3)), 8))
    return rename(content, tmp_path / "[bold]\x1b.tflite", lambda index: f"{HOSTILE}{index}")


@pytest.mark.parametrize(
    ("arguments", "status"),
    [("graph", 0), ("plan", 0), ("plan --explain 0", 0), ("plan --sram 1", 3)],
)
def test_a_name_like_markup_or_an_escape_stays_text(hostile, arguments, status):
    shown = run(*arguments.split(), hostile, columns=160, status=status).output
    assert '[red]"<b>&lt;' in shown
    assert "\\x1b[2J\\n=né" in shown
    assert "\x1b" not in shown


def test_a_name_stays_one_string_in_dot(hostile):
    dot = run("graph", hostile, "--dot").stdout
    assert r'input0 [label="[red]\"<b>&amp;lt;\\N\\x1b[2J\\n=né0"' in dot


def test_graph_shows_forks_and_joins(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.input((1, 8, 8, 3)), 16)
    path = model.save(tmp_path / "m.tflite", model.on_cpu(model.add(x, model.depthwise(x))))
    edges = re.findall(r"(\w+) -> (\w+)", run("graph", path, "--format", "dot").stdout)
    assert sorted(edges) == [
        ("input0", "part0"),
        ("part0", "part1"),
        ("part0", "part2"),
        ("part1", "part2"),
        ("part2", "part3"),
        ("part3", "output0"),
    ]
    table = words(run("graph", path).stdout)
    assert table.startswith("4 Parts: 3 on the NPU, 1 on the CPU")
    assert "add npu 0,1 1x8x8x16" in table


@pytest.mark.parametrize(
    ("device", "flags"),
    [
        ("ethos-u55-32", "--verbose"),
        ("ethos-u55-256", "--separate-io-regions"),
        ("ethos-u65-512", "--optimise size"),
        ("ethos-u85-256", "--sram 0"),
    ],
)
def test_plans_with_no_work_or_no_sram_have_a_report(tmp_path, device, flags):
    model = ModelBuilder()
    x = model.input((1, 8, 8, 16))
    outputs = {
        "none": x,
        "view": model.reshape(x, (1, 1024)),
        "convs": model.conv(model.conv(x, 8), 8),
    }
    for name, result in outputs.items():
        path = model.save(tmp_path / f"{name}.tflite", result)
        report = run("plan", path, "--device", device, *flags.split()).stdout
        assert re.match(f"{name}.tflite (on|fits) {device}", report)


def test_html_and_trace_are_written(chain, tmp_path):
    run("plan", chain, "--html", tmp_path / "page.html", "--trace", tmp_path / "trace.json")
    assert "chain.tflite" in (tmp_path / "page.html").read_text(encoding="utf-8")
    assert "traceEvents" in (tmp_path / "trace.json").read_text(encoding="utf-8")
