"""What a firmware must provide for a plan, in the container that will carry it."""

from __future__ import annotations

from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from cascader.containers.tflite.needs import with_runtime_needs
from cascader.containers.usual import scratch_bytes
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.files import StrPath
from cascader.frontends.loader import front_end_of
from cascader.graph.cascader_graph import CascaderGraph
from cascader.judgement import total_sram_bytes
from cascader.options import ReadOptions
from cascader.program.paths import with_path
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep

if TYPE_CHECKING:
    from collections.abc import Callable

    from cascader.containers.c.self_test import SelfTest
    from cascader.containers.formats import Packed

_FIXED_BYTES = 64 << 10  # far more than any container's own code, tables and headers


class Provisioner:
    """`model` is None for a graph that was built in Python, which no file is made of."""

    def __init__(
        self, model: StrPath | None, device: Device, read: ReadOptions, container: str
    ) -> None:
        self._model, self._device, self._read, self._container = model, device, read, container

    @property
    def needs_every_step(self) -> bool:
        """If not, a program's outline gives the same arena and total."""
        return self._container == "c" or self._device.constants_in_sram

    def with_needs(self, plan: Plan, graph: CascaderGraph) -> Plan:
        """With its arena and its total of SRAM. Only the plan's steps and options are read."""
        if self._container == "c":
            from cascader.commands.firmware_plans import for_generated_c

            plan = for_generated_c(plan, graph)
        elif self._container == "tflite" and not self._has_own_runtime(plan):
            plan = with_runtime_needs(plan, graph, self._model)
        else:
            arena_bytes = scratch_bytes(plan.program, plan.device)
            plan = replace(plan, summary=replace(plan.summary, arena_bytes=arena_bytes))
        return _totalled(self._weighed(plan, graph) if plan.device.constants_in_sram else plan)

    def _has_own_runtime(self, plan: Plan) -> bool:
        """A graph built in Python whose Parts run in stripes is no interpreter's model."""
        stripes = (step.pieces for step in plan.steps if isinstance(step, CpuStep))
        return self._model is None and any(stripes)

    def check(self, graph: CascaderGraph) -> None:
        """Refuses it as `compile` would."""
        from cascader.commands.compilable import check_graph

        has_cpu = self._model is not None and self._source[0]
        check_graph(graph, self._container, has_cpu=has_cpu, exact_only=self._read.exact_only)

    def for_flash_limit(self, plan: Plan, graph: CascaderGraph, limit_bytes: int | None) -> Plan:
        """With the size of its file, if that may matter. Making the file takes time.

        A file adds what it copies from the original, and less for each call than its commands.
        """
        if self._model is None or limit_bytes is None or plan.summary.stored_bytes is not None:
            return plan
        most_bytes = 2 * plan.summary.flash_bytes + Path(self._model).stat().st_size + _FIXED_BYTES
        return self._weighed(plan, graph) if most_bytes > limit_bytes else plan

    def _weighed(self, plan: Plan, graph: CascaderGraph) -> Plan:
        from cascader.commands.compilable import check_plan
        from cascader.containers.formats import CONTAINERS, Cargo

        if self._model is None:
            return plan
        has_cpu, test = self._source
        try:
            check_plan(plan, graph, self._container, has_cpu=has_cpu)
            packed = CONTAINERS[self._container].pack(Cargo(graph, plan, self._model, "net", test))
        except InputError:  # such a plan is only an estimate, and `compile` says why
            return plan
        return replace(plan, summary=replace(plan.summary, stored_bytes=packed.flash_bytes))

    @cached_property
    def _source(self) -> tuple[bool, Callable[[], SelfTest]]:
        from cascader.commands.self_testing import make_self_test

        assert self._model is not None
        front_end = front_end_of(self._model, self._device, self._read)
        return front_end.has_cpu_kernels, cache(
            partial(make_self_test, front_end, needs_answer=False)
        )


def as_packed(plan: Plan, packed: Packed) -> Plan:
    """With the figures of the file that was made of it."""
    own = replace(plan.summary, arena_bytes=packed.arena_bytes, kept_bytes=packed.kept_bytes)
    plan = packed.plan or replace(plan, summary=own, runtime=None)
    return _totalled(replace(plan, summary=replace(plan.summary, stored_bytes=packed.flash_bytes)))


def _totalled(plan: Plan) -> Plan:
    own = with_path(plan.summary, plan.program, plan.device)
    stored_bytes = own.stored_bytes or own.flash_bytes
    total = total_sram_bytes(plan.device, own.sram_bytes, own.arena_bytes, stored_bytes)
    return replace(plan, summary=replace(own, total_sram_bytes=total))
