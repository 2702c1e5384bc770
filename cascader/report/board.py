"""Probes, profiles and calibrations in the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType

from cascader.board.calibration import Calibration
from cascader.board.diagnosis import Diagnosis
from cascader.board.opening import SetupFault
from cascader.board.profiling import OUTCOMES, CascadeProfile, Profile, WrongCascade
from cascader.commands.probing import BuiltProbe, ProbeFiles
from cascader.containers.c_array import c_identifier
from cascader.device.description import Margin
from cascader.names import shorten
from cascader.report.tables import WIDE_COLUMNS, bullets, named_table, prose, section, table
from cascader.report.wording import compact, counted, duration, id_ranges, share, size

PORTS = {"AXI0 read": "axi0_read", "AXI0 wrote": "axi0_written", "AXI1 read": "axi1_read"}
_SLOWEST = 12
_FIGURES = {
    "bytes_per_cycle": "bytes a cycle",
    "read_latency_cycles": "read latency",
    "write_latency_cycles": "write latency",
    "max_reads": "reads outstanding",
    "max_writes": "writes outstanding",
    "call_cycles": "cycles a call",
}


def render_probe(built: BuiltProbe, to: ProbeFiles, then: str) -> Group:
    """`then` is the command that reads its log."""
    if made := built.examination:
        tried = {each for specimen in made.specimens.values() for each in specimen.combinations}
        title = (
            f"An examination of the {made.syllabus.npu}: its set-up, {len(made.timed)} timed"
            f" programs, and {len(made.specimens)} that use {len(tried)} combinations"
        )
    else:
        assert built.plan
        title = (
            f"A probe of {built.plan.model.name}: {counted(len(built.plan.cascades), 'cascade')}"
        )
    prefix = c_identifier(to.stem)
    steps = [
        f"Wrote {', '.join(to.paths)}. It takes {size(built.flash_bytes)} of flash, and an arena of"
        f" {built.arena_bytes:,} bytes ({prefix.upper()}_ARENA_BYTES).",
        f"Call {prefix}_run(npu, arena, print) in your firmware, and save what it prints.",
        f"Then: {then}",
    ]
    return Group(prose(title, "bold"), bullets(steps))


def profile_headline(profile: Profile) -> str:
    if wrong := profile.first_wrong:
        return (
            f"{profile.model}: cascade {wrong.cascade} is the first that {OUTCOMES[wrong.outcome]}"
        )
    if profile.problems:
        return f"{profile.model}: {counted(len(profile.problems), 'problem')}"
    checked = sum(each.outcome == "right" for each in profile.cascades)
    return f"{profile.model} is right on the board, in the NPU's {counted(checked, 'cascade')}"


def timing_sentences(profile: Profile) -> Iterator[str]:
    if measured := profile.measured_cycles:
        yield (
            f"One run takes {measured:,} cycles, or {duration(measured / profile.clock_hz)}:"
            f" {measured / profile.estimated_cycles:.2f} times the estimate of"
            f" {profile.estimated_cycles:,}."
        )
    if profile.stopping_cycles:
        yield (
            f"The probe's stops after each cascade added {profile.stopping_cycles:,}, which are"
            " taken out below."
        )
    if profile.call_cycles:
        yield f"Each call of the driver takes {profile.call_cycles:,} cycles besides."


def wrong_sentences(wrong: WrongCascade) -> list[str]:
    names = shorten([*wrong.layers, *(each.tensor for each in wrong.addresses)])
    ranges = (
        f"'{names[each.tensor]}' at {each.memory} {each.offset:#x} to {each.offset + each.size:#x}"
        for each in wrong.addresses
    )
    return [
        f"Layers: {', '.join(names[layer] for layer in wrong.layers)}.",
        f"It writes {'; '.join(ranges) or 'only rows for the application'}.",
        f"It is the first to use: {'; '.join(wrong.new_constructs)}."
        if wrong.new_constructs
        else "It uses nothing that an earlier cascade has not, so suspect its data or its memory.",
        "`cascader probe` without a model checks the board's set-up, and each construct alone.",
    ]


def by_bound(profile: Profile) -> list[tuple[str, int, int]]:
    """What each limit's cascades were estimated to take, and took, from the slowest."""
    estimated, measured = Counter[str](), Counter[str]()
    for each in profile.cascades:
        if each.measured_cycles:
            estimated[each.bound or "other"] += each.estimated_cycles
            measured[each.bound or "other"] += each.measured_cycles
    return [(bound, estimated[bound], cycles) for bound, cycles in measured.most_common()]


def ratio(measured: int | None, estimated: int) -> str:
    return f"{measured / estimated:.2f}" if measured and estimated else ""


