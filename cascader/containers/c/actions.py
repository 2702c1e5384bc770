"""What generated C does, as the rows of its tables."""

from enum import Enum, auto
from typing import NamedTuple


class Verb(Enum):
    """`templates/runtime.jinja` says what each does with an action's numbers."""

    INVOKE = auto()
    LOAD = auto()
    FILL = auto()
    SLIDE = auto()
    READ = auto()
    WRITE = auto()
    CLEAN = auto()
    INVALIDATE = auto()
    RESTORE = auto()
    CALL = auto()


class Action(NamedTuple):
    verb: Verb
    offset: int  # in the arena
    source: int
    length: int  # rows for READ and WRITE, and otherwise bytes
