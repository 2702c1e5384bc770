"""The top of a report: whether the model fits, what it takes, and what was assumed."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import astuple, replace
from rich.console import Group

from cascader.judgement import judge, needed_sram_bytes
from cascader.limits import Limits
from cascader.program.nesting import constructs, nested
from cascader.program.plan_file import FrontierPoint, Plan
from cascader.report.premises import describe_device, describe_margin
from cascader.report.tables import indented, prose, table
from cascader.report.wording import counted, duration, share, size

# How the notes begin that come before all else.
_ABOVE_ALL = ("The NPU needs integer quantisation", "--integer-io", "--allow-unproven")
_ARENA_PARTS = (
    "plan",
    "fast memory's tensor",
    "inputs and outputs",
    "CPU kernels",
    "variables",
    "interpreter",
)


def latency_seconds(plan: Plan) -> float:
    return plan.device.seconds(plan.summary.latency_cycles)


def in_all(point: FrontierPoint) -> FrontierPoint:
    """Charts show the SRAM that `--sram` limits."""
    return replace(point, sram_bytes=max(point.sram_bytes, point.total_sram_bytes))


class Verdict(NamedTuple):
    tone: Literal["fits", "missed"]
    warnings: list[str]  # which come before all else
    headline: str
    figures: list[tuple[str, str, str, str]]  # what, how much, its unit, and a comment
    faults: list[str]
    remarks: list[str]


def verdict(plan: Plan, limits: Limits) -> Group:
    return render_verdict(verdict_on(plan, limits))


def render_verdict(found: Verdict) -> Group:
    return Group(
        *(prose(line, "bold yellow") for line in found.warnings),
        prose(found.headline, "bold green" if found.tone == "fits" else "bold yellow"),
        indented(table(("", ">", "", "~"), found.figures, gap=1)),
        *(indented(prose(line, "yellow")) for line in found.faults),
        *(indented(prose(line, "dim")) for line in found.remarks),
    )


def verdict_on(plan: Plan, limits: Limits) -> Verdict:
    """A plan that was picked from the frontier by hand may miss its limits."""
    device, summary, judged = plan.device, plan.summary, judge(plan, limits)
    limit = limits.sram_limit(device) if judged.fits else None
    outcome = "misses its limits on" if judged.misses else "on" if limit is None else "fits"
    at_least = "over " * bool(summary.untimed_operators)
    headline = (
        f"{plan.model.name} {outcome} {device.board or device.name}:"
        f" {size(summary.total_sram_bytes)}{f' of {size(limit)}' if limit else ''} SRAM,"
        f" {at_least}{duration(latency_seconds(plan))}"
    )
    sizes = [
        ("SRAM", summary.total_sram_bytes, _about_sram(plan, limits)),
        ("Arena", summary.arena_bytes, _about_arena(plan)),
        (
            "Constants" if device.constants_in_sram else "Flash",
            summary.stored_bytes or summary.flash_bytes,
            _about_flash(plan, limits),
        ),
    ]
    rows = [(what, f"{count:,}", "bytes", comment) for what, count, comment in sizes]
    rows.append(("NPU", f"{summary.cycles:,}", "cycles", _about_npu(plan)))
    if summary.cpu_cycles:
        rows.append(("CPU", f"{summary.cpu_cycles:,}", "cycles", _about_cpu(plan)))
    if plan.search.max_call_seconds:
        most = duration(plan.search.max_call_seconds)
        allowed = f"the longest of {summary.driver_calls:,}; {most} allowed"
        rows.append(("Call", f"{summary.longest_call_cycles:,}", "cycles", allowed))
    if limits.latency_seconds:
        taken = share(latency_seconds(plan), limits.latency_seconds)
        allowed = f"{taken} of the {duration(limits.latency_seconds)} allowed"
        rows.append(("Time", f"{latency_seconds(plan) * 1e3:,.3f}", "ms", allowed))
    return Verdict(
        "fits" if judged.fits else "missed",
        [note for note in plan.model.notes if note.startswith(_ABOVE_ALL)],
        headline,
        rows,
        judged.sentences,
        [*_whole_memories(plan, limits), *_what_went(plan), *_about_flow(plan)],
    )


def _whole_memories(plan: Plan, limits: Limits) -> Iterator[str]:
    device, flags = plan.device, {}
    if limits.sram_bytes is None and device.sram_bytes == device.sram_size_bytes is not None:
        flags["SRAM"] = "--sram"
    if limits.flash_bytes is None and device.flash_size_bytes is not None:
        flags["flash"] = "--max-flash"
    if flags:
        yield (
            f"The limit is all of the board's {' and '.join(flags)}. The firmware needs its share:"
            f" give {' and '.join(flags.values())}."
        )


def _what_went(plan: Plan) -> Iterator[str]:
    if dropped := plan.model.dropped:
        channels, macs = sum(each.channels for each in dropped), sum(each.macs for each in dropped)
        yield (
            f"Dropped {counted(channels, 'channel')} that cannot matter for any input, with"
            f" {counted(sum(each.weights for each in dropped), 'weight')} and about"
            f" {share(macs, macs + plan.summary.macs)} of the MACs. The outputs are unchanged."
        )


def _about_flow(plan: Plan) -> Iterator[str]:
    if plan.summary.path_cycles is None:
        return
    names = {part.id: part.name for part in plan.parts}
    found = list(constructs(nested(plan.steps)))
    kinds = (
        "one round of each loop" if c.is_loop else "both arms of each condition" for c in found
    )
    yield f"The cycles above count {' and '.join(dict.fromkeys(kinds))}."
    for each in found:
        name, rounds = repr(names.get(each.start.part or 0)), each.end.most_rounds
        if not each.is_loop:
            yield f"The time in all takes the longer arm of condition {name}."
        elif rounds is None:
            yield f"Loop {name} has no known bound, so the time in all counts one round of it."
        else:
            yield f"The time in all counts {counted(rounds, 'round')} of loop {name}, its bound."


def _spare(size_bytes: int) -> str:
    return f"{size_bytes:,} to spare" if size_bytes >= 0 else f"{-size_bytes:,} too many"


def _about_sram(plan: Plan, limits: Limits) -> str:
    device, own = plan.device, plan.summary
    limit, needed = limits.sram_limit(device), needed_sram_bytes(limits, device, own)
    facts = ["the arena and the constants"] * device.constants_in_sram
    facts += [] if limit is None else [_spare(limit - needed)]
    facts += [f"{needed - own.total_sram_bytes:,} more reserved"] * (needed > own.total_sram_bytes)
    if not plan.frontier:
        return "; ".join([*facts, "`cascader plan` shows what other budgets give"])
    least = plan.frontier[0]
    least_bytes = needed_sram_bytes(Limits(), device, least)
    is_least = least.sram_bytes >= own.sram_bytes or least_bytes >= own.total_sram_bytes
    smallest = "the smallest plan" if is_least else f"smallest {least_bytes:,}"
    return "; ".join([*facts, f"{smallest} (lower bound {plan.lower_bound.sram_bytes:,})"])


def _about_flash(plan: Plan, limits: Limits) -> str:
    summary = plan.summary
    facts = f"weights {size(summary.encoded_weight_bytes)}, commands {size(summary.command_bytes)}"
    facts = f"the whole file: {facts}" if summary.stored_bytes else facts
    if (limit := limits.flash_limit(plan.device)) is None:
        return facts
    spare = limit - (summary.stored_bytes or summary.flash_bytes)
    return f"{'about ' * (summary.stored_bytes is None and spare >= 0)}{_spare(spare)}; {facts}"


def _about_arena(plan: Plan) -> str:
    where = "to allocate" + " in DRAM" * plan.device.dedicated_sram
    if plan.runtime is None or plan.search.packs_operands:
        kept = plan.summary.kept_bytes
        apart = f"; inputs and outputs take {io:,} more" if (io := plan.summary.io_bytes) else ""
        return where + f"; the first {kept:,} must survive between runs" * bool(kept) + apart
    parts = zip(_ARENA_PARTS, astuple(plan.runtime.arena), strict=True)
    missing = ", ".join(plan.runtime.uncounted)
    return f"{where}: {', '.join(f'{name} {count:,}' for name, count in parts if count)}" + (
        f"; what {missing} needs is missing" if missing else ""
    )


def _about_npu(plan: Plan) -> str:
    device, summary = plan.device, plan.summary
    if not summary.cycles:
        return "nothing runs on it"
    macs = sum(part.macs for part in plan.parts if part.target == "npu")
    return (
        f"{duration(device.seconds(summary.cycles))}, MACs"
        f" {share(macs, summary.cycles * device.npu.macs_per_cycle)} busy"
        f" (lower bound {plan.lower_bound.cycles:,})"
    )


def _about_cpu(plan: Plan) -> str:
    work = [counted(len(plan.fallbacks), "operator")] if plan.fallbacks else []
    if plan.is_streamed or (plan.most_call_cycles and plan.summary.driver_calls > 1):
        work.append(f"{counted(plan.summary.driver_calls, 'call')} of the driver")
    seconds = plan.device.seconds(plan.summary.cpu_cycles)
    untimed = ", ".join(plan.summary.untimed_operators)
    return f"roughly {duration(seconds)} for {' and '.join(work)}" + (
        f"; the time of {untimed} is not known" if untimed else ""
    )


def assumption_lines(plan: Plan, most_notes: int | None = None) -> list[str]:
    device = plan.device
    ends = "not counted in" if plan.search.separate_io_regions or device.dedicated_sram else "in"
    notes = [note for note in plan.model.notes if not note.startswith(_ABOVE_ALL)]
    hidden = len(notes[most_notes:]) if most_notes else 0
    return [
        describe_device(device),
        f"Inputs and outputs are {ends} SRAM{_fate_of_inputs(plan)}.",
        *_about_generated_c(plan),
        describe_margin(device),
        *_restrictions(plan),
        *device.notes,
        *(plan.runtime.warnings if plan.runtime else ()),
        *notes[:most_notes],
        *([f"{counted(hidden, 'more note')} under --verbose."] if hidden else []),
    ]


def _about_generated_c(plan: Plan) -> Iterator[str]:
    if plan.is_streamed:
        yield (
            "A streamed tensor takes only its ring. Each stop for rows costs a call of the driver,"
            f" taken as {plan.device.call_cycles:,} cycles. Cache maintenance and the callback's"
            " own time are not counted."
        )
    if plan.search.max_call_seconds:
        yield (
            f"The length of a call counts {plan.device.call_cycles:,} cycles for the driver. It is"
            " an estimate like the rest, so leave room for the margin."
        )
    if plan.has_resident_commands:
        yield "The NPU reads its commands from the arena, as fast as anything else there."


def _restrictions(plan: Plan) -> list[str]:
    search, read = plan.search, plan.model.options
    flags = {
        "--no-cascade": not search.cascade,
        f"--buffer-mode {search.buffer_mode}": search.buffer_mode != "auto",
        f"--without {','.join(search.without)}": search.without,
        "--keep-inputs": search.keep_inputs,
        f"--ignore-ops {','.join(read.ignore_ops)}": read.ignore_ops,
    }
    given = " ".join(flag for flag, is_given in flags.items() if is_given)
    return [f"The search was restricted by {given}."] if given else []


def _fate_of_inputs(plan: Plan) -> str:
    is_safe = plan.search.keep_inputs or plan.search.separate_io_regions
    is_safe |= plan.search.stream_input and len(plan.model.inputs) == 1
    return "" if is_safe else "; inputs may be overwritten (see --keep-inputs)"
