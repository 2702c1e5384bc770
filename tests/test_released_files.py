"""Stored files still verify and compile, although the compiler has since changed its mind.

`tests/data/released` has them by the commit that wrote them: version 1 of the plan file in 79323f9,
and version 2 in 25a5835. They are never written again.
"""

import json
import zlib
from contextlib import chdir
from functools import cache
from pathlib import Path

import pytest

import cascader
from cascader.backends.linking import DriverCall, link
from cascader.backends.safety import unsafe_steps
from cascader.commands.opening import opened
from cascader.errors import VerificationError
from cascader.frontends.loader import load_graph
from cascader.legalize import passes
from cascader.legalize.building import prices
from cascader.legalize.fusing import chains, packing
from cascader.legalize.rewrites import banding
from cascader.legalize.rules import arg_max, folds, row_pools, transposing
from cascader.program.plan_io import decode_plan, read_plan
from tests.support.commands import run, words

RELEASED = Path(__file__).parent / "data" / "released"
PLANS = {f"{path.parent.name}/{path.stem}": path for path in sorted(RELEASED.glob("*/*.json"))}
COMPILED = sorted(RELEASED.glob("*/*_npu.tflite"))
# Of the plans that need no mending.
COMMANDS = dict(line.split() for line in (RELEASED / "commands.tsv").read_text().splitlines()[1:])
UNSAFE = "25a5835/chained.u85-least"  # a chain crosses the seam of a ring


def model_of(path):
    name = json.loads(path.read_bytes())["model"]["name"]
    return path.with_name(name) if path.with_name(name).exists() else RELEASED / "25a5835" / name


@pytest.fixture
def other_compiler(monkeypatch):
    """One to which every step costs the same, and whose rewrites have other thresholds."""
    monkeypatch.setattr(prices, "_cycles", lambda *_, **__: 1000)
    monkeypatch.setattr(transposing, "_WORTHWHILE", 0)
    for module, name in [
        (packing, "_FEW_PIXELS"),
        (chains, "_LEAST_WORK"),
        (row_pools, "_MANY_ROWS"),
        (arg_max, "_MANY_PIXELS"),
        (banding, "_WORTHWHILE"),
    ]:
        monkeypatch.setattr(module, name, 1e9)
    monkeypatch.setattr(folds, "slide_wide_stride", lambda *_: False)


@pytest.mark.parametrize("name", ["audio.u55", "planar.u55", "segmenter.u55", "chained.u85"])
def test_the_other_compiler_does_make_other_graphs(name, other_compiler):
    plan = read_plan(path := PLANS[f"25a5835/{name}"])
    graph = load_graph(model_of(path), plan.device, plan.model.options)
    assert len(graph.part_order) != len(plan.parts)


@pytest.mark.parametrize("name", PLANS)
def test_a_stored_plan_verifies_and_gives_the_same_commands(name, other_compiler):
    stored, model = read_plan(PLANS[name]), model_of(PLANS[name])
    with chdir(model.parent):  # a plan names its file of constants as the user did
        plan, subject = opened(model, stored)
        is_excused = name == UNSAFE or stored.version == 1
        verification = cascader.verify(model, plan, allow_unproven=is_excused)
    assert verification.reference or model.suffix == ".tosa"  # whose reference is optional
    assert (plan.version, plan.buffers, plan.summary) == (3, stored.buffers, stored.summary)
    if name in COMMANDS:
        calls = link(subject.graph, plan.program, plan.device).calls
        commands = b"".join(call.payload for call in calls if isinstance(call, DriverCall))
        assert f"{zlib.crc32(commands):08x}" == COMMANDS[name]


@pytest.mark.parametrize("name", ["audio.u55", "mixed.u55", "nchw.u55", "valueless.u55"])
def test_version_3_needs_no_legalisation(name, monkeypatch):
    monkeypatch.delattr(passes, "rewritten")
    path = PLANS[f"version3/{name}"]
    cascader.verify(model_of(path), path)
    assert cascader.compile(model_of(path), plan=path).verification
    with pytest.raises(NameError):
        cascader.plan(model_of(path), "ethos-u55-256")


@pytest.mark.parametrize("path", COMPILED, ids=lambda path: path.stem)
def test_a_compiled_file_verifies(path):
    assert cascader.verify(path.with_name(path.name.replace("_npu", "")), path).reference


def compiled(name, folder, *flags, status=0):
    """What `compile --plan` said, the plan that it was given, and the one that it wrote."""
    path, new = PLANS[name], folder / "new.json"
    files = "-o", folder / "npu.tflite", "--json", new
    said = run("compile", model_of(path), "--plan", path, *files, *flags, status=status).output
    return words(said), read_plan(path), cache(lambda: read_plan(new))


def test_a_safe_plan_compiles_without_a_word(tmp_path):
    said, stored, new = compiled("25a5835/segmenter.u55", tmp_path)
    assert "Warning" not in said
    assert (new().version, new().buffers) == (3, stored.buffers)


def test_a_plan_that_starts_steps_too_soon_is_mended_in_place(tmp_path):
    said, stored, new = compiled("25a5835/products.u55", tmp_path)
    assert "They now wait" in said
    assert new().buffers == stored.buffers and new().steps != stored.steps
    assert cascader.verify(model_of(PLANS["25a5835/products.u55"]), new()).bit_exact


@pytest.mark.parametrize("name", ["79323f9/rings", "79323f9/attention", "79323f9/streaming"])
def test_an_unsafe_plan_is_planned_again_in_its_own_sram(name, tmp_path):
    said, stored, new = compiled(name, tmp_path)
    assert "so it was planned again" in said
    assert new().summary.sram_bytes <= stored.summary.sram_bytes
    assert new().must_be_proven and not unsafe_steps(new().device.npu, new().program)


def test_it_is_refused_if_nothing_safe_fits_until_more_sram_is_given(tmp_path):
    said, stored, _ = compiled("79323f9/decoder", tmp_path, status=3)
    assert not (tmp_path / "npu.tflite").exists()
    least = said.partition("give --sram ")[2].split()[0]
    _, _, new = compiled("79323f9/decoder", tmp_path, "--sram", least)
    assert stored.summary.sram_bytes < new().summary.sram_bytes < int(least)


def test_the_user_may_admit_its_unproven_steps(tmp_path):
    said, stored, new = compiled("79323f9/rings", tmp_path, "--allow-unproven")
    assert "in NHWC, tiled in height" in said
    assert new().buffers == stored.buffers and new().unproven


def test_verify_judges_an_unsafe_plan_as_it_is_stored():
    with pytest.raises(VerificationError, match="chain with a map in tiles"):
        cascader.verify(model_of(PLANS[UNSAFE]), PLANS[UNSAFE])


def test_an_old_plan_whose_arithmetic_is_wrong_gets_no_graph():
    path = PLANS["25a5835/mixed.u65"]
    text = path.read_text().replace('"ofm_zero_point":-3', '"ofm_zero_point":-2')
    with pytest.raises(VerificationError, match="does not compute what the model does"):
        cascader.verify(model_of(path), decode_plan(text))
