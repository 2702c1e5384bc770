"""What the report and the page both say."""

from collections.abc import Iterator
from typing import NamedTuple

from cascader.application.document import ApplicationPlan, ScheduledModel, SimpleLayout
from cascader.application.simulation import Player, TimeSlice, response_of, worst_found
from cascader.limits import Limits
from cascader.program.plan_file import Plan
from cascader.report.firmware import about_ports
from cascader.report.premises import describe_device
from cascader.report.wording import duration, size

MODEL_HEADERS = (
    *("Model", ">Rate", ">Deadline", ">At worst", ">Turn", ">Calls", ">Load", ">Kept"),
    *(">Scratch", "~Interrupts"),
)
LAYOUT_HEADERS = ("Layout", ">SRAM", ">NPU load", "~Deadlines")


class WorstCase(NamedTuple):
    """The slowest turn of one model that a simulation shows. Times are seconds from its request."""

    name: str
    deadline: float
    response: float
    start: float
    calls: list[tuple[str, float, float]]  # whose it is, its start and its end


def load(share: float) -> str:
    return f"{share:.2%}" if share < 0.1 else f"{share:.1%}"


def verdict(plan: ApplicationPlan, limits: Limits) -> str:
    device, own = plan.device, plan.summary

    def taken(used: int, limit: int | None) -> str:
        return size(used) + ("" if limit is None else f" of {size(limit)}")

    return (
        f"{plan.name} meets every deadline in {taken(own.sram_bytes, limits.sram_limit(device))} of"
        f" SRAM and {taken(own.flash_bytes, limits.flash_limit(device))} of flash. The NPU is busy"
        f" {load(own.npu_load)} of the time."
    )


def model_rows(plan: ApplicationPlan) -> Iterator[list[str]]:
    for name, each in plan.models.items():
        kept, scratch = (stop - start for start, stop in (each.arena.kept, each.arena.scratch))
        turn = plan.device.seconds(sum(each.call_cycles))
        yield [
            name,
            f"{each.rate_hz:g} Hz",
            *map(duration, (each.deadline_seconds, each.worst_response_seconds, turn)),
            str(len(each.call_cycles)),
            load(each.npu_load),
            size(kept),
            size(scratch),
            ", ".join(each.interrupts),
        ]


def simple_layouts(plan: ApplicationPlan) -> dict[str, SimpleLayout | None]:
    return {"One arena, by turns": plan.one_arena, "An arena each": plan.an_arena_each}


def layout_rows(plan: ApplicationPlan) -> Iterator[list[str]]:
    yield ["This plan", size(plan.summary.sram_bytes), load(plan.summary.npu_load), "met"]
    for title, layout in simple_layouts(plan).items():
        if layout is None:
            yield [title, "", "", "it does not fit"]
        else:
            outcome = f"missed by {', '.join(layout.late)}" if layout.late else "met"
            yield [title, size(layout.sram_bytes), load(layout.npu_load), outcome]


def tightest(plan: ApplicationPlan) -> str:
    def urgency(each: ScheduledModel[Plan]) -> float:
        return each.worst_response_seconds / each.deadline_seconds

    return max(plan.models, key=lambda name: urgency(plan.models[name]))


def worst_case(plan: ApplicationPlan, name: str) -> WorstCase:
    names, device = list(plan.models), plan.device
    players = [
        Player(
            max(int(device.clock_hz / each.rate_hz), 1),
            each.call_cycles,
            {*map(names.index, each.interrupts)},
        )
        for each in plan.models.values()
    ]
    run = worst_found(players, names.index(name))
    asked = run[-1].requested if run else 0

    def timed(call: TimeSlice) -> tuple[str, float, float]:
        return (
            names[call.model],
            device.seconds(call.start - asked),
            device.seconds(call.end - asked),
        )

    calls = [timed(call) for call in run if call.end > asked]
    deadline, response = plan.models[name].deadline_seconds, device.seconds(response_of(run))
    return WorstCase(name, deadline, response, calls[0][1] if calls else 0, calls)


def premises(plan: ApplicationPlan) -> list[str]:
    return [
        describe_device(plan.device),
        f"Times are estimates. Turns and responses have {plan.summary.margin:.0%} added, the cycle"
        f" model's worst known error, and {plan.device.call_cycles:,} cycles for each call of the"
        " driver. Your own work in a turn, such as copying inputs, comes on top: take it off the"
        " deadlines.",
    ]


def checklist(plan: ApplicationPlan, prefix: str) -> list[str]:
    """For the author of the firmware. `prefix` is that of generated C."""
    own, order = plan.summary, ", ".join(plan.models)
    if plan.container == "c":
        facts = [
            f"Give {prefix}_init() and every model the same arena of {own.arena_bytes:,} bytes,"
            " aligned to 16.",
            f"Before each step, give the NPU to the first of {order} that is waiting and may run. A"
            " model may take its turn between another's steps only if it interrupts that one.",
            about_ports(next(iter(plan.models.values())).plan),
        ]
    else:
        needs = (each.plan.runtime for each in plan.models.values())
        operators = dict.fromkeys(op for each in needs if each for op in each.operators)
        facts = [
            f"Make one MicroAllocator on an arena of {own.arena_bytes:,} bytes, aligned to 16, and"
            " give it to every model's interpreter.",
            f"Register {', '.join(operators)}.",
            "Write a model's inputs, invoke it and read its outputs before another's turn. Of those"
            f" that are waiting, take the first of {order}.",
            about_ports(next(iter(plan.models.values())).plan),
        ]
    if own.fast_memory_bytes:
        facts.append(f"Give ethosu_init() {own.fast_memory_bytes:,} bytes of fast memory.")
    return facts
