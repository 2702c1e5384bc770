"""A gate for CI: how far a plan may grow beyond an earlier one."""

from collections.abc import Mapping

from cascader.application.document import ApplicationPlan
from cascader.errors import LimitError
from cascader.program.plan_file import Plan


def check_regressions(
    old: Plan | ApplicationPlan, new: Plan | ApplicationPlan, most_percent: float
) -> None:
    before, after = gated_figures(old), gated_figures(new)
    grown = [
        f"{name} grew from {before[name]:,} to {after[name]:,}"
        + (f" (+{100 * (after[name] / before[name] - 1):.3g}%)." if before[name] else ".")
        for name in before
        if name in after and 100 * (after[name] - before[name]) > most_percent * before[name]
    ]
    if grown:
        raise LimitError("\n".join([f"--max-regression {most_percent:g}% is missed.", *grown]))


def gated_figures(plan: Plan | ApplicationPlan) -> Mapping[str, int]:
    """An older plan file does not know its total of SRAM, which is then left out."""
    if isinstance(plan, ApplicationPlan):
        return {
            "SRAM bytes": plan.summary.sram_bytes,
            "Flash bytes": plan.summary.flash_bytes,
            "NPU cycles a second": round(plan.summary.npu_load * plan.device.clock_hz),
        }
    own = plan.summary
    return {
        "SRAM bytes": own.sram_bytes,
        **({"SRAM bytes in all": own.total_sram_bytes} if own.total_sram_bytes else {}),
        "Flash bytes": own.flash_bytes,
        "Cycles": own.cycles + own.cpu_cycles,
    }
