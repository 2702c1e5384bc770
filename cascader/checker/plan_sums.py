"""The figures that a plan claims, against what its buffers span and the replay counted."""

from collections.abc import Mapping

from cascader.checker.findings import quoted
from cascader.checker.traffic import Traffic
from cascader.device.memory import Memory
from cascader.errors import VerificationError
from cascader.operators.rows import PAUSE
from cascader.program.plan_file import Plan
from cascader.program.steps import CpuStep


def claimed_sizes(plan: Plan) -> Mapping[Memory, int]:
    """The size of each memory by the summary, which must be just where its buffers end."""
    summary = plan.summary
    sizes = {
        Memory.SRAM: summary.sram_bytes,
        Memory.FLASH: summary.flash_bytes - summary.command_bytes,
        Memory.DRAM: summary.dram_bytes,
        Memory.IO: summary.io_bytes,
    }
    for memory, size in sizes.items():
        claim = f"The summary's {memory}_bytes leaves {size:,} bytes for buffers"
        held = [buffer for buffer in plan.buffers if buffer.memory is memory]
        last = max(held, key=lambda buffer: buffer.offset + buffer.size, default=None)
        end = last.offset + last.size if last else 0
        if last and end > size:
            name = "" if last.tensor is None else f" ({quoted(plan.tensors[last.tensor].name)})"
            raise VerificationError(f"{claim}, but buffer {last.id}{name} ends at {end:,}.")
        if end != size:
            raise VerificationError(f"{claim}, but they end at {end:,}.")
    if sizes[Memory.DRAM] and not plan.device.dedicated_sram:
        raise VerificationError("The plan has buffers in dram, which its device does not have.")
    # Resource variables are held apart in any case, and only the CPU's steps reach them.
    accesses = (s for s in plan.steps if isinstance(s, CpuStep) and s.op.endswith("_variable"))
    variables = {span.buffer for step in accesses for span in (*step.reads, *step.writes)}
    apart = {buffer.id for buffer in plan.buffers if buffer.memory is Memory.IO and buffer.size}
    if apart - variables and not plan.search.separate_io_regions:
        raise VerificationError("The plan has buffers in io, without separate_io_regions.")
    return sizes | {Memory.STREAM: plan.program.extent_bytes(Memory.STREAM)}


def check_sums(plan: Plan, totals: Traffic) -> None:
    summary = plan.summary
    for key, counted in vars(totals).items():
        if (claimed := getattr(summary, key)) != counted:
            raise VerificationError(
                f"The summary's {key} is {claimed:,}, but the replay counted {counted:,}."
            )
    sums = {
        "macs": sum(part.macs for part in plan.parts),
        "cycles": sum(part.cycles for part in plan.parts if part.target != "cpu"),
        "cpu_cycles": sum(part.cycles for part in plan.parts if part.target == "cpu")
        + sum(s.cycles for s in plan.steps if isinstance(s, CpuStep) and s.op == PAUSE),
    }
    for key, total in sums.items():
        if (claimed := getattr(summary, key)) != total:
            raise VerificationError(
                f"The summary's {key} is {claimed:,}, but its Parts add up to {total:,}."
            )
    _check_arena(plan)


def _check_arena(plan: Plan) -> None:
    """An older plan claims none."""
    claimed, parts = plan.summary.arena_bytes, plan.runtime and plan.runtime.arena
    needed = max(plan.program.extent_bytes(plan.device.arena), parts.total_bytes if parts else 0)
    if 0 < claimed < needed:
        raise VerificationError(
            f"The summary's arena_bytes is {claimed:,}, but its parts take {needed:,}."
        )
