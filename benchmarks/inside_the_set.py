"""Holds compiled files against what Arm's compilers emit, and against a deeper queue of DMAs.

    python -m benchmarks.inside_the_set MODELS [NAME...] [--device NAME]...

It compiles the smallest, a middle and the fastest plan of each model, and judges the steps that
it decodes from the file. No values are computed: `benchmarks/compiled.py` does that. Without names,
it takes the models that MODELS/manifest.json says Vela runs wholly on the NPU.
"""

import argparse
import sys
from pathlib import Path

from msgspec.structs import replace

from benchmarks.common import models_of
from cascader.backends.proven import unproven_in_program
from cascader.checker.arenas import Arenas, Fault
from cascader.checker.hazards import Flight, Pipeline
from cascader.commands.compiling import compile_plan
from cascader.commands.planning import Planner
from cascader.containers.formats import parse_compiled
from cascader.device.config import as_device
from cascader.device.memory import Memory
from cascader.operators.npu import ELEMENT_BYTES
from cascader.options import ReadOptions
from cascader.program.steps import TABLE_BUFFER, TABLE_SLOT_BYTES, CpuStep, DmaStep, Span

DEVICES = ("ethos-u55-64", "ethos-u55-256", "ethos-u65-512")


def accesses(arenas, step):
    if isinstance(step, DmaStep):
        return (arenas.span(step.source),), (arenas.span(step.destination),)
    operation = step.operation
    maps = ((step.ifm, operation.ifm_dtype), (step.ifm2, operation.ifm2_dtype))
    spans = [*step.weights, *step.scales]
    if operation.table_bytes:
        spans.append(Span(TABLE_BUFFER, step.table_slot * TABLE_SLOT_BYTES, operation.table_bytes))
    boxes = [arenas.box(box, ELEMENT_BYTES[dtype]) for box, dtype in maps if box]
    written = arenas.box(step.ofm, ELEMENT_BYTES[operation.ofm_dtype])
    return (*boxes, *map(arenas.span, spans)), (written,)


def first_race(npu, program):
    """With one more DMA in flight than the NPU is said to have."""
    arenas = Arenas(program.buffers, {memory: program.extent_bytes(memory) for memory in Memory})
    deeper = replace(npu, dmas_in_flight=npu.dmas_in_flight + 1)
    pipeline = Pipeline(deeper, arenas, lambda position: f"step {position}")
    for position, step in enumerate(program.steps):
        if isinstance(step, CpuStep):
            pipeline.drain()
            continue
        try:
            pipeline.start(Flight(position, step, *accesses(arenas, step)))
        except Fault as fault:
            return f"step {position} {fault}"
    return None


def faults_of(npu, data):
    program = parse_compiled(data, "the compiled model").program
    race = first_race(npu, program)
    return len(program.steps), [*unproven_in_program(npu, program), *filter(None, [race])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", action="append")
    arguments = parser.parse_args()
    files = steps = failed = 0
    for device in map(as_device, arguments.device or DEVICES):
        for path in models_of(arguments.models, arguments.names):
            planner = Planner(path, device, ReadOptions(exact_only=True))
            points = planner.frontier
            for point in (points[0], points[len(points) // 2], points[-1]):
                plan = planner.choose(point.sram_bytes)
                count, faults = faults_of(device.npu, compile_plan(path, plan, verify=False).data)
                files, steps, failed = files + 1, steps + count, failed + bool(faults)
                figures = f"{point.sram_bytes:>11,} bytes{count:>8,} steps"
                print(
                    f"{device.name:15}{path.stem:26}{figures}  {'; '.join(faults) or 'ok'}",
                    flush=True,
                )
    print(f"{files - failed} of {files} files are inside the set and race-free ({steps:,} steps).")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
