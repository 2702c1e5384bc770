"""The partitioner against a stand-in for ExecuTorch. A benchmark runs it in the real one."""

import importlib.metadata
import re
import sys
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple

import pytest

from cascader.commands.delegating import contest
from cascader.containers.raw import delegate, npz
from cascader.errors import InputError, LimitError
from tests.support.raw_runtime import run_call
from tests.support.tosa_cases import CASES, on, sample_of

FLAGS = [
    *("--accelerator-config=ethos-u55-128", "--config=Arm/vela.ini", "--output-format=raw"),
    *("--system-config=Ethos_U55_High_End_Embedded", "--memory-mode=Shared_Sram"),
]
CONV = sample_of(CASES["conv"])
# Its weights are read several times, and so are faster from SRAM.
HEAVY = sample_of(on((1, 16, 16, 8), lambda m, x: m.conv(m.conv(x, 32), 4)))


def spec(*extra, **fields):
    return SimpleNamespace(compiler_flags=[*FLAGS, *extra], **fields)


class CompileSpec(NamedTuple):
    key: str
    value: object


class DelegationSpec(NamedTuple):
    backend_id: str
    compile_specs: list


class EthosUPartitioner:
    def __init__(self, compile_spec, additional_checks=None):
        self.delegation_spec = DelegationSpec("EthosUBackend", [CompileSpec("all", compile_spec)])

    def partition(self, program):
        """A program is its delegates' samples, beside a parameter of 4,000 bytes on the CPU."""
        value = SimpleNamespace(shape=(10, 100), element_size=lambda: 4)
        node = SimpleNamespace(name="p", op="placeholder", meta={"val": value}, users=())
        signature = SimpleNamespace(
            inputs_to_parameters={"p": "weight"},
            inputs_to_buffers={},
            inputs_to_lifted_tensor_constants={},
            buffers_to_mutate={},
        )
        module = SimpleNamespace(graph=SimpleNamespace(nodes=[node]))
        return SimpleNamespace(
            tagged_exported_program=SimpleNamespace(graph_signature=signature, graph_module=module),
            partition_tags=dict.fromkeys(range(len(program)), DelegationSpec("EthosUBackend", [])),
        )


class ArmPassManager:
    def transform_to_backend_pipeline(self, graph_module):
        stack = {"": ("", "Net"), "a": ("stem.0", "torch.nn.modules.conv.Conv2d")}
        meta = {"nn_module_stack": stack, "torch_fn": ("conv2d_1", "builtin.conv2d")}
        return SimpleNamespace(
            graph=SimpleNamespace(nodes=[SimpleNamespace(name="input_0", meta=meta)])
        )


@cache
def _remembered(tosa, flags):
    return {}


@pytest.fixture
def torch(monkeypatch, tmp_path):
    """Its programs are TOSA files, its delegates raw output, and its Vela gives b"vela"."""
    folder = tmp_path / "a folder"
    (folder / "output").mkdir(parents=True)
    result = folder / "output" / "out_vela.npz"

    def preprocess(tosa, specs):
        assert [each.key for each in specs] == ["all"]
        ArmPassManager().transform_to_backend_pipeline(graph_module=None)
        (folder / "out.tosa").write_bytes(tosa)
        fake.arm_vela.vela.main(f"--output-dir={result.parent} {folder}/out.tosa".split(" "))
        return result.read_bytes()

    def lower(partitioner, *samples):
        specs = partitioner.delegation_spec.compile_specs
        partitioner.partition(samples)
        return [fake.EthosUBackend.preprocess(each.data, specs) for each in samples]

    def by_vela_once(self, model, by_vela=contest.Delegator._by_vela):
        known = _remembered(model.read_bytes(), tuple(self._settings.flags))
        return known.get("result") or known.setdefault("result", by_vela(self, model))

    fake = SimpleNamespace(
        version="1.4.1+cpu",
        arm_vela=SimpleNamespace(vela=SimpleNamespace(main=lambda _: result.write_bytes(b"vela"))),
        ArmPassManager=ArmPassManager,
        EthosUBackend=SimpleNamespace(preprocess=preprocess),
        EthosUPartitioner=EthosUPartitioner,
        CompileSpec=CompileSpec,
        lower=lower,
    )
    modules = ("backends.arm", "backends.arm._passes", "backends.arm.ethosu")
    for name in (*modules, "exir.backend.compile_spec_schema"):
        monkeypatch.setitem(sys.modules, f"executorch.{name}", fake)
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda n: fake.version if n == "executorch" else real(n)
    )
    monkeypatch.setattr(contest.Delegator, "_by_vela", by_vela_once)
    ours = importlib.import_module("cascader.executorch").CascaderPartitioner
    fake.ours = lambda *arguments, **keywords: ours(*arguments, verify=False, **keywords)
    fake.verifying = ours
    fake.call = lambda by, sample: npz.unpack(*lower(by, sample))[0]
    yield fake
    for name in [name for name in sys.modules if name.startswith("cascader.executorch")]:
        del sys.modules[name]


