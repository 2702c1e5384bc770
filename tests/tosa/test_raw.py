"""Raw output and ExecuTorch's containers: written, run as a runtime would, and read again."""

import io
import json
import pickle
import random
import struct
import sys
import tempfile
import zipfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
import pytest
from ethosu.vela import vela

from cascader.commands.compiling import compile_plan
from cascader.commands.planning import Planner
from cascader.containers.formats import parse_compiled
from cascader.containers.raw import delegate, npz
from cascader.device.config import EthosuDeviceConfig
from cascader.errors import InputError
from tests.support.commands import run, words
from tests.support.raw_runtime import pte_of, run_call
from tests.support.sample_models import recurrent
from tests.support.tflite_models import ModelBuilder
from tests.support.tosa_cases import CASES, MAP, on, sample_of
from tests.support.tosa_mutations import compiled_sample, damaged_container

# As ExecuTorch's EthosUCompileSpec("ethos-u55-128") has them.
FLAGS = [
    *("--accelerator-config=ethos-u55-128", "--config=Arm/vela.ini", "--output-format=raw"),
    *("--system-config=Ethos_U55_High_End_Embedded", "--memory-mode=Shared_Sram"),
]


def delegate_of(sample, device="ethos-u55-128"):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "model.tosa")).write_bytes(sample.data)
        plan = Planner(path, device).choose()
        return compile_plan(path, plan, container="executorch", verify=False)


def _two_ways(m, x):
    y = m.add(m.conv(x, 8), m.input((1, 1, 1, 8)))
    return [m.sum(y, 1, 2), m.activation(m.conv(y, 3))]


def by_vela(path, flags=FLAGS):
    assert not vela.main([str(path), *flags, f"--output-dir={path.parent}"])
    return path.with_name(f"{path.stem}_vela.npz")


def expected_bytes(sample):
    return [each.tobytes() for each in sample.outputs]


@pytest.mark.parametrize("device", ["ethos-u55-128", "ethos-u65-256", "ethos-u85-256"])
@pytest.mark.parametrize(("case", "type"), [(_two_ways, "int8"), (CASES["causal"], "int16")])
def test_raw_output_computes_the_model(saved, tmp_path, device, case, type):
    path, sample = saved(case, type)
    with chdir(tmp_path):
        run("compile", path, "-d", device, "--optimise", "size")
    call, _ = npz.unpack((tmp_path / "model_npu.npz").read_bytes())
    assert run_call(call, sample.inputs) == expected_bytes(sample)


def test_raw_output_has_velas_keys_and_needs_no_pickle(saved, tmp_path):
    path, _ = saved(_two_ways)
    run("compile", path, "-d", "ethos-u55-128", "-o", tmp_path / "ours.npz")
    ours, theirs = dict(np.load(tmp_path / "ours.npz")), np.load(by_vela(path))
    assert sorted(ours) == sorted(theirs)
    for key in (key for key in ours if not key.startswith("variable") and "quant" not in key):
        assert (ours[key].dtype.kind, ours[key].ndim) == (theirs[key].dtype.kind, theirs[key].ndim)
        if key.endswith(("put_shape", "_elem_size", "_region")):
            np.testing.assert_array_equal(ours[key], theirs[key], key)


@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
@pytest.mark.parametrize("case", [_two_ways, CASES["transposed conv, 2x2"]])
def test_velas_raw_output_replays(saved, npu, case):
    path, sample = saved(case)
    result = by_vela(path, [f"--accelerator-config={npu}", "--output-format=raw"])
    assert run_call(npz.unpack(result.read_bytes())[0], sample.inputs) == expected_bytes(sample)


def test_velas_raw_output_with_variables_is_inspected_but_not_verified(tmp_path):
    model, outputs = recurrent()
    for index in model.graph.operators[0].intermediates:  # as the converter writes them
        model.graph.tensors[index].shape = [0]
    result = by_vela(path := model.save(tmp_path / "m.tflite", *outputs))
    found = json.loads(run("inspect", result, "--json", "-").stdout)
    assert found["summary"]["sram_bytes"] == np.load(result)["scratch_size"]
    assert "which Vela pickles" in words(run("verify", path, result, status=1).stderr)


