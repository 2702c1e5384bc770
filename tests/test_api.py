"""The commands as Python functions."""

import json
import math
import sys
from pathlib import Path

import click
import pytest

import cascader
from cascader.cli import main
from cascader.program.plan_io import encode_plan
from tests.support.commands import plan_of, run
from tests.support.tflite_models import ModelBuilder


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    builder = ModelBuilder()
    x = builder.conv(builder.input((1, 16, 16, 3), name="image"), 32)
    return builder.save(tmp_path_factory.mktemp("api") / "net.tflite", builder.max_pool(x))


def flags_of(command):
    options = main.get_command(None, command).params
    names = (n for o in options if isinstance(o, click.Option) for n in o.opts + o.secondary_opts)
    return {name[2:].replace("-", "_") for name in names if name.startswith("--")}


@pytest.mark.parametrize("command", ["plan", "compile", "inspect", "compare"])
def test_every_flag_is_a_keyword(command):
    for name in flags_of(command) - {"verbose", "explain", "baseline", "max_regression"}:
        with pytest.raises(cascader.InputError) as refusal:
            getattr(cascader, command)("absent.tflite", **{name: object()})
        assert "There is no option" not in str(refusal.value)
    with pytest.raises(cascader.InputError, match=r"Did you mean memory_mode"):
        getattr(cascader, command)("absent.tflite", memory_mod="Sram_Only")


def test_keywords_give_the_plan_that_flags_do(model):
    found = cascader.plan(
        model,
        board="himax-we2",
        sram_bytes="64K",
        reserve="2KiB",
        max_latency="33ms",
        max_flash=1 << 20,
        optimize="Size",
        no_cascade=True,
        ignore_ops="MAX_POOL_2D,ADD",
        input_shape=(1, 8, 8, 3),
        json=Path("plan.json"),
        verify=True,
    )
    flags = "--board himax-we2 --sram 64K --reserve 2KiB --optimise size --no-cascade"
    flags += " --ignore-ops MAX_POOL_2D,ADD --input-shape 1,8,8,3"
    assert json.loads(encode_plan(found)) == plan_of(model, *flags.split())
    assert Path("plan.json").read_bytes() == encode_plan(found)


@pytest.mark.parametrize(
    "shape",
    ["image=1,8,8,3", ["image=1x8x8x3"], {"image": [1, 8, 8, 3]}, [("image", (1, 8, 8, 3))]],
)
def test_an_input_shape_has_several_forms(model, shape):
    options = cascader.plan(model, input_shape=shape).model.options
    assert options.input_shapes == (("image", (1, 8, 8, 3)),)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_latency": 0.001}, cascader.LimitError, "the limit is 0.001 ms"),
        ({"max_latency_seconds": 1e-6}, cascader.LimitError, "the limit is 0.001 ms"),
        ({"sram": "64 elephants"}, cascader.InputError, "is not a size"),
        ({"sram": 1, "sram_bytes": 2}, cascader.InputError, "twice"),
        ({"verbose": True}, cascader.InputError, "is no keyword"),
        ({"optimise": "speed"}, cascader.InputError, "speed"),
    ],
)
def test_a_keyword_that_cannot_be_met_is_named(model, options, error, message):
    with pytest.raises(error, match=message):
        cascader.plan(model, **options)


def test_compile_gives_the_commands_bytes_and_writes_only_what_is_named(model):
    compiled = cascader.compile(model, "ethos-u55-64", optimise="size")
    assert compiled.verification.bit_exact
    assert not any(Path().iterdir())
    flags = "-d", "ethos-u55-64", "--optimise", "size", "--no-verify"
    assert run("compile", model, *flags, "-o", "-").stdout_bytes == compiled.data
    cascader.compile(model, output="out.tflite", plan=compiled.plan, c_array="a.cc", verify=False)
    assert Path("out.tflite").read_bytes() == compiled.data
    assert f"A_ARENA_SIZE {compiled.plan.summary.arena_bytes}\n" in Path("a.cc").read_text()
    with pytest.raises(cascader.InputError, match="another device"):
        cascader.compile(model, "ethos-u55-32", plan=compiled.plan)
    with pytest.raises(cascader.InputError, match="also an input"):
        cascader.compile(model, output=model)

    found = cascader.inspect("out.tflite")
    assert (found.device.name, found.summary.cycles) == (
        "ethos-u55-64",
        compiled.plan.summary.cycles,
    )
    with pytest.raises(cascader.LimitError):
        cascader.inspect("out.tflite", sram=found.summary.sram_bytes - 1)
    for other in ({"device": "ethos-u55-32"}, {"board": "renesas-ra8p1"}):
        with pytest.raises(cascader.InputError, match="compile the original model again"):
            cascader.inspect("out.tflite", **other)


def test_generated_c_comes_with_its_header(model):
    cascader.compile(model, output="net.c", no_verify=True)
    assert sorted(path.name for path in Path().iterdir()) == ["net.c", "net.h"]


def test_compile_warns_as_the_command_does(model):
    with pytest.warns(UserWarning, match="around an Ethos-U65"):
        cascader.compile(model, "ethos-u55-64", system_config="Ethos_U65_High_End", verify=False)


def test_compare_runs_vela(model):
    found = cascader.compare(model, board="himax-we2", sram="64K", json="both.json")
    assert found.frontier[0].sram_bytes <= found.vela["size"].sram_bytes <= 64 * 1024
    assert json.loads(Path("both.json").read_text())["device"]["board"] == "himax-we2"


@pytest.mark.parametrize("limit", [sys.maxsize, math.inf, 1e9])
def test_any_large_number_is_a_budget_that_fits(model, limit):
    assert cascader.plan(model, sram_bytes=limit).summary == cascader.plan(model).summary


@pytest.mark.parametrize(
    "options", [{"reserve": -1}, {"max_latency_seconds": math.nan}, {"sram": -1}]
)
def test_a_negative_amount_is_refused(model, options):
    with pytest.raises(cascader.InputError, match="0 or more"):
        cascader.plan(model, **options)


def test_a_tiny_latency_is_a_limit_like_any_other(model):
    with pytest.raises(cascader.LimitError, match="--max-latency"):
        cascader.plan(model, max_latency=1e-5)


def test_sweep_takes_sizes_as_text(model):
    rows = cascader.sweep([model], ["ethos-u55-32"], ["16", "1M"])
    assert [(row.sram_limit_bytes, row.status) for row in rows] == [
        (16, "over SRAM"),
        (1 << 20, "ok"),
    ]
