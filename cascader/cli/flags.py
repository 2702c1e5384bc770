"""Flags that several commands share. Each decorator hands its command one finished value."""

import functools
from collections.abc import Callable
from typing import Any, get_args

import click

from cascader.cli import output
from cascader.cli.values import DURATION, INPUT_SHAPE, SIZE
from cascader.commands.quantities import comma_separated
from cascader.device import catalogue
from cascader.device.config import DEFAULT_NPU, DeviceChoice
from cascader.device.description import Device
from cascader.limits import Limits
from cascader.options import MOST_EFFORT, ReadOptions, SearchOptions, Technique

_Callback = Callable[..., Any]
_Decorator = Callable[[_Callback], _Callback]

# Not checked here: a missing file is bad input (exit 1), not a fault of usage (exit 2).
FILE = click.Path(readable=False)


class _Flag(click.Option):
    """A shared flag, listed in the help under its heading."""

    heading = ""


class SectionedCommand(click.Command):
    """A command whose help sorts the shared flags under headings."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(ctx):
            if record := isinstance(param, click.Option) and param.get_help_record(ctx):
                heading = param.heading if isinstance(param, _Flag) else "Options"
                sections.setdefault(heading, []).append(record)
        for heading, records in sections.items():
            with formatter.section(heading):
                formatter.write_dl(records, col_max=28)


def _bundle(heading: str, parameter: str, build: _Callback, *flags: _Flag) -> _Decorator:
    """Add `flags` to a command, which gets `build(**their values)` as `parameter`."""
    for flag in flags:
        flag.heading = heading

    def decorate(callback: _Callback) -> _Callback:
        @functools.wraps(callback)
        def run(**values: Any) -> Any:
            own = {flag.name: values.pop(flag.name) for flag in flags if flag.name}
            return callback(**values, **{parameter: build(**own)})

        earlier = getattr(callback, "__click_params__", [])
        vars(run)["__click_params__"] = [*earlier, *reversed(flags)]
        return run

    return decorate


def _completing(names: Callable[[], Any]) -> Callable[[Any, Any, str], list[str]]:
    return lambda _ctx, _param, typed: [name for name in names() if name.startswith(typed)]


complete_device = _completing(catalogue.npu_names)


class Setup(DeviceChoice):
    """The device flags as they were given."""

    def device(self, name: str | None = None) -> Device:
        device = super().device(name)
        output.warn(device.notes)
        return device


_SYSTEM_FLAGS = (
    _Flag(
        ["--board"],
        metavar="NAME",
        shell_complete=_completing(catalogue.board_names),
        help="A board from `cascader devices`, or a TOML file.",
    ),
    _Flag(
        ["--config"],
        type=FILE,
        metavar="FILE",
        multiple=True,
        help="A Vela .ini file, or a TOML file, of system configs and memory modes.",
    ),
    _Flag(
        ["--system-config"],
        metavar="NAME",
        shell_complete=_completing(lambda: catalogue.arm_systems().system_configs),
        help="The clock and the memories. Default: as Vela's for the NPU.",
    ),
    _Flag(
        ["--memory-mode"],
        metavar="NAME",
        shell_complete=_completing(lambda: catalogue.arm_systems().memory_modes),
        help="Sram_Only, Shared_Sram, Dedicated_Sram, or one from --config.",
    ),
)
_DEVICE_FLAG = _Flag(
    ["name", "-d", "--device", "--accelerator-config"],
    metavar="NAME",
    shell_complete=complete_device,
    help=f"An NPU, or a TOML file. Default: the board's, or {DEFAULT_NPU}.",
)

# Both give `setup: Setup`. The second is for commands that name their NPUs in another way.
device = _bundle("Device", "setup", Setup, _DEVICE_FLAG, *_SYSTEM_FLAGS)
system = _bundle("Device", "setup", Setup, *_SYSTEM_FLAGS)


def _read_options(ignore_ops: tuple[str, ...], **others: Any) -> ReadOptions:
    return ReadOptions(ignore_ops=comma_separated(ignore_ops), **others)


def _check_compression(_ctx: click.Context, _param: click.Parameter, ratio: float) -> float:
    if not 0 < ratio <= 4:  # unlike click's range, this also refuses "nan"
        raise click.BadParameter(f"{ratio} is not above 0 and at most 4.")
    return ratio


_INTEGER_IO_FLAG = _Flag(
    ["--integer-io"],
    is_flag=True,
    help="Drop the QUANTIZE after a float input and the DEQUANTIZE before a float output.",
)
# For commands that take no other flag of `read`. It gives `integer_io: bool`.
integer_io = _bundle(
    "Reading the model", "integer_io", lambda integer_io: integer_io, _INTEGER_IO_FLAG
)

read = _bundle(
    "Reading the model",
    "read",
    _read_options,
    _Flag(
        ["input_shapes", "--input-shape"],
        type=INPUT_SHAPE,
        multiple=True,
        help="Settle an input's dynamic axes, or try another resolution.",
    ),
    _Flag(["--constants"], type=FILE, metavar="FILE.npz", help="Values for a .te's constants."),
    _Flag(
        ["--assumed-compression"],
        type=float,
        default=ReadOptions().assumed_compression,
        callback=_check_compression,
        metavar="RATIO",
        help="Encoded bytes per weight, for constants without values.",
        show_default=True,
    ),
    _Flag(["--assume-int8"], is_flag=True, help="Plan a float model as if it were quantised."),
    _INTEGER_IO_FLAG,
    _Flag(
        ["--ignore-ops"], multiple=True, metavar="OP,...", help="Leave these operators to the CPU."
    ),
    _Flag(
        ["--exact-only"],
        is_flag=True,
        help="Leave to the CPU what the NPU would only approximate.",
    ),
    _Flag(["--strict"], is_flag=True, help="Fail if any operator falls back to the CPU."),
)


def _search_options(without: tuple[str, ...], no_cascade: bool, **others: Any) -> SearchOptions:
    named = comma_separated(without)
    choice = click.Choice(get_args(Technique))
    for name in named:
        choice.convert(name, _WITHOUT_FLAG, click.get_current_context())
    techniques = tuple(technique for technique in get_args(Technique) if technique in named)
    return SearchOptions(cascade=not no_cascade, without=techniques, **others)


_WITHOUT_FLAG = _Flag(
    ["--without"],
    multiple=True,
    metavar="TECHNIQUE",
    shell_complete=_completing(lambda: get_args(Technique)),
    help=f"Switch off any of: {', '.join(get_args(Technique))}.",
)

search = _bundle(
    "Search",
    "search",
    _search_options,
    _Flag(
        ["--separate-io-regions"],
        is_flag=True,
        help="Keep the model's inputs and outputs out of the SRAM that is counted.",
    ),
    _Flag(["--keep-inputs"], is_flag=True, help="Never write over the model's inputs."),
    _Flag(
        ["--stream-input"],
        is_flag=True,
        help="Take the input from a callback, a few rows at a time. For generated C.",
    ),
    _Flag(["--stream-output"], is_flag=True, help="Hand the output to a callback likewise."),
    _Flag(
        ["--resident-weights"],
        is_flag=True,
        help="Keep weights in spare SRAM from one inference to the next. For generated C.",
    ),
    _Flag(
        ["--buffer-mode"],
        type=click.Choice(["auto", "rolling", "recompute"], case_sensitive=False),
        default="auto",
        help="Keep the rows that stripes share, or compute them again. Default: whichever pays.",
    ),
    _Flag(
        ["--allow-unproven"],
        is_flag=True,
        help="Admit steps that Arm's compilers never emit, and name those used.",
    ),
    _Flag(["--no-cascade"], is_flag=True, help="Run one operator at a time."),
    _WITHOUT_FLAG,
    _Flag(
        ["--effort"],
        type=click.IntRange(1, MOST_EFFORT),
        default=SearchOptions().effort,
        metavar="N",
        help="Search more widely, and for longer.",
        show_default=True,
    ),
)

limits = _bundle(
    "Limits (exit status 3 if one is missed)",
    "limits",
    Limits,
    _Flag(
        ["sram_bytes", "--sram", "--arena-cache-size"],
        type=SIZE,
        help="Such as 256KiB; K, KB and KiB all mean 1024.",
    ),
    _Flag(
        ["reserve_bytes", "--reserve"],
        type=SIZE,
        default=0,
        help="Set aside this much of the arena for the runtime itself.",
    ),
    _Flag(["flash_bytes", "--max-flash"], type=SIZE, help="For constants and commands."),
    _Flag(
        ["latency_seconds", "--max-latency"],
        type=DURATION,
        help="Such as 33ms or 500us, CPU time included.",
    ),
)

optimise = _bundle(
    "Search",
    "optimise",
    lambda optimise: optimise,
    _Flag(
        ["optimise", "--optimise", "--optimize"],
        type=click.Choice(["performance", "balanced", "size"], case_sensitive=False),
        default="performance",
        help="Pick the fastest plan within the limits (the default), the smallest within 5% of "
        "that in time and flash, or the smallest.",
    ),
)
