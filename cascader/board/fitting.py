"""Fits the figures of a device's memories, so that our timeline gives the cycles that were counted.

The timeline takes the longest of several limits, so a figure often has no effect near one value
and all of it near another. Descent alone would stall there: each round first tries every figure
over its whole range. Figures are held as the logarithm of their ratio to the vendor's.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from cascader.device.description import Device
from cascader.program.steps import Program
from cascader.program.timeline import time_program

Floats = NDArray[np.float64]

FITTED_STEPS = 400  # about the most of one model that is quick: each try times them all again
_BUSES = ("sram_bus", "constant_bus", "arena_bus")
# In the order in which they are given back to the vendor's value, where either of two would do.
_READS = ("max_reads", "read_latency_cycles", "bytes_per_cycle")
_WRITES = ("max_writes", "write_latency_cycles")
_WIDEST = math.log(256)  # a vendor's file may give no latency, which then counts as 1
_JUMPS = np.log([1 / 16, 1 / 4, 1 / 2, 2, 4, 16])
_NUDGE = 0.03  # for slopes: enough to get over the timeline's rounding
_PULL = 0.002  # towards the vendor's figure, which decides only where nothing else does
_LEAST_NOISE = 0.003
_SIGNIFICANT = 9  # variances: three standard deviations


class Measurement(NamedTuple):
    program: Program
    cycles: float
    is_held_out: bool
    overhead_cycles: float = 0  # that were taken off its count, and left their noise behind


class Figure(NamedTuple):
    bus: str  # the first of the device's fields that holds it
    field: str


class FittedFigures(NamedTuple):
    device: Device
    undetermined: tuple[Figure, ...]  # other values would fit as well, so they are left alone


def figures_of(device: Device) -> list[Figure]:
    buses = {getattr(device, name): name for name in reversed(_BUSES)}
    written = (device.sram_bus, device.arena_bus)
    fields = (_WRITES[0], _READS[0], _WRITES[1], *_READS[1:])
    return [
        Figure(name, field)
        for field in fields
        for bus, name in buses.items()
        if field in _READS or bus in written
    ]


def relative_errors(device: Device, measurements: Sequence[Measurement]) -> Floats:
    return np.array([time_program(m.program, device).cycles / m.cycles - 1 for m in measurements])


def rough_fit(device: Device, measurements: Sequence[Measurement]) -> Device:
    """Figures that give these cycles, though they may not be the only ones that do."""
    problem = _LeastSquares(device, measurements)
    return problem.device_at(problem.with_speeds_solved(), is_final=True)


def fit(device: Device, measurements: Sequence[Measurement]) -> FittedFigures:
    problem = _LeastSquares(device, measurements)
    free = list(range(len(problem.figures)))
    # Limits on outstanding transfers can mimic a latency, so they are freed last.
    best = problem.solved(problem.with_speeds_solved(), free)
    spare = max(len(measurements) - len(free), 1)
    bar = _SIGNIFICANT * max(problem.misfit(best) / spare, _LEAST_NOISE**2)
    for index in tuple(free):
        others = [n for n in free if n != index]
        without = problem.descended(_moved(best, index, -best[index]), others, steps=4)
        if problem.misfit(without) < problem.misfit(best) + bar:
            best, free = without, others
    best = problem.whole(best, free)
    kept = [n for n in range(len(best)) if n not in free]
    loose = (
        n
        for n in kept
        if any(
            problem.misfit(_moved(best, n, by)) < problem.misfit(best) + bar for by in (-0.5, 0.5)
        )
    )
    return FittedFigures(
        problem.device_at(best, is_final=True), tuple(problem.figures[n] for n in loose)
    )


def _moved(point: Floats, index: int, by: float) -> Floats:
    moved = point.copy()
    moved[index] = np.clip(moved[index] + by, -_WIDEST, _WIDEST)
    return moved


class _LeastSquares:
    def __init__(self, device: Device, measurements: Sequence[Measurement]) -> None:
        self.device, self.measurements, self.figures = device, measurements, figures_of(device)
        self._given = np.array([getattr(getattr(device, b), field) for b, field in self.figures])
        self._trust = np.array([m.cycles / (m.cycles + m.overhead_cycles) for m in measurements])
        self._known: dict[bytes, Floats] = {}

    def _values(self, point: Floats) -> Floats:
        values: Floats = np.where(
            point == 0, self._given, np.maximum(self._given, 1e-3) * np.exp(point)
        )
        return values

    def device_at(self, point: Floats, *, is_final: bool = False) -> Device:
        """Until it is final, counts and cycles are not whole."""
        buses = {name: getattr(self.device, name) for name in _BUSES}
        for (name, field), value in zip(self.figures, self._values(point).tolist(), strict=True):
            if field != "bytes_per_cycle":
                value = max(value, field.startswith("max_"))
                value = round(value) if is_final else value
            elif is_final and value != getattr(getattr(self.device, name), field):
                value = float(f"{value:.4g}")
            for alias in _BUSES:
                if getattr(self.device, alias) == getattr(self.device, name):
                    buses[alias] = replace(buses[alias], **{field: value})
        return replace(self.device, **buses)

    def residuals(self, point: Floats) -> Floats:
        if (key := point.tobytes()) not in self._known:
            errors = np.log1p(relative_errors(self.device_at(point), self.measurements))
            self._known[key] = np.concatenate([errors * self._trust, _PULL * point])
        return self._known[key]

    def misfit(self, point: Floats) -> float:
        return float(np.square(self.residuals(point)).sum())

    def with_speeds_solved(self) -> Floats:
        speeds = [n for n, each in enumerate(self.figures) if not each.field.startswith("max_")]
        return self.solved(np.zeros(len(self.figures)), speeds)

    def solved(self, point: Floats, free: list[int]) -> Floats:
        for _ in range(4):
            before = self.misfit(point)
            for index in reversed(free):
                jumps = (_moved(point, index, by) for by in _JUMPS)
                point = min(point, *jumps, key=self.misfit)
            point = self.descended(point, free)
            if self.misfit(point) > 0.8 * before:
                break
        return point

    def descended(self, point: Floats, free: list[int], steps: int = 10) -> Floats:
        """Levenberg and Marquardt's method, on the figures that are `free`."""
        for _ in range(steps if free else 0):
            here = self.residuals(point)
            slopes = (
                np.array([self.residuals(_moved(point, n, _NUDGE)) - here for n in free]) / _NUDGE
            )
            before = self.misfit(point)
            for damping in (1e-3, 3e-2, 1, 30):
                step = np.linalg.solve(
                    slopes @ slopes.T + damping * np.eye(len(free)), -slopes @ here
                )
                moved = point.copy()
                moved[free] = np.clip(point[free] + step.clip(-1, 1), -_WIDEST, _WIDEST)
                if self.misfit(moved) < before:
                    point = moved
                    break
            if self.misfit(point) > 0.97 * before:
                break
        return point

    def whole(self, point: Floats, free: list[int]) -> Floats:
        """With each count rounded in turn, and the figures after it fitted to that."""
        for position, index in enumerate(free):
            if self.figures[index].field.startswith("max_"):
                value = self._values(point)[index]
                point = _moved(point, index, math.log(max(round(value), 1) / value))
                point = self.descended(point, free[position + 1 :], steps=3)
        return point
