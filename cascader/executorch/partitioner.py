"""The one class that an export script sees."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from cascader.commands.delegating.contest import Delegator
from cascader.commands.delegating.settings import DelegateOptions, settings_of
from cascader.commands.delegating.wording import in_torch_terms, line_of
from cascader.errors import CascaderError
from cascader.executorch import internals
from cascader.executorch.envelope import envelope_bytes
from cascader.names import printable
from cascader.options import Goal

# ExecuTorch gives a back end only bytes, so these are found by the mark that states their request.
_DELEGATORS: dict[bytes, Delegator] = {}


class CascaderPartitioner(internals.EthosUPartitioner):  # type: ignore[misc]
    """Partitions a program as `EthosUPartitioner` does, and has Cascader compile each part.

    `sram_bytes` and `flash_bytes` are hard limits on the whole program. If they cannot be met,
    lowering raises `LimitError`. With no budget, a delegate takes no more scratch than Vela's.
    `optimise` is "performance", "balanced" or "size". With `verify`, each delegate is replayed
    against the TOSA reference model. A delegate that Cascader cannot compile is Vela's.
    """

    def __init__(
        self,
        compile_spec: Any,
        sram_bytes: int | None = None,
        optimise: Goal | None = None,
        *,
        flash_bytes: int | None = None,
        additional_checks: Sequence[Any] | None = None,
        verify: bool = True,
    ) -> None:
        internals.require_known_version()
        scratch_bytes = getattr(compile_spec, "max_scratch_size", None)  # from ExecuTorch 1.6
        options = DelegateOptions(sram_bytes, optimise, verify, flash_bytes, scratch_bytes)
        self._request = list(compile_spec.compiler_flags), options
        settings_of(*self._request)  # refuses now what would fail at the end
        super().__init__(compile_spec, additional_checks)
        self._mark = msgspec.json.encode(self._request)
        self._delegator = Delegator(*self._request)
        internals.divert(self, self._mark, _compile)

    def partition(self, exported_program: Any) -> Any:
        """ExecuTorch partitions all of a program's methods, and then compiles their delegates."""
        if self._delegator.has_begun:
            self._delegator = Delegator(*self._request)
        _DELEGATORS[self._mark] = self._delegator
        partitioned = super().partition(exported_program)
        self._delegator.set_aside(envelope_bytes(partitioned))
        return partitioned


def _compile(mark: bytes, tosa: bytes, origins: Mapping[str, str]) -> bytes:
    try:
        decision = _DELEGATORS[mark].compile(tosa)
    except CascaderError as error:
        raise type(error)(in_torch_terms(str(error), origins)) from None
    print(printable(line_of(decision, origins)))
    for warning in decision.warnings:
        warnings.warn(in_torch_terms(warning, origins), stacklevel=2)
    return decision.winner.data
