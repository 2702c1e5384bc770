"""What a search may be forbidden to use, and the narrower searches that a free one contains."""

from enum import IntFlag, auto
from typing import get_args

from msgspec.structs import replace

from cascader.options import SearchOptions, Technique


class Means(IntFlag):
    """As `Technique` in `engine/src/schedule/cascade.hpp`."""

    FORKS = auto()
    OVERLAP = auto()
    IN_PLACE = auto()
    TILES = auto()
    DEPTH_SLICES = auto()
    PREFETCH = auto()
    STRIPES = auto()
    REFILLING = auto()
    ROLLING = auto()


_OF_BUFFER_MODE = {"auto": Means(0), "rolling": Means.REFILLING, "recompute": Means.ROLLING}


def forbidden_by(options: SearchOptions) -> int:
    """Layouts and orders are not among them: those are other arrangements."""
    names = (each.upper().replace("-", "_") for each in options.without)
    named = sum({Means[name] for name in names if name in Means.__members__})
    return int(named | _OF_BUFFER_MODE[options.buffer_mode] | Means.STRIPES * (not options.cascade))


def with_narrower(options: SearchOptions) -> list[SearchOptions]:
    """The search itself, and if it is free, each that lacks one thing.

    Estimates err and placement takes luck, so a narrower search may happen on a better plan.
    """
    techniques = [each for each in get_args(Technique) if each != "dead-channels"]
    if forbidden_by(options) or set(options.without) & set(techniques):
        return [options]
    return [
        options,
        *(replace(options, without=(each,)) for each in techniques),
        *(replace(options, buffer_mode=mode) for mode in ("rolling", "recompute")),
        replace(options, cascade=False),
    ]
