"""Better forms for moves that would take a long run of small copies, one for each row."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from cascader.device.families import Capability
from cascader.graph.lookup import MOST_INDICES
from cascader.legalize.building import cpu_cost
from cascader.legalize.building.builder import Builder
from cascader.legalize.building.moves import Move
from cascader.legalize.building.prices import copy_cycles
from cascader.legalize.building.strided import Strided, aligned_maps
from cascader.operators import layers
from cascader.operators.geometry import Shape

FEW_COPIES = 32  # take too little time to be worth a temporary, a whole map or a CPU kernel


def are_many(moves: Sequence[Move] | None) -> bool:
    return moves is None or len(moves) > FEW_COPIES


def looked_up(builder: Builder) -> bool:
    """A gather as one indexed transfer, if the NPU has those. Vela's are all such."""
    gather, source = builder.operator(layers.Gather), builder.input()
    batches = math.prod(source.shape[: gather.axis])
    is_possible = (
        builder.can(Capability.INDEXED_TRANSFERS)
        and batches == math.prod(source.shape[: gather.batch_axes])
        and source.dtype == builder.output.dtype != "int64"
        and max(len(gather.indices) // batches, batches) <= MOST_INDICES
    )
    if is_possible:
        builder.look_up(batches, source, builder.constant("indices", gather.indices, "int32"))
    return is_possible


def offer_to_cpu(builder: Builder, moves: Sequence[Move]) -> None:
    """For a gather that TFLite Micro has a kernel for, and that Vela too leaves to it."""
    has_kernel = (builder.input(0).dtype, builder.input(1).dtype) == ("int8", "int32")
    if builder.can(Capability.INDEXED_TRANSFERS) or not has_kernel:
        return
    # The NPU's work is then called in two parts.
    if _cycles(builder, moves) > cpu_cost.cycles(builder.layer) + builder.device.call_cycles:
        builder.cpu_advantage = (
            f"the CPU is faster than {len(moves):,} copies on the NPU, which --strict would keep"
        )


def reversing(
    builder: Builder, source: Strided, axes: Sequence[int], moves: list[Move] | None
) -> list[Move] | None:
    """`moves` reverse `axes` of `source` by a copy for each index. Two passes may be faster."""
    passes: list[Move] = []
    for axis in axes:
        result = Strided.of(builder.output).viewed(source.shape)
        if axis != axes[-1]:
            result = builder.temporary("reversed", source.shape, source.dtype)
        passes += _in_two_passes(builder, source, result, axis)
        source = result
    if moves is None:
        return passes
    pays = _cycles(builder, passes) < _cycles(builder, moves)
    return passes if pays and not builder.is_lean() else moves


def _in_two_passes(builder: Builder, source: Strided, result: Strided, axis: int) -> Iterator[Move]:
    """Reverses within groups, and then the groups: about twice the root of the extent in copies."""
    extent = source.shape[axis]
    size = min(range(1, math.isqrt(extent) + 1), key=lambda n: n + sum(divmod(extent, n)))
    groups, rest = divmod(extent, size)
    halfway = source
    if size > 1:
        shape = source.narrowed(axis, 0, groups * size).shape
        halfway = builder.temporary("halfway", shape, source.dtype)
        for place in range(size):
            taken = source.narrowed(axis, place, groups, size)
            yield Move(taken, halfway.narrowed(axis, size - 1 - place, groups, size))
    for start in range(0, groups * size, size):
        taken = halfway.narrowed(axis, start, size)
        yield Move(taken, result.narrowed(axis, extent - size - start, size))
    for place in range(rest):
        yield Move(source.narrowed(axis, extent - 1 - place, 1), result.narrowed(axis, place, 1))


def _cycles(builder: Builder, moves: Sequence[Move]) -> float:
    """As copies of bytes."""
    width = builder.output.element_bytes
    forms = Counter(
        (write.shape, read.region.stride_x * width, write.region.stride_x * width)
        for move in moves
        for write, read in aligned_maps(move.destination, move.source)
    )
    return sum(
        count * copy_cycles(builder.device, "int8", Shape(rows, columns, depth * width), (a, b))
        for ((rows, columns, depth), a, b), count in forms.items()
    )
