"""Calls a function in a child process that has limits on memory and time.

Native code can abort, run for hours or take all memory, and meanwhile Python handles no Ctrl-C.
Where there is no `fork`, the function runs in this process and has no limits.
"""

import faulthandler
import gc
import mmap
import os
import pickle
import selectors
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from cascader.errors import CascaderError

_WALL_PER_CPU_SECOND = 12  # for a child that waits without computing, on a busy machine
_LONGEST_WAIT_SECONDS = 2e6  # the system counts milliseconds in 31 bits


class Allowance(NamedTuple):
    cpu_seconds: float  # for each call
    memory_bytes: int  # on top of what this process holds


class ChildFailed(CascaderError):
    """The message is a predicate: the caller supplies the subject."""


class ChildOverran(ChildFailed):
    """It used up its time."""


class _Channel:
    """One side of two pipes. Importing `multiprocessing` for this is a fiftieth of a short run."""

    def __init__(self, incoming: int, outgoing: int) -> None:
        self._incoming, self._outgoing = os.fdopen(incoming, "rb"), os.fdopen(outgoing, "wb")

    def send(self, value: object) -> None:
        pickle.dump(value, self._outgoing, pickle.HIGHEST_PROTOCOL)
        self._outgoing.flush()

    def is_ready_within(self, seconds: float) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self._incoming, selectors.EVENT_READ)
            return bool(selector.select(min(seconds, _LONGEST_WAIT_SECONDS)))

    def receive(self) -> Any:
        return pickle.load(self._incoming)

    def close(self) -> None:
        self._incoming.close()
        with suppress(OSError):  # what was sent to a process that has died
            self._outgoing.close()


class Child:
    """One process for all calls, so the function keeps its state. Close it after use."""

    def __init__(self, function: Callable[..., Any], allowance: Allowance) -> None:
        self._function, self._allowance = function, allowance
        self._process: tuple[int, _Channel] | None = None
        self._arguments: tuple[object, ...] = ()

    def start(self, *arguments: object) -> None:
        """Begin a call, and return at once."""
        self._arguments = arguments
        if self._process:
            with suppress(OSError):  # it has died, which `result` reports
                self._process[1].send(arguments)
        elif hasattr(os, "fork"):
            calls, answers = os.pipe(), os.pipe()
            ours, theirs = _Channel(answers[0], calls[1]), _Channel(calls[0], answers[1])
            with warnings.catch_warnings(action="ignore"):  # about threads, which it never uses
                if not (pid := os.fork()):
                    ours.close()
                    self._serve(theirs)
            self._process = pid, ours
            theirs.close()

    def result(self) -> Any:
        """What the call returned. Raises its CascaderError, or ChildFailed for any other end."""
        if self._process is None:
            return self._function(*self._arguments)
        pipe, seconds = self._process[1], self._allowance.cpu_seconds
        try:
            if not pipe.is_ready_within(seconds * _WALL_PER_CPU_SECOND):
                self.close()
                raise ChildOverran(f"gave no answer in {seconds * _WALL_PER_CPU_SECOND:.0f} s")
            answer = pipe.receive()
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._reap()
            if status == -signal.SIGPROF:
                raise ChildOverran(f"ran past its limit of {seconds:.0f} s") from None
            cause = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise ChildFailed(f"crashed ({cause})") from None
        if isinstance(answer, CascaderError):
            raise answer
        return answer

    def close(self) -> None:
        if self._process:
            os.kill(self._process[0], signal.SIGKILL)
            self._reap()

    def _reap(self) -> int:
        assert self._process
        pid, pipe = self._process
        status = os.waitpid(pid, 0)[1]
        self._process = None
        pipe.close()
        return os.waitstatus_to_exitcode(status)

    def _serve(self, pipe: _Channel) -> NoReturn:
        try:
            _confine(self._allowance.memory_bytes)
            while True:  # until the parent's end closes
                signal.setitimer(signal.ITIMER_PROF, self._allowance.cpu_seconds)
                pipe.send(self._answer())
                self._arguments = pipe.receive()
        finally:
            os._exit(1)

    def _answer(self) -> object:
        try:
            return self._function(*self._arguments)
        except CascaderError as error:
            return error
        except Exception as error:
            if isinstance(error, MemoryError) or "bad_alloc" in str(error):
                limit = self._allowance.memory_bytes >> 20
                return ChildFailed(f"needs more memory than its limit of {limit:,} MiB")
            cause = str(error).strip().partition("\n")[0][:200].rstrip(".")
            return ChildFailed(f"failed ({type(error).__name__}: {cause})")


def _confine(memory_bytes: int) -> None:
    import resource

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent takes Ctrl-C, and ends the child
    faulthandler.disable()
    gc.freeze()  # a collection would copy every page that holds an object of the parent
    for fatal in (signal.SIGSEGV, signal.SIGPROF):  # TVM and profilers have handlers for these
        signal.signal(fatal, signal.SIG_DFL)
    nowhere = os.open(os.devnull, os.O_WRONLY)
    for screen in (1, 2):
        os.dup2(nowhere, screen)
    limits = {resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limits[resource.RLIMIT_AS] = pages * mmap.PAGESIZE + memory_bytes
    for kind, limit in limits.items():
        current, ceiling = resource.getrlimit(kind)
        if current == resource.RLIM_INFINITY or limit < current:
            resource.setrlimit(kind, (limit, ceiling))
