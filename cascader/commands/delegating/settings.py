"""What the partitioner's arguments and the compile spec ask of each delegate."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from cascader.commands.planning import goal_named
from cascader.commands.vela.arguments import VelaRequest, request_of
from cascader.device.config import EthosuDeviceConfig
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.limits import Limits
from cascader.options import Goal


class DelegateOptions(Struct, frozen=True, omit_defaults=True):
    """Under the names that the user writes."""

    sram_bytes: int | None = None
    optimise: Goal | None = None  # None leaves it to the spec's flags
    verify: bool = True
    flash_bytes: int | None = None
    max_scratch_size: int | None = None


class DelegateSettings(NamedTuple):
    device: Device
    limits: Limits
    goal: Goal
    request: VelaRequest
    flags: list[str]  # as Vela takes them


def settings_of(flags: Sequence[str], options: DelegateOptions) -> DelegateSettings:
    for name in ("sram_bytes", "flash_bytes", "max_scratch_size"):
        if (size := getattr(options, name)) is not None and (type(size) is not int or size <= 0):
            raise InputError(f"{name} is a positive number of bytes, not {size!r}.")
    words = " ".join(flags).split()  # as ExecuTorch does, so users put several in one string
    if (request := request_of([*words, "model.tosa"])) is None:
        raise InputError(
            f"Cascader cannot follow the compile spec, since Vela 5.2 would not compile with its "
            f"flags: {' '.join(flags)}. Mend them, or use EthosUPartitioner."
        )
    given = request.flags
    device = EthosuDeviceConfig(
        given.accelerator_config,
        config=given.config,
        system_config=given.system_config,
        memory_mode=given.memory_mode,
    ).device
    limits = Limits(sram_bytes=options.sram_bytes, flash_bytes=options.flash_bytes)
    goal = goal_named(options.optimise or given.optimise)
    return DelegateSettings(request.limited(device), limits, goal, request, words)
