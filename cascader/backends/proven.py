"""The combinations that Arm's own compilers ask of the hardware, and what lies outside them.

No replay can show that silicon does what we believe, since it shares our beliefs. What Vela
emits has run on silicon, so by default we emit nothing else. Each back end keeps the combinations
seen in Vela's streams in its `proven.tsv`, which `python -m benchmarks.proven` writes.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from pathlib import Path

from cascader.backends import combinations
from cascader.backends.backend import backend_of
from cascader.backends.combinations import TILED_IN_HEIGHT, Role
from cascader.backends.neighbours import pairings
from cascader.device.description import Npu
from cascader.device.families import FAMILIES, Family
from cascader.device.memory import Layout
from cascader.graph.task import NpuTask
from cascader.graph.tensor import Region
from cascader.operators.geometry import NO_PADDING, POINT, Padding
from cascader.operators.npu import BINARY, ELEMENTWISE, Kind, Operation, Upscale
from cascader.program.steps import NpuStep, Program, Step

_ROLES: tuple[Role, ...] = ("ofm", "ifm", "ifm2")


def hardware_of(npu: Npu) -> str:
    """NPUs of one family share their evidence, unless they differ in their number of cores."""
    return npu.family + (f"x{npu.cores}" if npu.cores > 1 else "")


def evidence_path(family: Family) -> Path:
    """Each row has a combination, the hardware it was seen for, and a model that draws it."""
    return Path(__file__).with_name(FAMILIES[family].folder) / "proven.tsv"


@cache
def proven_set(npu: Npu) -> frozenset[str] | None:
    """None for a family whose streams have not been collected, which is then held to nothing."""
    path, hardware = evidence_path(npu.family), hardware_of(npu)
    if not path.exists():
        return None
    rows = (line.split("\t") for line in path.read_text(encoding="utf-8").splitlines())
    proven = frozenset(combination for combination, seen, _ in rows if hardware in seen.split())
    return proven.difference(npu.wrong_combinations)


def objection_to(npu: Npu, combination: str) -> str:
    """Why a combination outside the set may not be used."""
    if combination in npu.wrong_combinations:
        return f"{combination!r} gave a wrong result on this board, as its file records"
    return f"Arm's compilers never emit {combination!r}; --allow-unproven admits it"


def combinations_of(npu: Npu, step: NpuStep) -> Iterator[str]:
    return backend_of(npu.family).combinations_of(npu, step)


def _as_emitted(npu: Npu, operation: Operation, is_padded: bool = False) -> Operation:
    return backend_of(npu.family).as_emitted(operation, is_padded)


def unproven_steps(npu: Npu, steps: Iterable[Step]) -> dict[str, list[int]]:
    """Each combination outside the set, with the positions of the steps that use it."""
    found: dict[str, list[int]] = {}
    for position, step in enumerate(steps):
        if isinstance(step, NpuStep):
            for combination in _outside(npu, combinations_of(npu, step)):
                found.setdefault(combination, []).append(position)
    return found


def combinations_by_step(npu: Npu, program: Program) -> Iterator[tuple[int, str]]:
    """All that a program asks of the hardware, within steps and between them, by position."""
    for position, step in enumerate(program.steps):
        if isinstance(step, NpuStep):
            yield from ((position, each) for each in combinations_of(npu, step))
    for position, kernel, pairing in pairings(npu, program):
        if combination := pairing.combination(kernel.block_dependency):
            yield position, combination


def unproven_in_program(npu: Npu, program: Program) -> dict[str, list[int]]:
    """As `unproven_steps`, and also what lies between neighbours."""
    found: dict[str, list[int]] = {}
    if (proven := proven_set(npu)) is not None:
        for position, combination in combinations_by_step(npu, program):
            if combination not in proven:
                found.setdefault(combination, []).append(position)
    return found


def unproven_in_task(npu: Npu, task: NpuTask) -> list[str]:
    """What lies outside the set when the task runs whole, on tensors in NHWC."""
    return _outside(npu, _plainly(npu, task))


def admits_arithmetic(npu: Npu, operation: Operation) -> bool:
    return not _outside(npu, combinations.of_arithmetic(_as_emitted(npu, operation)))


def admits_upscale(npu: Npu, operation: Operation) -> bool:
    """Whether the operation may double its input as it reads it."""
    return admits(npu, operation, "ifm", Layout.NHWC, wrapped=False)


def admits_strides(npu: Npu, operation: Operation, regions: Iterable[Region]) -> bool:
    """Whether nothing unusual in the strides of the result, and then of the inputs, is unproven."""
    unusual = (
        combinations.of_operand(_as_emitted(npu, operation), role, Layout.NHWC, False, traits)
        for role, region in zip(_ROLES, regions, strict=False)
        if (traits := _stride_kinds(operation, role, region))
    )
    return not _outside(npu, unusual)


@lru_cache(maxsize=8192)
def admits(npu: Npu, operation: Operation, operand: Role, layout: Layout, wrapped: bool) -> bool:
    """Whether a step may find `operand` in `layout`, and with `wrapped` across a ring's seam."""
    traits = (TILED_IN_HEIGHT,) if wrapped else ()
    # Of one operation's stripes, some have padding and some have none.
    paddings = {False, operation.window != POINT}
    used = (
        combinations.of_operand(
            _as_emitted(npu, operation, padded), operand, layout, padded, traits
        )
        for padded in paddings
    )
    return not _outside(npu, used)


