"""One Part of a plan, and the other ways in which it could have run."""

from rich.console import Group

from cascader.commands.planning import Planner
from cascader.errors import InputError
from cascader.names import shorten
from cascader.program.plan_file import PartEntry, Plan
from cascader.report.tables import MOST_NAME_COLUMNS, prose, section, table
from cascader.report.wording import dims, id_ranges, share, weights_place
from cascader.search.explanations import Alternative
from cascader.spelling import did_you_mean


def find_part(plan: Plan, wanted: str) -> PartEntry:
    """By id, by name, or by a piece of a name. Of a layer's several Parts, the slowest."""
    parts = plan.parts
    found = (
        [part for part in parts if wanted == str(part.id)]
        or [part for part in parts if wanted == part.name]
        or [part for part in parts if wanted == part.layer]
        or [part for part in parts if wanted in part.name and not wanted.isdigit()]
        or _shortened_to(plan, wanted)
    )
    if len({part.layer for part in found}) > 1:
        ids = id_ranges(part.id for part in found)
        raise InputError(f"--explain {wanted} matches several Parts ({ids}). Give one's id.")
    if not found:
        hint = did_you_mean(wanted, shorten(part.name for part in parts).values())
        raise InputError(
            f"There is no Part {wanted!r}.{hint} Ids run from 0 to {len(parts) - 1};"
            " --verbose lists them."
        )
    return max(found, key=lambda part: part.cycles)


def _shortened_to(plan: Plan, wanted: str) -> list[PartEntry]:
    """The Part that a report of some width would have shown as `wanted`."""
    for width in range(len(wanted), MOST_NAME_COLUMNS + 1):
        names = shorten((part.name for part in plan.parts), width)
        if found := [part for part in plan.parts if names[part.name] == wanted]:
            return found
    return []


def explain(planner: Planner, plan: Plan, part: PartEntry, *, verbose: bool = False) -> Group:
    facts = section(f"Part {part.id}", table(("", "~"), _facts(plan, part)), aside=part.op)
    if part.target != "npu":
        return facts
    everything = planner.alternatives(plan, part.id)
    shown = [each for each in everything if verbose or each.chosen or _is_best(each, everything)]
    rows = [
        (
            "*" if each.chosen else "",
            dims(each.stripe),
            dims(each.block),
            str(each.mode),
            weights_place(each.weights),
            f"{each.sram_bytes:,}",
            f"{each.cycles:,}",
        )
        for each in shown
    ]
    alternatives = table(("", "Stripe", "Block", "Buffer", "Weights", ">SRAM", ">Cycles"), rows)
    remark = "Estimates for its whole cascade; * is the one chosen."
    if hidden := len(everything) - len(shown):
        remark += f" --verbose adds {hidden} that are both larger and slower than one here."
    return Group(facts, section("Alternatives", alternatives, prose(remark, "dim")))


def _is_best(own: Alternative, everything: list[Alternative]) -> bool:
    """Among those of its mode, so that rolling and recompute can be compared."""
    return not any(
        other.mode is own.mode and other.sram_bytes <= own.sram_bytes and other.cycles < own.cycles
        for other in everything
    )


def _facts(plan: Plan, part: PartEntry) -> list[tuple[str, str]]:
    names = shorten(plan.tensors[index].name for index in (*part.inputs, *part.outputs))

    def describe(tensor_id: int) -> str:
        tensor = plan.tensors[tensor_id]
        kind = "constant " if tensor.is_constant else ""
        return f"{names[tensor.name]} ({kind}{dims(tensor.shape)} {tensor.dtype})"

    rows = [("Name", part.name)]
    for tensor_id, read in zip(part.inputs, part.read_bytes, strict=False):
        rows += [("Reads", f"{read:,} bytes of {describe(tensor_id)}")] if read else []
    rows.append(
        ("Writes", f"{part.write_bytes:,} bytes of {', '.join(map(describe, part.outputs))}")
    )
    if part.target == "inline":
        return [*rows, ("Runs", "not at all: its tensors are views of one another")]
    total = plan.summary.cycles + plan.summary.cpu_cycles
    cost = f"{part.cycles:,} cycles ({share(part.cycles, total)} of all), {part.macs:,} MACs"
    if part.target == "cpu":
        return [*rows, ("Takes", f"roughly {cost}"), ("Runs", f"on the CPU: {part.reason}")]
    weights = f", weights {weights_place(part.weights)}" if part.weights else ""
    rows += [
        ("Takes", f"{cost}; bound by {part.bound}"),
        ("Runs", f"stripe {dims(part.stripe)}, block {dims(part.block)}, {part.mode}{weights}"),
    ]
    for cascade in (cascade for cascade in plan.cascades if part.id in cascade.parts):
        company = f"Parts {id_ranges(cascade.parts)}" if len(cascade.parts) > 1 else "alone"
        rows.append(("Cascade", f"{company}, in {cascade.sram_bytes:,} bytes"))
        rows.append(("It ends", cascade.ends_because))
    return rows
