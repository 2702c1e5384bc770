"""A model as a front end read it, before anything is decided about the NPU."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from cascader.graph.part import Part, TESubgraph
from cascader.graph.tensor import Tensor
from cascader.operators.layers import Operator


class Layer(Struct, frozen=True, eq=False):
    """One of the user's operators. It becomes any number of Parts, which carry its name."""

    name: str
    op: str  # as the user knows it and the registry keys it: "conv2d", "softmax", "multiply_scalar"
    operator: Operator
    inputs: tuple[Tensor | None, ...]  # None for an optional input that is left out
    outputs: tuple[Tensor, ...]
    source: int | None = None  # the front end's number for the operator
    inexact: str | None = None  # how the NPU's result can differ, where the front end knows
    aside: str = ""  # tells apart the layers that a rewrite made of one, as in " (again)"
    is_assumed: bool = False  # ones stand in for constants that have no values yet
    subgraph: TESubgraph | None = None  # that it was matched from
    supplied: Part | None = None  # by a user's matcher; it takes the place of the layer's Part
    unfolded: tuple["Layer", ...] = ()  # a loop or a condition, as `operators.flow` lays it out

    @property
    def has_effects(self) -> bool:
        tensors = filter(None, (*self.inputs, *self.outputs))
        return not self.outputs or any(tensor.is_variable for tensor in tensors)

    @property
    def macs(self) -> int:
        result = self.outputs[0].shape if self.outputs else ()
        # One more than there are, since an operator may look at a last input that is left out.
        inputs = (tensor.shape if tensor else () for tensor in (*self.inputs, None))
        return self.operator.count_macs(result, *inputs)


class Network(Struct, frozen=True):
    layers: tuple[Layer, ...]  # producers first
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    notes: tuple[str, ...] = ()  # assumptions and warnings that the report must state
    has_cpu: bool = True  # a layer that the NPU cannot run has somewhere else to go


def needed_layers(layers: Sequence[Layer], outputs: Iterable[Tensor]) -> list[Layer]:
    """Those behind `outputs`, and those with effects. A constant needs no layer."""
    wanted: set[Tensor | None] = set(outputs)
    kept = []
    for layer in reversed(layers):
        if layer.has_effects or any(t in wanted and not t.is_constant for t in layer.outputs):
            kept.append(layer)
            wanted.update(layer.inputs)
    return kept[::-1]