@pytest.mark.parametrize("flags", [(), ("--separate-io-regions",)])
def test_a_tflite_model_becomes_raw_output(tmp_path, flags):
    model, path, result = ModelBuilder("uint8"), tmp_path / "m.tflite", tmp_path / "m.npz"
    x = model.input((1, 8, 8, 4))
    model.save(path, model.conv(x, 8))
    run("compile", path, "-o", result, *flags)
    assert run("verify", path, result).stdout.startswith("Verified")
    stated = np.load(result)["input_quantization"][0]
    assert (stated["quant_type"], stated["scale"][0]) == ("per_tensor", np.float32(x.scale))
    assert np.load(result)["output_region"].tolist() == [4 if flags else 1]


def test_raw_output_refuses_an_operator_for_the_cpu(tmp_path):
    model, path = ModelBuilder(), tmp_path / "m.tflite"
    model.save(path, model.softmax(model.conv(model.input((1, 8, 8, 4)), 8)))
    result = run("compile", path, "--format", "raw", "--ignore-ops", "softmax", status=1)
    assert "no interpreter in raw output" in result.stderr


def test_without_the_reference_the_data_flow_is_checked_and_it_says_so(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "tosa_reference_model", None)
    shown = words(run("plan", saved(CASES["conv"])[0], "--verify").stdout)
    assert "Unchecked" in shown
    assert "pip install '.[tosa]'" in shown
    assert "Data flow" in shown


def test_output_of_another_model_is_refused(saved, tmp_path):
    run("compile", saved(CASES["conv"])[0], "-o", tmp_path / "m.npz")
    result = run("verify", saved(CASES["depthwise"])[0], tmp_path / "m.npz", status=1)
    assert "other inputs or outputs" in words(result.stderr)


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(("key", "status"), [("input_quantization", 0), ("input_shape", 1)])
def test_nothing_is_unpickled(tmp_path, key, status):
    arrays, trace = (
        dict(np.load(io.BytesIO(compiled_sample(tmp_path, "ethos-u55-128")[1]))),
        tmp_path / "trace",
    )
    np.savez(tmp_path / "m.npz", **arrays | {key: np.array([_Trap(trace)])})
    run("inspect", tmp_path / "m.npz", status=status)
    assert not trace.exists()
    pickle.loads(pickle.dumps(_Trap(trace))).close()
    assert trace.exists()


def test_a_header_that_claims_a_huge_array_allocates_nothing(tmp_path):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name in ("cmd_data", "weight_region"):
            with archive.open(f"{name}.npy", "w") as member:
                header = {"descr": "<i8", "fortran_order": False, "shape": (1 << 50,)}
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError, match="truncated or corrupt"):
        parse_compiled(file.getvalue(), "m.npz")


