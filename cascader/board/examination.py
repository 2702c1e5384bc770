"""The probe of a board itself: its set-up, its memories' speeds, and every combination."""

from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

from cascader.board.coverage import Coverage, Specimen, unproven_on
from cascader.board.opening import add_opening
from cascader.board.script import ProbeOp, ProbeScript, When, fingerprint
from cascader.board.set_up import add_set_up
from cascader.board.timings import LONG_BYTES, Timed, timed_exercises
from cascader.device.catalogue import load_npu
from cascader.device.description import Bus, Device
from cascader.device.memory import CACHE_LINE_BYTES
from cascader.device.ports import PortSettings, port_settings
from cascader.errors import InputError, LimitError

MOST_FLASH_BYTES = 254 << 10
_MOST_ARENA_BYTES = 94 << 10
_LEAST_ARENA_BYTES = 14 << 10
_LEAST_FLASH_BYTES = 94 << 10
_SPECIMEN_BYTES = 4 << 10  # more flash than any one takes
_ROUNDS = 4  # of the timed programs, against the noise of other users of the buses

# Programs are made for these, so that they are the same whatever a board file says of its speeds.
_SRAM, _EXTERNAL = (
    Bus(
        name=name,
        bytes_per_cycle=8,
        burst_bytes=64,
        read_latency_cycles=32,
        write_latency_cycles=32,
        max_reads=8,
        max_writes=8,
    )
    for name in ("Sram", "Dram")
)


class Syllabus(NamedTuple):
    """All that decides an examination. Its log repeats it, so a reader can make the same one."""

    npu: str
    constants: str  # "sram" or "external"
    arena: str  # likewise
    sram: int  # bytes: all that the board offers, which with an external arena are checked
    flash: int
    unproven: bool
    ports: PortSettings  # which the driver should have

    @staticmethod
    def of(device: Device, sram: int | None, flash: int | None, unproven: bool) -> "Syllabus":
        sram = (device.sram_bytes or 0) if sram is None else sram
        sram = sram or _MOST_ARENA_BYTES + MOST_FLASH_BYTES * device.constants_in_sram
        flash = min(filter(None, (flash, device.flash_size_bytes, MOST_FLASH_BYTES)))
        if device.constants_in_sram:
            flash = min(flash, sram - min(sram // 4, _MOST_ARENA_BYTES))
        constants, arena = (
            "sram" if bus == device.sram_bus else "external"
            for bus in (device.constant_bus, device.arena_bus)
        )
        return Syllabus(device.name, constants, arena, sram, flash, unproven, port_settings(device))

    @staticmethod
    def read(about: Mapping[str, str]) -> "Syllabus":
        try:
            npu, constants, arena, sram, flash, unproven, ports = (
                about[k] for k in Syllabus._fields
            )
            commands, in_flash, in_arena, *fast = map(int, ports)
            settings = PortSettings(commands, in_flash, in_arena, next(iter(fast), None))
            sizes = int(sram), min(int(flash), MOST_FLASH_BYTES)
            return Syllabus(npu, constants, arena, *sizes, unproven == "True", settings)
        except (KeyError, ValueError):
            raise InputError(
                "The log lacks the 'about' lines with which an examination begins and ends."
                " Capture it again, from the board's reset on."
            ) from None

    @property
    def about(self) -> dict[str, str]:
        ports = "".join(map(str, self.ports.macros.values()))
        return {key: str(value) for key, value in self._asdict().items()} | {"ports": ports}

    @property
    def device(self) -> Device:
        buses = {"sram": _SRAM, "external": _EXTERNAL}
        return Device(
            npu=load_npu(self.npu),
            clock_hz=1e9,
            system_config="",
            memory_mode="",
            sram_bus=_SRAM,
            constant_bus=buses.get(self.constants, _EXTERNAL),
            arena_bus=buses.get(self.arena, _SRAM),
        )

    @property
    def fast_bytes(self) -> int:
        return self.sram if self.arena == "external" else 0


class Examination(NamedTuple):
    syllabus: Syllabus
    script: ProbeScript
    timed: tuple[tuple[Timed, tuple[int, ...]], ...]  # each with its trials
    specimens: Mapping[int, Specimen]  # by trial
    untried: tuple[str, ...]  # combinations for which there is no program, or no room

    @property
    def fingerprint(self) -> str:
        script = self.script
        orders = repr([(op.name, *map(int, numbers)) for op, numbers in script.orders]).encode()
        return fingerprint((orders, bytes(script.constants.data), bytes(script.commands.data)))


@lru_cache(maxsize=4)
def examination(syllabus: Syllabus) -> Examination:
    device, room = syllabus.device, _room(syllabus)
    script = ProbeScript(device, room, room if device.dedicated_sram else 0)
    add_opening(script, syllabus.fast_bytes)
    add_set_up(script)
    timed = tuple(_add_timed(script, room))
    coverage, specimens = Coverage(device, room), {}
    wanted = [*coverage.proven, *(unproven_on(device.npu) if syllabus.unproven else ())]
    unproven = coverage.unproven() if syllabus.unproven else ()
    for specimen in chain(unproven, coverage.covering(), coverage.separating()):
        if script.flash_bytes + _SPECIMEN_BYTES > syllabus.flash:
            break
        specimens[script.trials] = specimen
        _add_specimen(script, specimen)
    script.constants.place(bytes(max(LONG_BYTES - len(script.constants.data), 0)))
    tried = {each for specimen in specimens.values() for each in specimen.combinations}
    untried = tuple(each for each in wanted if each not in tried)
    return Examination(syllabus, script, timed, specimens, untried)


def _room(syllabus: Syllabus) -> int:
    """The bytes that a program may use of each memory that it writes."""
    free = syllabus.sram - syllabus.flash * (syllabus.constants == "sram") - CACHE_LINE_BYTES
    if free + CACHE_LINE_BYTES < _LEAST_ARENA_BYTES or syllabus.flash < _LEAST_FLASH_BYTES:
        raise LimitError(
            f"An examination needs at least {_LEAST_ARENA_BYTES:,} bytes of SRAM, and"
            f" {_LEAST_FLASH_BYTES:,} for its constants. Raise --sram or --max-flash."
        )
    return min(free, _MOST_ARENA_BYTES) // CACHE_LINE_BYTES * CACHE_LINE_BYTES


def _add_timed(script: ProbeScript, room: int) -> Iterator[tuple[Timed, tuple[int, ...]]]:
    """Round by round, so that no program finds the caches as it left them."""
    device = script.device
    exercises = list(timed_exercises(device, room))
    payloads = [each.exercise.payload(device, script.constants.place) for each in exercises]
    first = script.trials
    for payload in payloads * _ROUNDS:
        script.start(When.UNLESS_SKIPPED)
        script.call(payload)
        script.add(ProbeOp.DONE)
    for index, each in enumerate(exercises):
        yield each, tuple(range(first + index, script.trials, len(exercises)))


def _add_specimen(script: ProbeScript, specimen: Specimen) -> None:
    device, exercise = script.device, specimen.exercise
    buffers = exercise.program.buffers
    script.start(When.UNLESS_SKIPPED)
    for buffer, stimulus in exercise.inputs.items():
        script.make(buffers[buffer].offset, stimulus)
    script.call(exercise.payload(device, script.constants.place))
    script.expect({device.arena: specimen.expected})
    script.add(ProbeOp.DONE)
