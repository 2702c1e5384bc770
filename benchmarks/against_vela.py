"""Our plans in the SRAM of Vela's two schedules, with both tools timed by our cycle model.

    python -m benchmarks.against_vela MODELS [NAME...] [--system NAME]... [--cache FOLDER]
        [--integer-io] [--techniques] [--picture NAME.svg]

Every plan behind a figure is verified first. A model that fails is listed, and it exits with 1
then, or if a target is missed.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, get_args

import cascader
from benchmarks.common import SYSTEMS, by_vela, device_of, heading, means, models_of, row
from cascader.commands.comparing import VelaResult, VelaRun, recost
from cascader.commands.planning import Planner
from cascader.device.description import Device
from cascader.options import ReadOptions, SearchOptions, Technique
from cascader.program.plan_file import Plan, Point
from cascader.report.frontier_svg import render_frontier_svg


class Peer(NamedTuple):
    size: VelaResult
    performance: VelaResult


class Ratios(NamedTuple):
    """Ours divided by Vela's. The last two are of our smallest plan and its Size schedule."""

    least_sram: float = math.inf
    cycles_in_size_sram: float = math.inf
    cycles_in_performance_sram: float = math.inf
    smallest_cycles: float = math.inf
    smallest_flash: float = math.inf


HEADINGS = (
    "Least SRAM",
    "Cycles in Size's SRAM",
    "Cycles in Performance's",
    "Smallest: cycles",
    "Smallest: flash",
)
MOST_MEANS = {
    "u55-256": Ratios(0.47, 0.56, 0.71),
    "u55-128": Ratios(0.75),
    "u65-512": Ratios(0.75),
    "u85-256": Ratios(0.50),
}
MOST_CYCLES = {  # of any model, in either budget
    **dict.fromkeys(("u55-256", "himax-we2", "nxp-imx93"), 1.02),
    **dict.fromkeys(("u85-256", "corstone-320"), 1.05),
}
MOST_SRAM_WITH_INTEGER_IO = 0.35


def peer_of(model: Path, device: Device, cache: Path | None) -> Peer:
    outputs = (by_vela(model, device, goal, VelaRun(), cache) for goal in Peer._fields)
    return Peer(*(recost(output, device) for output in outputs))


def rivals(planner: Planner, vela: Peer) -> list[Plan]:
    """The smallest plan, and those for Vela's budgets. Raises LimitError if one has none."""
    return [planner.choose(None, "size"), *(planner.choose(each.sram_bytes) for each in vela)]


def ratios(plans: list[Plan], vela: Peer) -> Ratios:
    smallest, in_size, in_performance = (plan.summary for plan in plans)
    return Ratios(
        max(smallest.sram_bytes, 1) / max(vela.size.sram_bytes, 1),
        in_size.cycles / vela.size.recosted_cycles,
        in_performance.cycles / vela.performance.recosted_cycles,
        smallest.cycles / vela.size.recosted_cycles,
        smallest.flash_bytes / vela.size.flash_bytes,
    )


def above_bounds(plan: Plan) -> tuple[float, float]:
    """The ends of the frontier, as multiples of the lower bounds."""
    least, bound = max(plan.frontier[0].sram_bytes, 1), plan.lower_bound
    return least / max(bound.sram_bytes, 1), plan.frontier[-1].cycles / max(bound.cycles, 1)


def draw(path: Path, planner: Planner, vela: Peer) -> None:
    marks = {
        f"Vela, {goal.title()}": Point(result.sram_bytes, result.recosted_cycles)
        for goal, result in vela._asdict().items()
    }
    title = f"{path.stem} on {planner.device.name}"
    svg = render_frontier_svg(planner.frontier, planner.device, marks, title=title)
    path.write_text(svg, encoding="utf-8")


