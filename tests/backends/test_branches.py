"""Conditions: both arms in the plan, one in each run of the commands, and Vela's too."""

import numpy as np
import pytest
from ethosu.vela import vela

import cascader
from cascader.commands.compiling import compile_plan
from cascader.containers.formats import parse_compiled
from cascader.containers.raw import npz
from cascader.errors import InputError
from cascader.program.paths import jumps_of
from tests.support.raw_runtime import run_call
from tests.support.tosa_cases import built, on, sample_of

SYSTEM = {"system_config": "Ethos_U85_SYS_DRAM_Mid", "memory_mode": "Sram_Only"}
IMAGE = (1, 12, 12, 16)


def _test(m, x, outcome):
    """Whether the largest element is above a constant, which is chosen to give `outcome`."""
    largest = m.widen(m.reduce("MAX", m.reshape(x, (1, 1, 1, -1)), 3))
    return m.elementwise("GREATER", largest, m.constant(largest.values - outcome, "int32"))


def _deep(m, x):
    return [m.table(m.conv(m.conv(x, 32), 16))]


def _shallow(m, x):
    return [m.table(m.conv(m.depthwise(x), 16))]


def two_arms(m, x, outcome):
    x = m.conv(x, 16)
    return m.table(m.conv(*m.condition(_test(m, x, outcome), _deep, _shallow, x), 8, 1))


def two_results(m, x, outcome):
    def arm(m, x):
        return [y := m.conv(x, 16), m.conv(y, 8)]

    return [*m.condition(_test(m, x, outcome), arm, arm, x), m.table(x)]


def nested(m, x, outcome):
    def inner(m, x):
        y = m.conv(x, 16)
        return m.condition(_test(m, y, outcome), _deep, _shallow, y)

    return m.condition(_test(m, x, True), inner, _deep, x)


def in_a_row(m, x, outcome):
    [y] = m.condition(_test(m, x, outcome), _deep, _shallow, x)
    return m.condition(_test(m, y, not outcome), _shallow, _deep, y)


def passed_through(m, x, outcome):
    y = m.conv(x, 16)
    [z] = m.condition(_test(m, x, outcome), _deep, lambda m, y: [m.elementwise("IDENTITY", y)], y)
    return m.add(y, z)


def saved(folder, case, outcome):
    sample = sample_of(on(IMAGE, lambda m, x: case(m, x, outcome)))
    (path := folder / "model.tosa").write_bytes(sample.data)
    return path, sample


def by_vela(path):
    flags = ["--accelerator-config=ethos-u85-256", "--config=Arm/vela.ini", "--output-format=raw"]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in SYSTEM.items()]
    vela.main([str(path), *flags, f"--output-dir={path.parent}"])
    return path.with_name("model_vela.npz")


def results_of(data, sample):
    return run_call(npz.unpack(data)[0], sample.inputs)


@pytest.mark.parametrize("outcome", [True, False])
@pytest.mark.parametrize(
    ("case", "forks"),
    [(two_arms, 1), (two_results, 1), (nested, 2), (in_a_row, 2), (passed_through, 0)],
)
def test_the_commands_run_the_arm_that_is_chosen(tmp_path, case, forks, outcome):
    path, sample = saved(tmp_path, case, outcome)
    plan = cascader.plan(path, "ethos-u85-256", **SYSTEM)
    data = compile_plan(path, plan, container="raw").data
    assert results_of(data, sample) == [each.tobytes() for each in sample.outputs]
    jumps = jumps_of(parse_compiled(data, "ours").program).values()
    assert sum(jump.is_conditional for jump in jumps) >= forks
    (file := tmp_path / "npu.npz").write_bytes(data)
    cycles = cascader.inspect(file, **SYSTEM).summary.cycles
    assert cycles < plan.summary.cycles or (not forks and cycles == plan.summary.cycles)


@pytest.mark.parametrize("outcome", [True, False])
def test_velas_branches_are_followed_and_timed_by_the_longer_arm(tmp_path, outcome):
    path, sample = saved(tmp_path, two_arms, outcome)
    file = by_vela(path)
    assert results_of(file.read_bytes(), sample) == [each.tobytes() for each in sample.outputs]
    pixels = np.prod(IMAGE[:3])
    macs = pixels * (9 * 16 * 16 + 2 * 9 * 16 * 32 + 16 * 8)  # before, the deep arm, and after
    assert cascader.inspect(file, **SYSTEM).summary.macs == macs


def test_velas_loop_runs_to_its_end_and_is_timed_for_one_round(tmp_path):
    def test(m, count, x):
        return [m.elementwise("GREATER", m.constant([3], "int32"), count)]

    def body(m, count, x):
        return [m.elementwise("ADD", count, m.constant([1], "int32")), m.elementwise("ADD", x, x)]

    def doubled_thrice(m, x):
        start = m.constant([0], "int32")
        return m.loop(test, body, start, x)[1]

    sample = sample_of(on((1, 4, 4, 16), doubled_thrice), "int32")
    (path := tmp_path / "model.tosa").write_bytes(sample.data)
    file = by_vela(path)
    assert results_of(file.read_bytes(), sample) == [sample.outputs[0].tobytes()]
    found = cascader.inspect(file, **SYSTEM)
    assert any("count one round" in each for each in found.warnings)
    assert found.summary.untimed_operators == ("a loop",)  # so it meets no limit on latency


def test_a_u55_says_that_it_has_no_conditions(tmp_path):
    with pytest.raises(InputError, match="its condition is computed at run time"):
        cascader.plan(saved(tmp_path, two_arms, True)[0], "ethos-u55-128")


@pytest.mark.parametrize(
    ("arm", "complaint"),
    [("main", "inputs of 'main' are not|nested over"), ("none", "there is no block 'none'")],
)
def test_a_condition_with_a_wrong_block_is_refused(tmp_path, arm, complaint):
    model, outputs = built(on(IMAGE, lambda m, x: two_arms(m, x, True)))
    [names] = [fields for code, fields, *_ in model.operators if code == "COND_IF"]
    names[0] = arm
    (path := tmp_path / "model.tosa").write_bytes(model.build(*outputs))
    with pytest.raises(InputError, match=complaint):
        cascader.plan(path, "ethos-u85-256")
