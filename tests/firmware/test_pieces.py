"""Every kernel of a plan, cut into pieces along every axis that it allows."""

import pytest
from msgspec.structs import replace

import cascader
from cascader.backends.synchronise import synchronise
from cascader.commands.bounded_calls import in_shorter_calls, with_parts_retimed
from cascader.commands.planning import Planner
from cascader.lowering.calls.pieces import KernelCutter, without_unread_weights
from cascader.program.steps import NpuStep, Program
from tests.support.firmware import saved
from tests.support.random_models import random_model

NPUS = ["ethos-u55-32", "ethos-u55-256", "ethos-u65-512", "ethos-u85-256"]


def check_pieces(path, npu, goal):
    planner = Planner(path, cascader.EthosuDeviceConfig(npu, memory_mode="Shared_Sram"))
    plan = planner.choose(optimise=goal)
    graph, buffers, steps = planner.graph_of(plan), list(plan.buffers), []
    cutter = KernelCutter(graph, plan.device, buffers)
    for step in plan.steps:
        if isinstance(step, NpuStep):
            steps += [cutter.step_for(step, each) for each in cutter.cuboids(step, 0.5, 0.3, 0.1)]
        else:
            steps.append(step)
    program = Program(tuple(without_unread_weights(buffers, steps)), tuple(steps))
    cut = replace(plan, **synchronise(program, plan.device)._asdict())
    cut = with_parts_retimed(in_shorter_calls(cut, graph, 1 << 40))  # which only adds it up again
    assert cascader.verify(path, cut).bit_exact
    return len(plan.steps), len(steps)


@pytest.mark.parametrize("seed", range(8))
def test_the_pieces_compute_the_model(tmp_path, seed):
    path = saved(random_model, tmp_path, seed)
    before, after = check_pieces(path, NPUS[seed % 4], ("performance", "size")[seed // 4])
    assert after > before
