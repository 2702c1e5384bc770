"""An application's plan, which is also its JSON file, key for key."""

from typing import Any, Final, Generic, Literal, TypeVar

import msgspec
from msgspec.structs import asdict, replace

from cascader.application.file import Format
from cascader.application.layout import Stretch
from cascader.device.description import Device
from cascader.errors import InputError
from cascader.files import StrPath, read_text
from cascader.program.plan_file import Entry, Plan
from cascader.program.plan_io import MAX_FILE_BYTES, decode_plan, encode_plan

FORMAT: Final = "cascader-application"
VERSION = 1
_Plan = TypeVar("_Plan")


class ArenaShare(Entry, frozen=True):
    """A model's bytes, each as a start and a stop, from the arena's first whole cache line."""

    kept: Stretch  # its state and residents
    scratch: Stretch
    live: tuple[Stretch, ...]  # the scratch that it needs again after a call; the rest is free then


class ScheduledModel(Entry, Generic[_Plan], frozen=True):
    rate_hz: float
    deadline_seconds: float
    worst_response_seconds: float  # from the request to the outputs, with the margin
    interrupts: tuple[str, ...]  # the models between whose steps it may run
    npu_load: float
    call_cycles: tuple[int, ...]  # of each step, with the driver's time and the margin
    arena: ArenaShare
    plan: _Plan  # its addresses are those of the model on its own


class ApplicationSummary(Entry, frozen=True):
    sram_bytes: int  # all that the firmware provides
    flash_bytes: int
    npu_load: float
    arena_bytes: int
    fast_memory_bytes: int
    margin: float  # the share that the analysis adds to every time


class LoadPoint(Entry, frozen=True):
    sram_bytes: int
    npu_load: float


class SimpleLayout(Entry, frozen=True):
    """The best of its kind within the same limits: that meets the deadlines, if any does."""

    sram_bytes: int
    npu_load: float
    late: tuple[str, ...]  # the models that miss their deadlines


class _Document(Entry, Generic[_Plan], frozen=True, kw_only=True):
    format: Literal["cascader-application"]
    version: int
    name: str
    container: Format
    summary: ApplicationSummary
    frontier: tuple[LoadPoint, ...]
    one_arena: SimpleLayout | None  # None if it does not fit
    an_arena_each: SimpleLayout | None
    notes: tuple[str, ...]  # why a model could be planned, but cannot be compiled
    models: dict[str, ScheduledModel[_Plan]]  # the most urgent first


class ApplicationPlan(_Document[Plan], frozen=True):
    @property
    def device(self) -> Device:
        return next(iter(self.models.values())).plan.device

    @property
    def warnings(self) -> tuple[str, ...]:
        """The device's, and then each model's own."""
        own = (
            f"{name}: {warning}"
            for name, each in self.models.items()
            for warning in each.plan.warnings
            if warning not in self.device.notes
        )
        return (*self.device.notes, *self.notes, *own)


def encode_application(plan: ApplicationPlan) -> bytes:
    """A line for each key, so that plans diff well."""

    def table(entries: dict[str, Any]) -> msgspec.Raw:
        lines = (b": ".join(map(msgspec.json.encode, entry)) for entry in entries.items())
        return msgspec.Raw(b"{\n" + b",\n".join(lines) + b"\n}")

    models = {
        name: table(asdict(each) | {"plan": msgspec.Raw(encode_plan(each.plan).strip())})
        for name, each in plan.models.items()
    }
    return bytes(table(asdict(plan) | {"models": table(models)})) + b"\n"


def read_application_plan(path: StrPath) -> ApplicationPlan:
    text = read_text(path, MAX_FILE_BYTES)
    remedy = "Write it with `cascader plan APPLICATION.toml --json FILE`."
    try:
        header = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
        if bytes(header.get("format", b"")) != f'"{FORMAT}"'.encode():
            raise InputError(f"{path} is not an application's plan. {remedy}")
        if msgspec.json.decode(header.get("version", b"0"), type=int) > VERSION:
            raise InputError(f"{path} is from a later Cascader. Upgrade Cascader.")
        stored = msgspec.json.decode(text, type=_Document[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(f"{path} is not a valid application's plan: {error}. {remedy}") from None
    if not stored.models:
        raise InputError(f"{path} has no models. {remedy}")
    fields = asdict(stored)
    fields["models"] = {
        name: replace(each, plan=decode_plan(bytes(each.plan), f"{path}: models.{name}.plan"))
        for name, each in stored.models.items()
    }
    return ApplicationPlan(**fields)
