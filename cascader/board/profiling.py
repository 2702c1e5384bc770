"""What the log of a model's probe says: the first cascade that is wrong, and the time of each."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from statistics import fmean
from typing import Literal

from cascader.backends.proven import combinations_by_step
from cascader.board.fitting import FITTED_STEPS, Measurement, rough_fit
from cascader.board.log import Evidence
from cascader.board.opening import SetupFault, Trouble, call_cost, is_refused, opening_problems
from cascader.board.stops import (
    StoppedRun,
    calls_in,
    plan_fingerprint,
    results_of,
    stopped_run,
    trial_of,
)
from cascader.device.memory import Memory
from cascader.errors import InputError
from cascader.program.plan_file import Entry, Plan
from cascader.program.steps import Program
from cascader.program.timeline import time_program

Outcome = Literal[
    "right", "wrong", "refused", "hung", "unknown", "skipped"
]  # the last is the CPU's


class WrittenRange(Entry, frozen=True):
    tensor: str
    memory: Memory
    offset: int
    size: int


class WrongCascade(Entry, frozen=True):
    cascade: int  # its index among the plan's
    outcome: Outcome
    layers: tuple[str, ...]
    addresses: tuple[WrittenRange, ...]  # of its results
    new_constructs: tuple[str, ...]  # the combinations that no earlier cascade has


class PortBytes(Entry, frozen=True):
    """Whole beats, with what is fetched ahead for later cascades. No counter is left for the
    writes of AXI1."""

    axi0_read: int
    axi0_written: int
    axi1_read: int


class CascadeProfile(Entry, frozen=True):
    cascade: int
    parts: tuple[int, ...]
    layers: tuple[str, ...]
    outcome: Outcome
    bound: str | None  # as estimated
    estimated_cycles: int
    measured_cycles: int | None  # its share of the unbroken run
    stopped_cycles: int | None  # as counted, with a stop before it and after it
    estimated_traffic: PortBytes
    measured_traffic: PortBytes | None


class Profile(Entry, frozen=True, kw_only=True):
    format: Literal["cascader-profile"] = "cascader-profile"
    version: int = 1
    model: str
    npu: str
    clock_hz: float
    runs: int
    first_wrong: WrongCascade | None
    problems: tuple[SetupFault, ...]  # of every other kind
    estimated_cycles: int
    measured_cycles: int | None  # of the unbroken run
    stopping_cycles: int | None  # what the stops added to that
    call_cycles: int | None  # what each call of the driver adds
    cascades: tuple[CascadeProfile, ...]

    @property
    def is_right(self) -> bool:
        return not (self.first_wrong or self.problems)


def evidence_for(plan: Plan, logs: Mapping[str, Evidence], name: str) -> Evidence:
    if evidence := logs.get(plan_fingerprint(plan)):
        return evidence
    found = " and ".join(map(describe_probe, logs.values()))
    raise InputError(
        f"The log is from another plan. It has {found}, and {name} is that of {plan.model.name} on"
        f" {plan.device.name} in {plan.summary.sram_bytes:,} bytes ({plan_fingerprint(plan)})."
        " Give the plan that `probe --json` wrote."
    )


def describe_probe(evidence: Evidence) -> str:
    about, run = evidence.about, evidence.runs[0]
    where = f"({run.fingerprint}, from {run.place})"
    if about.get("kind") == "examination":
        return f"the examination of an {about.get('npu', 'NPU')} {where}"
    if not about.keys() >= {"model", "npu", "sram"}:
        return f"a probe {where}"
    size = f"{int(about['sram']):,}" if about["sram"].isdigit() else about["sram"]
    return f"the probe of {about['model']} on {about['npu']} in {size} bytes {where}"


def profile_of(plan: Plan, evidence: Evidence) -> Profile:
    stopped, count = stopped_run(plan), len(plan.cascades)
    programs = [*map(stopped.of_cascade, range(count)), plan.program]
    timelines = [time_program(program, plan.device) for program in programs[:-1]]
    *counted, unbroken = (
        counted_cycles(evidence, trial_of(n), calls_in(each)) for n, each in enumerate(programs)
    )
    measured = _without_stops(plan, programs[:-1], counted, unbroken)
    is_crossed = plan.device.ports is not None and plan.device.ports.cache == "axi1"
    word, cascades = plan.device.npu.port_bytes, []
    for number, (cascade, timeline) in enumerate(zip(plan.cascades, timelines, strict=True)):
        beats = [reading[-3:] for reading in evidence.readings(trial_of(number))]
        traffic = [round(word * fmean(port)) for port in zip(*beats, strict=True)]
        outcome = outcome_of(evidence, trial_of(number))
        estimated = timeline.beats[::-1] if is_crossed else timeline.beats
        cascades.append(
            CascadeProfile(
                cascade=number,
                parts=cascade.parts,
                layers=_layers(plan, number),
                outcome=outcome if calls_in(programs[number]) or outcome != "right" else "skipped",
                bound=_bound(plan, number),
                estimated_cycles=cascade.cycles,
                measured_cycles=_rounded(measured[number]),
                stopped_cycles=_rounded(counted[number]),
                estimated_traffic=PortBytes(*(word * estimated.ravel()[:3]).tolist()),
                measured_traffic=PortBytes(*traffic) if traffic else None,
            )
        )
    wrong = next((each for each in cascades if each.outcome in OUTCOMES), None)
    cost, known = call_cost(evidence), [each for each in counted if each is not None]
    return Profile(
        model=plan.model.name,
        npu=plan.device.name,
        clock_hz=plan.device.clock_hz,
        runs=len(evidence.runs),
        first_wrong=_explained(plan, stopped, wrong) if wrong else None,
        problems=tuple(_problems(plan, evidence, cascades, wrong)),
        estimated_cycles=plan.summary.cycles,
        measured_cycles=_rounded(unbroken),
        stopping_cycles=round(sum(known) - unbroken) if unbroken and len(known) == count else None,
        call_cycles=_rounded(cost and cost.cycles),
        cascades=tuple(cascades),
    )


def counted_cycles(evidence: Evidence, trial: int, calls: int) -> float | None:
    """The NPU's own, over the runs in which it got to the end of the trial."""
    readings = [each for each in evidence.readings(trial) if not each.refused]
    if not (readings and (cost := call_cost(evidence))):
        return None
    return fmean(cost.split(each, calls)[0] for each in readings) if calls else 0


