"""Generated C as a board would run it: built for this host, with our machine as its NPU.

The program is built with the sanitizers, and talks through a pipe: see `target_c/`.
"""

import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from cascader.checker.bare import run_payload

SOURCES = Path(__file__).parent / "target_c"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wconversion", "-Wshadow", "-Werror"]
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

_RESULT, _INVOKE, _INPUT_ROWS, _OUTPUT_ROWS = range(4)
_INIT, _RUN, _SELF_TEST, _INPUT, _OUTPUT, _PEEK, _POKE, _STEP, _LINE_OPERATIONS = range(9)


def tool(name, *arguments, folder=None):
    """What a compiler or one of its companions prints. Without it, the test is skipped."""
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    command = [name, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert result.returncode == 0, result.stderr
    return result.stdout


def build(folder, *sources, flags=()):
    includes = ["-I", SOURCES, "-I", folder]
    program = folder / "firmware"
    tool("gcc", "-std=c11", *WARNINGS, *SANITIZERS, *includes, *flags, *sources, "-o", program)
    return program


def cache_flags(prefix="NET"):
    """For the compiler, to have a module maintain the cache of `target_c/cache.h`."""
    names = (f"-D{prefix}_CACHE_{verb.upper()}=cache_{verb}" for verb in ("clean", "invalidate"))
    return ["-include", "cache.h", *names]


def macros_of(header):
    """Those whose values are whole numbers, without the prefix."""
    found = re.findall(r"(?m)^#define [A-Z]+_(\w+) \(?(-?\d+)\b", Path(header).read_text())
    return {name: int(value) for name, value in found}


class Board:
    """A running program that has the driver of `target_c/link.h`."""

    def __init__(self, program):
        # Leaks are no concern of code without a heap, and finding them needs rights to trace.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen([program], env={"ASAN_OPTIONS": "detect_leaks=0"}, **pipes)
        self.random = np.random.default_rng(0)
        self.npu = run_payload  # which a test may replace with a faulty one
        self.calls = 0

    def __enter__(self):
        return self

    def __exit__(self, error, *_):
        self._process.communicate()
        assert error or self._process.returncode == 0

    def put(self, *items):
        for item in items:
            self._process.stdin.write(struct.pack("<i", item) if isinstance(item, int) else item)
        self._process.stdin.flush()

    def get(self, size):
        data = self._process.stdout.read(size)
        assert len(data) == size, "the program has stopped"
        return np.frombuffer(data, np.uint8).copy()

    def word(self):
        return int(self.get(4).view("<i4")[0])

    def noise(self, size):
        return self.random.integers(0, 256, size, np.uint8)

    def result(self, callbacks=None):
        """Serves the program until it has one."""
        while (message := self.word()) != _RESULT:
            if message == _INVOKE:
                self._invoke()
            else:
                callbacks[message](self.word(), self.word())
        return self.word()

    def _invoke(self):
        payload = self.get(self.word())
        regions = [self.get(self.word()) for _ in range(self.word())]
        regions[2][:] = self.noise(len(regions[2]))  # another model has used the fast memory
        status = self.npu(payload, regions) or 0
        self.calls += 1
        self.put(*(region.tobytes() for region in regions[1:]), status)


class Target(Board):
    """`folder`/net.c under `target_c/main.c`.

    The arena starts `misalignment` bytes into a line of the cache. With None there is no cache.
    """

    def __init__(self, folder, *, with_fast_memory=True, misalignment=16, flags=None, sources=()):
        if flags is None:
            flags = () if misalignment is None else cache_flags()
        super().__init__(build(folder, folder / "net.c", SOURCES / "main.c", *sources, flags=flags))
        self.macros = macros_of(folder / "net.h")
        self.put(-1 if misalignment is None else misalignment)
        self.put(self.macros["FAST_MEMORY_BYTES"] * with_fast_memory)
        self.arena = self.noise(self.macros["ARENA_BYTES"])
        self.rows = {"INPUT": [], "OUTPUT": []}  # what the callbacks of the last run were given

    def _ask(self, request, argument=0, callbacks=None):
        self.put(request, argument)
        return self.result(callbacks)

    def init(self, offset=0):
        return self._ask(_INIT, offset)

    def self_test(self):
        return self._ask(_SELF_TEST)

    def offset_of(self, side, index):
        return self._ask(_INPUT if side == "INPUT" else _OUTPUT, index)

    @property
    def arena(self):
        self.put(_PEEK, 0)
        data = self.get(self.macros["ARENA_BYTES"])
        self.result()
        return data

    @arena.setter
    def arena(self, data):
        self.write(0, data)

    def write(self, offset, values):
        self.put(_POKE, offset, values.nbytes, values.tobytes())
        self.result()

    @property
    def line_operations(self):
        """So far: the code's own, and those of hooks that sweep what the driver is told of."""
        return self._ask(_LINE_OPERATIONS)

    def step(self, skip=0, callbacks=None):
        """`skip` is added to the position first."""
        return self._ask(_STEP, skip, callbacks)

    def run(self, inputs, callback_status=0, in_steps=False):
        """The status and each output's bytes. All but the kept bytes are spoiled first."""
        macros = self.macros
        self.write(macros["KEPT_BYTES"], self.noise(macros["ARENA_BYTES"] - macros["KEPT_BYTES"]))
        for index, values in enumerate(inputs):
            if (offset := self.offset_of("INPUT", index)) >= 0:
                self.write(offset, values)
        self.rows, pieces = {"INPUT": [], "OUTPUT": []}, []

        def give(first, count):
            self.rows["INPUT"] += range(first, first + count)
            rows = inputs[macros["STREAMED_INPUT"]].reshape(macros["INPUT_ROWS"], -1)
            self.put(rows[first : first + count].tobytes(), callback_status)

        def take(first, count):
            self.rows["OUTPUT"] += range(first, first + count)
            pieces.append(self.get(count * macros["OUTPUT_ROW_BYTES"]).tobytes())
            self.put(callback_status)

        callbacks, calls = {_INPUT_ROWS: give, _OUTPUT_ROWS: take}, self.calls
        status = macros["MORE"] if in_steps else self._ask(_RUN, callbacks=callbacks)
        while in_steps and status == macros["MORE"]:
            status, calls = self.step(callbacks=callbacks), calls + 1
            assert self.calls == calls or callback_status
        arena, outputs = self.arena.tobytes(), []
        for index in range(macros["OUTPUTS"]):
            offset, size = self.offset_of("OUTPUT", index), macros[f"OUTPUT{index}_BYTES"]
            outputs.append(arena[offset : offset + size] if offset >= 0 else b"".join(pieces))
        return status, outputs
