"""What the partitioner says, in PyTorch's names and its own arguments."""

import re
from collections.abc import Callable, Mapping

from cascader.commands.delegating.contest import Decision, Entrant

_ARGUMENTS = {"--sram": "sram_bytes", "--max-flash": "flash_bytes"}
_FLAG = re.compile(rf"({'|'.join(_ARGUMENTS)})(?: (\d+))?")
_NO_ARGUMENT = re.compile(r"; --allow-unproven admits it| --allow-unproven admits it\.")
_NAME = re.compile(r"\b\w+\b")


def in_torch_terms(message: str, origins: Mapping[str, str]) -> str:
    """`origins` says what in the user's model each TOSA tensor comes from."""

    def argument(flag: re.Match[str]) -> str:
        return _ARGUMENTS[flag[1]] + (f"={flag[2]}" if flag[2] else "")

    def origin(word: re.Match[str]) -> str:
        return origins.get(word[0], word[0]) if "_" in word[0] else word[0]

    return _NAME.sub(origin, _FLAG.sub(argument, _NO_ARGUMENT.sub("", message)))


def line_of(decision: Decision, origins: Mapping[str, str]) -> str:
    """Our figures beside Vela's, or Vela's and why they stand."""
    ours, velas = decision.ours, decision.velas
    if decision.reason is None:
        compiler, figures = "Cascader", _figures(decision.winner, velas, "Vela")
        end = "." if velas else ". Vela cannot compile it."
    else:
        compiler, figures = "Vela", _figures(decision.winner, ours, "Cascader")
        reason = " ".join(in_torch_terms(decision.reason, origins).split()).rstrip(".")
        end = f". Vela's result stands, because: {reason}."
    return f"Delegate {decision.number}, by {compiler}: {figures}{end}"


def _fast_bytes(entrant: Entrant) -> int | None:
    found = entrant.inspection
    return found.summary.sram_bytes if found and found.device.dedicated_sram else None


_FIGURES: dict[str, Callable[[Entrant], int | None]] = {
    "scratch": lambda entrant: entrant.scratch_bytes,
    "fast memory": _fast_bytes,
    "constants and commands": lambda entrant: entrant.stored_bytes,
    "cycles": lambda entrant: entrant.cycles,
}


def _figures(winner: Entrant, other: Entrant | None, other_name: str) -> str:
    parts = []
    for label, figure in _FIGURES.items():
        own, others = (_stated(each, label, figure) for each in (winner, other))
        parts += [f"{label} {own}" + f" ({other_name} {others})" * bool(others)] * bool(own)
    return ", ".join(parts)


def _stated(entrant: Entrant | None, label: str, figure: Callable[[Entrant], int | None]) -> str:
    if entrant is None or (count := figure(entrant)) is None:
        return ""
    return f"{count:,}" + " for one round" * (label == "cycles" and entrant.loops)
