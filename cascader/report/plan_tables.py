"""A plan's peak, cascades, Parts and CPU operators as tables."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Group, RenderableType

from cascader.names import shorten
from cascader.program.plan_file import CascadeEntry, PartEntry, Plan
from cascader.program.steps import Holding
from cascader.report.overview import Overview
from cascader.report.tables import WIDE_COLUMNS, named_table, prose, section, table
from cascader.report.wording import compact, dims, id_ranges, share, size, weights_place

_ROOMY_COLUMNS = 140  # from here on, Parts also show their weights, and their bounds in full
_SHORT_BOUNDS = {
    "weight decoding": "decoder",
    "output rate": "output",
    "step overhead": "overhead",
    "command fetch": "commands",
    "waiting for DMA": "DMA",
}


def peak_table(plan: Plan, overview: Overview, columns: int) -> Group:
    sizes, contents, names, _ = zip(*overview.shares, strict=True)
    cells = {">Bytes": [f"{each:,}" for each in sizes], "Holds": contents, "Name": names}
    table = named_table(cells, columns, (part.name for part in plan.parts))
    return section("At the peak", table, aside=overview.peak_place)


def cascade_table(plan: Plan, columns: int, most: int | None) -> Group:
    cascades = [cascade for cascade in plan.cascades if len(cascade.parts) > 1]
    if not cascades:
        why = "" if plan.search.cascade else " (--no-cascade)"
        return section("Cascades", aside=f"none: each Part runs on its own{why}")
    largest = sorted(cascades, key=lambda cascade: -cascade.sram_bytes)[:most]
    headers = ["Parts", ">SRAM", ">Cycles", "~Mode; what the other would change"]
    rows: list[tuple[str, ...]] = []
    for cascade in sorted(largest, key=cascades.index):
        row = (id_ranges(cascade.parts), size(cascade.sram_bytes), f"{cascade.cycles:,}")
        if columns >= WIDE_COLUMNS:
            rows.append((*row, _modes(cascade), cascade.ends_because))
        else:
            rows += [(*row, _modes(cascade)), ("", "", "", f"ends as {cascade.ends_because}")]
    headers += ["~It ends because"] * (columns >= WIDE_COLUMNS)
    aside = _which(len(largest), len(cascades), "largest")
    return section("Cascades", table(headers, rows), aside=aside)


def _modes(cascade: CascadeEntry) -> str:
    """The chosen way of holding rows, and what the other would change."""
    is_rolling = cascade.mode is not Holding.RECOMPUTE
    pair = [("rolling", cascade.rolling), ("recompute", cascade.recompute)]
    (name, own), (other_name, other) = pair if is_rolling else reversed(pair)
    if own is None or other is None:
        return f"{name} only"
    if own == other:
        return f"{name}; {other_name} is the same"
    more_bytes, more_cycles = other.sram_bytes - own.sram_bytes, other.cycles - own.cycles
    return (
        f"{name}; {other_name} {'+' * (more_bytes >= 0)}{size(more_bytes)},"
        f" {'+' * (more_cycles >= 0)}{share(more_cycles, own.cycles)} cycles"
    )


def part_table(plan: Plan, columns: int, most: int | None) -> Group:
    parts = [part for part in plan.parts if most is None or part.target != "inline"]
    # Where rows are short, they go to the NPU: the CPU's operators have a table of their own.
    ranked = sorted(parts, key=lambda part: (part.target != "npu", -part.cycles))
    slowest = {part.id for part in ranked[:most]}
    shown = [part for part in parts if part.id in slowest]
    is_wide, is_roomy = columns >= WIDE_COLUMNS, columns >= _ROOMY_COLUMNS
    number = "{:,}".format if is_wide else compact
    bounds = [part.bound or part.target for part in shown]
    cells: dict[str, list[str]] = {
        ">Id": [str(part.id) for part in shown],
        "Name": [part.name for part in shown],
        **({"Op": [part.op for part in shown]} if is_wide else {}),
        "Stripe": [dims(part.stripe) for part in shown],
        "Block": [dims(part.block) for part in shown],
        "Buffer": [part.mode or "" for part in shown],
        **({"Weights": [weights_place(part.weights) for part in shown]} if is_roomy else {}),
        ">Cycles": [number(part.cycles) for part in shown],
        ">Read": [number(sum(part.read_bytes)) for part in shown],
        ">Wrote": [number(part.write_bytes) for part in shown],
        "Bound": bounds if is_roomy else [_SHORT_BOUNDS.get(b, b) for b in bounds],
    }
    is_mixed = {part.target for part in parts} >= {"npu", "cpu"}
    which = "slowest (NPU first)" if is_mixed else "slowest"
    content: list[RenderableType] = [named_table(cells, columns, (p.name for p in plan.parts))]
    if rest := [part for part in parts if part.id not in slowest]:
        cycles = sum(part.cycles for part in rest)
        content.append(prose(f"The other {len(rest):,} take {cycles:,} cycles.", "dim"))
    return section("Parts", *content, aside=_which(len(shown), len(parts), which))


class CpuGroup(NamedTuple):
    """CPU operators of one kind and reason."""

    parts: list[int]
    op: str
    cycles: int
    reason: str


def cpu_groups(plan: Plan) -> list[CpuGroup]:
    """From the slowest. Reasons that differ only in the tensor that they name are one."""
    groups: dict[tuple[str, str], list[PartEntry]] = {}
    for part in plan.fallbacks:
        reason = part.reason or ""
        for tensor in (*part.inputs, *part.outputs):
            reason = reason.replace(repr(plan.tensors[tensor].name), "a tensor of each")
        groups.setdefault((part.op, reason), []).append(part)
    found = []
    for (op, shared), parts in groups.items():
        first, *others = {part.reason or "" for part in parts}
        ids = [part.id for part in parts]
        found.append(CpuGroup(ids, op, _cycles(parts), shared if others else first))
    return sorted(found, key=lambda group: -group.cycles)


def cpu_table(plan: Plan, columns: int, most: int | None) -> Group:
    if not (groups := cpu_groups(plan)):
        return Group()
    ops = shorten((group.op for group in groups), columns // 4)
    rows = [(id_ranges(ids), ops[op], f"{cycles:,}", why) for ids, op, cycles, why in groups[:most]]
    aside = _which(len(rows), len(groups), "slowest")
    return section("On the CPU", table(("Parts", "Op", ">Cycles", "~Why"), rows), aside=aside)


def _cycles(parts: Sequence[PartEntry]) -> int:
    return sum(part.cycles for part in parts)


def _which(shown: int, total: int, superlative: str) -> str:
    return f"the {shown} {superlative} of {total:,}; --verbose lists all" if shown < total else ""