def test_a_delegate_has_the_blocks_that_the_runtime_reads():
    sample = sample_of(_two_ways)
    compiled = delegate_of(sample)
    data, blocks = compiled.data, {}
    while data:
        name, length, *reserved = struct.unpack("<16s4i", data[:32])
        assert reserved == [0, 0, 0]
        blocks[name.rstrip(b"\0").decode()] = data[32 : 32 + length]
        data = data[32 + (length + 15) // 16 * 16 :]
    names = "vela_bin_stream cmd_data weight_data scratch_size inputs outputs vela_end_stream"
    assert " ".join(blocks) == names
    assert blocks["cmd_data"].startswith(b"COP1")
    assert blocks["scratch_size"] == compiled.arena_bytes.to_bytes(4, "little")
    count, *first = struct.unpack("<8i", blocks["inputs"][:32])
    assert (count, first) == (2, [1, 1, *MAP, 1])
    assert run_call(delegate.unpack(compiled.data), sample.inputs) == expected_bytes(sample)


def test_inspect_takes_the_settings_that_a_pte_states(tmp_path):
    system = {"system_config": "Ethos_U55_Deep_Embedded", "memory_mode": "Sram_Only"}
    compiled = delegate_of(sample_of(CASES["conv"]), EthosuDeviceConfig("ethos-u55-128", **system))
    stated = [f"--{key.replace('_', '-')}={name}" for key, name in system.items()]
    (path := tmp_path / "m.pte").write_bytes(pte_of([compiled.data], flags=[*FLAGS[:3], *stated]))
    found = json.loads(run("inspect", path, "--json", "-").stdout)
    assert {key: found["device"][key] for key in system} == system
    assert found["summary"]["cycles"] == compiled.plan.summary.cycles
    path.write_bytes(pte_of([compiled.data], flags=["--config=lost.ini", *stated]))
    assert "lost.ini" in run("inspect", path, status=1).stderr
    run("inspect", path, *stated)


@pytest.mark.parametrize("in_segments", [False, True])
def test_inspect_says_what_fills_the_scratch_of_a_pte(tmp_path, in_segments):
    """The sum of the first delegate needs its two operands at once, and writes over one."""
    residual = on((1, 8, 8, 16), lambda m, x: m.add(x, m.input(x.shape)))
    cases = (on((1, 2, 2, 16), CASES["relu"]), residual)
    delegates = [delegate_of(sample_of(c)).data for c in cases]
    (path := tmp_path / "m.pte").write_bytes(pte_of(delegates, in_segments))
    found = json.loads(run("inspect", path, "--json", "-").stdout)
    assert (found["summary"]["io_bytes"], found["cpu_operators"]) == (4096, ["quantize"])
    assert (found["peak"]["step"], found["peak"]["live_bytes"]) == (1, 2 * 8 * 8 * 16)
    assert "What fills the SRAM" in run("inspect", path).stdout


def test_the_latency_of_a_pte_with_an_operator_on_the_cpu_is_not_known(tmp_path):
    compiled = delegate_of(sample_of(CASES["relu"]))
    (path := tmp_path / "m.pte").write_bytes(pte_of([compiled.data]))
    refusal = words(run("inspect", path, "--max-latency", "1s", status=3).stderr)
    assert "the time of quantize is not known" in refusal


def test_the_fullest_moment_of_a_chain_has_a_map_and_the_next(saved, tmp_path):
    path, _ = saved(on((1, 8, 8, 16), lambda m, x: m.max_pool(m.conv(x, 48), (2, 2), (2, 2))))
    whole = ("--no-cascade", "--without", "overlap,prefetch")
    run("compile", path, "-d", "ethos-u55-128", *whole, "-o", tmp_path / "m.npz")
    peak = json.loads(run("inspect", tmp_path / "m.npz", "--json", "-").stdout)["peak"]
    held = {each["holds"]: each["live_bytes"] for each in peak["occupants"]}
    assert held == {"result of conv 3x3": 8 * 8 * 48, "input 0": 8 * 8 * 16}


def test_a_pte_for_another_back_end_is_named(tmp_path):
    (path := tmp_path / "m.pte").write_bytes(pte_of([b"x"], backend="XnnpackBackend"))
    assert "no delegate for EthosUBackend" in words(run("inspect", path, status=1).stderr)
    assert "cascader inspect" in words(run("plan", path, status=1).stderr)


def test_damaged_containers_are_read_or_refused(tmp_path):
    chance, (_, data), read = random.Random(0), compiled_sample(tmp_path, "ethos-u55-128"), 0
    for _ in range(150):
        with suppress(InputError):
            read += bool(parse_compiled(damaged_container(data, chance), "damaged"))
    assert 10 < read < 140


def test_inspect_says_what_it_takes_in_place_of_a_file_that_is_not_compiled(saved, tmp_path):
    (plan := tmp_path / "plan.json").write_text("{}")
    for path in (saved(CASES["relu"])[0], plan):
        assert "is not a compiled model; give" in words(run("inspect", path, status=1).stderr)
