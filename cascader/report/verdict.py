"""The top of a report: whether the model fits, what it takes, and what was assumed."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from msgspec.structs import astuple
from rich.console import Group

from cascader.integers import round_up
from cascader.limits import Limits
from cascader.program.plan_file import Plan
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
_USUAL_RECORD_BYTES = 2048
_RESERVE_STEP_BYTES = 256  # another plan may need a little more beside it


def latency_seconds(plan: Plan) -> float:
    return plan.device.seconds(plan.summary.cycles + plan.summary.cpu_cycles)


class Verdict(NamedTuple):
    tone: Literal["fits", "doubtful", "missed"]
    warnings: list[str]  # which come before all else
    headline: str
    figures: list[tuple[str, str, str, str]]  # what, how much, its unit, and a comment
    faults: list[str]
    remarks: list[str]


def verdict(plan: Plan, limits: Limits, file_bytes: int | None = None) -> Group:
    return render_verdict(verdict_on(plan, limits, file_bytes))


def render_verdict(found: Verdict) -> Group:
    return Group(
        *(prose(line, "bold yellow") for line in found.warnings),
        prose(found.headline, "bold green" if found.tone == "fits" else "bold yellow"),
        indented(table(("", ">", "", "~"), found.figures, gap=1)),
        *(indented(prose(line, "yellow")) for line in found.faults),
        *(indented(prose(line, "dim")) for line in found.remarks),
    )


def verdict_on(plan: Plan, limits: Limits, file_bytes: int | None = None) -> Verdict:
    """`file_bytes` is the size of the compiled file, once there is one."""
    device, summary = plan.device, plan.summary
    flash_bytes = file_bytes or summary.flash_bytes
    limit, used = limits.sram_limit(device), _sram_use(plan, flash_bytes)
    misses = limits.missed(device, summary)  # by a plan that was picked from the frontier by hand
    fits = limit is not None and used.least_bytes <= limit and not misses
    outcome = "misses its limits on" if misses else "fits" if fits else "on"
    shown_bytes = used.all_bytes if device.constants_in_sram else summary.sram_bytes
    at_least = "over " * bool(summary.untimed_operators)
    headline = (
        f"{plan.model.name} {outcome} {device.board or device.name}:"
        f" {size(shown_bytes)}{f' of {size(limit)}' if fits and limit else ''} SRAM,"
        f" {at_least}{duration(latency_seconds(plan))}"
    )
    of_plan = f"{summary.sram_bytes:,}", "bytes", _about_sram(plan, limits)
    of_constants = f"{flash_bytes:,}", "bytes", _about_flash(plan, limits, file_bytes)
    arena = "Arena", f"{summary.arena_bytes:,}", "bytes", _about_arena(plan)
    if device.constants_in_sram:
        total = f"{used.all_bytes:,}", "bytes", "the arena and the constants: no flash is used"
        rows = [("SRAM", *total), arena, ("Plan", *of_plan), ("Constants", *of_constants)]
    else:
        rows = [("SRAM", *of_plan), arena, ("Flash", *of_constants)]
    rows.append(("NPU", f"{summary.cycles:,}", "cycles", _about_npu(plan)))
    if summary.cpu_cycles:
        rows.append(("CPU", f"{summary.cpu_cycles:,}", "cycles", _about_cpu(plan)))
    if limits.latency_seconds:
        taken = share(latency_seconds(plan), limits.latency_seconds)
        allowed = f"{taken} of the {duration(limits.latency_seconds)} allowed"
        rows.append(("Time", f"{latency_seconds(plan) * 1e3:,.3f}", "ms", allowed))
    return Verdict(
        "missed" if misses else "fits" if fits or limit is None else "doubtful",
        [note for note in plan.model.notes if note.startswith(_ABOVE_ALL)],
        headline,
        rows,
        misses or list(_excess(plan, limit, used)),
        list(_whole_memories(plan, limits)),
    )


class _SramUse(NamedTuple):
    all_bytes: int
    least_bytes: int  # less what any model's runtime takes, and inputs and outputs held apart


def _sram_use(plan: Plan, flash_bytes: int) -> _SramUse:
    summary, constants = plan.summary, flash_bytes * plan.device.constants_in_sram
    if plan.device.dedicated_sram:
        return _SramUse(summary.sram_bytes + constants, summary.sram_bytes + constants)
    everything = max(summary.arena_bytes, summary.sram_bytes) + constants
    parts = plan.runtime.arena if plan.runtime else None
    excused = min(parts.record_bytes, _USUAL_RECORD_BYTES) + parts.io_bytes if parts else 0
    return _SramUse(everything, everything - excused)


def _excess(plan: Plan, limit: int | None, used: _SramUse) -> Iterator[str]:
    """The limit binds the plan, as Vela's does. SRAM may have to hold more."""
    if limit is None or used.all_bytes <= limit:
        return
    beside = used.all_bytes - plan.summary.sram_bytes
    remedy = (
        f"To keep it all within, add --reserve {round_up(beside, _RESERVE_STEP_BYTES)}."
        if round_up(beside, _RESERVE_STEP_BYTES) + plan.frontier[0].sram_bytes <= limit
        else f"Even the smallest plan needs about {plan.frontier[0].sram_bytes + beside:,} in all."
    )
    yield (
        f"The plan is within the {limit:,} bytes of SRAM, but with the {beside:,} beside it they"
        f" are exceeded by {used.all_bytes - limit:,}. {remedy}"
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


def _spare(size_bytes: int) -> str:
    return f"{size_bytes:,} to spare" if size_bytes >= 0 else f"{-size_bytes:,} too many"


def _about_sram(plan: Plan, limits: Limits) -> str:
    budget, reserved = limits.sram_budget(plan.device), limits.reserved_sram_bytes(plan.device)
    facts = [] if budget is None else [_spare(budget - plan.summary.sram_bytes)]
    facts += [f"{reserved:,} more reserved"] if reserved else []
    least = plan.frontier[0].sram_bytes
    smallest = "the smallest plan" if least >= plan.summary.sram_bytes else f"smallest {least:,}"
    facts += [f"{smallest} (lower bound {plan.lower_bound.sram_bytes:,})"]
    return "; ".join(facts)


def _about_flash(plan: Plan, limits: Limits, file_bytes: int | None) -> str:
    summary = plan.summary
    facts = f"weights {size(summary.encoded_weight_bytes)}, commands {size(summary.command_bytes)}"
    facts = f"the whole file: {facts}" if file_bytes else facts
    if (limit := limits.flash_limit(plan.device)) is None:
        return facts
    spare = limit - (file_bytes or summary.flash_bytes)
    return f"{_spare(spare)}{'' if file_bytes or spare < 0 else ', less what a file adds'}; {facts}"


def _about_arena(plan: Plan) -> str:
    where = "to allocate" + " in DRAM" * plan.device.dedicated_sram
    if plan.runtime is None:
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
    if plan.is_streamed:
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
        "--exact-only": read.exact_only,
    }
    given = " ".join(flag for flag, is_given in flags.items() if is_given)
    return [f"The search was restricted by {given}."] if given else []


def _fate_of_inputs(plan: Plan) -> str:
    is_safe = plan.search.keep_inputs or plan.search.separate_io_regions
    is_safe |= plan.search.stream_input and len(plan.model.inputs) == 1
    return "" if is_safe else "; inputs may be overwritten (see --keep-inputs)"
