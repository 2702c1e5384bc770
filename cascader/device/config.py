"""Turns the names that a user gives into one Device, and refuses those that contradict."""

import os
import re
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from msgspec.structs import replace

from cascader.device import catalogue
from cascader.device.description import Device, Npu, Ports, Runtime
from cascader.device.system import Board, Fitting, MemoryKind, MemoryMode, SystemConfig, Systems
from cascader.device.vela_ini import MODE, SYSTEM, VelaFiles
from cascader.errors import InputError
from cascader.files import StrPath
from cascader.option_forms import PATHS, Flag, name_from
from cascader.spelling import look_up

DEFAULT_NPU = "ethos-u55-256"


class EthosuDeviceConfig:
    """An NPU and its memories, chosen by name. `device` is the result.

    `name` and `board` are names from `cascader devices` or TOML files. `config` is one or more
    Vela .ini or TOML files. What is left out follows the board, the files, or Vela's defaults.
    """

    def __init__(
        self,
        name: StrPath | None = None,
        *,
        config: StrPath | Sequence[StrPath] | None = None,
        system_config: str | None = None,
        memory_mode: str | None = None,
        board: StrPath | None = None,
    ) -> None:
        files = [config] if isinstance(config, str | os.PathLike) else list(config or ())
        if not board and _is_board_file(name):
            name, board = None, name
        if board and files:
            raise InputError(
                f"The board {board} and --config {files[0]} both describe the memories. Drop one."
            )
        self.device = (
            _on_board(catalogue.load_board(board), name, system_config, memory_mode)
            if board
            else _on_system(name or DEFAULT_NPU, files, system_config, memory_mode)
        )

    def __repr__(self) -> str:
        device = self.device
        return (
            f"EthosuDeviceConfig({device.name!r}, system_config={device.system_config!r},"
            f" memory_mode={device.memory_mode!r})"
        )


class DeviceChoice(NamedTuple):
    """The arguments of `EthosuDeviceConfig`, for a command that may yet change some."""

    name: Annotated[
        str | None,
        Flag(
            f"An NPU, or a TOML file. Default: the board's, or {DEFAULT_NPU}.",
            name_from(catalogue.npu_names),
            ("--device", "-d", "--accelerator-config"),
        ),
    ] = None
    board: Annotated[
        str | None,
        Flag("A board from `cascader devices`, or a TOML file.", name_from(catalogue.board_names)),
    ] = None
    config: Annotated[
        tuple[str, ...],
        Flag("A Vela .ini file, or a TOML file, of system configs and memory modes.", PATHS),
    ] = ()
    system_config: Annotated[
        str | None,
        Flag(
            "The clock and the memories. Default: as Vela's for the NPU.",
            name_from(lambda: catalogue.arm_systems().system_configs),
        ),
    ] = None
    memory_mode: Annotated[
        str | None,
        Flag(
            "Sram_Only, Shared_Sram, Dedicated_Sram, or one from --config.",
            name_from(lambda: catalogue.arm_systems().memory_modes),
        ),
    ] = None

    def device(self, name: str | None = None) -> Device:
        """The device, with the NPU `name` in place of the one given."""
        return EthosuDeviceConfig(**self._replace(name=name or self.name)._asdict()).device

    @property
    def files(self) -> list[str]:
        """Whatever may name an input file."""
        return [name for name in (*self.config, self.board, self.name) if name]


def as_device(device: StrPath | Device | EthosuDeviceConfig) -> Device:
    if isinstance(device, Device):
        return device
    return (device if isinstance(device, EthosuDeviceConfig) else EthosuDeviceConfig(device)).device


def as_board(choice: DeviceChoice) -> Board:
    """The chosen device as a board of one NPU, which needs no other file."""
    device, name, board_name = choice.device(), choice.name, choice.board
    if _is_board_file(name) and not board_name:
        name, board_name = None, name
    board = catalogue.load_board(board_name) if board_name else None
    offer = _SystemMenu(choice.config, board)
    systems = dict([offer.system_config(device.system_config)])
    modes = dict([offer.memory_mode(device.memory_mode)])
    npu = os.path.abspath(name) if name and catalogue.is_toml(name) else device.name
    npus = {npu: Fitting(system_config=device.system_config, memory_mode=device.memory_mode)}
    board = board or Board(name=device.system_config, npus=npus)
    return replace(
        board,
        npus=npus,
        system_configs=board.system_configs | systems,
        memory_modes=board.memory_modes | modes,
    )


def _is_board_file(name: StrPath | None) -> bool:
    return name is not None and catalogue.is_toml(name) and "npus" in catalogue.read_toml(name)


class _SystemMenu:
    """The system configs and memory modes to choose from: the user's own, then Arm's."""

    def __init__(self, files: Sequence[StrPath] = (), board: Board | None = None) -> None:
        tomls = [catalogue.read_description(f, Systems) for f in files if catalogue.is_toml(f)]
        tomls += [board] if board else []
        self.ini = VelaFiles([file for file in files if not catalogue.is_toml(file)])
        self._systems = {name: s for toml in tomls for name, s in toml.system_configs.items()}
        self._modes = {name: m for toml in tomls for name, m in toml.memory_modes.items()}
        self.own_systems = [*self.ini.names(SYSTEM), *self._systems]
        self.own_modes = [*self.ini.names(MODE), *self._modes]

    def system_config(self, name: str) -> tuple[str, SystemConfig]:
        described = catalogue.arm_systems().system_configs | self._systems
        name = look_up("system config", name, dict.fromkeys([*self.own_systems, *described]))
        in_ini = name in self.ini.names(SYSTEM)
        return name, self.ini.system_config(name) if in_ini else described[name]

    def memory_mode(self, name: str) -> tuple[str, MemoryMode]:
        described = catalogue.arm_systems().memory_modes | self._modes
        name = look_up("memory mode", name, dict.fromkeys([*self.own_modes, *described]))
        in_ini = name in self.ini.names(MODE)
        return name, self.ini.memory_mode(name) if in_ini else described[name]


