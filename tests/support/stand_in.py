"""A board for probes to run on: their own C, built for this host, over a driver with counters.

Its NPU is the checker's machine, and its cycles are our timeline's, on figures that the probe does
not know. So it can show that faults are found and figures recovered, and nothing about silicon.
"""

import ctypes
import os
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from cascader.checker.bare import decoded, run_steps
from cascader.device.description import Device
from cascader.device.memory import Layout, Memory
from cascader.errors import CascaderError
from cascader.program.steps import Buffer, Holding, Program
from cascader.program.timeline import time_program
from tests.support.target import SOURCES, WARNINGS, cache_flags, macros_of, tool

DRIVER = Path(__file__).parent / "board_c"
LINE = 32
_GUARD = 2 * LINE
_START_CYCLES = 150  # for which the NPU is active even in a call that has nothing to do

_Invoke = CFUNCTYPE(c_int, c_void_p, c_int, POINTER(c_uint64), POINTER(c_size_t), POINTER(c_uint64))
_Cache, _Print = CFUNCTYPE(None, c_int, c_size_t, c_size_t), CFUNCTYPE(None, c_char_p)


class Hang(Exception):
    """For a faulty NPU to raise. Nothing more is printed."""


def built(source, family="u55"):
    """`source` is a probe.c."""
    library = source.with_name(f"probe-{os.urandom(4).hex()}.so")  # a name is only loaded once
    options = ["-std=c11", "-shared", "-fPIC", f"-DETHOS{family.upper()}"]
    includes = [
        "-I",
        SOURCES,
        "-I",
        DRIVER,
        *cache_flags("PROBE"),
        "-DPROBE_FIRST_TRIAL=first_trial",
    ]
    tool("gcc", *options, *WARNINGS, *includes, source, DRIVER / "driver.c", "-o", library)
    return ctypes.CDLL(str(library)), macros_of(source.with_suffix(".h"))["ARENA_BYTES"]


def hidden(device, random):
    """The device with each bandwidth and latency, and a call's cost, from 1/4 to 4 times."""

    def scaled(value):
        return value * 4 ** random.uniform(-1, 1)

    buses = {
        bus: replace(
            bus,
            bytes_per_cycle=scaled(bus.bytes_per_cycle),
            read_latency_cycles=round(scaled(bus.read_latency_cycles)),
            write_latency_cycles=round(scaled(bus.write_latency_cycles)),
        )
        for bus in dict.fromkeys((device.sram_bus, device.constant_bus, device.arena_bus))
    }
    names = ("sram_bus", "constant_bus", "arena_bus")
    own = {name: buses[getattr(device, name)] for name in names}
    return replace(device, call_cycles=round(scaled(device.call_cycles)), **own)


