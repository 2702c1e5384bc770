"""What a family's back end provides. `device.families` names the folder in which each lies."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from cascader.backends.command_set import CommandSet
from cascader.backends.payload import Payload
from cascader.backends.regions import Locate, Stretch
from cascader.device.datapath import Datapath
from cascader.device.description import Npu
from cascader.device.families import FAMILIES, Family
from cascader.operators.npu import Filter, Operation
from cascader.program.steps import DmaStep, FeatureMap, Indexing, NpuStep, Repeat

Settings = dict[str, int]  # by command: a plain number if that is its one field, else packed
Port = FeatureMap | int | None  # what is in memory, or the number of a chaining buffer
# One start of the kernel: its IFM, IFM2 and OFM, and all else that `kernel_settings` needs.
Start = tuple[Port, Port, Port, tuple[Any, ...]]


class Encoder(Protocol):
    """The registers that a step sets. What they cannot say is an OverflowError."""

    ORDER: list[str]  # in which commands are written
    RESENT: frozenset[str]  # registers that a chain leaves undefined

    def identity(self, npu: Npu, is_second_format: bool) -> tuple[int, int]:
        """The configuration and the architecture's version, which the driver checks."""

    def opening(self, npu: Npu) -> bytes: ...
    def starts(self, step: NpuStep) -> Sequence[Start]: ...
    def kernel_settings(self, npu: Npu, fields: tuple[Any, ...]) -> Settings: ...
    def streams(self, npu: Npu, weights: list[Stretch], scales: list[Stretch]) -> Settings: ...
    def transfer(
        self,
        npu: Npu,
        spans: Sequence[Stretch],
        repeats: tuple[Repeat, ...],
        indexing: Indexing | None,
    ) -> Settings:
        """`spans` are the source, the destination and any indices."""


class Backend(NamedTuple):
    commands: CommandSet
    datapath: Datapath
    encoder: Encoder
    decode_steps: Callable[[Payload, Locate], list[NpuStep | DmaStep]]
    decode_filter: Callable[[Npu, NpuStep, Sequence[bytes], Sequence[bytes]], Filter]
    combinations_of: Callable[[Npu, NpuStep], Iterator[str]]  # in the words of its proven set
    as_emitted: Callable[[Operation, bool], Operation]  # as its registers hold it, padded or not


@cache
def backend_of(family: Family) -> Backend:
    backend: Backend = import_module(f"cascader.backends.{FAMILIES[family].folder}.backend").BACKEND
    return backend


def regions_used(payload: Payload) -> set[int]:
    """Its registers alone do not tell, as those of a chain number its buffers instead."""
    used = set()

    def locate(region: int, _address: int) -> tuple[int, int]:
        used.add(region)
        return region, 0

    backend_of(payload.family).decode_steps(payload, locate)
    return used
