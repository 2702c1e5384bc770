"""Runs Vela on the user's own command line, with its files going to a folder of ours."""

import csv
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cascader.commands.comparing import OTHER_VELA, vela_command
from cascader.errors import InputError

_MODEL_ENDINGS = ("_vela.tflite", "_vela.npz")


class VelaFailed(Exception):
    def __init__(self, status: int, output: str) -> None:
        self.status, self.output = status, output


class VelaFolder(NamedTuple):
    """What a run of Vela left."""

    files: dict[str, bytes]
    output: str

    def name_of(self, *endings: str) -> str:
        return next(name for name in sorted(self.files) if name.endswith(endings))

    @property
    def has_one_model(self) -> bool:
        """Vela's legacy core writes raw output in a file for each subgraph instead."""
        return any(name.endswith(_MODEL_ENDINGS) for name in self.files)

    @property
    def model_name(self) -> str:
        return self.name_of(*_MODEL_ENDINGS)

    @property
    def summary_name(self) -> str:
        return next(name for name in self.files if "_summary_" in name and not _is_other(name))

    @property
    def summary(self) -> dict[str, str]:
        (row,) = csv.DictReader(self.files[self.summary_name].decode().splitlines())
        return row


def _is_other(name: str) -> bool:
    """A model's own name may have "_summary_" in it."""
    return not name.endswith(".csv") or name.endswith("_per-layer.csv")


def _program() -> list[str]:
    program, *_ = command = vela_command()
    if not shutil.which(program):
        raise InputError(f"{OTHER_VELA} names {program}, which is not a program that can be run.")
    return command


def hand_over(arguments: Sequence[str]) -> int:
    """Let Vela answer on the user's own screen. Returns its exit status."""
    return subprocess.run([*_program(), *arguments]).returncode


def run_aside(arguments: Sequence[str], output_dir: str) -> VelaFolder:
    with TemporaryDirectory(prefix="cascader-vela-") as folder:
        # Of two such flags the later holds, and after a "--" nothing is a flag.
        last = arguments.index("--") if "--" in arguments else len(arguments)
        finished = subprocess.run(
            [*_program(), *arguments[:last], f"--output-dir={folder}", *arguments[last:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        output = finished.stdout.replace(folder, output_dir)
        files = {path.name: path.read_bytes() for path in Path(folder).iterdir()}
    if finished.returncode or not any(name.endswith(".csv") for name in files):
        raise VelaFailed(finished.returncode if finished.returncode > 0 else 1, output)
    return VelaFolder(files, output)
