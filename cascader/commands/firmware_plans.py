"""What a plan says of itself when its options need generated C."""

from collections.abc import Iterator

from msgspec.structs import replace

from cascader.backends.calls import split_runs
from cascader.containers.c.firmware import arena_bytes_of, kept_bytes_of
from cascader.device.description import Device
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.rows import RowCopy
from cascader.options import SearchOptions
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep
from cascader.search.residency import obstacle_to_residents


def for_generated_c(plan: Plan, graph: CascaderGraph) -> Plan:
    """With the arena that generated C needs, which has no interpreter's records in it."""
    summary = replace(
        plan.summary,
        arena_bytes=arena_bytes_of(plan.program, plan.device),
        kept_bytes=kept_bytes_of(plan.program, plan.device, graph),
        driver_calls=sum(not isinstance(run, CpuStep) for run in split_runs(plan.program, {})),
    )
    notes = (*_warnings(graph, plan.device, plan.search), *plan.model.notes)
    model = replace(plan.model, notes=tuple(dict.fromkeys(notes)))
    return replace(plan, summary=summary, model=model, runtime=None)


def _warnings(graph: CascaderGraph, device: Device, search: SearchOptions) -> Iterator[str]:
    copies = [part for part in graph.part_order if isinstance(part, RowCopy)]
    if search.resident_weights and (obstacle := obstacle_to_residents(device)):
        yield f"--resident-weights keeps nothing, as {obstacle}."
    for part in copies:
        name = part.output_tensors[0].name
        if device.dedicated_sram:
            yield f"Streaming {name!r} saves no SRAM, as it lies in DRAM. It passes whole."
        elif part.runs_whole:
            yield f"Streaming {name!r} saves no SRAM, as it is not one map of several rows."
