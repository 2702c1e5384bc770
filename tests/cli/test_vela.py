"""`cascader vela` in a build that was written for Vela."""

import csv
import re
import subprocess

import pytest
from msgspec.structs import replace

import cascader
from cascader.commands.comparing import VELA
from cascader.commands.inspecting import inspect_compiled
from cascader.commands.vela import arguments, matching
from cascader.containers.formats import parse_compiled, read_compiled
from cascader.containers.tflite.needs import arena_excess
from cascader.device.config import as_device
from cascader.frontends.tflite.model import decode_model
from cascader.program.steps import NpuStep
from tests.support.commands import run
from tests.support.in_micro import micro
from tests.support.tflite_models import ModelBuilder

NPU = "ethos-u55-128"
SUMMARY = "net_summary_Ethos_U55_High_End_Embedded.csv"
TIGHT = "--arena-cache-size=20000"
KEPT = "Cascader wrote Vela's own result, because: "


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    model = ModelBuilder()
    x = model.conv(model.input((1, 24, 22, 3)), 32)
    x = model.conv(model.depthwise(x), 16, 1)
    model.graph.tensors[x.index].name = "=1+1"
    x = model.conv(model.on_cpu(model.max_pool(x)), 5)
    return model.save(tmp_path_factory.mktemp("switch") / "net.tflite", x)


@pytest.fixture(scope="module")
def velas(net):
    folder = net.parent / "vela"
    flags = [
        f"--accelerator-config={NPU}",
        "--verbose-performance",
        TIGHT,
        f"--output-dir={folder}",
    ]
    subprocess.run([*VELA, net, *flags], check=True, capture_output=True)
    return folder


@pytest.fixture
def switch(net, tmp_path, monkeypatch):
    """Runs the command in an empty folder, and gives its result and its last line."""
    monkeypatch.chdir(tmp_path)

    def switch(*flags):
        result = run("vela", net, "--accelerator-config", NPU, TIGHT, *flags)
        return result, result.stdout.splitlines()[-1]

    return switch


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def measured(path):
    return inspect_compiled(read_compiled(path), as_device(NPU)).summary


def test_it_writes_velas_files_with_a_better_schedule(switch, net, velas, tmp_path):
    result, last = switch("--verbose-perf", "--tensor-allocator", "Greedy", "--show-cpu-operations")
    folder = tmp_path / "output"
    assert sorted(p.name for p in folder.iterdir()) == sorted(p.name for p in velas.iterdir())
    assert cascader.verify(net, folder / "net_vela.tflite").bit_exact
    new, old = (measured(each / "net_vela.tflite") for each in (folder, velas))
    assert new.sram_bytes <= old.sram_bytes
    assert new.cycles < old.cycles
    assert last.startswith(f"Cascader against Vela: SRAM {new.sram_bytes:,} ")
    assert "CPU: l2_normalization" in result.stdout

    (summary,), (template,) = rows(folder / SUMMARY), rows(velas / SUMMARY)
    assert list(summary) == list(template)
    assert float(template["sram_memory_used"]) * 1024 == old.sram_bytes  # so ours is meant alike
    assert float(summary["sram_memory_used"]) * 1024 == new.sram_bytes
    assert int(summary["cycles_total"]) == new.cycles
    assert float(summary["inference_time"]) == pytest.approx(new.cycles / 500e6)
    assert int(summary["off_chip_flash_weight_read_bytes"]) >= int(
        summary["total_npu_encoded_weights"]
    )
    layers = rows(folder / "net_per-layer.csv")
    assert list(layers[0]) == list(rows(velas / "net_per-layer.csv")[0])
    assert sum(int(layer["Op Cycles"]) for layer in layers) == new.cycles
    assert [layer["Target"] for layer in layers].count("CPU") == 1
    assert "'=1+1" in [layer["Name"] for layer in layers]


def test_size_takes_less_and_a_missed_cache_size_is_loud(switch, velas, tmp_path):
    result, last = switch("--optimise=Size", "--arena-cache-size=1000", "--output-dir", "a/b")
    assert last.startswith("Cascader against Vela")
    assert "WARNING: --arena-cache-size is NOT met" in result.stderr
    new, old = (measured(each / "net_vela.tflite") for each in (tmp_path / "a/b", velas))
    assert new.sram_bytes < old.sram_bytes * 0.7


def test_size_spends_no_time_on_saving_a_dedicated_sram(net, tmp_path):
    flags = ["--accelerator-config=ethos-u65-256", "--optimise=Size", "--config=Arm/vela.ini"]
    flags += ["--system-config=Ethos_U65_High_End", "--memory-mode=Dedicated_Sram"]
    subprocess.run(
        [*VELA, net, *flags, f"--output-dir={tmp_path}"], check=True, capture_output=True
    )
    assert KEPT not in run("vela", net, *flags, "--output-dir", tmp_path / "ours").stdout
    old, new = (
        cascader.inspect(folder / "net_vela.tflite").summary
        for folder in (tmp_path, tmp_path / "ours")
    )
    assert new.cycles <= old.cycles
    assert new.dram_bytes <= old.dram_bytes


