"""Shows which models get other plans at one commit than at another.

    python -m benchmarks.plan_diff MODELS BEFORE [AFTER] [--device NAME] [--worse]

Without AFTER, the working tree is compared. For each model it compares the frontier, and every key
of the smallest, a middle and the fastest plan. It exits with 1 if any differs.

With --worse, AFTER gets the bytes of each of BEFORE's points as a budget.
Only a slower plan counts, or none.
"""

import argparse
import hashlib
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parents[1]


def digests(path, device):
    """Uses the released API alone, since it runs against any commit."""
    import msgspec

    import cascader

    try:
        planner = cascader.Planner(path, device)
    except cascader.CascaderError as error:
        return {"refusal": str(error)}
    points = planner.frontier
    chosen = {"smallest": points[0], "middle": points[len(points) // 2], "fastest": points[-1]}
    found = {"ends": f"{points[0].sram_bytes:,} bytes, {points[-1].cycles:,} cycles"}
    for name, point in chosen.items():
        for key, value in msgspec.structs.asdict(planner.choose(point.sram_bytes)).items():
            found[f"{name} {key}"] = hashlib.sha256(msgspec.json.encode(value)).hexdigest()
    return found


def cycles_within(path, device, budgets):
    """Pairs of bytes and cycles: for these budgets, or without any for the frontier's points."""
    import cascader

    try:
        planner = cascader.Planner(path, device)
    except cascader.CascaderError:
        return []
    points = planner.frontier
    if budgets is None:
        return [(each.sram_bytes, each.cycles + each.cpu_cycles) for each in points]
    found = {n: planner.choose(n).summary for n, _ in budgets if n >= points[0].sram_bytes}
    return [(size, each.cycles + each.cpu_cycles) for size, each in found.items()]


def worse(arguments):
    before = survey_at(arguments.before, arguments)["plans"]
    after, count = survey_at(arguments.after, arguments, before)["plans"], 0
    for model, points in before.items():
        ratios = {
            size: dict(after[model]).get(size, math.inf) / max(old, 1) for size, old in points
        }
        if slower := [f"{ratio:.3f} in {n:,} bytes" for n, ratio in ratios.items() if ratio > 1]:
            count += len(slower)
            print(f"{model}: {'; '.join(slower)}")
    print(f"{count} of {sum(map(len, before.values()))} plans are worse.")
    return int(count > 0)


def survey(arguments):
    paths = [p for p in sorted(arguments.models.iterdir()) if p.suffix in (".tflite", ".tosa")]
    if arguments.worse:
        budgets = json.load(sys.stdin)
        plans = {p.stem: cycles_within(p, arguments.device, budgets.get(p.stem)) for p in paths}
    else:
        plans = {path.stem: digests(path, arguments.device) for path in paths}
    print(json.dumps({"plans": plans, "seconds": time.process_time()}))


def survey_at(commit, arguments, budgets=None):
    with tempfile.TemporaryDirectory() as folder:
        if commit:
            archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit])
            subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        command = [sys.executable, __file__, arguments.models, "-", "--device", arguments.device]
        environment = {**os.environ, "PYTHONPATH": folder if commit else str(ROOT)}
        command += ["--worse"] * arguments.worse
        given = json.dumps(budgets or {}).encode()
        return json.loads(subprocess.check_output(command, env=environment, input=given))


def compare(arguments):
    before, after = (survey_at(each, arguments) for each in (arguments.before, arguments.after))
    changed = 0
    for model, old in before["plans"].items():
        new = after["plans"][model]
        if keys := {key.split()[-1] for key in {*old, *new} if old.get(key) != new.get(key)}:
            changed += 1
            print(f"{model}: {old.get('ends')} -> {new.get('ends')}; {', '.join(sorted(keys))}")
    print(
        f"{changed} of {len(before['plans'])} models differ. Planning took"
        f" {before['seconds']:.1f} and then {after['seconds']:.1f} CPU seconds."
    )
    return int(changed > 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("before", help="a commit; - prints this interpreter's digests")
    parser.add_argument("after", nargs="?")
    parser.add_argument("--device", default="ethos-u55-256")
    parser.add_argument("--worse", action="store_true", help="only plans that became slower")
    arguments = parser.parse_args()
    if arguments.worse and arguments.before != "-":
        return worse(arguments)
    return survey(arguments) if arguments.before == "-" else compare(arguments)


if __name__ == "__main__":
    sys.exit(main())
