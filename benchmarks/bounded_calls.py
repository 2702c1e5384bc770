"""Cuts each model into calls of a tenth of its latency, and says what that costs.

    python -m benchmarks.bounded_calls MODELS [NAME...] [--system SYSTEM] [--verify]

The target: the limit holds or is refused, and the NPU's cycles grow by at most 5%. A call must set
every register again and start an idle NPU: "Restart" is the growth for each cut.
"""

import argparse
import sys
from pathlib import Path

import cascader
from benchmarks.common import SYSTEMS, device_of, heading, models_of, row

MOST_COST = 0.05


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--system", choices=SYSTEMS, default="himax-we2")
    parser.add_argument("--verify", action="store_true")
    arguments = parser.parse_args()
    device, is_missed = device_of(arguments.system), False
    heading("Model", "Cycles", "Limit", "Longest call", "Calls", "Cost", "Restart")
    for model in models_of(arguments.models, arguments.names):
        try:
            whole = cascader.plan(model, device).summary
            most = (whole.cycles + whole.cpu_cycles) // 10
            plan = cascader.plan(model, device, max_call_seconds=device.seconds(most))
        except cascader.LimitError as error:
            row(model.stem, str(error).splitlines()[-1])
            continue
        if arguments.verify:
            cascader.verify(model, plan)
        cut = plan.summary
        added, calls = cut.cycles - whole.cycles, cut.driver_calls
        cost = f"{added / whole.cycles:.1%}"
        row(
            model.stem,
            whole.cycles,
            most,
            cut.longest_call_cycles,
            calls,
            cost,
            added // (calls - 1),
        )
        is_missed |= cut.longest_call_cycles > most or added > MOST_COST * whole.cycles
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
