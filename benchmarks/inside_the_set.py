"""Holds compiled files against what Arm's compilers emit, and against a deeper queue of DMAs.

    python -m benchmarks.inside_the_set MODELS [NAME...] [--device NAME]...

It compiles the smallest, a middle and the fastest plan of each model, and judges the steps that
it decodes from the file. No values are computed: `benchmarks/compiled.py` does that. Without names,
it takes the models that MODELS/manifest.json says Vela runs wholly on the NPU.

Vela's two schedules are held to the same rules between steps, which shows that those are its own.
"""

import argparse
import sys
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from benchmarks.common import SYSTEMS, device_of, models_of
from cascader.backends.proven import unproven_in_program
from cascader.checker.arenas import Arenas, Fault
from cascader.checker.hazards import Flight, Pipeline
from cascader.checker.windows import other_inputs
from cascader.commands.comparing import Objective, compile_with_vela
from cascader.commands.compiling import compile_plan
from cascader.commands.planning import Planner
from cascader.containers.formats import parse_compiled
from cascader.device.config import as_device
from cascader.device.memory import Memory
from cascader.operators.npu import ELEMENT_BYTES
from cascader.options import ReadOptions
from cascader.program.steps import TABLE_BUFFER, TABLE_SLOT_BYTES, CpuStep, DmaStep, NpuStep, Span

DEVICES = ("ethos-u55-64", "ethos-u55-256", "ethos-u65-512", "u85-256")
BETWEEN_STEPS = ("early start", "chain")  # how their combinations begin


def accesses(arenas, step):
    if isinstance(step, DmaStep):
        return (arenas.span(step.source),), (arenas.span(step.destination),)
    maps = [(step.ifm, step.operation.ifm_dtype), *other_inputs(step).values()]
    spans = [*step.weights, *step.scales]
    for operation, slot in step.operations:
        if operation.table_bytes:
            spans.append(Span(TABLE_BUFFER, slot * TABLE_SLOT_BYTES, operation.table_bytes))
    boxes = [arenas.box(box, ELEMENT_BYTES[dtype]) for box, dtype in maps]
    written = arenas.box(step.ofm, ELEMENT_BYTES[step.ofm_dtype])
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


def faults_between_steps(npu, program):
    found = [each for each in unproven_in_program(npu, program) if each.startswith(BETWEEN_STEPS)]
    links = (link for step in program.steps if isinstance(step, NpuStep) for link in step.chain)
    return found + ["ACC_FORMAT changes in a chain"] * any(k.reformats_accumulators for k in links)


def velas_faults(path, device):
    for objective in get_args(Objective):
        data = compile_with_vela(path, device, objective).data
        yield from faults_between_steps(device.npu, parse_compiled(data, "Vela's output").program)


def faults_of(npu, data):
    program = parse_compiled(data, "the compiled model").program
    race = first_race(npu, program)
    found = {*unproven_in_program(npu, program), *faults_between_steps(npu, program)}
    return len(program.steps), [*sorted(found), *filter(None, [race])]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", action="append")
    arguments = parser.parse_args()
    files = steps = failed = strays = 0
    for name in arguments.device or DEVICES:
        device = device_of(name) if name in SYSTEMS else as_device(name)
        for path in models_of(arguments.models, arguments.names):
            for fault in velas_faults(path, device):
                strays += 1
                print(f"{device.name:15}{path.stem:26}Vela's file: {fault}")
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
    print(f"Vela's files break {strays} of the rules between steps.")
    return bool(failed or strays)


if __name__ == "__main__":
    sys.exit(main())
