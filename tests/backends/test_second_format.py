"""COP2, and the packed inputs and outputs that Linux needs, beside Vela's."""

import re

import numpy as np
import pytest

import cascader
from benchmarks.proven import compiled_by_vela
from cascader.backends.payload import SecondFormat, read_payload, write_payload
from cascader.checker.bare import run_payload
from cascader.commands.compiling import compile_plan
from cascader.commands.delegating.contest import Delegator
from cascader.commands.delegating.settings import DelegateOptions
from cascader.containers.raw import delegate, npz
from cascader.errors import InputError, LimitError
from cascader.frontends.tflite.model import decode_model
from tests.support.commands import run, words
from tests.support.tflite_models import ModelBuilder
from tests.support.tosa_cases import sample_of

FLAGS = ("--cop-format=COP2", "--separate-io-regions")
PACKED = {"cop_format": "COP2", "separate_io_regions": True}
# As Renesas describes the RZ/G3E: DRAM is as fast as SRAM, so no tensor gains by leaving it.
FAST_DRAM = """
[System_Config.Ethos_U55_Linux]
core_clock=1e9
axi0_port=Sram
axi1_port=Dram
Sram_clock_scale=1.0
Dram_clock_scale=1.0
[Memory_Mode.Dedicated]
const_mem_area=Axi1
arena_mem_area=Axi1
cache_mem_area=Axi0
arena_cache_size=249856
"""


def two_ways(model):
    """Neither size is a multiple of 16."""
    a, b = model.input((1, 7, 9, 3)), model.input((1, 7, 9, 5))
    x = model.add(model.conv(a, 5), b)
    return [x, model.conv(model.conv(x, 24), 3)]


def around_the_cpu(model):
    """One result goes through the CPU, and another past it."""
    skip = model.conv(model.input((1, 7, 9, 3)), 16)
    x = model.conv(model.on_cpu(model.conv(skip, 5)), 16)
    return [model.add(x, skip)]


def saved(folder, build):
    model = ModelBuilder()
    return model.save(folder / "model.tflite", *build(model))


def layout_of(data):
    """For each `ethos-u` operator: its payload, its fast memory, and each operand's place."""
    model = decode_model(data)
    tensors = model.subgraphs[0].tensors
    offsets = model.metadata["OfflineMemoryAllocation"].view("<i4")[3:].tolist()
    return [
        (
            tensors[each.inputs[0]].data.tobytes(),
            tensors[each.inputs[3]].shape[0],
            [
                [(tensors[i].shape, offsets[i]) for i in side]
                for side in (each.inputs[4:], each.outputs)
            ],
        )
        for each in model.subgraphs[0].operators
        if each.custom_code == "ethos-u"
    ]


@pytest.mark.parametrize("flags", [FLAGS, FLAGS[:1]])
@pytest.mark.parametrize("npu", ["ethos-u55-256", "ethos-u85-256"])
def test_ours_has_the_layout_of_velas(tmp_path, npu, flags):
    path = saved(tmp_path, two_ways)
    (velas := tmp_path / "velas.tflite").write_bytes(
        compiled_by_vela(path.read_bytes(), npu, flags, tmp_path)
    )
    assert cascader.verify(path, velas).bit_exact
    assert (
        "Verified" in run("compile", path, "-d", npu, *flags, "-o", tmp_path / "ours.tflite").output
    )
    [(theirs, their_fast, their_places)] = layout_of(velas.read_bytes())
    [(ours, fast, places)] = layout_of((tmp_path / "ours.tflite").read_bytes())
    identity = np.frombuffer(ours, "<u4", 2, 40).tolist()
    second = SecondFormat(flags == FLAGS, their_fast)
    assert write_payload(*identity, read_payload(theirs).commands, second) == theirs
    assert ours[:8] + ours[24:52] == theirs[:8] + theirs[24:52]
    assert int.from_bytes(ours[52:60], "little") == fast
    assert flags != FLAGS or places == their_places


@pytest.mark.parametrize("optimise", ["size", "performance"])
def test_what_outlasts_a_call_is_one_of_its_outputs(tmp_path, optimise):
    path = saved(tmp_path, around_the_cpu)
    plan = cascader.plan(path, board="renesas-rzg3e", optimise=optimise)
    compiled = compile_plan(path, plan)
    assert compiled.verification.bit_exact
    (*_, (_, given)), (*_, (taken, _)) = layout_of(compiled.data)
    assert (
        {shape for shape, _ in given}
        == {shape for shape, _ in taken}
        == {(1, 7, 9, 16), (1, 7, 9, 5)}
    )


