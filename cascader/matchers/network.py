"""From a graph of TE tensors to a network of layers.

Users' matchers go first and fix where their Parts begin and end. The built-in matchers then work
back from the outputs, each taking a stage with whatever folds into it.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from cascader.device.config import EthosuDeviceConfig
from cascader.graph.layer import Layer, Network
from cascader.graph.part import TESubgraph
from cascader.graph.tensor import Tensor
from cascader.matchers import DescribedPart
from cascader.matchers.built_in import match_built_in, unmatched
from cascader.matchers.claims import claim_stages
from cascader.matchers.evaluation import Array, constant_inputs, values_of
from cascader.matchers.expressions import Computation, behind
from cascader.matchers.match import Interim, Match
from cascader.matchers.stages import Key, key_of, read_stages

# What TVM calls a stage that its author did not name.
_UNNAMED = re.compile(
    r"compute|T_\w+|.*_red(_temp.*)?|pad_temp|(Pad|Padded|Dilated)Input|conv2d_nhwc|DepthwiseConv2d"
    r"|(adaptive_)?pool_(max|sum|avg)"
)

_NO_VALUES = (
    "There are no values for {}, so weights are planned at the assumed compression. "
    "Supply them with --constants."
)


def match_network(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    constants: Mapping[int, Array | None],
    config: EthosuDeviceConfig,
    written: Sequence[Any] = (),
    kept: Collection[str] = (),
) -> Network:
    """`constants` are by index in `inputs`. The layers follow `written`, if it has every tensor.

    The stages named in `kept` fold into no other, so that the network has their tensors.
    """
    stages = read_stages(inputs, outputs)
    _mark_constants(stages, inputs, constants)
    for stage in stages.values():
        stage.is_kept |= stage.name in kept
    given, results = ([stages[key_of(tensor)] for tensor in side] for side in (inputs, outputs))
    matches = _match_all(stages.values(), results, claim_stages(stages, results, config))
    order = [made for t in written if (made := stages.get(key_of(t))) and made in matches]
    order = order if len(order) == len(matches) else _in_order_of_inputs(matches)
    return _Layers({stage: matches[stage] for stage in order}, given, results).network()


def _mark_constants(
    stages: dict[Key, Computation], inputs: Sequence[Any], constants: Mapping[int, Array | None]
) -> None:
    for index, values in constants.items():
        stage = stages[key_of(inputs[index])]
        stage.is_constant, stage.values = True, values
    for stage in stages.values():
        if stage.body is not None:  # an output must be written, even if it never changes
            stage.is_constant = not stage.is_kept and all(read.is_constant for read in stage.reads)


def _match_all(
    stages: Iterable[Computation],
    results: Sequence[Computation],
    claimed: Mapping[Computation, Match],
) -> dict[Computation, Match]:
    """The match of every stage that must exist in memory, producers first."""
    find, needed, matches = cache(match_built_in), set(results), {}
    for stage in reversed(list(stages)):
        if stage in needed and stage.body is not None and not stage.is_constant:
            matches[stage] = claimed.get(stage) or find(stage) or unmatched(stage, find)
            needed.update(matches[stage].stages)
    return dict(reversed(matches.items()))


class _Layers:
    def __init__(
        self,
        matches: Mapping[Computation, Match],
        inputs: Sequence[Computation],
        outputs: Sequence[Computation],
    ) -> None:
        self._tensors: dict[Computation, Tensor] = {}
        self._layers: list[Layer] = []
        self._names: Counter[str] = Counter()
        self._folded = {stage: _folded_into(stage, match) for stage, match in matches.items()}
        self._inputs = [self._tensor(s) for s in dict.fromkeys(inputs) if not s.is_constant]
        for stage, match in matches.items():
            self._add_stage(stage, match)
        self._outputs = [self._tensor(stage) for stage in outputs]

    def network(self) -> Network:
        notes = []
        unknown = list(dict.fromkeys(s for stage in self._folded for s in self._unknown(stage)))
        if unknown:
            others = f" and {len(unknown) - 1} more" if unknown[1:] else ""
            notes.append(_NO_VALUES.format(f"{unknown[0].name!r}{others}"))
        return Network(tuple(self._layers), tuple(self._inputs), tuple(self._outputs), tuple(notes))

    def _unknown(self, stage: Computation) -> list[Computation]:
        return [leaf for leaf in self._leaves(stage) if leaf.is_constant and leaf.values is None]

    def _leaves(self, stage: Computation) -> list[Computation]:
        """Feature maps, and then the constant inputs behind everything else that is read."""
        folded = self._folded[stage]
        reads = [read for inner in reversed(folded) for read in inner.reads if read not in folded]
        constants = [s for read in reads if read.is_constant for s in constant_inputs(read)]
        return list(dict.fromkeys([*(read for read in reads if not read.is_constant), *constants]))

    def _add_stage(self, stage: Computation, match: Match) -> None:
        main = _main(match)
        named = (s.name for s in self._folded[stage] if not _UNNAMED.fullmatch(s.name))
        name = self._unique((match.part and match.part.name) or next(named, main.op))
        self._tensors[stage] = Tensor(stage.shape, stage.dtype, name=name, source=stage.number)
        self._add(match, self._tensors[stage], stage, name, main)

    def _add(
        self, match: Match, output: Tensor, stage: Computation, name: str, main: Match
    ) -> None:
        inputs: list[Tensor | None] = []
        for item in match.inputs:
            if isinstance(item, Interim):
                interim = Tensor(item.shape, item.dtype, name=f"{name}/{item.match.op}")
                self._add(item.match, interim, stage, name, main)
                item = interim
            inputs.append(self._tensor(item) if isinstance(item, Computation) else item)
        own = name if match is main else self._unique(f"{name}/{match.op}")
        layer = Layer(
            *(own, match.op, match.operator, tuple(inputs), (output,)),
            inexact=match.inexact,
            is_assumed=bool(self._unknown(stage)),
            subgraph=TESubgraph([leaf.tensor for leaf in self._leaves(stage)], stage.tensor),
            supplied=None if isinstance(match.part, DescribedPart) else match.part,
        )
        self._layers.append(layer)

    def _tensor(self, stage: Computation) -> Tensor:
        """That of an input or a constant is made when it is first read."""
        if stage not in self._tensors:
            values = values_of(stage)
            self._tensors[stage] = Tensor(
                stage.shape,
                stage.dtype,
                stage.is_constant,
                name=stage.name if stage.is_constant else self._unique(stage.name),
                values=None if values is None else np.array(values, order="C"),
                source=stage.number,
            )
        return self._tensors[stage]

    def _unique(self, name: str) -> str:
        unique = name
        while self._names[unique]:
            self._names[name] += 1
            unique = f"{name}_{self._names[name]}"
        self._names[unique] += 1
        return unique


def _main(match: Match) -> Match:
    """The layer that does the work, where a reshape follows it."""
    first = match.inputs[0] if match.inputs else None
    return first.match if isinstance(first, Interim) and match.op == "reshape" else match


def _folded_into(stage: Computation, match: Match) -> list[Computation]:
    """The stage and those that the match took in, last first."""
    return [inner for inner in behind([stage], match.stages) if not inner.is_constant][::-1]


def _in_order_of_inputs(matches: Mapping[Computation, Match]) -> list[Computation]:
    """TE does not record which branch was written first, but the order of `inputs` tells.

    Each layer goes as early as the last input behind it allows. Inputs have the lowest numbers.
    """
    last: dict[Computation, int] = {}
    for stage in behind(matches):
        own = stage.number if stage.body is None else 0
        last[stage] = max((last[read] for read in stage.reads), default=own)
    return sorted(matches, key=lambda stage: (last[stage], stage.number))
