"""What the log of an examination says of a board's set-up, and of each combination."""

from collections.abc import Iterator, Mapping
from typing import Literal

from cascader.backends.proven import proven_set
from cascader.board.examination import Examination, Syllabus, examination
from cascader.board.log import Evidence
from cascader.board.opening import SetupFault, Trouble, opening_problems
from cascader.board.profiling import OUTCOMES, damage_in, outcome_of
from cascader.board.set_up import SET_UP_TRIALS, has_counted_beats, set_up_problems
from cascader.errors import InputError
from cascader.program.plan_file import Entry


class Diagnosis(Entry, frozen=True, kw_only=True):
    format: Literal["cascader-examination"] = "cascader-examination"
    version: int = 1
    npu: str
    runs: int
    problems: tuple[SetupFault, ...]
    ports_checked: bool  # False if the counters of beats did not count
    right_combinations: tuple[str, ...]
    wrong_combinations: tuple[str, ...]
    untried_combinations: tuple[str, ...]

    @property
    def is_right(self) -> bool:
        return not self.problems

    @property
    def set_up(self) -> list[SetupFault]:
        """The problems that make every other result of the log worthless."""
        return [each for each in self.problems if each.kind not in (Trouble.RESULT, Trouble.LOG)]


def is_examination(evidence: Evidence) -> bool:
    return evidence.about.get("kind") == "examination"


def examination_behind(evidence: Evidence) -> Examination:
    made, run = examination(Syllabus.read(evidence.about)), evidence.runs[0]
    if made.fingerprint != run.fingerprint:
        raise InputError(
            f"The examination at {run.place} is from another version of Cascader"
            f" ({evidence.about.get('version')}). Read it with that one, or probe again."
        )
    return made


def diagnose(made: Examination, evidence: Evidence) -> Diagnosis:
    device = made.syllabus.device
    problems = list(opening_problems(evidence, device, made.syllabus.fast_bytes))
    # Without the fast memory that it was made for, every later call is refused.
    if not any(
        each.refused for trial in range(SET_UP_TRIALS.start) for each in evidence.readings(trial)
    ):
        problems += set_up_problems(evidence, device, made.syllabus.ports)
    right: set[str] = set()
    blamed: dict[int, list[str]] = {}
    if not problems:
        right, blamed = _combinations(made, evidence)
        problems += _results(made, evidence, blamed)
        problems += _gaps(made, evidence)
    wrong = {each for suspects in blamed.values() for each in suspects}
    every = {each for specimen in made.specimens.values() for each in specimen.combinations}
    return Diagnosis(
        npu=device.name,
        runs=len(evidence.runs),
        problems=(*problems, *damage_in(evidence)),
        ports_checked=has_counted_beats(evidence),
        right_combinations=tuple(sorted(right - wrong)),
        wrong_combinations=tuple(sorted(wrong)),
        untried_combinations=tuple(sorted({*made.untried, *every} - right - wrong)),
    )


def _combinations(made: Examination, evidence: Evidence) -> tuple[set[str], dict[int, list[str]]]:
    """Those that some program got right, and for each program that failed, those to blame.

    An unproven one takes all the blame. Any other is cleared by a program that is right. If all of
    a program's are, they fail only together, and the one that it was made for is blamed.
    """
    failed = {n: each for n, each in made.specimens.items() if evidence.failed(n)}
    passed = (e for n, e in made.specimens.items() if evidence.readings(n) and n not in failed)
    right = {combination for each in passed for combination in each.combinations}
    proven, blamed = proven_set(made.script.device.npu) or frozenset(), {}
    for trial, (exercise, used, _) in failed.items():
        blamed[trial] = sorted(used - proven or used - right or {exercise.name})
    return right, blamed


def _results(
    made: Examination, evidence: Evidence, blamed: Mapping[int, list[str]]
) -> Iterator[SetupFault]:
    names = {trial: each.exercise.name for each, trials in made.timed for trial in trials}
    for trial in (*filter(evidence.failed, names), *blamed):
        outcome = outcome_of(evidence, trial)
        if trial in blamed:
            cause = f"It alone uses: {'; '.join(blamed[trial])}."
        else:
            cause = f"It times a {names[trial]}."
        is_last = outcome == "hung" and not any(
            max(r.readings, default=0) > trial for r in evidence.runs
        )
        onward = f" To go on, build with -DPROBE_FIRST_TRIAL={trial + 1}, and give both logs."
        yield SetupFault(
            Trouble.RESULT, f"Trial {trial} {OUTCOMES[outcome]}. {cause}{onward * is_last}"
        )


def _gaps(made: Examination, evidence: Evidence) -> Iterator[SetupFault]:
    trials = range(SET_UP_TRIALS.start, made.script.trials)
    if missing := [trial for trial in trials if outcome_of(evidence, trial) == "unknown"]:
        yield SetupFault(
            Trouble.LOG,
            f"The log is incomplete: it has no result for {len(missing):,} of {len(trials):,}"
            f" trials, from trial {missing[0]} on.",
        )
