"""Whether a model fits. Every way in asks `judge`, which counts what the firmware must provide."""

from collections.abc import Iterator
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from cascader.device.description import Device
from cascader.errors import LimitError
from cascader.limits import Limits


class Footprint(Protocol):
    """A plan's summary and a point of its frontier are both one."""

    @property
    def sram_bytes(self) -> int: ...
    @property
    def flash_bytes(self) -> int | None: ...
    @property
    def total_sram_bytes(self) -> int: ...


class Usage(Footprint, Protocol):
    @property
    def flash_bytes(self) -> int: ...
    @property
    def stored_bytes(self) -> int | None: ...
    @property
    def latency_cycles(self) -> int: ...
    @property
    def cpu_cycles(self) -> int: ...
    @property
    def path_cycles(self) -> int | None: ...
    @property
    def untimed_operators(self) -> tuple[str, ...]: ...


class Subject(Protocol):
    """A plan, or the inspection of a compiled model."""

    @property
    def device(self) -> Device: ...
    @property
    def summary(self) -> Usage: ...
    @property
    def obstacles(self) -> tuple[str, ...]: ...
    @property
    def warnings(self) -> tuple[str, ...]: ...


@runtime_checkable
class CutSubject(Protocol):
    """A plan, which records the limit on its calls of the driver."""

    @property
    def has_overlong_call(self) -> bool: ...


Cause = Literal["runtime", "sram", "flash", "latency", "call"]


class Judgement(NamedTuple):
    misses: tuple[tuple[Cause, str], ...]  # each with a sentence; none if it fits
    warnings: tuple[str, ...]

    @property
    def fits(self) -> bool:
        return not self.misses

    @property
    def causes(self) -> list[Cause]:
        return [cause for cause, _ in self.misses]

    @property
    def sentences(self) -> list[str]:
        return [sentence for _, sentence in self.misses]

    def enforce(self) -> None:
        if self.misses:
            raise LimitError("\n".join(self.sentences))


def judge(subject: Subject, limits: Limits) -> Judgement:
    """A limit that is not known to be met is missed."""
    given = limits, subject.device, subject.summary
    misses: dict[Cause, Iterator[str]] = {
        "runtime": iter(subject.obstacles),
        "sram": _sram_miss(*given),
        "flash": _flash_miss(*given),
        "latency": _latency_miss(*given),
        "call": _call_miss(subject),
    }
    found = tuple((cause, sentence) for cause, each in misses.items() for sentence in each)
    return Judgement(found, subject.warnings)


def total_sram_bytes(device: Device, sram_bytes: int, arena_bytes: int, stored_bytes: int) -> int:
    """The arena, or with dedicated SRAM the fast memory; and the model, if it lies in SRAM too."""
    working_bytes = sram_bytes if device.dedicated_sram else max(sram_bytes, arena_bytes)
    return working_bytes + stored_bytes * device.constants_in_sram


def needed_sram_bytes(limits: Limits, device: Device, taken: Footprint) -> int:
    """The least `--sram` that admits it. What the runtime takes counts towards the reserve."""
    constants = (taken.flash_bytes or 0) * device.constants_in_sram
    reserved = taken.sram_bytes + constants + limits.reserved_sram_bytes(device)
    is_measured = taken.total_sram_bytes and not limits.reserve_bytes  # a file may share weights
    return taken.total_sram_bytes if is_measured else max(taken.total_sram_bytes, reserved)


def describe_sram(limits: Limits, device: Device, usage: Usage) -> str:
    """What `needed_sram_bytes` is made of, as an aside. It is empty if that is the plan alone."""
    constants = (usage.stored_bytes or usage.flash_bytes) * device.constants_in_sram
    parts = {
        "for the plan": usage.sram_bytes,
        "for the runtime": usage.total_sram_bytes - usage.sram_bytes - constants,
        "for the constants, which lie in SRAM": constants,
        "more reserved": needed_sram_bytes(limits, device, usage) - usage.total_sram_bytes,
    }
    listed = [f"{count:,} {what}" for what, count in parts.items() if count]
    return f" ({'; '.join(listed)})" if len(listed) > 1 else ""


def _sram_miss(limits: Limits, device: Device, usage: Usage) -> Iterator[str]:
    limit, needed = limits.sram_limit(device), needed_sram_bytes(limits, device, usage)
    if limit is None or needed <= limit:
        return
    takes = f"it takes {needed:,} bytes of SRAM{describe_sram(limits, device, usage)}"
    if limit == device.sram_size_bytes != limits.sram_bytes:
        yield f"The SRAM is too small: {takes}, and {_owner(device)} has {limit:,}."
    else:
        yield f"--sram is missed: {takes}, and the limit is {limit:,}."


def _flash_miss(limits: Limits, device: Device, usage: Usage) -> Iterator[str]:
    limit, stored = limits.flash_limit(device), usage.stored_bytes or usage.flash_bytes
    if limit is None or stored <= limit:
        return
    takes = f"it takes {stored:,} bytes of flash"
    if (added := stored - usage.flash_bytes) > 0:
        takes += f" (the file adds {added:,} to the constants and commands)"
    if limits.flash_bytes is None:
        yield (
            f"The flash is too small: {takes}, and {_owner(device)} has {limit:,}."
            " If yours has more, give --max-flash."
        )
    else:
        yield f"--max-flash is missed: {takes}, and the limit is {limit:,}."


def _latency_miss(limits: Limits, device: Device, usage: Usage) -> Iterator[str]:
    if limits.latency_seconds is None:
        return
    seconds = device.seconds(usage.latency_cycles)
    if seconds > limits.latency_seconds:
        cpu = f" ({device.seconds(usage.cpu_cycles) * 1e3:g} ms on the CPU)"
        yield (
            f"--max-latency is missed: the latency is {seconds * 1e3:g} ms"
            + (cpu if usage.cpu_cycles and usage.path_cycles is None else "")
            + f", and the limit is {limits.latency_seconds * 1e3:g} ms."
        )
    elif usage.untimed_operators:
        yield (
            f"--max-latency cannot be judged: the time of {', '.join(usage.untimed_operators)}"
            f" is not known. The rest takes {seconds * 1e3:g} ms."
        )


def _call_miss(subject: Subject) -> Iterator[str]:
    if isinstance(subject, CutSubject) and subject.has_overlong_call:
        yield "--max-call is missed: its calls of the driver cannot be cut that short."


def _owner(device: Device) -> str:
    return device.board or device.system_config
