"""What any command-line tool owes its user."""

import os
import re
import shutil
import subprocess
import sys

import pytest

import cascader
from cascader.cli import main
from cascader.option_forms import SHAPES, SIZE, TIME, options_of
from cascader.options import ReadOptions, SearchOptions
from tests.support.commands import plan_of, run
from tests.support.tflite_models import ModelBuilder


def python(*arguments, **options):
    return subprocess.run([sys.executable, *map(str, arguments)], text=True, **options)


def test_version():
    result = python("-m", "cascader", "--version", capture_output=True)
    assert result.stdout == f"cascader {cascader.__version__}\n"


@pytest.mark.parametrize("command", main.list_commands(None))
def test_every_command_has_help_with_examples(command):
    assert f"cascader {command} " in run(command, "-h").stdout.partition("Examples:")[2] + " "


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from cascader.cli import main;"
        "[main.get_command(None, name) for name in main.list_commands(None)];"
        "print(sorted({'numpy', 'rich', 'tvm', 'ethosu', 'jinja2'} & set(sys.modules)))"
    )
    assert python("-c", script, capture_output=True).stdout == "[]\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("co", ["compile", "compare", "convert"]),
        ("plan --device ethos-u65", ["ethos-u65-256", "ethos-u65-512"]),
        ("plan --board h", ["himax-we2"]),
        ("plan --max-l", ["--max-latency"]),
    ],
)
def test_completion(typed, offered):
    lines = run(
        _CASCADER_COMPLETE="bash_complete",
        COMP_WORDS=f"cascader {typed}",
        COMP_CWORD=str(len(typed.split())),
    ).stdout.split()
    assert lines == [f"plain,{name}" for name in offered]


def test_a_misspelt_command_gets_a_suggestion():
    assert "Did you mean plan?" in run("paln", status=2).stderr
    assert "cascader plan m.tflite" in run("m.tflite", status=2).stderr


def test_no_color(chain):
    terminal = {"FORCE_COLOR": "1", "TERM": "xterm"}
    assert "\x1b[" in run("plan", chain, **terminal, NO_COLOR=None).stdout
    assert "\x1b" not in run("plan", chain, **terminal, NO_COLOR="1").stdout


