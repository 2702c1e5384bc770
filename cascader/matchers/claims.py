"""Parts from users' matchers.

Each is legalized as a stand-in layer, so that views and `--strict` treat it like any other, and
then takes the stand-in's place in the graph.
"""

import math
from collections.abc import Mapping, Sequence

from cascader.device.config import EthosuDeviceConfig
from cascader.errors import InputError
from cascader.graph.part import EthosuPart, Part
from cascader.legalize.rules.supplied import SpelledOut
from cascader.matchers import DescribedPart, Matcher, user_matchers
from cascader.matchers.expressions import Computation, behind
from cascader.matchers.match import Match
from cascader.matchers.movement import match_movement
from cascader.matchers.stages import Key, key_of
from cascader.operators.layers import Opaque, Operator, Reshape


def claim_stages(
    stages: Mapping[Key, Computation], results: Sequence[Computation], config: EthosuDeviceConfig
) -> dict[Computation, Match]:
    """Offer users' matchers every computed stage that no Part of theirs has taken in."""
    matchers, needed, claimed = user_matchers(), set(results), {}
    for stage in reversed(list(stages.values())) if matchers else ():
        if stage not in needed or stage.body is None or stage.is_constant:
            continue
        for matcher in matchers:
            if (part := matcher(stage.tensor, config)) is not None:
                claimed[stage] = _stand_in(part, stage, _inputs(part, matcher, stage, stages))
                for end in (stage, *claimed[stage].stages):
                    end.is_kept = True
                break
        needed.update(claimed[stage].stages if stage in claimed else stage.reads)
    return claimed


def _inputs(
    part: object, matcher: Matcher, stage: Computation, stages: Mapping[Key, Computation]
) -> tuple[Computation, ...]:
    about = f"The matcher {getattr(matcher, '__name__', matcher)}, given {stage.name!r},"
    if not isinstance(part, Part):
        raise InputError(
            f"{about} returned {type(part).__name__}. Return None, a Part, or the result of "
            "cascader.matchers.npu_part."
        )
    if part.subgraph is None or key_of(part.subgraph.output_tensor) != key_of(stage.tensor):
        raise InputError(f"{about} must return a Part with TESubgraph(inputs, that tensor).")
    inputs = tuple(stages.get(key_of(tensor), stage) for tensor in part.subgraph.input_tensors)
    if any(source.number >= stage.number for source in inputs):
        raise InputError(f"{about} named an input that the tensor is not computed from.")
    inside = behind([stage], stop=inputs)
    if missed := [s.name for s in inside if s.body is None and not s.is_constant]:
        raise InputError(f"{about} left {missed[0]!r} out of its subgraph's inputs.")
    return inputs


def _stand_in(part: Part, stage: Computation, inputs: tuple[Computation, ...]) -> Match:
    operator: Operator
    if isinstance(part, DescribedPart):
        return Match(part.op or part.operator.op_name, part.operator, inputs, part=part)
    if isinstance(part, EthosuPart):
        return Match(part.op or "custom", SpelledOut(part.task), inputs, part.inexact, part)
    if not part.in_line:
        operator = Opaque(part.reason, part.macs)
    elif (moved := match_movement(stage)) and moved.inputs == inputs:
        operator = moved.operator
    elif len(inputs) == 1 and _bytes(inputs[0]) == _bytes(stage):
        operator = Reshape()
    else:
        operator = Opaque("its matcher calls it inline, but it is no view of its input")
    return Match(part.op or "custom", operator, inputs, part=part)


def _bytes(stage: Computation) -> tuple[int, str]:
    return math.prod(stage.shape), stage.dtype
