"""From a model and its plan to a file that the firmware runs."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from msgspec.structs import replace

from cascader.checker.compiled_proof import verify_compiled
from cascader.checker.findings import Verification
from cascader.commands.choosing import choose_within
from cascader.commands.compilable import check_compilable, check_container, check_plan
from cascader.commands.opening import opened
from cascader.commands.planning import Planner
from cascader.commands.provisions import as_packed
from cascader.commands.self_testing import make_self_test
from cascader.containers.c.self_test import SelfTest
from cascader.containers.formats import CONTAINERS, Cargo, parse_compiled
from cascader.containers.tflite.pitfalls import check_runtime
from cascader.device.description import Device
from cascader.errors import InputError, MisuseError
from cascader.files import StrPath
from cascader.judgement import judge
from cascader.limits import Limits
from cascader.options import Goal, ReadOptions, SearchOptions
from cascader.program.plan_file import Plan
from cascader.spelling import look_up

_HARDWARE = ("npu", "clock_hz", "sram_bus", "constant_bus", "arena_bus")


@dataclass(frozen=True)
class Compiled:
    data: bytes  # the file
    plan: Plan
    flash_bytes: int | None  # if the firmware stores the file as it is
    fast_memory_bytes: int  # the dedicated SRAM that the driver must be given, or 0
    verification: Verification | None
    header: str | None = None  # of generated C
    kept_bytes: int = 0  # at the start of generated C's arena, which must survive between runs
    self_test: SelfTest | None = None  # if it was asked for, or is part of the file

    @property
    def arena_bytes(self) -> int:
        """All that its runtime must be given."""
        return self.plan.summary.arena_bytes

    @property
    def caveat(self) -> str:
        if self.verification is None:
            return "This model has not been replayed in software, and not run on a board."
        if self.verification.reference is None:
            return "This model's values have not been compared, and it has not run on a board."
        return "This model has been replayed in software, and not run on a board."


def compile_within(
    model: StrPath, planner: Planner, limits: Limits, optimise: Goal, **choices: Any
) -> Compiled:
    """The best plan within `limits`, compiled for the planner's container with `choices`."""
    plan = choose_within(planner, limits, optimise)
    return compile_plan(model, plan, limits=limits, **{**choices, "container": planner.container})


def compile_plan(
    model: StrPath,
    plan: Plan,
    *,
    container: str = "tflite",
    verify: bool = True,
    stem: str = "net",
    self_test: bool = False,
    limits: Limits | None = None,
) -> Compiled:
    """Compile `plan`, which was made for the file `model`.

    With `verify`, the result is decoded again and replayed against the model. Generated C is
    to be saved as `stem`.c, and its header as `stem`.h. `limits` hold for the file.
    """
    container = look_up("format", container, CONTAINERS)
    device, options = plan.device, plan.model.options
    check_container(container, plan.search)
    check_compilable(options)
    check_runtime(device, plan.search)
    plan, front_end = opened(model, plan)
    graph = front_end.graph
    check_plan(plan, graph, container, has_cpu=front_end.has_cpu_kernels)
    test = cache(partial(make_self_test, front_end, needs_answer=container != "c"))
    packed = CONTAINERS[container].pack(Cargo(graph, plan, model, stem, test))
    plan = as_packed(plan, packed)
    if limits:
        judge(plan, limits).enforce()
    verification = None
    if verify:
        compiled = parse_compiled(packed.data, "The compiled model")
        verification = verify_compiled(model, compiled, options=options)
    return Compiled(
        packed.data,
        plan,
        packed.flash_bytes,
        plan.summary.sram_bytes if device.dedicated_sram else 0,
        verification,
        packed.header,
        packed.kept_bytes,
        test() if self_test or container == "c" else None,
    )


def adopted(
    plan: Plan,
    name: str,
    device: Device | None,
    goal: Goal,
    read: ReadOptions,
    search: SearchOptions,
) -> Plan:
    """A stored plan under a command's options. Any that asks for another plan is an error."""
    others = replace(read, own_kernels=()), replace(search, allow_unproven=False)
    if (goal, *others) != ("performance", ReadOptions(), SearchOptions()):
        raise MisuseError(f"{name} has settled the search and how the model is read.")
    stored = plan.model.options
    options = replace(stored, own_kernels=(*dict.fromkeys(stored.own_kernels + read.own_kernels),))
    plan = replace(plan, model=replace(plan.model, options=options))
    return on_device(plan, device, name) if device else plan


def on_device(plan: Plan, device: Device, name: str) -> Plan:
    """A stored plan, held to the limits and the runtime of a board that has the same hardware."""
    own = plan.device
    if any(getattr(device, key) != getattr(own, key) for key in _HARDWARE):
        raise InputError(
            f"{name} is for another device: {own.name}, {own.system_config}, {own.memory_mode}. "
            "Leave the device flags out, or plan again."
        )
    return replace(plan, device=device)
