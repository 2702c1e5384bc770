"""Advice that is worked out by planning the model again."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from os import PathLike, fspath

from msgspec.structs import replace

from cascader.commands.planning import Planner
from cascader.errors import CascaderError, LimitError
from cascader.files import StrPath
from cascader.judgement import judge
from cascader.limits import Limits
from cascader.names import shorten
from cascader.options import ReadOptions, SearchOptions
from cascader.program.plan_file import Plan
from cascader.report.advice import (
    WORTHWHILE,
    Advice,
    end_bytes,
    float_ends,
    temporaries_by_op,
    time_of,
    total_cycles,
)
from cascader.report.firmware_advice import heavy_ends
from cascader.report.occupancy import Peak, find_peak
from cascader.report.request import Request
from cascader.report.wording import share, size

_MOST_OPERATORS = 2
_FEW_OPERATIONS = 4  # a layer of no more is not worth a search without it
_TIGHT = 1.25  # times the least SRAM


def search_for_advice(planner: Planner, shown: Plan, request: Request) -> tuple[Advice, ...]:
    """Compares the smallest plan with the smallest plans under other options.

    Unless the request is thorough it tries only --integer-io, beside which nothing else matters,
    and streaming if the plan that is `shown` is one of the small ones.
    """
    own, ends = shown.summary.sram_bytes, shown.frontier
    is_tight = bool(ends) and own <= _TIGHT * ends[0].sram_bytes and own < ends[-1].sram_bytes
    if request.model is None or not (request.thorough or float_ends(shown) or is_tight):
        return ()
    return _searched(fspath(request.model), planner, request.thorough)


@lru_cache(maxsize=1)
def _searched(model: str, planner: Planner, thorough: bool) -> tuple[Advice, ...]:
    """A page shows many plans, and the terminal one of them again."""
    return tuple(_search(model, planner, thorough))


def _search(model: StrPath, planner: Planner, thorough: bool) -> Iterator[Advice]:
    own = _smallest(planner)
    for flag, remedy, read, search in (*_changes(own, thorough), *_streams(own)):
        try:
            other = _smallest_with(model, planner, read, search)
        except CascaderError:
            continue
        before, after = own.summary.total_sram_bytes, other.summary.total_sram_bytes
        freed, saved = before - after, total_cycles(own) - total_cycles(other)
        gain = max(freed / max(1, before), saved / total_cycles(own))
        if freed >= 0 and gain >= WORTHWHILE:
            yield Advice(
                gain,
                f"{remedy} the smallest plan takes {size(after)},"
                f" {share(freed, before)} less, and is {time_of(own, abs(saved))}"
                f" {'faster' if saved >= 0 else 'slower'}.",
                flag=flag,
            )


@contextmanager
def advising(model: object, planner: Planner, limits: Limits) -> Iterator[None]:
    """To a refusal for SRAM, adds the changes with which the model would fit."""
    try:
        yield
    except LimitError as error:
        own = _smallest(planner)
        if "sram" not in judge(own, limits).causes or not isinstance(model, str | PathLike):
            raise
        raise LimitError("\n".join([str(error), *_remedies(model, planner, limits)])) from None


def _remedies(model: StrPath, planner: Planner, limits: Limits) -> Iterator[str]:
    own = _smallest(planner)
    fitting, helping = [], []
    for _, remedy, read, search in (
        *_unrestricted(own),
        *_changes(own, thorough=True),
        *_streams(own),
    ):
        with suppress(CascaderError):
            changed = _smallest_with(model, planner, read, search)
            other = changed.summary
            sentence = f"{remedy} the smallest plan takes {other.total_sram_bytes:,} bytes"
            if other.io_bytes > own.summary.io_bytes and not changed.runtime:
                sentence += f" beside their {other.io_bytes:,}"
            if "sram" not in judge(changed, limits).causes:
                fitting.append(f"{sentence}, and fits.")
            elif other.total_sram_bytes < (1 - WORTHWHILE) * own.summary.total_sram_bytes:
                helping.append(f"{sentence}, which is still too much.")
    yield from fitting or helping
    if not fitting and own.device.constants_in_sram:
        yield "With --memory-mode Shared_Sram, the constants stay in flash."
    elif not fitting and own.device.arena_bus.name != own.device.constant_bus.name == "Dram":
        yield "With --memory-mode Dedicated_Sram, what does not fit goes to DRAM."
    elif not fitting and own.cascades:
        first = max(own.cascades, key=lambda cascade: cascade.sram_bytes).parts[0]
        (layer,) = shorten([part.layer for part in own.parts if part.id == first]).values()
        yield f"The model must shrink around {layer}: a smaller input, or fewer channels there."


def _smallest(planner: Planner) -> Plan:
    """Whatever the device's own budget."""
    return planner.plan_at(planner.paying_points[0])


