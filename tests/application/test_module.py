"""An application as one module of C."""

import json
import re

import pytest

import cascader
from tests.support.applications import Product, watcher, write_application
from tests.support.commands import run, words
from tests.support.target import SOURCES, WARNINGS, macros_of, tool


def originals(path, plan):
    return {name: path.parent / f"{name}.tflite" for name in plan["models"]}


def test_any_legal_interleaving_gives_tflite_micros_outputs(three, planned):
    with Product(three.parent, planned, originals(three, planned)) as product:
        product.interleave(1000, {"wake": 0.5, "person": 0.5})
    assert min(product.finished.values()) > 10 and product.deepest > 1


def test_the_header_and_the_plan_agree(three, planned):
    macros, summary = macros_of(three.with_suffix(".h")), planned["summary"]
    assert planned["format"] == "cascader-application"
    assert macros["ARENA_BYTES"] == summary["sram_bytes"] <= 14 << 10
    header = three.with_suffix(".h").read_text()
    mask = sum(1 << [*planned["models"]].index(n) for n in planned["models"]["wake"]["interrupts"])
    assert f"APP_WAKE_INTERRUPTS {mask}u" in header and "APP_PERSON_PERIOD_US 10000u" in header
    cycles = sum(m["rate_hz"] * m["plan"]["summary"]["cycles"] for m in planned["models"].values())
    assert summary["npu_load"] == pytest.approx(cycles / 400e6)
    for name, model in planned["models"].items():
        assert model["worst_response_seconds"] <= model["deadline_seconds"]
        assert macros[f"{name.upper()}_DRIVER_CALLS"] == len(model["call_cycles"])


def test_it_fits_its_flash_on_a_cortex_m55_and_has_no_variables(three, planned, tmp_path):
    flags = ["-mcpu=cortex-m55", "-Os", "-std=c11", *WARNINGS, "-I", SOURCES, "-c"]
    tool("arm-none-eabi-gcc", *flags, three.with_suffix(".c"), "-o", tmp_path / "app.o")
    text, data, zeroed = map(int, tool("arm-none-eabi-size", tmp_path / "app.o").split()[6:9])
    assert (data, zeroed) == (0, 0) and text <= planned["summary"]["flash_bytes"]


def test_the_c_and_the_plan_verify_and_the_plan_compiles_to_the_same_c(three, tmp_path):
    assert "Every deadline" in words(run("verify", three, three.with_suffix(".c")).output)
    assert cascader.verify(three, three.with_suffix(".json")).bit_exact
    again = cascader.compile(three, plan=three.with_suffix(".json"), verify=False)
    assert again.files["app.c"] == three.with_suffix(".c").read_bytes()


def tampered(three, planned, folder):
    (folder / "plan.json").write_text(json.dumps(planned))
    return run("verify", three, folder / "plan.json", status=1).output


def test_an_interrupter_over_live_bytes_is_found(three, planned, tmp_path):
    wake, parcel = (planned["models"][name]["arena"] for name in ("wake", "parcel"))
    wake["scratch"][0] = parcel["live"][0][0]
    assert re.search("models.(parcel|person): .* holds nothing", tampered(three, planned, tmp_path))


def test_scratch_over_anothers_kept_bytes_is_found(three, planned, tmp_path):
    planned["models"]["person"]["arena"]["scratch"][0] = 0
    assert "keeps its state or its residents" in tampered(three, planned, tmp_path)


def test_a_missing_interruption_is_a_missed_deadline(three, planned, tmp_path):
    for model in planned["models"].values():
        model["interrupts"] = []
    assert "wake may miss its deadline" in tampered(three, planned, tmp_path)


def test_a_stored_plan_is_held_to_todays_limits(three, tmp_path):
    flags = "--plan", three.with_suffix(".json"), "-o", tmp_path / "app.c"
    assert "the limit is 8,192" in run("compile", three, *flags, "--sram", "8K", status=3).output
    assert not [*tmp_path.iterdir()]


TWINS = """
device = "ethos-u65-256"
[models]
left = { file = "eye.tflite", rate_hz = 1000, deadline = "DEADLINE" }
right = { file = "eye.tflite", rate_hz = 1000 }
"""


def test_twins_store_their_constants_once(tmp_path):
    path = write_application(tmp_path, TWINS.replace("DEADLINE", "1ms"), eye=watcher(8, 32))
    plan = cascader.plan(path)
    one = plan.models["left"].plan.summary
    assert plan.summary.flash_bytes < 1.3 * one.flash_bytes
    limited = cascader.plan(path, max_flash=plan.summary.flash_bytes)
    assert limited.summary.npu_load <= 1.02 * plan.summary.npu_load


def test_models_interrupt_each_other_in_one_dedicated_sram(tmp_path):
    path = write_application(tmp_path, TWINS.replace("DEADLINE", "1ms"), eye=watcher(40, 16))
    both = cascader.plan(path).models["left"].worst_response_seconds
    path.write_text(TWINS.replace("DEADLINE", f"{0.92 * both:.9f}s"))
    run("compile", path, "-o", tmp_path / "app.c", "--json", tmp_path / "app.json")
    plan, macros = json.loads((tmp_path / "app.json").read_bytes()), macros_of(tmp_path / "app.h")
    assert macros["FAST_MEMORY_BYTES"] == plan["summary"]["sram_bytes"]
    with Product(tmp_path, plan, dict.fromkeys(plan["models"], tmp_path / "eye.tflite")) as product:
        product.interleave(20)
    assert product.deepest == 2
