"""Whether more freedom ever loses, and how near the search's estimates are to timed cycles.

    python -m benchmarks.freedom MODELS [NAME...] [--budgets 24] [--effort 1]

At budgets spread evenly on a logarithmic axis, the default plan is set against the best of those
with one technique off, one buffer mode, no cascades, or a lower effort.
"""

import argparse
import sys
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import replace

from benchmarks.common import device_of, heading, models_of, row
from cascader.commands.planning import Planner
from cascader.options import SearchOptions, Technique

MOST_LOSS, MOST_ERROR, LEAST_SHARE_NEAR = 1.005, 0.03, 0.95


def restrictions(free: SearchOptions) -> Iterator[SearchOptions]:
    yield from (replace(free, without=(each,)) for each in get_args(Technique))
    yield from (replace(free, buffer_mode=mode) for mode in ("rolling", "recompute"))
    yield replace(free, cascade=False)
    yield from (replace(free, effort=effort) for effort in range(1, free.effort))


def cycles_at(planner: Planner, budgets: list[int]) -> np.ndarray:
    found = map(planner._frontier.fitting, budgets)
    return np.array([each.cycles if each else np.inf for each in found])


def errors(planner: Planner, budgets: list[int]) -> list[float]:
    """Of the estimate for each budget's own schedule, from before its weights were encoded."""
    ladder = planner._frontier._ladders[0]
    rungs = dict.fromkeys(filter(None, map(ladder.rung, budgets)))
    return [abs(rung.cycles / max(ladder.outcome(rung).cycles, 1) - 1) for rung in rungs]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", help="in MODELS, or paths; default: the benchmark set")
    parser.add_argument("--budgets", type=int, default=24)
    parser.add_argument("--effort", type=int, default=1)
    arguments, device = parser.parse_args(), device_of("u55-256")
    free, losses, misses, is_monotonic = SearchOptions(effort=arguments.effort), [], [], True
    heading(
        "Model", "Budgets that lose", "Worst loss", "Least SRAM / least of any", "Worst estimate"
    )
    for model in models_of(arguments.models, arguments.names):
        planner = Planner(model, device, search=free, curve=False)
        least, most = (planner._frontier.smallest.sram_bytes, planner.choose().summary.sram_bytes)
        budgets = np.geomspace(least + 0.5, most + 0.5, arguments.budgets).astype(int).tolist()
        own, best, smallest = cycles_at(planner, budgets), np.inf, least
        for search in restrictions(free):
            bound = Planner(model, device, search=search, curve=False)
            best = np.minimum(best, cycles_at(bound, budgets))
            smallest = min(smallest, bound._frontier.smallest.sram_bytes)
        is_monotonic &= all(small >= large for small, large in pairwise(own))
        losses += [*(loss := own / best), *[np.inf] * (smallest < least)]
        misses += (wrong := errors(planner, budgets))
        shown = f"{loss.max():.3f}", f"{least / smallest:.3f}", f"{max(wrong):.1%}"
        row(model.stem, int((loss > MOST_LOSS).sum()), *shown)
    lost, near = np.sum(np.array(losses) > MOST_LOSS), np.mean(np.array(misses) <= MOST_ERROR)
    print(f"\n{lost} of {len(losses)} budgets lose; the worst ratio is {max(losses):.4f}.")
    print(f"{near:.0%} of {len(misses)} estimates are within {MOST_ERROR:.0%}.")
    print("A larger budget is", "never" if is_monotonic else "sometimes", "slower.")
    return bool(lost or near < LEAST_SHARE_NEAR or not is_monotonic)


if __name__ == "__main__":
    sys.exit(main())
