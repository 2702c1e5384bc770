"""Which stages a cascade may take in, and which of them compute shared rows again.

The answers depend on the kind of tiling, but on neither its height nor its number of bands. Each
is for stage `index`, in a cascade that already runs from the next stage to `last`.
"""

from collections.abc import Iterator
from enum import Enum, auto

from cascader.operators.npu import Kind
from cascader.operators.reach import Reaches
from cascader.schedule.cascade import WHOLE, Tiling
from cascader.schedule.problem import Access, Problem
from cascader.schedule.rings import seam_of


class Refill(Enum):
    """Whether each stripe of a stage is all that one stripe of its readers needs."""

    NEVER = auto()
    IF_UNPADDED = auto()  # which takes less SRAM than a ring that is padded to bricks
    ALWAYS = auto()


def admits(problem: Problem, index: int, last: int, tiling: Tiling) -> bool:
    stage = problem.stages[index]
    if stage.task is None and (tiling == WHOLE or tiling.upward or not stage.divisible):
        return False
    if index == last and tiling == WHOLE:
        return True
    if (tiling.height and not stage.cuts_rows) or (tiling.bands > 1 and not stage.cuts_columns):
        return False
    if tiling.depth and stage.task and stage.task.operation.kind is Kind.MATMUL:
        return False  # whose channels follow the columns of its second input
    in_passes = tiling.bands > 1 or tiling.depth > 0
    if (stage.part.in_order and in_passes) or (tiling.upward and stage.quantum > 1):
        return False
    # Interleaving would change what a stage sees of a variable that the cascade rewrites.
    for read in stage.reads:
        if read.storage.tensor.is_variable and any(
            index <= writer <= last for writer in read.storage.writers
        ):
            return False
    if index == last:
        return True
    storage, readers = stage.writes[0].storage, _count_readers(problem, index, last)
    if storage.tensor.is_variable or (readers and not storage.stripable):
        return False
    only_child = readers == 1 and storage.last <= last and len(storage.writers) == 1
    if "forks" in problem.options.without and not only_child:
        return False
    # Without a shared order of rows, only the last stage can tile a tensor that others keep.
    return not (tiling.recompute or in_passes) or _follows(problem, index, last, tiling)


def refill_of(problem: Problem, index: int, last: int, tiling: Tiling) -> Refill:
    stage, readers = problem.stages[index], _count_readers(problem, index, last)
    if not readers or tiling.recompute or not tiling.height:
        return Refill.ALWAYS if readers and tiling.recompute else Refill.NEVER
    # A Part that makes each row once slides its window, and so computes nothing twice.
    if readers > 1 or (problem.options.buffer_mode == "rolling" and not stage.part.in_order):
        return Refill.NEVER
    storage = stage.writes[0].storage
    seam = seam_of(problem, storage)
    if (seam and seam.layout is storage.layout) or not _follows(problem, index, last, tiling):
        return Refill.NEVER
    if seam is None:
        return Refill.ALWAYS
    # The rows that are computed twice must in turn be kept of the stage's own inputs.
    [(_, reach)] = _reads_of(problem, index, last)
    halo = max(reach.rows.span - reach.rows.stride, 0)
    padding = storage.pitch_bytes(storage.shape, seam.layout) - storage.row_bytes
    inputs = zip(stage.reads, stage.reaches, strict=True)
    kept = sum(read.storage.row_bytes * each.rows.stride for read, each in inputs)
    return Refill.IF_UNPADDED if padding * (halo + 1) > kept * halo else Refill.NEVER


def _follows(problem: Problem, index: int, last: int, tiling: Tiling) -> bool:
    """Whether the stage's output exists only to be read in the same band or slice."""
    stage = problem.stages[index]
    storage = stage.writes[0].storage
    if storage.last > last or not storage.private or not _count_readers(problem, index, last):
        return False
    if len(storage.writers) > 1 or stage.shape.elements != storage.shape.elements:
        return False
    if (tiling.bands > 1 or tiling.depth) and not storage.boxed:
        return False
    return not tiling.depth or (
        storage.shape.depth == problem.stages[last].shape.depth
        and all(
            reach.channels.stride == 1 and read.region.shape == storage.shape
            for read, reach in _reads_of(problem, index, last)
        )
    )


def _count_readers(problem: Problem, index: int, last: int) -> int:
    readers = problem.stages[index].writes[0].storage.readers
    return len([reader for reader in readers if index < reader <= last])


def _reads_of(problem: Problem, index: int, last: int) -> Iterator[tuple[Access, Reaches]]:
    storage = problem.stages[index].writes[0].storage
    for stage in (problem.stages[each] for each in {*storage.readers} if index < each <= last):
        pairs = zip(stage.reads, stage.reaches, strict=True)
        yield from (pair for pair in pairs if pair[0].storage is storage)
