"""A finished plan, cut so that no call of the driver is longer than a limit."""

from collections import defaultdict
from decimal import ROUND_CEILING, Context

from msgspec.structs import replace

from cascader.commands.firmware_plans import for_generated_c
from cascader.device.memory import Memory
from cascader.errors import InputError, LimitError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.integers import Ints
from cascader.lowering.calls.bounded import TooShort, bounded
from cascader.program.nesting import is_junction
from cascader.program.plan_file import PartEntry, Plan
from cascader.program.timeline import time_program


def with_bounded_calls(plan: Plan, graph: CascaderGraph, most_cycles: int) -> Plan:
    """For generated C. A call's length counts the device's `call_cycles`. May raise LimitError."""
    cut = in_shorter_calls(plan, graph, most_cycles)
    if cut is None:
        raise LimitError(f"Its calls of the driver cannot be cut to {most_cycles:,} cycles.")
    cut = for_generated_c(cut, graph)
    grown = 0 if plan.device.dedicated_sram else cut.summary.arena_bytes - plan.summary.arena_bytes
    grown += (cut.summary.flash_bytes - plan.summary.flash_bytes) * plan.device.constants_in_sram
    total = plan.summary.total_sram_bytes + grown
    return with_parts_retimed(replace(cut, summary=replace(cut.summary, total_sram_bytes=total)))


def in_shorter_calls(plan: Plan, graph: CascaderGraph, most_cycles: int) -> Plan | None:
    """With new steps, buffers and totals, if the limit can be met."""
    if any(map(is_junction, plan.steps)):
        raise InputError(
            "--max-call cannot cut a loop, which is all in one call of the driver. Leave it out, or"
            " run the loop in the application."
        )
    if isinstance(found := bounded(plan.program, graph, plan.device, most_cycles), TooShort):
        return None
    program, timeline, longest = found
    command_bytes = int(timeline.command_bytes.sum())
    summary = replace(
        plan.summary,
        sram_bytes=program.extent_bytes(Memory.SRAM),
        dram_bytes=program.extent_bytes(Memory.DRAM),
        flash_bytes=program.extent_bytes(Memory.FLASH) + command_bytes,
        command_bytes=command_bytes,
        cycles=timeline.cycles,
        cpu_cycles=timeline.cpu_cycles,
        read_bytes=int(timeline.read_bytes.sum()),
        write_bytes=int(timeline.write_bytes.sum()),
        stored_bytes=None,
        longest_call_cycles=longest,
    )
    return replace(plan, summary=summary, buffers=program.buffers, steps=program.steps)


def least_call_seconds(plan: Plan, graph: CascaderGraph) -> float:
    """A limit that has been tried and met, with three digits, and within 5% of the least."""
    device, cycles = plan.device, 1.0
    while True:
        seconds = float(Context(3, ROUND_CEILING).create_decimal(cycles / device.clock_hz))
        found = bounded(plan.program, graph, device, device.cycles_in(seconds))
        if not isinstance(found, TooShort):
            return seconds
        cycles = max(found.needed_cycles, 1.05 * device.cycles_in(seconds))


def with_parts_retimed(plan: Plan) -> Plan:
    """With the figures of its Parts and cascades brought into line with its steps."""
    timeline = time_program(plan.program, plan.device)
    positions = defaultdict(list)
    for position, step in enumerate(plan.steps):
        positions[step.part].append(position)

    def retimed(part: PartEntry) -> PartEntry:
        def total(column: Ints) -> int:
            return int(column[positions[part.id]].sum())

        if part.target != "npu" or not total(timeline.command_bytes):
            return part
        command_bytes, reads = total(timeline.command_bytes), list(part.read_bytes)
        reads[0] = total(timeline.ifm_bytes)
        # What else a cut reads again is weights, or a table: in either case the most-read rest.
        rest = max(range(1, len(reads)), key=reads.__getitem__, default=0)
        reads[rest] += total(timeline.read_bytes) - command_bytes - sum(reads)
        return replace(
            part,
            cycles=total(timeline.charged),
            read_bytes=tuple(reads),
            write_bytes=total(timeline.write_bytes),
            command_bytes=command_bytes,
        )

    parts = {part.id: retimed(part) for part in plan.parts}
    cycles = {number: int(timeline.charged[positions[number]].sum()) for number in parts}
    cascades = (replace(c, cycles=sum(cycles[n] for n in c.parts)) for c in plan.cascades)
    return replace(plan, parts=tuple(parts.values()), cascades=tuple(cascades))
