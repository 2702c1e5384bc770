"""The copies that a plan keeps in SRAM: made once, and then never written again."""

import numpy as np

from cascader.checker.arenas import Arenas
from cascader.device.memory import Memory
from cascader.errors import VerificationError
from cascader.program.plan_file import Plan
from cascader.program.steps import COMMANDS_BUFFER, Buffer, Span

_COMMANDS_TAG = -1  # which no tensor and no weight has


class ResidentCopies:
    """Makes the copies, from flash that has been filled already."""

    def __init__(self, plan: Plan, arenas: Arenas) -> None:
        self._plan, self._arenas = plan, arenas
        self._wanted: list[tuple[int, np.ndarray]] = []
        for buffer in plan.buffers:
            if buffer.copy_of is not None:
                self._copy(buffer, buffer.copy_of)

    def first_spoiled(self) -> int | None:
        for start, tags in self._wanted:
            if (wrong := self._arenas.tags[start : start + len(tags)] != tags).any():
                return start + int(wrong.argmax())
        return None

    def _copy(self, buffer: Buffer, source: int) -> None:
        plan, arenas = self._plan, self._arenas
        home = None if source == COMMANDS_BUFFER else plan.buffers[source]
        size = home.size if home else plan.summary.command_bytes
        if fault := self._fault(buffer, home, size):
            raise VerificationError(f"Buffer {buffer.id} is a resident copy, but {fault}.")
        copy = arenas.span(Span(buffer.id, 0, size if home else buffer.size))
        if home:
            original = arenas.span(Span(home.id, 0, size))
            for array in (arenas.data, arenas.tags):
                array[copy.where] = array[original.where]
        else:
            arenas.tags[copy.where] = _COMMANDS_TAG
        self._wanted.append((copy.start, arenas.tags[copy.where].copy()))

    def _fault(self, buffer: Buffer, home: Buffer | None, size: int) -> str | None:
        plan = self._plan
        if not plan.search.resident_weights:
            return "the plan was made without resident weights"
        if home and home.memory is not Memory.FLASH:
            return "not of a constant"
        if buffer.size < size:
            return f"is smaller than the {size:,} bytes that it copies"
        is_kept = buffer.offset + buffer.size <= plan.summary.kept_bytes
        return (
            None if is_kept and buffer.memory is plan.device.arena else "is not in the kept bytes"
        )
