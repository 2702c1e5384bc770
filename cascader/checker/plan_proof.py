"""Verifies a plan against its model, and says what that does and does not show."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import NamedTuple

import numpy as np

from cascader.checker.arenas import check_replayable
from cascader.checker.expectations import Expectations
from cascader.checker.findings import HARDWARE_RULES, NOT_ON_A_BOARD, STALLED, Verification, quoted
from cascader.checker.machine import Progress
from cascader.checker.plan_replay import PlanReplay
from cascader.checker.plan_sums import check_sums
from cascader.checker.referee import Referee, random_values
from cascader.checker.row_order import check_row_order
from cascader.checker.scaling import Array
from cascader.checker.unproven import checked_as_proven, unproven_in
from cascader.errors import VerificationError
from cascader.frontends.front_end import SEED, Bounds, FrontEnd, NoReference, Reference, Tensors
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import EthosuPart
from cascader.graph.tensor import Tensor
from cascader.program.nesting import has_constructs, is_junction
from cascader.program.plan_file import Plan


class Trial(NamedTuple):
    """A random input, and what the reference makes of it."""

    inputs: dict[Tensor, Array]
    reference: Mapping[Tensor, Array]
    name: str  # of the reference
    refusal: str | None  # why it gave nothing


def trial_of(subject: FrontEnd, random: np.random.Generator) -> Trial:
    graph, outside = subject.valued, subject.reference()
    _check_ends(graph, outside)
    bounds: dict[int | None, Bounds | None] = {port.source: port.bounds for port in outside.inputs}
    inputs = {
        t: random_values(t.shape, t.dtype, random, bounds.get(t.source))
        for t in graph.input_tensors
    }
    with closing(Referee(outside)) as referee:
        try:
            referee.start({t.source: v for t, v in inputs.items() if t.source is not None})
            return Trial(inputs, _by_tensor(graph, referee.result()), referee.reference.name, None)
        except NoReference as error:
            return Trial(inputs, {}, referee.reference.name, str(error))


def _check_ends(graph: CascaderGraph, outside: Reference) -> None:
    """A plan brings its own graph, which could otherwise leave out what is to be compared."""
    sides = (graph.input_tensors, outside.inputs), (graph.output_tensors, outside.outputs)
    for tensors, ports in sides if outside.name else ():
        if {(t.source, t.dtype) for t in tensors} != {(port.source, port.dtype) for port in ports}:
            raise VerificationError("The plan has other inputs or outputs than the model.")


def prove_plan(
    subject: FrontEnd, plan: Plan, progress: Progress | None, *, allow_unproven: bool = False
) -> Verification:
    """`subject` holds the plan's graphs."""
    check_replayable(tensor.shape for tensor in plan.tensors if not tensor.is_constant)
    planned, graph, random = subject.graph, subject.valued, np.random.default_rng(SEED)
    inputs, reference, name, refusal = trial_of(subject, random)
    expected = Expectations(graph, inputs, reference, random)
    refusal = STALLED if expected.has_stalled else refusal
    replay = PlanReplay(plan, planned, graph, expected)
    replay.replay(progress)
    check_row_order(plan.program, graph)
    check_sums(plan, replay.totals)
    claimed = plan.must_be_proven and not allow_unproven
    unproven = unproven_in(replay, must_be_none=claimed, is_plan=True)
    return Verification(
        steps=len(plan.steps),
        reference=None if refusal else name,
        checked=(
            *_checked(name, expected, refusal),
            *checked_as_proven(plan.device.npu, unproven),
        ),
        unproven=unproven,
        not_checked=tuple(_not_checked(plan, planned, refusal)),
        differences=tuple(expected.differences.values()),
        refusal=refusal,
    )


def _by_tensor(graph: CascaderGraph, values: Tensors) -> dict[Tensor, Array]:
    """The reference's value for each tensor that a Part writes, if it has one."""
    tasks = (part.task for part in graph.part_order if isinstance(part, EthosuPart))
    if any(task.filter and task.filter.weights is None for task in tasks):
        raise NoReference("the plan does not say how its weights follow from the model's")
    reference = {}
    for tensor in graph.tensor_order:
        found = None if tensor.source is None else values.get(tensor.source)
        if found is None or tensor.is_constant or not tensor.producers:
            continue
        if tensor.kept and found.size == math.prod(tensor.kept.shape):
            found = tensor.kept.taken(found)
        # A custom operator may size its results only when it runs.
        if found.size == math.prod(tensor.shape):
            reference[tensor] = found.reshape(tensor.shape)
        elif tensor.consumers:
            raise NoReference(f"the size of {quoted(tensor.name)} is not the one in the file")
    return reference


def check_same_graph(graph: CascaderGraph, plan: Plan) -> None:
    remedy = "It is for another graph, or was edited."
    if (len(graph.tensor_order), len(graph.part_order)) != (len(plan.tensors), len(plan.parts)):
        raise VerificationError(
            f"The plan lists {len(plan.parts)} Parts and {len(plan.tensors)} tensors; the model "
            f"has {len(graph.part_order)} and {len(graph.tensor_order)}. {remedy}"
        )
    for tensor, entry in zip(graph.tensor_order, plan.tensors, strict=True):
        if (tensor.shape, tensor.dtype) != (entry.shape, entry.dtype):
            raise VerificationError(
                f"Tensor {quoted(tensor.name)} has another shape or type in the plan. {remedy}"
            )
    for listed in plan.parts:
        part = graph.part_order[listed.id]
        if (part.op, part.target) != (listed.op, listed.target):
            raise VerificationError(f"Part {quoted(part.name)} is another in the plan. {remedy}")


def _checked(reference: str, expected: Expectations, refusal: str | None) -> Iterator[str]:
    yield "Data flow: every byte that a step reads holds the element or weight that it needs."
    if refusal is None:
        but = ", but for the layers listed" if expected.differences else ""
        yield (
            f"Values: the outputs and every stored tensor ({expected.compared:,} in all) equal "
            f"{reference} bit for bit on a random input{but}."
        )
    yield HARDWARE_RULES
    yield "Sums: SRAM, flash, bytes read and written, and MACs are what the replay counted."


def _not_checked(plan: Plan, graph: CascaderGraph, refusal: str | None) -> Iterator[str]:
    if refusal:
        yield "Values were compared only with the same operations run whole."
    elif on_cpu := len(plan.fallbacks):
        yield f"CPU operators ({on_cpu:,}) took their results from the reference."
    if any(map(is_junction, plan.steps)):
        yield "The steps of each loop were replayed for one round. `compile` follows every round."
    elif has_constructs(plan.steps):
        yield (
            "The subgraphs of WHILE and IF ran once, and their values were compared only with"
            " the same operations run whole. `compile` holds every round to the reference."
        )
    if any(t.is_constant and t.root.values is None for t in graph.tensor_order):
        yield "Constants without values got seeded random ones, and their encoded size is assumed."
    yield "Cycles are estimates, and command bytes are taken as the steps state them."
    yield NOT_ON_A_BOARD
