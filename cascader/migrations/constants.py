"""The values of an old plan's constants, which it names and does not hold.

Most are in today's graphs of the same model, under the same names. Where a rewrite has changed its
mind since, `forms` makes them from the plain ones.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import TypeVar

import numpy as np

from cascader.graph.cascader_graph import CascaderGraph
from cascader.graph.layer import Layer, Network
from cascader.graph.part import EthosuPart
from cascader.graph.task import NpuTask
from cascader.graph.tensor import Tensor
from cascader.migrations import forms
from cascader.migrations.forms import MovingFilter
from cascader.migrations.regions import PartGeometry
from cascader.operators.layers import (
    BatchMatMul,
    Convolution,
    DepthwiseConv2D,
    Pad,
    TransposeConv2D,
)
from cascader.operators.npu import Filter, Kind
from cascader.program.plan_file import PartEntry, Plan, TensorEntry
from cascader.records.arrays import Array

_Item = TypeVar("_Item")

_BAND = re.compile(r" \(rows \d+ to \d+\)$")
_PART_SUFFIX = re.compile(r"(#\d+)?( \((again|rows \d+ to \d+)\))*$")


class NotRecovered(Exception):
    """Something that an old plan names cannot be told from its model. The message says what."""


class Donors:
    """Today's graphs of a model, the likeliest first. Each is made only if it is asked for."""

    def __init__(self, graphs: Sequence[Callable[[], CascaderGraph]], network: Network) -> None:
        self._graphs, self.network = graphs, network
        self.index = cache(lambda number: _Index(graphs[number]()))

    def __iter__(self) -> Iterator["_Index"]:
        return map(self.index, range(len(self._graphs)))


class _Index:
    def __init__(self, graph: CascaderGraph) -> None:
        self.graph = graph
        self.tasks: dict[str, list[NpuTask]] = defaultdict(list)  # with filters, by layer
        self.tensors: dict[Hashable, dict[Tensor, None]] = defaultdict(dict)
        self.inexact: dict[str, str] = {}  # by layer
        for tensor in graph.tensor_order:
            self.tensors[signature(tensor)][tensor] = None
        for part in graph.part_order:
            for tensor in part.inputs:
                self.tensors[part.layer, signature(tensor)][tensor] = None
            if isinstance(part, EthosuPart) and part.inexact:
                self.inexact[part.layer] = part.inexact
            if isinstance(part, EthosuPart) and part.task.filter:
                self.tasks[_layer_of(part.name)].append(part.task)


def signature(tensor: Tensor | TensorEntry) -> Hashable:
    return tensor.name, tuple(tensor.shape), tensor.dtype, tensor.is_constant


def _stem(name: str) -> str:
    """The weights that a rule makes up are numbered as they come, and so differ between forms."""
    return re.sub(r"/weights\d+$", "/weights", name)


def _layer_of(part_name: str) -> str:
    """A chain has the `layer` of its last operation, and the name of its first."""
    return _PART_SUFFIX.sub("", part_name)


