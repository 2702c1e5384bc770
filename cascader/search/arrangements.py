"""The choices that reach across all cuts: order, layouts, and what dedicated SRAM holds."""

from collections import Counter
from functools import cache, cached_property

from cascader.device.cycles import best_blocks
from cascader.device.description import Device
from cascader.device.memory import BRICK, Layout
from cascader.errors import InputError
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.part import EthosuPart, Part
from cascader.graph.tensor import Tensor
from cascader.options import SearchOptions
from cascader.schedule.problem import Arrangement, Problem, Stage
from cascader.search.order import Order, conditions_first, other_orders
from cascader.search.side_effects import loose_ends_outside

_MOST_ROWS = 1_000_000  # of all stages; the thinnest stripes take a step for each
_SPILL_LEVELS = 3
_WORTH_A_SEARCH = 0.01  # of all cycles


class Arrangements:
    """The ways to pose a graph that are each worth a search of their own."""

    def __init__(self, graph: CascaderGraph, device: Device, options: SearchOptions) -> None:
        self._parts = tuple(part for part in graph.part_order if not part.in_line)
        self.given = Problem(graph, device, options, Arrangement(_settled(self._parts)))
        self._layouts = cache(_layouts)
        if options.cascade:
            _refuse_too_many_rows(self.given)

    def of(self, options: SearchOptions) -> list[Problem]:
        """Of its options, only the effort and the techniques may differ from those of `given`."""
        orders = [self.given] if "reorder" in options.without else self._by_pressure
        best, *others = orders[: options.effort]
        if all(_weighted(self.given) != _weighted(each) for each in (best, *others)):
            others.append(self.given)  # which may hide its loads better
        if "layouts" in options.without:
            best, *others = (each.but(bricks=False) for each in (best, *others))
        layouts = self._layouts(best)
        spills = _spill_levels(best) if best.device.dedicated_sram else []
        if spills and options.fills_fast_memory:
            return [each.but(spill_bytes=spills[-1]) for each in (*layouts, *others)]
        return [*layouts, *others, *(layouts[-1].but(spill_bytes=level) for level in spills)]

    @cached_property
    def _by_pressure(self) -> list[Problem]:
        others = (self.given.but(order=_settled(each)) for each in other_orders(self._parts))
        return sorted(dict.fromkeys([self.given, *others]), key=_pressure)


def _refuse_too_many_rows(problem: Problem) -> None:
    rows = sum(stage.shape.height for stage in problem.stages if stage.reaches)
    if rows > _MOST_ROWS:
        raise InputError(
            f"The model is too large to cascade: its operations write {rows:,} rows, and the limit"
            f" is {_MOST_ROWS:,}. Use a smaller batch or input, or --no-cascade."
        )


def _settled(order: Order) -> Order:
    return loose_ends_outside(conditions_first(order))


def _weighted(problem: Problem) -> list[Part]:
    return [p for p in problem.arrangement.order if isinstance(p, EthosuPart) and p.task.filter]


def _layouts(compact: Problem) -> list[Problem]:
    """With the padded bricks that gain cycles far from any peak, and perhaps with all that gain."""
    odd = [t for t, s in compact.storages.items() if s.movable and s.shape.depth % BRICK]
    padded = (
        compact.but(padded_bricks=frozenset(odd)) if odd and compact.arrangement.bricks else compact
    )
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
        gain = _cycles(compact.device, before) - _cycles(compact.device, after) if changed else 0
        for tensor in changed:
            gains[tensor] += gain // len(changed)
    return dict(+gains)


def _cycles(device: Device, stage: Stage) -> int:
    return best_blocks(device, stage.job(device), [stage.shape])[0].cycles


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
