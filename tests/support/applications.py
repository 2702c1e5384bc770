"""Small applications, and their generated C under a firmware that interleaves at random."""

import numpy as np

from tests.support.in_micro import micro
from tests.support.target import SOURCES, Board, build, cache_flags, macros_of
from tests.support.tflite_models import ModelBuilder

_INIT, _SELF_TEST, _INPUT, _OUTPUT, _STEP, _PEEK, _POKE = range(7)
_MISALIGNMENT = 16  # of the arena in its cache line, so the plan's offsets start as much later


def watcher(size=16, depth=16):
    model = ModelBuilder()
    x = model.conv(model.input((1, size, size, 3)), depth, stride=2)
    x = model.unary("TANH", model.conv(model.depthwise(x), depth, kernel=1))
    x = model.average_pool(model.conv(x, 2 * depth, stride=2), size // 4)
    return model, [model.dense(model.reshape(x, (1, 2 * depth)), 10)]


def write_application(folder, text, **samples):
    for name, (model, outputs) in samples.items():
        model.save(folder / f"{name}.tflite", *outputs)
    (folder / "app.toml").write_text(text)
    return folder / "app.toml"


class Product(Board):
    """`folder`/app.c behind a hostile cache. `plan` is its JSON, and `originals` its models."""

    def __init__(self, folder, plan, originals):
        self.models, self.macros = plan["models"], macros_of(folder / "app.h")
        listed = "".join(f"X({name})" for name in self.models)
        flags = [*cache_flags("APP"), f"-DMODELS={listed}"]
        super().__init__(build(folder, folder / "app.c", SOURCES / "application.c", flags=flags))
        self.references = {
            name: micro().Micro(originals[name].read_bytes()) for name in self.models
        }
        self.expected = {}  # the outputs of each model that is in its turn
        self.finished, self.deepest = dict.fromkeys(self.models, 0), 0

    def ask(self, request, name=None, argument=0):
        self.put(request, list(self.models).index(name) if name else 0, argument)
        return self.result()

    def write(self, offset, values):
        self.put(_POKE, offset, values.nbytes, values.tobytes())
        self.result()

    def read(self, offset, size):
        self.put(_PEEK, offset, size)
        data = self.get(size)
        self.result()
        return data.tobytes()

    def start(self):
        assert self.ask(_SELF_TEST) == 0
        self.write(0, self.noise(self.macros["ARENA_BYTES"]))
        assert self.ask(_INIT) == 0

    def spoil(self):
        """All that is neither kept, nor live in a model that is in its turn."""
        is_free = np.ones(self.macros["ARENA_BYTES"] - _MISALIGNMENT, bool)
        for name, model in self.models.items():
            live = model["arena"]["live"] if name in self.expected else []
            for start, stop in (model["arena"]["kept"], *live):
                is_free[start:stop] = False
        edges = np.flatnonzero(np.diff(is_free, prepend=False, append=False)).reshape(-1, 2)
        for start, stop in edges.tolist():
            self.write(_MISALIGNMENT + start, self.noise(stop - start))

    def act(self, weights=None):
        """Begins a turn that may begin, makes a step, or ends a turn. True if it stepped."""
        begun = list(self.expected)
        allowed = [n for n, m in self.models.items() if set(begun) <= set(m["interrupts"])]
        names = allowed + begun[-1:]
        odds = np.array([(weights or {}).get(name, 1) if name in allowed else 1 for name in names])
        name = names[self.random.choice(len(names), p=odds / odds.sum())]
        if name not in begun:
            self.spoil()
            self._begin(name)
            return False
        outputs, is_over = self.expected[name]
        if is_over:
            self._end(name, outputs)
            return False
        status = self.ask(_STEP, name)
        assert status in (0, self.macros["MORE"])
        self.expected[name] = outputs, status == 0
        self.spoil()
        return True

    def _begin(self, name):
        inputs = self.references[name].noise(self.random)
        for index, values in enumerate(inputs):
            self.write(self.ask(_INPUT, name, index), values)
        self.expected[name] = [each.copy() for each in self.references[name].infer(inputs)], False
        self.deepest = max(self.deepest, len(self.expected))

    def _end(self, name, outputs):
        for index, values in enumerate(outputs):
            offset = self.ask(_OUTPUT, name, index)
            assert self.read(offset, values.nbytes) == values.tobytes(), name
            self.write(offset, self.noise(values.nbytes))  # it works on them in place
        del self.expected[name]
        self.finished[name] += 1

    def interleave(self, steps, weights=None):
        self.start()
        while steps:
            steps -= self.act(weights)
