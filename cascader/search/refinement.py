"""Stripes whose height differs from stage to stage, to use the SRAM that one height leaves over."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import product
from math import gcd, inf

from cascader.schedule.cascade import Cascade, Tiling
from cascader.schedule.problem import Stage
from cascader.search.candidates import Stretch
from cascader.search.survey import Survey
from cascader.search.tilings import is_small

_TRIES = 3  # to find the tallest mix that fits; each puts the rough bytes right
_FEW_STAGES = 3


class Refinement:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._stages = survey, survey.problem.stages
        self._mixes = cache(self._ever_taller)

    def near(self, cascade: Cascade, map_bytes: int) -> Iterator[Stretch]:
        """The tallest mixes whose maps fit in `map_bytes`: from its height, and from half that."""
        first, last, tiling, buffered = cascade[:4]
        if first == last or tiling.recompute or not tiling.height:
            return
        least_bytes = self._survey.candidates.least_bytes
        for height in dict.fromkeys((tiling.height, (tiling.height + 1) // 2)):
            base = Stretch(first, last, tiling._replace(height=height, upward=False))
            base_bytes = least_bytes(base) or map_bytes
            mixes, spare = self._mixes(base, buffered), float(map_bytes - base_bytes)
            low, high = -1, len(mixes)  # the first fits, and the second does not
            for _ in range(_TRIES if spare > 0 else 0):
                if high - low == 1:
                    break
                guess = bisect_right(mixes, spare, key=lambda mix: mix[0]) - 1
                more_bytes, mix = mixes[guess := min(max(guess, low + 1), high - 1)]
                size = least_bytes(base._replace(tiling=mix)) or map_bytes + 1
                low, high = (guess, high) if size <= map_bytes else (low, guess)
                spare = more_bytes * (map_bytes - base_bytes) / max(size - base_bytes, 1)
            if low >= 0:
                yield base._replace(tiling=mixes[low][1])

    def all_near(self, stretch: Stretch, budget_bytes: int) -> Iterator[Stretch]:
        """A short cascade has few ways to double some of its stripes, so all that fit are given."""
        first, last, tiling = stretch
        if last - first >= _FEW_STAGES:
            yield from self.near(Cascade(*stretch), budget_bytes)
            return
        widely = is_small(self._survey.problem)
        lower = [1 << n for n in reversed(range((tiling.height - 1).bit_length()))]
        for height in (tiling.height, *lower[: 1 + widely]):
            for factors in product((1, 2, 4)[: 2 + widely], repeat=last + 1 - first):
                if min(factors) == 1 < max(factors):
                    heights = tuple(height * factor for factor in factors)
                    mix = Stretch(first, last, tiling._replace(height=height, heights=heights))
                    if (self._survey.candidates.least_bytes(mix) or inf) <= budget_bytes:
                        yield mix

    def _ever_taller(self, base: Stretch, buffered: tuple[int, ...]) -> list[tuple[int, Tiling]]:
        """Doubles one stage's stripes after another, best value first. With the bytes added."""
        stages, tiling = range(base.first, base.last + 1), base.tiling
        heights = dict.fromkeys(stages, tiling.height)

        def offer(index: int) -> tuple[float, int]:
            """The cycles that doubling saves for each byte that it takes, and those bytes."""
            stage, rows = self._stages[index], heights[index]
            if stage.task is None or rows >= stage.shape.height:
                return 0, 0
            slow, fast = (
                self._survey.in_stripes(stage, each, tiling.bands, index in buffered)
                for each in (rows, 2 * rows)
            )
            before, after = (self._bytes_around(index, heights, n) for n in (rows, 2 * rows))
            size = (after - before) // tiling.bands
            return (slow - fast) / max(size, 1), size

        offers, mixes, total = (
            {index: offer(index) for index in stages},
            list[tuple[int, Tiling]](),
            0,
        )
        for _ in range(2 * len(stages)):
            best = max(offers, key=offers.__getitem__)
            worth, size = offers[best]
            if worth <= 0:
                break
            heights[best] *= 2
            total += size
            while mixes and mixes[-1][0] >= total:
                mixes.pop()
            mixes.append((total, tiling._replace(heights=tuple(heights.values())[::-1])))
            stage = self._stages[best]
            near = {best, *stage.writes[0].storage.readers}
            near.update(writer for read in stage.reads for writer in read.storage.writers)
            offers |= {index: offer(index) for index in near if index in heights}
        return mixes

    def _bytes_around(self, index: int, heights: dict[int, int], rows: int) -> int:
        """Roughly, the rows that wait before and after a stage, beyond those that windows share."""
        stage, total = self._stages[index], 0
        for read in stage.reads:
            if made := [heights[writer] for writer in read.storage.writers if writer in heights]:
                total += _waiting_rows(max(made), rows * _stride(stage)) * read.storage.row_bytes
        output = stage.writes[0].storage
        readers = [each for each in output.readers if each in heights]
        taken = max((heights[each] * _stride(self._stages[each]) for each in readers), default=1)
        return total + _waiting_rows(rows, taken) * output.row_bytes


def _stride(stage: Stage) -> int:
    return max(stage.reaches[0].rows.stride, 1) if stage.reaches else 1


def _waiting_rows(made: int, taken: int) -> int:
    """Between a stage that makes rows in one number and a stage that takes them in another."""
    return made + taken - gcd(made, taken)
