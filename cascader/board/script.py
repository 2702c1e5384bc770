"""What a probe does, as a list of orders that `templates/probe.c.jinja` obeys.

An offset counts from the start of the arena, and from `fast_offset` on it is in the fast memory.
"""

import zlib
from collections.abc import Iterable, Mapping
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from cascader.board.checksums import Checksum
from cascader.containers.c.self_test import Stimulus
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, CACHE_LINE_BYTES, Memory
from cascader.integers import round_up

_STIMULUS_BYTES = 20
_CODE_BYTES = 3072  # for a Cortex-M55 at -Os, with the lines that say what the probe is


class ProbeOp(Enum):
    """The template says what each does with its numbers."""

    START = auto()
    DONE = auto()
    FILL = auto()
    MAKE = auto()
    LOAD = auto()
    SLIDE = auto()
    CALL = auto()
    CALL_COPY = auto()
    SUM = auto()
    SUM_COMB = auto()
    CHECK_FLASH = auto()
    EXPECT = auto()
    REJECT = auto()


class When(IntEnum):
    """In which runs a trial is made."""

    ALWAYS = 0
    IF_REFUSED = 1  # only if the driver refused the first trial, and then no other kind is
    UNLESS_SKIPPED = 2  # by a user who goes on after a hang


class ProbeOrder(NamedTuple):
    op: ProbeOp
    numbers: tuple[int, ...]


class _Image:
    """An array in flash, in which equal pieces share a place."""

    def __init__(self) -> None:
        self.data = bytearray()
        self._offsets: dict[bytes, int] = {}

    def place(self, piece: bytes) -> int:
        if piece not in self._offsets:
            self._offsets[piece] = len(self.data)
            self.data += piece.ljust(round_up(len(piece), ALIGNMENT), b"\0")
        return self._offsets[piece]


class ProbeScript:
    def __init__(self, device: Device, extent_bytes: int, fast_bytes: int) -> None:
        self.device = device
        self.fast_offset = round_up(extent_bytes, CACHE_LINE_BYTES)
        self.fast_bytes = fast_bytes
        self.constants, self.commands = _Image(), _Image()
        self.stimuli: dict[Stimulus, int] = {}
        self.orders: list[ProbeOrder] = []
        self.trials = 0
        self._words = 0

    @property
    def used_bytes(self) -> int:
        """The arena's end stands in for the fast memory of a driver that has none."""
        return self.fast_offset + round_up(self.fast_bytes, CACHE_LINE_BYTES)

    @property
    def arena_bytes(self) -> int:
        """With room to start at a whole cache line."""
        return self.used_bytes + CACHE_LINE_BYTES - ALIGNMENT

    @property
    def flash_bytes(self) -> int:
        """At most this, once it is built."""
        tables = 4 * self._words + _STIMULUS_BYTES * len(self.stimuli)
        return len(self.constants.data) + len(self.commands.data) + tables + _CODE_BYTES

    @property
    def flash_crc32(self) -> int:
        return zlib.crc32(self.commands.data, zlib.crc32(self.constants.data))

    def offset(self, memory: Memory, offset: int) -> int:
        return offset if memory is self.device.arena else self.fast_offset + offset

    def add(self, op: ProbeOp, *numbers: int) -> None:
        self.orders.append(ProbeOrder(op, numbers))
        self._words += 1 + len(numbers)

    def start(self, when: When = When.ALWAYS) -> None:
        """The next trial. They count from 0."""
        self.add(ProbeOp.START, when)
        self.trials += 1

    def make(
        self, offset: int, stimulus: Stimulus, first: int = 0, count: int | None = None
    ) -> None:
        # Its length is no part of how it is made, so stimuli of any length share a row.
        index = self.stimuli.setdefault(stimulus._replace(shape=()), len(self.stimuli))
        self.add(ProbeOp.MAKE, offset, index, first, stimulus.elements if count is None else count)

    def call(self, payload: bytes, fast_bytes: int | None = None) -> None:
        size = self.fast_bytes if fast_bytes is None else fast_bytes
        self.add(ProbeOp.CALL, self.commands.place(payload), len(payload), size)

    def expect(self, sums: Mapping[Memory, Checksum]) -> None:
        for memory, (combs, crc32) in sums.items():
            for offset, length, *repeats in combs:
                at = self.offset(memory, offset)
                if repeats[0] == repeats[2] == 1:
                    self.add(ProbeOp.SUM, at, length)
                else:
                    self.add(ProbeOp.SUM_COMB, at, length, *repeats)
            self.add(ProbeOp.EXPECT, crc32)


def fingerprint(pieces: Iterable[bytes]) -> str:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
    return f"{crc:08x}"
