"""What holds between steps: what a chain shares, and how early a kernel may start."""

import numpy as np
import pytest
from msgspec.structs import replace

import cascader
from benchmarks.drawing import LEGACY
from benchmarks.proven import compiled_by_vela
from cascader.backends.backend import backend_of, regions_used
from cascader.backends.combinations import TILED_CHAIN
from cascader.backends.neighbours import pairings
from cascader.backends.payload import read_payload
from cascader.backends.proven import unproven_in_program
from cascader.backends.safety import mended, unsafe_steps
from cascader.commands.compiling import compile_plan
from cascader.containers.formats import parse_compiled
from cascader.device.config import as_device
from cascader.errors import VerificationError
from cascader.operators.geometry import Shape
from cascader.operators.npu import Kind
from cascader.program.steps import NpuStep
from tests.support.tflite_models import ModelBuilder

U85 = {"system_config": "Ethos_U85_SYS_Flash_High", "memory_mode": "Shared_Sram"}
NPU = as_device("ethos-u85-256").npu


def planned(model, result, folder, **options):
    path = model.save(folder / "model.tflite", result)
    return path, cascader.plan(path, "ethos-u85-256", **U85, **options)


def decoded(path, plan):
    return parse_compiled(compile_plan(path, plan, verify=False).data, "ours")


def kernels(program):
    return [step for step in program.steps if isinstance(step, NpuStep)]


def commands_of(data, name):
    """The value of each such command, and where in the file it lies."""
    payload = read_payload(data[data.index(b"COP1") :])
    start = data.index(payload.commands)
    commands = backend_of(payload.family).commands.read(payload.commands)
    return [(value, start + end - 4) for each, value, end in commands if each.name == name]


def gated(model):
    """A gate with many blocks, which the product broadcasts."""
    x = model.input((1, 8, 8, 1024))
    return model.binary("MUL", x, model.conv(model.input((1, 1, 8, 8)), 1024, 1))


def residual(model, shape=(1, 32, 32, 3), depth=16):
    x = model.conv(model.input(shape), depth)
    x = model.add(x, model.conv(model.conv(x, depth), depth))
    return model.conv(model.depthwise(model.conv(x, 40, 1), 3, 2), 4, 1)


def varied(model):
    x = residual(model, (1, 40, 24, 3), 32)
    x = model.conv(model.reshape(model.conv(x, 96), (1, 10, 24, 96)), 64)
    return model.binary("MUL", x, model.conv(model.reduce("MEAN", x, [1, 2]), 64, 1))


@pytest.mark.parametrize(
    ("name", "flags"), [("ethos-u85-256", ()), ("ethos-u55-128", ()), ("ethos-u55-128", LEGACY)]
)
def test_the_allowance_is_what_vela_gives(tmp_path, name, flags):
    model, npu = ModelBuilder(), as_device(name).npu
    data = compiled_by_vela(model.build(varied(model)), name, flags, tmp_path)
    program = parse_compiled(data, "Vela's").program
    pairs = [
        (step.block_dependency, found.allowed)
        for _, step, found in pairings(npu, program)
        if found.is_related
    ]
    assert all(given <= allowed for given, allowed in pairs)
    met = [given for given, allowed in pairs if given == allowed]
    assert {0, npu.max_block_dependency} <= set(met)
    # Where Vela has two cores, the other may allow more.
    assert npu.traits.has_older_compiler or (len(met) == len(pairs) and len(set(met)) > 2)


def test_a_broadcast_result_is_awaited_whole(tmp_path):
    model = ModelBuilder()
    path, plan = planned(model, gated(model), tmp_path, cascade=False)
    program = decoded(path, plan).program
    *_, (_, product, pairing) = pairings(NPU, program)
    assert product.operation.kind is Kind.MUL and product.block_dependency == 0
    assert pairing.safe > 0


@pytest.fixture(scope="module")
def eager(tmp_path_factory):
    """A plan whose kernels start as early as their reads allow, as an earlier release had them."""
    model = ModelBuilder()
    path, plan = planned(model, residual(model), tmp_path_factory.mktemp("eager"))
    return path, plan, hastened(plan)


def hastened(plan):
    steps = list(plan.steps)
    for position, step, pairing in pairings(plan.device.npu, plan.program):
        steps[position] = replace(step, block_dependency=pairing.safe)
    return replace(plan, steps=tuple(steps))