def compared(models: list[Path], system: str, arguments: argparse.Namespace) -> Iterator[str]:
    """Prints a table, and yields what fails or misses a target."""
    heading(system, "Vela, bytes", "Ours, bytes", *HEADINGS, "SRAM / bound", "Cycles / bound")
    device, results = device_of(system), []
    for model in models:
        try:
            vela = peer_of(model, device, arguments.cache)
            planner = Planner(model, device, ReadOptions(integer_io=arguments.integer_io))
            plans = rivals(planner, vela)
            for plan in {id(each): each for each in plans}.values() if arguments.verify else ():
                if not cascader.verify(model, plan).bit_exact:
                    yield f"{model.stem} is not bit-exact in {plan.summary.sram_bytes:,} bytes"
        except cascader.CascaderError as error:
            yield f"{model.stem} failed: {error}"
            continue
        found = ratios(plans, vela)
        results.append((*found, *above_bounds(plans[0])))
        row(model.stem, vela.size.sram_bytes, plans[0].summary.sram_bytes, *results[-1])
        yield from (f"{model.stem} {miss}" for miss in misses(found, system, arguments.integer_io))
        if arguments.picture and arguments.picture.stem == model.stem:
            draw(arguments.picture, planner, vela)
    mean = means(results)
    row(f"**Geometric mean of {len(results)}**", "", "", *(f"{each:.3f}" for each in mean))
    row("**Worst**", "", "", *map(max, zip(*results, strict=True)))
    for title, found, most in zip(HEADINGS, mean, MOST_MEANS.get(system, ()), strict=False):
        if found > most and not arguments.names:
            yield f"{title} is {found:.3f}, over {most}"


def misses(found: Ratios, system: str, integer_io: bool) -> Iterator[str]:
    cycles = max(found.cycles_in_size_sram, found.cycles_in_performance_sram)
    if integer_io and found.least_sram > MOST_SRAM_WITH_INTEGER_IO:
        yield f"needs {found.least_sram:.2f} of Vela's SRAM"
    if not integer_io and cycles > MOST_CYCLES.get(system, math.inf):
        yield f"takes {cycles:.3f} of Vela's cycles"


def techniques(models: list[Path], system: str, cache: Path | None) -> None:
    """A model that no longer fits Vela's SRAM is counted with its smallest plan."""
    heading("Without", *HEADINGS[:3])
    device = device_of(system)
    peers = {model: peer_of(model, device, cache) for model in models}
    settings = {"(nothing)": (ReadOptions(), SearchOptions())}
    settings |= {
        f"`{t}`": (ReadOptions(), SearchOptions(without=(t,))) for t in get_args(Technique)
    }
    settings["The rewrites"] = ReadOptions(rewrites=("u85",)), SearchOptions()
    for title, options in settings.items():
        results = []
        for model, vela in peers.items():
            planner = Planner(model, device, *options)
            least = planner.frontier[0].sram_bytes
            plans = [
                planner.choose(max(size, least)) for size in (0, *(v.sram_bytes for v in vela))
            ]
            results.append(ratios(plans, vela)[:3])
        row(title, *(f"{m:.3f}" for m in means(results)))


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", help="in MODELS, or paths; default: the benchmark set")
    parser.add_argument("--system", action="append", choices=SYSTEMS, help="default: u55-256")
    parser.add_argument("--cache", type=Path, help="keeps Vela's output between runs")
    parser.add_argument("--verify", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--integer-io", action="store_true", help="ours alone; Vela has none")
    parser.add_argument("--techniques", action="store_true", help="what each one gains, instead")
    parser.add_argument("--picture", type=Path, help="draw the model that this file is named after")
    arguments = parser.parse_args()
    models, missed = models_of(arguments.models, arguments.names), []
    for system in arguments.system or ["u55-256"]:
        if arguments.techniques:
            techniques(models, system, arguments.cache)
        else:
            missed += [f"{system}: {miss}" for miss in compared(models, system, arguments)]
    print(*(f"MISSED on {miss}" for miss in missed), sep="\n")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
