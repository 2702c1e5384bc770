"""TOSA's loops: by the U85's branches, or unrolled. The builder's NumPy gives the values."""

import pytest

import cascader
from cascader.checker import evaluation, machine
from cascader.checker.findings import STALLED
from cascader.commands.compiling import compile_plan
from cascader.commands.delegating.contest import Delegator
from cascader.commands.delegating.settings import DelegateOptions
from cascader.commands.delegating.wording import line_of
from cascader.containers.formats import parse_compiled
from cascader.containers.raw import npz
from cascader.errors import InputError, LimitError
from cascader.program.paths import has_loops
from cascader.program.plan_io import decode_plan, encode_plan
from tests.support import tosa_loops
from tests.support.raw_runtime import run_call
from tests.support.tosa_loops import saved

U55, U85 = "ethos-u55-128", "ethos-u85-256"
SYSTEM = {"system_config": "Ethos_U85_SYS_DRAM_Mid", "memory_mode": "Sram_Only"}


def is_exact(data, sample):
    found = run_call(npz.unpack(data)[0], sample.inputs)
    return found == [each.tobytes() for each in sample.outputs]


@pytest.mark.parametrize(
    ("case", "rounds"),
    [
        *(("refinement", 0), ("refinement", 3), ("swapping", 3), ("nested", 3)),
        *(("branching", 2), ("guarded", 0), ("guarded", 3)),
    ],
)
def test_the_commands_go_round_as_often_as_an_input_says(tmp_path, case, rounds):
    path, sample = saved(tmp_path, getattr(tosa_loops, case), rounds)
    plan = decode_plan(encode_plan(cascader.plan(path, U85, **SYSTEM)))
    cascader.verify(path, plan)
    compiled = compile_plan(path, plan, container="raw")  # which fails on an unproven step
    assert has_loops(parse_compiled(compiled.data, "ours").program)
    assert is_exact(compiled.data, sample)


@pytest.mark.parametrize("rounds", [0, 2])
def test_a_counted_loop_is_unrolled_for_an_npu_that_cannot_branch(tmp_path, rounds):
    path, sample = saved(tmp_path, tosa_loops.swapping, rounds, is_constant=True)
    plan = cascader.plan(path, U55, max_latency="1s")
    assert is_exact(compile_plan(path, plan, container="raw").data, sample)


def test_any_other_is_refused_there(tmp_path):
    with pytest.raises(InputError, match="only the U85 can branch"):
        cascader.plan(saved(tmp_path, tosa_loops.swapping, 2)[0], U55)


def test_a_long_counted_loop_branches_and_its_rounds_count(tmp_path):
    path, sample = saved(tmp_path, tosa_loops.swapping, 60, is_constant=True)
    plan = cascader.plan(path, U85, max_latency="1s", **SYSTEM)
    data = compile_plan(path, plan, container="raw", verify=False).data
    assert is_exact(data, sample) and has_loops(parse_compiled(data, "ours").program)
    ops = [part.op for part in plan.parts]
    each_round = sum(part.cycles for part in plan.parts[ops.index("while_loop") + 1 :])
    assert 59 * each_round < plan.summary.path_cycles - plan.summary.cycles < 60 * each_round


def test_no_limit_on_time_is_said_to_hold_without_a_bound(tmp_path):
    path, _ = saved(tmp_path, tosa_loops.swapping, 2)
    with pytest.raises(LimitError, match="cannot be judged: the time of a loop"):
        cascader.plan(path, U85, max_latency="10s")
    with pytest.raises(InputError, match="cannot cut a loop"):
        cascader.plan(path, U85, max_call="10s")


def test_generated_c_streams_around_a_loop_and_has_room_for_its_commands(tmp_path):
    options = {"stream_input": True, "stream_output": True, "resident_weights": True}
    path, _ = saved(tmp_path, tosa_loops.swapping, 2)
    plan = cascader.plan(path, U85, memory_mode="Shared_Sram", **options)
    assert plan.has_resident_commands
    data = compile_plan(path, plan, container="c").data
    assert has_loops(parse_compiled(data, "ours").program)


def test_a_delegate_that_we_unroll_is_not_held_to_one_round_of_velas(tmp_path):
    _, sample = saved(tmp_path, tosa_loops.refinement, 3, is_constant=True)
    flags = [f"--accelerator-config={U85}", "--config=Arm/vela.ini"]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in SYSTEM.items()]
    decision = Delegator(flags, DelegateOptions()).compile(sample.data)
    assert decision.reason is None and decision.ours.cycles > decision.velas.cycles
    assert line_of(decision, {}).endswith(f"(Vela {decision.velas.cycles:,} for one round).")


def test_a_loop_that_noise_never_ends_is_unchecked_and_no_fault(tmp_path, monkeypatch):
    def endless(m, x, _):
        def test(m, x):
            return [m.elementwise("EQUAL", *[m.cast(m.slice(x, [0] * 4, [1] * 4), "int32")] * 2)]

        return m.loop(test, lambda m, x: [m.negate(x)], x)

    for module in (evaluation, machine):
        monkeypatch.setattr(module, "MOST_ROUNDS", 5)
    path, _ = saved(tmp_path, endless, 0, is_constant=True)
    plan = cascader.plan(path, U85, **SYSTEM)
    compiled = compile_plan(path, plan, container="raw")
    assert cascader.verify(path, plan).refusal == compiled.verification.refusal == STALLED
