"""Holds a replayed program against what Arm's compilers emit.

A plan or file that claims to keep within that set fails if it does not. One that was made with
--allow-unproven, or before there was such a set, passes with every construct named.
"""

from collections.abc import Iterator

from cascader.backends.neighbours import MERELY_EARLIER
from cascader.backends.proven import proven_set, unproven_in_program
from cascader.backends.safety import unsafe_steps
from cascader.checker.machine import Machine
from cascader.device.description import Npu
from cascader.errors import VerificationError

UNAWAITED = "data from a DMA, with no DMA_WAIT that covers it"


def unproven_in(machine: Machine, *, must_be_none: bool, is_plan: bool = False) -> tuple[str, ...]:
    """Each construct outside the set, with how many steps use it. The machine has run them.

    A plan is judged as it will be compiled, which lowers a block dependency to Vela's.
    """
    found = (unsafe_steps if is_plan else unproven_in_program)(machine.npu, machine.program)
    if unawaited := machine.pipeline.unawaited:
        found[UNAWAITED] = sorted(unawaited)
    # Vela's older core goes by what each job reads, as the check of hazards has just done. It
    # differs only in rounding those reads outwards, so a step that keeps to them is no fault.
    tolerated = MERELY_EARLIER if machine.npu.traits.has_older_compiler else None
    faults = [each for each in found.items() if each[0] != tolerated]
    if faults and must_be_none:
        construct, (first, *_) = min(faults, key=lambda item: item[1][0])
        raise VerificationError(
            f"Arm's compilers never emit what {machine.label(first)} uses, so it is unproven: "
            f"{construct}. Plan again, or admit it with --allow-unproven."
        )
    return tuple(
        f"{construct} ({len(steps):,} step{'s' * (len(steps) > 1)})"
        for construct, steps in found.items()
    )


def checked_as_proven(npu: Npu, unproven: tuple[str, ...]) -> Iterator[str]:
    if not unproven and proven_set(npu) is not None:
        yield "Proven: each step combines its settings, and follows the last, as some of Vela's do."
