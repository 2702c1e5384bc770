"""Operators by name, each with attributes that a plug-in can override.

The planner asks here how an operator behaves, so a plug-in changes that by registering the same
attribute at a higher level. The rules are those of TVM's `tvm.ir.Op`, without importing TVM.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from importlib import import_module
from threading import RLock
from typing import Any, NamedTuple, TypeVar, overload

from cascader.errors import InputError
from cascader.spelling import did_you_mean

__all__ = ["Op", "RegistryError", "UnknownOperatorError", "list_op_names", "register_op_attr"]

_Value = TypeVar("_Value")
_DEFAULT_LEVEL = 10
_BUILT_IN_PACKAGE = "cascader.legalize"
_DECORATE: Any = object()


class RegistryError(InputError):
    """A registration cannot be accepted."""


class UnknownOperatorError(RegistryError, LookupError, AttributeError):
    """No operator has the name. It is an AttributeError too, because TVM raises that."""

    def __str__(self) -> str:
        """Worked out late, because the planner often asks for an operator just in case."""
        remedy = did_you_mean(str(self.args[0]), list_op_names()) or " See list_op_names()."
        return f"Operator {self.args[0]!r} is not registered.{remedy}"


class _Attribute(NamedTuple):
    value: Any
    level: int


_lock = RLock()
_operators: dict[str, Op] = {}


class Op:
    """An operator. There is one instance for each name; `register_op_attr` creates it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._entries: dict[str, _Attribute] = {}

    @staticmethod
    def get(name: str) -> Op:
        _load_built_ins()
        if name not in _operators:
            raise UnknownOperatorError(name)
        return _operators[name]

    @property
    def num_inputs(self) -> int:
        """The attribute "num_inputs", or -1 where the number varies or was never given."""
        return int(self.get_attr("num_inputs", -1))

    def get_attr(self, key: str, default: Any = None) -> Any:
        entry = self._entries.get(key)
        return default if entry is None else entry.value

    def has_attr(self, key: str) -> bool:
        """Whether this operator has the attribute now."""
        return key in self._entries

    def set_attr(self, key: str, value: Any, level: int = _DEFAULT_LEVEL) -> None:
        """A higher level replaces the value, a lower one is ignored, the same one is an error."""
        _check(self.name, key, value, level)
        with _lock:
            current = self._entries.get(key)
            if current is None or level > current.level:
                self._entries[key] = _Attribute(value, level)
            elif level == current.level:
                raise RegistryError(
                    f"attribute {key!r} of operator {self.name!r} is already registered at the "
                    f"same level, {level}; use a higher level, or reset_attr({key!r}) first"
                )

    def reset_attr(self, key: str) -> None:
        """Forget the attribute's value and its level."""
        with _lock:
            self._entries.pop(key, None)

    def __reduce__(self) -> tuple[Callable[[str], Op], tuple[str]]:
        return _get_or_create, (self.name,)

    def __repr__(self) -> str:
        return f"Op({self.name!r})"


def list_op_names() -> list[str]:
    """The names of all operators, sorted."""
    _load_built_ins()
    with _lock:
        return sorted(_operators)


@overload
def register_op_attr(
    op_name: str, key: str, *, level: int = _DEFAULT_LEVEL
) -> Callable[[_Value], _Value]: ...
@overload
def register_op_attr(
    op_name: str, key: str, value: _Value, level: int = _DEFAULT_LEVEL
) -> _Value: ...
def register_op_attr(
    op_name: str, key: str, value: Any = _DECORATE, level: int = _DEFAULT_LEVEL
) -> Any:
    """Set an attribute, creating the operator if need be. Without `value`, this is a decorator."""

    def register(value: _Value) -> _Value:
        _check(op_name, key, value, level)  # before a refused call can leave an operator behind
        if _BUILT_IN_PACKAGE not in sys.modules:  # or this may be a built-in, half imported
            _load_built_ins()
        _get_or_create(op_name).set_attr(key, value, level)
        return value

    return register if value is _DECORATE else register(value)


def _load_built_ins() -> None:
    """The built-in operators register themselves on import, which nobody may have needed yet."""
    import_module(f"{_BUILT_IN_PACKAGE}.rules")


def _get_or_create(name: str) -> Op:
    with _lock:
        return _operators.setdefault(name, Op(name))


def _check(op_name: str, key: str, value: object, level: int) -> None:
    place = f"attribute {key!r} of operator {op_name!r}"
    if not (isinstance(op_name, str) and isinstance(key, str) and op_name and key):
        raise RegistryError(f"{place}: both names must be strings, and not empty")
    if value is None:
        raise RegistryError(f"{place} cannot be None; reset_attr({key!r}) removes an attribute")
    if not isinstance(level, int) or level < 1:
        raise RegistryError(f"{place}: the level must be a whole number from 1, not {level!r}")
