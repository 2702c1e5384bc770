"""The TOML descriptions that ship in configs/, and users' files of the same forms."""

import re
import tomllib
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from cascader.device.description import Description, Npu
from cascader.device.families import Family
from cascader.device.system import (
    Board,
    Fitting,
    MemoryKind,
    MemoryMode,
    PortMemory,
    SystemConfig,
    Systems,
)
from cascader.errors import InputError
from cascader.files import StrPath, read_text
from cascader.spelling import did_you_mean, look_up

MAX_CONFIG_BYTES = 1 << 20

_PACKAGE = Path(__file__).parent.parent
# A wheel holds the folder inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_D = TypeVar("_D", bound=Description)


def npu_names() -> list[str]:
    """By family, and within a family by size."""
    names = (path.stem for path in (CONFIGS / "npus").glob("*.toml"))
    return sorted(names, key=lambda name: [int(digits) for digits in re.findall(r"\d+", name)])


def board_names() -> list[str]:
    return sorted(path.stem for path in (CONFIGS / "boards").glob("*.toml"))


def is_toml(name: StrPath) -> bool:
    return Path(name).suffix.lower() == ".toml"


def load_npu(name: StrPath) -> Npu:
    """A standard NPU, with or without its "ethos-", or the one in a TOML file."""
    if is_toml(name):
        return _read_npu(name)
    full_name = re.sub(r"(?i)^(?=u\d)", "ethos-", str(name))
    if len(boards := _boards_named(name)) == 1:
        raise InputError(f"{boards[0]} is a board, and no NPU. Give --board {boards[0]}.")
    return _standard_npu(look_up("device", full_name, npu_names()))


@cache
def _standard_npu(name: str) -> Npu:
    return _read_npu(CONFIGS / "npus" / f"{name}.toml")


def _read_npu(path: StrPath) -> Npu:
    """Storage and timing default to those of the family's standard NPU nearest in size."""
    own = read_toml(path)
    family, macs = own.get("family"), own.get("macs_per_cycle")
    if family in tuple(Family) and isinstance(macs, int):
        common = read_toml(CONFIGS / "timing" / f"{family}.toml")
        sizes = common.pop("sizes")
        nearest = min(sizes, key=lambda size: abs(int(size) - macs))
        own = _overlay(_overlay(common, sizes[nearest]), own)
    return _convert(own, path, Npu)


def _overlay(below: Any, above: Any) -> Any:
    if isinstance(below, dict) and isinstance(above, dict):
        return below | {key: _overlay(below.get(key), value) for key, value in above.items()}
    return above


def load_board(name: StrPath) -> Board:
    """A standard board, by enough words of its name ("alif-hp"), or the one in a TOML file."""
    if is_toml(name):
        return read_description(name, Board)
    if str(name).lower() in npu_names():
        raise InputError(f"{name} is an NPU, and no board. Give --device {name}.")
    matches = _boards_named(name)
    stem = matches[0] if len(matches) == 1 else look_up("board", str(name), board_names())
    return read_description(CONFIGS / "boards" / f"{stem}.toml", Board)


def _boards_named(name: StrPath) -> list[str]:
    words = set(re.split("[-_ ]", str(name).lower().replace(".", "")))
    return [board for board in board_names() if words <= set(board.split("-"))]


@cache
def arm_systems() -> Systems:
    return read_description(CONFIGS / "arm.toml", Systems)


def read_toml(path: StrPath) -> dict[str, Any]:
    text = read_text(path, MAX_CONFIG_BYTES)
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except RecursionError as error:
        raise InputError(f"{path} is nested too deeply to describe a device.") from error


def read_description(path: StrPath, form: type[_D]) -> _D:
    return _convert(read_toml(path), path, form)


def _convert(table: dict[str, Any], path: StrPath, form: type[_D]) -> _D:
    try:
        return msgspec.convert(table, form)
    except msgspec.ValidationError as error:
        problem = str(error).replace("`$.", "`")
        raise InputError(f"{path}: {problem}.{_remedy(problem, form)}") from error


def _remedy(problem: str, form: type[Description]) -> str:
    unknown = re.search(r"unknown field `(.*?)`", problem)
    forms = (form, Fitting, SystemConfig, PortMemory, MemoryMode)
    keys = (key for each in forms for key in each.__struct_fields__)
    if problem.endswith(".kind`") and "system_configs" in problem:
        return f" Choose from: {', '.join(MemoryKind)}."
    hint = did_you_mean(unknown[1], keys) if unknown else ""
    return hint or f" The files in {CONFIGS} show the form."
