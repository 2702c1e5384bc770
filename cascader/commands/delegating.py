"""From the TOSA and the flags that ExecuTorch would give Vela to the bytes of a delegate."""

import logging
import tempfile
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from cascader.commands.compiling import Compiled, compile_within
from cascader.commands.planning import Goal, Planner, goal_named
from cascader.commands.vela.arguments import VelaRequest, request_of
from cascader.containers.formats import parse_compiled
from cascader.device.config import EthosuDeviceConfig
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.limits import Limits

_LOG = logging.getLogger("cascader")
_NAME = "delegate.tosa"


class DelegateOptions(Struct, frozen=True, omit_defaults=True):
    sram_bytes: int | None = None
    optimise: Goal = "performance"
    verify: bool = True


class DelegateSettings(NamedTuple):
    device: Device
    limits: Limits
    goal: Goal
    request: VelaRequest


def compile_delegate(tosa: bytes, flags: Sequence[str], options: DelegateOptions) -> Compiled:
    """Says through `warnings` what a user must not miss, since no report is shown."""
    device, limits, goal, request = settings_of(flags, options)
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder, _NAME)
        model.write_bytes(tosa)
        planner = Planner(model, device, request.read, request.search, container="executorch")
        compiled = compile_within(model, planner, limits, goal, verify=options.verify)
    unheeded = request.broken_by(parse_compiled(compiled.data, "The delegate"))
    notes = [
        *compiled.plan.warnings,
        *(f"Cascader does not follow Vela's {flag}." for flag in unheeded),
    ]
    if compiled.verification and not compiled.verification.bit_exact:
        notes.append(compiled.verification.verdict)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    _LOG.info(
        "A delegate for %s takes %d bytes of scratch, %d of fast memory and about %d cycles.",
        *(device.name, compiled.arena_bytes, compiled.fast_memory_bytes),
        compiled.plan.summary.cycles,
    )
    return compiled


def settings_of(flags: Sequence[str], options: DelegateOptions) -> DelegateSettings:
    """Vela's flags for the budget and the goal count where `options` leave those as they were."""
    size = options.sram_bytes
    if size is not None and (type(size) is not int or size <= 0):
        raise InputError(f"sram_bytes is a positive number of bytes, not {size!r}.")
    # ExecuTorch splits at spaces, so users put several flags in one string.
    request = request_of([*" ".join(flags).split(), _NAME])
    if request is None:
        raise InputError(f"The compile spec's flags are not Vela's: {' '.join(flags)}")
    given, obstacles = request.flags, [*request.beyond_us()]
    if given.separate_io_regions:
        obstacles.append("--separate-io-regions does not suit a delegate")
    if obstacles:
        raise InputError(f"Cascader cannot follow the compile spec: {'; '.join(obstacles)}.")
    stated = options.optimise if options.optimise != "performance" else given.optimise
    goal = goal_named(stated)
    device = EthosuDeviceConfig(
        given.accelerator_config,
        config=given.config,
        system_config=given.system_config,
        memory_mode=given.memory_mode,
    ).device
    limits = Limits(sram_bytes=size or given.arena_cache_size)
    return DelegateSettings(device, limits, goal, request)
