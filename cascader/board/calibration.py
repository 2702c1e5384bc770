"""From logs to a board's own figures, their error, and the combinations to avoid on it."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Literal, NamedTuple

import numpy as np
from msgspec.structs import replace

from cascader.board.diagnosis import Diagnosis, diagnose, examination_behind, is_examination
from cascader.board.examination import Syllabus
from cascader.board.fitting import (
    FITTED_STEPS,
    FittedFigures,
    Measurement,
    figures_of,
    fit,
    relative_errors,
)
from cascader.board.log import Evidence, as_word
from cascader.board.opening import Trouble, call_cost
from cascader.board.profiling import OUTCOMES, counted_cycles, describe_probe, profile_of
from cascader.board.stops import calls_in, plan_fingerprint, stopped_run, trial_of
from cascader.device.description import Device, Margin
from cascader.errors import InputError, VerificationError
from cascader.program.plan_file import Entry, Plan

_LEAST_FITTED = 8


class FittedFigure(Entry, frozen=True):
    memory: str  # "driver" for the cost of a call
    figure: str
    given: float
    fitted: float
    status: Literal["fitted", "confirmed", "undetermined"]  # the last two are left as given


class Calibration(Entry, frozen=True, kw_only=True):
    format: Literal["cascader-calibration"] = "cascader-calibration"
    version: int = 1
    device: Device  # as calibrated, with its margin and its wrong combinations
    figures: tuple[FittedFigure, ...]
    fitted_measurements: int
    error_before: Margin  # both on the measurements that were not fitted
    error_after: Margin
    examinations: tuple[Diagnosis, ...]
    warnings: tuple[str, ...]


class _Findings(NamedTuple):
    measurements: list[Measurement]
    call_cycles: list[float]
    examinations: list[Diagnosis]
    warnings: list[str]


def calibrate_device(
    device: Device, logs: Mapping[str, Evidence], plans: Sequence[Plan] = ()
) -> Calibration:
    """`plans` are those of the models' probes among the logs."""
    found, by_fingerprint = _Findings([], [], [], []), {plan_fingerprint(p): p for p in plans}
    known = {key: own for key, own in logs.items() if key in by_fingerprint or is_examination(own)}
    used_files = {run.file for evidence in known.values() for run in evidence.runs}
    for key, evidence in logs.items():
        if key in by_fingerprint:
            _take_model(found, device, by_fingerprint[key], evidence)
        elif key in known:
            _take_examination(found, device, evidence)
        elif used_files.issuperset(run.file for run in evidence.runs):
            found.warnings.append(
                f"No --plan is given for {describe_probe(evidence)}: it is not used."
            )
        else:
            raise InputError(
                f"The log has {describe_probe(evidence)}, which is from another plan than any that"
                " is given. Add --plan, with the file that `probe --json` wrote."
            )
    fitted, held_out = (
        [m for m in found.measurements if m.is_held_out is is_so] for is_so in (False, True)
    )
    if len(fitted) < _LEAST_FITTED or not held_out:
        raise InputError(
            f"The logs have only {len(found.measurements)} timed programs, which is too few to fit."
            " Give the whole log of an examination, which `cascader probe` writes without a model."
        )
    result = fit(device, fitted)
    margin, call_cycles = _margin(result.device, held_out), round(median(found.call_cycles))
    npu = replace(device.npu, wrong_combinations=_wrong(device, found.examinations))
    return Calibration(
        device=replace(result.device, npu=npu, call_cycles=call_cycles, margin=margin),
        figures=(
            *_figures(device, result),
            FittedFigure("driver", "call_cycles", device.call_cycles, call_cycles, "fitted"),
        ),
        fitted_measurements=len(fitted),
        error_before=_margin(device, held_out),
        error_after=margin,
        examinations=tuple(found.examinations),
        warnings=tuple(found.warnings),
    )


