"""How long `cascader plan` and a verified `cascader compile` take, against one run of Vela.

    python -m benchmarks.speed MODELS [NAME...] [--runs 3]

Times are wall times of whole processes, the least of some runs, so use an idle machine. Vela
optimises for Performance, and the device is the U55-256. The budget lies midway between the
frontier's ends, on a logarithmic axis.
"""

import argparse
import json
import math
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import by_vela, device_of, heading, means, models_of, row
from cascader.commands.comparing import VelaRun

MOST_PLAN, MOST_PLAN_OF_ANY, MOST_COMPILE = 2.0, 5.0, 2.5  # times Vela's


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def cascader(*arguments: object) -> bytes:
    command = [sys.executable, "-m", "cascader", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def times(model: Path, output: Path, runs: int) -> list[float]:
    device = device_of("u55-256")
    given = model, "--device", device.name
    frontier = json.loads(cascader("plan", *given, "--json", "-"))["frontier"]
    budget = math.isqrt(frontier[0]["total_sram_bytes"] * frontier[-1]["total_sram_bytes"])
    works = (
        partial(by_vela, model, device, "performance", VelaRun(), None),
        partial(cascader, "plan", *given),
        partial(cascader, "plan", *given, "--sram", budget),
        partial(cascader, "compile", *given, "--sram", budget, "-o", output),
    )
    return [min(seconds(work) for _ in range(runs)) for work in works]


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", help="in MODELS, or paths; default: the benchmark set")
    parser.add_argument("--runs", type=int, default=3)
    arguments, ratios = parser.parse_args(), []
    commands = "Plan", "Plan in the budget", "Compile"
    heading("Model", "Vela, s", *(name + unit for unit in (", s", " / Vela") for name in commands))
    with TemporaryDirectory() as folder:
        for model in models_of(arguments.models, arguments.names):
            vela, *ours = times(model, Path(folder, "ours.tflite"), arguments.runs)
            ratios.append([each / vela for each in ours])
            row(model.stem, vela, *ours, *ratios[-1])
    mean, worst = means(ratios), [*map(max, zip(*ratios, strict=True))]
    row("**Geometric mean**", *[""] * 4, *mean)
    row("**Worst**", *[""] * 4, *worst)
    return max(mean[:2]) > MOST_PLAN or max(worst[:2]) > MOST_PLAN_OF_ANY or mean[2] > MOST_COMPILE


if __name__ == "__main__":
    sys.exit(main())
