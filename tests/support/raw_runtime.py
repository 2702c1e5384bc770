"""Stands in for ExecuTorch: writes a .pte, and runs a raw call as its Ethos-U back end does."""

import struct
from itertools import accumulate

import flatbuffers
import numpy as np

from cascader.checker.bare import run_payload
from tests.support.tosa_models import Table, write

FAST_BYTES = 384 << 10  # which the firmware supplies, and no delegate states


def run_call(call, inputs):
    """The bytes of each output. The scratch is fresh, and holds nothing that can be relied on."""
    scratch, fast = (np.full(size, 0xA5, np.uint8) for size in (call.arena_bytes, FAST_BYTES))
    for port, values in zip(call.inputs, inputs, strict=True):
        scratch[port.offset : port.offset + port.size] = np.frombuffer(values.tobytes(), np.uint8)
    run_payload(call.payload, [np.frombuffer(call.constants, np.uint8), scratch, fast])
    return [scratch[port.offset : port.offset + port.size].tobytes() for port in call.outputs]


def pte_of(delegates, in_segments=False, backend="EthosUBackend", flags=()):
    """A program of one method, which has 4,096 bytes of its own and quantises on the CPU."""
    specs = [Table("compile_flags", " ".join(flags).encode())]
    entries = [
        Table(backend, Table(np.uint8(in_segments), i), specs) for i in range(len(delegates))
    ]
    chain = Table(None, None, [Table(np.uint8(1), Table(0))])
    sizes = np.array([0, 4096], np.int64)
    method = Table("forward", *[None] * 4, [chain], [Table("quantize")], entries, sizes)
    starts = accumulate(map(len, delegates), initial=0)
    segments = [
        Table(np.uint64(at), np.uint64(len(d))) for at, d in zip(starts, delegates, strict=False)
    ]
    stored = ([], segments) if in_segments else ([*map(Table, delegates)], [])
    file = flatbuffers.Builder()
    file.Finish(write(file, Table(0, [method], None, *stored)), b"ET12")
    data = bytes(file.Output())
    if not in_segments:
        return data
    # The header goes after the identifier, which moves the root and all that it points to.
    size = len(data) + 32
    root = struct.pack("<I", struct.unpack_from("<I", data)[0] + 32)
    header = struct.pack("<4sIQQ8x", b"eh00", 32, size, size)
    return b"".join([root, data[4:8], header, data[8:], *delegates])
