"""Random tangles of elementwise layers, gathers and convolutions keep LiteRT's values."""

import os

import numpy as np
import pytest

from tests.support.tflite_checks import exact_graph
from tests.support.tflite_models import ModelBuilder

EXAMPLES = int(os.environ.get("CASCADER_EXAMPLES", "40"))


def grown(model, maps):
    """One more layer, on the last map and perhaps on an earlier one or a constant."""
    random, x = model.random, maps[-1]
    other = maps[random.integers(len(maps))]
    match random.integers(8):
        case 0:
            return model.unary(random.choice(["LOGISTIC", "TANH", "HARD_SWISH", "RELU6"]), x)
        case 1:
            return model.quantize(x, scale=x.scale * random.uniform(0.5, 2))
        case 2:
            return model.conv(x, 8, 1, activation=random.choice(["relu", None]))
        case 3:
            indices = model.constant(random.permutation(8))
            return model.op("GATHER", [x, indices], model.like(x), axis=3)
        case 4:
            other = model.constant_like(x, [(), (8,)][random.integers(2)])
            other = model.unary("LOGISTIC", other) if random.integers(2) else other
    pair = [x, other][:: random.choice([1, -1])]
    return model.binary(str(random.choice(["ADD", "SUB", "MUL"])), *pair)


@pytest.mark.parametrize("device", ["ethos-u55-128", "ethos-u85-256"])
def test_every_tensor_that_is_kept_is_exact(device):
    shortened = 0
    for seed in range(EXAMPLES):
        model = ModelBuilder(seed=seed)
        maps = [model.input((1, 6, 6, 8))]
        for _ in range(7):
            maps.append(grown(model, maps))
        outputs = dict.fromkeys([maps[-1].index, maps[np.clip(seed % 14, 1, 7)].index])
        graph = exact_graph(
            model, *(m for i in outputs for m in maps if m.index == i), device=device
        )
        shortened += len({part.layer for part in graph.part_order}) < 7
    assert shortened > EXAMPLES // 4
