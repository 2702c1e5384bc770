"""The heights, bands and modes that a cascade may have. Fewer techniques leave a subset."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.integers import Ints, ceil_div, round_up
from cascader.operators.npu import Kind
from cascader.options import SearchOptions
from cascader.schedule.cascade import Tiling
from cascader.schedule.problem import Problem

_EVERY_HEIGHT = 8  # up to this, for each level of effort; beyond it, those that divide evenly
_EVERY_BAND_COUNT = 8  # likewise; each band computes its margins again, and has its own commands
_FEW_PIXELS = 256  # a map of no more may be cut into single columns
_BANDS_OF_TOKENS = (12, 16, 32, 64)  # attention has few rows: one for each head
_FEW_STAGES = 8
_THIN_ROWS = 4  # computing rows twice in place of padding pays only in thin stripes


class Tilings(NamedTuple):
    """Some tilings, and their fields as arrays."""

    all: tuple[Tiling, ...]
    heights: Ints
    bands: Ints
    banded: NDArray[np.bool_]
    recompute: NDArray[np.bool_]
    unpadded: NDArray[np.bool_]
    kinds: tuple[tuple[Tiling, NDArray[np.bool_]], ...]  # one of each kind, and which are like it


def is_small(problem: Problem) -> bool:
    """Each stage then counts for much, and a wider search for little."""
    return len(problem.stages) <= _FEW_STAGES * problem.options.effort


def may_turn(problem: Problem, first: int, last: int) -> bool:
    """Whether a cascade is worth trying upwards too.

    Cascades that overlap in a row must take turns in direction, so mostly only the first is free.
    """
    is_free = first == 0 or is_small(problem)
    return is_free and any(stage.is_lopsided for stage in problem.stages[first : last + 1])


def tilings_of(problem: Problem, last: int, may_pad: bool = True) -> Tilings:
    """For the cascades that end at stage `last`."""
    stage = problem.stages[last]
    tokens = stage.task is not None and stage.task.operation.kind is Kind.MATMUL
    granule = problem.device.npu.micro_blocks[0].height
    return _tilings(problem.options, *stage.shape[:2], granule, tokens, may_pad)


@lru_cache(maxsize=256)
def _tilings(
    options: SearchOptions, height: int, width: int, granule: int, tokens: bool, may_pad: bool
) -> Tilings:
    modes = [(False, False), *[(False, True)] * may_pad, (True, False)]
    modes = {"auto": modes, "rolling": modes[:1], "recompute": modes[-1:]}[options.buffer_mode]
    may_band = "tiles" not in options.without and options.buffer_mode != "rolling"
    every = tuple(
        Tiling(rows, bands, 0, recompute, unpadded)
        for recompute, unpadded in modes
        for bands in (_band_counts(height, width, tokens, options.effort) if may_band else [1])
        for rows in _heights(height, granule, options.effort)
        if rows <= _THIN_ROWS or not unpadded
    )
    heights, bands, _, recompute, unpadded = np.array([each[:5] for each in every]).T
    kinds = tuple(
        (Tiling(1, 1 + banded, 0, again), members)
        for banded in (False, True)
        for again in (False, True)
        if (members := ((bands > 1) == banded) & (recompute == again)).any()
    )
    return Tilings(every, heights, bands, bands > 1, recompute > 0, unpadded > 0, kinds)


def _heights(height: int, granule: int, effort: int) -> list[int]:
    most = _EVERY_HEIGHT * effort
    even = {ceil_div(height, count) for count in range(1, most + 1)}
    even = {each if height <= 4 * most else round_up(each, granule) for each in even}
    rounded = {round_up(each, granule) for each in even}
    tall = {most * scale // 4 for scale in (5, 6, 8, 12, 16, 32, 64)}
    return sorted({min(each, height) for each in (*range(1, most + 1), *even, *rounded, *tall)})


def _band_counts(height: int, width: int, tokens: bool, effort: int) -> list[int]:
    most = width if height * width <= _FEW_PIXELS else _EVERY_BAND_COUNT * effort
    counts = (*range(1, most + 1), *_BANDS_OF_TOKENS * (tokens or height == 1))
    return sorted({ceil_div(width, ceil_div(width, count)) for count in counts})
