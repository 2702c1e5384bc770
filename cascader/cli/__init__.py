"""The `cascader` command. Each subcommand is a module that is imported only when it is run."""

import atexit
import gc
import io
import os
import sys
from importlib import import_module
from typing import Any, NoReturn

import click
from click.shell_completion import CompletionItem

from cascader.errors import CascaderError
from cascader.names import printable
from cascader.spelling import did_you_mean
from cascader.version import __version__

_COMMANDS = {
    "plan": "Find the SRAM/cycles curve of a model, and explain one plan.",
    "compile": "Turn a plan into a .tflite, raw output or C to flash.",
    "vela": "Take Vela's command line, and write its files.",
    "verify": "Replay a plan or a compiled model against the original.",
    "probe": "Write C that checks and times a model on your board, or examines the board.",
    "profile": "Read a probe's log: the first wrong cascade, and the time of each.",
    "calibrate": "Fit a board file to the logs of probes.",
    "sweep": "Plan many models on many devices and budgets.",
    "compare": "Show Vela's results beside ours.",
    "inspect": "Report SRAM and cycles of a model that is already compiled.",
    "graph": "Show the Parts that a model becomes.",
    "convert": "Write a .tflite as an editable .te file.",
    "devices": "List NPUs, system configs, memory modes and boards.",
    "kernels": "List, run and build the TVM kernels.",
}

_OBJECTS_PER_COLLECTION = 1_000_000
_LARGEST_REUSED_BYTES = 30 << 20
# What a shell reports for a process that these signals ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


class _Cascader(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _COMMANDS:
            command: click.Command = import_module(f"cascader.cli.{cmd_name}").command
            return command
        if ctx.resilient_parsing or cmd_name.startswith("-"):
            return None
        is_model = cmd_name.endswith((".tflite", ".te", ".tosa"))
        hint = f" Try: cascader plan {cmd_name}" if is_model else did_you_mean(cmd_name, _COMMANDS)
        raise click.UsageError(printable(f"No such command {cmd_name!r}.{hint}"), ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(_COMMANDS.items()))

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in _COMMANDS if name.startswith(incomplete)]
        commands = [CompletionItem(name, help=_COMMANDS[name]) for name in names]
        return commands + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # names need not suit the locale
        # Planning makes millions of small tuples and few cycles, so collecting is mostly wasted.
        gc.set_threshold(_OBJECTS_PER_COLLECTION)
        atexit.register(gc.freeze)  # spares the last collection, which is a tenth of a short run
        # Once it has freed so large a block, glibc reuses smaller ones and maps no new pages.
        bytes(_LARGEST_REUSED_BYTES)
        try:
            result = super().invoke(ctx)
            sys.stdout.flush()
            return result
        except CascaderError as error:
            _fail(str(error), error.exit_status)
        except KeyboardInterrupt:
            _fail("Interrupted.", _INTERRUPTED)
        except MemoryError:
            _fail("This machine ran out of memory.", 1)
        except BrokenPipeError:
            # Python flushes standard output again as it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(_PIPE_CLOSED)
        except OSError as error:
            _fail(str(error), 1)


def _fail(message: str, exit_status: int) -> NoReturn:
    lines = (printable(line) for line in message.expandtabs().split("\n"))
    click.echo("Error: " + "\n".join(lines), err=True)
    sys.exit(exit_status)


@click.group(
    "cascader",
    cls=_Cascader,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="""\b
Examples:
  cascader plan model.tflite --device ethos-u55-256 --sram 256KiB
  cascader compile model.tflite --board himax-we2 -o model_npu.tflite
  cascader plan -h

\b
Exit status: 0 done, 1 bad input or failed verification, 2 usage,
3 a limit is not met.

\b
Completion (for zsh or fish, replace the shell's name):
  eval "$(_CASCADER_COMPLETE=bash_source cascader)"
""",
)
@click.version_option(__version__, "-V", "--version", message="cascader %(version)s")
def main() -> None:
    """Plan, verify and compile neural networks for Arm Ethos-U NPUs."""
