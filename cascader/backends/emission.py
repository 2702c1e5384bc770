"""Steps to commands, or only to the bytes that those take.

A register is written only when its value changes. So both tabulate the registers that each step
sets, and find the changes down each column. The planner counts them; the compiler writes them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate, chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cascader.backends.backend import Port, Settings, backend_of
from cascader.backends.jumps import encode_jump, jump_bytes
from cascader.backends.payload import SecondFormat, write_payload
from cascader.backends.regions import INTERNAL, Stretch, region_of, tile_registers
from cascader.device.description import Device, Npu
from cascader.errors import InputError
from cascader.integers import Ints
from cascader.program.steps import TABLE_BUFFER, CpuStep, DmaStep, NpuStep, Program, Span, Step

Places = Mapping[int, tuple[int, int]]  # each buffer's region, and its address there

WORD_BYTES = 4
_KEPT = -(1 << 62)  # the step leaves this register alone
MAP_REGISTERS = (
    *("REGION", "HEIGHT0", "HEIGHT1", "WIDTH0", "BASE0", "BASE1", "BASE2", "BASE3"),
    *("STRIDE_Y", "STRIDE_X", "STRIDE_C"),
)


class UnencodableError(InputError):
    """The registers cannot say what a step does."""

    def __init__(self, step: NpuStep | DmaStep, cause: OverflowError) -> None:
        super().__init__(str(cause))
        self.step = step


def command_bytes(program: Program, device: Device, block_dependencies: Sequence[int]) -> Ints:
    """Per step, less its waits. A stream's first and last step bear its opening and its stop."""
    places = {}
    for buffer in program.buffers:
        region = region_of(device, buffer)
        places[buffer.id] = (-1 - buffer.id, 0) if region is None else (region, buffer.offset)
    table = _RegisterTable(program.steps, device.npu, places, block_dependencies, strict=False)
    on_npu = np.array([not isinstance(step, CpuStep) for step in program.steps], bool)
    sizes: Ints = WORD_BYTES * (on_npu & np.append(~on_npu[1:], True))
    sizes += len(table.encoder.opening(device.npu)) * (on_npu & np.append(True, ~on_npu[:-1]))
    for rows, names, _, written in table.changes():
        np.add.at(sizes, table.owners[rows], written @ [table.commands[n].size for n in names])
    return sizes


def generate_payload(
    steps: Sequence[NpuStep | DmaStep], npu: Npu, places: Places, second: SecondFormat | None = None
) -> bytes:
    """What the driver is given to run `steps`."""
    dependencies = [step.block_dependency if isinstance(step, NpuStep) else 0 for step in steps]
    table = _RegisterTable(steps, npu, places, dependencies, strict=True)
    ranks = {name: rank for rank, name in enumerate(table.encoder.ORDER)}
    writes = [
        (row, ranks[name], value)
        for row, step in zip(np.unique(table.owners, return_index=True)[1], steps, strict=True)
        for name, value in (("OP_DMA_WAIT", step.dma_wait), ("OP_KERNEL_WAIT", step.kernel_wait))
        if value is not None
    ]
    for rows, names, values, written in table.changes():
        row, column = written.nonzero()
        order = np.array([ranks[name] for name in names])[column]
        writes += zip(rows[row].tolist(), order.tolist(), values[written].tolist(), strict=True)
    pieces, owners = [bytearray() for _ in steps], table.owners.tolist()
    for row, rank, value in sorted(writes):
        command = table.commands[table.encoder.ORDER[rank]]
        try:
            code = command.encode(command.pack(value) if command.is_number else value)
        except OverflowError as error:
            raise UnencodableError(steps[owners[row]], error) from None
        pieces[owners[row]] += code
    stream = bytearray(table.encoder.opening(npu))
    sizes = [
        len(piece) + (jump_bytes(table.commands, step.jump) if step.jump else 0)
        for step, piece in zip(steps, pieces, strict=True)
    ]
    starts = list(accumulate(sizes, initial=len(stream)))
    for position, (step, piece) in enumerate(zip(steps, pieces, strict=True)):
        stream += piece
        if jump := step.jump:
            stream += encode_jump(table.commands, jump, *(starts[position + n] for n in jump))
    stream += table.commands["OP_STOP"].encode(0xFFFF)
    return write_payload(*table.encoder.identity(npu, second is not None), bytes(stream), second)


class _Changes(NamedTuple):
    """Some columns of the table, at the rows that set any of them."""

    rows: Ints
    names: list[str]
    values: Ints
    written: NDArray[np.bool_]


