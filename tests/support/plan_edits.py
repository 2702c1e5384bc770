"""A plan with every kind of step, and random edits to its file."""

import json

from cascader.commands.planning import Planner
from tests.support.tflite_models import ModelBuilder

_NUMBERS = [0, 1, -1, 2, 3, 16, 255, 65535, 65536, 1 << 24, 1 << 31, 1 << 32, 1 << 63, -(1 << 70)]
_OTHERS = [None, True, 0.5, 1e308, "", "int32", "\0", "\x1b[2J", [], {}, [[]], [0, 0, 0]]


def sample(folder, device="ethos-u55-256"):
    """The path of a model, and a plan of it with rings, DMA, a table and a CPU operator."""
    model = ModelBuilder()
    x = model.conv(model.on_cpu(model.input((1, 10, 6, 3), name="entrée 画像")), 16)
    x = model.add(x, model.unary("LOGISTIC", model.conv(model.depthwise(x), 16, 1)))
    path = model.save(folder / "model.tflite", model.max_pool(model.resize(x, (20, 12)), 3, 3))
    planner = Planner(path, device)
    return path, planner.plan_at(planner.frontier[len(planner.frontier) // 2])


def _places(node):
    """Every container with each of its keys."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def edited(text, random):
    """Mostly edits that keep the types, since those reach the replay."""
    if random.random() < 0.05:
        at = random.randrange(len(text))
        return text[:at] + random.randbytes(random.randrange(3)) + text[at + random.randrange(9) :]
    plan = json.loads(text)
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        section = plan.get(
            random.choice(["steps"] * 4 + ["buffers", "graph"] * 2 + ["device", "model", ""])
        )
        places = list(_places(section if section and isinstance(section, dict | list) else plan))
        _edit(*random.choice(places), places, random)
    return json.dumps(plan).encode()


def _edit(node, key, places, random):
    value, chance = node[key], random.random()
    if chance < 0.1:
        del node[key]
    elif chance < 0.2:
        node[key] = json.loads(json.dumps(random.choice(_OTHERS)))
    elif isinstance(value, int) and chance < 0.8:
        node[key] = random.choice([value + 1, value - 1, value + 16, value * 2, *_NUMBERS])
    else:
        alike = [other[k] for other, k in places if k == key]
        node[key] = json.loads(json.dumps(random.choice(alike)))