def test_a_stored_dependency_above_velas_is_lowered_as_it_compiles(eager):
    path, plan, stored = eager
    assert any("above Vela's" in each for each in unproven_in_program(NPU, stored.program))
    assert unsafe_steps(NPU, stored.program) == {}
    assert mended(stored.program, plan.device) == plan.program
    assert unproven_in_program(NPU, decoded(path, stored).program) == {}


def test_a_file_with_a_dependency_above_velas_fails(eager, tmp_path, monkeypatch):
    path, _, stored = eager
    with monkeypatch.context() as patch:
        patch.setattr("cascader.backends.linking.with_safe_waits", lambda program, npu: program)
        (file := tmp_path / "npu.tflite").write_bytes(decoded(path, stored).data)
    with pytest.raises(VerificationError, match="block dependency above Vela's"):
        cascader.verify(path, file)


def test_on_a_u55_one_that_suits_its_reads_is_only_flagged(tmp_path, monkeypatch):
    """Vela takes a first row to read three, though padding stands for one of them."""
    model = ModelBuilder()
    x = model.depthwise(model.depthwise(model.input((1, 3, 16, 16))))
    path, file = model.save(tmp_path / "model.tflite", x), tmp_path / "npu.tflite"
    plan = cascader.plan(path, "ethos-u55-64", cascade=False, without=["overlap", "in-place"])
    by_rows = [
        replace(step, block=Shape(1, 16, 16)) if isinstance(step, NpuStep) else step
        for step in plan.steps
    ]
    monkeypatch.setattr("cascader.backends.linking.with_safe_waits", lambda program, npu: program)
    file.write_bytes(decoded(path, hastened(replace(plan, steps=tuple(by_rows)))).data)
    [flagged] = cascader.verify(path, file).unproven
    assert "block dependency above Vela's" in flagged


def test_a_chain_keeps_the_accumulators_of_its_first_operation(tmp_path):
    model = ModelBuilder("int16")
    x = model.input((1, 12, 12, 16))
    path, plan = planned(model, model.add(model.conv(x, 16), x), tmp_path)
    compiled = decoded(path, plan)
    assert all(step.chain for step in kernels(compiled.program))
    [(wide, _)] = commands_of(compiled.data, "ACC_FORMAT")
    assert wide & 3 == 1  # 48 bits
    # The link sets its operands anew, so one of those commands can give way to ACC_FORMAT.
    _, spare = commands_of(compiled.data, "IFM_ZERO_POINT")[1]
    narrow = backend_of(NPU.family).commands["ACC_FORMAT"].encode(wide & ~3)
    file = tmp_path / "npu.tflite"
    file.write_bytes(compiled.data[:spare] + narrow + compiled.data[spare + 4 :])
    with pytest.raises(VerificationError, match="changes ACC_FORMAT inside its chain"):
        cascader.verify(path, file, allow_unproven=True)


def test_no_chain_crosses_the_seam_of_a_ring(tmp_path):
    def tiled(**options):
        model = ModelBuilder()
        path, plan = planned(model, residual(model), tmp_path, optimise="size", **options)
        chains = [step for step in kernels(decoded(path, plan).program) if step.chain]
        assert len(chains) > 1
        maps = (each for step in chains for each in (*step.inputs, step.ofm))
        return plan, any(each.tiles.height0 < each.shape.height for each in maps)

    assert not tiled()[1]
    plan, has_tiles = tiled(allow_unproven=True)
    assert has_tiles and TILED_CHAIN in unsafe_steps(NPU, plan.program)


def test_a_chaining_buffer_is_not_taken_for_a_region(tmp_path):
    model = ModelBuilder("int16")
    x = model.conv(model.input((1, 12, 12, 16)), 16)
    for code in ("ADD", "MUL", "SUB"):
        x = model.binary(code, x, model.constant_like(x, (1,)))
    path, plan = planned(model, x, tmp_path)
    raw = compile_plan(path, plan, container="raw", verify=False).data
    (tmp_path / "npu.npz").write_bytes(raw)
    payload = np.load(tmp_path / "npu.npz")["cmd_data"].tobytes()
    assert 2 in dict(commands_of(payload, "OFM_REGION"))
    assert regions_used(read_payload(payload)) == {0, 1}
    found = cascader.inspect(tmp_path / "npu.npz", **U85)
    assert found.summary.sram_bytes == plan.summary.sram_bytes
