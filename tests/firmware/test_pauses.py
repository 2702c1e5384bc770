"""A program cut into more calls of the driver."""

import pytest

import cascader
from cascader.backends.pauses import with_pauses
from cascader.commands.opening import graph_of
from cascader.containers.c.firmware import firmware_of
from cascader.containers.c.source import Section, module_sources
from cascader.program.steps import NpuStep
from tests.support import sample_models
from tests.support.firmware import check_on_target, saved


@pytest.mark.parametrize("npu", ["ethos-u55-32", "ethos-u55-256", "ethos-u85-256"])
def test_a_pause_before_every_step_changes_no_result(tmp_path, npu):
    path = saved(sample_models.classifier, tmp_path)
    device = cascader.EthosuDeviceConfig(npu, memory_mode="Shared_Sram")
    compiled = cascader.compile(path, device, format="c", verify=False)
    plan = compiled.plan
    assert any(isinstance(step, NpuStep) and step.operation.table_bytes for step in plan.steps)
    program = with_pauses(plan.program, plan.device, range(len(plan.steps)))
    firmware = firmware_of(graph_of(path, plan), program, plan.device)
    sources = module_sources(firmware, [Section("", plan, compiled.self_test)], "net")
    for suffix, text in zip("ch", sources, strict=True):
        (tmp_path / f"net.{suffix}").write_text(text)
    kernels = sum(isinstance(step, NpuStep) for step in plan.steps)
    assert kernels <= check_on_target(path)["DRIVER_CALLS"] <= len(plan.steps)
    assert cascader.verify(path, tmp_path / "net.c").bit_exact
