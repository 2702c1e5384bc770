"""What TFLite Micro, LiteRT and the driver would do to a file whose every step is right.

Each rule yields a sentence for a fault. They are explained in docs/deploying.md.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from cascader.checker.findings import quoted
from cascader.containers.compiled import MEMORIES, CompiledModel, CompiledOperator, PlacedTensor
from cascader.device.memory import Memory
from cascader.operators.tflite_names import STATEFUL_OPS
from cascader.program.steps import CpuStep, NpuStep

RUNTIME_RULES = (
    "Runtime rules: tensors alone force the order, state outlives every kernel, each region's size "
    "covers it, and fast memory holds nothing between calls."
)


def runtime_faults(compiled: CompiledModel) -> Iterator[str]:
    for operators in (compiled.operators, *(each.operators for each in compiled.callees)):
        yield from _loose_operators(replace(compiled, operators=operators))
    yield from _unguarded_state(compiled)
    yield from _short_regions(compiled)


def _loose_operators(compiled: CompiledModel) -> Iterator[str]:
    """Only the previous stream and the operators since need be looked at: descent is transitive."""
    operators, parents = compiled.operators, _parents(compiled)
    stream, descendants = None, set[int]()
    for index, operator in enumerate(operators):
        if later := [parent for parent in parents[index] if parent >= index]:
            yield _may_swap(compiled, index, later[0])
        if stream is not None and not descendants.isdisjoint(parents[index]):
            descendants.add(index)
        elif stream is not None and _touches_arena(compiled, operator):
            yield _may_swap(compiled, stream, index)
        if not operator.on_npu:
            continue
        ancestors = set(parents[index])
        for earlier in reversed(range(stream or 0, index)):
            if earlier in ancestors:
                ancestors |= parents[earlier]
            elif operator.steps and _touches_arena(compiled, operators[earlier]):
                yield _may_swap(compiled, earlier, index)
        stream, descendants = index, {index}


def _parents(compiled: CompiledModel) -> list[set[int]]:
    """What LiteRT runs each operator after: its producers, and the last with side effects."""
    producers = {t: index for index, op in enumerate(compiled.operators) for t in op.outputs}
    parents, stateful = [], set[int]()
    for index, operator in enumerate(compiled.operators):
        parents.append({producers[tensor] for tensor in operator.inputs if tensor in producers})
        if _name(compiled, operator) in STATEFUL_OPS:
            parents[-1] |= stateful
            stateful = {index}
    return parents


def _touches_arena(compiled: CompiledModel, operator: CompiledOperator) -> bool:
    tensors = (compiled.tensors[index] for index in (*operator.inputs, *operator.outputs))
    is_data = (t.dtype != "resource" and _memory(t) is not Memory.FLASH for t in tensors)
    return operator.on_npu or any(is_data)


def _may_swap(compiled: CompiledModel, first: int, second: int) -> str:
    one, other = (
        f"{i} ({quoted(_name(compiled, compiled.operators[i]))})" for i in (first, second)
    )
    return (
        f"No tensor keeps operator {one} ahead of operator {other}, so LiteRT, as on the i.MX 93, "
        "may swap them although they share an arena."
    )


def _unguarded_state(compiled: CompiledModel) -> Iterator[str]:
    last = compiled.operators[-1]
    for index, tensor in enumerate(() if last.on_npu else compiled.tensors):
        if tensor.is_variable and _memory(tensor) is not Memory.IO and index not in last.inputs:
            yield (
                f"TFLite Micro may lend the memory of state {quoted(tensor.name)} to the kernels "
                "after the last `ethos-u` operator."
            )


def _short_regions(compiled: CompiledModel) -> Iterator[str]:
    apart = MEMORIES.index(Memory.IO)
    steps = (step for step in compiled.program.steps if isinstance(step, NpuStep))
    maps = (each for step in steps for each in (step.ifm, step.ifm2, step.ofm) if each)
    starts = {each.tiles.offsets[0] for each in maps if each.buffer == apart}
    for tensor in compiled.tensors:
        buffer, offset, length = tensor.span
        is_wide = buffer == apart and tensor.dtype not in ("int8", "uint8", "bool")
        if is_wide and any(offset <= start < offset + length for start in starts):
            yield (
                f"Tensor {quoted(tensor.name)} has a region of its own, whose size TFLite Micro "
                "gives the driver in elements, so caches are maintained for only part of it."
            )


def _memory(tensor: PlacedTensor) -> Memory:
    return MEMORIES[tensor.span.buffer]


def _name(compiled: CompiledModel, operator: CompiledOperator) -> str:
    step = None if operator.on_npu else compiled.program.steps[operator.steps.start]
    return step.op if isinstance(step, CpuStep) else "ethos-u"
