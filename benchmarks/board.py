"""Probes on a stand-in for a board: are faults found, and are hidden figures recovered?

    python -m benchmarks.board faults MODELS [--count 200]
    python -m benchmarks.board calibration MODELS [NAME...] [--board NAME]... [--draws 3] [--gain]

The stand-in's NPU is the checker's machine and its clock is our timeline, so this tries the method
and says nothing of silicon. It needs gcc.
"""

import argparse
import random
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import fmean

import cascader
from benchmarks.common import models_of
from cascader.device.config import EthosuDeviceConfig
from cascader.program.timeline import time_program
from tests.support.board_faults import KINDS, FaultyRuns
from tests.support.stand_in import StandIn, built, hidden

FAULTY_MODELS = ("mlperf_kws", "mlperf_resnet8", "mlperf_vww")
FAULTY_NPUS = ("ethos-u55-128", "ethos-u65-256", "ethos-u85-256")
BOARDS = ("himax-we2", "nxp-imx93", "alif-ensemble-e8")
NOISE = 0.02
MEAN_ERROR, WORST_ERROR = 0.03, 0.08


def faults(arguments, folder):
    cases = [(model, npu) for model in FAULTY_MODELS for npu in FAULTY_NPUS]
    tried, named = Counter(), Counter()
    for index, (model, npu) in enumerate(cases):
        goal = ("size", "performance")[index % 2]
        runs = FaultyRuns(arguments.models / f"{model}.tflite", folder, npu, optimise=goal)
        for seed in range(index, arguments.count, len(cases)):
            kind = KINDS[seed // len(cases) % len(KINDS)]
            log, first = runs.harmful(kind, random.Random(seed))
            found = cascader.profile(log, runs.plan).first_wrong
            tried[kind] += 1
            named[kind] += bool(found) and found.cascade == first
            if not found or found.cascade != first:
                print(f"{model} on {npu}, {kind} fault {seed}: cascade {first}, but named {found}")
    for kind in KINDS:
        print(f"{kind:10}{named[kind]:4} of {tried[kind]} named")
    return named != tried


def calibration(arguments, folder):
    errors, before, gains = [], [], []
    paths = models_of(arguments.models, arguments.names)
    for board in arguments.board or BOARDS:
        vendor = EthosuDeviceConfig(board=board).device
        cascader.probe(board=board, output=folder / "probe.c")
        probe = built(folder / "probe.c", vendor.npu.family)
        plans = [each for path in paths for each in ends(path, vendor)]
        for seed in range(arguments.draws):
            truth = hidden(vendor, random.Random(f"{board} {seed}"))
            (folder / "log").write_text(StandIn(truth, NOISE, seed).log(probe))
            cascader.calibrate(folder / "log", board=board, output=folder / "board.toml")
            fitted = EthosuDeviceConfig(board=folder / "board.toml").device
            true = [cycles(plan, truth) for _, plan in plans]
            own, given = (
                [
                    abs(cycles(plan, device) / n - 1)
                    for (_, plan), n in zip(plans, true, strict=True)
                ]
                for device in (fitted, vendor)
            )
            errors, before = errors + own, before + given
            line = f"{board:18}{seed:3}  vendor's {fmean(given):6.1%}{max(given):7.1%}"
            line += f"  calibrated {fmean(own):5.1%}{max(own):6.1%}"
            if arguments.gain:
                saved = [gain(path, plan, fitted, truth) for path, plan in plans[1::2]]
                gains += saved
                line += (
                    f"  planning saves {fmean(saved):5.1%}, {min(saved):.1%} to {max(saved):.1%}"
                )
            print(line, flush=True)
    print(
        f"{len(errors)} predictions: {fmean(errors):.2%} on average and {max(errors):.2%} at worst;"
        f" with the vendor's figures {fmean(before):.0%} and {max(before):.0%}."
    )
    if gains:
        print(f"Plans save {fmean(gains):.1%}, from {min(gains):.1%} to {max(gains):.1%}.")
    return fmean(errors) > MEAN_ERROR or max(errors) > WORST_ERROR


def ends(path, device):
    """The smallest plan, and the one in the middle of the frontier."""
    planner = cascader.Planner(path, device)
    points = planner.frontier
    return [(path, planner.choose(points[n].sram_bytes)) for n in (0, len(points) // 2)]


def cycles(plan, device):
    return time_program(plan.program, device).cycles


def gain(path, plan, fitted, truth):
    """The share of true cycles that a plan for the calibrated board saves, in the same SRAM."""
    planner = cascader.Planner(path, fitted)
    better = planner.choose(max(plan.summary.sram_bytes, planner.frontier[0].sram_bytes))
    return 1 - cycles(better, truth) / cycles(plan, truth)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("check", choices=("faults", "calibration"))
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--board", action="append")
    parser.add_argument("--draws", type=int, default=3, help="of hidden figures, for each board")
    parser.add_argument("--gain", action="store_true", help="also plan for each calibrated board")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        return {"faults": faults, "calibration": calibration}[arguments.check](
            arguments, Path(folder)
        )


if __name__ == "__main__":
    sys.exit(main())