def _on_system(
    npu_name: StrPath, files: Sequence[StrPath], system_name: str | None, mode_name: str | None
) -> Device:
    npu = catalogue.load_npu(npu_name)
    offer = _SystemMenu(files)
    system_name, system = offer.system_config(
        system_name or _implied("--system-config", offer.own_systems, npu.default_system_config)
    )
    has_dram = MemoryKind.DRAM in (system.axi0.kind, system.axi1.kind)
    # Vela's default for the U65 and U85 needs DRAM; without it only one mode makes sense.
    needs_dram = npu.default_memory_mode.startswith("Dedicated")
    usual_mode = "Shared_Sram" if needs_dram and not has_dram else npu.default_memory_mode
    mode = offer.memory_mode(mode_name or _implied("--memory-mode", offer.own_modes, usual_mode))
    notes = [*offer.ini.warnings, *_family_mismatch(npu, system_name)]
    return _assemble(npu, (system_name, system), mode, notes=notes)


def _implied(flag: str, own_names: Sequence[str], usual: str) -> str:
    """The name to use when the user gave none. A user's file is never passed over in silence."""
    if len(own_names) == 1:
        return own_names[0]
    for name in (usual, re.sub(r"_\d+KB$", "", usual)):
        if name in own_names or not own_names:
            return name
    raise InputError(f"The configuration offers several; give {flag}: {', '.join(own_names)}.")


def _family_mismatch(npu: Npu, system_name: str) -> list[str]:
    named = re.findall(r"(?<![a-z])u[568]5(?!\d)", system_name.lower())
    if not named or npu.family in named:
        return []
    return [f"{system_name} describes a system around an Ethos-{named[0].upper()}, not {npu.name}."]


def _on_board(
    board: Board, npu_name: StrPath | None, system_name: str | None, mode_name: str | None
) -> Device:
    npu = catalogue.load_npu(npu_name or next(iter(board.npus)))
    fittings = {catalogue.load_npu(name).name: fitting for name, fitting in board.npus.items()}
    if npu.name not in fittings:
        raise InputError(
            f"The board {board.name} has no {npu.name}: it has {', '.join(fittings)}."
            " Drop --device or --board."
        )
    usual = fittings[npu.name]
    offer = _SystemMenu(board=board)
    system_name, system = offer.system_config(system_name or usual.system_config)
    possible = dict.fromkeys([usual.system_config, *board.system_configs])
    if system_name not in possible:
        raise InputError(
            f"The board {board.name} is not set up as {system_name}. Drop --system-config or"
            f" choose from: {', '.join(possible)}."
        )
    mode = offer.memory_mode(mode_name or usual.memory_mode)
    notes = _family_mismatch(npu, system_name)
    npu = replace(npu, wrong_combinations=(*npu.wrong_combinations, *usual.wrong_combinations))
    device = _assemble(npu, (system_name, system), mode, board=board, notes=notes)
    is_measured = (system_name, mode[0]) == (usual.system_config, usual.memory_mode)
    return replace(device, margin=usual.margin if is_measured else None)


def _assemble(
    npu: Npu,
    named_system: tuple[str, SystemConfig],
    named_mode: tuple[str, MemoryMode],
    *,
    board: Board | None = None,
    notes: Sequence[str] = (),
) -> Device:
    (system_name, system), (mode_name, mode) = named_system, named_mode
    cache, arena = system.on(mode.cache), system.on(mode.arena)
    pair = f"The memory mode {mode_name} and the system config {system_name} contradict each other"
    if cache.kind is not MemoryKind.SRAM:
        raise InputError(f"{pair}: the NPU's cache must be in Sram, but would be in {cache.kind}.")
    if arena.kind not in (MemoryKind.SRAM, MemoryKind.DRAM):
        raise InputError(
            f"{pair}: feature maps would be in {arena.kind}, which is read-only."
            " Choose Shared_Sram, or a system config with DRAM."
        )
    budget = board.sram_bytes if board and mode.sram_bytes is None else mode.sram_bytes
    constants = system.on(mode.constants)
    return Device(
        npu=npu,
        clock_hz=system.clock_hz,
        system_config=system_name,
        memory_mode=mode_name,
        sram_bus=cache.seen_from(npu),
        constant_bus=constants.seen_from(npu),
        arena_bus=arena.seen_from(npu),
        board=board.name if board else None,
        sram_bytes=min((n for n in (budget, cache.size_bytes) if n is not None), default=None),
        notes=tuple(notes),
        runtime=board.runtime if board else Runtime.TFLITE_MICRO,
        sram_size_bytes=cache.size_bytes,
        flash_size_bytes=None if constants == cache else constants.size_bytes,
        call_cycles=system.call_cycles,
        ports=Ports(constants=mode.constants, arena=mode.arena, cache=mode.cache),
    )
