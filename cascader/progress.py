"""Lets long loops say how far they are, to whoever listens. By default nobody does."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

_Item = TypeVar("_Item")
Listener = Callable[[str, int, int], None]  # what is counted, how many are done, and of how many

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def report(what: str, done: int, total: int) -> None:
    if listener := _listener.get():
        listener(what, done, total)


def counting(what: str, items: Collection[_Item]) -> Iterator[_Item]:
    for done, item in enumerate(items):
        report(what, done, len(items))
        yield item
