"""A model's probe, from the C to the verdict."""

import json
import random

import numpy as np
import pytest
from msgspec.structs import replace

import cascader
from cascader.board.checksums import checksum
from cascader.board.opening import OPENING_TRIALS
from cascader.checker.bare import run_steps
from cascader.program.timeline import time_program
from tests.support.board_faults import KINDS, FaultyRuns
from tests.support.commands import run, words
from tests.support.stand_in import DRIVER, Hang, StandIn, built
from tests.support.target import SOURCES, WARNINGS, tool
from tests.support.tflite_models import ModelBuilder


def network(path, on_cpu=False):
    model = ModelBuilder()
    x = model.conv(model.input((1, 24, 16, 3)), 24)
    x = model.conv(model.add(x, model.depthwise(x)), 16, stride=2)
    x = model.max_pool(x, 2) if on_cpu else x
    return model.save(path / "model.tflite", model.conv(model.conv(x, 32), 8, 1))


class Probed:
    def __init__(self, folder, *flags, on_cpu=False):
        self.model, self.plan_file = network(folder, on_cpu), folder / "plan.json"
        run("probe", self.model, "-o", folder / "probe.c", "--json", self.plan_file, *flags)
        self.plan = cascader.program.plan_io.read_plan(self.plan_file)
        self.probe, self.folder = built(folder / "probe.c", self.plan.device.npu.family), folder

    def log(self, device=None, **faults):
        return StandIn(device or self.plan.device, **faults).log(self.probe)

    def profile(self, text, *flags, status=0):
        log, result = self.folder / "serial.log", self.folder / "profile.json"
        log.write_bytes(text.encode("latin-1"))
        arguments = log, "--plan", self.plan_file, "--json", result, *flags
        said = run("profile", *arguments, status=status).output
        return json.loads(result.read_text()), words(said)


@pytest.fixture(scope="module")
def probed(tmp_path_factory):
    return Probed(tmp_path_factory.mktemp("probe"), "--board", "himax-we2")


@pytest.fixture(scope="module")
def sound(probed):
    return probed.log()


def test_it_runs_the_plan_that_compile_would(probed):
    assert probed.plan.steps == cascader.compile(probed.model, board="himax-we2").plan.steps


def test_a_board_that_is_as_planned_gives_the_estimates(probed, sound):
    found, said = probed.profile(sound)
    assert found["first_wrong"] is None and "is right on the board" in said
    assert found["measured_cycles"] == probed.plan.summary.cycles
    assert found["stopping_cycles"] > 0
    for own, planned in zip(found["cascades"], probed.plan.cascades, strict=True):
        assert own["measured_cycles"] == own["estimated_cycles"] == planned.cycles
        assert own["measured_traffic"] == own["estimated_traffic"]


@pytest.mark.parametrize("counts_events", [True, False])
def test_the_stops_are_taken_out_on_a_board_with_slower_flash(probed, counts_events):
    plan, flash = probed.plan, probed.plan.device.constant_bus
    slow = replace(
        plan.device, constant_bus=replace(flash, bytes_per_cycle=flash.bytes_per_cycle / 3)
    )
    charged = time_program(plan.program, slow).charged
    found, _ = probed.profile(probed.log(slow, counts_events=counts_events))
    assert found["measured_cycles"] == charged.sum()
    for own, planned in zip(found["cascades"], plan.cascades, strict=True):
        true = charged[[step.part in planned.parts for step in plan.steps]].sum()
        assert own["measured_cycles"] == pytest.approx(true, rel=0.03)


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u65-512", "ethos-u85-256"])
def test_the_first_cascade_that_a_fault_affects_is_named(tmp_path, npu):
    runs = FaultyRuns(network(tmp_path), tmp_path, npu, optimise="size")
    for seed, kind in enumerate(KINDS * 2):
        log, first = runs.harmful(kind, random.Random(seed))
        assert cascader.profile(log, runs.plan).first_wrong.cascade == first, (kind, seed)


def faulty(probed, trial, fault):
    board = StandIn(probed.plan.device)
    board.npu = lambda *call: (fault if board.trial == OPENING_TRIALS + trial else run_steps)(*call)
    return board.log(probed.probe)


def idle(*_):
    """An NPU that writes nothing."""


def hang(*_):
    raise Hang


def test_a_wrong_cascade_is_described(probed):
    page = probed.folder / "profile.html"
    found, said = probed.profile(faulty(probed, 1, idle), "--html", page, status=1)
    wrong, (part,) = found["first_wrong"], probed.plan.cascades[1].parts
    entry = next(each for each in probed.plan.parts if each.id == part)
    [home] = [buffer for buffer in probed.plan.buffers if buffer.tensor in entry.outputs]
    assert (wrong["cascade"], wrong["layers"]) == (1, [entry.layer])
    assert [(each["offset"], each["size"]) for each in wrong["addresses"]] == [
        (home.offset, home.size)
    ]
    assert "depthwise from int8 to int8" in wrong["new_constructs"]
    assert "results with double rounding" not in wrong["new_constructs"]
    for text in (said, page.read_text()):
        assert "cascade 1 is the first that gives a wrong result" in text
        assert f"{home.offset:#x}" in text


def test_a_hang_is_known_by_the_last_line(probed):
    found, said = probed.profile(faulty(probed, 2, hang), status=1)
    assert found["first_wrong"]["cascade"] == 2 and "never returns" in said


def test_a_fault_of_the_unbroken_run_alone_is_reported(probed):
    found, said = probed.profile(faulty(probed, len(probed.plan.cascades), idle), status=1)
    assert found["first_wrong"] is None and "the unbroken run gives a wrong result" in said