def _take_examination(found: _Findings, device: Device, evidence: Evidence) -> None:
    syllabus = Syllabus.read(evidence.about)
    _check_device(evidence, device, syllabus.device)
    made = examination_behind(evidence)
    faults = [diagnose(made, Evidence([run])).set_up for run in evidence.runs]
    if all(faults):
        raise VerificationError(
            "\n".join(
                [
                    "The board is not set up as plans expect. Mend this, and probe again:",
                    *(f"- {problem.message}" for problem in faults[-1]),
                ]
            )
        )
    for run, own in zip(evidence.runs, faults, strict=True):
        found.warnings.extend(f"The run at {run.place} is not used. {p.message}" for p in own[:1])
    evidence = Evidence([run for run, own in zip(evidence.runs, faults, strict=True) if not own])
    found.examinations.append(diagnose(made, evidence))
    if not (cost := call_cost(evidence)):
        return
    found.call_cycles.append(cost.cycles)
    for (exercise, is_held_out), trials in made.timed:
        readings = (each for trial in trials for each in evidence.readings(trial))
        if counts := sorted(cost.split(each, 1) for each in readings if each.is_right):
            # Less the two extremes, in case an interrupt has held one run up.
            own, overhead = np.mean(counts[1:-1] or counts, axis=0).tolist()
            found.measurements.append(Measurement(exercise.program, own, is_held_out, overhead))


def _take_model(found: _Findings, device: Device, plan: Plan, evidence: Evidence) -> None:
    """Every second cascade is fitted, as far as that is quick. The rest try the fit."""
    _check_device(evidence, device, plan.device)
    profile = profile_of(plan, evidence)
    faults = [each.message for each in profile.problems if each.kind is not Trouble.LOG]
    if wrong := profile.first_wrong:
        faults.append(f"Cascade {wrong.cascade} {OUTCOMES[wrong.outcome]}: see `cascader profile`.")
    if faults:
        raise VerificationError(f"There is a fault in {describe_probe(evidence)}. {faults[0]}")
    found.warnings.extend(each.message for each in profile.problems)
    stopped, count, room = stopped_run(plan), len(plan.cascades), FITTED_STEPS
    for number, program in enumerate([*map(stopped.of_cascade, range(count)), plan.program]):
        if cycles := counted_cycles(evidence, trial_of(number), calls_in(program)):
            is_fitted = number % 2 == 0 and number < count and len(program.steps) <= room
            room -= len(program.steps) * is_fitted
            found.measurements.append(Measurement(program, cycles, not is_fitted))
    found.call_cycles.extend(cost.cycles for cost in [call_cost(evidence)] if cost)


def _check_device(evidence: Evidence, device: Device, probed: Device) -> None:
    system = evidence.about.get("system", as_word(device.system_config))
    own, other = ((d.name, d.constants_in_sram, d.dedicated_sram) for d in (device, probed))
    if own != other or system != as_word(device.system_config):
        raise InputError(
            f"The log is from another device. It has {describe_probe(evidence)}, for {system} and"
            f" {evidence.about.get('mode', 'its mode')}, and the flags come to {device.name},"
            f" {device.system_config} and {device.memory_mode}. Give those that `probe` was given."
        )


def _wrong(device: Device, examinations: Sequence[Diagnosis]) -> tuple[str, ...]:
    """What the board file already lists stays, unless it has now been tried and is right."""
    right = {each for found in examinations for each in found.right_combinations}
    wrong = {each for found in examinations for each in found.wrong_combinations}
    return tuple(sorted(wrong | set(device.npu.wrong_combinations) - right))


def _margin(device: Device, measurements: Sequence[Measurement]) -> Margin:
    errors = np.abs(relative_errors(device, measurements)).clip(max=1000)
    mean, worst = (round(float(each), 4) for each in (errors.mean(), errors.max()))
    return Margin(mean_error=mean, worst_error=worst, measurements=len(errors))


def _figures(device: Device, result: FittedFigures) -> Iterator[FittedFigure]:
    for figure in sorted(figures_of(device), key=lambda each: (each.bus != "sram_bus", each.field)):
        before, after = (getattr(each, figure.bus) for each in (device, result.device))
        given, fitted = getattr(before, figure.field), getattr(after, figure.field)
        status: Literal["fitted", "confirmed", "undetermined"] = "fitted"
        if fitted == given:
            status = "undetermined" if figure in result.undetermined else "confirmed"
        yield FittedFigure(before.name, figure.field, given, fitted, status)
