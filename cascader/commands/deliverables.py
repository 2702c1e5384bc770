"""The files that compiling writes: their names, and what each holds."""

from pathlib import Path
from typing import Any, NamedTuple

from cascader.commands.compiling import Compiled
from cascader.containers.c_array import c_source
from cascader.containers.formats import CONTAINERS
from cascader.containers.usual import usual_container
from cascader.errors import InputError, MisuseError
from cascader.files import C_SUFFIXES, StrPath
from cascader.spelling import look_up

_KNOWN_SUFFIXES = (".tflite", ".te", ".tosa", ".npz", ".ini", ".toml", ".json", *C_SUFFIXES)


class Destinations(NamedTuple):
    container: str
    model: str
    header: str | None
    c_array: str | None
    self_test: str | None
    json: str | None

    @property
    def paths(self) -> list[str]:
        return [path for path in self[1:] if path]

    @property
    def choices(self) -> dict[str, Any]:
        """What `compile_plan` must know of them."""
        stem = Path(self.model).stem
        return {"container": self.container, "stem": stem, "self_test": bool(self.self_test)}


def destinations(
    model: StrPath,
    container: str | None,
    path: str | None,
    c_array: str | None,
    self_test: str | None,
    json: str | None,
) -> Destinations:
    """Settles the format, and refuses a file whose suffix says that it is something else."""
    suffix = Path(path or "").suffix.lower()
    by_suffix = (name for name, each in CONTAINERS.items() if suffix in each.suffixes)
    if suffix == ".pte":
        raise InputError(
            f"Will not write {path}: only ExecuTorch makes a .pte. In your export script, use"
            " cascader.executorch.CascaderPartitioner."
        )
    if container:
        as_files = (name for name, each in CONTAINERS.items() if each.suffixes)
        container = look_up("format", container, as_files)
    container = container or next(by_suffix, None) or usual_container(model)
    kind = CONTAINERS[container]
    path = path or f"{Path(model).stem}_npu{kind.suffixes[0]}"
    if [path, c_array, json].count("-") > 1:
        raise MisuseError("Only one of -o, --c-array and --json can be -.")
    suffix, header = Path(path).suffix.lower(), None
    if suffix not in kind.suffixes and (suffix in _KNOWN_SUFFIXES or container == "c"):
        raise InputError(f"Will not write {path}: -o names a {kind.suffixes[0]} file.")
    if c_array and container != "tflite":
        raise MisuseError(f"--c-array holds a .tflite file, and {kind.title} is none.")
    if container == "c":
        from cascader.containers.c.source import header_path

        header = header_path(path)
    if c_array not in (None, "-") and Path(str(c_array)).suffix.lower() not in C_SUFFIXES:
        raise InputError(f"Will not write {c_array}: --c-array names a .c or .cc file.")
    if self_test and Path(self_test).suffix.lower() not in C_SUFFIXES:
        raise InputError(f"Will not write {self_test}: --self-test names a .c or .cc file.")
    if json and Path(json).suffix.lower() in set(_KNOWN_SUFFIXES) - {".json"}:
        raise InputError(f"Will not write {json}: --json names a .json file.")
    return Destinations(container, path, header, c_array, self_test, json)


def files_of(compiled: Compiled, model: StrPath, to: Destinations) -> dict[str, bytes | str]:
    c_array, self_test, json, plan = to.c_array, to.self_test, to.json, compiled.plan
    files: dict[str, bytes | str] = {to.model: compiled.data}
    if to.header and compiled.header:
        files[to.header] = compiled.header
    if self_test and compiled.self_test:
        from cascader.containers.c.source import self_test_source

        files[self_test] = self_test_source(compiled.self_test, Path(self_test).stem)
    if c_array:
        name = Path(model if c_array == "-" else c_array).stem
        sizes = compiled.arena_bytes, compiled.fast_memory_bytes
        files[c_array] = c_source(compiled.data, name, *sizes, compiled.caveat)
    if json:
        from cascader.program.plan_io import encode_plan

        files[json] = encode_plan(plan)
    return files
