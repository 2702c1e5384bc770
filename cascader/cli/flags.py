"""Flags that several commands share. Each decorator hands its command one finished value."""

import functools
from collections.abc import Callable, Collection
from typing import Any

import click

from cascader.cli import output
from cascader.device.config import DeviceChoice
from cascader.device.description import Device
from cascader.limits import Limits
from cascader.option_forms import SWITCH, Form, Option, options_of
from cascader.options import ENDS, Objective, ReadOptions, SearchOptions

_Callback = Callable[..., Any]
_Decorator = Callable[[_Callback], _Callback]
_UNTYPED = click.core.ParameterSource.DEFAULT

# Not checked here: a missing file is bad input (exit 1), not a fault of usage (exit 2).
FILE = click.Path(readable=False)


class _Listed(click.Option):
    """A shared flag, listed in the help under its heading."""

    heading = ""
    kind: type = object
    field = ""


class SectionedCommand(click.Command):
    """A command whose help sorts the shared flags under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if record := isinstance(param, click.Option) and param.get_help_record(ctx):
                heading = param.heading if isinstance(param, _Listed) else "Options"
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=28)


def typed(form: Form, parse: Callable[[Any], Any] | None = None) -> dict[str, Any]:
    """What makes a `click.option` take values of `form`. If it is not given, its value is None."""

    def parsed(_ctx: click.Context, _param: click.Parameter, given: Any) -> Any:
        if form is not SWITCH and not form.repeats and given:
            given, *others = dict.fromkeys(given)
            if others:  # click would drop all but the last, in silence
                raise click.BadParameter(f"it is given both as {given!r} and as {others[0]!r}.")
        try:
            return None if given == () else (parse or form.parse)(given)
        except ValueError as error:
            raise click.BadParameter(str(error)) from None

    if form is SWITCH:
        return {"callback": parsed, "is_flag": True}
    settings = {"callback": parsed, "metavar": form.metavar, "multiple": True}
    if names := form.suggestions:
        return settings | {
            "shell_complete": lambda _c, _p, start: [n for n in names() if n.startswith(start)]
        }
    return settings | {"type": FILE} if form.is_path else settings


def _click_option(option: Option, name: str, heading: str, kind: type) -> _Listed:
    settings = typed(option.flag.form, option.parse)
    flag = _Listed([name, *option.spellings], help=option.flag.help, **settings)
    flag.heading, flag.kind, flag.field = heading, kind, option.field
    return flag


def shared(
    heading: str,
    parameter: str,
    kind: type,
    *,
    only: Collection[str] | None = None,
    less: Collection[str] = (),
    finish: _Callback = lambda value: value,
) -> _Decorator:
    """Adds the flags of `kind`'s fields to a command, which gets one `kind` as `parameter`."""
    wanted = [o for o in options_of(kind) if o.field in (only or [o.field]) and o.field not in less]
    fields = {f"{parameter}_{option.field}": option for option in wanted}

    def decorate(callback: _Callback) -> _Callback:
        @functools.wraps(callback)
        def run(**values: Any) -> Any:
            own = {option.field: values.pop(name) for name, option in fields.items()}
            given = kind(**{field: value for field, value in own.items() if value is not None})
            return callback(**values, **{parameter: finish(given)})

        flags = [_click_option(option, name, heading, kind) for name, option in fields.items()]
        earlier = getattr(callback, "__click_params__", [])
        vars(run)["__click_params__"] = [*earlier, *reversed(flags)]
        return run

    return decorate


class Setup(DeviceChoice):
    """The device flags as they were given."""

    def device(self, name: str | None = None) -> Device:
        device = super().device(name)
        output.warn(device.notes)
        return device


def given() -> dict[type, dict[str, Any]]:
    """The shared flags that were typed, by kind and field, as only those override a file."""
    context = click.get_current_context()
    found: dict[type, dict[str, Any]] = {}
    for flag in context.command.params:
        name = flag.name or ""
        if isinstance(flag, _Listed) and context.get_parameter_source(name) is not _UNTYPED:
            kind = DeviceChoice if flag.kind is Setup else flag.kind
            found.setdefault(kind, {})[flag.field] = context.params[name]
    return found


READING = "Reading the model"

device = shared("Device", "setup", Setup)
limits = shared("Limits (exit status 3 if one is missed)", "limits", Limits)
optimise = shared("Search", "optimise", Objective, finish=lambda goal: goal.optimise)
search = shared("Search", "search", SearchOptions)
read = shared(READING, "read", ReadOptions)
ends = shared(READING, "ends", ReadOptions, only=ENDS)