def test_flags_that_matter_are_honoured(switch, tmp_path):
    flags = ("--max-block-dependency", 1, "--disable-cascading", "--ignore-ops", "MAX_POOL_2D")
    _, last = switch("--optimise", "Size", *flags)
    assert last.startswith("Cascader against Vela")
    compiled = read_compiled(tmp_path / "output/net_vela.tflite")
    kernels = [step for step in compiled.program.steps if isinstance(step, NpuStep)]
    assert max(step.block_dependency for step in kernels) <= 1
    assert sum(not operator.on_npu for operator in compiled.operators) == 2
    assert measured(tmp_path / "output/net_vela.tflite").sram_bytes >= 24 * 22 * 32


def test_so_is_an_alignment_by_whichever_compiler(switch, tmp_path):
    switch("--cpu-tensor-alignment", 1024)
    compiled = read_compiled(tmp_path / "output/net_vela.tflite")
    ends = [compiled.tensors[i] for op in compiled.operators for i in op.outputs]
    assert {tensor.span.offset % 1024 for tensor in ends} == {0}


def test_what_only_vela_can_do_is_left_to_it_by_name(switch, tmp_path):
    _, last = switch("--enable-debug-db")
    assert last.startswith(f"{KEPT}--enable-debug-db")
    assert (tmp_path / "output/net_debug.xml").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda velas: velas._replace(cycles=10), "more cycles"),
        (
            lambda velas: velas._replace(
                compiled=replace(velas.compiled, program=velas.compiled.program._replace(steps=()))
            ),
            "l2_normalization on the NPU that we leave to the CPU",
        ),
    ],
)
def test_a_better_vela_stands(switch, velas, tmp_path, monkeypatch, change, reason):
    def rigged(data, name, device, measure=matching._measured):
        found = measure(data, name, device)
        return change(found) if name.startswith("Vela") else found

    monkeypatch.setattr(matching, "_measured", rigged)
    monkeypatch.setattr(matching, "_EFFORTS", (1,))
    _, last = switch()
    assert last.startswith(KEPT)
    assert reason in last
    for name in ("net_vela.tflite", SUMMARY):
        assert (tmp_path / "output" / name).read_bytes() == (velas / name).read_bytes()


def test_velas_refusal_is_ours_and_writes_nothing(net, tmp_path):
    flags = ("--system-config", "Nowhere", "--output-dir", tmp_path / "out")
    assert "Nowhere" in run("vela", net, *flags, status=1).stderr
    assert not (tmp_path / "out").exists()


def test_questions_go_to_vela_and_every_flag_of_its_is_known(capfd):
    run("vela", "--version")
    assert capfd.readouterr().out == "5.2.0\n"
    usage = subprocess.run([*VELA, "--help"], capture_output=True, text=True).stdout
    flags = set(re.findall(r"\[(--[\w-]+)", usage))
    assert flags == set(re.findall(r"\[(--[\w-]+)", arguments._parser().format_usage()))


def test_the_excess_of_arena_is_no_less_than_in_tflite_micro(net, velas):
    pytest.importorskip("tflite_micro")
    from cascader.commands.compiling import compile_plan
    from tests.support.micro import least_arena_bytes

    files = [
        compile_plan(net, cascader.plan(net, NPU, **options), verify=False).data
        for options in ({"optimise": "size"}, {"separate_io_regions": True})
    ]
    files.append((velas / "net_vela.tflite").read_bytes())
    assert all(parse_compiled(data, "it").is_placed for data in files)
    *ours, theirs = (least_arena_bytes(data, 1 << 17) for data in files)
    for data, least in zip(files, ours, strict=False):
        excess = arena_excess(decode_model(data), decode_model(files[-1]))
        assert least - theirs <= excess <= max(least - theirs, -1024) + 1024


def test_raw_output_of_velas_older_core_is_written_as_it_is(chain, tmp_path):
    flags = "--debug-force-legacy-core", "--output-format=raw", f"--output-dir={tmp_path}"
    assert run("vela", chain, *flags).stdout.splitlines()[-1].startswith(KEPT)
    assert (tmp_path / "chain_vela_sg0.npz").is_file()


@pytest.mark.parametrize("flags", [(), ("--enable-debug-db",)])
def test_names_stay_text_whichever_result_is_written(tmp_path, monkeypatch, flags):
    monkeypatch.chdir(tmp_path)
    model = ModelBuilder()
    x = model.conv(model.input((1, 8, 8, 8)), 8)
    model.graph.tensors[x.index].name = "@SUM(1)"
    path = model.save(tmp_path / "=1+2.tflite", x)
    result = run("vela", path, "--verbose-performance", *flags)
    assert (KEPT in result.stdout) == bool(flags)
    tables = (csv.reader(each.read_text().splitlines()) for each in tmp_path.glob("output/*.csv"))
    cells = {cell for table in tables for row in table for cell in row}
    assert {"'=1+2", "'@SUM(1)"} <= cells
    assert not [cell for cell in cells if cell.startswith(("=", "+", "@"))]


def test_an_input_that_velas_file_keeps_is_kept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ModelBuilder()
    path = model.save(tmp_path / "one.tflite", model.conv(model.input((1, 32, 32, 16)), 16))
    assert KEPT not in run("vela", path, "--accelerator-config", NPU, "--optimise=Size").stdout
    runtime = micro().Micro((tmp_path / "output" / "one_vela.tflite").read_bytes())
    runtime.infer(inputs := runtime.noise(model.random))
    assert runtime.input_bytes(0, inputs[0].size) == inputs[0].tobytes()
