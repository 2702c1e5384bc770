"""Our plans for small random graphs, against the best of an enumeration that is timed in full.

    python -m benchmarks.optimum [--graphs 50] [--device NAME] [--cache FOLDER]

We get the bytes of each point of the enumeration's curve as a budget.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

from benchmarks.common import heading, row
from cascader.commands.planning import Planner
from cascader.device.config import as_device
from cascader.device.description import Device
from tests.support.enumeration import optimum, save_random_model

MOST_ON_AVERAGE, MOST = 1.02, 1.10


def ratios(model: Path, device: Device, curve: Iterable[tuple[int, int, str]]) -> list[float]:
    planner = Planner(model, device)
    least = planner.frontier[0].sram_bytes
    return [
        planner.choose(size).summary.cycles / cycles if size >= least else math.inf
        for size, cycles, _ in curve
    ]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--graphs", type=int, default=50)
    parser.add_argument("--device", default="ethos-u55-256")
    parser.add_argument("--cache", type=Path, help="keeps the enumeration between runs")
    arguments, found = parser.parse_args(), []
    device = as_device(arguments.device)
    heading("Graph", "Budgets", "Cycles / optimum", "At worst")
    with TemporaryDirectory() as scratch:
        folder = arguments.cache or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        for seed in range(arguments.graphs):
            model = save_random_model(seed, folder / f"{seed}.tflite")
            kept = folder / f"{seed}-{device.name}.json"
            if not kept.exists():
                kept.write_text(json.dumps(optimum(model, device)))
            own = ratios(model, device, json.loads(kept.read_text()))
            found.append((mean(own), max(own)))
            row(str(seed), len(own), *(f"{each:.3f}" for each in found[-1]))
    average, worst = mean(each for each, _ in found), max(each for _, each in found)
    row("**All**", "", f"{average:.3f}", f"{worst:.3f}")
    return average > MOST_ON_AVERAGE or worst > MOST


if __name__ == "__main__":
    sys.exit(main())