def test_a_closed_pipe_is_quiet_and_loses_no_file(chain, tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = ("-m", "cascader", "plan", chain, "--json", tmp_path / "plan.json")
    result = python(*arguments, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")
    assert (tmp_path / "plan.json").read_text().startswith("{")


def test_an_ascii_terminal_gets_ascii_charts(chain):
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    report = python("-m", "cascader", "plan", chain, env=environment, capture_output=True).stdout
    assert "###" in report
    assert "\\u" not in report


def test_ctrl_c(chain, tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr("cascader.commands.planning.Planner", interrupt)
    result = run("plan", chain, "--json", tmp_path / "plan.json", status=130)
    assert (result.stderr, list(tmp_path.iterdir())) == ("Error: Interrupted.\n", [])


@pytest.mark.parametrize("flag", ["--json", "--html", "--trace"])
def test_no_model_is_ever_overwritten(chain, tmp_path, flag):
    model, other = shutil.copy(chain, tmp_path / "a"), shutil.copy(chain, tmp_path / "b.tflite")
    for target in (model, other):
        assert "Will not write" in run("plan", model, flag, target, status=1).stderr
        assert target.read_bytes() == chain.read_bytes()


@pytest.mark.parametrize("name", ["other.tflite", "other.tosa", "other.pte"])
@pytest.mark.parametrize("command", ["plan", "sweep", "compare", "inspect"])
def test_no_report_takes_the_place_of_another_model(chain, tmp_path, command, name):
    """As a shell's `--json *.tflite` would have it."""
    (other := tmp_path / name).write_bytes(b"kept")
    assert "Will not write" in run(command, "--json", other, chain, status=1).stderr
    assert other.read_bytes() == b"kept"


def test_a_missing_file_is_bad_input_and_a_bad_value_is_bad_usage(chain):
    assert "absent.tflite" in run("plan", "absent.tflite", status=1).stderr
    assert "absent.ini" in run("plan", chain, "--config", "absent.ini", status=1).stderr
    for flag, value in [("--sram", "-1"), ("--without", "fork"), ("--assumed-compression", "nan")]:
        assert flag in run("plan", chain, flag, value, status=2).stderr


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        *((SIZE, text, 262_144) for text in ("262144", "262,144", "0x40000", "256k", "256 KB")),
        (SIZE, "1.5MiB", 1_572_864),
        *((TIME, text, 0.0025) for text in ("2.5", "2.5ms", "2500us", "2500µs", ".0025 s")),
        (SHAPES, "1,96,96,3", (("", (1, 96, 96, 3)),)),
        (SHAPES, "in=put:0=[1, 8]", (("in=put:0", (1, 8)),)),
    ],
)
def test_values(kind, text, value):
    assert kind.parse(text) == value


@pytest.mark.parametrize("kind", [SIZE, TIME, SHAPES])
@pytest.mark.parametrize("text", ["", "-1", "1,5M", "nan", "inf", "12 apples", "9" * 5000], ids=len)
def test_values_that_are_refused(kind, text):
    with pytest.raises(ValueError, match="is not a"):
        kind.parse(text)


def test_every_option_has_a_flag():
    names = {option.field for kind in (ReadOptions, SearchOptions) for option in options_of(kind)}
    names |= {
        "rewrites",
        "leanness",
        "overlay_fast_memory",
        "fills_fast_memory",
        "for_generated_c",
    }  # which a plan records, and no user chooses
    assert names >= {*ReadOptions.__struct_fields__, *SearchOptions.__struct_fields__}


def test_flags_reach_the_plan_file(chain):
    flags = "--accelerator-config ethos-u55-64 --no-cascade --keep-inputs --without tiles,forks"
    plan = plan_of(chain, *flags.split(), "--ignore-ops", "SOFTMAX, MEAN", "--optimise", "Size")
    assert plan["device"]["npu"]["name"] == "ethos-u55-64"
    assert plan["model"]["options"]["ignore_ops"] == ["SOFTMAX", "MEAN"]
    search = plan["search"]
    assert (search["cascade"], search["keep_inputs"]) == (False, True)
    assert search["without"] == ["forks", "tiles"]


def test_devices_lists_every_kind_of_name():
    listing = run("devices").stdout
    for name in ("ethos-u85-2048", "Ethos_U65_High_End", "Dedicated_Sram_384KB", "nxp-imx93"):
        assert name in listing
    assert max(map(len, listing.splitlines())) <= 80
    assert "himax_vela.ini" in run("devices", "--verbose").stdout
    assert "400 MHz" in run("devices", "--board", "himax-we2").stdout


def test_a_misspelt_ini_key_is_a_warning_even_beside_json(chain, tmp_path):
    ini = tmp_path / "my.ini"
    ini.write_text("[System_Config.A]\ninherit=System_Config.Ethos_U55_Deep_Embedded\ncore_clok=1")
    flags = ("--config", "Arm/vela.ini", "--config", ini, "--system-config", "A")
    result = run("plan", chain, *flags, "--json", "-")
    assert "core_clok" in result.stderr
    assert result.stdout.startswith("{")


def test_a_board_with_an_npu_that_it_lacks(chain):
    flags = ("--board", "himax-we2", "--device", "ethos-u55-256")
    message = run("plan", chain, *flags, status=1).stderr
    assert "himax-we2" in message
    assert "ethos-u55-256" in message


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        ("compile", "--output=old.tflite", "--c-array=full.cc"),
        ("plan", "--json=old.json", "--trace=full.json"),
        ("sweep", "--csv=old.csv", "--json=full.json"),
    ],
)
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_command_writes_all_its_files_or_none(
    chain, tmp_path, monkeypatch, command, first, second
):
    monkeypatch.chdir(tmp_path)
    old, full = (tmp_path / flag.partition("=")[2] for flag in (first, second))
    old.write_text("old")
    full.symlink_to("/dev/full")
    assert f"Cannot write {full.name}" in run(command, chain, first, second, status=1).stderr
    assert (old.read_text(), {*tmp_path.iterdir()}) == ("old", {old, full})


def test_every_command_warns_once_of_a_misspelt_setting(chain, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "board.ini").write_text(
        "[System_Config.Mine]\ncore_clock=2e8\naxi0_port=Sram\naxi1_port=OffChipFlash\n"
        "OffChipFlash_clockscale=0.125\n"
    )
    setup = ("--config", "board.ini")
    for arguments in (
        ("plan", chain, "--exact-only", "--json", "plan.json", *setup),
        ("compile", chain, "--no-verify", *setup),
        ("compile", chain, "--no-verify", "--plan", "plan.json"),
        ("compile", chain, "--no-verify", "--plan", "plan.json", *setup),
        ("inspect", "chain_npu.tflite", *setup),
        ("graph", chain, *setup),
        ("sweep", chain, *setup),
        ("devices", *setup),
    ):
        assert run(*arguments).stderr.lower().count("offchipflash_clockscale") == 1, arguments


@pytest.mark.parametrize("command", ["plan", "compile"])
def test_a_usual_run_imports_only_what_it_uses(command, tmp_path):
    builder = ModelBuilder()
    model = builder.save(tmp_path / "m.tflite", builder.conv(builder.input((1, 4, 4, 3)), 8))
    output = ["-o", tmp_path / "npu.tflite"] * (command == "compile")
    result = python("-v", "-m", "cascader", command, model, *output, capture_output=True)
    imported = set(re.findall(r"^import '([\w.]+)'", result.stderr, re.MULTILINE))
    assert result.returncode == 0 and "cascader.commands.planning" in imported
    ours = ("application", "migrations", "lowering.calls", "containers.raw", "containers.c.source")
    unused = {"tvm", "networkx", "jinja2", "multiprocessing", *(f"cascader.{n}" for n in ours)}
    assert not imported & unused
