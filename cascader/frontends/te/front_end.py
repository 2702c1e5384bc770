"""A .te file or a graph of TE tensors. Its reference is the same graph, compiled by TVM."""

from functools import cached_property, partial
from os import PathLike
from typing import Any

from cascader.frontends.front_end import (
    SEED,
    FrontEnd,
    Reference,
    Tensors,
    ports_of,
    written_sources,
)
from cascader.frontends.te.constants import Constants
from cascader.frontends.te.file import read_te
from cascader.frontends.te.graph import constants_of, create_cascader_graph, network_of
from cascader.frontends.te.reference import allowance_for, fill_constants, run_te
from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Network


class TeFrontEnd(FrontEnd):
    @cached_property
    def _read(self) -> tuple[Any, Constants]:
        if isinstance(self.model, str | PathLike):
            return read_te(self.model, self.options)
        return self.model, constants_of(self.model, {})

    @cached_property
    def _filled(self) -> tuple[Any, Constants]:
        return self._read[0], fill_constants(*self._read, SEED)

    @cached_property
    def graph(self) -> CascaderGraph:
        return create_cascader_graph(*self._read, self.device, self.options)

    @cached_property
    def valued(self) -> CascaderGraph:
        if all(values is not None for values in self._read[1].values()):
            return self.graph
        # `graph` could prove nothing of its channels, and this must be the same graph.
        options = self.options.without_rewrite("dead-channels")
        return create_cascader_graph(*self._filled, self.device, options)

    @cached_property
    def constants(self) -> Tensors:
        return {index: values for index, values in self._filled[1].items() if values is not None}

    def network(self) -> Network:
        return network_of(*self._filled, self.device, self.options)

    def reference(self) -> Reference:
        allowance = allowance_for(self._read[0])
        network = self.network()
        run = partial(run_te, *self._filled, written_sources(network))
        ports = ports_of(network.inputs), ports_of(network.outputs)
        return Reference("the TE graph compiled by TVM", *ports, run, allowance=allowance)
