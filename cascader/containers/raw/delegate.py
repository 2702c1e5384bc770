"""The bytes that ExecuTorch's Ethos-U back end loads: named blocks, each padded to 16 bytes."""

import struct
from collections.abc import Sequence

from cascader.backends.payload import read_payload
from cascader.backends.regions import ARENA_REGION
from cascader.containers.raw.call import RANK, RawCall, RawTensor
from cascader.device.memory import ALIGNMENT
from cascader.errors import InputError
from cascader.integers import round_up

FIRST_BLOCK, _LAST_BLOCK = b"vela_bin_stream", b"vela_end_stream"

# The name, the length, and from ExecuTorch 1.6 a flag for data that is stored elsewhere.
_HEADER = struct.Struct("<16sI?11x")
_COUNT = struct.Struct("<I")
_TENSOR = struct.Struct(f"<{RANK + 3}i")

# At most this much lies around the commands and constants, and this much more for each operand.
FRAME_BYTES, END_BYTES = 7 * _HEADER.size + 5 * ALIGNMENT + 2 * _COUNT.size, _TENSOR.size


def pack(call: RawCall) -> bytes:
    """The runtime copies inputs and outputs to and from the arena, and keeps nothing in it.

    One that drives the NPU directly from Linux packs them into two regions of their own instead.
    """
    is_apart = any(tensor.region != ARENA_REGION for tensor in (*call.inputs, *call.outputs))
    if call.variables or (is_apart and not read_payload(call.payload).packed_operands):
        raise InputError(
            "An ExecuTorch delegate has no variables, and separate I/O regions only in COP2."
        )
    blocks = {
        FIRST_BLOCK: b"",
        b"cmd_data": call.payload,
        b"weight_data": call.constants,
        b"scratch_size": _COUNT.pack(call.arena_bytes),
        b"inputs": _listed(call.inputs),
        b"outputs": _listed(call.outputs),
        _LAST_BLOCK: b"",
    }
    return b"".join(
        _HEADER.pack(name, len(data), False) + data + bytes(-len(data) % ALIGNMENT)
        for name, data in blocks.items()
    )


def _listed(tensors: Sequence[RawTensor]) -> bytes:
    rows = (_TENSOR.pack(*t.shape, t.element_bytes, t.offset, t.region) for t in tensors)
    return _COUNT.pack(len(tensors)) + b"".join(rows)


def unpack(data: bytes) -> RawCall:
    blocks: dict[bytes, bytes] = {}
    position = 0
    while _LAST_BLOCK not in blocks:
        name, length, is_elsewhere = _HEADER.unpack_from(data, position)
        if is_elsewhere:
            raise InputError("it keeps a delegate's data in another file, which cannot be read")
        position += _HEADER.size
        blocks[name.rstrip(b"\0")] = data[position : position + length]
        position += round_up(length, ALIGNMENT)
    (arena_bytes,) = _COUNT.unpack(blocks[b"scratch_size"])
    ends = (_tensors(blocks[name]) for name in (b"inputs", b"outputs"))
    return RawCall(blocks[b"cmd_data"], blocks[b"weight_data"], arena_bytes, None, *ends)


def _tensors(block: bytes) -> list[RawTensor]:
    rows = _TENSOR.iter_unpack(block[_COUNT.size :])
    return [RawTensor(row[:RANK], *row[RANK:]) for row in rows]
