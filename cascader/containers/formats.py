"""The table of containers."""

import struct
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from cascader.containers.c.self_test import SelfTest
from cascader.containers.compiled import CompiledModel
from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.frontends.foreign_files import describe_uncompiled
from cascader.frontends.tflite.model import MAX_FILE_BYTES
from cascader.graph.cascader_graph import CascaderGraph
from cascader.program.plan_file import Plan


class Cargo(NamedTuple):
    """All that a container may need to pack a plan."""

    graph: CascaderGraph
    plan: Plan
    model: StrPath  # the original's path
    stem: str  # of the file that will be written
    self_test: Callable[[], SelfTest]


class Packed(NamedTuple):
    data: bytes
    arena_bytes: int
    kept_bytes: int = 0  # of an arena that may otherwise be shared; in C, at its start
    header: str | None = None  # a second file, for C
    plan: Plan | None = None  # with the needs of its runtime, if that is TFLite Micro
    flash_bytes: int | None = None  # if the firmware stores the file as it is


class Container(NamedTuple):
    """A kind of file that carries an executable."""

    title: str  # in a sentence
    suffixes: tuple[str, ...]  # the usual one first
    pack: Callable[[Cargo], Packed]
    recognises: Callable[[bytes], bool]
    parse: Callable[[bytes], CompiledModel]
    has_cpu_kernels: bool = False  # its runtime runs the operators that the NPU does not


def _on_use(function: str) -> Callable[[Any], Any]:
    """One in this package. A run needs a single container, and imports no other."""
    return lambda argument: resolve_name(f"cascader.containers.{function}")(argument)


CONTAINERS = {
    "tflite": Container(
        "a .tflite file",
        (".tflite",),
        _on_use("tflite.packing:pack"),
        lambda data: data[4:8] == b"TFL3",
        _on_use("tflite.compiled_file:parse"),
        has_cpu_kernels=True,
    ),
    "raw": Container(
        "raw output",
        (".npz",),
        _on_use("raw.packing:pack_npz"),
        _on_use("raw.npz:recognises"),
        _on_use("raw.npz:parse"),
    ),
    "executorch": Container(
        "a delegate",
        (),  # only ExecuTorch can put a delegate into a .pte
        _on_use("raw.packing:pack_delegate"),
        _on_use("raw.pte:recognises"),
        _on_use("raw.pte:parse"),
    ),
    "c": Container(
        "generated C",
        (".c", ".cc", ".cpp", ".cxx"),
        _on_use("c.packing:pack"),
        _on_use("c.reading:recognises"),
        _on_use("c.reading:parse"),
    ),
}


def container_of(data: bytes) -> Container | None:
    return next((each for each in CONTAINERS.values() if each.recognises(data)), None)


def read_compiled(path: StrPath) -> CompiledModel:
    return parse_compiled(read_bytes(path, MAX_FILE_BYTES), str(path))


def parse_compiled(data: bytes, name: str) -> CompiledModel:
    if (container := container_of(data)) is None:
        raise InputError(f"{name} is {describe_uncompiled(data, Path(name).suffix)}")
    try:
        return container.parse(data)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    except (struct.error, LookupError, ValueError, TypeError, AttributeError):
        raise InputError(f"{name} is truncated or corrupt: compile the model again") from None
