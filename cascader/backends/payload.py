"""The driver's wrapper around a command stream, in both of its formats."""

import struct
from typing import NamedTuple

from cascader.device.families import Family
from cascader.errors import InputError

_CONFIGURATION, _COMMANDS, _NOTHING = 1, 2, 5  # the driver's actions in the first format
_RELEASE = 0x10  # the parameter that Vela gives the configuration
_SHARED_ADDRESSING, _LOCAL_ADDRESSING = 1, 2  # of the whole network, or of one operator
_STREAM_ENTRY = 1
# The second format: its header, the entry's, that of the entry's metadata, and the metadata.
_SECOND = struct.Struct("<4sHHQ III 4sHHI IIIQ4s")
_PRODUCTS = (Family.U55, Family.U65, Family.U85)
_SET_CORES = b"\x23\x01"  # the command with which every stream for a U65 opens
_BANK_BYTES = 1024
_MAX_COMMAND_BYTES = 1 << 24


class Payload(NamedTuple):
    npu: str  # "ethos-u55-256"
    family: Family
    cores: int
    internal_bytes: int  # of one core; lookup tables lie at their end
    commands: bytes
    packed_operands: bool  # the inputs share one region, and the outputs another


class SecondFormat(NamedTuple):
    """What a payload says in COP2, and not in COP1."""

    packed_operands: bool
    fast_bytes: int  # the size of the operand behind region 2, which may be the arena again


def write_payload(
    configuration: int, version: int, commands: bytes, second: SecondFormat | None = None
) -> bytes:
    """In either format, the commands are aligned to 16 bytes."""
    if len(commands) >= _MAX_COMMAND_BYTES:
        raise InputError("the commands exceed the NPU's limit of 16 MiB: allow more SRAM")
    if second:
        size = _SECOND.size + len(commands)
        addressing = _LOCAL_ADDRESSING if second.packed_operands else _SHARED_ADDRESSING
        # Each length is of what follows it within its part.
        header = _SECOND.pack(
            *(b"COP2", 1, 0, size - 16),
            *(_STREAM_ENTRY, size - 24, _SECOND.size - 28),
            *(b"VEUM", 1, 0, 20),
            *(configuration, version, addressing, second.fast_bytes, b"\xff" * 4),
        )
        return header + commands
    high, low = divmod(len(commands) // 4, 1 << 16)
    actions = (_CONFIGURATION | _RELEASE << 16, configuration, version, *[_NOTHING] * 3)
    return struct.pack("<4s6IBBH", b"COP1", *actions, _COMMANDS, high, low) + commands


def read_payload(data: bytes) -> Payload:
    try:
        if data[:4] == b"COP1":
            return _first_format(data)
        if data[:4] == b"COP2":
            return _second_format(data)
    except (struct.error, IndexError):
        raise InputError("its driver payload is truncated or corrupt") from None
    raise InputError("its `ethos-u` operator does not start with a driver payload")


def _first_format(data: bytes) -> Payload:
    position, configuration = 4, None
    while True:
        action, high, low = struct.unpack_from("<BBH", data, position)
        position += 4
        if action == _CONFIGURATION:
            (configuration,) = struct.unpack_from("<I", data, position)
            position += 8
        elif action == _COMMANDS and configuration is not None:
            (commands,) = struct.unpack_from(f"{4 * (high << 16 | low)}s", data, position)
            return _payload(configuration, commands, packed_operands=False)
        elif action != _NOTHING:
            raise InputError(f"its driver payload has the unexpected action {action}")


def _second_format(data: bytes) -> Payload:
    entry_bytes, metadata_bytes = struct.unpack_from("<II", data, 20)
    configuration, _, features = struct.unpack_from("<III", data, 40)
    commands = data[28 + metadata_bytes : 24 + entry_bytes]
    return _payload(configuration, commands, packed_operands=bool(features & _LOCAL_ADDRESSING))


def _payload(configuration: int, commands: bytes, packed_operands: bool) -> Payload:
    family = _PRODUCTS[configuration >> 28]
    if family is Family.U55 and commands.startswith(_SET_CORES):  # Vela 3.0 names no product
        family = Family.U65
    npu = f"ethos-{family}-{1 << (configuration & 15)}"
    cores = 2 if npu == "ethos-u65-512" else 1
    banks = (configuration >> 8 & 255) // cores
    return Payload(npu, family, cores, banks * _BANK_BYTES, commands, packed_operands)
