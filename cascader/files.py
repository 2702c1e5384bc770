"""Reading users' files within a limit, and writing files whole or not at all."""

import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from cascader.errors import InputError

StrPath = str | os.PathLike[str]
_INPUT_SUFFIXES = (".tflite", ".te", ".tosa", ".npz", ".pte", ".ini", ".toml")
C_SUFFIXES = (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp", ".inc")
_SOURCE_SUFFIXES = (
    *C_SUFFIXES,
    ".hh",
    ".hxx",
    ".ino",
    ".s",
    ".ld",
    ".cmake",
    ".py",
    ".rs",
    ".cu",
    ".te",
)
_MOST_SOURCE_BYTES = 1 << 31
# The comment that opens generated C. A licence may have been put before it, but no code.
_MARK = re.compile(
    rb"(?:\xef\xbb\xbf)?(?:\s|//[^\n]*+|/\*(?>.*?\*/))*?"
    rb"(/\*[\s*]*Generated[\s*]+by[\s*]+Cascader[.:])",
    re.DOTALL,
)


def read_bytes(path: StrPath, max_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            # A pipe or a device claims a size of 0, so the read is bounded too.
            size = os.fstat(file.fileno()).st_size
            data = b"" if size > max_bytes else file.read(size or max_bytes + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if max(size, len(data)) > max_bytes:
        raise InputError(f"{path} is over the limit of {max_bytes:,} bytes for this kind of file.")
    return data


def read_text(path: StrPath, max_bytes: int) -> str:
    """UTF-8 text, with or without a BOM, with every kind of line ending as a newline."""
    try:
        text = read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}:{line}: this is not UTF-8 text. Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: StrPath, data: bytes | str) -> None:
    """Replace `path` with `data` (text as UTF-8). On any failure the old file stays as it was."""
    write_together([(path, data)])


def write_together(files: Iterable[tuple[StrPath, bytes | str]]) -> None:
    """As `write_atomically`, and no file is replaced until all have been written in full."""
    drafts: list[tuple[StrPath, Path, Path]] = []
    try:
        for path, data in files:
            content = data.encode() if isinstance(data, str) else data
            with _writing(path):
                if os.path.exists(path) and not os.path.isfile(path):
                    Path(path).write_bytes(content)  # a pipe or a device, not to be replaced
                    continue
                target = Path(os.path.realpath(path))
                draft = target.with_name(f".cascader-{os.urandom(6).hex()}.tmp")
                with draft.open("xb") as file:
                    drafts.append((path, draft, target))
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                if target.exists():
                    draft.chmod(stat.S_IMODE(target.stat().st_mode))
        for path, draft, target in drafts:
            with _writing(path):
                draft.replace(target)
    finally:
        for _, draft, _ in drafts:
            draft.unlink(missing_ok=True)


@contextmanager
def _writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from error


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath | None]) -> None:
    """Refuse, before any work is done, outputs that would clobber inputs, source or each other."""
    taken = [(path, "an input") for path in inputs if path is not None]
    taken += [(each, "a model's constants") for path, _ in taken for each in _constants_of(path)]
    for output in outputs:
        if output is None or output == "-":
            continue
        if os.path.isdir(output):
            raise InputError(f"Cannot write {output}: it is a folder. Name a file.")
        if not os.path.isdir(os.path.dirname(os.path.realpath(output))):
            raise InputError(f"Cannot write {output}: its folder does not exist.")
        for other, role in taken:
            if _same_file(output, other):
                raise InputError(f"Will not write {output}: it is also {role}. Name another file.")
        taken.append((output, "another output"))
        if _is_handwritten(output):
            raise InputError(
                f"Will not write {output}: Cascader did not generate it as it stands. Move it, or"
                " name another file."
            )


def generated_mark(data: bytes) -> int | None:
    """Where the comment starts that shows C to be ours."""
    found = _MARK.match(data)
    return found.start(1) if found else None


def _is_handwritten(path: StrPath) -> bool:
    names = (Path(path), Path(os.path.realpath(path)))
    if not (os.path.isfile(path) and any(n.suffix.lower() in _SOURCE_SUFFIXES for n in names)):
        return False
    data = read_bytes(path, _MOST_SOURCE_BYTES)
    title, _, rest = data.partition(b"\n")
    is_unedited = title.rstrip().endswith(seal_of(rest).encode())
    return bool(data.strip()) and generated_mark(data) is None and not is_unedited


def seal_of(rest: bytes) -> str:
    """Ends the first line of a generated file that users may edit, to show if they have."""
    return f"(checksum {zlib.crc32(b''.join(rest.split())):08x})"


def _constants_of(model: StrPath) -> list[Path]:
    """A .te file takes them from the .npz beside it, unless that is a compiled model."""
    if (
        Path(model).suffix.lower() != ".te"
        or not (npz := Path(model).with_suffix(".npz")).is_file()
    ):
        return []
    return [] if b"cmd_data.npy" in read_bytes(npz, _MOST_SOURCE_BYTES) else [npz]


def check_reports(outputs: Iterable[str | None], inputs: Iterable[StrPath | None]) -> None:
    """As `check_outputs`, and none may be named like a model, as in `--json *.tflite`."""
    paths = [path for path in outputs if path is not None]
    check_outputs(paths, inputs)
    for path in paths:
        if Path(path).suffix.lower() in _INPUT_SUFFIXES:
            raise InputError(f"Will not write {path}: its name is that of a model or a setting.")


def _same_file(first: StrPath, second: StrPath) -> bool:
    if os.path.exists(first) and os.path.exists(second):
        return os.path.isfile(first) and os.path.samefile(first, second)
    return os.path.realpath(first) == os.path.realpath(second)
