"""An old plan as one of today's version, with the same steps at the same addresses."""

from collections import Counter
from copy import copy
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from cascader.backends.calls import NpuRun
from cascader.checker.expectations import Expectations
from cascader.checker.plan_proof import trial_of
from cascader.checker.referee import random_values
from cascader.containers.tflite.outline import outline_of
from cascader.device.memory import Memory
from cascader.errors import VerificationError
from cascader.frontends.front_end import SEED, FrontEnd
from cascader.frontends.loader import format_of
from cascader.graph.cascader_graph import CascaderGraph
from cascader.migrations.constants import Donors, NotRecovered
from cascader.migrations.graphs import old_graph
from cascader.migrations.regions import counted_from_zero, geometry_of
from cascader.options import REWRITES, Leanness
from cascader.program.plan_file import VERSION, Plan
from cascader.program.well_formed import first_flaw
from cascader.records.restoring import restored
from cascader.records.writing import record_of

# What an edited file's addresses and ids can make of arithmetic that trusts them.
_NONSENSE = (LookupError, ValueError, ArithmeticError, StopIteration, AssertionError)
# The rewrites that each reader made whatever a plan lists, and those that it was denied.
_BY_FORMAT: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    ".tflite": ((), ()),
    ".te": ((), ("cancelled-transposes",)),
    ".tosa": (("cancelled-transposes", "tables"), ()),
}


class Obsolete(VerificationError):
    """An old plan that only a new search can replace."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        super().__init__(
            f"The plan is from an earlier Cascader. It {cause}. `cascader compile --plan` plans "
            "it again within the same memory."
        )


def migrated(subject: FrontEnd, plan: Plan) -> Plan:
    """`plan` has no graph of its own. Raises Obsolete if it cannot be given one."""
    causes = []
    for donors in _donor_orders(subject, plan):
        try:
            return _with_graph(subject, plan, donors)
        except NotRecovered as error:
            causes.append(f"cannot be completed from its model, which does not tell {error}")
        except VerificationError as error:
            causes.append(f"does not compute what the model does ({str(error).rstrip('.')})")
    raise Obsolete(causes[0])


def claims_proven(plan: Plan) -> bool:
    """Version 1 was planned before there was a proven set, so it is not at fault outside it."""
    return plan.version > 1


def check_runnable(stored: Plan, graph: CascaderGraph) -> None:
    """Raises Obsolete for what version 1 planned, and a board or a runtime cannot honour."""
    if stored.version > 1:
        return
    device, program = stored.device, stored.program
    if device.npu.traits.chooses_micro_block:
        raise Obsolete("has a U55's blocks and weights, which a U85 cannot run")
    if not stored.fallbacks:
        return
    outline = outline_of(graph, program, device, stored.search.keep_inputs)
    if not outline.is_ordered:
        raise Obsolete("has CPU operators that a runtime may take in another order")
    runs = (each.run for each in outline.operators if isinstance(each.run, NpuRun))
    calls = Counter(buffer for run in runs for buffer in run.buffers)
    is_held = any(n > 1 and program.buffers[b].memory is Memory.SRAM for b, n in calls.items())
    if device.dedicated_sram and is_held:
        raise Obsolete("keeps a tensor in fast memory while the driver may lend that to others")


def _donor_orders(subject: FrontEnd, plan: Plan) -> list[list[FrontEnd]]:
    """The model as read with the plan's rewrites, and with none; and the other way round.

    Both leave dense layers whole, since bands are cut from those.
    """
    stored = plan.model.options
    if plan.version == 1:  # whose missing key reads as all of today's
        stored = replace(stored, rewrites=())
    options = replace(
        stored,
        constants=subject.options.constants,
        strict=False,
        allow_unproven=stored.allow_unproven or not claims_proven(plan),
        leanness=min(stored.leanness, Leanness.LEAN_FORMS),
    )
    always, never = _BY_FORMAT[format_of(subject.model) if plan.model.sha256 else ".te"]
    taken = tuple(n for n in REWRITES if n in (*stored.rewrites, *always) and n not in never)
    first, second = (
        type(subject)(subject.model, plan.device, replace(options, rewrites=names))
        for names in (taken, always)
    )
    return [[first, second], [second, first]]


def _with_graph(subject: FrontEnd, plan: Plan, readings: list[FrontEnd]) -> Plan:
    network = cache(subject.network)

    def graph_from(attribute: str) -> CascaderGraph:
        graphs = [partial(getattr, reading, attribute) for reading in readings]
        return old_graph(plan, geometry, Donors(graphs, network()))

    try:
        geometry = geometry_of(plan)
        valued = graph_from("valued")
        graph = valued if readings[0].valued is readings[0].graph else graph_from("graph")
    except _NONSENSE:
        raise NotRecovered("what its steps compute") from None
    record = record_of(graph, valued, subject.constants)
    if plan.version == 1:  # which had no rewrites, and so no key for them
        model = replace(plan.model, options=replace(plan.model.options, rewrites=()))
        plan = replace(plan, model=model)
    plan = replace(plan, version=VERSION, steps=counted_from_zero(plan.steps), graph=record)
    if flaw := first_flaw(plan):
        raise NotRecovered(f"what its steps compute: {flaw}")
    _check_values(subject, plan, readings[0].valued)
    return plan


def _check_values(subject: FrontEnd, plan: Plan, today: CascaderGraph) -> None:
    """Hold the graph to today's, which is quick. Where they differ, the reference decides."""
    holder, random = copy(subject), np.random.default_rng(SEED)
    holder.adopt(*restored(plan, subject.constants))
    given = [random_values(tensor.shape, tensor.dtype, random) for tensor in today.input_tensors]
    values = Expectations(
        today, dict(zip(today.input_tensors, given, strict=True)), {}, random
    ).values
    by_source = {
        tensor.source: tensor for tensor in today.tensor_order if tensor.source is not None
    }
    graph = holder.valued
    wanted = {
        tensor: values[by_source[tensor.source]].reshape(tensor.shape)
        for tensor in graph.tensor_order
        if tensor.producers and tensor.source in by_source
    }
    try:
        Expectations(graph, dict(zip(graph.input_tensors, given, strict=True)), wanted, random)
    except VerificationError:
        trial = trial_of(holder, random)
        if trial.refusal is not None:
            raise
        Expectations(graph, trial.inputs, trial.reference, random)
