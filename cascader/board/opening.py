"""The trials that every probe begins with, and what it means if one fails."""

from collections.abc import Iterator
from enum import StrEnum, auto
from statistics import median
from typing import NamedTuple

from cascader.backends.emission import generate_payload
from cascader.board.log import Evidence, LogReading
from cascader.board.script import ProbeOp, ProbeScript, When
from cascader.device.catalogue import load_npu, npu_names
from cascader.device.description import Device
from cascader.program.plan_file import Entry

_EMPTY_CALL, _FLASH, _FAST_MEMORY = range(3)
_MORE_EMPTY_CALLS = range(3, 10)
_NPUS = dict(enumerate(npu_names(), start=_MORE_EMPTY_CALLS.stop))
OPENING_TRIALS = _MORE_EMPTY_CALLS.stop + len(_NPUS)


class Trouble(StrEnum):
    IDENTITY = auto()
    COMMANDS = auto()
    FLASH = auto()
    FAST_MEMORY = auto()
    ARENA = auto()
    CONSTANTS = auto()
    CACHE = auto()
    PORTS = auto()
    COUNTERS = auto()
    RESULT = auto()
    LOG = auto()


class SetupFault(Entry, frozen=True):
    kind: Trouble
    message: str  # with the remedy


class CallCost(NamedTuple):
    """Of a call of the driver that has nothing to do."""

    cycles: float
    active_cycles: float

    def split(self, reading: LogReading, calls: int) -> tuple[float, float]:
        """A count of cycles, as the NPU's own work and what its calls add to that.

        The NPU's active cycles are the closer count, unless firmware has taken their counter.
        """
        is_counted = 0 < reading.active_cycles < 1.25 * reading.cycles
        count = reading.active_cycles if is_counted else reading.cycles
        overhead = calls * (self.active_cycles if is_counted else self.cycles)
        return max(count - overhead, 1), overhead


def add_opening(script: ProbeScript, fast_bytes: int) -> None:
    """`fast_bytes` is what the driver's fast memory must hold."""
    nothing = generate_payload((), script.device.npu, {})
    for trial in range(_MORE_EMPTY_CALLS.stop):
        script.start()
        if trial == _FLASH:
            script.add(ProbeOp.CHECK_FLASH)
        else:
            script.call(nothing, fast_bytes if trial == _FAST_MEMORY else 0)
        script.add(ProbeOp.DONE)
    # The driver refuses the commands of every NPU but its own, which so gives its name away.
    for name in _NPUS.values():
        script.start(When.IF_REFUSED)
        script.call(generate_payload((), load_npu(name), {}), 0)
        script.add(ProbeOp.DONE)


def call_cost(evidence: Evidence) -> CallCost | None:
    """None if no call was counted. The first is left out, as it finds every cache cold."""
    readings = [r for trial in _MORE_EMPTY_CALLS for r in evidence.readings(trial) if r.is_right]
    if not any(each.cycles for each in readings):
        return None
    return CallCost(median(r.cycles for r in readings), median(r.active_cycles for r in readings))


def is_refused(evidence: Evidence) -> bool:
    """Whether the NPU would not run even an empty call, so that no other trial was made."""
    return evidence.failed(_EMPTY_CALL)


def opening_problems(evidence: Evidence, device: Device, fast_bytes: int) -> Iterator[SetupFault]:
    if is_refused(evidence):
        yield _refusal(evidence, device)
        return
    if evidence.failed(_FLASH):
        yield SetupFault(
            Trouble.FLASH,
            "The probe's constants or commands are damaged, as the CPU reads them. Flash the"
            " image again, and check that it holds their section.",
        )
    if fast_bytes and evidence.failed(_FAST_MEMORY):
        yield SetupFault(
            Trouble.FAST_MEMORY,
            f"The driver's fast memory is smaller than {fast_bytes:,} bytes. Give ethosu_init()"
            " that much, or pass its true size as --sram.",
        )
    elif fast_bytes and not all(r.has_fast_memory for r in evidence.readings(_FAST_MEMORY)):
        yield SetupFault(
            Trouble.FAST_MEMORY,
            "The driver has no fast memory, so the arena stood in for the dedicated SRAM, slowly."
            f" Give ethosu_init() the address of {fast_bytes:,} bytes of it.",
        )
    if any(map(evidence.readings, _MORE_EMPTY_CALLS)) and call_cost(evidence) is None:
        yield SetupFault(
            Trouble.COUNTERS,
            "The NPU's cycle counter stayed at 0, so nothing was timed. Take any use of the PMU"
            " out of ethosu_inference_begin() and ethosu_inference_end().",
        )


def _refusal(evidence: Evidence, device: Device) -> SetupFault:
    found = (name for n, name in _NPUS.items() if any(r.is_right for r in evidence.readings(n)))
    if name := next((name for name in found if name != device.name), None):
        return SetupFault(
            Trouble.IDENTITY,
            f"The NPU's identity is wrong: the probe is for an {device.name}, and the board has an"
            f" {name}. Make it again with --device {name}, or with that board's name.",
        )
    if evidence.hung(_EMPTY_CALL):
        return SetupFault(
            Trouble.COMMANDS,
            "The first call of the driver, which has nothing to do, never returned. Check that"
            " the NPU's interrupt is enabled and calls ethosu_irq_handler(), and that the NPU can"
            " read where the commands lie.",
        )
    return SetupFault(
        Trouble.COMMANDS,
        "The driver failed an empty call for every NPU that there is. Either the NPU cannot read"
        " where the constants and commands lie: move them with PROBE_COMMANDS_ATTRIBUTE and"
        " PROBE_CONSTANTS_ATTRIBUTE, or mend NPU_QCONFIG. Or ethosu_init() has not succeeded.",
    )
