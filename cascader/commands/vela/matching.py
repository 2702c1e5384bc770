"""Finds a plan that can take the place of Vela's in firmware that was built around Vela's.

Such firmware has an arena, a fast memory and a list of CPU kernels that suit Vela's file. It may
rely on its timing, and on inputs that it leaves intact. Both files are measured alike, from their
bytes and by our cycle model.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice, product
from typing import NamedTuple

from msgspec.structs import replace

from cascader.backends import footprints
from cascader.commands.compiling import compile_plan
from cascader.commands.planning import BALANCED_MARGIN, Planner
from cascader.commands.vela.arguments import VelaRequest
from cascader.commands.vela.running import VelaFolder
from cascader.commands.verifying import Verification, verify_compiled
from cascader.containers.compiled import CompiledModel
from cascader.containers.formats import parse_compiled
from cascader.containers.tflite.needs import arena_excess
from cascader.device.config import EthosuDeviceConfig
from cascader.device.description import Device
from cascader.device.memory import ALIGNMENT, Memory
from cascader.errors import CascaderError, VerificationError
from cascader.frontends.loader import load_graph
from cascader.frontends.tflite.model import decode_model
from cascader.graph.part import CpuPart
from cascader.operators.flow import INNER_JUNCTION_OPS
from cascader.operators.tflite_names import OPERATORS, op_of
from cascader.options import SearchOptions
from cascader.program.paths import time_longest_path
from cascader.program.plan_file import PartEntry, Plan
from cascader.program.steps import CpuStep, DmaStep, NpuStep, Span, Step

_EFFORTS = (1, 3)
_WRITABLE = (Memory.SRAM, Memory.DRAM)
_SPARE_FLASH_BYTES = 64 << 10  # short stripes cost commands, which a small file can afford
_ROUNDING = 4  # by which a result of Vela's may be off, and still be taken as right
_MOST_FILES = 12  # that are compiled and measured before giving up


class Unmatched(CascaderError):
    """Why Vela's result must stand. The message follows "because"."""


class _Outdone(Unmatched):
    """A longer search may yet do better."""


class _Flaw(NamedTuple):
    reason: str
    excess_bytes: int = ALIGNMENT  # by which the next plan to try must be smaller


class Measured(NamedTuple):
    compiled: CompiledModel
    cycles: int  # of the NPU

    def used_bytes(self, memory: Memory) -> int:
        return self.compiled.program.extent_bytes(memory)

    @property
    def cpu_operators(self) -> Counter[str]:
        """By the names that Parts have."""
        ops = (s.op for s in self.compiled.program.steps if isinstance(s, CpuStep))
        names = (op.upper() for op in ops if op not in INNER_JUNCTION_OPS)
        return Counter(op_of(name if name in OPERATORS else "CUSTOM") for name in names)

    @property
    def kept_inputs(self) -> set[int]:
        """The positions of those that no step writes over."""
        spans = [self.compiled.tensors[index].span for index in self.compiled.inputs]
        steps = self.compiled.program.steps
        return {n for n, span in enumerate(spans) if not any(_writes(s, span) for s in steps)}


def _writes(step: Step, span: Span) -> bool:
    start, stop = span.offset, span.offset + span.length
    if isinstance(step, NpuStep):
        held = [footprints.Patch(start, stop, (span.length,))]
        is_there = step.ofm.buffer == span.buffer
        return is_there and footprints.meet(footprints.whole(step.ofm), held, 0)
    written = (step.destination,) if isinstance(step, DmaStep) else step.writes
    return any(
        each.buffer == span.buffer and each.offset < stop and start < each.offset + each.length
        for each in written
    )


class Replacement(NamedTuple):
    plan: Plan
    ours: Measured
    velas: Measured
    verification: Verification
    velas_fault: str | None = None  # for which ours stands, although it is no match


def replace_vela(request: VelaRequest, folder: VelaFolder) -> Replacement:
    """Raises Unmatched, or whatever keeps us from compiling the model at all."""
    if reason := next(request.beyond_us(), None):
        raise Unmatched(reason)
    if not folder.has_one_model:
        raise Unmatched("Vela's legacy core writes raw output in a file for each subgraph")
    model, device = request.flags.network, _device(request, folder)
    data = folder.files[folder.model_name]
    if request.flags.output_format == "tflite" and not decode_model(data).is_compiled:
        raise Unmatched("Vela runs none of this model on the NPU")
    velas = _measured(data, "Vela's result", device)
    try:
        plan, ours = _matching(request, device, velas)
        fault = None
    except Unmatched:
        if not (fault := _fault_in_subgraphs(model, velas)):
            raise
        plan, ours = _nearest(request, device, velas)
    verification = verify_compiled(model, ours.compiled, options=plan.model.options)
    if not verification.bit_exact:
        raise Unmatched(f"ours could not be verified: {verification.refusal}")
    return Replacement(plan, ours, velas, verification, fault)


