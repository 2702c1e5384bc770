"""Runs compiled models in the real TFLite Micro, with the checker's machine as the NPU.

    python -m benchmarks.runtime MODELS [NAME...] [--device NPU] [--memory-mode MODE] [--fastest]

Each file must allocate within its `arena_bytes`, and give the original's outputs there over three
inferences. For the models that Vela runs wholly on the NPU, that arena must be at most 4 KiB more
than the least that works. LiteRT gives the outputs of an original that TFLite Micro cannot run.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import cascader
from benchmarks.common import benchmark_set
from cascader.commands.compiling import compile_plan
from cascader.frontends.tflite.litert import LiteRt
from cascader.frontends.tflite.model import read_model
from tests.support.micro import Micro, allocates, least_arena_bytes, runs

EXCESS_BYTES = 4096
INFERENCES = 3


def reference_of(path):
    if runs(data := path.read_bytes()):
        return "TFLite Micro", Micro(data).infer
    graph, litert = read_model(path).subgraphs[0], LiteRt(data)

    def infer(inputs):
        values = litert.run(dict(zip(graph.inputs, inputs, strict=True)))
        return [values[index] for index in graph.outputs]

    return "LiteRT", infer


def outputs_of(path, compiled):
    """Whether they are the original's, and a few words on that."""
    name, reference = reference_of(path)
    fast_bytes = compiled.fast_memory_bytes if compiled.plan.device.dedicated_sram else None
    ours, random = Micro(compiled.data, compiled.arena_bytes, fast_bytes), np.random.default_rng(0)
    greatest = 0
    for _ in range(INFERENCES):
        inputs = ours.noise(random)
        for found, wanted in zip(ours.infer(inputs), reference(inputs), strict=True):
            greatest = max(greatest, np.abs(found.astype(float) - wanted).max())
    return not greatest, f"up to {greatest:g} from {name}'s" if greatest else f"as {name}'s"


def check(path, device, arguments, is_benchmark):
    """Prints a line about the model, and yields its misses."""
    goal = "performance" if arguments.fastest else "size"
    options = {"exact_only": True, "separate_io_regions": arguments.separate_io_regions}
    try:
        plan = cascader.plan(path, device, optimise=goal, **options)
        compiled = compile_plan(path, plan, verify=False)
    except cascader.CascaderError as error:
        print(f"{path.stem:28}does not compile: {error}"[:120])
        yield from ["does not compile"] * is_benchmark
        return
    if not allocates(compiled.data):
        print(f"{path.stem:28}TFLite Micro does not take {', '.join(plan.runtime.operators[1:])}")
        yield from ["does not allocate"] * (is_benchmark or allocates(path.read_bytes()))
        return
    arena = compiled.arena_bytes
    excess = arena - least_arena_bytes(compiled.data, 2 * arena)
    is_same, outputs = outputs_of(path, compiled) if excess >= 0 else (True, "")
    figures = f"{plan.runtime.arena.plan_bytes:>11,}{arena:>12,}{excess:>8,}"
    print(f"{path.stem:28}{figures}  {outputs}", flush=True)
    yield from ["its arena is too small"] * (excess < 0)
    yield from ["its arena is too large"] * (is_benchmark and excess > EXCESS_BYTES)
    yield from ["its outputs differ"] * (not is_same)


def main():
    parser = argparse.ArgumentParser(description=__doc__.split("\n")[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device")
    parser.add_argument("--memory-mode")
    parser.add_argument("--fastest", action="store_true", help="instead of the smallest plan")
    parser.add_argument("--separate-io-regions", action="store_true")
    arguments = parser.parse_args()
    device = cascader.EthosuDeviceConfig(arguments.device, memory_mode=arguments.memory_mode).device
    benchmarks = benchmark_set(arguments.models)
    print(f"{device.name}, {device.system_config}, {device.memory_mode}")
    print(f"{'Model':28}{'Plan':>11}{'Arena':>12}{'Excess':>8}  Outputs")
    misses = []
    for name in arguments.names or sorted(path.stem for path in arguments.models.glob("*.tflite")):
        path = arguments.models / f"{name}.tflite"
        found = check(path, device, arguments, path in benchmarks)
        misses += [f"MISSED: {name}: {miss}" for miss in found]
    print(*misses, sep="\n")
    return int(bool(misses))


if __name__ == "__main__":
    sys.exit(main())
