"""Compares each table and each quantised operator with TFLite Micro, across scales.

    python -m benchmarks.exactness [NAME...] [--draws N] [--device NPU]

Neither the NPU's result nor the reference that `verify` uses may differ in any element.
"""

import argparse
import sys

from tests.support.scaled_operators import SCALED, differences


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--device", default="ethos-u55-128")
    arguments = parser.parse_args()
    print(f"{'Operator':26}{'Type':7}{'Compared':>9}  Seeds at which we, and the reference, differ")
    is_missed = False
    for name in arguments.names or SCALED:
        for dtype in ("int8", "int16"):
            found = {
                seed: each
                for seed in range(arguments.draws)
                if (each := differences(name, dtype, seed, device=arguments.device))
            }
            ours, reference = ([s for s, each in found.items() if each[side]] for side in (0, 1))
            print(f"{name:26}{dtype:7}{len(found):>9}  {ours} {reference}", flush=True)
            is_missed |= bool(ours or reference)
    return int(is_missed)


if __name__ == "__main__":
    sys.exit(main())
