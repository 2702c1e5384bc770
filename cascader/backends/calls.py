"""A program as its runtime sees it: calls of the driver, CPU steps, and the tensors they share."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from cascader.device.memory import ALIGNMENT, Memory
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import CpuPart, is_resource
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.program.nesting import is_junction
from cascader.program.steps import TABLE_BUFFER, Buffer, CpuStep, DmaStep, NpuStep, Program, Step

_PACKED = "--cop-format COP2 and --separate-io-regions"


class NpuRun(NamedTuple):
    """The steps between two CPU steps, and the shared tensors that they take and give.

    Tensors with a region of their own come first. One that several runs fill is an output of the
    last, unless it has such a region. State is an input.
    """

    steps: tuple[Step, ...]  # with the junctions of the NPU's own loops
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    buffers: frozenset[int]  # all that the steps touch


def shared_homes(graph: CascaderGraph, program: Program) -> dict[Tensor, Buffer]:
    """Of the tensors that the NPU shares with the application, the runtime and CPU operators."""
    shared = [*graph.input_tensors, *graph.output_tensors]
    shared += [t for t in graph.tensor_order if t.is_variable and not is_resource(t)]
    apart = {home.tensor for home in program.buffers if home.memory is Memory.IO}
    shared += [t for n, t in enumerate(graph.tensor_order) if n in apart and not is_resource(t)]
    for part in graph.part_order:
        if isinstance(part, CpuPart):
            shared += [t for t in (*part.inputs, *part.output_tensors) if t.source is not None]
    ids = {graph.get_tensor_id(t): t for t in shared if not t.is_constant}
    return {ids[home.tensor]: home for home in program.buffers if home.tensor in ids}


def split_runs(program: Program, homes: Mapping[Tensor, Buffer]) -> list[NpuRun | CpuStep]:
    tensors = {home.id: tensor for tensor, home in homes.items()}

    def in_arena(buffer: int) -> bool:
        return program.buffers[buffer].memory is not Memory.IO

    def listed(buffers: set[int]) -> tuple[Tensor, ...]:
        return tuple(tensors[b] for b in sorted(buffers, key=lambda b: (in_arena(b), b)))

    groups = [(on_cpu, tuple(run)) for on_cpu, run in groupby(program.steps, _is_on_cpu)]
    kernels = [() if on_cpu else run for on_cpu, run in groups]
    last_writer = {b: n for n, run in enumerate(kernels) for step in run for b in _writes(step)}
    runs: list[NpuRun | CpuStep] = []
    for index, steps in enumerate(kernels):
        if not steps:
            runs += [step for step in groups[index][1] if isinstance(step, CpuStep)]
            continue
        read, written = ({b for step in steps for b in side(step)} for side in (npu_reads, _writes))
        given = written & tensors.keys()
        states = {buffer for buffer in given if tensors[buffer].is_variable}
        inputs = (read & tensors.keys() - given) | states
        outputs = {b for b in given - states if last_writer[b] == index or not in_arena(b)}
        touched = frozenset((read | written) - {TABLE_BUFFER})
        runs.append(NpuRun(steps, listed(inputs), listed(outputs), touched))
    return runs


def packed_runs(
    graph: CascaderGraph, program: Program, homes: Mapping[Tensor, Buffer]
) -> list[NpuRun | CpuStep]:
    """`split_runs` for a runtime that packs a call's inputs, and its outputs, into a region each.

    It keeps nothing else for the NPU, and takes each output whole. The model's ends are in order.
    """
    if state := next((tensor for tensor in homes if tensor.is_variable), None):
        raise InputError(
            f"With {_PACKED}, the runtime keeps no state for the NPU, such as {state.name!r}. "
            "Make it an input and an output of the model."
        )
    runs = split_runs(program, homes)
    writers = Counter(t for run in runs if isinstance(run, NpuRun) for t in run.outputs)
    if shared := next((tensor for tensor, count in writers.items() if count > 1), None):
        raise InputError(
            f"With {_PACKED}, a tensor comes from one call of the NPU, but {shared.name!r} is "
            "filled on both sides of a CPU operator. Add --ignore-ops CONCATENATION."
        )
    ranks = {t: rank for rank, t in enumerate((*graph.input_tensors, *graph.output_tensors))}

    def ordered(tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return tuple(sorted(tensors, key=lambda tensor: ranks.get(tensor, len(ranks))))

    return [
        run._replace(inputs=ordered(run.inputs), outputs=ordered(run.outputs))
        if isinstance(run, NpuRun)
        else run
        for run in runs
    ]


def packed_offsets(tensors: Sequence[Tensor]) -> dict[Tensor, int]:
    sizes = (round_up(tensor.size, ALIGNMENT) for tensor in tensors)
    return dict(zip(tensors, accumulate(sizes, initial=0), strict=False))


def npu_reads(step: Step) -> Iterator[int]:
    """The buffers that the NPU reads in `step`."""
    if isinstance(step, DmaStep) or (isinstance(step, CpuStep) and is_junction(step)):
        yield from (span.buffer for span in step.reads)
    elif isinstance(step, NpuStep):
        yield from (operand.buffer for operand in step.inputs)
        yield from (span.buffer for span in step.weights + step.scales)


def _writes(step: Step) -> Iterator[int]:
    if isinstance(step, CpuStep):
        yield from (span.buffer for span in step.writes)
    else:
        yield step.destination.buffer if isinstance(step, DmaStep) else step.ofm.buffer


def _is_on_cpu(step: Step) -> bool:
    return isinstance(step, CpuStep) and not is_junction(step)
