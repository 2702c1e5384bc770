"""The graph of Parts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cascader.graph.part import Part
from cascader.graph.tensor import Tensor
from cascader.operators.dropped import DroppedChannels

if TYPE_CHECKING:
    import networkx


class CascaderGraph:
    """Parts and Tensors in a deterministic order, producers first.

    `parts` gives the order where the tensors alone do not: Parts that touch a variable must keep
    it, and may have no path to an output.
    """

    def __init__(
        self,
        input_tensors: Sequence[Tensor],
        output_tensors: Sequence[Tensor],
        *,
        parts: Sequence[Part] | None = None,
        notes: Sequence[str] = (),
        leaner: int | None = None,
        dropped: Sequence[DroppedChannels] = (),
    ) -> None:
        self.input_tensors = list(input_tensors)
        self.output_tensors = list(output_tensors)
        self.notes = tuple(notes)  # assumptions and warnings that the report must state
        self.dropped = tuple(dropped)
        self.leaner = leaner  # the next `ReadOptions.leanness` that gives the model another graph
        self.part_order = list(parts) if parts is not None else self._walk()
        used = [t for part in self.part_order for t in (*part.inputs, *part.output_tensors)]
        tensors = [*self.input_tensors, *used, *self.output_tensors]
        self.tensor_order = list(dict.fromkeys([*tensors, *(t.root for t in tensors)]))
        self._part_ids = {part: index for index, part in enumerate(self.part_order)}
        self._tensor_ids = {tensor: index for index, tensor in enumerate(self.tensor_order)}

    def get_part_id(self, part: Part) -> int:
        return self._part_ids[part]

    def get_tensor_id(self, tensor: Tensor) -> int:
        return self._tensor_ids[tensor]

    @property
    def variable_ids(self) -> set[int]:
        return {number for number, tensor in enumerate(self.tensor_order) if tensor.is_variable}

    def to_networkx(self) -> "networkx.MultiDiGraph[Part]":
        """Parts as nodes, and from each producer of a tensor an edge to each consumer.

        An edge's key is its tensor. The graph's own inputs and outputs are in `graph.graph`.
        """
        import networkx  # which takes as long to import as a small model takes to plan

        graph: networkx.MultiDiGraph[Part] = networkx.MultiDiGraph()
        graph.graph.update(inputs=self.input_tensors, outputs=self.output_tensors)
        writers: dict[Tensor, list[Part]] = defaultdict(list)
        for index, part in enumerate(self.part_order):
            graph.add_node(part, id=index, name=part.name, op=part.op, target=str(part.target))
            for tensor in part.inputs:
                for writer in writers[tensor]:
                    graph.add_edge(writer, part, key=tensor, bytes=tensor.size)
            for tensor in part.output_tensors:
                writers[tensor].append(part)
        return graph

    def _walk(self) -> list[Part]:
        """Depth first from the outputs, without recursion: chains can be thousands long."""
        inputs = set(self.input_tensors)

        def producers(tensors: Sequence[Tensor]) -> list[tuple[Part, bool]]:
            return [(p, False) for t in tensors if t not in inputs for p in t.producers][::-1]

        order: list[Part] = []
        seen: set[Part] = set()
        stack = producers(self.output_tensors)
        while stack:
            part, ready = stack.pop()
            if ready:
                order.append(part)
            elif part not in seen:
                seen.add(part)
                stack += [(part, True), *producers(part.inputs)]
        return order
