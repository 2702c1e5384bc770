"""The steps of Parts that are no NPU operation: one for the whole Part, or one for each stripe."""

from collections.abc import Mapping

from msgspec.structs import replace

from cascader.graph.lookup import LookupPart
from cascader.graph.maps import axes_of, on_axes
from cascader.graph.part import Target
from cascader.operators.geometry import Shape
from cascader.operators.reach import Reach
from cascader.program.rows import StepRow
from cascader.program.steps import CpuStep, DmaStep, FeatureMap, Indexing, Piece, Repeat, Span
from cascader.schedule.problem import Access, Stage, Storage


def whole_step(stage: Stage, number: int, buffer_ids: Mapping[Storage, int]) -> CpuStep:
    part = stage.part
    reads, writes = (
        tuple(Span(buffer_ids[access.storage], 0, access.storage.tensor.size) for access in each)
        for each in (stage.reads, stage.writes)
    )
    on_npu = part.target == Target.NPU
    step = CpuStep(part.op, reads, writes, stage.cycles, part.macs, number, part.source, on_npu)
    return replace(step, most_rounds=part.most_rounds)


def lookup_step(part: LookupPart, whole: CpuStep) -> DmaStep:
    """The transfer that does what `whole` describes, in the forms that Vela gives it."""
    (table, indices), (result,), row = whole.reads, whole.writes, part.row_bytes
    repeats = [
        Repeat(part.count, row, row),
        Repeat(part.batches, part.rows * row, part.count * row),
    ]
    skip_bytes = part.inputs[1].element_bytes - 4  # the upper half of a 64-bit index
    if skip_bytes:
        repeats = [Repeat(1, row, 0), Repeat(part.count, 0, row)]
    while repeats and repeats[-1].times == 1:
        repeats.pop()
    if not repeats:
        indices, skip_bytes = indices._replace(length=4), 0
    indexing = Indexing(indices, table, part.rows, row, skip_bytes)
    source = table._replace(length=result.length)
    return DmaStep(source, result, whole.part, repeats=tuple(repeats), indexing=indexing)


def stripe_step(stage: Stage, whole: CpuStep, row: StepRow, done_elements: int) -> CpuStep:
    """The Part's MACs are shared out among its stripes by their elements."""
    assert row.ofm is not None
    edges = done_elements, done_elements + row.ofm.shape.elements
    before, after = (whole.macs * edge // stage.shape.elements for edge in edges)
    starts = (Shape(*map(_first, reaches, row.origin)) for reaches in stage.reaches)
    return replace(
        whole,
        reads=(),
        writes=(),
        cycles=row.cycles,
        macs=after - before,
        read_pieces=tuple(map(_piece, stage.reads, starts, row.inputs)),
        written_piece=_piece(stage.writes[0], row.origin, row.ofm),
    )


def _first(reach: Reach, output: int) -> int:
    return max(output * reach.stride - reach.padding, 0) // reach.upscale


def _piece(access: Access, start: Shape, place: FeatureMap) -> Piece:
    shape = access.storage.tensor.shape
    axes = axes_of(shape, access.region.shape)
    stop = [first + size for first, size in zip(start, place.shape, strict=True)]
    return Piece(on_axes(axes, start, [0] * len(shape)), on_axes(axes, stop, shape), place)