def test_a_delegate_for_direct_drive_runs_with_five_regions(tmp_path):
    def case(m, x):
        y = m.add(m.conv(x, 5), m.input((1, 1, 1, 5)))
        return [m.conv(y, 3), y]

    sample, path = sample_of(case), tmp_path / "model.tosa"
    path.write_bytes(sample.data)
    plan = cascader.plan(path, "ethos-u55-128", **PACKED)
    call = delegate.unpack(compile_plan(path, plan, container="executorch").data)
    assert [(each.region, each.offset) for each in (*call.inputs, *call.outputs)] == [
        *((3, 0), (3, 848), (4, 0), (4, 128))
    ]
    inputs = b"".join(each.tobytes().ljust(-(-each.nbytes // 16) * 16) for each in sample.inputs)
    scratch, outputs = np.zeros(call.arena_bytes, np.uint8), np.zeros(128 + 210, np.uint8)
    constants, packed = (np.frombuffer(each, np.uint8) for each in (call.constants, inputs))
    run_payload(call.payload, [constants, scratch, scratch, packed, outputs])
    assert [outputs[:126].tobytes(), outputs[128:].tobytes()] == [
        o.tobytes() for o in sample.outputs
    ]
    assert npz.unpack(compile_plan(path, plan, container="raw").data)[0].payload == call.payload


def test_the_partitioner_follows_the_flags_of_direct_drive():
    flags = ["--accelerator-config=ethos-u55-128", "--output-format=raw", *FLAGS]
    sample = sample_of(lambda m, x: m.conv(m.conv(x, 32), 8))
    decision = Delegator(flags, DelegateOptions(optimise="size")).compile(sample.data)
    assert decision.reason is None
    ours, velas = (npz.unpack(each.data)[0] for each in (decision.ours, decision.velas))
    assert ours.payload[:8] == velas.payload[:8]
    for side in ("inputs", "outputs"):
        assert [each[:4] for each in getattr(ours, side)] == [e[:4] for e in getattr(velas, side)]


def test_velas_command_line_gets_our_plan(tmp_path):
    model = ModelBuilder()
    x = model.conv(model.depthwise(model.conv(model.input((1, 24, 22, 3)), 32)), 16, 1)
    path = model.save(tmp_path / "net.tflite", x)
    (ini := tmp_path / "board.ini").write_text(FAST_DRAM)
    system = f"--config={ini}", "--system-config=Ethos_U55_Linux", "--memory-mode=Dedicated"
    said = run("vela", path, *FLAGS, *system, "--optimise=Size", f"--output-dir={tmp_path}").output
    assert "Cascader against Vela" in said
    fast, arena, cycles, _ = map(
        int, re.findall(r"\(([-+]\d+)%\)", said.partition("Cascader against")[2])
    )
    assert max(fast, arena) <= 0 and (cycles <= 0 or (cycles <= 5 and min(fast, arena) < 0)), said
    [(payload, *_)] = layout_of((tmp_path / "net_vela.tflite").read_bytes())
    assert read_payload(payload).packed_operands


def test_each_runtime_takes_its_own_format(tmp_path):
    path, usual = saved(tmp_path, two_ways), tmp_path / "usual.tflite"
    with pytest.raises(LimitError, match="is for Linux"):
        cascader.compile(path, board="himax-we2", **PACKED)
    with pytest.raises(InputError, match="reads only COP1"):
        cascader.plan(path, board="nxp-imx93", cop_format="COP2")
    run(
        "compile",
        path,
        "--system-config=Ethos_U65_High_End",
        "--memory-mode=Dedicated_Sram",
        "-o",
        usual,
    )
    said = run("inspect", usual, "--board", "renesas-rzg3e", status=3).output
    assert "takes only COP2 with separate I/O regions" in words(said)


def test_a_tensor_filled_on_both_sides_of_the_cpu_is_refused(tmp_path):
    def joined(model):
        x = model.conv(model.input((1, 7, 9, 3)), 16)
        return [
            model.conv(model.concatenate([x, model.conv(model.on_cpu(model.conv(x, 4)), 16)]), 4)
        ]

    path = saved(tmp_path, joined)
    with pytest.raises(InputError, match="Add --ignore-ops CONCATENATION"):
        cascader.compile(path, **PACKED)
    assert cascader.compile(path, ignore_ops=["CONCATENATION"], **PACKED).verification.bit_exact