class _RegisterTable:
    """A row for each transfer and each start of the kernel, and a column for each command.

    Unless it is `strict`, a step that cannot be encoded sets less: it can be planned all the same.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        npu: Npu,
        places: Places,
        dependencies: Sequence[int],
        strict: bool,
    ) -> None:
        backend = backend_of(npu.family)
        self.commands, self.encoder = backend.commands, backend.encoder
        self.steps, self.npu, self.dependencies, self.strict = steps, npu, dependencies, strict
        self.places = {**places, TABLE_BUFFER: (INTERNAL, 0)}
        starts = [self.encoder.starts(s) if isinstance(s, NpuStep) else (None,) for s in steps]
        counts = np.fromiter(map(len, starts), np.int64)
        self.owners = np.repeat(np.arange(len(steps)), counts)
        self.firsts = (np.cumsum(counts) - counts).tolist()
        self.starts = {row: each for row, each in enumerate(chain.from_iterable(starts)) if each}
        # A register keeps its value through an era. Some also lose it around each link of a chain.
        stops = np.array([isinstance(step, CpuStep) for step in steps], bool)[self.owners]
        if strict:  # only then are there jumps, and each leads to a step that follows one
            stops[[row for row, s in zip(self.firsts[1:], steps, strict=False) if _jumps(s)]] = True
        links = counts[self.owners] > 1
        self.eras = np.cumsum([stops, stops | links | np.roll(links, 1)], axis=1).T

    def changes(self) -> Iterator[_Changes]:
        steps, npu, encoder = (
            dict(zip(self.firsts, self.steps, strict=True)),
            self.npu,
            self.encoder,
        )
        kernels = {row: s for row, s in steps.items() if isinstance(s, NpuStep)}
        for port, name in enumerate(("IFM", "IFM2", "OFM")):
            maps = {row: each[port] for row, each in self.starts.items() if each[port] is not None}
            yield from self._group(maps, self._map_row, [f"{name}_{n}" for n in MAP_REGISTERS])
        settings = {row: each[3] for row, each in self.starts.items()}
        yield from self._group(settings, partial(encoder.kernel_settings, npu))
        waits = {row: n for row, n in zip(steps, self.dependencies, strict=True) if row in kernels}
        yield from self._group(waits, lambda value: (value,), ["BLOCKDEP"])
        streams = {row: (s.weights, s.scales) for row, s in kernels.items() if s.scales}
        yield from self._group(streams, lambda key: encoder.streams(npu, *map(self._placed, key)))
        transfers = {
            row: (
                tuple(self._placed((s.source, s.destination, *s.reads[1:]))),
                s.repeats,
                s.indexing,
            )
            for row, s in steps.items()
            if isinstance(s, DmaStep)
        }
        yield from self._group(transfers, lambda key: encoder.transfer(npu, *key))

    def _group(
        self, keys: dict[int, Any], describe: Callable[[Any], Any], names: list[str] | None = None
    ) -> Iterator[_Changes]:
        """`describe` gives a key's values of `names`, or without those its `Settings`."""
        numbers: dict[Any, int] = {}
        which = [numbers.setdefault(key, len(numbers)) for key in keys.values()]
        if names is None:
            found = [self._settings(describe, key, keys) for key in numbers]
            names = list(dict.fromkeys(chain.from_iterable(found)))
            distinct = [tuple(map(each.get, names, repeat(_KEPT))) for each in found]
        else:
            distinct = list(map(describe, numbers))
        if distinct and names:
            rows, values = np.fromiter(keys, np.int64), np.array(distinct, np.int64)[which]
            eras = self.eras[rows][:, [int(name in self.encoder.RESENT) for name in names]]
            acts = np.array([name.startswith("OP_") for name in names])
            yield _Changes(rows, names, values, _written(values, eras, acts))

    def _settings(self, describe: Callable[[Any], Any], key: Any, keys: dict[int, Any]) -> Settings:
        try:
            settings: Settings = describe(key)
        except OverflowError as error:
            step = self.steps[self.owners[next(row for row in keys if keys[row] == key)]]
            if self.strict and not isinstance(step, CpuStep):
                raise UnencodableError(step, error) from None
            return {}
        return settings

    def _map_row(self, port: Port) -> tuple[int, ...]:
        if isinstance(port, int):
            return port, *(_KEPT,) * (len(MAP_REGISTERS) - 1)
        assert port is not None
        region, base = self.places[port.buffer]
        return region, *tile_registers(port, base), port.stride_y, port.stride_x, port.stride_c

    def _placed(self, spans: tuple[Span, ...]) -> list[Stretch]:
        places = self.places
        return [(places[b][0], places[b][1] + offset, length) for b, offset, length in spans]


def _jumps(step: Step) -> bool:
    return not isinstance(step, CpuStep) and step.jump is not None


def _written(values: Ints, eras: Ints, acts: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Which `values` start something, or differ from the last ones set in the same era."""
    is_set: NDArray[np.bool_] = values != _KEPT
    rows, columns = np.arange(len(values))[:, None], np.arange(values.shape[1])
    last = np.maximum.accumulate(np.where(is_set, rows, 0))[:-1] * len(columns) + columns
    is_set[1:] &= (values[1:] != values.take(last)) | (eras[1:] != eras.take(last)) | acts
    return is_set
