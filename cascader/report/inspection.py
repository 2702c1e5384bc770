"""The terminal report on a model that is already compiled."""

from collections import Counter

from msgspec.structs import astuple
from rich.console import Group

from cascader.commands.inspecting import Inspection, TimedOperation
from cascader.operators.geometry import POINT
from cascader.report.premises import describe_device, describe_margin
from cascader.report.tables import WIDE_COLUMNS, bullets, indented, prose, section, table
from cascader.report.wording import counted, dims, duration, share, size

_SLOWEST = 10
_LARGEST = 8


def render_inspection(name: str, found: Inspection, columns: int, *, verbose: bool) -> Group:
    device, summary = found.device, found.summary
    headline = (
        f"{name} on {device.board or device.name}: {size(summary.total_sram_bytes)} SRAM,"
        f" {duration(device.seconds(summary.cycles))}{' on the NPU' * bool(found.cpu_operators)}"
    )
    bounds = [
        (bound, f"{cycles:,}", share(cycles, summary.cycles))
        for bound, cycles in found.cycles_by_bound.items()
    ]
    return Group(
        prose(headline, "bold green"),
        indented(table(("", ">", "", "~"), _totals(found), gap=1)),
        *_peak(found, verbose),
        section("What bounds it", table(("", ">", ">"), bounds), aside="in cycles"),
        _operations(found, columns >= WIDE_COLUMNS, verbose),
        section("Assumptions", bullets(_assumptions(found))),
    )


def _totals(found: Inspection) -> list[tuple[str, str, str, str]]:
    device, summary, beats = found.device, found.summary, found.beats
    busy = share(summary.macs, summary.cycles * device.npu.macs_per_cycle)
    word = device.npu.port_bytes
    external = device.constant_bus.name

    def carried(sram_beats: int, external_beats: int) -> str:
        outside = f", {size(external_beats * word)} on {external}" * bool(external_beats)
        return f"the buses carry {size(sram_beats * word)} on Sram{outside}"

    constants, home = ("Constants", "in SRAM too; ") if device.constants_in_sram else ("Flash", "")
    planned = summary.dram_bytes if device.dedicated_sram else summary.sram_bytes
    where = " in DRAM" * device.dedicated_sram
    rows = [
        ("SRAM", summary.total_sram_bytes, "bytes", "the NPU's own" * device.dedicated_sram),
        ("Arena", summary.arena_bytes, "bytes", f"to allocate{where}; the plan has {planned:,}"),
        (constants, summary.flash_bytes, "bytes", f"{home}commands {size(summary.command_bytes)}"),
        ("File", summary.stored_bytes or 0, "bytes", "as the firmware stores it"),
        ("I/O", summary.io_bytes, "bytes", "tensors that the file leaves the runtime to place"),
        ("NPU", summary.cycles, "cycles", f"MACs {busy} busy"),
        ("Read", summary.read_bytes, "bytes", carried(beats.sram_read, beats.external_read)),
        ("Wrote", summary.write_bytes, "bytes", carried(beats.sram_write, beats.external_write)),
    ]
    return [
        (label, f"{count:,}", unit, remark)
        for label, count, unit, remark in rows
        if count or label == "SRAM"
    ]


def _peak(found: Inspection, verbose: bool) -> list[Group]:
    if (peak := found.peak) is None:
        return []
    shown = peak.occupants if verbose else peak.occupants[:_LARGEST]
    rows = [
        (f"{live:,}", f"{offset:,}", "" if since is None else str(since), holds)
        for live, offset, holds, since in map(astuple, shown)
    ]
    if rest := peak.occupants[len(shown) :]:
        rows.append((f"{sum(each.live_bytes for each in rest):,}", "", "", f"{len(rest)} more"))
    if idle := found.summary.sram_bytes - peak.live_bytes:
        rows.append((f"{idle:,}", "", "", "nothing that is read again: gaps, padding, dead rows"))
    headers = (">Bytes", ">From", ">Since step", "~Holds")
    return [section("What fills the SRAM", table(headers, rows), aside=f"at step {peak.step}")]


def _operations(found: Inspection, is_wide: bool, verbose: bool) -> Group:
    operations = found.operations
    is_cut = not verbose and len(operations) > _SLOWEST
    shown = sorted(operations, key=lambda each: -each.cycles)[:_SLOWEST] if is_cut else operations
    cells = {
        ">Step": [str(each.step) for each in shown],
        "Op": [_describe(each) for each in shown],
        "Input": [dims(each.ifm) for each in shown],
        "Output": [dims(each.ofm) for each in shown],
        "Block": [dims(each.block) for each in shown],
        ">Cycles": [f"{each.cycles:,}" for each in shown],
        ">Read": [f"{each.read_bytes:,}" for each in shown],
        ">Wrote": [f"{each.write_bytes:,}" for each in shown],
        "~Bound": [str(each.bound) for each in shown],
    }
    if not is_wide:
        del cells["Block"], cells[">Read"], cells[">Wrote"]
    aside = f"the {_SLOWEST} slowest of {len(operations):,}; --verbose lists all" * is_cut
    rows = zip(*cells.values(), strict=True)
    return section("NPU operations", table(list(cells), rows), aside=aside)


def _describe(operation: TimedOperation) -> str:
    window = operation.window
    return operation.kind + f" {window.height}x{window.width}" * (window != POINT)


def _assumptions(found: Inspection) -> list[str]:
    lines = [
        describe_device(found.device),
        "The file does not record the memories' speeds. Give --board or --config if they differ.",
        describe_margin(found.device),
    ]
    if found.cpu_operators:
        tally = ", ".join(f"{n} {name}" for name, n in Counter(found.cpu_operators).most_common())
        lines.append(f"Not timed: {counted(len(found.cpu_operators), 'CPU operator')} ({tally}).")
    return lines