def _without_stops(
    plan: Plan, programs: list[Program], counted: list[float | None], unbroken: float | None
) -> list[float | None]:
    """Each cascade's share of the unbroken run.

    A stop drains the pipeline, and makes a cascade wait for what it fetches for later ones. How
    much of a count that is depends on the board's true figures, so those are first fitted to the
    counts. The timeline with stops and without then gives each share, and the unbroken run the sum.
    """
    timed = (Measurement(own, n, False) for own, n in zip(programs, counted, strict=True) if n)
    by_size = sorted(timed, key=lambda each: len(each.program.steps))
    sizes = accumulate((len(each.program.steps) for each in by_size), initial=0)
    quick = [each for each, before in zip(by_size, sizes, strict=False) if before < FITTED_STEPS]
    device = rough_fit(plan.device, quick) if quick else plan.device
    charged = time_program(plan.program, device).charged.tolist()
    by_part: Counter[int | None] = Counter()
    for step, cycles in zip(plan.steps, charged, strict=True):
        by_part[step.part] += cycles
    shares = [
        count and count * sum(by_part[p] for p in cascade.parts) / time_program(own, device).cycles
        for count, cascade, own in zip(counted, plan.cascades, programs, strict=True)
    ]
    known = [each for each in shares if each is not None]
    scale = unbroken / sum(known) if unbroken and len(known) == len(shares) and sum(known) else 1
    return [each and each * scale for each in shares]


