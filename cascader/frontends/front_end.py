"""What every format supplies: a graph, and an outside implementation that says what it computes."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from cascader.device.description import Device
from cascader.errors import CascaderError
from cascader.frontends.tflite.model import Subgraph
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Network
from cascader.graph.tensor import Tensor
from cascader.isolation import Allowance
from cascader.options import ReadOptions

SEED = 0
Tensors = Mapping[int, NDArray[Any]]  # by `Tensor.source`
Run = Callable[[Tensors], Tensors]
Bounds = tuple[Any, Any]  # the least and the greatest: a number each, or one for each element


class NoReference(CascaderError):
    """The reference cannot run this model. The message says why."""


class Port(NamedTuple):
    """An input or output of a model."""

    source: int
    dtype: str
    name: str
    shape: tuple[int, ...]
    bounds: Bounds | None = None  # where not every value of its type is valid


class Reference(NamedTuple):
    name: str  # ends the phrase "bit-exact against"
    inputs: list[Port]
    outputs: list[Port]
    run: Run  # one inference, after which variables keep their values. May raise NoReference.
    graph: Subgraph | None = None  # TFLite operators, in which a fault can be traced
    allowance: Allowance = Allowance(120, 4 << 30)  # `run` is called in a child process
    fallback: "Reference | None" = None  # for a model that this one cannot run
    whole: Subgraph | None = None  # `graph` and the subgraphs that it calls, if there are any


class FrontEnd:
    """One model. Each format overrides `graph` and `reference`; this holds a graph that is made."""

    has_cpu_kernels = False  # a compiled model can leave this format's operators to its runtime

    def __init__(self, model: Any, device: Device, options: ReadOptions) -> None:
        self.model, self.device, self.options = model, device, options

    @cached_property
    def graph(self) -> CascaderGraph:
        assert isinstance(self.model, CascaderGraph)
        return self.model

    @cached_property
    def valued(self) -> CascaderGraph:
        """The same graph, with seeded values for constants that have none."""
        return self.graph

    @cached_property
    def constants(self) -> Tensors:
        """The arrays in the model's file, as it holds them, with seeded ones for those it lacks.

        Stored plans name them by these numbers, so neither numbers nor arrays may ever change.
        """
        return {}

    def network(self) -> Network:
        """The layers of `valued` before any pass. Each call reads them anew."""
        return Network((), (), ())

    def cut_file(self) -> bytes:
        """The model between `--inputs` and `--outputs`, as a file for another compiler."""
        raise NotImplementedError

    def adopt(self, graph: CascaderGraph, valued: CascaderGraph) -> None:
        """Take a plan's graphs, so that nothing is legalized."""
        self.graph, self.valued = graph, valued

    def reference(self) -> Reference:
        return self._no_reference("a CascaderGraph has no reference")

    def _no_reference(self, reason: str) -> Reference:
        ports = ports_of(self.graph.input_tensors), ports_of(self.graph.output_tensors)
        return Reference("", *ports, refusing(reason))


def ports_of(tensors: Iterable[Tensor]) -> list[Port]:
    return [Port(t.source, t.dtype, t.name, t.shape) for t in tensors if t.source is not None]


def written_sources(network: Network) -> list[int]:
    """The tensors that a reference is asked for."""
    written = (*(tensor for layer in network.layers for tensor in layer.outputs), *network.outputs)
    return sorted({tensor.source for tensor in written if tensor.source is not None})


def refusing(reason: str) -> Run:
    def run(_inputs: Tensors) -> Tensors:
        raise NoReference(reason)

    return run
