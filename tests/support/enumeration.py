"""Every schedule of a small graph, timed in full.

This shares the lowering and the timeline with the search, but no estimate of cycles. Every run of
stages is timed as real steps, in every height, number of bands, mode and depth of slices, in mixed
heights, and with every subset of its weights in SRAM. The unbeaten ones are then strung together in
every way, and each such schedule is placed, lowered and timed.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import combinations, pairwise, product
from pathlib import Path

from cascader.device.description import Device
from cascader.device.memory import BRICK
from cascader.frontends.loader import load_graph
from cascader.integers import ceil_div
from cascader.lowering.floorplan import Posed
from cascader.lowering.host import Host
from cascader.options import ReadOptions, SearchOptions
from cascader.schedule.cascade import Cascade, Schedule, Tiling
from cascader.schedule.problem import Problem
from cascader.search.arrangements import Arrangements
from cascader.search.explanations import estimate
from tests.support.tflite_models import ModelBuilder

_MIXED_HEIGHTS = (1, 2, 4)
_AMPLE_BYTES = 1 << 24


def save_random_model(seed: int, path: Path) -> Path:
    """Three layers, and sometimes a sum that skips the last two."""
    chance, model = random.Random(seed), ModelBuilder(seed=seed)
    depth = chance.choice((3, 4, 8, 16))
    x = model.input((1, chance.randint(7, 12), chance.randint(5, 9), depth))
    if chance.random() < 0.2:
        wide = model.conv(x, chance.choice((32, 48, 64)), chance.choice((1, 3)))
        return model.save(path, model.add(x, model.conv(wide, depth, chance.choice((1, 3)))))
    x = model.conv(x, chance.choice((24, 32, 48, 64)), chance.choice((1, 3, 3)))
    stride, kind = chance.choice((1, 1, 2)), chance.choice(("conv", "conv", "depthwise", "pool"))
    if kind == "conv":
        x = model.conv(x, chance.choice((16, 32, 64)), chance.choice((1, 3)), stride)
    else:
        x = model.depthwise(x, stride=stride) if kind == "depthwise" else model.max_pool(x)
    return model.save(path, model.conv(x, chance.choice((8, 16, 32, 64)), chance.choice((1, 3))))


def tilings(problem: Problem, first: int, last: int) -> Iterator[Tiling]:
    height, width, depth = problem.stages[last].shape
    counts = {ceil_div(width, ceil_div(width, count)) for count in range(1, width + 1)}
    modes = ((False, False), (False, True), (True, False))
    for rows, bands, mode in product(range(1, height + 1), sorted(counts), modes):
        yield Tiling(rows, bands, 0, *mode)
    for heights in product(_MIXED_HEIGHTS, repeat=last + 1 - first):
        yield Tiling(heights[0], heights=heights)
    yield from (Tiling(depth=channels) for channels in range(BRICK, depth, BRICK))
    yield from [Tiling()] * (first == last)


def cascades(posed: Posed, first: int, last: int) -> Iterator[tuple[int, Cascade]]:
    """Each with its live bytes. Stripes that save no SRAM are left out."""
    problem, stages = posed.problem, range(first, last + 1)
    weighted = [index for index in stages if problem.stages[index].task.filter is not None]
    subsets = [each for n in range(len(weighted) + 1) for each in combinations(weighted, n)]
    whole_bytes = max(map(problem.whole_sram_bytes, stages))
    for tiling in tilings(problem, first, last):
        maps = estimate(posed, Cascade(first, last, tiling))
        if maps is None or (tiling.height and maps.sram_bytes >= whole_bytes):
            continue
        for buffered in subsets:
            for copies in (1, 2) if buffered and tiling.depth else (1,):
                cascade = Cascade(first, last, tiling, buffered, copies)
                yield estimate(posed, cascade).sram_bytes, cascade


def timed(posed: Posed, schedule: Schedule, budget_bytes: int) -> tuple[int, int]:
    figures = posed.lay_out(schedule, 0).figures(budget_bytes)
    return figures.sram_bytes, figures.npu_cycles


def unbeaten(points: Iterable[tuple]) -> list[tuple]:
    """Of tuples that start with bytes and cycles."""
    kept: list[tuple] = []
    for point in sorted(points):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept


def best_cascades(posed: Posed, first: int, last: int) -> list[list[tuple[int, int, Cascade]]]:
    """Those that are unbeaten among whole stages: in little SRAM, and with room to fetch ahead."""
    whole = [Cascade(index, index) for index in range(len(posed.problem.stages))]
    found = list(cascades(posed, first, last))
    return [
        unbeaten(
            (size, timed(posed, (*whole[:first], each, *whole[last + 1 :]), budget)[1], each)
            for size, each in found
        )
        for budget in ((0, _AMPLE_BYTES) if first else (0,))
    ]


def curve_of(problem: Problem) -> Iterator[tuple[int, int, str]]:
    posed, count = Posed(problem, Host(problem), 1), len(problem.stages)
    best = {(a, b): best_cascades(posed, a, b - 1) for a, b in combinations(range(count + 1), 2)}
    budgets = {size for fronts in best.values() for front in fronts for size, _, _ in front}
    all_cuts = [cuts for n in range(count) for cuts in combinations(range(1, count), n)]
    for budget, cuts in product([*sorted(budgets), _AMPLE_BYTES], all_cuts):
        fitting = (
            {each for front in best[run] for each in [c for n, _, c in front if n <= budget][-1:]}
            for run in pairwise((0, *cuts, count))
        )
        for schedule in product(*fitting):
            yield *timed(posed, schedule, budget), repr(schedule)


def optimum(model: Path, device: Device) -> list[tuple[int, int, str]]:
    """Bytes, cycles and the schedule, for each point of the curve."""
    graph, options = load_graph(model, device, ReadOptions()), SearchOptions()
    problems = Arrangements(graph, device, options).of(options)
    return unbeaten(point for problem in problems for point in curve_of(problem))
