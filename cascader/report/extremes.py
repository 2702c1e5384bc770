"""Says when a plan lies so far out on the frontier that few would want it."""

from collections.abc import Callable, Iterator

from cascader.commands.planning import BALANCED_MARGIN
from cascader.program.plan_file import FrontierPoint, Plan
from cascader.report.wording import share, size

_MUCH_SLOWER, _MUCH_MORE_FLASH, _MUCH_MORE_SRAM = 2.0, 1.25, 1.5


def extremes(plan: Plan, asking_for: Callable[[FrontierPoint], str]) -> Iterator[str]:
    own = plan.point
    if (own,) == plan.frontier[:1]:
        yield from _too_small(plan, asking_for)
    elif (own,) == plan.frontier[-1:]:
        yield from _too_large(plan)


def _too_small(plan: Plan, asking_for: Callable[[FrontierPoint], str]) -> Iterator[str]:
    own = plan.point

    def slower(other: FrontierPoint) -> float:
        return _time(own) / _time(other)

    def costs(other: FrontierPoint) -> list[str]:
        more_flash = plan.summary.flash_bytes - (other.flash_bytes or plan.summary.flash_bytes)
        much_more = more_flash > (other.flash_bytes or 0) * (_MUCH_MORE_FLASH - 1)
        return [
            *[f"{slower(other):.1f} times the time"] * (slower(other) >= _MUCH_SLOWER),
            *[f"{size(max(more_flash, 0))} more flash"] * much_more,
        ]

    if other := next(filter(costs, plan.frontier[1:]), None):
        fastest = slower(plan.frontier[-1])
        yield (
            f"The smallest plan is an extreme: against {asking_for(other)} it saves"
            f" {size(other.total_sram_bytes - own.total_sram_bytes)} of SRAM"
            f" for {' and '.join(costs(other))}."
            + f" It takes {fastest:.0f} times as long as the fastest."
            * (fastest > 2 * slower(other))
            + " --optimise balanced avoids both extremes."
        )


def _too_large(plan: Plan) -> Iterator[str]:
    own, total = plan.summary, _time(plan.point)
    for other in plan.frontier:
        more_cycles = _time(other) - total
        as_compact = (other.flash_bytes or 0) <= own.flash_bytes * (1 + BALANCED_MARGIN)
        as_good = as_compact and more_cycles <= total * BALANCED_MARGIN
        if (
            as_good
            and more_cycles > 0
            and own.total_sram_bytes >= other.total_sram_bytes * _MUCH_MORE_SRAM
        ):
            yield (
                "The fastest plan is an extreme: it spends"
                f" {size(own.total_sram_bytes - other.total_sram_bytes)} of SRAM on"
                f" {share(more_cycles, total)} of the time. --optimise balanced takes"
                f" {size(other.total_sram_bytes)}."
            )
            return


def _time(point: FrontierPoint) -> int:
    return max(point.cycles + point.cpu_cycles, 1)
