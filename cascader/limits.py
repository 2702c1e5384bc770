"""Limits on SRAM, flash and latency, for gating a build."""

from typing import Annotated, Protocol

from msgspec import Struct

from cascader.device.description import Device
from cascader.errors import LimitError
from cascader.option_forms import SECONDS, SIZE, TIME, Flag


class Usage(Protocol):
    """What a plan or a compiled model takes. A plan's summary is one."""

    @property
    def sram_bytes(self) -> int: ...
    @property
    def flash_bytes(self) -> int: ...
    @property
    def cycles(self) -> int: ...
    @property
    def cpu_cycles(self) -> int: ...
    @property
    def untimed_operators(self) -> tuple[str, ...]: ...


class Limits(Struct, frozen=True, kw_only=True):
    """Where SRAM or flash is None, the device's own size applies, if it has one."""

    sram_bytes: Annotated[
        int | None,
        Flag(
            "All the SRAM that the model may take, such as 256KiB; K, KB and KiB all mean 1024.",
            SIZE,
            ("--sram", "--arena-cache-size"),
            {"sram_bytes": SIZE},
        ),
    ] = None
    reserve_bytes: Annotated[
        int, Flag("Leave at least this much of the arena beside the plan.", SIZE, ("--reserve",))
    ] = 0
    flash_bytes: Annotated[int | None, Flag("For the compiled model.", SIZE, ("--max-flash",))] = (
        None
    )
    latency_seconds: Annotated[
        float | None,
        Flag(
            "Such as 33ms or 500us, CPU time included.",
            TIME,
            ("--max-latency",),
            {"max_latency_seconds": SECONDS},
        ),
    ] = None

    def sram_limit(self, device: Device) -> int | None:
        return device.sram_bytes if self.sram_bytes is None else self.sram_bytes

    def reserved_sram_bytes(self, device: Device) -> int:
        """With dedicated SRAM the arena, and so the reserve, is in DRAM."""
        return 0 if device.dedicated_sram else self.reserve_bytes

    def sram_budget(self, device: Device) -> int | None:
        """The bytes left for a plan."""
        limit = self.sram_limit(device)
        return None if limit is None else max(0, limit - self.reserved_sram_bytes(device))

    def flash_limit(self, device: Device) -> int | None:
        return device.flash_size_bytes if self.flash_bytes is None else self.flash_bytes

    def missed(self, device: Device, usage: Usage) -> list[str]:
        """A sentence for each limit that is not met, or is not known to be."""
        judges = (self.sram_miss, self.flash_miss, self.latency_miss)
        return [miss for judge in judges if (miss := judge(device, usage))]

    def sram_miss(self, device: Device, usage: Usage) -> str | None:
        limit, reserved = self.sram_limit(device), self.reserved_sram_bytes(device)
        if limit is not None and usage.sram_bytes + reserved > limit:
            return (
                f"--sram is missed: it takes {usage.sram_bytes:,} bytes of SRAM"
                + (f" and {reserved:,} are reserved" if reserved else "")
                + f", and the limit is {limit:,}."
            )
        if self.sram_bytes is not None or device.sram_size_bytes is None:
            return None
        # A limit of the user's is on the plan. The chip must hold all that goes with it too.
        arena = 0 if device.dedicated_sram else getattr(usage, "arena_bytes", 0)
        needed = max(usage.sram_bytes + reserved, arena)
        needed += usage.flash_bytes * device.constants_in_sram
        if needed <= device.sram_size_bytes:
            return None
        return (
            f"The SRAM is too small: the arena{' and the constants' * device.constants_in_sram}"
            f" would take {needed:,} bytes, and {_owner(device)} has {device.sram_size_bytes:,}."
        )

    def flash_miss(self, device: Device, usage: Usage) -> str | None:
        limit = self.flash_limit(device)
        if limit is None or usage.flash_bytes <= limit:
            return None
        if self.flash_bytes is None:
            return (
                f"The flash is too small: it takes {usage.flash_bytes:,} bytes, and"
                f" {_owner(device)} has {limit:,}. If yours has more, give --max-flash."
            )
        return (
            f"--max-flash is missed: it takes {usage.flash_bytes:,} bytes of flash,"
            f" and the limit is {limit:,}."
        )

    def latency_miss(self, device: Device, usage: Usage) -> str | None:
        if self.latency_seconds is None:
            return None
        seconds = device.seconds(usage.cycles + usage.cpu_cycles)
        if seconds > self.latency_seconds:
            cpu = f" ({device.seconds(usage.cpu_cycles) * 1e3:g} ms on the CPU)"
            return (
                f"--max-latency is missed: the latency is {seconds * 1e3:g} ms"
                + (cpu if usage.cpu_cycles else "")
                + f", and the limit is {self.latency_seconds * 1e3:g} ms."
            )
        if usage.untimed_operators:
            return (
                f"--max-latency cannot be judged: the time of {', '.join(usage.untimed_operators)}"
                f" on the CPU is not known. The rest takes {seconds * 1e3:g} ms."
            )
        return None

    def check(self, device: Device, usage: Usage) -> None:
        if misses := self.missed(device, usage):
            raise LimitError("\n".join(misses))


def _owner(device: Device) -> str:
    return device.board or device.system_config