def _fault_in_subgraphs(model: str, velas: Measured) -> str | None:
    """Vela 5 gives each subgraph addresses from zero, where its caller still holds tensors."""
    try:
        if velas.compiled.callees:
            verify_compiled(model, velas.compiled, tolerance=_ROUNDING)
    except VerificationError as fault:
        return str(fault)
    return None


def _nearest(request: VelaRequest, device: Device, velas: Measured) -> tuple[Plan, Measured]:
    """The smallest that is no slower than Vela's, or for Size the smallest of all."""
    model, search = (
        request.flags.network,
        replace(request.search, keep_inputs=bool(velas.kept_inputs)),
    )
    planner = Planner(model, device, request.read, search, curve=False)
    points = planner.frontier
    is_small = request.flags.optimise == "Size" and not device.dedicated_sram
    plan = planner.plan_at(
        next((p for p in points if is_small or p.cycles <= velas.cycles), points[-1])
    )
    return plan, _measured(compile_plan(model, plan, verify=False).data, "Our result", device)


def _matching(request: VelaRequest, device: Device, velas: Measured) -> tuple[Plan, Measured]:
    model = request.flags.network
    parts = load_graph(model, device, request.read).part_order
    _check_kernels([part for part in parts if isinstance(part, CpuPart)], velas)  # before a search
    flaws = []
    for search in _searches(request.search, velas, request.flags.optimise == "Size"):
        try:
            planner = Planner(model, device, request.read, search, curve=False)
            return _Contest(request, planner, velas).winner()
        except _Outdone as flaw:
            flaws.append(flaw)
    raise flaws[-1]


def _searches(search: SearchOptions, velas: Measured, for_size: bool) -> Iterator[SearchOptions]:
    """The search keeps all inputs or none. If Vela keeps only some, ours may do so by itself.

    It also spends DRAM freely, where Vela's file may have left the firmware with next to none.
    """
    kept, inputs = len(velas.kept_inputs), len(velas.compiled.inputs)
    keeps = [False] * (kept < inputs) + [True] * bool(kept)
    fills = [for_size, not for_size] if velas.compiled.dedicated_sram else [False]
    for effort, fill, keep in product(_EFFORTS, fills, keeps):
        yield replace(search, effort=effort, keep_inputs=keep, fills_fast_memory=fill)


def _device(request: VelaRequest, folder: VelaFolder) -> Device:
    """Vela's summary names what it chose where the flags name nothing."""
    flags, summary = request.flags, folder.summary
    device = EthosuDeviceConfig(
        flags.accelerator_config,
        config=flags.config,
        system_config=summary["system_config"],
        memory_mode=summary["memory_mode"],
    ).device
    return replace(request.limited(device), sram_bytes=None)


def _measured(data: bytes, name: str, device: Device) -> Measured:
    compiled = parse_compiled(data, name)
    # Vela 5.2 takes --max-block-dependency and ignores it, and must not gain by that.
    most = device.npu.max_block_dependency
    steps = tuple(
        replace(step, block_dependency=most)
        if isinstance(step, NpuStep) and step.block_dependency > most
        else step
        for step in compiled.program.steps
    )
    return Measured(
        compiled, time_longest_path(compiled.program._replace(steps=steps), device).cycles
    )


def _check_kernels(on_cpu: Sequence[CpuPart | PartEntry], velas: Measured) -> None:
    ops = (part.op for part in on_cpu if part.op not in INNER_JUNCTION_OPS)
    extra = Counter(ops) - velas.cpu_operators
    if part := next((part for part in on_cpu if part.op in extra), None):
        raise Unmatched(
            f"Vela runs a {part.op} on the NPU that we leave to the CPU, for which the firmware "
            f"may have no kernel ({part.reason})"
        )