class OldConstants:
    """Ask for each in the order of the plan's ids: that tells apart those with one name."""

    def __init__(self, plan: Plan, geometry: dict[int, PartGeometry], donors: Donors) -> None:
        self._plan, self._geometry, self._donors = plan, geometry, donors
        self._layers = {layer.name: layer for layer in donors.network.layers}
        self._asked: Counter[Hashable] = Counter()
        self._band_starts: dict[int, int] = {}  # by the id of a band's weights
        self._band_ends: Counter[Hashable] = Counter()

    def _next(self, key: Hashable, items: Iterable[_Item]) -> _Item | None:
        """They repeat for each image of a batch, and for a layer that is computed again."""
        if not (listed := list(items)):
            return None
        self._asked[key] += 1
        return listed[(self._asked[key] - 1) % len(listed)]

    def twin(self, entry: TensorEntry, layer: str | None) -> Tensor | None:
        """Today's tensor for a constant or a variable, which a Part of `layer` reads."""
        own = signature(entry)
        for index in self._donors:
            for key in ((layer, own), own):
                if found := self._next(key, index.tensors.get(key, ())):
                    return found
        return self._next(own, (t for t in self._model_tensors if signature(t) == own))

    @cached_property
    def _model_tensors(self) -> list[Tensor]:
        layers = self._donors.network.layers
        return list(dict.fromkeys(t for layer in layers for t in layer.inputs if t))

    def made(self, entry: TensorEntry, reader: PartEntry) -> Array:
        """A constant that only a rewrite had."""
        stem, _, role = entry.name.rpartition("/")
        if role == "packed":
            tensors = (
                *self._model_tensors,
                *(t for i in self._donors for t in i.graph.tensor_order),
            )
            for tensor in (t for t in tensors if t.name == stem and t.values is not None):
                return np.resize(np.asarray(tensor.values), entry.shape)
        elif role.startswith("fill") and (tasks := self._tasks(reader.layer)):
            return np.full(entry.shape, tasks[0].operation.ifm_zero_point)
        elif role == "factor" and (tasks := self._tasks(reader.layer)) and tasks[0].filter:
            return np.asarray(tasks[0].filter.multipliers[0])
        elif role == "rows" and (layer := self._layers.get(stem)) and (right := layer.inputs[1]):
            is_adjoint = isinstance(layer.operator, BatchMatMul) and layer.operator.adjoint_b
            values = np.asarray(right.values)  # which a U85 took as its second feature map
            return values if is_adjoint else values.swapaxes(-1, -2)
        elif role.startswith("table") and reader.op == "arg_max":
            return np.resize([0, forms.RANK_SEGMENT], entry.shape)
        raise NotRecovered(f"the values of {entry.name!r}")

    def _tasks(self, layer: str) -> list[NpuTask]:
        return next((index.tasks[layer] for index in self._donors if index.tasks[layer]), [])

    def filter(self, part: PartEntry, weights: TensorEntry) -> Filter:
        step, reads, write, _ = self._geometry[part.id]
        window, is_conv = step.operation.window, step.operation.kind is Kind.CONV
        shape = write.shape.depth, window.height, window.width, reads[0].shape.depth ** is_conv
        key = _layer_of(part.name), weights.name, shape
        for candidates in self._candidates(part, weights):
            if found := self._next(key, (each for each in candidates if each.shape == shape)):
                return found
        raise NotRecovered(f"the weights of Part {part.name!r}")

    def _candidates(self, part: PartEntry, weights: TensorEntry) -> Iterator[Iterable[Filter]]:
        """Groups of filters, the surest first. Within a group they are in the order of Parts."""
        name, (step, *_) = _layer_of(part.name), self._geometry[part.id]
        if _BAND.search(weights.name):
            yield self._band(name, weights)
            return
        is_made_up = weights.name.startswith(f"{name}/weights")
        if is_made_up and (across := self._tile_width(part, weights)):
            yield forms.packed(MovingFilter(forms.tile_turner(across, weights.shape[0] // across)))

        def forms_in(index: _Index) -> Iterator[MovingFilter]:
            """Those with the same weights, or else with any that the rule made up."""
            tasks = [t for t in index.tasks[name] if t.operation.kind is step.operation.kind]
            names = {task: task.weights.name for task in tasks if task.weights}
            same = [task for task in names if names[task] == weights.name]
            for task in same or (t for t in names if _stem(names[t]) == _stem(weights.name)):
                if task.filter:
                    yield MovingFilter(
                        task.filter, task.operation.window.stride_x, task.padding.left
                    )

        for index in self._donors:
            yield (form.filter for form in forms_in(index))
        if is_made_up:
            _, taps, _, depth = weights.shape
            if part.op.startswith("arg_max"):
                yield forms.packed(MovingFilter(forms.ranker(depth)))
            elif part.op.startswith(("conv2d", "depthwise")):
                yield forms.packed(MovingFilter(forms.row_selector(taps, depth)))
        elif name in self._layers:
            yield self._from_layer(self._layers[name])
        for index in self._donors:
            yield (each for form in forms_in(index) for each in _distinct(forms.rewritten(form)))

    def _band(self, layer: str, weights: TensorEntry) -> Iterator[Filter]:
        if weights.id not in self._band_starts:
            self._band_starts[weights.id] = self._band_ends[layer]
            self._band_ends[layer] += weights.shape[-1]
        start = self._band_starts[weights.id]
        for task in self._tasks(layer)[:1]:
            assert task.filter
            yield forms.band(task.filter, start, start + weights.shape[-1])

    def _tile_width(self, part: PartEntry, weights: TensorEntry) -> int | None:
        """If the Part transposes tiles. The copies to or from them show their lines."""
        area, (_, reads, write, _) = weights.shape[0], self._geometry[part.id]
        if weights.shape != (area, 1, 1, area) or part.op.startswith(("arg_max", "conv2d")):
            return None
        source, result = (self._plan.tensors[each.tensor] for each in (reads[0], write))
        own = [self._geometry[p.id] for p in self._plan.parts if p.id in self._geometry]
        gathered = {g.write.offset % area for g in own if g.write.tensor == source.id} - {0}
        scattered = {g.reads[0].offset % area for g in own if g.reads[0].tensor == result.id} - {0}
        if re.search(r"/tiles\d*$", source.name) and gathered:
            return min(gathered)
        if re.search(r"/turned\d*$", result.name) and scattered:
            return area // min(scattered)
        first, last = (self._plan.tensors[n].shape for n in (part.inputs[0], part.outputs[0]))
        is_whole_tile = part.op == "transpose" and first[-1] * last[-1] == area
        return first[-1] if is_whole_tile else None

    def _from_layer(self, layer: Layer) -> Iterator[Filter]:
        operator, weights = layer.operator, next(iter(layer.inputs[1:]), None)
        if not (isinstance(operator, Convolution) and weights):
            return
        own = (t for t in self._tasks(layer.name) if t.weights and t.weights.name == weights.name)
        if (scaled := next((task.filter for task in own), None)) is None:
            return
        zero_point = weights.quantization.zero_point if weights.quantization else 0
        values = np.zeros(weights.shape) if weights.values is None else weights.values
        values = values.swapaxes(0, -1) if isinstance(operator, DepthwiseConv2D) else values
        plain = forms.recast(scaled, lambda _: values.astype(np.int16) - np.int16(zero_point))
        if isinstance(operator, TransposeConv2D):
            for form in forms.subpixels(plain, operator.window, operator.padding):
                yield from forms.packed(form)
        else:
            before = operator.padding.left + self._merged_padding(layer)
            yield from _distinct(
                forms.rewritten(MovingFilter(plain, operator.window.stride_x, before))
            )

    def _merged_padding(self, layer: Layer) -> int:
        """The columns on the left of a PAD that the layer had taken in."""
        source, layers = layer.inputs[0], self._donors.network.layers
        maker = next((each.operator for each in layers if source in each.outputs), None)
        if not (source and isinstance(maker, Pad)):
            return 0
        readers = (part for part in self._plan.parts if _layer_of(part.name) == layer.name)
        names = {self._plan.tensors[number].name for part in readers for number in part.inputs}
        return 0 if source.name in names else maker.widths[-2][0]


def _distinct(filters: Iterable[Filter]) -> Iterator[Filter]:
    """Two ways to one shape give the same weights."""
    return iter({each.shape: each for each in filters}.values())
