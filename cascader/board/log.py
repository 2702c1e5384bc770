"""A probe's log, read from whatever a terminal program captured.

Each line is `cascader1 FINGERPRINT SEQUENCE WORDS... *CRC`, where the CRC-32 is that of all before
the space and the star. The words are one of:

    about KEY VALUE    said before the trials and again after them, since a capture may start late
    start TRIAL
    done TRIAL REFUSED WRONG FAST CYCLES ACTIVE AXI0_READS AXI0_WRITES AXI1_READS
    end

Anything around a line is ignored, so nothing depends on time stamps or on how lines end.
"""

import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cascader.errors import InputError
from cascader.files import StrPath, read_bytes

TAG = "cascader1"  # its digit is the format's version
MOST_LOG_BYTES = 64 << 20

_COLOUR = re.compile(r"\x1b\[[0-?]{0,32}[@-~]")
_WORDS = r"about \w{1,32} \S{1,64}|start \d{1,9}|done(?: \d{1,20}){9}|end"
_LINE = re.compile(rf"({TAG} ([0-9a-f]{{8}}) (\d{{1,9}}) ({_WORDS})) \*([0-9a-f]{{8}})", re.ASCII)


class LogReading(NamedTuple):
    """What one trial came to. The counts are the NPU's own, over all of the trial's calls."""

    refused: int  # calls of the driver that failed
    wrong: int  # a bit for each checksum that was not the expected one
    has_fast_memory: int
    cycles: int  # from before each call until after it
    active_cycles: int
    axi0_read_beats: int
    axi0_write_beats: int
    axi1_read_beats: int

    @property
    def is_right(self) -> bool:
        return not (self.refused or self.wrong)


@dataclass
class ProbeRun:
    """One call of `probe_run`, or as much of it as was captured."""

    fingerprint: str
    file: str
    line: int  # its first
    about: dict[str, str] = field(default_factory=dict)
    readings: dict[int, LogReading] = field(default_factory=dict)
    damage: list[str] = field(default_factory=list)  # a sentence for each place
    unfinished: int | None = None  # the trial that its last line started
    has_ended: bool = False
    sequence: int = -1  # of its last line

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    def take(self, sequence: int, verb: str, *words: str) -> None:
        self.sequence, self.unfinished = sequence, int(words[0]) if verb == "start" else None
        if verb == "about":
            self.about[words[0]] = words[1]
        elif verb == "done":
            self.readings[int(words[0])] = LogReading(*map(int, words[1:]))
        self.has_ended = verb == "end"


class Evidence(NamedTuple):
    """All the runs of one probe."""

    runs: Sequence[ProbeRun]

    @property
    def about(self) -> Mapping[str, str]:
        return {key: value for run in self.runs for key, value in run.about.items()}

    @property
    def damage(self) -> list[str]:
        return [sentence for run in self.runs for sentence in run.damage]

    def readings(self, trial: int) -> list[LogReading]:
        return [run.readings[trial] for run in self.runs if trial in run.readings]

    def hung(self, trial: int) -> bool:
        """A run that was only cut short is told from one that hung by another that got further."""
        return any(run.unfinished == trial for run in self.runs) and not self.readings(trial)

    def failed(self, trial: int) -> bool:
        """In any run: a fault that comes and goes is still a fault."""
        return self.hung(trial) or not all(each.is_right for each in self.readings(trial))


def as_word(text: str) -> str:
    """A name as an `about` line can hold it."""
    return re.sub(r"[^\w.+-]", "_", text, flags=re.ASCII)[:64] or "_"


def read_logs(paths: Sequence[StrPath]) -> dict[str, Evidence]:
    """By fingerprint, in the order of their first runs."""
    runs: dict[str, list[ProbeRun]] = {}
    for path in paths:
        # A serial port also gives noise, as the board resets, so no encoding is demanded.
        for run in parse_log(read_bytes(path, MOST_LOG_BYTES).decode("latin-1"), str(path)):
            runs.setdefault(run.fingerprint, []).append(run)
    return {fingerprint: Evidence(own) for fingerprint, own in runs.items()}


def parse_log(text: str, name: str) -> list[ProbeRun]:
    runs: list[ProbeRun] = []
    damaged: list[int] = []  # the lines since the last whole one
    for number, found in _lines(text):
        run = runs[-1] if runs and not runs[-1].has_ended else None
        if found is None:
            damaged.append(number)
            if run:  # whatever it had started, it got further
                run.unfinished = None
            continue
        fingerprint, sequence = found[2], int(found[3])
        # Between runs, a broken line is only where a reset or the capture cut in.
        if not run or run.fingerprint != fingerprint or sequence < run.sequence:
            runs.append(run := ProbeRun(fingerprint, name, number))
        elif sequence > run.sequence + 1:
            run.damage += [f"{name}:{each} is damaged." for each in damaged] or [
                f"A line before {name}:{number} is damaged or missing."
            ]
        run.take(sequence, *found[4].split())
        damaged = []
    if runs and not runs[-1].has_ended:
        runs[-1].damage += [f"{name}:{each} is damaged." for each in damaged]
    if "\0".join(TAG) in text:
        raise InputError(f"{name} is UTF-16 text. Save it as UTF-8.")
    if not runs:
        raise InputError(
            f"{name} has no whole line of a probe's log, which begin with {TAG!r}. Check the baud"
            " rate, and capture from the board's reset on."
        )
    return runs


def _lines(text: str) -> Iterator[tuple[int, re.Match[str] | None]]:
    """The number of the file's line, and what the probe said there, or None if that is damaged."""
    for number, line in enumerate(re.split(r"\r*\n|\r", _COLOUR.sub("", text)), start=1):
        for start in re.finditer(f"{TAG} ", line):
            found = _LINE.match(line, start.start())
            is_whole = found and zlib.crc32(found[1].encode("latin-1")) == int(found[5], 16)
            yield number, found if is_whole else None
