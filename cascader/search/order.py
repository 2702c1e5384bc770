"""The order in which parallel branches run."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from cascader.graph.lookup import LookupPart
from cascader.graph.part import EthosuPart, Part
from cascader.graph.tensor import Tensor
from cascader.operators.flow import JUNCTION_OPS
from cascader.schedule.problem import uses_of

Order = tuple[Part, ...]


def other_orders(parts: Order) -> list[Order]:
    """Other valid orders, which finish one branch before they start the next."""
    before = _dependencies(parts)
    after: list[list[int]] = [[] for _ in parts]
    for index, needs in enumerate(before):
        for need in needs:
            after[need].append(index)
    work_left = [0] * len(parts)  # the length of the longest path onwards
    for index in reversed(range(len(parts))):
        work_left[index] = 1 + max((work_left[each] for each in after[index]), default=0)
    preferences: list[Callable[[int], int]] = [
        lambda index: work_left[index],  # short branches first, so that their input can die
        lambda index: -work_left[index],
    ]
    walks = [*(_depth_first(before, after, key) for key in preferences), _on_demand(before, after)]
    orders = (tuple(parts[index] for index in walk) for walk in walks)
    return [order for order in dict.fromkeys(orders) if order != parts]


def conditions_first(parts: Order) -> Order:
    """The same order, but each choice of two rows has its index before the work on those starts.

    Only then can the commands branch past the row that is not chosen.
    """
    for choice in [part for part in parts if isinstance(part, LookupPart) and part.rows == 2]:
        import networkx as nx  # which is slow to import, and most models have no choice

        before = _dependencies(parts)
        needs = nx.from_dict_of_lists(dict(enumerate(before)), nx.DiGraph)
        own = parts.index(choice)
        writers = (n for n in before[own] if choice.inputs[1].root in _written(parts[n]))
        first = {each for n in writers for each in (n, *nx.descendants(needs, n))}
        start = min(nx.descendants(needs, own) - first, default=own)
        parts = tuple(
            parts[n] for n in sorted(range(len(parts)), key=lambda n: n >= start and n not in first)
        )
    return parts


def _written(part: Part) -> set[Tensor]:
    return {use.region.tensor for use in uses_of(part) if use.writes}


def _dependencies(parts: Sequence[Part]) -> list[list[int]]:
    """For each Part, the earlier ones that must stay earlier."""
    writers: dict[Tensor, list[int]] = defaultdict(list)
    readers: dict[Tensor, list[int]] = defaultdict(list)
    before = []
    last_on_cpu: list[int] = []  # their side effects are unknown, so they keep their order
    junction: int | None = None  # the last of a loop or a condition, which nothing may pass
    for index, part in enumerate(parts):
        needs = set() if junction is None else {junction}
        if part.op in JUNCTION_OPS:
            needs.update(range(junction or 0, index))
            junction = index
        for use in uses_of(part):
            tensor, writes = use.region.tensor, use.writes
            if not writes or tensor.is_variable:
                needs.update(writers[tensor])
            if writes:
                needs.update(readers[tensor])
            (writers if writes else readers)[tensor].append(index)
        if not isinstance(part, EthosuPart):
            needs.update(last_on_cpu)
            last_on_cpu = [index]
        before.append(sorted(needs - {index}))
    return before


def _depth_first(
    before: list[list[int]], after: list[list[int]], key: Callable[[int], int]
) -> list[int]:
    """Always goes on with a Part that the latest one made ready; of several, the least by `key`."""
    waiting = [len(needs) for needs in before]
    stack = sorted((i for i, count in enumerate(waiting) if not count), key=key)[::-1]
    order = []
    while stack:
        order.append(stack.pop())
        for index in after[order[-1]]:
            waiting[index] -= 1
        stack += sorted((i for i in after[order[-1]] if not waiting[i]), key=key)[::-1]
    return order


def _on_demand(before: list[list[int]], after: list[list[int]]) -> list[int]:
    """Runs each Part only when another needs it, and the longest chain of those first.

    This suits Parts that could all run at the start, such as those of an unrolled recurrence.
    """
    work_done = [0] * len(before)  # the length of the longest path that leads here
    for index, needs in enumerate(before):
        work_done[index] = 1 + max((work_done[need] for need in needs), default=0)
    order: list[int] = []
    seen: set[int] = set()
    stack = [(index, False) for index in reversed(range(len(before))) if not after[index]]
    while stack:
        index, ready = stack.pop()
        if ready:
            order.append(index)
        elif index not in seen:
            seen.add(index)
            needs = sorted(before[index], key=lambda need: (work_done[need], -need))
            stack += [(index, True), *((need, False) for need in needs)]
    return order
