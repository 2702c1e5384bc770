"""Vela's two results beside our frontier."""

from rich.console import Group
from rich.text import Text

from cascader.commands.comparing import Comparison, Objective, VelaResult
from cascader.program.plan_file import Point
from cascader.report.premises import describe_device, describe_margin
from cascader.report.tables import bullets, prose, section, table
from cascader.report.wording import counted, duration, size


def render_comparison(comparison: Comparison) -> Group:
    device, vela = comparison.device, comparison.vela
    findings = [
        _least_sram(comparison.frontier[0], vela["size"]),
        *(_in_equal_sram(objective, result, comparison) for objective, result in vela.items()),
    ]
    assumptions = [
        describe_device(device),
        "Cycles are the NPU's, by our model for both compilers. Vela's estimate is by its own.",
        describe_margin(device),
        *comparison.notes,
    ]
    return Group(
        prose(f"{comparison.model} on {device.board or device.name}", "bold"),
        bullets(findings),
        _frontier(comparison),
        section("Assumptions", bullets(assumptions)),
    )


def _against(ours: int, theirs: int) -> str:
    return f" ({ours / theirs:.2f}x)" if theirs else ""


def _least_sram(ours: Point, vela: VelaResult) -> str:
    return (
        f"The least SRAM is {size(ours.sram_bytes)}, against Vela's {size(vela.sram_bytes)}"
        f"{_against(ours.sram_bytes, vela.sram_bytes)}."
    )


def _in_equal_sram(objective: Objective, vela: VelaResult, comparison: Comparison) -> str:
    ours = comparison.in_equal_sram[objective]
    place = f"In the {size(vela.sram_bytes)} of Vela's {objective.capitalize()}"
    if ours is None:
        return f"{place}, no plan of ours fits."
    if comparison.cpu_operators != vela.cpu_operators:  # the NPU then does other work for each
        return (
            f"{place}, we take {ours.cycles:,} cycles and leave"
            f" {counted(comparison.cpu_operators, 'operator')} to the CPU. Vela takes"
            f" {vela.recosted_cycles:,} and leaves {vela.cpu_operators}: other work for the NPU."
        )
    return (
        f"{place}, we take {ours.cycles:,} cycles against {vela.recosted_cycles:,}"
        f"{_against(ours.cycles, vela.recosted_cycles)}."
    )


def _frontier(comparison: Comparison) -> Group:
    points = (*comparison.frontier, *filter(None, comparison.in_equal_sram.values()))
    entries = [*{(point.sram_bytes, point.cycles, "Cascader", "") for point in points}]
    entries += [
        (
            result.sram_bytes,
            result.recosted_cycles,
            f"Vela {name.capitalize()}",
            f"{result.cycles:,}",
        )
        for name, result in comparison.vela.items()
    ]
    rows = []
    for sram_bytes, cycles, compiler, estimate in sorted(entries):
        time = duration(comparison.device.seconds(cycles))
        cells = (compiler, f"{sram_bytes:,}", f"{cycles:,}", time, estimate)
        rows.append([Text(cell, "bold" if estimate else "") for cell in cells])
    headers = ("Plan", ">SRAM bytes", ">Cycles", ">Time", ">Vela's estimate")
    return section("Frontier", table(headers, rows))
