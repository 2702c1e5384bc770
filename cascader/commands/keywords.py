"""The command line's flags as Python keywords."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

from cascader.device.config import DeviceChoice, EthosuDeviceConfig, as_device
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.limits import Limits
from cascader.option_forms import SWITCH, options_of, text
from cascader.options import Goal, Objective, ReadOptions, SearchOptions
from cascader.spelling import look_up

_Value = TypeVar("_Value")
_FOR_THE_TERMINAL = ("verbose", "explain", "baseline", "max_regression")


class Keywords:
    """Hands keywords out, and refuses those that nothing asked for. None is no value."""

    def __init__(self, **given: Any) -> None:
        self._values = {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in given.items()
            if value is not None
        }
        self._known: set[str] = set()

    def take(self, name: str, parse: Callable[[Any], _Value]) -> _Value | None:
        self._known.add(name)
        if name not in self._values:
            return None
        try:
            return parse(self._values[name])
        except (ValueError, TypeError) as error:
            raise InputError(f"The option {name} cannot be used: {error}") from None

    def either(self, parsers: dict[str, Callable[[Any], _Value]]) -> _Value | None:
        """The value of an option that has several names."""
        taken = {name: self.take(name, parse) for name, parse in parsers.items()}
        given = [name for name in parsers if name in self._values]
        if len(given) > 1:
            raise InputError(f"The option {given[0]} is given twice, once as {given[1]}.")
        return taken[given[0]] if given else None

    def path(self, name: str) -> str | None:
        return self.take(name, text)

    def flag(self, name: str, default: bool = False) -> bool:
        """One that is on by default also has the keyword `no_NAME`."""
        negation = {f"no_{name}": lambda value: not SWITCH.parse(value)} if default else {}
        value = self.either({name: SWITCH.parse, **negation})
        return default if value is None else value

    def options(self, kind: type[_Value], *only: str) -> _Value:
        """`kind`, from the keywords of all its fields, or `only` of some."""
        return kind(**self.given(kind, *only))

    def given(self, kind: type, *only: str) -> dict[str, Any]:
        """Just the fields that have a keyword."""
        wanted = (each for each in options_of(kind) if not only or each.field in only)
        found = {option.field: self.either(option.keywords) for option in wanted}
        return {field: value for field, value in found.items() if value is not None}

    def device(self) -> Device | DeviceChoice:
        """A device that was given whole, or the names that choose one."""
        if not isinstance(self._values.get("device"), Device | EthosuDeviceConfig):
            return self.options(DeviceChoice)
        whole = as_device(self._values.pop("device"))
        if any(self.options(DeviceChoice)):
            raise InputError("A device has its memories already. Give the NPU by its name instead.")
        return whole

    def limits(self) -> Limits:
        return self.options(Limits)

    def goal(self) -> Goal:
        return self.options(Objective).optimise

    def model_options(self) -> tuple[ReadOptions, SearchOptions]:
        return self.options(ReadOptions), self.options(SearchOptions)

    def finish(self) -> None:
        for name in sorted(self._values.keys() - self._known):
            if name in _FOR_THE_TERMINAL:
                flag = name.replace("_", "-")
                raise InputError(f"--{flag} only shapes the command's report, and is no keyword.")
            look_up("option", name, sorted(self._known))
            raise InputError(f"There is no option {name!r}: keywords are in lower case.")
