"""Looks up names that users type, and suggests the nearest when there is no such name."""

from collections.abc import Iterable

from cascader.errors import InputError


def _plain(name: str) -> str:
    return name.strip().casefold().replace("_", "-")


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A question to append to a message, with its leading space; empty if nothing is near."""
    from difflib import get_close_matches

    originals = {_plain(candidate): candidate for candidate in known}
    nearest = get_close_matches(_plain(name), originals, n=1)
    return f" Did you mean {originals[nearest[0]]}?" if nearest else ""


def look_up(kind: str, name: str, known: Iterable[str]) -> str:
    """The known name that `name` spells, whatever its case and whether it uses - or _."""
    names = list(known)
    if name in names:
        return name
    for candidate in names:
        if _plain(candidate) == _plain(name):
            return candidate
    hint = did_you_mean(name, names)
    raise InputError(f"There is no {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")
