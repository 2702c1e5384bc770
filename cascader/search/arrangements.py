"""The choices that reach across all cuts: order, layouts, and what dedicated SRAM holds."""

from collections import Counter

from cascader.device.cycles import best_blocks
from cascader.device.description import Device
from cascader.device.memory import BRICK, Layout
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import Part
from cascader.graph.tensor import Tensor
from cascader.options import SearchOptions
from cascader.schedule.problem import Arrangement, Problem, Stage
from cascader.search.order import conditions_first, other_orders
from cascader.search.side_effects import loose_ends_outside

_SPILL_LEVELS = 3
_WORTH_A_SEARCH = 0.01  # of all cycles


def problems_of(graph: CascaderGraph, device: Device, options: SearchOptions) -> list[Problem]:
    """The ways to pose the graph that are each worth a search of their own."""
    order = tuple(part for part in graph.part_order if not part.in_line)
    orders = [order, *(other_orders(order) if "reorder" not in options.without else ())]
    order, *orders = dict.fromkeys(loose_ends_outside(conditions_first(each)) for each in orders)
    given = Problem(graph, device, options, Arrangement(order))
    problems = [given, *(given.but(order=each) for each in orders)]
    best, *others = sorted(problems, key=_pressure)[: options.effort]
    if all(_weighted(given) != _weighted(each) for each in (best, *others)):
        others.append(given)  # which may hide its loads better
    layouts = _layouts(best)
    spills = _spill_levels(best) if device.dedicated_sram else []
    if spills and options.fills_fast_memory:
        return [each.but(spill_bytes=spills[-1]) for each in (*layouts, *others)]
    return [*layouts, *others, *(layouts[-1].but(spill_bytes=level) for level in spills)]


def _weighted(problem: Problem) -> list[Part]:
    return [stage.part for stage in problem.stages if stage.task and stage.task.filter]


def _layouts(compact: Problem) -> list[Problem]:
    """With the padded bricks that gain cycles far from any peak, and perhaps with all that gain."""
    odd = [t for t, s in compact.storages.items() if s.movable and s.shape.depth % BRICK]
    padded = compact.but(padded_bricks=frozenset(odd)) if odd else compact
    gains = _brick_gains(compact, padded)
    if not gains:
        return [compact]
    floor = max(compact.cut_bytes[0], compact.cut_bytes[-1])
    whole_bytes = [padded.whole_sram_bytes(index) for index in range(len(padded.stages))]
    free = {
        tensor
        for tensor in gains
        if max(whole_bytes[padded.storages[tensor].first : padded.storages[tensor].last + 1])
        <= floor
    }
    problems = [compact.but(padded_bricks=frozenset(free)) if free else compact]
    total = sum(_cycles(compact.device, stage) for stage in compact.stages if stage.task)
    if sum(gain for tensor, gain in gains.items() if tensor not in free) > _WORTH_A_SEARCH * total:
        problems.append(compact.but(padded_bricks=frozenset(gains)))
    return problems


def _brick_gains(compact: Problem, padded: Problem) -> dict[Tensor, float]:
    """The cycles that each tensor saves as padded bricks. A stage's gain is shared equally."""
    gains: Counter[Tensor] = Counter()
    for before, after in zip(compact.stages, padded.stages, strict=True):
        changed = [
            access.storage.tensor
            for access in (*after.reads, *after.writes)
            if access.storage.layout is Layout.NHCWB16 and access.storage.shape.depth % BRICK
        ]
        for tensor in changed:
            gain = _cycles(compact.device, before) - _cycles(compact.device, after)
            gains[tensor] += gain // len(changed)
    return dict(+gains)


def _cycles(device: Device, stage: Stage) -> int:
    return best_blocks(device, stage.job(device, {}, buffered=True), [stage.shape])[0].cycles


def _pressure(problem: Problem) -> int:
    """A measure of an order that weighs its crowded moments most."""
    held = [storage for storage in problem.storages.values() if not storage.tensor.is_constant]
    return sum(size**3 for size in problem.bytes_across(held))


def _spill_levels(problem: Problem) -> list[int]:
    """Sizes up to which tensors are kept in SRAM: all of them, and ever fewer."""
    sizes = [storage.tensor.size for storage in problem.storages.values() if storage.movable]
    limits = [max(sizes, default=0) // 4**level for level in range(_SPILL_LEVELS)]
    if budget := problem.device.sram_bytes:
        limits.append(budget // 2)
    levels = {max((size for size in sizes if size <= limit), default=0) for limit in limits}
    return sorted(levels - {0})
