"""The frontier and memory over time, drawn in characters."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
from rich.text import Text

from cascader.device.description import Device
from cascader.integers import Ints
from cascader.program.plan_file import Point
from cascader.report.wording import duration, size

AXIS_COLUMNS = 12
POINT, CHOSEN = "●", "◆"
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_STYLES = {POINT: "cyan", CHOSEN: "bold green", "─": "dim"}


def frontier_chart(
    points: Sequence[Point], chosen: Point, device: Device, columns: int, rows: int
) -> Text:
    """A staircase, since a budget between two points buys the smaller one's speed."""
    points = sorted({*points, chosen}, key=lambda point: point.sram_bytes)
    width = columns - AXIS_COLUMNS
    least, most = points[0].sram_bytes, points[-1].sram_bytes
    # Dedicated SRAM can go unused, and a log scale has no 0.
    origin = least or points[1].sram_bytes // 2
    slowest, fastest = max(p.cycles for p in points), min(p.cycles for p in points)

    def cell(point: Point) -> tuple[int, int]:
        return (
            round((1 - _log_position(point.cycles, fastest, slowest)) * (rows - 1)),
            round(_log_position(max(point.sram_bytes, origin), origin, most) * (width - 1)),
        )

    grid = [[" "] * width for _ in range(rows)]
    cells = [cell(point) for point in points]
    for (row, left), (_, right) in zip(cells, [*cells[1:], cells[-1]], strict=True):
        grid[row][left:right] = "─" * (right - left)
    for row, column in cells:
        grid[row][column] = POINT
    row, column = cell(chosen)
    grid[row][column] = CHOSEN
    lines = [
        Text.assemble(*(("".join(run), _STYLES.get(mark, "")) for mark, run in groupby(line)))
        for line in grid
    ]
    top, bottom = (duration(device.seconds(cycles)) for cycles in (slowest, fastest))
    return _framed(lines, (top, bottom), (size(least), size(most)), width)


def _log_position(value: int, least: int, most: int) -> float:
    """From 0 to 1. On a linear scale one extreme point would squeeze the rest into a corner."""
    low, own, high = np.log1p([least, value, most])
    return float((own - low) / (high - low)) if high > low else 0.0


def memory_chart(used_bytes: Ints, ends: Ints, device: Device, columns: int, rows: int) -> Text:
    """Each column is the most in use during its slice of time, so no peak is too brief to show."""
    width = columns - AXIS_COLUMNS
    ends = np.maximum.accumulate(ends)
    edges = np.linspace(0, ends[-1], width + 1)
    firsts = np.searchsorted(ends, edges[:-1], side="right").clip(max=len(ends) - 1)
    lasts = np.searchsorted(ends, edges[1:], side="right")
    tallest = [
        used_bytes[first : last + 1].max() for first, last in zip(firsts, lasts, strict=True)
    ]
    peak = int(used_bytes.max())
    eighths = np.ceil(np.array(tallest) / max(1, peak) * rows * 8).astype(int)
    lines = [
        Text("".join(_EIGHTHS[fill] for fill in (eighths - row * 8).clip(0, 8)), "cyan")
        for row in reversed(range(rows))
    ]
    return _framed(lines, (size(peak), "0"), ("0", duration(device.seconds(ends[-1]))), width)


def _framed(
    lines: Sequence[Text], top_bottom: tuple[str, str], left_right: tuple[str, str], width: int
) -> Text:
    labels = {0: top_bottom[0], len(lines) - 1: top_bottom[1]}
    margin = AXIS_COLUMNS - 2
    framed = [
        Text.assemble(
            (f"{labels.get(row, ''):>{margin}} {'┤' if row in labels else '│'}", "dim"), line
        )
        for row, line in enumerate(lines)
    ]
    left, right = left_right
    axis = f" {right}".rjust(width - len(left) - 1, "─")
    framed.append(Text(f"{'':{margin}} └{left} {axis}", "dim"))
    return Text("\n", no_wrap=True, overflow="crop").join(framed)