def _smallest_with(
    model: StrPath, planner: Planner, read: ReadOptions, search: SearchOptions
) -> Plan:
    container = "c" if search.flags_for_c else planner.container
    other = Planner(model, planner.device, read, search, container=container, curve=False)
    # Where commands lie in SRAM, the least of it in all may be at any point of the frontier.
    return _smallest(other) if planner.device.constants_in_sram else other.smallest()


def _unrestricted(plan: Plan) -> Iterator[tuple[str, str, ReadOptions, SearchOptions]]:
    read, search = plan.model.options, plan.search
    if search.keep_inputs:
        yield "", "Without --keep-inputs", read, replace(search, keep_inputs=False)
    if (free := replace(search, cascade=True, buffer_mode="auto", without=())) != search:
        yield "", "Without --no-cascade, --buffer-mode and --without", read, free
    if read.ignore_ops:
        yield "", "Without --ignore-ops", replace(read, ignore_ops=()), search


def _changes(plan: Plan, thorough: bool) -> Iterator[tuple[str, str, ReadOptions, SearchOptions]]:
    read, search, peak = plan.model.options, plan.search, find_peak(plan)
    if float_ends(plan) and plan.summary.cycles:
        remedy = "If the firmware exchanges integers with the model, with --integer-io"
        yield "--integer-io", remedy, replace(read, integer_io=True), search
    if not thorough:
        return
    for op in _suspects(plan, peak)[:_MOST_OPERATORS]:
        remedy = f"{op} is better left to the CPU: with --ignore-ops {op.upper()}"
        ignoring = replace(read, ignore_ops=(*read.ignore_ops, op), strict=False)
        yield "--ignore-ops", remedy, ignoring, search
    if end_bytes(plan, peak):
        remedy = "If the application holds the inputs and outputs, with --separate-io-regions"
        yield "--separate-io-regions", remedy, read, replace(search, separate_io_regions=True)


def _streams(plan: Plan) -> Iterator[tuple[str, str, ReadOptions, SearchOptions]]:
    sides = heavy_ends(plan)
    for chosen in (("input",), ("output",), ("input", "output")):
        if sides.keys() >= {*chosen}:
            flags = " ".join(f"--stream-{side}" for side in chosen)
            search = replace(plan.search, **{f"stream_{side}": True for side in chosen})
            yield flags, f"In generated C, with {flags}", plan.model.options, search


def _suspects(plan: Plan, peak: Peak) -> list[str]:
    """Operators whose temporaries are in the peak, then slow ones that take many NPU operations."""
    on_npu = [part for part in plan.parts if part.target == "npu"]
    parts_in_layer = Counter(part.layer for part in on_npu)
    cycles = Counter[str]()
    for part in on_npu:
        cycles[part.op] += part.cycles * (parts_in_layer[part.layer] > _FEW_OPERATIONS)
    slow = [op for op, spent in cycles.most_common() if spent >= WORTHWHILE * total_cycles(plan)]
    large = [op for op, _ in temporaries_by_op(plan, peak).most_common()]
    return list(dict.fromkeys([*large, *slow]))