def test_it_takes_its_own_delegates_and_leaves_the_rest_to_vela(torch, capsys):
    ours = torch.ours(spec(), optimise="size")
    assert ours.delegation_spec.backend_id == "EthosUBackend"
    call = torch.call(ours, CONV)
    assert run_call(call, CONV.inputs) == [CONV.outputs[0].tobytes()]
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"Delegate 1, by Cascader: scratch {call.arena_bytes:,} (Vela ")
    assert torch.lower(EthosUPartitioner(spec()), CONV) == [b"vela"]


def test_without_a_budget_it_takes_no_more_scratch_than_vela(torch, capsys):
    small = spec("--optimise Size")
    call = torch.call(torch.ours(small, optimise="performance"), HEAVY)
    velas = int(capsys.readouterr().out.split("(Vela ")[1].split(")")[0].replace(",", ""))
    roomy = torch.call(torch.ours(small, 1 << 20, "performance"), HEAVY)
    assert call.arena_bytes <= velas < roomy.arena_bytes
    assert torch.call(torch.ours(small, 1 << 20), HEAVY).arena_bytes < velas  # the spec's goal


@pytest.mark.parametrize("mode", ["Shared_Sram", "Sram_Only"])
def test_the_specs_scratch_size_bounds_the_scratch_alone(torch, mode):
    bounded = spec(f"--memory-mode={mode}", max_scratch_size=6000)
    assert torch.call(torch.ours(bounded), HEAVY).arena_bytes <= 6000
    bounded.max_scratch_size = 64
    with pytest.raises(LimitError, match="max_scratch_size of 64"):
        torch.call(torch.ours(bounded), HEAVY)


def test_a_refusal_has_pytorchs_names_and_the_argument_to_write(torch):
    with pytest.raises(LimitError, match=r"sram_bytes=\d+") as refusal:
        torch.call(torch.ours(spec(), 64), CONV)
    assert "conv2d in stem.0 (Conv2d)" in str(refusal.value)
    assert "--" not in str(refusal.value)


def test_flash_is_limited_for_all_delegates_together(torch):
    call = torch.call(torch.ours(spec()), HEAVY)
    enough_for_one = torch.ours(spec(), flash_bytes=6000 + call.stored_bytes * 3 // 2)
    for _ in range(2):  # each program starts afresh
        torch.lower(enough_for_one, HEAVY)
    with pytest.raises(LimitError, match=r"(?s)flash_bytes is missed.*earlier delegates"):
        torch.lower(enough_for_one, HEAVY, HEAVY)


def test_the_limits_count_the_rest_of_the_file(torch):
    file_bytes = len(delegate.pack(torch.call(torch.ours(spec()), CONV))) + 4000
    with pytest.raises(LimitError, match=r"(?s)flash_bytes is missed.*rest of the \.pte"):
        torch.call(torch.ours(spec(), flash_bytes=file_bytes), CONV)
    in_sram = spec("--memory-mode=Sram_Only")
    with pytest.raises(LimitError) as refusal:
        torch.call(torch.ours(in_sram, 64), CONV)
    least = int(re.search(r"sram_bytes=(\d+)", str(refusal.value))[1])
    call = torch.call(torch.ours(in_sram, least), CONV)
    assert call.arena_bytes + len(delegate.pack(call)) + 4000 <= least


def test_what_we_cannot_compile_is_velas_and_is_said(torch, capsys):
    (data,) = torch.lower(torch.ours(spec("--enable-debug-db")), CONV)
    call, description = npz.unpack(data)
    assert (description, run_call(call, CONV.inputs)) == ("", [CONV.outputs[0].tobytes()])
    line = capsys.readouterr().out
    assert "by Vela" in line
    assert "because: --enable-debug-db" in line


def test_mistakes_show_before_any_lowering(torch):
    with pytest.raises(InputError, match="There is no goal 'sise'"):
        torch.ours(spec(), optimise="sise")
    with pytest.raises(InputError, match="positive number of bytes"):
        torch.ours(spec(), "64KiB")
    with pytest.raises(InputError, match="--separate-persistent-region"):
        torch.ours(spec("--separate-persistent-region"))
    torch.version = "1.40.0"
    with pytest.raises(InputError, match=r"knows ExecuTorch 1\.4.*this is 1\.40\.0"):
        torch.ours(spec())


@pytest.mark.filterwarnings("ignore:Unchecked")  # without the TOSA reference model
def test_a_result_of_velas_that_is_wrong_does_not_take_the_place_of_ours(torch):
    squares = sample_of(on((1, 4), lambda m, _: m.product(*[m.input((1, 8, 8), "int32")] * 2)))
    with pytest.raises(LimitError, match=r"(?s)saturates.*Give sram_bytes"):
        torch.lower(torch.verifying(spec()), squares)
    assert npz.unpack(*torch.lower(torch.verifying(spec(), 1 << 20), squares))[1]
