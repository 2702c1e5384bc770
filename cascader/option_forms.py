"""How an option is declared: `field: Annotated[type, Flag(help, form)] = default`.

The command line's flags, Python's keywords and the command that a page shows are all made from
those declarations, and a plan file stores the fields themselves.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, get_args, get_type_hints

from cascader import quantities
from cascader.errors import InputError
from cascader.spelling import look_up


class Form(NamedTuple):
    """A kind of value, as it is typed or given in Python."""

    metavar: str
    parse: Callable[[Any], Any]  # raises ValueError or TypeError
    show: Callable[[Any], Iterable[str]] = lambda value: [str(value)]  # a word for each flag
    repeats: bool = False  # `parse` takes all that the flags gave
    suggestions: Callable[[], Iterable[str]] | None = None
    is_path: bool = False


def _switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{value!r} is neither True nor False.")
    return value


def text(value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{value!r} is neither a name nor a path.")
    return str(os.fspath(value))


def _texts(value: Any) -> tuple[str, ...]:
    return (text(value),) if isinstance(value, str | os.PathLike) else tuple(map(text, value))


def not_negative(value: Any) -> float:
    if not float(value) >= 0:  # this also refuses NaN
        raise ValueError(f"{value!r} is not a number of 0 or more.")
    return float(value)


def _percent(value: Any) -> float:
    try:
        return not_negative(str(value).strip().removesuffix("%"))
    except ValueError:
        raise ValueError(f"{value!r} is not a percentage such as 2% or 0.5.") from None


def _size_bytes(value: Any) -> int:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return int(min(value, sys.maxsize)) if not_negative(value) else 0
    return quantities.size_bytes(value)


def _shapes(value: Any) -> tuple[quantities.NamedShape, ...]:
    """One shape, as text or as numbers, or several: as texts, as pairs or by name."""
    several = [value] if isinstance(value, str) else [*getattr(value, "items", lambda: value)()]
    if several and not isinstance(several[0], str | tuple | list):
        several = [("", several)]
    return tuple(quantities.named_shape(e if isinstance(e, str) else _shape(e)) for e in several)


def _shape(named: quantities.NamedShape) -> str:
    return f"{named[0]}=" * bool(named[0]) + ",".join(map(str, named[1]))


def _known(kind: str, value: Any, names: Iterable[str]) -> str:
    try:
        return look_up(kind, text(value), names)
    except InputError as error:
        raise ValueError(str(error)) from None


SWITCH = Form("", _switch)
SIZE = Form("SIZE", _size_bytes)
TIME = Form("TIME", quantities.seconds, lambda seconds: [f"{seconds * 1e3:.12g}ms"])
PERCENT = Form("PERCENT", _percent)
SECONDS = Form("SECONDS", not_negative)
SHAPES = Form("[NAME=]1,96,96,3", _shapes, lambda shapes: map(_shape, shapes), repeats=True)
PATHS = Form("FILE", _texts, list, repeats=True, is_path=True)


def path(metavar: str) -> Form:
    return Form(metavar, text, is_path=True)


def name_from(suggestions: Callable[[], Iterable[str]]) -> Form:
    """Any name is taken, since it may be a file's or stand in one."""
    return Form("NAME", text, suggestions=suggestions)


def one_of(kind: str, literal: Any) -> Form:
    names = get_args(literal)
    return Form(
        "|".join(names), lambda value: _known(kind, value, names), suggestions=lambda: names
    )


def words(metavar: str) -> Form:
    """Separated by commas, or given by several flags."""
    return Form(
        f"{metavar},...",
        lambda value: quantities.comma_separated(_texts(value)),
        lambda found: [",".join(found)],
        repeats=True,
    )


def some_of(kind: str, literal: Any) -> Form:
    """They come out in the literal's order, so that equal requests give equal plan files."""
    names, form = get_args(literal), words(kind.upper())

    def parse(value: Any) -> tuple[str, ...]:
        given = {_known(kind, word, names) for word in form.parse(value)}
        return tuple(name for name in names if name in given)

    return form._replace(parse=parse, suggestions=lambda: names)


def count(least: int, most: int) -> Form:
    def parse(value: Any) -> int:
        if str(value) not in map(str, range(least, most + 1)):
            raise ValueError(f"{value!r} is not a whole number from {least} to {most}.")
        return int(value)

    return Form(f"{least}..{most}", parse)


def ratio(most: float) -> Form:
    def parse(value: Any) -> float:
        if not 0 < float(value) <= most:  # this also refuses NaN
            raise ValueError(f"{value!r} is not above 0 and at most {most:g}.")
        return float(value)

    return Form("RATIO", parse)


@dataclass(frozen=True, eq=False)
class Flag:
    """Makes a field an option. The flag of a switch turns its default round."""

    help: str
    form: Form = SWITCH
    spellings: tuple[str, ...] = ()  # the usual one first; by default the field's name
    keywords: Mapping[str, Form] = field(default_factory=dict)  # that Python has, and no flag


class Option(NamedTuple):
    field: str
    default: Any
    flag: Flag

    @property
    def spellings(self) -> tuple[str, ...]:
        return self.flag.spellings or (f"--{self.field.replace('_', '-')}",)

    @property
    def keywords(self) -> dict[str, Callable[[Any], Any]]:
        """Each of its names in Python, and what turns that keyword's value into the field's."""
        names = (each[2:].replace("-", "_") for each in self.spellings if each.startswith("--"))
        own = {name: form.parse for name, form in self.flag.keywords.items()}
        return dict.fromkeys(names, self.parse) | own

    def parse(self, value: Any) -> Any:
        """The field's value, from the flag's."""
        parsed = self.flag.form.parse(value)
        return parsed != self.default if self.flag.form is SWITCH else parsed


@cache
def options_of(kind: type) -> tuple[Option, ...]:
    """Every field of `kind` has a default."""
    usual = kind()
    return tuple(
        Option(name, getattr(usual, name), flag)
        for name, hint in get_type_hints(kind, include_extras=True).items()
        for flag in getattr(hint, "__metadata__", ())
        if isinstance(flag, Flag)
    )


def command_words(values: object) -> Iterator[str]:
    """The flags that give the fields of `values`."""
    kind: type = type(values)
    for option in options_of(kind):
        if (value := getattr(values, option.field)) == option.default:
            continue
        if option.flag.form is SWITCH:
            yield option.spellings[0]
        else:
            for word in option.flag.form.show(value):
                yield from (option.spellings[0], word)
