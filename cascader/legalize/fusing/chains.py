"""Joins elementwise operations to the one before them, where the NPU can run them as a chain.

    conv -> t -> add(t, skip) -> y    becomes    conv, add(skip) -> y

The operations of a chain work on each block in turn, so `t` is never stored.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from math import prod

from msgspec.structs import replace

from cascader.device.description import Device
from cascader.graph.part import EthosuPart, Part
from cascader.graph.task import ChainedOperation, NpuTask
from cascader.graph.tensor import Tensor
from cascader.integers import round_up
from cascader.legalize.building.admission import Admission
from cascader.legalize.building.prices import output_lanes
from cascader.operators.npu import ELEMENTWISE, Kind, Operation

_MOST_READS = 3  # of a whole chain, from memory
_LEAST_WORK = 1000  # results or weights, behind which a chain's longer commands are fetched


def form_chains(
    parts: list[Part], boundary: Iterable[Tensor], device: Device, admission: Admission
) -> list[Part]:
    """Only neighbours are joined, so no tensor lives longer for it."""
    working = [part for part in parts if not part.in_line]
    uses = Counter(t.root for part in working for t in (*part.inputs, *part.output_tensors))
    uses.update(tensor.root for tensor in boundary)
    inexact = {part.layer for part in working if isinstance(part, EthosuPart) and part.inexact}
    gone: set[Part | Tensor] = set()
    for head, part in pairwise(working):
        if not (isinstance(head, EthosuPart) and isinstance(part, EthosuPart)):
            continue
        between = head.task.write.tensor
        # An inexact layer is held to the reference where it ends.
        if uses[between] > 2 or (head.layer != part.layer and head.layer in inexact):
            continue
        task = _chained(head.task, part.task, device.npu.traits.most_links)
        if task and not admission.objection(task) and _pays(device, task):
            _take_over(part, head, task)
            gone |= {head, between}
    return [p for p in parts if p not in gone and not any(t.root in gone for t in p.output_tensors)]


def _chained(head: NpuTask, task: NpuTask, most_links: int) -> NpuTask | None:
    """Both as one, if the second is elementwise on exactly what the first writes."""
    operation, first = task.operation, head.operation
    others = [read for read in task.reads if read != head.write]
    loads_sums = first.ifm_dtype == "int32" and first.kind is Kind.AVERAGE_POOL
    if (
        operation.kind not in ELEMENTWISE
        or len(others) == len(task.reads)
        or head.write.shape != task.write.shape
        or head.write.tensor.is_variable
        or len(head.chain) >= most_links
        or len(head.reads) + len(others) > _MOST_READS
        or loads_sums
        or first.kind in (Kind.RESIZE, Kind.RESCALE)
        or first.rearranges
        or operation.rearranges
        or (head.table and task.table)  # the larger tables all lie in the same place
        or any(read.tensor is task.write.tensor for read in head.reads)
    ):
        return None
    if task.reads[0] != head.write:
        operation = _swapped(operation)
    if operation.ifm_dtype != head.ofm_dtype:
        return None
    return replace(
        head,
        reads=(*head.reads, *others),
        write=task.write,
        table=head.table or task.table,
        chain=(*head.chain, ChainedOperation(operation, len(head.reads) if others else None)),
    )


def _swapped(operation: Operation) -> Operation:
    """The same results from its inputs in the other order."""
    return operation.but(
        ifm_dtype=operation.ifm2_dtype,
        ifm2_dtype=operation.ifm_dtype,
        ifm_zero_point=operation.ifm2_zero_point,
        ifm2_zero_point=operation.ifm_zero_point,
        reversed_operands=not operation.reversed_operands,
    )


def _pays(device: Device, chain: NpuTask) -> bool:
    """What it costs is the fetch of commands and weights, which the search alone could time."""
    constants = sum(read.tensor.is_constant for read in chain.reads) + bool(chain.filter)
    if constants > 1:  # only one can be copied to SRAM, and the others would stream from flash
        return False
    if chain.write.shape.elements == 1 and device.constants_in_sram:
        return True  # alone, each would wait for the last to drain, and commands cost less
    height, width, depth = chain.write.shape
    results = height * width * round_up(depth, output_lanes(device.npu))
    return max(results, prod(chain.filter.shape) if chain.filter else 0) >= _LEAST_WORK


def _take_over(part: EthosuPart, head: EthosuPart, task: NpuTask) -> None:
    """Make `part` do all of `task`. A Part's first inputs are those that it reads as maps."""
    count, between = len(head.task.reads), head.task.write.tensor
    own = [tensor for tensor in part.inputs if tensor.root is not between]
    more = len(task.reads) - count
    inputs = [*head.inputs[:count], *own[:more], *head.inputs[count:], *own[more:]]
    part.task, part.inexact = task, part.inexact or head.inexact
    part.name = head.name
    part.op = head.op if head.layer == part.layer else f"{head.op}+{part.op}"
    for tensor in head.inputs:
        tensor.consumers[:] = [each for each in tensor.consumers if each is not head]
    part.connect(inputs, part.output_tensors)