def render_profile(profile: Profile, columns: int, *, verbose: bool) -> Group:
    parts: list[RenderableType] = [prose(profile_headline(profile), _style(profile.is_right))]
    parts += [bullets(sentences)] if (sentences := list(timing_sentences(profile))) else []
    parts += _problems(profile.problems)
    if wrong := profile.first_wrong:
        parts.append(section(f"Cascade {wrong.cascade}", bullets(wrong_sentences(wrong))))
    if bounds := by_bound(profile):
        total = sum(measured for *_, measured in bounds)
        rows = [(b, f"{m:,}", share(m, total), f"{e:,}", ratio(m, e)) for b, e, m in bounds]
        headers = ("Bound", ">Measured", ">Share", ">Estimated", ">Ratio")
        aside = "by what the plan expects to limit each cascade"
        parts.append(section("Where the time goes", table(headers, rows), aside=aside))
        parts.append(_cascades(profile, columns, verbose))
    return Group(*parts)


def _cascades(profile: Profile, columns: int, verbose: bool) -> Group:
    timed = [each for each in profile.cascades if each.measured_cycles]
    slowest = sorted(timed, key=lambda each: -(each.measured_cycles or 0))[:_SLOWEST]
    shown = [each for each in timed if verbose or each in slowest]
    cells = {
        ">Id": [str(each.cascade) for each in shown],
        "Parts": [id_ranges(each.parts) for each in shown],
        "Name": [each.layers[-1] for each in shown],
        ">Measured": [f"{each.measured_cycles:,}" for each in shown],
        ">Estimated": [f"{each.estimated_cycles:,}" for each in shown],
        ">Ratio": [ratio(each.measured_cycles, each.estimated_cycles) for each in shown],
        "Result": [each.outcome * (each.outcome != "right") for each in shown],
    }
    for header, field in PORTS.items():
        if columns >= WIDE_COLUMNS or field == "axi1_read":
            cells[f">{header}"] = [traffic_cell(each, field) for each in shown]
    aside = "bytes are measured/estimated"
    if len(shown) < len(timed):
        aside = f"the {len(shown)} slowest of {len(timed)}, or all with --verbose; {aside}"
    return section("Cascades", named_table(cells, columns), aside=aside)


def traffic_cell(cascade: CascadeProfile, field: str) -> str:
    both = cascade.measured_traffic, cascade.estimated_traffic
    return "/".join(compact(getattr(each, field)) if each else "?" for each in both)


def render_diagnosis(found: Diagnosis) -> Group:
    state = "is right" if found.is_right else f"has {counted(len(found.problems), 'problem')}"
    return Group(
        prose(f"The board with the {found.npu} {state}", _style(found.is_right)),
        *([] if found.set_up else [bullets(_examined(found))]),
        *_problems(found.problems),
    )


def _examined(found: Diagnosis) -> Iterator[str]:
    unchecked = "" if found.ports_checked else " No beats were counted, so the ports are unchecked."
    yield f"The set-up is right.{unchecked}"
    yield (
        f"Of the combinations, {len(found.right_combinations)} are right,"
        f" {len(found.wrong_combinations)} are wrong or suspect, and"
        f" {len(found.untried_combinations)} were not tried."
    )


def render_calibration(calibration: Calibration, path: str | None) -> Group:
    device = calibration.device
    rows = [
        (
            each.memory,
            _FIGURES[each.figure],
            f"{each.given:,.6g}",
            f"{each.fitted:,.6g}",
            each.status,
        )
        for each in calibration.figures
    ]
    errors = [
        ("Before", *_errors(calibration.error_before)),
        ("After", *_errors(calibration.error_after)),
    ]
    held_out = f"on {calibration.error_after.measurements} programs that were not fitted"
    parts: list[RenderableType] = [
        prose(f"Calibrated {device.board or device.system_config} ({device.name})", "bold"),
        *([prose(f"Wrote {path}. Give it to any command as --board.")] if path else []),
        section(
            "Figures",
            table(("Memory", "Figure", ">Given", ">Now", ""), rows),
            aside=f"fitted to {calibration.fitted_measurements} programs",
        ),
        section("Error", table(("", ">Mean", ">Worst"), errors), aside=held_out),
    ]
    for found in calibration.examinations:
        messages = [*_examined(found), *(each.message for each in found.problems)]
        parts.append(section("Examination", bullets(messages)))
    if wrong := device.npu.wrong_combinations:
        parts.append(section("Never used on this board", bullets(wrong)))
    return Group(*parts)


def _errors(margin: Margin) -> tuple[str, str]:
    return f"{margin.mean_error:.1%}", f"{margin.worst_error:.1%}"


def _problems(problems: Sequence[SetupFault]) -> list[RenderableType]:
    return [section("Problems", bullets(each.message for each in problems))] if problems else []


def _style(is_right: bool) -> str:
    return "bold green" if is_right else "bold red"
