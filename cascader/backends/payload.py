"""The driver's wrapper around a command stream, in both of its formats."""

import struct
from typing import NamedTuple

from cascader.device.families import Family
from cascader.errors import InputError

_CONFIGURATION, _COMMANDS, _NOTHING = 1, 2, 5  # the driver's actions in the first format
_RELEASE = 0x10  # the parameter that Vela gives the configuration
_LOCAL_ADDRESSING = 2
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


def write_payload(configuration: int, version: int, commands: bytes) -> bytes:
    """In the first format. The idle actions align the commands to 16 bytes."""
    if len(commands) >= _MAX_COMMAND_BYTES:
        raise InputError("the commands exceed the NPU's limit of 16 MiB: allow more SRAM")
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
