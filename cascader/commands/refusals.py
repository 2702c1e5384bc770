"""What to say when no plan meets the limits."""

from collections.abc import Sequence

from msgspec.structs import replace

from cascader.commands.planning import Planner
from cascader.judgement import describe_sram, judge, needed_sram_bytes
from cascader.limits import Limits
from cascader.names import shorten
from cascader.program.plan_file import Plan

_NAMED_AT_PEAK, _NAME_COLUMNS = 6, 70


def too_little_sram(smallest: Plan, limits: Limits) -> str:
    device, summary = smallest.device, smallest.summary
    limit, least = limits.sram_limit(device), needed_sram_bytes(limits, device, summary)
    is_possible = least <= (device.sram_size_bytes or least)
    whose = f" that {device.board or device.system_config} has"
    headline = (
        f"No plan fits in {limit:,} bytes of SRAM{whose * (limit == device.sram_size_bytes)}."
        f" The least that works is {least:,} bytes{describe_sram(limits, device, summary)}"
        f"{f': --sram {least}' * is_possible}."
    )
    return "\n".join([headline, "At its peak the plan holds:", *_at_the_peak(smallest)])


def explain_refusal(planner: Planner, limits: Limits, refused: Sequence[Plan]) -> str:
    """Some plan fits the SRAM, and each of `refused` misses a limit."""
    device, flash_limit = planner.device, limits.flash_limit(planner.device)

    def distance(plan: Plan) -> tuple[int, ...]:
        causes, own = judge(plan, limits).causes, plan.summary
        stored = (own.stored_bytes or own.flash_bytes) * ("flash" in causes)
        return len(causes), own.total_sram_bytes * ("sram" in causes), stored, own.cycles

    nearest = min(refused, key=distance)
    used_bytes = nearest.summary.total_sram_bytes
    lines = [
        f"No plan meets the limits. The nearest uses {used_bytes:,} bytes of SRAM.",
        *judge(nearest, limits).sentences,
    ]
    if all("call" in judge(plan, limits).causes for plan in refused):
        from cascader.commands.bounded_calls import least_call_seconds

        by_size = sorted(refused, key=lambda plan: plan.summary.sram_bytes)
        ends = by_size[:: max(len(by_size) - 1, 1)]
        least = min(least_call_seconds(plan, planner.graph_of(plan)) for plan in ends)
        lines.append(f"The least that can be met is --max-call {least * 1e6:.10g}us.")
    limit = limits.sram_limit(device)
    for point in planner.paying_points:
        enough = needed_sram_bytes(limits, device, point)
        if limit is not None and enough > limit:
            plan = planner.for_flash_limit(planner.plan_at(point), flash_limit)
            if judge(plan, replace(limits, sram_bytes=enough)).fits:
                return "\n".join([*lines, f"With --sram {enough} every other limit is met."])
    return "\n".join(lines)


def _at_the_peak(smallest: Plan) -> list[str]:
    peak = max(smallest.cascades, key=lambda cascade: cascade.sram_bytes, default=None)
    buffers = [smallest.buffers[number] for number in peak.buffers] if peak else []
    buffers.sort(key=lambda buffer: -buffer.size)
    named = [
        (buffer, smallest.tensors[buffer.tensor].name)
        for buffer in buffers[:_NAMED_AT_PEAK]
        if buffer.tensor is not None
    ]
    short = shorten((name for _, name in named), _NAME_COLUMNS)
    lines = [f"  {each.size:>11,} bytes  '{short[name]}' ({each.mode})" for each, name in named]
    if rest := buffers[_NAMED_AT_PEAK:]:
        lines.append(f"  {sum(buffer.size for buffer in rest):>11,} bytes  in {len(rest)} more")
    if peak and peak.overlap_bytes:
        lines.append(f"  {-peak.overlap_bytes:>11,} bytes  written over dead rows")
    return lines
