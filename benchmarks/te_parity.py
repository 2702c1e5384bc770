"""Holds the .te form of each model to the .tflite that it was converted from.

    python -m benchmarks.te_parity MODELS [NAME ...] [--system NAME]

It takes every model in the folder that `convert` does, and exits with 1 if the least SRAM or the
fewest cycles of the two forms are more than 1% apart.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import SYSTEMS, device_of, heading, models_of, row
from cascader.commands.converting import convert_model
from cascader.commands.planning import Planner
from cascader.device.description import Device
from cascader.errors import InputError

MOST_APART = 0.01


def ends(model: Path, device: Device) -> tuple[int, int]:
    frontier = Planner(model, device).frontier
    return frontier[0].sram_bytes, frontier[-1].cycles


def converted(model: Path, folder: Path) -> Path | None:
    try:
        result = convert_model(model)
    except InputError:
        return None
    (folder / "model.npz").write_bytes(result.npz)
    (folder / "model.te").write_text(result.text, encoding="utf-8")
    return folder / "model.te"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--system", choices=SYSTEMS, default="u55-256")
    arguments = parser.parse_args()
    device, gaps = device_of(arguments.system), {}
    every = sorted(arguments.models.glob("*.tflite"))
    heading("Model", "Least SRAM", "as .te", "Fewest cycles", "as .te", "Apart")
    for model in models_of(arguments.models, arguments.names) if arguments.names else every:
        with tempfile.TemporaryDirectory() as folder:
            if twin := converted(model, Path(folder)):
                sram, cycles = zip(ends(model, device), ends(twin, device), strict=True)
                gaps[model.stem] = max(abs(b - a) / max(a, 1) for a, b in (sram, cycles))
                row(model.stem, *sram, *cycles, f"{gaps[model.stem]:.2%}")
    missed = [name for name, gap in gaps.items() if gap > MOST_APART]
    print(f"\n{len(gaps) - len(missed)} of {len(gaps)} are within {MOST_APART:.0%}.", *missed)
    return int(bool(missed) or not gaps)


if __name__ == "__main__":
    sys.exit(main())
