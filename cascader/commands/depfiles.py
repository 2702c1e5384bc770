"""A rule for Make and Ninja that names every file which a compilation read."""

import os
import re
from collections.abc import Iterable

from cascader.errors import InputError
from cascader.files import StrPath, check_outputs


def depfile_of(path: str | None, outputs: list[str], inputs: Iterable[object]) -> dict[str, bytes]:
    """The file at `path`, if one is wanted. Of `inputs`, only paths of files count."""
    if path is None:
        return {}
    if not path.endswith(".d"):
        raise InputError(f"Will not write {path}: --depfile names a .d file.")
    read = [each for each in inputs if isinstance(each, str | os.PathLike) and os.path.isfile(each)]
    check_outputs([path], read)
    rule = f"{_escaped(outputs[0])}: {' '.join(dict.fromkeys(map(_escaped, read)))}\n"
    return {path: os.fsencode(rule)}


def _escaped(path: StrPath) -> str:
    whole = os.path.abspath(path).replace(os.sep, "/")
    return re.sub(r"([ #])", r"\\\1", whole).replace("$", "$$")
