"""The frontier as an SVG chart, for the HTML page or on its own."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from cascader.device.description import Device
from cascader.names import printable
from cascader.program.plan_file import Point
from cascader.report.templating import fill
from cascader.report.wording import duration, size

_WIDTH, _MOST_HEIGHT = 640, 340
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 16, 14, 44  # margins
_TITLE_HEIGHT, _LABEL_HEIGHT = 24, 14
_LOGARITHMIC_RATIO = 6  # between the largest and the least value
_MOST_TICKS, _TICK_PIXELS = 8, 36
_NEAR_BUDGET = 2  # times the largest plan; the axis stretches to show a budget up to there


class _Spot(NamedTuple):
    x: float
    y: float
    text: str


class _PixelScale:
    """Maps values to pixels, with a margin. It is logarithmic if they differ widely."""

    def __init__(self, values: Sequence[float], first_pixel: int, last_pixel: int) -> None:
        least, most = min(values), max(values)
        self.is_logarithmic = least > 0 and most > least * _LOGARITHMIC_RATIO
        self._warp = math.log if self.is_logarithmic else float
        low, high = self._warp(least), self._warp(most)
        margin = 0.07 * (high - low or high or 1)
        self._low, self._high = low - margin, high + margin
        self._first_pixel, self._pixels = first_pixel, last_pixel - first_pixel

    def pixel(self, value: float) -> float:
        fraction = (self._warp(value) - self._low) / (self._high - self._low)
        return round(self._first_pixel + fraction * self._pixels, 1)

    def ticks(self) -> list[tuple[float, str]]:
        """The pixel and label of some round values."""
        most = min(_MOST_TICKS, abs(self._pixels) // _TICK_PIXELS)
        if self.is_logarithmic:
            values = _round_values(math.exp(self._low), math.exp(self._high))
            values = values[:: math.ceil(len(values) / most)]
        else:
            least_step = (self._high - self._low) / (most - 1)
            step = _round_values(least_step, 10 * least_step)[0]
            first, last = math.ceil(max(0, self._low) / step), math.floor(self._high / step)
            values = [count * step for count in range(first, last + 1)]
        return [(self.pixel(value), f"{value:,.8g}") for value in values]


def render_frontier_svg(
    frontier: Sequence[Point],
    device: Device,
    marks: Mapping[str, Point] | None = None,
    *,
    title: str = "",
    width: int = _WIDTH,
    budget_bytes: int | None = None,
) -> str:
    """NPU time against SRAM. `marks` are further points, each drawn with its label."""
    marks = marks or {}

    def position(point: Point) -> tuple[float, float]:
        return point.sram_bytes / 1024, device.seconds(point.cycles) * 1e3

    kibibytes, milliseconds = zip(*map(position, [*frontier, *marks.values()]), strict=True)
    top = _TOP + _TITLE_HEIGHT * bool(title)
    height = min(_MOST_HEIGHT, width * 7 // 8)
    right, bottom = width - _RIGHT, height - _BOTTOM
    limit = None if budget_bytes is None else budget_bytes / 1024
    near = [limit] if limit and limit <= _NEAR_BUDGET * max(kibibytes) else []
    across, up = (
        _PixelScale([*kibibytes, *near], _LEFT, right),
        _PixelScale(milliseconds, bottom, top),
    )

    def spot(point: Point, text: str) -> _Spot:
        x, y = position(point)
        return _Spot(across.pixel(x), up.pixel(y), printable(text))

    marked = [spot(point, label) for label, point in marks.items()]
    return fill(
        "frontier.svg",
        title=printable(title),
        width=width,
        height=height,
        plot={"left": _LEFT, "right": right, "top": top, "bottom": bottom},
        budget=None if budget_bytes is None else f"budget {size(budget_bytes)}",
        budget_x=across.pixel(near[0]) if near else None,
        across=across,
        up=up,
        points=[
            spot(p, f"{size(p.sram_bytes)}, {duration(device.seconds(p.cycles))}") for p in frontier
        ],
        marks=marked,
        labels=_spread_out(marked),
    )


def _round_values(low: float, high: float) -> list[float]:
    """1, 2 and 5 times the powers of ten, between two values."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    values = (digit * 10.0**power for power, digit in itertools.product(powers, (1, 2, 5)))
    return [value for value in values if low <= value <= high]


def _spread_out(spots: Sequence[_Spot]) -> list[_Spot]:
    """Labels go beside their marks, or higher where they would cover one another."""
    labels: list[_Spot] = []
    for spot in sorted(spots, key=lambda spot: -spot.y):
        near = [label.y for label in labels if abs(label.x - spot.x) < _WIDTH / 4]
        labels.append(
            spot._replace(y=round(min([spot.y + 4 + _LABEL_HEIGHT, *near]) - _LABEL_HEIGHT, 1))
        )
    return labels
