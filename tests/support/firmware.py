"""Compiles a model to C, and holds the built program to the model's reference."""

import numpy as np

from cascader.device.config import as_device
from cascader.frontends.loader import front_end_of
from cascader.options import ReadOptions
from tests.support.commands import run
from tests.support.target import Target


def saved(sample, folder, *arguments):
    model, outputs = sample(*arguments)
    return model.save(folder / "model.tflite", *outputs)


def generate(path, *flags, stem="net"):
    """Writes the source and the header beside the model, and returns what the command said."""
    return run("compile", path, "-o", path.parent / f"{stem}.c", *flags).output


def random_input(tensor, random):
    if tensor.dtype == "float32":  # in halves of the usual scale, so that many are ties
        return (random.integers(-300, 300, tensor.shape) * 0.025).astype(np.float32)
    return np.frombuffer(random.bytes(tensor.size), tensor.dtype).reshape(tensor.shape)


def check_on_target(path, *, options=None, **keywords):
    """The self-test of net.c beside `path`, then three inferences, the second in steps.

    Returns the header's numbers.
    """
    front_end = front_end_of(path, as_device("ethos-u55-256"), options or ReadOptions())
    reference, random = front_end.reference(), np.random.default_rng(1)
    with Target(path.parent, **keywords) as target:
        macros = target.macros
        assert target.self_test() == 0
        target.arena = target.noise(macros["ARENA_BYTES"])
        assert target.init() == 0
        for turn in range(3):
            inputs = [random_input(tensor, random) for tensor in front_end.graph.input_tensors]
            sources = (port.source for port in reference.inputs)
            values = reference.run(dict(zip(sources, inputs, strict=True)))
            target.calls = 0
            assert target.run(inputs, in_steps=turn == 1) == (
                0,
                [values[p.source].tobytes() for p in reference.outputs],
            )
            assert target.calls == macros["DRIVER_CALLS"]
            for side, rows in target.rows.items():
                assert rows == list(range(macros.get(f"{side}_ROWS", 0)))
    return macros
