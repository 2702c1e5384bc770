"""What the engine needs to count a step's commands: which registers each form of step sets.

A back end only ever adds to an address or a length. So one step with markers in their place shows
how any step of its form sets the registers. `engine/src/program/command_bytes.hpp` fills them in.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from cascader.backends.backend import Port, Settings, backend_of
from cascader.backends.emission import MAP_REGISTERS
from cascader.backends.regions import INTERNAL, Stretch
from cascader.backends.shared_commands import PADS
from cascader.device.description import Npu
from cascader.program.steps import TABLE_BUFFER, DmaStep, NpuStep

_MARKER_BITS = 64
_UNUSED, _OUTPUT, _FIRST_CHAINED = -1, -2, -3
_SIZES = ("OFM_HEIGHT", "OFM_WIDTH")


class RegisterSetting(NamedTuple):
    register: int
    variable: int  # the number of one of the step's own values, or -1 for none
    constant: int


class RegisterForms:
    def __init__(self, npu: Npu) -> None:
        backend = backend_of(npu.family)
        self._npu, self._encoder, self._commands = npu, backend.encoder, backend.commands
        self._numbers = {name: number for number, name in enumerate(self._encoder.ORDER)}

    def command_set(self) -> tuple[object, ...]:
        numbers, encoder = self._numbers, self._encoder
        registers = [
            (self._commands[name].size, name.startswith("OP_"), name in encoder.RESENT)
            for name in numbers
        ]
        maps = [[numbers[f"{port}_{n}"] for n in MAP_REGISTERS] for port in ("IFM", "IFM2", "OFM")]
        return registers, maps, numbers["BLOCKDEP"], len(encoder.opening(self._npu))

    def starts(self, step: NpuStep) -> list[tuple[list[int], list[tuple[int, int, int]]]]:
        """For each start of the kernel, what is in its three ports, and its other settings."""
        varying = _SIZES if step.operation.resampling else (*_SIZES, *PADS)
        variables = {name: number for number, name in enumerate(varying)}
        found = []
        for *ports, fields in self._encoder.starts(step):
            settings = _as_far_as_possible(
                partial(self._encoder.kernel_settings, self._npu, fields)
            )
            own = [
                (self._numbers[name], *((variables[name], 0) if name in variables else (-1, value)))
                for name, value in settings.items()
            ]
            found.append(([_content(step, port) for port in ports], own))
        return found

    def streams(self, weights: int, scales: int) -> list[RegisterSetting]:
        """For so many spans of each."""
        spans = list(map(_marked, range(weights + scales)))
        return self._unmarked(self._encoder.streams(self._npu, spans[:weights], spans[weights:]))

    def transfer(self, step: DmaStep) -> list[RegisterSetting]:
        source, destination, indices = map(_marked, (0, 1, 3))
        if step.destination.buffer == TABLE_BUFFER:
            destination = INTERNAL, *destination[1:]
        spans = [source, destination]
        if step.indexing:  # whose length is divided among its runs
            spans = [(*source[:2], step.source.length), destination, indices]
        given = self._npu, spans, step.repeats, step.indexing
        return self._unmarked(_as_far_as_possible(partial(self._encoder.transfer, *given)))

    def _unmarked(self, settings: Settings) -> list[RegisterSetting]:
        split = ((name, *divmod(value, 1 << _MARKER_BITS)) for name, value in settings.items())
        return [RegisterSetting(self._numbers[name], mark - 1, rest) for name, mark, rest in split]


def _marked(span: int) -> Stretch:
    region, address, length = (3 * span + field << _MARKER_BITS for field in (1, 2, 3))
    return region, address, length


def _as_far_as_possible(settings: Callable[[], Settings]) -> Settings:
    """A step that cannot be encoded sets less: it can be planned all the same."""
    try:
        return settings()
    except OverflowError:
        return {}


def _content(step: NpuStep, port: Port) -> int:
    if port is None or isinstance(port, int):
        return _UNUSED if port is None else _FIRST_CHAINED - port
    return next((n for n, each in enumerate(step.inputs) if each is port), _OUTPUT)
