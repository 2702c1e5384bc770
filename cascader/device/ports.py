"""The driver's settings that send each of the NPU's accesses through the port that was timed."""

from typing import NamedTuple

from msgspec.structs import replace

from cascader.device.description import Device, Ports

# A setting of 0 or 1 selects AXI0, and 2 or 3 AXI1; the U85 calls them SRAM and EXT. The two differ
# only in whose limits on outstanding transfers apply. These pairs are the driver's own defaults.
_COMMANDS, _CONSTANTS, _ARENA, _FAST = (1, 2), (1, 3), (0, 2), (1, 3)


class PortSettings(NamedTuple):
    commands: int  # NPU_QCONFIG
    constants: int  # NPU_REGIONCFG_0
    arena: int  # NPU_REGIONCFG_1
    fast_memory: int | None  # NPU_REGIONCFG_2; None if the region is not used

    @property
    def macros(self) -> dict[str, int]:
        """By the names that they have when the driver is compiled."""
        names = ("NPU_QCONFIG", *(f"NPU_REGIONCFG_{region}" for region in range(3)))
        return {name: value for name, value in zip(names, self, strict=True) if value is not None}


def port_settings(device: Device, *, resident_commands: bool = False) -> PortSettings:
    ports = device.ports or Ports(
        constants="axi0" if device.constants_in_sram else "axi1",
        arena="axi1" if device.dedicated_sram else "axi0",
        cache="axi0",
    )
    return PortSettings(
        _COMMANDS[(ports.arena if resident_commands else ports.constants) == "axi1"],
        _CONSTANTS[ports.constants == "axi1"],
        _ARENA[ports.arena == "axi1"],
        _FAST[ports.cache == "axi1"] if device.dedicated_sram else None,
    )


def stand_in_setting(device: Device) -> int:
    """NPU_REGIONCFG_2 for a driver with no fast memory, whose part the arena then plays."""
    return port_settings(device).arena


def without_fast_memory(device: Device) -> Device:
    """For timing a program whose fast memory is really the end of the arena."""
    return replace(device, sram_bus=device.arena_bus)
