"""An application's TOML file. Its keys are the options' keywords, and a few of its own."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeGuard, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from cascader import option_forms as forms
from cascader.device.catalogue import is_toml, load_board, load_npu, read_toml
from cascader.device.config import DeviceChoice
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.files import StrPath
from cascader.limits import Limits
from cascader.option_forms import Flag, Option, options_of
from cascader.options import Goal, Objective, ReadOptions, SearchOptions
from cascader.spelling import did_you_mean

MOST_MODELS = 16
_RATES_HZ = 1e-6, 1e6
_LONGEST_DEADLINE_SECONDS = 1e6
_OF_THE_WHOLE = ("sram_bytes", "reserve_bytes", "flash_bytes")  # other limits are each model's
_Kind = TypeVar("_Kind")

Format = Literal["c", "tflite"]
Settings = Mapping[type, Mapping[str, Any]]  # the fields that were given, of each kind of options


class Delivery(Struct, frozen=True):
    format: Annotated[Format, Flag("What the firmware takes.", forms.one_of("format", Format))] = (
        "c"
    )


_MODEL_KINDS = (ReadOptions, SearchOptions, Limits)
KINDS = (DeviceChoice, Objective, Delivery, *_MODEL_KINDS)


@dataclass(frozen=True)
class Member:
    """One model of an application."""

    name: str
    file: str
    rate_hz: float
    deadline_seconds: float
    read: ReadOptions
    search: SearchOptions
    limits: Limits  # on its own time

    @property
    def urgency(self) -> tuple[float, float]:
        """The less, the more urgent: by deadline, and then by rate."""
        return self.deadline_seconds, -self.rate_hz

    @property
    def identifier(self) -> str:
        return self.name.replace("-", "_")


@dataclass(frozen=True)
class Application:
    path: str
    device: DeviceChoice
    limits: Limits
    goal: Goal
    format: Format
    members: tuple[Member, ...]  # the most urgent first, and equals as they were written
    set_aside: str | None = None  # the file's board, if a flag named an NPU that it lacks
    device_names: tuple[tuple[str, object], ...] = ()  # the file's own, by key

    def settled_device(self) -> Device:
        try:
            device = self.device.device()
        except InputError as error:
            named = (key for key, name in self.device_names if repr(name) in str(error))
            raise InputError(
                f"{self.path}: {''.join(f'{key}: ' for key in named)}{error}"
            ) from None
        note = (
            f"{self.set_aside} has no {device.name}, so its clock, memories and limits are set"
            f" aside, and those of {device.system_config} are used."
        )
        return replace(device, notes=(*device.notes, note)) if self.set_aside else device

    @property
    def files(self) -> list[str]:
        """Whatever may name an input file."""
        own = (path for each in self.members for path in (each.file, each.read.constants) if path)
        return [self.path, *own, *self.device.files]


def is_application(model: object) -> TypeGuard[StrPath]:
    return isinstance(model, str | os.PathLike) and is_toml(model)


def read_application(path: StrPath, overrides: Settings | None = None) -> Application:
    table = _TomlTable(str(path), "", read_toml(path))
    models = table.take("models", _tables)
    if not models:
        raise InputError(
            f"{path} has no models. An application gives each a table such as [models.wake], with"
            " a file and a rate_hz. A file about hardware goes to --board or --device."
        )
    if len(models) > MOST_MODELS:
        raise table.error("models", f"there are {len(models)}, and {MOST_MODELS} is the most.")
    common, given = table.settings(KINDS), overrides or {}
    table.finish(("file", "rate_hz", "deadline"), "it belongs in a model's table, [models.NAME].")
    _check_names(table, models)
    delivery = _merged(Delivery, common, given).format
    defaults: Settings = {SearchOptions: {"resident_weights": delivery == "c"}}
    members = [
        _member(_TomlTable(str(path), f"models.{name}.", values), name, [defaults, common], given)
        for name, values in models.items()
    ]
    device, board = _device_choice(common, given), _merged(DeviceChoice, common).board
    return Application(
        str(path),
        device,
        _merged(Limits, common, given, only=lambda field: field in _OF_THE_WHOLE),
        _merged(Objective, common, given).optimise,
        delivery,
        tuple(sorted(members, key=lambda each: each.urgency)),
        None if device.board else board,
        tuple(
            ("device" if key == "name" else key, name) for key, name in common[DeviceChoice].items()
        ),
    )


def _member(table: "_TomlTable", name: str, common: Iterable[Settings], given: Settings) -> Member:
    file, rate_hz = table.take("file", table.existing), table.take("rate_hz", _rate_hz)
    deadline = table.take("deadline", _deadline_seconds)
    layers = *common, table.settings(_MODEL_KINDS, less=_OF_THE_WHOLE), given
    table.finish(
        (key for kind in KINDS for option in options_of(kind) for key in option.keywords),
        "it concerns the whole application. Move it above the first table.",
    )
    if file is None:
        raise table.error("file", 'it is missing. Name the model, as in file = "wake.tflite".')
    if rate_hz is None:
        raise table.error("rate_hz", "it is missing. Say how many times a second the model runs.")
    return Member(
        name,
        file,
        rate_hz,
        deadline or 1 / rate_hz,
        _merged(ReadOptions, *layers),
        _merged(SearchOptions, *layers),
        _merged(Limits, *layers, only=lambda field: field not in _OF_THE_WHOLE),
    )


def _device_choice(written: Settings, given: Settings) -> DeviceChoice:
    """A flag for another board or NPU sets aside what the file says of the other, if they clash."""
    choice, flags = _merged(DeviceChoice, written, given), given.get(DeviceChoice, {})
    if not (choice.board and choice.name) or ("board" in flags) == ("name" in flags):
        return choice
    if load_npu(choice.name).name in load_board(choice.board).npus:
        return choice
    return choice._replace(name=None) if "board" in flags else choice._replace(board=None)


def _merged(
    kind: type[_Kind], *layers: Settings, only: Callable[[str], bool] = lambda _: True
) -> _Kind:
    """Later layers override earlier ones."""
    fields = {field: value for layer in layers for field, value in layer.get(kind, {}).items()}
    return kind(**{field: value for field, value in fields.items() if only(field)})


class _TomlTable:
    """Hands its keys out, and names the key in every complaint."""

    def __init__(self, path: str, prefix: str, values: dict[str, Any]) -> None:
        self._path, self._prefix, self._values = path, prefix, values
        self._known: list[str] = []

    def error(self, key: str, problem: str) -> InputError:
        shown = self._prefix + key if key.isprintable() else self._prefix + repr(key)
        return InputError(f"{self._path}: {shown}: {problem}")

    def take(self, key: str, parse: Callable[[Any], _Kind]) -> _Kind | None:
        self._known.append(key)
        try:
            return parse(self._values[key]) if key in self._values else None
        except (ValueError, TypeError) as error:
            raise self.error(key, str(error)) from None

    def settings(self, kinds: Iterable[type], less: Iterable[str] = ()) -> Settings:
        return {
            kind: {
                option.field: value
                for option in options_of(kind)
                if option.field not in less and (value := self._option(kind, option)) is not None
            }
            for kind in kinds
        }

    def _option(self, kind: type, option: Option) -> Any:
        def parsed(key: str, value: Any) -> Any:
            value = option.keywords[key](value)
            if option.flag.form.is_path or (kind is DeviceChoice and is_toml(value)):
                return self.existing(value) if isinstance(value, str) else self._configs(value)
            return value

        given = [key for key in option.keywords if key in self._values]
        self._known += option.keywords
        if len(given) > 1:
            raise self.error(given[1], f"it is another name for {given[0]}, which is given too.")
        return self.take(given[0], lambda value: parsed(given[0], value)) if given else None

    def existing(self, value: Any) -> str:
        """The path of a file, which is named from this file's folder."""
        path = self._beside(forms.text(value))
        if not os.path.isfile(path):
            hint = "" if value.isprintable() else " In TOML, write / between folders."
            raise ValueError(f"there is no file {path!r}.{hint}")
        return path

    def _configs(self, names: Iterable[str]) -> tuple[str, ...]:
        """Vela's own, such as Arm/vela.ini, lie elsewhere."""
        return tuple(self._beside(n) if os.path.isfile(self._beside(n)) else n for n in names)

    def _beside(self, name: str) -> str:
        return str(Path(self._path).parent / name.replace("\\", "/"))

    def finish(self, misplaced: Iterable[str], remedy: str) -> None:
        for key in self._values:
            if key in self._known:
                continue
            if key in misplaced:
                raise self.error(key, remedy)
            raise self.error(key, f"there is no such key.{did_you_mean(key, self._known)}")