def admits_tiled_chains(npu: Npu) -> bool:
    """Whether any operand of a chain may lie across a ring's seam."""
    return not _outside(npu, [combinations.TILED_CHAIN])


@lru_cache(maxsize=8192)
def admits_stripes(npu: Npu, operation: Operation) -> bool:
    """Whether an operation that is proven whole may be cut into rows or columns."""
    if operation.kind in ELEMENTWISE:
        return True
    # Neither of Vela's cores cuts a transposed convolution, whatever its window.
    inner = combinations.of_window(_as_emitted(npu, operation), NO_PADDING)
    return operation.upscale is not Upscale.ZEROS and not _outside(npu, [inner])


def _outside(npu: Npu, used: Iterable[str]) -> list[str]:
    proven = proven_set(npu)
    return [] if proven is None else [each for each in used if each not in proven]


def _plainly(npu: Npu, task: NpuTask) -> Iterator[str]:
    padding, shape = _padding_reached(task), task.write.shape
    operation = _as_emitted(npu, task.operation, any(padding))
    yield from combinations.of_arithmetic(operation)
    if operation.kind not in ELEMENTWISE:
        yield combinations.of_window(operation, padding)
    if operation.kind in BINARY:
        second = task.reads[1].shape if operation.scalar is None else None
        yield combinations.of_second_operand(operation, second, shape)
    for link, read in task.chain:
        yield from combinations.of_link(
            _as_emitted(npu, link), task.reads[read].shape if read else None, shape
        )
    if task.chain:
        stages = [operation, *(link.operation for link in task.chain)]
        yield from combinations.of_chain(stages, len(task.reads))
    for operand, region in enumerate((task.write, *task.reads), start=-1):
        user = _as_emitted(npu, task.operation_on(operand), any(padding))
        role = _ROLES[min(operand, 1) + 1]
        traits = _stride_kinds(user, role, region)
        yield combinations.of_operand(user, role, Layout.NHWC, any(padding), traits)


def _stride_kinds(operation: Operation, role: Role, region: Region) -> tuple[str, ...]:
    axes = list(zip(region.shape, region.strides, strict=True))
    if operation.kind is Kind.MATMUL:  # which takes a step for each row
        axes[0] = 1, 0
    if role == "ofm" and operation.rearranges:
        axes = [(axes[axis][0], abs(axes[axis][1])) for axis in operation.transpose.axes]
    return combinations.stride_kinds(*axes)


def _padding_reached(task: NpuTask) -> Padding:
    if task.operation.resampling:  # which repeats the edges instead
        return NO_PADDING
    rows, columns, _ = task.reaches[0]
    height, width, _ = task.write.shape
    edges = (rows, columns, rows.mirrored(height), columns.mirrored(width))
    return Padding(*(max(edge.padding, 0) for edge in edges))