def _rounded(cycles: float | None) -> int | None:
    return None if cycles is None else round(cycles)


def outcome_of(evidence: Evidence, trial: int) -> Outcome:
    if not (readings := evidence.readings(trial)):
        return "hung" if evidence.hung(trial) else "unknown"
    if any(each.refused for each in readings):
        return "refused"
    return "wrong" if any(each.wrong for each in readings) else "right"


def _layers(plan: Plan, cascade: int) -> tuple[str, ...]:
    own = plan.cascades[cascade].parts
    return tuple(dict.fromkeys(part.layer for part in plan.parts if part.id in own))


def _bound(plan: Plan, cascade: int) -> str | None:
    cycles: Counter[str] = Counter()
    for part in plan.parts:
        if part.id in plan.cascades[cascade].parts and part.bound:
            cycles[part.bound] += part.cycles
    return cycles.most_common(1)[0][0] if cycles else None


def _explained(plan: Plan, stopped: StoppedRun, wrong: CascadeProfile) -> WrongCascade:
    positions = stopped.positions[wrong.cascade]
    first_use: dict[str, int] = {}
    for position, combination in sorted(combinations_by_step(plan.device.npu, stopped.program)):
        first_use.setdefault(combination, position)
    results = (plan.buffers[n] for n in sorted(results_of(plan, stopped.program.steps, positions)))
    return WrongCascade(
        wrong.cascade,
        wrong.outcome,
        wrong.layers,
        tuple(
            WrittenRange(plan.tensors[each.tensor].name, each.memory, each.offset, each.size)
            for each in results
            if each.tensor is not None
        ),
        tuple(each for each, position in first_use.items() if position in positions),
    )


def _problems(
    plan: Plan, evidence: Evidence, cascades: list[CascadeProfile], wrong: CascadeProfile | None
) -> Iterator[SetupFault]:
    device = plan.device
    fast_bytes = plan.program.extent_bytes(Memory.SRAM) if device.dedicated_sram else 0
    yield from opening_problems(evidence, device, fast_bytes)
    unbroken = outcome_of(evidence, trial_of(len(cascades)))
    if not wrong and unbroken not in ("right", "unknown"):
        yield SetupFault(
            Trouble.RESULT,
            f"Each cascade is right after a stop, but the unbroken run {OUTCOMES[unbroken]}. Unless"
            " its commands are damaged, a step starts too early after the cascade before it."
            " Report this, with the log and the plan.",
        )
    verdicts = [r.is_right for r in evidence.readings(trial_of(wrong.cascade))] if wrong else []
    if wrong and any(verdicts):
        yield SetupFault(
            Trouble.LOG,
            f"Cascade {wrong.cascade} was right in {sum(verdicts)} of {len(verdicts)} runs. If you"
            " mended something between them, keep only the last.",
        )
    yield from damage_in(evidence)
    before = cascades[: wrong.cascade] if wrong else cascades
    missing = [f"cascade {each.cascade}" for each in before if each.outcome == "unknown"]
    missing += ["the unbroken run"] * (unbroken == "unknown" and not wrong)
    if missing and not is_refused(evidence):
        more = f" and {len(missing) - 1} more" if missing[1:] else ""
        yield SetupFault(
            Trouble.LOG,
            f"The log is incomplete: it has no result for {missing[0]}{more}. Capture it again,"
            " from the board's reset to the line that says 'end'.",
        )


def damage_in(evidence: Evidence) -> Iterator[SetupFault]:
    if damage := evidence.damage:
        more = f" So are {len(damage) - 1:,} more." if damage[1:] else ""
        yield SetupFault(Trouble.LOG, f"{damage[0]}{more} Capture it again, at a lower baud rate.")


OUTCOMES = {
    "wrong": "gives a wrong result",
    "refused": "makes the driver fail",
    "hung": "never returns",
}