def _tables(value: Any) -> dict[str, dict[str, Any]]:
    if not isinstance(value, dict):
        raise TypeError("give each model a table with its name, such as [models.wake].")
    for name, table in value.items():
        if not isinstance(table, dict):
            raise TypeError(f"{name!r} is no table. Give each model one, such as [models.wake].")
    return value


def _check_names(table: _TomlTable, names: Iterable[str]) -> None:
    seen: dict[str, str] = {}
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII):
            problem = "C names a model too, so use up to 40 plain letters, digits, _ and -."
            raise table.error(f"models.{name}", problem)
        if name.lower() == "error":
            raise table.error(f"models.{name}", "in C that name is taken by the error codes.")
        if (other := seen.setdefault(name.replace("-", "_").upper(), name)) != name:
            raise table.error(f"models.{name}", f"in C it has the same name as {other}.")


def _rate_hz(value: Any) -> float:
    low, high = _RATES_HZ
    number = re.fullmatch(r"\s*(\d*\.?\d+(?:e-?\d+)?)\s*(?:hz)?\s*", str(value), re.IGNORECASE)
    if not number or not low <= float(number[1]) <= high:
        raise ValueError(f"{value!r} is not a number above 0 and up to {high:,.0f}, such as 50.")
    return float(number[1])


def _deadline_seconds(value: Any) -> float:
    if not isinstance(value, str) or not value.strip().lower().endswith("s"):
        raise ValueError(f'{value!r} has no unit. Write a time such as "5ms" or "0.5s".')
    if not 0 < (seconds := forms.TIME.parse(value)) <= _LONGEST_DEADLINE_SECONDS:
        raise ValueError(f"{value!r} is not above 0 and at most {_LONGEST_DEADLINE_SECONDS:,.0f}s.")
    return float(seconds)