class _Cached:
    """Memory behind a write-back cache that never evicts: the CPU sees `seen`, the NPU `memory`."""

    def __init__(self, size, random):
        whole = random.integers(0, 256, -(-size // LINE) * LINE + 3 * _GUARD, np.uint8)
        self.seen = whole[-whole.ctypes.data % LINE :][: len(whole) - _GUARD]
        self.filled, self.memory = self.seen.copy(), self.seen.copy()
        self.start, self.size, self._first = _GUARD + 16, size, self.seen.copy()

    @property
    def address(self):
        return self.seen.ctypes.data + self.start

    def at(self, address, size):
        offset = address - self.seen.ctypes.data
        return slice(offset, offset + size) if 0 <= offset < len(self.seen) else None

    def clean(self, where):
        seen, filled, memory = (
            a[where].reshape(-1, LINE) for a in (self.seen, self.filled, self.memory)
        )
        dirty = (seen != filled).any(axis=1)
        memory[dirty] = filled[dirty] = seen[dirty]

    def invalidate(self, where):
        self.seen[where] = self.filled[where] = self.memory[where]

    def has_kept_inside(self):
        outside = np.r_[: self.start, self.start + self.size : len(self.seen)]
        return all(
            (each[outside] == self._first[outside]).all() for each in (self.seen, self.memory)
        )


@dataclass
class StandIn:
    device: Device  # its true NPU and figures
    noise: float = 0  # the standard deviation of each count, as a share of it
    seed: int = 0
    cleans: bool = True
    invalidates: bool = True
    fast_bytes: int | None = None  # that the driver is given. By default, all the dedicated SRAM.
    moved: dict = field(default_factory=dict)  # the port of a region, or of "commands"
    counts_events: bool = True
    # Faults, and shortcuts: what is fetched for a payload, and what runs its steps on the regions.
    fetch: object = bytes
    npu: object = run_steps

    def log(self, probe, first_trial=0):
        """The text that the probe prints. `status` is then what it returned."""
        library, arena_bytes = probe
        self._random, self._lines, self._is_hung, self._errors = (
            np.random.default_rng(self.seed),
            [],
            False,
            [],
        )
        fast = self.fast_bytes
        fast = (
            (self.device.sram_bytes or 1 << 20) * self.device.dedicated_sram
            if fast is None
            else fast
        )
        self._arena, self._fast = _Cached(arena_bytes, self._random), _Cached(fast, self._random)
        hooks = {"on_invoke": _Invoke(self._invoke), "on_cache": _Cache(self._maintain)}
        for name, hook in hooks.items():
            c_void_p.in_dll(library, name).value = ctypes.cast(hook, c_void_p).value
        c_int.in_dll(library, "first_trial").value = first_trial
        self.status = library.probe_run(None, c_void_p(self._arena.address), _Print(self._print))
        if self._errors:
            raise self._errors[0]
        assert self._arena.has_kept_inside() and self._fast.has_kept_inside()
        assert c_int.in_dll(library, "power_requests").value == 0
        return "".join(f"{line}\n" for line in self._lines)

    @property
    def trial(self):
        """That which is running."""
        return int(self._lines[-1].split()[4])

    def _print(self, line):
        if not self._is_hung:
            self._lines.append(line.decode())

    def _maintain(self, cleans, address, size):
        for each in (self._arena, self._fast):
            if (where := each.at(address, size)) and (self.cleans if cleans else self.invalidates):
                (each.clean if cleans else each.invalidate)(where)

    def _for_npu(self, address, size):
        for each in (self._arena, self._fast):
            if where := each.at(address, size):
                return each.memory[where]
        return np.frombuffer(ctypes.string_at(address, size), np.uint8).copy()

    def _invoke(self, address, size, bases, sizes, counts):
        try:
            return -1 if self._is_hung else self._run(address, size, bases, sizes, counts)
        except CascaderError:  # the NPU stops at a command that it cannot obey
            return -1
        except Hang:
            self._is_hung = True
        except Exception as error:  # which cannot pass through the C
            self._errors.append(error)
        return -1

    def _run(self, address, size, bases, sizes, counts):
        if self._fast.size:
            if sizes[2] > self._fast.size:
                return -1
            bases[2] = self._fast.address
        npu, steps = decoded(self.fetch(self._for_npu(address, size).tobytes()))
        if npu.name != self.device.name or any(at % 16 for at in (address, *bases[:3])):
            return -1
        self.npu(npu, steps, [self._for_npu(bases[n], sizes[n]) for n in range(3)])
        is_resident = bool(self._arena.at(address, size))
        active, beats = _timed(self.device, steps, is_resident, tuple(self.moved.items()))
        events = [active + _START_CYCLES, *beats] if self.counts_events else [0] * 4
        for index, count in enumerate([active + self.device.call_cycles, *events]):
            counts[index] = max(round(count * self._random.normal(1, self.noise)), 0)
        return 0


@lru_cache(maxsize=1024)
def _timed(device, steps, has_resident_commands, moved):
    """The cycles of a call, and the beats that AXI0 reads and writes and AXI1 reads."""
    memories = [Memory.FLASH, device.arena, Memory.SRAM]
    buffers = [Buffer(n, None, m, 0, 0, Holding.WHOLE, Layout.NHWC) for n, m in enumerate(memories)]
    if has_resident_commands:
        buffers.append(replace(buffers[2], id=3, copy_of=-2))
    timeline = time_program(Program(tuple(buffers), steps), device)
    beats = timeline.beats.copy()
    for region, port in moved:
        usual = device.bus(memories[0 if region == "commands" else region]) != device.sram_bus
        sources = (s.source for s in steps if hasattr(s, "source"))
        size = sum(span.length for span in sources if span.buffer == region)
        size += timeline.command_bytes.sum() * (region == "commands")
        beats[[int(usual), port], 0] += np.array([-1, 1]) * (size // device.npu.port_bytes)
    return timeline.cycles, beats.ravel()[:3].tolist()