@pytest.mark.parametrize(
    "flags",
    [
        ("--optimise", "size", "--stream-input", "--stream-output"),
        ("--resident-weights",),
        ("--ignore-ops", "MAX_POOL_2D"),
        ("--board", "nxp-imx93", "--format", "c", "--sram", "8K"),
    ],
    ids=lambda flags: flags[-1],
)
def test_every_kind_of_plan_can_be_probed(tmp_path, flags):
    probed = Probed(tmp_path, *flags, on_cpu=True)
    found, _ = probed.profile(probed.log())
    assert found["measured_cycles"] == probed.plan.summary.cycles
    skipped = [each["parts"] for each in found["cascades"] if each["outcome"] == "skipped"]
    assert all([part.id] in skipped for part in probed.plan.fallbacks)
    last = max(n for n, cascade in enumerate(probed.plan.cascades) if cascade.cycles)
    assert probed.profile(faulty(probed, last, idle), status=1)[0]["first_wrong"]["cascade"] == last


def by_line(change):
    return lambda text: "".join(change(n, line) for n, line in enumerate(text.splitlines()))


CAPTURES = {
    "boot messages": lambda text: f"\0\xff\xfe*** Booting ***\n{text}uart:~$ ",
    "time stamps": by_line(lambda n, line: f"[00:00:{n / 7:09.6f}] <inf> app: {line}\n"),
    "colours": by_line(lambda _, line: f"\x1b[1;32m{line[:9]}\x1b[0m{line[9:]}\x1b[K\n"),
    "the driver's messages": by_line(lambda _, line: f"{line}\nI: handle_command_stream\n"),
    "CRLF": by_line(lambda _, line: f"{line}\r\n"),
    "CR": by_line(lambda _, line: f"{line}\r"),
    "no newlines": by_line(lambda _, line: line),
    "a cut first line": lambda text: text[13:],
    "a cut last newline": str.rstrip,
    "two runs": lambda text: text * 2,
    "a reset half-way": lambda text: text[: len(text) // 2] + "\nBooting\n" + text,
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_log_reads_as_it_was_captured(probed, sound, capture):
    clean, found = (probed.profile(text)[0] for text in (sound, CAPTURES[capture](sound)))
    assert found | {"runs": 1} == clean


@pytest.mark.parametrize("seed", range(12))
def test_a_damaged_or_lost_line_is_noticed(probed, sound, seed):
    lines, draw = sound.splitlines(), random.Random(seed)
    number = draw.randrange(1, len(lines) - 1)
    at = draw.randrange(len(lines[number]))
    damaged = f"{lines[number][:at]}{chr(ord(lines[number][at]) ^ 1)}{lines[number][at + 1 :]}"
    lines[number : number + 1] = [damaged] if seed % 4 else []
    found, said = probed.profile("\n".join(lines), status=1)
    assert found["first_wrong"] is None and "is damaged" in said


def test_a_log_that_ends_early_is_no_pass(probed, sound):
    text = sound[: sound.index("\n", sound.index(f" done {OPENING_TRIALS + 1} "))]
    assert "no result for cascade 2" in probed.profile(text, status=1)[1]


def test_a_fault_in_one_of_two_runs_counts(probed, sound):
    found, said = probed.profile(faulty(probed, 1, idle) + sound, status=1)
    assert found["first_wrong"]["cascade"] == 1 and "right in 1 of 2 runs" in said


def test_the_log_of_another_plan_is_refused_by_name(probed, sound, tmp_path):
    (tmp_path / "serial.log").write_text(sound)
    other = cascader.plan(probed.model, "ethos-u55-32")
    with pytest.raises(cascader.InputError, match=r"another plan.*model.tflite on ethos-u55-64"):
        cascader.profile(tmp_path / "serial.log", other)
    assert "Add --plan" in run("profile", tmp_path / "serial.log", status=1).output
    (tmp_path / "serial.log").write_text(sound, encoding="utf-16")
    assert "Save it as UTF-8" in run("profile", tmp_path / "serial.log", status=1).output


def test_a_hand_written_file_is_not_replaced(probed, tmp_path):
    (tmp_path / "main.h").write_text("int main(void);")
    run("probe", probed.model, "-o", tmp_path / "main.c", status=1)
    assert [path.name for path in tmp_path.iterdir()] == ["main.h"]


def test_it_builds_for_a_cortex_m_within_the_flash_that_it_states(probed):
    stated = cascader.probe(probed.model, plan=probed.plan, verify=False).flash_bytes
    source, includes = probed.folder / "probe.c", ("-I", SOURCES, "-I", DRIVER)
    tool("g++", "-std=c++11", "-fsyntax-only", "-xc++", *WARNINGS, *includes, source)
    flags = "-std=c11", "-mcpu=cortex-m55", "-Os", *WARNINGS, *includes
    tool("arm-none-eabi-gcc", *flags, "-c", source, "-o", probed.folder / "probe.o")
    text, data, bss = tool("arm-none-eabi-size", probed.folder / "probe.o").split()[6:9]
    assert int(text) <= stated and data == bss == "0"


@pytest.mark.parametrize("seed", range(5))
def test_combs_cover_just_the_bytes_of_a_mask(seed):
    draw = np.random.default_rng(seed)
    mask = np.tile(np.tile(draw.random(7) < 0.6, 5).tolist() + [False] * seed, 6)
    mask[draw.integers(len(mask))] ^= True
    combs = checksum(np.zeros(len(mask), np.uint8), mask).combs
    assert sorted(at for comb in combs for at in comb.addresses) == np.flatnonzero(mask).tolist()
