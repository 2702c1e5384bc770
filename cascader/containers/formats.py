"""The table of containers."""

import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from cascader.containers.c import reading as c_reading
from cascader.containers.c.firmware import firmware_of
from cascader.containers.c.self_test import SelfTest
from cascader.containers.c.source import Section, module_sources
from cascader.containers.compiled import DESCRIPTION, PROVEN_DESCRIPTION, CompiledModel
from cascader.containers.raw import delegate, npz, pte
from cascader.containers.raw.call import call_of
from cascader.containers.tflite import compiled_file
from cascader.containers.tflite.needs import with_runtime_needs
from cascader.errors import InputError
from cascader.files import StrPath, read_bytes
from cascader.frontends.foreign_files import describe_uncompiled
from cascader.frontends.tflite.model import MAX_FILE_BYTES
from cascader.graph.cascader_graph import CascaderGraph
from cascader.optional import require_installed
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


def _pack_tflite(cargo: Cargo) -> Packed:
    require_installed("ai_edge_litert")
    from cascader.containers.tflite.emit import emit  # LiteRT's schema is slow to import

    plan = with_runtime_needs(cargo.plan, cargo.graph, cargo.model)  # a stored plan may lack them
    data = emit(cargo.graph, plan, cargo.model)
    return Packed(data, plan.summary.arena_bytes, plan=plan, flash_bytes=len(data))


def _pack_c(cargo: Cargo) -> Packed:
    plan = cargo.plan
    firmware = firmware_of(cargo.graph, plan.program, plan.device)
    source, header = module_sources(firmware, [Section("", plan, cargo.self_test())], cargo.stem)
    sizes = firmware.arena_bytes, firmware.kept_bytes
    return Packed(source.encode(), *sizes, header, flash_bytes=firmware.flash_bytes)


def _pack_raw(cargo: Cargo) -> Packed:
    plan = cargo.plan
    call = call_of(cargo.graph, plan)
    description = PROVEN_DESCRIPTION if plan.must_be_proven else DESCRIPTION
    kept_bytes = sum(variable.size for variable in call.variables)
    data = npz.pack(call, description)
    return Packed(data, call.arena_bytes, kept_bytes, flash_bytes=call.stored_bytes)


def _pack_delegate(cargo: Cargo) -> Packed:
    call = call_of(cargo.graph, cargo.plan)
    data = delegate.pack(call)
    return Packed(data, call.arena_bytes, flash_bytes=len(data))


CONTAINERS = {
    "tflite": Container(
        "a .tflite file",
        (".tflite",),
        _pack_tflite,
        lambda data: data[4:8] == b"TFL3",
        compiled_file.parse,
        has_cpu_kernels=True,
    ),
    "raw": Container("raw output", (".npz",), _pack_raw, npz.recognises, npz.parse),
    # It has no suffix, since only ExecuTorch can put a delegate into a .pte.
    "executorch": Container("a delegate", (), _pack_delegate, pte.recognises, pte.parse),
    "c": Container(
        "generated C", (".c", ".cc", ".cpp", ".cxx"), _pack_c, c_reading.recognises, c_reading.parse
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