class _Contest:
    def __init__(self, request: VelaRequest, planner: Planner, velas: Measured) -> None:
        self._request, self._planner, self._velas = request, planner, velas
        self._kept_inputs = velas.kept_inputs

    def winner(self) -> tuple[Plan, Measured]:
        flags, budget = self._request.flags, self._velas.used_bytes(Memory.SRAM)
        if not self._planner.fits(budget):
            least = self._planner.smallest().summary.sram_bytes
            raise _Outdone(f"we need {least:,} bytes of SRAM, and Vela {budget:,}")
        if flags.optimise == "Size":
            is_dedicated = self._planner.device.dedicated_sram
            return self._in_least_arena(budget) if is_dedicated else self._smallest(budget)
        if (cap := flags.arena_cache_size) is not None and cap < budget:
            # Vela missed what was asked for. Come as near to it as is no slower.
            enough = (
                p.sram_bytes for p in self._planner.frontier if p.cycles <= self._velas.cycles
            )
            nearest = max(cap, next(enough, budget))
            with suppress(_Outdone):
                return self._fastest(min(nearest, budget))
        return self._fastest(budget)

    def _smallest(self, budget_bytes: int) -> tuple[Plan, Measured]:
        sizes = [p.sram_bytes for p in self._planner.frontier if p.sram_bytes <= budget_bytes]
        plans: Iterable[Plan] = map(self._planner.choose, sizes)
        device = self._planner.device
        if device.constant_bus == device.sram_bus:  # the commands lie in SRAM too
            plans = sorted(
                plans, key=lambda plan: plan.summary.sram_bytes + plan.summary.flash_bytes
            )
        flaws = []
        for plan in islice(plans, _MOST_FILES):
            ours = self._compile(plan)
            if not (flaw := self._flaw(ours)):
                return plan, ours
            flaws.append(flaw)
        raise _Outdone(flaws[0].reason)

    def _in_least_arena(self, budget_bytes: int) -> tuple[Plan, Measured]:
        """Only the NPU can use a dedicated SRAM, so saving that is worth little time.

        Vela's Size fills it too, and saves the arena.
        """
        try:
            fastest = self._fastest(budget_bytes)
        except _Outdone:
            if nearly := self._nearly_as_fast_in_less(budget_bytes):
                return nearly
            raise
        points = (p for p in self._planner.frontier if p.sram_bytes <= budget_bytes)
        plans = (self._planner.plan_at(p) for p in points if p.cycles <= self._velas.cycles)
        smaller = [p for p in plans if p.summary.dram_bytes < fastest[0].summary.dram_bytes]
        smaller.sort(key=lambda plan: (plan.summary.dram_bytes, plan.summary.cycles))
        for plan in smaller[:_MOST_FILES]:
            ours = self._compile(plan)
            if ours.cycles <= self._velas.cycles and not self._flaw(ours):
                return plan, ours
        return fastest

    def _nearly_as_fast_in_less(self, budget_bytes: int) -> tuple[Plan, Measured] | None:
        """Size was asked for, so a file in less memory does not give way for a few cycles."""
        for budget in filter(self._planner.fits, (budget_bytes, budget_bytes - ALIGNMENT)):
            ours = self._compile(plan := self._planner.choose(budget))
            saves = any(ours.used_bytes(m) < self._velas.used_bytes(m) for m in _WRITABLE)
            is_near = ours.cycles <= self._velas.cycles * (1 + BALANCED_MARGIN)
            if saves and is_near and not self._flaw(ours):
                return plan, ours
        return None

    def _fastest(self, budget_bytes: int) -> tuple[Plan, Measured]:
        flaws: list[_Flaw] = []
        while len(flaws) < _MOST_FILES and self._planner.fits(budget_bytes):
            plan = self._planner.choose(budget_bytes)
            ours = self._compile(plan)
            if (late := ours.cycles - self._velas.cycles) > 0 and late > self._spared_cycles(plan):
                share = late / max(self._velas.cycles, 1)
                flaws.append(_Flaw(f"we would take {share:.2%} more cycles in its SRAM"))
                break
            if not (flaw := self._flaw(ours)):
                return plan, ours
            flaws.append(flaw)
            budget_bytes = plan.summary.sram_bytes - flaw.excess_bytes
        raise _Outdone(flaws[0].reason)

    def _compile(self, plan: Plan) -> Measured:
        flags = self._request.flags
        _check_kernels([part for part in plan.parts if part.target == "cpu"], self._velas)
        data = compile_plan(flags.network, plan, container=flags.output_format, verify=False).data
        return _measured(data, "Our result", plan.device)

    def _flaw(self, ours: Measured) -> _Flaw | None:
        if flag := next(self._request.broken_by(ours.compiled), None):
            return _Flaw(f"none of our plans honours {flag}")
        if not self._kept_inputs <= ours.kept_inputs:
            return _Flaw("we would overwrite an input that Vela's file keeps")
        both = ours, self._velas
        size, velas_size = (len(each.compiled.data) for each in both)
        if size > 2 * velas_size + _SPARE_FLASH_BYTES:
            return _Flaw(f"our file would take {size:,} bytes, and Vela's takes {velas_size:,}")
        excess = max(ours.used_bytes(m) - self._velas.used_bytes(m) for m in _WRITABLE)
        if self._request.flags.output_format == "tflite" and not ours.compiled.packed_operands:
            excess = max(excess, arena_excess(*(decode_model(each.compiled.data) for each in both)))
        if excess > 0:
            return _Flaw(f"we would need {excess:,} bytes more arena", excess)
        return None

    def _spared_cycles(self, plan: Plan) -> int:
        """An estimate of the CPU's time for the operators that only Vela leaves to it."""
        compiled, read = self._velas.compiled, self._request.read
        kinds = self._velas.cpu_operators.keys() - {"custom", "while", "if"}
        if self._velas.cpu_operators.total() == len(plan.fallbacks):
            return 0
        on_cpu = (operator for operator in compiled.all_operators if not operator.on_npu)
        results = {compiled.tensors[i].name for operator in on_cpu for i in operator.outputs}
        options = replace(read, ignore_ops=(*read.ignore_ops, *sorted(kinds)))
        parts = load_graph(self._request.flags.network, plan.device, options).part_order
        cycles = sum(
            part.cycles
            for part in parts
            if isinstance(part, CpuPart) and results & {t.name for t in part.output_tensors}
        )
        return max(cycles - plan.summary.cpu_cycles, 0)
