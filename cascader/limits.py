"""Limits on SRAM, flash and latency, for gating a build. `judgement` applies them."""

from typing import Annotated

from msgspec import Struct

from cascader.device.description import Device
from cascader.option_forms import SECONDS, SIZE, TIME, Flag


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
        """Flash can be added to a board, but no flag adds SRAM to its chip."""
        asked = device.sram_bytes if self.sram_bytes is None else self.sram_bytes
        return min((n for n in (asked, device.sram_size_bytes) if n is not None), default=None)

    def reserved_sram_bytes(self, device: Device) -> int:
        """With dedicated SRAM the arena, and so the reserve, is in DRAM."""
        return 0 if device.dedicated_sram else self.reserve_bytes

    def flash_limit(self, device: Device) -> int | None:
        return device.flash_size_bytes if self.flash_bytes is None else self.flash_bytes
